"""When an event fires.

Triggers are judged on the host, between compiled blocks of steps, and on the population loss:
batch noise cannot fire them, and a batch of runs does not pay for events that one run needs.
"""

import abc
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from measureflow.core.arguments import plain_number, whole_number
from measureflow.core.compilation import jit
from measureflow.core.measure import Measure, Prior, as_rows, require_draws_like
from measureflow.errors import InputError

_CENTRES, _MOST_SHELLS, _DRAWS_IN_A_SHELL = 64, 8, 256
_PARTICLES_IN_A_SHELL = 32  # so many that a sample of the prior leaves none nearly empty


class TriggerContext(NamedTuple):
    """What a trigger sees at the end of each of its windows.

    ``previous_loss`` is the loss one window ago, and ``steps_since_fired`` is infinite until the
    event's first jump. A flow always gives the ``step`` and the ``measure``.
    """

    loss: float
    previous_loss: float
    steps_since_fired: float
    saddle_free_loss: float | None
    step: int = 0
    measure: Measure | None = None

    @property
    def is_below_saddles(self) -> bool:
        return self.saddle_free_loss is not None and self.loss < self.saddle_free_loss

    def has_stalled(self, tolerance: float) -> bool:
        """Whether the loss fell by no more than this fraction in the window."""
        return self.previous_loss - self.loss <= tolerance * abs(self.previous_loss)


class Trigger(eqx.Module):
    """When an event happens. Subclass this and define :meth:`fires`.

    It is judged once every ``window`` steps, in plain Python.
    """

    window: int

    def __check_init__(self) -> None:
        whole_number("window", self.window)

    @abc.abstractmethod
    def fires(self, context: TriggerContext) -> bool:
        """Whether the event happens now."""


class Every(Trigger):
    """Fires once every ``window`` steps."""

    def __init__(self, window: int) -> None:
        self.window = whole_number("window", window)

    def fires(self, context: TriggerContext) -> bool:
        return True


class Plateau(Trigger):
    """Fires when the loss fell by no more than the fraction ``tolerance`` in ``window`` steps.

    It then waits more than ``wait`` steps before it fires again: the paper's tau. With ``rest`` it
    stays quiet at losses below all of the objective's saddles, where a jump only does harm;
    ``rest=False`` is the rule of Kim & Suzuki's Algorithm 1.
    """

    tolerance: float
    wait: int
    rest: bool

    def __init__(
        self, tolerance: float = 0.01, *, window: int = 100, wait: int = 0, rest: bool = True
    ) -> None:
        self.tolerance = plain_number("tolerance", tolerance, at_least=0, below=1)
        self.window = whole_number("window", window)
        self.wait = whole_number("wait", wait, at_least=0)
        self.rest = rest

    def fires(self, context: TriggerContext) -> bool:
        if self.rest and context.is_below_saddles:
            return False
        return context.has_stalled(self.tolerance) and context.steps_since_fired > self.wait


class AdaptivePlateau(Trigger):
    """A plateau whose tolerance and wait follow the loss (Kim & Suzuki, Appendix F.1).

    From ``reference_loss`` up they are as given. At a share s of it, the tolerance is s^3 times and
    the wait 1/s^2 times as great: Theorem 5.5 promises a gain of order L^4 in a time of order
    1/L^2. The first wait counts from step 0. It needs no knowledge of where the saddles lie.
    """

    reference_loss: float
    tolerance: float
    wait: int

    def __init__(
        self, reference_loss: float, tolerance: float = 0.01, *, window: int = 100, wait: int = 100
    ) -> None:
        self.reference_loss = plain_number("reference_loss", reference_loss, above=0)
        self.tolerance = plain_number("tolerance", tolerance, at_least=0, below=1)
        self.window = whole_number("window", window)
        self.wait = whole_number("wait", wait, at_least=0)

    def fires(self, context: TriggerContext) -> bool:
        share = min(1, abs(context.loss) / self.reference_loss)
        waited = min(context.steps_since_fired, context.step)
        return context.has_stalled(self.tolerance * share**3) and waited * share**2 >= self.wait


class DensityRatio(Trigger):
    """Fires when the measure's density, over that of ``prior``, is at most ``threshold`` somewhere.

    This is the rule of Kim & Suzuki's Section 5. The ratio is :meth:`least`. With ``rest`` it stays
    quiet at losses below all of the objective's saddles.
    """

    threshold: float
    prior: Prior
    rest: bool

    def __init__(
        self, threshold: float, prior: Prior, *, window: int = 100, rest: bool = True
    ) -> None:
        self.threshold = plain_number("threshold", threshold, at_least=0, below=1)
        if not callable(prior):
            raise InputError(f"prior must be a function of a key and a count; got {prior!r:.80}.")
        self.prior, self.window, self.rest = prior, whole_number("window", window), rest

    def fires(self, context: TriggerContext) -> bool:
        if self.rest and context.is_below_saddles:
            return False
        assert context.measure is not None
        return float(self.least(context.measure)) <= self.threshold

    @jit
    def least(self, measure: Measure) -> Float[Array, ""]:
        """The least ratio of the measure's mass to the prior's, over many regions.

        The regions are shells about some of the prior's draws, which share its mass equally. A
        region's ratio is a mean of the density's, so a hole smaller than a region can be missed.
        """
        require_draws_like(measure, self.prior, "DensityRatio")
        shells = min(max(measure.size // _PARTICLES_IN_A_SHELL, 2), _MOST_SHELLS)
        draws = as_rows(self.prior(jax.random.key(0), _CENTRES + shells * _DRAWS_IN_A_SHELL))[0]
        points, (centres, draws) = as_rows(measure.particles)[0], jnp.split(draws, [_CENTRES])

        def emptiest(centre: Array) -> Array:
            radii = jnp.sort(jnp.sum((draws - centre) ** 2, 1))
            edges = radii[_DRAWS_IN_A_SHELL::_DRAWS_IN_A_SHELL]
            # By the edges and not by the ranks, so that a prior with atoms gets its true shares.
            own = jnp.searchsorted(edges, jnp.sum((points - centre) ** 2, 1), side="right")
            prior = jnp.bincount(jnp.searchsorted(edges, radii, side="right"), length=shells)
            mass = jnp.bincount(own, measure.weights, length=shells)
            return jnp.where(prior > 0, mass * len(radii) / prior, jnp.inf).min()

        return jax.lax.map(emptiest, centres).min()
