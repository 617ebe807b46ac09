"""What another loss, or a reused sample, does for a target that one-pass SGD cannot learn."""

import itertools
from typing import Any

import numpy as np

from measureflow.flow.result import Result
from measureflow.learnability import check
from measureflow.papers.polynomials import runs
from measureflow.papers.polynomials.runs import Plan
from measureflow.papers.sections import Claim, Section, Update, exponent, tested
from measureflow.parts.losses import HuberLoss
from measureflow.report.style import COLOURS, GUIDE, fit_y_axis, only_x_ticks, panels
from measureflow.sparse import NetworkRisk, Target

_FREED, _STUCK = "He3(z1)/sqrt(6)", "He4(z1)/sqrt(24)"
_LOSSES = {"squared": "squared", "absolute": "absolute", "Huber": HuberLoss(0.5)}
_WIDTH, _STEP_SIZE, _STEPS, _BATCH_PER_INPUT = 32, 0.2, 50, 4
_LEVEL = 0.1  # a weight that goes as a smaller power of d is level
_LEARNED = 0.9  # of the floor


def _network(plan: Plan) -> str:
    seeds = plan.remedy_seeds
    return f"Activation sin + cos, {_WIDTH} neurons and {_STEPS} steps; the mean of {seeds} seeds."


def _train(
    plan: Plan, target: str, d: int, step_size: float = _STEP_SIZE, **options: Any
) -> list[Result]:
    results = []
    for seed in range(plan.remedy_seeds):
        risk = NetworkRisk(Target(target, d), seed=seed, **options)
        timing = {"step_size": step_size, "horizon": _STEPS * step_size}
        results.append(runs.descend(risk, risk.prior, _WIDTH, record_every=2, seed=seed, **timing))
    return results


def _mean(results: list[Result], metric: str) -> np.ndarray:
    return np.mean([result.history[metric] for result in results], axis=0)


def _one_pass(
    target: str, losses: tuple[str, ...], update: Update, plan: Plan
) -> tuple[Any, dict[str, list[float]]]:
    """A figure, and the last mean squared weight on the target's direction, by loss and by d."""
    figure, (curves, ends) = panels(1, 2)
    weights: dict[str, list[float]] = {name: [] for name in losses}
    cases = itertools.product(losses, plan.remedy_dimensions)
    for name, d in runs.counted(update, f"Other losses on {target}", cases):
        results = _train(plan, target, d, batch_size=_BATCH_PER_INPUT * d, loss=_LOSSES[name])
        weights[name].append(float(_mean(results, "weight_on_V")[-1]))
        style = (":", "--", "-")[plan.remedy_dimensions.index(d)]
        time, colour = results[0].history["time"], COLOURS[list(_LOSSES).index(name)]
        curves.plot(time, _mean(results, "loss"), style, color=colour)
    for d, style in zip(plan.remedy_dimensions, (":", "--", "-"), strict=False):
        curves.plot([], [], style, color="black", label=f"d = {d}")
    curves.axhline(float(check(target).loss_floor), color=GUIDE, linewidth=1, label="floor")
    curves.set(xlabel="time", ylabel="squared population loss", ylim=(0, 0.6), title=target)
    for name, values in weights.items():
        ends.semilogx(
            plan.remedy_dimensions,
            values,
            "o-",
            color=COLOURS[list(_LOSSES).index(name)],
            label=f"trained on the {name} loss",
        )
    ends.set(xlabel="d", ylabel="mean squared weight", title="On z1, at the end")
    fit_y_axis(ends, np.array([*weights.values()]), log=True)
    only_x_ticks(ends, plan.remedy_dimensions, map(str, plan.remedy_dimensions))
    curves.legend(frameon=False)
    ends.legend(frameon=False)
    return figure, weights


def _weight_claim(plan: Plan, claim: str, weights: list[float], *, level: bool) -> Claim:
    power = exponent(plan.remedy_dimensions, weights)
    return tested(
        claim,
        f"Mean squared weight on z1 at time {_STEPS * _STEP_SIZE:g}: "
        f"{runs.by_dimension(plan.remedy_dimensions, weights, '.3g')}, "
        f"which goes as d^{power:.2f}.",
        abs(power) < _LEVEL if level else power < -3 * _LEVEL,
    )


def _one_pass_method(plan: Plan) -> str:
    return (
        f"{_network(plan)} Each step, of size {_STEP_SIZE}, takes {_BATCH_PER_INPUT}d fresh "
        "samples. These experiments go beyond the paper, whose theorem is about the squared loss."
    )


def _freed(update: Update, plan: Plan) -> Section:
    figure, weights = _one_pass(_FREED, plan.losses, update, plan)
    power = check(_FREED).label_power
    texts = {
        "squared": "With the squared loss, the weight on He3's direction falls as d grows.",
        "absolute": f"Power {power} of the label frees it: the absolute loss keeps it level.",
        "Huber": "So does the Huber loss, with its corner at 0.5.",
    }
    claims = [
        _weight_claim(plan, texts[name], weights[name], level=name != "squared") for name in weights
    ]
    caption = "Another loss finds He3's direction in a time that does not grow with d."
    title = "Another loss frees a reflective target"
    return Section("remedy", title, figure, caption, claims, _one_pass_method(plan))


def _stuck(update: Update, plan: Plan) -> Section:
    figure, weights = _one_pass(_STUCK, ("absolute",), update, plan)
    (symmetry,) = check(_STUCK).symmetries
    claim = f"He4 is unchanged by {symmetry}, so its weight falls even with the absolute loss."
    claims = [_weight_claim(plan, claim, weights["absolute"], level=False)]
    caption = "On an even target, what the absolute loss gains in a fixed time shrinks as d grows."
    title = "A target that no loss frees"
    return Section("symmetric", title, figure, caption, claims, _one_pass_method(plan))


def _reuse(update: Update, plan: Plan) -> Section:
    floor = float(check(_FREED).loss_floor)
    figure, axes = panels(1, 2)
    claims, sizes = [], plan.samples_per_input
    for panel, loss in zip(axes, ("squared", "absolute"), strict=True):
        least = []
        for d, colour in zip(plan.reuse_dimensions, COLOURS, strict=False):
            ends = []
            for multiple in runs.counted(update, f"A reused sample, {loss} loss, d = {d}", sizes):
                tries = [
                    _train(plan, _FREED, d, step_size, train_size=multiple * d, loss=loss)
                    for step_size in plan.reuse_step_sizes
                ]
                ends.append([np.mean([result.loss for result in each]) for each in tries])
            for column, marker in zip(np.transpose(ends), ("o-", "s--", "^:"), strict=False):
                panel.plot(sizes, column, marker, color=colour, markersize=4)
            panel.plot([], [], color=colour, label=f"d = {d}")
            least.append(np.nanmin(ends, axis=1))
        for step_size, marker in zip(plan.reuse_step_sizes, ("o-", "s--", "^:"), strict=False):
            panel.plot([], [], marker, color="black", markersize=4, label=f"step {step_size:g}")
        panel.axhline(floor, color=GUIDE, linewidth=1, label="floor of one pass")
        panel.set(xscale="log", ylim=(0, 1.5 * floor), title=f"He3, trained on the {loss} loss")
        panel.set(xlabel="size of the sample", ylabel="squared population loss")
        only_x_ticks(panel, sizes, [f"{multiple}d" for multiple in sizes])
        claims.append(_reuse_claim(plan, loss, np.array(least), floor))
    axes[0].legend(frameon=False, ncols=2, loc="lower left")
    caption = "The test loss after descent on one fixed sample, against that sample's size."
    method = f"{_network(plan)} Every step takes the whole sample. The test loss is exact."
    return Section("reuse", "Reusing a sample", figure, caption, claims, method)


def _reuse_claim(plan: Plan, loss: str, least: np.ndarray, floor: float) -> Claim:
    """``least`` has a row for each d and a column for each size of sample."""
    sizes = "; ".join(
        f"{runs.by_dimension(plan.reuse_dimensions, column, '.2f')} with {multiple}d samples"
        for multiple, column in zip(plan.samples_per_input, least.T, strict=True)
    )
    return tested(
        f"Reusing a sample of order d, descent on the {loss} loss takes He3 below its floor.",
        f"The floor is {floor:g}. Test loss at the best of {len(plan.reuse_step_sizes)} step "
        f"sizes: {sizes}.",
        (least < _LEARNED * floor).all(axis=0).any(),
    )


SECTIONS = (_freed, _stuck, _reuse)
