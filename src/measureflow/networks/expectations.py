"""Closed forms for ``E[h(x) g(x)^T]``, for bias-free networks and x ~ N(0, I).

Each activation's kernel ``E[sigma(u.x) sigma(v.x)]`` is a scalar function of one inner product of
lifted weights, so every moment is ``A^T f(U V^T) B``. That is the mean-field layer again, with f
as its activation: it runs on the same two backends, in memory that grows linearly with width.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from measureflow.core.measure import Measure
from measureflow.networks.activations import Activation
from measureflow.networks.backends import Backend, layer
from measureflow.networks.fused import Nonlinearity

# tanh(z) = sum_i SHARES[i] * erf(SLOPES[i] * z) to within 3.2e-7 for every z: a minimax fit.
_TANH_SLOPES = np.array(
    [0.368054485914, 0.498350598209, 0.672920878574, 0.911301876935, 1.232252657312, 1.676521210952]
)
_TANH_SHARES = np.array(
    [0.005799583945, 0.085763178858, 0.292128881010, 0.390498718829, 0.201830532535, 0.023979104823]
)
_LEAST_TILE, _MOST_TILES = 256, 8


class Kernel(NamedTuple):
    link: Nonlinearity
    backend: Backend


class Lifted(NamedTuple):
    """A network's neurons, in the coordinates where its kernel is ``link(points @ points.T)``."""

    points: Float[Array, "neurons dim"]
    outputs: Float[Array, "neurons features"]


def has_closed_form(activation: Activation) -> bool:
    return isinstance(activation, str) and activation in _LINKS


def kernel_entries(activation: Activation, width: int) -> int:
    """How many kernel values the covariance of one network takes."""
    terms = len(_TANH_SLOPES) if activation in ("sigmoid", "tanh") else 1
    return (terms * width) ** 2 // 2


def gaussian_moment(
    activation: str, left: Measure, right: Measure | None = None, *, backend: Backend = "auto"
) -> Float[Array, "left_features right_features"]:
    """``E[h_left(x) h_right(x)^T]``. Omit ``right`` for a covariance, at about half the cost."""
    kernel = Kernel(_LINKS[activation], backend)
    if right is None:
        moment = _symmetric(kernel, _lift(activation, left))
    else:
        moment = _product(kernel, _lift(activation, left), _lift(activation, right))
    if activation != "sigmoid":
        return moment
    means = [jnp.sum(m.weights[:, None] * m.particles["a"], 0) / 2 for m in (left, right or left)]
    return moment + jnp.outer(*means)


def _lift(activation: str, measure: Measure) -> Lifted:
    w, a = measure.particles["w"], measure.particles["a"] * measure.weights[:, None]
    if activation == "sigmoid":  # 1/2 + tanh(z/2)/2; the constant is added by the caller
        w, a = w / 2, a / 2
    if activation in ("sigmoid", "tanh"):
        w = (_TANH_SLOPES.astype(w.dtype)[:, None, None] * w).reshape(-1, w.shape[1])
        a = (_TANH_SHARES.astype(a.dtype)[:, None, None] * a).reshape(-1, a.shape[1])
    squared_norm = jnp.sum(w * w, axis=1, keepdims=True)
    if activation == "sin+cos":
        return Lifted(jnp.concatenate([w, squared_norm / 2], axis=1), a)
    if activation == "relu":
        norm = jnp.sqrt(squared_norm + math.sqrt(jnp.finfo(w.dtype).tiny))
        return Lifted(w / norm, a * norm / math.sqrt(2 * math.pi))
    return Lifted(w * jax.lax.rsqrt(0.5 + squared_norm), a * math.sqrt(2 / math.pi))


def _product(kernel: Kernel, left: Lifted, right: Lifted) -> Float[Array, "left right"]:
    u, v = left.points, right.points
    if (
        kernel.link.name == "exp"
    ):  # exp(u.v - |u|^2/2 - |v|^2/2) overflows unless it is one exponent
        u = jnp.concatenate([u, -jnp.ones_like(u[:, :1])], axis=1)
        v = jnp.concatenate([v[:, :-1], -jnp.ones_like(v[:, :1]), v[:, -1:]], axis=1)
    with jax.default_matmul_precision("highest"):
        return left.outputs.T @ layer(*kernel, right.outputs, v, u)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _symmetric(kernel: Kernel, lifted: Lifted) -> Float[Array, "features features"]:
    """The product of a network with itself, from the upper triangle of its kernel matrix."""
    size = len(lifted.points)
    count = min(size // _LEAST_TILE, _MOST_TILES)
    if count < 2:
        return _product(kernel, lifted, lifted)
    padding = ((0, -size % count), (0, 0))  # with zero outputs, so that it adds nothing
    points, outputs = (jnp.pad(x, padding).reshape(count, -1, x.shape[1]) for x in lifted)

    def half_of_pair(pair: tuple[Array, Array]) -> Array:
        block = _product(kernel, *(Lifted(points[i], outputs[i]) for i in pair))
        return jnp.where(pair[0] == pair[1], block / 2, block)

    half = jax.lax.map(half_of_pair, np.triu_indices(count)).sum(0)
    return half + half.T


@_symmetric.defjvp
def _symmetric_jvp(
    kernel: Kernel, primals: tuple[Lifted], tangents: tuple[Lifted]
) -> tuple[Array, Array]:
    moment, half = jax.jvp(lambda left: _product(kernel, left, primals[0]), primals, tangents)
    return moment, half + half.T


@functools.cache
def _arcsine_coefficients(degree: int) -> list[float]:
    """The polynomial p, highest power first, with asin(x) = x p(x^2) for |x| <= 1/2."""
    fit = np.polynomial.Chebyshev.interpolate(
        lambda t: np.arcsin(np.sqrt(t)) / np.sqrt(t), degree, domain=[0, 0.25]
    )
    return fit.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()


@jax.custom_jvp
def _arcsine(x: Array) -> Array:
    # XLA's own arcsine calls the C library once for each number; a polynomial vectorises.
    size = jnp.minimum(jnp.abs(x), 1)
    small = size <= 0.5
    t = jnp.where(small, size * size, (1 - size) / 2)
    leading, *rest = _arcsine_coefficients(11 if x.dtype == jnp.float64 else 5)
    series = functools.reduce(lambda total, c: total * t + c, rest, jnp.full_like(t, leading))
    angle = jnp.where(small, size * series, math.pi / 2 - 2 * jnp.sqrt(t) * series)
    return jnp.copysign(angle, x)


# The floor keeps the slope finite where two ReLU neurons are parallel; it then multiplies a zero.
_arcsine.defjvps(lambda dx, _, x: dx / jnp.sqrt(jnp.maximum(1 - x * x, jnp.finfo(x.dtype).eps)))


@jax.custom_jvp
def _arc_cosine_kernel(cosine: Array) -> Array:
    sine = jnp.sqrt(jnp.maximum(1 - cosine * cosine, 0))
    return sine + cosine * (math.pi / 2 + _arcsine(cosine))


_arc_cosine_kernel.defjvps(lambda dx, _, cosine: dx * (math.pi / 2 + _arcsine(cosine)))

_LINKS = {
    **dict.fromkeys(("sigmoid", "tanh", "erf"), Nonlinearity("arcsine", _arcsine)),
    "relu": Nonlinearity("arc-cosine", _arc_cosine_kernel),
    "sin+cos": Nonlinearity("exp", jnp.exp),
}
