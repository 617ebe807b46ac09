"""From candidates' forecasts of held-out rows to the weights of their blend."""

import numpy as np
import scipy.optimize
import scipy.special
from jaxtyping import Float

from measureflow.fewshot.model.forecasts import Forecasts, Indices, PerRow

Weights = Float[np.ndarray, " candidates"]

_LEAST_WEIGHT = 0.05
_EVENNESS = 0.01
# Shares of a squared error. The best of several networks gains a little by chance alone.
_LESS, _FAR_LESS = 0.99, 0.5


def weigh(forecasts: Forecasts, y: PerRow, most: int) -> Weights:
    """The blend of at most ``most`` candidates with the least error, each context size alike."""
    errors, sizes = forecasts.means - y, forecasts.context_rows
    products = np.zeros((len(errors), len(errors)))
    for size in np.unique(sizes):
        at_size = errors[:, sizes == size]
        product = at_size @ at_size.T
        products += product / (product.diagonal().min() + 1e-200)
    # A little ridge spreads the weight among candidates that validation cannot tell apart.
    products += np.eye(len(errors)) * (_EVENNESS * products.diagonal().min() + 1e-12)
    kept = np.arange(len(errors))
    while True:
        chosen = least_on_simplex(products[np.ix_(kept, kept)])
        if len(kept) <= most and chosen.min() >= _LEAST_WEIGHT:
            return np.bincount(kept, chosen, len(errors))
        kept = np.delete(kept, np.argmin(chosen))


def with_mixed(
    forecasts: Forecasts, y: PerRow, tasks: Indices, most: int, is_binary: bool
) -> Weights:
    """The last candidate is the mixed model. It stands alone, unless the others do better.

    If they do so clearly or by far, the blend is free. If not, the mixed model keeps half the
    weight and its share of the rest: a gain on a few extreme tasks passes no test, but those are
    where one model goes most wrong. A yes/no has none such, so there it stays alone.
    """
    alone, sizes = np.eye(len(forecasts.means))[-1], forecasts.context_rows
    if len(alone) == 1:
        return alone
    others = np.append(weigh(forecasts.of(range(len(alone) - 1)), y, most), 0)
    theirs, mixed = (np.array([others, alone]) @ forecasts.means - y) ** 2
    scale = np.bincount(sizes, mixed)[sizes] + 1e-200  # so that each context size counts alike
    theirs, mixed, weights = theirs / scale, mixed / scale, weigh(forecasts, y, most)
    if theirs.sum() < _FAR_LESS * mixed.sum() or clearly_less(theirs, _LESS * mixed, tasks):
        return weights
    return alone if is_binary or mixed.sum() <= theirs.sum() else (alone + weights) / 2


def clearly_less(losses: PerRow, others: PerRow, tasks: Indices) -> bool:
    """By a one-sided paired t test over tasks, at the 10% level."""
    gains = np.bincount(tasks, others - losses)[np.unique(tasks)]
    if len(gains) < 2:
        return False
    error = gains.std(ddof=1) / np.sqrt(len(gains))
    return bool(gains.mean() > scipy.special.stdtrit(len(gains) - 1, 0.9) * error)


def least_on_simplex(matrix: Float[np.ndarray, "candidates candidates"]) -> Weights:
    """The weights, none negative and of sum one, that minimise ``w @ matrix @ w``."""
    scale = np.sqrt(matrix.diagonal())
    values, vectors = np.linalg.eigh(matrix / np.outer(scale, scale))
    root = (vectors * np.sqrt(values.clip(0))).T
    # With the sum as one more residual, the non-negative solution is the answer up to a factor.
    system = np.vstack([root, scale.min() / scale])
    weights = scipy.optimize.nnls(system, np.append(np.zeros(len(root)), 1))[0] / scale
    return weights / weights.sum()


def allocate(weights: Weights, count: int, copies: int) -> list[tuple[int, float]]:
    """Candidates and their shares. Up to ``count``, the heaviest are repeated from other folds."""
    held = (weights > 0).astype(int)
    if not held.any():
        return []
    for _ in range(count - held.sum()):
        claim = weights / (held + 1) * (held < copies)
        held[np.argmax(claim)] += claim.max() > 0
    return [(int(i), weights[i] / held[i]) for i in np.repeat(np.arange(len(held)), held)]
