"""A config as a flow and its starting state."""

import contextlib
import dataclasses
from typing import Any

import jax

from measureflow.config.fields import named_code
from measureflow.config.parts import build_part, kind_of
from measureflow.config.schema import RESULT_COLUMNS, Config, EventTable, PlateauTable
from measureflow.config.user_code import Modules
from measureflow.errors import InputError
from measureflow.flow.driver import Callback, Runner, drive, initial_state
from measureflow.flow.events import Event
from measureflow.flow.flow import Flow, State
from measureflow.flow.records import Metric
from measureflow.flow.result import Result
from measureflow.forks import require_working_jax
from measureflow.problems import build_problem
from measureflow.problems.problem import Problem, particle_mesh
from measureflow.runs.settings import require_room_in_memory


def precision(config: Config) -> contextlib.AbstractContextManager[Any]:
    """The context in which everything built from ``config`` must be made and used."""
    return jax.enable_x64(config.dtype == "float64")


@dataclasses.dataclass(frozen=True)
class Experiment:
    config: Config
    problem: Problem
    flow: Flow
    start: State
    metrics: dict[str, Metric]
    modules: Modules

    @classmethod
    def build(cls, config: Config) -> "Experiment":
        require_working_jax()
        require_room_in_memory(config)
        modules = Modules(named_code(config).values())
        with modules.in_use():
            problem = build_problem(config)
        return cls.of(config, problem, modules)

    @classmethod
    def of(cls, config: Config, problem: Problem, modules: Modules) -> "Experiment":
        with modules.in_use():
            stepper = problem.stepper or build_part("stepper", config.optimizer)
            events = _events(config, problem)
            metrics = {
                name: build_part("metric", spec, key=f"metrics.{name}")
                for name, spec in (config.metrics or {}).items()
            }
        if taken := [event.name for event in events if event.name in RESULT_COLUMNS]:
            raise InputError(f"An event cannot be named {taken[0]!r} in the results. Rename it.")
        flow = Flow(
            problem.objective,
            stepper,
            events=events,
            constraint=problem.constraint,
            mesh=particle_mesh(config),
        )
        origin = problem.start or problem.prior
        assert origin is not None
        start = initial_state(flow, origin, problem.width, config.seed)
        return cls(config, problem, flow, start, metrics, modules)

    def runner(self, state: State, callback: Callback | None = None) -> Runner:
        config = self.config
        return Runner(
            self.flow,
            state,
            steps=config.steps,
            stop=config.goal.model_dump(exclude_none=True) if config.goal else None,
            metrics=self.metrics,
            record_every=config.record_every,
            callback=callback,
            origin=self.start,
        )


def run_in_memory(config: Config, callback: Callback | None = None) -> Result:
    """Run a config in memory, with no folder."""
    with precision(config):
        experiment = Experiment.build(config)
        return drive([experiment.runner(experiment.start, callback)])[0]


def _events(config: Config, problem: Problem) -> list[Event]:
    """The moves that have tables of their own come first: an event's place seeds its draws."""
    tables = {}
    for kind in ("birth_death", "perturbation", "eigen_step"):
        if move := getattr(config, kind):
            keys = move.model_dump()
            when = {"kind": "plateau"} | {key: keys.pop(key) for key in PlateauTable.model_fields}
            tables[kind] = EventTable.model_validate({"kind": kind, "when": when, **keys})
    tables |= {f"events.{index}": table for index, table in enumerate(config.events or ())}
    for key, table in tables.items():
        draws = table.kind == "birth_death" or kind_of(table.when or "") == "density_ratio"
        if draws and problem.prior is None:
            raise InputError(f"This problem has no law to draw particles from: remove [{key}].")
    return [build_part("event", t, key=key, prior=problem.prior) for key, t in tables.items()]
