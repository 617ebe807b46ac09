"""Sums over the pairs of two clouds of points, on the fused kernel or on XLA.

Memory grows with the number of points, and not with the number of pairs.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from measureflow.networks.backends import Backend, Sizes, choose, on_gpu
from measureflow.networks.kernel.calls import Side, added, on_its_device, partial_results
from measureflow.networks.kernel.derivatives import Arrays, Nonlinearity, gradient
from measureflow.networks.kernel.pairs import Pairs, fused_total, tiled_total
from measureflow.networks.tiled import map_rows


class Cloud(NamedTuple):
    points: Float[Array, "members dim"]
    weights: Float[Array, "members columns"]


class Radial(NamedTuple):
    """The function ``profile(rate * |x - y|^2)`` of two points."""

    profile: Nonlinearity
    rate: Float[ArrayLike, ""]
    backend: Backend

    def total(self, own: Cloud, other: Cloud | None = None) -> Float[Array, ""]:
        """The sum over all pairs, each weighted by the product of its weights.

        Without ``other``, ``own`` meets itself.
        """
        at = self._arrays(own, other)
        if not self._is_fused(at):
            value = tiled_total(self.profile.function, at)
        else:
            value = fused_total(Pairs(self.profile, on_gpu()), _with_fixed_rate(at))
        return 2 * value if other is None else value

    def gradient(self, own: Cloud, other: Cloud) -> Cloud:
        """The gradient of :meth:`total` in ``own``."""
        at = self._arrays(own, other)
        if not self._is_fused(at):
            return jax.grad(self.total)(own, other)
        slopes = gradient(Pairs(self.profile, on_gpu()), ("x", "p"), _with_fixed_rate(at))
        return Cloud(slopes["x"] * _stretch(at["rate"]), slopes["p"])

    def _arrays(self, own: Cloud, other: Cloud | None) -> Arrays:
        arrays = *own, *(other or ())
        dtype = jnp.result_type(*arrays)
        named = zip(("rate", *"xpyq"), (self.rate, *arrays), strict=False)
        return {name: jnp.asarray(array, dtype) for name, array in named}

    def _is_fused(self, at: Arrays) -> bool:
        x, y = at["x"], at.get("y", at["x"])
        sizes = Sizes(len(x), len(y), x.shape[1], at["p"].shape[1])
        return choose(self.backend, self.profile.name, sizes, x.dtype) == "fused"


def _stretch(rate: Array) -> Array:
    """Exactly 1, with the derivatives of ``sqrt(rate)`` over its value."""
    fixed = jax.lax.stop_gradient(rate)
    return jnp.sqrt(1 + (rate - fixed) / jnp.maximum(fixed, jnp.finfo(rate.dtype).tiny))


def _with_fixed_rate(at: Arrays) -> Arrays:
    """The kernel has no derivative in the rate, so the points carry it: they stretch."""
    growth, centre = _stretch(at["rate"]) - 1, jax.lax.stop_gradient(at["x"][0])
    moved = {name: at[name] + growth * (at[name] - centre) for name in "xy" if name in at}
    return at | moved | {"rate": jax.lax.stop_gradient(at["rate"])}


class SoftMinimum(NamedTuple):
    value: Float[Array, " own"]
    slope: Float[Array, "own dim"]  # its gradient in the point


def soft_minimum(
    backend: Backend,
    x: Float[Array, "own dim"],
    y: Float[Array, "other dim"],
    weights: Float[Array, " other"],
    offsets: Float[Array, " other"],
    *,
    slope: bool = False,
) -> SoftMinimum:
    """``-log sum_j weights_j exp(offsets_j - |x_i - y_j|^2 / 2)``, for arrays of one dtype.

    Unless it is asked for, the slope has no columns.
    """
    fused = choose(backend, "softmin", Sizes(len(x), len(y), x.shape[1], 1), x.dtype) == "fused"
    return (_fused_minimum if fused else _tiled_minimum)(slope, x, y, weights, offsets)


def _tiled_minimum(slope: bool, x: Array, y: Array, weights: Array, offsets: Array) -> SoftMinimum:
    # The weights stay outside the exponential, so that one of zero has a finite derivative.
    highest = 0.9 * math.log(jnp.finfo(x.dtype).max)

    def row(point: Array) -> SoftMinimum:
        gaps = point[:, None] - y.T
        z = offsets - jnp.sum(gaps**2, axis=0) / 2
        top = jax.lax.stop_gradient(jnp.max(z + jnp.log(weights)))
        terms = weights * jnp.exp(jnp.minimum(z - top, highest))
        pull = jnp.sum(gaps[: len(gaps) * slope] * terms, axis=1)
        return SoftMinimum(-top - jnp.log(terms.sum()), pull / terms.sum())

    return map_rows(row, x, y.size)


def precise_soft_minimum(
    x: Float[Array, "own dim"],
    y: Float[Array, "other dim"],
    weights: Float[Array, " other"],
    offsets: Float[Array, " other"],
    *,
    slope: bool = False,
) -> SoftMinimum:
    """:func:`soft_minimum` on XLA, for weights that add up to 1.

    The logarithm of a sum near 1 is only good to the machine's epsilon, however small it is. This
    one sums the terms' differences from 1, so its error shrinks with the exponents.
    """
    highest = 0.9 * math.log(jnp.finfo(x.dtype).max)

    def row(point: Array) -> SoftMinimum:
        gaps = point[:, None] - y.T
        z = offsets - jnp.sum(gaps**2, axis=0) / 2
        top = jax.lax.stop_gradient(jnp.max(jnp.where(weights > 0, z, -jnp.inf)))
        z = jnp.minimum(z - top, highest)
        terms, excess = weights * jnp.exp(z), jnp.sum(weights * jnp.expm1(z))
        is_near = excess > -0.5
        log = jnp.where(is_near, jnp.log1p(jnp.where(is_near, excess, 0)), jnp.log(terms.sum()))
        pull = jnp.sum(gaps[: len(gaps) * slope] * terms, axis=1)
        return SoftMinimum(-top - log, pull / terms.sum())

    return map_rows(row, x, y.size)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fused_minimum(slope: bool, x: Array, y: Array, weights: Array, offsets: Array) -> SoftMinimum:
    gpu = on_gpu()

    def fused() -> SoftMinimum:
        other = Side(y, (offsets + jnp.log(weights))[:, None])
        gaps, state, _ = partial_results("softmin", gpu, Side(x), other, (x.shape[1] * slope, 2))
        assert state is not None
        tops, totals = state[..., :1], state[..., 1:]
        fades = jnp.exp(tops - tops.max(0))
        total = added(fades * totals, gpu)
        pull = x[:, :0] if gaps is None else added(fades * gaps, gpu) / total
        return SoftMinimum(-(tops.max(0) + jnp.log(total))[:, 0], pull)

    return on_its_device(gpu, fused, lambda: _tiled_minimum(slope, x, y, weights, offsets))


@_fused_minimum.defjvp
def _minimum_jvp(
    slope: bool, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[SoftMinimum, SoftMinimum]:
    _, tangent = jax.jvp(functools.partial(_tiled_minimum, slope), primals, tangents)
    return _fused_minimum(slope, *primals), tangent
