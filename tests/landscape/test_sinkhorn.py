import jax
import jax.numpy as jnp
import numpy as np
import ot
import pytest

import measureflow as mf
from measureflow.landscape import sinkhorn_divergence

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(70, 2)), 0.5 * RANDOM.normal(size=(60, 2)) + 1
P, Q = RANDOM.dirichlet(3 * np.ones(70)), RANDOM.dirichlet(3 * np.ones(60))
EPSILON = 0.1


def by_pot(x, p, epsilon=EPSILON):
    """The divergence, and its gradient in ``x``."""

    def cost(y, q, z, r):
        squares = ot.dist(y, z) / 2
        plan = ot.sinkhorn(q, r, squares, epsilon, stopThr=1e-13, numItermax=10**5, warn=False)
        value = np.sum(plan * (squares + epsilon * np.log(plan / np.outer(q, r))))
        return value, q[:, None] * y - plan @ z

    (cross, pull), (own, push) = cost(x, p, Y, Q), cost(x, p, x, p)
    return cross - own / 2 - cost(Y, Q, Y, Q)[0] / 2, pull - push


def test_the_value_and_both_derivatives_match_pot(float64):
    energy, measure = sinkhorn_divergence(mf.Measure.of(Y, Q), EPSILON), mf.Measure.of(X, P)
    value, slopes = jax.jit(jax.value_and_grad(energy))(measure)
    wanted, gradient = by_pot(X, P)
    assert value == pytest.approx(wanted, rel=1e-7)
    np.testing.assert_allclose(slopes.particles, gradient, atol=1e-7)

    move, step = RANDOM.normal(size=X.shape), 1e-4
    ahead, behind = (by_pot(X + s * move, P)[1] for s in (step, -step))
    product = mf.landscape.hessian_operator(energy, measure)(move) * P[:, None]
    np.testing.assert_allclose(product, (ahead - behind) / (2 * step), atol=1e-4)

    def along_move(x):  # tiny, since a solver may take a small vector for zero
        return 1e-20 * jnp.vdot(jax.grad(energy)(measure.moved_to(x)).particles, move)

    in_reverse = 1e20 * jax.jit(jax.grad(along_move))(X)
    np.testing.assert_allclose(in_reverse, (ahead - behind) / (2 * step), atol=1e-4)

    shift = P * (X[:, 0] - P @ X[:, 0])
    ahead, behind = (by_pot(X, P + s * shift)[0] for s in (step, -step))
    assert slopes.weights @ shift == pytest.approx((ahead - behind) / (2 * step), rel=1e-4)


def test_float32_keeps_its_digits_at_any_large_epsilon():
    @jax.jit
    def found(epsilon):
        energy = sinkhorn_divergence(mf.Measure.of(Y, Q), epsilon)
        return jax.value_and_grad(energy)(mf.Measure.of(X, P))

    shift = P @ X - Q @ Y  # all that is left as epsilon grows
    for epsilon in 1e6, 1e8, 1e38:
        value, slopes = found(epsilon)
        assert value == pytest.approx(shift @ shift / 2, rel=1e-5)
        np.testing.assert_allclose(slopes.weights, (X - P @ X) @ shift, atol=2e-5)
    move = P * (X[:, 0] ** 2 - P @ X[:, 0] ** 2)
    for epsilon in 10.0, 100.0, 1e4:
        (value, slopes), (wanted, gradient) = found(epsilon), by_pot(X, P, epsilon)
        assert value == pytest.approx(wanted, rel=1e-5)
        np.testing.assert_allclose(slopes.particles, gradient, atol=2e-6)
        ahead, behind = (by_pot(X, P + s * move, epsilon)[0] for s in (1e-3, -1e-3))
        assert slopes.weights @ move == pytest.approx((ahead - behind) / 2e-3, abs=5e-5)


def test_a_shifted_cloud_costs_half_the_squared_shift():
    energy = sinkhorn_divergence(mf.Measure.of(X), EPSILON, backend="xla")
    shifts = np.array([[0.3, -0.4], [3000, 4000]], np.float32)
    both = jax.vmap(jax.value_and_grad(lambda shift: energy(mf.Measure.of(X + shift))))
    values, slopes = jax.jit(both)(shifts)
    np.testing.assert_allclose(values, [0.125, 12.5e6], rtol=1e-4)
    np.testing.assert_allclose(slopes, shifts, rtol=1e-3)


def test_it_says_when_it_has_not_converged():
    energy = sinkhorn_divergence(mf.Measure.of(Y), 0.01, max_iterations=30, backend="xla")
    with pytest.raises(mf.ComputationError, match="did not converge in 30 steps"):
        energy(mf.Measure.of(X))
    with pytest.warns(mf.MeasureflowWarning, match="did not converge"):
        assert jnp.isnan(jax.jit(energy)(mf.Measure.of(X)))
        jax.effects_barrier()


def test_a_target_in_float32_serves_a_cloud_in_float64():
    energy = sinkhorn_divergence(mf.Measure.of(Y[:12]), 1.0, max_iterations=200)
    with jax.enable_x64(True):
        assert abs(energy(mf.Measure.of(Y[:12]))) < 1e-6
