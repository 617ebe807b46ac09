"""From the blend's errors on held-out rows to intervals, quantiles and probabilities."""

from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

from measureflow.fewshot.model.calibration import NORMAL_SCORES, Calibration, link_terms
from measureflow.fewshot.model.counts import best_dispersion
from measureflow.fewshot.model.ensemble import Ensemble
from measureflow.fewshot.model.forecasts import Indices, PerRow

_HORIZON_BINS = (0, 0.25, 0.5, 0.75, 0.9, 1)
_Z90 = scipy.special.ndtri(0.95)


class HeldOut(NamedTuple):
    y: PerRow
    mean: PerRow
    variance: PerRow
    misfit: PerRow
    context_rows: Indices
    horizon: PerRow
    tasks: Indices


def calibrate(rows: HeldOut, ensemble: Ensemble) -> Calibration:
    """Make 90% intervals cover 90% at each context size and horizon, and find the errors' shape.

    A count, or a yes/no from the mixed model alone, keeps the law of its likelihood. Where that
    model leads, other intervals are only widened: a study has too few tasks to show more.
    """
    target, mixed_leads = ensemble.target, ensemble.mixed_leads
    mean, std = np.clip(rows.mean, *target.bounds), np.sqrt(rows.variance)
    errors, sizes = np.abs(rows.y - mean) / std / _Z90, np.unique(rows.context_rows)
    by_size = [rows.context_rows == size for size in sizes]
    least = 1 if mixed_leads else 0.1

    def factors(errors: PerRow, groups: list[np.ndarray]) -> np.ndarray:
        found = np.clip([np.quantile(errors[group], 0.9) for group in groups], least, 10)
        return found ** np.array([_trust(rows.tasks[group]) for group in groups])

    by_chance = scipy.special.chdtri(sizes.clip(1), 1e-3) / sizes.clip(1)
    limits = np.maximum([np.quantile(rows.misfit[group], 0.99) for group in by_size], by_chance)
    calibration = Calibration(sizes.astype(float), np.ones(len(sizes)), limits)
    if ensemble.is_count:
        counts = np.round(rows.y * target.unit), mean * target.unit, (std * target.unit) ** 2
        return calibration._replace(dispersion=best_dispersion(*counts))
    if target.is_binary and not ensemble.members:
        return calibration
    calibration = calibration._replace(std_factor=factors(errors, by_size))
    if target.is_binary:
        return calibration._replace(link=_link(rows.mean, rows.y))
    if not np.isnan(rows.horizon).all():
        edges = np.nanquantile(rows.horizon, _HORIZON_BINS[1:-1])
        bins = np.where(np.isnan(rows.horizon), -1, np.searchsorted(edges, rows.horizon))
        by_horizon = [bins == place for place in np.unique(bins[bins >= 0])]
        left = errors / calibration.factor(rows.context_rows, rows.horizon)
        calibration = calibration._replace(
            horizons=np.array([np.median(rows.horizon[group]) for group in by_horizon]),
            horizon_factor=factors(left, by_horizon),
        )
    if mixed_leads:
        return calibration
    std = std * calibration.factor(rows.context_rows, rows.horizon)
    found = np.quantile(target.bounds.scores(rows.y, mean, std), scipy.special.ndtr(NORMAL_SCORES))
    scores = NORMAL_SCORES + _trust(rows.tasks) * (np.clip(found, -100, 100) - NORMAL_SCORES)
    return calibration._replace(scores=scores)


def _trust(tasks: Indices) -> float:
    count = len(np.unique(tasks))
    return count / (count + 4)


def _link(mean: PerRow, y: PerRow) -> np.ndarray:
    """Logistic regression that never falls as the mean rises, drawn towards leaving it as it is."""
    terms, unchanged = link_terms(mean), np.array([0.0, 0.0, 1.0])

    def loss(link: np.ndarray) -> tuple[float, np.ndarray]:
        odds, change = terms @ link, link - unchanged
        value = np.sum(np.logaddexp(0, odds) - y * odds) + 10 * change @ change
        return value, (scipy.special.expit(odds) - y) @ terms + 20 * change

    bounds = [(None, None), (0, None), (0, None)]
    return scipy.optimize.minimize(loss, unchanged, jac=True, bounds=bounds).x
