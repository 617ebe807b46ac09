"""The scikit-learn estimator."""

import copy
import numbers
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, RegressorMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from measureflow.errors import InputError
from measureflow.fewshot import modelfile
from measureflow.fewshot.model import prior
from measureflow.fewshot.model.forecasts import Context, PerRow
from measureflow.fewshot.model.target import TargetRange
from measureflow.fewshot.predictor import Predictor
from measureflow.fewshot.roles import Roles, encoder_for, exposure_column, time_column
from measureflow.fewshot.rows import (
    name_of,
    training_rows,
)
from measureflow.machine import usable_cores
from measureflow.tables.encoding import Compact
from measureflow.tables.names import listed, note
from measureflow.tables.sheet import Format

READOUTS = ("bayes", "attention")


class FewShotRegressor(RegressorMixin, TransformerMixin, BaseEstimator):
    """Learn what many small tasks share, then predict a new task from a few of its rows.

    ``readout`` is ``"bayes"``, Bayesian regression on the learned features with a residual kernel,
    or ``"attention"``, the one linear-attention layer of Kim & Suzuki, which needs long contexts.
    ``time`` is the name or position of an input, if contexts will come before their queries in it.
    ``exposure`` is that of an input which multiplies the rate of a count, such as days at risk.
    ``max_steps`` is each network's training; by default it grows with the table. Held-out training
    tasks choose between the networks and a mixed model, and their settings: see ``selection_``.
    ``n_jobs`` is the number of threads, every core's by default, and never changes the result.
    """

    __metadata_request__fit = {"groups": True, "progress": "$UNUSED$"}  # noqa: RUF012

    def __init__(
        self,
        readout: Literal["bayes", "attention"] = "bayes",
        *,
        time: str | int | None = None,
        exposure: str | int | None = None,
        max_steps: int | None = None,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.readout = readout
        self.time = time
        self.exposure = exposure
        self.max_steps = max_steps
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: Any,
        groups: Any = None,
        *,
        progress: Callable[[str, int, int], None] | None = None,
    ) -> Self:
        """Pretrain on rows whose tasks are ``groups``; without them, all rows are one task.

        Rows with no target are skipped. ``progress(label, done, total)`` is called as work goes on.
        """
        seed, workers = self._checked_seed(), self._workers()
        table, named, skipped = training_rows(X, y, groups)
        count = len(table.y)
        if count < 2:
            raise InputError(f"Fitting needs at least 2 rows with a target; got {count} sample(s).")
        tasks = np.zeros(count, int) if groups is None else table.groups.cat.codes.to_numpy(int)
        time = None if self.time is None else time_column(self.time, table)
        exposure = None if self.exposure is None else exposure_column(self.exposure, table)
        if exposure is not None:  # 0 and 1 are then counts
            table.target_format.pop("labels", None)
            if self.readout == "attention" or exposure == time:
                raise InputError("An exposure needs the 'bayes' readout, and cannot be the time.")
        encoder = encoder_for(table, exposure)
        if time is not None and time not in encoder.used:
            raise InputError(
                f"The time, {time!r}, is the same in every row. Name a column that varies."
            )
        rows = Context(encoder.compact(table.X, np.float32), table.y.to_numpy(), tasks)
        roles = Roles.of(encoder, rows, time, exposure)
        num_tasks, labels = len(np.unique(tasks)), table.target_format.get("labels")

        from measureflow.fewshot.training import selection  # only training needs JAX

        if unused := sorted(table.schema.keys() - encoder.used.keys()):
            note(f"Not used: {listed(unused)}. An input must vary, and its labels must repeat.")
        if groups is None:
            note(
                "With no groups, all rows are taken as one task. A search or a pipeline passes "
                "groups on after sklearn.set_config(enable_metadata_routing=True)."
            )
        elif num_tasks < selection.FOLDS:
            note(
                f"With {num_tasks} task(s), too few to hold any out, intervals for new tasks may "
                "be too narrow. Check the task column, or add tasks."
            )
        if (
            not (labels or exposure)
            and len(values := np.unique(rows.y[:1000])) == 2
            and np.isin(rows.y, values).all()
        ):
            note(
                f"The target is only ever {values[0]:g} or {values[1]:g}, and is fitted as a "
                "number. For probabilities, write it as 0 and 1, or as two words."
            )
        ensemble, tried = selection.pretrain(
            rows,
            roles,
            TargetRange.of(rows.y, bool(labels), has_ceiling=exposure is None),
            selection.Options(self.readout == "attention", self.max_steps, workers, seed),
            progress or (lambda label, done, total: None),
        )
        facts = {
            "named": named,
            "target_name_": name_of(y),
            "target_format_": table.target_format,
            "task_name_": name_of(groups),
            "time_name_": time,
            "exposure_name_": exposure,
            "selection": tried,
            "task_constants": roles.constants,
            "n_tasks_": num_tasks,
            "n_rows_": count,
            "n_skipped_rows_": skipped,
        }
        empty = Context(np.empty((0, rows.table.shape[1])), np.empty(0), np.empty(0, int))
        return self._become(Predictor(facts, encoder, ensemble, empty))

    def adapt(self, X: Any, y: Any) -> Self:
        """A fitted regressor for the one task that these rows are from. This model is unchanged.

        Adapting the result adds further rows to those it has.
        """
        predictor = predictor_of(self)
        return copy.copy(self)._become(predictor.adapted(predictor.read(X, y=y)))

    def predict(self, X: Any, return_std: bool = False) -> PerRow | tuple[PerRow, PerRow]:
        """Predict the adapted task; with no context, the mean that tasks share."""
        predictor, table = self._encoded(X)
        answer = predictor.predict(table)
        return (answer.prediction, answer.std) if return_std else answer.prediction

    def predict_quantiles(
        self, X: Any, quantiles: Sequence[float]
    ) -> Float[np.ndarray, "rows levels"]:
        """Quantiles of the adapted task's target, such as ``(0.05, 0.95)`` for a 90% interval."""
        predictor, table = self._encoded(X)
        return predictor.predict(table, quantiles).quantiles

    def predict_covariance(self, X: Any) -> tuple[Float[np.ndarray, "rows rows"], PerRow]:
        """The adapted task's covariance at these rows without noise, and the noise's variance."""
        predictor, table = self._encoded(X)
        covariance, noise = predictor.ensemble.covariance(predictor.context, table)
        unit = predictor.ensemble.target.unit
        return covariance * unit * unit, noise * unit * unit

    def predict_tasks(
        self,
        X: Any,
        groups: Any,
        *,
        context_X: Any = None,
        context_y: Any = None,
        context_groups: Any = None,
        quantiles: Sequence[float] = (),
    ) -> pd.DataFrame:
        """Predict many tasks, each from the context rows that have its label, and no others.

        The frame has a row for each row of ``X``: ``prediction``, ``std``, ``context_rows``,
        ``poor_fit``, which marks a task whose context is unlike the training tasks,
        ``unusual_inputs``, which names inputs outside what training saw, and a column such as
        ``q0.05`` for each of ``quantiles``.
        """
        given = [part is not None for part in (context_X, context_y, context_groups)]
        if any(given) and not all(given):
            raise InputError("Give context_X, context_y and context_groups together, or none.")
        predictor = predictor_of(self)
        query, context = predictor.read(X, groups=groups), None
        if all(given) and (len(context_X) or len(context_y)):
            context = predictor.read(context_X, "context_X", y=context_y, groups=context_groups)
        answers = predictor.answer(query, context, quantiles, self._workers())
        return answers.set_axis(X.index) if isinstance(X, pd.DataFrame) else answers

    def transform(self, X: Any) -> Float[np.ndarray, "rows features"]:
        """The learned features, the one along which tasks differ most coming first."""
        predictor, table = self._encoded(X)
        return predictor.ensemble.features(table)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of the columns that ``transform`` gives."""
        OneToOneFeatureMixin.get_feature_names_out(self, input_features)  # checks the names
        return np.array([f"feature{i}" for i in range(prior.NUM_FEATURES)], object)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, with any adapted rows, to one file. It replaces a file at ``path``."""
        predictor, seed = predictor_of(self), self.random_state
        arguments = {
            "readout": self.readout,
            "time": _plain(self.time),
            "exposure": _plain(self.exposure),
            "max_steps": self.max_steps and int(self.max_steps),
            "random_state": int(seed) if isinstance(seed, numbers.Integral) else None,
        }
        facts = predictor.facts | {"arguments": arguments}
        modelfile.write(Path(path), predictor._replace(facts=facts))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a saved model. Nothing in the file is executed."""
        predictor = modelfile.read(Path(path))
        return cls(**predictor.facts["arguments"])._become(predictor)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _checked_seed(self) -> int:
        if self.readout not in READOUTS:
            raise InputError(f"readout must be 'bayes' or 'attention'; got {self.readout!r}.")
        steps, seed = self.max_steps, self.random_state
        if steps is not None and not (isinstance(steps, numbers.Integral) and int(steps) > 0):
            raise InputError(f"max_steps must be a positive whole number or None; got {steps!r}.")
        try:
            return int(check_random_state(seed).randint(2**31 - 1))
        except ValueError as error:
            raise InputError(
                f"The seed (random_state) must be a whole number from 0 to 2**32 - 1; got {seed!r}."
            ) from error

    def _workers(self) -> int:
        """As in scikit-learn, -1 is every core and -2 all but one."""
        jobs = -1 if self.n_jobs is None else self.n_jobs
        if not isinstance(jobs, numbers.Integral) or jobs == 0:
            raise InputError(f"n_jobs must be a whole number other than 0, or None; got {jobs!r}.")
        return int(jobs) if jobs > 0 else max(usable_cores() + 1 + int(jobs), 1)

    def _become(self, predictor: Predictor) -> Self:
        self._predictor = predictor
        facts, encoder, ensemble, context = predictor
        self.target_name_: str | None = facts["target_name_"]
        self.target_format_: Format = facts["target_format_"]
        self.task_name_: str | None = facts["task_name_"]
        self.time_name_: str | None = facts["time_name_"]
        self.exposure_name_: str | None = facts.get("exposure_name_")
        self.target_labels_ = tuple(self.target_format_.get("labels", ())) or None
        target = ensemble.target
        self.target_is_count_ = ensemble.is_count
        self.target_bounds_ = tuple(float(np.round(b * target.unit)) for b in target.bounds)
        self.selection_ = pd.DataFrame(facts["selection"]) if facts["selection"] else None
        self.forest_gain_ = ensemble.correction.gain if ensemble.correction else 0.0
        self.n_tasks_: int = facts["n_tasks_"]
        self.n_rows_: int = facts["n_rows_"]
        self.n_skipped_rows_: int = facts["n_skipped_rows_"]
        self.input_kinds_ = {name: fitted["kind"] for name, fitted in encoder.schema.items()}
        self.input_formats_ = encoder.used
        self.input_levels_ = encoder.levels
        self.n_features_in_ = len(self.input_kinds_)
        self.__dict__.pop("feature_names_in_", None)
        if facts["named"]:
            self.feature_names_in_ = np.array(list(self.input_kinds_), object)
        self.n_context_rows_ = len(context.y)
        self.poor_fit_ = bool(predictor.predict(context.table[:1]).poor_fit.any())
        return self

    def _encoded(self, X: Any) -> tuple[Predictor, Compact]:
        predictor = predictor_of(self)
        return predictor, predictor.encode(predictor.read(X))


def predictor_of(model: Any) -> Predictor:
    """What a fitted regressor predicts with."""
    if not isinstance(model, FewShotRegressor):
        raise InputError(f"model must be a fitted FewShotRegressor; got {type(model).__name__}.")
    check_is_fitted(model)
    return model._predictor


def _plain(column: Any) -> str | int | None:
    """A name or a position, as JSON takes it."""
    return int(column) if isinstance(column, numbers.Integral) else column
