"""Can mean-field SGD learn this polynomial? Exact answers, after Chen & Ge (2024)."""

from measureflow.learnability.answer import Learnability
from measureflow.learnability.checker import check

__all__ = ["Learnability", "check"]
