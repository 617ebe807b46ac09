"""What each mechanism of the few-shot model earns: the rise in error, in percent, without it.

python benchmarks/fewshot_ablation.py PARTS CASE...

PARTS is one of these:
  search     dropped from the whole model
  network    turned off in the `flexible` network, which is scored alone
  mixed      turned off in the mixed model, which is scored alone

A CASE is a CSV file, `simulations`, the name of a study of fewshot_studies.py, or `development` for
all of those. A file has two splits, and is scored from 5 and 10 rows. A study has three folds, with
12 contexts for each task. To be quick, a network takes at most 1,000 steps, and only a study's
search has more than one inner fold.
"""

import contextlib
import sys
import warnings
from pathlib import Path
from unittest import mock

import fewshot_studies
import numpy as np
import pandas as pd
from fewshot import SIMULATIONS, answers, episode, fitted, hashed_split, read, simulate, split

from measureflow import MeasureflowWarning
from measureflow.fewshot.training import correcting, formula, mixed, selection, trainer
from measureflow.fewshot.training.candidates import candidates_for
from measureflow.tables.encoding import RAMPS

trainer.OFF.update(
    {
        "network": {"network.outer": (..., 0)},
        "ramps": {"network.inner.weights": (np.s_[-RAMPS:], 0)},
        "residual process": {"kernel.log_amplitude": (..., -20)},
        "rough kernel": {"kernel.log_roughness": (..., -20)},
    }
)
HYPERPRIOR = mixed.MixedTrainer._hyperprior


def only(keep, off=(), **changes):
    """The candidates whose names ``keep`` likes."""

    def chosen(*table):
        found = [c for c in candidates_for(*table) if keep(c.name.partition(",")[0])]
        return [c._replace(off=c.off + off, **changes) if off or changes else c for c in found]

    return mock.patch.object(selection, "candidates_for", chosen)


def terms(*kinds):
    return mock.patch.dict(formula._SIZES, dict.fromkeys(kinds, (1e-6, 0.0)))


def slopes(part):
    """Hold this part of the mixed model's variances at zero, but for its level."""

    def held(self, *arguments):
        prior, own = HYPERPRIOR(self, *arguments), self._sample.blocks.own.shape[-1]
        places = prior._replace(centre=np.arange(len(prior.centre)), spread=0 * prior.spread)
        rows = getattr(places.variances(0 * prior.spread[0], own), part)
        prior.spread[rows[1:].astype(int)] = 0
        return prior

    return mock.patch.object(mixed.MixedTrainer, "_hyperprior", held)


def flexible(**changes):
    return only("flexible".__eq__, **changes)


NO_FOREST = mock.patch.object(correcting, "grow", lambda *_: None)
PARTS = {
    "search": {
        "mixed model": only("mixed".__ne__),
        "networks": only("mixed".__eq__),
        "sparse": only("sparse".__ne__),
        "logarithmic": only("logarithmic".__ne__),
        "exemplars": mock.patch.object(selection, "_CLOSENESS", (0.0,)),
        "forest": NO_FOREST,
        "effects between tasks": mock.patch.object(trainer, "with_effects", lambda net, *_: net),
    },
    "network": {"KL penalty": flexible(kl_weight=0.0)}
    | {part: flexible(off=(part,)) for part in trainer.OFF if part != "noise"},
    "mixed": {
        "curves": terms("curve"),
        "curves between": terms("curve between"),
        "trends between": terms("trend between"),
        "shapes between": terms("shape between"),
        "pairs": terms("pair"),
        "baseline terms": terms("start", "own start"),
        "own curves": terms("own curve"),
        "tilt": slopes("tilt"),
        "varying amplitude": slopes("log_amplitude"),
        "varying noise": slopes("log_noise"),
        "fitted decay": mock.patch.object(mixed, "_DECAY_SPREAD", 0.0),
        "fitted knee": mock.patch.object(mixed, "_KNEE_SPREAD", 0.0),
        "task scale": mock.patch.object(mixed, "_FREEDOMS", np.array([1e4])),
    },
}
ONE_FOLD = mock.patch.object(selection, "_ENOUGH_HELD_OUT", 1)
QUICK = [ONE_FOLD, mock.patch.object(selection, "_EPISODES", 100), NO_FOREST]
ALONE = {
    "network": [*QUICK, flexible()],
    "mixed": [*QUICK, only("mixed".__eq__)],
}


def remembered(owner, name, key):
    """So that searches which share a member train it once."""
    train, done = getattr(owner, name), {}

    def once(self, *arguments):
        if key(*arguments) not in done:
            done[key(*arguments)] = train(self, *arguments), getattr(self, "steps_taken", None)
        member, self.steps_taken = done[key(*arguments)]
        return member

    return mock.patch.object(owner, name, once)


def losses(training, episodes, patches):
    """The sums of squared errors and of interval scores, for each episode."""
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        steps = min(selection.steps_for(len(training)), 1000)
        model = fitted(training, max_steps=steps, n_jobs=1)
    for context, query in episodes:
        found, y = answers(model, context, query, quantiles=(0.05, 0.95)), query.iloc[:, -1]
        y = y == model.target_labels_[1] if y.dtype.kind not in "if" else y
        miss = abs(y.astype(float).clip(found["q0.05"], found["q0.95"]) - y)
        yield (
            np.sum((found.prediction - y) ** 2),
            np.sum(found["q0.95"] - found["q0.05"] + 20 * miss),
        )


def changes(group, splits, is_study):
    """In the logarithms of the RMSE and of the interval score."""
    parts, sums = dict(PARTS[group]), {}
    if not is_study:
        parts.pop("networks", None)
    for training, episodes in splits:
        always = ALONE.get(group) or [
            remembered(trainer.Trainer, "start", lambda kind, tasks, seed: (kind, seed)),
            remembered(mixed.MixedTrainer, "fit", lambda kind, tasks, *_: (kind, *tasks)),
            *[ONE_FOLD] * (not is_study),
        ]
        for name, patch in ({"whole": contextlib.nullcontext()} | parts).items():
            found = np.array([*losses(training, episodes, [*always, patch])])
            sums[name] = sums.get(name, 0) + found
    logs = {name: np.log(found / sums["whole"]).mean(0) * [0.5, 1] for name, found in sums.items()}
    return pd.DataFrame(logs, ["error", "intervals"]).T.drop("whole")


def study_splits(name):
    table, shots = fewshot_studies.study(name)
    task = table.columns[0]
    order = np.random.default_rng(1).permutation(table[task].unique())
    folds = table[task].map({label: place % 3 for place, label in enumerate(order)})
    for fold in range(3):
        test = table[folds == fold].groupby(task).filter(lambda rows: len(rows) > shots)
        draws = [
            test.assign(**{task: test[task].astype(str) + f"/{draw}"}).sample(
                frac=1, random_state=draw
            )
            for draw in range(12)
        ]
        yield table[folds != fold], [episode(pd.concat(draws, ignore_index=True), shots)]


def cases(names):
    def from_5_and_10(*splits):
        return [(training, [episode(test, 5), episode(test, 10)]) for training, test in splits]

    for name in names:
        if name == "development":
            yield from cases(fewshot_studies.DEVELOPMENT)
        elif name == "simulations":
            for kind, inputs in SIMULATIONS:
                table = simulate(kind, 400, 30, inputs)
                yield f"{kind} {inputs}", from_5_and_10(split(table, 100)), False
        elif Path(name).is_file():
            splits = (hashed_split(read(name), seed) for seed in range(2))
            yield Path(name).stem, from_5_and_10(*splits), False
        else:
            yield name, study_splits(name), True


def main(group, *names):
    warnings.simplefilter("ignore", MeasureflowWarning)
    logs = pd.concat({name: changes(group, *case) for name, *case in cases(names)}, axis=1)
    for measure in ("error", "intervals"):
        table = logs.xs(measure, axis=1, level=1)
        table = table.assign(mean=table.mean(axis=1))
        print(measure, (100 * np.expm1(table)).round(1).to_string(), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 2 and sys.argv[1] in PARTS else sys.exit(__doc__)
