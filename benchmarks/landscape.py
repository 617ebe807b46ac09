"""The cost of a spectrum and of a diagnosis, each in a fresh process with nothing cached.

python benchmarks/landscape.py eigenpair   the least eigenpair at the paper's size (target: 10 s)
python benchmarks/landscape.py memory      the same at 5,000 neurons (target: 2 GB)
python benchmarks/landscape.py diagnose    a whole diagnosis at the paper's size
python benchmarks/landscape.py arpack      products needed, against SciPy's eigsh
"""

import argparse
import multiprocessing
import resource
import sys
import time

import jax
import numpy as np
import scipy.sparse.linalg

import measureflow as mf
from measureflow.landscape.lanczos import one_blas_thread
from measureflow.landscape.spectra import Coordinates

MOST_SECONDS, MOST_BYTES = 10, 2e9


def exact_risk(activation):
    teacher = mf.icl.Teacher.random(20, 5, activation=activation)
    return mf.icl.FeatureRisk(teacher, expectation="exact")


def neurons(activation, width, steps):
    """A network after some of the paper's SGD. Near a minimum the spectrum is hardest."""
    risk = mf.icl.FeatureRisk(exact_risk(activation).teacher)
    flow = mf.Flow(risk, mf.GradientDescent(0.1))
    result = mf.run(flow, risk.prior, particles=width, steps=steps, record_every=max(steps, 1))
    return jax.tree.map(lambda x: np.asarray(x, float), result.measure.particles), result.loss


def measure_spectrum(activation, particles):
    with jax.enable_x64(True):
        risk, measure = exact_risk(activation), mf.Measure.of(particles)
        began = time.perf_counter()
        found = mf.landscape.spectrum(risk, measure)
        seconds = time.perf_counter() - began
    return found.least.value, found.least.residual, found.products, seconds, peak_bytes()


def measure_diagnosis(activation, particles):
    risk, began = exact_risk(activation), time.perf_counter()
    found = mf.diagnose(risk, mf.Measure.of(particles))
    return found.verdict, time.perf_counter() - began, peak_bytes()


def peak_bytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def in_fresh_process(function, *arguments):
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return pool.apply(function, arguments)


def spectra(cases):
    print("activation  width  loss     least eigenvalue  residual  products  seconds  peak GB")
    for activation, width, steps in cases:
        particles, loss = neurons(activation, width, steps)
        value, residual, products, seconds, peak = in_fresh_process(
            measure_spectrum, activation, particles
        )
        print(
            f"{activation:12}{width:<7}{loss:<9.1e}{value:<18.5g}{residual:<10.0e}{products:<10}"
            f"{seconds:<9.1f}{peak / 1e9:.2f}",
            flush=True,
        )
        yield seconds, peak


def eigenpair():
    cases = [("erf", 500, 0), ("erf", 500, 10_000), ("sigmoid", 500, 10_000)]
    return max(seconds for seconds, _ in spectra(cases)) < MOST_SECONDS


def memory():
    return max(peak for _, peak in spectra([("erf", 5000, 500)])) < MOST_BYTES


def diagnose():
    particles, loss = neurons("sigmoid", 500, 10_000)
    verdict, seconds, peak = in_fresh_process(measure_diagnosis, "sigmoid", particles)
    print(f"sigmoid, loss {loss:.1e}: {verdict} in {seconds:.1f} s and {peak / 1e9:.2f} GB")
    return verdict == "minimum"


def arpack():
    particles, _ = neurons("erf", 500, 10_000)
    with jax.enable_x64(True), one_blas_thread():
        risk, measure = exact_risk("erf"), mf.Measure.of(particles)
        ours, coordinates = mf.landscape.spectrum(risk, measure), Coordinates(measure, None)
        hessian, norm, calls = mf.landscape.hessian_operator(risk, measure), ours.greatest.value, []

        def shifted(vector):  # so that ARPACK's relative tolerance is a share of the norm, as ours
            calls.append(None)
            image = hessian(coordinates.tangent(vector)[0])
            return coordinates.vector((image, None)) + norm * vector

        operator = scipy.sparse.linalg.LinearOperator((coordinates.size,) * 2, shifted, dtype=float)
        start = np.random.default_rng(0).standard_normal(coordinates.size)
        (value,), _ = scipy.sparse.linalg.eigsh(operator, 1, which="SA", tol=1e-6, v0=start)
    print(f"measureflow  {ours.least.value:.6g} in {ours.products} products")
    print(f"eigsh        {value - norm:.6g} in {len(calls)} products")
    return abs(value - norm - ours.least.value) <= 2e-6 * norm


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (eigenpair, memory, diagnose, arpack)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="+", choices=jobs)
    missed = [name for name in parser.parse_args().jobs if not jobs[name]()]
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)
