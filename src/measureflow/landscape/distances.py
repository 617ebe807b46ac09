"""Wasserstein distances between particle clouds. All of a particle's arrays count as one point."""

import math

import jax
import numpy as np
from jaxtyping import Float

from measureflow.core.arguments import plain_number, whole_number
from measureflow.core.measure import Measure, unrounded
from measureflow.errors import ComputationError, InputError

Points = Float[np.ndarray, "particles dim"]
Weights = Float[np.ndarray, " particles"]
Matrix = Float[np.ndarray, "first second"]

_MAX_PARTICLES = 5000
_ROUNDED_MASS = 1e-13
_LEAST_COST = 1e-8  # of the greatest, for a plan that the solvers can be trusted to have found
_BISECTIONS = 100


def wasserstein(first: Measure, second: Measure, order: float = 2) -> float:
    """The exact distance W1, W2 or W of any ``order`` of at least 1, for up to 5,000 particles.

    On a line there is no limit.
    """
    order = plain_number("order", order, at_least=1)
    (x, p), (y, q) = _clouds(first, second)
    if x.shape[1] == 1:
        return _distance_on_line(x[:, 0], p, y[:, 0], q, order)
    if max(len(x), len(y)) > _MAX_PARTICLES:
        raise InputError(
            f"An exact distance takes at most {_MAX_PARTICLES} particles a cloud; got {len(x)} and "
            f"{len(y)}. Use sliced_wasserstein."
        )
    from scipy.spatial.distance import cdist  # here, or every run would wait for it

    return _distance(cdist(x, y), p, q, order)


def sliced_wasserstein(
    first: Measure, second: Measure, order: float = 2, *, directions: int = 256, seed: int = 0
) -> float:
    """The distance between projections on random lines, averaged in its ``order``-th power.

    It costs O(N log N) a direction, and is never above the exact distance.
    """
    order = plain_number("order", order, at_least=1)
    (x, p), (y, q) = _clouds(first, second)
    generator = np.random.default_rng(whole_number("seed", seed, at_least=0))
    lines = generator.standard_normal((whole_number("directions", directions), x.shape[1]))
    lines /= np.linalg.norm(lines, axis=1, keepdims=True)
    distances = np.array([_distance_on_line(x @ line, p, y @ line, q, order) for line in lines])
    return _power_mean(distances, np.full(len(lines), 1 / len(lines)), order)


def _clouds(first: Measure, second: Measure) -> list[tuple[Points, Weights]]:
    if not isinstance(first, Measure) or not isinstance(second, Measure):
        raise InputError("A distance needs two measures. Wrap arrays with Measure.of(...).")
    shapes = [jax.tree.map(lambda x: x.shape[1:], each.particles) for each in (first, second)]
    if shapes[0] != shapes[1]:
        raise InputError(f"The clouds' particles differ in shape: {shapes[0]} and {shapes[1]}.")
    clouds = []
    for measure in (first, second):
        leaves = [unrounded(leaf) for leaf in jax.tree.leaves(measure.particles)]
        points = np.hstack([leaf.reshape(measure.size, -1) for leaf in leaves])
        if not np.isfinite(points).all():
            raise InputError("A cloud has particles that are not finite, so it has no distance.")
        weights = unrounded(measure.weights)
        clouds.append((points, weights / math.fsum(weights)))
    return clouds


def _power_mean(lengths: Weights, masses: Weights, order: float) -> float:
    """No power here overflows, and a mass that only rounding moves counts for nothing."""
    lengths, masses = lengths[masses > _ROUNDED_MASS], masses[masses > _ROUNDED_MASS]
    longest = lengths.max()
    return float(longest and longest * (masses @ (lengths / longest) ** order) ** (1 / order))


def _distance_on_line(x: Weights, p: Weights, y: Weights, q: Weights, order: float) -> float:
    """On a line the best plan matches quantiles."""
    by_x, by_y = np.argsort(x), np.argsort(y)
    below_x, below_y = _quantiles(p[by_x]), _quantiles(q[by_y])
    levels = np.sort(np.concatenate([[0, 1], below_x, below_y]))
    middles = (levels[1:] + levels[:-1]) / 2
    gaps = x[by_x][np.searchsorted(below_x, middles)] - y[by_y][np.searchsorted(below_y, middles)]
    return _power_mean(np.abs(gaps), np.diff(levels), order)


def _quantiles(weights: Weights) -> Weights:
    totals = np.cumsum(weights / weights.max())  # whole numbers, if the weights are equal
    return totals[:-1] / totals[-1]


def _distance(lengths: Matrix, p: Weights, q: Weights, order: float) -> float:
    """Solvers cannot see costs far below the greatest, so lengths are capped, by bisection.

    A cap raises no plan's cost, so a best plan that uses no capped length is best without it too.
    """
    cap = high = lengths.max()
    if cap == 0:
        return 0.0
    low = lengths[lengths > 0].min() / 2
    for _ in range(_BISECTIONS):
        used, masses = _best_plan(np.minimum(lengths / cap, 1) ** order, p, q)
        found = _power_mean(lengths[used], masses, order)
        if lengths[used][masses > _ROUNDED_MASS].max() > cap:
            low = cap
        elif found == 0 or (found / cap) ** order >= _LEAST_COST:
            return found
        else:
            high = cap
        guess = found * math.sqrt(_LEAST_COST) ** (-1 / order)
        cap = guess if low < guess < high else math.sqrt(low) * math.sqrt(high)
    raise ComputationError(
        f"At order {order:g} these clouds' costs span more digits than the solver holds. "
        "Use a lower order."
    )


def _best_plan(cost: Matrix, p: Weights, q: Weights) -> tuple[tuple[np.ndarray, ...], Weights]:
    """The pairs between which mass moves, and how much."""
    if len(p) == len(q) and np.ptp(p) == np.ptp(q) == 0:  # then a best plan is a permutation
        from scipy.optimize import linear_sum_assignment

        return linear_sum_assignment(cost), p
    import ot  # which takes seconds

    plan, log = ot.emd(p, q, cost, numItermax=10**9, log=True)
    if log["warning"]:
        raise ComputationError(f"The transport plan was not found: {log['warning']}")
    return plan.nonzero(), plan[plan.nonzero()]
