"""Stein variational gradient descent (Liu & Wang, 2016)."""

from collections.abc import Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from measureflow.core.arguments import Hyperparameter, hyperparameter
from measureflow.core.measure import Measure, Particles, as_rows
from measureflow.flow.entropy import thermal_columns
from measureflow.flow.schedules import Schedule
from measureflow.flow.steppers import GradientDescent, Memory, Position, StepContext, ascending
from measureflow.landscape.kernels import Kernel, KernelLike, kernel_or_gaussian

_MOST_PAIRS = 2**13  # of which the median is taken


class SVGD(GradientDescent):
    """Particles share their gradients through a kernel, and repel each other. There is no noise.

    They settle where :class:`Langevin` does, at a density proportional to
    ``exp(-potential / temperature)``. The kernel is Gaussian, and by default its bandwidth follows
    the median rule at every step. ``kernel`` names another. The head follows its own gradient.
    """

    temperature: Hyperparameter
    kernel: Kernel
    follows_median: bool = eqx.field(static=True)

    def __init__(
        self,
        step_size: float,
        temperature: float = 1.0,
        bandwidth: float | None = None,
        *,
        kernel: KernelLike | None = None,
        schedule: Schedule | None = None,
        layer_rates: Mapping[str, float | Schedule] | None = None,
        weight_decay: float = 0.0,
        ascend: Sequence[str] = (),
    ) -> None:
        super().__init__(
            step_size,
            schedule=schedule,
            layer_rates=layer_rates,
            weight_decay=weight_decay,
            ascend=ascend,
        )
        self.temperature = hyperparameter("temperature", temperature, at_least=0)
        self.kernel = kernel_or_gaussian(kernel, bandwidth)
        self.kernel.require_definite("SVGD", "positive")
        self.follows_median = kernel is None and bandwidth is None

    def init(self, position: Position) -> Memory:
        self.require_fit(position.particles)
        return super().init(position)

    def require_fit(self, particles: Particles) -> None:
        self.kernel.require_definite("SVGD", "positive", particles)

    def columns(self, measure: Measure, loss: float) -> dict[str, float]:
        return thermal_columns(self, float(self.temperature), measure, loss)

    def move(
        self, position: Position, memory: Memory, context: StepContext
    ) -> tuple[Position, Memory]:
        gradient = ascending(self.ascend, context.gradient(position))
        measure = Measure(position.particles, context.weights)
        field = jax.tree.map(
            lambda g, x: g + jnp.asarray(self.weight_decay, x.dtype) * x,
            gradient.particles,
            position.particles,
        )
        kernel = self.kernel
        if self.follows_median:
            kernel = eqx.tree_at(lambda k: k.bandwidth, kernel, median_bandwidth(measure))
        direction = Position(kernel.stein(measure, field, self.temperature), gradient.head)
        rates = self.rates(position, context.step)
        return jax.tree.map(lambda x, rate, d: x - rate * d, position, rates, direction), memory


def median_bandwidth(measure: Measure) -> Float[Array, ""]:
    """The bandwidth at which the kernel is ``1 / (particles + 1)`` at the median distance.

    It is the lower median, over pairs at different points, each weighted by its weights' product.
    A large cloud gives a fixed sample of pairs.
    """
    points, count = as_rows(measure.particles)[0], measure.size
    if count * (count - 1) // 2 <= _MOST_PAIRS:
        first, second = np.triu_indices(count, 1)
    else:
        first, second = np.random.default_rng(0).integers(count, size=(2, _MOST_PAIRS))
    squares = jnp.sum((points[first] - points[second]) ** 2, axis=1)
    shares = jnp.where(squares > 0, measure.weights[first] * measure.weights[second], 0)
    median = _weighted_median(squares, shares)
    return jnp.sqrt(jnp.where(shares.sum() > 0, median, 1) / (2 * float(np.log(count + 1))))


def _weighted_median(values: Float[Array, " n"], weights: Float[Array, " n"]) -> Float[Array, ""]:
    """Found a bit at a time, since XLA sorts slowly. Numbers from 0 up sort as their bits."""
    size = 8 * values.dtype.itemsize
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(values), jnp.dtype(f"int{size}"))

    def refine(place: Array, found: Array) -> Array:
        tried = found | (jnp.ones_like(found) << (size - 2 - place).astype(found.dtype))
        below = jnp.sum(jnp.where(bits < tried, weights, 0))
        return jnp.where(2 * below < weights.sum(), tried, found)

    found = jax.lax.fori_loop(0, size - 1, refine, jnp.zeros((), bits.dtype))
    return jax.lax.bitcast_convert_type(found, values.dtype)
