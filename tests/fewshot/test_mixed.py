"""The mixed model's likelihoods and posteriors, against quadrature and dense solves."""

import dataclasses
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

from measureflow.core.measure import Measure
from measureflow.fewshot.evaluation import poisson
from measureflow.fewshot.model.counts import CountLaw, best_dispersion
from measureflow.fewshot.model.domain import Placed
from measureflow.fewshot.model.families import Family, Sites
from measureflow.fewshot.model.forecasts import Forecasts
from measureflow.fewshot.model.mixed import MixedMember, MixedPrior
from measureflow.fewshot.model.prior import NOISE_FLOOR, Kernel, RowPrior
from measureflow.fewshot.model.terms import Effects, Terms
from measureflow.fewshot.model.warp import Warp
from measureflow.fewshot.training import likelihood, mixed, stacking
from measureflow.fewshot.training.evidence import Blocks, Evidence, Hyperprior
from measureflow.tables.encoding import Expanded

GRID = np.linspace(-9, 9, 36_001)
NORMAL = special.softmax(-(GRID**2) / 2)
FAMILIES = {"yes/no": Family("yes/no"), "count": Family("count"), "clumped": Family("count", 0.5)}
PMF = {
    "yes/no": lambda y, latent: stats.bernoulli.pmf(y, special.expit(latent)),
    "count": lambda y, latent: stats.poisson.pmf(y, np.exp(latent)),
    "clumped": lambda y, latent: stats.nbinom.pmf(y, 2, 2 / (2 + np.exp(latent))),
}


def member(family, terms, loadings, root, log_noise):
    """Its shared mean is 0.3 + 0.8 x, and a task's own terms are the first so many of 1 and x."""
    none, whole = np.zeros((0, 2)), np.zeros(0, int)
    line = Terms(whole, none, none, whole, whole, np.array([[0, 0], [1, 0]]))
    effects = Effects(line, np.array([0.3, 0.8]), root, np.zeros(2))
    own = line._replace(factors=line.factors[:terms])
    prior = MixedPrior(effects, own, loadings, np.zeros(terms), np.array(log_noise), np.log(1e9))
    return MixedMember(prior, Warp(0.0, 0.0, 1.0), FAMILIES.get(family))


def placed(x):
    plain = np.array(x, float)[None, :, None]
    return Placed(Expanded(plain, plain[..., :0]), None, None, np.empty(0), plain[..., :0])


@pytest.mark.parametrize(
    ("family", "y"),
    [("yes/no", 0), ("yes/no", 1), *((f, y) for f in ("count", "clumped") for y in (0, 3, 400))],
)
@pytest.mark.parametrize(("mean", "std"), [(0.5, 0.1), (-1.0, 1.5), (4.0, 1.0)])
def test_one_rows_posterior_is_the_integral(family, y, mean, std):
    latent = np.linspace(-15, 12, 54_001)
    mass = stats.norm.pdf(latent, mean, std) * PMF[family](y, latent) * (latent[1] - latent[0])
    centre = np.average(latent, weights=mass) if mass.sum() else None
    found = FAMILIES[family].tilted(*np.array([[y], [mean], [std**2]]))
    if centre is None or mass.sum() < 1e-250:  # too small for the grid, but not for logarithms
        assert np.isfinite(found).all() and found[0] < -500
        return
    wanted = np.log(mass.sum()), centre, np.average((latent - centre) ** 2, weights=mass)
    np.testing.assert_allclose(np.ravel(found), wanted, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(
    ("family", "y"),
    [
        ("yes/no", [1, 1, 0, 1]),
        ("yes/no", [0, 0, 0, 0]),
        ("count", [0, 0, 0, 0]),
        ("count", [2, 9, 4, 30]),
        ("count", []),
        ("clumped", [0, 0, 0, 0]),
        ("clumped", [2, 9, 0, 30]),
    ],
)
def test_a_new_tasks_answer_is_the_integral_over_its_level(family, y):
    x, y = np.array([-1, 0.2, 0.5, 2])[: len(y)], np.array(y, float)
    model = member(family, 1, np.array([[1.2]]), np.zeros((2, 2)), [-20.0])
    mean, variance = np.ravel(model.adapt(placed(x), y[None]).moments(placed([1.0])))
    mass = NORMAL * PMF[family](y[:, None], 0.3 + 0.8 * x[:, None] + 1.2 * GRID).prod(0)
    given = (special.expit if family == "yes/no" else np.exp)(1.1 + 1.2 * GRID)
    wanted = np.average(given, weights=mass)
    squares = {"yes/no": 0, "count": 1, "clumped": 1.5}[family] * given**2
    second = np.average(given + squares, weights=mass)
    assert mean == pytest.approx(wanted, rel=0.02)
    assert variance == pytest.approx(second - wanted**2, rel=0.1 if family == "clumped" else 0.08)


@pytest.mark.parametrize("family", ["count", "clumped"])
@pytest.mark.parametrize(("mean", "std"), [(-2.0, 1.5), (1.0, 0.05), (3.0, 0.3), (5.0, 1.2)])
def test_a_counts_quantiles_are_those_of_the_integral(family, mean, std):
    rates, (rate, signal, noise, _) = (
        np.exp(mean + std * GRID),
        FAMILIES[family].moments(np.array([mean]), np.array([std**2])),
    )
    law = CountLaw.of(rate, signal + noise, FAMILIES[family].dispersion)
    np.testing.assert_allclose(np.ravel(law[:2]), [mean, std**2], 1e-6)
    given = stats.poisson(rates) if family == "count" else stats.nbinom(2, 2 / (2 + rates))
    for level in (0.01, 0.05, 0.5, 0.95, 0.999):
        found = law.quantile(level)[0]
        below, up_to = given.cdf([[found - 1], [found]]) @ NORMAL
        assert below - 2e-4 < level < up_to + 2e-4


def test_doubt_about_a_counts_mean_is_that_of_coxs_interval():
    model = member("count", 1, np.array([[1.2]]), 0.01 * np.eye(2), [-20.0])
    rows = Placed(Expanded(np.zeros((1, 1)), np.zeros((1, 0))), *[np.zeros(1, bool)] * 4)
    rows = rows._replace(inward=Expanded(np.zeros((0, 1)), None), lever=np.zeros(0))
    found = np.linalg.norm(model.doubt(rows._replace(excess=np.zeros((1, 0)))))
    assert found == pytest.approx(np.exp(0.3 + 0.72) * 0.01 * np.sqrt(1 + 1.44 / 2), rel=0.01)


def test_a_ceiling_gives_the_moments_of_the_rate_cut_there():
    rates = np.exp(1 + np.minimum(1.8 * GRID, 2.5))
    found = Family("count", 0.5, ceiling=2.5).moments(np.ones(1), np.array([1.8**2]))
    mean, square = rates @ NORMAL, rates**2 @ NORMAL
    np.testing.assert_allclose(
        np.ravel(found[:3]), [mean, square - mean**2, mean + square / 2], 1e-5
    )


def test_a_counts_law_tells_clumps_from_doubt_about_the_rate():
    rng, mean = np.random.default_rng(0), np.full(4000, 20.0)
    clumped = rng.poisson(mean * rng.exponential(size=4000))
    doubtful = rng.poisson(mean * rng.lognormal(-np.log(2) / 2, np.log(2) ** 0.5, 4000))
    found = [best_dispersion(1.0 * y, mean, mean + mean**2) for y in (clumped, doubtful)]
    assert found[0] > 0.9 and found[1] < 0.2


@pytest.mark.parametrize(
    ("family", "y"), [("yes/no", [1, 1, 0, 1]), ("count", [2, 9, 4, 7]), ("clumped", [0, 9, 1, 30])]
)
def test_a_network_is_trained_down_the_slope_of_the_integral(float64, family, y):
    """The variational bound is nearly tight for one level of a task."""
    x, y = np.array([-1, 0.2, 0.5, 2]), np.array(y, float)

    normal = SimpleNamespace(kernel=Kernel(*np.zeros(4)), freedom=lambda xp: np.array(1e6))

    def loss(at):
        zero = np.zeros((1, 4))
        none, features = zero[..., None], at[2] + zero[..., None]
        rows = RowPrior(at[0] + at[1] * x[None], features, none, zero, zero, none)
        episodes = likelihood.Described(normal, rows, zero, zero == 0)
        return likelihood.family_loss(episodes, FAMILIES[family], y[None])

    def wanted(at):
        chances = PMF[family](y[:, None], at[0] + at[1] * x[:, None] + at[2] * GRID)
        return -np.log(chances.prod(0) @ NORMAL) / 4

    at = np.array([0.3, 0.8, 0.7])
    found = jax.jit(jax.grad(loss))(at)
    np.testing.assert_allclose(found, optimize.approx_fprime(at, wanted), atol=0.01)


@pytest.mark.parametrize("count", [0, 1, 9])
def test_a_normal_task_is_conditioned_with_the_doubt_about_what_is_shared(count):
    rng = np.random.default_rng(0)
    (loadings, root), x, y = rng.normal(size=(2, 2, 2)), *rng.normal(size=(2, count + 3))
    model = member("normal", 2, loadings, root, [-1.0, 0.2])
    mean, covariance, noise = model.adapt(placed(x[:count]), y[None, :count]).joint(
        placed(x[count:])
    )
    design = np.column_stack([np.ones_like(x), x])
    gram = design @ (loadings @ loadings.T + root @ root.T) @ design.T
    gram += np.diag(np.exp(2 * design @ [-1.0, 0.2]) + NOISE_FLOOR**2)
    gain = np.linalg.solve(gram[:count, :count], gram[:count, count:]).T
    shared = design @ [0.3, 0.8]
    np.testing.assert_allclose(mean[0], shared[count:] + gain @ (y - shared)[:count])
    wanted = gram[count:, count:] - gain @ gram[:count, count:]
    np.testing.assert_allclose(covariance[0] + np.diag(noise[0]), wanted, rtol=1e-6)


def test_the_evidence_and_the_shared_posterior_are_those_of_one_dense_normal(float64):
    rng, owner = np.random.default_rng(0), np.array([0, 0, 1, 2])
    shared, own, y = (
        rng.normal(size=(4, 3, 3)),
        rng.normal(size=(4, 3, 2)),
        rng.gamma(2, size=(4, 3)),
    )
    present = np.arange(3) < np.array([[3], [1], [2], [3]])
    blocks = Blocks(shared, own, present, owner, np.zeros(4))
    hyperprior, particle = Hyperprior(np.zeros(12), np.eye(12) / 3), rng.normal(size=12)
    variances = hyperprior.variances(particle, 2)
    tasks, terms = owner[:, None].repeat(3, 1)[present], shared[present]
    features = own @ variances.loadings() * np.exp(own @ variances.log_amplitude)[..., None]
    noise = np.diag(np.exp(2 * own[present] @ variances.log_noise) + NOISE_FLOOR**2)
    within = features[present] @ features[present].T * (tasks[:, None] == tasks) + noise
    prior = np.diag(np.exp(2 * variances.log_shared))
    warp = Warp.fit(y[present], 0.5 + np.exp(variances.log_knee[0]))
    z, slopes = warp.forward(y), (warp.forward(y + 1e-6) - warp.forward(y - 1e-6)) / 2e-6

    density = stats.multivariate_normal(cov=terms @ prior @ terms.T + within).logpdf(z[present])
    wanted = particle @ particle / 2 - density - np.log(slopes[present] * (2 * np.pi) ** 0.5).sum()
    evidence = Evidence(blocks, hyperprior, y, 0 * y, np.array(0.5))
    found = jax.jit(lambda at: evidence.loss(Measure(at[None], np.ones(1)), None, None))(particle)
    assert found == pytest.approx(wanted)

    posterior = mixed._posterior(blocks, Sites(z, z + np.inf), 0 * z, variances)
    covariance = np.linalg.inv(terms.T @ np.linalg.solve(within, terms) + np.linalg.inv(prior))
    np.testing.assert_allclose(posterior.root @ posterior.root.T, covariance)
    wanted = covariance @ terms.T @ np.linalg.solve(within, z[present])
    np.testing.assert_allclose(posterior.coefficients, wanted)
    whole = terms @ prior @ terms.T + within
    left = noise - noise @ np.linalg.solve(whole, noise)
    np.testing.assert_allclose(posterior.variance[present], left.diagonal())


def test_the_poisson_baselines_likelihood_is_the_integral():
    rng, tasks = np.random.default_rng(0), np.repeat([0, 1], [3, 4])
    x, offset, y = rng.normal(size=(7, 2)), rng.normal(size=7), rng.poisson(4, 7).astype(float)

    def wanted(at):
        latent = (x @ at[:2] + offset)[:, None] + np.exp(at[2] / 2) * GRID
        chances = PMF["count"](y[:, None], latent)
        return at[1] ** 2 / 2 - sum(np.log(chances[tasks == t].prod(0) @ NORMAL) for t in (0, 1))

    at, other = np.array([[0.3, -0.8, 0.2], [1.0, 0.1, -1.0]])
    (value, gradient), (second, _) = (poisson.deviance(p, x, offset, y, tasks) for p in (at, other))
    assert value - second == pytest.approx(wanted(at) - wanted(other), abs=1e-5)
    np.testing.assert_allclose(gradient, optimize.approx_fprime(at, wanted), atol=1e-4)


def test_a_gain_is_clear_only_if_it_holds_across_tasks():
    tasks = np.repeat(np.arange(8), 50)
    assert stacking.clearly_less(0.9 + 0.01 * tasks, np.ones(400), tasks)
    assert not stacking.clearly_less(np.where(tasks, 1.05, 0), np.ones(400), tasks)


@pytest.mark.parametrize(
    ("theirs", "mixed_errors", "share"),
    [
        ([1.1] * 8, [1.0] * 8, (1, 1)),
        ([1.1] * 7 + [1.0], [1.0] * 7 + [2.0], (0.5, 0.9)),  # worse, on one task
        ([1.1] * 7 + [1.0], [1.0] * 7 + [50.0], (0, 0.1)),  # far worse there
        ([0.998] * 8, [1.0] * 8, (0.5, 0.9)),  # better on every task, by a trifle
        ([0.8] * 8, [1.0] * 8, (0.2, 0.49)),
    ],
)
def test_the_mixed_model_gives_way_as_far_as_the_networks_outdo_it(theirs, mixed_errors, share):
    tasks, signs = np.repeat(np.arange(8), 4), np.tile([[1, 1, -1, -1], [1, -1, 1, -1]], 8)
    means = np.array([theirs, mixed_errors])[:, tasks] * signs
    forecasts = Forecasts(means, means**2, means**2, 0 * tasks)
    assert share[0] <= stacking.with_mixed(forecasts, 0.0 * tasks, tasks, 4, False)[-1] <= share[1]


def test_past_the_highest_count_seen_a_mean_grows_in_a_straight_line():
    free = member("count", 1, np.array([[0.5]]), np.zeros((2, 2)), [-20.0])
    model = dataclasses.replace(free, family=free.family._replace(top=np.log(10)))
    x = np.array([0.0, 2, 6, 9])
    rates = np.exp(0.3 + 0.8 * x + 0.125)
    found = model.adapt(placed([]), np.zeros((1, 0))).moments(placed(x))[0][0]
    np.testing.assert_allclose(
        found, np.where(rates < 10, rates, 10 + 10 * np.log(rates / 10)), 1e-5
    )
    high = model.adapt(placed([6.0]), np.array([[200.0]])).moments(placed([6.0]))[0]
    assert high == pytest.approx(200, rel=0.02)
