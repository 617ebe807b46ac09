"""An exact saddle of the in-context risk, for tests and demonstrations."""

from typing import Any

import numpy as np

from measureflow.core.arguments import whole_number
from measureflow.core.measure import Measure
from measureflow.errors import InputError
from measureflow.icl.risks import FeatureRisk
from measureflow.icl.teacher import Teacher


def exact_saddle(
    num_features: int = 3, *, width: int = 120, activation: str = "erf", **options: Any
) -> tuple[FeatureRisk, Measure]:
    """A static risk, and a measure at which its gradient is zero and its value ``1 / (2 k)``.

    The teacher's feature j is an odd function of input j. The student has the first k - 1 of them,
    and spends its last on input k + 1, which tells nothing about the others. ``options`` go to
    :class:`FeatureRisk`; expectations are exact by default.
    """
    k = whole_number("num_features", num_features)
    if whole_number("width", width, at_least=2 * k) % 2:
        raise InputError(f"width must be even, since the neurons come in pairs; got {width}.")

    def pairs(count: int, inputs: list[int]) -> tuple[np.ndarray, np.ndarray]:
        feature, sign = np.arange(count) // 2 % k, np.resize([[1.0], [-1.0]], (count, 1))
        return sign * np.eye(k)[feature], sign * np.eye(k + 1)[inputs][feature]

    a, w = pairs(2 * k, list(range(k)))
    variance = Teacher.from_arrays(a, w, activation=activation).covariance[0, 0]
    teacher = Teacher.from_arrays(a / np.sqrt(k * variance), w, activation=activation)
    a, w = pairs(width, [*range(k - 1), k])
    options.setdefault("expectation", "exact")
    return FeatureRisk(teacher, **options), Measure.of({"a": a, "w": w})
