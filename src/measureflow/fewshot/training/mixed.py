"""Fit the mixed model: L-BFGS on its variances, in turn with sweeps over the likelihood's sites."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import scipy.linalg
import scipy.special
from jaxtyping import Float

from measureflow.core.measure import Measure
from measureflow.fewshot.model.families import FAMILIES, Sites
from measureflow.fewshot.model.mixed import (
    SWEEPS,
    MixedMember,
    MixedPrior,
    first_sites,
    log_exposure,
)
from measureflow.fewshot.model.prior import NOISE_FLOOR
from measureflow.fewshot.model.readouts import squares, whitener_of
from measureflow.fewshot.model.terms import Effects
from measureflow.fewshot.model.warp import Warp
from measureflow.fewshot.training.episodes import TaskNumbers, TaskTable, round_up
from measureflow.fewshot.training.evidence import Blocks, Evidence, Hyperprior, Variances
from measureflow.fewshot.training.formula import Formula, Grouped
from measureflow.flow.driver import initial_state
from measureflow.flow.flow import Flow, State
from measureflow.flow.lbfgs import LBFGS
from measureflow.tables.encoding import Basis

Grid = Float[np.ndarray, "blocks rows"]
Follow = Callable[[Flow, State, int], State]

MOST_STEPS = 240
_ROUND, _SETTLED = 20, 0.25  # steps, and the move over them at which a fit has converged
_ROWS_FOR_VARIANCES, _ROWS_FOR_EFFECTS = 4000, 40_000
SMALL_ROWS = 2000
_DECAY_SPREAD, _KNEE_SPREAD = 0.5, 2.0
_BROAD_WAVES = 2  # along which, and along lines, a task's level, its size and the noise may change
_NOISES = {"normal": (-1.0, 1.5), "count": (-1.5, 1.0), "yes/no": (-20.0, 0.0)}  # log: mean, spread
_FREEDOMS = np.geomspace(4, 100, 15)


class _Sample(NamedTuple):
    """Some tasks' rows. ``tasks`` numbers the owners of the blocks as the whole table does."""

    blocks: Blocks
    y: Grid
    offset: Grid
    tasks: TaskNumbers

    def of(self, training: TaskNumbers) -> "_Sample":
        present = self.blocks.present & np.isin(self.tasks, training)[:, None]
        return self._replace(blocks=self.blocks._replace(present=present))


class _Posterior(NamedTuple):
    coefficients: Float[np.ndarray, " terms"]
    root: Float[np.ndarray, "terms terms"]
    mean: Grid
    variance: Grid
    noise: Grid
    misfit: Float[np.ndarray, " tasks"]


class MixedTrainer:
    """Folds only mask rows, so that they and every family share one compiled step."""

    def __init__(
        self,
        tasks: TaskTable,
        order: TaskNumbers,
        basis: Basis,
        formula: Formula,
        unit: float,
        exposure: int | None,
    ) -> None:
        self.tasks, self.order, self.basis = tasks, order, basis
        self.formula, self.unit, self.exposure = formula, unit, exposure
        self.steps_taken = dict.fromkeys(_NOISES, 0)
        self._locks = {name: threading.RLock() for name in _NOISES}
        self._whole: dict[str, tuple[Variances, Warp]] = {}
        self._sample = self._sampled(_ROWS_FOR_VARIANCES)

    def fit(self, name: str, training: TaskNumbers, most_steps: int, follow: Follow) -> MixedMember:
        """``name`` is the family's. ``follow(flow, state, end)`` runs the engine."""
        sample = self._sample.of(training)
        if len(self.tasks.y) <= SMALL_ROWS:
            return self._member(name, sample, *self._variances(name, sample, most_steps, follow))
        with self._locks[name]:  # so many rows cannot overfit the variances, so folds share them
            if name not in self._whole:
                self._whole[name] = self._variances(name, self._sample, most_steps, follow)
        if len(training) == len(self.order):
            sample = self._sampled(_ROWS_FOR_EFFECTS)
        return self._member(name, sample, *self._whole[name])

    def _variances(
        self, name: str, sample: _Sample, most_steps: int, follow: Follow
    ) -> tuple[Variances, Warp]:
        family = FAMILIES.get(name)
        seen, own = sample.y[sample.blocks.present], sample.blocks.own.shape[-1]
        bent = not family and seen.min() >= 0 and np.ptp(seen) > 0
        least_knee = np.quantile(seen[seen > 0], 0.2) / 2 if bent else 0.0
        hyperprior = self._hyperprior(name, np.mean(seen) if bent else 1.0)
        particle, state = np.zeros(hyperprior.spread.shape[1]), None
        warp = Warp(0.0, 0.0, 1 / self.unit) if family else Warp.fit(seen)
        level = self._level(name, sample)
        sites = first_sites(name, warp.forward(sample.y))
        for done in range(0, most_steps, _ROUND):
            if family or state is None:
                if family:
                    variances = hyperprior.variances(particle, own)
                    sites = _swept(name, sites, sample, warp, level, variances, 3)
                y = sample.y if bent else sites.value - sample.offset - level
                data = sample.blocks, hyperprior, y, 1 / sites.precision, np.asarray(least_knee)
                flow = Flow(Evidence(*jax.device_put(data)), LBFGS())
                start = Measure(*jax.device_put((particle[None], np.ones(1))))
                state = initial_state(flow, start, None, 0)
            state = follow(flow, state, int(state.step) + min(_ROUND, most_steps - done))
            before, particle = particle, np.asarray(state.measure.particles)[0]
            if abs(particle - before).max() < _SETTLED:
                break
        with self._locks[name]:
            self.steps_taken[name] = max(self.steps_taken[name], min(done + _ROUND, most_steps))
        variances = hyperprior.variances(particle, own)
        if bent:
            warp = Warp.fit(seen, least_knee + float(np.exp(variances.log_knee[0])))
        return variances, warp

    def _member(self, name: str, sample: _Sample, variances: Variances, warp: Warp) -> MixedMember:
        sites, level = first_sites(name, warp.forward(sample.y)), self._level(name, sample)
        if name in FAMILIES:
            sites = _swept(name, sites, sample, warp, level, variances, SWEEPS)
        posterior = _posterior(sample.blocks, sites, sample.offset + level, variances)
        terms, own = (np.s_[: len(part.group)] for part in self.formula)
        coefficients = posterior.coefficients[terms] + level * np.eye(1, terms.stop)[0]
        root = posterior.root[terms, terms]
        effects = Effects(self.formula.shared.terms, coefficients, root, np.zeros(terms.stop))
        # Turned so that the first feature is the one along which tasks differ most.
        loadings = variances.loadings()[own, own]
        features = sample.blocks.own[sample.blocks.present][:, own] @ loadings
        loadings = loadings @ np.linalg.eigh(features.T @ features)[1][:, ::-1]
        sizes = np.bincount(
            sample.blocks.owner, sample.blocks.present.sum(1), len(posterior.misfit)
        )
        rates = np.log1p(abs(sample.y) * self.unit) - sample.offset
        prior = MixedPrior(
            effects,
            self.formula.own.terms,
            loadings,
            variances.log_amplitude[own],
            variances.log_noise[own],
            _freedom(posterior.misfit, sizes),
            self.exposure,
            float(rates[sample.blocks.present].max()) if name == "count" else None,
        )
        return MixedMember(prior, warp, name)

    def _level(self, name: str, sample: _Sample) -> float:
        """Where the intercept's prior is centred."""
        present = sample.blocks.present
        if name != "count":
            return 0.0
        total = sample.y[present].sum() * self.unit + 0.5
        return float(np.log(total / np.exp(sample.offset[present]).sum()))

    def _sampled(self, most_rows: int) -> _Sample:
        tasks = self.tasks
        sizes = tasks.sizes[self.order]
        if sizes.sum() > most_rows:
            sizes = np.minimum(sizes, max(most_rows // len(sizes), most_rows // 100))
            sizes = sizes[np.cumsum(sizes) <= most_rows]
        length = min(round_up(np.median(sizes), 4), 32)
        counts = -(-sizes // length)
        owner = np.repeat(np.arange(len(sizes)), counts)
        first = (np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]) * length
        spare = 0, round_up(len(owner), 8) - len(owner)
        owner, first = np.pad(owner, spare, "edge"), np.pad(first, spare, constant_values=most_rows)
        places, size, numbers = (
            first[:, None] + np.arange(length),
            sizes[owner, None],
            self.order[owner],
        )
        rows = tasks.starts[numbers, None] + places % size * tasks.sizes[numbers, None] // size
        plain = self.basis.expand(tasks.table[rows].astype(float)).plain
        shared, own = (_padded(part.terms(plain)) for part in self.formula)
        offset = log_exposure(plain, self.exposure)
        blocks = Blocks(shared, own, places < size, owner, np.zeros(round_up(len(sizes), 8)))
        return _Sample(blocks, tasks.y[rows], offset, numbers)

    def _hyperprior(self, name: str, knee: float) -> Hyperprior:
        own = self.formula.own
        level = np.arange(len(own.group)) == 0
        broad = ~level & (own.order <= _BROAD_WAVES)
        spread = np.where(own.kind[own.group] == "own start", 0.45, 0.5 / np.sqrt(broad.sum() or 1))
        # A yes/no says too little about how its variances change with the inputs.
        slopes = Hyperprior(0 * level, np.diag(spread * broad * (name != "yes/no")))
        noise, noise_spread = _NOISES[name]
        parts = [
            _log_sizes(self.formula.shared),
            _log_sizes(own),
            slopes,
            slopes,
            Hyperprior(noise * level, slopes.spread + np.diag(noise_spread * level)),
        ]
        centres = [_padded(centre) for centre, _ in parts]
        blocks = [_padded(part.spread.T).T for part in parts]
        spreads = scipy.linalg.block_diag(*blocks, _KNEE_SPREAD)
        return Hyperprior(np.concatenate([*centres, [np.log(knee)]]), _padded(spreads, 32))


def _log_sizes(part: Grouped) -> Hyperprior:
    """A number for each group's size, and one for how fast its waves fall off."""
    member = np.eye(len(part.centre))[part.group]
    decays = _DECAY_SPREAD * member * np.log(part.order)[:, None]
    spread = np.hstack([member * part.spread, decays[:, decays.any(0)]])
    return Hyperprior(part.likely_log_sizes(), spread)


def _swept(
    name: str,
    sites: Sites,
    sample: _Sample,
    warp: Warp,
    level: float,
    variances: Variances,
    sweeps: int,
) -> Sites:
    present = sample.blocks.present
    y, (value, precision) = warp.forward(sample.y[present]), map(np.copy, sites)
    for _ in range(sweeps):
        found = _posterior(sample.blocks, Sites(value, precision), sample.offset + level, variances)
        moments = found.mean[present], found.variance[present], found.noise[present]
        own = Sites(value[present], precision[present])
        value[present], precision[present] = FAMILIES[name].refined(own, y, *moments)
    return Sites(value, precision)


def _posterior(blocks: Blocks, sites: Sites, offset: Grid, variances: Variances) -> _Posterior:
    """Generalised least squares, with each task's own coefficients integrated out."""
    shared, own, present, owner, _ = blocks
    noise = np.exp(2 * own @ variances.log_noise) + NOISE_FLOOR**2
    weight = (present / (noise + 1 / sites.precision))[..., None]
    own = own @ variances.loadings() * np.exp(own @ variances.log_amplitude)[..., None]
    scales, starts = np.exp(variances.log_shared), np.unique(owner, return_index=True)[1]
    both = np.concatenate([shared * scales, (sites.value - offset)[..., None]], -1)
    white = own @ whitener_of(np.add.reduceat(own.mT @ (own * weight), starts), 1.0)[owner]
    # What is left of each column once the task's own effects have taken their part.
    left = both - white @ np.add.reduceat(white.mT @ (both * weight), starts)[owner]
    sums = np.tensordot(both * weight, left, ((0, 1), (0, 1)))
    root = whitener_of(sums[:-1, :-1].copy(), 1.0)
    coefficients = root @ (root.T @ sums[:-1, -1])
    contrast = np.append(-coefficients, 1)
    misfit = np.bincount(owner, np.sum(both @ contrast * weight[..., 0] * (left @ contrast), 1))
    mean, variance = sites.value - left @ contrast, squares(white) + squares(left[..., :-1] @ root)
    return _Posterior(scales * coefficients, scales[:, None] * root, mean, variance, noise, misfit)


def _freedom(misfit: Float[np.ndarray, " tasks"], sizes: Float[np.ndarray, " tasks"]) -> float:
    """The degrees of freedom of the tasks' scales: their posterior's geometric mean."""
    nu = _FREEDOMS[:, None]
    logs = scipy.special.gammaln((nu + sizes) / 2) - scipy.special.gammaln(nu / 2)
    logs -= (sizes * np.log(nu - 2) + (nu + sizes) * np.log1p(misfit.clip(0) / (nu - 2))) / 2
    return float(np.exp(scipy.special.softmax(logs.sum(1)) @ np.log(_FREEDOMS)))


def _padded(array: np.ndarray, multiple: int = 8) -> np.ndarray:
    """With zeros after its last axis, so that like tables compile once."""
    spare = round_up(array.shape[-1], multiple) - array.shape[-1]
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, spare)])
