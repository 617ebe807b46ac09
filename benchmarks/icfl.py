"""The in-context model at the paper's size: how low it gets, and how soon.

python benchmarks/icfl.py quality   final losses of the three models over three seeds
python benchmarks/icfl.py race      time to a loss of 1e-5, against SGD in eager PyTorch
"""

import argparse
import contextlib
import time

import equinox as eqx
import jax
import numpy as np
from speed import TUNED_MALLOC, worker

import measureflow as mf
from measureflow.papers.icfl.regimes import FAST, MISSPECIFIED, train

TARGET = 1e-5


def quality():
    print("seed  model      loss     times below affine  misspecified, above its floor")
    for seed in range(3):
        for model in ("static", "attention"):
            fitted, short = (train(setting, model, seed) for setting in (FAST, MISSPECIFIED))
            gain = fitted.flow.objective.teacher.affine_loss(5) / fitted.loss
            excess = short.loss / short.flow.objective.teacher.floor(5) - 1
            print(f"{seed:<6}{model:11}{fitted.loss:.1e}  {gain:<20.0f}{excess:.2%}", flush=True)


def exact_problem():
    teacher = mf.icl.Teacher.random(20, 5, activation="erf")
    risk = mf.icl.FeatureRisk(teacher, expectation="exact")
    return risk, mf.Measure.of(risk.prior(jax.random.key(0), 500))


def torch_sgd(step_size, most_seconds):
    """The paper's SGD on the static risk. The clock stops while the exact loss is evaluated."""
    import torch

    jax.config.update("jax_enable_x64", True)
    risk, start = exact_problem()
    teacher, exact_loss = risk.teacher, eqx.filter_jit(risk.loss)
    torch.manual_seed(0)
    true_a, true_w = (torch.tensor(teacher.neurons[name], dtype=torch.float32) for name in "aw")
    a, w = (torch.tensor(np.float32(start.particles[name]), requires_grad=True) for name in "aw")
    optimizer = torch.optim.SGD([a, w], lr=step_size * len(a))
    seconds, steps, least = 0.0, 0, np.inf
    while least > TARGET and seconds < most_seconds:
        began = time.perf_counter()
        for _ in range(100):
            x = torch.randn(1000, 20)
            h, truth = (
                torch.erf(x @ w.T) @ a / len(a),
                torch.erf(x @ true_w.T) @ true_a / len(true_a),
            )
            cross = h.T @ truth
            loss = -(torch.linalg.solve(h.T @ h, cross) * cross).sum() / (2 * len(x))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        seconds, steps = seconds + time.perf_counter() - began, steps + 100
        neurons = {"a": a.detach().double().numpy(), "w": w.detach().double().numpy()}
        least = min(least, float(exact_loss(mf.Measure.of(neurons), None, None)))
    return seconds, steps, least


def race(most_seconds):
    sampled = mf.icl.FeatureRisk(mf.icl.Teacher.random(20, 5, activation="erf"))

    def pilot(step_size):
        flow = mf.Flow(sampled, mf.GradientDescent(step_size))
        return float(mf.run(flow, sampled.prior, particles=500, steps=10_000).best.loss)

    step_size = min((0.1, 0.3, 1.0, 3.0), key=pilot)
    with jax.enable_x64(True):
        risk, start = exact_problem()

        def descend(target):
            began = time.perf_counter()
            flow = mf.Flow(risk, mf.LBFGS())
            result = mf.run(flow, start, steps=3000, target_loss=target, record_every=20)
            return time.perf_counter() - began, result

        (cold, _), (warm, near), (longer, far) = descend(TARGET), descend(TARGET), descend(1e-8)
    with contextlib.ExitStack() as stack:
        seconds, steps, least = worker(stack, TUNED_MALLOC)(torch_sgd, step_size, most_seconds)
    print(f"exact L-BFGS: {near.loss:.1e} in {near.steps} steps, {warm:.2f} s, cold {cold:.2f} s")
    print(f"              {far.loss:.1e} in {far.steps} steps, {longer:.2f} s")
    print(f"PyTorch SGD, best rate {step_size}: {least:.1e} in {steps} steps, {seconds:.1f} s")
    bound = "" if least <= TARGET else "more than "
    print(f"{bound}{seconds / warm:.0f} times sooner ({bound}{seconds / cold:.0f} with compiling)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["quality", "race"])
    parser.add_argument("--most-seconds", type=float, default=150, help="given to PyTorch")
    arguments = parser.parse_args()
    quality() if arguments.what == "quality" else race(arguments.most_seconds)
