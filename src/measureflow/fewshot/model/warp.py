"""The scale on which a prior sees the target."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from measureflow.tables.encoding import centre_and_spread

Values = Float[np.ndarray, "*rows"]


class Moments(NamedTuple):
    """Of a target. Its variance is ``signal``, that of the task's own mean, plus ``noise``."""

    mean: Values
    signal: Values
    noise: Values
    slope: Values  # how fast the mean moves with that of the latent value


class Warp(NamedTuple):
    """``z = (y - centre) / spread``, after ``asinh(y / knee)`` if the knee is positive.

    Above the knee asinh is a logarithm, so effects that multiply become effects that add. Unlike
    a logarithm it takes any number, and a normal z has closed-form moments in y.
    """

    knee: float
    centre: float
    spread: float

    @classmethod
    def fit(cls, y: Values, knee: float = 0.0) -> "Warp":
        centre, spread = centre_and_spread(cls(knee, 0.0, 1.0).forward(y))
        # A constant target gets a tiny spread, so that what training leaves in z does not show.
        return cls(knee, centre, spread if spread > 1e-14 * abs(centre) else 1e-9)

    def forward(self, y: Values) -> Values:
        return ((np.arcsinh(y / self.knee) if self.knee else y) - self.centre) / self.spread

    def moments(self, mean: Values, variance: Values) -> tuple[Values, Values]:
        """The mean and variance of y, given those of z."""
        mean, variance = self.centre + self.spread * mean, self.spread**2 * variance
        if not self.knee:
            return mean, variance
        # A wide normal's far tail, which no data supports, would otherwise rule both moments.
        mean, variance = np.clip(mean, -30, 30), np.minimum(variance, 2.0)
        y_variance = np.expm1(variance) * (np.exp(variance) * np.cosh(2 * mean) + 1) / 2
        return self.knee * np.sinh(mean) * np.exp(variance / 2), self.knee**2 * y_variance

    def slope(self, mean: Values, variance: Values) -> Values:
        """How fast the mean of y moves with that of z."""
        if not self.knee:
            return np.full_like(mean, self.spread)
        mean = np.clip(self.centre + self.spread * mean, -30, 30)
        lift = np.exp(np.minimum(self.spread**2 * variance, 2.0) / 2)
        return self.spread * self.knee * np.cosh(mean) * lift
