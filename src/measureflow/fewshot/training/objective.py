"""What pretraining minimises: the loss of small episodes, each some rows of one task.

All trained numbers are one vector, since XLA compiles some kernels for every array that Adam moves.
The network runs in single precision and the covariances in double, so it needs ``jax.enable_x64``.
"""

import math
from types import ModuleType
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from measureflow.core.measure import Measure
from measureflow.core.objective import Objective, Scalar
from measureflow.fewshot.model.families import Family
from measureflow.fewshot.model.prior import (
    NUM_FEATURES,
    NUM_OUTPUTS,
    Affine,
    Kernel,
    TaskPrior,
    TwoLayers,
)
from measureflow.fewshot.model.readouts import Attention
from measureflow.fewshot.training import likelihood, variational
from measureflow.tables.encoding import Basis

WIDTH = 32
BATCH_ROWS = 192
SHIFTS = 2**15

# Adam moves every number at about one pace, and logarithms have further to go than weights.
_LOG_GAIN, _OUTER_GAIN = 5.0, 0.25
_FIRST_LOG_SPREAD, _LEAST_LOG_SPREAD = -5.0, -9.0

Vector = Float[Any, " numbers"]


class Parts(NamedTuple):
    """All that is trained."""

    prior: TaskPrior
    attention: Attention | None
    log_dispersion: Any = None  # of a count


def first_parts(
    plain: int, used: int, ramps: int, attention: bool, rng: np.random.Generator
) -> Parts:
    """A starting point, for ``plain`` inputs of which all but the first ``used`` are padding."""
    fan_in, normal = math.sqrt(max(used, 1)), rng.standard_normal
    inner, linear = np.zeros((plain + ramps, WIDTH)), np.zeros((plain, 3 + NUM_FEATURES))
    inner[:used], linear[:used, 3:] = (
        normal((used, WIDTH)) / fan_in,
        0.02 * normal((used, NUM_FEATURES)),
    )
    prior = TaskPrior(
        network=TwoLayers(Affine(inner, normal(WIDTH)), 0.1 * normal((WIDTH, NUM_OUTPUTS))),
        linear=Affine(linear, np.append(np.zeros(3), 0.1 * normal(NUM_FEATURES))),
        log_offset=-1.0,
        kernel=Kernel(np.full(plain, -math.log(fan_in)), -1.5, -1.0, -0.5),
        log_noise=-1.0,
        log_freedom=2.5,
    )
    return Parts(prior, Attention(np.eye(NUM_FEATURES), np.zeros(3)) if attention else None)


class Layout(eqx.Module):
    """Where each array of some ``Parts`` lies in the vector. Matrices, being uncertain, come first.

    The vector ends with a log spread for each of their weights. An array's value is
    ``origin + gain * trained``, so that one compiled step serves priors with some parts off.
    """

    origin: Vector
    gain: Vector
    structure: Any = eqx.field(static=True)
    shapes: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    @classmethod
    def of(cls, start: Parts, off: dict[str, tuple[Any, float]]) -> tuple["Layout", Vector]:
        """The layout and the first vector. ``off`` holds entries of named arrays at a value."""
        named, structure = jax.tree.flatten_with_path(start)
        shapes = tuple(np.shape(array) for _, array in named)
        origins, gains, trained = [], [], []
        for path, array in sorted(named, key=lambda entry: np.ndim(entry[1]) != 2):
            name = jax.tree_util.keystr(path, simple=True, separator=".").removeprefix("prior.")
            is_log = "log_" in name
            factor = _LOG_GAIN if is_log else _OUTER_GAIN if name == "network.outer" else 1
            origin, gain = np.zeros(np.shape(array)), np.full(np.shape(array), float(factor))
            if name in off:
                entries, origin[entries] = off[name]
                gain[entries] = 0
            origins.append(origin.ravel())
            gains.append(gain.ravel())
            trained.append(np.ravel(array) / (factor if is_log else 1))
        layout = cls(
            np.concatenate(origins, dtype="f"), np.concatenate(gains, dtype="f"), structure, shapes
        )
        spreads = np.full(layout.uncertain, _FIRST_LOG_SPREAD / _LOG_GAIN)
        return layout, np.concatenate([*trained, spreads], dtype="f")

    @property
    def matrices(self) -> list[tuple[int, ...]]:
        return [shape for shape in self.shapes if len(shape) == 2]

    @property
    def uncertain(self) -> int:
        return sum(map(math.prod, self.matrices))

    def parts(self, means: Vector, xp: ModuleType = np) -> Parts:
        order = sorted(range(len(self.shapes)), key=lambda i: len(self.shapes[i]) != 2)
        arrays = _cut(self.origin + self.gain * means, [self.shapes[i] for i in order], xp)
        return jax.tree.unflatten(self.structure, [arrays[i] for i in np.argsort(order)])


class Batch(NamedTuple):
    rows: Int[Array, "episodes rows"]
    noise: Vector


class EpisodeLoss(Objective):
    """The readout's loss for each row, under uncertain weights, plus their weighted KL divergence.

    The measure is one particle, which is the vector.
    """

    basis: Basis
    table: Float[Array, "rows cells"]
    z: Float[Array, " rows"]
    episodes: Int[Array, "episodes rows"]
    noise: Vector  # standard normal, and longer by SHIFTS than the uncertain weights
    layout: Layout
    kl_weight: Float[np.ndarray, ""]  # for each nat
    family: str | None = eqx.field(static=True, default=None)

    def sample(self, key: PRNGKeyArray) -> Batch:
        # Windows on draws made beforehand, which are far cheaper to run and compile than new ones.
        first, second = jax.random.key_data(key)
        count = BATCH_ROWS // self.episodes.shape[1]
        return Batch(
            jax.lax.dynamic_slice_in_dim(
                self.episodes, first % (len(self.episodes) - count), count
            ),
            jax.lax.dynamic_slice_in_dim(self.noise, second % SHIFTS, self.layout.uncertain),
        )

    def loss(self, measure: Measure, head: None, batch: Batch) -> Scalar:
        layout = self.layout
        means, certain, spreads = jnp.split(
            measure.particles[0], [layout.uncertain, len(layout.gain)]
        )
        log_spreads = jnp.maximum(_LOG_GAIN * spreads, _LEAST_LOG_SPREAD)
        second_moments = means**2 + jnp.exp(2 * log_spreads)
        # The prior's variances are at their best, so the divergence is flat in them.
        matrices = _cut(jax.lax.stop_gradient(second_moments), layout.matrices, jnp)
        variances = jnp.concatenate([variational.prior_variances(m).ravel() for m in matrices])
        divergence = variational.divergence(second_moments, log_spreads, variances).sum()
        drawn = jnp.concatenate([means + jnp.exp(log_spreads) * batch.noise, certain])
        prior, attention, log_dispersion = layout.parts(drawn, jnp)
        episodes = self._described(prior, batch.rows)
        if self.family:
            family = Family(
                self.family,
                0.0 if log_dispersion is None else jnp.exp(log_dispersion.astype(float)),
            )
            y = jnp.take(self.z, batch.rows, mode="clip").astype(float)
            misfit = likelihood.family_loss(episodes, family, y)
        elif attention:
            misfit = likelihood.attention_loss(episodes, attention)
        else:
            misfit = likelihood.bayes_loss(episodes)
        return misfit.astype("f") + self.kl_weight * divergence

    def evaluate(self, measure: Measure, head: None) -> dict[str, Scalar]:
        """Nothing: held-out tasks are scored in NumPy, which saves compiling the model twice."""
        return {"loss": jnp.zeros((), "f")}

    def _described(
        self, prior: TaskPrior, episodes: Int[Array, "episodes rows"]
    ) -> likelihood.Described:
        present, places = episodes >= 0, jnp.maximum(episodes, 0)
        rows = prior.rows(self.basis.expand(jnp.take(self.table, places, 0, mode="clip"), jnp), jnp)
        residual = jnp.where(present, jnp.take(self.z, places, mode="clip") - rows.mean, 0)
        return likelihood.Described(prior, rows, residual.astype(float), present)


def _cut(vector: Vector, shapes: list[tuple[int, ...]], xp: ModuleType) -> list[Any]:
    pieces = xp.split(vector, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
