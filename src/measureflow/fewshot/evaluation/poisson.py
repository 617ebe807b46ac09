"""The baseline for a count: Poisson regression with a normal intercept for each task.

Given its intercept, a task's likelihood depends only on its total count and its total rate. So the
intercept is integrated out by one quadrature for each task.
"""

from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.optimize import minimize

from measureflow.fewshot.evaluation.baseline import own_settings
from measureflow.fewshot.evaluation.design import Matrix, Positions, Vector, design_pipeline
from measureflow.fewshot.model.counts import CountLaw
from measureflow.fewshot.model.families import Family

_MAX_ROWS = 200_000
_POISSON = Family("count")


class PoissonMixedModel:
    """Linear in the inputs, on the scale of log rates. Its intervals allow for overdispersion."""

    def __init__(self, exposure: str | None = None) -> None:
        self.exposure = exposure

    def fit(self, X: pd.DataFrame, y: Any, groups: Any) -> Self:
        step = 1 + len(X) // _MAX_ROWS
        X, y, tasks = X.iloc[::step], np.asarray(y, float)[::step], np.asarray(groups)[::step]
        inputs, tasks = self._inputs(X), pd.factorize(tasks)[0]
        with own_settings(len(X)):
            self._design = design_pipeline(inputs).fit(inputs)
            x, offset = self._matrix(X)
            start = np.zeros(x.shape[1] + 1)
            start[0] = np.log((y.sum() + 0.5) / np.exp(offset).sum())
            bounds = [(None, None)] * x.shape[1] + [(-12, 4)]
            data = x, offset, y, tasks
            self._parameters = minimize(deviance, start, data, jac=True, bounds=bounds).x
        log_rates = self._log_rates(X)
        level, doubt = self._levels(log_rates, y, tasks, tasks.max() + 1)
        mean = np.exp(log_rates + (level + doubt / 2)[tasks])
        # By moments, allowing for what fitting each task's level takes from its residuals.
        share = 1 - mean * doubt[tasks]
        self._dispersion = max(np.sum((y - mean) ** 2 - share * mean) / np.sum(share * mean**2), 0)
        return self

    def predict_tasks(
        self, X: Any, groups: Any, *, context_X: Any, context_y: Any, context_groups: Any
    ) -> pd.DataFrame:
        codes, labels = pd.factorize(np.concatenate([groups, context_groups]))
        asked, known = np.split(codes, [len(X)])
        y = np.asarray(context_y, float)
        level, doubt = self._levels(self._log_rates(context_X), y, known, len(labels))
        latent = self._log_rates(X) + level[asked], doubt[asked]
        mean, signal, noise, _ = Family("count", self._dispersion).moments(*latent)
        variance = signal + noise
        law = CountLaw.of(mean, variance, self._dispersion)
        ends = {f"q{level}": law.quantile(level) for level in (0.05, 0.95)}
        return pd.DataFrame({"prediction": mean, "std": np.sqrt(variance)} | ends)

    def _levels(
        self, log_rates: Vector, y: Vector, tasks: Positions, count: int
    ) -> tuple[Vector, Vector]:
        """The posterior mean and variance of each task's intercept."""
        total = np.log(np.bincount(tasks, np.exp(log_rates), count) + 1e-300)
        spread = np.full(count, np.exp(self._parameters[-1]))
        _, mean, variance = _POISSON.tilted(np.bincount(tasks, y, count), total, spread)
        return mean - total, variance

    def _log_rates(self, X: pd.DataFrame) -> Vector:
        if not len(X):
            return np.zeros(0)
        with own_settings(len(X)):
            x, offset = self._matrix(X)
        return np.clip(x @ self._parameters[:-1] + offset, -50, 50)

    def _inputs(self, X: pd.DataFrame) -> pd.DataFrame:
        return X if self.exposure is None else X.assign(**{self.exposure: 0.0})

    def _matrix(self, X: pd.DataFrame) -> tuple[Matrix, Vector]:
        x = np.column_stack([np.ones(len(X)), self._design.transform(self._inputs(X))])
        return x, np.log(X[self.exposure].to_numpy() if self.exposure else x[:, 0])


def deviance(
    parameters: Vector, x: Matrix, offset: Vector, y: Vector, tasks: Positions
) -> tuple[float, Vector]:
    """Minus the log posterior less a constant, and its gradient. Slopes have a unit normal prior.

    The parameters are the intercept, the slopes, and the log variance of the tasks' intercepts.
    """
    log_rates = np.clip(x @ parameters[:-1] + offset, -50, 50)
    counts, total = np.bincount(tasks, y), np.log(np.bincount(tasks, np.exp(log_rates)))
    spread = np.full(len(total), np.exp(parameters[-1]))
    evidence, mean, variance = _POISSON.tilted(counts, total, spread)
    shares, pull = log_rates - total[tasks], (mean - total) / spread
    by_row = y + np.exp(shares) * (pull - counts)[tasks]
    gradient = np.append(x.T @ by_row, np.sum(pull**2 * spread + variance / spread - 1) / 2)
    slopes = np.pad(parameters[1:-1], 1)
    return slopes @ slopes / 2 - y @ shares - evidence.sum(), slopes - gradient
