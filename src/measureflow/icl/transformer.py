"""A Transformer on finite, noisy prompts: its parts, its metrics and its answers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from measureflow.core.arguments import whole_number
from measureflow.core.compilation import holds_user_code, is_traced, jit
from measureflow.core.measure import Measure
from measureflow.core.objective import Batch, Head, Scalar
from measureflow.errors import InputError
from measureflow.icl.baselines import baselines
from measureflow.icl.curve import Answered, answered, compared, require_estimators
from measureflow.icl.moments import Matrix, Moments, full_precision, steadied
from measureflow.icl.prompts import Prompts, Student
from measureflow.icl.readout import Answers, Readout, require_contract
from measureflow.icl.risk import InContextRisk
from measureflow.icl.summary import MOST_QUERIES, Summary
from measureflow.machine import require_memory
from measureflow.networks.features import Features, Identity
from measureflow.parts.losses import Loss, as_loss
from measureflow.parts.neurons import NeuronPrior

if TYPE_CHECKING:
    import pandas as pd

InputRows = Float[Array, "rows inputs"]

_WHITENING_ROWS, _SOLVING_ROWS = 256, 2**14
_MOST_HELD_OUT = 2**27  # rows
_BLOW_UP = 1e3  # times the labels' variance


class TransformerRisk(InContextRisk):
    """The mean ``loss`` against a query's noise-free label, on prompts of a finite length.

    ``features`` are by default a network like the teacher's or, with no teacher, the inputs
    themselves. ``num_features``, ``bias`` and ``weight_scale`` shape :attr:`prior`. A step draws
    ``batch_size`` prompts, and metrics are measured on about ``evaluation_size`` held-out rows.
    """

    prompts: Prompts
    evaluation_size: int
    baselines: dict[str, Float[np.ndarray, ""]] = eqx.field(repr=False)
    _input_moment: Float[np.ndarray, "inputs inputs"] | None = eqx.field(repr=False)

    def __init__(
        self,
        prompts: Prompts,
        readout: Readout,
        *,
        features: Features | None = None,
        num_features: int | None = None,
        bias: bool = False,
        weight_scale: float = 2.0,
        batch_size: int = 64,
        evaluation_size: int | None = None,
        loss: str | Loss = "squared",
    ) -> None:
        teacher = getattr(prompts, "teacher", None)
        if features is None:
            features = Identity() if teacher is None else teacher.network
        for part, kind in ((prompts, Prompts), (readout, Readout), (features, Features)):
            if not isinstance(part, kind):
                raise InputError(f"Expected an instance of {kind.__name__}; got {part!r:.80}.")
        self.prompts, self.readout, self.features = prompts, readout, features
        self.loss_function = as_loss(loss)
        if readout.is_solved and not (self.loss_function.is_squared and prompts.is_integrable):
            raise InputError(
                "W can be solved only for the squared loss, on tasks that have a second_moment. "
                "Train it instead: leave out `solved`."
            )
        fixed, dim = features.is_identity, prompts.inputs.dim
        if fixed and (num_features not in (None, dim) or bias):
            raise InputError("Identity features take neither num_features nor bias.")
        k = prompts.num_features if num_features is None else num_features
        k = dim if fixed else whole_number("num_features", k)
        neurons = NeuronPrior(dim, k, weight_scale, bias)
        self.prior = _idle_particles if fixed else features.prior(dim, k) or neurons
        self.batch_size = whole_number("The number of prompts in a step", batch_size, at_least=2)
        if evaluation_size is None:
            evaluation_size = 2**19 if fixed and readout.has_heavy_tails else 2**16
        self.evaluation_size = whole_number("evaluation_size", evaluation_size)
        self._require_room(prompts, k, self.evaluation_size)
        if readout.is_causal:
            self._require_length(1, k)
        if holds_user_code(readout):
            require_contract(readout, k, prompts.length)
        self._input_moment = _input_moment(prompts) if fixed else None
        found = baselines(prompts, self.evaluation_size, self.loss_function)
        as_in_theory = self.loss_function.is_squared and prompts.family.is_standard_normal
        if as_in_theory and teacher is not None and prompts.inputs is teacher.inputs:
            found["affine_loss"] = teacher.affine_loss(k)
        self.baselines = {name: np.asarray(value) for name, value in found.items()}

    def validate(self, measure: Measure) -> None:
        k = self._num_features(measure)
        self._require_room(self.prompts, k, self.evaluation_size)
        if not (self.features.is_identity or self.features.prior(self.prompts.inputs.dim, k)):
            whole_number("The width (one neuron for each feature)", measure.size, at_least=k)

    def evaluation_batch(self) -> Batch:
        _, count = self.prompts.held_out_shape(self.evaluation_size)
        return None if self._is_exact(self.prompts) else self.prompts.held_out(0, count)

    def population_loss(self, measure: Measure, head: Head) -> Scalar:
        return self._measured(self.prompts, measure, head, self.evaluation_size)["loss"]

    def evaluate(self, measure: Measure, head: Head) -> dict[str, Scalar]:
        measured = self._measured(self.prompts, measure, head, self.evaluation_size)
        return measured | {name: jnp.asarray(value) for name, value in self.baselines.items()}

    def failure(self, metrics: Mapping[str, float]) -> str | None:
        loss = metrics.get("pool_loss", metrics["loss"])
        if loss <= _BLOW_UP * (2 * abs(self.baselines["zero_loss"]) + self.prompts.noise**2):
            return None
        return (
            f"the readout diverged, to a loss of {loss:.3g}. Lower the step size, or use fewer "
            "layers or more prompts in a step."
        )

    def measure_on(
        self, prompts: Prompts, measure: Measure, head: Head, *, size: int | None = None
    ) -> dict[str, float]:
        """This model's metrics on other prompts: of another length, noise or law of inputs."""
        if prompts.inputs.dim != (dim := self.prompts.inputs.dim):
            raise InputError(f"This model takes {dim} inputs; these have {prompts.inputs.dim}.")
        size = self.evaluation_size if size is None else whole_number("size", size)
        self.require_room(prompts, measure, size)
        with jax.enable_x64(True):
            metrics = self._measured(prompts, measure, head, size)
        known = baselines(prompts, size, self.loss_function)
        return {name: float(value) for name, value in metrics.items()} | known

    def curve(
        self,
        measure: Measure,
        head: Head,
        lengths: Iterable[int] | None = None,
        baselines: Mapping[str, Any] | None = None,
        *,
        count: int = 1000,
    ) -> "pd.DataFrame":
        """A frame of ``length``, ``method``, ``loss`` and ``loss_error``, on ``count`` new tasks.

        The methods are ``"model"`` and each scikit-learn estimator in ``baselines``, which is
        fitted on the inputs and labels of each of the same prompts. ``lengths`` are by default a
        quarter to four times the one of training.
        """
        lengths = self.nearby_lengths(measure) if lengths is None else lengths
        listed = lengths if isinstance(lengths, Iterable) else [lengths]
        lengths = tuple(sorted({whole_number("A length", n) for n in listed}))
        if not lengths:
            raise InputError("lengths is empty. Give some, as in lengths=[2, 4, 8].")
        require_estimators(baselines := {} if baselines is None else baselines)
        prompts = self.answered(measure, head, lengths, whole_number("count", count, at_least=2))
        return compared(prompts, lengths, baselines, self.loss_function)

    def answered(
        self, measure: Measure, head: Head, lengths: Sequence[int], count: int
    ) -> Answered:
        """``count`` held-out prompts, with the model's answers at each of ``lengths``."""
        longest = max(*lengths, MOST_QUERIES)
        self._require_length(min(lengths), self._num_features(measure))
        self.require_room(self.prompts.replaced(length=longest), measure, 1)
        numbers = (longest + MOST_QUERIES) * (self.prompts.inputs.dim + 1 + 4 * len(lengths))
        require_memory(24 * count * numbers, f"A curve of {count:,} prompts", "Lower count.")
        return jax.device_get(self._answered(measure, head, tuple(lengths), count))

    def nearby_lengths(self, measure: Measure) -> list[int]:
        """A quarter to four times the length of training, unless too short for the readout."""
        least = self.readout.shortest_prompt(self._num_features(measure))
        lengths = {max(1, round(self.prompts.length * 2.0**power)) for power in range(-2, 3)}
        return sorted(length for length in lengths if length >= least)

    def predict(
        self,
        measure: Measure,
        head: Head,
        context: Float[ArrayLike, "length inputs"],
        labels: Float[ArrayLike, " length"],
        queries: Float[ArrayLike, "queries inputs"],
    ) -> Answers:
        """The model's answers to one prompt, of any length."""
        dim, dtype = self.prompts.inputs.dim, measure.weights.dtype
        rows, y, asked = (jnp.asarray(part, dtype) for part in (context, labels, queries))
        if y.ndim != 1 or rows.shape != (len(y), dim) or asked.shape[1:] != (dim,):
            raise InputError(
                f"A prompt is a context (length x {dim}), its labels (length) and queries (count x "
                f"{dim}); got shapes {rows.shape}, {y.shape} and {asked.shape}."
            )
        if not all(is_traced(part) or np.isfinite(part).all() for part in (rows, y, asked)):
            raise InputError("A prompt's rows, labels and queries must be finite. Drop the gaps.")
        self._require_length(len(y), self._num_features(measure))
        return self._answers(measure, head, rows, y, asked)

    @jit
    @full_precision()
    def attention_matrices(self, measure: Measure, head: Head) -> dict[str, Matrix]:
        """Each matrix W by its layer and head, in the features' own coordinates."""
        student, head = self.settled(measure, head)
        return student.unwhitened(self.readout.matrices(head))

    @jit
    @full_precision()
    def _answers(
        self, measure: Measure, head: Head, context: InputRows, y: Array, asked: InputRows
    ) -> Array:
        student, head = self.settled(measure, head)
        h = student(jnp.concatenate([context, asked]))
        return self.readout(head, h[: len(y)], y, h[len(y) :])

    @jit
    @full_precision()
    def _answered(
        self, measure: Measure, head: Head, lengths: tuple[int, ...], count: int
    ) -> Answered:
        student, head = self.settled(measure, head)
        prompts = self.prompts.replaced(pool=None, length=max(*lengths, MOST_QUERIES))
        return answered(student, self.readout, head, prompts, self.loss_function, lengths, count)

    @jit
    @full_precision()
    def _measured(
        self, prompts: Prompts, measure: Measure, head: Head, size: int
    ) -> dict[str, Scalar]:
        student, head = self.settled(measure, head)

        def on(batch: Batch) -> tuple[dict[str, Scalar], Moments | None]:
            summary = prompts.summary(student, batch)
            risks = self.reported_risks(prompts, summary, head, batch)
            if self.readout.is_causal:
                risks["prefix_loss"] = self.risk_of(prompts, summary, head, batch)
            return risks, None if prompts.teacher is None else summary.moments()

        if self._is_exact(prompts):
            return {"loss_error": jnp.zeros(())} | on(None)[0]
        batches, count = prompts.held_out_shape(size)
        indices = jnp.arange(batches, dtype=jnp.int32)
        risks, moments = jax.lax.map(lambda index: on(prompts.held_out(index, count)), indices)
        metrics = {name: jnp.maximum(each.mean(), 0) for name, each in risks.items()}
        metrics["loss_error"] = risks["loss"].std(ddof=1) / math.sqrt(batches)
        if moments is not None:
            own, cross, teacher = (moment.mean(0) for moment in moments)
            metrics["alignment"] = Moments(steadied(own), cross, teacher).alignment()
        return metrics

    def reported_risks(
        self, prompts: Prompts, summary: Summary, head: Head, batch: Batch
    ) -> dict[str, Scalar]:
        """``loss``, on fresh tasks; and ``pool_loss``, if ``prompts`` have a pool."""
        fresh, summary = prompts.replaced(pool=None), summary._replace(is_reported=True)
        risks = {
            "loss": self.risk_of(
                fresh, summary._replace(task_moment=fresh.task_moment()), head, batch
            )
        }
        if prompts.pool is not None:
            risks["pool_loss"] = self.risk_of(prompts, summary, head, batch)
        return risks

    def settled(self, measure: Measure, head: Head) -> tuple[Student, Head]:
        """The features, and what the readout takes as its head: for a solved layer, W itself."""
        student = self._student(measure)
        if self.readout.is_solved:
            batch = None if self._is_exact(self.prompts) else self.prompts.reference(_SOLVING_ROWS)
            head = self.prompts.summary(student, batch).one_layer_risk(None)[1]
        return student, head

    def _student(self, measure: Measure) -> Student:
        # Whitened on fixed rows, not on the batch: so it is part of the model, and leaks no prompt.
        raw = super()._student(measure)
        if not self.readout.whitens:
            return raw
        variances = self.prompts.inputs.gaussian_variances()
        if self.features.is_identity and variances is not None:
            moment = jnp.asarray(variances * np.eye(len(variances)), measure.weights.dtype)
            return raw._replace(whitening=jnp.where(moment > 0, 1 / jnp.sqrt(steadied(moment)), 0))
        if self._input_moment is None:
            count = max(_WHITENING_ROWS, 16 * self._num_features(measure))
            h = raw(self.prompts.reference(count).inputs[0])
            moment = h.T @ h / count
        else:
            moment = jnp.asarray(self._input_moment, measure.weights.dtype)
        root = jnp.linalg.cholesky(steadied(moment))
        identity = np.eye(len(root), dtype=root.dtype)
        return raw._replace(whitening=solve_triangular(root, identity, lower=True).T)

    def _require_length(self, length: int, k: int) -> None:
        if length < (least := self.readout.shortest_prompt(k)):
            raise InputError(
                f"A prompt of {length} rows is too short for this {type(self.readout).__name__} "
                f"readout on {k} features. Raise the prompt's length to at least {least}."
            )

    def require_room(self, prompts: Prompts, measure: Measure, size: int) -> None:
        """Refuse prompts that are too short for the readout, or too long for memory."""
        self._require_room(prompts, self._num_features(measure), size)

    def _require_room(self, prompts: Prompts, k: int, size: int) -> None:
        whole_number("evaluation_size", size, at_most=_MOST_HELD_OUT)
        length, both = prompts.length, k + prompts.num_features
        self._require_length(length, k)
        queries = length if self.readout.is_causal else min(length, MOST_QUERIES)
        held = self.readout.working_size(length, queries, k)
        held += prompts.family.working_size(length + queries, prompts.num_features)
        count = max(self.batch_size, prompts.held_out_shape(size)[1])
        require_memory(
            24 * count * (length * (prompts.inputs.dim + both) + both**2 + held),
            f"A batch of {count:,} prompts of {length:,} rows",
            "Use shorter prompts, fewer in a step, or fewer layers or heads.",
        )


def _idle_particles(key: PRNGKeyArray, count: int) -> Float[Array, " particles"]:
    """A flow needs a measure, even where the features ignore it."""
    return jnp.zeros(count)


def _input_moment(prompts: Prompts) -> Float[np.ndarray, "inputs inputs"] | None:
    """From a sample, where the law does not state it."""
    if prompts.inputs.gaussian_variances() is not None:
        return None
    x = np.asarray(prompts.reference(_SOLVING_ROWS).inputs[0], float)
    return x.T @ x / len(x)
