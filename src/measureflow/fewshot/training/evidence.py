"""What the mixed model minimises: its marginal likelihood, with every coefficient integrated out.

The measure is one particle: the variances and the warp, each in standard deviations of its prior.
"""

from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from measureflow.core.measure import Measure
from measureflow.core.objective import Objective, Scalar
from measureflow.fewshot.model.prior import NOISE_FLOOR
from measureflow.fewshot.training.likelihood import inverse_and_log_determinant


class Variances(NamedTuple):
    log_shared: Float[Any, " terms"]
    log_own: Float[Any, " own"]
    tilt: Float[Any, " own"]  # how far each of a task's coefficients goes with its level
    log_amplitude: Float[Any, " own"]
    log_noise: Float[Any, " own"]
    log_knee: Float[Any, "1"]

    def loadings(self, xp: ModuleType = np) -> Float[Any, "own own"]:
        """From standard normal numbers to a task's coefficients."""
        eye = np.eye(len(self.tilt))
        return (eye + self.tilt[:, None] * eye[0]) * xp.exp(self.log_own)


class Hyperprior(NamedTuple):
    """The variances, end to end, are ``centre + spread @ particle``."""

    centre: Float[Any, " entries"]
    spread: Float[Any, "entries numbers"]

    def variances(self, particle: Any, own: int, xp: ModuleType = np) -> Variances:
        ends = len(self.centre) - 1 - own * np.array([4, 3, 2, 1, 0])
        return Variances(*xp.split(self.centre + self.spread @ particle, ends))


class Blocks(NamedTuple):
    """Rows in blocks of one length, each from one task. A long task has several."""

    shared: Float[Any, "blocks rows terms"]
    own: Float[Any, "blocks rows own"]
    present: Bool[Any, "blocks rows"]
    owner: Int[Any, " blocks"]
    slots: Float[Any, " tasks"]  # only its length counts


class Evidence(Objective):
    """``site_variance`` is 0 for a normal target. It is warped if ``least_knee`` is positive."""

    blocks: Blocks
    hyperprior: Hyperprior
    y: Float[Array, "blocks rows"]
    site_variance: Float[Array, "blocks rows"]
    least_knee: Float[Array, ""]

    def loss(self, measure: Measure, head: None, batch: None) -> Scalar:
        particle, (shared, own, present, owner, slots) = measure.particles[0], self.blocks
        variances = self.hyperprior.variances(particle, own.shape[-1], jnp)
        z, log_slopes = self._warped(variances.log_knee[0])
        noise = jnp.exp(2 * own @ variances.log_noise) + NOISE_FLOOR**2 + self.site_variance
        weight, both = present / noise, jnp.concatenate([shared, z[..., None]], -1)
        own = own @ variances.loadings(jnp) * jnp.exp(own @ variances.log_amplitude)[..., None]
        gram, cross = (
            jax.ops.segment_sum((own * weight[..., None]).mT @ columns, owner, len(slots))
            for columns in (own, both)
        )
        inverse, log_tasks = inverse_and_log_determinant(gram + np.eye(own.shape[-1]))
        sums = _summed(both * weight[..., None], both) - _summed(cross, inverse @ cross)
        # With the target as a last column, the misfit is one over the inverse's last entry.
        scales = jnp.append(jnp.exp(variances.log_shared), 1)
        system = sums * scales * scales[:, None] + np.eye(len(scales))
        inverse, log_shared = inverse_and_log_determinant(system[None])
        corner = inverse[0, -1, -1]
        deviance = 1 / corner - 1 + jnp.log(corner) + log_shared[0] + log_tasks.sum()
        deviance += jnp.sum(present * (jnp.log(noise) - 2 * log_slopes))
        return (deviance + particle @ particle) / 2

    def evaluate(self, measure: Measure, head: None) -> dict[str, Scalar]:
        """Nothing, which saves compiling the model twice."""
        return {"loss": jnp.zeros(())}

    def _warped(self, log_knee: Scalar) -> tuple[Array, Array]:
        """The standardised target, and the logarithms of its derivatives."""
        present, knee = self.blocks.present, self.least_knee + jnp.exp(log_knee)
        warped = jnp.arcsinh(self.y / knee)
        centre, spread = warped.mean(where=present), jnp.sqrt(warped.var(where=present) + 1e-30)
        log_slopes = -jnp.log(self.y**2 + knee**2) / 2 - jnp.log(spread)
        bent = self.least_knee > 0
        return jnp.where(bent, (warped - centre) / spread, self.y), jnp.where(bent, log_slopes, 0)


def _summed(left: Array, right: Array) -> Array:
    """Products of columns, summed over all leading axes."""
    return left.reshape(-1, left.shape[-1]).T @ right.reshape(-1, right.shape[-1])
