"""The eight empirical claims of Kim & Suzuki, each with its test.

A claim is shown if its test holds on every seed, and partly shown if it holds on some.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from measureflow.flow.result import Result
from measureflow.papers.icfl.regimes import ABOVE_FLOOR, BELOW_AFFINE, FEATURES, Paired, risk_of
from measureflow.papers.sections import Claim, verdict_of

Runs = Mapping[str, Result]

_LARGEST_GAP, _LEAST_FALL = 0.05, 0.9  # of the starting loss
_SOONER, _SHARP_FALL, _NEAR_PROJECTION, _STEADY = 0.8, 0.4, 1.1, 0.25


def claims(slow: Paired, fast: Paired, misspecified: Paired, unwhitened: Paired) -> list[Claim]:
    return [
        _convergence(fast),
        _similarity(slow),
        _good_minimum(misspecified),
        _escape(misspecified),
        _task(unwhitened, "max", "c"),
        _task(unwhitened, "norm", "d"),
        _projection(fast),
        _conditioning(slow),
    ]


def _convergence(paired: Paired) -> Claim:
    first = paired.seeds[0]
    return _judged(
        "Attention and static both converge to a global minimum (the paper's Figure 1a).",
        paired,
        f"both get {BELOW_AFFINE} times below the best affine features",
        _all_end_at_the_goal(paired),
        f"Prompts needed: {_arrivals(paired, paired.setting.judged)}. The first seed ends at "
        + ", ".join(f"{result.loss:.1e} ({model})" for model, result in first.items())
        + f", and affine features reach {BELOW_AFFINE * _goal(paired, first):.1e}.",
    )


def _similarity(paired: Paired) -> Claim:
    gaps, falls, over_affine = [], [], []
    for runs in paired.seeds:
        static, attention = (runs[model].history["loss"] for model in ("static", "attention"))
        both = min(len(static), len(attention))  # a run that diverges is shorter
        gaps.append(np.abs(static[:both] - attention[:both]).max() / static[0])
        falls.append(1 - max(static[-1], attention[-1]) / static[0])
        over_affine.append(static[-1] / risk_of(runs).teacher.affine_loss(FEATURES))
    return _judged(
        "Their dynamics are similar (the paper's Figure 1a).",
        paired,
        f"the curves stay within {_LARGEST_GAP:.0%} of the starting loss of each other, and both "
        f"fall by {_LEAST_FALL:.0%}",
        (np.array(gaps) <= _LARGEST_GAP) & (np.array(falls) >= _LEAST_FALL),
        f"Largest gaps: {_listed(gaps, '.1%')}. Falls: {_listed(falls, '.0%')}. Static ends at "
        f"{_listed(over_affine, '.1f')} times the loss of the best affine features.",
    )


def _good_minimum(paired: Paired) -> Claim:
    first = paired.seeds[0]
    floor = _goal(paired, first) / (1 + ABOVE_FLOOR)
    return _judged(
        "With two extra true features, every model finds a good minimum (the paper's Figure 1b).",
        paired,
        f"all three get within {ABOVE_FLOOR:.0%} of the least loss of any 5 features",
        _all_end_at_the_goal(paired),
        f"Prompts needed: {_arrivals(paired, first)}. The first seed ends above that loss by "
        + ", ".join(f"{result.loss / floor - 1:.2%} ({model})" for model, result in first.items())
        + ".",
    )


def _escape(paired: Paired) -> Claim:
    def holds(runs: Runs) -> bool:
        return _arrival(paired, runs, "modified") < _SOONER * _arrival(paired, runs, "static")

    def moves(runs: Runs, step: float) -> float:
        history = runs["modified"].history
        return (history["birth_death"] + history["perturbation"])[history["step"] <= step][-1]

    early = [moves(runs, _arrival(paired, runs, "modified")) for runs in paired.seeds]
    return _judged(
        "The modified model leaves a possible saddle sooner (the paper's Figure 1b).",
        paired,
        f"it gets within {ABOVE_FLOOR:.0%} of that loss in under {_SOONER:.0%} of static's prompts",
        map(holds, paired.seeds),
        f"Prompts needed: {_arrivals(paired, ('static', 'modified'))}. Moves made by then: "
        f"{_listed(early, '.0f')}; and {moves(paired.seeds[0], np.inf):.0f} in the first seed's "
        "whole run. `reproduce icfl --full` starts on an exact saddle.",
    )


def _task(paired: Paired, task: str, panel: str) -> Claim:
    errors = np.array([runs["static"].history[f"{task}_error"][[0, -1]] for runs in paired.seeds])
    falls = 1 - errors[:, 1] / errors[:, 0]
    return _judged(
        f"Learning the features sharply improves the {task} task (the paper's Figure 1{panel}).",
        paired,
        f"the static model's error falls by over {_SHARP_FALL:.0%}",
        falls > _SHARP_FALL,
        f"It falls by {_listed(falls, '.1%')}.",
    )


def _projection(paired: Paired) -> Claim:
    def ratios(runs: Runs) -> list[float]:
        bounds, errors = risk_of(runs).projection_errors(), runs["static"].metrics
        return [errors[name] / bounds[name] for name in ("max_error", "norm_error")]

    found = np.array([ratios(runs) for runs in paired.seeds])
    return _judged(
        "A task's error nears that of projecting on the true features (Proposition B.3).",
        paired,
        f"both tasks end at no more than {_NEAR_PROJECTION:g} times it",
        found.max(1) <= _NEAR_PROJECTION,
        f"Max task: {_listed(found[:, 0], '.3f')}. Norm task: {_listed(found[:, 1], '.3f')}.",
    )


def _conditioning(paired: Paired) -> Claim:
    def change(result: Result) -> float:
        least = result.history["min_eigenvalue"]
        return np.abs(least / least[0] - 1).max()

    changes = {m: [change(runs[m]) for runs in paired.seeds] for m in paired.setting.judged}
    return _judged(
        "The feature covariance's least eigenvalue changes by under 25% (Appendix E.3).",
        paired,
        "it does so in the static and the attention model",
        np.max(list(changes.values()), axis=0) < _STEADY,
        "Largest changes: "
        + "; ".join(f"{model} {_listed(each, '.0%')}" for model, each in changes.items())
        + f". The modified model's moves change it by {change(paired.seeds[0]['modified']):.0%}.",
    )


def _judged(claim: str, paired: Paired, test: str, holds: Iterable[object], found: str) -> Claim:
    outcomes = list(map(bool, holds))
    count, seeds = sum(outcomes), len(outcomes)
    return Claim(
        claim,
        f"{paired.setting.described} Test: {test}. It holds on {count} of {seeds} seeds. {found}",
        verdict_of(outcomes),
    )


def _goal(paired: Paired, runs: Runs) -> float:
    assert paired.setting.goal is not None
    return paired.setting.goal(risk_of(runs).teacher)


def _all_end_at_the_goal(paired: Paired) -> list[bool]:
    """For each seed, of the models that are judged."""
    worst = (max(runs[model].loss for model in paired.setting.judged) for runs in paired.seeds)
    return [loss <= _goal(paired, runs) for loss, runs in zip(worst, paired.seeds, strict=True)]


def _arrival(paired: Paired, runs: Runs, model: str) -> float:
    history = runs[model].history
    return float(min(history["step"][history["loss"] <= _goal(paired, runs)], default=np.inf))


def _arrivals(paired: Paired, models: Iterable[str]) -> str:
    def of(model: str) -> str:
        return _listed((_arrival(paired, runs, model) for runs in paired.seeds), ",.0f")

    return "; ".join(f"{model} {of(model)}" for model in models)


def _listed(values: Iterable[float], form: str) -> str:
    return " / ".join(format(value, form) if value < np.inf else "never" for value in values)
