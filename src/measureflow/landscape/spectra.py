"""The ends of the spectrum of either second derivative, as operators on L2(mu)."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
import numpy as np

from measureflow.core import calculus
from measureflow.core.arguments import plain_number, whole_number
from measureflow.core.calculus import ObjectiveLike, Tangent
from measureflow.core.compilation import reusing
from measureflow.core.measure import Measure, Particles, per_particle, require_measure
from measureflow.core.objective import Batch, Head, as_objective
from measureflow.errors import InputError
from measureflow.landscape.lanczos import Operator, Ritz, Vector, extreme_pairs, one_blas_thread

MAX_PRODUCTS = 5000
_PRODUCTS = {"hessian": calculus.hessian_product, "kernel": calculus.kernel_product}


@dataclasses.dataclass(frozen=True)
class Eigenpair:
    """An eigenvalue, and its eigenfunction at the particles, of unit norm in L2(mu).

    ``head`` is the eigenfunction's part on the head. A true eigenvalue lies within ``residual``
    of ``value``.
    """

    value: float
    residual: float
    function: Particles = dataclasses.field(repr=False)
    head: Head = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Spectrum:
    """The extreme eigenpairs of an operator, and how many products with it they took."""

    least: Eigenpair
    greatest: Eigenpair
    products: int


class Coordinates:
    """Tangents as flat vectors, scaled so that the dot product is that of L2(mu).

    In them both operators are symmetric matrices, whatever the weights.
    """

    def __init__(self, measure: Measure, head: Head) -> None:
        self._leaves, self._structure = jax.tree.flatten((measure.particles, head))
        roots = np.sqrt(np.asarray(measure.weights, float))
        scales = (
            jax.tree.map(
                lambda x: np.broadcast_to(per_particle(roots, x), x.shape), measure.particles
            ),
            jax.tree.map(lambda x: np.ones(x.shape), head),
        )
        self._scale = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(scales)])
        self._cuts = np.cumsum([leaf.size for leaf in self._leaves])[:-1]
        self.size = self._scale.size

    def vector(self, tangent: Tangent) -> Vector:
        return self._scale * np.concatenate(
            [np.asarray(x).ravel() for x in jax.tree.leaves(tangent)]
        )

    def tangent(self, vector: Vector) -> Tangent:
        parts = zip(np.split(vector / self._scale, self._cuts), self._leaves, strict=True)
        return jax.tree.unflatten(
            self._structure, [part.reshape(like.shape).astype(like.dtype) for part, like in parts]
        )

    def operator(self, product: Callable[[Tangent], Tangent]) -> Operator:
        return lambda vector: self.vector(product(self.tangent(vector)))


def spectrum(
    objective: ObjectiveLike,
    measure: Measure,
    operator: Literal["hessian", "kernel"] = "hessian",
    *,
    head: Head = None,
    batch: Batch = None,
    tolerance: float = 1e-6,
    max_products: int = MAX_PRODUCTS,
) -> Spectrum:
    """The least and greatest eigenpairs of the Hessian or the kernel operator, matrix-free.

    The operator acts on the particles and ``head`` together. Each residual ends below ``tolerance``
    times the operator's norm, or 100 times ``tolerance`` times its own eigenvalue, unless rounding
    is larger. If ``max_products`` products do not suffice, it raises ``ComputationError``.
    """
    if operator not in _PRODUCTS:
        raise InputError(f'operator must be "hessian" or "kernel"; got {operator!r}.')
    objective, measure = as_objective(objective), require_measure(measure)
    batch = objective.evaluation_batch() if batch is None else batch
    if operator == "kernel":
        calculus.check_functional(objective, measure, head=head)
    product = _PRODUCTS[operator](objective, measure, head, batch)
    with one_blas_thread(), reusing({}):
        return spectrum_of(product, Coordinates(measure, head), tolerance, max_products)


def spectrum_of(
    product: Callable[[Tangent], Tangent],
    coordinates: Coordinates,
    tolerance: float,
    max_products: int,
) -> Spectrum:
    least, greatest, products = extreme_pairs(
        coordinates.operator(product),
        coordinates.size,
        tolerance=plain_number("tolerance", tolerance, above=0, below=1),
        max_products=whole_number("max_products", max_products),
    )

    def pair(ritz: Ritz) -> Eigenpair:
        return Eigenpair(ritz.value, ritz.residual, *coordinates.tangent(ritz.vector))

    return Spectrum(pair(least), pair(greatest), products)
