"""Both backends against closed forms in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from measureflow import InputError, Measure, Network
from measureflow.activations import NAMED
from measureflow.networks import tiled
from measureflow.networks.kernel import cuda

ACTIVATIONS = [name for name, row in NAMED.items() if row.jet]
TOLERANCE = {"float32": 2e-5, "float64": 1e-12}


def problem(width, samples, d, k, dtype="float32", bias=True, seed=0):
    random = np.random.default_rng(seed)
    particles = {"a": random.normal(size=(width, k)), "w": random.normal(size=(width, d)) / d**0.5}
    if bias:
        particles["b"] = random.normal(size=width)
    measure = Measure(particles, random.dirichlet(np.full(width, 3.0)))
    x, g = random.normal(size=(samples, d)), random.normal(size=(samples, k))
    return jax.tree.map(lambda array: array.astype(dtype), (measure, x, g))


def value_and_pullback(network, measure, x, g):
    value, pull_back = jax.vjp(network, measure, x)
    return value, *pull_back(g)


def closed_form(jet, measure, x, g):
    measure, x, g = jax.tree.map(lambda array: array.astype(float), (measure, x, g))
    neurons, weights = measure.particles, measure.weights[:, None]
    hidden, slope, _ = jet(x @ neurons["w"].T + neurons.get("b", 0))
    gain = slope * (g @ (weights * neurons["a"]).T)
    slopes = {"a": weights * (hidden.T @ g), "w": gain.T @ x, "b": gain.sum(0)}
    by_weight = np.sum(neurons["a"] * (hidden.T @ g), axis=1)
    by_measure = Measure({name: slopes[name] for name in neurons}, by_weight)
    return hidden @ (weights * neurons["a"]), by_measure, gain @ neurons["w"]


def assert_close(got, wanted, tolerance):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


def check(jets, activation, backend, arrays):
    network, dtype = Network(activation, backend), arrays[1].dtype
    got = jax.jit(lambda *arrays: value_and_pullback(network, *arrays))(*arrays)
    assert got[0].dtype == dtype
    assert_close(got, closed_form(jets[activation], *arrays), TOLERANCE[dtype.name])


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_value_and_every_gradient(jets, activation, backend):
    check(jets, activation, backend, problem(70, 53, 7, 3))


@pytest.mark.parametrize("activation", sorted(NAMED.keys() - set(ACTIVATIONS)))
def test_an_activation_that_the_kernel_lacks_runs_on_xla(jets, activation):
    check(jets, activation, "auto", problem(70, 153, 7, 3))
    with pytest.raises(InputError, match="it has no activation"):
        Network(activation, "fused")(*problem(5, 4, 3, 2)[:2])


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_double_precision(jets, activation, fused, float64):
    check(jets, activation, fused, problem(70, 53, 7, 3, "float64"))


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1, 1),
        (3, 2100, 2, 1),  # few neurons: the samples are cut into parts
        (30_011, 2, 3, 2),
        (64, 64, 16, 6),  # exactly one tile
        (65, 49, 17, 7),
        (130, 601, 1031, 1),
        (1031, 1033, 3, 2),  # too large for the hidden layer to be kept
        (97, 101, 13, 64),
    ],
    ids=str,
)
def test_ragged_sizes(jets, sizes, fused, request):
    if sum(sizes[2:]) > cuda.MOST_NUMBERS:
        request.getfixturevalue("on_cpu")
    check(jets, "sin+cos", fused, problem(*sizes, bias=False))


@pytest.mark.parametrize("sizes", [(37, 53, 4, 3), (700, 3, 4, 3), (3, 700, 4, 3)], ids=str)
def test_ragged_tiles(jets, sizes, monkeypatch):
    monkeypatch.setattr(tiled, "CPU_TILE", 100)
    check(jets, "tanh", "xla", problem(*sizes))


def test_tiles_never_evaluate_a_users_activation_at_a_padded_zero(monkeypatch):
    monkeypatch.setattr(tiled, "CPU_TILE", 100)
    arrays = problem(37, 53, 4, 3)
    network = Network(lambda z: z * jnp.log(z * z))
    got = jax.jit(lambda *arrays: value_and_pullback(network, *arrays))(*arrays)
    wanted = closed_form(lambda z: (z * np.log(z * z), np.log(z * z) + 2, None), *arrays)
    assert_close(got, wanted, 1e-3)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_pointwise_out_to_extremes(jets, activation, dtype, fused, float64):
    sizes = np.concatenate([np.logspace(-30, 30, 601), np.linspace(0, 800, 8001), [3e38]])
    z = np.concatenate([sizes, -sizes, [np.inf, -np.inf, np.nan]]).astype(dtype)[:, None]
    one = np.ones((1, 1), dtype)
    neuron = Measure({"a": one, "w": one}, one[0])
    value, _, slope = jax.jit(value_and_pullback, static_argnums=0)(
        Network(activation, fused), neuron, z, np.ones_like(z)
    )
    with np.errstate(all="ignore"):
        wanted = jets[activation](z.astype(float))
    close = 10 * np.finfo(dtype).eps
    np.testing.assert_allclose(value, wanted[0], rtol=close, atol=close)
    # A GPU's quotient is off by two units in the last place, and silu's slope multiplies that by z.
    loose = 20 * close if activation == "silu" and jax.default_backend() != "cpu" else close
    np.testing.assert_allclose(slope, wanted[1], rtol=close, atol=loose)
    near_zero = np.abs(z) < 1
    np.testing.assert_allclose(
        value[near_zero], wanted[0][near_zero], rtol=close, atol=close * (activation == "sin+cos")
    )


@pytest.mark.parametrize("where", ["a", "w", "b", "x"])
def test_one_nan_is_seen(where, backend):
    measure, x, _ = problem(70, 53, 7, 3)
    (x if where == "x" else measure.particles[where])[-1] = np.nan
    spoiled = np.isnan(Network("relu", backend)(measure, x)).all(axis=1)
    assert spoiled[-1]
    assert spoiled.sum() == (1 if where == "x" else 53)


@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 0, 0), (None, None, 0)], ids=str)
def test_vmap(jets, in_axes, fused):
    members = [problem(70, 600, 7, 3, seed=seed) for seed in range(3)]
    members = [
        [(m if axis == 0 else members[0])[i] for i, axis in enumerate(in_axes)] for m in members
    ]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *members)
    arguments = [stacked[i] if axis == 0 else members[0][i] for i, axis in enumerate(in_axes)]
    network = Network("erf", fused)
    got = jax.jit(jax.vmap(lambda *a: value_and_pullback(network, *a), in_axes))(*arguments)
    wanted = [closed_form(jets["erf"], *member) for member in members]
    assert_close(got, jax.tree.map(lambda *leaves: np.stack(leaves), *wanted), 2e-5)


def test_gradient_through_nested_vmaps(fused, on_cpu):
    measures, xs, _ = zip(*(problem(9, 11, 130, 2, seed=seed) for seed in range(3)), strict=True)
    measures, xs = jax.tree.map(lambda *leaves: np.stack(leaves), *measures), np.stack(xs[:2])

    def gradient(backend):
        every_pair = jax.vmap(jax.vmap(Network("tanh", backend), (None, 0)), (0, None))
        return jax.jit(jax.grad(lambda *a: jnp.sum(every_pair(*a) ** 2), (0, 1)))(measures, xs)

    assert_close(gradient(fused), gradient("xla"), 2e-5)


def test_leading_axes_empty_batches_and_mixed_types(jets, backend):
    measure, x, g = problem(70, 12, 7, 3)
    network, whole = Network("tanh", backend), np.round(3 * x).astype(np.int32)
    wanted = closed_form(jets["tanh"], measure, whole, g)[0]
    assert_close(network(measure, whole.reshape(3, 4, 7)), wanted.reshape(3, 4, 3), 2e-5)
    assert_close(network(measure, whole[0]), wanted[0], 2e-5)
    assert network(measure, x[:0]).shape == (0, 3)


def test_memory_is_bounded_in_samples_and_width(backend, on_cpu):
    measure, x, _ = problem(20_000, 20_000, 4, 2)
    gradient = jax.grad(lambda measure: jnp.sum(Network("tanh", backend)(measure, x) ** 2))
    for function in gradient, lambda measure: jax.jvp(gradient, (measure,), (measure,))[1]:
        needed = jax.jit(function).lower(measure).compile().memory_analysis().temp_size_in_bytes
        assert needed < 100e6  # one hidden layer is 1,600 MB


def test_auto_follows_size_activation_and_precision(fused, on_cpu):
    sizes = {"width": 500, "samples": 1000, "input_dim": 20, "num_features": 5, "dtype": "float32"}
    assert Network().chosen_backend(**sizes) == "fused"
    assert Network().chosen_backend(**sizes | {"width": 3, "samples": 4}) == "xla"
    assert Network().chosen_backend(**sizes | {"dtype": jnp.bfloat16}) == "xla"
    assert Network(jnp.sin).chosen_backend(**sizes) == "xla"
    assert Network(backend="xla").chosen_backend(**sizes) == "xla"


def test_the_chosen_backend_is_the_one_that_runs(fused):
    for width in 2, 500:
        measure, x, _ = problem(width, 100, 7, 3)
        chosen = Network().chosen_backend(
            width=width, samples=100, input_dim=7, num_features=3, dtype="float32"
        )
        program = str(jax.make_jaxpr(Network())(measure, x))
        assert ("measureflow_" in program) == (chosen == "fused")


def test_on_another_device_auto_is_xla_and_fused_is_refused(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(cuda, "architecture", lambda: None)
    measure, x, _ = problem(500, 100, 7, 3)
    assert "measureflow_" not in str(jax.make_jaxpr(Network())(measure, x))
    with pytest.raises(InputError, match="for CPUs and NVIDIA"):
        Network(backend="fused")(measure, x)


def test_refusals():
    measure, x, _ = problem(5, 4, 3, 2)
    with pytest.raises(InputError, match="Unknown backend"):
        Network(backend="fast")
    with pytest.raises(InputError, match="this one is a function"):
        Network(jnp.sin, "fused")(measure, x)
    with pytest.raises(InputError, match=r"x \(4, 2\)"):
        Network()(measure, x[:, :2])
    for name, rows in measure.particles.items():
        with pytest.raises(InputError, match="a row for each of the 5 weights"):
            Network()(Measure(measure.particles | {name: rows[:4]}, measure.weights), x)
