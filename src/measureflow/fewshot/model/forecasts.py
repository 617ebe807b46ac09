"""Every member's answers for many tasks at once."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from threadpoolctl import threadpool_limits

from measureflow.fewshot.model.domain import Domain
from measureflow.fewshot.model.posterior import Conditional
from measureflow.tables.encoding import Compact

_BLOCK_ROWS = 2048  # small enough for a block's hidden layer to stay in cache
_MOST_THREADS = 4
_FEW_QUERIES = 16

Indices = Int[np.ndarray, " rows"]
PerRow = Float[np.ndarray, " rows"]


class Context(NamedTuple):
    """Known rows, each with its task's number."""

    table: Compact
    y: PerRow
    tasks: Indices

    def part(self, rows: np.ndarray | slice) -> "Context":
        return Context(*(column[rows] for column in self))


class Forecasts(NamedTuple):
    """Each member's answer for each query row."""

    means: Float[np.ndarray, "members rows"]
    variances: Float[np.ndarray, "members rows"]
    misfits: Float[np.ndarray, "members rows"]  # for each context row; near 1 when the prior holds
    context_rows: Indices

    def of(self, members: Sequence[int]) -> "Forecasts":
        means, variances, misfits, context_rows = self
        chosen = list(members)
        return Forecasts(means[chosen], variances[chosen], misfits[chosen], context_rows)

    def blend(self, weights: Float[np.ndarray, " members"]) -> tuple[PerRow, PerRow, PerRow]:
        """The mixture's mean and variance, and the members' geometric mean misfit."""
        mean = weights @ self.means
        variance = weights @ (self.variances + (self.means - mean) ** 2)
        return mean, variance, np.exp(weights @ np.log(self.misfits + 1e-12))


def forecast(
    domain: Domain,
    members: Sequence[Conditional],
    context: Context,
    query: Compact,
    tasks: Indices,
    workers: int = 1,
) -> Forecasts:
    """Predict each query row from its own task's context, in batches of like-sized tasks."""
    num_tasks = max(tasks.max(initial=0), context.tasks.max(initial=0)) + 1
    known, asked = (np.bincount(t, minlength=num_tasks) for t in (context.tasks, tasks))
    known_start, asked_start = np.cumsum(known) - known, np.cumsum(asked) - asked
    known_order = canonical_order(context)
    asked_order = np.argsort(tasks, kind="stable")
    means, variances = np.empty((2, len(members), len(query)))
    misfits = np.empty((len(members), num_tasks))

    def answer(batch: Indices) -> None:
        rows = known_order[known_start[batch, None] + np.arange(known[batch[0]])]
        inputs = domain.place(context.table[rows])
        posteriors = [member.adapt(inputs, context.y[rows]) for member in members]
        misfits[:, batch] = [posterior.misfit for posterior in posteriors]
        for start in range(0, longest := asked[batch].max(), _BLOCK_ROWS):
            places = np.arange(start, min(start + _BLOCK_ROWS, longest))
            # A task with fewer queries than its batch mates repeats its last one.
            places = np.minimum(places, asked[batch, None] - 1)
            rows = asked_order[asked_start[batch, None] + places]
            inputs = domain.place(query[rows])
            for i, posterior in enumerate(posteriors):
                means[i, rows], variances[i, rows] = posterior.moments(inputs)

    batches = list(_batches(known, asked))
    if len(query) > 4 * _BLOCK_ROWS and min(len(batches), workers) > 1:
        # The matrices are too small for BLAS to share out, so threads take whole batches.
        threads = min(workers, _MOST_THREADS)
        with threadpool_limits(1, "blas"), ThreadPoolExecutor(threads) as pool:
            list(pool.map(answer, batches))
    else:
        for batch in batches:
            answer(batch)
    return Forecasts(
        means, variances, misfits[:, tasks] / np.maximum(known[tasks], 1), known[tasks]
    )


def canonical_order(rows: Context) -> Indices:
    """An order by task that does not depend on the order in which the rows came."""
    weights = np.sqrt(np.arange(2, rows.table.shape[1] + 2) + np.pi)
    columns = zip(rows.table.T, weights, strict=True)
    tie_breaker = sum(np.nan_to_num(column) * weight for column, weight in columns)
    return np.lexsort((np.asarray(tie_breaker), rows.y, rows.tasks))


def _batches(known: Indices, asked: Indices) -> Iterator[Indices]:
    """Tasks with one context size, and query counts that are few or within a factor of 1.4."""
    tasks = np.flatnonzero(asked)
    shapes = known[tasks] * 128 + np.ceil(2 * np.log2(asked[tasks].clip(_FEW_QUERIES))).astype(int)
    for shape in np.unique(shapes):
        alike = tasks[shapes == shape]
        size = max(1, _BLOCK_ROWS // max(known[alike[0]], asked[alike].max()))
        yield from np.split(alike, range(size, len(alike), size))
