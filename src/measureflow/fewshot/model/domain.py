"""Where the training rows lie, and what the prior makes of rows elsewhere.

A row outside is moved to the nearest point inside. From there the prior goes on in a straight line,
but only so far: a short way for most inputs, and a long way in time. The distance also becomes a
feature with an unknown coefficient. So intervals widen, until a context out there narrows them.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from measureflow.fewshot.model.prior import Prior, RowPrior
from measureflow.fewshot.model.terms import Effects
from measureflow.tables.encoding import FAR, UNKNOWN, Basis, Cell, Compact, Expanded

_SAMPLE = 256
_ROUNDING = 1e-5  # training rows are in single precision
_SPANS_AHEAD = 3.0
_REACH = 1.0
_SECANT = 1.5  # standard deviations inwards, over which the line's slope is measured
_MOST_EXCESS = 10.0
_DOUBT, _DOUBT_IN_TIME = 0.7, 0.25
_LEAST_SPREAD = 0.2


class Placed(NamedTuple):
    """Expanded rows, as seen from inside the domain."""

    nearest: Expanded
    outside: Bool[np.ndarray, "*rows"]
    inward: Expanded  # of the rows outside
    lever: Float[np.ndarray, " outside"]  # the way out, over the way in
    excess: Float[np.ndarray, "*rows cells"]  # with no cells, if no row has any

    def extended(self, nearest: np.ndarray, inward: np.ndarray) -> np.ndarray:
        """Values at the nearest points, moved in place along the line from those further in."""
        nearest[self.outside] += ((nearest[self.outside] - inward).T * self.lever).T
        return nearest

    def doubt(self, effects: Effects, rows: RowPrior) -> Float[np.ndarray, "rows features"]:
        """``Effects.doubt`` at these rows, with that of leaving the domain."""
        inside = self.extended(effects.doubt(self.nearest.plain), effects.doubt(self.inward.plain))
        return np.concatenate([inside, rows.excess], -1)

    def described_by(self, prior: Prior) -> RowPrior:
        rows = prior.rows(self.nearest)
        if len(self.lever):
            inward = prior.rows(self.inward)
            for name in ("mean", "features", "coordinates"):
                self.extended(getattr(rows, name), getattr(inward, name))
        if not self.excess.size:
            return rows
        spread = np.sqrt(np.sum(rows.features**2, -1) + rows.amplitude**2 + rows.noise)
        return rows._replace(excess=self.excess * np.maximum(spread, _LEAST_SPREAD)[..., None])


class Remoteness(NamedTuple):
    """How far rows lie outside the training range."""

    spans: Float[np.ndarray, " rows"]  # in time, in lengths of that range
    deviations: Float[np.ndarray, " rows"]  # in any other number, in its standard deviations


class Rarities(NamedTuple):
    """A weighted sample of each cell, which is rich in rare values and far ones."""

    values: Float[np.ndarray, "levels cells"]
    weights: Float[np.ndarray, "levels cells"]


class Domain(NamedTuple):
    """For each cell of a compact row: its range in training, and how to go on past that."""

    basis: Basis
    low: Float[np.ndarray, " cells"]
    high: Float[np.ndarray, " cells"]
    reach: Float[np.ndarray, " cells"]  # how far a line goes on; 0 for labels
    doubt: Float[np.ndarray, " cells"]  # the prior's standard deviations, for each one outside
    is_time: Bool[np.ndarray, " cells"]
    quantiles: Float[np.ndarray, "levels cells"]
    rarities: Rarities | None = None  # older files have none

    @classmethod
    def fit(
        cls, cells: tuple[Cell, ...], table: Compact, times: set[str], exposure: int | None
    ) -> "Domain":
        """``times`` names the columns in which trends go on. An exposure's cell has no range."""
        quantiles, *rare = np.stack([_samples(column) for column in table.T], -1)
        low, high = table.min(0).astype(float), table.max(0).astype(float)
        reach = _REACH * np.maximum(quantiles[_SAMPLE * 3 // 4] - quantiles[_SAMPLE // 4], 0.5)
        is_time = np.zeros(len(low), bool)
        for i, cell in enumerate(cells):
            if cell.form == "level":
                low[i], reach[i] = UNKNOWN + 1, 0
            elif i == exposure:
                low[i], high[i] = 0, cell.limit
            elif cell.form in ("sine", "cosine"):
                low[i], high[i] = (np.array([-1, 1]) - cell.centre) / cell.spread
            elif cell.column in times and cell.form in ("plain", "log", "asinh"):
                is_time[i], reach[i] = True, _SPANS_AHEAD * (high[i] - low[i])
        doubt = np.where(is_time, _DOUBT_IN_TIME, _DOUBT)
        basis, rarities = Basis.fit(cells, table), Rarities(*rare)
        return cls(basis, *_widened(low, high), reach, doubt, is_time, quantiles, rarities)

    @classmethod
    def unrecorded(cls, cells: tuple[Cell, ...], basis: Basis) -> "Domain":
        """For a model of format 1, which knew only how far each cell had been from its mean."""
        levels = (np.arange(_SAMPLE) + 0.5) / _SAMPLE
        zeros = np.zeros(max(len(cells), 1))
        low, high, quantiles = zeros.copy(), zeros.copy(), np.zeros((_SAMPLE, len(zeros)))
        for i, cell in enumerate(cells):
            ramps = basis.ramp_source == i
            if cell.form == "level":
                high[i] = len(cell.levels)
                shares = np.cumsum(basis.share[basis.source == i])
                quantiles[:, i] = np.searchsorted(shares[:-1], levels)
                continue
            farthest = cell.limit - FAR
            ends = np.clip([-(3**0.5), 3**0.5], -farthest, farthest)
            low[i], high[i] = -farthest, farthest
            if ramps.any():
                starts = basis.ramp_start[ramps]
                ends = np.append(starts, starts[-1] + 1 / basis.ramp_slope[ramps][-1])
                low[i], high[i] = ends[[0, -1]]
            quantiles[:, i] = np.interp(levels, np.linspace(0, 1, len(ends)), ends)
        return cls(basis, *_widened(low, high), zeros, zeros, zeros > 0, quantiles)

    def typical(self) -> Compact:
        """Rows in which each cell is spread as in training, whatever the others are."""
        return np.random.default_rng(0).permuted(self.quantiles, axis=0)

    def unusual(self, table: Compact) -> Bool[np.ndarray, "rows cells"]:
        """Numbers out of range, labels not learned, and gaps where training had none."""
        return ~((table >= self.low) & (table <= self.high))

    def nearest(self, table: Compact) -> Compact:
        """Gaps are at the mean, and labels stay unknown."""
        filled = np.nan_to_num(table)
        return np.where(self.reach > 0, np.clip(filled, self.low, self.high), filled)

    def remoteness(self, table: Compact) -> Remoteness:
        beyond = abs(np.nan_to_num(table) - self.nearest(table))
        spans = (beyond / (self.high - self.low))[:, self.is_time].max(1, initial=0)
        return Remoteness(
            np.minimum(spans, _SPANS_AHEAD), beyond[:, ~self.is_time].max(1, initial=0)
        )

    def place(self, table: Float[np.ndarray, "*rows cells"]) -> Placed:
        unusual = self.unusual(table)
        excess = np.empty((*table.shape[:-1], 0))
        outside, way = np.zeros(table.shape[:-1], bool), np.empty((0, table.shape[-1]))
        nearest = self.nearest(table) if unusual.any() else table
        if unusual.any() and self.doubt.any():
            beyond = np.nan_to_num(table) - nearest
            distance = np.where(beyond, _MOST_EXCESS * np.tanh(beyond / _MOST_EXCESS), unusual)
            excess, outside = distance * self.doubt, beyond.any(-1)
            way = np.clip(beyond[outside], -self.reach, self.reach)
        lever = np.linalg.norm(way, axis=-1) / _SECANT
        inward = self.nearest(nearest[outside] - way / lever[:, None])
        return Placed(
            self.basis.expand(nearest),
            outside,
            self.basis.expand(inward),
            lever,
            excess,
        )


def _samples(column: Float[np.ndarray, " rows"]) -> Float[np.ndarray, "3 levels"]:
    """Quantiles; and values with their weights, drawn by share, by distinct value and by square."""
    levels = (np.arange(_SAMPLE) + 0.5) / _SAMPLE
    values, counts = np.unique(column, return_counts=True)
    values, shares = values.astype(float), counts / len(column)
    squares = shares * (values - np.sum(shares * values)) ** 2 + 1e-300
    chances = (shares + 1 / len(values) + squares / squares.sum()) / 3
    _, drawn, times = np.unique(
        picks := np.searchsorted(chances.cumsum(), levels), return_inverse=True, return_counts=True
    )
    # A value that is sure to be drawn stands for just its own share.
    sure = chances[picks] * _SAMPLE >= 1
    weights = shares[picks] / np.where(sure, times[drawn], chances[picks] * _SAMPLE)
    evenly = np.searchsorted(counts.cumsum(), (levels * len(column)).astype(int), "right")
    return np.array([values[evenly], values[picks], weights])


def _widened(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return low - _ROUNDING * (1 + abs(low)), high + _ROUNDING * (1 + abs(high))
