"""The papers that ``reproduce`` knows."""

from typing import NamedTuple


class Paper(NamedTuple):
    """Each module, under ``papers``, has a function ``sections(update)`` that gives a list."""

    title: str
    module: str
    seeded: bool = False  # whether that module's function also takes ``seed``
    full_module: str | None = None  # what ``--full`` adds


PAPERS = {
    "icfl": Paper(
        "Kim & Suzuki (2024): Transformers learn nonlinear features in context",
        "icfl.figure1",
        seeded=True,
        full_module="icfl.theorems",
    ),
    "polynomials": Paper(
        "Chen & Ge (2024): learning subspace-sparse polynomials", "polynomials.dynamics"
    ),
    "transformers": Paper(
        "Transformers in context, on short and noisy prompts",
        "transformers.experiments",
        seeded=True,
        full_module="transformers.low_rank",
    ),
}
