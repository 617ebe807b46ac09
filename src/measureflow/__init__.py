"""Mean-field learning: wide networks as clouds of particles on a Wasserstein gradient flow.

Names load on first use, so that ``--help`` and ``check`` never wait for JAX.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "ComputationError": "errors",
    "InputError": "errors",
    "MeasureflowError": "errors",
    "MeasureflowWarning": "errors",
    "Measure": "core.measure",
    "Objective": "core.objective",
    "Flow": "flow.flow",
    "run": "flow.driver",
    "Result": "flow.result",
    "GradientDescent": "flow.steppers",
    "Adam": "flow.steppers",
    "OptaxStepper": "flow.steppers",
    "Cosine": "flow.schedules",
    "Piecewise": "flow.schedules",
    "BirthDeath": "flow.events",
    "Perturbation": "flow.events",
    "Plateau": "flow.triggers",
    "Every": "flow.triggers",
    "Network": "networks.network",
    "check": "learnability",
    "FewShotRegressor": "fewshot",
    "Langevin": "flow.langevin",
    "LBFGS": "flow.lbfgs",
    "diagnose": "landscape",
    "EigenStep": "landscape",
    "load": "store",
}
_SUBPACKAGES = ("icl", "landscape", "sparse")

__all__ = [*_HOMES, *_SUBPACKAGES]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
