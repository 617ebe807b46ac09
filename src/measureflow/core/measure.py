"""A probability measure held as a weighted cloud of particles."""

import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from measureflow.core.compilation import is_traced
from measureflow.errors import InputError
from measureflow.forks import require_working_jax

Particles: TypeAlias = PyTree[Float[Array, "particles ..."]]

Prior = Callable[[PRNGKeyArray, int], Particles]
"""A law to draw particles from: ``prior(key, count)``."""

_unrounded: dict[int, np.ndarray] = {}  # by the id of the float32 array made from it


class Measure(eqx.Module):
    """The measure ``sum_j weights[j] * delta(particles[j])``.

    ``particles`` is an array, or any pytree of arrays, whose leading axis counts particles.
    The constructor checks nothing, because derivatives in the weights leave the simplex:
    build measures from your own data with :meth:`of`.
    """

    particles: Particles
    weights: Float[Array, " particles"]

    @classmethod
    def of(cls, particles: Any, weights: Any = None) -> "Measure":
        """A checked measure. Weights are equal by default, and are scaled to sum to one."""
        require_working_jax()
        particles = jax.tree.map(_as_float, particles, is_leaf=_is_array_in_lists)
        leaves = jax.tree.leaves(particles)
        shapes = [leaf.shape for leaf in leaves]
        if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
            raise InputError(
                "Particles must be arrays that share a non-empty leading axis, one row a particle; "
                f"got shapes {shapes}."
            )
        count, dtype = shapes[0][0], leaves[0].dtype
        if weights is None:
            return cls(particles, jnp.asarray(np.full(count, 1 / count, dtype)))
        weights = _as_float(weights)
        if weights.shape != (count,):
            raise InputError(f"weights must have shape ({count},); got {weights.shape}.")
        scaled = weights.astype(dtype) / weights.astype(dtype).sum()
        if not is_traced(weights):
            if not np.all(np.isfinite(weights) & (np.asarray(weights) > 0)):
                raise InputError(
                    "weights must be positive and finite; drop particles of weight zero."
                )
            _remember(scaled, unrounded(weights) / unrounded(weights).sum())
        return cls(particles, scaled)

    @property
    def size(self) -> int:
        """The number of particles."""
        return self.weights.shape[0]

    def expect(self, function: Callable[[Any], PyTree[Array]]) -> PyTree[Array]:
        """The integral of ``function``, which is given one particle at a time."""
        values = jax.vmap(function)(self.particles)
        return jax.tree.map(
            lambda value: jnp.tensordot(self.weights, value, axes=1, precision="highest"), values
        )

    def moved_to(self, particles: Particles) -> "Measure":
        """The same weights at other positions."""
        return require_measure(Measure(particles, self.weights))


def require_measure(measure: Measure, name: str = "measure") -> Measure:
    """``measure``, if it is one, with a weight for each particle."""
    if not isinstance(measure, Measure):
        raise InputError(
            f"{name} must be a Measure; got a {type(measure).__name__}. "
            "Wrap arrays with Measure.of(...)."
        )
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(measure.particles)]
    if {shape[:1] for shape in shapes} != {(measure.size,)}:
        raise InputError(
            f"The particles must be arrays with a row for each of the {measure.size} weights; got "
            f"shapes {shapes!r:.80}. Build a measure of another size with Measure.of(...)."
        )
    return measure


def require_same_layers(particles: Particles, target: Particles) -> None:
    """Refuse clouds whose coordinates do not correspond.

    A bare array stands for any single layer, and an axis of length 1 makes no difference.
    """
    clouds = particles, target
    own, other = (
        [[size for size in leaf.shape[1:] if size != 1] for leaf in jax.tree.leaves(cloud)]
        for cloud in clouds
    )
    is_named = not any(map(eqx.is_array, clouds))
    if own != other or (is_named and len(set(map(jax.tree.structure, clouds))) > 1):
        shapes = [jax.tree.map(lambda leaf: leaf.shape[1:], cloud) for cloud in clouds]
        raise InputError(
            f"A particle has the shape {shapes[0]}, but a point of the target has {shapes[1]}."
        )


def per_particle(values: Float[Array, " particles"], leaf: Array) -> Float[Array, "particles ..."]:
    """``values`` reshaped to broadcast along the leading axis of ``leaf``."""
    return values.reshape(values.shape + (1,) * (leaf.ndim - 1))


def particle_dimension(measure: Measure) -> int:
    """The number of coordinates of one particle, over all its leaves."""
    return sum(leaf.size for leaf in jax.tree.leaves(measure.particles)) // measure.size


def as_rows(particles: Particles) -> tuple[Array, Callable[[Array], Particles]]:
    """The particles as the rows of one matrix, and the way back."""
    _, unflatten = ravel_pytree(jax.tree.map(lambda leaf: leaf[0], particles))
    return jax.vmap(lambda one: ravel_pytree(one)[0])(particles), jax.vmap(unflatten)


def require_draws_like(measure: Measure, prior: Prior, owner: str) -> None:
    drawn = jax.eval_shape(lambda key: prior(key, measure.size), jax.random.key(0))
    wanted, got = (jax.tree.map(jnp.shape, tree) for tree in (measure.particles, drawn))
    if wanted != got:
        raise InputError(f"{owner}'s prior draws shapes {got}; the particles have {wanted}.")


def squared_norm(particle: PyTree[Array]) -> Float[Array, ""]:
    """``|theta|^2`` over all of one particle's arrays."""
    return jnp.asarray(sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(particle)))


def unrounded(array: Array) -> Float[np.ndarray, "..."]:
    """One of a measure's arrays in float64, with the digits that :meth:`Measure.of` was given."""
    return _unrounded[id(array)] if id(array) in _unrounded else np.asarray(array, float)


def _remember(array: Array, values: np.ndarray) -> None:
    if array.dtype != np.float64 and not is_traced(array):
        _unrounded[id(array)] = values
        weakref.finalize(array, _unrounded.pop, id(array), None)


def _as_float(leaf: Any) -> Array:
    if any(isinstance(part, jax.Array) for part in jax.tree.leaves(leaf)):
        array = jnp.asarray(leaf)
        return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)
    try:
        given = np.asarray(leaf)
        given = given.astype(given.dtype if given.dtype.kind == "f" else float, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise InputError(f"A measure is made of arrays of real numbers: {error}") from error
    array = jnp.asarray(given)
    if array.dtype != given.dtype:
        _remember(array, given)
    return array


def _is_array_in_lists(node: Any) -> bool:
    """Whether a node is numbers in lists. To JAX, those too would be a pytree."""
    if type(node) not in (list, tuple):
        return False
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(node)]
    if set(shapes) == {()}:
        return True
    if len(set(shapes)) == 1 and len(shapes) == len(node) > 1:
        shape = shapes[0]
        if len(node) > shape[0] or (type(node) is list and len(shape) == 1):
            raise InputError(
                f"These {len(node)} arrays of shape {shape} could be {len(node)} particles, or the "
                f"layers of {shape[0]}. Give particles as np.stack(points), and layers as a dict."
            )
    return False
