"""A two-layer network as a function of a measure over its neurons."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from measureflow.activations import closed_form_obstacle
from measureflow.core.measure import Measure, require_measure
from measureflow.errors import InputError
from measureflow.networks.activations import Activation, activation_function
from measureflow.networks.backends import Backend, Sizes, choose, layer, on_gpu, require_backend
from measureflow.networks.features import Features
from measureflow.networks.gaussian.expectations import gaussian_moment
from measureflow.networks.kernel.derivatives import Nonlinearity
from measureflow.networks.kernel.layer import rows_kept
from measureflow.networks.tiled import pad_rows
from measureflow.shapes import network_sizes

__all__ = ["Backend", "Network"]


class Network(Features):
    """``h(x) = sum_j weights[j] * a[j] * activation(w[j] @ x + b[j])``.

    The particles are a dict of ``a`` (width x features), ``w`` (width x inputs) and, optionally,
    ``b`` (width). ``backend`` is ``"fused"`` (the compiled kernel), ``"xla"``, or ``"auto"`` for
    the faster of those that can run. With ``mesh``, the neurons are split over its one axis.
    """

    activation: Activation = "sigmoid"
    backend: Backend = eqx.field(static=True, default="auto")
    mesh: jax.sharding.Mesh | None = eqx.field(static=True, default=None)

    def __check_init__(self) -> None:
        activation_function(self.activation)
        require_backend(self.backend)
        if self.mesh is not None and len(self.mesh.axis_names) != 1:
            raise InputError(f"mesh must have one axis; this one has {self.mesh.axis_names}.")

    def __call__(
        self, measure: Measure, x: Float[Array, "*samples inputs"]
    ) -> Float[Array, "*samples features"]:
        measure, x = require_measure(measure), jnp.asarray(x)
        # The kernel reads raw memory, so it must never see arrays that disagree.
        if not x.ndim:
            raise InputError("x must be an array of samples x inputs; got one number.")
        wanted = {"width": measure.size, "inputs": x.shape[-1]}
        network_sizes(f"For x {x.shape}, the particles", measure.particles, others=True, **wanted)
        neurons, samples = measure.particles, x.shape[:-1]
        a, w = neurons["a"] * measure.weights[:, None], neurons["w"]
        x = x.reshape(math.prod(samples), x.shape[-1])
        if "b" in neurons:  # the weight of one more input, which is always 1
            w = jnp.column_stack([w, neurons["b"]])
            x = jnp.pad(x, ((0, 0), (0, 1)), constant_values=1)
        activation = Nonlinearity(self._name, activation_function(self.activation))
        features: Callable[..., Array] = functools.partial(layer, activation, self.backend)
        if self.mesh is not None:
            features = functools.partial(_across_devices, self.mesh, features)
        return features(a, w, x).reshape(*samples, a.shape[1])

    def gaussian_moment(
        self, measure: Measure, other: Measure | None = None
    ) -> Float[Array, "features other_features"] | None:
        biased = any("b" in each.particles for each in (measure, other or measure))
        if closed_form_obstacle(self._name, bias=biased):
            return None
        return gaussian_moment(self._name, measure, other, backend=self.backend)

    def neuron_activation(self) -> Activation | None:
        return self.activation

    def path_norm(self, measure: Measure) -> Float[Array, ""] | None:
        """``E |a| |(w, b)|``: for ReLU, the variation norm of Chizat & Bach (2020)."""
        neurons = measure.particles
        inner = jnp.sum(neurons["w"] ** 2, axis=1) + neurons.get("b", 0) ** 2
        return measure.weights @ (jnp.linalg.norm(neurons["a"], axis=1) * jnp.sqrt(inner))

    def on_mesh(self, mesh: jax.sharding.Mesh) -> Self:
        return dataclasses.replace(self, mesh=mesh)

    def backend_for(self, measure: Measure, samples: int) -> Literal["fused", "xla"]:
        width, k, dim, bias = network_sizes("The particles", measure.particles, others=True)
        dtype = measure.weights.dtype
        return self.chosen_backend(
            width=width, samples=samples, input_dim=dim + bias, num_features=k, dtype=dtype
        )

    def rows_in_cache(self, measure: Measure, x: Float[Array, "rows inputs"]) -> int | None:
        fused = self.mesh is None and not on_gpu() and self.backend_for(measure, len(x)) == "fused"
        return rows_kept(measure.size, x.shape[1], x.dtype.itemsize) if fused else None

    def chosen_backend(
        self, *, width: int, samples: int, input_dim: int, num_features: int, dtype: DTypeLike
    ) -> Literal["fused", "xla"]:
        """The implementation that a call of this size runs on."""
        share = width if self.mesh is None else math.ceil(width / self.mesh.size)
        return choose(
            self.backend, self._name, Sizes(share, samples, input_dim, num_features), dtype
        )

    @property
    def _name(self) -> str:
        return self.activation if isinstance(self.activation, str) else ""


def _across_devices(
    mesh: jax.sharding.Mesh, features: Callable[..., Array], a: Array, w: Array, x: Array
) -> Float[Array, "samples features"]:
    (axis,) = mesh.axis_names
    split, whole = jax.sharding.PartitionSpec(axis), jax.sharding.PartitionSpec()
    summed = jax.shard_map(
        lambda a, w, x: jax.lax.psum(features(a, w, x), axis),
        mesh=mesh,
        in_specs=(split, split, whole),
        out_specs=whole,
        check_vma=False,
    )
    return summed(pad_rows(a, mesh.size, "constant"), pad_rows(w, mesh.size, "edge"), x)
