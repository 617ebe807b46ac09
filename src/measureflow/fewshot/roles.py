"""What each input is to the model: the time, a count's exposure, or constant within each task."""

import numbers
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool

from measureflow.errors import InputError
from measureflow.fewshot.model.forecasts import Context
from measureflow.fewshot.rows import TypedRows
from measureflow.tables.encoding import Cell, Encoder
from measureflow.tables.names import counted, fold, listed


class Roles(NamedTuple):
    """Inputs by their names, and the cells of a compact row that come from them."""

    cells: tuple[Cell, ...]
    time: str | None
    exposure: str | None
    trending: set[str]
    constants: list[str]

    @classmethod
    def of(cls, encoder: Encoder, rows: Context, time: str | None, exposure: str | None) -> "Roles":
        dated = {name for name, f in encoder.schema.items() if f["kind"] == "date" or name == time}
        example = np.zeros(rows.tasks.max() + 1, int)
        example[rows.tasks] = np.arange(len(rows.tasks))
        mates = example[rows.tasks]
        varying = {
            cell.column
            for cell, values in zip(encoder.cells, rows.table.T, strict=False)
            if any((values[some] != values[mates[some]]).any() for some in (np.s_[:1000], np.s_[:]))
        }
        constants = [name for name in encoder.used if name not in varying]
        return cls(encoder.cells, time, exposure, dated, constants)

    def cell(self, name: str | None) -> int | None:
        """The place of an input's first cell."""
        return None if name is None else [cell.column for cell in self.cells].index(name)

    @property
    def is_constant(self) -> Bool[np.ndarray, " cells"]:
        return np.array([cell.column in self.constants for cell in self.cells], bool)


def encoder_for(rows: TypedRows, exposure: str | None) -> Encoder:
    """An exposure is only scaled, and is kept even if it never varies."""
    inputs = {name: fitted for name, fitted in rows.schema.items() if name != exposure}
    cells = Encoder.fit(rows.X, inputs).cells
    if exposure is not None:
        cells += (Cell(exposure, "plain", spread=float(rows.X[exposure].median()), limit=1e30),)
    return Encoder(rows.schema, cells)


def time_column(time: str | int, rows: TypedRows) -> str:
    """The input that ``time`` names or counts, if it can put the rows in order."""
    name = _input("time", time, rows)
    if rows.schema[name]["kind"] == "category":
        raise InputError(
            f"The time, {name!r}, holds labels, which have no order. Write it as numbers or dates."
        )
    if gaps := int(rows.X[name].isna().sum()):
        raise InputError(
            f"The time, {name!r}, is empty in {counted(gaps, 'row')}. Fill or drop them."
        )
    return name


def exposure_column(exposure: str | int, rows: TypedRows) -> str:
    """The input that ``exposure`` names or counts, if it and the target suit a count."""
    name = _input("exposure", exposure, rows)
    if rows.schema[name]["kind"] != "number":
        raise InputError(f"The exposure, {name!r}, must hold numbers, such as days at risk.")
    if (odd := rows.y[(rows.y < 0) | (rows.y % 1 != 0)]).size:
        raise InputError(
            f"With an exposure the target is a count, in whole numbers from 0 up, but it has "
            f"{odd.iloc[0]:g}. Give the count itself, and not the rate."
        )
    if rows.target_format.get("labels", ["0", "1"]) != ["0", "1"]:
        raise InputError("With an exposure the target is a count, but it holds two labels.")
    require_exposures(rows.X[name], rows.source)
    return name


def require_exposures(values: pd.Series, source: str) -> None:
    if len(bad := values.index[~(values > 0)]):
        raise InputError(
            f"{source}: the exposure, {values.name!r}, is empty, zero or negative in "
            f"{counted(len(bad), 'row')}, the first at position {bad[0]}. It multiplies a rate, so "
            "correct those rows or drop them."
        )


def _input(role: str, which: str | int, rows: TypedRows) -> str:
    names = list(rows.schema)
    if not isinstance(which, str | numbers.Integral):
        raise InputError(f"{role} is an input's name, not its values. Make them a column of X.")
    if isinstance(which, numbers.Integral):
        found = [names[which]] if -len(names) <= which < len(names) else []
    else:
        found = [n for n in names if n == which] or [
            n for n in names if fold(n) == fold(str(which))
        ]
    if not found:
        raise InputError(f"{role} must be one of the inputs, {listed(names, 20)}; got {which!r}.")
    return found[0]
