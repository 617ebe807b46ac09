"""Wasserstein distances between particle clouds. All of a particle's arrays count as one point."""

import importlib.util
import math

import jax
import numpy as np
from jaxtyping import Float
from scipy import optimize, sparse
from scipy.spatial.distance import cdist

from measureflow.core.arguments import hyperparameter, whole_number
from measureflow.core.measure import Measure
from measureflow.errors import ComputationError, InputError

Points = Float[np.ndarray, "particles dim"]
Weights = Float[np.ndarray, " particles"]

_MAX_PARTICLES = 5000
_MAX_PROGRAM_PAIRS = 250_000  # beyond this a general solver takes minutes, and POT's seconds


def wasserstein(first: Measure, second: Measure, order: float = 2) -> float:
    """The exact distance W1, W2 or W of any ``order`` of at least 1, for up to 5,000 particles.

    Clouds with unequal weights or unrelated sizes need the ``transport`` extra once they have over
    250,000 pairs. On a line there is no limit.
    """
    order = float(hyperparameter("order", order, at_least=1))
    (x, p), (y, q) = _clouds(first, second)
    if x.shape[1] == 1:
        return float(_cost_on_line(x[:, 0], p, y[:, 0], q, order) ** (1 / order))
    if max(len(x), len(y)) > _MAX_PARTICLES:
        raise InputError(
            f"An exact distance takes at most {_MAX_PARTICLES} particles a cloud; got {len(x)} and "
            f"{len(y)}. Use sliced_wasserstein."
        )
    cost = cdist(x, y) ** order
    largest = cost.max() or 1.0  # the solvers' tolerances are absolute
    return float((largest * _least_cost(cost / largest, p, q)) ** (1 / order))


def sliced_wasserstein(
    first: Measure, second: Measure, order: float = 2, *, directions: int = 256, seed: int = 0
) -> float:
    """The distance between projections on random lines, averaged in its ``order``-th power.

    It costs O(N log N) a direction, and is never above the exact distance.
    """
    order = float(hyperparameter("order", order, at_least=1))
    (x, p), (y, q) = _clouds(first, second)
    generator = np.random.default_rng(whole_number("seed", seed, at_least=0))
    lines = generator.standard_normal((whole_number("directions", directions), x.shape[1]))
    lines /= np.linalg.norm(lines, axis=1, keepdims=True)
    costs = [_cost_on_line(x @ line, p, y @ line, q, order) for line in lines]
    return float(np.mean(costs) ** (1 / order))


def _clouds(first: Measure, second: Measure) -> list[tuple[Points, Weights]]:
    if not isinstance(first, Measure) or not isinstance(second, Measure):
        raise InputError("A distance needs two measures. Wrap arrays with Measure.of(...).")
    shapes = [jax.tree.map(lambda x: x.shape[1:], each.particles) for each in (first, second)]
    if shapes[0] != shapes[1]:
        raise InputError(f"The clouds' particles differ in shape: {shapes[0]} and {shapes[1]}.")
    clouds = []
    for measure in (first, second):
        leaves = [np.asarray(leaf, float) for leaf in jax.tree.leaves(measure.particles)]
        points = np.hstack([leaf.reshape(measure.size, -1) for leaf in leaves])
        if not np.isfinite(points).all():
            raise InputError("A cloud has particles that are not finite, so it has no distance.")
        weights = np.asarray(measure.weights, float)
        clouds.append((points, weights / weights.sum()))
    return clouds


def _cost_on_line(x: Weights, p: Weights, y: Weights, q: Weights, order: float) -> float:
    """On a line the best plan matches quantiles."""
    by_x, by_y = np.argsort(x), np.argsort(y)
    below_x, below_y = np.cumsum(p[by_x])[:-1], np.cumsum(q[by_y])[:-1]
    levels = np.sort(np.concatenate([[0, 1], below_x, below_y]))
    middles = (levels[1:] + levels[:-1]) / 2
    gaps = x[by_x][np.searchsorted(below_x, middles)] - y[by_y][np.searchsorted(below_y, middles)]
    return float(np.diff(levels) @ np.abs(gaps) ** order)


def _least_cost(cost: Float[np.ndarray, "first second"], p: Weights, q: Weights) -> float:
    rows, columns = cost.shape
    common = math.lcm(rows, columns)
    if np.ptp(p) == np.ptp(q) == 0 and (rows == columns or common <= 2048):
        # With equal masses a best plan is a permutation.
        cost = cost.repeat(common // rows, axis=0).repeat(common // columns, axis=1)
        return float(cost[optimize.linear_sum_assignment(cost)].mean())
    if cost.size <= _MAX_PROGRAM_PAIRS:
        marginals = sparse.vstack(
            [
                sparse.kron(sparse.eye(rows), np.ones((1, columns))),
                sparse.kron(np.ones((1, rows)), sparse.eye(columns)),
            ]
        )
        plan = optimize.linprog(cost.ravel(), A_eq=marginals, b_eq=np.r_[p, q] * rows)
        if not plan.success:
            raise ComputationError(f"The transport plan was not found: {plan.message}")
        return max(float(plan.fun), 0.0) / rows
    if importlib.util.find_spec("ot") is None:
        raise InputError(
            f"Clouds of {rows} and {columns} particles with unequal masses need POT. Install "
            "measureflow[transport], or use sliced_wasserstein."
        )
    import ot

    return float(ot.emd2(p, q, cost, numItermax=10**9))
