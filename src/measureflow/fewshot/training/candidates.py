"""Which models are worth trying on a table."""

from typing import NamedTuple

import numpy as np

from measureflow.fewshot.model.families import Family, could_be_count
from measureflow.fewshot.model.target import TargetRange
from measureflow.fewshot.model.warp import Warp
from measureflow.fewshot.training.episodes import TaskTable
from measureflow.tables.encoding import Basis

SMALL_TASKS, SMALL_ROWS, _SMALL_INPUTS = 120, 2000, 16
_MOST_INPUTS = 100  # plain ones, for a mixed model
_STEADY = "varying noise", "task scale"


class Network(NamedTuple):
    """``off`` names parts of its prior that are left out."""

    name: str
    family: Family | None
    warp: Warp
    kl_weight: float  # 1 is variational Bayes
    off: tuple[str, ...] = ()


class Mixed(NamedTuple):
    name: str
    family: Family | None
    warp: Warp


Candidate = Network | Mixed


def candidates_for(
    tasks: TaskTable, target: TargetRange, basis: Basis, attention: bool, exposure: int | None
) -> list[Candidate]:
    """In the order of their families, the likelier first. ``exposure`` is its cell, if any."""
    inputs, y = len(basis.source), np.round(tasks.y * target.unit)
    if attention or not np.ptp(tasks.y):
        return _normal_networks(tasks.y, _STEADY * target.is_binary)
    if target.is_binary:
        return _discrete(Family("yes/no"), target, inputs)
    if exposure is not None:  # which only the mixed model can hold to a slope of one
        family = Family("count", exposure=int(np.searchsorted(basis.source, exposure)))
        top = float(np.max(np.log1p(y) - np.log(tasks.table[:, exposure])))
        return [Mixed("mixed, count", family._replace(top=top), Warp(0.0, 0.0, 1 / target.unit))]
    # On a large table of numbers the networks are as good as the mixed model.
    counts, small = [], len(tasks.sizes) <= SMALL_TASKS and len(y) <= SMALL_ROWS
    if target.is_whole and could_be_count(y):
        counts = _discrete(Family("count", top=float(np.log1p(y.max()))), target, inputs)
    with_mixed = inputs <= _MOST_INPUTS if counts else small and inputs <= _SMALL_INPUTS
    mixed = [Mixed("mixed", None, Warp.fit(tasks.y))] if with_mixed else []
    return [*counts, *mixed, *_normal_networks(tasks.y)]


def _discrete(family: Family, target: TargetRange, inputs: int) -> list[Candidate]:
    warp = Warp(0.0, 0.0, 1 / target.unit)
    mixed = [Mixed(f"mixed, {family.name}", family, warp)] if inputs <= _MOST_INPUTS else []
    return [
        *mixed,
        Network(f"sparse, {family.name}", family, warp, 1.0, (*_STEADY, "noise")),
        Network(f"flexible, {family.name}", family, warp, 0.2, (*_STEADY, "noise")),
    ]


def _normal_networks(y: np.ndarray, off: tuple[str, ...] = ()) -> list[Candidate]:
    """A yes/no has parts ``off``, as a variance that is free to vary would chase its runs."""
    networks: list[Candidate] = [
        Network("sparse", None, Warp.fit(y), 1.0, off),
        Network("flexible", None, Warp.fit(y), 0.2, off),
    ]
    if not off and y.min() >= 0 and y.mean() > np.median(y) + 0.05 * y.std():
        knee = float(np.quantile(y[y > 0], 0.2))
        networks.append(Network("logarithmic", None, Warp.fit(y, knee), 0.3))
    return networks
