"""One trained prior, and its posterior given a task's context. NumPy, in double precision."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from measureflow.fewshot import prior
from measureflow.fewshot.encoding import Inputs
from measureflow.fewshot.prior import Parameters, Rows
from measureflow.fewshot.warp import Warp

EXACT_ROWS = 512
"""Longer contexts see the residual kernel through this many of their rows (FITC)."""

Targets = Float[np.ndarray, "tasks rows"]
Moments = tuple[Targets, Targets]


class Posterior(NamedTuple):
    """A batch of tasks, each conditioned on its context."""

    misfit: Float[np.ndarray, " tasks"]  # the context's squared Mahalanobis distance
    predict: Callable[[Inputs], Moments]


@dataclasses.dataclass(frozen=True)
class Member:
    parameters: Parameters
    warp: Warp

    def rows(self, inputs: Inputs) -> Rows:
        p, shape = self.parameters, inputs.plain.shape[:-1]
        flat = Inputs(*(part.reshape(np.prod(shape), part.shape[-1]) for part in inputs))
        if "a" in p:
            activation = flat.plain @ p["w"].T + p["b"]
            if "w_ramps" in p:
                activation += flat.ramps @ p["w_ramps"].T
            hidden = np.tanh(activation, out=activation) @ p["a"]
        else:
            hidden = np.zeros((len(flat.plain), prior.NUM_OUTPUTS))
        described = prior.describe(p, flat, hidden)
        return Rows(*(part.reshape(shape + part.shape[1:]) for part in described))

    def condition(self, context: Inputs, y: Targets) -> Posterior:
        """Condition tasks that have equally many context rows, possibly none."""
        rows, count = self.rows(context), y.shape[1]
        residual = self.warp.forward(y) - rows.mean
        if "attention" in self.parameters:
            solve = _attend
        else:
            solve = _solve_exactly if count <= EXACT_ROWS else _solve_through_landmarks
        misfit, update = solve(self.parameters, rows, residual)
        scale = np.ones_like(misfit)
        if solve is not _attend:
            freedom = prior.degrees_of_freedom(self.parameters)
            scale = (freedom - 2 + misfit) / (freedom - 2 + count)

        def predict(query: Inputs) -> Moments:
            rows = self.rows(query)
            shift, variance = update(rows)
            return self.warp.moments(rows.mean + shift, variance * scale[:, None])

        return Posterior(misfit, predict)


_Solved = tuple[Float[np.ndarray, " tasks"], Callable[[Rows], Moments]]


def _squares(vectors: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i", vectors, vectors)


def _whitener(matrices: np.ndarray, diagonal: np.ndarray | float) -> np.ndarray:
    """``W`` with ``W @ W.T`` the inverse of ``matrices + diag(diagonal)``."""
    along = np.arange(matrices.shape[-1])
    matrices[..., along, along] = matrices[..., along, along] * (1 + 1e-11) + diagonal
    return np.linalg.inv(np.linalg.cholesky(matrices)).mT


def _solve_exactly(parameters: Parameters, context: Rows, residual: Targets) -> _Solved:
    whitener = _whitener(prior.covariance(parameters, context, context), context.noise)
    white = residual[:, None] @ whitener

    def update(query: Rows) -> Moments:
        cross = prior.covariance(parameters, query, context) @ whitener
        left = _squares(query.features) + query.amplitude**2 - _squares(cross)
        return (cross @ white.mT)[..., 0], np.maximum(left, 0) + query.noise

    return _squares(white[:, 0]), update


def _solve_through_landmarks(parameters: Parameters, context: Rows, residual: Targets) -> _Solved:
    """Bayesian ridge in O(rows), with the kernel at some landmarks as further features."""
    # Rows come in one canonical order, so these do not depend on how the user sorted them.
    chosen = np.linspace(0, residual.shape[1] - 1, EXACT_ROWS).astype(int)
    landmarks = Rows(*(part[:, chosen] for part in context))
    gram = prior.residual_covariance(parameters, landmarks, landmarks)
    basis = _whitener(gram, 1e-8 * landmarks.amplitude**2)

    def widen(rows: Rows) -> tuple[np.ndarray, Targets]:
        extra = prior.residual_covariance(parameters, rows, landmarks) @ basis
        missed = np.maximum(rows.amplitude**2 - _squares(extra), 0)
        return np.concatenate([rows.features, extra], -1), rows.noise + missed

    precision, moment, total = 0.0, 0.0, 0.0
    for start in range(0, residual.shape[1], 4096):
        block = np.s_[:, start : start + 4096]
        features, noise = widen(Rows(*(part[block] for part in context)))
        weighted = features / noise[..., None]
        precision = precision + weighted.mT @ features
        moment = moment + residual[block][:, None] @ weighted
        total = total + np.sum(residual[block] ** 2 / noise, 1)
    whitener = _whitener(precision, 1.0)
    white = moment @ whitener

    def update(query: Rows) -> Moments:
        features, noise = widen(query)
        cross = features @ whitener
        return (cross @ white.mT)[..., 0], _squares(cross) + noise

    return np.maximum(total - _squares(white[:, 0]), 0), update


def _attend(parameters: Parameters, context: Rows, residual: Targets) -> _Solved:
    """One linear-attention layer: ``f(q) . W mean_i f(x_i) residual_i``."""
    count = residual.shape[1]
    learned = np.s_[..., : prior.NUM_FEATURES]
    summary = residual[:, None] @ context.features[learned] / max(count, 1)
    coefficients = parameters["attention"] @ summary.mT
    variance = prior.attention_variance(parameters, count)

    def update(query: Rows) -> Moments:
        shift = (query.features[learned] @ coefficients)[..., 0]
        return shift, np.full_like(shift, variance)

    return _squares(residual - update(context)[0]) / variance, update
