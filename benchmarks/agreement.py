"""Whole commands for device.py: their times on its device, and their answers beside the CPU's."""

import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from commands import SOFTMAX, WIDE

HEADER = ["Seconds", "First", "Repeated", "First, on the CPU", "Difference"]
MOST_DIFFERENCE = 0.02  # rounding grows over thousands of steps

_TECATOR = ("train.csv", "--task", "task", "--target", "absorbance")
_SMALL = ("steps=2000", "problem.width=64", "problem.prompt_length=200")


def with_keys(*words, keys=()):
    settings = (word for key in keys for word in ("--set", key))
    return (*words, *settings, "--out", "out", "--overwrite")


def run(preset, *keys):
    return with_keys("run", preset, keys=keys)


def sweep(*options):
    return with_keys("sweep", "icfl", "--seeds", "0:8", *options, keys=_SMALL)


def final_loss(call, folder, printed):
    return pd.read_csv(folder / "out" / "history.csv")["loss"].iloc[-1]


def losses(call, folder, printed):
    return pd.read_csv(folder / "out" / "results.csv")["loss"]


def eigenvalue(call, folder, printed):
    return json.loads(printed)["hessian_eigenvalue"]


def predictions(call, folder, printed):
    answers = call("predict", "out", "--context", "context.csv", "--query", "query.csv")
    return pd.read_csv(io.StringIO(answers))["prediction"]


# A title: what prepares the folder, the timed command, and what reads its answer.
COMMANDS = {
    "`run icfl`": ((), run("icfl"), final_loss),
    "600 steps at 5,000 × 4,096": ((), run("icfl", *WIDE, "steps=600"), final_loss),
    "`run transformer`, two softmax heads": ((), run("transformer", *SOFTMAX), final_loss),
    "`run polynomial`": ((), run("polynomial"), final_loss),
    "`diagnose` of a start": (run("icfl", "steps=0"), ("diagnose", "out", "--json"), eigenvalue),
    "A sweep of 8 runs, on 2 workers": ((), sweep("--workers", 2), losses),
    "The same, as one batch": ((), sweep("--workers", 1, "--batch-size", 8), losses),
    "`fit` on the example": (("example", "."), with_keys("fit", *_TECATOR), predictions),
}


def measured(preparation, command, read, times, **variables):
    """The seconds that each of ``times`` calls takes, from empty caches, and the answer."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as folder:
        environment = os.environ | variables | {"MEASUREFLOW_CACHE": cache}

        def call(*words):
            words = [sys.executable, "-m", "measureflow", *map(str, words)]
            done = subprocess.run(
                words, cwd=folder, env=environment, capture_output=True, text=True
            )
            if done.returncode:
                raise RuntimeError(done.stderr)
            return done.stdout

        if preparation:
            call(*preparation)
        seconds = []
        for _ in range(times):
            started = time.perf_counter()
            printed = call(*command)
            seconds.append(time.perf_counter() - started)
        return seconds, np.atleast_1d(read(call, Path(folder), printed))


def rows(platform, missed):
    for title, job in COMMANDS.items():
        try:
            seconds, answer = measured(*job, times=2)
            beside = ["", ""]
            if platform != "cpu":
                (on_cpu,), wanted = measured(*job, times=1, JAX_PLATFORMS="cpu")
                difference = np.linalg.norm(answer - wanted) / np.linalg.norm(wanted)
                beside = [f"{on_cpu:.1f}", f"{difference:.0e}"]
                if not difference < MOST_DIFFERENCE:
                    missed.append(f"{title}: its answer is off the CPU's by {difference:.0e}")
        except RuntimeError as error:
            missed.append(f"{title} failed: {error}")
        else:
            yield [title, *(f"{each:.1f}" for each in seconds), *beside]
