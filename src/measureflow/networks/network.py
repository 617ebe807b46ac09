"""A two-layer network as a function of a measure over its neurons."""

from typing import Literal

import equinox as eqx
import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from measureflow.core.measure import Measure
from measureflow.networks.activations import Activation, activation_function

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
        hidden = activation_function(self.activation)(x @ neurons["w"].T + neurons.get("b", 0))
        return hidden @ (neurons["a"] * measure.weights[:, None])

    def chosen_backend(
        self, *, width: int, samples: int, input_dim: int, num_features: int, dtype: DTypeLike
    ) -> Literal["fused", "xla"]:
        """The implementation that a call of this size runs on."""
        return "xla"
