"""Single-index tasks in a subspace of low rank (Oko, Song, Suzuki and Wu, 2024)."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from sklearn.kernel_ridge import KernelRidge

from measureflow.icl import Gaussian, LinearAttention, Prompts, SingleIndex, TransformerRisk
from measureflow.icl.curve import MODEL
from measureflow.networks.network import Network
from measureflow.papers.sections import Claim, Section, Update, exponent, tested, verdict_of
from measureflow.papers.transformers.plan import Plan
from measureflow.report.style import COLOURS, GUIDE, only_x_ticks, panels

LENGTH, WIDTH, FEATURES = 64, 128, 16
_LEVEL = 0.25  # half the loss of answering zero
_RIVAL = "kernel ridge"


def sections(update: Update, plan: Plan | None = None) -> list[Section]:
    return [rows_needed(plan or Plan(), update)]


def rows_needed(plan: Plan, update: Update) -> Section:
    dims, ranks = plan.index_dims, plan.index_ranks
    by_dim, by_rank = [(d, ranks[0]) for d in dims], [(dims[len(dims) // 2], r) for r in ranks]
    curves, shapes = {}, list(dict.fromkeys(by_dim + by_rank))
    for shape in shapes:
        curves[shape] = _curve(*shape, plan)
        update("Single-index tasks", len(curves), len(shapes))

    def needed(method: str, shapes: list[tuple[int, int]]) -> list[float]:
        return [_rows_to_reach(curves[shape][method]) for shape in shapes]

    figure, axes = panels(1, 2)
    for panel, studied, title in zip(
        axes, (by_dim, by_rank), (f"Rank {ranks[0]}", f"d = {by_rank[0][0]}"), strict=True
    ):
        for colour, (d, r) in zip(COLOURS, studied, strict=False):
            label = f"d = {d}" if studied is by_dim else f"rank {r}"
            panel.semilogx(curves[d, r][MODEL], "o-", color=colour, label=label, markersize=4)
            panel.plot(curves[d, r][_RIVAL], "--", color=colour)
        panel.axhline(_LEVEL, color=GUIDE, linestyle=":", linewidth=1)
        panel.set(xlabel="rows in the context", ylabel="loss", title=title, ylim=(0, 0.8))
        only_x_ticks(panel, plan.index_lengths, map(str, plan.index_lengths))
        panel.legend(frameon=False)

    pairs = [curves[shape].loc[LENGTH, [MODEL, _RIVAL]].to_numpy() for shape in shapes]
    in_dim, in_rank = needed(MODEL, by_dim), needed(MODEL, by_rank)
    powers = exponent(dims, in_dim), exponent(ranks, in_rank)
    claims = [
        Claim(
            "An MLP and attention beat kernel ridge on the same prompts (Oko et al., 2024).",
            f"At {LENGTH} rows, the two losses are "
            + "; ".join(
                f"{ours:.2f} and {theirs:.2f} at d = {d}, rank {r}"
                for (d, r), (ours, theirs) in zip(shapes, pairs, strict=True)
            )
            + ".",
            verdict_of(ours < theirs for ours, theirs in pairs),
        ),
        tested(
            "The rows that they need grow with the rank, and not with the input's dimension.",
            f"To halve the loss of answering zero takes {_listed(in_dim)} rows at d = "
            f"{_listed(dims)}, a power of {powers[0]:.2f}; and {_listed(in_rank)} at rank "
            f"{_listed(ranks)}, a power of {powers[1]:.2f}. Kernel ridge takes "
            f"{_listed(needed(_RIVAL, by_dim))} at those d. The test is a power under 0.25 in d, "
            "and over 0.5 in the rank.",
            powers[0] < 0.25 and powers[1] > 0.5,
        ),
    ]
    return Section(
        "low-rank",
        "Tasks in a subspace of low rank",
        figure,
        "Solid lines are an MLP with one layer of linear attention, and dashed ones kernel ridge.",
        claims,
        "A task is the Hermite polynomial of degree 2, of a random direction in a fixed subspace. "
        f"The MLP has {WIDTH} neurons and {FEATURES} features, and is trained on {LENGTH} rows. "
        "Kernel ridge has a quadratic or a Gaussian kernel, and at each length it takes whichever "
        f"of {len(_rivals(1))} settings does best on these very {plan.curve_prompts} prompts. "
        "The quadratic kernel is exact once there are as many rows as monomials: 45 at d = 8.",
    )


def _curve(dim: int, rank: int, plan: Plan) -> pd.DataFrame:
    """The loss of the model and of the best kernel ridge, by length."""
    prompts = Prompts(Gaussian(dim), LENGTH, family=SingleIndex(rank))
    risk = TransformerRisk(
        prompts,
        LinearAttention(),
        features=Network("relu"),
        num_features=FEATURES,
        bias=True,
        batch_size=32,
        evaluation_size=1,
    )
    result = dataclasses.replace(plan, steps=plan.index_steps).train(risk, WIDTH)
    curve = risk.curve(
        result.measure, result.head, plan.index_lengths, _rivals(dim), count=plan.curve_prompts
    )
    losses = curve.pivot_table("loss", "length", "method")
    return pd.DataFrame({MODEL: losses.pop(MODEL), _RIVAL: losses.min(axis=1)})


def _rivals(dim: int) -> dict[str, Any]:
    kernels = {"poly": {"degree": 2, "coef0": 0.1}, "rbf": {}}
    return {
        f"{kernel} {alpha}": KernelRidge(alpha, kernel=kernel, gamma=1 / dim, **options)
        for kernel, options in kernels.items()
        for alpha in (1e-3, 0.3)
    }


def _rows_to_reach(losses: pd.Series) -> float:
    """Interpolated in the logarithm of the length; infinite if no length is enough."""
    lengths, values = np.log(losses.index.to_numpy(float)), losses.to_numpy()
    if not (values <= _LEVEL).any():
        return np.inf
    at = int(np.argmax(values <= _LEVEL))
    around = [at, max(at - 1, 0)]
    return float(np.exp(np.interp(_LEVEL, values[around], lengths[around])))


def _listed(counts: Any) -> str:
    return " / ".join(
        f"{count:.0f}" if count < np.inf else "more than were tried" for count in counts
    )
