"""Gaussian inputs for a training step."""

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray


def standard_normal(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike = float) -> Array:
    """Independent N(0, 1) draws."""
    return jax.random.normal(key, shape, dtype)
