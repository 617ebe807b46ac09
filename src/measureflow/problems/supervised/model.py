"""A table's rows and the parts that model them, from which each run of them is put together."""

import dataclasses
import functools
from typing import Any

import numpy as np

from measureflow.config.parts import build_part, kind_of
from measureflow.config.schema import Config
from measureflow.core.compilation import jit
from measureflow.core.measure import Measure, Prior
from measureflow.flow.flow import Stream, root_key_of, stream_key
from measureflow.machine import require_memory
from measureflow.networks.features import Features
from measureflow.parts.data import FixedSample
from measureflow.parts.losses import Loss
from measureflow.problems.keys import activation_of, loss_of
from measureflow.problems.problem import Problem
from measureflow.problems.supervised.folds import Fold, folds_of
from measureflow.problems.supervised.linear import Scorer
from measureflow.problems.supervised.risk import TableRisk
from measureflow.problems.supervised.rows import LabelledRows, Split, read_split
from measureflow.problems.supervised.table import SupervisedTable
from measureflow.problems.supervised.targets import Labels
from measureflow.problems.supervised.units import PerTarget, Units
from measureflow.supervised import SymmetricPrior
from measureflow.tables.design import Matrix

_FULL_RATE_INPUTS = 2
_ORDINARY = 1e20  # a loss within this factor of 1 has room to fall in single precision


@dataclasses.dataclass(frozen=True)
class TableModel:
    table: SupervisedTable
    split: Split
    loss: Loss
    units: Units
    features: Features
    prior: Prior
    start: Measure

    @classmethod
    def of(cls, config: Config) -> "TableModel":
        table = config.problem
        assert isinstance(table, SupervisedTable)
        loss = loss_of(table)
        split = read_split(table, classifies=loss.classifies, multiclass=loss.multiclass)
        (_, input_dim), (_, outputs) = split.train.x.shape, split.train.y.shape
        size = table.width * (input_dim + outputs) + len(split.train.x) * outputs
        require_memory(80 * size, "This network", "Lower problem.width.")
        may_scale = table.version > 1 or ":" not in kind_of(table.loss)
        if table.standardize_target and may_scale and not loss.classifies:
            units = Units.fit(split.train.y, loss, robust=table.version > 1 and not loss.is_squared)
        else:
            units = Units.as_given(split.train.y, loss)
        features = build_part(
            "features",
            table.features,
            activation=activation_of(table.activation),
            backend=config.backend,
            input_dim=input_dim,
            outputs=outputs,
        )
        prior = features.prior(input_dim, outputs) or SymmetricPrior(
            input_dim, table.weight_scale, table.bias, outputs
        )
        start = _draw(prior, root_key_of(config.seed), table.width)
        return cls(table, split, loss, units, features, prior, start)

    @functools.cached_property
    def folds(self) -> list[Fold]:
        return folds_of(len(self.split.train.y), self.table.split_seed)

    @functools.cached_property
    def scorer(self) -> Scorer:
        """For standard outputs on the training rows."""
        return Scorer(self.units.loss, self.units.standard(self.split.train.y))

    @functools.cached_property
    def intercept(self) -> PerTarget:
        return self.intercept_on(np.arange(len(self.split.train.y)))

    def intercept_on(self, rows: np.ndarray) -> PerTarget:
        """In standard units, if only these of the training rows are known."""
        return (
            self.scorer.constant(rows) if self.table.intercept else np.zeros_like(self.units.unit)
        )

    def risk(self, config: Config, fold: Fold | None = None) -> TableRisk:
        """With a ``fold``, on its part of the training rows alone."""

        def data(rows: LabelledRows, batch_size: int | None = None) -> FixedSample:
            return FixedSample(rows.x, self.units.standard(rows.y), batch_size=batch_size)

        train, test = self.split.train, self.split.test
        is_extreme = self.table.version > 1 and not 1 / _ORDINARY < self.units.size < _ORDINARY
        return TableRisk(
            self.features,
            data(train.take(fold.kept) if fold else train, self.table.batch_size),
            self.loss,
            units=self.units,
            intercept=self.intercept_on(fold.kept) if fold else self.intercept,
            laziness=self._laziness,
            regularised=bool(config.optimizer.weight_decay),
            loss_unit=self.units.size if is_extreme else 1.0,
            output_scale=self.table.output_scale,
            test=data(test) if test and not fold else None,
            start=self.start,
        )

    def problem(self, config: Config, risk: TableRisk, **more: Any) -> Problem:
        optimizer = config.optimizer
        # Both steppers ignore the loss's scale.
        if optimizer.kind in ("adam", "muon") and optimizer.step_size:
            rates = self._fan_in_rates | (optimizer.layer_rates or {})
            update = {"step_size": optimizer.step_size / self._laziness, "layer_rates": rates}
            optimizer = optimizer.model_copy(update=update)
        stepper = build_part("stepper", optimizer)
        return Problem(
            risk, self.table.width, prior=self.prior, start=self.start, stepper=stepper, **more
        )

    def per_output(self, values: np.ndarray) -> np.ndarray:
        """Without the last axis, if there is one output and the config did not ask for a list."""
        is_single = values.shape[-1] == 1 and isinstance(self.table.target, str)
        return values[..., 0] if is_single else values

    @property
    def _fan_in_rates(self) -> dict[str, float]:
        """Adam moves each weight alike, and so a neuron's input in proportion to their number."""
        particles, inputs = self.start.particles, self.split.train.x.shape[1]
        is_scaled = self.table.fan_in_scaling and isinstance(particles, dict) and "w" in particles
        return {"w": _FULL_RATE_INPUTS / inputs} if is_scaled and inputs > _FULL_RATE_INPUTS else {}

    @property
    def _laziness(self) -> float:
        return max(self.table.output_scale, 1.0)


def outputs_of(risk: TableRisk, measure: Measure, x: Matrix) -> Labels:
    """In standard units."""
    outputs = np.asarray(_predict(risk, measure, x), float)
    return outputs.reshape(len(x), len(risk.intercept))


_predict = jit(TableRisk.predict)


@jit
def _draw(prior: Prior, root_key: np.ndarray, width: int) -> Measure:
    return Measure.of(prior(stream_key(root_key, Stream.START), width))
