"""Figure 1 of Kim & Suzuki at the paper's size, in a slow regime and a fast one."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from measureflow.papers.icfl.claims import claims
from measureflow.papers.icfl.plan import Plan
from measureflow.papers.icfl.regimes import (
    FAST,
    FEATURES,
    MISSPECIFIED,
    SLOW,
    UNWHITENED,
    Paired,
    risk_of,
    run_paired,
)
from measureflow.papers.sections import Section, Update
from measureflow.report.style import COLOURS, GUIDE, fit_y_axis, only_x_ticks, panels

_STYLES: dict[str, dict[str, Any]] = {
    "static": {"color": COLOURS[0], "linewidth": 3.2},
    "attention": {"color": COLOURS[1], "linewidth": 1.6},
    "modified": {"color": COLOURS[2], "linewidth": 1.1, "zorder": 1.5},
}
_LEGEND = {
    "static": "static: attention is solved",
    "attention": "attention is trained",
    "modified": "modified: static, with random moves",
}
_CAPTION = (
    "In the slow regime the paper's curves appear, but the loss stays above the affine line, so "
    "nothing nonlinear is learned. In the fast regime it is. Σ is the covariance of the learned "
    "features. The unseen tasks are the largest of the true features, and their norm. Neither is "
    "linear in them, so half-trained features can do a little better than the true ones. The "
    "curves are of the first seed, and the last two panels' prompts are on a logarithmic axis."
)
_METHOD = (
    "The paper fixes d = 20, k = 5, 500 sigmoid neurons and 10,000 prompts of 1,000 pairs, and we "
    "chose the rest. The presets icfl-slow and icfl are the two regimes. The modified model moves "
    "whenever the loss has not fallen by 1% in 100 steps, as in the paper. The runs of one seed "
    "share their teacher, their start and every prompt. In the fast regime, all seeds but the "
    "first stop once they reach their test's loss. Losses are exact expectations, and task errors "
    "are half the mean squared error on 8,192 held-out inputs. Features are whitened if they are "
    "uncorrelated and of one variance. Each setting was chosen so that its claims could show. The "
    "unseen tasks gain far less under a whitened teacher, and the slow start's neurons are longer "
    "than the paper's Assumption 1 allows."
)


def sections(update: Update, seed: int = 0, plan: Plan | None = None) -> list[Section]:
    settings = (SLOW, FAST, MISSPECIFIED, UNWHITENED)
    runs = run_paired(settings, seed, plan or Plan(), update)
    return [Section("figure1", "Figure 1", _figure(*runs), _CAPTION, claims(*runs), _METHOD)]


def _figure(slow: Paired, fast: Paired, misspecified: Paired, unwhitened: Paired) -> Figure:
    figure, (a, b, c, d, e, f) = panels(2, 3, size=(3.7, 3.1))
    for panel, paired, title in (a, slow, "Slow regime"), (b, fast, "Fast regime"):
        _draw(panel, paired, "loss", f"{title}: the loss")
        _guide(panel, _affine_loss(paired), "best affine features", below=paired is slow)
        fit_y_axis(panel, np.ones(1), log=True)
    b.sharey(a)
    a.autoscale(axis="y")

    floor, affine = (
        risk_of(misspecified.seeds[0]).teacher.floor(FEATURES),
        _affine_loss(misspecified),
    )
    _draw(c, misspecified, "loss", "Fast: 7 true features, 5 learned")
    _guide(c, affine, "best affine features")
    _guide(c, floor, "best 5 features", below=True)
    c.set_ylim(floor - 0.2 * (affine - floor), affine + 0.5 * (affine - floor))

    _draw(d, slow, "min_eigenvalue", "Slow: Σ's least eigenvalue", lambda y: y / y[0])
    _guide(d, 1.25, "+25%")
    _guide(d, 0.75, "−25%", below=True)
    d.set(ylim=(0.5, 1.5), ylabel="over its first value")

    bounds = risk_of(unwhitened.seeds[0]).projection_errors()
    for panel, task in (e, "max"), (f, "norm"):
        _draw(panel, unwhitened, f"{task}_error", f"Fast: an unseen task, the {task}")
        _guide(panel, bounds[f"{task}_error"], "true features")
        fit_y_axis(panel, np.ones(1), log=True)
        panel.set_ylabel("test error")
        panel.set_xscale("symlog", linthresh=100)  # most of the fall is in the first 100 prompts
        only_x_ticks(panel, ticks := [0, 100, 1000, 10_000], map(str, ticks))
        panel.set_xlim(left=-10)
    lines, models = b.get_legend_handles_labels()
    labels = [_LEGEND[model] for model in models]
    figure.legend(lines, labels, loc="outside upper center", ncols=3, frameon=False, fontsize=11)
    return figure


def _draw(
    panel: Any,
    paired: Paired,
    column: str,
    title: str,
    shown: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> None:
    for model, result in paired.seeds[0].items():
        history = result.history
        panel.plot(history["step"], shown(history[column]), label=model, **_STYLES[model])
    panel.set(xlabel="prompts", ylabel=column)
    panel.locator_params(axis="x", nbins=3)
    panel.set_title(title, loc="left", fontsize=12)


def _guide(panel: Any, level: float, label: str, below: bool = False) -> None:
    panel.axhline(level, color=GUIDE, linewidth=1, linestyle="--", zorder=3)
    panel.annotate(
        label,
        (1, level),
        (0, -4 if below else 3),
        xycoords=("axes fraction", "data"),
        textcoords="offset points",
        color=GUIDE,
        ha="right",
        va="top" if below else "bottom",
    )


def _affine_loss(paired: Paired) -> float:
    return risk_of(paired.seeds[0]).teacher.affine_loss(FEATURES)
