"""The three small matrices that every in-context risk is a function of."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from measureflow.core.objective import Scalar


class Moments(NamedTuple):
    """Second moments of the student's features h and the teacher's features g."""

    student: Float[Array, "features features"]  # E[h h^T], the paper's Sigma
    cross: Float[Array, "teacher_features features"]  # E[g h^T]
    teacher: Float[Array, "teacher_features teacher_features"]  # E[g g^T]

    @classmethod
    def of_sample(
        cls,
        student: Float[Array, "samples features"],
        teacher: Float[Array, "samples teacher_features"],
    ) -> "Moments":
        k = student.shape[1]
        both = jnp.concatenate([student, teacher], axis=1)
        gram = jnp.matmul(both.T, both, precision="highest") / len(both)
        return cls(gram[:k, :k], gram[k:, :k], gram[k:, k:])

    def regression(self) -> Float[Array, "teacher_features features"]:
        """The matrix B for which ``B h`` is nearest to g."""
        return jnp.linalg.solve(self.student, self.cross.T).T

    def risk(self, readout: Float[Array, "teacher_features features"]) -> Scalar:
        """``E|g - readout h|^2 / 2``."""
        with jax.default_matmul_precision("highest"):
            excess = jnp.sum(readout * (readout @ self.student - 2 * self.cross))
        return (jnp.trace(self.teacher) + excess) / 2

    def least_risk(self) -> Scalar:
        """The risk of the best readout: equation 2."""
        return (jnp.trace(self.teacher) - jnp.sum(self.regression() * self.cross)) / 2

    def alignment(self) -> Scalar:
        """The mean squared canonical correlation: 1 when g is a linear map of h."""
        inverse = jnp.linalg.pinv(self.teacher, hermitian=True)
        explained = jnp.trace(inverse @ self.regression() @ self.cross.T)
        return explained / jnp.round(jnp.trace(inverse @ self.teacher))
