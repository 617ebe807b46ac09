"""Check and time the fused sums and whole commands, on whatever device JAX finds.

    python benchmarks/device.py
    python benchmarks/device.py MMD growth commands

It prints Markdown tables, and exits with status 1 if a result is wrong or a target is missed.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import math
import os
import resource
import statistics
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the workers share one GPU

import agreement
import jax
import numpy as np
import sums
from speed import ROUND_SECONDS, TUNED_MALLOC, matmul_rate, table, worker
from sums import Work

OURS, PRODUCTS, DIFFERENCES, KEOPS = "measureflow", "JAX, products", "JAX, differences", "KeOps"
# The least lead over JAX with products, and over the fastest peer.
ON_A_CPU = {
    Work("MMD", 4096, 3): (10, 2),
    Work("MMD", 4096, 20): (4, 2),
    Work("Log gas", 4096, 2): (2, 2),
    Work("SVGD", 4096, 3): (2, 2),
    Work("Sinkhorn", 4096, 3): (2, 2),
    Work("Own kernel", 4096, 3): (1, 1),
    Work("Own kernel", 2048, 20): (1, 1),
    Work("Layer", 5000, 20, 4096): (1, 1),
}
ON_A_GPU = {
    Work("Layer", 5000, 20, 4096): (2, 2),
    Work("Layer", 100_000, 20, 10_000): (2, 2),
    Work("MMD", 32_768, 3): (3, 3),
    Work("MMD", 32_768, 20): (3, 3),
    Work("Log gas", 32_768, 2): (1, 1),
    Work("SVGD", 32_768, 3): (1, 1),
    Work("Sinkhorn", 32_768, 3): (1, 1),
    Work("Own kernel", 32_768, 3): (1, 1),
}
MOST_ERROR = 1e-5

_timers = {}  # in a worker


def device():
    return jax.default_backend(), jax.devices()[0].device_kind


def prepare(contender, work):
    """The contender's direction; None if it does not fit in memory."""
    squares = sums.by_products if contender == PRODUCTS else sums.by_differences
    direction = {OURS: sums.ours, KEOPS: sums.keops}.get(
        contender, lambda kind: sums.plain_jax(kind, squares)
    )(work.kind)
    try:
        answer, seconds = sums.timer(direction, work.arrays(), compiled=contender != KEOPS)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None
    count = math.ceil(ROUND_SECONDS / seconds(1))
    _timers[contender] = lambda: seconds(count)
    return answer


def time_a_round(contender):
    return _timers[contender]()


def in_float64(work):
    with jax.enable_x64(True):
        arrays = [array.astype(float) for array in work.arrays()]
        return np.asarray(jax.jit(sums.ours(work.kind, "xla"))(*arrays))


def peers_of(work, with_keops):
    if work.kind in ("Layer", "Own kernel"):
        return [PRODUCTS if work.kind == "Layer" else DIFFERENCES]
    # Products lose the distance between near points, on which the logarithm turns.
    return [PRODUCTS] * (work.kind != "Log gas") + [DIFFERENCES] + [KEOPS] * with_keops


def row(work, least, rate, rounds, with_keops, missed):
    with contextlib.ExitStack() as stack:
        own, theirs = worker(stack), worker(stack, TUNED_MALLOC)
        calls = {OURS: own} | dict.fromkeys(peers_of(work, with_keops), theirs)
        right, errors = theirs(in_float64, work), {}
        for who, call in calls.items():
            if (answer := call(prepare, who, work)) is not None:
                errors[who] = np.linalg.norm(answer - right) / np.linalg.norm(right)
        turns = [{who: calls[who](time_a_round, who) for who in errors} for _ in range(rounds)]
    seconds = {who: statistics.median(turn[who] for turn in turns) for who in errors}
    leads = {who: seconds[who] / seconds[OURS] for who in seconds if who != OURS}
    for who, error in errors.items():
        if not error < (MOST_ERROR if who == OURS else 1e-3):
            missed.append(f"{work}: {who} is off by {error:.1e}")
    if leads.get(PRODUCTS, math.inf) < least[0] or min(leads.values()) < least[1]:
        missed.append(
            f"{work}: {least[0]} times JAX with products, and {least[1]} times every peer"
        )
    cells = [
        f"{seconds[who] * 1e3:.3g} ({leads[who]:.1f}×)" if who in leads else ""
        for who in (PRODUCTS, DIFFERENCES, KEOPS)
    ]
    share = work.flops / rate / seconds[OURS]
    return [str(work), f"{seconds[OURS] * 1e3:.3g}", *cells, f"{errors[OURS]:.0e}", f"{share:.0%}"]


def footprint(work):
    """The seconds for a step, and the most bytes that the process or its GPU has held."""
    seconds = sums.timer(sums.ours(work.kind), work.arrays())[1]
    taken = seconds(math.ceil(1e9 / work.count**2))
    on_device = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return taken, on_device or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def growth(missed):
    large, figures = Work("MMD", 100_000, 3), []
    for work in dataclasses.replace(large, count=10_000), large:
        with contextlib.ExitStack() as stack:
            figures.append(worker(stack)(footprint, work))
        seconds, peak = figures[-1]
        yield (
            str(work),
            f"{seconds * 1e3:.4g} ({seconds / figures[0][0]:.0f}×)",
            f"{peak / 1e6:.0f}",
        )
    if peak > 1e9 or seconds > 110 * figures[0][0]:
        missed.append(f"{large}: under 1 GB, and at most 110 times the time for a tenth of them")


def main():
    known = [*dict.fromkeys(work.kind for work in ON_A_CPU), "growth", "commands"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", default=known, help=f"of: {', '.join(known)}")
    parser.add_argument("--rounds", type=int, default=5, help="timed turns for each contender")
    arguments, missed = parser.parse_args(), []
    with contextlib.ExitStack() as stack:
        call = worker(stack)
        (platform, name), rate = call(device), call(matmul_rate, "float32")
    with_keops = platform == "cpu" and importlib.util.find_spec("pykeops") is not None
    print(f"JAX {jax.__version__} on {name}. Matrix products in float32: {rate / 1e9:.0f} GFLOP/s")
    rows = (
        row(work, least, rate, arguments.rounds, with_keops, missed)
        for work, least in (ON_A_CPU if platform == "cpu" else ON_A_GPU).items()
        if work.kind in arguments.kinds
    )
    table(["Milliseconds", OURS, PRODUCTS, DIFFERENCES, KEOPS, "Error", "Of the limit"], rows)
    if "growth" in arguments.kinds:
        table(["Growth", "Milliseconds", "Peak MB"], growth(missed))
    if "commands" in arguments.kinds:
        table(agreement.HEADER, agreement.rows(platform, missed))
    if missed:
        sys.exit("\nMissed:\n" + "\n".join(f"- {target}" for target in missed))


if __name__ == "__main__":
    main()
