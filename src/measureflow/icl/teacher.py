"""The true features, which every task is a linear function of."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from measureflow.activations import closed_form_obstacle
from measureflow.arrays import read_arrays
from measureflow.core.arguments import plain_number, whole_number
from measureflow.core.compilation import jit
from measureflow.core.measure import Measure
from measureflow.errors import InputError
from measureflow.icl.moments import Moments
from measureflow.machine import require_memory
from measureflow.networks.activations import Activation
from measureflow.networks.gaussian.expectations import gaussian_moment, kernel_entries
from measureflow.networks.network import Backend, Network
from measureflow.parts.inputs import Gaussian, Inputs
from measureflow.shapes import network_sizes

FeatureMap = Callable[[Float[Array, "samples inputs"]], Float[Array, "samples features"]]

AFFORDABLE_KERNEL_ENTRIES = 5 * 10**8
"""Past this, an exact covariance takes more than a few seconds, and a sample stands in for it."""

_SAMPLE_SIZE = 2**16
_SAMPLE_SEED = 0x7EAC


class Teacher(eqx.Module):
    """A feature map with the law of its inputs. Build one with a class method.

    ``covariance`` is measured once, so a function must not change after the teacher is built.
    """

    inputs: Inputs
    network: Network
    neurons: dict[str, Float[np.ndarray, "width ..."]] | None
    function: FeatureMap | None
    covariance: Float[np.ndarray, "features features"]

    @classmethod
    def random(
        cls,
        input_dim: int,
        num_features: int,
        *,
        width: int = 20,
        activation: Activation = "sigmoid",
        bias: bool = False,
        weight_scale: float = 2.0,
        inputs: Inputs | None = None,
        seed: int = 0,
        whiten: bool = True,
    ) -> "Teacher":
        """Random neurons, whitened so that the features' covariance is ``I / num_features``.

        Without ``whiten`` they are only scaled, to the same trace of 1.
        """
        d, k = whole_number("input_dim", input_dim), whole_number("num_features", num_features)
        whole_number("The teacher's width", width, at_least=k)
        require_memory(32 * width * (d + k), "The teacher", "Lower its width or input_dim.")
        scale = plain_number("weight_scale", weight_scale, above=0)
        random = np.random.default_rng(whole_number("seed", seed, at_least=0))
        a = random.standard_normal((width, k))
        a /= np.linalg.norm(a, axis=1, keepdims=True)
        w = random.standard_normal((width, d)) * scale / np.sqrt(d)
        b = random.standard_normal(width) if bias else None
        raw = cls.from_arrays(a, w, b, activation=activation, inputs=inputs)
        assert raw.neurons is not None
        if not whiten:
            total = np.trace(raw.covariance)
            scaled = raw.neurons | {"a": a / np.sqrt(total)}
            return dataclasses.replace(raw, neurons=scaled, covariance=raw.covariance / total)
        variances, axes = np.linalg.eigh(raw.covariance)
        if variances[0] < 1e-10 * variances[-1]:
            raise InputError(
                f"These teacher neurons span fewer than {k} features, so they cannot be whitened. "
                "Lower num_features, or raise input_dim or the teacher's width."
            )
        whitened = a @ (axes / np.sqrt(k * variances)) @ axes.T
        return dataclasses.replace(
            raw, neurons=raw.neurons | {"a": whitened}, covariance=np.eye(k) / k
        )

    @classmethod
    def from_arrays(
        cls,
        a: ArrayLike,
        w: ArrayLike,
        b: ArrayLike | None = None,
        *,
        activation: Activation = "sigmoid",
        inputs: Inputs | None = None,
    ) -> "Teacher":
        """The network ``mean_j a[j] * activation(w[j] @ x + b[j])``, as given: not whitened."""
        given = {"a": a, "w": w, "b": b}
        neurons = {name: np.array(x, float) for name, x in given.items() if x is not None}
        wanted: dict[str, Any] = {"inputs": inputs.dim} if inputs else {}
        _, k, dim, _ = network_sizes("The teacher's neurons", neurons, **wanted)
        inputs = inputs or Gaussian(dim)
        return cls(inputs, Network(activation), neurons, None, np.zeros((k, k)))._measured()

    @classmethod
    def from_file(
        cls, path: str | Path, *, activation: Activation = "sigmoid", inputs: Inputs | None = None
    ) -> "Teacher":
        """:meth:`from_arrays`, for an ``.npz`` file with arrays ``a``, ``w`` and perhaps ``b``."""
        arrays = read_arrays(path, required=("a", "w"), optional=("b",))
        return cls.from_arrays(
            arrays["a"], arrays["w"], arrays.get("b"), activation=activation, inputs=inputs
        )

    @classmethod
    def from_function(
        cls, function: FeatureMap, input_dim: int, *, inputs: Inputs | None = None
    ) -> "Teacher":
        """Any JAX function from samples x input_dim to samples x features, as given."""
        inputs = inputs or Gaussian(input_dim)
        if inputs.dim != input_dim:
            raise InputError(f"input_dim is {input_dim}, but the inputs have length {inputs.dim}.")
        try:
            shape = jax.eval_shape(function, np.zeros((3, input_dim), np.float32)).shape
        except Exception as error:
            raise InputError(
                f"The teacher function failed on a 3 x {input_dim} array of inputs; it must be "
                f"written with jax.numpy. {type(error).__name__}: {str(error).splitlines()[0]}"
            ) from error
        if len(shape) != 2 or shape[0] != 3:
            raise InputError(
                f"Given 3 inputs, the teacher function returned shape {shape}, not (3, features)."
            )
        return cls(inputs, Network(), None, function, np.zeros((shape[1], shape[1])))._measured()

    def __call__(self, x: Float[Array, "samples inputs"]) -> Float[Array, "samples features"]:
        x = jnp.asarray(x)
        if self.function is not None:
            return self.function(x).astype(x.dtype)
        return self.network(jax.tree.map(lambda leaf: leaf.astype(x.dtype), self.measure), x)

    @property
    def input_dim(self) -> int:
        return self.inputs.dim

    @property
    def num_features(self) -> int:
        return self.covariance.shape[0]

    @property
    def measure(self) -> Measure:
        """The teacher's neurons, with equal weights."""
        if self.neurons is None:
            raise InputError("This teacher is a function, so it has no neurons.")
        return Measure.of(self.neurons)

    def on_backend(self, backend: Backend) -> "Teacher":
        return dataclasses.replace(self, network=Network(self.network.activation, backend))

    def closed_form_obstacle(self) -> str | None:
        """Why this teacher has no exact expectations; None if it has."""
        return closed_form_obstacle(
            self.network.activation,
            gaussian=self.inputs.is_standard_gaussian(),
            bias="b" in (self.neurons or {}),
            function=self.neurons is None,
        )

    def floor(self, num_features: int) -> float:
        """The least loss that any ``num_features`` features can reach."""
        return float(np.linalg.eigvalsh(self.covariance)[::-1][num_features:].sum() / 2)

    def affine_loss(self, num_features: int) -> float:
        """The least loss of ``num_features`` affine features, estimated on 65,536 samples."""
        with jax.enable_x64(True):
            affine, cross, total = jax.device_get(_affine_moments(self))
        sizes = np.sqrt(np.diag(affine)) + 1e-150  # so that no input is lost to its units
        inverse = np.linalg.pinv(affine / sizes / sizes[:, None], 1e-12, hermitian=True)
        explained = (cross / sizes) @ inverse @ (cross / sizes).T
        captured = np.linalg.eigvalsh(explained)[::-1][:num_features].sum()
        return float(np.trace(total) - captured) / 2

    def _measured(self) -> "Teacher":
        require_memory(
            16 * _SAMPLE_SIZE * (self.input_dim + self.num_features),
            "Measuring the teacher",
            "Lower input_dim.",
        )
        with jax.enable_x64(True):
            covariance = np.asarray(_covariance(self))
        if not np.isfinite(covariance).all() or not covariance.any():
            raise InputError("The teacher's features must be finite, and not all zero.")
        return dataclasses.replace(self, covariance=covariance)


def _fixed_inputs(teacher: Teacher) -> Float[Array, "samples inputs"]:
    return teacher.inputs.sample(jax.random.key(_SAMPLE_SEED), _SAMPLE_SIZE, jnp.float32)


@jit
def _covariance(teacher: Teacher) -> Float[Array, "features features"]:
    activation = teacher.network.activation
    if teacher.closed_form_obstacle() is None and isinstance(activation, str):
        measure = teacher.measure
        if kernel_entries(activation, measure.size) <= AFFORDABLE_KERNEL_ENTRIES:
            return gaussian_moment(activation, measure, backend=teacher.network.backend)
    features = teacher(_fixed_inputs(teacher)).astype(float)
    return features.T @ features / len(features)


@jit
def _affine_moments(teacher: Teacher) -> Moments:
    x = _fixed_inputs(teacher)
    rows = jnp.pad(x, ((0, 0), (0, 1)), constant_values=1)
    return Moments.of_sample(rows.astype(float), teacher(x).astype(float))
