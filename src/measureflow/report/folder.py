"""``report.html`` for a run folder or a sweep folder."""

from pathlib import Path

from measureflow.report.page import render_page
from measureflow.report.run import run_blocks
from measureflow.store.files import write_bytes
from measureflow.store.saved import REPORT, SavedRun, load


def write_report(folder: Path) -> Path:
    stored, name = load(folder), folder.resolve().name
    if isinstance(stored, SavedRun):
        page = render_page(f"Run {name}", run_blocks(stored))
    else:
        from measureflow.report.sweep import sweep_blocks

        page = render_page(f"Sweep {name}", sweep_blocks(stored))
    write_bytes(folder / REPORT, page.encode())
    return folder / REPORT
