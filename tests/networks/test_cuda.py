"""The CUDA source: it compiles for a GPU, and its arithmetic and indexing hold on the host."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import measureflow as mf
from measureflow.landscape import kernels
from measureflow.networks import backends, pairs
from measureflow.networks.kernel import calls, compiler, cuda

RANDOM = np.random.default_rng(0)


@pytest.fixture
def host_as_gpu(monkeypatch):
    """The GPU's whole path, with g++ in nvcc's place. Two parts make each longer than a run."""
    if not shutil.which("g++") or jax.default_backend() != "cpu":
        pytest.skip("needs g++, and JAX on the CPU")
    shim = Path(__file__).with_name("host_cuda.h")
    command = ["g++", "-std=c++20", "-w", "-fPIC", "-include", str(shim), "-x", "c++"]
    monkeypatch.setattr(cuda, "command", lambda: command)
    monkeypatch.setattr(cuda, "architecture", lambda: 90)
    monkeypatch.setattr(cuda, "PLATFORM", "cpu")
    monkeypatch.setattr(calls, "_GPU_SHORTEST_PART", 520)
    for module in backends, pairs:
        monkeypatch.setattr(module, "on_gpu", lambda: True)


def layer(backend):
    neurons = {"a": np.sin(np.arange(1101 * 2)).reshape(-1, 2), "w": np.cos(np.arange(1101 * 3))}
    measure = mf.Measure.of(neurons | {"w": neurons["w"].reshape(-1, 3)})
    network = mf.Network("gelu", backend)
    return lambda x: jnp.sum(
        network(measure.moved_to(jax.tree.map(x[0, 0].__mul__, measure.particles)), x) ** 2
    )


def mmd(backend):
    target = mf.Measure.of(np.sin(np.arange(1101 * 3) ** 2).reshape(-1, 3), np.arange(1.0, 1102))
    kernel = kernels.Logarithm(backend=backend)
    return lambda x: kernel.mean(mf.Measure.of(x, 2 + jnp.sin(x[:, 0])), target)


def softmin(backend):
    y, offsets = jnp.sin(jnp.arange(1101 * 3) ** 2).reshape(-1, 3), jnp.linspace(-9, 9, 1101)

    def total(x):
        value, slope = pairs.soft_minimum(backend, x, y, 1 + y[:, 0], offsets, slope=True)
        return jnp.sum(value**2) + jnp.sum(slope * x)

    return total


@pytest.mark.parametrize("case", [layer, mmd, softmin])
def test_on_the_host(case, host_as_gpu, float64):
    x, move = RANDOM.normal(size=(2, 259, 3))

    def results(backend):
        function = case(backend)
        if case is softmin:  # whose derivatives are XLA's
            return jax.jit(jax.vmap(function))(np.stack([x, move]))
        return jax.jit(lambda x, move: jax.jvp(jax.value_and_grad(function), (x,), (move,)))(
            x, move
        )

    for got, wanted in zip(*map(jax.tree.leaves, (results("fused"), results("xla"))), strict=True):
        assert np.abs(got - wanted).max() < 1e-12 * np.abs(wanted).max()


@pytest.mark.parametrize(("kernel", "bits"), [("tanh", 32), ("laplace", 64), ("softmin", 32)])
def test_nvcc_compiles_it(kernel, bits, monkeypatch, tmp_path):
    if not cuda.nvcc():
        pytest.skip("needs nvcc")
    monkeypatch.setattr(cuda, "architecture", lambda: 90)
    command, source, _ = compiler._recipe(kernel, bits, (1, 1))
    assert b"add_up" in compiler._build(command, source, tmp_path).read_bytes()


def test_without_nvcc_there_is_a_notice_or_an_error(host_as_gpu, monkeypatch):
    monkeypatch.setattr(cuda, "command", lambda: None)
    sizes = {"width": 10**5, "samples": 10**4, "input_dim": 7, "num_features": 1}
    with pytest.warns(mf.MeasureflowWarning, match=r"nvcc.*measureflow\[cuda\]"):
        assert mf.Network().chosen_backend(**sizes, dtype="float32") == "xla"
    with pytest.raises(mf.InputError, match="nvcc, was not found"):
        mf.Network(backend="fused").chosen_backend(**sizes, dtype="float32")
    with pytest.raises(mf.InputError, match="at most 128 inputs"):
        mf.Network(backend="fused").chosen_backend(**sizes | {"input_dim": 999}, dtype="float32")
