"""A two-layer network as a function of a measure over its neurons."""

import functools
from collections.abc import Callable
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from measureflow.core.measure import Measure
from measureflow.networks.activations import Activation, activation_function
from measureflow.networks.tiled import pad_rows, tiled_layer

Backend = Literal["auto", "fused", "xla"]


class Network(eqx.Module):
    """``h(x) = sum_j weights[j] * a[j] * activation(w[j] @ x + b[j])``.

    The particles are a dict of ``a`` (width x features), ``w`` (width x inputs) and, optionally,
    ``b`` (width). With ``mesh``, the neurons are split over that mesh's one axis.
    """

    activation: Activation = "sigmoid"
    backend: Backend = eqx.field(static=True, default="auto")
    mesh: jax.sharding.Mesh | None = eqx.field(static=True, default=None)

    def __check_init__(self) -> None:
        activation_function(self.activation)

    def __call__(
        self, measure: Measure, x: Float[Array, "samples inputs"]
    ) -> Float[Array, "samples features"]:
        neurons = measure.particles
        a, w, x = neurons["a"] * measure.weights[:, None], neurons["w"], jnp.asarray(x)
        if "b" in neurons:
            w = jnp.column_stack([w, neurons["b"]])
            x = jnp.concatenate([x, jnp.ones_like(x[..., :1])], axis=-1)
        layer = functools.partial(tiled_layer, activation_function(self.activation))
        if self.mesh is not None:
            layer = functools.partial(_across_devices, self.mesh, layer)
        return layer(a, w, x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], a.shape[1])

    def chosen_backend(
        self, *, width: int, samples: int, input_dim: int, num_features: int, dtype: DTypeLike
    ) -> Literal["fused", "xla"]:
        """The implementation that a call of this size runs on."""
        return "xla"


def _across_devices(
    mesh: jax.sharding.Mesh, layer: Callable[..., Array], a: Array, w: Array, x: Array
) -> Float[Array, "samples features"]:
    (axis,) = mesh.axis_names
    split, whole = jax.sharding.PartitionSpec(axis), jax.sharding.PartitionSpec()
    summed = jax.shard_map(
        lambda a, w, x: jax.lax.psum(layer(a, w, x), axis),
        mesh=mesh,
        in_specs=(split, split, whole),
        out_specs=whole,
        check_vma=False,
    )
    return summed(pad_rows(a, mesh.size, "constant"), pad_rows(w, mesh.size, "edge"), x)
