"""The laws that neurons start from, and the neurons' domain."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from measureflow.core.arguments import hyperparameter, whole_number
from measureflow.core.compilation import is_traced
from measureflow.networks.noise import standard_normal

Neurons = dict[str, Float[Array, "width ..."]]

_NEARLY_GAUSSIAN = 30  # degrees of freedom


def _weight_scale(value: float) -> Any:
    checked = hyperparameter("weight_scale", value, above=0)
    return checked if is_traced(checked) else float(checked)


class NeuronPrior(eqx.Module):
    """``a`` uniform on the sphere, ``w ~ N(0, weight_scale^2 I / input_dim)``, ``b ~ N(0, 1)``.

    At the default scale pre-activations have standard deviation 2, so neurons are far from affine.
    """

    input_dim: int
    num_features: int
    weight_scale: float = eqx.field(default=2.0, converter=_weight_scale)
    bias: bool = False

    def __call__(self, key: PRNGKeyArray, count: int) -> Neurons:
        k, d = self.num_features, self.input_dim
        a, w, b = jnp.split(standard_normal(key, (count, k + d + 1)), [k, k + d], axis=1)
        neurons = {
            "a": a / jnp.linalg.norm(a, axis=1, keepdims=True),
            "w": w * (self.weight_scale / math.sqrt(d)),
        }
        return neurons | ({"b": b[:, 0]} if self.bias else {})


class SymmetricPrior(eqx.Module):
    """Pairs that share ``w ~ N(0, weight_scale^2 I / d)`` and ``b ~ N(0, 1)``, with a = 1 and -1.

    With several ``outputs``, each has a random sign in each pair. A neuron left over has a = 0.
    """

    input_dim: int
    weight_scale: float = eqx.field(default=1.0, converter=_weight_scale)
    bias: bool = True
    outputs: int = 1

    def __check_init__(self) -> None:
        whole_number("input_dim", self.input_dim)
        whole_number("outputs", self.outputs)

    def __call__(self, key: PRNGKeyArray, count: int) -> Neurons:
        half = standard_normal(key, (-(-count // 2), self.input_dim + 1))
        draws, index = jnp.repeat(half, 2, axis=0)[:count], jnp.arange(count)
        signs = jnp.where(index < count - count % 2, 1 - 2 * (index % 2), 0)
        a = signs[:, None].astype(draws.dtype)
        if self.outputs > 1:
            coins = standard_normal(jax.random.fold_in(key, 1), (len(half), self.outputs))
            a = jnp.where(jnp.repeat(coins, 2, axis=0)[:count] < 0, -a, a)
        neurons = {
            "a": a,
            "w": draws[:, :-1] * (self.weight_scale / math.sqrt(self.input_dim)),
        }
        return neurons | ({"b": draws[:, -1]} if self.bias else {})


class StratifiedPrior(eqx.Module):
    """``a ~ U[-1, 1]``, ``w ~ N(0, I / d)`` and ``b ~ N(0, 1)``, by :func:`draw_neurons`."""

    input_dim: int
    bias: bool = False

    def __call__(self, key: PRNGKeyArray, count: int) -> Neurons:
        neurons = draw_neurons(key, count, self.input_dim, math.sqrt(1 / self.input_dim))
        if self.bias:
            neurons["b"] = jax.random.normal(jax.random.fold_in(key, 2), (count,))
        return neurons


def draw_neurons(
    key: PRNGKeyArray, count: int, dim: int, deviation: Float[ArrayLike, ""]
) -> Neurons:
    """``a ~ U[-1, 1]`` and ``w ~ N(0, deviation^2 I)``, drawn to keep averages near their limits.

    One ``a`` comes from each of ``count`` equal intervals, and neighbours have opposite ``w``:
    one is as much longer than usual as the other is shorter.
    """
    output_key, weight_key = jax.random.split(key)
    strata = jnp.arange(count) + jax.random.uniform(output_key, (count,), float)
    half = standard_normal(weight_key, (-(-count // 2), dim))
    stretch: Array | float = 1.0
    if dim >= _NEARLY_GAUSSIAN:
        # The cube root of a chi-squared variable is nearly Gaussian (Wilson & Hilferty, 1931).
        root = jnp.cbrt(jnp.mean(half**2, axis=1, keepdims=True))
        stretch = jnp.abs((2 - 4 / (9 * dim)) / root - 1) ** 1.5
    w = jnp.stack([half, -stretch * half], axis=1).reshape(-1, dim)[:count]
    w *= jnp.asarray(deviation, w.dtype)
    return {"a": (2 * strata / count - 1)[:, None], "w": w}


def unit_ball(neurons: Neurons) -> Neurons:
    """Project each ``a`` to ``|a| <= 1`` (Assumption 1). Use it as a flow's constraint."""
    norms = jnp.linalg.norm(neurons["a"], axis=1, keepdims=True)
    return neurons | {"a": neurons["a"] / jnp.maximum(norms, 1)}
