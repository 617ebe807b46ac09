"""Checks for the numbers that users pass to constructors."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from measureflow.core.compilation import is_traced
from measureflow.errors import InputError

Hyperparameter = Float[np.ndarray | Array, ""]
"""Held as an array, so that another value reuses the compiled step. JAX may trace it."""


def hyperparameter(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
) -> Hyperparameter:
    """``value`` as a float64 scalar array, or an error that names the argument and its range.

    A traced value stays traced. No error can depend on it, so out of its range it becomes NaN.
    """
    traced = is_traced(value)
    is_number = np.ndim(value) == 0 and (value if traced else np.asarray(value)).dtype.kind in "fiu"
    number = math.nan if not is_number else value if traced else float(value)
    limits = {
        f"above {above}": above is None or number > above,
        f"at least {at_least}": at_least is None or number >= at_least,
        f"below {below}": below is None or number < below,
        f"at most {at_most}": at_most is None or number <= at_most,
    }
    if traced and is_number:
        within = jnp.isfinite(number) & jnp.array(list(limits.values())).all()
        return number * jnp.where(within, 1.0, jnp.nan)
    if not math.isfinite(number) or not all(limits.values()):
        wanted = " and ".join(limit for limit in limits if not limit.endswith("None"))
        raise InputError(f"{name} must be a finite number {wanted}".strip() + f"; got {value!r}.")
    return np.asarray(number)


def hyperparameters(
    name: str, values: Iterable[Any], **limits: float
) -> Float[np.ndarray | Array, " values"]:
    """Several of :func:`hyperparameter`, as one array."""
    checked = [hyperparameter(name, value, **limits) for value in values]
    return jnp.array(checked) if any(map(is_traced, checked)) else np.array(checked)


def unless_zero(value: Hyperparameter) -> Hyperparameter | None:
    """None if ``value`` is known to be 0, so that the work that it scales is never compiled."""
    return value if is_traced(value) or value else None


def plain_number(name: str, value: Any, **limits: float) -> float:
    """As :func:`hyperparameter`, for a number that Python must read."""
    if is_traced(value):
        raise InputError(
            f"{name} is used outside compiled code, so jit, grad and vmap cannot trace it. "
            "Give a plain number."
        )
    return float(hyperparameter(name, value, **limits))


def whole_number(name: str, value: Any, *, at_least: int = 1, at_most: float = math.inf) -> int:
    """``value`` as an int, or an error that names the argument."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < at_least:
        raise InputError(f"{name} must be a whole number, at least {at_least}; got {value!r}.")
    if int(value) > at_most:
        raise InputError(f"{name} is {int(value):,}, and the limit is {at_most:,}. Lower it.")
    return int(value)
