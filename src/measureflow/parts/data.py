"""Where labelled rows come from."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from measureflow.core.arguments import Hyperparameter, hyperparameter, unless_zero, whole_number
from measureflow.core.compilation import is_traced
from measureflow.core.measure import Measure
from measureflow.core.objective import Scalar
from measureflow.core.part import Part
from measureflow.errors import InputError
from measureflow.machine import require_memory
from measureflow.networks.features import Features
from measureflow.networks.noise import standard_normal
from measureflow.parts.inputs import Inputs

Labeller = Callable[[Float[Array, "rows inputs"]], Float[Array, "rows *outputs"]]

_EVALUATION_SEED, _EVALUATION_SIZE = 0xDA7A, 8192


class Examples(NamedTuple):
    x: Float[Array, "rows inputs"]
    y: Float[Array, "rows *outputs"]


class Data(Part):
    """Subclass this and define :meth:`sample` and :meth:`rows`."""

    shortcuts: ClassVar = {
        "sample": ("population", "exact_squared_loss"),
        "rows": ("exact_squared_loss",),
    }

    @abc.abstractmethod
    def sample(self, key: PRNGKeyArray) -> tuple[Array, Array] | None:
        """One step's inputs and labels, or None if every step takes :meth:`rows` whole."""

    @abc.abstractmethod
    def rows(self) -> tuple[Array, Array]:
        """The inputs and labels that the loss is reported on: always the same ones."""

    def population(self) -> "Data":
        """These data without sampling noise, if they have such a form; otherwise themselves."""
        return self

    def exact_squared_loss(
        self, features: Features, measure: Measure, output_scale: Scalar
    ) -> Scalar | None:
        """The squared loss that :meth:`rows` only estimate, if it has a closed form; else None."""
        return None


class FixedSample(Data):
    """The rows ``x``, labelled by the vector ``y``, or by a matrix with a column for each output.

    A step takes them all, or ``batch_size`` of them with replacement.
    """

    x: Float[Array, "rows inputs"]
    y: Float[Array, "rows *outputs"]
    batch_size: int | None

    def __init__(self, x: ArrayLike, y: ArrayLike, *, batch_size: int | None = None) -> None:
        inputs, labels = _numbers(x), _numbers(y)
        if inputs.ndim != 2 or not inputs.size or not labels_each_row(labels, len(inputs)):
            raise InputError(
                "x must be a matrix with a row for each entry of the vector y, or each row of the "
                f"matrix y; got shapes {inputs.shape} and {labels.shape}."
            )
        self.x, self.y = jnp.asarray(inputs), jnp.asarray(labels)
        size = len(labels) if batch_size is None else whole_number("batch_size", batch_size)
        self.batch_size = size if size < len(labels) else None

    def sample(self, key: PRNGKeyArray) -> Examples | None:
        if self.batch_size is None:
            return None
        picks = jax.random.randint(key, (self.batch_size,), 0, len(self.y), jnp.int32)
        return Examples(self.x[picks], self.y[picks])

    def rows(self) -> Examples:
        return Examples(self.x, self.y)

    def population(self) -> "FixedSample":
        return self if self.batch_size is None else eqx.tree_at(lambda d: d.batch_size, self, None)


class FreshDraws(Data):
    """``batch_size`` new rows at each step, labelled ``function(x)`` plus Gaussian ``noise``."""

    inputs: Inputs
    function: Labeller
    batch_size: int
    noise: Hyperparameter | None

    def __init__(
        self, inputs: Inputs, function: Labeller, batch_size: int, *, noise: float = 0.0
    ) -> None:
        if not isinstance(inputs, Inputs):
            raise InputError(f"inputs must be a law, such as Gaussian(20); got {inputs!r:.60}.")
        self.inputs, self.function = inputs, function
        self.batch_size = whole_number("batch_size", batch_size)
        self.noise = unless_zero(hyperparameter("noise", noise, at_least=0))
        require_memory(16 * self.batch_size * inputs.dim, "A batch", "Draw fewer rows.")

    def sample(self, key: PRNGKeyArray) -> Examples:
        return self.draw(key, self.batch_size)

    def rows(self) -> Examples:
        return self.draw(jax.random.key(_EVALUATION_SEED), _EVALUATION_SIZE)

    def draw(self, key: PRNGKeyArray, count: int) -> Examples:
        x = self.inputs.sample(key, count, float)
        y = self.function(x)
        if not labels_each_row(y, count):
            raise InputError(f"Given {count} rows, function returned shape {jnp.shape(y)}.")
        if self.noise is None:
            return Examples(x, y)
        return Examples(x, y + self.noise * standard_normal(jax.random.fold_in(key, 1), y.shape))


def _numbers(given: Any) -> Any:
    if is_traced(given):
        return given.astype(float)
    try:
        numbers = np.ma.filled(np.ma.array(given, jnp.result_type(float)), np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"x and y must be arrays of numbers: {error}.") from error
    if not np.isfinite(numbers).all():
        raise InputError("x and y must be finite, with nothing missing.")
    return numbers


def labels_each_row(y: ArrayLike, count: int) -> bool:
    """Whether ``y`` holds one label, or one row of labels, for each of ``count`` rows."""
    shape = np.shape(y)
    return shape[:1] == (count,) and len(shape) <= 2 and 0 not in shape
