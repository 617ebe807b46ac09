"""Read ``.npz`` files. Nothing is ever unpickled."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from measureflow.errors import InputError


def read_arrays(
    path: str | Path, *, required: Sequence[str] = (), optional: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """Every array in the file. Those named must hold finite numbers; ``required`` must be there."""
    try:
        with Path(path).open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            arrays = {name: np.asarray(archive[name]) for name in archive.files}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is damaged, or is not an .npz file of plain arrays as numpy.savez writes "
            f"({error})."
        ) from error
    for name in (*required, *(name for name in optional if name in arrays)):
        if name not in arrays:
            raise InputError(
                f"{path} has no array {name!r}; it holds {sorted(arrays)}. "
                f"Write it with numpy.savez(path, {', '.join(f'{n}=...' for n in required)})."
            )
        if arrays[name].dtype.kind not in "fiu" or not np.isfinite(arrays[name]).all():
            raise InputError(f"Array {name!r} in {path} must hold finite real numbers.")
    return arrays
