"""How particles move.

Steppers work in mean-field time: a particle follows the gradient of the first variation, which is
the autodiff gradient divided by the particle's weight. So one step size serves every width.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from measureflow.core.arguments import Hyperparameter, hyperparameter, hyperparameters, unless_zero
from measureflow.core.measure import Measure, Particles, per_particle
from measureflow.core.objective import Head, Scalar
from measureflow.core.part import Part
from measureflow.errors import InputError
from measureflow.flow.schedules import Schedule, Step, as_schedule

HEAD = "head"
Memory: TypeAlias = PyTree[Array]
"""What a stepper carries from one step to the next."""


class Position(NamedTuple):
    """Everything that a stepper moves."""

    particles: Particles
    head: Head


@dataclasses.dataclass(frozen=True)
class StepContext:
    """What a stepper is told about one step.

    ``loss`` is the loss at any position, on this step's batch. ``key`` is new at every step, and
    ``sampled`` says whether the next step sees another batch. The flow applies ``constraint``
    after the step, so only a stepper that searches needs it.
    """

    loss: Callable[[Position], Scalar]
    weights: Float[Array, " particles"]
    step: Step
    key: PRNGKeyArray
    sampled: bool
    _known: tuple[Position, Scalar, Position] | None = None  # a backward pass already made
    constraint: Callable[[Particles], Particles] | None = None

    def value_and_gradient(self, position: Position) -> tuple[Scalar, Position]:
        """The loss, and its gradient: in L2(mu) for the particles, and as usual for the head."""
        if self._known is not None and position is self._known[0]:
            _, value, (particles, head) = self._known
        else:
            value, (particles, head) = jax.value_and_grad(self.loss)(position)
        particles = jax.tree.map(lambda g: g / per_particle(self.weights, g), particles)
        return value, Position(particles, head)

    def gradient(self, position: Position) -> Position:
        """The second of :meth:`value_and_gradient`."""
        return self.value_and_gradient(position)[1]


class Stepper(Part):
    """How a flow moves. Subclass this and define :meth:`move`, in code that JAX can trace.

    The flow reads two fields, if a stepper has them. With ``reaction_rate`` it also moves the
    weights, and ``weight_decay`` counts as part of what is minimised.
    """

    shortcuts: ClassVar[dict[str, tuple[str, ...]]] = {"move": ("descends", "columns")}

    @property
    def descends(self) -> bool:
        """Whether small steps only lower what is minimised, so that a great rise is a blow-up."""
        return False

    def init(self, position: Position) -> Memory:
        """The memory before the first step."""
        return None

    def require_fit(self, particles: Particles) -> None:
        """Raise ``InputError`` if a run cannot start here. Unlike :meth:`init`, it sees values."""

    @abc.abstractmethod
    def move(
        self, position: Position, memory: Memory, context: StepContext
    ) -> tuple[Position, Memory]:
        """Take one step. The position and the memory must keep their shapes and dtypes."""

    def duration(self, step: Step) -> Float[ArrayLike, ""]:
        """The time that this step covers."""
        return 1.0

    def columns(self, measure: Measure, loss: float) -> dict[str, float]:
        """Columns of history that suit these dynamics, if no constraint binds the particles."""
        return {}

    def after_jump(
        self, position: Position, memory: Memory, reborn: Bool[Array, " particles"]
    ) -> Memory:
        """The memory once an event has moved the particles and replaced those in ``reborn``."""
        return self.init(position)


def layer_names(ascend: Sequence[str]) -> tuple[str, ...]:
    if not isinstance(ascend, list | tuple | set) or not all(isinstance(n, str) for n in ascend):
        raise InputError(f'ascend must be a list of layers, such as ["y"]; got {ascend!r}.')
    return tuple(sorted(set(ascend)))


def require_layers(argument: str, names: Iterable[str], position: Position) -> None:
    layers = list(position.particles) if isinstance(position.particles, dict) else []
    layers += [] if position.head is None else [HEAD]
    if unknown := sorted(set(names) - set(layers)):
        raise InputError(
            f"{argument} names {unknown}, but the layers here are {layers}. Particles have "
            'layers if they are a dictionary, such as {"x": positions}.'
        )


def ascending(layers: Sequence[str], gradient: Position) -> Position:
    """``gradient``, with its sign turned in ``layers``."""

    def of_layer(name: str, layer: PyTree[Array]) -> PyTree[Array]:
        return jax.tree.map(jnp.negative, layer) if name in layers else layer

    particles, head = gradient
    if layers and isinstance(particles, dict):
        particles = {name: of_layer(name, layer) for name, layer in particles.items()}
    return Position(particles, of_layer(HEAD, head))


class GradientDescent(Stepper):
    """``theta -= step_size * (gradient + weight_decay * theta)``; SGD if the objective samples.

    ``schedule`` scales every rate. ``layer_rates`` gives a further factor, or schedule, for named
    layers: the keys of a dict of particles, and ``"head"``. Weight decay acts on particles only.
    With ``reaction_rate``, a step also multiplies the weights by
    ``exp(-step_size * reaction_rate * first variation)``: the Wasserstein-Fisher-Rao flow.
    The layers in ``ascend`` climb the loss, for min-max problems; weight decay still shrinks them.
    """

    shortcuts: ClassVar[dict[str, tuple[str, ...]]] = {"direction": ("descends",)}
    step_size: Hyperparameter
    schedule: Schedule
    layer_rates: dict[str, Schedule]
    weight_decay: Hyperparameter
    reaction_rate: Hyperparameter | None  # None for 0, which then compiles no reaction
    ascend: tuple[str, ...]

    def __init__(
        self,
        step_size: float,
        *,
        schedule: Schedule | None = None,
        layer_rates: Mapping[str, float | Schedule] | None = None,
        weight_decay: float = 0.0,
        reaction_rate: float = 0.0,
        ascend: Sequence[str] = (),
    ) -> None:
        self.step_size = hyperparameter("step_size", step_size, above=0)
        self.schedule = as_schedule("schedule", 1.0 if schedule is None else schedule)
        self.layer_rates = {
            layer: as_schedule(f"layer_rates[{layer!r}]", rate)
            for layer, rate in (layer_rates or {}).items()
        }
        self.weight_decay = hyperparameter("weight_decay", weight_decay, at_least=0)
        self.reaction_rate = unless_zero(hyperparameter("reaction_rate", reaction_rate, at_least=0))
        self.ascend = layer_names(ascend)
        if self.ascend and self.reaction_rate is not None:
            raise InputError(
                "ascend and reaction_rate cannot go together: a particle has one weight, which "
                "would have to follow both players."
            )

    @property
    def descends(self) -> bool:
        return not self.ascend

    def init(self, position: Position) -> Memory:
        require_layers("layer_rates", self.layer_rates, position)
        require_layers("ascend", self.ascend, position)
        return None

    def duration(self, step: Step) -> Float[ArrayLike, ""]:
        return self.step_size * self.schedule(step)

    def direction(
        self, gradient: Position, memory: Memory, position: Position
    ) -> tuple[Position, Memory]:
        """Turn the gradient into the direction to step against."""
        return gradient, memory

    def rates(self, position: Position, step: Step) -> Position:
        """This step's rate for each array of ``position``, in that array's precision."""

        def of_layer(name: str | None, layer: PyTree[Array]) -> PyTree[Array]:
            factor = self.layer_rates[name](step) if name in self.layer_rates else 1.0
            return jax.tree.map(lambda x: jnp.asarray(self.duration(step) * factor, x.dtype), layer)

        particles, head = position
        if isinstance(particles, dict):
            by_layer = {name: of_layer(name, layer) for name, layer in particles.items()}
            return Position(by_layer, of_layer(HEAD, head))
        return Position(of_layer(None, particles), of_layer(HEAD, head))

    def move(
        self, position: Position, memory: Memory, context: StepContext
    ) -> tuple[Position, Memory]:
        gradient = ascending(self.ascend, context.gradient(position))
        direction, memory = self.direction(gradient, memory, position)
        decayed = jax.tree.map(
            lambda d, x: d + jnp.asarray(self.weight_decay, x.dtype) * x,
            direction.particles,
            position.particles,
        )
        moved = jax.tree.map(
            lambda x, rate, d: x - rate * d,
            position,
            self.rates(position, context.step),
            Position(decayed, direction.head),
        )
        return moved, memory


class Adam(GradientDescent):
    """Adam (Kingma & Ba, 2015), with the arguments of :class:`GradientDescent`.

    ``betas`` are the decay rates of the two moments. Weight decay is decoupled, as in AdamW.
    """

    complements: Float[np.ndarray | Array, "2"]  # 1 - betas, which float32 holds far better
    descends = GradientDescent.descends

    def __init__(
        self,
        step_size: float,
        *,
        betas: Sequence[float] = (0.9, 0.999),
        schedule: Schedule | None = None,
        layer_rates: Mapping[str, float | Schedule] | None = None,
        weight_decay: float = 0.0,
        reaction_rate: float = 0.0,
        ascend: Sequence[str] = (),
    ) -> None:
        super().__init__(
            step_size,
            schedule=schedule,
            layer_rates=layer_rates,
            weight_decay=weight_decay,
            reaction_rate=reaction_rate,
            ascend=ascend,
        )
        if not (np.iterable(betas) and len(betas) == 2):
            raise InputError(f"betas must be two numbers, such as (0.9, 0.999); got {betas!r}.")
        self.complements = 1 - hyperparameters("betas", betas, at_least=0, below=1)

    def init(self, position: Position) -> Memory:
        super().init(position)
        return optax.scale_by_adam().init(position)

    def direction(
        self, gradient: Position, memory: Memory, position: Position
    ) -> tuple[Position, Memory]:
        count = optax.safe_increment(memory.count)

        def averaged(moment: Position, power: int) -> tuple[Position, Position]:
            """The running mean of a power of the gradient, and that mean without its bias."""
            share = jnp.asarray(self.complements)[power - 1]
            total = -jnp.expm1(count * jnp.log1p(-share))
            moment = jax.tree.map(
                lambda m, g: m + share.astype(m.dtype) * (g**power - m), moment, gradient
            )
            return moment, jax.tree.map(lambda m: m / total.astype(m.dtype), moment)

        (mu, mean), (nu, square) = averaged(memory.mu, 1), averaged(memory.nu, 2)
        direction = jax.tree.map(lambda m, s: m / (jnp.sqrt(s) + 1e-8), mean, square)
        return direction, memory._replace(count=count, mu=mu, nu=nu)

    def after_jump(
        self, position: Position, memory: Memory, reborn: Bool[Array, " particles"]
    ) -> Memory:
        # A second moment of zero would make a newborn's first steps huge.
        def survivors_mean(moment: Array) -> Array:
            born = per_particle(reborn, moment)
            mean = jnp.where(born, 0, moment).sum(0) / jnp.maximum(jnp.sum(~reborn), 1)
            return jnp.where(born, mean.astype(moment.dtype), moment)

        first = jax.tree.map(
            lambda m: jnp.where(per_particle(reborn, m), 0, m), memory.mu.particles
        )
        second = jax.tree.map(survivors_mean, memory.nu.particles)
        return memory._replace(
            mu=Position(first, memory.mu.head), nu=Position(second, memory.nu.head)
        )
