"""The runs behind Figure 1: three models, in four settings, on paired seeds.

The paper gives no teacher, start or step size, and no one choice that we tried shows every claim.
"""

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from measureflow.flow.driver import Callback
from measureflow.flow.result import Result
from measureflow.icl import FeatureRisk, Teacher
from measureflow.machine import usable_cores
from measureflow.papers.icfl.plan import Plan
from measureflow.papers.sections import Update
from measureflow.problems.icfl.build import teacher_of
from measureflow.problems.icfl.table import NetworksTable
from measureflow.runs.assembly import run_in_memory
from measureflow.runs.settings import Source

MODELS: dict[str, dict[str, Any]] = {
    "static": {},
    "attention": {"problem.model": "attention"},
    "modified": {"birth_death.rest": False, "perturbation.rest": False},  # the paper's rule
}
_MOST_THREADS = 4
FEATURES = 5  # the student's
BELOW_AFFINE, ABOVE_FLOOR = 30, 0.02


class Setting(NamedTuple):
    """A preset with some keys set. The first seed is drawn, so it runs every model to the end."""

    described: str
    preset: str
    keys: Mapping[str, Any]
    drawn: tuple[str, ...]
    judged: tuple[str, ...]
    goal: Callable[[Teacher], float] | None = None  # the other seeds stop at this loss
    moves: Mapping[str, float] = {}  # keys of the modified model alone


def well_below_affine(teacher: Teacher) -> float:
    return teacher.affine_loss(FEATURES) / BELOW_AFFINE


def near_the_floor(teacher: Teacher) -> float:
    return (1 + ABOVE_FLOOR) * teacher.floor(FEATURES)


_ALL, _PAIR = tuple(MODELS), ("static", "attention")
SLOW = Setting(
    "Slow regime: nearly affine neurons, a whitened start, and SGD at 4e-6 for every model.",
    "icfl-slow",
    {},
    _ALL,
    _PAIR,
    # Steps this small would never recover from larger moves.
    moves={"birth_death.fraction": 0.01, "perturbation.size": 0.01},
)
FAST = Setting(
    "Fast regime: SGD at 0.1, and Adam at 0.003 for attention.",
    "icfl",
    {},
    _ALL,
    _PAIR,
    well_below_affine,
)
MISSPECIFIED = Setting(
    "Fast regime, with 7 true features.",
    "icfl",
    {"problem.teacher.num_features": 7},
    _ALL,
    _ALL,
    near_the_floor,
)
UNWHITENED = Setting(
    "Fast regime, with a teacher that is not whitened.",
    "icfl",
    {"problem.teacher.whiten": False},
    ("static",),
    ("static",),
    well_below_affine,
)


@dataclasses.dataclass(frozen=True)
class Paired:
    """A setting's runs. Those of one seed share their teacher, their start and every prompt."""

    setting: Setting
    seeds: list[dict[str, Result]]


def run_paired(settings: Sequence[Setting], seed: int, plan: Plan, update: Update) -> list[Paired]:
    """The runs share the cores, which one run of this size cannot fill."""
    studies, jobs, ended = [], {}, threading.Event()
    with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as pool:
        try:
            for setting in settings:
                own = setting._replace(keys={**setting.keys, **plan.figure1})
                studies.append(Paired(own, []))
                for index in range(plan.figure1_seeds):
                    runs: dict[str, Result] = {}
                    studies[-1].seeds.append(runs)
                    for model in own.judged if index else own.drawn:
                        call = own, model, seed + index, index > 0, lambda *_: ended.is_set()
                        jobs[pool.submit(train, *call)] = runs, model
            for done, (job, (runs, model)) in enumerate(jobs.items()):
                update("The runs of Figure 1", done, len(jobs))
                runs[model] = job.result()
        finally:
            ended.set()
            pool.shutdown(cancel_futures=True)
    return studies


def risk_of(runs: Mapping[str, Result]) -> FeatureRisk:
    risk = runs["static"].flow.objective
    assert isinstance(risk, FeatureRisk)
    return risk


def train(
    setting: Setting, model: str, seed: int, stop: bool = False, callback: Callback | None = None
) -> Result:
    """One model's run. With ``stop``, it ends at the setting's goal."""
    keys = {"seed": seed, "problem.teacher.seed": seed, **MODELS[model], **setting.keys}
    moves = setting.moves if model == "modified" else {}
    source = Source.read(setting.preset).overridden({**keys, **moves})
    config = source.config()
    if stop and setting.goal:
        assert isinstance(config.problem, NetworksTable)
        config = source.overridden(
            {"target_loss": setting.goal(teacher_of(config.problem))}
        ).config()
    return run_in_memory(config, callback)
