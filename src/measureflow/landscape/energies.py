"""Ready-made functionals. Each is a function of a measure, so they add and scale like numbers:

confinement, repulsion = potential_energy(V), interaction_energy(W)
total = lambda measure: confinement(measure) + 0.1 * repulsion(measure)
"""

from collections.abc import Callable
from typing import Any

from jax.tree_util import Partial
from jaxtyping import ArrayLike, Float

from measureflow.core.measure import Measure, require_measure
from measureflow.core.objective import Scalar
from measureflow.landscape.kernels import (
    Kernel,
    KernelLike,
    as_kernel,
    kernel_or_gaussian,
    one_number,
)
from measureflow.networks.activations import Activation
from measureflow.networks.network import Network
from measureflow.parts.data import FixedSample
from measureflow.supervised.risk import SupervisedRisk

Energy = Callable[[Measure], Scalar]


def potential_energy(potential: Callable[[Any], Scalar]) -> Energy:
    """``E V(x)``, where ``potential`` is given one particle."""
    return Partial(_potential, potential)


def interaction_energy(kernel: KernelLike, *, singular: bool = False) -> Energy:
    """``E W(x, y) / 2`` over independent particles ``x`` and ``y``.

    ``kernel`` is one of ``kernels``, or any function of two particles. With ``singular``, pairs at
    the same point are left out. Use it when your function is not finite there.
    """
    return Partial(_interaction, as_kernel(kernel, singular=singular))


def squared_mmd(
    target: Measure, *, bandwidth: float | None = None, kernel: KernelLike | None = None
) -> Energy:
    """The squared maximum mean discrepancy to ``target``.

    By default the kernel is ``exp(-|x - y|^2 / (2 * bandwidth^2))``, with a bandwidth of 1.
    """
    chosen, target = kernel_or_gaussian(kernel, bandwidth), require_measure(target, "target")
    chosen.require_definite("squared_mmd", "conditional", target.particles)
    return Partial(_squared_mmd, chosen, target, chosen.mean(target))


def two_layer_regression(
    inputs: Float[ArrayLike, "samples inputs"],
    targets: Float[ArrayLike, "samples *outputs"],
    *,
    activation: Activation = "tanh",
) -> Energy:
    """Half the mean squared error of ``h(x) = E a * activation(w @ x + b)`` on a data set.

    The particles are a dict of ``a`` (shaped as one target), ``w`` and, optionally, ``b``.
    """
    return Partial(_regression, SupervisedRisk(Network(activation), FixedSample(inputs, targets)))


def _potential(potential: Callable[[Any], Scalar], measure: Measure) -> Scalar:
    return require_measure(measure).expect(lambda x: one_number("potential", potential(x)))


def _interaction(kernel: Kernel, measure: Measure) -> Scalar:
    return kernel.mean(require_measure(measure)) / 2


def _squared_mmd(kernel: Kernel, target: Measure, constant: Scalar, measure: Measure) -> Scalar:
    cross = kernel.mean(require_measure(measure), target)
    return kernel.mean(measure) - 2 * cross + constant


def _regression(risk: SupervisedRisk, measure: Measure) -> Scalar:
    neurons = require_measure(measure).particles
    if isinstance(neurons, dict):  # a vector stands for a single column
        columns = {k: v.reshape(len(v), -1) for k, v in neurons.items() if k in ("a", "w")}
        measure = measure.moved_to(neurons | columns)
    return risk.loss(measure, None, None)
