"""Jumps that take a measure off a saddle (Kim & Suzuki, Algorithm 1 and Appendix E.3)."""

import abc
import math
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from measureflow.core.arguments import Hyperparameter, hyperparameter, plain_number, whole_number
from measureflow.core.compilation import jit
from measureflow.core.measure import Measure, Prior, as_rows, particle_dimension, require_draws_like
from measureflow.core.objective import Head, Objective
from measureflow.flow.triggers import Plateau, Trigger
from measureflow.machine import require_memory


class Jump(NamedTuple):
    """The measure after an event, and which of its particles are new."""

    measure: Measure
    reborn: Bool[Array, " particles"]


class Event(eqx.Module):
    """Subclass this and define :meth:`jump`. History counts its jumps in the column ``name``."""

    name: ClassVar[str] = "event"
    when: Trigger

    @abc.abstractmethod
    def jump(
        self, objective: Objective, measure: Measure, head: Head, key: PRNGKeyArray
    ) -> Jump | None:
        """Called on the host, outside ``jit``. None declines to jump."""

    def validate(self, measure: Measure) -> None:
        """Raise ``InputError`` if the event cannot act on a measure of this shape."""


class BirthDeath(Event):
    """Replace ``floor(fraction * N)`` random particles, at least one, by draws from ``prior``."""

    name: ClassVar[str] = "birth_death"
    fraction: float
    prior: Prior

    def __init__(self, fraction: float, prior: Prior, *, when: Trigger | None = None) -> None:
        self.fraction = plain_number("fraction", fraction, above=0, at_most=1)
        self.prior = prior
        self.when = Plateau() if when is None else when

    def validate(self, measure: Measure) -> None:
        require_draws_like(measure, self.prior, "BirthDeath")

    @jit
    def jump(self, objective: Objective, measure: Measure, head: Head, key: PRNGKeyArray) -> Jump:
        death_key, birth_key = jax.random.split(key)
        # The nudge keeps 0.29 * 100 from rounding down to 28.
        count = max(1, math.floor(self.fraction * measure.size + 1e-9))
        dead = jax.random.choice(death_key, measure.size, (count,), replace=False)
        particles = jax.tree.map(
            lambda old, new: old.at[dead].set(new.astype(old.dtype)),
            measure.particles,
            self.prior(birth_key, count),
        )
        reborn = jnp.zeros(measure.size, bool).at[dead].set(True)
        return Jump(measure.moved_to(particles), reborn)


class Perturbation(Event):
    """Move every particle by ``size * xi(theta)``, for one draw of a Gaussian process ``xi``.

    The coordinates of ``xi`` are independent, with covariance
    ``exp(-|theta - theta'|^2 / (2 * length_scale^2))``. It is drawn in O(N) from ``modes`` random
    Fourier features (Rahimi & Recht, 2007). By default it waits 500 steps between jumps.
    """

    name: ClassVar[str] = "perturbation"
    size: Hyperparameter
    length_scale: Hyperparameter
    modes: int

    def __init__(
        self,
        size: float = 0.1,
        *,
        length_scale: float = 1.0,
        modes: int = 128,
        when: Trigger | None = None,
    ) -> None:
        self.size = hyperparameter("size", size, above=0)
        self.length_scale = hyperparameter("length_scale", length_scale, above=0)
        self.modes = whole_number("modes", modes)
        self.when = Plateau(wait=500) if when is None else when

    def validate(self, measure: Measure) -> None:
        dim = particle_dimension(measure)
        needed = 3 * self.modes * (measure.size + dim) * measure.weights.dtype.itemsize
        require_memory(needed, f"A perturbation with {self.modes:,} modes", "Lower modes.")

    def field(
        self, points: Float[Array, "particles dim"], key: PRNGKeyArray
    ) -> Float[Array, "particles dim"]:
        """One draw of the process at ``points``."""
        frequency_key, amplitude_key = jax.random.split(key)
        dim, dtype = points.shape[1], points.dtype
        frequencies = jax.random.normal(frequency_key, (dim, self.modes), dtype)
        on_cos, on_sin = jax.random.normal(amplitude_key, (2, self.modes, dim), dtype)
        phases = jnp.dot(points, frequencies, precision="highest") / jnp.asarray(
            self.length_scale, dtype
        )
        return (jnp.cos(phases) @ on_cos + jnp.sin(phases) @ on_sin) / math.sqrt(self.modes)

    @jit
    def jump(self, objective: Objective, measure: Measure, head: Head, key: PRNGKeyArray) -> Jump:
        points, unflatten = as_rows(measure.particles)
        moved = points + jnp.asarray(self.size, points.dtype) * self.field(points, key)
        return Jump(measure.moved_to(unflatten(moved)), jnp.zeros(measure.size, bool))
