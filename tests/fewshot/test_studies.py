"""Small trials whose truth is known: contrasts, counts, a yes/no, and what tasks share."""

import copy
import dataclasses
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import measureflow as mf
from measureflow.fewshot.estimator import predictor_of
from measureflow.fewshot.evaluation import comparison, evaluate
from measureflow.fewshot.summary import summary
from measureflow.fewshot.training import mixed

pytestmark = pytest.mark.filterwarnings("ignore::measureflow.MeasureflowWarning")

SAMPLES = Path(__file__).parents[1] / "samples"
INPUTS, WEEKS = ["week", "arm"], 8
MIXED = ("mixed",)
LAST = pd.DataFrame({"week": [0, WEEKS - 1], "arm": "drug"}, ["first", "last"])


def trial(outcome, subjects=40, seed=0):
    """``outcome(time, treated, own, rng)``: time runs to 1, and ``own`` is two normal draws."""
    rng, subject = np.random.default_rng(seed), np.repeat(np.arange(subjects), WEEKS)
    table = pd.DataFrame({"subject": subject, "week": np.tile(np.arange(WEEKS), subjects)})
    table["arm"] = np.where(subject % 2, "drug", "placebo")
    own, time = rng.normal(size=(2, subjects))[:, subject], table.week / (WEEKS - 1)
    return table.assign(y=outcome(time, subject % 2, own, rng))


def fit(table, inputs=INPUTS, **arguments):
    return mf.FewShotRegressor(**arguments).fit(table[inputs], table.y, table.subject)


def answered(model, table, inputs=INPUTS):
    known, asked = table[table.week % 4 == 1], table[table.week % 4 != 1]
    context = {"context_X": known[inputs], "context_y": known.y, "context_groups": known.subject}
    return asked.join(
        model.predict_tasks(asked[inputs], asked.subject, **context, quantiles=[0.05, 0.95])
    )


def lines(time, treated, own, rng):
    return own[0] + (1 + 1.5 * treated + own[1]) * time + 0.3 * rng.normal(size=len(time))


def ticks(time, treated, own, rng):
    return rng.poisson(np.exp(0.5 + 1.2 * own[0] - 2 * treated * time))


@pytest.fixture(autouse=True)
def small_by_default(small_search):
    with small_search(MIXED):
        yield


@pytest.fixture(scope="module")
def model(small_search):
    with small_search(("flexible", "mixed")):
        return fit(trial(lines), max_steps=150)


@pytest.fixture(scope="module")
def counts(small_search):
    with small_search(MIXED):
        return fit(trial(ticks))


def by_hand(table, week):
    """Each subject's own line at that week, and Student's interval between the arms."""
    ends = np.polyval(np.polyfit(range(WEEKS), table.y.to_numpy().reshape(-1, WEEKS).T, 1), week)
    return stats.ttest_ind(ends[1::2], ends[::2]).confidence_interval(0.9)


def test_a_contrast_is_the_t_test_of_the_subjects_own_lines(model):
    found = mf.contrast(model, LAST, LAST.assign(arm="placebo"))
    assert list(found) == ["difference", "low", "high"] and list(found.index) == list(LAST.index)
    for week, (low, high) in zip(LAST.week, found[["low", "high"]].to_numpy(), strict=True):
        wanted = by_hand(trial(lines), week)
        np.testing.assert_allclose([low, high], wanted, atol=0.12 * np.ptp(wanted))
    means = model.predict(LAST) - model.predict(LAST.assign(arm="placebo"))
    np.testing.assert_allclose(found.difference, means)
    adapted = model.adapt(LAST, [9.0, -9.0])
    pd.testing.assert_frame_equal(mf.contrast(adapted, LAST, LAST.assign(arm="placebo")), found)
    assert not mf.contrast(model, LAST, LAST).to_numpy().any()


def test_members_that_disagree_widen_a_contrast(model):
    ensemble = predictor_of(model).ensemble
    rows = predictor_of(model).encode(predictor_of(model).read(LAST, "rows"))
    effects = ensemble.mixed.prior.effects
    other = ensemble.mixed.prior._replace(effects=effects._replace(coefficients=0 * effects[1]))
    other = dataclasses.replace(ensemble.mixed, prior=other)

    def margin(*members):
        *first, last = members
        blend = {"members": tuple(first), "mixed": last, "weights": np.full(2, 0.5)}
        return dataclasses.replace(ensemble, **blend).margins(rows, np.asarray)[1]

    assert margin(other, ensemble.mixed).max() > 1.5 * margin(other, other).max()


def test_networks_alone_keep_an_effect_between_tasks(small_search):
    table = trial(lines, subjects=130)
    with small_search():
        found = mf.contrast(fit(table, max_steps=150), LAST, LAST.assign(arm="placebo")).iloc[1]
    wanted = by_hand(table, WEEKS - 1)
    assert wanted.low < found.difference < wanted.high
    np.testing.assert_allclose([found.low, found.high], wanted, atol=0.2 * np.ptp(wanted))


def test_an_effects_band_is_the_doubt_about_the_mean_and_not_the_spread_of_tasks(model):
    result = mf.explain(model)
    effect = result.effect("arm")
    assert list(effect) == ["value", "mean", "between_tasks", "low", "high"]
    spread = trial(lines).groupby(["arm", "subject"]).y.mean().groupby("arm").std().mean()
    assert result.task_level == pytest.approx(spread, rel=0.15)
    np.testing.assert_allclose(effect.high - effect.low, 2 * 1.69 * spread / 20**0.5, rtol=0.2)


def test_a_huge_target_only_scales_what_is_explained_and_suggested(model):
    predictor = predictor_of(model)
    target = predictor.ensemble.target._replace(unit=predictor.ensemble.target.unit * 1e200)
    ensemble = dataclasses.replace(predictor.ensemble, target=target)
    huge = copy.copy(model)._become(predictor._replace(ensemble=ensemble))
    ours, usual = mf.explain(huge), mf.explain(model)
    np.testing.assert_allclose(ours.inputs / 1e200, usual.inputs)
    np.testing.assert_allclose(
        ours.effect("week").iloc[:, 1:] / 1e200, usual.effect("week").iloc[:, 1:]
    )
    assert ours.task_level / 1e200 == pytest.approx(usual.task_level)
    pd.testing.assert_frame_equal(mf.suggest(huge, LAST), mf.suggest(model, LAST))


def test_a_contrast_refuses_what_it_cannot_answer(model):
    with pytest.raises(mf.InputError, match="2 rows and second has 1"):
        mf.contrast(model, LAST, LAST[:1])
    older = mf.FewShotRegressor.load(SAMPLES / "fewshot-2-forecast.model")
    with pytest.raises(mf.InputError, match="no interval"):
        mf.contrast(older, *[pd.DataFrame({"day": [1], "x": 0.0})] * 2)
    assert mf.explain(older).effect("x").low.isna().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"arm": "Durg"}, "Use one of 'drug'"), ({"arm": None}, "empty"), ({"week": np.nan}, "empty")],
)
def test_a_contrast_refuses_a_setting_that_the_study_lacks(model, change, message):
    with pytest.raises(mf.InputError, match=message):
        mf.contrast(model, LAST, LAST.assign(**change))


def test_a_contrasts_level_gives_students_quantile(model):
    arms = [{"week": [7], "arm": [arm]} for arm in ("drug", "placebo")]
    widths = [mf.contrast(model, *arms, level=p).eval("high - low")[0] for p in (0.9, 0.99)]
    assert widths[1] / widths[0] == pytest.approx(stats.t.ppf(0.995, 38) / stats.t.ppf(0.95, 38))
    with pytest.raises(mf.InputError, match="between 0 and 1"):
        mf.contrast(model, *arms, level=95)
    with pytest.raises(mf.InputError, match="equally long"):
        mf.contrast(model, arms[0], {"week": [0, 7], "arm": ["drug"]})


def test_a_contrast_far_outside_the_study_says_so_and_covers_the_trend(model):
    late = LAST[1:].assign(week=28)
    with pytest.warns(mf.MeasureflowWarning, match="'week' lies outside"):
        found = mf.contrast(model, late, late.assign(arm="placebo")).iloc[0]
    assert found.low < 1.5 * 4 < found.high


def test_each_of_a_few_doses_has_its_own_effect():
    doses = np.array([0, 1, 3, 10]).repeat(WEEKS)

    def saturating(time, treated, own, rng):
        dose = np.resize(doses, len(time))
        return own[0] + 3 * dose / (dose + 0.5) * time + 0.3 * rng.normal(size=len(time))

    model = fit(trial(saturating).assign(dose=np.tile(doses, 10)), ["week", "dose"])
    settings = pd.DataFrame({"week": WEEKS - 1, "dose": [1, 10]})
    found = mf.contrast(model, settings, settings.assign(dose=0))
    np.testing.assert_allclose(found.difference, [2, 30 / 10.5], atol=0.6)
    assert (found.low < [2, 30 / 10.5]).all() and (found.high > [2, 30 / 10.5]).all()


def test_a_small_arm_that_scatters_more_widens_a_contrast():
    def unequal(time, treated, own, rng):
        return own[0] * np.where(np.arange(len(time)) < 80, 3, 1) + rng.normal(size=len(time))

    table = trial(unequal, subjects=60).assign(arm=np.repeat(["drug", "placebo"], [80, 400]))
    found = mf.contrast(fit(table), *({"week": 3, "arm": arm} for arm in ("drug", "placebo")))
    means = table.groupby("subject").y.mean()
    wanted = stats.ttest_ind(means[:10], means[10:], equal_var=False).confidence_interval(0.9)
    assert found.eval("high - low")[0] == pytest.approx(np.ptp(wanted), rel=0.3)


def test_fewer_and_larger_bills_are_not_taken_for_a_saving():
    def bills(time, treated, own, rng):
        size = np.exp(6 + 0.5 * own[0] + 0.7 * rng.normal(size=len(time))) * (1 + treated)
        return size * (rng.random(len(time)) < 0.8 / (1 + treated))

    table = trial(bills, subjects=100)
    found = mf.contrast(fit(table), *({"week": 3, "arm": arm} for arm in ("drug", "placebo")))
    seen = table.groupby("arm").y.mean()
    assert abs(found.difference[0] - (seen["drug"] - seen["placebo"])) < 0.15 * seen.mean()


def test_a_start_that_every_task_shares_is_known():
    def dose(time, treated, own, rng):
        curve = np.exp(-1.5 * time) - np.exp(-np.exp(2.5 + 0.5 * own[1]) * time)
        return 10 * curve * np.exp(0.2 * own[0] + 0.1 * rng.normal(size=len(time)))

    rows = answered(fit(trial(dose)), trial(dose, seed=1))
    assert rows.query("week == 0")["q0.95"].max() < 0.5
    assert 0.83 < rows.eval("`q0.05` <= y <= `q0.95`")[rows.week > 0].mean() < 0.97


def test_a_count_gets_whole_quantiles_and_no_false_certainty(counts):
    rows = answered(counts, trial(ticks, 400, seed=1))
    assert counts.target_is_count_ and "is a count" in summary(counts)
    assert not (rows[["q0.05", "q0.95"]] % 1).any(axis=None) and rows.prediction.min() > 0
    assert np.mean(rows.y > rows["q0.95"]) < 0.07 and np.mean(rows.y < rows["q0.05"]) < 0.05
    assert np.mean(rows.y >= rows["q0.95"]) > 0.05
    assert counts.predict(trial(ticks)[INPUTS]).mean() == pytest.approx(trial(ticks).y.mean(), 0.3)


def test_subjects_who_never_have_an_event_leave_the_mean_right_and_the_effect_covered():
    def attacks(time, treated, own, rng):
        prone = np.arange(len(time)) // (2 * WEEKS) % 5 > 1  # three in five of each arm
        rates = prone * 10 * np.exp(0.4 * own[1] - 1.2 * treated * time)
        return rng.poisson(rates * rng.gamma(3, 1 / 3, len(time)))

    table = trial(attacks, subjects=60)
    model, truth = fit(table), trial(attacks, 40_000).query("week == 7").groupby("arm").y.mean()
    assert model.predict(table[INPUTS]).mean() == pytest.approx(table.y.mean(), 0.25)
    found = mf.contrast(model, LAST, LAST.assign(arm="placebo")).iloc[1]
    assert found.low < truth["drug"] - truth["placebo"] < found.high and found.difference < 0


def test_networks_alone_keep_a_counts_mean(small_search):
    table = trial(ticks, subjects=200)
    with small_search():
        model = fit(table, max_steps=150)
    assert model.predict(table[INPUTS]).mean() == pytest.approx(table.y.mean(), 0.25)


@pytest.mark.parametrize("outcome", [lines, ticks, lambda *given: lines(*given) > 1])
@pytest.mark.parametrize("candidates", [("flexible",), MIXED])
def test_the_covariance_that_suggest_reads_adds_up_to_the_predicted_std(
    small_search, outcome, candidates
):
    table = trial(outcome)
    with small_search(candidates):
        task = fit(table, max_steps=20).adapt(table[INPUTS][:2], table.y[:2])
    X = pd.DataFrame({"week": [2, 7, 60], "arm": "placebo"})
    covariance, noise = task.predict_covariance(X)
    np.testing.assert_allclose(covariance.diagonal() + noise, task.predict(X, True)[1] ** 2)


def test_the_folds_of_a_large_table_share_one_fit_of_the_variances(counts, monkeypatch):
    monkeypatch.setattr(mixed, "SMALL_ROWS", 100)
    shared = fit(trial(ticks), n_jobs=2)
    np.testing.assert_allclose(shared.predict(LAST, True), counts.predict(LAST, True))


def test_a_wild_count_is_flagged_and_a_negative_one_refused(counts):
    for wild in (1e6, 1e300):
        adapted = counts.adapt(LAST, [0, wild])
        assert adapted.poor_fit_ and np.isfinite(adapted.predict_quantiles(LAST, [0.5])).all()
    with pytest.raises(mf.InputError, match="is a count, but has -999"):
        counts.adapt(LAST, [3, -999])


def test_a_score_that_is_steadier_than_a_count_is_a_number():
    def score(time, treated, own, rng):
        return np.round(10 + 2 * own[0] + 3 * time + 0.7 * rng.normal(size=len(time)))

    model = fit(trial(score))
    assert list(model.selection_.weight) == [0, 1] and not model.target_is_count_


def test_noise_inputs_of_a_yes_no_are_unimportant_and_its_hump_is_found():
    def answer(time, treated, own, rng):
        return rng.random(len(time)) < special.expit(1.5 - 14 * (time - 0.5) ** 2 + 0.5 * own[0])

    model = fit(trial(answer))
    importance = mf.explain(model).importance
    assert importance["arm"] < importance["week"] / 4
    X = pd.DataFrame({"week": np.arange(WEEKS), "arm": "drug"})
    truth = special.expit(1.5 - 14 * (X.week / 7 - 0.5) ** 2)
    np.testing.assert_allclose(model.predict(X), truth, atol=0.13)


@pytest.mark.parametrize("likelihood", ["bernoulli_logit", "negative_binomial"])
def test_answers_are_those_of_gpboost_given_the_true_formula(likelihood):
    import gpboost

    def outcome(time, treated, own, rng):
        latent = 0.5 + 0.8 * own[0] - 1.5 * treated * time
        if likelihood == "bernoulli_logit":
            return 1 * (rng.random(len(time)) < special.expit(latent))
        return rng.poisson(np.exp(latent) * rng.gamma(2, 0.5, len(time)))

    def design(rows):
        drug = rows.arm == "drug"
        return np.column_stack([np.ones(len(rows)), rows.week, drug, drug * rows.week])

    table = trial(outcome, subjects=100)
    peer = gpboost.GPModel(group_data=table.subject, likelihood=likelihood, num_parallel_threads=1)
    peer.fit(y=table.y, X=design(table))
    wanted = peer.predict(X_pred=design(table), group_data_pred=table.subject, predict_var=True)
    X, context = table[INPUTS], {"context_y": table.y, "context_groups": table.subject}
    found = fit(table).predict_tasks(X, table.subject, context_X=X, **context)
    for ours, theirs in (found.prediction, wanted["mu"]), (found["std"], wanted["var"] ** 0.5):
        assert np.median(abs(ours / theirs - 1)) < 0.1


def at_risk(seed=0):
    days = np.random.default_rng(seed).choice([1, 5, 30], 40 * WEEKS)

    def falls(time, treated, own, rng):
        return rng.poisson(days * np.exp(-1 + 0.5 * own[0] - 0.7 * treated))

    return trial(falls, seed=seed).assign(days=days)


def test_an_exposure_multiplies_the_rate_however_large_it_is(cli, tmp_path):
    at_risk().to_csv(tmp_path / "falls.csv", index=False)
    options = ["--task", "subject", "--target", "y", "--exposure", "DAYS"]
    said = cli("fit", tmp_path / "falls.csv", *options, "--out", tmp_path / "model").err
    assert "in proportion to 'days'" in said
    model = mf.FewShotRegressor.load(tmp_path / "model")
    X = pd.DataFrame({"week": 3, "arm": "placebo", "days": [1e-3, 1, 1e4]})
    answer = model.predict_tasks(X, [0, 0, 0])
    np.testing.assert_allclose(answer.prediction / X.days, answer.prediction[1])
    assert answer.prediction[1] == pytest.approx(np.exp(-1 + 0.125), rel=0.25)
    assert set(answer.unusual_inputs) == {""}
    low, high = mf.contrast(model, X[1:2].assign(arm="drug"), X[1:2])[["low", "high"]].iloc[0]
    assert low < np.exp(-1 + 0.125) * np.expm1(-0.7) < high < 0
    with pytest.raises(mf.InputError, match="zero or negative in 1 row"):
        model.predict(X.assign(days=[1, 0, 1]))


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        ({"days": lambda table: table.days - 2}, {}, "zero or negative"),
        ({"days": lambda table: table.days.where(table.week > 0)}, {}, "empty.* in 40 rows"),
        ({"y": lambda table: table.y / table.days}, {}, "not the rate"),
        ({"y": lambda table: np.where(table.y, "yes", "no")}, {}, "two labels"),
        ({}, {"exposure": "arm"}, "must hold numbers"),
        ({}, {"exposure": "dayz"}, "one of the inputs"),
        ({}, {"readout": "attention"}, "'bayes' readout"),
    ],
)
def test_an_exposure_that_does_not_suit_a_count_is_refused(change, arguments, message):
    with pytest.raises(mf.InputError, match=message):
        fit(at_risk().assign(**change), [*INPUTS, "days"], **{"exposure": "days"} | arguments)


def test_evaluate_sets_a_count_beside_the_poisson_mixed_model(monkeypatch):
    monkeypatch.setattr(comparison, "BASELINES", {"context mean": comparison.ContextMean})
    table = pd.concat([at_risk(), at_risk(1).eval("subject = subject + 40")], ignore_index=True)
    model = mf.FewShotRegressor(exposure="days")
    result = evaluate(
        table[[*INPUTS, "days"]], table.y, table.subject, model=model, sizes=[3], folds=2
    )
    scores = result.scores.set_index("method")
    ours, plain, matching = scores.log_loss
    assert ours == pytest.approx(matching, rel=0.03) and matching < plain / 2
    rows = result.predictions.query(
        "method == 'context mean' and actual < 3 and 1 < prediction < 9"
    )
    np.testing.assert_allclose(
        rows.log_loss, -stats.poisson.logpmf(rows.actual, rows.prediction), 1e-3
    )
    assert scores.ratio["context mean"] == pytest.approx(ours / plain)
    assert "times the log loss" in result.verdicts[3]
    assert "log loss" in repr(result) and "log_loss" in json.loads(result.to_json())["scores"][0]


@pytest.mark.parametrize(
    ("name", "known", "answers"),
    [
        ("count", 3, [1.2642254, 1.1823951, 3.0, -0.8099259, -1.3059439, -0.31390793]),
        ("mixed", 23, [27.509987, 2.8936815, 32.482733, 3.179024, 1.7756167, 4.5824313]),
        ("count-network", 3, [0.43536018, 0.76214888, 2.0, -1.7330139, -2.5914702, -0.42699073]),
        ("network", 23, [27.612226, 2.9942142, 31.97206, 3.0005861, 1.5631898, 5.3448308]),
    ],
)
def test_a_sample_of_format_3_answers_as_when_it_was_saved(name, known, answers):
    X, model = LAST.assign(days=5), mf.FewShotRegressor.load(SAMPLES / f"fewshot-3-{name}.model")
    task, change = model.adapt(X[:1], [known]), mf.contrast(model, X, X.assign(arm="placebo"))
    found = [*np.ravel(task.predict(X[1:], True)), *task.predict_quantiles(X[1:], [0.95])[0]]
    np.testing.assert_allclose([*found, *change.iloc[1]], answers, rtol=1e-6)
