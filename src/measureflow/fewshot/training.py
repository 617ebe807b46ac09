"""Train one prior on the engine: explore until held-out tasks stop improving, then cool."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from measureflow.core.measure import Measure
from measureflow.fewshot.encoding import Basis
from measureflow.fewshot.episodes import TaskNumbers, TaskTable
from measureflow.fewshot.member import Member
from measureflow.fewshot.objective import EpisodeLoss, Pool, Settings
from measureflow.fewshot.warp import Warp
from measureflow.flow.driver import Row, Runner, drive, initial_state
from measureflow.flow.flow import Flow, State
from measureflow.flow.schedules import Step
from measureflow.flow.steppers import Adam

_STEP_SIZE = 0.01
_CHECK_EVERY = 50


class Recipe(NamedTuple):
    """One size and regularisation of the prior. Held-out tasks decide among recipes."""

    name: str
    network: float = 1.0
    ramps: float = 0.0
    deep: float = 0.0
    sparsity: float = 1.0
    decay: float = 1.0
    knee: float = 0.0


class Cooling(eqx.Module):
    """1 up to step ``start``, then straight down to 0 at ``end``."""

    start: Float[np.ndarray, ""]
    end: Float[np.ndarray, ""]

    def __call__(self, step: Step) -> Float[Array, ""]:
        return jnp.clip((self.end - step) / (self.end - self.start), 0, 1)


class Trainer:
    """Holds a table on the device. Its shapes are rounded up, so like tables compile once."""

    def __init__(self, tasks: TaskTable, basis: Basis, attention: bool) -> None:
        self.tasks, self.basis, self.attention = tasks, basis, attention
        self.episode_rows = 8 if np.quantile(tasks.sizes, 0.9) <= 8 else 24
        self._tickets = np.ceil(np.sqrt(tasks.sizes / np.median(tasks.sizes)) - 0.25).astype(int)
        self._tickets = np.maximum(self._tickets, 1)
        self._padded_basis = _padded_basis(basis)
        cells = _round_up(tasks.table.shape[1], 8) - tasks.table.shape[1]
        self._spare_rows = _round_up(len(tasks.y), 2**15) - len(tasks.y)
        self._table = jnp.asarray(np.pad(tasks.table, ((0, self._spare_rows), (0, cells))), "f")

    def explore(
        self, recipe: Recipe, training: TaskNumbers, held_out: TaskNumbers, steps: int, seed: int
    ) -> State:
        """The state that did best on the held-out tasks, in at most ``steps`` steps."""
        rng = np.random.default_rng(seed)
        flow = self._flow(recipe, training, held_out, steps, steps + 1, rng)
        objective, inputs = flow.objective, len(self.basis.source)
        assert isinstance(objective, EpisodeLoss)
        state = initial_state(flow, Measure.of(objective.draw_neurons(rng, inputs)), None, seed)
        return self._run(flow, state, steps, patient=False)

    def _run(self, flow: Flow, state: State, steps: int, patient: bool) -> State:
        best = [state]

        def watch(state: State, row: Row | None) -> bool:
            if row is not None and row["step"] == int(state.best.step):
                best[0] = state
            return not patient and int(state.step) > 200 + 1.3 * int(state.best.step)

        (result,) = drive(
            [Runner(flow, state, steps=steps, record_every=_CHECK_EVERY, callback=watch)]
        )
        return result.state if patient else best[0]

    def cool(self, recipe: Recipe, state: State, training: TaskNumbers, steps: int) -> Member:
        """Go on from ``state`` for ``steps`` steps, while the step size falls to zero."""
        start = int(state.step)
        rng = np.random.default_rng(start)
        flow = self._flow(recipe, training, training, start, start + steps, rng)
        (result,) = drive([Runner(flow, state, steps=start + steps, record_every=start + steps)])
        assert isinstance(flow.objective, EpisodeLoss)
        parameters = flow.objective.exported(result.measure, result.head, self.basis)
        return Member(parameters, Warp.fit(self.tasks.y, recipe.knee))

    def _flow(
        self,
        recipe: Recipe,
        training: TaskNumbers,
        held_out: TaskNumbers,
        cool_from: int,
        cool_until: int,
        rng: np.random.Generator,
    ) -> Flow:
        rows = self.tasks.sizes[training].sum()
        z = Warp.fit(self.tasks.y, recipe.knee).forward(self.tasks.y)
        gains = recipe.network, recipe.ramps, recipe.deep
        settings = (
            *gains,
            recipe.sparsity / np.sqrt(rows),
            recipe.decay / rows,
            len(self.basis.source),
        )
        objective = EpisodeLoss(
            basis=self._padded_basis,
            table=self._table,
            z=jnp.asarray(np.pad(z, (0, self._spare_rows)).astype("f")),
            training=self._pool(training, rng),
            held_out=self._pool(held_out, rng),
            settings=Settings(*(np.asarray(value, "f") for value in settings)),
            episode_rows=self.episode_rows,
            attention=self.attention,
        )
        cooling = Cooling(np.asarray(float(cool_from)), np.asarray(float(cool_until)))
        return Flow(objective, Adam(_STEP_SIZE, schedule=cooling))

    def _pool(self, tasks: TaskNumbers, rng: np.random.Generator) -> Pool:
        tickets = rng.permutation(np.repeat(tasks, self._tickets[tasks]))
        padded = np.resize(tickets, _round_up(self._tickets.sum(), 4096))
        starts, sizes = self.tasks.starts[padded], self.tasks.sizes[padded]
        return Pool(jnp.asarray(starts), jnp.asarray(sizes), jnp.asarray(np.asarray(len(tickets))))


def _round_up(count: int, multiple: int) -> int:
    return max(1, -(-count // multiple)) * multiple


def _padded_basis(basis: Basis) -> Basis:
    """Further inputs that are always zero: a level that never occurs, and flat ramps."""
    plain = _round_up(len(basis.source), 8) - len(basis.source)
    ramps = 64 - len(basis.ramp_source)
    fill = {"is_level": True, "level": np.inf}
    parts = {
        name: np.pad(
            part, (0, ramps if "ramp" in name else plain), constant_values=fill.get(name, 0)
        )
        for name, part in basis._asdict().items()
    }
    return Basis(
        **{n: part.astype("f") if part.dtype == float else part for n, part in parts.items()}
    )
