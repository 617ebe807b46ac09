"""Schedules: functions from the step number to a factor on the step size.

Any function that JAX can trace is a schedule, Optax's included.
"""

from collections.abc import Callable, Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from measureflow.core.arguments import Hyperparameter, hyperparameter, hyperparameters, whole_number
from measureflow.errors import InputError

Step = Int[Array, ""]
Schedule = Callable[[Step], Float[ArrayLike, ""]]


class Constant(eqx.Module):
    """The same factor at every step."""

    factor: Hyperparameter

    def __call__(self, step: Step) -> Hyperparameter:
        return self.factor


class Cosine(eqx.Module):
    """Half a cosine from 1 down to ``final`` over ``steps`` steps, and ``final`` after them."""

    steps: Hyperparameter
    final: Hyperparameter

    def __init__(self, steps: int, final: float = 0.01) -> None:
        self.steps = np.asarray(float(whole_number("steps", steps)))
        self.final = hyperparameter("final", final, at_least=0, at_most=1)

    def __call__(self, step: Step) -> Float[Array, ""]:
        remaining = (1 + jnp.cos(jnp.pi * jnp.minimum(step / self.steps, 1))) / 2
        return jnp.asarray(self.final + (1 - self.final) * remaining)


class Piecewise(eqx.Module):
    """``factors[i]`` from step ``starts[i]`` on. The first start is 0."""

    starts: Int[np.ndarray, " pieces"]
    factors: Float[np.ndarray | Array, " pieces"]

    def __init__(self, starts: Sequence[int], factors: Sequence[float]) -> None:
        self.starts = np.array([whole_number("starts", start, at_least=0) for start in starts])
        self.factors = hyperparameters("factors", factors, at_least=0)
        if len(starts) != len(factors) or list(starts[:1]) != [0] or any(np.diff(starts) <= 0):
            raise InputError(
                "starts must begin at 0, increase, and have one entry for each factor."
            )

    def __call__(self, step: Step) -> Float[Array, ""]:
        return jnp.asarray(self.factors)[jnp.sum(step >= self.starts) - 1]


def as_schedule(name: str, rate: float | Schedule) -> Schedule:
    """Accept a number wherever a schedule is wanted."""
    return rate if callable(rate) else Constant(hyperparameter(name, rate, at_least=0))
