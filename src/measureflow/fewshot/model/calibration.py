"""What held-out tasks showed about the ensemble's errors."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

PerRow = Float[np.ndarray, " rows"]

NORMAL_SCORES = np.linspace(-2.5, 2.5, 21)


class Calibration(NamedTuple):
    """Context sizes and horizons between those listed are interpolated."""

    sizes: Float[np.ndarray, " sizes"]
    std_factor: Float[np.ndarray, " sizes"]
    misfit_limit: Float[np.ndarray, " sizes"]
    horizons: Float[np.ndarray, " horizons"] = np.zeros(1)
    horizon_factor: Float[np.ndarray, " horizons"] = np.ones(1)
    scores: Float[np.ndarray, " levels"] = NORMAL_SCORES  # of errors, at the normal's levels
    link: Float[np.ndarray, " terms"] = np.zeros(0)  # for a target with two labels
    dispersion: float | None = None  # of a count's law

    def factor(self, context_rows: np.ndarray, horizon: PerRow) -> PerRow:
        """On the standard deviation. A row with no context has no horizon, which is NaN."""
        by_horizon = np.interp(horizon, self.horizons, self.horizon_factor)
        by_size = np.interp(context_rows, self.sizes, self.std_factor)
        return by_size * np.where(np.isnan(horizon), 1, by_horizon)

    def score_at(self, level: float) -> float:
        """The errors' quantile. Past those measured, a tail goes on as it went from the median."""
        normal, median = NormalDist().inv_cdf(level), self.scores[len(self.scores) // 2]
        score = np.interp(normal, NORMAL_SCORES, self.scores)
        return float(median + (score - median) * max(abs(normal) / NORMAL_SCORES[-1], 1))

    def probability(self, mean: PerRow) -> PerRow:
        """With no link, the mean is a probability already."""
        if not self.link.size:
            return mean
        return 1 / (1 + np.exp(-np.clip(link_terms(mean) @ self.link, -12, 12)))


def link_terms(mean: PerRow) -> Float[np.ndarray, "rows terms"]:
    """Log odds are a blend of these: the mean of 0s and 1s may be a score, or a probability."""
    share = np.clip(mean, 0.03, 0.97)
    return np.column_stack([np.ones_like(mean), 4 * (mean - 0.5), np.log(share / (1 - share))])
