"""Pictures of a few held-out tasks, and of the features that tell them apart."""

import numpy as np
import pandas as pd

from measureflow.fewshot.axes import in_full, label, positions
from measureflow.fewshot.estimator import FewShotRegressor
from measureflow.fewshot.evaluation.splits import Example
from measureflow.report.page import Picture
from measureflow.report.style import COLOURS, panels

_FEATURES = 4
_DOMINANT = 0.7  # an input's share of the variance, above which a task looks like a curve in it


def fits(
    model: FewShotRegressor, examples: list[Example], importance: pd.Series, target: str
) -> Picture:
    across = model.time_name_ or _dominant_input(examples, importance)
    width = min(3, len(examples))
    figure, axes = panels(-(-len(examples) // width), width, (3.5, 2.8))
    curve = not across or all(
        each.X[across].is_unique and each.X[across].dtype != "category" for each in examples
    )
    for panel, example in zip(axes, examples, strict=False):
        adapted, size, y = _adapted(model, example), example.size, example.y.to_numpy()
        mean = np.asarray(adapted.predict(example.X))
        values = example.X[across] if across else pd.Series(mean).rank(method="first")
        x = positions(panel, values)
        order = np.argsort(x)
        style = "-" if curve else "_"
        panel.plot(x[order], mean[order], style, color=COLOURS[0], label="prediction")
        if model.target_labels_:
            panel.set_ylim(-0.05, 1.05)
        else:
            band = adapted.predict_quantiles(example.X, [0.05, 0.95])[order].T
            if curve:
                panel.fill_between(x[order], *band, color=COLOURS[0], alpha=0.2, linewidth=0)
            else:
                panel.vlines(x[order], *band, color=COLOURS[0], alpha=0.15)
        panel.plot(x[size:], y[size:], ".", color="black", markersize=3, label="held-out row")
        panel.plot(x[:size], y[:size], "o", color=COLOURS[1], label="context row")
        xlabel = label(across) if across else "Rows, in order of prediction"
        panel.set(xlabel=xlabel, ylabel=label(target))
        panel.set_title(label(example.task), loc="left")
        in_full(panel.yaxis)
    for panel in axes[len(examples) :]:
        panel.set_visible(False)
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    bands = "" if model.target_labels_ else ", with 90% intervals"
    how = "Each row is predicted from all of its inputs."
    return Picture.of(
        figure,
        f"Held-out tasks, evenly spaced from the best fitted to the worst{bands}. "
        + (how if across else "No one input dominates, so rows are in the order of prediction."),
    )


def _dominant_input(examples: list[Example], importance: pd.Series) -> str | None:
    """Among the inputs that vary within a task."""
    varies = np.any([example.X[importance.index].nunique() > 1 for example in examples], axis=0)
    variances = importance[varies] ** 2
    return variances.idxmax() if variances.max() > _DOMINANT * variances.sum() else None


def features(model: FewShotRegressor, examples: list[Example], inputs: list[str]) -> Picture:
    rows = pd.concat([example.X for example in examples], ignore_index=True)
    typical = rows.iloc[:1].copy()
    for name in rows:
        if len(known := rows[name].dropna().sort_values()):
            typical[name] = known.array[[len(known) // 2]]
    shown = [name for name in inputs if rows[name].nunique() > 1][:3] or inputs[:1]
    figure, axes = panels(1, len(shown), (3.5 if len(shown) > 1 else 6.0, 3.2))
    for panel, name in zip(axes, shown, strict=True):
        values = rows[name].drop_duplicates().sort_values()
        sweep = typical.iloc[[0] * len(values)].assign(**{name: values.array})
        style = "o" if values.dtype == "category" or len(values) < 3 else "-"
        labels = [f"feature {index + 1}" for index in range(_FEATURES)]
        learned = np.asarray(model.transform(sweep))[:, :_FEATURES]
        panel.plot(positions(panel, values), learned, style, label=labels)
        panel.set_xlabel(label(name))
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    return Picture.of(
        figure,
        "The strongest directions in which tasks differ; a task's context says how much of each it "
        "has. One input varies in each panel, and the others stay at a middle value.",
    )


def _adapted(model: FewShotRegressor, example: Example) -> FewShotRegressor:
    size = example.size
    return model.adapt(example.X.iloc[:size], example.y.iloc[:size]) if size else model
