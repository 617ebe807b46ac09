"""A row of history: the columns that a user adds to it, and the level at which one stops a run."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float

from measureflow.core.arguments import plain_number
from measureflow.core.measure import Measure
from measureflow.core.objective import Head
from measureflow.errors import InputError

Row = dict[str, float]

Metric = Callable[[Measure, Head], Float[ArrayLike, ""]]
"""One more column of history. It is called outside ``jit``, so it may use NumPy or SciPy."""


class Goal(NamedTuple):
    """A run ends at the first row whose ``metric`` is at least ``above``, or at most ``below``."""

    metric: str = "loss"
    above: float = math.nan
    below: float = math.nan

    @classmethod
    def of(cls, target_loss: float | None, stop: Mapping[str, Any] | None) -> "Goal":
        if target_loss is not None:
            if stop is not None:
                raise InputError("Give only one of target_loss and stop.")
            return cls(below=plain_number("target_loss", target_loss))
        if stop is None:
            return cls()
        sides = set(stop) - {"metric"} if isinstance(stop, Mapping) else None
        if sides not in ({"above"}, {"below"}):
            raise InputError(
                'stop takes "metric" and one of "above" and "below", as in '
                f'{{"metric": "overlap", "above": 0.5}}; got {stop!r:.80}.'
            )
        levels = {side: plain_number(f"stop.{side}", stop[side]) for side in sides or ()}
        return cls(stop.get("metric", "loss"), **levels)

    def require_column(self, row: Row) -> None:
        if self.metric not in list(row):
            raise InputError(f"stop.metric must be one of {', '.join(row)}; got {self.metric!r}.")

    def is_met(self, row: Row) -> bool:
        return row[self.metric] >= self.above or row[self.metric] <= self.below


def checked_metrics(metrics: Mapping[str, Metric] | None) -> dict[str, Metric]:
    metrics = {} if metrics is None else metrics
    if not isinstance(metrics, Mapping) or not all(
        isinstance(name, str) and callable(metric) for name, metric in metrics.items()
    ):
        raise InputError(
            f"metrics must map names to functions of (measure, head); got {metrics!r:.80}."
        )
    return dict(metrics)


def measured(metrics: Mapping[str, Metric], measure: Measure, head: Head) -> Row:
    row = {}
    for name, metric in metrics.items():
        value = np.asarray(answer := metric(measure, head))
        if value.shape != () or value.dtype.kind not in "biuf":
            got = f"an array of shape {value.shape}" if value.shape else f"{answer!r:.80}"
            raise InputError(f"The metric {name!r} must return one real number; got {got}.")
        row[name] = float(value)
    return row


def widened(row: Row, more: Row, source: str) -> Row:
    """``row`` with ``more`` columns, none of which may hide one that it has."""
    if taken := sorted(row.keys() & more.keys()):
        raise InputError(f"{source} is named {taken[0]!r}, like another column. Rename it.")
    return row | more
