"""Staged training (Chen & Ge, Algorithm 1).

1. From ``a ~ U[-1, 1]`` and ``w = 0``, train the first layer alone for a fixed time.
2. Do that ``dim V`` times with independent ``a``, and average the weights neuron by neuron.
3. Set ``a = 0``, change the activation to ``(1 + x)^n``, and train the second layer alone.

The averaged weights lie close to a curve, so the last stage is badly conditioned. Whitening them
first is our addition: it keeps their span, which is all that the first stage had to find.
"""

import functools
import math
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float

from measureflow.core.arguments import plain_number, whole_number
from measureflow.core.measure import Measure
from measureflow.errors import ComputationError, InputError
from measureflow.flow.driver import Runner, drive, initial_state, run
from measureflow.flow.flow import Flow
from measureflow.flow.result import Result
from measureflow.flow.steppers import GradientDescent
from measureflow.learnability.activations import DEFAULT_ACTIVATION
from measureflow.machine import require_memory
from measureflow.networks.network import Backend
from measureflow.sparse.risk import NetworkRisk
from measureflow.sparse.second_layer import Modes, SecondLayerRisk
from measureflow.sparse.target import Target, analysis, as_polynomial

SecondStage = Literal["whitened", "published", "least_squares"]
Weights = Float[np.ndarray, "neurons inputs"]

_ROUND_OFF = 1e-11  # of the greatest singular value
_CLEAR_OF_NOISE = 2.0
_NO_PART = 1e-9  # of the target's greatest component


class StagedTraining:
    """The first two stages run when first needed, in float64; :meth:`run` does the third.

    ``batch_size`` makes the first stage's gradients sampled. ``second_stage`` is ``"published"``,
    ``"whitened"``, or ``"least_squares"``, which whitens and then starts from the solution.
    ``bias`` is a fixed one that every neuron has in the first stage. ``objective`` and ``start``
    are the last stage, for a flow of your own.
    """

    def __init__(
        self,
        target: Target,
        activation: str = DEFAULT_ACTIVATION,
        *,
        second_stage: SecondStage = "whitened",
        width: int | None = None,
        first_stage_time: float = 4.0,
        first_stage_step_size: float = 0.05,
        repeats: int | None = None,
        batch_size: int | None = None,
        backend: Backend = "auto",
        seed: int = 0,
        bias: float = 0.0,
    ) -> None:
        if second_stage not in get_args(SecondStage):
            choices = ", ".join(get_args(SecondStage))
            raise InputError(f"second_stage must be one of {choices}; got {second_stage!r}.")
        target = as_polynomial(target, "Staged training")
        bias = plain_number("bias", bias)
        risk = NetworkRisk(
            target, activation, batch_size=batch_size, backend=backend, bias=bool(bias)
        )
        facts = analysis(target.polynomial, activation)
        suited = facts.staged_width()
        width = suited if width is None else whole_number("width", width, at_least=2)
        dim = len(facts.intrinsic)
        repeats = max(dim, 1) if repeats is None else whole_number("repeats", repeats)
        time = plain_number("first_stage_time", first_stage_time, above=0)
        step_size = plain_number("first_stage_step_size", first_stage_step_size, above=0)
        self._seed = whole_number("seed", seed, at_least=0)
        needed = 8 * (target.input_dim * (10 * width + 2 * (batch_size or 0)) + 4 * width**2)
        require_memory(needed, "Staged training", "Lower width, batch_size or input_dim.")
        self._first_layer = functools.partial(_first_layer, risk, width, time, step_size, bias)
        self._target, self._second_stage = target, second_stage
        self._repeats, self._dim = repeats, dim

    @functools.cached_property
    def _trained(self) -> tuple[Weights, SecondLayerRisk, Modes]:
        generator = np.random.default_rng(self._seed)
        with jax.enable_x64(True):
            mean = np.mean([self._first_layer(generator) for _ in range(self._repeats)], axis=0)
            w, axes = (
                _kept(mean) if self._second_stage == "published" else _whitened(mean, self._dim)
            )
            objective = SecondLayerRisk(self._target, axes)
            return w, objective, objective.modes(w)

    @property
    def _modes(self) -> Modes:
        return self._trained[2]

    @property
    def objective(self) -> SecondLayerRisk:
        return self._trained[1]

    @property
    def start(self) -> Measure:
        """The network as the last stage begins, in the precision now in force."""
        a = self._modes.solution * (self._second_stage == "least_squares")
        return Measure.of({"a": a[:, None], "w": self._trained[0]})

    @property
    def spectrum(self) -> Float[np.ndarray, " modes"]:
        """The eigenvalues of the last stage's kernel that are not zero, greatest first."""
        return self._modes.eigenvalues

    @property
    def rate(self) -> float:
        """The loss comes to ``floor`` as ``exp(-rate * time)``, or faster at first.

        It is twice the least eigenvalue among the modes that the target has a part in. Symmetry
        often leaves it none in the slowest.
        """
        parts = np.abs(self._modes.components)
        return 2 * float(self.spectrum[parts >= _NO_PART * parts.max()][-1])

    @property
    def floor(self) -> float:
        """The least loss that any second layer has on this first layer."""
        return self._modes.floor

    @property
    def step_size(self) -> float:
        """The largest step of gradient descent at which no mode overshoots."""
        return 1 / float(self.spectrum[0])

    def predicted_loss(self, time: Float[ArrayLike, "*times"]) -> Float[np.ndarray, "*times"]:
        """The loss of the last stage's gradient flow."""
        decay = np.exp(-2 * np.multiply.outer(np.asarray(time, float), self.spectrum))
        errors = self._modes.components * (self._second_stage != "least_squares")
        return self.floor + decay @ errors**2 / 2

    def run(self, steps: int, **options: Any) -> Result:
        """The last stage by gradient descent, in float64. ``options`` are those of ``mf.run``."""
        with jax.enable_x64(True):
            flow = Flow(self.objective, GradientDescent(self.step_size))
            return run(flow, self.start, steps=steps, **options)


def _first_layer(
    risk: NetworkRisk,
    width: int,
    time: float,
    step_size: float,
    bias: float,
    generator: np.random.Generator,
) -> Weights:
    # In pairs of opposite sign, so that the network starts at zero.
    half = generator.uniform(-1, 1, width // 2)
    a = np.concatenate([half, -half, np.zeros(width % 2)])
    fixed = {"a": a[:, None]} | ({"b": np.full(width, bias)} if bias else {})
    start = Measure.of(fixed | {"w": jnp.zeros((width, risk.target.input_dim))})
    steps = math.ceil(time / step_size)
    flow = Flow(risk, GradientDescent(time / steps, layer_rates=dict.fromkeys(fixed, 0.0)))
    state = initial_state(flow, start, None, int(generator.integers(2**31)))
    (result,) = drive([Runner(flow, state, steps=steps, record_every=steps)])
    if result.status == "diverged":
        raise ComputationError(
            "The first stage diverged. Lower first_stage_time or first_stage_step_size, scale the "
            "target down, or use a bounded activation such as sin+cos."
        )
    return np.asarray(result.measure.particles["w"])


def _kept(weights: Weights) -> tuple[Weights, Float[np.ndarray, "inputs dim"]]:
    """The weights as they are, and the axes of their span."""
    _, values, right = np.linalg.svd(weights, full_matrices=False)
    axes = right[values > _ROUND_OFF * values[0]].T
    return weights @ axes @ axes.T, axes


def _whitened(weights: Weights, dim: int) -> tuple[Weights, Float[np.ndarray, "inputs dim"]]:
    """Covariance I / 4 on those of the top ``dim`` directions that stand clear of the rest."""
    left, values, right = np.linalg.svd(weights - weights.mean(0), full_matrices=False)
    noise = values[dim] if dim < len(values) else 0.0
    clear = values > max(_CLEAR_OF_NOISE * noise, _ROUND_OFF * values[0])
    return math.sqrt(len(weights)) / 2 * left[:, clear] @ right[clear], right[clear].T
