"""Building, caching and doing without the kernel."""

import functools
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from measureflow import InputError, Measure, MeasureflowWarning, Network
from measureflow.cache import cache_folder
from measureflow.networks.kernel import compiler
from measureflow.networks.noise import standard_normal

USE_KERNEL = """
import numpy as np, measureflow as mf
measure = mf.Measure.of({"a": np.ones((3, 1)), "w": np.ones((3, 1))})
print(mf.Network("tanh", "fused")(measure, np.ones((1, 1)))[0, 0])
"""


@pytest.fixture
def fresh(monkeypatch, tmp_path):
    """As if nothing had been built or said yet. JAX refuses a second handler of one name."""
    monkeypatch.setenv("MEASUREFLOW_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *_, **__: None)
    for name in "_register", "_give_notice":
        monkeypatch.setattr(compiler, name, functools.cache(getattr(compiler, name).__wrapped__))
    return tmp_path


@pytest.fixture
def stand_in(fresh, fused, monkeypatch):
    """Sources that build at once."""
    (sources := fresh / "sources").mkdir()
    (sources / "sums.c").write_text("void measureflow_handler() {}\n")
    monkeypatch.setattr(compiler, "SOURCES", sources)
    return sources / "sums.c"


def kernels():
    return cache_folder() / "kernels"


def load_again(name="tanh", bits=32):
    compiler._register.cache_clear()
    assert compiler.obstacle(name, bits) is None
    return {path.name: path.stat().st_mtime_ns for path in kernels().glob("*")}


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("PATH", "", "no C compiler was found"),
        ("CC", "no-such-compiler", "CC=no-such-compiler was not found"),
        ("CC", "false", "could not build the fused kernel"),
    ],
)
def test_without_a_compiler(fresh, on_cpu, monkeypatch, variable, value, cause):
    if value == "false" and not shutil.which(value):
        pytest.skip("needs the program false")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv(variable, value)
    measure, x = Measure.of({"a": np.ones((200, 1)), "w": np.ones((200, 1))}), np.ones((200, 1))
    with pytest.warns(MeasureflowWarning, match=cause) as notices:
        features = Network("tanh")(measure, x), Network("tanh")(measure, x)
    assert len(notices) == 1
    assert "\n" not in str(notices[0].message)
    np.testing.assert_allclose(features, np.tanh(1), rtol=1e-5)
    with pytest.raises(InputError, match=cause):
        Network("tanh", "fused")(measure, x)
    key = jax.random.key(0)
    np.testing.assert_array_equal(standard_normal(key, (5001,)), jax.random.normal(key, (5001,)))


def test_no_notice_when_the_kernel_would_not_be_used(fresh, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    sizes = {"input_dim": 2, "num_features": 1, "dtype": "float32"}
    with warnings.catch_warnings(action="error"):
        assert Network().chosen_backend(width=2, samples=2, **sizes) == "xla"
        assert Network(backend="xla").chosen_backend(width=999, samples=999, **sizes) == "xla"


def test_the_cache_is_reused_until_something_changes(stand_in, monkeypatch):
    first = load_again()
    assert len(first) == 1
    assert load_again() == first
    assert len(load_again(bits=64)) == 2
    stand_in.write_text(stand_in.read_text() + "// changed\n")
    assert len(load_again()) == 3
    monkeypatch.setattr(compiler.jaxlib, "__version__", "99.0")
    assert len(load_again()) == 4
    run = compiler._run  # the same command on another CPU defines other macros
    monkeypatch.setattr(compiler, "_run", lambda command: run(command) + "#define __NEW_SIMD__ 1")
    assert len(load_again()) == 5
    assert len(load_again("relu")) == 6


@pytest.mark.parametrize(
    "damage",
    [
        lambda _: b"not a library",
        lambda whole: whole[:5000],
        lambda whole: whole[:999].ljust(len(whole)),
    ],
    ids=["replaced", "cut", "blanked"],
)
def test_a_damaged_cache_is_rebuilt(stand_in, fresh, monkeypatch, damage):
    (name,) = load_again()
    whole = (kernels() / name).read_bytes()
    monkeypatch.setenv("MEASUREFLOW_CACHE", str(fresh / "other"))
    kernels().mkdir(parents=True)
    (kernels() / name).write_bytes(damage(whole))
    assert list(load_again()) == [name]
    assert (kernels() / name).read_bytes() == whole


def test_a_cache_that_cannot_be_written_is_done_without(stand_in, fresh):
    (fresh / "cache").write_text("a file where the folder should be")
    assert load_again() == {}


def test_a_compile_error_is_named(stand_in):
    stand_in.write_text("#error the cause\n")
    assert "the cause" in compiler.obstacle("tanh", 32)
    assert not list(kernels().iterdir())


def test_processes_that_build_at_once(python, fused, tmp_path):
    environment = {"MEASUREFLOW_CACHE": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    if shutil.which("clang"):  # so that the handlers meet a second compiler too
        environment["CC"] = "clang"
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: python(USE_KERNEL, **environment), range(2)))
    assert [float(run.stdout) for run in runs] == pytest.approx([np.tanh(1)] * 2, rel=1e-6)
    assert [path.suffix for path in (tmp_path / "kernels").iterdir()] == [".so"]
