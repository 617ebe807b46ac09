"""The report of a sweep: medians with bands by setting, and a heat map for two keys."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from measureflow.report.page import Block, Heading, Paragraph, Picture, Table
from measureflow.report.run import scale_for
from measureflow.report.style import COLOURS, panels, plain
from measureflow.store.history import read_history
from measureflow.store.saved import RUNS, SavedSweep

Row = dict[str, Any]
_MOST_CURVES = 12
_BAND = "Lines are medians over seeds, and bands span the middle half."


def sweep_blocks(sweep: SavedSweep) -> list[Block]:
    rows, keys = sweep.summary["runs"], sweep.summary["grid"]
    sound = [row for row in rows if _is_sound(row)]
    counts = collections.Counter(row["status"] for row in rows)
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    left_out = "" if len(sound) == len(rows) else " Figures use only finished and converged runs."
    blocks: list[Block] = [Paragraph(f"{len(rows)} runs: {tally}.{left_out}", bool(left_out))]
    if sound:
        blocks += [Heading("Loss during training"), _curves(sweep, sound, keys)]
    if sound and keys:
        blocks += [Heading("Final loss"), *(_against(key, sound, keys) for key in keys)]
    if sound and len(keys) == 2:
        blocks.append(Picture.of(_heat_map(rows, *keys), "The median final loss over seeds."))
    header = (*keys, "runs", "diverged", "median loss", "lower quartile", "upper quartile")
    table = [_table_row(group, keys) for group in _grouped(rows, keys).values()]
    blocks += [Heading("By setting"), Table(header, table)]
    if noted := [(row["run"], row["status"], row["message"]) for row in rows if row["message"]]:
        blocks += [Heading("Runs that stopped"), Table(("run", "status", "why"), noted[:100])]
    shared = [(key, str(value)) for key, value in sweep.summary["shared"].items()]
    return [*blocks, Heading("Shared settings"), Table(("key", "value"), shared)]


def log_log_slope(rows: Sequence[Row], key: str) -> float | None:
    """The least-squares slope of log median loss against the log of a grid key."""
    points = [(g[0][key], _quartiles(g)[1]) for g in _grouped(rows, [key]).values()]
    if len(points) < 2 or np.min(points) <= 0:
        return None
    x, y = np.log(points).T
    return float(np.polyfit(x, y, deg=1)[0])


def _is_sound(row: Row) -> bool:
    return row["status"] in ("finished", "converged")


def _grouped(rows: Sequence[Row], keys: Sequence[str]) -> dict[str, list[Row]]:
    """Rows by the label of their setting, with numbers in rising order."""
    groups = collections.defaultdict(list)
    for row in sorted(rows, key=lambda r: [r[k] if _is_number(r[k]) else 0 for k in keys]):
        label = ", ".join(f"{key.removeprefix('problem.')} = {row[key]}" for key in keys)
        groups[plain(label)].append(row)
    return groups


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _quartiles(rows: Sequence[Row]) -> np.ndarray:
    losses = [row["loss"] for row in rows if _is_sound(row)]
    return np.percentile(losses, [25, 50, 75]) if losses else np.full(3, np.nan)


def _table_row(group: list[Row], keys: Sequence[str]) -> list[object]:
    lower, median, upper = ("" if np.isnan(q) else float(q) for q in _quartiles(group))
    diverged = sum(row["status"] == "diverged" for row in group)
    return [*(str(group[0][key]) for key in keys), len(group), diverged, median, lower, upper]


def _colours(count: int) -> Sequence[Any]:
    return COLOURS if count <= len(COLOURS) else list(colormaps["turbo"](np.linspace(0, 1, count)))


def _curves(sweep: SavedSweep, rows: list[Row], keys: Sequence[str]) -> Picture:
    figure, (panel,) = panels(size=(9.5, 4.2))
    groups = _grouped(rows, keys)
    shown, medians = list(groups.items())[:_MOST_CURVES], []
    for (label, group), colour in zip(shown, _colours(len(shown)), strict=False):
        histories = [read_history(sweep.path / RUNS / row["run"]) for row in group]
        steps = max((history["step"] for history in histories), key=lambda s: s[-1])
        # A run that reached its target early holds its last loss.
        losses = [np.interp(steps, history["step"], history["loss"]) for history in histories]
        lower, median, upper = np.percentile(losses, [25, 50, 75], axis=0)
        panel.plot(
            steps, median, color=colour, label=label, marker="o" if len(steps) == 1 else None
        )
        panel.fill_between(steps, lower, upper, color=colour, alpha=0.2, linewidth=0)
        medians.append(median)
    panel.set(xlabel="step", ylabel="loss", yscale=scale_for(np.concatenate(medians)))
    if keys:
        figure.legend(loc="outside right upper", frameon=False, fontsize=9)
    more = f" These are the first {len(shown)} of {len(groups)} settings."
    return Picture.of(figure, _BAND + (more if len(groups) > len(shown) else ""))


def _against(key: str, rows: list[Row], keys: Sequence[str]) -> Picture:
    figure, (panel,) = panels(size=(9.5, 3.8))
    values = [group[0][key] for group in _grouped(rows, [key]).values()]
    numeric, is_width = all(map(_is_number, values)), key.endswith("width")
    lines = list(_grouped(rows, [other for other in keys if other != key]).items())[:_MOST_CURVES]
    slopes = []
    for (label, line), colour in zip(lines, _colours(len(lines)), strict=False):
        groups = list(_grouped(line, [key]).values())
        x = [group[0][key] if numeric else values.index(group[0][key]) for group in groups]
        lower, median, upper = np.transpose([_quartiles(group) for group in groups])
        if is_width and (slope := log_log_slope(line, key)) is not None:
            slopes.append(f"{slope:.2f}")
            label = f"{label}: slope {slope:.2f}".removeprefix(": ")
        panel.plot(x, median, "o-", color=colour, label=label)
        panel.fill_between(x, lower, upper, color=colour, alpha=0.2, linewidth=0)
    losses = np.array([row["loss"] for row in rows])
    spread = numeric and min(values) > 0 and (is_width or max(values) >= 10 * min(values))
    panel.set(xlabel=plain(key), ylabel="final loss", xscale="log" if spread else "linear")
    panel.set_yscale("log" if slopes else scale_for(losses))
    panel.set_xticks(values if numeric else range(len(values)), [plain(v) for v in values])
    panel.set_xticks([], minor=True)
    if len(keys) > 1 or slopes:
        figure.legend(loc="outside right upper", frameon=False, fontsize=9)
    fitted = f" The log-log slope against width is {', '.join(slopes)}." if slopes else ""
    return Picture.of(figure, _BAND + fitted)


def _heat_map(rows: list[Row], row_key: str, column_key: str) -> Figure:
    ys, xs = ([g[0][key] for g in _grouped(rows, [key]).values()] for key in (row_key, column_key))
    medians = np.full((len(ys), len(xs)), np.nan)
    for group in _grouped(rows, [row_key, column_key]).values():
        medians[ys.index(group[0][row_key]), xs.index(group[0][column_key])] = _quartiles(group)[1]
    figure, (panel,) = panels(size=(7, 4.2))
    norm = LogNorm() if np.nanmin(medians) > 0 and scale_for(medians) == "log" else Normalize()
    image = panel.imshow(medians, norm=norm, origin="lower", aspect="auto", cmap="viridis")
    figure.colorbar(image, label="median final loss")
    panel.set_xticks(range(len(xs)), map(plain, xs))
    panel.set_yticks(range(len(ys)), map(plain, ys))
    panel.set(xlabel=plain(column_key), ylabel=plain(row_key))
    panel.grid(False)
    if max(medians.shape) <= 8:
        for (y, x), value in np.ndenumerate(medians):
            dark = np.isfinite(value) and norm(value) < 0.55
            text = f"{value:.2g}" if np.isfinite(value) else "no result"
            panel.text(x, y, text, ha="center", va="center", color="white" if dark else "black")
    return figure
