"""What a flow minimises: one scalar function of a weighted measure.

Autodiff in the positions gives the particles' velocity, and autodiff in the weights gives the first
variation. So an objective must use ``measure.weights``, never a plain mean over particles, and must
accept any number of particles.
"""

import abc
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeAlias

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from measureflow.core.measure import Measure

Scalar = Float[Array, ""]

Head: TypeAlias = PyTree[Array]
"""Trained parameters that are not particles, such as the attention matrix; or None."""

Batch = Any
"""One step's random data, or None for a deterministic objective."""

_EVALUATION_SEED = 0x5EED


class Objective(eqx.Module):
    """Subclass this and define :meth:`loss`; the other methods are optional.

    Array fields are traced, so changing their values does not recompile. Other fields are static.
    """

    evaluates_in_float64: ClassVar[bool] = False
    """Whether :meth:`evaluate` may use float64 in a float32 run."""

    @abc.abstractmethod
    def loss(self, measure: Measure, head: Head, batch: Batch) -> Scalar:
        """The training loss on one batch."""

    def sample(self, key: PRNGKeyArray) -> Batch:
        """Draw one step's batch."""
        return None

    def init_head(self, measure: Measure, key: PRNGKeyArray) -> Head:
        """The head's starting value."""
        return None

    def evaluation_batch(self) -> Batch:
        """A fixed batch that training never sees."""
        return self.sample(jax.random.key(_EVALUATION_SEED))

    def evaluate(self, measure: Measure, head: Head) -> dict[str, Scalar]:
        """One row of history: the population loss under ``"loss"``, and any other metrics."""
        return {"loss": self.loss(measure, head, self.evaluation_batch())}

    def population(self) -> "Objective":
        """This objective without sampling noise, if it has such a form; otherwise itself."""
        return self

    def on_mesh(self, mesh: jax.sharding.Mesh) -> "Objective":
        """This objective for particles split over ``mesh``. By default XLA partitions it."""
        return self

    def validate(self, measure: Measure) -> None:
        """Raise ``InputError`` if a flow cannot start from ``measure``. Sees shapes only."""

    def failure(self, metrics: Mapping[str, float]) -> str | None:
        """Why a run with these metrics cannot go on, and what to change; None if it can."""
        return None

    def saddle_free_loss(self) -> float | None:
        """A loss below which no saddle lies, if one is known. Plateau triggers rest there."""
        return None


class Functional(Objective):
    """The objective made from one Python function of a measure."""

    function: Callable[[Measure], Scalar]

    def loss(self, measure: Measure, head: Head, batch: Batch) -> Scalar:
        return self.function(measure)


def as_objective(objective: Objective | Callable[[Measure], Scalar]) -> Objective:
    """Accept a plain function wherever an objective is wanted."""
    return objective if isinstance(objective, Objective) else Functional(objective)
