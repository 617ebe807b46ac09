"""Arrays, dicts, and pandas, Polars and Arrow frames, as sheets."""

from typing import Any

import numpy as np
import pandas as pd

from measureflow.errors import InputError
from measureflow.tables.sheet import Sheet


def sheet_of(X: Any, source: str = "X") -> tuple[Sheet, bool]:
    """``X`` as a sheet, and whether its columns have names. If not, they are x0, x1 and so on."""
    if hasattr(X, "schema") and hasattr(X, "to_pandas"):
        X = X.to_pandas()
    elif type(X) is dict:  # of columns, or of one row's values
        lengths = {name: len(cells) for name, cells in X.items() if np.ndim(cells)}
        if len(set(lengths.values())) > 1:
            raise InputError(f"The columns must be equally long, but their lengths are {lengths}.")
        X = pd.DataFrame(X if lengths else [X])
    elif not isinstance(X, pd.DataFrame):
        from sklearn.utils import check_array

        X = check_array(unmasked(X), dtype=None, ensure_all_finite=False, ensure_min_samples=0)
        X = pd.DataFrame(X, copy=False)
    if X.shape[1] == 0:
        raise InputError(f"{source} has no columns. Give at least one input.")
    named = any(isinstance(name, str) for name in X.columns)
    header = [str(name) if named else f"x{i}" for i, name in enumerate(X.columns)]
    return Sheet(source, header, X.infer_objects()), named


def unmasked(values: Any) -> Any:
    if not np.ma.is_masked(values):
        return values
    if values.dtype.kind in "mM":
        return values.filled(values.dtype.type("NaT"))
    return values.astype(float if values.dtype.kind == "f" else object).filled(np.nan)
