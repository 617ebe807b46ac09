"""How often the 90% interval of `contrast` covers the truth, in simulated trials of two arms.

python benchmarks/fewshot_trials.py COUNT            default fits, with 10 to 60 subjects
python benchmarks/fewshot_trials.py COUNT mixed      the mixed model alone, which is far quicker
python benchmarks/fewshot_trials.py COUNT networks   the networks alone, with 150 subjects

There are COUNT trials with an effect, and half as many with none. Arms are compared at the last of
eight visits.
"""

import itertools
import sys

import numpy as np
import pandas as pd
from scipy.special import expit

import measureflow as mf
from measureflow.fewshot.training import selection
from measureflow.fewshot.training.candidates import Mixed, Network, candidates_for

KINDS = "line", "plateau", "growth", "cost", "count", "clumped count", "yes/no"
WEEKS = np.arange(8)
FIRST_SEED = 30_000  # lower seeds guided the design


def outcomes(kind, effects, rng):
    """A row of visits for each subject, whose arm has the given effect."""
    effect, time = effects[:, None], WEEKS / WEEKS[-1]
    level, slope = rng.normal(size=(2, len(effects), 1))
    noise = rng.normal(size=(len(effects), len(WEEKS)))
    if kind == "line":
        return level + (1 + effect + 0.5 * level + 0.7 * slope) * time + 0.5 * noise
    if kind == "plateau":
        return 20 + 2 * level + (4 + 2 * effect + slope) * -np.expm1(-4 * time) + noise
    if kind == "growth":
        walk = 0.04 * noise.cumsum(1)
        return 40 * np.exp(0.05 * level + (1.4 + 0.2 * effect + 0.2 * slope) * time + walk)
    if kind == "cost":
        return np.exp(5 + 0.8 * level - 0.4 * effect * time + 0.4 * noise)
    if kind == "clumped count":  # a third of the subjects never have an event
        rates = rng.gamma(2, 4, level.shape) * (slope > -0.43) * np.exp(-0.5 * effect * time)
        return rng.poisson(rates * rng.gamma(2, 0.5, noise.shape))
    if kind == "count":
        return rng.poisson(np.exp(1 + 0.6 * level - 0.5 * effect * time + 0.3 * noise))
    return 1 * (rng.random(noise.shape) < expit(level - 0.5 + 1.2 * effect * time))


def trial(seed, kind, subjects, effect):
    rng, arm = np.random.default_rng(seed), np.arange(subjects) % 2
    subject = np.repeat(np.arange(subjects), len(WEEKS))
    X = pd.DataFrame({"week": np.tile(WEEKS, subjects), "arm": np.array(["a", "b"])[arm[subject]]})
    X["age"] = rng.integers(20, 70, subjects)[subject]  # which has no effect
    model = mf.FewShotRegressor().fit(X, outcomes(kind, effect * arm, rng).ravel(), subject)
    last = pd.DataFrame({"week": WEEKS[-1:], "age": int(X["age"].median())})
    found = mf.contrast(model, last.assign(arm="b"), last.assign(arm="a")).iloc[0]
    treated, control = (
        outcomes(kind, np.full(100_000, size), np.random.default_rng(0))[:, -1].mean()
        for size in (effect, 0.0)
    )
    return {
        "kind": kind,
        "subjects": subjects,
        "effect": effect > 0,
        "covered": found.low <= treated - control <= found.high,
        "excludes zero": not found.low <= 0 <= found.high,
        "mixed": model.selection_.query("candidate.str.startswith('mixed')").weight.sum(),
    }


def designs(count, sizes):
    effects = [*np.random.default_rng(FIRST_SEED).uniform(0.3, 2, count), *[0.0] * (count // 2)]
    return zip(itertools.count(FIRST_SEED), itertools.cycle(KINDS), itertools.cycle(sizes), effects)


def main(count, only=None):
    sizes = (150,) if only == "networks" else (10, 20, 40, 60)
    if only:
        selection._ENOUGH_HELD_OUT, selection._EPISODES = 1, 60  # one small fold
        kind = Network if only == "networks" else Mixed
        selection.candidates_for = lambda *table: [
            candidate for candidate in candidates_for(*table) if isinstance(candidate, kind)
        ]
    results = pd.DataFrame(itertools.starmap(trial, designs(int(count), sizes)))
    for by in (["effect"], ["effect", "kind"], ["effect", "subjects"]):
        print(results.groupby(by)[["covered", "excludes zero", "mixed"]].mean().round(3))


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 1 else sys.exit(__doc__)
