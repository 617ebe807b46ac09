"""The one host loop: compiled blocks of steps, with records, triggers and stops between them."""

import contextlib
import dataclasses
import functools
import math
import threading
import time
import warnings
from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, UInt32

from measureflow.core.arguments import whole_number
from measureflow.core.calculus import check_functional
from measureflow.core.compilation import bound, holds_user_code, jit, reusing
from measureflow.core.measure import Measure, Prior
from measureflow.core.objective import Head, Objective, Scalar
from measureflow.errors import ComputationError, InputError, MeasureflowWarning
from measureflow.flow.blow_up import blow_up
from measureflow.flow.flow import (
    Flow,
    Snapshot,
    State,
    Stream,
    require_scalar,
    require_unchanged,
    root_key_of,
    stream_key,
)
from measureflow.flow.records import Goal, Metric, Row, checked_metrics, measured, widened
from measureflow.flow.result import Result, Status
from measureflow.flow.sharding import outside_a_set_mesh
from measureflow.forks import require_working_jax
from measureflow.machine import require_memory

Callback = Callable[[State, Row | None], Bool[ArrayLike, ""] | None]
"""Called after each block with the state and its new history row, if any. True stops the run."""

CompilerOptions = tuple[tuple[str, bool | int | str], ...]
"""XLA's options by name, for the steps of a single run that holds none of a user's code."""

MAX_STEPS = 2**31 - 1
_COPIES = 10  # of the particles: gradient, moments, best and last sound states, and temporaries
_BLOCK_SECONDS = 1.0  # so that progress, Ctrl-C and checkpoints stay prompt when steps are slow
# Batched LAPACK calls block XLA's threads, so batches from several threads could take them all.
_ONE_BATCH_AT_A_TIME = threading.Lock()


class UnsoundStartError(ComputationError):
    """The objective already fails at the starting state."""


def run(
    flow: Flow,
    start: Prior | Measure | State,
    *,
    steps: int,
    particles: int | None = None,
    seed: int = 0,
    target_loss: float | None = None,
    stop: Mapping[str, Any] | None = None,
    record_every: int = 100,
    metrics: Mapping[str, Metric] | None = None,
    callback: Callback | None = None,
) -> Result:
    """Follow ``flow`` up to step number ``steps``, or until the loss reaches ``target_loss``.

    ``start`` is a measure, a prior to draw ``particles`` particles from, or an earlier result's
    ``state``. The loss and ``metrics`` are evaluated every ``record_every`` steps and at the end.
    ``stop={"metric": name, "above": level}``, or ``"below"``, ends the run at the first such row
    that reaches the level. A run that diverges gives a warning and returns its last sound state.
    """
    with outside_a_set_mesh(flow.mesh):
        runner = Runner(
            flow,
            start if isinstance(start, State) else initial_state(flow, start, particles, seed),
            steps=steps,
            target_loss=target_loss,
            stop=stop,
            record_every=record_every,
            metrics=metrics,
            callback=callback,
        )
        (result,) = drive([runner])
    if result.status == "diverged":
        warnings.warn(result.message, MeasureflowWarning, stacklevel=2)
    return result


def initial_state(flow: Flow, start: Prior | Measure, particles: int | None, seed: int) -> State:
    """The state at step 0, from a measure or from ``particles`` draws of a prior."""
    require_working_jax()
    if isinstance(start, Measure):
        if particles not in (None, start.size):
            raise InputError(f"particles={particles}, but the starting measure has {start.size}.")
        particles = start.size
    elif callable(start):
        particles = whole_number("particles (how many to draw from the prior)", particles)
        one = eqx.filter_eval_shape(start, jax.eval_shape(jax.random.key, 0), 1)
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(one))
        what, devices = f"A run with {particles:,} particles", flow.mesh.size if flow.mesh else 1
        require_memory(_COPIES * particles * size, what, "Use fewer.", devices=devices)
    else:
        raise InputError(
            "start must be a Measure, a State or a prior(key, count); "
            f"got a {type(start).__name__}. Wrap arrays with Measure.of(...)."
        )
    state = _init(flow, start, particles, root_key_of(whole_number("seed", seed, at_least=0)))
    if flow.reaction_rate is not None and holds_user_code(flow.objective):
        check_functional(flow.objective, state.measure, head=state.head)
    return state


class Runner:
    """One run's bookkeeping between blocks.

    Events fire at the start of a block. So the state that a callback sees, or a run ends with, is
    the one that its row describes, and going on from it equals never having stopped.
    ``origin`` is the run's first state, if ``state`` is a later one.
    """

    def __init__(
        self,
        flow: Flow,
        state: State,
        *,
        steps: int,
        target_loss: float | None = None,
        stop: Mapping[str, Any] | None = None,
        record_every: int = 100,
        metrics: Mapping[str, Metric] | None = None,
        callback: Callback | None = None,
        compiler_options: CompilerOptions = (),
        origin: State | None = None,
    ) -> None:
        self.flow, self.state, self.callback = flow, state, callback
        self._origin = state if origin is None else origin
        self.step = int(state.step)
        self.steps = whole_number("steps", steps, at_least=self.step, at_most=MAX_STEPS)
        self._goal, self._metrics = Goal.of(target_loss, stop), checked_metrics(metrics)
        self.record_every = whole_number("record_every", record_every)
        self.status: Status | None = None
        self._message = ""
        self._history: dict[str, array[float]] = {}
        self._periods = {self.record_every, *(event.when.window for event in flow.events)}
        with reusing({}) as self.traces:  # a run keeps the values that its functions first read
            flow.stepper.require_fit(state.measure.particles)
            row, problem = self._evaluate(state)
        if problem:
            raise UnsoundStartError(f"The run cannot start: {problem}")
        self._sound, self._is_complete = (state, row), False
        self._goal.require_column(self._complete_row())
        stepping = _advance_under(compiler_options) if compiler_options else advance
        self.advance: Callable[..., State] = jax.tree_util.Partial(stepping, flow)
        if int(self._origin.step) < self.steps and not compiler_options:
            self.advance = bound(advance, flow, state, np.int32(0))
        self._first_loss = row["loss"] if int(self._origin.step) == self.step else None
        self._keep()

    def begin_block(self) -> int:
        """Fire the events that are due, and say how many steps may pass before the next stop."""
        with reusing(self.traces):
            loss = self._sound[1]["loss"] / self.flow.objective.loss_unit
            self.state = self.flow.react(self.state, loss)
        next_stop = min(self.step - self.step % period + period for period in self._periods)
        return min(next_stop, self.steps) - self.step

    def end_block(self, state: State, count: int) -> None:
        """Take the state after ``count`` steps."""
        self.state, self.step = state, self.step + count
        if self.step == self.steps or any(self.step % period == 0 for period in self._periods):
            if self._inspect():
                self._keep()
        else:
            self._notify(None)

    def result(self) -> Result:
        if self._sound[1]["step"] != self.step:
            self._inspect()
        assert self.status is not None
        history = {name: np.array(column) for name, column in self._history.items()}
        history["step"] = history["step"].astype(int) if history else np.array([], int)
        metrics = self._complete_row()
        return Result(
            self.flow, self.state, self.status, self._message, metrics, history, self._origin
        )

    def _inspect(self) -> bool:
        """Whether the state is sound. If not, the run ends at the last one that was."""
        row, problem = self._evaluate(self.state)
        if problem is None:
            self._sound, self._is_complete = (self.state, row), False
            return True
        failed_at, self.state = self.step, self._sound[0]
        self.status, self.step = "diverged", int(self.state.step)
        self._message = f"Stopped at step {failed_at}, keeping step {self.step}: {problem}"
        return False

    def _complete_row(self) -> Row:
        """The sound state's row, with the columns that no trigger needs, made on the host."""
        state, row = self._sound
        if not self._is_complete:
            if self.flow.constraint is None:
                own = self.flow.stepper.columns(state.measure, row["loss"])
                row |= {name: own[name] for name in own if name not in row | self._metrics}
            with reusing(self.traces):
                row = widened(row, measured(self._metrics, state.measure, state.head), "A metric")
            self._sound, self._is_complete = (state, row), True
        return row

    def _keep(self) -> None:
        at_end = self.step == self.steps
        if not at_end and self.step % self.record_every:
            self._notify(None)
            return
        state, row = self.state, self._complete_row()
        if (kept := row["loss"] / self.flow.objective.loss_unit) < np.asarray(state.best.loss):
            loss = np.asarray(kept, state.clock.dtype)
            best = Snapshot(state.step, loss, state.measure, state.head)
            self.state = dataclasses.replace(state, best=best)
            self._sound = self.state, row
        for name, value in row.items():
            self._history.setdefault(name, array("d")).append(value)
        if self._goal.is_met(row):
            self.status = "converged"
        elif at_end:
            self._message = self._blow_up(row["loss"]) or ""
            self.status = "diverged" if self._message else "finished"
        self._notify(row)

    def _notify(self, row: Row | None) -> None:
        answer = None if self.callback is None else self.callback(self.state, row)
        # Only a truth value: a callback may end on a call that returns a count or a list.
        if (answer is True or getattr(answer, "dtype", None) == np.bool_) and np.all(answer):
            self.status = self.status or "interrupted"

    def _blow_up(self, last: float) -> str | None:
        def loss(state: State) -> float:
            return float(self._on_device(state)[0]["loss"])

        if self.step == int(self._origin.step):
            return None
        first = loss(self._origin) if self._first_loss is None else self._first_loss
        descends = self.flow.stepper.descends and not np.asarray(self.state.events.jumps).any()
        return blow_up(self._origin, self.state, first, last, loss, self.advance, descends)

    def _on_device(self, state: State) -> tuple[dict[str, Scalar], Bool[Array, ""]]:
        objective = self.flow.objective
        wide = jax.enable_x64(True) if objective.evaluates_in_float64 else contextlib.nullcontext()
        with wide, reusing(self.traces):
            return _evaluate(objective, state.measure, state.head)

    def _evaluate(self, state: State) -> tuple[Row, str | None]:
        metrics, finite, clock, counts = jax.device_get(
            (*self._on_device(state), state.clock, state.events.jumps)
        )
        row: Row = {"step": self.step, "time": float(clock[0]), "loss": float(metrics["loss"])}
        row |= {name: float(value) for name, value in metrics.items()}
        jumps: Row = {}
        for event, count in zip(self.flow.events, counts, strict=True):
            jumps[event.name] = jumps.get(event.name, 0) + int(count)
        row = widened(row, jumps, "An event")
        problem = self.flow.objective.failure(row) if finite else None
        if problem is None and not (finite and math.isfinite(row["loss"])):
            what = f"the loss is {row['loss']}" if finite else "the parameters are not finite"
            advice = "Lower the step size, and check" if self.step else "Check"
            problem = f"{what}. {advice} that the objective and its gradient are finite there."
        return row, problem


def drive(runners: Sequence[Runner]) -> list[Result]:
    """Run to the end. Several runners, which must have one :func:`shape_of`, step as a batch."""
    batch = [runner for runner in runners if runner.status is None]
    advances = _stacked([runner.advance for runner in batch]) if len(batch) > 1 else None
    longest = 1
    while active := [runner for runner in batch if runner.status is None]:
        count = min(longest, *(runner.begin_block() for runner in active))
        started = time.perf_counter()
        if advances is None:
            states = [jax.block_until_ready(batch[0].advance(batch[0].state, np.int32(count)))]
        else:  # ended runs step too, and are ignored, since a smaller batch would compile again
            with _ONE_BATCH_AT_A_TIME:
                states = _advance_batch(advances, [r.state for r in batch], np.int32(count))
                jax.block_until_ready(states)
        longest = max(1, int(count * _BLOCK_SECONDS / (time.perf_counter() - started)))
        if jax.process_count() > 1:  # clocks differ, and every process must make the same calls
            longest = MAX_STEPS
        for runner, state in zip(batch, states, strict=True):
            if runner.status is None:
                runner.end_block(state, count)
    return [runner.result() for runner in runners]


def shape_of(runner: Runner) -> Hashable:
    """Equal for runners whose steps are one program, on arrays of the same shapes."""
    leaves, structure = jax.tree.flatten((runner.advance, runner.state))
    return structure, *((x.shape, x.dtype) if eqx.is_array(x) else x for x in leaves)


def _stacked(trees: Sequence[Any]) -> Any:
    def stack(*leaves: Any) -> Any:
        if isinstance(leaves[0], jax.Array):
            return jnp.stack(leaves)
        return jax.device_put(np.stack(leaves)) if eqx.is_array(leaves[0]) else leaves[0]

    return jax.tree.map(stack, *trees)


@jit
def advance(flow: Flow, state: State, count: Int[ArrayLike, ""]) -> State:
    """``count`` steps in one compiled loop, the same one for every count."""

    def step(_: Array, current: State) -> State:
        moved = flow.step(current)
        before, after = ((s.measure.particles, s.head, s.memory) for s in (current, moved))
        require_unchanged("A step, with its particles, head and memory,", before, after)
        return moved

    return jax.lax.fori_loop(0, count, step, state)


@functools.cache
def _advance_under(options: CompilerOptions) -> Callable[[Flow, State, ArrayLike], State]:
    return eqx.filter_jit(advance, compiler_options=dict(options))  # type: ignore[call-overload]


@eqx.filter_jit
def _advance_batch(advances: Any, states: list[State], count: Int[ArrayLike, ""]) -> list[State]:
    """The states are stacked and parted within the program, so they never leave the device."""
    together = jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)
    moved = eqx.filter_vmap(lambda advance, state: advance(state, count))(advances, together)
    return [jax.tree.map(lambda leaf, i=i: leaf[i], moved) for i in range(len(states))]


@jit
def _init(
    flow: Flow, start: Prior | Measure, particles: int, root_key: UInt32[np.ndarray, "2"]
) -> State:
    if not isinstance(start, Measure):
        start = Measure.of(start(stream_key(root_key, Stream.START), particles))
    return flow.init(start, jax.random.wrap_key_data(jnp.asarray(root_key), impl="threefry2x32"))


@jit
def _evaluate(
    objective: Objective, measure: Measure, head: Head
) -> tuple[dict[str, Scalar], Bool[Array, ""]]:
    metrics = objective.evaluate(measure, head)
    require_scalar(metrics["loss"])
    leaves = jax.tree.leaves((measure, head))
    return metrics, jnp.all(jnp.stack([jnp.isfinite(leaf).all() for leaf in leaves]))
