"""How much the population's mean differs between two settings of the inputs."""

import numbers
from typing import Any

import numpy as np
import pandas as pd
import scipy.special

from measureflow.errors import InputError
from measureflow.fewshot.estimator import FewShotRegressor, predictor_of
from measureflow.fewshot.predictor import Predictor
from measureflow.tables.encoding import Compact
from measureflow.tables.names import listed, note

_BLOCK_ROWS = 2048


def contrast(
    model: FewShotRegressor, first: Any, second: Any, *, level: float = 0.9
) -> pd.DataFrame:
    """The mean over all tasks at each row of ``first``, minus that at the same row of ``second``.

    The frame has ``difference``, and its interval at this ``level`` from ``low`` to ``high``. The
    interval is for the population, so it narrows as tasks are added. A context of ``model`` does
    not count.
    """
    predictor = predictor_of(model).unadapted()
    if not (isinstance(level, numbers.Real) and 0 < float(level) < 1):
        raise InputError(f"level must be a number between 0 and 1, such as 0.95; got {level!r}.")
    if predictor.ensemble.shared_freedom is None:
        raise InputError(
            "This model has no interval for what tasks share. That needs at least 4 tasks, at most "
            "500 inputs and labels, the 'bayes' readout, and a fit by this version of measureflow."
        )
    ours, theirs = _settings(predictor, first, "first"), _settings(predictor, second, "second")
    if len(ours) != len(theirs):
        raise InputError(
            f"first has {len(ours):,} rows and second has {len(theirs):,}. They are compared row "
            "by row, so give as many in each."
        )
    difference = predictor.predict(ours).prediction - predictor.predict(theirs).prediction
    margins, domain = np.empty((2, len(ours))), predictor.ensemble.domain
    for start in range(0, len(ours), _BLOCK_ROWS):
        block = np.s_[start : start + _BLOCK_ROWS]
        both = np.concatenate([ours[block], theirs[block]])
        inside = predictor.ensemble.margins(both, _first_half_less_second, level)
        # Doubt that both settings share cancels, but outside the data their difference drifts too.
        distance = np.linalg.norm(domain.place(both).excess, axis=1).reshape(2, -1).min(0)
        drift = distance * (abs(difference[block]) + abs(inside).mean(0))
        reach = np.hypot(inside, scipy.special.ndtri((1 + level) / 2) * drift)
        margins[:, block] = -reach[0], reach[1]
    low, high = difference + margins
    index = first.index if isinstance(first, pd.DataFrame) else None
    return pd.DataFrame({"difference": difference, "low": low, "high": high}, index)


def _settings(predictor: Predictor, X: Any, source: str) -> Compact:
    """A label that the model has not learned, or a gap, is no setting of the study."""
    table, encoder = predictor.encode(predictor.read(X, source)), predictor.encoder
    unusual = np.any(predictor.ensemble.domain.unusual(table), 0)
    cells = [encoder.cells[place] for place in np.flatnonzero(unusual[: len(encoder.cells)])]
    for cell in cells:
        if cell.form == "level":
            raise InputError(
                f"{source}: {cell.column!r} is empty or has a label that the model has not "
                f"learned. Use one of {listed(cell.levels, 20)}."
            )
        if np.isnan(table[:, encoder.cells.index(cell)]).any():
            raise InputError(f"{source}: {cell.column!r} is empty in some rows. Give it a value.")
    if cells:
        names = listed([*dict.fromkeys(cell.column for cell in cells)])
        note(f"{source}: {names} lies outside what training saw, so the interval is wider.")
    return table


def _first_half_less_second(rows: np.ndarray) -> np.ndarray:
    return np.subtract(*np.split(rows, 2))
