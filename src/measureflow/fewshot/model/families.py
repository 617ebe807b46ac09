"""The likelihoods of a yes/no and of a count, given a normal latent value.

Expectation propagation (Minka, 2001) stands a normal measurement of the latent value, a *site*,
in for each target. All that is exact for a normal target then serves these too.
"""

from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from measureflow.fewshot.model.warp import Moments

Values = Float[Any, "*rows"]
Nodes = Float[np.ndarray, " nodes"]

WIDEST = 6.0  # a log rate's variance; past it, a far tail that no data supports rules the moments
LEAST_DISPERSION, HIGHEST_CEILING = 1e-12, 16.0
_LOW_COUNT = 20  # a median; further up, a count is as good as a number
_DAMPING = 0.75
_LEAST_PRECISION = 1e-6
_LOG_RATES = -200.0, 200.0
_HALVINGS, _NEWTON_STEPS = 8, 3


def normal_quadrature(count: int) -> tuple[Nodes, Nodes]:
    """Gauss and Hermite's nodes and weights, for a mean over a standard normal number."""
    nodes, weights = special.roots_hermitenorm(count)
    return nodes, weights / weights.sum()


_NODES, _WEIGHTS = normal_quadrature(24)
_GRID = np.linspace(-6, 6, 97)
_GRID_WEIGHTS = special.softmax(-(_GRID**2) / 2)


class Sites(NamedTuple):
    value: Values
    precision: Values

    def cavity(self, mean: Values, variance: Values) -> tuple[Values, Values]:
        """From each latent value's posterior to what the other rows alone say of it."""
        left = np.maximum(1 - self.precision * variance, 1e-9)
        return (mean - variance * self.precision * self.value) / left, variance / left + 1e-12


class Family(NamedTuple):
    """Bernoulli with the log odds as its latent value, or negative binomial with the log mean.

    A count's variance is ``mean + dispersion * mean**2``. Unlike log-normal noise, this keeps the
    fitted mean right when the counts scatter in some other way, as with extra zeros.
    """

    name: str  # "yes/no" or "count"
    dispersion: Values | float = LEAST_DISPERSION
    ceiling: float = HIGHEST_CEILING  # how far a log rate can lie above its median
    top: float | None = None  # the logarithm of a count's highest rate in training
    exposure: int | None = None  # the plain input that multiplies a count's rate

    @property
    def is_count(self) -> bool:
        return self.name == "count"

    def offset(self, plain: Float[np.ndarray, "*rows plain"]) -> Values:
        if self.exposure is None:
            return np.zeros(plain.shape[:-1])
        return np.log(np.maximum(plain[..., self.exposure], 1e-30))

    def level(self, y: Values, offset: Values) -> float:
        """The one latent value that suits all these rows."""
        yes, no = y.sum(), np.exp(offset).sum() if self.is_count else np.sum(1 - y) + 0.5
        return float(np.log((yes + 0.5) / no))

    def first_sites(self, y: Values, xp: ModuleType = np) -> Sites:
        if self.is_count:
            return Sites(xp.log(y + 0.5), 1 / (1 / (y + 0.5) + self.dispersion))
        return Sites(4 * y - 2, xp.full_like(y, 0.25))

    def log_likelihood(
        self, y: Values, latent: Values, xp: ModuleType = np, functions: ModuleType = special
    ) -> Values:
        failures, odds = self._as_trials(y, latent, xp)
        logs = -y * xp.logaddexp(0, -odds) - failures * xp.logaddexp(0, odds)
        if self.is_count:
            return logs - functions.betaln(y + 1, failures) - xp.log(y + failures)
        return logs

    def derivatives(
        self, y: Values, latent: Values, xp: ModuleType = np, functions: ModuleType = special
    ) -> tuple[Values, Values]:
        """The log likelihood's slope in the latent value, and minus its curvature."""
        failures, odds = self._as_trials(y, latent, xp)
        yes, no = functions.expit(odds), functions.expit(-odds)
        return y * no - failures * yes, (y + failures) * yes * no

    def moments(self, mean: Values, variance: Values) -> Moments:
        """Of the target, given those of its latent value."""
        if not self.is_count:
            chances = special.expit(mean[..., None] + np.sqrt(variance)[..., None] * _GRID)
            chance = np.clip(chances @ _GRID_WEIGHTS, 1e-9, 1 - 1e-9)
            noise = np.minimum((chances * (1 - chances)) @ _GRID_WEIGHTS, chance * (1 - chance))
            return Moments(chance, chance * (1 - chance) - noise, noise, noise)
        std, median = np.sqrt(variance.clip(1e-12, WIDEST)), np.exp(mean.clip(*_LOG_RATES))
        rate, square = (
            median**k * np.exp((k * std) ** 2 / 2) * special.ndtr(self.ceiling / std - k * std)
            + median**k * np.exp(k * self.ceiling) * special.ndtr(-self.ceiling / std)
            for k in (1, 2)
        )
        return Moments(rate, np.maximum(square - rate**2, 0), rate + self.dispersion * square, rate)

    def tilted(self, y: Values, mean: Values, variance: Values) -> tuple[Values, Values, Values]:
        """The log probability of ``y``, and the latent value's mean and variance given it."""
        centre, width = self._peak(y, mean, variance)
        steps = np.multiply.outer(_NODES, np.sqrt(width))
        logs = self.log_likelihood(y, centre + steps) + steps**2 / (2 * width)
        logs -= (centre + steps - mean) ** 2 / (2 * variance)
        top = logs.max(0)
        mass = np.exp(logs - top)
        total, first, second = (np.tensordot(_WEIGHTS, mass * steps**k, 1) for k in range(3))
        shift, probability = first / total, top + np.log(total * np.sqrt(width / variance))
        return probability, centre + shift, second / total - shift**2

    def refined(self, sites: Sites, y: Values, mean: Values, variance: Values) -> Sites:
        """One sweep, given each row's cavity."""
        _, tilted_mean, tilted_variance = self.tilted(y, mean, variance)
        precision = np.maximum(1 / (tilted_variance + 1e-30) - 1 / variance, _LEAST_PRECISION)
        pull = tilted_mean * precision + (tilted_mean - mean) / variance
        precision = sites.precision + _DAMPING * (precision - sites.precision)
        before = sites.value * sites.precision
        return Sites((before + _DAMPING * (pull - before)) / precision, precision)

    def _as_trials(self, y: Values, latent: Values, xp: ModuleType) -> tuple[Values, Values]:
        """In both families ``y`` counts successes. These are the failures, and the log odds."""
        if self.is_count:
            return 1 / self.dispersion, latent + xp.log(self.dispersion)
        return 1 - y, latent

    def _peak(self, y: Values, mean: Values, variance: Values) -> tuple[Values, Values]:
        """The mode of the likelihood times a normal, and the variance about it."""
        reach = np.maximum(np.log(variance), 0) + 1
        low, high = np.minimum(mean, 0) - reach, np.maximum(mean, np.log1p(y)) + reach
        centre = (low + high) / 2
        for step in range(_HALVINGS + _NEWTON_STEPS):
            slope, curvature = self.derivatives(y, centre)
            slope, width = slope - (centre - mean) / variance, 1 / (curvature + 1 / variance)
            low, high = np.where(slope > 0, centre, low), np.where(slope > 0, high, centre)
            centre = (
                (low + high) / 2 if step < _HALVINGS else (centre + slope * width).clip(low, high)
            )
        return centre, width


def could_be_count(y: Values) -> bool:
    return bool(y.min() >= 0 and not np.any(y % 1) and np.median(y) <= _LOW_COUNT and np.ptp(y))
