"""Members' answers for held-out tasks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.special

from measureflow.fewshot.model.domain import Domain
from measureflow.fewshot.model.families import MOST_SURPRISE, POISSON
from measureflow.fewshot.model.forecasts import Forecasts, Indices, PerRow, forecast
from measureflow.fewshot.model.member import Lift, Member
from measureflow.fewshot.model.mixed import MixedMember
from measureflow.fewshot.model.summary import Summary
from measureflow.fewshot.model.target import Bounds
from measureflow.fewshot.training import correcting, stacking
from measureflow.fewshot.training.calibrating import HeldOut
from measureflow.fewshot.training.episodes import Validation

_LIFT_STEPS = 50
_FACTORS = 0.5, 4.0  # past which a few wild rows, and not a bias, are the likely cause


class Trial(NamedTuple):
    """Some members' answers to a split's queries."""

    split: Validation
    forecasts: Forecasts
    context: Summary

    def lifted(self, lifts: Sequence[Lift]) -> "Trial":
        """As if the first members had had these lifts."""
        means, variances, misfits, sizes = (part.copy() for part in self.forecasts)
        for i, lift in enumerate(lifts):
            means[i], variances[i] = lift(means[i], variances[i], sizes)
        return self._replace(forecasts=Forecasts(means, variances, misfits, sizes))

    def blended(self, weights: stacking.Weights) -> correcting.Answered:
        split, (mean, variance, _) = self.split, self.forecasts.blend(weights)
        std = np.sqrt(variance)
        return correcting.Answered(split.query, mean, std, self.context, split.y, split.tasks)


def trial(
    members: Sequence[Member | MixedMember],
    split: Validation,
    domain: Domain,
    time_cell: int | None,
    workers: int,
) -> Trial:
    asked = split.context, split.query, split.episodes
    return Trial(split, forecast(domain, members, *asked, workers), Summary.of(*asked, time_cell))


def pool(trials: list[Trial]) -> tuple[Forecasts, PerRow]:
    parts = zip(*(each.forecasts for each in trials), strict=True)
    y = np.concatenate([each.split.y for each in trials])
    return Forecasts(*(np.concatenate(part, -1) for part in parts)), y


def lift_of(mean: PerRow, y: PerRow, context_rows: Indices) -> Lift:
    """By Poisson regression with no link, which brings the means' total to that of the counts."""
    sizes, size = np.unique(context_rows, return_inverse=True)
    terms = np.array([np.ones_like(y), mean.clip(0)])
    totals = np.array([np.bincount(size, term) for term in terms]) + 1e-300
    parts = np.outer([0.01 * y.mean(), 1], np.ones(len(sizes)))
    for _ in range(_LIFT_STEPS):  # of expectation maximisation
        ratio = y / (np.sum(parts[:, size] * terms, 0) + 1e-300)
        parts *= [np.bincount(size, term * ratio) for term in terms] / totals
    return Lift(sizes.astype(float), parts[0], parts[1].clip(*_FACTORS))


def held_out(
    trials: list[Trial], weights: stacking.Weights, grown: correcting.Grown | None
) -> HeldOut:
    """The whole model's answers, from members and trees that had not seen each row's task."""
    pooled, y = pool(trials)
    mean, variance, misfit = pooled.blend(weights)
    if grown:
        mean += np.concatenate([grown.honest_shift(each.blended(weights)) for each in trials])
    horizon = np.concatenate([each.context.horizon for each in trials])
    owners = np.concatenate([each.split.tasks for each in trials])
    return HeldOut(y, mean, variance, misfit, pooled.context_rows, horizon, owners)


def surprise(family: str, y: PerRow, mean: PerRow, variance: PerRow) -> PerRow:
    """Minus the log probability that a model of this family gives to each whole number."""
    if family == "count":
        return POISSON.surprise(y.round(), mean, variance)
    below, above = (
        scipy.special.ndtr(Bounds(0.0).scores(y + end, mean.clip(0), np.sqrt(variance)))
        for end in (-0.5, 0.5)
    )
    return -np.log(above - below * (y > 0.5) + np.exp(-MOST_SURPRISE))
