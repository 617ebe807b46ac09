"""Peak memory and start-up time, each measured in a fresh process."""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HUGE_WIDTH, HUGE_SAMPLES = 100_000, 10_000

# The command line as users start it, which says when its first training step is done.
_UNTIL_FIRST_STEP = """
import os, sys, measureflow.cli.run as command
from measureflow.cli.main import main
command.follow = lambda folder, job: job(progress=lambda step, _: step and os._exit(0))
try:
    main(sys.argv[1:])
finally:
    sys.exit("The run ended without reporting a step.")
"""


def huge_step(backend):
    """The process's peak resident bytes after a huge step, and the step's seconds."""
    import jax
    import numpy as np

    import measureflow as mf
    from measureflow.flow.driver import advance, initial_state

    teacher = mf.icl.Teacher.random(20, 5)
    risk = mf.icl.FeatureRisk(teacher, prompt_length=HUGE_SAMPLES, backend=backend)
    flow = mf.Flow(risk, mf.GradientDescent(0.01))
    state = initial_state(flow, risk.prior, HUGE_WIDTH, seed=0)
    jax.block_until_ready(advance(flow, state, np.asarray(0, np.int32)))
    started = time.perf_counter()
    state = jax.block_until_ready(advance(flow, state, np.asarray(1, np.int32)))
    seconds = time.perf_counter() - started
    if not np.isfinite(state.measure.particles["w"]).all():
        raise ArithmeticError("The huge step gave numbers that are not finite.")
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit, seconds


def help_seconds():
    return _median_after_first(lambda: _seconds("-m", "measureflow", "--help"))


def first_step_seconds():
    def once():
        with tempfile.TemporaryDirectory() as folder:
            run = ("run", "icfl", "--set", "problem.width=64", "--out", str(Path(folder) / "run"))
            return _seconds("-c", _UNTIL_FIRST_STEP, *run)

    return _median_after_first(once)


def _median_after_first(measure):
    return statistics.median([measure() for _ in range(4)][1:])


def _seconds(*arguments):
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started
