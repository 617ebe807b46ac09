"""The Sinkhorn divergence (Genevay, Peyré & Cuturi, 2018; Feydy et al., 2019).

The iteration is never differentiated. At its fixed point the gradient is read off the potentials,
and second derivatives solve a linear system. Inside, lengths are in units of ``sqrt(epsilon)``.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.scipy.sparse.linalg import gmres
from jax.tree_util import Partial
from jaxtyping import Array, Float

from measureflow.core.arguments import Hyperparameter, hyperparameter, whole_number
from measureflow.core.compilation import is_traced
from measureflow.core.measure import Measure, as_rows, require_measure, require_same_layers
from measureflow.core.objective import Scalar
from measureflow.errors import ComputationError, MeasureflowWarning
from measureflow.landscape.energies import Energy
from measureflow.networks.backends import Backend, require_backend
from measureflow.networks.pairs import SoftMinimum, precise_soft_minimum, soft_minimum

_LOOSEST = 0.01  # the most misplaced mass that rounding can excuse
_SMALL_VARIANCE = 1 / 8  # over epsilon: below it, a plain log-sum-exp loses the potentials' digits

_Minimum = Callable[..., SoftMinimum]


def sinkhorn_divergence(
    target: Measure, epsilon: float, *, max_iterations: int = 10_000, backend: Backend = "auto"
) -> Energy:
    """``OT(mu, target) - OT(mu, mu) / 2 - OT(target, target) / 2``.

    ``OT`` is the least mean of ``|x - y|^2 / 2`` over couplings, plus ``epsilon`` times the
    coupling's divergence from the independent one. If the iteration does not converge, that is an
    error; inside compiled code it is a warning, and the value is NaN.
    """
    checked = hyperparameter("epsilon", epsilon, above=0)
    points, _ = _centred(require_measure(target, "target"))
    with np.errstate(over="ignore"):
        is_wide = _variance(points, None) / 2 >= _SMALL_VARIANCE * checked
    solver = _Solver(
        whole_number("max_iterations", max_iterations),
        require_backend(backend),
        not is_traced(is_wide) and bool(is_wide),
    )
    own_cost, converged = _transport(solver, checked, points, None)
    constant = own_cost * _checked(solver, converged)
    return Partial(_divergence, solver, checked, target, constant)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Solver:
    max_iterations: int
    backend: Backend
    target_is_wide: bool  # then no cloud needs the precise soft minimum, and it is not compiled


class _Points(NamedTuple):
    positions: Float[Array, "points dim"]
    weights: Float[Array, " points"]

    def normalised(self, dtype: np.dtype) -> "_Points":
        """The iteration cannot converge unless both masses are equal in its own precision."""
        weights = self.weights.astype(dtype)
        return _Points(self.positions.astype(dtype), weights / weights.sum())

    def in_units(self, length: Scalar) -> "_Points":
        return self._replace(positions=self.positions / length)

    def mean(self, values: Float[Array, "points ..."]) -> Array:
        return jnp.tensordot(self.weights, values, axes=1, precision="highest")


def _divergence(
    solver: _Solver, epsilon: Hyperparameter, target: Measure, target_cost: Scalar, measure: Measure
) -> Scalar:
    require_same_layers(require_measure(measure).particles, target.particles)
    (own, centre), (other, target_centre) = _centred(measure), _centred(target)
    dtype = jnp.result_type(own.positions, other.positions)
    own, other = (cloud.normalised(dtype) for cloud in (own, other))
    cross_cost, first = _transport(solver, epsilon, own, other)
    own_cost, second = _transport(solver, epsilon, own, None)
    # Moving a cloud leaves the best coupling as it is, and adds this to its cost.
    shift, rest = centre - target_centre, own.mean(own.positions) - other.mean(other.positions)
    moving = jnp.sum(shift * (shift / 2 + rest))
    return (moving + cross_cost - (own_cost + target_cost) / 2) * _checked(solver, first * second)


def _centred(measure: Measure) -> tuple[_Points, Float[Array, " dim"]]:
    rows = as_rows(measure.particles)[0]
    points = _Points(rows, measure.weights).normalised(rows.dtype)
    centre = jax.lax.stop_gradient(points.mean(points.positions))
    return points._replace(positions=points.positions - centre), centre


def _variance(own: _Points, other: _Points | None) -> Scalar:
    """Of both centred clouds together. It is twice the cost of the independent coupling."""
    own, other = jax.lax.stop_gradient((own, other or own))
    return own.mean(jnp.sum(own.positions**2, 1)) + other.mean(jnp.sum(other.positions**2, 1))


def _transport(
    solver: _Solver, epsilon: Hyperparameter, own: _Points, other: _Points | None
) -> tuple[Scalar, Scalar]:
    """:func:`_cost`, in the clouds' own units."""
    variance, limits = _variance(own, other), jnp.finfo(own.positions.dtype)
    # Past this no digit of the cost depends on epsilon, and the squared lengths would underflow.
    largest = jnp.where(variance > 0, variance, 1) * float(limits.tiny) ** -0.4
    with np.errstate(over="ignore"):
        epsilon = jnp.minimum(jnp.asarray(epsilon, variance.dtype), largest)
    unit = jnp.sqrt(epsilon)
    cost, converged = _cost(solver, own.in_units(unit), other and other.in_units(unit))
    return epsilon * cost, converged


def _checked(solver: _Solver, converged: Scalar) -> Scalar:
    """A factor: 1 if ``converged`` is 1, and NaN if it is 0."""
    message = (
        f"Sinkhorn's iteration did not converge in {solver.max_iterations:,} steps. Raise epsilon "
        "or max_iterations. An epsilon far below the clouds' variance also needs float64."
    )

    def warn(converged: np.ndarray) -> None:
        if not np.all(converged):  # under vmap, both branches run
            warnings.warn(message, MeasureflowWarning, stacklevel=1)

    converged = jax.lax.stop_gradient(converged) > 0
    if is_traced(converged):
        jax.lax.cond(converged, lambda: None, lambda: jax.debug.callback(warn, converged))
    elif not converged:
        raise ComputationError(message)
    return jnp.where(converged, 1.0, jnp.nan)


@jax.custom_batching.custom_vmap
def _in_any(flag: Array) -> Array:
    """One flag for a whole batch, since under ``vmap`` a choice for each runs both branches."""
    return flag


_in_any.def_vmap(lambda size, batched, flags: (_in_any(flags.any()), False))


def _minimum_for(solver: _Solver, own: _Points, other: _Points | None) -> _Minimum:
    """The soft minimum that keeps the digits of these clouds' potentials."""
    if solver.target_is_wide:
        return functools.partial(soft_minimum, solver.backend)
    is_small = _in_any(_variance(own, other) < _SMALL_VARIANCE)
    return lambda *arrays, slope=False: _minimum(solver.backend, slope, is_small, *arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _minimum(backend: Backend, slope: bool, is_small: Array, *arrays: Array) -> SoftMinimum:
    precise = functools.partial(precise_soft_minimum, slope=slope)
    fast = functools.partial(soft_minimum, backend, slope=slope)
    return jax.lax.cond(is_small, precise, fast, *arrays)


def _sweep(
    minimum: _Minimum,
    own: _Points,
    other: _Points | None,
    potential: Array,
    heat: Array | float = 1,
) -> Array:
    """One iteration on the potential at ``other``, with epsilon raised ``heat`` times."""

    def transform(at: _Points, over: _Points, potential: Array) -> Array:
        x, y = at.positions * heat**-0.5, over.positions * heat**-0.5
        return heat * minimum(x, y, over.weights, potential / heat).value

    if other is None:  # the mean converges in a few steps, where alternating would oscillate
        return (potential + transform(own, own, potential)) / 2
    return transform(other, own, transform(own, other, potential))


class _Progress(NamedTuple):
    iteration: Array
    heat: Array
    potential: Array
    previous: Array
    streak: Array  # iterations since the momentum was last dropped
    unfinished: Array


def _iterate(solver: _Solver, own: _Points, other: _Points | None) -> _Progress:
    """Halve epsilon down to its value, then iterate with Nesterov's momentum and restarts."""
    over, minimum = other or own, _minimum_for(solver, own, other)
    rounding, variance = jnp.finfo(over.positions.dtype).eps, _variance(own, other)
    # The potentials, which are the first variation, are no larger than the variance.
    tolerance = rounding**0.5 * jnp.clip(variance, _SMALL_VARIANCE * solver.target_is_wide, 1)

    def advance(now: _Progress) -> _Progress:
        ahead = now.potential + now.streak / (now.streak + 3) * (now.potential - now.previous)
        potential = _sweep(minimum, own, other, ahead, now.heat)
        misplaced = over.mean(jnp.abs(jnp.expm1(jnp.minimum(ahead - potential, 30))))
        allowed = tolerance + jnp.minimum(2 * rounding * over.mean(abs(potential)), _LOOSEST)
        rising = over.mean((potential - ahead) * (potential - now.potential)) > 0
        return _Progress(
            now.iteration + 1,
            jnp.maximum(now.heat / 2, 1),
            potential,
            now.potential,
            jnp.where(rising & (now.heat == 1) & (other is not None), now.streak + 1, 0),
            jnp.isfinite(misplaced) & ((now.heat > 1) | (misplaced > allowed)),
        )

    zeros, heat = jnp.zeros_like(over.weights), jnp.maximum(variance, 1)
    start = _Progress(jnp.int32(0), heat, zeros, zeros, jnp.zeros_like(heat), jnp.bool(True))
    return jax.lax.while_loop(
        lambda now: now.unfinished & (now.iteration < solver.max_iterations), advance, start
    )


def _potential(solver: _Solver, own: _Points, other: _Points | None) -> tuple[Array, Scalar]:
    """The potential at ``other``, and 1 if the iteration converged or else 0."""
    found = _iterate(solver, *jax.lax.stop_gradient((own, other)))
    minimum = _minimum_for(solver, own, other)

    def residual(potential: Array) -> Array:
        # Two clouds' potentials can trade a constant, so one's mean is held still.
        drift = 0 if other is None else other.mean(potential - found.potential)
        return _sweep(minimum, own, other, potential) - potential - drift

    def by_gmres(operator: Callable[[Array], Array], right: Array) -> Array:
        limits, most = jnp.finfo(right.dtype), solver.max_iterations // 20 + 1
        size = jnp.maximum(abs(right).max(), limits.tiny)  # GMRES takes a small vector for 0
        tolerance = float(limits.eps) ** 0.75
        return size * gmres(operator, right / size, tol=tolerance, maxiter=most)[0]

    def solve_linear(operator: Callable[[Array], Array], right: Array) -> Array:
        # GMRES's tolerance depends on its right side, so reverse mode cannot transpose it.
        return jax.lax.custom_linear_solve(operator, right, by_gmres, transpose_solve=by_gmres)

    potential = jax.lax.custom_root(residual, found.potential, lambda _, at: at, solve_linear)
    return potential, 1 - found.unfinished.astype(potential.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@functools.partial(jax.jit, static_argnums=0)
def _cost(solver: _Solver, own: _Points, other: _Points | None) -> tuple[Scalar, Scalar]:
    """The cost from ``own`` to ``other``, or to itself, and whether it converged."""
    potential, converged = _potential(solver, own, other)
    over = other or own
    answer = _minimum_for(solver, own, other)(own.positions, *over, potential).value
    return own.mean(answer) + over.mean(potential), converged


def _cost_jvp(
    solver: _Solver,
    clouds: tuple[_Points, _Points | None],
    changes: tuple[_Points, _Points],
) -> tuple[tuple[Scalar, Scalar], tuple[Scalar, Scalar]]:
    (own, other), over = clouds, clouds[1] or clouds[0]
    potential, converged = _potential(solver, own, other)
    minimum = _minimum_for(solver, own, other)
    answer, slope = minimum(own.positions, *over, potential, slope=True)

    def change(cloud: _Points, values: Array, slopes: Array, moves: _Points) -> Scalar:
        terms = zip((cloud.weights[:, None] * slopes, values), moves, strict=True)
        products = (jnp.sum(a * b) for a, b in terms if not isinstance(b, SymbolicZero))
        return sum(products, jnp.zeros_like(converged))

    if other is None:
        tangent = 2 * change(own, answer, slope, changes[0])
    else:
        back = minimum(other.positions, *own, answer, slope=True)
        tangent = change(own, answer, slope, changes[0]) + change(other, *back, changes[1])
    value = own.mean(answer) + over.mean(potential)
    return (value, converged), (tangent, jnp.zeros_like(converged))


_cost.defjvp(_cost_jvp, symbolic_zeros=True)
