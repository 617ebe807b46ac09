"""Time a gradient step of the bare layer on both backends, to check the rule behind "auto".

python benchmarks/backends.py
"""

import math
import time

import jax
import numpy as np
from speed import table

import measureflow as mf

# Width, samples, input dimension, features.
SIZES = [
    (32, 32, 20, 5),
    (64, 64, 20, 5),
    (8, 4096, 20, 5),
    (16, 4096, 20, 5),
    (4096, 8, 20, 5),
    (4096, 16, 20, 5),
    (32, 1000, 1000, 1),
    (64, 1000, 1000, 1),
    (256, 32, 1000, 1),
    (256, 64, 1000, 1),
    (256, 512, 8000, 1),
    (512, 1024, 20, 64),
    (2048, 2048, 500, 64),
]


def stepper(backend, width, samples, d, k):
    random = np.random.default_rng(0)
    neurons = {"a": random.normal(size=(width, k)), "w": random.normal(size=(width, d)) / d**0.5}
    start, x = mf.Measure.of(neurons), jax.device_put(random.normal(size=(samples, d)))

    @jax.jit
    def steps(count, start, x):
        def loss(neurons):
            return (mf.Network("sigmoid", backend)(start.moved_to(neurons), x) ** 2).mean()

        def step(_, neurons):
            return jax.tree.map(lambda p, g: p - 1e-3 * g, neurons, jax.grad(loss)(neurons))

        return jax.lax.fori_loop(0, count, step, start.particles)

    def seconds(count):
        started = time.perf_counter()
        jax.block_until_ready(steps(count, start, x))
        return (time.perf_counter() - started) / count

    seconds(1)
    count = math.ceil(0.02 / seconds(2))
    return lambda: seconds(count)


def row(width, samples, d, k):
    timers = [stepper(backend, width, samples, d, k) for backend in ("fused", "xla")]
    fused, xla = np.median([[timer() for timer in timers] for _ in range(5)], axis=0)
    chosen = mf.Network().chosen_backend(
        width=width, samples=samples, input_dim=d, num_features=k, dtype="float32"
    )
    return *map(str, (width, samples, d, k)), f"{fused * 1e6:.0f}", f"{xla * 1e6:.0f}", chosen


if __name__ == "__main__":
    header = ["Width", "Samples", "Inputs", "Features", "Fused, µs", "XLA, µs", "auto"]
    table(header, (row(*sizes) for sizes in SIZES))
