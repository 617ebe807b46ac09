"""Other rules for when to move (Kim & Suzuki, section 5 and Appendix F.1)."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from measureflow.core.measure import Measure
from measureflow.flow.driver import run
from measureflow.flow.events import BirthDeath
from measureflow.flow.flow import Flow
from measureflow.flow.result import Result
from measureflow.flow.steppers import GradientDescent
from measureflow.flow.triggers import AdaptivePlateau, DensityRatio, Plateau, Trigger
from measureflow.icl.instances import FeatureRisk, exact_saddle
from measureflow.icl.teacher import Teacher
from measureflow.papers.icfl.plan import Plan
from measureflow.papers.icfl.saddle import STEP_SIZE
from measureflow.papers.sections import Claim, Section, Update, tested
from measureflow.report.style import COLOURS, GUIDE, panels

GAMMA = 0.05

Runs = Mapping[str, list[Result]]


def density_ratio(plan: Plan, update: Update) -> Section:
    risk, saddle = exact_saddle()
    rule = DensityRatio(GAMMA, risk.prior, rest=False)
    metrics = {"ratio": lambda measure, head: rule.least(measure)}
    rules = {"no birth-death": None, "by the density ratio": rule}
    runs = _runs(risk, saddle, rules, plan.trigger_seeds, plan.ratio_steps, update, metrics=metrics)
    figure, (left, right) = panels(1, 2)
    _draw(left, runs, "loss")
    left.set(yscale="log", title="From the exact saddle")
    _draw(right, runs, "ratio")
    right.axhline(GAMMA, color=GUIDE, linestyle="--", linewidth=1)
    right.set(ylabel="least density ratio", title=f"The threshold is {GAMMA}", ylim=(-0.01, 0.2))

    histories = [result.history for result in runs["by the density ratio"]]
    ends = [history["ratio"][-1] for history in histories]
    jumps = [history["birth_death"][-1] for history in histories]
    claims = [
        _escapes("Birth-death by the density ratio leaves a saddle (section 5).", risk, runs),
        tested(
            "It lifts the ratio above its threshold, as the rates assume (section 5).",
            f"The ratio starts at {histories[0]['ratio'][0]:.2f}, and ends between "
            f"{min(ends):.2f} and {max(ends):.2f} after {min(jumps):.0f} to {max(jumps):.0f} "
            "rebirths. The test is that every seed ends above the threshold.",
            min(ends) > GAMMA,
        ),
    ]
    return Section(
        "density-ratio",
        "Birth-death by the density ratio",
        figure,
        f"Every 100 steps, {GAMMA:.0%} of the neurons are reborn if some region holds at most "
        f"{GAMMA:.0%} of the mass that the prior gives it.",
        claims,
        f"The exact saddle, {plan.trigger_seeds} seeds. A cloud of particles has no density, so "
        "the ratio is taken over shells about 64 of the prior's draws.",
    )


def adaptive(plan: Plan, update: Update) -> Section:
    exact, saddle = exact_saddle()
    reference = float(exact.loss(saddle, None, None))
    rules = {
        "no birth-death": None,
        "fixed threshold": Plateau(rest=False),
        "following the loss": AdaptivePlateau(reference),
    }
    early = _runs(exact, saddle, rules, plan.trigger_seeds, plan.escape_steps, update)
    with jax.enable_x64(False):
        sampled, seeds = FeatureRisk(Teacher.random(20, 5)), plan.figure1_seeds
        fresh = Measure.of(sampled.prior(jax.random.key(0), plan.adaptive_width))
        late = _runs(sampled, fresh, rules, seeds, plan.adaptive_steps, update, step_size=0.1)
    figure, (left, right) = panels(1, 2)
    titles = "From the exact saddle", "Figure 1's fast regime"
    for panel, runs, title in zip((left, right), (early, late), titles, strict=True):
        _draw(panel, runs, "loss")
        panel.set(yscale="log", title=title)

    def medians(name: str) -> tuple[np.ndarray, float]:
        histories = [result.history for result in late[name]]
        losses = [np.median(history["loss"][len(history["loss"]) // 2 :]) for history in histories]
        return np.array(losses), np.median([history["birth_death"][-1] for history in histories])

    (fixed, many), (following, few) = medians("fixed threshold"), medians("following the loss")
    claims = [
        _escapes("A threshold and wait that follow the loss still leave a saddle.", exact, early),
        tested(
            "Near the minimum they do less harm than fixed ones (Appendix F.1).",
            f"In the second half of a run the loss is {np.median(following):.1e} against "
            f"{np.median(fixed):.1e}, with {few:.0f} rebirths against {many:.0f}. The test is that "
            f"it is lower on every seed; it is on {np.sum(following < fixed)} of {len(fixed)}.",
            (following < fixed).all(),
        ),
    ]
    return Section(
        "adaptive",
        "Thresholds that follow the loss",
        figure,
        "Left: plain descent stays on the saddle, and the two rules do the same. Right: near the "
        "minimum, the prompts' noise keeps firing a fixed threshold.",
        claims,
        f"{plan.trigger_seeds} paired seeds on the left, and {seeds} on the right. At the saddle's "
        "loss both rules ask for 1% progress in 100 steps. Below it, one asks for progress of "
        "order L^4 and waits for a time of order 1/L^2, as in Theorem 5.5. Figures are medians.",
    )


def _runs(
    risk: FeatureRisk,
    start: Measure,
    rules: Mapping[str, Trigger | None],
    seeds: int,
    steps: int,
    update: Update,
    step_size: float = STEP_SIZE,
    **options: Any,
) -> Runs:
    runs: dict[str, list[Result]] = {name: [] for name in rules}
    for name, rule in rules.items():
        events = [BirthDeath(GAMMA, risk.prior, when=rule)] if rule else []
        flow = Flow(risk, GradientDescent(step_size), events=events)
        for seed in range(seeds):
            runs[name].append(run(flow, start, steps=steps, seed=seed, **options))
            update(f"Triggers: {name}", seed + 1, seeds)
    return runs


def _draw(panel: Any, runs: Runs, column: str) -> None:
    for index, (name, results) in enumerate(runs.items()):
        colour, width = COLOURS[index], 0.9 * (len(runs) - index)  # so that none hides another
        for history in (result.history for result in results):
            panel.plot(history["step"], history[column], color=colour, alpha=0.6, linewidth=width)
        panel.plot([], [], color=colour, label=name)
    panel.set(xlabel="step", ylabel=column)
    panel.legend(frameon=False, fontsize=9)


def _escapes(claim: str, risk: FeatureRisk, runs: Runs) -> Claim:
    """Of the last rule, beside the first."""
    unaided, *_, aided = (
        [result.history["loss"].min() < risk.saddle_free_loss() for result in results]
        for results in runs.values()
    )
    return tested(
        claim,
        f"{sum(aided)} of {len(aided)} seeds halve the saddle's loss; with no birth-death, "
        f"{sum(unaided)} do. The test is that all do.",
        all(aided),
    )
