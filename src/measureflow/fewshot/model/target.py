"""The values that the target can take, and quantiles that keep to them."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Values = Float[np.ndarray, "*rows"]

_UNRECORDED = np.array([-1e100, 1e100])  # in a model of format 1
_SLACK = 1e-3  # of the largest target: a row this far past a bound was only rounded


class Bounds(NamedTuple):
    """None, or from 0 up, or from 0 to some number. They may differ from row to row."""

    low: Values | float = -np.inf
    high: Values | float = np.inf

    @classmethod
    def of(cls, y: Values) -> "Bounds":
        if y.min() < 0:
            return cls()
        return cls(0.0, 1.0 if y.max() <= 1 else np.inf)

    def unless_passed(self, least: Values, greatest: Values) -> "Bounds":
        """Without each bound that a task's own rows have broken."""
        free = least < self.low - _SLACK
        return Bounds(
            np.where(free, -np.inf, self.low),
            np.where(free | (greatest > self.high + _SLACK), np.inf, self.high),
        )

    def scores(self, y: Values, mean: Values, std: Values) -> Values:
        """Errors, on a scale where they look alike near a bound and far from it."""
        centre, spread = self._centre_and_spread(mean, std)
        return (self._forward(y) - centre) / spread

    def values(self, scores: Values | float, mean: Values, std: Values) -> Values:
        """The inverse of :meth:`scores`."""
        centre, spread = self._centre_and_spread(mean, std)
        t, top = centre + spread * scores, np.where(np.isfinite(self.high), self.high, 1)
        share = top * np.sin(np.clip(t, 0, np.pi / 2)) ** 2
        return np.select(
            [np.isfinite(self.high), np.isfinite(self.low)], [share, t.clip(0) ** 2], t
        )

    def _forward(self, y: Values) -> Values:
        """The classic transforms that even out the variance of proportions and of counts."""
        share = np.arcsin(np.sqrt(np.clip(y / self.high, 0, 1)))
        return np.select(
            [np.isfinite(self.high), np.isfinite(self.low)], [share, np.sqrt(y.clip(0))], y
        )

    def _centre_and_spread(self, mean: Values, std: Values) -> tuple[Values, Values]:
        spread = (self._forward(mean + std) - self._forward(mean - std)) / 2
        return self._forward(mean), np.maximum(spread, 1e-300)


class TargetRange(NamedTuple):
    """What training showed of the target, in units of ``unit`` so that no variance overflows."""

    unit: float
    bounds: Bounds = Bounds()
    extremes: Float[np.ndarray, "2"] = _UNRECORDED
    usual: Float[np.ndarray, "2"] = _UNRECORDED  # the range of all but 1% at each end
    is_binary: bool = False
    is_whole: bool | None = None

    @classmethod
    def of(cls, y: Values, is_binary: bool, has_ceiling: bool = True) -> "TargetRange":
        unit = float(np.abs(y).max()) or 1.0
        bounds = Bounds(
            *(float(bound) / unit for bound in (Bounds.of(y) if has_ceiling else Bounds(0.0)))
        )
        ranges = np.quantile(y / unit, [[0, 1], [0.01, 0.99]])
        return cls(unit, bounds, ranges[0], ranges[1], is_binary, bool((y % 1 == 0).all()))
