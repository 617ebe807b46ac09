import jax
import numpy as np
import pytest
from scipy import stats

from measureflow.networks.noise import standard_normal

draw = jax.jit(standard_normal, static_argnums=(1, 2))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-9)])
def test_a_seed_means_the_same_with_and_without_the_kernel(
    dtype, tolerance, fused, on_cpu, float64
):
    key, shape = jax.random.key(2**40 + 3), (301, 1013)
    assert "measureflow_normal" in str(jax.make_jaxpr(draw, (1, 2))(key, shape, dtype))
    ours, theirs = draw(key, shape, dtype), jax.random.normal(key, shape, dtype)
    assert ours.dtype == dtype
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)  # XLA rounds more in the tails
    assert np.median(np.abs(ours - theirs)) < 2 * np.finfo(dtype).eps


def test_law_tails_and_independence():
    x, y = (np.asarray(draw(jax.random.key(s), (1000, 1000), "float32"), float) for s in (0, 1))
    assert stats.kstest(x.ravel(), "norm").pvalue > 1e-3
    for power, mean, variance in (1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96):
        assert abs(np.mean(x**power) - mean) < 4 * np.sqrt(variance / x.size)
    assert stats.binomtest(int(np.sum(np.abs(x) > 4)), x.size, 2 * stats.norm.sf(4)).pvalue > 1e-3
    for other in y, *(np.roll(x, lag) for lag in (1, 16, 64, 1000, 1024, 4096)):
        assert abs(np.mean(x * other)) < 4 / np.sqrt(x.size)
    largest = np.linalg.norm(x, 2) / np.sqrt(1000)
    assert largest == pytest.approx(2, abs=0.03)  # the edge of the Marchenko-Pastur law


def test_vmap_over_keys():
    keys = jax.random.split(jax.random.key(0), (2, 3))
    together = jax.jit(jax.vmap(jax.vmap(lambda key: standard_normal(key, (5001,)))))(keys)
    for index in np.ndindex(2, 3):
        np.testing.assert_allclose(together[index], draw(keys[index], (5001,), float), atol=1e-6)


@pytest.mark.parametrize("kind", ["raw", "rbg"])
def test_other_kinds_of_key(kind):
    key = jax.random.PRNGKey(1) if kind == "raw" else jax.random.key(1, impl=kind)
    wanted = jax.random.normal(key, (5001,))
    np.testing.assert_allclose(draw(key, (5001,), float), wanted, atol=1e-4)
