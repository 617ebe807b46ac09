"""How long the flow takes: to leave a saddle, and to converge (Kim & Suzuki, section 5 and E.3)."""

import numpy as np

from measureflow.flow.driver import run
from measureflow.flow.events import BirthDeath, Perturbation
from measureflow.flow.flow import Flow
from measureflow.flow.steppers import GradientDescent
from measureflow.flow.triggers import DensityRatio, Plateau
from measureflow.icl.instances import FeatureRisk, exact_saddle
from measureflow.icl.teacher import Teacher
from measureflow.papers.icfl.plan import Plan
from measureflow.papers.icfl.triggers import GAMMA
from measureflow.papers.sections import Claim, Section, Update, exponent, tested, verdict_of
from measureflow.report.style import COLOURS, GUIDE, fit_y_axis, only_x_ticks, panels

_ESCAPE_STEP, _ESCAPE_WIDTH, _RECORD_EVERY = 0.01, 48, 10
_RATE_STEP, _RATE_INPUTS = 0.05, 6


def escape_time(plan: Plan, update: Update) -> Section:
    features, dims = plan.escape_features, plan.escape_dims
    k, d = features[len(features) // 3], 2 * features[-1]
    studies = (
        ("features k", features, [(each, d) for each in features], f"d = {d}", 3),
        ("inputs d", dims, [(k, each) for each in dims], f"k = {k}", 1),
    )
    (figure, axes), claims = panels(1, 2), []
    for panel, (name, sizes, shapes, fixed, most) in zip(axes, studies, strict=True):
        rows = []
        for shape in shapes:
            rows.append(_escape_times(*shape, plan))
            update(f"Escape time against the {name}", len(rows), len(shapes))
        times = np.array(rows)
        escaped, medians = np.isfinite(times), np.median(times, axis=1)
        panel.semilogx(sizes, times, ".", color=COLOURS[0], alpha=0.35)
        panel.plot(sizes, medians, "o-", color=COLOURS[0])
        panel.set(xlabel=name, ylabel="time to halve the loss", title=f"With {fixed}")
        panel.set_ylim(bottom=0)
        only_x_ticks(panel, sizes, map(str, sizes))
        power = exponent(sizes, medians)
        claims.append(
            tested(
                f"Perturbation escapes in a time polynomial in the {name} (Appendix E.3).",
                f"{escaped.sum()} of {escaped.size} runs escape. From {sizes[0]} to {sizes[-1]}, "
                f"the median time goes from {medians[0]:.3g} to {medians[-1]:.3g}, as the power "
                f"{power:.2f}. The test is that all escape, with a power of at most {most}.",
                escaped.all() and power <= most,
            )
        )
    return Section(
        "escape-time",
        "The time to leave a saddle",
        figure,
        "Each dot is a seed, and the line joins the medians. Time runs from the first move.",
        claims,
        f"The exact saddle with {_ESCAPE_WIDTH} erf neurons, and step size {_ESCAPE_STEP}. The "
        "paper conjectures a polynomial time, and its Theorem 5.5 gives k^3 at this loss, and a "
        "rate linear in d. One family of saddles cannot prove that, but could refute it.",
    )


def _escape_times(k: int, d: int, plan: Plan) -> list[float]:
    risk, saddle = exact_saddle(k, input_dim=d, width=_ESCAPE_WIDTH, evaluation_size=256)
    move = Perturbation(when=Plateau(window=_RECORD_EVERY, wait=plan.escape_steps))
    flow, level = Flow(risk, GradientDescent(_ESCAPE_STEP), events=[move]), risk.saddle_free_loss()

    def time(seed: int) -> float:
        steps = 5 * plan.escape_steps
        result = run(
            flow, saddle, steps=steps, seed=seed, record_every=_RECORD_EVERY, target_loss=level
        )
        since = result.metrics["time"] - _RECORD_EVERY * _ESCAPE_STEP
        return since if result.status == "converged" else np.inf

    return [time(seed) for seed in range(plan.trigger_seeds)]


def lowest_band(plan: Plan, update: Update) -> Section:
    figure, (panel,) = panels(size=(6, 3.8))
    powers, jumps = [], 0.0
    for k in plan.rate_features:
        teacher = Teacher.random(_RATE_INPUTS, k, width=8, activation="erf")
        risk = FeatureRisk(teacher, expectation="exact", evaluation_size=256)
        rebirth = BirthDeath(GAMMA, risk.prior, when=DensityRatio(GAMMA, risk.prior, rest=False))
        flow = Flow(risk, GradientDescent(_RATE_STEP), events=[rebirth])
        result = run(flow, risk.prior, particles=plan.head_width, steps=plan.rate_steps)
        times, losses = result.history["time"][1:], result.history["loss"][1:]
        late = times >= times[-1] / 10
        in_band = losses[late].max() <= 0.49 / k
        powers.append(exponent(times[late], losses[late]) if in_band else np.nan)
        jumps += result.metrics["birth_death"]
        panel.semilogx(times, losses, label=f"k = {k}")
        update("The lowest band", len(powers), len(plan.rate_features))
    panel.plot(times, 3 * losses[0] * times[0] / times, "--", color=GUIDE, label="1/t")
    panel.set(xlabel="time t", ylabel="loss")
    fit_y_axis(panel, losses, log=True)
    panel.legend(frameon=False)
    found = (f"{p:.2f} at k = {k}" for k, p in zip(plan.rate_features, powers, strict=True))
    claim = Claim(
        "Below every saddle, the loss falls at least as fast as 1/t (Theorem 5.2).",
        f"Over the last nine tenths of a run, the power of t is {', '.join(found)}, with "
        f"{jumps:.0f} rebirths. The test is a power of at most -0.9, and a loss below 0.49 r.",
        verdict_of(np.array(powers) <= -0.9),
    )
    return Section(
        "lowest-band",
        "The rate below every saddle",
        figure,
        "The theorem bounds the loss by a constant over t, so a faster fall agrees with it.",
        [claim],
        f"Exact expectations, {plan.head_width} erf neurons, {_RATE_INPUTS} inputs, and step size "
        f"{_RATE_STEP}. As in the theorem, birth-death goes by the density ratio. Its threshold is "
        f"{GAMMA}.",
    )
