"""Why the MLP matters (Kim & Suzuki, Appendix B)."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from measureflow.flow.driver import run
from measureflow.flow.flow import Flow
from measureflow.flow.result import Result
from measureflow.flow.schedules import Cosine
from measureflow.flow.steppers import Adam
from measureflow.icl import FeatureRisk, LinearAttention, Prompts, Teacher, TransformerRisk
from measureflow.networks.features import Identity
from measureflow.papers.icfl.plan import Plan
from measureflow.papers.sections import Section, Update, exponent, tested
from measureflow.report.style import COLOURS, GUIDE, fit_y_axis, only_x_ticks, panels

DIM, FEATURES, TEACHER_WIDTH = 5, 3, 8
_POOL_LENGTH = 10
_TEACHER = f"a teacher of {TEACHER_WIDTH} ReLU neurons, with {DIM} inputs and {FEATURES} features"


def attention_alone(plan: Plan, update: Update) -> Section:
    teacher, lengths = _teacher(), plan.lengths
    trained = _trained(FeatureRisk(teacher, expectation="exact"), plan.head_width, plan)
    losses: dict[str, list[float]] = {"attention alone": [], "MLP, then attention": []}
    for length in lengths:
        for name, features in zip(losses, (Identity(), teacher.network), strict=True):
            prompts, layer = Prompts(teacher, length), LinearAttention(solved=True)
            risk = TransformerRisk(prompts, layer, features=features)
            losses[name].append(risk.measure_on(prompts, trained.measure, None)["loss"])
        update("Attention alone", len(losses[name]), len(lengths))
    alone, both = map(np.array, losses.values())
    linear = _best_linear_loss(teacher)

    figure, (panel,) = panels(size=(6, 3.8))
    for name, each in losses.items():
        panel.semilogx(lengths, each, "o-", label=name)
    panel.axhline(linear, color=GUIDE, linestyle="--", linewidth=1, label="best linear function")
    panel.set(xlabel="prompt length n", ylabel="loss")
    fit_y_axis(panel, both, log=True)
    panel.legend(frameon=False)
    claims = [
        tested(
            "Attention alone does no better than a linear function of the inputs (Appendix B.1).",
            f"At {lengths[-1]:,} rows its loss is {alone[-1]:.3g}, and the best linear function's "
            f"is {linear:.3g}. The test is that they are within 5%.",
            abs(alone[-1] / linear - 1) < 0.05,
        ),
        tested(
            "With an MLP before it, a Barron function is learned in context (Lemma B.2).",
            f"The loss is then {both[-1]:.2g}, which is {alone[-1] / both[-1]:.0f} times lower. "
            "The test is 30 times.",
            both[-1] < alone[-1] / 30,
        ),
    ]
    return Section(
        "attention-alone",
        "Attention with and without the MLP",
        figure,
        "One linear layer, with its best W for each length, on tasks that are not linear.",
        claims,
        f"The tasks are linear in the features of {_TEACHER}. The MLP has {plan.head_width} "
        "neurons, and is trained once, on endless prompts.",
    )


def barron_norm(plan: Plan, update: Update) -> Section:
    risk = FeatureRisk(_teacher(), expectation="exact")
    assert risk.teacher.neurons is not None
    norm, widths = _path_norm(risk.teacher.neurons, np.eye(FEATURES)), plan.widths[:-1]

    def ratio(result: Result) -> float:
        readout = risk.moments(result.measure, None).regression()
        return _path_norm(result.measure.particles, np.asarray(readout)) / norm

    ratios, losses = np.zeros((2, len(widths), plan.width_seeds))
    for row, width in enumerate(widths):
        results = [_trained(risk, width, plan, seed) for seed in range(plan.width_seeds)]
        ratios[row], losses[row] = [*map(ratio, results)], [result.loss for result in results]
        update("The Barron norm", row + 1, len(widths))
    bounds = DIM * norm**2 / np.array(widths)

    figure, (left, right) = panels(1, 2)
    left.semilogx(widths, ratios, "o", color=COLOURS[0], alpha=0.6)
    left.axhline(3, color=GUIDE, linestyle="--", label="Proposition B.4")
    left.axhline(1, color=GUIDE, linestyle=":", label="the teacher's")
    left.set(ylabel="path norm over the teacher's Barron norm", ylim=(0, None))
    right.loglog(widths, losses, "o", color=COLOURS[0], alpha=0.6)
    right.plot(widths, bounds, "--", color=GUIDE, label="Proposition B.4")
    right.set(ylabel="loss")
    for panel in (left, right):
        panel.set_xlabel("width")
        only_x_ticks(panel, widths, map(str, widths))
        panel.legend(frameon=False)
    claim = tested(
        "A network with at most 3 times the teacher's Barron norm reaches a loss of order 1/N "
        "(Proposition B.4), and training finds one.",
        f"The learned features' path norm is at most {ratios[0].max():.2f} times the teacher's "
        f"Barron norm at width {widths[0]}, and {ratios[-1].max():.2f} times at {widths[-1]}. "
        f"Their loss is at most {(losses.T / bounds).max():.1g} of its bound. The test is that "
        "every run keeps to both bounds.",
        ratios.max() <= 3 and (bounds >= losses.T).all(),
    )
    return Section(
        "barron-norm",
        "The Barron norm of the learned features",
        figure,
        "Each dot is a trained network. Its path norm is an upper bound on its Barron norm.",
        [claim],
        f"Exact expectations, and {_TEACHER}. No two of those are parallel, so its path norm is "
        "its Barron norm. Features are learned only up to a linear map, so they are first "
        "regressed on the teacher's.",
    )


def task_gap(plan: Plan, update: Update) -> Section:
    teacher, counts = _teacher(), plan.task_counts
    base = Prompts(teacher, _POOL_LENGTH)
    gaps = np.zeros((len(counts), plan.task_draws))
    for row, count in enumerate(counts):
        for seed in range(plan.task_draws):
            # Repeating a pool keeps its law, and lets every size share one compiled step.
            pool = Prompts(teacher, tasks=count, seed=seed + row * plan.task_draws).pool
            prompts = base.replaced(pool=np.resize(np.asarray(pool), (counts[-1], FEATURES)))
            risk = TransformerRisk(prompts, LinearAttention(), batch_size=32, evaluation_size=2**14)
            metrics = _trained(risk, plan.head_width, plan, seed, plan.task_steps).metrics
            gaps[row, seed] = abs(metrics["loss"] - metrics["pool_loss"])
            update("The number of tasks", row * plan.task_draws + seed + 1, gaps.size)
    means = gaps.mean(1)
    figure, (panel,) = panels(size=(6, 3.8))
    panel.loglog(counts, gaps, ".", color=COLOURS[0], alpha=0.35)
    panel.plot(counts, means, "o-", color=COLOURS[0], label="mean")
    guide = means[-1] * np.sqrt(counts[-1] / np.array(counts))
    panel.plot(counts, guide, "--", color=GUIDE, label="1/√T")
    panel.set(xlabel="tasks T in training", ylabel="size of the gap in loss")
    only_x_ticks(panel, counts, map(str, counts))
    panel.legend(frameon=False)
    claim = tested(
        "The generalisation gap falls as T^(-1/2) in the number of tasks (Appendix B.2).",
        f"From {counts[0]} to {counts[-1]:,} tasks its mean size goes from {means[0]:.2g} to "
        f"{means[-1]:.2g}, as T^{exponent(counts, means):.2f}. The test is a power under -0.4.",
        exponent(counts, means) < -0.4,
    )
    return Section(
        "task-gap",
        "The number of tasks",
        figure,
        "The gap is between the loss on new tasks and on those of training. Each dot is a pool.",
        [claim],
        f"An MLP of {plan.head_width} neurons and one linear layer, on prompts of {_POOL_LENGTH} "
        f"rows, with {_TEACHER}.",
    )


def _teacher() -> Teacher:
    return Teacher.random(DIM, FEATURES, width=TEACHER_WIDTH, activation="relu")


def _trained(
    risk: FeatureRisk | TransformerRisk,
    width: int,
    plan: Plan,
    seed: int = 0,
    steps: int | None = None,
) -> Result:
    steps = steps or plan.feature_steps
    flow = Flow(risk, Adam(0.03, schedule=Cosine(steps)))
    return run(flow, risk.prior, particles=width, steps=steps, seed=seed, record_every=steps)


def _path_norm(neurons: Mapping[str, ArrayLike], readout: np.ndarray) -> float:
    a, w = np.asarray(neurons["a"]) @ readout.T, np.asarray(neurons["w"])
    return float(np.mean(np.linalg.norm(a, axis=1) * np.linalg.norm(w, axis=1)))


def _best_linear_loss(teacher: Teacher) -> float:
    """By Stein's lemma, a ReLU neuron's best linear fit is half of its pre-activation."""
    assert teacher.neurons is not None
    slopes = teacher.neurons["a"].T @ teacher.neurons["w"] / (2 * TEACHER_WIDTH)
    return float(np.trace(teacher.covariance) - np.sum(slopes**2)) / 2
