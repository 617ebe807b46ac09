"""The pictures on the page of ``explain``."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from measureflow.fewshot.axes import in_full, label, positions
from measureflow.report.page import Picture
from measureflow.report.style import COLOURS, panels, small_panels

MOST_EFFECTS = 60
_BARS, _PANELS = 20, 12
_MOST_ZOOM = 15


def importances(inputs: pd.DataFrame, target: str) -> Picture:
    shown = inputs.iloc[:_BARS]
    figure, (panel,) = panels(1, 1, (8.0, 1.3 + 0.34 * len(shown)))
    y = np.arange(len(shown))
    panel.barh(y - 0.2, shown["shared"], 0.4, color=COLOURS[0], label="shared by all tasks")
    panel.barh(y + 0.2, shown["between_tasks"], 0.4, color=COLOURS[1], label="between tasks")
    panel.set_yticks(y, map(label, shown.index))
    panel.set(xlabel=f"Standard deviation of {label(target)}", ylim=(len(y) - 0.4, -0.6))
    in_full(panel.xaxis)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    which = f"The {_BARS} inputs that matter most" if len(inputs) > _BARS else "All inputs"
    return Picture.of(figure, f"{which}, with their interactions.")


def about_effects(inputs: int) -> str:
    return (
        "The line is what tasks share as one input varies, averaged over the others. The blue band "
        "is its 90% interval. Orange marks one standard deviation of a task's own effect, "
        "its level aside. Scales differ by panel."
    ) + (inputs > MOST_EFFECTS) * f" The {MOST_EFFECTS} most important of {inputs:,} are drawn."


def effects(
    curves: Mapping[str, pd.DataFrame], target: str, bounds: tuple[float, ...]
) -> list[Picture]:
    names, pictures = list(curves), []
    low, high = bounds
    bands = {
        name: (curve["mean"].to_numpy() + np.outer([-1, 1], curve["between_tasks"])).clip(low, high)
        for name, curve in curves.items()
    }
    # One scale would flatten all but the strongest effect, and free scales would magnify noise.
    least_height = max(map(np.ptp, bands.values()), default=0) / _MOST_ZOOM
    for start in range(0, len(names), _PANELS):
        batch = names[start : start + _PANELS]
        figure, axes = small_panels(batch)
        for index, (panel, name) in enumerate(zip(axes, batch, strict=True)):
            values, mean = curves[name]["value"], curves[name]["mean"]
            x, doubt = positions(panel, values), curves[name][["low", "high"]].to_numpy().T
            if values.dtype == "category" or len(values) < 3:
                panel.vlines(x, *bands[name], color=COLOURS[1], alpha=0.4, linewidth=7)
                panel.vlines(x, *doubt, color=COLOURS[0], linewidth=1.5)
                panel.plot(x, mean, "o", color=COLOURS[0])
            else:
                panel.plot(x, bands[name].T, "--", color=COLOURS[1], linewidth=1)
                panel.fill_between(x, *doubt, color=COLOURS[0], alpha=0.25, linewidth=0)
                panel.plot(x, mean, color=COLOURS[0])
            ends = np.clip(mean.mean() + np.array([-0.5, 0.5]) * least_height, low, high)
            panel.update_datalim([(0, end) for end in ends], updatex=False)
            panel.set_ylabel("" if index % 3 else label(target))
            in_full(panel.yaxis)
        places = f"Inputs {start + 1} to {start + len(batch)}" if len(names) > _PANELS else "Inputs"
        pictures.append(Picture.of(figure, f"{places}, in order of importance."))
    return pictures
