"""Derivatives of a function of a measure, by autodiff of its particle form.

The derivative in a particle's weight is the first variation there, and a particle of weight zero
probes any point without changing the measure. There are two second derivatives on L2(mu):

    kernel operator    (K v)(x) = integral of grad_x grad_y d2F/dmu2(x, y) v(y) mu(dy)
    Hessian operator   (H v)(x) = (K v)(x) + hess_x dF/dmu(x) v(x)

Kim & Suzuki's theorems use K. H is the linearised flow, so it decides stability.

Every function takes an ``Objective`` or a plain function. A sampled objective is differentiated
on ``batch``, which defaults to its evaluation batch.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from measureflow.core.compilation import (
    Traces,
    holds_user_code,
    is_traced,
    jit,
    linearising,
    reusing,
)
from measureflow.core.measure import (
    Measure,
    Particles,
    as_rows,
    particle_dimension,
    per_particle,
    require_measure,
)
from measureflow.core.objective import Batch, Head, Objective, Scalar, Tangent, as_objective
from measureflow.errors import InputError

ObjectiveLike = Objective | Callable[[Measure], Scalar]

Product = Callable[[Tangent], Tangent]

_GHOSTS = 4
_MOST_LOCAL_DIMENSIONS = 64
_GROUPED_PARTICLES = 2500  # the most particles times columns of the local term computed at once
_CACHE_BYTES = 400 * 2**20  # the most that an operator may keep in order to speed up its products


def first_variation(
    objective: ObjectiveLike,
    measure: Measure,
    at: Particles | None = None,
    *,
    head: Head = None,
    batch: Batch = None,
) -> Float[Array, " points"]:
    """``dF/dmu`` at the points ``at``, or at the particles. Its mean under ``measure`` is zero."""
    objective, batch = _prepared(objective, measure, batch)
    measure = _if_weighted(objective, measure, head, batch)
    return _first_variation(objective, measure, at, head, batch)


@jit
def _first_variation(
    objective: Objective, measure: Measure, at: Particles | None, head: Head, batch: Batch
) -> Float[Array, " points"]:
    probed = measure if at is None else _with_probes(measure, at)
    values = jax.grad(lambda w: objective.loss(Measure(probed.particles, w), head, batch))(
        probed.weights
    )
    centred = values - jnp.sum(measure.weights * values[: measure.size])
    return centred if at is None else centred[measure.size :]


def velocity(
    objective: ObjectiveLike,
    measure: Measure,
    at: Particles | None = None,
    *,
    head: Head = None,
    batch: Batch = None,
) -> Particles:
    """The flow's velocity ``-grad dF/dmu`` at the points ``at``, or at the particles."""
    objective, batch = _prepared(objective, measure, batch)
    if at is not None:
        measure = _if_weighted(objective, measure, head, batch)
    return _velocity(objective, measure, at, head, batch)


@jit
def _velocity(
    objective: Objective, measure: Measure, at: Particles | None, head: Head, batch: Batch
) -> Particles:
    if at is None:
        return jax.tree.map(jnp.negative, gradient(objective, measure, head, batch)[0])
    probes = jax.tree.map(lambda x: x[measure.size :], _with_probes(measure, at).particles)
    return jax.grad(lambda x: -_first_variation(objective, measure, x, head, batch).sum())(probes)


def hessian_operator(
    objective: ObjectiveLike, measure: Measure, *, head: Head = None, batch: Batch = None
) -> Callable[[Particles], Particles]:
    """The map ``v -> H v`` on displacements of the particles, with the head held still."""
    objective, batch = _prepared(objective, measure, batch)
    return _on_particles(hessian_product(objective, measure, head, batch))


def kernel_operator(
    objective: ObjectiveLike, measure: Measure, *, head: Head = None, batch: Batch = None
) -> Callable[[Particles], Particles]:
    """The map ``v -> K v`` on displacements of the particles, with the head held still."""
    objective, batch = _prepared(objective, measure, batch)
    measure = _if_weighted(objective, measure, head, batch)
    return _on_particles(kernel_product(objective, measure, head, batch))


def check_functional(objective: ObjectiveLike, measure: Measure, *, head: Head = None) -> None:
    """Raise ``InputError`` unless ``objective`` is one finite number that respects the weights.

    A particle of weight zero must have no effect. With a plain mean over particles it has one, and
    the first variation and the kernel operator would be wrong without any sign of it.
    """
    objective, batch = _prepared(objective, measure, None)
    value = _checked_loss(objective, measure, head, batch)
    _if_weighted(objective, measure, head, batch)
    if not np.isfinite(value):
        raise InputError(
            f"The functional is {value} at these particles. Look for a logarithm, root or "
            "division that leaves its domain, also where a particle meets itself."
        )


def _if_weighted(objective: Objective, measure: Measure, head: Head, batch: Batch) -> Measure:
    """``measure``, unless the objective feels a particle of weight zero."""
    if not holds_user_code(objective):
        return measure
    try:
        felt = _feels_ghosts(objective, measure, head, batch)
    except (TypeError, ValueError) as error:
        _checked_loss(objective, measure, head, batch)
        raise InputError(
            f"The functional works for {measure.size} particles but not for "
            f"{measure.size + _GHOSTS}: {error}\nA function of a measure must accept any number; "
            "use measure.size."
        ) from error
    message = (
        "The functional ignores measure.weights: a particle of weight zero changes its value. "
        "Replace each mean or sum over particles with measure.expect(...), or weight it by "
        "measure.weights."
    )
    if is_traced(felt):
        return eqx.error_if(measure, felt, message)
    if felt:
        raise InputError(message)
    return measure


@jit
def _feels_ghosts(
    objective: Objective, measure: Measure, head: Head, batch: Batch
) -> Bool[Array, ""]:
    """A few particles are added. First they weigh nothing, and then the others do.

    The second trial finds a greatest or a median, which none of the added ones may be.
    """
    generator = np.random.default_rng(0)

    def nearby(x: Array) -> Array:
        size = jnp.abs(x).max(initial=0)
        noise = generator.standard_normal((_GHOSTS, *x.shape[1:])).astype(x.dtype)
        return x[generator.integers(len(x), size=_GHOSTS)] + 0.01 * (size + (size == 0)) * noise

    probed = _with_probes(measure, jax.tree.map(nearby, measure.particles))

    def feels(weights: Array) -> Bool[Array, ""]:
        _, (pull, _) = _value_and_pull(objective, Measure(probed.particles, weights), head, batch)
        return jnp.any((jnp.abs(as_rows(pull)[0]) > 0) & (weights == 0)[:, None])

    added = (jnp.arange(probed.size) >= measure.size).astype(probed.weights.dtype)
    return jax.lax.map(feels, jnp.stack([probed.weights, added / _GHOSTS])).any()


@jit
def _checked_loss(objective: Objective, measure: Measure, head: Head, batch: Batch) -> Scalar:
    """The loss, or ``InputError`` unless it is one real number."""
    value = objective.loss(measure, head, batch)
    shape, dtype = getattr(value, "shape", None), getattr(value, "dtype", object)
    if shape != () or not jnp.issubdtype(dtype, jnp.floating):
        got = f"a {type(value).__name__}" if shape is None else f"{dtype} of shape {shape}"
        raise InputError(
            f"A functional must return one real JAX number, but this one returned {got}. "
            "Integrate over the particles, for example with measure.expect(...)."
        )
    return value


def gradient(objective: Objective, measure: Measure, head: Head, batch: Batch) -> Tangent:
    """The gradient in L2(mu) for the particles, and the ordinary one for the head."""
    _, (particles, head) = _value_and_pull(objective, measure, head, batch)
    return jax.tree.map(lambda g: g / per_particle(measure.weights, g), particles), head


def hessian_product(objective: Objective, measure: Measure, head: Head, batch: Batch) -> Product:
    """``H`` on particles and head together.

    If they are small enough, the activations and their derivatives are computed once and kept, so
    that a product is linear algebra only.
    """
    arguments = objective, measure, head, batch
    try:
        with linearising(True):
            kept = _linearize(*arguments, _CACHE_BYTES)
    except (TypeError, NotImplementedError):  # the loss itself differentiates in forward mode
        kept = _linearize(*arguments, _CACHE_BYTES)
    linear = kept or eqx.Partial(apply_hessian, *arguments)
    return lambda tangent: _apply(linear, (measure.particles, head), tangent)


def kernel_product(
    objective: Objective,
    measure: Measure,
    head: Head,
    batch: Batch,
    hessian: Product | None = None,
) -> Product:
    """``K`` on particles and head together.

    The local term is one small matrix for each particle. If they fit, they are computed once and
    taken from ``hessian``, so that a product costs no more than one with ``H``.
    """
    arguments = objective, measure, head, batch
    dim = particle_dimension(measure)
    if dim > _MOST_LOCAL_DIMENSIONS:
        return lambda tangent: _apply(
            eqx.Partial(apply_kernel, *arguments), (measure.particles, head), tangent
        )
    product = hessian or hessian_product(*arguments)
    local = local_blocks(*arguments)

    def apply(tangent: Tangent) -> Tangent:
        field, head_response = product(tangent)
        return _less_local(field, local, tangent[0]), head_response

    return apply


def apply_hessian(
    objective: Objective, measure: Measure, head: Head, batch: Batch, tangent: Tangent
) -> Tangent:
    """One product with ``H``, keeping nothing."""
    position = measure.particles, head
    return jax.jvp(_gradient_map(objective, measure, batch), (position,), (tangent,))[1]


def apply_kernel(
    objective: Objective, measure: Measure, head: Head, batch: Batch, tangent: Tangent
) -> Tangent:
    """One product with ``K``, keeping nothing.

    Each particle is split in two. One half moves twice as far, which changes the measure as ``v``
    does to first order; the half that stays feels that change, and no local term.
    """
    return _split_response(objective, measure, head, batch, tangent, (2, 0))


def _on_particles(product: Product) -> Callable[[Particles], Particles]:
    traces: Traces = {}

    def apply(field: Particles) -> Particles:
        with reusing(traces):
            return product((field, None))[0]

    return apply


def _prepared(objective: ObjectiveLike, measure: Measure, batch: Batch) -> tuple[Objective, Batch]:
    require_measure(measure)
    objective = as_objective(objective)
    return objective, objective.evaluation_batch() if batch is None else batch


def _with_probes(measure: Measure, points: Particles) -> Measure:
    wanted, got = (
        jax.tree.map(lambda x: ("n", *jnp.shape(x)[1:]) if jnp.ndim(x) else (), tree)
        for tree in (measure.particles, points)
    )
    if wanted != got:
        raise InputError(
            f"The points must be arrays of shape {wanted}, like the particles; got {got}."
        )
    particles = jax.tree.map(
        lambda old, new: jnp.concatenate([old, jnp.asarray(new, old.dtype)]),
        measure.particles,
        points,
    )
    added = len(jax.tree.leaves(points)[0])
    return Measure(particles, jnp.pad(measure.weights, (0, added)))


@jit
def _value_and_pull(
    objective: Objective, measure: Measure, head: Head, batch: Batch
) -> tuple[Scalar, Tangent]:
    def loss(position: Tangent) -> Scalar:
        return objective.loss(measure.moved_to(position[0]), position[1], batch)

    return jax.value_and_grad(loss)((measure.particles, head))


def _gradient_map(objective: Objective, measure: Measure, batch: Batch) -> Callable[..., Tangent]:
    return lambda position: gradient(objective, measure.moved_to(position[0]), position[1], batch)


@jit
def _linearize(
    objective: Objective, measure: Measure, head: Head, batch: Batch, most_bytes: int
) -> Product | None:
    gradient_at = _gradient_map(objective, measure, batch)

    # In JAX 0.8 and 0.9, an output that is constant leaks a tracer into the linear map.
    def never_constant(position: Tangent) -> Tangent:
        return jax.tree.map(lambda g, x: g + 0 * x, gradient_at(position), position)

    linear = jax.linearize(never_constant, (measure.particles, head))[1]
    kept = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(linear) if eqx.is_array(x))
    return linear if kept <= most_bytes else None


@jit
def _apply(linear: Product, position: Tangent, tangent: Tangent) -> Tangent:
    held = tangent[1] is None
    tangent = tangent[0], jax.tree.map(jnp.zeros_like, position[1]) if held else tangent[1]
    field, head = linear(jax.tree.map(lambda v, x: jnp.asarray(v, x.dtype), tangent, position))
    return field, None if held else head


def _split_response(
    objective: Objective,
    measure: Measure,
    head: Head,
    batch: Batch,
    tangent: Tangent,
    factors: tuple[int, int],
) -> Tangent:
    """What the second half of each particle feels when the halves move by these multiples."""
    doubled = jax.tree.map(lambda x: jnp.concatenate([x, x]), measure)
    halves = Measure(doubled.particles, doubled.weights / 2)
    field = jax.tree.map(lambda v: jnp.concatenate([f * v for f in factors]), tangent[0])
    field, head_response = apply_hessian(objective, halves, head, batch, (field, tangent[1]))
    return jax.tree.map(lambda v: v[measure.size :], field), head_response


@jit
def local_blocks(
    objective: Objective, measure: Measure, head: Head, batch: Batch
) -> Float[Array, "dim particles dim"]:
    """Halves that move apart leave the measure as it was, so they feel the local term alone."""
    points, unflatten = as_rows(measure.particles)

    def column(unit: Float[Array, " dim"]) -> Float[Array, "particles dim"]:
        field = unflatten(jnp.broadcast_to(unit, points.shape))
        tangent = field, jax.tree.map(jnp.zeros_like, head)
        response, _ = _split_response(objective, measure, head, batch, tangent, (-1, 1))
        return as_rows(response)[0]

    dim = points.shape[1]
    # Columns in one group share the activations. Equal groups compile once.
    most = max(1, _GROUPED_PARTICLES // measure.size)
    groups = -(-dim // most)
    units = jnp.eye(groups * -(-dim // groups), dim, dtype=points.dtype).reshape(groups, -1, dim)
    return jax.lax.map(jax.vmap(column), units).reshape(-1, *points.shape)[:dim]


@jax.jit
def _less_local(response: Particles, blocks: Array, field: Particles) -> Particles:
    points, unflatten = as_rows(response)
    local = jnp.sum(blocks * as_rows(field)[0].T[:, :, None], axis=0)
    return unflatten(points - local.astype(points.dtype))
