"""Chen & Ge's theorems, put to the test: the limit, the floor, the escape, and staged training."""

from typing import Any

import numpy as np

from measureflow.learnability import check
from measureflow.papers.polynomials import remedies, runs
from measureflow.papers.polynomials.runs import Plan
from measureflow.papers.polynomials.staged import staged_section
from measureflow.papers.sections import Claim, Section, Update, exponent, tested
from measureflow.report.style import COLOURS, GUIDE, fit_y_axis, panels
from measureflow.sparse import MeanFieldRisk

Sizes = tuple[int, ...]
Times = dict[str, list[float]]

_ESCAPED = 0.9  # of the floor


def sections(update: Update, plan: Plan = runs.FULL) -> list[Section]:
    makers = (_limit, _floor, _escape, staged_section, *remedies.SECTIONS)
    return [make(update, plan) for make in makers]


def _setting(plan: Plan) -> str:
    return (
        f"Activation sin + cos, {plan.width} neurons, step size {runs.STEP_SIZE}, and d fresh "
        "samples a step. Every loss is the exact population loss."
    )


def _limit(update: Update, plan: Plan) -> Section:
    target = "z1 + z1*z2"
    flow, results = runs.limit(target), {}
    for d in runs.counted(update, "SGD against the flow", plan.dimensions):
        results[f"SGD, d = {d:,}"] = runs.sgd(target, d, width=plan.width)
    gaps = [runs.largest_gap(result, flow) for result in results.values()]
    d, width = plan.noise_free
    exact = results[f"no noise, d = {d:,}"] = runs.noise_free(target, d, width)

    figure, (losses, distances) = panels(1, 2)
    time = flow.history["time"]
    for name, result in results.items():
        losses.plot(time, result.history["loss"], label=name)
        distances.plot(time, np.abs(result.history["loss"] - flow.history["loss"]))
    losses.plot(time, flow.history["loss"], "k--", linewidth=1.2, label="dimension-free flow")
    losses.set(xlabel="time", ylabel="loss", ylim=(0, None), title=target)
    distances.set(xlabel="time", ylabel="distance from the flow's loss")
    fit_y_axis(distances, np.array(gaps), log=True)
    losses.legend(frameon=False)
    exact_gap = runs.largest_gap(exact, flow)
    claims = [
        tested(
            "One-pass SGD follows one mean-field flow, whatever the input dimension d.",
            f"Largest gap in loss up to time {runs.HORIZON:g}: "
            f"{runs.by_dimension(plan.dimensions, gaps, '.3f')}.",
            gaps[-1] < 0.06,
        ),
        tested(
            "What gap remains is sampling noise: without it, the network and the flow agree.",
            f"Descent on the population loss at d = {d:,}, with {width:,} neurons: "
            f"largest gap {exact_gap:.1e}.",
            exact_gap < 1e-3,
        ),
    ]
    caption = "SGD in three dimensions, and noise-free descent, against the dimension-free flow."
    noise = "The noise goes as step size x d / batch size, so it is the same for each d."
    method = f"{_setting(plan)} {noise}"
    return Section("limit", "SGD and its mean-field limit", figure, caption, claims, method)


def _floor(update: Update, plan: Plan) -> Section:
    target = "z1 + z2*z3*z4"
    floor = float(check(target).loss_floor)
    figure, (losses, weights) = panels(1, 2)
    least, on_reflective = [], []
    for d in runs.counted(update, "A reflective target", plan.dimensions):
        history = runs.sgd(target, d, width=plan.width).history
        (line,) = losses.plot(history["time"], history["loss"], label=f"SGD, d = {d:,}")
        weights.plot(history["time"], history["weight_on_S"], color=line.get_color())
        on_z1 = history["weight_on_V"] - history["weight_on_S"]
        weights.plot(history["time"], on_z1, ":", color=line.get_color())
        least.append(history["loss"].min())
        on_reflective.append(history["weight_on_S"][-1])
    flow = runs.limit(target)
    losses.plot(flow.history["time"], flow.history["loss"], "k--", linewidth=1.2, label="flow")
    losses.axhline(floor, color=GUIDE, linewidth=1, label="floor, from check")
    losses.set(xlabel="time", ylabel="loss", ylim=(0, None), title=target)
    losses.legend(frameon=False)
    weights.set(xlabel="time", ylabel="mean squared weight")
    fit_y_axis(weights, np.array(on_reflective), log=True)
    weights.set_title("on S (solid) and on z1 (dotted)")
    slope = exponent(plan.dimensions, on_reflective)
    claims = [
        tested(
            "With a reflective subspace S, the loss stays above a floor for any fixed time, up to "
            "C / sqrt(d) (Theorem 3.4).",
            f"The floor is {floor:g}. Least loss up to time {runs.HORIZON:g}: "
            f"{runs.by_dimension(plan.dimensions, least, '.3f')}; {flow.loss:.3f} for the flow.",
            all(x > floor - 0.1 / d**0.5 for x, d in zip(least, plan.dimensions, strict=True)),
        ),
        tested(
            "The weights learn nothing on S: their part in it vanishes as d grows.",
            "Mean squared weight on S at the end: "
            f"{runs.by_dimension(plan.dimensions, on_reflective, '.1e')}, "
            f"which goes as d^{slope:.2f}.",
            slope < -0.75,
        ),
    ]
    caption = "SGD learns z1, and no part of S = span(z2, z3, z4)."
    return Section(
        "floor", "A reflective target stays at its floor", figure, caption, claims, _setting(plan)
    )


def _escape(update: Update, plan: Plan) -> Section:
    figure, axes = panels(1, 2)
    flow_dims, claims, targets = plan.flow_dimensions, [], ("z1*z2", "z1*z2*z3")
    for panel, target, dimensions in zip(axes, targets, plan.escape_dimensions, strict=True):
        answer, risk = check(target), MeanFieldRisk(target)
        level = _ESCAPED * float(answer.loss_floor)
        times: Times = {"flow": [], "SGD": []}
        cases = [("flow", d) for d in flow_dims] + [("SGD", d) for d in dimensions]
        options: dict[str, Any] = {"target_loss": level, "record_every": 20}
        for kind, d in runs.counted(update, f"Escape times of {target}", cases):
            options["horizon"] = 10 * d**0.5
            results = [
                runs.descend(risk, risk.prior(d), plan.width, seed=seed, **options)
                if kind == "flow"
                else runs.sgd(target, d, width=plan.width, seed=seed, **options)
                for seed in range(plan.escape_seeds)
            ]
            times[kind].append(float(np.mean([runs.crossing_time(r, level) for r in results])))
        panel.plot(flow_dims, times["flow"], "o-", label="flow from w ~ N(0, I/d)")
        panel.plot(dimensions, times["SGD"], "s", color=COLOURS[1], label="SGD")
        panel.set(xlabel="d", ylabel="escape time", xscale="log")
        panel.set_title(f"{target}: isoLeap {answer.iso_leap}")
        if answer.iso_leap == 2:
            panel.set_ylim(0, None)
            claims.append(_logarithmic_escape(times, flow_dims, dimensions))
        else:
            guide = times["flow"][-1] * np.sqrt(np.divide(flow_dims, flow_dims[-1]))
            panel.plot(flow_dims, guide, "--", color=GUIDE, linewidth=1, label="slope 1/2")
            fit_y_axis(panel, guide, log=True)
            claims.append(_power_escape(times, flow_dims, dimensions))
        panel.legend(loc="lower right")
    caption = (
        f"The time to fall to {_ESCAPED:g} of the floor; the mean of {plan.escape_seeds} seeds."
    )
    method = (
        f"{_setting(plan)} The paper's theorem holds for a fixed time; these rates say how long "
        "that may be. Large d is reached by starting the flow from weights of variance 1/d on V."
    )
    return Section("escape", "How long the floor holds", figure, caption, claims, method)


def _logarithmic_escape(times: Times, flow_dims: Sizes, dimensions: Sizes) -> Claim:
    per_decade = np.diff(times["flow"]) / np.diff(np.log10(flow_dims))
    of_sgd = np.polyfit(np.log10(dimensions), times["SGD"], 1)[0]
    return tested(
        "At isoLeap 2 the floor gives way, after a time of order log d (beyond the paper).",
        f"Each factor of 10 in d adds {per_decade.min():.2f} to {per_decade.max():.2f} to the "
        f"flow's time, up to d = {flow_dims[-1]:,}, and {of_sgd:.2f} to SGD's.",
        0 < per_decade.max() < 1.25 * per_decade.min() and of_sgd > 0,
    )


def _power_escape(times: Times, flow_dims: Sizes, dimensions: Sizes) -> Claim:
    powers = exponent(flow_dims, times["flow"]), exponent(dimensions, times["SGD"])
    return tested(
        "At isoLeap 3 that time is of order sqrt(d) (beyond the paper).",
        f"It goes as d^{powers[0]:.2f} for the flow, up to d = {flow_dims[-1]:,}, and as "
        f"d^{powers[1]:.2f} for SGD, up to d = {dimensions[-1]:,}.",
        all(abs(power - 0.5) < 0.1 for power in powers),
    )
