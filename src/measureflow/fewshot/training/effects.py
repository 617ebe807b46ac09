"""What a network leaves unsaid about the shared mean: effects between tasks, and all doubt.

An input that is constant within a task has one observation for each task, and the penalty that
switches off inputs takes it for noise. So the formula's terms are fitted to the network's residuals
by generalised least squares, under the network's own covariance within a task. The fit gives
the intervals for what is shared, and its effects between tasks join the prediction. A study is run
to measure those, so it keeps them whole. A larger table keeps the clear ones.
"""

import dataclasses

import numpy as np

from measureflow.fewshot.model.member import Member
from measureflow.fewshot.model.readouts import squares, whitener_of
from measureflow.fewshot.model.terms import Effects
from measureflow.fewshot.training.candidates import SMALL_TASKS
from measureflow.fewshot.training.episodes import TaskNumbers, TaskTable
from measureflow.fewshot.training.formula import Grouped
from measureflow.tables.encoding import Basis

_ROWS, _TASK_ROWS = 16_000, 48
_CLEAR = 3.0  # times the squared size that chance gives a group of terms


def with_effects(
    member: Member, shared: Grouped, basis: Basis, tasks: TaskTable, order: TaskNumbers
) -> Member:
    """A large table is judged by its first tasks in ``order``."""
    chosen = order[: _ROWS // min(_TASK_ROWS, tasks.sizes.max())]
    table, y, present = tasks.padded(chosen, _TASK_ROWS)
    inputs, prior, scales = basis.expand(table), member.prior, np.exp(shared.likely_log_sizes())
    rows = prior.rows(inputs)
    z, noise = member.measured(rows, y, present)
    whitener, freedom = whitener_of(prior.covariance(rows, rows), noise), prior.freedom()
    terms = whitener.mT @ (shared.terms(inputs.plain) * scales)
    targets = whitener.mT @ np.stack([z - rows.mean, z], -1)
    # A task that scatters more counts for less, as in the Student-t process.
    weights = (freedom + present.sum(1)) / (freedom - 2 + squares(targets[..., 0]))
    weighted = terms * weights[:, None, None]
    root = whitener_of(np.tensordot(weighted, terms, ((0, 1), (0, 1))), 1.0)
    missed, whole = (targets.mT @ weighted).transpose(1, 0, 2) @ root @ root.T
    fitted = missed.sum(0)
    # James and Stein's factor, by the larger of an effect and what the network missed of it.
    chance, *sizes = (
        np.bincount(shared.group, part)
        for part in (squares(missed.T), fitted**2, whole.sum(0) ** 2)
    )
    kept = (1 - _CLEAR * chance / np.maximum(*sizes).clip(1e-300)).clip(0)[shared.group]
    kept = shared.between * (kept if len(order) > SMALL_TASKS else 1.0)
    effects = Effects(
        shared.terms, scales * fitted * kept, scales[:, None] * root, scales * fitted * (1 - kept)
    )
    return dataclasses.replace(member, prior=prior._replace(effects=effects))
