"""What each kind of problem hands to the engine."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from measureflow.config.schema import Config
from measureflow.core.measure import Measure, Particles, Prior
from measureflow.core.objective import Head, Objective
from measureflow.errors import InputError
from measureflow.flow.result import Result
from measureflow.flow.steppers import Stepper
from measureflow.networks.features import Features
from measureflow.store.charts import Chart

Trainer = Callable[[Config, "Problem"], Result]
"""Runs a problem in memory, for the config's steps."""


class Answers(NamedTuple):
    values: np.ndarray
    query: Any  # the sheet of rows that they answer
    columns: Any  # the values as a data frame, under the names that the command writes


@dataclasses.dataclass(frozen=True)
class Problem:
    """Built from the config alone, and the same each time: resuming builds it again."""

    objective: Objective
    width: int
    prior: Prior | None = None  # for birth-death, and for the start unless one is given
    start: Measure | Prior | None = None
    constraint: Callable[[Particles], Particles] | None = None
    stepper: Stepper | None = None  # in place of the one that [optimizer] describes
    layer: tuple[Features, int] | None = None  # the features that a step calls, and their rows
    batch_size: int | None = None  # the samples that a step draws, if it draws any
    teacher: Mapping[str, np.ndarray] | None = None  # for teacher.npz
    # Added to summary.json at the end. "reference_losses" {label: loss} are drawn in the report.
    facts: Callable[[], dict[str, Any]] = dict
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)  # of history's columns
    # Called at the end of a run; the report draws them.
    charts: Callable[[Measure, Head], Sequence[Chart]] | None = None
    compile_charts: Callable[[Measure, Head], None] | None = None  # ahead, on another core
    # For ``mf.load(folder).predict(rows)``.
    predict: Callable[..., Answers] | None = None  # of a measure, a head, rows and their spelling
    curve: Callable[..., Any] | None = None  # for ``mf.load(folder).curve``: of a measure, a head
    # For a config that ``chooses_steps``: that config with them, and its problem.
    choose_steps: Callable[[Trainer], tuple[Config, "Problem"]] | None = None
    # More metrics for the summary of a run that has ended, whose steps the config gives.
    baselines: Callable[[Config, Trainer], dict[str, float]] | None = None

    def backend(self, measure: Measure) -> str:
        """What a step runs on. It is an error if the config asks for one that cannot run."""
        return self.layer[0].backend_for(measure, self.layer[1]) if self.layer else "xla"


def particle_mesh(config: Config) -> jax.sharding.Mesh | None:
    """The devices that the particles are split over, or None for one device."""
    if config.devices == 1:
        return None
    devices = jax.devices()
    if config.devices > len(devices):
        raise InputError(
            f"devices is {config.devices}, but JAX sees {len(devices)}. Lower it or, to split "
            f"a CPU, set the environment variable JAX_NUM_CPU_DEVICES={config.devices}."
        )
    return jax.sharding.Mesh(np.array(devices[: config.devices]), ("particles",))
