"""Pictures of the scores and of all held-out predictions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.figure import Figure
from scipy.stats import binomtest

from measureflow.fewshot.axes import in_full, label
from measureflow.fewshot.evaluation import listings
from measureflow.fewshot.evaluation.scores import MODEL
from measureflow.report.page import Picture
from measureflow.report.style import COLOURS, GUIDE, panels
from measureflow.tables.names import counted

_BINS = 10
_METHOD_COLOURS = (*COLOURS, "#7B3294", "#999999", "#8C510A")


def by_size(scores: pd.DataFrame, target: str) -> Picture:
    figure = _scores(
        scores, list(map(str, scores["context_rows"].unique())), "Context rows", target
    )
    return Picture.of(
        figure,
        "Scores on held-out tasks. Bars are 95% intervals over tasks. A hard task is hard for "
        "every method, so bars can overlap where the task-by-task verdict is clear.",
    )


def by_horizon(scores: pd.DataFrame, target: str) -> Picture:
    bands = [listings.band(row) for _, row in scores[scores["method"] == MODEL].iterrows()]
    figure = _scores(scores, [band.replace(" to ", "–") for band in bands], "Horizon", target)
    size = counted(scores["context_rows"].iloc[0], "context row")
    return Picture.of(figure, f"With {size}. {listings.HORIZON} Only longer tasks reach far ones.")


def _scores(scores: pd.DataFrame, ticks: Sequence[str], across: str, target: str) -> Figure:
    error, title = listings.error_of(scores)
    titles = {error: f"{title} of {label(target)}"}
    if "log_loss" in scores:
        titles["log_loss"] = "Log loss"
    if error != "brier":
        titles |= {"coverage": "Rows in the 90% interval", "width": "Mean width of the interval"}
    figure, axes = panels(1, len(titles), (10.6 / len(titles), 4.0))
    methods = scores.groupby("method", sort=False)
    for panel, (name, text) in zip(axes, titles.items(), strict=True):
        for index, (method, rows) in enumerate(methods):
            x = np.arange(len(ticks)) + 0.04 * (index - (len(methods) - 1) / 2)
            look: dict[str, Any] = {"color": _METHOD_COLOURS[index], "linewidth": 1.1}
            look |= {"linewidth": 2.4, "zorder": 3} if method == MODEL else {}
            style = "o-" if index < len(COLOURS) else "s--"
            panel.plot(x, rows[name], style, markersize=4, label=method, **look)
            panel.vlines(x, rows[f"{name}_low"], rows[f"{name}_high"], alpha=0.5, **look)
        if name == "coverage":
            panel.axhline(0.9, color=GUIDE, linestyle="--", linewidth=1)
            panel.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
        else:
            if scores[name].max() > 5 * scores[name].min() > 0:
                panel.set_yscale("log")
                panel.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
                panel.yaxis.set_minor_formatter(ticker.NullFormatter())
            in_full(panel.yaxis)
        panel.set_xticks(range(len(ticks)), ticks, fontsize=10 if len(ticks) < 7 else 8)
        panel.set(xlabel=across, ylabel=text)
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    return figure


def against_actual(ours: pd.DataFrame, target: str, size: int) -> Picture:
    rows = ours.drop_duplicates("row")
    figure, (panel,) = panels(1, 1, (6.0, 5.4))
    outside = (rows["actual"] < rows["low"]) | (rows["actual"] > rows["high"])
    look = {
        "markersize": 5,
        "markeredgewidth": 0,
        "alpha": np.clip(20 / len(rows) ** 0.5, 0.2, 0.9),
    }
    for chosen, colour, where in [(~outside, 0, "inside"), (outside, 1, "outside")]:
        points = rows["prediction"][chosen], rows["actual"][chosen]
        panel.plot(*points, "o", color=COLOURS[colour], label=f"{where} its 90% interval", **look)
    ends = [extreme(rows[["prediction", "actual"]].to_numpy()) for extreme in (np.min, np.max)]
    panel.plot(ends, ends, color=GUIDE, linestyle="--", linewidth=1)
    panel.set(xlabel=f"Predicted {label(target)}", ylabel=f"Actual {label(target)}")
    panel.locator_params(nbins=5)
    in_full(panel.xaxis, panel.yaxis)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return Picture.of(
        figure,
        f"Each held-out row, with {counted(size, 'context row')}. A cloud that leaves the diagonal "
        "shows a bias.",
    )


def calibration(ours: pd.DataFrame, target: str, size: int) -> Picture:
    rows = ours.drop_duplicates("row").sort_values("prediction")
    figure, (panel,) = panels(1, 1, (6.0, 5.0))
    bins = np.arange(len(rows)) * min(_BINS, max(1, len(rows) // 20)) // len(rows)
    for _, part in rows.groupby(bins):
        said, seen = part["prediction"].mean(), binomtest(int(part["actual"].sum()), len(part))
        panel.vlines(said, *seen.proportion_ci(), color=COLOURS[0], alpha=0.5)
        panel.plot(said, seen.statistic, "o", color=COLOURS[0])
    panel.plot([0, 1], [0, 1], color=GUIDE, linestyle="--", linewidth=1)
    panel.set(xlabel="Predicted probability", ylabel=f"Share of rows with {label(target)}")
    return Picture.of(
        figure,
        f"Held-out rows, with {counted(size, 'context row')}, in equal groups by their predicted "
        "probability. Calibrated groups lie on the diagonal. Bars are 95% intervals that take the "
        "rows as independent.",
    )
