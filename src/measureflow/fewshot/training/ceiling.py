"""Hold a count's mean over all tasks to what the tasks showed.

Tasks with few events or none widen the normal law of log rates. Its upper tail then promises rates
that no task has, and these rule the mean. So the tail is cut where the mean comes out right.
"""

import dataclasses
from typing import TypeVar

import numpy as np

from measureflow.fewshot.model.domain import Domain
from measureflow.fewshot.model.families import HIGHEST_CEILING
from measureflow.fewshot.model.member import Member
from measureflow.fewshot.model.mixed import MixedMember
from measureflow.fewshot.training.episodes import TaskNumbers, TaskTable

Fitted = TypeVar("Fitted", Member, MixedMember)

_ROWS, _TASK_ROWS = 4000, 12
# A lower one would also cut the tail of tasks that differ little, for a shortfall that is chance.
_CEILINGS = np.geomspace(2, HIGHEST_CEILING, 7)


def with_ceiling(member: Fitted, domain: Domain, tasks: TaskTable, order: TaskNumbers) -> Fitted:
    """A large table is judged by its first tasks in ``order``."""
    if (family := member.family) is None or not family.is_count:
        return member
    table, y, present = tasks.padded(
        order[: _ROWS // min(_TASK_ROWS, tasks.sizes.max())], _TASK_ROWS
    )
    nothing, rows = domain.place(table[:, :0]), domain.place(table)

    def capped(ceiling: float) -> Fitted:
        return dataclasses.replace(member, family=family._replace(ceiling=float(ceiling)))

    means: list[np.ndarray] = [
        capped(ceiling).adapt(nothing, y[:, :0]).moments(rows)[0] for ceiling in _CEILINGS
    ]
    totals = member.warp.forward(np.sum([*means, y], -1, where=present))
    expected, seen = totals[:-1], totals[-1]
    # The quasi-likelihood's weights, so that a few busy tasks do not decide.
    weights = 1 / (1 + expected[-1])
    return capped(np.interp(seen @ weights, expected @ weights, _CEILINGS))
