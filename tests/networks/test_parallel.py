"""Threads and devices change nothing, and never deadlock."""

import os
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from measureflow import Measure, Network

SETUP = """
import hashlib, jax, numpy as np, measureflow as mf
from measureflow.networks.noise import standard_normal
random = np.random.default_rng(0)
shapes = {"a": (301, 3), "w": (301, 9), "b": 301}
measure = mf.Measure.of({name: random.normal(size=shape) for name, shape in shapes.items()})
x = standard_normal(jax.random.key(0), (2000, 9))
"""

DIGEST = """
features, pull_back = jax.vjp(mf.Network("tanh", "fused"), measure, x)
arrays = jax.tree.leaves((x, features, pull_back(features)[0].particles))
print(hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays)).hexdigest())
"""

ON_A_MESH = """
def results(network):
    gradient = jax.grad(lambda *a: (network(*a) ** 2).sum(), (0, 1))
    return jax.jit(lambda *a: jax.jvp(gradient, a, a))(measure, x)

mesh = jax.sharding.Mesh(np.array(jax.devices()), ("neurons",))
assert mesh.size == 4
network = mf.Network("tanh", BACKEND, mesh)
split, whole = results(network), results(mf.Network("tanh", "xla"))
for got, wanted in zip(jax.tree.leaves(split), jax.tree.leaves(whole)):
    np.testing.assert_allclose(got, wanted, atol=1e-4 * abs(wanted).max())
by_neuron = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("neurons"))
measure = jax.device_put(jax.tree.map(lambda leaf: leaf[:300], measure), by_neuron)
x = np.asarray(x)
program = jax.jit(lambda *a: network(*a)).lower(measure, x).compile().as_text()
print(*(line for line in program.splitlines() if " all-reduce(" in line or " all-gather(" in line))
"""


def test_python_threads_all_get_the_same_bits(fused):
    random = np.random.default_rng(0)
    measure = Measure.of({"a": random.normal(size=(100, 3)), "w": random.normal(size=(100, 9))})
    x = random.normal(size=(3000, 9))
    gradient = jax.jit(jax.grad(lambda m: (Network("tanh", fused)(m, x) ** 2).sum()))
    first = np.asarray(gradient(measure).particles["w"])
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda _: np.asarray(gradient(measure).particles["w"]), range(200))
    assert {result.tobytes() for result in results} == {first.tobytes()}


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cannot restrict the cores")
def test_one_core_gives_the_same_bits_as_all(python, fused, on_cpu, capsys):
    one_core = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    exec(SETUP + DIGEST, {})
    assert python(one_core + SETUP + DIGEST).stdout == capsys.readouterr().out


def test_a_mesh_sums_only_the_features(python, backend):
    script = SETUP + ON_A_MESH.replace("BACKEND", repr(backend))
    collectives = python(script, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu").stdout
    assert collectives.count(" all-") == 1
    assert "f32[2000,3]" in collectives
