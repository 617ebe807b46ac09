"""Where on the landscape a measure lies.

No run ends with a gradient of zero, and near a wide network's minimum the least eigenvalue is
slightly negative, because its flat directions curve. So neither number is compared with a cut-off.
The verdict (``verdict.py``) rests on how far the loss really falls along the moves they propose.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from measureflow.core import calculus
from measureflow.core.arguments import plain_number
from measureflow.core.calculus import ObjectiveLike
from measureflow.core.compilation import holds_user_code, jit
from measureflow.core.measure import Measure
from measureflow.core.objective import Head, Objective, Scalar, as_objective
from measureflow.errors import ComputationError, InputError
from measureflow.flow.driver import MAX_STEPS, run
from measureflow.flow.flow import Flow, State
from measureflow.flow.result import Result
from measureflow.flow.steppers import Stepper
from measureflow.landscape.findings import Details, Diagnosis
from measureflow.landscape.lanczos import Vector, measured
from measureflow.landscape.probes import is_continuous
from measureflow.landscape.spectra import MAX_PRODUCTS, Eigenpair, Spectrum, spectrum_of
from measureflow.landscape.survey import Estimate, Surface, Survey, analysis_mode, widened
from measureflow.landscape.verdict import judge, reweighting
from measureflow.landscape.yardstick import Yardstick

_MOST_EXACT_PARTICLES = 1000  # closed forms cost width squared, and samples only width
_EXACT_RESIDUAL, _SAMPLED_RESIDUAL = 1e-6, 1e-4  # of the operator's norm
_DEAD = 1e-6  # of an equal share: where weights move, so light a particle no longer counts
_ROUNDING = 1e3 * float(np.finfo(float).eps)
_JUMPS = (
    "The loss is not continuous here: it jumps as soon as the particles move. Under a singular "
    "kernel, look for particles that coincide."
)


def diagnose(
    subject: Result | Flow | ObjectiveLike,
    measure: Measure | None = None,
    *,
    head: Head = None,
    start: Measure | State | None = None,
    tolerance: float = 1e-3,
    length_scale: float | None = None,
    max_products: int = MAX_PRODUCTS,
) -> Diagnosis:
    """Say where on the landscape a run ended, or where ``measure`` lies for an objective.

    A move counts if it gains more than ``tolerance`` times the loss's fall since ``start``, or is
    longer than the root of ``tolerance`` times the particles' spread or travel. A result knows its
    own start. Without one, a point must be critical almost to its last digits, unless
    ``length_scale`` says how far is far. The weight decay, constraint and reaction of a result or a
    flow are part of its landscape.
    """
    tolerance = plain_number("tolerance", tolerance, above=0, below=1)
    if length_scale is not None:
        length_scale = plain_number("length_scale", length_scale, above=0)
    if isinstance(subject, Result) and measure is None and start is None:
        start = subject.start
    surface, measure, head, notes = _subject(subject, measure, head)
    first = _starting_point(start, measure, head)
    precision = max(float(jnp.finfo(x.dtype).eps) for x in jax.tree.leaves(measure.particles))
    reacts = getattr(getattr(subject, "flow", subject), "reaction_rate", None) is not None
    with analysis_mode():
        surface, measure, head, first = widened((surface, measure, head, first))
        measure = Measure(measure.particles, measure.weights / measure.weights.sum())
        if holds_user_code(surface.objective):
            calculus.check_functional(surface.objective, measure, head=head)
        loss = _checked_loss(surface.objective, measure, head)
        if measure.size <= _MOST_EXACT_PARTICLES:
            surface = dataclasses.replace(surface, objective=surface.objective.population())
        details = surface.objective.landscape_report(measure, head) or Details({}, {})
        alive = np.asarray(measure.weights) * measure.size > _DEAD * reacts
        survey = Survey(surface, _living(measure, alive), head, surface.evaluation_batch())
        hessian, kernel = _spectra(survey, max_products)
        survey.stiffness = max(-hessian.least.value, hessian.greatest.value)

        yardstick = Yardstick(survey, tolerance, precision, length_scale)
        if first is not None:
            yardstick.admit(*_travel(survey, first[0], first[1], alive))
        found = _examine(
            survey,
            Survey(surface, measure, head, survey.batch, survey.stiffness) if reacts else None,
            yardstick,
            hessian,
            kernel,
            loss,
            details._replace(notes=(*details.notes, *notes)),
        )

    def on_all(values: np.ndarray) -> np.ndarray:
        whole = np.zeros((len(alive), *values.shape[1:]))
        whole[alive] = values
        return whole

    return dataclasses.replace(found, eigenfunction=jax.tree.map(on_all, found.eigenfunction))


def _examine(
    survey: Survey,
    reacting: Survey | None,
    yardstick: Yardstick,
    hessian: Spectrum,
    kernel_spectrum: Callable[[], Spectrum],
    loss: float,
    details: Details,
) -> Diagnosis:
    unstable = survey.coordinates.vector((hessian.least.function, hessian.least.head))
    least, residual = _judged(survey, hessian.least), hessian.least.residual
    curved = least.value + 3 * least.error < -residual - survey.flat
    near_floor = _near_floor(survey.objective, loss, details.floor, yardstick)
    verdict, threshold, downhill, sideways, way = judge(
        survey, yardstick, unstable if curved else None, near_floor
    )
    if verdict == "minimum" and near_floor is None and not is_continuous(survey, threshold):
        verdict, details = "degenerate", details._replace(notes=(_JUMPS, *details.notes))
    if reacting is not None and near_floor is None and verdict in ("minimum", "degenerate"):
        least_gain = max(yardstick.threshold(survey, unstable), 10 * downhill.gain.value)
        if (move := reweighting(reacting)).gain.at_least > least_gain:
            verdict, threshold, downhill = "not_critical", least_gain, move
    if way is not None and way is not unstable and not survey.sampled:
        # The eigensolver stops short of a curvature that is tiny beside the greatest.
        softer = measured(survey.product, way)
        if softer.value < least.value - survey.flat:
            least, residual = Estimate(softer.value, 0.0), softer.residual

    component = Estimate.of(survey.gradients @ (unstable if way is None else way))
    kernel = kernel_spectrum()
    estimates = {
        "gradient_norm": survey.gradient_norm(),
        "hessian_eigenvalue": least,
        "kernel_eigenvalue": _judged(survey, kernel.least, kernel=True),
        "gradient_gain": downhill.gain,
        "curvature_gain": sideways.gain,
    }
    errors = {name: estimate.error for name, estimate in estimates.items()}
    errors |= {"loss": Estimate.of(survey.losses).error, "gradient_component": component.error}
    escape = None
    if verdict == "saddle" and way is not None and least.value < -survey.flat:
        distance = abs(survey.way_out(way, sideways))
        escape = _escape_time(least.value, abs(component.value), distance, survey.stiffness)
    return Diagnosis(
        verdict=verdict,
        loss=loss,
        **{name: estimate.value for name, estimate in estimates.items()},
        hessian_residual=residual,
        kernel_residual=kernel.least.residual,
        greatest_eigenvalue=hessian.greatest.value,
        threshold=threshold,
        sampling_errors=errors if survey.sampled else {},
        details=details,
        eigenfunction=None if way is None else survey.coordinates.tangent(way)[0],
        gradient_component=None if way is None else abs(component.value),
        escape_time=escape,
    )


def _near_floor(
    surface: Surface, loss: float, floor: float | None, yardstick: Yardstick
) -> float | None:
    """The gain that counts beside an objective's least loss, if less than that is left."""
    free = surface.objective.saddle_free_loss()
    if floor is None or free is None or surface.weight_decay or yardstick.is_imposed:
        return None
    height, tolerance = 2 * (free - floor), yardstick.tolerance  # of the lowest saddle
    threshold = min(max(yardstick.most_gain, tolerance * height), math.sqrt(tolerance) * height)
    return threshold if abs(loss - floor) <= threshold else None


def _starting_point(
    start: Measure | State | None, measure: Measure, head: Head
) -> tuple[Measure, Head] | None:
    if start is None:
        return None
    first = (start.measure, start.head) if isinstance(start, State) else (start, head)
    if jax.tree.map(np.shape, first) != jax.tree.map(np.shape, (measure, head)):
        raise InputError("start must be a Measure with the same shapes as the one diagnosed.")
    return first


def _living(measure: Measure, alive: np.ndarray) -> Measure:
    living = jax.tree.map(lambda x: x[alive], measure)
    return Measure(living.particles, living.weights / living.weights.sum())


def _travel(survey: Survey, start: Measure, head: Head, alive: np.ndarray) -> tuple[Vector, float]:
    """The displacement since ``start``, and how far the loss fell."""
    fall = float(np.mean(survey.losses_of(start, head) - survey.losses))
    origin = survey.coordinates.vector((_living(start, alive).particles, head))
    return survey.origin - origin, fall if math.isfinite(fall) else 0.0


def _spectra(survey: Survey, products: int) -> tuple[Spectrum, Callable[[], Spectrum]]:
    """The Hessian's, and a call for the kernel operator's.

    No verdict waits for the second, so where its products are NumPy's, it starts on another core.
    """
    if not survey.is_finite or not np.isfinite(survey.gradient).all():
        raise ComputationError(
            "The loss or its gradient is not finite at these particles. Look for a root or a norm "
            "at zero, such as the distance from a particle to itself."
        )
    options = survey.coordinates, _SAMPLED_RESIDUAL if survey.sampled else _EXACT_RESIDUAL, products
    kernel: Callable[[], Spectrum] = functools.partial(spectrum_of, survey.kernel, *options)
    if survey.closed_form is not None:
        pool = ThreadPoolExecutor(1)
        kernel = pool.submit(kernel).result
        pool.shutdown(wait=False)
    return spectrum_of(survey.hessian, *options), kernel


def _judged(survey: Survey, pair: Eigenpair, *, kernel: bool = False) -> Estimate:
    if not survey.sampled:
        return Estimate(pair.value, 0.0)
    return survey.curvature(survey.coordinates.vector((pair.function, pair.head)), kernel=kernel)


def _escape_time(eigenvalue: float, component: float, distance: float, stiffness: float) -> float:
    """When the linearised flow has covered ``distance`` (Theorem 5.5).

    Along the eigenfunction it has moved ``component * (exp(rate * t) - 1) / rate``.
    """
    if component <= _ROUNDING * stiffness * distance:
        return math.inf
    return math.log1p(-eigenvalue * distance / component) / -eigenvalue


def _subject(
    subject: Result | Flow | ObjectiveLike, measure: Measure | None, head: Head
) -> tuple[Surface, Measure, Head, list[str]]:
    notes: list[str] = []
    if isinstance(subject, Result):
        if measure is None:
            measure, head = subject.measure, subject.head if head is None else head
            notes += _changes_since(subject)
        subject = subject.flow
    if isinstance(subject, Flow):
        decay = float(getattr(subject.stepper, "weight_decay", 0))
        surface = Surface(subject.objective, decay, subject.constraint)
        notes += _caveats(subject.stepper)
    elif callable(subject) or isinstance(subject, Objective):
        surface = Surface(as_objective(subject))
    else:
        raise InputError(
            f"diagnose takes a Result, or an objective and a measure; got {type(subject).__name__}."
        )
    if not isinstance(measure, Measure):
        raise InputError(
            "diagnose needs a Measure with an objective. Wrap arrays with Measure.of(...)."
        )
    surface.objective.validate(measure)
    wanted = eqx.filter_eval_shape(surface.objective.init_head, measure, jax.random.key(0))
    if head is None and wanted is not None:
        raise InputError("This objective has a head. Pass the run's result, or head=result.head.")
    return surface, measure, head, notes


def _changes_since(result: Result) -> list[str]:
    if not holds_user_code(result.flow.objective):
        return []
    with jax.enable_x64(result.measure.weights.dtype == np.float64):
        loss = run(result.flow, result.state, steps=result.steps).loss
    if math.isclose(loss, result.loss, rel_tol=1e-3):
        return []
    return [
        f"The run ended at a loss of {result.loss:.4g}, but its objective now gives {loss:.4g} "
        "there: something that it reads has changed, and this is the new landscape."
    ]


def _caveats(stepper: Stepper) -> list[str]:
    notes = []
    if decay := float(getattr(stepper, "weight_decay", 0)):
        notes.append(
            f"The gradient, eigenvalues and gains include the weight decay of {decay:g}; the loss "
            "does not. A stepper that decouples its decay, as Adam does, rests elsewhere."
        )
    rates = getattr(stepper, "layer_rates", {})
    if frozen := [layer for layer, rate in rates.items() if rate(np.int32(MAX_STEPS)) == 0]:
        notes.append(
            f"This flow ends with {' and '.join(frozen)} frozen, but here every layer may move."
        )
    if climbing := getattr(stepper, "ascend", ()):
        notes.append(
            f"This flow climbs in {' and '.join(climbing)}, so it seeks a saddle. The verdict is "
            "for descent in every layer."
        )
    if temperature := float(getattr(stepper, "temperature", 0)):
        notes.append(
            f"At temperature {temperature:g}, the flow settles where the gradient balances "
            "the entropy. That is not a critical point of the loss, whose landscape this describes."
        )
    if getattr(stepper, "reaction_rate", None) is not None:
        notes.append(
            "The weights move here, so a step of the reaction was tried too. The gradient and the "
            "eigenvalues are those of the positions, without the particles that have died out."
        )
    return notes


def _checked_loss(objective: Objective, measure: Measure, head: Head) -> float:
    metrics = {name: float(value) for name, value in _evaluate(objective, measure, head).items()}
    problem = objective.failure(metrics)
    if problem or not math.isfinite(metrics["loss"]):
        raise ComputationError(f"There is no verdict: {problem or 'the loss is not finite.'}")
    return metrics["loss"]


@jit
def _evaluate(objective: Objective, measure: Measure, head: Head) -> dict[str, Scalar]:
    return objective.evaluate(measure, head)
