"""Sums over pairs against dense sums in NumPy, on the CPU or on a GPU if JAX has one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import measureflow as mf
from measureflow.landscape import kernels
from measureflow.networks import tiled
from measureflow.networks.pairs import Cloud, soft_minimum

CLOSE = {"float32": 1e-5, "float64": 1e-12}
KERNELS = {
    "gaussian": lambda **options: kernels.Gaussian(0.8, **options),
    "laplace": lambda **options: kernels.Laplace(0.8, **options),
    "distance": kernels.Distance,
    "logarithm": kernels.Logarithm,
}


def cloud(count, dim, dtype, seed=0):
    random = np.random.default_rng(seed)
    points, weights = random.normal(size=(count, dim)), random.dirichlet(np.ones(count))
    return Cloud((points / dim**0.5).astype(dtype), weights[:, None].astype(dtype))


def wide(*clouds):
    return [np.asarray(array, float) for each in clouds for array in each]


def assert_close(got, wanted, dtype):
    for mine, right in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert mine.dtype == dtype
        assert np.abs(mine - right).max() <= CLOSE[dtype] * np.abs(right).max()


@pytest.mark.parametrize(
    ("name", "dtype", "dim", "backend"),
    [
        ("gaussian", "float32", 20, "fused"),
        ("logarithm", "float32", 2, "fused"),
        ("laplace", "float64", 3, "fused"),
        ("distance", "float64", 1, "fused"),
        *((name, "float64", 3, "xla") for name in KERNELS),
    ],
)
def test_values_gradients_and_hessian_products(dense_pairs, name, dtype, dim, backend, request):
    if backend == "fused":
        request.getfixturevalue("fused")
    else:
        request.getfixturevalue("monkeypatch").setattr(tiled, "CPU_TILE", 2**17)
    radial = KERNELS[name](backend=backend).radial()
    own, other, moves = cloud(643, dim, dtype), cloud(77, dim, dtype, 1), cloud(643, dim, dtype, 2)
    own.points[5] = own.points[600] = other.points[3]

    def energy(own, other):
        return radial.total(own) / 2 - radial.total(own, other)

    @jax.jit
    def everything(own, other, moves):
        slopes = jax.jvp(lambda own: jax.grad(energy)(own, other), (own,), (moves,))
        return energy(own, other), slopes, jax.grad(energy, 1)(own, other)

    with jax.enable_x64(dtype == "float64"):
        got = jax.tree.map(np.asarray, everything(own, other, moves))
    (x, p, y, q), (dx, dp), rate = wide(own, other), wide(moves), radial.rate
    inside = dense_pairs(name, rate, x, p, x, p, (dx, dp, dx, dp))
    across = dense_pairs(name, rate, x, p, y, q, (dx, dp, 0 * y, 0 * q))
    slopes = [a - b for a, b in zip(inside, across, strict=True)]
    value = np.sum(p * (inside[1] / 2 - across[1]))
    assert_close(
        got,
        [
            value,
            slopes,
            dense_pairs(name, rate, y, -q, x, p)[0],
            -dense_pairs(name, rate, y, q, x, p)[1],
        ],
        dtype,
    )


@pytest.mark.parametrize(("name", "dim"), [("gaussian", 20), ("logarithm", 2)])
def test_far_clusters_and_nearly_equal_points_keep_their_digits(dense_pairs, fused, name, dim):
    own = cloud(200, dim, "float32")
    own.points[100:] += 3000
    own.points[1] = np.nextafter(own.points[0], np.float32(9))
    radial = KERNELS[name](backend=fused).radial()
    got = jax.jit(radial.gradient)(own, own)
    wanted = dense_pairs(name, radial.rate, *wide(own, own))
    for rows in slice(0, 2), slice(2, 100), slice(100, 200):
        assert_close([np.asarray(a)[rows] for a in got], [a[rows] for a in wanted], "float32")


def test_runs_of_points_that_use_one_column_of_weights_or_none(dense_pairs, fused):
    rng, used = np.random.default_rng(0), np.array([[0, 0, 1], [1, 0, 0], [0, 0, 0], [1, 1, 0]])
    own, other = (
        cloud(count, 2, "float32", count)._replace(weights=rng.random((count, 3), "float32"))
        for count in (600, 77)
    )
    own.weights[:] *= used.repeat(150, 0)
    radial = kernels.Logarithm(backend=fused).radial()
    wanted = dense_pairs("logarithm", radial.rate, *wide(own, other))
    assert_close(jax.jit(radial.gradient)(own, other), wanted[:2], "float32")


def test_every_transformation_agrees_with_xla(fused, float64):
    own, other = cloud(40, 3, "float64"), cloud(30, 3, "float64", 1)
    rates = jnp.array([0.5, 2.0])

    def derivatives(backend):
        radial = kernels.Laplace(backend=backend).radial()

        def energy(x, rate):
            return radial._replace(rate=rate).total(own._replace(points=x), other)

        def squared_slope(x, rate):
            return jnp.sum(jax.grad(energy)(x, rate) ** 2)

        def third(x, rate):
            return jax.jvp(lambda x: jax.grad(squared_slope)(x, rate), (x,), (x,))

        def both(rate):
            return jax.grad(energy, 1)(own.points, rate), third(own.points, rate)

        return jax.jit(jax.vmap(both))(rates)

    assert_close(derivatives(fused), derivatives("xla"), "float64")


def test_a_step_meets_each_pair_in_one_pass(fused):
    own = mf.Measure.of(cloud(600, 20, "float32").points)
    energy = mf.landscape.interaction_energy(kernels.Gaussian(backend=fused))
    program = jax.jit(jax.value_and_grad(energy)).lower(own).as_text()
    assert program.count("custom_call @measureflow_") == 1


def test_a_subclass_with_another_formula_is_not_fused():
    class Doubled(kernels.Gaussian):
        def __call__(self, x, y):
            return 2 * super().__call__(x, y)

    measure = mf.Measure.of(cloud(70, 20, "float32").points)
    doubled, plain = (mf.landscape.interaction_energy(k()) for k in (Doubled, kernels.Gaussian))
    assert doubled(measure) == pytest.approx(2 * float(plain(measure)), rel=1e-5)
    apart = mf.landscape.interaction_energy(kernels.Gaussian(), singular=True)
    assert apart(measure) == pytest.approx(float(plain(measure)) - 0.5 / 70, rel=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_soft_minimum(backend, dtype, monkeypatch):
    monkeypatch.setattr(tiled, "CPU_TILE", 2**15)
    (x, _), (y, weights) = cloud(45, 2, dtype), cloud(1301, 2, dtype, 1)
    x, y, weights, offsets = 9 * x, 9 * y, weights[:, 0], np.linspace(-200, 9, 1301, dtype=dtype)
    weights[:700] = 0
    with jax.enable_x64(dtype == "float64"):
        got = jax.jit(lambda *a: soft_minimum(backend, *a, slope=True))(x, y, weights, offsets)
    gaps = x[:, None].astype(float) - y[700:]
    z = offsets[700:] + np.log(weights[700:], dtype=float) - (gaps**2).sum(-1) / 2
    wanted = -logsumexp(z, axis=1), np.einsum("ij,ijc->ic", softmax(z, axis=1), gaps)
    assert_close(jax.tree.map(np.asarray, got), wanted, dtype)
    shapes = jax.eval_shape(lambda *a: soft_minimum("xla", *a), x, y, weights, offsets)
    assert (shapes.value.shape, shapes.slope.shape) == ((45,), (45, 0))


def test_refusals():
    points = mf.Measure.of(np.ones((4, 2)))
    with pytest.raises(mf.InputError, match=r"has the shape \(3,\)"):
        mf.landscape.squared_mmd(points)(mf.Measure.of(np.ones((4, 3))))
    with pytest.raises(mf.InputError, match="not both"):
        mf.landscape.squared_mmd(points, bandwidth=2, kernel=kernels.Distance())
    with pytest.raises(mf.InputError, match=r"Gaussian\(1.0\)"):
        mf.landscape.interaction_energy(kernels.Gaussian)
