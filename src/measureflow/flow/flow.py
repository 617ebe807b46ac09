"""A flow: an objective, a stepper and events, with a pure ``init`` and ``step``.

Every random draw folds a stream number and the step number into one root key. So a run gives the
same bits however it is cut into blocks, interrupted or resumed.
"""

import dataclasses
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, UInt32

from measureflow.core.compilation import jit
from measureflow.core.measure import Measure, Particles, require_measure, squared_norm
from measureflow.core.objective import Head, Objective, Scalar, as_objective
from measureflow.errors import InputError
from measureflow.flow.events import Event, Jump
from measureflow.flow.reaction import Weights, reacted, with_newborn
from measureflow.flow.sharding import automatic, laid_out, require_even_split
from measureflow.flow.steppers import Memory, Position, StepContext, Stepper
from measureflow.flow.triggers import Trigger, TriggerContext


class Stream(IntEnum):
    """Independent sources of randomness. Event ``i`` draws from ``EVENTS + i``."""

    START = 0
    HEAD = 1
    BATCH = 2
    STEPPER = 3
    EVENTS = 4


class Snapshot(NamedTuple):
    """A point that a run has visited."""

    step: Int[Array, ""]
    loss: Float[ArrayLike, ""]
    measure: Measure
    head: Head


class EventLog(NamedTuple):
    """What the triggers remember, an entry for each event."""

    previous_loss: Float[ArrayLike, " events"]
    last_fired: Int[ArrayLike, " events"]
    jumps: Int[ArrayLike, " events"]


class State(eqx.Module):
    """Everything that a run needs in order to go on. It is a pytree of arrays only.

    Read ``step``, ``time``, ``measure``, ``head``, the stepper's ``memory`` and ``best``. The other
    fields are the flow's own.
    """

    step: Int[Array, ""]
    clock: Float[Array, "2"]  # the time, and what its running sum has rounded away
    root_key: UInt32[Array, "2"]
    measure: Measure
    head: Head
    memory: Memory
    events: EventLog
    best: Snapshot

    @property
    def time(self) -> Float[Array, ""]:
        """The sum of the steps' durations."""
        return self.clock[..., 0]


def stream_key(root_key: UInt32[ArrayLike, "2"], stream: int, step: ArrayLike = 0) -> PRNGKeyArray:
    """The key of one stream at one step."""
    root = jax.random.wrap_key_data(jnp.asarray(root_key), impl="threefry2x32")
    return jax.random.fold_in(jax.random.fold_in(root, int(stream)), step)


def root_key_of(seed: int) -> UInt32[np.ndarray, "2"]:
    """The root key for a seed, the same in single and double precision."""
    return np.array([seed >> 32, seed & 0xFFFFFFFF], np.uint32)


class _Jittable:
    """A method that ``jax.jit`` takes once it is bound. Equinox's would hash the flow's arrays."""

    def __init__(self, method: Callable[..., State]) -> None:
        self.method = method

    def __get__(self, flow: Any, owner: type) -> Callable[..., State]:
        return self.method if flow is None else jax.tree_util.Partial(self.method, flow)


class Flow(eqx.Module):
    """The dynamics of a measure under ``objective``, which may be a plain function of a measure.

    ``constraint`` maps particles back to their domain after every step and every event. With
    ``mesh``, a one-axis ``jax.sharding.Mesh``, the particles are split over its devices.
    """

    objective: Objective
    stepper: Stepper
    events: tuple[Event, ...]
    constraint: Callable[[Particles], Particles] | None
    mesh: jax.sharding.Mesh | None = eqx.field(static=True)

    def __init__(
        self,
        objective: Objective | Callable[[Measure], Scalar],
        stepper: Stepper,
        *,
        events: Iterable[Event] = (),
        constraint: Callable[[Particles], Particles] | None = None,
        mesh: jax.sharding.Mesh | None = None,
    ) -> None:
        if not callable(objective) and not isinstance(objective, Objective):
            raise InputError(f"objective must be an Objective or a function; got {objective!r}.")
        if not isinstance(stepper, Stepper):
            raise InputError(f"stepper must be a Stepper, such as Adam(0.01); got {stepper!r}.")
        events = tuple(events) if isinstance(events, Iterable) else (events,)
        if not all(isinstance(e, Event) and isinstance(e.when, Trigger) for e in events):
            raise InputError(
                f"events must be a list of Events, each with a Trigger as `when`; got {events!r}."
            )
        objective = as_objective(objective)
        mesh = None if mesh is None else automatic(mesh)
        self.objective = objective if mesh is None else objective.on_mesh(mesh)
        self.mesh = mesh
        self.stepper = stepper
        self.events = events
        self.constraint = constraint

    @_Jittable
    def init(self, measure: Measure, key: PRNGKeyArray) -> State:
        """The state at step 0."""
        self.objective.validate(require_measure(measure))
        for event in self.events:
            event.validate(measure)
        if self.mesh is not None:
            require_even_split(measure, self.mesh)
        root_key = jax.random.key_data(key)
        measure = measure.moved_to(self._constrained(measure.particles))
        head = self.objective.init_head(measure, stream_key(root_key, Stream.HEAD))
        dtype, count = measure.weights.dtype, len(self.events)
        step = jnp.zeros((), jnp.int32)
        state = State(
            step=step,
            clock=jnp.zeros(2, dtype),
            root_key=root_key,
            measure=measure,
            head=head,
            memory=self.stepper.init(Position(measure.particles, head)),
            events=EventLog(
                jnp.zeros(count, dtype), jnp.zeros(count, jnp.int32), jnp.zeros(count, jnp.int32)
            ),
            best=Snapshot(step, jnp.asarray(jnp.inf, dtype), measure, head),
        )
        return self._laid_out(state)

    @_Jittable
    def step(self, state: State) -> State:
        """One step of the stepper, without events. It can be jitted and vmapped."""
        start, weights = Position(state.measure.particles, state.head), state.measure.weights
        batch = self.objective.sample(stream_key(state.root_key, Stream.BATCH, state.step))
        duration = self.stepper.duration(state.step)

        def loss(position: Position, weights: Weights) -> Scalar:
            measure = Measure(position.particles, weights)
            return require_scalar(self.objective.loss(measure, position.head, batch))

        key = stream_key(state.root_key, Stream.STEPPER, state.step)
        context = StepContext(
            lambda at: loss(at, state.measure.weights),
            weights,
            state.step,
            key,
            batch is not None,
            constraint=self.constraint,
        )
        if (rate := self.reaction_rate) is not None:
            value, (gradient, variation) = jax.value_and_grad(loss, (0, 1))(start, weights)
            context = dataclasses.replace(context, _known=(start, value, gradient))
            decay = jnp.asarray(getattr(self.stepper, "weight_decay", 0), weights.dtype)
            variation += decay * jax.vmap(squared_norm)(start.particles) / 2
            weights = reacted(weights, variation, duration * rate)
        stepped = self.stepper.move(start, state.memory, context)
        if not (isinstance(stepped, tuple | list) and isinstance(stepped[0], Position)):
            raise InputError(f"{type(self.stepper).__name__}.move must return (position, memory).")
        position, memory = stepped
        moved = dataclasses.replace(
            state,
            step=state.step + 1,
            clock=_compensated_sum(state.clock, duration),
            measure=Measure(self._constrained(position.particles), weights),
            head=position.head,
            memory=memory,
        )
        return self._laid_out(moved)

    @property
    def reaction_rate(self) -> Float[ArrayLike, ""] | None:
        """The stepper's, or None if the weights stay as they are."""
        return getattr(self.stepper, "reaction_rate", None)

    def react(self, state: State, loss: float) -> State:
        """Judge the triggers whose window ends here, and make their jumps. Runs on the host."""
        step = int(state.step)
        due = [i for i, event in enumerate(self.events) if step % event.when.window == 0]
        if not due:
            return state
        previous_loss, last_fired, count = (np.array(column) for column in state.events)
        safe_loss = self.objective.saddle_free_loss()
        for i in due:
            since = step - int(last_fired[i]) if count[i] else np.inf
            before = float(previous_loss[i])
            context = TriggerContext(loss, before, since, safe_loss, step, state.measure)
            previous_loss[i] = loss
            if step > 0 and self.events[i].when.fires(context):
                key = stream_key(state.root_key, Stream.EVENTS + i, step)
                jump = self.events[i].jump(self.objective, state.measure, state.head, key)
                if jump is not None:
                    culprit = f"{type(self.events[i]).__name__}.jump"
                    if not isinstance(jump, Jump):
                        raise InputError(f"{culprit} must return Jump(measure, reborn), or None.")
                    require_unchanged(culprit, state.measure, jump.measure)
                    state = self._land(state, jump)
                    last_fired[i], count[i] = step, count[i] + 1
        return dataclasses.replace(state, events=EventLog(previous_loss, last_fired, count))

    @jit
    def _land(self, state: State, jump: Jump) -> State:
        particles = self._constrained(jump.measure.particles)
        memory = self.stepper.after_jump(Position(particles, state.head), state.memory, jump.reborn)
        weights = jump.measure.weights
        if self.reaction_rate is not None:  # or a newborn could inherit a weight of nothing
            untouched = jnp.all(weights == state.measure.weights)
            weights = jnp.where(untouched, with_newborn(weights, jump.reborn), weights)
        measure = Measure(particles, weights)
        return self._laid_out(dataclasses.replace(state, measure=measure, memory=memory))

    def _laid_out(self, state: State) -> State:
        return state if self.mesh is None else laid_out(state, self.mesh, state.measure.size)

    def _constrained(self, particles: Particles) -> Particles:
        return particles if self.constraint is None else self.constraint(particles)


def require_scalar(value: Scalar) -> Scalar:
    """``value``, if it is the one real number that an objective must return."""
    shape = getattr(value, "shape", () if isinstance(value, float) else None)
    if shape != ():
        got = f"a {type(value).__name__}" if shape is None else f"an array of shape {shape}"
        raise InputError(
            f"An objective must return one number, but this one returned {got}. "
            "Integrate over the particles, for example with measure.expect(...)."
        )
    return value


def require_unchanged(culprit: str, before: Any, after: Any) -> None:
    """A run's compiled loop takes arrays of the same shapes at every step."""
    layouts = [(list(map(np.shape, x)), tree) for x, tree in map(jax.tree.flatten, (before, after))]
    if layouts[0] != layouts[1]:
        old, new = (jax.tree.map(np.shape, tree) for tree in (before, after))
        raise InputError(f"{culprit} must keep the shapes {old}; it gave {new}.")


def _compensated_sum(clock: Float[Array, "2"], duration: ArrayLike) -> Float[Array, "2"]:
    # Kahan's sum: a plain float32 one is 1% off after a million steps.
    addend = jnp.asarray(duration, clock.dtype) + clock[1]
    total = clock[0] + addend
    return jnp.stack([total, addend - (total - clock[0])])
