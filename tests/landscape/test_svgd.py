import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import pdist

import measureflow as mf
from measureflow.flow.entropy import entropy
from measureflow.landscape import kernels, potential_energy
from measureflow.landscape.svgd import median_bandwidth

RANDOM = np.random.default_rng(0)


def test_svgd_finds_a_gaussians_variance_and_entropy():
    stepper = mf.SVGD(0.3, temperature=0.5, weight_decay=1.0)
    flow = mf.Flow(potential_energy(lambda x: jnp.sum((x - 2) ** 2) / 2), stepper)
    result = mf.run(
        flow, mf.Measure.of(RANDOM.normal(size=(200, 1))), steps=1000, record_every=1000
    )
    points = np.asarray(result.measure.particles)
    assert (points.mean(), points.var()) == pytest.approx((1, 0.25), rel=0.03)
    assert result.history["entropy"][-1] == pytest.approx(np.log(np.pi * np.e / 2) / 2, abs=0.1)


@pytest.mark.parametrize(
    "kernel", [kernels.Gaussian(0.7), lambda x, y: kernels.Gaussian(0.7)(x, y)]
)
def test_a_step_is_liu_and_wangs(kernel):
    x, weights = RANDOM.normal(size=(70, 2)), RANDOM.dirichlet(np.ones(70))
    start = mf.Measure.of({"u": x[:, 0], "v": x[:, 1:]}, weights)
    energy = potential_energy(lambda p: (p["u"] ** 4 + p["v"][0] ** 4) / 4)
    moved = mf.run(mf.Flow(energy, mf.SVGD(0.1, 2.0, kernel=kernel)), start, steps=1).measure
    gaps = x[:, None] - x
    shares = np.exp(-(gaps**2).sum(-1) / 0.98) * weights
    wanted = x + 0.1 * (2 * np.einsum("ij,ijc->ic", shares, gaps) / 0.49 - shares @ x**3)
    got = np.column_stack([moved.particles["u"], moved.particles["v"]])
    np.testing.assert_allclose(got, wanted, atol=1e-6)


@pytest.mark.parametrize(("count", "close"), [(10, 1e-6), (1000, 0.03)])
def test_the_median_rule(count, close):
    x = np.sort(RANDOM.normal(size=(count, 2)), axis=0)
    wanted = np.median(pdist(x)) / np.sqrt(2 * np.log(count + 1))
    assert median_bandwidth(mf.Measure.of(x)) == pytest.approx(wanted, rel=close)


def test_the_median_is_the_lower_one_by_weight_of_pairs_apart():
    x, weights = np.r_[0, 0, RANDOM.normal(size=10)][:, None], RANDOM.dirichlet(np.ones(12))
    lengths, shares = pdist(x), np.outer(weights, weights)[np.triu_indices(12, 1)]
    order = np.argsort(lengths)[1:]
    totals = np.cumsum(shares[order])
    wanted = lengths[order][np.searchsorted(totals, totals[-1] / 2)] / np.sqrt(2 * np.log(13))
    assert median_bandwidth(mf.Measure.of(x, weights)) == pytest.approx(wanted, rel=1e-6)


def test_the_free_energy_of_langevin_in_a_bowl_falls_to_the_gibbs_value():
    flow = mf.Flow(potential_energy(lambda x: x @ x / 2), mf.Langevin(0.005, 0.5, weight_decay=1))
    start = mf.Measure.of(RANDOM.normal(size=(4000, 2)) + 2)
    free_energy = mf.run(flow, start, steps=600, record_every=100).history["free_energy"]
    assert free_energy[-1] == pytest.approx(-0.5 * np.log(2 * np.pi * 0.25), abs=0.02)
    assert np.all(np.diff(free_energy[:4]) < 0)


def test_entropy_of_stretched_weighted_and_flat_clouds():
    x, equal, unit = (
        RANDOM.normal(size=(5000, 3)),
        np.full(5000, 1 / 5000),
        np.log(2 * np.pi * np.e),
    )
    stretched = x @ np.array([[1e4, 1, 0], [0, 1e-3, 0], [0, 1, 1]])
    assert entropy(stretched, equal) == pytest.approx(1.5 * unit + np.log(10), abs=0.08)
    tilted = np.exp(-(x[:, 0] ** 2) * 1.5)
    assert entropy(x[:, :1], tilted / tilted.sum()) == pytest.approx(unit / 2 - np.log(2), abs=0.04)
    assert np.isnan(entropy(x[:, [0, 0]], equal))
