"""Choose the ensemble, and the width of its intervals, on held-out training tasks."""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from measureflow.fewshot.model.calibration import Calibration
from measureflow.fewshot.model.correction import LONGEST_CONTEXT
from measureflow.fewshot.model.domain import Domain
from measureflow.fewshot.model.ensemble import Ensemble
from measureflow.fewshot.model.forecasts import Context
from measureflow.fewshot.model.member import Member
from measureflow.fewshot.model.mixed import MixedMember
from measureflow.fewshot.model.posterior import Conditional
from measureflow.fewshot.model.target import TargetRange
from measureflow.fewshot.roles import Roles
from measureflow.fewshot.training import correcting, stacking
from measureflow.fewshot.training.calibrating import calibrate
from measureflow.fewshot.training.candidates import Candidate, Mixed, Network, candidates_for
from measureflow.fewshot.training.ceiling import with_ceiling
from measureflow.fewshot.training.episodes import TaskNumbers, TaskTable, Validation
from measureflow.fewshot.training.formula import Grouped, formula_for
from measureflow.fewshot.training.mixed import MOST_STEPS, MixedTrainer
from measureflow.fewshot.training.trainer import Attempt, Trainer
from measureflow.fewshot.training.trials import Trial, held_out, owners, pool, surprises, trial

Progress = Callable[[str, int, int], None]
Job = tuple[Candidate, int]  # with its fold

FOLDS = 4
MEMBERS = 4
_ENOUGH_HELD_OUT = 200  # tasks
_SHOTS = (0, 2, 5, 10, LONGEST_CONTEXT)
_EPISODES = 800
_CLOSENESS = (0.0, 0.9)
_MOST_TERMS = 500  # plain inputs, for a contrast
_UNCALIBRATED = Calibration(np.zeros(1), np.ones(1), np.ones(1))


class Options(NamedTuple):
    attention: bool
    max_steps: int | None
    workers: int
    seed: int


class Choice(NamedTuple):
    """A trained network can be read with or without its exemplars."""

    candidate: Candidate
    closeness: float = 0.0

    @property
    def name(self) -> str:
        return self.candidate.name + (" + exemplars" if self.closeness else "")

    def of(self, member: Any) -> Conditional:
        return dataclasses.replace(member, closeness=self.closeness) if self.closeness else member


def steps_for(rows: int) -> int:
    return int(np.clip(rows // 6, 500, 12_000))


def pretrain(
    rows: Context, roles: Roles, target: TargetRange, options: Options, progress: Progress
) -> tuple[Ensemble, list[dict[str, Any]]]:
    """Try each candidate on folds of tasks, then finish the best blend of them on every task.

    Also gives a row for each candidate, with its error and its weight.
    """
    search = _Search(rows, roles, target, options, progress)
    choices = search.train_best_family()
    trials = search.scored(choices)
    if isinstance(choices[-1].candidate, Mixed):
        weights = stacking.with_mixed(*pool(trials), owners(trials), MEMBERS, target.is_binary)
    else:
        weights = stacking.weigh(*pool(trials), MEMBERS)
    ensemble = search.finish(choices, weights)
    grown = None if ensemble.mixed_leads else search.grow_forest(ensemble)
    progress("Training", search.total, search.total)
    if search.time_cell is not None:  # a forecast from one row is unlike those from none and two
        trials += search.trials(choices, search.splits((1,)))
    calibration = calibrate(held_out(trials, weights, grown), ensemble)
    shares = dict(zip(choices, weights.tolist(), strict=True))
    tried = [
        {
            "candidate": choice.name,
            "held_out_error": error,
            "weight": shares.get(choice, 0.0),
            "steps": search.steps_of(choice.candidate),
        }
        for choice, error in search.errors.items()
    ]
    correction = grown.correction if grown else None
    return dataclasses.replace(ensemble, calibration=calibration, correction=correction), tried


class _Search:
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
        found = candidates_for(tasks, target, basis, options.attention, exposure)
        self.families = [[*alike] for _, alike in itertools.groupby(found, lambda c: c.family)]
        self.total = (len(self.families[0]) + len(self.families) - 1) * len(self.folds) + MEMBERS
        progress("Training", 0, self.total)
        self.trainer = Trainer(tasks, basis, options.attention, steps, options.workers)
        self.formula = formula_for(roles, basis, tasks.table)
        if any(isinstance(candidate, Mixed) for candidate in found):
            self.mixer = MixedTrainer(tasks, self.everyone, basis, self.formula)
        self.freedom, count = None, len(np.unique(rows.tasks))
        if count >= FOLDS and len(basis.source) <= _MOST_TERMS and not options.attention:
            levels = (
                len(cell.levels) or 2 for cell in itertools.compress(roles.cells, roles.is_constant)
            )
            self.freedom = max(count - 1 - sum(n - 1 for n in levels), count / 2)
        self.errors: dict[Choice, float] = {}
        self._splits = self.splits(_SHOTS)
        self._attempts: dict[Job, Attempt] = {}
        self._tried: dict[Job, Conditional] = {}
        self._done = itertools.count(1)

    def train_best_family(self) -> list[Choice]:
        """On every fold. A count stays one unless its family's first candidate clearly loses."""
        (candidates, *others), folds = self.families, range(len(self.folds))
        if others:
            scouts = [Choice(candidates[0]), Choice(others[0][0])]
            # One network starts too, so that it compiles while the mixed model does.
            jobs = [(candidate, 0) for candidate in candidates[:2]]
            self._try(jobs + [(scout.candidate, fold) for fold in folds for scout in scouts])
            trials = self.scored(scouts)
            as_count, as_number = surprises(trials, self.target.unit)
            if stacking.clearly_less(as_number, as_count, owners(trials)):
                candidates = others[0]
        self._try([(candidate, fold) for fold in folds for candidate in candidates])
        closenesses = _CLOSENESS[:1] if self.options.attention else _CLOSENESS
        networks = [
            Choice(c, near) for c in candidates if isinstance(c, Network) for near in closenesses
        ]
        return networks + [Choice(c) for c in candidates if isinstance(c, Mixed)]

    def scored(self, choices: list[Choice]) -> list[Trial]:
        trials = self.trials(choices, self._splits)
        pooled, y = pool(trials)
        errors = np.sqrt(np.mean((pooled.means - y) ** 2, 1)) * self.target.unit
        self.errors.update(zip(choices, errors.tolist(), strict=True))
        return trials

    def finish(self, choices: list[Choice], weights: stacking.Weights) -> Ensemble:
        """The chosen candidates, trained on every task."""
        count = sum(isinstance(choice.candidate, Network) for choice in choices)
        places = stacking.allocate(weights[:count], MEMBERS, len(self.folds))
        places += [(count, share) for share in weights[count:] if share]

        def finished(number: int, place: int) -> Conditional:
            candidate, fold = choices[number].candidate, place % len(self.folds)
            if isinstance(candidate, Mixed):
                return self._mixed(candidate, self.everyone)
            shared = self.formula.shared if self.freedom else None
            return choices[number].of(self._annealed((candidate, fold), self.everyone, shared))

        numbers, shares = zip(*places, strict=True)
        members = self._train(finished, numbers, itertools.count())
        return Ensemble(
            self.domain,
            self.target,
            tuple(member for member in members if isinstance(member, Member)),
            np.array(shares),
            _UNCALIBRATED,
            self.time_cell,
            mixed=members[-1] if isinstance(members[-1], MixedMember) else None,
            shared_freedom=self.freedom,
        )

    def grow_forest(self, ensemble: Ensemble) -> correcting.Grown | None:
        if self.options.attention or self.tasks.sizes.max() <= _SHOTS[1]:
            return None
        split = self.tasks.validation(self.everyone, _SHOTS[1:], _EPISODES, self.rng)
        answers = self._trial(ensemble.everyone, split).blended(ensemble.weights)
        return correcting.grow(answers, len(self.everyone), self.rng, self.trainer.in_parallel)

    def steps_of(self, candidate: Candidate) -> int:
        is_mixed = isinstance(candidate, Mixed)
        return self.mixer.steps_taken[candidate.name] if is_mixed else self.trainer.steps

    def splits(self, shots: tuple[int, ...]) -> dict[int, Validation]:
        """For each fold that has a task with rows to spare."""
        return {
            fold: self.tasks.validation(held, shots, _EPISODES // len(self.folds), self.rng)
            for fold, held in enumerate(self.folds)
            if self.tasks.sizes[held].max() > shots[0]
        }

    def trials(self, choices: list[Choice], splits: dict[int, Validation]) -> list[Trial]:
        return [
            self._trial([each.of(self._tried[each.candidate, fold]) for each in choices], split)
            for fold, split in splits.items()
        ]

    def _try(self, jobs: list[Job]) -> None:
        jobs = [job for job in dict.fromkeys(jobs) if job not in self._tried]
        self._tried.update(zip(jobs, self._train(self._attempt, jobs), strict=True))

    def _attempt(self, job: Job) -> Conditional:
        candidate, fold = job
        training = self.everyone[~np.isin(self.everyone, self.folds[fold])]
        if isinstance(candidate, Mixed):
            return self._mixed(candidate, training)
        # A candidate's seed does not depend on what else is tried.
        seed = zlib.crc32(f"{self.options.seed} {candidate.name} {fold}".encode())
        self._attempts[job] = self.trainer.start(candidate, training, seed)
        return self._annealed(job, training)

    def _annealed(self, job: Job, training: TaskNumbers, shared: Grouped | None = None) -> Member:
        member = self.trainer.anneal(self._attempts[job], training, shared)
        return with_ceiling(member, self.domain, self.tasks, training)

    def _mixed(self, candidate: Mixed, training: TaskNumbers) -> MixedMember:
        steps = min(self.trainer.steps, MOST_STEPS)
        member = self.mixer.fit(candidate, training, steps, self.trainer.follow)
        return with_ceiling(member, self.domain, self.tasks, training)

    def _train(self, job: Callable[..., Any], *arguments: Iterable) -> list[Any]:
        def report() -> None:
            self.progress("Training", min(next(self._done), self.total), self.total)

        return self.trainer.in_parallel(job, *arguments, on_done=report)

    def _trial(self, members: Sequence[Conditional], split: Validation) -> Trial:
        return trial(members, split, self.domain, self.time_cell, self.options.workers)


def _held_out_folds(everyone: np.ndarray, tasks: TaskTable) -> list[np.ndarray]:
    """As few folds as hold out enough tasks. They are stratified by the tasks' sizes."""
    by_size = everyone[np.argsort(-tasks.sizes[everyone], kind="stable")]
    count = min(len(everyone), max(FOLDS, len(everyone) // 500))
    needed = math.ceil(_ENOUGH_HELD_OUT * count / len(everyone))
    return [by_size[fold::count] for fold in range(min(count, needed))]
