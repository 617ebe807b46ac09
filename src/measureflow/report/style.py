"""One look for every plot. Figures are made without pyplot, so no global state is touched."""

from typing import Any

from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GUIDE = "#555555"


def panels(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (5.2, 3.6)
) -> tuple[Figure, list[Any]]:
    """A figure and its axes in reading order. ``size`` is one panel's, in inches."""
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), dpi=110, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in axes:
        panel.set_prop_cycle(color=COLOURS)
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25, linewidth=0.6)
    return figure, axes


def plain(text: object) -> str:
    """A user's text as a label that Matplotlib will not read as mathematics."""
    return str(text).replace("$", r"\$")
