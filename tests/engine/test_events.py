import jax
import jax.numpy as jnp
import numpy as np
import pytest

import measureflow as mf


class Flat(mf.Objective):
    safe: float | None = None

    def loss(self, measure, head, batch):
        return 1 + 0 * measure.expect(jnp.sum)

    def saddle_free_loss(self):
        return self.safe


def ones(key, count):
    return jnp.ones((count, 2))


def run(event, objective=None, steps=50, **options):
    flow = mf.Flow(objective or Flat(), mf.GradientDescent(0.1), events=[event], **options)
    return mf.run(flow, mf.Measure.of(np.zeros((100, 2))), steps=steps, record_every=10)


@pytest.mark.parametrize(("fraction", "count"), [(0.29, 29), (0.055, 5), (0.001, 1), (1, 100)])
def test_birth_death_replaces_its_share(fraction, count):
    result = run(mf.BirthDeath(fraction, ones, when=mf.Every(10)), steps=11)
    assert result.measure.particles[:, 0].sum() == count


@pytest.mark.parametrize(
    ("trigger", "safe", "counts"),
    [
        (mf.Plateau(window=10), None, [0, 0, 1, 2, 3, 4]),
        (mf.Plateau(window=10, wait=20), None, [0, 0, 1, 1, 1, 2]),
        (mf.Plateau(window=15), None, [0, 0, 1, 1, 2, 3]),
        (mf.Plateau(window=10), 2.0, [0] * 6),
        (mf.Plateau(window=10, rest=False), 2.0, [0, 0, 1, 2, 3, 4]),
    ],
)
def test_plateaus_fire_wait_and_rest(trigger, safe, counts):
    result = run(mf.BirthDeath(0.1, ones, when=trigger), Flat(safe))
    assert result.history["birth_death"].tolist() == counts


def falling(measure):
    return measure.expect(lambda x: jnp.sum((x - 5) ** 2))


def test_progress_keeps_the_trigger_quiet():
    assert (
        run(mf.BirthDeath(0.1, ones, when=mf.Plateau(window=10)), falling).metrics["birth_death"]
        == 0
    )


def test_the_best_state_survives_a_late_jump():
    result = run(mf.BirthDeath(0.5, ones, when=mf.Every(40)), falling, steps=41)
    assert int(result.best.step) == 40
    assert float(falling(result.best.measure)) == pytest.approx(result.history["loss"].min())
    assert result.loss > 100 * result.best.loss


def test_the_constraint_holds_after_a_jump():
    event = mf.Perturbation(5.0, when=mf.Every(10))
    result = run(event, steps=11, constraint=lambda x: jnp.clip(x, -0.01, 0.01))
    np.testing.assert_allclose(np.abs(result.measure.particles), 0.01)


def test_the_perturbation_has_the_covariance_of_its_gaussian_process():
    points = jnp.array([[0.0, 0.0], [0.5, 0.0], [1.0, 2.0]])
    event = mf.Perturbation(length_scale=1.5, modes=32)
    draws = jax.vmap(lambda key: event.field(points, key))(
        jax.random.split(jax.random.key(0), 20_000)
    )
    kernel = np.exp(-np.sum((points[:, None] - points) ** 2, -1) / (2 * 1.5**2))
    covariance = np.cov(np.reshape(draws, (-1, 6)), rowvar=False)
    np.testing.assert_allclose(covariance, np.kron(kernel, np.eye(2)), atol=0.04)


def test_a_prior_of_another_shape_is_refused():
    with pytest.raises(mf.InputError, match="prior draws shapes"):
        run(mf.BirthDeath(0.1, lambda key, count: jnp.ones((count, 3))))


@pytest.mark.parametrize(("reference", "jumps"), [(0.5, 9), (1, 9), (2, 2), (4, 0)])
def test_an_adaptive_plateau_waits_longer_at_a_lower_loss(reference, jumps):
    # At a loss of 1 the wait is 10, 10, 40 and 160 steps.
    rule = mf.AdaptivePlateau(reference, window=10, wait=10)
    assert run(mf.BirthDeath(0.1, ones, when=rule), steps=100).metrics["birth_death"] == jumps


def test_an_adaptive_plateau_asks_for_less_progress_at_a_lower_loss():
    rule = mf.AdaptivePlateau(1.0, 0.08, wait=0)
    for loss, fall, fires in (
        (1, 0.07, True),
        (1, 0.09, False),
        (0.5, 0.009, True),
        (0.5, 0.011, False),
    ):
        assert rule.fires(mf.TriggerContext(loss, loss / (1 - fall), np.inf, None, 100)) == fires
    mf.testing.check_trigger(rule)


def normal(key, count):
    return jax.random.normal(key, (count, 10))


@pytest.mark.parametrize("elsewhere", [0.0, 50.0])
@pytest.mark.parametrize("share", [0.0, 0.2, 1.0])
def test_the_density_ratio_finds_the_priors_share_of_a_mixture(share, elsewhere):
    points = np.vstack([np.random.default_rng(0).normal(size=(4000, 10)), np.full(10, elsewhere)])
    weights = np.append(np.full(4000, share / 4000), 1 - share) + 1e-12
    least = mf.DensityRatio(0.05, normal).least(mf.Measure.of(points, weights))
    assert 0.7 * share <= least <= share + 1e-6


def test_birth_death_by_the_density_ratio_fills_the_hole_and_stops():
    rule = mf.DensityRatio(0.1, lambda key, count: jax.random.normal(key, (count, 2)), window=10)
    result = run(mf.BirthDeath(0.1, rule.prior, when=rule), steps=300)
    jumps = result.history["birth_death"]
    assert 1 < jumps[-1] == jumps[15] < 10
    assert rule.least(result.measure) > 0.1
    assert run(mf.BirthDeath(0.1, rule.prior, when=rule), Flat(2.0)).metrics["birth_death"] == 0
    with pytest.raises(mf.InputError, match="DensityRatio's prior draws shapes"):
        run(mf.Perturbation(when=mf.DensityRatio(0.1, normal, window=10)))
