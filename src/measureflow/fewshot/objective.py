"""What pretraining minimises: the loss of small episodes, each some rows of one task.

The first layer's neurons are the measure's particles, and the rest of the prior is the head. The
network runs in single precision and the covariances in double, so it needs ``jax.enable_x64``.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from measureflow.core.measure import Measure
from measureflow.core.objective import Objective, Scalar
from measureflow.fewshot import prior
from measureflow.fewshot.encoding import Basis, Inputs
from measureflow.fewshot.prior import Parameters, Rows
from measureflow.networks.network import Network

WIDTH = 64
HIDDEN = 32
DEEP_WIDTH = 64
BATCH_ROWS = 384

_OUTER_GAIN = 16.0
_STRIDES = np.array([p for p in range(10_007, 12_000, 2) if all(p % q for q in range(3, 110, 2))])

# Adam moves every number at about one pace, and these have further to go than a weight.
_FAST = 5.0
_SCALARS = {
    "log_offset": -1.0,
    "log_amplitude": -1.5,
    "log_noise": -1.0,
    "roughness": -1.0,
    "log_rough_rate": -0.5,
    "log_freedom": 2.5,
}


class Episodes(NamedTuple):
    inputs: Inputs
    z: Float[Array, "episodes rows"]
    present: Bool[Array, "episodes rows"]


class Pool(NamedTuple):
    """Tasks to draw from, each listed as often as it should be drawn; then padding."""

    starts: Int[Array, " tickets"]
    sizes: Int[Array, " tickets"]
    count: Int[Array, ""]


class Settings(NamedTuple):
    """Arrays, so that every recipe shares one compiled step. A gain of 0 turns a part off."""

    network: Scalar
    ramps: Scalar
    deep: Scalar
    sparsity: Scalar
    decay: Scalar
    inputs: Scalar  # how many plain inputs are not padding


class EpisodeLoss(Objective):
    """Minus the log marginal likelihood for each row; or the attention readout's error."""

    basis: Basis
    table: Float[Array, "rows cells"]
    z: Float[Array, " rows"]
    training: Pool
    held_out: Pool
    settings: Settings
    episode_rows: int = eqx.field(static=True)
    attention: bool = eqx.field(static=True)

    def draw_neurons(self, rng: np.random.Generator, inputs: int) -> dict[str, np.ndarray]:
        """A starting cloud, for a basis whose first ``inputs`` plain inputs are not padding."""
        plain, ramps = len(self.basis.source), len(self.basis.ramp_source)
        w = np.zeros((WIDTH, plain + ramps))
        w[:, :inputs] = rng.normal(size=(WIDTH, inputs)) / np.sqrt(max(inputs, 1))
        a, b = 0.1 * rng.normal(size=(WIDTH, HIDDEN)), rng.normal(size=WIDTH)
        return {"a": a.astype("f"), "w": w.astype("f"), "b": b.astype("f")}

    def init_head(self, measure: Measure, key: PRNGKeyArray) -> Parameters:
        plain, k = len(self.basis.source), prior.NUM_FEATURES
        # One draw, cut in pieces: each further call would add to the time spent compiling.
        noise = jax.random.normal(key, (plain + 1 + HIDDEN + prior.NUM_OUTPUTS, DEEP_WIDTH), "f")
        affine, deep_in, deep_out = jnp.split(noise, [plain + 1, plain + 1 + HIDDEN])
        affine = jnp.pad(affine[:, :k], ((0, 0), (3, 0)))
        each = jnp.full(plain, -jnp.log(jnp.maximum(self.settings.inputs, 1)) / 2)
        head = {name: value / _FAST for name, value in _SCALARS.items()} | {
            "linear": 0.02 * affine[1:],
            "bias": 0.1 * affine[0],
            "log_slopes": (each - 1.5) / _FAST,
            "log_rates": each / _FAST,
            "deep_in": deep_in / np.sqrt(HIDDEN),
            "deep_bias": np.zeros(DEEP_WIDTH),
            "deep_out": 0.05 * deep_out.T,
        }
        if self.attention:
            head |= {"attention": np.eye(k), "log_attention_error": np.zeros(3)}
        return {name: jnp.asarray(value, "f") for name, value in head.items()}

    def parameters(self, head: Parameters) -> Parameters:
        """The head in the prior's own units."""
        gains = {name: _FAST for name in head if name.startswith(("log_", "rough"))}
        gains["deep_out"] = self.settings.deep * 0.25
        return {name: value * gains.get(name, 1.0) for name, value in head.items()}

    def exported(self, measure: Measure, head: Parameters, basis: Basis) -> Parameters:
        """NumPy parameters for the unpadded ``basis``, without the parts that are off."""
        neurons = {name: np.asarray(value, float) for name, value in measure.particles.items()}
        p = self.parameters({name: np.asarray(value, float) for name, value in head.items()})
        plain, padded = len(basis.source), len(self.basis.source)
        p |= {name: p[name][:plain] for name in ("linear", "log_slopes", "log_rates")}
        if not self.settings.deep:
            p = {name: value for name, value in p.items() if not name.startswith("deep")}
        if self.settings.network:
            a = neurons["a"] * np.asarray(measure.weights)[:, None] * _OUTER_GAIN
            p["a"] = a if self.settings.deep else a[:, : prior.NUM_OUTPUTS]
            p |= {"w": neurons["w"][:, :plain], "b": neurons["b"]}
        if self.settings.ramps:
            ramps = neurons["w"][:, padded : padded + len(basis.ramp_source)]
            p["w_ramps"] = ramps * self.settings.ramps
        return {name: np.asarray(value, float) for name, value in p.items()}

    def sample(self, key: PRNGKeyArray) -> Episodes:
        return self._draw(self.training, key, BATCH_ROWS // self.episode_rows)

    def evaluation_batch(self) -> Episodes:
        return self._draw(self.held_out, jax.random.key(0), 8 * BATCH_ROWS // self.episode_rows)

    def _draw(self, pool: Pool, key: PRNGKeyArray, count: int) -> Episodes:
        first, offset, stride = jax.random.bits(key, (3, count, 1), jnp.uint32).astype(int)
        ticket = (first[0] + jnp.arange(count)[:, None]) % pool.count
        start, size, place = pool.starts[ticket], pool.sizes[ticket], jnp.arange(self.episode_rows)
        # Prime strides through shuffled rows draw without replacement, at no cost in task size.
        rows = start + (offset + place * jnp.asarray(_STRIDES)[stride % len(_STRIDES)]) % size
        return Episodes(self.basis.expand(self.table[rows], jnp), self.z[rows], place < size)

    def loss(self, measure: Measure, head: Parameters, batch: Episodes) -> Scalar:
        return self._misfit(measure, head, batch) + self._penalty(measure, head)

    def evaluate(self, measure: Measure, head: Parameters) -> dict[str, Scalar]:
        return {"loss": self._misfit(measure, head, self.evaluation_batch())}

    def _misfit(self, measure: Measure, head: Parameters, batch: Episodes) -> Scalar:
        parameters, shape = self.parameters(head), batch.z.shape
        inputs = Inputs(*(part.reshape(batch.z.size, -1) for part in batch.inputs))
        x = jnp.concatenate([inputs.plain, inputs.ramps * self.settings.ramps], -1)
        hidden = Network("tanh")(measure, x) * (_OUTER_GAIN * self.settings.network)
        flat = prior.describe(parameters, inputs, hidden, jnp)
        rows = Rows(*(part.reshape(shape + part.shape[1:]).astype(float) for part in flat))
        readout = attention_loss if self.attention else marginal_loss
        residual = jnp.where(batch.present, batch.z - rows.mean, 0)
        total = readout(parameters, rows, residual, batch.present)
        return (total / batch.present.sum()).astype(measure.weights.dtype)

    def _penalty(self, measure: Measure, head: Parameters) -> Scalar:
        """A group lasso that drops whole inputs, and weight decay."""
        neurons = measure.particles
        reach = measure.weights @ neurons["w"] ** 2
        linear = head["linear"]
        groups = jnp.concatenate([reach, jnp.sum(linear[:, 1:] ** 2, 1)])
        outer = measure.weights @ jnp.sum(neurons["a"] ** 2, 1)
        deep = jnp.sum(head["deep_in"] ** 2) + jnp.sum(head["deep_out"] ** 2)
        squares = outer + deep / 4 + jnp.sum(linear[:, 0] ** 2)
        sparse = jnp.sqrt(groups + 1e-6).sum()
        return self.settings.sparsity * sparse + self.settings.decay * squares


def marginal_loss(
    parameters: Parameters,
    rows: Rows,
    residual: Float[Array, "episodes rows"],
    present: Bool[Array, "episodes rows"],
) -> Scalar:
    """Minus the log density of the episodes under the Student-t process."""
    pairs = present[:, :, None] & present[:, None, :]
    diagonal = jnp.where(present, rows.noise, 1)[:, :, None] * jnp.eye(present.shape[1])
    matrix = jnp.where(pairs, prior.covariance(parameters, rows, rows, jnp), 0) + diagonal
    distance, log_determinant = _distance_and_log_determinant(matrix, residual)
    count, freedom = present.sum(1), prior.degrees_of_freedom(parameters, jnp).astype(float)
    constant = gammaln(freedom / 2) - gammaln((freedom + count) / 2)
    volume = log_determinant + count * jnp.log((freedom - 2) * jnp.pi)
    return jnp.sum(
        constant + (volume + (freedom + count) * jnp.log1p(distance / (freedom - 2))) / 2
    )


@jax.custom_jvp
def _distance_and_log_determinant(matrix: Array, residual: Array) -> tuple[Array, Array]:
    return _factorise(matrix, residual)[0]


@_distance_and_log_determinant.defjvp
def _derivative(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    # One inverse gives both derivatives, at a fraction of the cost of going through Cholesky.
    values, whitener, white = _factorise(*primals)
    (d_matrix, d_residual), solved = tangents, jnp.sum(whitener * white[:, :, None], 1)
    outer = solved[:, :, None] * solved[:, None, :]
    d_distance = 2 * jnp.sum(solved * d_residual, 1) - jnp.sum(outer * d_matrix, (1, 2))
    return values, (d_distance, jnp.sum(whitener.mT @ whitener * d_matrix, (1, 2)))


def _factorise(matrix: Array, residual: Array) -> tuple[tuple[Array, Array], Array, Array]:
    factor = jnp.linalg.cholesky(matrix, symmetrize_input=False)
    identity = jnp.broadcast_to(jnp.eye(matrix.shape[-1]), matrix.shape)
    whitener = solve_triangular(factor, identity, lower=True)
    white = jnp.sum(whitener * residual[:, None, :], 2)
    log_determinant = 2 * jnp.log(jnp.diagonal(factor, axis1=1, axis2=2)).sum(1)
    return (jnp.sum(white**2, 1), log_determinant), whitener, white


def attention_loss(
    parameters: Parameters,
    rows: Rows,
    residual: Float[Array, "episodes rows"],
    present: Bool[Array, "episodes rows"],
) -> Scalar:
    """Causal linear attention: each row is predicted from those before it, with a normal error."""
    features, count = rows.features[..., : prior.NUM_FEATURES], jnp.arange(present.shape[1])
    terms = features * residual[..., None]
    summary = (jnp.cumsum(terms, 1) - terms) / jnp.maximum(count, 1)[:, None]
    error = residual - jnp.sum(features @ parameters["attention"] * summary, -1)
    variance = prior.attention_variance(parameters, count, jnp)
    return jnp.sum(present * (error**2 / variance + jnp.log(2 * jnp.pi * variance))) / 2
