"""Errors with intervals over tasks, and what they let one say.

Rows of one task are not independent, so the bootstrap redraws whole tasks. Every method is scored
on the same draws, which makes the ratio of two errors much sharper than either.
"""

from statistics import NormalDist

import numpy as np
import pandas as pd

MODEL = "measureflow"
Z90 = NormalDist().inv_cdf(0.95)
_DRAWS = 2000
_FEWEST_TO_JUDGE = 5
_NEGLIGIBLE = 0.01


def score(predictions: pd.DataFrame, seed: int, floor: float) -> pd.DataFrame:
    """A row for each context size and method. Errors below ``floor`` count as equal.

    ``predictions`` has ``context_rows``, ``method``, ``task``, ``error`` and ``std``. ``ratio`` is
    the model's RMSE over the method's, and ``_low`` and ``_high`` bound 95% intervals.
    """
    error, std = predictions["error"], predictions["std"]
    covered = (error.abs() <= Z90 * std).astype(float).where(std.notna())
    per_row = predictions.assign(square=error**2, covered=covered, rows=1)
    records = []
    for size, part in per_row.groupby("context_rows"):
        sums = part.groupby(["method", "task"])[["square", "covered", "rows"]].sum(min_count=1)
        tasks = len(sums.loc[MODEL])
        redrawn = np.random.default_rng(seed).multinomial(tasks, [1 / tasks] * tasks, _DRAWS)
        weights = np.vstack([np.ones(tasks), redrawn])
        totals = {method: weights @ sums.loc[method].to_numpy() for method in part.method.unique()}
        rmse = {method: np.sqrt(total[:, 0] / total[:, 2]) for method, total in totals.items()}
        for method, total in totals.items():
            record = {"context_rows": size, "method": method, "tasks": tasks}
            for name, draws in {
                "rmse": rmse[method],
                "ratio": np.maximum(rmse[MODEL], floor) / np.maximum(rmse[method], floor),
                "coverage": total[:, 1] / total[:, 2],
            }.items():
                low, high = np.quantile(draws[1:], [0.025, 0.975])
                record |= {name: draws[0], f"{name}_low": low, f"{name}_high": high}
            records.append(record)
    return pd.DataFrame(records)


def verdict(scores: pd.DataFrame) -> str:
    """For one context size. The model wins only if it clearly beats every baseline."""
    rivals = scores[scores["method"] != MODEL].sort_values("rmse", kind="stable")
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


def _relative(rival: pd.Series) -> str:
    return f"{rival.ratio:.2f} ({rival.ratio_low:.2f} to {rival.ratio_high:.2f}) times the error"
