"""The prior over tasks: a Student-t process whose mean, features and noise a network gives.

    z(x) = m(x) + f(x) . beta + amplitude(x) g(coordinates(x)) + noise

Here z is the standardised target, beta is standard normal, and g is a stationary process for what
the features miss. Each task scales its whole covariance by an inverse-gamma draw. Training runs
these formulas in JAX and prediction in NumPy, hence the argument ``xp``.
"""

from types import ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Float

from measureflow.fewshot.model.terms import Effects
from measureflow.tables.encoding import Expanded

NUM_FEATURES = 12
NUM_COORDINATES = 3
NUM_OUTPUTS = 3 + NUM_FEATURES + NUM_COORDINATES
NOISE_FLOOR = 1e-3
LOG_OF_NO_NOISE, LOG_FREEDOM_OF_NORMAL = -20.0, 14.0

Number = Float[Any, ""]


class RowPrior(NamedTuple):
    """What the prior says about some rows."""

    mean: Float[Any, "*rows"]
    features: Float[Any, "*rows features"]
    coordinates: Float[Any, "*rows coordinates"]
    amplitude: Float[Any, "*rows"]
    noise: Float[Any, "*rows"]  # a variance
    excess: Float[Any, "*rows cells"]  # further features, of rows outside the data; or none

    def products(self, other: "RowPrior") -> Float[Any, "... a b"]:
        """The covariance that their features give."""
        total = self.features @ other.features.mT
        return (
            total + self.excess @ other.excess.mT
            if self.excess.size and other.excess.size
            else total
        )


class Prior(Protocol):
    """A Student-t process over one task's rows. ``kernel(a, b)`` is what its features leave out."""

    @property
    def effects(self) -> Effects | None: ...

    @property
    def kernel(self) -> Any: ...

    def rows(self, inputs: Expanded) -> RowPrior: ...

    def covariance(self, a: RowPrior, b: RowPrior) -> Float[Any, "... a b"]: ...

    def freedom(self) -> Any: ...


class Affine(NamedTuple):
    weights: Float[Any, "inputs outputs"]
    bias: Float[Any, " outputs"]

    def __call__(self, x: Float[Any, "rows inputs"]) -> Float[Any, "rows outputs"]:
        return x @ self.weights + self.bias


class TwoLayers(NamedTuple):
    """Two layers, with tanh or ReLU between them."""

    inner: Affine
    outer: Float[Any, "neurons outputs"]


class Kernel(NamedTuple):
    """The residual's covariance: a squared exponential kernel blended with an exponential one."""

    log_rates: Float[Any, " plain"]
    log_amplitude: Number
    log_roughness: Number
    log_rough_rate: Number

    def __call__(self, a: RowPrior, b: RowPrior, xp: ModuleType = np) -> Float[Any, "... a b"]:
        u, v = a.coordinates, b.coordinates
        squares = xp.sum(u * u, -1)[..., None] + xp.sum(v * v, -1)[..., None, :]
        return self.at(squares - 2 * u @ v.mT, a, b, xp)

    def at(self, distance2: Any, a: RowPrior, b: RowPrior, xp: ModuleType) -> Float[Any, "... a b"]:
        """Given the squared distances between the rows' coordinates."""
        distance2 = xp.maximum(distance2, 0)
        # The small constant keeps the square root's derivative finite between equal rows.
        distance = xp.sqrt(distance2 + 1e-6) - 1e-3
        roughness = 1 / (1 + xp.exp(-self.log_roughness))
        rough = xp.exp(-xp.exp(self.log_rough_rate) * distance)
        shape = (1 - roughness) * xp.exp(-distance2 / 2) + roughness * rough
        return a.amplitude[..., None] * shape * b.amplitude[..., None, :]


class TaskPrior(NamedTuple):
    """A tanh network and a linear term give each row's outputs, and ``effects`` add to the mean.

    Only older files have ``relu``, a further layer with a skip, or a random slope for each input.
    """

    network: TwoLayers | None
    linear: Affine
    log_offset: Number
    kernel: Kernel
    log_noise: Number
    log_freedom: Number
    relu: TwoLayers | None = None
    log_slopes: Float[np.ndarray, " plain"] | None = None
    effects: Effects | None = None

    def rows(self, inputs: Expanded, xp: ModuleType = np) -> RowPrior:
        shape = inputs.plain.shape[:-1]
        plain, ramps = (part.reshape(np.prod(shape, dtype=int), part.shape[-1]) for part in inputs)
        outputs = xp.pad(self.linear(plain), ((0, 0), (0, NUM_COORDINATES)))
        if self.network is not None:
            inner, outer = self.network
            hidden = xp.tanh(inner(xp.concatenate([plain, ramps], -1))) @ outer
            outputs += hidden[:, :NUM_OUTPUTS]
            if self.relu is not None:
                outputs += xp.maximum(self.relu.inner(hidden), 0) @ self.relu.outer
        mean, noise, amplitude, learned, coordinates = xp.split(
            outputs.reshape(*shape, NUM_OUTPUTS), [1, 2, 3, 3 + NUM_FEATURES], -1
        )
        features = [learned, xp.broadcast_to(xp.exp(self.log_offset), mean.shape)]
        if self.log_slopes is not None:
            features.append(inputs.plain * xp.exp(self.log_slopes))
        rates = inputs.plain * xp.exp(self.kernel.log_rates)
        return RowPrior(
            mean=mean[..., 0] + (self.effects.mean(inputs.plain) if self.effects else 0),
            features=xp.concatenate(features, -1),
            coordinates=xp.concatenate([coordinates, rates], -1),
            amplitude=xp.exp(self.kernel.log_amplitude + 3 * xp.tanh(amplitude[..., 0] / 3)),
            noise=xp.exp(2 * self.log_noise + 4 * xp.tanh(noise[..., 0] / 2)) + NOISE_FLOOR**2,
            excess=mean[..., :0],
        )

    def covariance(self, a: RowPrior, b: RowPrior, xp: ModuleType = np) -> Float[Any, "... a b"]:
        """Between two sets of rows of one task, noise aside."""
        return a.products(b) + self.kernel(a, b, xp)

    def freedom(self, xp: ModuleType = np) -> Number:
        """The degrees of freedom: few when tasks differ much in scale."""
        return 3 + xp.exp(self.log_freedom)
