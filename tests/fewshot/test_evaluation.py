import html
import json
import re

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import integrate, optimize, special, stats
from sklearn import metrics
from sklearn.linear_model import Ridge

from measureflow.fewshot.estimator import FewShotRegressor
from measureflow.fewshot.evaluation import (
    BASELINES,
    baseline,
    boosting,
    comparison,
    evaluate,
    forecasting,
    logistic,
    mixed,
    splits,
)
from measureflow.fewshot.evaluation.scores import MODEL, coverage_warning, score, verdict
from measureflow.fewshot.printing import readable


def sloped_tasks(tasks, rows, seed):
    """Each task has its own intercept and slope. The noise has standard deviation 0.3."""
    random = np.random.default_rng(seed)
    group = np.repeat(np.arange(tasks), rows)
    x = random.uniform(-2, 2, len(group))
    intercept, slope = random.normal(size=(2, tasks))
    y = 2 * intercept[group] + (1 + slope[group]) * x + 0.3 * random.normal(size=len(x))
    return pd.DataFrame({"x": x}), y, group


def test_ridge_is_scikit_learns():
    random = np.random.default_rng(0)
    x, y, query = random.normal(size=(4, 6)), random.normal(size=4), random.normal(size=(3, 6))
    expected = Ridge(0.7).fit(x, y).predict(query)
    np.testing.assert_allclose(baseline._ridge(x, y, query, np.array([0.7]))[:, 0], expected)


def test_em_finds_the_maximum_of_the_dense_likelihood():
    X, y, group = sloped_tasks(12, 6, seed=0)
    z = np.column_stack([np.ones(len(y)), X["x"]])
    tasks = np.split(np.arange(len(y)), 12)
    effects = mixed.fit_effects(mixed.Sums.of(z, z, y, tasks), correlated=True, steps=500)

    def cost(p):
        root = np.array([[p[2], 0], [p[3], p[4]]])
        shared = (z @ root @ root.T @ z.T) * (group[:, None] == group)
        density = stats.multivariate_normal(z @ p[:2], shared + p[5] ** 2 * np.eye(len(y)))
        return p[:2] @ p[:2] / 2 - density.logpdf(y)

    p = optimize.minimize(cost, [0, 1, 2, 0, 1, 0.3]).x
    root = np.array([[p[2], 0], [p[3], p[4]]])
    np.testing.assert_allclose(effects.beta, p[:2], atol=1e-3)
    np.testing.assert_allclose(effects.covariance, root @ root.T, atol=1e-3)
    assert effects.noise == pytest.approx(p[5] ** 2, rel=1e-3)


def test_the_residual_kernel_has_the_right_gradient_and_ignores_padding():
    random = np.random.default_rng(0)
    x, y, at = random.normal(size=(3, 5, 2)), random.normal(size=(3, 5)), random.normal(size=7)
    real = np.arange(5) < np.array([[4], [1], [3]])
    value, gradient = boosting.kernel_deviance(at, x, y, real)
    numeric = optimize.approx_fprime(at, lambda p: boosting.kernel_deviance(p, x, y, real)[0])
    np.testing.assert_allclose(gradient, numeric, atol=1e-5)
    assert value == pytest.approx(boosting.kernel_deviance(at, x[:, :4], y[:, :4], real[:, :4])[0])


@pytest.mark.parametrize("name", BASELINES)
def test_every_baseline_uses_the_context(name):
    X, y, group = sloped_tasks(60, 20, seed=1)
    known = np.arange(len(y)) % 20 < 8
    context = {"context_X": X[known], "context_y": y[known], "context_groups": group[known]}
    with sklearn.config_context(transform_output="pandas"):  # a user's setting changes nothing
        method = BASELINES[name]().fit(*sloped_tasks(40, 20, seed=0))
        answers = method.predict_tasks(X[~known], group[~known], **context)
    error = answers["prediction"] - y[~known]
    # Without the context, the error is over 2.3.
    assert np.sqrt(np.mean(error**2)) < (2.0 if name == "context mean" else 0.45)
    if name not in ("context mean", "per-task ridge"):
        assert 0.85 < np.mean(abs(error) < 1.645 * answers["std"]) < 0.96


def test_boosting_on_lags_learns_that_a_series_returns_to_its_mean():
    random = np.random.default_rng(0)
    series = random.normal(size=(500, 7))
    for step in range(1, 7):
        series[:, step] = 0.5 * series[:, step - 1] + 0.75**0.5 * series[:, step]
    task, time = np.indices(series.shape).reshape(2, -1)
    X, y = pd.DataFrame({"time": time}), series.ravel()
    old, known, asked = task < 400, (task >= 400) & (time < 3), (task >= 400) & (time >= 3)
    context = {"context_X": X[known], "context_y": y[known], "context_groups": task[known]}
    context = {name: rows[::-1] for name, rows in context.items()}
    last, lags = (
        method().fit(X[old], y[old], task[old]).predict_tasks(X[asked], task[asked], **context)
        for method in (forecasting.LastValue, forecasting.LagBoosting)
    )
    np.testing.assert_allclose(last["prediction"], series[task[asked], 2])
    best = series[task[asked], 2] * 0.5 ** (time[asked] - 2)
    assert np.std(lags["prediction"] - best) < 0.3 < 0.7 < np.std(last["prediction"] - best)


def test_the_logistic_mixed_models_likelihood_is_the_integral():
    random = np.random.default_rng(0)
    x, y, at = random.normal(size=(7, 2)), random.integers(0, 2, 7), np.array([0.3, -0.8, 1.2])

    def likelihood(z, rows):
        chance = special.expit(x[rows] @ at[:2] + at[2] * z)
        return stats.bernoulli.pmf(y[rows], chance).prod() * stats.norm.pdf(z)

    tasks = [
        integrate.fixed_quad(np.vectorize(lambda z, rows=rows: likelihood(z, rows)), -6, 6, n=40)[0]
        for rows in (slice(3), slice(3, 7))
    ]
    value, gradient = logistic.deviance(at, x, y, np.array([3, 4]))
    assert value == pytest.approx(at[1] ** 2 / 2 - np.log(tasks).sum(), abs=1e-4)
    numeric = optimize.approx_fprime(at, lambda p: logistic.deviance(p, x, y, np.array([3, 4]))[0])
    np.testing.assert_allclose(gradient, numeric, atol=1e-5)


@pytest.mark.parametrize(
    ("value", "text"),
    [(28971.4, "28,970"), (9999.9, "10,000"), (-2.5, "-2.5"), (0.012345, "0.01235"), (np.nan, "")],
)
def test_numbers_are_written_out(value, text):
    assert readable(value) == text


def test_contexts_are_the_earliest_rows_and_never_queries():
    random = np.random.default_rng(0)
    tasks, time = np.split(np.arange(30), [3, 12]), -np.arange(30.0)
    first = splits.draw_episodes(tasks, 3, time, random)
    assert list(first.context) == [11, 10, 9, 29, 28, 27]
    assert sorted(first.query) == [*range(3, 9), *range(12, 27)]
    assert list(first.horizon) == [9 - row if row < 9 else 27 - row for row in first.query]
    drawn = splits.draw_episodes(tasks, 3, None, random)
    context = set(zip(drawn.context, drawn.context_episode, strict=True))
    assert len(context) == 30
    assert not context & set(zip(drawn.query, drawn.query_episode, strict=True))


def scored(tasks=200, **scales):
    """Errors that are the same within a task, so that only tasks count as evidence."""
    random = np.random.default_rng(0)
    parts = [
        pd.DataFrame({"method": name, "task": range(tasks), "actual": random.normal(0, s, tasks)})
        for name, s in scales.items()
    ]
    rows = pd.concat(parts * 10).assign(context_rows=5, prediction=0.0, low=-1.645, high=1.645)
    return score(rows, seed=0, floor=1e-12, measure="rmse")


def test_intervals_are_over_tasks_and_match_the_normal_formula():
    row = scored(measureflow=1).iloc[0]
    assert row.rmse_high - row.rmse_low == pytest.approx(2 * 1.96 / np.sqrt(2 * 200), rel=0.2)
    assert row.coverage_low < 0.9 < row.coverage_high
    assert coverage_warning(scored(measureflow=1)) is None
    assert "too narrow" in coverage_warning(scored(measureflow=2))


@pytest.mark.parametrize(
    ("arguments", "start"),
    [
        ({"measureflow": 1, "a": 3, "b": 2}, "measureflow is best"),
        ({"measureflow": 1, "a": 3, "b": 1.1}, "b is as good"),
        ({"measureflow": 1, "a": 0.5, "b": 2}, "a is better"),
        ({"measureflow": 0, "a": 0}, "a is as good"),
        ({"measureflow": 1, "a": 9, "tasks": 3}, "too few"),
    ],
)
def test_the_verdict_says_when_a_baseline_is_as_good(arguments, start):
    assert verdict(scored(**arguments)).startswith(start)


@pytest.fixture
def two_baselines(monkeypatch):
    quick = {name: BASELINES[name] for name in ("context mean", "mixed model")}
    monkeypatch.setattr(comparison, "BASELINES", quick)


def test_no_held_out_task_is_trained_on_and_folds_score_every_task(two_baselines):
    X, y, group = sloped_tasks(12, 8, seed=0)
    scored_tasks = []

    class Spy(FewShotRegressor):
        def fit(self, X, y, groups, progress):
            self.seen = set(X["id"])
            return self

        def predict_tasks(self, X, groups, **context):
            assert not self.seen & set(X["id"])
            assert set(context["context_X"]["id"]) == set(X["id"])
            scored_tasks.extend(X["id"])
            return pd.DataFrame({"prediction": np.zeros(len(X)), "std": 1.0})

    X["id"] = group
    options = {"model": Spy(), "sizes": [2], "folds": 2}
    result = evaluate(X, y, group, **options)
    assert set(scored_tasks) == set(group) and set(result.scores["tasks"]) == {12}
    assert "is better" in result.verdicts[2]
    backwards = evaluate(X.iloc[::-1], y[::-1], group[::-1], **options)
    pd.testing.assert_frame_equal(backwards.scores, result.scores)


def test_probabilities_are_scored_as_scikit_learn_scores_them(two_baselines):
    X, y, group = sloped_tasks(20, 18, seed=0)
    X.index = [f"<u>{row}" for row in X.index]
    answers = pd.Series(np.where(y > 0, "yes", "no"), X.index, name="passed")
    result = evaluate(X, answers, group, model=FewShotRegressor(max_steps=30), sizes=[4])
    scores = result.scores.set_index("method")
    for method, rows in result.predictions.groupby("method"):
        truth, chance = answers[rows["row"]] == "yes", rows["prediction"]
        assert scores.brier[method] == pytest.approx(metrics.brier_score_loss(truth, chance))
        expected = metrics.log_loss(truth, chance.clip(1e-3, 1 - 1e-3))
        assert scores.log_loss[method] == pytest.approx(expected)
    assert scores.brier["logistic mixed model"] < scores.brier["shrunk context mean"] < 0.25
    assert "Brier score" in result.verdicts[4] and "coverage" not in repr(result)
    assert json.loads(result.to_json())["probability_of"] == "yes"
    page = result.to_html()
    assert "Calibrated groups" in page and "&lt;u&gt;" in page and "<u>" not in page


@pytest.fixture
def table(tmp_path):
    X, y, group = sloped_tasks(20, 18, seed=0)
    random = np.random.default_rng(0)
    X = X.assign(
        task=[f"<b>$\\x{task}$</b>" for task in group],
        day=pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 99, len(y)), "D"),
        soil=random.choice(["clay", "sand", ""], len(y)),
        mass=np.where(random.random(len(y)) < 0.2, np.nan, random.random(len(y))),
        **{"<i>y": np.where(np.arange(len(y)) < 11, np.nan, y)},
    )
    X.to_csv(tmp_path / "table.csv", index=False)
    return ["evaluate", tmp_path / "table.csv", "--task", "task", "--target", "<i>y"]


def test_the_command_scores_forecasts_and_writes_a_page(cli, table, tmp_path, two_baselines):
    options = ["--time", "day", "--sizes", "0,6", "--max-steps", 30]
    outcome = cli(*table, *options, "--out", tmp_path / "page.html")
    assert outcome.status == 0, outcome.err
    assert "6 of 20 tasks were held out" in outcome.out and "horizon" in outcome.out
    assert all(f"  {name}  " in outcome.out for name in (MODEL, "last value", "boosting on lags"))
    # These tasks are exactly a mixed model, so no method can clearly beat it.
    assert f"With 6 context rows, {MODEL} is best" not in outcome.out
    page = (tmp_path / "page.html").read_text()
    assert page.count("<img") == 5 and "&lt;i&gt;y" in page
    assert "<i>" not in page and "<b>" not in page
    lines = table[1].read_text().splitlines()
    worst = re.findall(r"<tr><td>(&lt;b.*?)</td><td>(\d+)</td>(.*)", page)
    assert len(worst) == 10
    for task, line, cells in worst:
        assert html.unescape(task) in lines[int(line) - 1]
        assert f"<td>{float(lines[int(line) - 1].split(',')[-1]):.8g}</td>" in cells


def test_the_command_takes_contexts_in_time_order_and_prints_json(cli, table, two_baselines):
    options = ["--time", "DAY", "--ignore", "day", "--sizes", "6", "--max-steps", 5, "--json"]
    outcome = cli(*table, *options)
    result = json.loads(outcome.out)
    assert result["context_order"] == "first" and list(result["verdicts"]) == ["6"]
    rmse = {row["method"]: row["rmse"] for row in result["scores"]}
    assert rmse["mixed model"] < 0.5 < rmse["context mean"]
    assert "Dates" not in outcome.err


def test_errors_by_horizon_and_a_warning_of_different_tasks(two_baselines, monkeypatch):
    class Zero(FewShotRegressor):
        target_is_count_ = False

        def fit(self, X, y, groups, progress):
            return self

        def predict_tasks(self, X, groups, **context):
            return pd.DataFrame(
                {"prediction": np.zeros(len(X)), "q0.05": 0, "q0.95": 4.5, "std": 1}
            )

    monkeypatch.setattr(comparison, "FORECAST_BASELINES", {"last value": forecasting.LastValue})
    day = np.concatenate([np.arange(3)] * 5 + [np.arange(9)] * 5) + 1
    X, group = pd.DataFrame({"day": day}), np.cumsum(day == 1)
    result = evaluate(X, 1.0 * day, group, model=Zero(), sizes=[2, 3], time="day", folds=2)
    assert result.model.time == "day"
    bands = result.horizons.query("context_rows == 2").set_index(["method", "horizon"])
    # The last value is as far out as its horizon, and horizons 4 to 6 are one band.
    np.testing.assert_allclose(bands.rmse["last value"], [1, 2, 3, np.sqrt(77 / 3), 7])
    assert list(bands.coverage[MODEL]) == [1, 1, 0, 0, 0] and set(bands.width[MODEL]) == {4.5}
    assert "different tasks, from 10 at size 2 to 5 at size 3" in repr(result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--sizes", "five"], "whole numbers"),
        (["--sizes", "50"], "from 0 to 17"),
        (["--folds", "31"], "number of tasks, 20"),
        (["--time", "soil"], "a number or a date"),
        (["--time", "mass"], "a number or a date"),
        (["--time", "day", "--context-order", "random"], "first rows"),
    ],
)
def test_bad_options_are_refused_before_any_fit(cli, table, options, message):
    outcome = cli(*table, *options)
    assert outcome.status == 2 and message in outcome.err and "Training" not in outcome.err
