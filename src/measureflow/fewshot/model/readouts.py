"""How a task's context answers its queries. NumPy, in double precision."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from measureflow.attention import attend
from measureflow.fewshot.model.exemplars import Mixture
from measureflow.fewshot.model.prior import NOISE_FLOOR, NUM_FEATURES, Prior, RowPrior

EXACT_ROWS = 512
"""Longer contexts see the residual kernel through this many of their rows (FITC)."""

Targets = Float[np.ndarray, "tasks rows"]


class Update(NamedTuple):
    """What a context says of some query rows."""

    shift: Targets  # from the prior's mean
    variance: Float[np.ndarray, "tasks rows *rows"]  # without the noise; a matrix, if joint
    noise: Targets


class Posterior(NamedTuple):
    """A batch of tasks, each conditioned on its context."""

    misfit: Float[np.ndarray, " tasks"]  # the context's squared Mahalanobis distance
    update: Callable[[RowPrior, bool], Update]  # given the query, and whether to be joint


class Bayes(NamedTuple):
    """The exact posterior; with a ``mixture``, that of a prior which remembers tasks."""

    mixture: Mixture | None = None

    def condition(self, prior: Prior, context: RowPrior, residual: Targets) -> Posterior:
        """Condition tasks that have equally many context rows, possibly none."""
        if residual.shape[1] > EXACT_ROWS:
            return _through_landmarks(prior, context, residual)
        if mixture := self.mixture:
            leading, features = mixture.split(context.features)
            context = context._replace(features=features)
        whitener = whitener_of(prior.covariance(context, context), context.noise)
        white = residual[:, None] @ whitener
        misfit = squares(white[:, 0])
        if mixture:
            leading = whitener.mT @ leading
            misfit, centre, doubt = mixture.weigh(leading, white, prior.freedom())
        scale = _task_scale(prior, misfit, residual.shape[1])

        def update(query: RowPrior, joint: bool) -> Update:
            if mixture:
                query_leading, features = mixture.split(query.features)
                query = query._replace(features=features)
            cross = prior.covariance(query, context) @ whitener
            if joint:
                variance = scale[..., None] * (prior.covariance(query, query) - cross @ cross.mT)
            else:
                before = squares(query.features) + squares(query.excess) + query.amplitude**2
                variance = scale * np.maximum(before - squares(cross), 0)
            shift = cross @ white.mT
            if mixture:
                unexplained = query_leading - cross @ leading
                shift += unexplained @ centre
                variance += _products(unexplained @ doubt, unexplained, joint)
            return Update(shift[..., 0], variance, scale * query.noise)

        return Posterior(misfit, update)


class Attention(NamedTuple):
    """One linear-attention layer: ``f(q) . W mean_i f(x_i) residual_i``."""

    matrix: Float[Any, "features features"]
    log_errors: Float[Any, "3"]  # a floor, a part that falls as 1 / count, and with no context

    def variance(self, count: Any, xp: ModuleType = np) -> Any:
        floor, falling, alone = xp.exp(2 * self.log_errors)
        return NOISE_FLOOR**2 + xp.where(count > 0, floor + falling / xp.maximum(count, 1), alone)

    def condition(self, prior: Prior, context: RowPrior, residual: Targets) -> Posterior:
        known, variance = context.features[..., :NUM_FEATURES], self.variance(residual.shape[1])
        noise = min(variance, self.variance(np.inf))

        def update(query: RowPrior, joint: bool) -> Update:
            features = query.features[..., :NUM_FEATURES]
            shift = attend(known, residual[..., None], features, self.matrix.T)[..., 0]
            # This readout has one variance for all rows. Their features say how rows go together.
            unit = features / np.sqrt(squares(features) + 1e-300)[..., None]
            spread = (variance - noise) * _products(unit, unit, joint)
            spread += _products(query.excess, query.excess, joint)
            return Update(shift, spread, np.full_like(shift, noise))

        return Posterior(squares(residual - update(context, False).shift) / variance, update)


Readout = Bayes | Attention


def squares(vectors: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i", vectors, vectors)


def whitener_of(matrices: np.ndarray, diagonal: np.ndarray | float) -> np.ndarray:
    """``W`` with ``W @ W.T`` the inverse of ``matrices + diag(diagonal)``."""
    along = np.arange(matrices.shape[-1])
    matrices[..., along, along] = matrices[..., along, along] * (1 + 1e-11) + diagonal
    return np.linalg.inv(np.linalg.cholesky(matrices)).mT


def _products(a: np.ndarray, b: np.ndarray, joint: bool) -> np.ndarray:
    return a @ b.mT if joint else np.einsum("...i,...i", a, b).clip(0)


def _task_scale(prior: Prior, misfit: np.ndarray, count: int) -> np.ndarray:
    """The posterior mean of the factor on each task's covariance."""
    return ((prior.freedom() - 2 + misfit) / (prior.freedom() - 2 + count))[:, None]


def _through_landmarks(prior: Prior, context: RowPrior, residual: Targets) -> Posterior:
    """Bayesian ridge in O(rows), with the kernel at some landmarks as further features."""
    # Rows come in one canonical order, so these do not depend on how the user sorted them.
    chosen = np.linspace(0, residual.shape[1] - 1, EXACT_ROWS * context.amplitude.any()).astype(int)
    landmarks = RowPrior(*(part[:, chosen] for part in context))
    basis = whitener_of(prior.kernel(landmarks, landmarks), 1e-8 * landmarks.amplitude**2)

    def widen(rows: RowPrior) -> tuple[np.ndarray, Targets]:
        extra = prior.kernel(rows, landmarks) @ basis
        missed = np.maximum(rows.amplitude**2 - squares(extra), 0)
        excess = np.zeros((*rows.mean.shape, context.excess.shape[-1]))
        if excess.size and rows.excess.size:
            excess = rows.excess
        missed += squares(rows.excess) - squares(excess)
        return np.concatenate([rows.features, excess, extra], -1), rows.noise + missed

    precision, moment, total = np.zeros(()), np.zeros(()), np.zeros(())
    for start in range(0, residual.shape[1], 4096):
        block = np.s_[:, start : start + 4096]
        features, noise = widen(RowPrior(*(part[block] for part in context)))
        weighted = features / noise[..., None]
        precision = precision + weighted.mT @ features
        moment = moment + residual[block][:, None] @ weighted
        total = total + np.sum(residual[block] ** 2 / noise, 1)
    whitener = whitener_of(precision, 1.0)
    white = moment @ whitener
    misfit = np.maximum(total - squares(white[:, 0]), 0)
    scale = _task_scale(prior, misfit, residual.shape[1])

    def update(query: RowPrior, joint: bool) -> Update:
        features, noise = widen(query)
        cross = features @ whitener * np.sqrt(scale[..., None])
        shift = (features @ (whitener @ white.mT))[..., 0]
        return Update(shift, _products(cross, cross, joint), scale * noise)

    return Posterior(misfit, update)
