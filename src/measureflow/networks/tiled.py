"""The layer in plain JAX, cut into tiles so that the hidden layer never exists whole.

It is the reference for the fused kernel, and serves every device, precision and activation.
Derivatives of any order recompute a tile when they need it, so their memory is bounded too.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

CPU_TILE = 2**20
"""The most hidden values held at once. More would fall out of a CPU's cache."""

ACCELERATOR_TILE = 2**26


def tiled_layer(
    activation: Callable[[Array], Array],
    a: Float[Array, "width features"],
    w: Float[Array, "width inputs"],
    x: Float[Array, "samples inputs"],
) -> Float[Array, "samples features"]:
    """``activation(x @ w.T) @ a``."""

    def dense(a: Array, w: Array, x: Array) -> Array:
        hidden = activation(jnp.matmul(x, w.T, precision="highest"))
        return jnp.matmul(hidden, a, precision="highest")

    samples, width = len(x), len(w)
    limit = CPU_TILE if jax.default_backend() == "cpu" else ACCELERATOR_TILE
    if samples * width <= limit:
        return dense(a, w, x)
    width_tiles = math.ceil(width / max(math.isqrt(limit), limit // samples))
    sample_tiles = math.ceil(samples / (limit // math.ceil(width / width_tiles)))
    neurons = _split(a, width_tiles, "constant"), _split(w, width_tiles, "edge")
    one_tile = jax.checkpoint(dense, prevent_cse=False)

    def all_neurons(rows: Array) -> Array:
        def add(total: Array, tile: tuple[Array, Array]) -> tuple[Array, None]:
            return total + one_tile(*tile, rows), None

        like = jax.eval_shape(dense, a[:1], w[:1], rows)
        return jax.lax.scan(add, jnp.zeros_like(like), neurons)[0]

    features = jax.lax.map(
        jax.checkpoint(all_neurons, prevent_cse=False), _split(x, sample_tiles, "edge")
    )
    return features.reshape(-1, a.shape[1])[:samples]


def pad_rows(array: Float[Array, "rows columns"], multiple: int, mode: str) -> Array:
    """``array`` with rows added up to a multiple of ``multiple``.

    Pad inputs with ``"edge"``: a user's activation need not be finite, or smooth, at zero.
    """
    missing = -len(array) % multiple
    return jnp.pad(array, ((0, missing), (0, 0)), mode) if missing else array


def _split(array: Array, tiles: int, mode: str) -> Float[Array, "tiles rows columns"]:
    return pad_rows(array, tiles, mode).reshape(tiles, -1, array.shape[1])
