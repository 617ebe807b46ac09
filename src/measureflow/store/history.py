"""``history.csv``: rows are appended as a run goes, and cut back to the checkpoint on resuming."""

import csv
import io
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from measureflow.errors import InputError
from measureflow.store.files import writing

HISTORY = "history.csv"


class HistoryWriter:
    """Writes rows from ``first_step`` on, in place of any that an earlier attempt left."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._path = folder / HISTORY
        self._pending = io.StringIO()
        self._rows = csv.writer(self._pending, lineterminator="\n")
        kept = _length_before(self._path, first_step) if first_step else 0
        self._needs_header = kept == 0
        with writing(self._path), self._path.open("ab") as file:
            file.truncate(kept)

    def add(self, row: Mapping[str, float]) -> None:
        if self._needs_header:
            self._rows.writerow(row)
            self._needs_header = False
        self._rows.writerow(row.values())

    def flush(self) -> None:
        with writing(self._path), self._path.open("ab") as file:
            file.write(self._pending.getvalue().encode())
            file.flush()
            os.fsync(file.fileno())
        self._pending.seek(0)
        self._pending.truncate()


def read_history(folder: Path) -> dict[str, np.ndarray]:
    """The columns of ``history.csv``, less a last line that a crash cut short."""
    path = folder / HISTORY
    try:
        whole_lines = path.read_text("utf-8").split("\n")[:-1]
        names = next(csv.reader(whole_lines))
        table = np.loadtxt(whole_lines[1:], delimiter=",", ndmin=2)
        columns = dict(zip(names, table.T, strict=True))
        return columns | {"step": columns["step"].astype(int)}
    except (OSError, ValueError, KeyError, StopIteration) as error:
        raise _damaged(path) from error


def _length_before(path: Path, step: int) -> int:
    try:
        with path.open("rb") as file:
            length = len(file.readline())
            for line in file:
                if not line.endswith(b"\n") or int(line.partition(b",")[0]) >= step:
                    break
                length += len(line)
            return length
    except (OSError, ValueError) as error:
        raise _damaged(path) from error


def _damaged(path: Path) -> InputError:
    return InputError(
        f"{path} is missing, or is not as measureflow wrote it. Restore it, or delete the "
        "checkpoints beside it and resume, which repeats the run from step 0."
    )
