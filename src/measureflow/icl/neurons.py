"""The law of a fresh neuron, the neurons' domain, and their shapes."""

import math
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from measureflow.errors import InputError
from measureflow.networks.noise import standard_normal

Neurons = dict[str, Float[Array, "width ..."]]


class NeuronPrior(eqx.Module):
    """``a`` uniform on the sphere, ``w ~ N(0, weight_scale^2 I / input_dim)``, ``b ~ N(0, 1)``.

    At the default scale pre-activations have standard deviation 2, so neurons are far from affine.
    """

    input_dim: int
    num_features: int
    weight_scale: float = 2.0
    bias: bool = False

    def __call__(self, key: PRNGKeyArray, count: int) -> Neurons:
        k, d = self.num_features, self.input_dim
        a, w, b = jnp.split(standard_normal(key, (count, k + d + 1)), [k, k + d], axis=1)
        neurons = {
            "a": a / jnp.linalg.norm(a, axis=1, keepdims=True),
            "w": w * (self.weight_scale / math.sqrt(d)),
        }
        return neurons | ({"b": b[:, 0]} if self.bias else {})


def unit_ball(neurons: Neurons) -> Neurons:
    """Project each ``a`` to ``|a| <= 1`` (Assumption 1). Use it as a flow's constraint."""
    norms = jnp.linalg.norm(neurons["a"], axis=1, keepdims=True)
    return neurons | {"a": neurons["a"] / jnp.maximum(norms, 1)}


def require_shapes(who: str, neurons: Any, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Refuse anything but a dict of arrays with these shapes; ``b`` may be absent."""
    got = jax.tree.map(np.shape, neurons)
    if got not in (shapes, {name: shape for name, shape in shapes.items() if name != "b"}):
        raise InputError(
            f"{who} must be a dict of arrays a (width x num_features), w (width x input_dim) and, "
            f"optionally, b (width): here {dict(shapes)}. Got {got}."
        )
