"""Held-out tasks, predicted by the few-shot model and by baselines that also use the context."""

from measureflow.fewshot.evaluation.baseline import Baseline, ContextMean, TaskRidge
from measureflow.fewshot.evaluation.boosting import CorrectedBoosting
from measureflow.fewshot.evaluation.mixed import MixedModel, SplineMixedModel

BASELINES: dict[str, type[Baseline]] = {
    "context mean": ContextMean,
    "per-task ridge": TaskRidge,
    "mixed model": MixedModel,
    "spline mixed model": SplineMixedModel,
    "boosting + residual GP": CorrectedBoosting,
}
