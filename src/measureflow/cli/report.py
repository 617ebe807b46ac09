from pathlib import Path
from typing import Annotated

import typer


def command(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run or sweep folder.")],
) -> None:
    """Write one self-contained report.html for a run or a sweep."""
    from measureflow.report.folder import write_report

    print(write_report(folder))
