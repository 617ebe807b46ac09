"""The sizes of the polynomial experiments, and the runs that they are made of."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from measureflow.core.measure import Measure, Prior
from measureflow.core.objective import Objective
from measureflow.flow.driver import Runner, drive, initial_state
from measureflow.flow.flow import Flow
from measureflow.flow.result import Result
from measureflow.flow.steppers import GradientDescent
from measureflow.learnability.activations import DEFAULT_ACTIVATION
from measureflow.papers.sections import Update
from measureflow.sparse import MeanFieldRisk, NetworkRisk, Target

Item = TypeVar("Item")

STEP_SIZE = 0.05
HORIZON = 20.0


@dataclasses.dataclass(frozen=True)
class Plan:
    width: int = 128
    dimensions: tuple[int, ...] = (100, 300, 1000)
    multiples: tuple[int, ...] = (1, 5)  # of the first of those, for ``check --simulate``
    noise_free: tuple[int, int] = (1000, 512)  # d, and neurons
    flow_dimensions: tuple[int, ...] = (100, 1000, 10_000, 100_000)
    escape_dimensions: tuple[tuple[int, ...], ...] = ((30, 100, 300, 1000), (30, 100, 300))
    escape_seeds: int = 3
    staged_dimensions: tuple[int, ...] = (10, 100, 1000)
    sampled_dimensions: tuple[int, ...] = (10, 100)
    staged_batch_size: int = 10_000
    losses: tuple[str, ...] = ("squared", "absolute", "Huber")
    remedy_dimensions: tuple[int, ...] = (50, 200, 800)
    remedy_seeds: int = 2
    reuse_dimensions: tuple[int, ...] = (50, 200)
    samples_per_input: tuple[int, ...] = (4, 16, 64)
    reuse_step_sizes: tuple[float, ...] = (0.2, 1.0, 3.0)


FULL = Plan()


def sgd(
    target: str,
    input_dim: int,
    activation: str = DEFAULT_ACTIVATION,
    *,
    loss: str = "squared",
    bias: bool = False,
    width: int = FULL.width,
    **options: Any,
) -> Result:
    """One-pass SGD with as many samples in a batch as there are inputs."""
    risk = NetworkRisk(
        Target(target, input_dim), activation, batch_size=input_dim, loss=loss, bias=bias
    )
    return descend(risk, risk.prior, width, **options)


def noise_free(target: str, input_dim: int, width: int, **options: Any) -> Result:
    risk = NetworkRisk(Target(target, input_dim))
    return descend(risk, risk.prior, width, **options)


def limit(target: str, activation: str = DEFAULT_ACTIVATION, **options: Any) -> Result:
    with jax.enable_x64(True):
        risk = MeanFieldRisk(target, activation)
        return descend(risk, risk.start(), None, **options)


def descend(
    risk: Objective,
    start: Prior | Measure,
    width: int | None,
    *,
    horizon: float = HORIZON,
    step_size: float = STEP_SIZE,
    record_every: int = 10,
    target_loss: float | None = None,
    seed: int = 0,
) -> Result:
    flow = Flow(risk, GradientDescent(step_size))
    runner = Runner(
        flow,
        initial_state(flow, start, width, seed),
        steps=round(horizon / step_size),
        record_every=record_every,
        target_loss=target_loss,
    )
    return drive([runner])[0]


def counted(update: Update, label: str, items: Iterable[Item]) -> Iterator[Item]:
    """``items``, with the progress through them reported."""
    items = list(items)
    for done, item in enumerate(items):
        update(label, done, len(items))
        yield item
    update(label, len(items), len(items))


def largest_gap(one: Result, other: Result) -> float:
    return float(np.abs(one.history["loss"] - other.history["loss"]).max())


def crossing_time(result: Result, level: float) -> float:
    """When the loss first fell to ``level``, between two records; NaN if it never did."""
    time, loss = result.history["time"], result.history["loss"]
    below = np.flatnonzero(loss <= level)
    if not len(below):
        return math.nan
    around = [below[0], max(below[0] - 1, 0)]
    return float(np.interp(level, loss[around], time[around]))


def by_dimension(dimensions: Sequence[int], values: Iterable[float], form: str) -> str:
    return ", ".join(f"{x:{form}} at d = {d:,}" for x, d in zip(values, dimensions, strict=True))
