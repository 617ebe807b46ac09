"""Which inputs matter, to the part that tasks share and to how they differ.

An input's importance is the root of its total-effect variance, which Jansen's estimator gives as
half the mean squared change in the prediction when that input alone is drawn again. Rare values
are drawn more often than they occur, and weighted down. A new task is the shared mean plus a random
function, so the variance has a part for each. An input that never varies within a task has only
the first: its own effect in a task is just that task's level. Variances are in squares of the
target's unit, so that they cannot overflow.
"""

import dataclasses
import functools
import itertools
import json

import numpy as np
import pandas as pd
from jaxtyping import Float

from measureflow.errors import InputError
from measureflow.fewshot.estimator import FewShotRegressor, predictor_of
from measureflow.fewshot.model.forecasts import Context, PerRow
from measureflow.fewshot.predictor import Predictor
from measureflow.fewshot.printing import aligned, readable
from measureflow.tables.encoding import Compact
from measureflow.tables.names import listed, suggestion

_PAIRS = 64  # of rows, whose covariance is taken at once
_WIDE, _ROWS_IF_WIDE = 100, 64  # inputs, and the rows that each then gets
_GRID = 21
_BACKGROUND, _BACKGROUND_OF_SPREAD = 64, 16  # rows that a main effect is averaged over
_KINDS_OF_TASK, _KINDS_FOR_LEVEL = 8, 128  # draws of the inputs that are constant within a task
_DRAWS = 4096  # of pairs of rows, over all inputs, if there are few
_DRAWN_TASKS, _DRAWN_ROWS = 16, 5  # of the contexts through which a forest is seen
_HEADER = ("input", "importance", "shared", "between tasks")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """``inputs`` has ``importance``, ``shared`` and ``between_tasks``, the most important first.

    ``task_level`` is the standard deviation of a task's mean, among tasks with the same inputs.
    All are in the target's units.
    """

    model: FewShotRegressor
    _task: "_NewTask"
    inputs: pd.DataFrame
    task_level: float

    @property
    def importance(self) -> dict[str, float]:
        return self.inputs["importance"].to_dict()

    @property
    def target(self) -> str:
        name, labels = self.model.target_name_ or "y", self.model.target_labels_
        return f"P({name} = {labels[1]})" if labels else name

    def effect(self, name: str) -> pd.DataFrame:
        """The main effect of one input: the shared ``mean`` at each ``value``, over the others.

        ``between_tasks`` is the standard deviation of a task's own effect, its level aside.
        ``low`` and ``high`` are a 90% interval for the mean, or NaN if the model has none.
        """
        if name not in self.model.input_formats_:
            hint = suggestion(str(name), list(self.model.input_formats_))
            raise InputError(f"The model uses no input {name!r}.{hint}")
        task = self._task
        values = _grid(task.X[name], task.rare_X[name])
        count, few = len(values), _BACKGROUND_OF_SPREAD
        donors = np.concatenate([task.table, task.rare])[values.index]

        def swept(background: int) -> Compact:
            rows = np.tile(task.table[:background], (count, 1))
            return task.mixed(rows, name, donors.repeat(background, 0))

        def averaged(rows: np.ndarray) -> np.ndarray:
            return rows.reshape(count, _BACKGROUND, *rows.shape[1:]).mean(1)

        mean, margins = task.unit * averaged(task.mean(swept(_BACKGROUND))), np.full((2, 1), np.nan)
        if task.ensemble.shared_freedom is not None:
            margins = task.ensemble.margins(swept(_BACKGROUND), averaged)
        least, most = self.model.target_bounds_
        low, high = np.clip(mean + margins, least, most)
        averages = task.covariance_within(swept(few)).reshape(count, few, count, few).mean((1, 3))
        centred = averages.diagonal() - 2 * averages.mean(0) + averages.mean()
        spread = task.unit * np.sqrt(centred.clip(0)) * (name not in task.constants)
        columns = {"mean": mean, "between_tasks": spread, "low": low, "high": high}
        return pd.DataFrame({"value": values.array} | columns)

    def __repr__(self) -> str:
        return f"{self._about()}\n\n{aligned(_HEADER, self._rows())}"

    def to_json(self) -> str:
        named = {"target": self.target, "task_level": self.task_level}
        return json.dumps(self.inputs.to_dict() | named)

    def to_html(self) -> str:
        """One self-contained page: the importances, and a plot of each main effect."""
        from measureflow.report.style import house_style

        with house_style():
            return self._page()

    def _page(self) -> str:
        from measureflow.fewshot import effect_plots
        from measureflow.report.page import Block, Heading, Paragraph, Table, render_page

        used = [name for name in self.inputs.index if name in self.model.input_formats_]
        effects = {name: self.effect(name) for name in used[: effect_plots.MOST_EFFECTS]}
        blocks: list[Block] = [
            Paragraph(self._about()),
            effect_plots.importances(self.inputs, self.target),
            Heading("Main effects"),
            Paragraph(effect_plots.about_effects(len(used))),
            *effect_plots.effects(effects, self.target, self.model.target_bounds_),
            Heading("All inputs"),
            Table(_HEADER, self._rows()),
        ]
        return render_page(f"What matters to {self.target}", blocks)

    def _about(self) -> str:
        about = (
            f"How far each input moves {self.target}, as a standard deviation: in what all tasks "
            "share,\nand in how they differ. Apart from the inputs, tasks differ in level by "
            f"{readable(self.task_level, 3)}.\nThis describes the model, not causes: inputs that "
            "go together can stand in for each other."
        )
        if constants := self._task.constants:
            about += f"\nConstant within each task, and so only shared: {listed(constants, 10)}."
        return about

    def _rows(self) -> list[list[str]]:
        return [
            [name, *(readable(value, 3) for value in values)]
            for name, *values in self.inputs.itertuples()
        ]


def explain(model: FewShotRegressor) -> Explanation:
    """Explain a fitted model, with no table: it remembers how each input was spread."""
    task, names = _NewTask(predictor_of(model)), list(model.input_formats_)
    rows = task.table[:_ROWS_IF_WIDE] if len(names) > _WIDE else task.table
    random = np.random.default_rng(0)
    variances = pd.DataFrame(0.0, list(model.input_kinds_), ["shared", "between_tasks"])
    rounds = max(_DRAWS // (len(rows) * max(len(names), 2)), 1)
    background, donors = np.tile(rows, (rounds, 1)), np.tile(range(len(task.rare)), (2, rounds, 1))
    for name in names:
        draws = random.permuted(donors, axis=2)[..., : len(rows)].reshape(2, -1)
        before, after = (task.mixed(background, name, task.rare[drawn]) for drawn in draws)
        shared = (task.mean(after) - task.mean(before)) ** 2
        own = 0 * shared if name in task.constants else task.variance_of_change(before, after)
        weights = task.weights(name)[draws].prod(0)
        variances.loc[name] = np.average([shared, own], 1, weights).clip(0) / 2
    variances.insert(0, "importance", variances.sum(axis=1))
    sizes = task.unit * np.sqrt(variances)
    ranked = sizes.sort_values("importance", ascending=False, kind="stable")
    level = task.unit * task.variance_of_level() ** 0.5
    return Explanation(model, task, ranked, level)


class _NewTask:
    """A task with no context, at typical rows: ``X``, which is encoded as ``table``.

    In ``rare_X`` and ``rare``, each input's rare values are sure to come, and have ``weights``.
    """

    def __init__(self, predictor: Predictor) -> None:
        facts, encoder, self.ensemble, _ = self._predictor = predictor.unadapted()
        domain, self.unit = self.ensemble.domain, self.ensemble.target.unit
        rare, self._weights = domain.rarities or (domain.quantiles, np.ones_like(domain.quantiles))
        self.X, self.rare_X = encoder.frame(domain.typical()), encoder.frame(rare)
        self.table, self.rare = encoder.compact(self.X), encoder.compact(self.rare_X)
        self.constants: list[str] = facts.get("task_constants", [])
        self._owners = np.array([cell.column for cell in encoder.cells])
        self._fixed = np.isin(self._owners, self.constants)

    def weights(self, name: str) -> PerRow:
        return self._weights[:, np.argmax(self._owners == name)]

    def mixed(self, rows: Compact, name: str, donors: Compact) -> Compact:
        """These rows, with the input ``name`` taken from those others."""
        return np.where(self._owners == name, donors, rows)

    def mean(self, table: Compact) -> PerRow:
        return self._predictor.predict(table).prediction / self.unit

    def covariance(self, table: Compact) -> Float[np.ndarray, "rows rows"]:
        return self.ensemble.covariance(self._predictor.context, table, own=True)[0]

    def covariance_within(self, table: Compact) -> Float[np.ndarray, "rows rows"]:
        """Of rows that agree, as one task's do, in the inputs that never vary within a task."""
        kinds = self.table[: _KINDS_OF_TASK if self.constants else 1]
        return np.mean([self.covariance(np.where(self._fixed, kind, table)) for kind in kinds], 0)

    def variance_of_level(self) -> float:
        """That of a task's mean, given the inputs that are constant within it."""
        kinds = self.table[: _KINDS_FOR_LEVEL if self.constants else 1]
        parts = np.split(self.table, 8 if self.constants else 1)
        apart = ~np.eye(len(parts[0]), dtype=bool)
        tasks = (np.where(self._fixed, *pair) for pair in zip(kinds, itertools.cycle(parts)))
        return max(np.mean([self.covariance(rows)[apart] for rows in tasks]), 0.0)

    def variance_of_change(self, before: Compact, after: Compact) -> PerRow:
        variance, changed = np.zeros(len(before)), np.flatnonzero((before != after).any(1))
        for start in range(0, len(changed), _PAIRS):
            rows = changed[start : start + _PAIRS]
            joint = self.covariance(np.concatenate([before[rows], after[rows]]))
            variance[rows] = joint.diagonal().reshape(2, -1).sum(0) - 2 * joint.diagonal(len(rows))
        return variance + (self._added_by_forest(before, after) if self.ensemble.correction else 0)

    def _added_by_forest(self, before: Compact, after: Compact) -> PerRow:
        """To the squared change. It acts only given a context, so the model draws some."""
        tasks = np.arange(len(before)) % _DRAWN_TASKS
        pair = [np.where(self._fixed, self.table[tasks], rows) for rows in (before, after)]
        squares = []
        for ensemble in (self.ensemble, dataclasses.replace(self.ensemble, correction=None)):
            first, second = (ensemble.predict(self._drawn, rows, tasks).prediction for rows in pair)
            squares.append(((second - first) / self.unit) ** 2)
        return squares[0] - squares[1]

    @functools.cached_property
    def _drawn(self) -> Context:
        """In a forecast, each context is the earliest of its task's rows."""
        rng, time, contexts = np.random.default_rng(0), self.ensemble.time_cell, []
        for task, rows in enumerate(np.split(self.table, _DRAWN_TASKS)):
            rows = rows if time is None else rows[np.argsort(rows[:, time])]
            rows = np.where(self._fixed, self.table[task], rows[:_DRAWN_ROWS])
            covariance, noise = self.ensemble.covariance(self._predictor.context, rows)
            y = rng.multivariate_normal(self.mean(rows), covariance + np.diag(noise))
            y = self.unit * y.clip(*self.ensemble.target.extremes)
            contexts.append((rows, y, np.full(len(y), task)))
        return Context(*map(np.concatenate, zip(*contexts, strict=True)))


def _grid(typical: pd.Series, rare: pd.Series) -> pd.Series:
    """The commonest labels; every value, if there are few; or the 2nd to 98th percentiles.

    The index counts the typical rows and then the rare ones.
    """
    values = pd.concat([typical, rare], ignore_index=True)
    if typical.dtype == "category":
        commonest = values.value_counts().index[:_GRID]
        return values[values.isin(commonest)].drop_duplicates().astype("category").sort_values()
    known = (typical if typical.nunique() > _GRID else values).dropna().sort_values()
    if known.nunique() <= _GRID:
        return known.drop_duplicates()
    return known.iloc[np.round(np.linspace(0.02, 0.98, _GRID) * (len(known) - 1))].drop_duplicates()
