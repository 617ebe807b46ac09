"""Transformers on finite prompts: how near their references they end, and how soon.

python benchmarks/transformers.py quality   final risks beside their references
python benchmarks/transformers.py sparse    a full Transformer at its defaults, on sparse tasks
python benchmarks/transformers.py tune      each contender's best batch and step sizes
python benchmarks/transformers.py race      time to within 5% of the final risk, with those
"""

import argparse
import functools
import importlib
import itertools
import math
import multiprocessing
import os
import time

import jax
import numpy as np
from transformer_peers import CONTENDERS, WORKLOADS, judge, our_risk, prompts_of

import measureflow as mf
from measureflow.papers.transformers.theory import gradient_steps_risk, one_layer_optimum
from measureflow.runs.assembly import run_in_memory
from measureflow.runs.settings import Source

SETTINGS = {  # variances, rows, noise, seeds
    "5 inputs, 20 rows, noise 0.5": (np.ones(5), 20, 0.5, 3),
    "5 inputs, 20 rows, no noise": (np.ones(5), 20, 0.0, 1),
    "variances 400 to 25, noise 5": (np.array([400, 200, 100, 50, 25]), 20, 5.0, 1),
    "10 inputs of variance 0.01, 15 rows, noise 0.1": (np.full(10, 0.01), 15, 0.1, 1),
}
# What `tune` chose: prompts in a step, the step size, its factor for the attention, and the steps.
TUNED = {
    ("stack", "measureflow"): (32, 0.08, 1.0, 68),
    ("stack", "plain JAX"): (32, 0.16, 1.0, 297),
    ("stack", "plain JAX, our parametrisation"): (32, 0.16, 1.0, 240),
    ("stack", "PyTorch"): (128, 0.16, 1.0, 184),
    ("mlp", "measureflow"): (8, 0.16, 1.0, 227),
    ("mlp", "plain JAX"): (32, 0.04, 1 / 16, 1000),
    ("mlp", "plain JAX, our parametrisation"): (32, 0.04, 1 / 16, 500),
    ("mlp", "PyTorch"): (64, 0.04, 1 / 16, 700),
}
_MOST_STEPS = 6000


def trained(risk, particles, seed=0):
    flow = mf.Flow(risk, mf.Adam(0.01, schedule=mf.Cosine(5000)))
    return mf.run(flow, risk.prior, particles=particles, steps=5000, seed=seed, record_every=5000)


def show(name, risk, reference, seeds, particles=1):
    reference = float(risk.baselines["bayes_loss"]) if reference is None else reference
    losses = np.array([trained(risk, particles, seed).loss for seed in range(seeds)])
    ends = "".join(f"{loss:<11.4g}" for loss in losses)
    worst = f"worst {losses.max() / reference - 1:+.1%}" if reference else ""
    print(f"  {name:19}reference {reference:<9.4g}{ends}{worst}", flush=True)


def with_a_teacher():
    print("a teacher of 20 sigmoid neurons, 20 rows, noise 0.2")
    prompts = mf.icl.Prompts(mf.icl.Teacher.random(20, 5), 20, noise=0.2)
    show("ridge", mf.icl.TransformerRisk(prompts, mf.icl.Ridge()), None, 3, particles=128)


def regression(settings):
    for title, (variances, length, noise, seeds) in settings.items():
        print(title)
        prompts = mf.icl.Prompts(mf.icl.Gaussian(len(variances), variances), length, noise=noise)
        depths = gradient_steps_risk(variances, length, noise, 4)
        one, centred = (one_layer_optimum(variances, n, noise)[1] for n in (length, length - 1))
        for name, readout, reference in (
            ("1 linear layer", mf.icl.LinearAttention(), one),
            *((f"{n} linear layers", mf.icl.LinearAttention(n), depths[n - 1]) for n in (2, 3, 4)),
            # The heads' difference is linear attention on centred rows, which costs one row.
            ("2 softmax heads", mf.icl.SoftmaxAttention(heads=2), centred),
            ("ridge", mf.icl.Ridge(), None),
        ):
            show(name, mf.icl.TransformerRisk(prompts, readout), reference, seeds)


@functools.cache
def target_of(work):
    risk = our_risk(work, 64)
    end = trained(risk, WORKLOADS[work].width)
    matrices = np.stack(list(risk.attention_matrices(end.measure, end.head).values()))
    return 1.05 * judge(work, end.measure.particles, matrices)


@functools.cache
def contender(work, name, batch):
    return CONTENDERS[name](work, batch)


@functools.cache
def reaches(target, work, name, setting, steps, seeds):
    """Whether a run of this many steps ends at the target on most of the seeds."""
    (train, model), votes = contender(work, name, setting[0]), []
    for seed in seeds:
        votes.append(judge(work, *model(train(*setting[1:], steps, seed))) <= target)
        if votes.count(votes[-1]) > len(seeds) / 2:
            break
    return votes[-1]


def fewest_steps(enough, steps, ratio):
    """The least count on a geometric ladder through ``steps`` that is ``enough``."""
    if enough(steps):
        while steps > 2 and enough(int(steps / ratio)):
            steps = int(steps / ratio)
        return steps
    while not enough(steps := math.ceil(steps * ratio)):
        if steps > _MOST_STEPS:
            raise SystemExit(f"The target was not reached in {steps:,} steps.")
    return steps


def seconds_of(work, name, setting, steps, clock=time.perf_counter, repeats=5):
    """The first run, which builds the model and compiles, and the best of the later ones."""
    times = []
    for _ in range(1 + repeats):
        began = clock()
        contender(work, name, setting[0])[0](*setting[1:], steps, 0)
        times.append(clock() - began)
    return times[0], min(times[1:])


def tune(work, name, target):
    """Move to a neighbouring setting for as long as one gets there in 0.85 of the time."""

    @functools.cache
    def step_seconds(batch):
        return seconds_of(work, name, (batch, 0.01, 1.0), 60, time.process_time, 2)[1] / 60

    def enough(setting):
        twin = "plain JAX" if name == "PyTorch" else name  # the same steps, sooner
        return lambda steps: reaches(target, work, twin, tuple(setting), steps, range(3))

    *best, steps = TUNED[work, name]
    steps, tried = fewest_steps(enough(best), steps, 1.25), {tuple(best)}
    moves = [(0.5, 1, 1), (1, 2, 1), (1, 0.5, 1), (2, 1, 1), (2, 2, 1), (0.5, 0.5, 1)]
    moves += [(1, 1, 4), (1, 1, 1 / 4)] if work == "mlp" and name != "measureflow" else []
    while untried := [s for f in moves if (s := _times(best, f)) not in tried and s[0] >= 4]:
        tried.add(setting := untried[0])
        allowed = max(1, int(0.85 * steps * step_seconds(best[0]) / step_seconds(setting[0])))
        if enough(setting)(allowed):
            best, steps = setting, fewest_steps(enough(setting), allowed, 1.25)
    TUNED[work, name], seconds = (*best, steps), steps * step_seconds(best[0])
    print(f"{(work, name)}: {TUNED[work, name]},  # {seconds:.3f} s of CPU", flush=True)


def _times(setting, factors):
    return int(setting[0] * factors[0]), setting[1] * factors[1], setting[2] * factors[2]


def timed_afresh(work, name, setting, steps):
    """Imports, the teacher and starting JAX are left off the clock."""
    prompts_of(work)
    jax.numpy.zeros(1).block_until_ready()
    if name != "PyTorch":
        return seconds_of(work, name, setting, steps)
    importlib.import_module("torch._dynamo")  # which its first optimiser would import
    cold, warm = seconds_of(work, name, setting, steps, repeats=2)
    importlib.import_module("torch").set_num_threads(2)  # it gets the better of one and two
    return cold, min(warm, *seconds_of(work, name, setting, steps, repeats=1))


def race(works, names):
    # Each contender is timed in a new process with no cache, so that its first run compiles.
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "0"
    for work in works:
        target, ours = target_of(work), None
        print(f"{WORKLOADS[work].title}: to a risk of {target:.4f}")
        for name in names:
            setting, steps = TUNED[work, name][:3], TUNED[work, name][3]
            enough = functools.partial(reaches, target, work, name, setting, seeds=range(3, 8))
            steps = fewest_steps(enough, steps, 1.15)
            with multiprocessing.get_context("spawn").Pool(1) as process:
                cold, warm = process.apply(timed_afresh, (work, name, setting, steps))
            ours = ours or (warm, cold)
            print(
                f"  {name:34}{steps:5} steps of {setting[0]:4} prompts  {1e3 * warm:7.1f} ms "
                f"({warm / ours[0]:.1f}x)  with compiling {cold:.2f} s ({cold / ours[1]:.2f}x)",
                flush=True,
            )


def sparse():
    problem = {
        "kind": "transformer",
        "features": "identity",
        "input_dim": 5,
        "prompt_length": 3,
        "family": {"kind": "sparse-linear", "nonzero": 1},
        "attention": {"kind": "full", "layers": 3, "heads": 4},
    }
    for seed in (3, 4, 5):  # the defaults were chosen on seeds 0 to 2
        config = {"seed": seed, "steps": 20_000, "record_every": 20_000, "problem": problem}
        metrics = run_in_memory(Source.of(config).config()).metrics
        print(
            f"seed {seed}: {metrics['loss']:.3f}; least squares {metrics['least_squares_loss']:.3f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["quality", "sparse", "tune", "race"])
    parser.add_argument("--work", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contender", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    given = parser.parse_args()
    if given.what == "quality":
        with_a_teacher()
        regression(SETTINGS)
    elif given.what == "sparse":
        sparse()
    elif given.what == "race":
        race(given.work, given.contender)
    else:
        for work, name in itertools.product(given.work, given.contender):
            tune(work, name, target_of(work))
