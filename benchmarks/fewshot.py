"""The few-shot model's accuracy, time and memory, beside baselines and GPBoost.

python benchmarks/fewshot.py simulated    tasks with little to learn, against every baseline
python benchmarks/fewshot.py table CSV    the first column is the task and the last the target
python benchmarks/fewshot.py million      1,000,000 rows x 20 inputs, then 10,000 new tasks

A further argument, measureflow or gpboost, runs that one method alone.
"""

import resource
import subprocess
import sys
import time

import numpy as np
import pandas as pd

from measureflow import FewShotRegressor


def simulate(kind, tasks, rows, inputs):
    """A table whose target depends on the first five inputs at most."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(tasks, rows, inputs))
    used = X[..., :5]
    if kind == "unrelated":  # a network of its own for each task
        hidden = 0.6 * used @ rng.normal(size=(tasks, 5, 20)) + rng.normal(size=(tasks, 1, 20))
        features, coefficients = np.tanh(hidden) / 3, rng.normal(size=(tasks, 20))
    else:
        features = used if kind == "linear" else np.tanh(0.7 * used @ rng.normal(size=(5, 5)))
        coefficients = (
            rng.normal(size=5) + rng.normal(size=(tasks, 5)) @ rng.normal(size=(5, 5)) / 3
        )
    y = np.einsum("trk,tk->tr", features, coefficients) + rng.normal(size=(tasks, 1))
    table = pd.DataFrame(X.reshape(-1, inputs)).add_prefix("x")
    table.insert(0, "task", np.repeat(np.arange(tasks), rows))
    return table.assign(y=y.ravel() + 0.3 * rng.normal(size=y.size))


def parts(table):
    return table.iloc[:, 1:-1], table.iloc[:, -1], table.iloc[:, 0]


def split(table, training_tasks):
    codes = pd.factorize(table.iloc[:, 0])[0]
    trains = np.random.default_rng(0).permutation(codes.max() + 1)[codes] < training_tasks
    return table[trains], table[~trains].sample(frac=1, random_state=0)


def episode(test, shots, queries=50):
    place = test.groupby(test.columns[0]).cumcount()
    return test[place < shots], test[(place >= shots) & (place < shots + queries)]


def error(model, context, query):
    (X, y, groups), (known_X, known_y, known_groups) = parts(query), parts(context)
    answer = model.predict_tasks(
        X, groups, context_X=known_X, context_y=known_y, context_groups=known_groups
    )
    return np.sqrt(np.mean((np.asarray(answer["prediction"]) - y.to_numpy()) ** 2))


class GPBoost:
    """100 rounds, with a random intercept and first slope. Like a user, it refits with context."""

    def fit(self, X, y, groups):
        self.training = X, y, groups
        self.booster = self.train(X, y, groups)
        return self

    def slope_input(self, X):
        seen = self.training[0].iloc[:, 0]
        return ((X.iloc[:, 0] - seen.mean()) / seen.std()).to_numpy(float)

    def train(self, X, y, groups):
        import gpboost

        effects = gpboost.GPModel(
            group_data=groups.to_numpy(),
            group_rand_coef_data=self.slope_input(X),
            ind_effect_group_rand_coef=[1],
        )
        data = gpboost.Dataset(X.to_numpy(float), y.to_numpy(float))
        # Without the line search, 100 rounds are far too few unless the target's scale is near 1.
        settings = {"verbose": -1, "line_search_step_length": True}
        return gpboost.train(settings, data, gp_model=effects, num_boost_round=100)

    def predict_tasks(self, X, groups, *, context_X, context_y, context_groups):
        both = zip(self.training, (context_X, context_y, context_groups), strict=True)
        answer = self.train(*map(pd.concat, both)).predict(
            X.to_numpy(float),
            group_data_pred=groups.to_numpy(),
            group_rand_coef_data_pred=self.slope_input(X),
        )
        return {"prediction": answer["response_mean"]}


METHODS = {"measureflow": FewShotRegressor, "gpboost": GPBoost}


def against_baselines():
    from measureflow.fewshot.evaluation import BASELINES

    for kind, inputs in [("unrelated", 5), ("linear", 5), ("linear", 30), ("shared features", 30)]:
        training, test = split(simulate(kind, 400, 30, inputs), 100)
        methods = {"measureflow": FewShotRegressor, **BASELINES}
        models = {name: method().fit(*parts(training)) for name, method in methods.items()}
        for shots in (5, 10):
            errors = {name: error(model, *episode(test, shots)) for name, model in models.items()}
            ours, best = errors.pop("measureflow"), min(errors, key=errors.get)
            print(
                f"{kind}, {inputs} inputs, {shots} rows: RMSE {ours:.3f}, "
                f"{ours / errors[best]:.3f} of the best baseline's ({best})",
                flush=True,
            )


def timed(method, training, context, query):
    started = time.perf_counter()
    model = METHODS[method]().fit(*parts(training))
    fitted = time.perf_counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    gigabytes = peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
    print(f"{method}: fit {len(training):,} rows in {fitted - started:.1f} s, {gigabytes:.2f} GB")
    rmse = error(model, context, query)
    print(
        f"{method}: {query.iloc[:, 0].nunique():,} new tasks ({len(context):,} context rows, "
        f"{len(query):,} queries) in {time.perf_counter() - fitted:.2f} s, RMSE {rmse:.4g}"
    )


def main(job, *arguments):
    if job == "simulated":
        against_baselines()
    elif not arguments or arguments[-1] not in METHODS:
        for method in METHODS:  # each in a process of its own, for its peak memory
            subprocess.run([sys.executable, __file__, job, *arguments, method], check=True)
    elif job == "table":
        table = pd.read_csv(arguments[0])
        training, test = split(table, 0.7 * table.iloc[:, 0].nunique())
        timed(arguments[-1], training, *episode(test, 5))
    else:
        training, test = split(simulate("shared features", 30_000, 50, 20), 20_000)
        context, query = episode(test, 10, queries=10)
        del test
        timed(arguments[-1], training, context, query)


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:2] in (["simulated"], ["table"], ["million"]) else sys.exit(
        __doc__
    )
