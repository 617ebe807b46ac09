"""The activations that have a name."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from measureflow.errors import InputError

Activation = str | Callable[[Array], Array]
"""A name in ``ACTIVATIONS``, or an elementwise JAX function."""

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "erf": jax.lax.erf,
    "relu": jax.nn.relu,
    "softplus": jax.nn.softplus,
    "sin+cos": lambda z: jnp.sin(z) + jnp.cos(z),
}


def activation_function(activation: Activation) -> Callable[[Array], Array]:
    """The elementwise function that ``activation`` stands for."""
    if callable(activation):
        return activation
    if activation not in ACTIVATIONS:
        raise InputError(
            f"Unknown activation {activation!r}. "
            f"Use one of {', '.join(ACTIVATIONS)}, or a function."
        )
    return ACTIVATIONS[activation]
