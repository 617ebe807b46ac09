"""Fit the model and the baselines on some tasks, and score them on the others."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from measureflow.errors import InputError
from measureflow.fewshot.estimator import FewShotRegressor
from measureflow.fewshot.evaluation import scores, splits
from measureflow.fewshot.evaluation.baseline import Baseline, ContextMean, TaskRidge
from measureflow.fewshot.evaluation.boosting import CorrectedBoosting
from measureflow.fewshot.evaluation.design import Positions
from measureflow.fewshot.evaluation.forecasting import LagBoosting, LastValue
from measureflow.fewshot.evaluation.logistic import LogisticMixedModel, ShrunkContextMean
from measureflow.fewshot.evaluation.mixed import MixedModel, SplineMixedModel
from measureflow.fewshot.evaluation.poisson import PoissonMixedModel
from measureflow.fewshot.evaluation.result import Evaluation
from measureflow.fewshot.evaluation.scores import MODEL, Z90
from measureflow.fewshot.evaluation.splits import Example
from measureflow.fewshot.model.counts import count_surprise
from measureflow.fewshot.model.families import could_be_count
from measureflow.fewshot.roles import exposure_column
from measureflow.fewshot.rows import column_of, name_of, training_rows

BASELINES: dict[str, type[Baseline]] = {
    "context mean": ContextMean,
    "per-task ridge": TaskRidge,
    "mixed model": MixedModel,
    "spline mixed model": SplineMixedModel,
    "boosting + residual GP": CorrectedBoosting,
}
FORECAST_BASELINES: dict[str, type[Baseline]] = {
    "last value": LastValue,
    "boosting on lags": LagBoosting,
}
YES_NO_BASELINES: dict[str, type[Baseline]] = {
    "shrunk context mean": ShrunkContextMean,
    "logistic mixed model": LogisticMixedModel,
}
Progress = Callable[[str, int, int], None]
_EXAMPLES, _EXAMPLE_SIZE = 6, 5


@dataclasses.dataclass(frozen=True)
class _Table:
    """The rows that have a target. X keeps the user's index, if its labels are distinct."""

    X: pd.DataFrame
    y: pd.Series
    tasks: Positions
    task_name: str | None
    labels: list[str]
    target_labels: tuple[str, ...] | None
    time: np.ndarray | None
    exposure: str | None
    is_count: bool

    def inputs_for(self, method: str) -> pd.DataFrame:
        if self.time is None or method not in FORECAST_BASELINES:
            return self.X
        time = self.time.astype(float)
        return pd.concat(
            [pd.Series(time - time.min(), self.X.index, name="\0time"), self.X], axis=1
        )

    def predict(self, name: str, method: Any, episodes: splits.Episodes) -> pd.DataFrame:
        options = {"quantiles": (0.05, 0.95)} if name == MODEL and not self.target_labels else {}
        answers = splits.predict_episodes(
            method, self.inputs_for(name), self.y, episodes, **options
        )
        mean, reach = answers["prediction"], Z90 * answers["std"]
        if self.target_labels:
            mean, reach = mean.clip(0, 1), np.nan
        surprises = {}
        if self.is_count:
            variance = answers["std"].fillna(0).to_numpy() ** 2
            actual = self.y.to_numpy()[episodes.query]
            surprises["log_loss"] = count_surprise(actual, mean.to_numpy(), variance)
        return pd.DataFrame(
            {
                "row": self.X.index[episodes.query],
                "task": pd.Categorical.from_codes(self.tasks[episodes.query], self.labels),
                "episode": episodes.query_episode,
                "horizon": episodes.horizon,
                "actual": self.y.to_numpy()[episodes.query],
                "prediction": mean,
                "low": answers.get("q0.05", mean - reach),
                "high": answers.get("q0.95", mean + reach),
                "unusual_inputs": answers.get("unusual_inputs", ""),
            }
            | surprises
        )


def evaluate(
    X: Any,
    y: Any,
    groups: Any,
    *,
    model: FewShotRegressor | None = None,
    sizes: Sequence[int] | None = None,
    time: Any = None,
    folds: int = 1,
    seed: int = 0,
    progress: Progress | None = None,
) -> Evaluation:
    """Compare a clone of ``model`` with the baselines, on tasks that none of them was fitted on.

    A context is ``sizes`` random rows of a task or, with ``time``, its earliest rows. ``time`` is
    an input's name, or a number or a date for each row; by default it is the model's. If it is an
    input, the model is fitted for forecasts. One fold holds out 30% of the tasks; more hold out
    every task in turn.
    """
    update = progress or (lambda label, done, total: None)
    template = FewShotRegressor(random_state=seed) if model is None else clone(model)
    table = _prepare(X, y, groups, template.time if time is None else time, template.exposure)
    if template.time is None and table.time is not None and np.ptp(table.time):
        clocks = (name for name in table.X if table.X[name].dtype == table.time.dtype)
        template.time = next((n for n in clocks if np.array_equal(table.X[n], table.time)), None)
    tasks = splits.rows_of_tasks(table.X, table.y.to_numpy(), table.tasks)
    held_out = splits.held_out_sets(len(tasks), folds, np.random.default_rng(seed))
    sizes = splits.context_sizes(sizes, [len(tasks[task]) for task in np.concatenate(held_out)])
    shown_size = min(sizes, key=lambda size: abs(size - _EXAMPLE_SIZE))
    parts, shown = [], None
    for fold, held in enumerate(held_out):

        def report(label: str, done: int, total: int, fold: int = fold) -> None:
            update(f"Fold {fold + 1}: {label}" if folds > 1 else label, done, total)

        train = np.concatenate([tasks[task] for task in np.setdiff1d(range(len(tasks)), held)])
        methods = _fit_all(clone(template), table, train, seed, report)
        for done, size in enumerate(sizes):
            report("Scoring", done, len(sizes))
            random = np.random.default_rng([seed, fold, size])
            episodes = splits.draw_episodes(
                [tasks[task] for task in held], size, table.time, random
            )
            if episodes is None:
                continue
            answers = {name: table.predict(name, way, episodes) for name, way in methods.items()}
            parts += [rows.assign(method=name, context_rows=size) for name, rows in answers.items()]
            if size == shown_size and shown is None:
                shown = methods[MODEL], _examples(answers[MODEL], table, episodes)
        report("Scoring", len(sizes), len(sizes))
    assert shown is not None, "every size fits some held-out task"
    predictions = pd.concat(parts, ignore_index=True).drop(columns="episode")
    floor = 1e-9 * (np.abs(table.y).max() or 1.0)
    is_count = table.is_count and shown[0].target_is_count_
    measure = "brier" if table.target_labels else "log_loss" if is_count else "rmse"
    options: dict[str, Any] = {"seed": seed, "floor": floor, "measure": measure}
    return Evaluation(
        scores.score(predictions, **options),
        target=name_of(y) or "y",
        num_tasks=len(tasks),
        num_held_out=sum(map(len, held_out)),
        first_rows=table.time is not None,
        model=shown[0],
        examples=shown[1],
        predictions=predictions,
        inputs=table.X,
        horizons=None if table.time is None else scores.by_horizon(predictions, **options),
        target_labels=table.target_labels,
    )


def _prepare(X: Any, y: Any, groups: Any, time: Any, exposure: str | int | None) -> _Table:
    if groups is None:
        raise InputError("evaluate holds out whole tasks, so it needs groups.")
    rows = training_rows(X, y, groups)[0]  # typed once, so that every method sees the same inputs
    moments = None
    if time is not None:
        named = isinstance(time, str | int)
        clock = splits.time_column(X, time) if named else column_of(time, "time", len(y))
        moments = splits.moments_of(clock, rows.X.index)
    tasks, labels = rows.groups.cat, rows.target_format.get("labels")
    at_risk = None if exposure is None else exposure_column(exposure, rows)
    codes, yes_no = tasks.codes.to_numpy(int), tuple(labels) if labels and not at_risk else None
    is_count = bool(at_risk) or (not labels and could_be_count(rows.y.to_numpy()))
    labelled = isinstance(X, pd.DataFrame) and X.index.is_unique and X.index.nlevels == 1
    inputs = rows.X.set_axis(X.index[rows.X.index]) if labelled else rows.X
    names = name_of(groups), [*tasks.categories]
    return _Table(inputs, rows.y, codes, *names, yes_no, moments, at_risk, is_count)


def _fit_all(
    learner: FewShotRegressor, table: _Table, rows: Positions, seed: int, progress: Progress
) -> dict[str, Any]:
    y, tasks = table.y.iloc[rows], pd.Series(table.tasks[rows], name=table.task_name)
    methods: dict[str, Any] = {MODEL: learner.fit(table.X.iloc[rows], y, tasks, progress=progress)}
    baselines = BASELINES | (YES_NO_BASELINES if table.target_labels else {})
    baselines |= {} if table.time is None else FORECAST_BASELINES
    for done, (name, baseline) in enumerate(baselines.items()):
        progress("Fitting the baselines", done, len(baselines))
        methods[name] = baseline(seed).fit(table.inputs_for(name).iloc[rows], y, tasks)
    if table.is_count:
        model = PoissonMixedModel(table.exposure)
        methods["Poisson mixed model"] = model.fit(table.X.iloc[rows], y, tasks)
    progress("Fitting the baselines", len(baselines), len(baselines))
    return methods


def _examples(rows: pd.DataFrame, table: _Table, episodes: splits.Episodes) -> list[Example]:
    """One episode each of tasks spread evenly from the best fitted to the worst."""
    rows = rows[rows["episode"] == rows.groupby("task", observed=True)["episode"].transform("min")]
    squares = (rows["prediction"] - rows["actual"]) ** 2
    ranked = squares.groupby(rows["episode"]).mean().sort_values().index
    places = np.unique(np.linspace(0, len(ranked) - 1, _EXAMPLES).round().astype(int))
    examples = []
    for episode in ranked[places]:
        context = episodes.context[episodes.context_episode == episode]
        query = episodes.query[episodes.query_episode == episode]
        both = np.concatenate([context, query])
        label = table.labels[table.tasks[query[0]]]
        examples.append(Example(label, table.X.iloc[both], table.y.iloc[both], len(context)))
    return examples
