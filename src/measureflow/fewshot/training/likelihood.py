"""Each readout's loss on a batch of episodes. Rows that pad short tasks count for nothing."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from measureflow.attention import read_summary
from measureflow.core.objective import Scalar
from measureflow.fewshot.model.families import Family, Sites, normal_quadrature
from measureflow.fewshot.model.prior import NOISE_FLOOR, NUM_FEATURES, RowPrior, TaskPrior
from measureflow.fewshot.model.readouts import Attention

Matrices = Float[Array, "episodes rows rows"]
Vectors = Float[Array, "episodes rows"]
Numbers = Float[Array, " episodes"]

_NODES, _WEIGHTS = normal_quadrature(5)
_SITE_STEPS, _LEAST_PRECISION = 3, 1e-3


class Described(NamedTuple):
    """Episodes as the prior sees them."""

    prior: TaskPrior
    rows: RowPrior
    residual: Vectors
    present: Bool[Array, "episodes rows"]

    def gram(self) -> Matrices:
        """``TaskPrior.covariance`` plus the noise, in a form whose derivative is cheap."""
        prior, rows, _, present = self
        pairs, eye = present[:, :, None] & present[:, None, :], np.eye(present.shape[1])
        inner = _inner_products(rows.coordinates)
        squares = jnp.sum(inner * eye, -1, keepdims=True)
        kernel = prior.kernel.at(squares + squares.mT - 2 * inner, rows, rows, jnp)
        covariance = jnp.where(pairs, _inner_products(rows.features) + kernel, 0)
        # A floor that did not grow with the covariance could be escaped, by inflating the
        # covariance and letting each task's scale shrink it all again.
        floor = 1 + NOISE_FLOOR**2 * eye
        return covariance * floor + jnp.where(present, rows.noise, 1)[:, :, None] * eye


def bayes_loss(episodes: Described) -> Scalar:
    """Minus the log marginal likelihood of the Student-t process, for each row."""
    misfit, log_determinant = _misfit_and_log_determinant(episodes.gram(), episodes.residual)
    freedom, count = episodes.prior.freedom(jnp).astype(float), episodes.present.sum(1)
    losses = (
        log_determinant
        + count * jnp.log(np.pi * (freedom - 2))
        + (freedom + count) * jnp.log1p(misfit / (freedom - 2))
    ) / 2 + (_log_gamma(freedom / 2) - _log_gamma((freedom + count) / 2))
    return losses.sum() / count.sum()


def family_loss(episodes: Described, family: Family, y: Vectors) -> Scalar:
    """It has the gradient of the variational bound for a yes/no or a count, though not its value.

    Natural gradient steps (Khan and Lin, 2017) fit a site to each row. With those held, the prior
    enters the bound only through the sites' normal likelihood.
    """
    rows, present, eye = episodes.rows, episodes.present, np.eye(y.shape[1])
    gram, mean, held = jax.lax.stop_gradient((episodes.gram(), rows.mean, family.dispersion))
    fixed = family._replace(dispersion=held)

    def step(_: int, state: tuple[Sites, Array]) -> tuple[Sites, Array]:
        value, noise = state[0].value, 1 / state[0].precision
        inverse = inverse_and_log_determinant(gram + noise[..., None] * eye)[0]
        centre = value - noise * (inverse @ (value - mean)[..., None])[..., 0]
        variance = jnp.maximum(noise - noise**2 * jnp.sum(inverse * eye, 2), 0)
        latent = centre + jnp.sqrt(variance) * _NODES[:, None, None]
        slope, curvature = (
            jnp.tensordot(_WEIGHTS, part, 1) for part in fixed.derivatives(y, latent, jnp, special)
        )
        curvature = jnp.maximum(curvature, _LEAST_PRECISION)
        return Sites(centre + slope / curvature, curvature), latent

    start = fixed.first_sites(y, jnp), jnp.zeros((len(_NODES), *y.shape))
    sites, latent = jax.lax.fori_loop(0, _SITE_STEPS, step, start)
    residual = jnp.where(present, sites.value - rows.mean, 0)
    measured = rows._replace(noise=1 / sites.precision)
    loss = bayes_loss(episodes._replace(rows=measured, residual=residual))
    if not family.is_count:
        return loss
    expected = jnp.tensordot(_WEIGHTS, family.log_likelihood(y, latent, jnp, special), 1)
    return loss - jnp.mean(expected, where=present)


def attention_loss(episodes: Described, attention: Attention) -> Scalar:
    """Causal linear attention: each row is predicted from those before it, with a normal error."""
    _, rows, residual, present = episodes
    features, count = rows.features[..., :NUM_FEATURES], jnp.arange(present.shape[1])
    terms = features * residual[..., None]
    summary = (jnp.cumsum(terms, 1) - terms) / jnp.maximum(count, 1)[:, None]
    shift = read_summary(summary[..., None], features[..., None, :], attention.matrix.T)
    error, variance = residual - shift[..., 0, 0], attention.variance(count, jnp)
    return jnp.mean(error**2 / variance + jnp.log(2 * np.pi * variance), where=present) / 2


def _log_gamma(x: Array) -> Array:
    """Stirling's series, less its constant. It compiles far faster than ``gammaln``."""
    return (x - 0.5) * jnp.log(x) - x + 1 / (12 * x) - 1 / (360 * x**3)


@jax.custom_jvp
def _inner_products(vectors: Float[Array, "episodes rows k"]) -> Matrices:
    wide = vectors.astype(float)
    return wide @ wide.mT


@_inner_products.defjvp
def _products_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # By symmetry one product does for two, and a gradient needs only single precision.
    half = tangents[0] @ primals[0].mT
    return _inner_products(*primals), (half + half.mT).astype(float)


@jax.custom_jvp
def _misfit_and_log_determinant(matrices: Matrices, residual: Vectors) -> tuple[Numbers, Numbers]:
    return _solved(matrices, residual)[:2]


@_misfit_and_log_determinant.defjvp
def _derivative(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    # With the inverse at hand, the derivative needs no further solve.
    (misfit, log_determinant, inverse, solution), (d_matrices, d_residual) = (
        _solved(*primals),
        tangents,
    )
    outer = solution[:, :, None] * solution[:, None]
    d_misfit = 2 * jnp.sum(solution * d_residual, 1) - jnp.sum(outer * d_matrices, (1, 2))
    return (misfit, log_determinant), (d_misfit, jnp.sum(inverse * d_matrices, (1, 2)))


def _solved(matrices: Matrices, residual: Vectors) -> tuple[Numbers, Numbers, Matrices, Vectors]:
    inverse, log_determinant = inverse_and_log_determinant(matrices)
    solution = (inverse @ residual[..., None])[..., 0]
    return jnp.sum(solution * residual, 1), log_determinant, inverse, solution


@jax.custom_jvp
def inverse_and_log_determinant(matrices: Matrices) -> tuple[Matrices, Numbers]:
    """Of positive definite matrices."""
    eye = np.eye(matrices.shape[-1])

    def whitener(matrix: Array) -> Array:
        factor = jnp.linalg.cholesky(matrix, symmetrize_input=False)
        return solve_triangular(factor, eye, lower=True)

    # On a CPU, batched LAPACK calls block XLA's threads, and several at once can deadlock.
    whiteners = jax.lax.platform_dependent(
        matrices, cpu=lambda batch: jax.lax.map(whitener, batch), default=jax.vmap(whitener)
    )
    return whiteners.mT @ whiteners, -2 * jnp.log(jnp.sum(whiteners * eye, 2)).sum(1)


@inverse_and_log_determinant.defjvp
def _inverse_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple:
    (inverse, log_determinant), (change,) = inverse_and_log_determinant(*primals), tangents
    changes = -inverse @ change @ inverse, jnp.sum(inverse * change, (1, 2))
    return (inverse, log_determinant), changes
