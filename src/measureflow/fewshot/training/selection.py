"""Choose the ensemble, and the width of its intervals, on held-out training tasks."""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from measureflow.fewshot.model.calibration import Calibration
from measureflow.fewshot.model.correction import LONGEST_CONTEXT
from measureflow.fewshot.model.domain import Domain
from measureflow.fewshot.model.ensemble import Ensemble
from measureflow.fewshot.model.families import could_be_count
from measureflow.fewshot.model.forecasts import Context
from measureflow.fewshot.model.member import Lift, Member
from measureflow.fewshot.model.mixed import MixedMember
from measureflow.fewshot.model.target import TargetRange
from measureflow.fewshot.roles import Roles
from measureflow.fewshot.training import correcting, stacking
from measureflow.fewshot.training.calibrating import calibrate
from measureflow.fewshot.training.effects import SMALL_TASKS
from measureflow.fewshot.training.episodes import TaskNumbers, TaskTable, Validation
from measureflow.fewshot.training.formula import formula_for
from measureflow.fewshot.training.mixed import MOST_STEPS, SMALL_ROWS, MixedTrainer
from measureflow.fewshot.training.trainer import Attempt, Candidate, Trainer
from measureflow.fewshot.training.trials import Trial, held_out, lift_of, pool, surprise, trial

Progress = Callable[[str, int, int], None]

FOLDS = 4
MEMBERS = 4
_ENOUGH_HELD_OUT = 200  # tasks
_SHOTS = (0, 2, 5, 10, LONGEST_CONTEXT)
_EPISODES = 800
_CLOSENESS = (0.0, 0.9)
_SMALL = SMALL_TASKS, SMALL_ROWS, 16  # tasks, rows and plain inputs
_MOST_INPUTS, _MOST_TERMS = 100, 500  # plain inputs: for a mixed model, and for a contrast
_MIXED_NAMES = {"normal": "mixed", "count": "mixed, count", "yes/no": "mixed, yes/no"}
_UNCALIBRATED = Calibration(np.zeros(1), np.ones(1), np.ones(1))


class Options(NamedTuple):
    attention: bool
    max_steps: int | None
    workers: int
    seed: int


def candidates_for(y: Float[np.ndarray, " rows"], is_binary: bool) -> list[Candidate]:
    candidates = [Candidate("sparse", kl_weight=1.0), Candidate("flexible", kl_weight=0.2)]
    if is_binary:  # a variance that is free to vary would only chase the runs of 0s and 1s
        return [c._replace(off=(*c.off, "varying noise", "task scale")) for c in candidates]
    if y.min() >= 0 and y.mean() > np.median(y) + 0.05 * y.std():
        knee = float(np.quantile(y[y > 0], 0.2))
        candidates.append(Candidate("logarithmic", kl_weight=0.3, knee=knee))
    return candidates


def steps_for(rows: int) -> int:
    return int(np.clip(rows // 6, 500, 12_000))


def families_for(tasks: TaskTable, target: TargetRange, inputs: int) -> list[str]:
    """The mixed models worth trying. On a large table of numbers the networks are as good."""
    if inputs > _MOST_INPUTS or not np.ptp(tasks.y):
        return []
    if target.is_binary:
        return ["yes/no"]
    if _is_low_count(tasks, target):
        return ["count", "normal"]
    small = np.less_equal((len(tasks.sizes), len(tasks.y), inputs), _SMALL).all()
    return ["normal"] if small else []


def _is_low_count(tasks: TaskTable, target: TargetRange) -> bool:
    whole = bool(target.is_whole) and not target.is_binary
    return whole and could_be_count(np.round(tasks.y * target.unit))


def pretrain(
    rows: Context, roles: Roles, target: TargetRange, options: Options, progress: Progress
) -> tuple[Ensemble, list[dict[str, Any]]]:
    """Try each candidate on folds of tasks, then finish the best blend of them on every task.

    Also gives a row for each candidate, with its error and its weight.
    """
    search = _Search(rows, roles, target, options, progress)
    trials = search.try_all()
    pooled, y = pool(trials)
    weights, family = search.choose(trials)
    target = target._replace(is_count=family == "count")
    members, mixed, shares = search.finish(weights, family)
    ensemble = Ensemble(search.domain, target, members, shares, _UNCALIBRATED, search.time_cell)
    ensemble = dataclasses.replace(ensemble, mixed=mixed, shared_freedom=search.freedom)
    grown = None if ensemble.mixed_leads else search.grow_forest(ensemble)
    progress("Training", search.total, search.total)
    answers = held_out(trials + search.try_one_row(), weights, grown)
    calibration = calibrate(answers, ensemble)
    errors = np.sqrt(np.mean((pooled.means - y) ** 2, 1)) * target.unit
    tried = [
        {"candidate": name, "held_out_error": float(error), "weight": float(weight), "steps": steps}
        for (name, steps), error, weight in zip(search.names(), errors, weights, strict=True)
    ]
    correction = grown.correction if grown else None
    return dataclasses.replace(ensemble, calibration=calibration, correction=correction), tried


class _Search:
    """Its candidates are the networks, each at every closeness, and then the mixed models."""

    def __init__(
        self, rows: Context, roles: Roles, target: TargetRange, options: Options, progress: Progress
    ) -> None:
        self.target, self.options, self.progress = target, options, progress
        self.rng, self.time_cell = np.random.default_rng(options.seed), roles.cell(roles.time)
        scaled, exposure = rows._replace(y=rows.y / target.unit), roles.cell(roles.exposure)
        self.tasks = tasks = TaskTable.of(scaled, self.rng, FOLDS, self.time_cell)
        self.domain = Domain.fit(roles.cells, tasks.table, roles.trending, exposure)
        self.everyone = self.rng.permutation(len(tasks.sizes))
        self.folds = _held_out_folds(self.everyone, tasks)
        basis, steps = self.domain.basis, options.max_steps or steps_for(len(tasks.y))
        self.networks = candidates_for(tasks.y, target.is_binary)
        self.families = [] if options.attention else families_for(tasks, target, len(basis.source))
        if exposure is not None:  # which only a count's likelihood can use
            self.networks, self.families = [], ["count"]
            exposure = int(np.searchsorted(basis.source, exposure))
        closenesses = _CLOSENESS[:1] if options.attention else _CLOSENESS
        self.choices = list(itertools.product(self.networks, closenesses))
        self.total = len(self.networks + self.families) * len(self.folds) + MEMBERS
        progress("Training", 0, self.total)
        self.trainer = Trainer(tasks, basis, options.attention, steps, options.workers)
        self.formula = formula_for(roles, basis, tasks.table)
        if self.families:
            self.mixer = MixedTrainer(
                tasks, self.everyone, basis, self.formula, target.unit, exposure
            )
        self.freedom, count = None, len(np.unique(rows.tasks))
        if count >= FOLDS and len(basis.source) <= _MOST_TERMS and not options.attention:
            levels = (
                len(cell.levels) or 2 for cell in itertools.compress(roles.cells, roles.is_constant)
            )
            self.freedom = max(count - 1 - sum(n - 1 for n in levels), count / 2)
        self._attempts: dict[tuple[Candidate, int], Attempt] = {}
        self._lifts: Sequence[Lift | None] = [None] * len(self.choices)
        self._done = itertools.count(1)

    def try_all(self) -> list[Trial]:
        # The mixed model comes first, so that it compiles while a network does.
        kinds = [*self.families[:1], *self.networks, *self.families[1:]]
        jobs = [(kind, fold) for fold in range(len(self.folds)) for kind in kinds]
        self._tried = dict(zip(jobs, self._train(self._attempt, jobs), strict=True))
        trials = self._trials(_SHOTS)
        if not _is_low_count(self.tasks, self.target):
            return trials
        (means, _, _, sizes), y = pool(trials)
        self._lifts = lifts = [lift_of(mean, y, sizes) for mean in means[: len(self.choices)]]
        return [each.lifted(lifts) for each in trials]

    def try_one_row(self) -> list[Trial]:
        """A forecast from one row is unlike both that from none and that from two."""
        return [] if self.time_cell is None else self._trials((1,))

    def choose(self, trials: list[Trial]) -> tuple[stacking.Weights, str | None]:
        """Every candidate's weight, and the family that suits the target, if any was tried."""
        (pooled, y), count, unit = pool(trials), len(self.choices), self.target.unit
        if not self.families:
            return stacking.weigh(pooled, y, MEMBERS), None
        owners, best = np.concatenate([each.split.tasks for each in trials]), 0
        if len(self.families) > 1:
            first, second = (
                surprise(name, y * unit, pooled.means[i] * unit, pooled.variances[i] * unit**2)
                for i, name in enumerate(self.families, count)
            )
            best = int(stacking.clearly_less(second, first, owners))
        family, kept = self.families[best], [*range(count), count + best]
        shares = stacking.with_mixed(pooled.of(kept), y, owners, MEMBERS, self.target.is_binary)
        return np.bincount(kept, shares, len(pooled.means)), family

    def finish(
        self, weights: stacking.Weights, family: str | None
    ) -> tuple[tuple[Member, ...], MixedMember | None, stacking.Weights]:
        """The chosen candidates, trained on every task, and their shares."""
        by_network, by_family = np.split(weights, [len(self.choices)])
        places = stacking.allocate(by_network, MEMBERS, len(self.folds)) if by_network.any() else []
        family = family if by_family.any() else None
        shared = self.formula.shared if self.freedom else None

        def finished(choice: int | str, place: int) -> Any:
            if isinstance(choice, str):
                return self._mixed(choice, self.everyone)
            attempt = self._attempts[self.choices[choice][0], place % len(self.folds)]
            return self._set(self.trainer.anneal(attempt, self.everyone, shared), choice)

        chosen, shares = zip(*places, *([(family, by_family.sum())] if family else []), strict=True)
        members = self._train(finished, chosen, itertools.count())
        return tuple(members[: len(places)]), members[-1] if family else None, np.array(shares)

    def grow_forest(self, ensemble: Ensemble) -> correcting.Grown | None:
        if self.options.attention or self.tasks.sizes.max() <= _SHOTS[1]:
            return None
        split = self.tasks.validation(self.everyone, _SHOTS[1:], _EPISODES, self.rng)
        answers = self._trial(ensemble.everyone, split).blended(ensemble.weights)
        return correcting.grow(answers, len(self.everyone), self.rng, self.trainer.in_parallel)

    def names(self) -> list[tuple[str, int]]:
        """Each candidate's name and its steps."""
        networks = [c.name + (" + exemplars" if near else "") for c, near in self.choices]
        return [(name, self.trainer.steps) for name in networks] + [
            (_MIXED_NAMES[name], self.mixer.steps_taken[name]) for name in self.families
        ]

    def _attempt(self, job: tuple[Candidate | str, int]) -> Member | MixedMember:
        kind, fold = job
        training = self.everyone[~np.isin(self.everyone, self.folds[fold])]
        if isinstance(kind, str):
            return self._mixed(kind, training)
        # A candidate's seed does not depend on what else is tried.
        seed = zlib.crc32(f"{self.options.seed} {kind.name} {fold}".encode())
        self._attempts[kind, fold] = self.trainer.start(kind, training, seed)
        return self.trainer.anneal(self._attempts[kind, fold], training)

    def _set(self, network: Member, choice: int) -> Member:
        closeness, lift = self.choices[choice][1], self._lifts[choice]
        return dataclasses.replace(network, closeness=closeness, lift=lift)

    def _mixed(self, family: str, training: TaskNumbers) -> MixedMember:
        return self.mixer.fit(
            family, training, min(self.trainer.steps, MOST_STEPS), self.trainer.follow
        )

    def _train(self, job: Callable[..., Any], *arguments: Iterable) -> list[Any]:
        def report() -> None:
            self.progress("Training", min(next(self._done), self.total), self.total)

        return self.trainer.in_parallel(job, *arguments, on_done=report)

    def _trials(self, shots: tuple[int, ...]) -> list[Trial]:
        tried, trials = self._tried, []
        for fold, held in enumerate(self.folds):
            if self.tasks.sizes[held].max() > shots[0]:
                split = self.tasks.validation(held, shots, _EPISODES // len(self.folds), self.rng)
                members = [self._set(tried[c, fold], i) for i, (c, _) in enumerate(self.choices)]
                trials.append(self._trial(members + [tried[f, fold] for f in self.families], split))
        return trials

    def _trial(self, members: Sequence[Member | MixedMember], split: Validation) -> Trial:
        return trial(members, split, self.domain, self.time_cell, self.options.workers)


def _held_out_folds(everyone: np.ndarray, tasks: TaskTable) -> list[np.ndarray]:
    """As few folds as hold out enough tasks. They are stratified by the tasks' sizes."""
    by_size = everyone[np.argsort(-tasks.sizes[everyone], kind="stable")]
    count = min(len(everyone), max(FOLDS, len(everyone) // 500))
    needed = math.ceil(_ENOUGH_HELD_OUT * count / len(everyone))
    return [by_size[fold::count] for fold in range(min(count, needed))]
