"""One look for every plot. Figures are made without pyplot, so no global state is left changed."""

import contextlib
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.ticker import LogFormatter

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GUIDE = "#555555"
DASHES = ("--", ":", "-.")
MOST_PANELS = 24
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
# For the Chinese, Japanese and Korean that Matplotlib's own font lacks: Linux, macOS and Windows.
_EAST_ASIAN_FONTS = (
    *("Noto Sans CJK JP", "Noto Sans CJK SC", "WenQuanYi Micro Hei", "Droid Sans Fallback"),
    *("Arial Unicode MS", "Hiragino Sans GB", "Microsoft YaHei", "Yu Gothic", "Malgun Gothic"),
)


@contextlib.contextmanager
def house_style() -> Iterator[None]:
    """Make and draw figures within this, so that no setting of the user's reaches them.

    Called, it is also a decorator.
    """
    installed = {font.name for font in fontManager.ttflist}
    fonts = ["sans-serif", *(name for name in _EAST_ASIAN_FONTS if name in installed)]
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        # Journals refuse Type 3 fonts.
        matplotlib.rcParams.update({"font.family": fonts, "pdf.fonttype": 42, "timezone": "UTC"})
        yield


def palette(count: int) -> list[Any]:
    many = matplotlib.colormaps["turbo"](np.linspace(0, 1, count))
    return list(COLOURS[:count] if count <= len(COLOURS) else many)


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


def small_panels(titles: Sequence[str]) -> tuple[Figure, list[Any]]:
    """A panel for each title, three to a row."""
    columns = min(len(titles), 3)
    size = (3.6, 2.5) if len(titles) > 2 else (4.6, 3.2)
    figure, axes = panels(-(-len(titles) // columns), columns, size)
    for unused in axes[len(titles) :]:
        unused.remove()
    for panel, title in zip(axes, titles, strict=False):
        panel.set_title(plain(textwrap.fill(title, 38)), fontsize=9.5, y=1)  # placed, not fitted
    return figure, axes[: len(titles)]


def fix_margins(figure: Figure) -> Figure:
    """For plain panels: margins by counting letters. To measure them takes as long as to draw."""
    figure.set_layout_engine(None)
    axes, (width, height) = figure.axes, figure.get_size_inches()
    ticks = (p.yaxis.get_major_formatter().format_ticks(list(p.get_yticks())) for p in axes)
    letters = max(6, *(len(label) for labels in ticks for label in labels))
    left, right = 0.09 * letters + (0.45 if axes[0].get_ylabel() else 0.15), 0.3  # in inches
    top, bottom = 0.3 + 0.17 * max(p.get_title().count("\n") for p in axes), 0.55
    rows, columns = axes[0].get_gridspec().get_geometry()  # type: ignore[union-attr]
    figure.subplots_adjust(
        left=left / width,
        right=1 - right / width,
        bottom=bottom / height,
        top=1 - top / height,
        wspace=(left + right) / (width / columns - left - right),
        hspace=(top + bottom) / (height / rows - top - bottom),
    )
    return figure


def spans_decades(values: np.ndarray) -> bool:
    positive = values[values > 0]
    return len(positive) > 0 and np.nanmin(values) >= 0 and positive.max() > 10 * positive.min()


def fit_y_axis(panel: Any, values: np.ndarray, log: bool | None = None) -> None:
    """By default the axis is logarithmic if no value is negative and they span over a decade."""
    if spans_decades(values) if log is None else log:
        panel.set_yscale("log")
        panel.yaxis.set(major_formatter=_PlainLogTicks(), minor_formatter=_PlainLogTicks())
    else:
        panel.ticklabel_format(axis="y", useOffset=False)


class _PlainLogTicks(LogFormatter):
    """Matplotlib's choice of ticks to label, without its slow typesetting of mathematics."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        if not super().__call__(x, pos):
            return ""
        if self.axis.get_view_interval().min() >= 1e-4 and x < 1e6:  # type: ignore[union-attr]
            return f"{x:.8g}"
        digits, exponent = f"{x:.6e}".split("e")
        return f"{float(digits):g}×10{str(int(exponent)).translate(_SUPERSCRIPTS)}".removeprefix(
            "1×"
        )


def only_x_ticks(panel: Any, places: Any, labels: Iterable[str]) -> None:
    """These ticks, without the minor ones that a logarithmic axis would label too."""
    panel.set_xticks(places, labels)
    panel.set_xticks([], minor=True)


def plain(text: object) -> str:
    """A user's text as a label that Matplotlib will not read as mathematics."""
    return str(text).replace("$", r"\$")
