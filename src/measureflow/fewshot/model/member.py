"""One trained network: a prior, its readout, and the scale on which they see the target."""

import dataclasses
import functools

import numpy as np
from jaxtyping import Bool, Float

from measureflow.fewshot.model.domain import Placed
from measureflow.fewshot.model.exemplars import Exemplars
from measureflow.fewshot.model.families import Family
from measureflow.fewshot.model.posterior import Conditional
from measureflow.fewshot.model.prior import NUM_FEATURES, TaskPrior
from measureflow.fewshot.model.readouts import Attention, Bayes, Readout, Targets, whitener_of
from measureflow.fewshot.model.warp import Warp
from measureflow.tables.encoding import Expanded


@dataclasses.dataclass(frozen=True)
class Member(Conditional):
    """``closeness`` is how near a new task is expected to lie to an exemplar; 0 ignores them."""

    prior: TaskPrior
    warp: Warp
    attention: Attention | None = None
    exemplars: Exemplars | None = None
    closeness: float = 0.0
    family: Family | None = None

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
        z, noise = self.measured(rows, y, present)
        whitener = whitener_of(self.prior.covariance(rows, rows), noise)
        residual = (z - rows.mean)[:, None] @ whitener
        exemplars = Exemplars.of(whitener.mT @ rows.features, residual[:, 0])
        return dataclasses.replace(self, exemplars=exemplars)

    def features(self, placed: Placed) -> Float[np.ndarray, "rows features"]:
        features = placed.described_by(self.prior).features
        if self.exemplars is None or self.attention:
            return features[:, :NUM_FEATURES]
        return features @ self.exemplars.directions
