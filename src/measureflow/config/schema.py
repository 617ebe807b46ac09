"""The whole config, and the tables that every kind of problem shares."""

import copy
import re
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, SerializeAsAny, field_validator, model_validator

from measureflow.config.fields import (
    Count,
    NonNegative,
    Period,
    Positive,
    ProblemTable,
    Seed,
    StepCount,
    Table,
)
from measureflow.config.parts import PARTS, PartSpec, PartTable, build_part, part

RESULT_COLUMNS: tuple[str, ...] = ("step", "time", "seed", "status", "steps", "run", "message")
RESULT_COLUMNS += ("steps_to_target", "samples_to_target")
"""Columns of a history or of a sweep's results, which no metric may take."""

_Beta = Annotated[float, Field(ge=0, lt=1)]
_PLAIN = {"schedule": "constant", "layer_rates": {}, "weight_decay": 0.0, "reaction_rate": 0.0}


class OptimizerTable(PartTable):
    """A user's stepper gets only the keys that the config gives; the rest stay None."""

    role: ClassVar[str] = "stepper"
    kind: str = "sgd"
    step_size: Positive | None = None
    schedule: Literal["constant", "cosine"] | None = None
    decay_steps: Period | None = None
    layer_rates: dict[str, Any] | None = None
    weight_decay: NonNegative | None = None
    temperature: NonNegative | None = None
    reaction_rate: NonNegative | None = None
    betas: Annotated[list[_Beta], Field(min_length=2, max_length=2)] | None = None
    ascend: list[str] | None = None

    def options(self) -> dict[str, Any]:
        options, builtin = super().options(), PARTS[self.role].builtins.get(self.kind)
        # So that one config can be swept over kinds, some of which choose their own steps.
        idle = {"step_size", "schedule"} | {
            name for name in (*_PLAIN, "ascend") if not options.get(name)
        }
        dropped = {"decay_steps", *(idle.difference(builtin.keys) if builtin else ())}
        kept = {name: value for name, value in options.items() if name not in dropped}
        return kept | (self.arguments or {})

    def built_options(self, key: str, context: Mapping[str, Any]) -> dict[str, Any]:
        options, schedules = self.options(), resolve_name("measureflow.flow.schedules")
        if self.schedule and options.pop("schedule", None) == "cosine":
            options["schedule"] = schedules.Cosine(self.decay_steps or 1)
        if self.layer_rates:
            options["layer_rates"] = {
                layer: schedules.Piecewise(*zip(*rate, strict=True))
                if isinstance(rate, list)
                else rate
                for layer, rate in self.layer_rates.items()
            }
        return options

    @field_validator("layer_rates")
    @classmethod
    def _check_rates(cls, rates: dict[str, Any]) -> dict[str, Any]:
        for layer, rate in rates.items():
            if not _is_piecewise(rate if isinstance(rate, list) else [[0, rate]]):
                raise ValueError(
                    f"{layer} must be a factor of at least 0, or [step, factor] pairs whose steps "
                    f"rise from 0, such as [[0, 1.0], [500, 0.1]]; got {rate!r}"
                )
        return {
            layer: [[int(step), f] for step, f in rate] if isinstance(rate, list) else rate
            for layer, rate in rates.items()
        }

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if builtin := PARTS[self.role].builtins.get(self.kind):
            for name, default in copy.deepcopy(_PLAIN | builtin.defaults).items():
                if name in type(self).model_fields and getattr(self, name) is None:
                    setattr(self, name, default)
        return self


def _is_piecewise(pairs: list[Any]) -> bool:
    if not pairs or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        return False
    starts = [start for start, _ in pairs]
    return (
        all(type(start) in (int, float) and start < 2**31 and start % 1 == 0 for start in starts)
        and all(type(factor) in (int, float) and 0 <= factor < 1e30 for _, factor in pairs)
        and starts == sorted(set(starts))
        and starts[0] == 0
    )


class PlateauTable(Table):
    tolerance: Annotated[float, Field(ge=0, lt=1)] = 0.01
    window: Period = 100
    wait: StepCount = 0
    rest: bool = True


class BirthDeathTable(PlateauTable):
    fraction: Annotated[float, Field(gt=0, le=1)] = 0.05


class PerturbationTable(PlateauTable):
    wait: StepCount = 500
    size: Positive = 0.1
    length_scale: Positive = 1.0


class EventTable(PartTable):
    role: ClassVar[str] = "event"
    when: Annotated[PartSpec, part("trigger")] | None = None

    def built_options(self, key: str, context: Mapping[str, Any]) -> dict[str, Any]:
        if not self.when:
            return self.options()
        trigger = build_part("trigger", self.when, key=f"{key}.when", **context)
        return self.options() | {"when": trigger}


class StopTable(Table):
    metric: str = "loss"
    above: float | None = None
    below: float | None = None

    @model_validator(mode="after")
    def _one_level(self) -> Self:
        if (self.above is None) == (self.below is None):
            raise ValueError("give one of above and below")
        return self


def _metric_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w -]*", name):
        raise ValueError("a metric's name may hold letters, digits, spaces, _ and -")
    if name in (*RESULT_COLUMNS, "loss"):
        raise ValueError(f"the results already have a column {name}. Rename the metric")
    return name


_MetricName = Annotated[str, AfterValidator(_metric_name)]


class SweepTable(Table):
    seeds: str | list[Seed] | None = None
    grid: dict[str, Any] = Field(default_factory=dict)
    cases: list[dict[str, Any]] | None = None


class Config(Table):
    seed: Seed = 0
    steps: StepCount = 10_000
    dtype: Literal["float32", "float64"] = "float32"
    target_loss: float | None = None
    record_every: Period = 100
    record_particles: bool = False
    backend: Literal["auto", "fused", "xla"] = "auto"
    devices: Count = 1
    problem: SerializeAsAny[ProblemTable]
    optimizer: OptimizerTable
    birth_death: BirthDeathTable | None = None
    perturbation: PerturbationTable | None = None
    eigen_step: PlateauTable | None = None
    events: list[EventTable] | None = None
    metrics: dict[_MetricName, Annotated[PartSpec, part("metric")]] | None = None
    stop: StopTable | None = None
    sweep: SweepTable | None = None

    @property
    def goal(self) -> StopTable | None:
        """What ends the run early, from ``[stop]`` or from ``target_loss``."""
        return self.stop if self.target_loss is None else StopTable(below=self.target_loss)

    @property
    def chooses_steps(self) -> bool:
        """Whether ``steps`` is left out, for the problem to choose when the run starts."""
        is_open = "steps" not in self.model_fields_set and self.goal is None
        return is_open and self.problem.for_chosen_steps() is not None

    def with_steps(self, steps: int) -> Self:
        """This config, which leaves ``steps`` out, as if it gave them."""
        given = self.model_copy(update={"steps": steps, "optimizer": self.optimizer.model_copy()})
        given._fix_the_decay()
        return given

    @model_validator(mode="after")
    def _one_goal(self) -> Self:
        if self.stop and self.target_loss is not None:
            raise ValueError("give only one of target_loss and [stop]")
        return self

    @model_validator(mode="after")
    def _settle_the_steps(self) -> Self:
        if self.chooses_steps:
            self.problem = self.problem.for_chosen_steps() or self.problem
        else:
            self._fix_the_decay()
        return self

    def _fix_the_decay(self) -> None:
        # Written down, so that extending a run leaves its past schedule as it was.
        if self.optimizer.schedule == "cosine":
            self.optimizer.decay_steps = self.optimizer.decay_steps or max(self.steps, 1)
