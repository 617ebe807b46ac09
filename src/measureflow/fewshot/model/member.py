"""One trained model: a prior, its readout, and the scale on which they see the target."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from measureflow.fewshot.model.domain import Placed
from measureflow.fewshot.model.exemplars import Exemplars
from measureflow.fewshot.model.prior import NUM_FEATURES, TaskPrior
from measureflow.fewshot.model.readouts import (
    Attention,
    Bayes,
    Readout,
    Targets,
    squares,
    whitener_of,
)
from measureflow.fewshot.model.warp import Warp
from measureflow.tables.encoding import Expanded


class Adapted(NamedTuple):
    """A member that has seen the contexts of a batch of tasks. It answers in the target's units."""

    misfit: Float[np.ndarray, " tasks"]
    moments: Callable[[Placed], tuple[Targets, Targets]]  # the mean, and the variance with noise
    joint: Callable[[Placed], tuple[Targets, Float[np.ndarray, "tasks rows rows"], Targets]]


class Lift(NamedTuple):
    """A floor and a factor for a network's mean of a count, at some sizes of context.

    Its normal likelihood discounts the rare large counts, which make up much of the mean, and takes
    a low rate for none. Both fade for longer contexts.
    """

    sizes: Float[np.ndarray, " sizes"]
    floors: Float[np.ndarray, " sizes"]
    factors: Float[np.ndarray, " sizes"]

    def __call__(
        self, mean: np.ndarray, variance: np.ndarray, rows: int | np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        place, places = -1 / (1 + rows), [*-1 / (1 + self.sizes), 0]
        floor = np.interp(place, places, [*self.floors, 0])
        factor = np.interp(place, places, [*self.factors, 1])
        return floor + factor * mean.clip(0), factor**2 * variance


@dataclasses.dataclass(frozen=True)
class Member:
    """``closeness`` is how near a new task is expected to lie to an exemplar; 0 ignores them."""

    prior: TaskPrior
    warp: Warp
    attention: Attention | None = None
    exemplars: Exemplars | None = None
    closeness: float = 0.0
    lift: Lift | None = None

    @functools.cached_property
    def readout(self) -> Readout:
        if self.attention:
            return self.attention
        return Bayes(
            self.exemplars.mixture(self.closeness) if self.exemplars and self.closeness else None
        )

    def remembering(
        self, inputs: Expanded, y: Targets, present: Bool[np.ndarray, "tasks rows"]
    ) -> "Member":
        """This member with these tasks as its exemplars."""
        rows = self.prior.rows(inputs)
        gram = self.prior.covariance(rows, rows)
        whitener = whitener_of(gram, np.where(present, rows.noise, 1e30))
        residual = (self.warp.forward(y) - rows.mean)[:, None] @ whitener
        exemplars = Exemplars.of(whitener.mT @ rows.features, residual[:, 0])
        return dataclasses.replace(self, exemplars=exemplars)

    def features(self, placed: Placed) -> Float[np.ndarray, "rows features"]:
        """The features that the readout relies on most."""
        features = placed.described_by(self.prior).features
        if self.exemplars is None or self.attention:
            return features[:, :NUM_FEATURES]
        return features @ self.exemplars.directions

    def doubt(self, placed: Placed) -> Float[np.ndarray, "rows features"]:
        """``Effects.doubt``, for the population's mean target."""
        rows, effects = placed.described_by(self.prior), self.prior.effects
        assert effects is not None, "only an ensemble with a shared_freedom asks"
        slope = self.warp.slope(rows.mean, squares(rows.features) + rows.amplitude**2 + rows.noise)
        return (
            placed.doubt(effects, rows)
            * slope[:, None]
            * (self.lift.factors[0] if self.lift else 1)
        )

    def adapt(self, context: Placed, y: Targets) -> Adapted:
        """Condition tasks that have equally many context rows, possibly none."""
        known = context.described_by(self.prior)
        misfit, update = self.readout.condition(
            self.prior, known, self.warp.forward(y) - known.mean
        )

        def moments(query: Placed) -> tuple[Targets, Targets]:
            rows = query.described_by(self.prior)
            shift, variance, noise = update(rows, False)
            mean, total = self.warp.moments(rows.mean + shift, variance + noise)
            if self.warp.knee and rows.excess.size:
                # Doubt about a row outside the data must not lift its mean.
                inside = np.maximum(variance - squares(rows.excess), 0) + noise
                mean = self.warp.moments(rows.mean + shift, inside)[0]
            if self.lift:  # but not for a task whose own rows show that it is no count
                lifted = self.lift(mean, total, y.shape[1])
                mean, total = np.where(np.any(y < 0, 1, keepdims=True), (mean, total), lifted)
            return mean, total

        def joint(query: Placed) -> tuple[Targets, np.ndarray, Targets]:
            _, covariance, noise = update(query.described_by(self.prior), True)
            mean, total = moments(query)
            slope = np.sqrt(total / (np.einsum("tii->ti", covariance).clip(0) + noise))
            return mean, covariance * slope[..., None] * slope[:, None], noise * slope**2

        return Adapted(misfit, moments, joint)
