"""The example table: near-infrared spectra of meat, a task for each sample."""

import io
from importlib import resources

import pandas as pd

from measureflow.fewshot.tables.training import Tasks, read_tasks

_DATA = resources.files(__package__) / "data"
_NEW_TASKS = 5
_KNOWN_CHANNELS = ("10", "30", "50", "70", "90")


def load_tecator() -> Tasks:
    """``(X, y, groups)``: the channel, the absorbance and the sample, for 193 x 100 rows.

    The data were recorded by Tecator AB; ``measureflow example`` writes out their permission note.
    """
    with resources.as_file(_DATA / "tecator.csv") as path:
        return read_tasks(path, task="task", target="absorbance")


def example_files() -> dict[str, bytes]:
    """The table and its note, and a split of it to try ``fit`` and ``predict`` on."""
    files = {name: (_DATA / name).read_bytes() for name in ("tecator.csv", "tecator.txt")}
    table = pd.read_csv(io.BytesIO(files["tecator.csv"]), dtype=str)
    new = table["task"].isin(table["task"].unique()[-_NEW_TASKS:])
    known = table["channel"].isin(_KNOWN_CHANNELS)
    parts = {"train": table[~new], "context": table[new & known], "query": table[new & ~known]}
    for name, part in parts.items():
        files[f"{name}.csv"] = part.to_csv(index=False, lineterminator="\n").encode()
    return files
