"""The path from a measure to a rotated teacher (Kim & Suzuki, Theorem 3.3 and Appendix C.2).

Along ``(1 - s) mu + s R#teacher`` the features are ``(1 - s) h + s R g``, so the static risk there
is a function of the three moments at ``s = 0``. The formulas below hold for any teacher; for a
whitened one they are equations 4 and 5.
"""

import dataclasses

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from measureflow.icl.moments import Moments

Rotation = Float[np.ndarray, "features teacher_features"]

_CRITICAL = (
    1e-9  # below this share of its factors' size, a product is rounding and has no direction
)


@dataclasses.dataclass(frozen=True)
class Homotopy:
    """The path with this ``rotation``, from a measure with these ``moments``."""

    moments: Moments
    rotation: Rotation

    @classmethod
    def steepest(cls, moments: Moments) -> "Homotopy":
        """The path of least slope; at a critical point, that of Theorem 3.3(ii)."""
        moments = jax.tree.map(lambda moment: np.asarray(moment, float), moments)
        regression, residual = _regression(moments), _residual(moments)
        pull = residual @ regression
        size = np.linalg.norm(moments.teacher) * np.linalg.norm(regression)
        critical = np.linalg.norm(pull) <= _CRITICAL * size
        left, _, right = np.linalg.svd(regression if critical else pull, full_matrices=False)
        return cls(moments, right.T @ left.T)

    @property
    def slope(self) -> float:
        """The first derivative of the static risk at the start."""
        return float(
            -2 * np.trace(self.rotation @ _residual(self.moments) @ _regression(self.moments))
        )

    @property
    def curvature(self) -> float:
        """The second derivative of the static risk at the start."""
        (student, cross, teacher), b = self.moments, _regression(self.moments)
        mixed, rotated = self._blocks()
        # The risk is a minimum over B: take the curvature at a fixed B, less what B's move saves.
        fixed = np.trace(b @ (student - mixed + rotated) @ b.T)
        pull = teacher @ self.rotation.T - cross - b @ (mixed - 2 * student)
        return float(fixed - np.trace(pull @ np.linalg.solve(student, pull.T)))

    def loss(self, s: Float[ArrayLike, " points"]) -> Float[np.ndarray, " points"]:
        """The static risk at each of the shares ``s`` of teacher."""
        (student, cross, teacher), (mixed, rotated) = self.moments, self._blocks()
        s = np.asarray(s, float)[..., None, None]
        student = (1 - s) ** 2 * student + s * (1 - s) * mixed + s**2 * rotated
        cross = (1 - s) * cross + s * teacher @ self.rotation.T
        explained = np.sum(cross @ np.linalg.pinv(student, hermitian=True) * cross, axis=(-2, -1))
        return np.maximum(np.trace(teacher) - explained, 0) / 2

    def _blocks(self) -> tuple[np.ndarray, np.ndarray]:
        half = self.rotation @ np.asarray(self.moments.cross)
        return half + half.T, self.rotation @ np.asarray(self.moments.teacher) @ self.rotation.T


def _regression(moments: Moments) -> np.ndarray:
    return np.linalg.solve(moments.student, moments.cross.T).T


def _residual(moments: Moments) -> np.ndarray:
    """The paper's L_mu, whose trace is the static risk."""
    return (np.asarray(moments.teacher) - _regression(moments) @ np.asarray(moments.cross).T) / 2
