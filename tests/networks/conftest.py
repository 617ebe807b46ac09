import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from scipy import special


@pytest.fixture
def fused():
    """Skips where there is no compiler. Where there is one, a failed build is a failure."""
    chosen = os.environ.get("CC", "").split()[:1]
    if not any(shutil.which(name) for name in chosen or ("cc", "gcc", "clang")):
        pytest.skip("no C compiler")
    return "fused"


@pytest.fixture
def on_cpu():
    import jax

    if jax.default_backend() != "cpu":
        pytest.skip("about the CPU's kernel alone")


@pytest.fixture(params=["fused", "xla"])
def backend(request):
    return request.getfixturevalue("fused") if request.param == "fused" else "xla"


@pytest.fixture
def python():
    """Run a script in a fresh interpreter, with extra environment variables."""

    def call(script, **environment):
        done = subprocess.run(
            [sys.executable, "-c", script],
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert done.returncode == 0, done.stderr
        return done

    return call


@pytest.fixture(scope="session")
def jets():
    """Each activation with its first two derivatives, from NumPy and SciPy."""

    def sigmoid(z):
        s = special.expit(z)
        return s, s * (1 - s), s * (1 - s) * (1 - 2 * s)

    def tanh(z):
        t = np.tanh(z)
        return t, 1 - t * t, -2 * t * (1 - t * t)

    def erf(z):
        slope = 2 / np.sqrt(np.pi) * np.exp(-z * z)
        return special.erf(z), slope, -2 * z * slope

    def silu(z):
        s, slope = special.expit(z), special.expit(z) * special.expit(-z)
        return z * s, s + z * slope, slope * (2 - z * np.tanh(z / 2))

    def gelu(z):
        density = np.exp(-z * z / 2) / np.sqrt(2 * np.pi)
        return z * special.ndtr(z), special.ndtr(z) + z * density, (2 - z * z) * density

    def arcsine(z):
        return np.arcsin(z), (1 - z * z) ** -0.5, z * (1 - z * z) ** -1.5

    def arc_cosine(z):
        angle = np.arccos(z)
        return np.sin(angle) + (np.pi - angle) * z, np.pi - angle, 1 / np.sin(angle)

    return {
        "sigmoid": sigmoid,
        "shifted_sigmoid": lambda z: sigmoid(z + np.log(2)),
        "cos": lambda z: (np.cos(z), -np.sin(z), -np.cos(z)),
        "tanh": tanh,
        "erf": erf,
        "gelu": gelu,
        "silu": silu,
        "relu": lambda z: (np.maximum(z, 0), 1.0 * (z > 0), np.zeros_like(z)),
        "softplus": lambda z: (np.logaddexp(z, 0), *sigmoid(z)[:2]),
        "sin+cos": lambda z: (np.sin(z) + np.cos(z), np.cos(z) - np.sin(z), -np.sin(z) - np.cos(z)),
        "arcsine": arcsine,
        "arc_cosine": arc_cosine,
        **dict.fromkeys(["exp", "exponential"], lambda z: (np.exp(z),) * 3),
    }


@pytest.fixture(scope="session")
def dense_pairs():
    """The gradient of ``sum_ij (p_i . q_j) f(rate |x_i - y_j|^2)`` in x and p, and its tangent."""
    profiles = {  # the value, its first two derivatives, and the value at 0
        "gaussian": lambda s, r: (np.exp(-s / 2), -np.exp(-s / 2) / 2, np.exp(-s / 2) / 4, 1),
        "laplace": lambda s, r: (
            np.exp(-r),
            -np.exp(-r) / 2 / r,
            np.exp(-r) * (1 + r) / 4 / r**3,
            1,
        ),
        "distance": lambda s, r: (-r, -0.5 / r, 0.25 / r**3, 0),
        "logarithm": lambda s, r: (-np.log(r), -0.5 / s, 0.5 / s**2, 0),
    }

    def dense(kernel, rate, x, p, y, q, tangents=None):
        gaps, gain = x[:, None] - y, p @ q.T
        s = rate * (gaps**2).sum(-1)
        same = (s == 0) & (kernel != "gaussian")
        value, slope, curvature, at_zero = profiles[kernel](s + same, np.sqrt(s + same))
        value, slope = np.where(same, at_zero, value), np.where(same, 0, slope)
        gradient = 2 * rate * np.einsum("ij,ijc->ic", slope * gain, gaps), value @ q
        if tangents is None:
            return gradient
        dx, dp, dy, dq = tangents
        moves = dx[:, None] - dy
        ds, dgain = 2 * rate * (gaps * moves).sum(-1), dp @ q.T + p @ dq.T
        pulls = np.einsum("ij,ijc->ic", curvature * ds * gain + slope * dgain, gaps)
        pulls += np.einsum("ij,ijc->ic", slope * gain, moves)
        return *gradient, 2 * rate * pulls, (slope * ds) @ q + value @ dq

    return dense
