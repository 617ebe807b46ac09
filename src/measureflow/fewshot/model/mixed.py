"""An additive mixed model, whose shared coefficients stay uncertain.

    latent(x) = terms(x) . beta + amplitude(x) own_terms(x) . b + noise(x)

Tasks share beta, and each draws its own b. The latent value is the warped target, the log odds of
a yes, or the log rate of a count.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from measureflow.fewshot.model.domain import Placed
from measureflow.fewshot.model.families import Family
from measureflow.fewshot.model.posterior import Conditional
from measureflow.fewshot.model.prior import NOISE_FLOOR, NUM_FEATURES, RowPrior
from measureflow.fewshot.model.terms import Effects, Terms
from measureflow.fewshot.model.warp import Warp
from measureflow.tables.encoding import Expanded


class MixedPrior(NamedTuple):
    effects: Effects
    own_terms: Terms
    loadings: Float[np.ndarray, "own own"]  # from standard normal numbers to a task's coefficients
    log_amplitude: Float[np.ndarray, " own"]
    log_noise: Float[np.ndarray, " own"]
    log_freedom: float

    def rows(self, inputs: Expanded) -> RowPrior:
        """The features are the task's own, and then the doubt about what is shared."""
        own, shared = self.own_terms(inputs.plain), self.effects.terms(inputs.plain)
        mean = shared @ self.effects.coefficients
        features = own @ self.loadings * np.exp(own @ self.log_amplitude)[..., None]
        return RowPrior(
            mean=mean,
            features=np.concatenate([features, shared @ self.effects.root], -1),
            coordinates=own[..., :0],
            amplitude=np.zeros_like(mean),
            noise=np.exp(2 * own @ self.log_noise) + NOISE_FLOOR**2,
            excess=own[..., :0],
        )

    def kernel(self, a: RowPrior, b: RowPrior) -> Float[np.ndarray, "... a b"]:
        """Its features leave no residual."""
        return np.zeros((*a.mean.shape, b.mean.shape[-1]))

    def covariance(self, a: RowPrior, b: RowPrior) -> Float[np.ndarray, "... a b"]:
        return a.products(b)

    def freedom(self) -> float:
        return np.exp(self.log_freedom)


@dataclasses.dataclass(frozen=True)
class MixedMember(Conditional):
    prior: MixedPrior
    warp: Warp
    family: Family | None = None

    def features(self, placed: Placed) -> Float[np.ndarray, "rows features"]:
        own = placed.described_by(self.prior).features[:, : len(self.prior.loadings)]
        return np.pad(own, ((0, 0), (0, NUM_FEATURES)))[:, :NUM_FEATURES]

    def certain(self) -> "MixedMember":
        """This member, were what tasks share known exactly."""
        effects = self.prior.effects._replace(root=self.prior.effects.root[:, :0])
        return dataclasses.replace(self, prior=self.prior._replace(effects=effects))
