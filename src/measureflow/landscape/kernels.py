"""Kernels: functions of two particles. Those named here run fused."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike

from measureflow.core.arguments import Hyperparameter, hyperparameter
from measureflow.core.compilation import is_traced, jit
from measureflow.core.measure import Measure, Particles, as_rows, require_same_layers
from measureflow.core.objective import Scalar
from measureflow.core.part import Part
from measureflow.errors import InputError
from measureflow.landscape.roots import with_flat_roots
from measureflow.networks.backends import Backend, require_backend
from measureflow.networks.kernel.derivatives import Nonlinearity
from measureflow.networks.pairs import Cloud, Radial
from measureflow.networks.tiled import map_rows

__all__ = ["Distance", "Gaussian", "Laplace", "Logarithm"]

KernelLike = Callable[[Any, Any], Scalar]

Definiteness = Literal["positive", "conditional", "neither"]
"""Whether ``sum_ij c_i c_j kernel(x_i, x_j) >= 0`` for all c, or for those that add up to 0."""

_MOST_TRIED = 64  # particles, on which a user's kernel must be definite


class Kernel(Part):
    """A function of two particles, and its sums over pairs."""

    shortcuts: ClassVar = {"__call__": ("radial", "leaves_out_same_point", "definiteness")}
    leaves_out_same_point: ClassVar[bool] = False
    definiteness: ClassVar[Definiteness | None] = None

    @abc.abstractmethod
    def __call__(self, x: Any, y: Any) -> Scalar: ...

    def radial(self) -> Radial | None:
        """The same function, as one of the distance alone; None if it is not known to be one."""
        return None

    def mean(self, first: Measure, second: Measure | None = None) -> Scalar:
        """``E kernel(x, y)`` for independent draws. Without ``second``, both are from ``first``."""
        other = first if second is None else second
        require_same_layers(first.particles, other.particles)
        if radial := self.radial():
            return radial.total(*(_cloud(each) for each in (first, second) if each is not None))
        pair = with_flat_roots(self._value)
        rows = map_rows(lambda x: other.expect(lambda y: pair(x, y)), first.particles, other.size)
        return jnp.tensordot(first.weights, rows, axes=1, precision="highest")

    def stein(self, measure: Measure, field: Particles, temperature: ArrayLike) -> Particles:
        """``E [kernel(y, x) field(y) - temperature * grad_y kernel(y, x)]`` at each particle x."""
        (points, unflatten), forces = as_rows(measure.particles), as_rows(field)[0]
        weights, temperature = measure.weights[:, None], jnp.asarray(temperature, points.dtype)
        if radial := self.radial():
            # One pass: the last column of weights gives the repulsion, and the others the field.
            columns = jnp.hstack([weights * forces, weights])
            last = jnp.zeros_like(columns).at[:, -1].set(1)
            repulsion, sums = radial.gradient(Cloud(points, last), Cloud(points, columns))
            return unflatten(sums[:, :-1] + temperature * repulsion)

        pairs = jax.vmap(jax.value_and_grad(with_flat_roots(self._value), (0, 1)), (0, None))

        def row(x: Any) -> Array:
            values, (slopes, back) = pairs(measure.particles, x)
            slopes, back = as_rows(slopes)[0], as_rows(back)[0]
            # Where two particles meet, both slopes are equal but for a kink's, which cancel.
            same = jnp.all(points == ravel_pytree(x)[0], axis=1, keepdims=True)
            slopes = jnp.where(same, (slopes + back) / 2, slopes)
            return jnp.sum(weights * (values[:, None] * forces - temperature * slopes), axis=0)

        return unflatten(map_rows(row, measure.particles, points.size))

    def require_definite(
        self, user: str, needed: Definiteness, particles: Particles | None = None
    ) -> None:
        """Refuse a kernel that is known to fall short, or that does so on ``particles``."""
        if self.definiteness is not None:
            is_enough = self.definiteness in ("positive", needed)
        else:
            is_enough = particles is None or _could_be_definite(_gram(self, particles), needed)
        if not is_enough:
            kind = "conditionally " * (needed == "conditional")
            others = ", Laplace or Distance" if kind else " or Laplace"
            name = "This function" if isinstance(self, _Function) else type(self).__name__
            raise InputError(
                f"{user} needs a symmetric, {kind}positive definite kernel, such as Gaussian"
                f"{others}. {name} is not one."
            )

    def _value(self, x: Any, y: Any) -> Scalar:
        return one_number("kernel", self(x, y))


def one_number(name: str, value: Any) -> Scalar:
    """What a user's function of particles returned, as a scalar."""
    if not (eqx.is_array_like(value) and np.size(value) == 1):
        got = f"shape {value.shape}" if eqx.is_array(value) else f"a {type(value).__name__}"
        raise InputError(f"The {name} must return one number; it returned {got}.")
    return jnp.reshape(value, ())


@jit
def _gram(kernel: Kernel, particles: Particles) -> Array:
    some = jax.tree.map(lambda leaf: leaf[:: -(-len(leaf) // _MOST_TRIED)], particles)
    return 1.0 * jax.vmap(jax.vmap(kernel._value, (None, 0)), (0, None))(some, some)


def _could_be_definite(gram: Array, needed: Definiteness) -> bool:
    """False only if the matrix fails by far more than its rounding."""
    if is_traced(gram) or not np.isfinite(matrix := np.asarray(gram, float)).all():
        return True
    slack = float(jnp.finfo(gram.dtype).eps) ** 0.4 * np.linalg.norm(matrix)
    is_symmetric = np.linalg.norm(matrix - matrix.T) <= slack
    if needed == "conditional":
        matrix = matrix - matrix.mean(0) - matrix.mean(1, keepdims=True) + matrix.mean()
    return bool(is_symmetric and np.linalg.eigvalsh(matrix)[0] >= -slack)


def as_kernel(kernel: KernelLike, *, singular: bool = False) -> Kernel:
    """Accept a plain function wherever a kernel is wanted.

    With ``singular``, the result is 0 where both particles are at the same point.
    """
    if isinstance(kernel, type) or not callable(kernel):
        raise InputError(
            "kernel must be a function of two particles, or a kernel such as "
            f"mf.landscape.kernels.Gaussian(1.0); got {kernel!r}."
        )
    if isinstance(kernel, Kernel) and (kernel.leaves_out_same_point or not singular):
        return kernel
    return _Function(kernel, singular)


def kernel_or_gaussian(kernel: KernelLike | None, bandwidth: float | None) -> Kernel:
    """``kernel`` if it is given; otherwise the Gaussian one, whose bandwidth is 1 by default."""
    if kernel is None:
        # mypy takes each subclass of a module for a dataclass with a constructor of its own.
        return Gaussian(1.0 if bandwidth is None else bandwidth)  # type: ignore[call-arg, arg-type]
    if bandwidth is not None:
        raise InputError("Give a kernel or a bandwidth, not both: a kernel has its own bandwidth.")
    return as_kernel(kernel)


class _Function(Kernel):
    function: KernelLike
    singular: bool = eqx.field(static=True)

    def __call__(self, x: Any, y: Any) -> Scalar:
        if not self.singular:
            return self.function(x, y)
        same = jnp.all(ravel_pytree(x)[0] == ravel_pytree(y)[0])
        # Masking the value alone would leave a NaN in its gradient.
        apart = jax.tree.map(lambda leaf: jnp.where(same, leaf + 0.5, leaf), y)
        return jnp.where(same, 0, one_number("kernel", self.function(x, apart)))


class _OfDistance(Kernel):
    """A subclass names its jet in activations.h, and gives the same function in JAX."""

    profile: ClassVar[Nonlinearity]  # of the squared distance, in bandwidths
    bandwidth: Hyperparameter
    backend: Backend = eqx.field(static=True)

    def __init__(self, bandwidth: float = 1.0, *, backend: Backend = "auto") -> None:
        self.bandwidth = hyperparameter("bandwidth", bandwidth, above=0)
        self.backend = require_backend(backend)

    def __call__(self, x: Any, y: Any) -> Scalar:
        x, y = ravel_pytree(x)[0], ravel_pytree(y)[0]
        if x.size != y.size:
            raise InputError(f"One particle has {x.size} numbers, and the other has {y.size}.")
        square = jnp.sum((x - y) ** 2)
        return self.profile.function(square / jnp.asarray(self.bandwidth, square.dtype) ** 2)

    def radial(self) -> Radial:
        return Radial(self.profile, (1 / self.bandwidth) ** 2, self.backend)


def _apart(function: Callable[[Array], Array], at_zero: float) -> Callable[[Array], Array]:
    """``function``, with no slope at 0, where it has a kink or a pole."""
    return lambda s: jnp.where(s == 0, at_zero, function(jnp.where(s == 0, 1, s)))


class Gaussian(_OfDistance):
    """``exp(-|x - y|^2 / (2 * bandwidth^2))``."""

    profile = Nonlinearity("gaussian", lambda s: jnp.exp(-s / 2))
    definiteness = "positive"


class Laplace(_OfDistance):
    """``exp(-|x - y| / bandwidth)``. Two particles at the same point exert no force."""

    profile = Nonlinearity("laplace", _apart(lambda s: jnp.exp(-jnp.sqrt(s)), 1))
    definiteness = "positive"


class _Singular(_OfDistance):
    leaves_out_same_point = True

    def __init__(self, *, backend: Backend = "auto") -> None:
        super().__init__(backend=backend)


class Distance(_Singular):
    """``-|x - y|``. Its squared MMD is the energy distance."""

    profile = Nonlinearity("distance", _apart(lambda s: -jnp.sqrt(s), 0))
    definiteness = "conditional"


class Logarithm(_Singular):
    """``-log |x - y|``. Pairs at the same point are left out."""

    profile = Nonlinearity("logarithm", _apart(lambda s: -jnp.log(s) / 2, 0))
    definiteness = "neither"  # without the pairs at one point


def _cloud(measure: Measure) -> Cloud:
    return Cloud(as_rows(measure.particles)[0], measure.weights[:, None])
