"""The NumPy readouts and the JAX losses, against dense formulas and SciPy's densities."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.stats
from jax.test_util import check_grads

from measureflow.fewshot.model import prior, readouts
from measureflow.fewshot.model.domain import Placed
from measureflow.fewshot.model.member import Member
from measureflow.fewshot.model.prior import Affine, Kernel, TaskPrior, TwoLayers
from measureflow.fewshot.model.warp import Warp
from measureflow.fewshot.training import likelihood, stacking, variational
from measureflow.tables.encoding import Expanded

K = prior.NUM_FEATURES


def random_member(log_roughness=-2.0, log_amplitude=-1.0, attention=None):
    rng = np.random.default_rng(0)
    inner = Affine(rng.normal(size=(2, 20)), rng.normal(size=20))
    drawn = TaskPrior(
        network=TwoLayers(inner, rng.normal(size=(20, prior.NUM_OUTPUTS)) / 15),
        relu=None,
        linear=Affine(rng.normal(size=(2, 3 + K)) / 5, rng.normal(size=3 + K) / 5),
        log_offset=-0.5,
        log_slopes=np.array([-1.0, -2.0]),
        kernel=Kernel(np.array([-0.5, 0.0]), log_amplitude, log_roughness, -0.5),
        log_noise=-1.5,
        log_freedom=1.0,
    )
    return Member(drawn, Warp(0.0, 0.0, 1.0), attention)


def draw(tasks, rows, seed=1):
    rng = np.random.default_rng(seed)
    inputs = Expanded(rng.normal(size=(tasks, rows, 2)), np.zeros((tasks, rows, 0)))
    return inputs, rng.normal(size=(tasks, rows))


def part(inputs, rows):
    return Expanded(*(array[:, rows] for array in inputs))


def placed(inputs, rows):
    inside = part(inputs, rows)
    return Placed(inside, None, None, np.empty(0), inside.ramps)


def adapted(model, inputs, y, count):
    return model.adapt(placed(inputs, np.s_[:count]), y[:, :count])


def moments(model, inputs, y, count):
    """Of the rows after the first ``count``, given those."""
    return adapted(model, inputs, y, count).moments(placed(inputs, np.s_[count:]))


def dense(model, inputs):
    rows = model.prior.rows(inputs)
    gram = model.prior.covariance(rows, rows)[0] + np.diag(rows.noise[0])
    return rows.mean[0], gram, model.prior.freedom()


def density(mean, gram, freedom):
    return scipy.stats.multivariate_t(mean, gram * (freedom - 2) / freedom, df=freedom)


def last_row_moments(joint_density, known):
    grid = np.sinh(np.linspace(-6, 6, 4001))
    points = np.column_stack([np.tile(known, (len(grid), 1)), grid])
    mass = joint_density(points) * np.gradient(grid)
    mean = np.average(grid, weights=mass)
    return mean, np.average((grid - mean) ** 2, weights=mass)


@pytest.mark.parametrize("count", [0, 1, 7])
def test_the_posterior_is_the_student_t_conditional(count):
    model, (inputs, y) = random_member(), draw(1, count + 1)
    got = moments(model, inputs, y, count)
    wanted = last_row_moments(density(*dense(model, inputs)).pdf, y[0, :count])
    np.testing.assert_allclose(np.ravel(got), wanted, rtol=1e-4)


def test_exemplars_give_the_conditional_of_their_mixture():
    closeness, (inputs, y) = 0.9, draw(1, 6)
    model = random_member().remembering(*draw(9, 30, seed=2), np.ones((9, 30), bool))
    directions, coefficients, uncertainty = model.exemplars
    mean, gram, freedom = dense(model, inputs)
    leading = model.prior.rows(inputs).features[0] @ directions
    within = np.diag(uncertainty) + (1 - closeness**2) * coefficients.T @ coefficients / 9
    gram = gram + leading @ (within - np.eye(K)) @ leading.T
    parts = [density(mean + closeness * leading @ c, gram, freedom) for c in coefficients]
    wanted = last_row_moments(lambda points: sum(p.pdf(points) for p in parts), y[0, :5])
    close = dataclasses.replace(model, closeness=closeness)
    got = moments(close, inputs, y, 5)
    np.testing.assert_allclose(np.ravel(got), wanted, rtol=1e-4)


def test_padding_rows_do_not_change_exemplars():
    inputs, y = draw(20, 16)
    present = np.tile(np.arange(16) < 10, (20, 1))
    padded = random_member().remembering(inputs, y, present).exemplars
    cut = random_member().remembering(part(inputs, np.s_[:10]), y[:, :10], present[:, :10])
    np.testing.assert_allclose(abs(padded.coefficients), abs(cut.exemplars.coefficients), atol=1e-7)


def test_landmarks_come_near_the_exact_posterior(monkeypatch):
    model, (inputs, _) = random_member(log_roughness=-20.0), draw(1, 450)
    y = np.sin(2 * inputs.plain).sum(-1)
    mean, variance = moments(model, inputs, y, 400)
    monkeypatch.setattr(readouts, "EXACT_ROWS", 250)
    near_mean, near_variance = moments(model, inputs, y, 400)
    assert 0 < np.max(np.abs(near_mean - mean) / np.sqrt(variance)) < 0.2
    np.testing.assert_allclose(near_variance, variance, rtol=0.1)


def described(model, inputs, y, present):
    rows = model.prior.rows(inputs)
    residual = np.where(present, y - rows.mean, 0)
    return likelihood.Described(model.prior, rows, residual, present)


def test_the_loss_is_the_student_t_density_with_its_gradient(float64):
    model, (inputs, y) = random_member(), draw(1, 8)
    episodes = described(model, inputs, y, np.arange(8)[None] < 6)
    wanted = -density(*dense(model, part(inputs, np.s_[:6]))).logpdf(y[0, :6]) / 6
    assert jax.jit(likelihood.bayes_loss)(episodes) == pytest.approx(wanted, rel=1e-5)

    def loss(features, residual):
        rows = episodes.rows._replace(features=features)
        return likelihood.bayes_loss(episodes._replace(rows=rows, residual=residual))

    check_grads(jax.jit(loss), (episodes.rows.features, episodes.residual), order=1, modes=["rev"])


@pytest.mark.parametrize(("platform", "loops"), [("cpu", True), ("cuda", False)])
def test_only_a_cpu_takes_its_cholesky_factors_one_at_a_time(platform, loops):
    traced = jax.jit(likelihood._solved).trace(np.ones((3, 4, 4), "f"), np.ones((3, 4), "f"))
    assert ("while" in traced.lower(lowering_platforms=(platform,)).as_text()) == loops


def test_attention_is_an_entry_of_the_attention_product_in_training_and_prediction(float64):
    matrix = np.random.default_rng(3).normal(size=(K, K))
    model = random_member(attention=readouts.Attention(matrix, np.array([-1.0, 0.0, 0.5])))
    inputs, y = draw(1, 8)
    rows, total = model.prior.rows(inputs), 0
    for n in range(8):
        mean, variance = np.array(moments(model, inputs, y, n))[:, 0, 0]
        prompt = np.vstack([rows.features[0, : n + 1, :K].T, [*(y - rows.mean)[0, :n], 0]])
        product = prompt @ prompt.T @ scipy.linalg.block_diag(matrix.T, 0) @ prompt / max(n, 1)
        assert mean == pytest.approx(rows.mean[0, n] + product[-1, -1])
        total -= scipy.stats.norm.logpdf(y[0, n], mean, np.sqrt(variance))
    episodes = described(model, inputs, y, np.ones((1, 8), bool))
    got = jax.jit(likelihood.attention_loss)(episodes, model.attention)
    assert got == pytest.approx(total / 8)


def test_warped_moments_match_quadrature():
    warp, (nodes, weights) = Warp(2.0, 0.7, 1.3), np.polynomial.hermite_e.hermegauss(60)
    y = 2.0 * np.sinh(0.7 + 1.3 * (0.4 + 0.5 * nodes))
    np.testing.assert_allclose(warp.forward(y), 0.4 + 0.5 * nodes, atol=1e-12)
    mean = np.average(y, weights=weights)
    wanted = mean, np.average((y - mean) ** 2, weights=weights)
    np.testing.assert_allclose(warp.moments(np.array(0.4), np.array(0.25)), wanted)


def test_the_divergence_is_that_of_two_normals_and_the_prior_nearly_minimises_it(float64):
    rng = np.random.default_rng(0)
    mean, spread = rng.normal(size=(6, 4)) * np.arange(1, 5), rng.uniform(0.5, 1, (6, 4))
    second = mean**2 + spread**2
    variances = np.asarray(variational.prior_variances(jnp.asarray(second)))
    weight, assumed = scipy.stats.norm(mean[0, 0], spread[0, 0]), variances[0, 0] ** 0.5
    wanted = weight.expect(lambda w: weight.logpdf(w) - scipy.stats.norm.logpdf(w, 0, assumed))
    got = variational.divergence(second, np.log(spread), variances)
    assert got[0, 0] == pytest.approx(wanted)

    def total(logs):
        product = np.exp(logs[:6, None] + logs[6:])
        return np.sum((second / product - 1 + np.log(product)) / 2 - np.log(spread))

    assert got.sum() == pytest.approx(scipy.optimize.minimize(total, np.zeros(10)).fun, rel=0.01)


@pytest.mark.parametrize("exact_rows", [512, 4])
def test_the_joint_covariance_is_that_of_a_dense_solve(exact_rows, monkeypatch):
    """Landmarks are exact where the residual kernel is nothing."""
    monkeypatch.setattr(readouts, "EXACT_ROWS", exact_rows)
    model, (inputs, y) = random_member(log_amplitude=-1.0 if exact_rows > 5 else -15.0), draw(1, 9)
    _, covariance, noise = adapted(model, inputs, y, 5).joint(placed(inputs, np.s_[5:]))
    total = covariance[0] + np.diag(noise[0])
    np.testing.assert_allclose(total.diagonal(), moments(model, inputs, y, 5)[1][0])
    mean, gram, freedom = dense(model, inputs)
    misfit = (y[0] - mean)[:5] @ np.linalg.solve(gram[:5, :5], (y[0] - mean)[:5])
    wanted = np.linalg.inv(np.linalg.inv(gram)[5:, 5:]) * (freedom - 2 + misfit) / (freedom + 3)
    np.testing.assert_allclose(total, wanted, atol=1e-8)


@pytest.mark.parametrize("seed", range(4))
def test_stacking_solves_its_constrained_problem(seed):
    rng = np.random.default_rng(seed)
    errors = rng.normal(size=(5, 5)) @ rng.normal(size=(5, 40)) + 2 * rng.normal(size=40)
    matrix = errors @ errors.T / 40
    wanted = scipy.optimize.minimize(
        lambda w: w @ matrix @ w,
        np.full(5, 0.2),
        bounds=[(0, 1)] * 5,
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
        tol=1e-12,
    )
    np.testing.assert_allclose(stacking.least_on_simplex(matrix), wanted.x, atol=1e-4)
