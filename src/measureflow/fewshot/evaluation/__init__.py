"""Held-out tasks, predicted by the few-shot model and by baselines that also use the context."""

from measureflow.fewshot.evaluation.comparison import BASELINES, evaluate

__all__ = ["BASELINES", "evaluate"]
