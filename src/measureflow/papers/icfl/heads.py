"""Models whose last layer is trained, against the static model that solves it."""

import jax
import numpy as np

from measureflow.core.measure import Measure, Prior
from measureflow.flow.driver import run
from measureflow.flow.flow import Flow
from measureflow.flow.schedules import Cosine
from measureflow.flow.steppers import Adam, GradientDescent
from measureflow.icl.instances import AttentionRisk, FeatureRisk, ThreeLayerRisk
from measureflow.icl.teacher import Teacher
from measureflow.papers.icfl.limits import aligned_prior
from measureflow.papers.icfl.plan import Plan
from measureflow.papers.sections import Claim, Section, Update, tested, verdict_of
from measureflow.report.style import GUIDE, panels


def timescale(plan: Plan, update: Update) -> Section:
    teacher, step_size = Teacher.random(3, 2, width=6, activation="erf"), 2e-4
    speeds, width = plan.speeds, plan.head_width
    static, attention = (
        model(teacher, expectation="exact") for model in (FeatureRisk, AttentionRisk)
    )

    def history(risk: FeatureRisk, prior: Prior, speed: float | None) -> dict[str, np.ndarray]:
        stepper = GradientDescent(step_size, layer_rates={"head": speed} if speed else None)
        start = Measure.of(prior(jax.random.key(0), width))
        return run(Flow(risk, stepper), start, steps=plan.timescale_steps, record_every=200).history

    figure, (left, right) = panels(1, 2)
    starts: dict[str, Prior] = {"aligned layers": aligned_prior, "independent layers": static.prior}
    gaps: dict[str, list[float]] = {name: [] for name in starts}
    for name, prior in starts.items():
        solved = history(static, prior, None)
        for speed in speeds:
            joint = history(attention, prior, speed)
            gaps[name].append(np.abs(joint["loss"] - solved["loss"])[1:].mean())
            if prior is aligned_prior:
                left.plot(joint["time"], joint["loss"], label=f"W at {speed:g} x")
            update("Speeding up attention", sum(map(len, gaps.values())), 2 * len(speeds))
        if prior is aligned_prior:
            left.plot(solved["time"], solved["loss"], "k--", label="static")
        right.loglog(speeds, gaps[name], "o-", label=f"from {name}")
    left.set(xlabel="time", ylabel="loss", title="Attention trained with the neurons")
    right.set(xlabel="speed of W over that of the neurons", ylabel="mean gap in loss")
    right.set_title("Distance to the static model's curve")
    for panel in (left, right):
        panel.legend(frameon=False, fontsize=9)
    closed = [each[-1] < each[0] / 10 for each in gaps.values()]
    changes = [f"{each[0]:.2g} to {each[-1]:.2g} from {name}" for name, each in gaps.items()]
    claim = Claim(
        "When attention is much faster than the MLP, the flow is the static model's (section 3).",
        f"As W's speed goes from {speeds[0]:g} to {speeds[-1]:g}, the mean gap between the curves "
        f"goes from {', and '.join(changes)}.",
        verdict_of(closed),
    )
    return Section(
        "timescale",
        "Two timescales",
        figure,
        "Gradient descent on equation 1, with the attention matrix W at several speeds. The left "
        "panel starts from aligned layers.",
        [claim],
        f"Exact expectations, {width} erf neurons, 3 inputs, 2 features, step size {step_size:g}. "
        "With aligned layers each a starts along the first entries of its w. Independent layers "
        "are the default start: the features are then small, and change faster.",
    )


def three_layer(plan: Plan, update: Update) -> Section:
    teacher = Teacher.random(8, 3, width=8, activation="erf")
    steps, width, results = plan.three_layer_steps, plan.head_width, {}
    models = {"third layer trained": ThreeLayerRisk, "third layer solved (static)": FeatureRisk}
    figure, (panel,) = panels(size=(6, 3.8))
    for index, (name, model) in enumerate(models.items()):
        risk = model(teacher, expectation="exact")
        flow = Flow(risk, Adam(0.01, schedule=Cosine(steps)))
        results[model] = result = run(
            flow, risk.prior, particles=width, steps=steps, record_every=40
        )
        panel.semilogy(result.history["step"], result.history["loss"], label=name)
        update("The three-layer network", index + 1, len(models))
    affine = teacher.affine_loss(teacher.num_features)
    panel.axhline(affine, color=GUIDE, linestyle=":", linewidth=1, label="best affine features")
    panel.set(xlabel="step", ylabel="loss")
    panel.legend(frameon=False)
    trained = results[ThreeLayerRisk]
    claim = tested(
        "A three-layer network also reaches the global minimum (Appendix D.4).",
        f"Loss {trained.loss:.1e}, against {results[FeatureRisk].loss:.1e} when it is solved and "
        f"{affine:.1e} for affine features; alignment {trained.metrics['alignment']:.5f}.",
        trained.loss < affine / 100,
    )
    return Section(
        "three-layer",
        "Three layers",
        figure,
        "A linear third layer in place of attention.",
        [claim],
        f"Exact expectations, {width} erf neurons, 8 inputs, 3 features; Adam 0.01, cosine decay.",
    )
