"""The two-layer network in dimension d, trained by one-pass SGD or by noise-free descent."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from measureflow.core.arguments import whole_number
from measureflow.core.measure import Measure, Particles, Prior
from measureflow.core.objective import Head, Scalar
from measureflow.errors import InputError
from measureflow.learnability.activations import DEFAULT_ACTIVATION
from measureflow.networks.network import Backend, Network
from measureflow.networks.noise import standard_normal
from measureflow.sparse.population import Geometry, PolynomialRisk, draw_neurons
from measureflow.sparse.target import Target

Inputs = Float[Array, "samples inputs"]


@dataclasses.dataclass(frozen=True)
class NetworkPrior:
    input_dim: int

    def __call__(self, key: PRNGKeyArray, count: int) -> Particles:
        return draw_neurons(key, count, self.input_dim, 1 / self.input_dim)


class NetworkRisk(PolynomialRisk):
    """``E(target(x) - f(x))^2 / 2`` for ``f(x) = mean_j a[j] activation(w[j] . x)``, x ~ N(0, I).

    Each step draws ``batch_size`` fresh inputs; with None, it follows the population gradient. The
    reported loss is always the population's. SGD's noise goes as ``step_size * d / batch_size``.
    """

    network: Network
    batch_size: int | None

    def __init__(
        self,
        target: Target,
        activation: str = DEFAULT_ACTIVATION,
        *,
        batch_size: int | None = None,
        backend: Backend = "auto",
    ) -> None:
        if not isinstance(target, Target):
            raise InputError(
                f'target must be a Target, such as Target("z1*z2", input_dim=100); got {target!r}.'
            )
        super().__init__(target, activation)
        self.network = Network(self._neuron.activation, backend)
        self.batch_size = None if batch_size is None else whole_number("batch_size", batch_size)

    @property
    def prior(self) -> Prior:
        """``a ~ U[-1, 1]`` and ``w ~ N(0, I / d)``."""
        return NetworkPrior(self.target.input_dim)

    @property
    def weight_dim(self) -> int:
        return self.target.input_dim

    def geometry(self, w: Float[Array, "neurons inputs"]) -> Geometry:
        return Geometry(self.target.coordinates(w), w, jnp.sum(w * w, axis=1))

    def sample(self, key: PRNGKeyArray) -> Inputs | None:
        if self.batch_size is None:
            return None
        return standard_normal(key, (self.batch_size, self.target.input_dim))

    def loss(self, measure: Measure, head: Head, batch: Inputs | None) -> Scalar:
        if batch is None:
            return self.exact_loss(measure)
        return jnp.mean((self.network(measure, batch)[:, 0] - self.target(batch)) ** 2) / 2

    def on_mesh(self, mesh: jax.sharding.Mesh) -> "NetworkRisk":
        network = dataclasses.replace(self.network, mesh=mesh)
        return eqx.tree_at(lambda risk: risk.network, self, network)

    def population(self) -> "NetworkRisk":
        if self.batch_size is None:
            return self
        return eqx.tree_at(lambda risk: risk.batch_size, self, None)
