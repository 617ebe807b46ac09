"""The law of a count that is yet to be seen: negative binomial, about a log-normal mean."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from measureflow.fewshot.model.families import (
    LEAST_DISPERSION,
    WIDEST,
    Family,
    normal_quadrature,
)

PerRow = Float[np.ndarray, " rows"]

MOST_SURPRISE = 20.0
_NODES, _WEIGHTS = normal_quadrature(12)
_ROWS_FOR_LAW, _DISPERSIONS = 4000, (0, *np.geomspace(0.02, 10, 12))
_GRID = np.linspace(-12, 12, 49)[:, None]


class CountLaw(NamedTuple):
    """``mean`` and ``variance`` are those of the log rate."""

    mean: PerRow
    variance: PerRow
    dispersion: PerRow

    @classmethod
    def of(cls, mean: PerRow, variance: PerRow, dispersion: float) -> "CountLaw":
        """From the count's own moments. None is steadier than a Poisson count.

        What its variance has to spare goes first to the ``dispersion``, and then to the rate.
        """
        mean = np.maximum(mean, 1e-100)
        excess = np.maximum(variance - mean, 0) / mean**2
        within = np.maximum(np.minimum(excess, dispersion), LEAST_DISPERSION)
        spread = np.clip(np.log1p(excess) - np.log1p(within), 1e-12, WIDEST)
        return cls(np.log(mean) - spread / 2, spread, within)

    def surprise(self, y: PerRow) -> PerRow:
        """Minus the log probability of ``y``."""
        logs = Family("count", self.dispersion).tilted(y, self.mean, self.variance)[0]
        return -np.logaddexp(logs, -MOST_SURPRISE)

    def quantile(self, level: float) -> PerRow:
        """The least count that has at least ``level`` at or below it, by bisection."""
        # A count's chance to pass k times its mean is at most 1 / k.
        high = np.ceil(np.exp(self.mean + self.variance / 2) / (1 - level))
        low = np.full(len(high), -1.0)
        while len(rows := np.flatnonzero(high - low > np.maximum(1, 1e-9 * high))):
            middle = np.floor(np.sqrt((low[rows] + 2) * (high[rows] + 2)) - 2)
            middle = middle.clip(low[rows] + 1, high[rows] - 1)
            enough = CountLaw(*(part[rows] for part in self)).at_most(middle) >= level
            high[rows[enough]], low[rows[~enough]] = middle[enough], middle[~enough]
        return high

    def at_most(self, y: PerRow) -> PerRow:
        """The distribution function, summed over the narrower of the rate and the count's noise."""
        chances, by_rate = np.empty(len(y)), self.variance < 1 / (y + 1) + self.dispersion
        for rows, way in ((by_rate, CountLaw._by_rate), (~by_rate, CountLaw._by_noise)):
            chances[rows] = way(CountLaw(*(part[rows] for part in self)), y[rows])
        return chances

    def _by_rate(self, y: PerRow) -> PerRow:
        odds = self.mean + np.log(self.dispersion) + np.outer(_NODES, np.sqrt(self.variance))
        return 1 - _WEIGHTS @ special.betainc(y + 1, 1 / self.dispersion, special.expit(odds))

    def _by_noise(self, y: PerRow) -> PerRow:
        """A count is at most y if a threshold, whose law is beta prime, exceeds its rate."""
        logs = np.log(y + 1) + _GRID * np.sqrt(1 / (y + 1) + self.dispersion)
        odds = logs + np.log(self.dispersion)
        density = -(y + 1) * np.logaddexp(0, -odds) - np.logaddexp(0, odds) / self.dispersion
        below = special.ndtr((logs - self.mean) / np.sqrt(self.variance))
        return np.sum(special.softmax(density, 0) * below, 0)


def best_dispersion(y: PerRow, mean: PerRow, variance: PerRow) -> float:
    """For the law that gives these counts the most probability, with these moments."""
    few = np.s_[:: 1 + len(y) // _ROWS_FOR_LAW]

    def loss(dispersion: float) -> float:
        return CountLaw.of(mean[few], variance[few], dispersion).surprise(y[few]).sum()

    return float(min(_DISPERSIONS, key=loss))


def count_surprise(y: PerRow, mean: PerRow, variance: PerRow) -> PerRow:
    """To compare forecasts that give only moments: each gets the law that suits it best."""
    return CountLaw.of(mean, variance, best_dispersion(y, mean, variance)).surprise(y)
