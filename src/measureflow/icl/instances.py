"""Kim & Suzuki's models: each chooses parts for the risk on prompts, and adds their metrics."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from measureflow.core.arguments import whole_number
from measureflow.core.compilation import jit
from measureflow.core.measure import Measure
from measureflow.core.objective import Batch, Head, Scalar, SecondOrder
from measureflow.errors import InputError
from measureflow.icl import endless
from measureflow.icl.curvature import second_order
from measureflow.icl.diagnosis import report
from measureflow.icl.homotopy import Homotopy
from measureflow.icl.moments import Matrix, Moments, full_precision, pseudo_inverse
from measureflow.icl.readout import GramReadout
from measureflow.icl.risk import InContextRisk
from measureflow.icl.summary import Summary
from measureflow.icl.teacher import AFFORDABLE_KERNEL_ENTRIES, Teacher
from measureflow.landscape.findings import Details
from measureflow.machine import require_memory
from measureflow.networks.activations import Activation
from measureflow.networks.gaussian.expectations import kernel_entries
from measureflow.networks.network import Backend, Network
from measureflow.parts.losses import SquaredLoss
from measureflow.parts.neurons import NeuronPrior, Neurons
from measureflow.shapes import network_sizes

Parts = tuple[type[endless.EndlessPrompts], GramReadout]

_BLOW_UP = 1e6  # times the loss of predicting zero


class FeatureRisk(InContextRisk):
    """The paper's static model, equation 2: the attention matrix is solved at every step.

    The student has the teacher's ``num_features`` and ``activation`` unless they are given. With
    ``expectation="sampled"`` each step draws ``prompt_length`` inputs; ``"exact"`` uses closed
    forms. The reported loss is exact where it can be, and otherwise is measured on
    ``evaluation_size`` fixed inputs. ``bias`` and ``weight_scale`` shape :attr:`prior`.
    """

    prompts: endless.EndlessPrompts
    features: Network
    readout: GramReadout
    prior: NeuronPrior
    condition_limit: float = eqx.field(repr=False)

    def __init__(
        self,
        teacher: Teacher,
        *,
        num_features: int | None = None,
        activation: Activation | None = None,
        bias: bool = False,
        weight_scale: float = 2.0,
        expectation: Literal["sampled", "exact"] = "sampled",
        prompt_length: int = 1000,
        evaluation_size: int = 8192,
        backend: Backend = "auto",
    ) -> None:
        if not isinstance(teacher, Teacher):
            raise InputError("teacher must be a Teacher, such as Teacher.random(20, 5).")
        k = whole_number(
            "num_features", teacher.num_features if num_features is None else num_features
        )
        if expectation not in ("sampled", "exact"):
            raise InputError(f'expectation must be "sampled" or "exact"; got {expectation!r}.')
        length = whole_number("prompt_length", prompt_length)
        held_out = whole_number("evaluation_size", evaluation_size, at_least=k + 1)
        teacher, exact = teacher.on_backend(backend), expectation == "exact"
        law, self.readout = self._parts(teacher, exact)
        self.prompts = law(teacher.inputs, length, teacher, held_out, exact)
        self.features = Network(activation or teacher.network.activation, backend)
        self.loss_function, self.batch_size = SquaredLoss(), 1
        self.prior = NeuronPrior(teacher.input_dim, k, weight_scale, bias)
        self.condition_limit = 1e13 if jnp.result_type(float) == jnp.float64 else 3e6
        least = 1 if exact else self.readout.shortest_prompt(k)
        whole_number("prompt_length (to solve for W)", length, at_least=least)
        samples = max(length, held_out)
        require_memory(
            16 * samples * (teacher.input_dim + k + teacher.num_features),
            f"A batch of {samples:,} inputs",
            "Lower prompt_length or evaluation_size.",
        )
        if exact:
            self._require_closed_form(bias)

    def _parts(self, teacher: Teacher, exact: bool) -> Parts:
        return endless.EndlessPrompts, endless.SolvedAttention()

    @property
    def teacher(self) -> Teacher:
        return self.prompts.teacher

    @property
    def network(self) -> Network:
        return self.features

    def validate(self, measure: Measure) -> None:
        width, k = measure.size, self.prior.num_features
        network_sizes("The particles", measure.particles, outputs=k, inputs=self.teacher.input_dim)
        whole_number("The width (one neuron for each feature)", width, at_least=k)
        if self.prompts.exact:
            self._require_closed_form("b" in measure.particles)

    @full_precision()
    def white_prior(self, key: PRNGKeyArray, count: int) -> Neurons:
        """:attr:`prior`'s draws, mixed so that the features share their total variance equally.

        A trained W then starts as the inverse of their covariance, as the static model's does.
        """
        neurons = self.prior(key, count)
        covariance = self.moments(Measure.of(neurons), self.evaluation_batch()).student
        variances, axes = jnp.linalg.eigh(covariance)
        whitening = axes * jnp.sqrt(variances.mean() / variances) @ axes.T
        return neurons | {"a": neurons["a"] @ whitening}

    def evaluation_batch(self) -> Batch:
        return None if self.prompts.exact else self.prompts.held_out()

    def population(self) -> Self:
        if self._closed_form_obstacle(self.prior.bias):
            return self
        return eqx.tree_at(lambda risk: risk.prompts.exact, self, True)

    def moments(self, measure: Measure, batch: Float[Array, "samples inputs"] | None) -> Moments:
        """The moments over ``batch``, or the exact ones if it is None."""
        if batch is None:
            self._require_closed_form("b" in measure.particles)
        return self.prompts.summary(self._student(measure), batch).moments()

    def second_order(self, measure: Measure, head: Head, batch: Batch) -> SecondOrder | None:
        risk = eqx.Partial(type(self).risk, self)
        return second_order(risk, self.teacher, measure, head) if batch is None else None

    def risk(self, moments: Moments, head: Head) -> Scalar:
        """The loss on an endless prompt with these moments."""
        return self.risk_of(self.prompts, Summary(None, moments), head, None)

    def attention_matrix(self, moments: Moments, head: Head) -> Matrix:
        """The matrix W with which the model answers a prompt."""
        return self.readout.solve(head, moments.student[..., None], self.prompts.length)[..., 0]

    def reports_exact_loss(self, width: int, bias: bool) -> bool:
        if self._closed_form_obstacle(bias):
            return False
        width = max(width, self.teacher.measure.size)
        affordable = kernel_entries(self.network.activation, width) <= AFFORDABLE_KERNEL_ENTRIES
        return affordable or self.prompts.exact

    def population_loss(self, measure: Measure, head: Head) -> Scalar:
        return self._metrics(measure, head)["loss"]

    def evaluate(self, measure: Measure, head: Head) -> dict[str, Scalar]:
        return self._metrics(measure, head)

    @full_precision()
    def _metrics(self, measure: Measure, head: Head) -> dict[str, Scalar]:
        held_out, head = self._held_out(measure), _widened(head)
        sampled, (features, true_features) = held_out.moments(), _widened(held_out.rows)
        exact = self.reports_exact_loss(measure.size, "b" in measure.particles)
        moments = self.moments(_widened(measure), None) if exact else sampled
        spectrum = jnp.linalg.eigvalsh(moments.student)
        return {
            "loss": jnp.maximum(self.risk(moments, head), 0),
            "alignment": moments.alignment(),
            "min_eigenvalue": spectrum[0],
            "max_eigenvalue": spectrum[-1],
            "output_moment": measure.weights @ jnp.sum(measure.particles["a"] ** 2, axis=1),
            **endless.task_errors(features, true_features, self.attention_matrix(sampled, head)),
        }

    def projection_errors(self) -> dict[str, float]:
        """Each unseen task's error with the teacher's own features: Proposition B.3's bound."""
        true_features = self.teacher(self.prompts.held_out())
        with jax.enable_x64(True):
            g = true_features.astype(float)
            errors = endless.task_errors(g, g, pseudo_inverse(g.T @ g / len(g)))
        return {name: float(error) for name, error in errors.items()}

    def failure(self, metrics: Mapping[str, float]) -> str | None:
        least, most = metrics["min_eigenvalue"], metrics["max_eigenvalue"]
        if metrics["loss"] > _BLOW_UP * np.trace(self.teacher.covariance):
            return (
                f"the loss blew up to {metrics['loss']:.3g}. Lower the step size, or use Adam: "
                "plain SGD is stiff when a head is trained with the neurons."
            )
        if not least * self.condition_limit > most:
            return (
                f"the feature covariance collapsed (eigenvalues {least:.2g} to {most:.2g}). Lower "
                "the step size or num_features, use float64, or start from more varied neurons."
            )
        return None

    def saddle_free_loss(self) -> float:
        # A critical point spans eigenvectors of the teacher's covariance, or none (Theorem 3.3).
        # The lowest saddle swaps one of the best for a worse one. Rest halfway down from it.
        variances = np.append(np.linalg.eigvalsh(self.teacher.covariance)[::-1], 0)
        k = min(self.prior.num_features, self.teacher.num_features)
        gaps = variances[:k, None] - variances[k:]
        rounding = 1e-6 * variances[:k, None] + 1e-12 * variances[0]
        return self.teacher.floor(k) + float(gaps[gaps > rounding].min()) / 4

    def landscape_report(self, measure: Measure, head: Head) -> Details:
        path = steepest_path(self, measure)
        return report(path, self.teacher, self.network.activation, measure, head)

    def _held_out(self, measure: Measure) -> Summary:
        return self.prompts.summary(self._student(measure), self.prompts.held_out())

    def _closed_form_obstacle(self, bias: bool) -> str | None:
        if bias:
            return "the student has biases"
        if self.network.activation != self.teacher.network.activation:
            return "the student's activation is not the teacher's"
        return self.teacher.closed_form_obstacle()

    def _require_closed_form(self, bias: bool) -> None:
        if obstacle := self._closed_form_obstacle(bias):
            raise InputError(f'expectation "exact" has no closed form: {obstacle}. Use "sampled".')


class AttentionRisk(FeatureRisk):
    """Equation 1: the attention matrix W is trained with the neurons, in the long-prompt limit."""

    if TYPE_CHECKING:
        __init__ = FeatureRisk.__init__

    def _parts(self, teacher: Teacher, exact: bool) -> Parts:
        return endless.EndlessPrompts, endless.TrainedAttention()


class PromptRisk(AttentionRisk):
    """The attention model on true prompts: each step has one task ``v ~ N(0, I)``.

    A prompt has ``prompt_length`` labelled inputs and 256 queries. The reported loss is equation 1,
    and ``prompt_loss`` is the risk at this length.
    """

    if TYPE_CHECKING:
        __init__ = FeatureRisk.__init__

    def _parts(self, teacher: Teacher, exact: bool) -> Parts:
        if exact:
            raise InputError('True prompts are samples: use expectation "sampled".')
        return endless.OneTaskPrompts, endless.TrainedAttention()

    @full_precision()
    def _metrics(self, measure: Measure, head: Head) -> dict[str, Scalar]:
        finite = self._held_out(measure)._replace(length=self.prompts.length)
        loss = self.risk_of(self.prompts, finite, head, None)
        return super()._metrics(measure, head) | {"prompt_loss": loss}


class ThreeLayerRisk(FeatureRisk):
    """Appendix D.4: ``E|g - T h|^2 / 2``, with the third layer T trained with the neurons."""

    if TYPE_CHECKING:
        __init__ = FeatureRisk.__init__

    def _parts(self, teacher: Teacher, exact: bool) -> Parts:
        return endless.EndlessPrompts, endless.ThirdLayer(teacher.covariance)


def exact_saddle(
    num_features: int = 3,
    *,
    input_dim: int | None = None,
    width: int = 120,
    activation: str = "erf",
    **options: Any,
) -> tuple[FeatureRisk, Measure]:
    """A static risk, and a measure at which its gradient is zero and its value ``1 / (2 k)``.

    The teacher's feature j is an odd function of input j. The student has the first k - 1 of them,
    and spends its last on input k + 1, which tells nothing about the others. By default there is no
    other input. ``options`` go to :class:`FeatureRisk`; expectations are exact by default.
    """
    k = whole_number("num_features", num_features)
    dim = whole_number("input_dim", k + 1 if input_dim is None else input_dim, at_least=k + 1)
    if whole_number("width", width, at_least=2 * k) % 2:
        raise InputError(f"width must be even, since the neurons come in pairs; got {width}.")

    def pairs(count: int, inputs: list[int]) -> tuple[np.ndarray, np.ndarray]:
        feature, sign = np.arange(count) // 2 % k, np.resize([[1.0], [-1.0]], (count, 1))
        return sign * np.eye(k)[feature], sign * np.eye(k + 1, dim)[inputs][feature]

    a, w = pairs(2 * k, list(range(k)))
    variance = Teacher.from_arrays(a, w, activation=activation).covariance[0, 0]
    teacher = Teacher.from_arrays(a / np.sqrt(k * variance), w, activation=activation)
    a, w = pairs(width, [*range(k - 1), k])
    options.setdefault("expectation", "exact")
    return FeatureRisk(teacher, **options), Measure.of({"a": a, "w": w})


def _widened(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.astype(float), tree)


def steepest_path(risk: FeatureRisk, measure: Measure) -> Homotopy:
    """The best homotopy from ``measure``, with the moments that the reported loss uses."""
    return Homotopy.steepest(_reported_moments(risk, measure))


@jit
def _reported_moments(risk: FeatureRisk, measure: Measure) -> Moments:
    exact = risk.reports_exact_loss(measure.size, "b" in measure.particles)
    return risk.moments(measure, None if exact else risk.evaluation_batch())
