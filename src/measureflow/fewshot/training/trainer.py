"""Train one prior on the engine: at a constant step size, and then at one that falls to zero."""

import functools
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from threadpoolctl import threadpool_limits

from measureflow.core.measure import Measure
from measureflow.fewshot.model.member import Member
from measureflow.fewshot.model.prior import (
    LOG_FREEDOM_OF_NORMAL,
    LOG_OF_NO_NOISE,
    Affine,
    TwoLayers,
)
from measureflow.fewshot.training.candidates import Network
from measureflow.fewshot.training.effects import with_effects
from measureflow.fewshot.training.episodes import TaskNumbers, TaskTable, round_up
from measureflow.fewshot.training.formula import Grouped
from measureflow.fewshot.training.objective import (
    SHIFTS,
    EpisodeLoss,
    Layout,
    first_parts,
)
from measureflow.flow.driver import CompilerOptions, Runner, drive, initial_state
from measureflow.flow.flow import Flow, State
from measureflow.flow.records import Row
from measureflow.flow.schedules import Step
from measureflow.flow.steppers import Adam
from measureflow.forks import require_working_jax
from measureflow.tables.encoding import RAMPS, Basis

Done = TypeVar("Done")

_STEP_SIZE = 0.01
_MOST_FREE_STEPS = 150
_FIRST_LOG_DISPERSION = -1.5
_EXEMPLARS, _EXEMPLAR_ROWS = 256, 96
_COMPILER_OPTIONS: CompilerOptions = (
    ("xla_cpu_use_fusion_emitters", False),
    ("xla_cpu_experimental_ynn_fusion_type", ""),
    ("xla_backend_optimization_level", 1),
    ("xla_cpu_parallel_codegen_split_count", 4),
)


OFF: dict[str, dict[str, tuple[Any, float]]] = {
    "varying noise": dict.fromkeys(["network.outer", "linear.weights"], (np.s_[:, 1:3], 0)),
    "task scale": {"log_freedom": (..., LOG_FREEDOM_OF_NORMAL)},
    "noise": {"log_noise": (..., LOG_OF_NO_NOISE)},
}
"""How to turn off a part of the prior: entries of its arrays, and the value to hold them at."""


class Attempt(NamedTuple):
    """A candidate, part of the way through training."""

    candidate: Network
    layout: Layout
    state: State


class LinearDecay(eqx.Module):
    """1 up to step ``start``, then straight down to 0 at ``end``."""

    start: Float[np.ndarray, ""]
    end: Float[np.ndarray, ""]

    def __call__(self, step: Step) -> Float[Array, ""]:
        return jnp.clip((self.end - step) / (self.end - self.start), 0, 1)


class Trainer:
    """Holds a table on the device. Its shapes are rounded up, so like tables compile once."""

    def __init__(
        self, tasks: TaskTable, basis: Basis, attention: bool, steps: int, workers: int
    ) -> None:
        require_working_jax()
        self.tasks, self.basis, self.attention = tasks, basis, attention
        self.steps, self.workers = steps, workers
        self.episode_rows = min(24, round_up(np.quantile(tasks.sizes, 0.9), 8))
        self._padded_basis = _padded_basis(basis)
        rows, cells = tasks.table.shape
        self._spare_rows = round_up(rows, 2**15) - rows
        spare = (0, self._spare_rows), (0, round_up(cells, 8) - cells)
        self._table = jax.device_put(np.pad(tasks.table, spare))
        self._abandoned = threading.Event()

    def in_parallel(
        self,
        job: Callable[..., Done],
        *arguments: Iterable,
        on_done: Callable[[], None] = lambda: None,
    ) -> list[Done]:
        """Map ``job``. A step is too small to share among cores, so each takes a whole job."""

        def in_double_precision(*values: object) -> Done:
            with jax.enable_x64(True):  # which each thread sets for itself
                return job(*values)

        results = []
        with threadpool_limits(1, "blas"), ThreadPoolExecutor(self.workers) as pool:
            try:
                for result in pool.map(in_double_precision, *arguments):
                    results.append(result)
                    on_done()
            except BaseException:  # so that Ctrl-C does not wait for the jobs under way
                self._abandoned.set()
                raise
        return results

    def start(self, candidate: Network, training: TaskNumbers, seed: int) -> Attempt:
        """The first three quarters of the steps."""
        rng, steps = np.random.default_rng(seed), self.steps * 3 // 4
        widths = len(self._padded_basis.source), len(self.basis.source), RAMPS
        off = {name: how for part in candidate.off[::-1] for name, how in OFF[part].items()}
        parts = first_parts(*widths, self.attention, rng)
        if family := candidate.family:
            y = candidate.warp.forward(self.tasks.y)
            parts.prior.linear.bias[0] = family.level(y, np.zeros(len(y)))
            parts = parts._replace(
                log_dispersion=_FIRST_LOG_DISPERSION if family.is_count else None
            )
        layout, vector = Layout.of(parts, off)
        flow = self._flow(candidate, layout, training, rng)
        start = Measure(*jax.device_put((vector[None], np.ones(1, "f"))))
        state = initial_state(flow, start, None, seed)
        if candidate.kl_weight >= 1:  # which would switch off parts before they find their use
            free = eqx.tree_at(lambda flow: flow.objective.kl_weight, flow, np.zeros((), "f"))
            state = self.follow(free, state, min(steps // 4, _MOST_FREE_STEPS))
        return Attempt(candidate, layout, self.follow(flow, state, steps))

    def anneal(
        self, attempt: Attempt, training: TaskNumbers, shared: Grouped | None = None
    ) -> Member:
        """The last quarter, with these tasks; and then the effects of the ``shared`` terms."""
        candidate, layout, state = attempt
        rng = np.random.default_rng(np.asarray(state.root_key))
        state = self.follow(self._flow(candidate, layout, training, rng), state, self.steps)
        parts = layout.parts(np.asarray(state.measure.particles)[0, : len(layout.gain)])
        prior, attention, log_dispersion = jax.tree.map(
            lambda array: np.asarray(array, float), parts
        )
        used, padded = len(self.basis.source), len(self._padded_basis.source)
        inner, outer = prior.network
        inputs = np.r_[:used, padded : padded + len(self.basis.ramp_source)]
        network = TwoLayers(Affine(inner.weights[inputs], inner.bias), outer)
        prior = prior._replace(
            network=network,
            linear=Affine(prior.linear.weights[:used], prior.linear.bias),
            kernel=prior.kernel._replace(log_rates=prior.kernel.log_rates[:used]),
        )
        if (family := candidate.family) and family.is_count:
            family = family._replace(dispersion=float(np.exp(log_dispersion)))
        member = Member(prior, candidate.warp, attention, family=family)
        if shared:
            member = with_effects(member, shared, self.basis, self.tasks, training)
        table, y, present = self.tasks.padded(training[:_EXEMPLARS], _EXEMPLAR_ROWS)
        return member.remembering(self.basis.expand(table), y, present)

    def _flow(
        self, candidate: Network, layout: Layout, training: TaskNumbers, rng: np.random.Generator
    ) -> Flow:
        sizes = self.tasks.sizes[training]
        # Every row tells about the mean, but the covariance learns from one episode a task.
        evidence = np.sqrt(1.0 * sizes.sum() * np.minimum(sizes, self.episode_rows).sum())
        z = candidate.warp.forward(self.tasks.y)
        count = max(2**13, len(self._table) // 16)
        objective = EpisodeLoss(
            basis=self._padded_basis,
            table=self._table,
            z=jax.device_put(np.pad(z, (0, self._spare_rows)).astype("f")),
            episodes=jax.device_put(self.tasks.episodes(training, count, self.episode_rows, rng)),
            noise=jax.device_put(rng.standard_normal(layout.uncertain + SHIFTS, "f")),
            layout=layout,
            kl_weight=np.asarray(candidate.kl_weight / evidence, "f"),
            family=candidate.family and candidate.family.name,
        )
        decay = LinearDecay(np.asarray(0.75 * self.steps), np.asarray(float(self.steps)))
        return Flow(objective, Adam(_STEP_SIZE, schedule=decay))

    def follow(self, flow: Flow, state: State, end: int) -> State:
        def watch(state: State, row: Row | None) -> None:
            if self._abandoned.is_set():
                raise CancelledError

        options = _quick_compiling()
        runner = Runner(
            flow, state, steps=end, record_every=250, callback=watch, compiler_options=options
        )
        return drive([runner])[0].state


@functools.cache
def _quick_compiling() -> CompilerOptions:
    """Those that this XLA knows, of options that compile a step in a third of the time."""

    def is_known(name: str, value: bool | int | str) -> bool:
        option: dict[str, Any] = {name: value}
        try:
            jax.jit(lambda: None).lower().compile(option)
        except jax.errors.JaxRuntimeError:
            return False
        return True

    return tuple(option for option in _COMPILER_OPTIONS if is_known(*option))


def _padded_basis(basis: Basis) -> Basis:
    """Further inputs that are always zero: a level that never occurs, and flat ramps."""
    plain = round_up(len(basis.source), 8) - len(basis.source)
    parts = {}
    for name, part in basis._asdict().items():
        spare = RAMPS - len(part) if name.startswith("ramp") else plain
        fill = {"is_level": True, "level": np.inf}.get(name, 0)
        padded = np.pad(part, (0, spare), constant_values=fill)
        parts[name] = padded.astype("f") if part.dtype == float else padded
    return Basis(**parts)
