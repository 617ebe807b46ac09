"""Errors with intervals over tasks, and what they let one say.

Rows of one task are not independent, so the bootstrap redraws whole tasks. Every method is scored
on the same draws, which makes the ratio of two errors much sharper than either.
"""

from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

MODEL = "measureflow"
Z90 = NormalDist().inv_cdf(0.95)
MEASURES = {"rmse": "error", "brier": "Brier score", "log_loss": "log loss"}
_DRAWS = 2000
_FEWEST_TO_JUDGE = 5
_NEGLIGIBLE = 0.01
_SUREST = 1e-3  # a baseline that says 0 or 1 would have an infinite log loss
_HORIZONS = np.array([0, 1, 2, 3, 4, 7, 13, 25, 49])  # where each band starts


def score(predictions: pd.DataFrame, seed: int, floor: float, measure: str) -> pd.DataFrame:
    """A row for each context size and method. Errors below ``floor`` count as equal.

    ``predictions`` has ``context_rows``, ``method``, ``task``, ``actual``, ``prediction``, ``low``
    and ``high``. ``ratio`` is the model's ``measure`` over the method's: one of ``MEASURES``.
    ``_low`` and ``_high`` bound 95% intervals.
    """
    records = [
        {"context_rows": size} | record
        for size, part in predictions.groupby("context_rows")
        for record in _records(part, seed, floor, measure)
    ]
    return pd.DataFrame(records)


def by_horizon(predictions: pd.DataFrame, seed: int, floor: float, measure: str) -> pd.DataFrame:
    """The same for each band of horizons, where there is a context to count them from."""
    rows = predictions[predictions["context_rows"] > 0]
    bands = np.searchsorted(_HORIZONS, rows["horizon"], "right")
    records = []
    for (size, _), part in rows.groupby([rows["context_rows"], bands]):
        first, last = int(part["horizon"].min()), int(part["horizon"].max())
        key = {"context_rows": size, "horizon": first, "horizon_last": last}
        records += [key | record for record in _records(part, seed, floor, measure)]
    return pd.DataFrame(records)


def _records(part: pd.DataFrame, seed: int, floor: float, measure: str) -> list[dict[str, Any]]:
    actual, mean, width = part["actual"], part["prediction"], part["high"] - part["low"]
    covered = actual.between(part["low"] - floor, part["high"] + floor).astype(float)
    per_row = pd.DataFrame({"rows": 1.0, "square": (mean - actual) ** 2, "width": width})
    per_row["coverage"] = covered.where(width.notna())
    if measure == "brier":
        per_row["log_loss"] = -np.log((1 - abs(mean - actual)).clip(_SUREST, 1 - _SUREST))
    elif "log_loss" in part:
        per_row["log_loss"] = part["log_loss"]
    sums = per_row.groupby([part["method"], part["task"]], observed=True).sum(min_count=1)
    tasks = len(sums.loc[MODEL])
    redrawn = np.random.default_rng(seed).multinomial(tasks, [1 / tasks] * tasks, _DRAWS)
    weights = np.vstack([np.ones(tasks), redrawn])
    means = {}
    for method in part["method"].unique():
        rows, *totals = (weights @ sums.loc[method].to_numpy()).T
        means[method] = dict(zip(sums.columns[1:], totals / rows, strict=True))
    errors = {}
    for method, own in means.items():
        rmse = np.sqrt(square := own.pop("square"))
        means[method] = {"rmse": rmse} | own | ({"brier": square} if measure == "brier" else {})
        errors[method] = np.maximum(means[method][measure], floor if measure == "rmse" else 1e-18)
    records = []
    for method, own in means.items():
        measures = own | {"ratio": errors[MODEL] / errors[method]}
        record = {"method": method, "tasks": tasks, "ratio_of": measure}
        for name, draws in measures.items():
            low, high = np.quantile(draws[1:], [0.025, 0.975])
            record |= {name: draws[0], f"{name}_low": low, f"{name}_high": high}
        records.append(record | {"rows": int(sums.loc[method, "rows"].sum())})
    return records


def verdict(scores: pd.DataFrame) -> str:
    """For one context size. The model wins only if it clearly beats every baseline."""
    rivals = scores[scores["method"] != MODEL].sort_values(
        scores["ratio_of"].iloc[0], kind="stable"
    )
    if rivals["tasks"].iloc[0] < _FEWEST_TO_JUDGE:
        return "too few held-out tasks to say which method is best"
    if (ahead := (rivals["ratio_low"] > 1) & (rivals["ratio"] > 1 + _NEGLIGIBLE)).any():
        rival = rivals[ahead].iloc[0]
        return f"{rival.method} is better: {MODEL} has {_relative(rival)}"
    if (level := (rivals["ratio_high"] >= 1) | (rivals["ratio"] > 1 - _NEGLIGIBLE)).any():
        rival = rivals[level].iloc[0]
        return f"{rival.method} is as good: {MODEL} has {_relative(rival)}"
    rival = rivals.iloc[0]
    return f"{MODEL} is best, with {_relative(rival)} of {rival.method}"


def coverage_warning(scores: pd.DataFrame) -> str | None:
    ours = scores[(scores["method"] == MODEL) & (scores["tasks"] >= _FEWEST_TO_JUDGE)]
    if (narrow := ours[ours["coverage_high"] < 0.85]).empty:
        return None
    sizes = ", ".join(map(str, narrow["context_rows"]))
    return (
        f"With {sizes} context row(s), the 90% intervals are too narrow: they cover as little as "
        f"{narrow['coverage'].min():.0%} of the rows."
    )


def tasks_warning(scores: pd.DataFrame) -> str | None:
    tasks = scores.groupby("context_rows")["tasks"].first()
    if tasks.nunique() == 1:
        return None
    return (
        f"Sizes were scored on different tasks, from {tasks.iloc[0]:,} at size {tasks.index[0]} to "
        f"{tasks.iloc[-1]:,} at size {tasks.index[-1]}, since a task needs more rows than its "
        "context. Compare methods within a size, and not one size with another."
    )


def _relative(rival: pd.Series) -> str:
    what = MEASURES[rival.ratio_of]
    return f"{rival.ratio:.2f} ({rival.ratio_low:.2f} to {rival.ratio_high:.2f}) times the {what}"
