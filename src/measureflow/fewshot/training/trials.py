"""Members' answers for held-out tasks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.special

from measureflow.fewshot.model.counts import MOST_SURPRISE, count_surprise
from measureflow.fewshot.model.domain import Domain
from measureflow.fewshot.model.forecasts import Forecasts, Indices, PerRow, forecast
from measureflow.fewshot.model.posterior import Conditional
from measureflow.fewshot.model.summary import Summary
from measureflow.fewshot.model.target import Bounds
from measureflow.fewshot.training import correcting, stacking
from measureflow.fewshot.training.calibrating import HeldOut
from measureflow.fewshot.training.episodes import Validation


class Trial(NamedTuple):
    """Some members' answers to a split's queries."""

    split: Validation
    forecasts: Forecasts
    context: Summary

    def blended(self, weights: stacking.Weights) -> correcting.Answered:
        split, (mean, variance, _) = self.split, self.forecasts.blend(weights)
        std = np.sqrt(variance)
        return correcting.Answered(split.query, mean, std, self.context, split.y, split.tasks)


def trial(
    members: Sequence[Conditional],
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


def owners(trials: list[Trial]) -> Indices:
    return np.concatenate([each.split.tasks for each in trials])


def held_out(
    trials: list[Trial], weights: stacking.Weights, grown: correcting.Grown | None
) -> HeldOut:
    """The whole model's answers, from members and trees that had not seen each row's task."""
    pooled, y = pool(trials)
    mean, variance, misfit = pooled.blend(weights)
    if grown:
        mean += np.concatenate([grown.honest_shift(each.blended(weights)) for each in trials])
    horizon = np.concatenate([each.context.horizon for each in trials])
    return HeldOut(y, mean, variance, misfit, pooled.context_rows, horizon, owners(trials))


def surprises(trials: list[Trial], unit: float) -> tuple[PerRow, PerRow]:
    """Minus the log probability of each whole number: by the first member, and by the second.

    The first takes it for a count. The second rounds a normal number.
    """
    (means, variances, _, _), y = pool(trials)
    (count, mean), (spread, variance), y = means * unit, variances * unit**2, np.round(y * unit)
    below, above = (
        scipy.special.ndtr(Bounds(0.0).scores(y + end, mean.clip(0), np.sqrt(variance)))
        for end in (-0.5, 0.5)
    )
    as_number = -np.log(above - below * (y > 0.5) + np.exp(-MOST_SURPRISE))
    return count_surprise(y, count, spread), as_number
