"""The fitted model: a weighted set of members, with calibrated intervals."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.special
from jaxtyping import Bool, Float

from measureflow.fewshot.model.calibration import Calibration
from measureflow.fewshot.model.correction import Correction
from measureflow.fewshot.model.counts import CountLaw
from measureflow.fewshot.model.domain import Domain
from measureflow.fewshot.model.families import Family
from measureflow.fewshot.model.forecasts import Context, Indices, PerRow, canonical_order, forecast
from measureflow.fewshot.model.member import Member
from measureflow.fewshot.model.mixed import MixedMember
from measureflow.fewshot.model.posterior import Conditional
from measureflow.fewshot.model.readouts import squares
from measureflow.fewshot.model.summary import Summary
from measureflow.fewshot.model.target import TargetRange
from measureflow.tables.encoding import Compact

_WILDEST = 1e30  # times the largest target in training
_TRUSTED_DEVIATIONS = 2.0
_LARGEST = np.finfo(float).max


class Prediction(NamedTuple):
    prediction: PerRow
    std: PerRow
    context_rows: Indices
    poor_fit: Bool[np.ndarray, " rows"]
    quantiles: Float[np.ndarray, "rows levels"]


@dataclasses.dataclass(frozen=True)
class Ensemble:
    """``weights`` are for the networks, which are ``members``, and then for any ``mixed`` model.

    ``time_cell`` is the cell that puts a task's rows in order, if the model forecasts.
    ``shared_freedom`` is the degrees of freedom of an interval for the shared mean, if it has one.
    """

    domain: Domain
    target: TargetRange
    members: tuple[Member, ...]
    weights: Float[np.ndarray, " members"]
    calibration: Calibration
    time_cell: int | None = None
    correction: Correction | None = None
    mixed: MixedMember | None = None
    shared_freedom: float | None = None

    @property
    def everyone(self) -> tuple[Conditional, ...]:
        return (*self.members, self.mixed) if self.mixed else self.members

    @property
    def family(self) -> Family | None:
        """Which all members share, but for its fitted numbers."""
        return self.everyone[0].family

    @property
    def is_count(self) -> bool:
        return self.family is not None and self.family.is_count

    @property
    def mixed_leads(self) -> bool:
        return self.mixed is not None and bool(self.weights[-1] >= 0.5)

    def predict(
        self,
        context: Context,
        query: Compact,
        tasks: Indices,
        levels: Sequence[float] = (),
        workers: int = 1,
    ) -> Prediction:
        target, calibration = self.target, self.calibration
        mean, std, _, misfit, summary = self._moments(context, query, tasks, workers)
        count, quantiles = summary.rows, np.empty((len(query), len(levels)))
        poor_fit = misfit > np.interp(count, calibration.sizes, calibration.misfit_limit)
        if target.is_binary:
            quantiles[:] = np.array(levels) > 1 - mean[:, None]
            return Prediction(mean, std, count, poor_fit, quantiles)
        if calibration.dispersion is not None:
            mean, std = mean * target.unit, std * target.unit
            law = CountLaw.of(mean, std**2, calibration.dispersion)
            for i, level in enumerate(levels):
                quantiles[:, i] = law.quantile(level)
            return Prediction(mean, std, count, poor_fit, quantiles)
        bounds = target.bounds.unless_passed(summary.least, summary.greatest)
        for i, level in enumerate(levels):
            quantiles[:, i] = bounds.values(calibration.score_at(level), mean, std)
        if target.is_whole:  # or a count's interval would leave out a likely zero
            quantiles[abs(quantiles) < 0.5 / target.unit] = 0
        with np.errstate(over="ignore"):
            mean, std, quantiles = (
                np.clip(part * target.unit, -_LARGEST, _LARGEST) for part in (mean, std, quantiles)
            )
        return Prediction(mean, std, count, poor_fit, quantiles)

    def covariance(
        self, context: Context, query: Compact, *, own: bool = False
    ) -> tuple[Float[np.ndarray, "rows rows"], PerRow]:
        """For one task: the rows' covariance without noise, and the noise's variance.

        Both are in squares of the target's ``unit``, and add up to the variance that ``predict``
        gives. With ``own``, doubt about what all tasks share is left out.
        """
        members = self.everyone
        if own and self.mixed:
            members = (*self.members, self.mixed.certain())
        context, tasks = context._replace(tasks=0 * context.tasks), np.zeros(len(query), int)
        _, std, blended, _, _ = self._moments(context, query, tasks)
        order = canonical_order(context := self._in_units(context))
        moved, rows = self._within_reach(context, query, tasks)
        known, asked = self.domain.place(moved.table[None, order]), self.domain.place(rows[None])
        means, covariance, noise = [], np.zeros((len(query), len(query))), np.zeros(len(query))
        for weight, member in zip(self.weights, members, strict=True):
            mean, joint, variance = member.adapt(known, context.y[None, order]).joint(asked)
            covariance += weight * joint[0]
            noise += weight * variance[0]
            means.append(mean[0])
        if not own:
            apart = np.array(means) - self.weights @ means
            covariance += apart.T * self.weights @ apart
        # A leading mixed model is calibrated for doubt about its variances, which is shared too.
        factor = std / blended if not (own and self.mixed_leads) else np.ones(len(query))
        return covariance * factor * factor[:, None], noise * factor**2

    def margins(
        self, table: Compact, combine: Callable[[np.ndarray], np.ndarray], level: float = 0.9
    ) -> Float[np.ndarray, "2 answers"]:
        """From ``combine(the shared mean at these rows)`` to the ends of its interval.

        ``combine`` is linear. The members learned from the same rows, so their errors go together.
        Each one's distance from the blend is doubt too (Buckland, Burnham and Augustin, 1997).
        """
        placed = self.domain.place(table)
        doubts = [combine(member.doubt(placed)) for member in self.everyone]
        stds = np.sqrt([squares(doubt[:, 1:]) for doubt in doubts])
        # A network's variances are fitted to the tasks that it saw, so held-out tasks widen them.
        stds[: len(self.members)] *= max(self.calibration.std_factor[0], 1)
        centre = self.weights @ [doubt[:, 0] for doubt in doubts]
        tasks = np.zeros(len(table), int)
        unknown = Context(table[:0], np.zeros(0), tasks[:0])
        means = forecast(self.domain, self.everyone, unknown, table, tasks).means
        own = np.array([combine(mean) + d[:, 0] for mean, d in zip(means, doubts, strict=True)])
        stds = np.hypot(stds, own - self.weights @ own)
        reach = scipy.special.stdtrit(self.shared_freedom, (1 + level) / 2) * self.weights @ stds
        ends = np.minimum(centre - reach, 0), np.maximum(centre + reach, 0)
        return self.target.unit * np.array(ends)

    def features(self, table: Compact) -> Float[np.ndarray, "rows features"]:
        """Those of the heaviest member."""
        member = self.everyone[int(np.argmax(self.weights))]
        blocks = np.split(table, range(4096, len(table), 4096))
        return np.concatenate([member.features(self.domain.place(block)) for block in blocks])

    def _moments(
        self, context: Context, query: Compact, tasks: Indices, workers: int = 1
    ) -> tuple[PerRow, PerRow, PerRow, PerRow, Summary]:
        """In units: the mean and std, the blend's own std and misfit, and each row's context."""
        context = self._in_units(context)
        known, asked = self._within_reach(context, query, tasks)
        forecasts = forecast(self.domain, self.everyone, known, asked, tasks, workers)
        mean, variance, misfit = forecasts.blend(self.weights)
        blended, summary = np.sqrt(variance), Summary.of(context, query, tasks, self.time_cell)
        if self.correction:
            shift = self.correction.shift(query, mean, blended, summary)
            mean += np.maximum(shift, -mean / 2) if self.is_count else shift
        if self.target.is_binary:
            mean = self.calibration.probability(mean)
            return mean, np.sqrt(mean * (1 - mean)), blended, misfit, summary
        std = blended * self.calibration.factor(summary.rows, summary.horizon)
        if self.family is None or self.family.exposure is None:
            mean, std = self._plausible(mean, std, summary, query)
        low, high = self.target.bounds.unless_passed(summary.least, summary.greatest)
        return np.clip(mean, low, high), np.minimum(std, (high - low) / 2), blended, misfit, summary

    def _within_reach(
        self, context: Context, query: Compact, tasks: Indices
    ) -> tuple[Context, Compact]:
        """A task that starts long after training is moved back, to where trends still go on."""
        domain = self.domain
        latest = np.where(domain.is_time, 2 * domain.high - domain.low, np.inf)
        if not (context.table > latest).any():
            return context, query
        starts = np.full((max(tasks.max(initial=0), context.tasks.max()) + 1, len(latest)), np.nan)
        np.fmin.at(starts, context.tasks, context.table)
        delays = np.fmax(starts - latest, 0)

        def moved(table: Compact, owners: Indices) -> Compact:
            return np.where(table > latest, np.maximum(table - delays[owners], latest), table)

        return context._replace(table=moved(context.table, context.tasks)), moved(query, tasks)

    def _in_units(self, context: Context) -> Context:
        with np.errstate(over="ignore"):
            return context._replace(y=np.clip(context.y / self.target.unit, -_WILDEST, _WILDEST))

    def _plausible(
        self, mean: PerRow, std: PerRow, summary: Summary, query: Compact
    ) -> tuple[PerRow, PerRow]:
        """Keep to the targets seen in training or in the context, and as far again; more in time.

        Effects that add up inside the data need not do so outside. So the further out a row lies,
        the more its answer keeps to the usual targets.
        """
        spans, deviations = self.domain.remoteness(query)
        (low, high), (usual_low, usual_high) = (
            (np.minimum(summary.least, least), np.maximum(summary.greatest, greatest))
            for least, greatest in (self.target.extremes, self.target.usual)
        )
        width, ahead = high - low, 2 * spans * (high - low)
        bold = np.clip(mean, low - width - ahead, high + width + ahead)
        cautious = np.clip(mean, usual_low - ahead, usual_high + ahead)
        doubt = -np.expm1(-((deviations / _TRUSTED_DEVIATIONS) ** 2) / 2)
        widest = np.where(width > 0, width + ahead, np.inf)
        return bold + doubt * (cautious - bold), np.minimum(std, widest)
