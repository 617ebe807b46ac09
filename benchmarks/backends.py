"""Time a step of each sum on both backends, on whatever device JAX finds, to check "auto"'s rule.

python benchmarks/backends.py
"""

import math

import jax
import numpy as np
import sums
from speed import table
from sums import Work

from measureflow.networks.backends import on_gpu

ON_A_CPU = [
    *(Work("Layer", n, 20, m) for n, m in ((32, 32), (64, 64), (8, 4096), (16, 4096), (4096, 8))),
    *(Work("Layer", n, 1000, m) for n, m in ((32, 1000), (64, 1000), (256, 32), (256, 64))),
    Work("Layer", 256, 8000, 512),
    *(Work("MMD", n, d) for n, d in ((32, 3), (64, 3), (256, 3), (256, 500))),
]
ON_A_GPU = [
    *(
        Work("Layer", n, d, m, dtype)
        for dtype in ("float32", "float64")
        for d in (3, 20, 59)
        for n, m in ((1000, 1000), (2048, 2048), (4096, 4096), (256, 65_536), (16_384, 16_384))
    ),
    *(
        Work(kind, n, d, dtype=dtype)
        for kind in ("MMD", "SVGD", "Sinkhorn")
        for dtype in ("float32", "float64")
        for d in (2, 31 if kind == "SVGD" else 63)
        for n in (1000, 2048, 4096)
    ),
]


def row(work):
    with jax.enable_x64(work.dtype == "float64"):
        arrays = work.arrays()
        timed = [sums.timer(sums.ours(work.kind, each), arrays) for each in ("fused", "xla")]
        (got, wanted), timers = zip(*timed, strict=True)
        counts = [math.ceil(0.02 / timer(3)) for timer in timers]
        turns = [[timer(n) for timer, n in zip(timers, counts, strict=True)] for _ in range(5)]
        is_fused = "measureflow_" in str(jax.make_jaxpr(sums.ours(work.kind))(*arrays))
    fused, xla = (f"{seconds * 1e6:.0f}" for seconds in np.median(turns, axis=0))
    gap = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
    return str(work), fused, xla, f"{gap:.0e}", "fused" if is_fused else "xla"


if __name__ == "__main__":
    works = ON_A_GPU if on_gpu() else ON_A_CPU
    table(["Step", "Fused, µs", "XLA, µs", "Difference", "auto"], map(row, works))
