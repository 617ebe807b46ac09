"""A user's own kernel, traced hyperparameters, and input that an energy must refuse."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import measureflow as mf
from measureflow import landscape
from measureflow.landscape import kernels

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(9, 2)), RANDOM.normal(size=(7, 2))
X[1], Y[0] = X[0], X[2]  # points meet within a cloud, and between the two


def distance(x, y):
    return jnp.linalg.norm(x - y)


def dense_mmd(kernel, x):
    return kernel(x, x).mean() - 2 * kernel(x, Y).mean() + kernel(Y, Y).mean()


def test_a_kernel_of_norms_has_its_slopes_where_points_meet(float64):
    def own(x, y):  # its value at a meeting depends on the place
        return (1 + x @ y) * jnp.exp(-distance(x, y)) - jnp.sum((x - y) ** 2) ** 0.75

    def dense(x, y):
        return (1 + x @ y.T) * np.exp(-cdist(x, y)) - cdist(x, y) ** 1.5

    energy, move = landscape.squared_mmd(mf.Measure.of(Y), kernel=own), RANDOM.normal(size=X.shape)
    slopes = jax.jit(jax.grad(energy))(mf.Measure.of(X)).particles
    ahead, behind = (dense_mmd(dense, X + step * move) for step in (1e-6, -1e-6))
    assert np.vdot(slopes, move) == pytest.approx((ahead - behind) / 2e-6, rel=1e-5)


@pytest.mark.parametrize(
    ("own", "named", "x"),
    [
        (lambda x, y: jnp.exp(-distance(x, y)), kernels.Laplace(), X),
        (lambda x, y: jnp.exp(-jnp.abs(x - y)), kernels.Laplace(), X[:, :1]),
    ],
)
def test_a_kink_exerts_no_force_in_svgd(own, named, x):
    def direction(kernel):
        return jax.jit(kernels.as_kernel(kernel).stein)(mf.Measure.of(x), x, 1.0)

    np.testing.assert_allclose(direction(own), direction(named), atol=1e-6)


def test_a_smooth_kernel_keeps_its_curvature_where_points_meet():
    energy = landscape.interaction_energy(lambda x, y: jnp.sum((x - y) ** 2.0))
    product = landscape.hessian_operator(energy, mf.Measure.of(0 * X))(X)
    np.testing.assert_allclose(product, 2 * (X - X.mean(0)), atol=1e-5)


def test_a_kernel_that_is_not_definite_is_refused():
    cloud, bowl = mf.Measure.of(X), landscape.potential_energy(lambda x: x @ x)
    for kernel in kernels.Distance(), kernels.Logarithm(), lambda x, y: -distance(x, y):
        with pytest.raises(mf.InputError, match="symmetric, positive definite"):
            mf.run(mf.Flow(bowl, mf.SVGD(0.1, kernel=kernel)), cloud, steps=1)
    for kernel in kernels.Logarithm(), distance, lambda x, y: x[0] * y[1]:
        with pytest.raises(mf.InputError, match="conditionally positive definite"):
            landscape.squared_mmd(cloud, kernel=kernel)


def test_a_bandwidth_can_be_traced():
    def mmd(bandwidth):
        return landscape.squared_mmd(mf.Measure.of(Y), bandwidth=bandwidth)(mf.Measure.of(X))

    def slope(x, y):
        return cdist(x, y) ** 2 * np.exp(-(cdist(x, y) ** 2) / 8) / 8

    got = jax.jit(jax.vmap(jax.grad(mmd)))(np.float32([2, -2]))
    np.testing.assert_allclose(got, [dense_mmd(slope, X), np.nan], rtol=1e-4)


def test_a_steppers_numbers_can_be_traced():
    def end(h):
        schedule = mf.Piecewise([0], [h])
        stepper = mf.Adam(h, betas=(h, h), schedule=schedule, weight_decay=h, reaction_rate=h)
        flow = mf.Flow(landscape.potential_energy(jnp.sum), stepper)
        return flow.step(flow.init(mf.Measure.of([3.0]), jax.random.key(0))).measure.particles[0]

    # The step is h^2 (1 + 3 h).
    assert jax.jit(jax.grad(end))(0.5) == pytest.approx(-3.25, rel=1e-4)
    with pytest.raises(mf.InputError, match="cannot trace it"):
        jax.eval_shape(mf.Plateau, 0.1)


@pytest.mark.parametrize(
    "build",
    [
        lambda h: mf.SVGD(h, h, h),
        lambda h: mf.Langevin(h, h, layer_rates={"a": h}, schedule=mf.Cosine(9, h)),
        lambda h: mf.LBFGS(weight_decay=h),
        lambda h: mf.Perturbation(h, length_scale=h),
        lambda h: mf.parts.HuberLoss(h),
        lambda h: mf.supervised.SymmetricPrior(2, h),
        lambda h: mf.parts.FreshDraws(mf.parts.Gaussian(2), jnp.sum, 4, noise=h),
        lambda h: mf.icl.Ridge(h),
        lambda h: mf.icl.Prompts(mf.parts.Gaussian(2), 4, noise=h),
    ],
)
def test_a_part_keeps_a_traced_number(build):
    held = []
    jax.eval_shape(lambda h: held.extend(jax.tree.leaves(build(h))), 0.5)
    assert any(isinstance(leaf, jax.core.Tracer) for leaf in held)


def test_a_bandwidth_whose_square_overflows():
    cloud = mf.Measure.of(RANDOM.normal(size=(70, 2)))
    energy = landscape.interaction_energy(kernels.Gaussian(1e20))
    assert jax.jit(energy)(cloud) == pytest.approx(0.5, rel=1e-5)


def test_bad_input_is_named():
    cloud, layers = mf.Measure.of(X), mf.Measure.of({"a": X[:, 0], "b": X[:, 1]})
    mmd, pairs = landscape.squared_mmd(layers), landscape.interaction_energy(distance)
    for message, call in [
        ("a point of the target", lambda: mmd(mf.Measure.of({"p": X[:, 0], "q": X[:, 1]}))),
        ("a point of the target", lambda: mmd(cloud)),
        ("one number", lambda: landscape.interaction_energy(jnp.subtract)(cloud)),
        ("one number", lambda: landscape.potential_energy(jnp.sin)(cloud)),
        ("a row for each", lambda: mf.Measure.of(X[:1]).moved_to(Y)),
        ("a row for each", lambda: pairs(mf.Measure(Y, cloud.weights))),
        ("must be a Measure", lambda: mmd(X)),
        ("must be a Measure", lambda: landscape.first_variation(pairs, X)),
        ("must be a Measure", lambda: landscape.spectrum(pairs, X)),
        ("must be a Measure", lambda: mf.Flow(pairs, mf.Adam(0.1)).init(X, jax.random.key(0))),
    ]:
        with pytest.raises(mf.InputError, match=message):
            call()
