"""Are the teacher's features still learned from short, noisy prompts?"""

import itertools

import numpy as np
from matplotlib.figure import Figure

from measureflow.errors import ComputationError
from measureflow.flow.result import Result
from measureflow.icl import (
    LinearAttention,
    Prompts,
    Ridge,
    SoftmaxAttention,
    Teacher,
    TransformerRisk,
)
from measureflow.landscape import diagnose
from measureflow.papers.sections import Claim, Section, Update, verdict_of
from measureflow.papers.transformers.plan import Plan
from measureflow.report.style import GUIDE, only_x_ticks, panels

READOUTS = {
    "1 linear layer": LinearAttention(),
    "2 softmax heads": SoftmaxAttention(heads=2),
    "3 linear layers": LinearAttention(3),
    "ridge": Ridge(),
}
DIM, FEATURES, WIDTH, ROWS = 10, 3, 48, 600

Runs = dict[tuple[str, int, float], Result]


def learning(plan: Plan, update: Update) -> Section:
    teacher, runs = Teacher.random(DIM, FEATURES, width=10, seed=plan.seed), Runs()
    grid = list(itertools.product(plan.readouts, plan.lengths, plan.noises))
    for name, length, noise in grid:
        prompts = Prompts(teacher, length, noise=noise)
        risk = TransformerRisk(
            prompts, READOUTS[name], batch_size=ROWS // length, evaluation_size=plan.evaluation_size
        )
        runs[name, length, noise] = plan.train(risk, WIDTH)
        update("Learning features", len(runs), len(grid))
    affine = 2 * teacher.affine_loss(FEATURES)  # 1 - alignment, as the teacher is whitened
    claims = [_learned(name, runs, affine) for name in plan.readouts]
    return Section(
        "features",
        "Are features still learned?",
        _figure(plan, runs, affine),
        "Above: the share of the teacher's features that the student's do not explain. Below: the "
        "risk over the Bayes risk, which also holds what the readout itself loses.",
        [*claims, _no_saddle(runs, update)],
        f"These claims are ours. A teacher of 10 sigmoid neurons with {FEATURES} features of {DIM} "
        f"inputs, whose labels have variance 1; {WIDTH} neurons; {plan.steps:,} steps of {ROWS} "
        "rows. Features count as learned if they leave under a third of what affine ones leave. "
        "Each point is one seed.",
    )


def _unexplained(result: Result) -> float:
    return 1 - result.metrics["alignment"]


def _over_bayes(result: Result) -> float:
    return result.loss / result.metrics["bayes_loss"]


def _learned(name: str, runs: Runs, affine: float) -> Claim:
    own = {key[1:]: result for key, result in runs.items() if key[0] == name}
    length, noise = worst = max(own, key=lambda key: _unexplained(own[key]))
    learned = [_unexplained(result) < affine / 3 for result in own.values()]
    least, ratios = own[worst].metrics["alignment"], list(map(_over_bayes, own.values()))
    return Claim(
        f"With {name}, the features are learned at every length and noise.",
        f"In {sum(learned)} of {len(own)} runs. The least alignment is {least:.3f}, at {length} "
        f"rows and noise {noise:g}; affine features have {1 - affine:.3f}. The risk is "
        f"{min(ratios):.2f} to {max(ratios):.2f} times the Bayes risk.",
        verdict_of(learned),
    )


def _no_saddle(runs: Runs, update: Update) -> Claim:
    # Kim & Suzuki's saddles lack a whole feature, so their alignment is at most 1 - 1/k.
    lacking = sum(_unexplained(result) > 0.5 / FEATURES for result in runs.values())
    name, length, noise = worst = max(runs, key=lambda key: _unexplained(runs[key]))
    update("Diagnosing the least aligned run", 0, 1)
    try:
        verdict: str = diagnose(runs[worst], max_products=300).verdict
    except ComputationError:  # which must not cost the other results
        verdict = "none"
    update("Diagnosing the least aligned run", 1, 1)
    return Claim(
        "No run ends on a saddle.",
        f"{lacking} of {len(runs)} runs lack as much as half a feature; the saddles of the endless "
        f"prompt lack a whole one. For the least aligned ({name}, {length} rows, noise {noise:g}), "
        f"the verdict of diagnose is: {verdict}.",
        "not shown"
        if verdict == "saddle"
        else "partly shown"
        if lacking or verdict == "none"
        else "shown",
    )


def _figure(plan: Plan, runs: Runs, affine: float) -> Figure:
    count = len(plan.readouts)
    figure, axes = panels(2, count, size=(max(3.1, 6 / count), 3))
    for row, (value, label) in enumerate(
        ((_unexplained, "1 − alignment"), (_over_bayes, "risk / Bayes risk"))
    ):
        panels_in_row = axes[row * count : (row + 1) * count]
        for panel, name in zip(panels_in_row, plan.readouts, strict=True):
            for noise in plan.noises:
                values = np.array([value(runs[name, length, noise]) for length in plan.lengths])
                panel.loglog(plan.lengths, values, "o-", label=f"noise {noise:g}")
            guide = {"color": GUIDE, "linewidth": 1, "linestyle": ":" if row else "--"}
            panel.axhline(1 if row else affine, label="best affine features", **guide)
            panel.sharey(panels_in_row[0])
            only_x_ticks(panel, plan.lengths, map(str, plan.lengths))
            panel.set(xlabel="rows in the context") if row else panel.set_title(name)
        panels_in_row[0].set_ylabel(label)
        panels_in_row[0].autoscale(axis="y")
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    return figure
