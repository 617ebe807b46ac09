"""Contract tests for what moves a measure. Each raises ``AssertionError`` with the cause."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from measureflow.core.compilation import jit, reusing
from measureflow.core.measure import Measure, Particles, squared_norm
from measureflow.core.objective import Head, Objective, Scalar, as_objective
from measureflow.flow.driver import advance, initial_state
from measureflow.flow.events import Event, Jump
from measureflow.flow.flow import Flow, State
from measureflow.flow.steppers import Position, Stepper
from measureflow.flow.triggers import Trigger, TriggerContext
from measureflow.testing.parts import require

_STEPS, _COPIES = 5, 16


def check_stepper(stepper: Stepper, measure: Measure | None = None, *, head: Head = None) -> None:
    """A stepper keeps a sound state, heads downhill, and goes as fast at every width.

    Pass ``measure`` and ``head`` if it needs particles of some shape, such as named layers.
    """
    measure = _cloud() if measure is None else measure
    check_state(Flow(_Bowl(np.float32(1), head), stepper), measure)
    durations = np.array([stepper.duration(jnp.int32(step)) for step in range(_STEPS)])
    require(durations.ndim == 1 and (durations >= 0).all(), "cover a time of at least 0 in a step")

    def drift(measure: Measure) -> float:
        """Towards the bowl's centre. Both runs draw the same noise, which therefore cancels."""
        ends = []
        for centre in np.array([1, -1], np.float32):
            flow = Flow(_Bowl(centre, head), stepper)
            end = advance(flow, initial_state(flow, measure, None, 0), np.asarray(_STEPS, np.int32))
            ends.append(sum(np.mean(leaf) for leaf in _arrays(end.measure.particles)))
        return float(ends[0] - ends[1])

    with reusing({}):
        narrow = drift(measure)
        require(narrow > 0, "move the particles downhill")
        copies = jax.tree.map(lambda x: np.repeat(x, _COPIES, axis=0), measure)
        wide = drift(Measure(copies.particles, copies.weights / _COPIES))
    require(
        1 / 2 < wide / narrow < 2,
        f"go as fast at every width, as context.gradient does: with {_COPIES} times the particles, "
        f"it went {wide / narrow:.2g} times as far",
    )


def check_state(flow: Flow, measure: Measure) -> None:
    """A flow's state is arrays of fixed shapes, and holds all that the next step depends on.

    That is what lets a run be compiled, batched in a sweep, saved and resumed.
    """
    start = eqx.filter_eval_shape(flow.init, measure, jax.random.key(0))
    require(
        all(isinstance(getattr(leaf, "dtype", None), np.dtype) for leaf in jax.tree.leaves(start)),
        "keep only arrays of numbers in the memory and the head; for a key, use context.key",
    )
    state = initial_state(flow, measure, None, 0)
    with _traceable():
        after = eqx.filter_eval_shape(flow.step, state)
        position = Position(state.measure.particles, state.head)
        reborn = np.arange(measure.size) == 0
        memory = eqx.filter_eval_shape(flow.stepper.after_jump, position, state.memory, reborn)
    _require_like(after, state, "a step")
    _require_like(memory, state.memory, "after_jump")

    # Each call is traced anew, as it would be in the process that resumes a run.
    whole = advance(flow, state, np.asarray(2, np.int32))
    resumed = initial_state(flow, measure, None, 0)
    for _ in range(2):
        resumed = jax.device_get(advance(flow, resumed, np.asarray(1, np.int32)))
    require(_finite((whole.measure, whole.head)), "give finite particles")
    require(
        _equal(resumed, whole),
        "keep all that changes in the memory, and draw only with the key that it is given",
    )
    with _traceable():
        pair = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), state)
        eqx.filter_eval_shape(_step_each, flow, pair)


def check_event(
    event: Event,
    measure: Measure | None = None,
    objective: Objective | Callable[[Measure], Scalar] | None = None,
    *,
    head: Head = None,
) -> None:
    """An event's jump follows from its key, and gives a measure of the old shape.

    Pass a ``measure`` and an ``objective`` at which it does not decline to jump.
    """
    measure = _cloud() if measure is None else measure
    objective = _Bowl(np.float32(1), head) if objective is None else as_objective(objective)
    named = isinstance(event.name, str) and event.name not in ("", "step", "time", "loss")
    require(named, "have a name that the history does not already use")
    check_trigger(event.when)
    event.validate(measure)

    def jumps() -> list[Jump | None]:
        return [event.jump(objective, measure, head, jax.random.key(seed)) for seed in range(3)]

    first = jumps()
    require(all(isinstance(jump, Jump | None) for jump in first), "return a Jump or None")
    require(any(first), "jump here to be checked: pass a measure and an objective where it does")
    for moved, reborn in filter(None, first):
        _require_like(moved, measure, "a jump")
        require(_finite(moved), "give finite particles")
        weights = np.asarray(moved.weights, float)
        require(weights.min() > 0, "give every particle a positive weight")
        require(abs(weights.sum() - 1) < 1e-4, "give weights that sum to one")
        marks = _layout(reborn) == {"": f"bool[{measure.size}]"}
        require(marks, "say with one boolean for each particle whether it is reborn")
    require(_equal(jumps(), first), "remember nothing, and draw only with the key it is given")


def check_trigger(trigger: Trigger, measure: Measure | None = None) -> None:
    """A trigger answers True or False from its context alone, whatever the sign of the loss."""
    require(isinstance(trigger, Trigger), "be a Trigger")
    losses, waits = (-1.0, 0.0, 1e-9, 0.999, 1.0, 1e9), (trigger.window, 10**9, math.inf)
    measure = _cloud() if measure is None else measure
    cases = itertools.product(losses, losses, waits, (None, 0.5), [10**9], [measure])
    contexts = list(itertools.starmap(TriggerContext, cases))

    def answer(context: TriggerContext) -> bool:
        try:
            fires = trigger.fires(context)
        except (ArithmeticError, TypeError, ValueError) as error:
            raise AssertionError(f"This part must answer for {context}: {error}") from error
        require(np.shape(fires) == () and np.asarray(fires).dtype == bool, "return True or False")
        return bool(fires)

    forwards, backwards = [*map(answer, contexts)], [*map(answer, reversed(contexts))]
    require(forwards == backwards[::-1], "answer from its context alone, or resuming changes it")


class _Bowl(Objective):
    centre: Any
    head: Head

    def init_head(self, measure: Measure, key: jax.Array) -> Head:
        return self.head

    def loss(self, measure: Measure, head: Head, batch: None) -> Scalar:
        def height(point: Particles) -> Scalar:
            return squared_norm(jax.tree.map(lambda x: x - self.centre, point)) / 2

        return measure.expect(height) + height(head)


def _cloud() -> Measure:
    random = np.random.default_rng(0)
    return Measure.of(random.standard_normal((8, 2)), 1 + random.random(8))


@jit
def _step_each(flow: Flow, states: State) -> State:
    return jax.vmap(flow.step)(states)


@contextlib.contextmanager
def _traceable() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError, NotImplementedError) as error:
        raise AssertionError(
            "This part must run under jit and vmap: use jax.numpy, and no `if` on an array."
        ) from error


def _require_like(new: Any, old: Any, when: str) -> None:
    before, after = _layout(old), _layout(new)
    for path in before | after:
        was, now = before.get(path, "absent"), after.get(path, "absent")
        change = f"{path.lstrip('.') or 'the memory'} was {was}, and is {now}"
        require(was == now, f"keep shapes and dtypes in {when}: {change}")
    require(_same_containers(new, old), f"keep its containers in {when}")


def _layout(tree: Any) -> dict[str, str]:
    def described(leaf: Any) -> str:
        if not hasattr(leaf, "dtype"):
            return f"a {type(leaf).__name__}"
        return f"{jax.dtypes.canonicalize_dtype(leaf.dtype)}{list(leaf.shape)}"

    return {jax.tree_util.keystr(at): described(x) for at, x in jax.tree.leaves_with_path(tree)}


def _arrays(tree: Any) -> list[np.ndarray]:
    return [np.asarray(leaf) for leaf in jax.tree.leaves(tree)]


def _finite(tree: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in _arrays(tree))


def _same_containers(first: Any, second: Any) -> bool:
    structure: Any = jax.tree.structure(first)
    return bool(structure == jax.tree.structure(second))


def _equal(first: Any, second: Any) -> bool:
    return _same_containers(first, second) and all(
        np.array_equal(a, b, equal_nan=True)
        for a, b in zip(_arrays(first), _arrays(second), strict=True)
    )
