"""Read a run or a sweep back from its folder."""

import dataclasses
import html
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from measureflow.arrays import read_arrays
from measureflow.errors import InputError
from measureflow.store.files import read_json
from measureflow.store.history import read_history

if TYPE_CHECKING:
    import pandas as pd

RUN_FORMAT = 1
SWEEP_FORMAT = 1
CONFIG, SUMMARY, PARTICLES, REPORT = "config.toml", "summary.json", "particles.npz", "report.html"
TRAJECTORY, INPUTS = "trajectory", "inputs"
SWEEP, RESULTS, RUNS = "sweep.json", "results.csv", "runs"


@dataclasses.dataclass(frozen=True)
class SavedRun:
    """A run folder. Reading it runs none of the code that its config may name."""

    path: Path
    summary: dict[str, Any] = dataclasses.field(repr=False)

    @property
    def config(self) -> dict[str, Any]:
        return tomllib.loads((self.path / CONFIG).read_text("utf-8-sig"))

    @property
    def history(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(read_history(self.path))

    @property
    def particles(self) -> dict[str, np.ndarray]:
        return self.arrays("particles")

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        """The arrays of ``name.npz``: particles, teacher, head or best."""
        return read_arrays(self.path / f"{name}.npz")

    def trajectory(self, most: int | None = None) -> dict[int, dict[str, np.ndarray]]:
        """The recorded particles by step: all, or at ``most`` that many evenly spaced steps."""
        paths = sorted((self.path / TRAJECTORY).glob("*.npz"))
        if most is not None and len(paths) > most:
            paths = [paths[i] for i in np.linspace(0, len(paths) - 1, most).round().astype(int)]
        return {int(path.stem): read_arrays(path) for path in paths}

    def _repr_html_(self) -> str:
        summary = self.summary
        return (
            f"<p><code>{html.escape(str(self.path))}</code>: {html.escape(summary['status'])} "
            f"at step {summary['steps']:,}</p>{self.history.to_html(max_rows=8, index=False)}"
        )


@dataclasses.dataclass(frozen=True)
class SavedSweep:
    """A sweep folder."""

    path: Path
    summary: dict[str, Any] = dataclasses.field(repr=False)

    @property
    def results(self) -> "pd.DataFrame":
        """A row for each run: its seed, grid values, status and final metrics."""
        import pandas as pd

        return pd.DataFrame(self.summary["runs"])

    @property
    def runs(self) -> dict[str, SavedRun]:
        """The runs that have started, by the name in the ``run`` column."""
        folders = (self.path / RUNS / row["run"] for row in self.summary["runs"])
        return {folder.name: load_run(folder) for folder in folders if (folder / SUMMARY).exists()}

    @property
    def history(self) -> "pd.DataFrame":
        """Every run's history in one frame, with its name, seed and grid values."""
        import pandas as pd

        frames = [run.history.assign(run=name) for name, run in self.runs.items()]
        labels = self.results[["run", "seed", *self.summary["grid"]]]
        return labels.merge(pd.concat(frames), on="run") if frames else labels[:0]

    def _repr_html_(self) -> str:
        return self.results.to_html(max_rows=12, index=False)


def load(path: str | Path) -> SavedRun | SavedSweep:
    """Open a run folder or a sweep folder."""
    path = Path(path)
    if (path / SWEEP).exists():
        return SavedSweep(path, read_json(path / SWEEP, SWEEP_FORMAT))
    return load_run(path)


def load_run(path: Path) -> SavedRun:
    require_run_folder(path)
    if not (path / SUMMARY).exists():
        raise InputError(f"{path} has no results yet. Start it with: measureflow resume {path}")
    return SavedRun(path, read_json(path / SUMMARY, RUN_FORMAT))


def require_run_folder(path: Path) -> None:
    if (path / SWEEP).exists():
        raise InputError(
            f"{path} is a sweep. Name one of the folders in {path / RUNS}, "
            "or repeat the sweep command to finish what is missing."
        )
    if not (path / CONFIG).is_file():
        raise InputError(
            f"{path} is not a run folder: it has no {CONFIG}. `measureflow run` makes one."
        )
