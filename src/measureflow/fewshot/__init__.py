"""Few-shot regression on tables of many small, related tasks."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from measureflow.fewshot.estimator import FewShotRegressor

__all__ = ["FewShotRegressor"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.estimator"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
