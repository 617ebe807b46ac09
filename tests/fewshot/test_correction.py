"""The forest that corrects the blend, and the summary of a context that it reads."""

import copy
import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestRegressor

from measureflow import FewShotRegressor, explain
from measureflow.fewshot.estimator import predictor_of
from measureflow.fewshot.model.correction import Correction, Forest
from measureflow.fewshot.model.forecasts import Context
from measureflow.fewshot.model.summary import Summary
from measureflow.fewshot.summary import summary
from measureflow.fewshot.training import correcting

pytestmark = pytest.mark.filterwarnings("ignore::measureflow.MeasureflowWarning")

ROWS, SHOTS, INPUTS = 24, 5, ["day", "x"]


def curves(seed, tasks=200):
    """Only tasks that start in the middle rise later, which no linear readout can foresee."""
    rng = np.random.default_rng(seed)
    task, day = np.repeat(np.arange(tasks), ROWS), np.tile(np.arange(ROWS), tasks)
    level = rng.uniform(-2, 2, tasks)[task]
    y = level + (abs(level) < 1) * (day - 8).clip(0) / 5 + 0.05 * rng.normal(size=len(task))
    return pd.DataFrame({"task": task, "day": day, "x": rng.normal(size=len(task)), "y": y})


def answered(model, table):
    context, query = table[table.day < SHOTS], table[table.day >= SHOTS]
    known = {"context_X": context[INPUTS], "context_y": context.y, "context_groups": context.task}
    return query.join(model.predict_tasks(query[INPUTS], query.task, **known))


@pytest.fixture(scope="module")
def models(small_search):
    """With the forest, and without."""
    table = curves(0)
    with small_search():
        model = FewShotRegressor(time="day", max_steps=100).fit(table[INPUTS], table.y, table.task)
    plain, predictor = copy.copy(model), predictor_of(model)
    ensemble = dataclasses.replace(predictor.ensemble, correction=None)
    plain._predictor = predictor._replace(ensemble=ensemble)
    return model, plain


def test_the_forest_learns_what_depends_on_a_tasks_level(models):
    ours, plain = (answered(model, curves(1)).eval("prediction - y").std() for model in models)
    assert ours < 0.8 * plain
    assert f"took {models[0].forest_gain_:.1%} off its error" in summary(models[0])


def test_it_leaves_the_shared_mean_alone_and_fades_for_long_contexts(models):
    table = curves(1, tasks=1)
    np.testing.assert_array_equal(*(model.predict(table[INPUTS]) for model in models))
    scale = predictor_of(models[0]).ensemble.correction.scale(
        np.full(3, 1e-3), np.array([5, 20, 200])
    )
    np.testing.assert_allclose(scale / scale[0], [1, 1, 0.1])


def test_explain_sees_an_input_that_only_the_forest_uses(models):
    """One stump moves each answer by 0.5, up or down with the sign of x."""
    predictor, plain = predictor_of(models[1]), explain(models[1]).inputs.loc["x"]
    children = np.array([[1, 2], [1, 1], [2, 2]])
    stump = Forest(np.array([0]), np.ones(3, int), np.zeros(3), children, np.array([0, -1e3, 1e3]))
    step = 0.5 / predictor.ensemble.target.unit
    ensemble = dataclasses.replace(
        predictor.ensemble, correction=Correction(stump, 1, 0, step / 1e3)
    )
    found = explain(copy.copy(models[1])._become(predictor._replace(ensemble=ensemble))).inputs
    assert plain.importance < 0.1 and found.shared["x"] == plain.shared
    assert found.between_tasks["x"] == pytest.approx(0.5, rel=0.15)


def test_it_does_not_throw_a_wild_row_far(models):
    table = curves(1, tasks=20)
    table.loc[table.day >= SHOTS, "x"] = 1e300
    ours, plain = (answered(model, table).prediction for model in models)
    assert abs(ours - plain).max() < np.ptp(table.y)


def test_it_survives_a_file_and_any_row_order(models, tmp_path):
    models[0].save(tmp_path / "model")
    loaded, table = FewShotRegressor.load(tmp_path / "model"), curves(1, tasks=20)
    shuffled = answered(loaded, table.sample(frac=1, random_state=0)).sort_index()
    pd.testing.assert_frame_equal(shuffled, answered(models[0], table))


def test_the_sample_with_a_forest_predicts_as_when_it_was_saved():
    model = FewShotRegressor.load(Path(__file__).parents[1] / "samples/fewshot-2-forecast.model")
    X = pd.DataFrame({"day": [0, 1, 2, 20], "x": 0.5})
    adapted = model.adapt(X[:3], [0.1, 0.0, 0.2])
    found = [*adapted.predict(X[3:], True), *adapted.predict_quantiles(X[3:], [0.05, 0.95]).T]
    assert model.forest_gain_ > 0
    np.testing.assert_allclose(np.ravel(found), [2.2727515, 0.5469129, 1.3273213, 3.084818], 1e-6)


@pytest.mark.parametrize("step", [0.0, 1.0])
def test_a_forest_is_kept_for_a_shared_step_but_not_for_each_tasks_own_error(step):
    rng, tasks = np.random.default_rng(0), np.repeat(np.arange(60), 20)
    query = np.column_stack([rng.normal(size=len(tasks)), tasks])  # the second gives a task away
    y = step * np.sign(query[:, 0]) + rng.normal(size=60)[tasks]
    context = Summary.of(Context(query, 0 * y, tasks), query, tasks, None)
    rows = correcting.Answered(query, 0 * y, 1 + 0 * y, context, y, tasks)
    assert (correcting.grow(rows, 60, rng, map) is not None) == bool(step)


def test_stored_trees_vote_as_scikit_learns():
    X = np.random.default_rng(0).normal(size=(400, 4)).astype("f")
    trees = RandomForestRegressor(5, random_state=0).fit(X[:200], X[:200].prod(1)).estimators_
    forest = correcting._joined(tuple(tree.tree_ for tree in trees))
    np.testing.assert_array_equal(forest.votes(X).T, [tree.predict(X) for tree in trees])


def test_a_contexts_summary_by_hand():
    context = Context(np.array([[2.0], [0], [2], [7]]), np.array([3.0, 1, 5, 9]), np.r_[0, 0, 0, 2])
    found = Summary.of(context, np.array([[6.0], [6], [8]]), np.arange(3), 0)
    first, none, single = np.transpose(found)
    np.testing.assert_allclose(first, [3, 1, 5, 3, (8 / 3) ** 0.5, 4, 2, 4])
    np.testing.assert_allclose(single, [1, 9, 9, 9, 0, 9, 7, 1])
    assert none[0] == 0 and np.isnan(none[-1])
