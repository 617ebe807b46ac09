"""The parts of a reproduction, and the folder that they are written to."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike

from measureflow.report.folder import figure_files, write_files
from measureflow.report.images import png
from measureflow.report.page import Block, Heading, Paragraph, Picture, Table, render_page
from measureflow.store.files import write_json
from measureflow.store.folder import Folder
from measureflow.store.saved import REPORT

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Update = Callable[[str, int, int], None]
"""Progress: a label, how much of it is done, and its total."""

Verdict = Literal["shown", "partly shown", "not shown"]

CLAIMS = "claims.json"
FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Claim:
    """A statement of the paper, in our words. ``verdict`` is computed from the measurement."""

    claim: str
    measured: str
    verdict: Verdict


def tested(claim: str, measured: str, holds: object) -> Claim:
    return Claim(claim, measured, verdict_of([holds]))


def verdict_of(holds: Iterable[object]) -> Verdict:
    """Shown if a test holds in every case, and partly shown if it holds in some."""
    holds = list(holds)
    return "shown" if all(holds) else "partly shown" if any(holds) else "not shown"


def exponent(sizes: ArrayLike, values: ArrayLike) -> float:
    """The power of the best-fitting power law; NaN unless the values are positive and finite."""
    values = np.asarray(values, float)
    if not np.all((values > 0) & (values < np.inf)):
        return np.nan
    return float(np.polyfit(np.log(sizes), np.log(values), 1)[0])


@dataclasses.dataclass(frozen=True)
class Section:
    name: str  # of its PNG file
    title: str
    figure: "Figure"
    caption: str
    claims: Sequence[Claim]
    method: str = ""


@dataclasses.dataclass(frozen=True)
class Reproduction:
    title: str
    claims: list[Claim]
    figures: dict[str, "Figure"]
    files: list[Path]


def write_reproduction(
    path: Path, title: str, sections: Sequence[Section], formats: Collection[str] = ()
) -> list[Path]:
    """Write the figures, claims and report in place of any earlier ones; return what to look at."""
    files = figure_files({s.name: s.figure for s in sections}, set(formats) - {"png"})
    blocks: list[Block] = []
    for section in sections:
        picture = Picture(png(section.figure), section.caption)
        files[f"{section.name}.png"] = picture.data
        blocks += [Heading(section.title), picture]
        if section.claims:
            rows = [dataclasses.astuple(claim) for claim in section.claims]
            blocks.append(Table(("Claim", "Measured", "Verdict"), rows))
        blocks += [Paragraph(section.method)] if section.method else []
    claims = [dataclasses.asdict(claim) for section in sections for claim in section.claims]
    files[REPORT] = render_page(title, blocks).encode()
    folder = Folder(path, "reproduction")
    folder.require_free([CLAIMS, *files])
    (new := folder.replacement()).clear()
    write_files(new, files, replacing=[])
    write_json(new.file(CLAIMS), {"format": FORMAT, "claims": claims})
    folder.take_over()
    return [path / name for name in files]
