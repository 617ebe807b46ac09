"""Models whose last layer is trained, against the static model that solves it."""

import numpy as np

from measureflow.experiments.reproduce.landscape_claims import tested
from measureflow.experiments.reproduce.sections import Section, Update
from measureflow.flow.driver import run
from measureflow.flow.flow import Flow
from measureflow.flow.schedules import Cosine
from measureflow.flow.steppers import Adam, GradientDescent
from measureflow.icl.heads import AttentionRisk, ThreeLayerRisk
from measureflow.icl.risks import FeatureRisk
from measureflow.icl.teacher import Teacher
from measureflow.report.style import GUIDE, panels

SPEEDS = (0.1, 1, 10, 100)
_WIDTH = 60
_SETTING = f"Exact expectations, {_WIDTH} erf neurons, 8 inputs, 3 features, one start for all."


def timescale(update: Update) -> Section:
    teacher, steps = _teacher(), 10_000

    def history(risk: FeatureRisk, speed: float | None) -> dict[str, np.ndarray]:
        stepper = GradientDescent(5e-4, layer_rates={"head": speed} if speed else None)
        return run(Flow(risk, stepper), risk.prior, particles=_WIDTH, steps=steps).history

    static, gaps = history(FeatureRisk(teacher, expectation="exact"), None), []
    figure, (left, right) = panels(1, 2)
    for index, speed in enumerate(SPEEDS):
        joint = history(AttentionRisk(teacher, expectation="exact"), speed)
        left.semilogy(joint["time"], joint["loss"], label=f"W at {speed:g} x")
        complete = len(joint["loss"]) == len(static["loss"])
        gaps.append(np.abs(joint["loss"] - static["loss"])[1:].mean() if complete else np.nan)
        update("Speeding up attention", index + 1, len(SPEEDS))
    left.semilogy(static["time"], static["loss"], "k--", label="static")
    left.set(xlabel="time", ylabel="loss", title="Attention trained with the neurons")
    left.legend(frameon=False, fontsize=9)
    right.loglog(SPEEDS, gaps, "o-")
    right.set(xlabel="speed of W over that of the neurons", ylabel="mean gap in loss")
    right.set_title("Distance to the static model's curve")
    claim = tested(
        "When attention is much faster than the MLP, the flow is the static model's (section 3).",
        f"The mean gap between the curves goes from {gaps[0]:.2g} to {gaps[-1]:.2g} as W's speed "
        f"goes from {SPEEDS[0]:g} to {SPEEDS[-1]:g}.",
        bool(np.all(np.diff(gaps) < 0)) and gaps[-1] < gaps[0] / 10,
    )
    return Section(
        "timescale",
        "Two timescales",
        figure,
        "Gradient descent on equation 1, with the attention matrix W at several speeds.",
        [claim],
        f"{_SETTING} The step size is 0.0005, which the fastest W needs to stay stable.",
    )


def three_layer(update: Update) -> Section:
    teacher, steps, results = _teacher(), 4000, {}
    models = {"third layer trained": ThreeLayerRisk, "third layer solved (static)": FeatureRisk}
    figure, (panel,) = panels(size=(6, 3.8))
    for index, (name, model) in enumerate(models.items()):
        risk = model(teacher, expectation="exact")
        flow = Flow(risk, Adam(0.01, schedule=Cosine(steps)))
        results[model] = result = run(
            flow, risk.prior, particles=_WIDTH, steps=steps, record_every=40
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
        f"Loss {trained.loss:.1e}, against {results[FeatureRisk].loss:.1e} with the layer solved and "
        f"{affine:.1e} for affine features; alignment {trained.metrics['alignment']:.5f}.",
        trained.loss < affine / 100,
    )
    return Section(
        "three-layer",
        "Three layers",
        figure,
        "A linear third layer in place of attention.",
        [claim],
        f"{_SETTING} Adam at 0.01, with cosine decay.",
    )


def _teacher() -> Teacher:
    return Teacher.random(8, 3, width=8, activation="erf")
