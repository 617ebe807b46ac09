"""The one object that predicts. The estimator, the commands and every analysis go through it."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from measureflow.errors import InputError
from measureflow.fewshot.model.ensemble import Ensemble, Prediction
from measureflow.fewshot.model.forecasts import Context, Indices
from measureflow.fewshot.roles import require_exposures
from measureflow.fewshot.rows import TypedRows, column_of, read_rows, target_column
from measureflow.tables import match_labels
from measureflow.tables.arrays import sheet_of
from measureflow.tables.encoding import Compact, Encoder
from measureflow.tables.names import counted, listed, loosely, note


class Predictor(NamedTuple):
    """All that a model file holds. ``context`` is the one task that it is adapted to, if any."""

    facts: dict[str, Any]
    encoder: Encoder
    ensemble: Ensemble
    context: Context

    def read(self, X: Any, source: str = "X", **vectors: Any) -> TypedRows:
        """The rows of X, with ``y`` and ``groups`` if given, read as ``fit`` read its own."""
        sheet, named = sheet_of(X, source)
        names, used, count = list(self.encoder.schema), self.encoder.used, len(sheet.cells)
        if not (named and self.facts["named"]):
            if len(sheet.header) != len(names):
                raise InputError(
                    f"X has {len(sheet.header)} features, but FewShotRegressor is expecting "
                    f"{len(names)} features as input."
                )
            if len(names) > 1 and self.facts["named"]:
                note(f"{source} has no column names, so they are taken to be {listed(names)}.")
            sheet = dataclasses.replace(sheet, header=names)
        elif not all(sheet.find(name, names) for name in used):
            _refuse_as_scikit_learn(sheet.cells.set_axis(sheet.header, axis=1), names)
        inputs = {
            name: (sheet.require(name, "an input of the model", names), fitted)
            for name, fitted in used.items()
        }
        target = target_column(vectors["y"], count) if "y" in vectors else None
        title = source.replace("X", "groups")
        task = column_of(vectors["groups"], title, count) if "groups" in vectors else None
        rows = read_rows(sheet, inputs, target, task, target_format=self.facts["target_format_"])
        return rows.with_target() if target else rows

    def encode(self, rows: TypedRows) -> Compact:
        for name, levels in self.encoder.levels.items():
            labels = rows.X[name].dropna().unique()
            if new := list(labels[match_labels(labels, levels) < 0]):
                note(
                    f"{rows.source}: column {name!r} has {listed(new)}, which the model has not "
                    "learned and reads as unknown."
                )
        if exposure := self.facts.get("exposure_name_"):
            require_exposures(rows.X[exposure], rows.source)
        if self.ensemble.is_count and rows.y is not None and (rows.y < 0).any():
            raise InputError(
                f"{rows.source}: the target is a count, but has {rows.y.min():g}. Correct the "
                "cell, or leave it empty if the count is not known."
            )
        return self.encoder.compact(rows.X)

    def unadapted(self) -> "Predictor":
        return self._replace(context=self.context.part(np.s_[:0]))

    def adapted(self, rows: TypedRows) -> "Predictor":
        new = Context(self.encode(rows), rows.y.to_numpy(), np.zeros(len(rows.y), int))
        joined = Context(*map(np.concatenate, zip(self.context, new, strict=True)))
        return self._replace(context=joined)

    def predict(self, table: Compact, quantiles: Sequence[float] = ()) -> Prediction:
        """For rows of the adapted task."""
        tasks = np.zeros(len(table), int)
        return self.ensemble.predict(self.context, table, tasks, _levels(quantiles))

    def question(
        self, query: TypedRows, known: TypedRows | None
    ) -> tuple[Context, Compact, Indices]:
        """The context, the query and its tasks. A query with no tasks is of the adapted one."""
        table = self.encode(query)
        if query.groups is None:
            return self.context, table, np.zeros(len(table), int)
        context = self.unadapted().context
        if known is not None:
            theirs = _match_tasks(query.groups, known.groups)
            context = Context(self.encode(known), known.y.to_numpy(), theirs).part(theirs >= 0)
        return context, table, query.groups.cat.codes.to_numpy(int)

    def answer(
        self,
        query: TypedRows,
        known: TypedRows | None,
        quantiles: Sequence[float] = (),
        workers: int = 1,
    ) -> pd.DataFrame:
        levels, (context, table, tasks) = _levels(quantiles), self.question(query, known)
        answer = self.ensemble.predict(context, table, tasks, levels, workers)._asdict()
        by_level = zip(levels, answer.pop("quantiles").T, strict=True)
        columns = {f"q{np.format_float_positional(level)}": values for level, values in by_level}
        unusual = self.named(self.ensemble.domain.unusual(table))
        return pd.DataFrame(answer | {"unusual_inputs": unusual} | columns)

    def named(self, marked: Bool[np.ndarray, "rows cells"]) -> np.ndarray:
        """For each row, the names of the inputs that have a marked cell, in the table's order."""
        names, rows = np.full(len(marked), "", object), np.flatnonzero(marked.any(1))
        for name in self.encoder.used:
            cells = [i for i, cell in enumerate(self.encoder.cells) if cell.column == name]
            having = rows[marked[:, cells][rows].any(1)]
            names[having] = [f"{before}; {name}" if before else name for before in names[having]]
        return names


def _refuse_as_scikit_learn(frame: pd.DataFrame, names: list[str]) -> None:
    """Its own checks of an estimator want its own words for a missing column."""
    fitted = BaseEstimator()
    fitted.feature_names_in_ = np.array(names, object)
    try:
        validate_data(fitted, frame, reset=False, skip_check_array=True)
    except ValueError as error:
        raise InputError(str(error)) from error


def _levels(quantiles: Sequence[float]) -> list[float]:
    levels = np.ravel(quantiles).tolist()
    if not all(isinstance(level, numbers.Real) and 0 < float(level) < 1 for level in levels):
        raise InputError(
            f"Quantiles must be numbers between 0 and 1, such as 0.05 and 0.95; got {quantiles!r}."
        )
    return levels


def _match_tasks(query: pd.Series, context: pd.Series) -> Int[np.ndarray, " rows"]:
    """Each context row's task among the query's categories, or -1."""
    asked, known = (set(groups.unique()) for groups in (query, context))
    if bare := sorted(asked - known):
        spelled = {loosely(label): label for label in known - asked}
        if slips := [label for label in bare if loosely(label) in spelled]:
            raise InputError(
                f"The query's {listed(slips)} and the context's "
                f"{listed([spelled[loosely(label)] for label in slips])} are spelled differently, "
                "and neither is on the other side. Spell a task alike in both or, if these are "
                "different tasks, drop those context rows."
            )
        note(f"No context rows for {listed(bare)}; predicted from what all tasks share.")
    tasks = query.cat.categories.get_indexer(context.cat.categories)[context.cat.codes]
    if unused := int((tasks < 0).sum()):
        note(
            f"No query row is from {listed(sorted(known - asked))}, so "
            f"{counted(unused, 'context row')} went unused."
        )
    return tasks
