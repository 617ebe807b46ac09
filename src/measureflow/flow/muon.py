"""Muon: Adam, except that a head's matrices step equally far along every singular direction."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from measureflow.flow.schedules import Schedule
from measureflow.flow.steppers import Adam, GradientDescent, Memory, Position

Matrices = Float[Array, "*stack rows columns"]

_QUINTIC, _ITERATIONS = (3.4445, -4.775, 2.0315), 5
_ADAMS_SIZE = 0.2  # the usual root mean square of Adam's direction (Liu et al., 2025)


class Muon(Adam):
    """Muon (Jordan et al., 2024), with the arguments of :class:`Adam` and its scale of step.

    Each array of the head with two axes or more is a stack of matrices, which step along their
    momentum with its singular values evened out. Particles and all other arrays take Adam's step.
    """

    descends = GradientDescent.descends

    def __init__(
        self,
        step_size: float,
        *,
        betas: Sequence[float] = (0.97, 0.999),
        schedule: Schedule | None = None,
        layer_rates: Mapping[str, float | Schedule] | None = None,
        weight_decay: float = 0.0,
        reaction_rate: float = 0.0,
        ascend: Sequence[str] = (),
    ) -> None:
        super().__init__(
            step_size,
            betas=betas,
            schedule=schedule,
            layer_rates=layer_rates,
            weight_decay=weight_decay,
            reaction_rate=reaction_rate,
            ascend=ascend,
        )

    def direction(
        self, gradient: Position, memory: Memory, position: Position
    ) -> tuple[Position, Memory]:
        adams, memory = super().direction(gradient, memory, position)

        def of_array(adam: Array, mean: Array, slope: Array) -> Array:
            if adam.ndim < 2:
                return adam
            share = jnp.asarray(self.complements, mean.dtype)[0]
            ahead = mean + share * (slope - mean)  # Nesterov's momentum
            return _ADAMS_SIZE * math.sqrt(max(ahead.shape[-2:])) * orthogonalised(ahead)

        head = jax.tree.map(of_array, adams.head, memory.mu.head, gradient.head)
        return Position(adams.particles, head), memory


def orthogonalised(matrices: Matrices) -> Matrices:
    """The same singular vectors, with each value that is not tiny moved to between 0.68 and 1.2."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalised(matrices.mT).mT
    (a, b, c), axes = _QUINTIC, (-2, -1)
    x = matrices / (jnp.linalg.norm(matrices, axis=axes, keepdims=True) + 1e-8)

    def newton_schulz(_: Array, x: Matrices) -> Matrices:
        gram = x @ x.mT
        return a * x + (b * gram + c * gram @ gram) @ x

    return jax.lax.fori_loop(0, _ITERATIONS, newton_schulz, x)
