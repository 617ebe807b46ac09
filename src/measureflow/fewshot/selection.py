"""Choose recipes, their weights and the width of intervals on held-out training tasks."""

from collections.abc import Callable

import jax
import numpy as np
import scipy.optimize
import scipy.stats

from measureflow.fewshot.encoding import Basis, Cell
from measureflow.fewshot.ensemble import Calibration, Context, Ensemble, Forecasts, forecast
from measureflow.fewshot.episodes import TaskTable
from measureflow.fewshot.training import Recipe, Trainer

Progress = Callable[[str, int, int], None]

FOLDS = 4
SHOTS = (0, 2, 5, 10, 20)
RECIPES = (Recipe("smooth"), Recipe("deep", ramps=1.0, deep=1.0, sparsity=0.1))


def pretrain(
    rows: Context,
    cells: tuple[Cell, ...],
    *,
    attention: bool,
    steps: int,
    seed: int,
    progress: Progress,
) -> Ensemble:
    rng = np.random.default_rng(seed)
    unit = float(np.abs(rows.y).max()) or 1.0
    tasks = TaskTable.of(rows._replace(y=rows.y / unit), rng, FOLDS)
    basis = Basis.fit(cells, tasks.table)
    order = rng.permutation(len(tasks.sizes))
    held_out = order[::FOLDS]
    training = np.setdiff1d(order, held_out) if len(order) > 1 else order
    trial = tasks.trial(held_out, SHOTS, 200, rng)
    members = []
    with jax.enable_x64(True):
        trainer = Trainer(tasks, basis, attention)
        for i, recipe in enumerate(RECIPES):
            progress("Training", i, len(RECIPES))
            state = trainer.explore(recipe, training, held_out, steps // 2, seed)
            members.append(trainer.cool(recipe, state, training, max(1, int(state.step) // 2)))
    progress("Training", len(RECIPES), len(RECIPES))
    forecasts = forecast(basis, tuple(members), trial.context, trial.query, trial.episodes)
    weights = stack(forecasts.means - trial.y)
    return Ensemble(basis, tuple(members), weights, calibrate(forecasts, weights, trial.y), unit)


def stack(errors: np.ndarray) -> np.ndarray:
    """The weights, positive and of sum one, under which the members' errors are least."""
    errors = errors / (np.sqrt(np.sum(errors**2, 1).min()) or 1.0)
    # Any solution of this problem, scaled to sum to one, solves the constrained one.
    system = np.vstack([errors.T, np.ones(len(errors))])
    weights = scipy.optimize.nnls(system, np.append(np.zeros(errors.shape[1]), 1))[0]
    return weights / weights.sum()


def calibrate(forecasts: Forecasts, weights: np.ndarray, y: np.ndarray) -> Calibration:
    mean, variance, misfit = forecasts.blend(weights)
    scores, sizes = np.abs(y - mean) / np.sqrt(variance), np.unique(forecasts.context_rows)
    factors, limits = [], []
    for size in sizes:
        at_size = forecasts.context_rows == size
        factors.append(np.quantile(scores[at_size], 0.9) / scipy.stats.norm.ppf(0.95))
        by_chance = scipy.stats.chi2.isf(1e-3, max(size, 1)) / max(size, 1)
        limits.append(max(np.quantile(misfit[at_size], 0.99), by_chance))
    return Calibration(sizes.astype(float), np.clip(factors, 0.25, 4), np.array(limits))
