"""The formula that a statistician would start from, and how large each part is likely to be.

Terms come in groups that share a standard deviation, whose logarithm has a normal prior. That of a
main effect is wide, as for a fixed effect. The others start small, and must be earned.
"""

import collections
import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from measureflow.fewshot.model.terms import Terms
from measureflow.fewshot.roles import Roles
from measureflow.tables.encoding import Basis, Cell, Compact

_DECAY = 1.5  # a wave's likely size falls as this power of its order
_CURVED = "plain", "hour", "weekday"
_MOST_ARMS = 5
_LEAST_START = 4  # rows
_KNOTS, _SAMPLE = 33, 20_000
_WAVES, _WAVES_BETWEEN, _MOST_WAVES = 12, 4, 72
_OWN_WAVES, _MOST_OWN_WAVES = 10, 24
_MOST_TERMS, _MOST_OWN_TERMS = 192, 48
_SIZES = {
    "level": (3.0, 0.0),
    "line": (1.0, 0.7),
    "curve": (0.15, 1.5),
    "start": (0.1, 1.5),
    "line between": (1.0, 0.6),
    "curve between": (0.1, 1.5),
    "trend between": (1.2, 0.3),
    "shape between": (0.1, 1.2),
    "pair": (0.03, 1.5),
    "own level": (0.4, 1.0),
    "own line": (0.05, 1.5),
    "own curve": (0.05, 1.5),
    "own start": (0.03, 1.5),
    "own arm": (1e-6, 0.0),
}
"""For each kind of group: the median of their joint standard deviation, and its log's spread."""


class Grouped(NamedTuple):
    """Terms, with the prior of their groups' log standard deviations."""

    terms: Terms
    group: Int[np.ndarray, " terms"]
    order: Int[np.ndarray, " terms"]  # of the term's wave, or 1; higher waves are likely smaller
    between: Bool[np.ndarray, " terms"]  # whether it has an input that is constant within a task
    kind: Shaped[np.ndarray, " groups"]
    centre: Float[np.ndarray, " groups"]
    spread: Float[np.ndarray, " groups"]

    def likely_log_sizes(self) -> Float[np.ndarray, " terms"]:
        return self.centre[self.group] - _DECAY * np.log(self.order)


class Formula(NamedTuple):
    shared: Grouped
    own: Grouped


class _Input(NamedTuple):
    """One cell's atoms. ``start`` marks its least value, if many rows have it, as at a baseline."""

    cell: Cell
    constant: bool
    is_arm: bool  # constant within a task, with a few values
    lines: list[int]
    waves: list[int]
    start: list[int]


class _Group(NamedTuple):
    kind: str
    left: list[int]
    right: list[int] = [0]  # noqa: RUF012
    between: bool = False


def formula_for(roles: Roles, basis: Basis, table: Compact) -> Formula:
    cells = {i: cell for i, cell in enumerate(roles.cells) if cell.column != roles.exposure}
    constant, table = roles.is_constant, table[:: 1 + len(table) // _SAMPLE]
    counts = {i: np.unique(table[:, i], return_counts=True)[1] for i in cells}
    curved = [i for i in cells if cells[i].form in _CURVED and len(counts[i]) > 2]
    inputs, sources = [], []
    axes: list[np.ndarray] = []
    waves: list[tuple[int, int]] = []  # each one's axis and order

    def curve(cell: int, axis: np.ndarray, count: int) -> list[int]:
        """Add so many waves along this axis, and give their atoms."""
        first = 1 + len(basis.source) + len(waves)
        waves.extend((len(axes), order + 1) for order in range(count))
        sources.append(cell)
        axes.append(axis)
        return [*range(first, first + count)]

    for i, cell in cells.items():
        most = min(_WAVES_BETWEEN if constant[i] else _WAVES, _MOST_WAVES // max(len(curved), 1))
        bends, start = [], []
        if i in curved and most:
            bends = curve(i, axis := _axis(table[:, i]), min(most, len(counts[i]) - 1))
            if not constant[i] and counts[i][0] >= max(_LEAST_START, len(table) / _KNOTS):
                start = curve(i, np.array([axis[0], (axis[0] > axis[0, 0]) / 2]), 1)
        lines = (np.flatnonzero(basis.source == i) + 1).tolist()
        if is_arm := constant[i] and len(counts[i]) <= _MOST_ARMS:  # each dose has its own effect
            lines, bends = lines + bends, []
        inputs.append(_Input(cell, constant[i], is_arm, lines, bends, start))
    curves, orders = np.array(waves, int).reshape(-1, 2).T
    knots, places = np.reshape(axes, (-1, 2, _KNOTS)).transpose(1, 0, 2)
    columns = np.searchsorted(basis.source, sources)
    atoms = Terms(columns, knots, places, curves, orders, np.zeros((0, 2), int))
    order = np.concatenate([np.ones(1 + len(basis.source), int), orders])
    order[[atom for one in inputs for atom in one.lines]] = 1
    return Formula(*(_grouped(atoms, order, part(inputs)) for part in (_shared, _own)))


def _axis(values: Float[np.ndarray, " rows"]) -> Float[np.ndarray, "2 knots"]:
    """Half by rank and half by value, so that a curve can turn faster where rows are dense."""
    values = np.sort(values).astype(float)
    knots = values[np.linspace(0, len(values) - 1, _KNOTS).round().astype(int)]
    ranks = np.searchsorted(values, knots, "left") + np.searchsorted(values, knots, "right")
    return np.array([knots, sum((axis - axis[0]) / np.ptp(axis) for axis in (ranks, knots)) / 2])


def _shared(inputs: list[_Input]) -> list[_Group]:
    groups = [_Group("level", [0])]
    for one in inputs:
        suffix = " between" * bool(one.constant)
        groups.append(_Group("line" + suffix, one.lines, between=one.constant))
        groups.append(_Group("curve" + suffix, one.waves, between=one.constant))
        groups.append(_Group("start", one.start))
    measured = [one for one in inputs if one.cell.form != "missing"]
    trends, shapes, pairs = [], [], []
    for a, b in itertools.combinations(sorted(measured, key=lambda one: not one.constant)[:64], 2):
        if a.constant and not b.constant:
            trends.append(_Group("trend between", a.lines, b.lines, True))
            shapes.append(
                _Group("shape between", a.lines, b.waves[:_WAVES_BETWEEN] + b.start, True)
            )
        elif a.cell.column != b.cell.column:
            pairs.append(_Group("pair", a.lines, b.lines, a.constant))
    return _while_room(groups, [trends, shapes, pairs], _MOST_TERMS)


def _own(inputs: list[_Input]) -> list[_Group]:
    """An input that is constant within a task has no effect of the task's own but its level.

    Its arms are terms of no size, along which the variances can still change.
    """
    within = [one for one in inputs if not one.constant and one.cell.form != "missing"]
    most = min(_OWN_WAVES, _MOST_OWN_WAVES // max(sum(bool(one.waves) for one in within), 1))
    lines = [[_Group("own line", one.lines)] for one in within]
    curves = [_Group("own curve", one.waves[:most]) for one in within]
    starts = [_Group("own start", one.start) for one in within]
    arms = [_Group("own arm", one.lines) for one in inputs if one.is_arm]
    tiers = [*lines, curves, starts, arms]
    return _while_room([_Group("own level", [0])], tiers, _MOST_OWN_TERMS)


def _while_room(groups: list[_Group], tiers: list[list[_Group]], most: int) -> list[_Group]:
    """A tier comes whole or not at all."""
    for tier in tiers:
        if sum(len(group.left) * len(group.right) for group in groups + tier) <= most:
            groups = groups + tier
    return [group for group in groups if group.left and group.right]


def _grouped(atoms: Terms, order: Int[np.ndarray, " atoms"], groups: list[_Group]) -> Grouped:
    pairs = [list(itertools.product(group.left, group.right)) for group in groups]
    factors, owner = np.concatenate(pairs), np.repeat(range(len(groups)), [*map(len, pairs)])
    alike = collections.Counter(group.kind for group in groups)
    return Grouped(
        atoms._replace(factors=factors),
        owner,
        order[factors].max(1),
        np.array([group.between for group in groups], bool)[owner],
        np.array([group.kind for group in groups]),
        np.log([_SIZES[group.kind][0] / np.sqrt(alike[group.kind]) for group in groups]),
        np.array([_SIZES[group.kind][1] for group in groups]),
    )
