"""Fit the mixed model: L-BFGS on its variances, in turn with sweeps over the likelihood's sites."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.special
from jaxtyping import Float

from measureflow.core.measure import Measure
from measureflow.fewshot.model.families import Family, Sites
from measureflow.fewshot.model.mixed import MixedMember, MixedPrior
from measureflow.fewshot.model.posterior import SWEEPS
from measureflow.fewshot.model.prior import LOG_FREEDOM_OF_NORMAL, LOG_OF_NO_NOISE, NOISE_FLOOR
from measureflow.fewshot.model.readouts import squares, whitener_of
from measureflow.fewshot.model.terms import Effects
from measureflow.fewshot.model.warp import Warp
from measureflow.fewshot.training.candidates import SMALL_ROWS, Mixed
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
_DECAY_SPREAD, _KNEE_SPREAD = 0.5, 2.0
_BROAD_WAVES = 2  # along which, and along lines, a task's level, its size and the noise may change
_LOG_NOISE, _NOISE_SPREAD = -1.0, 1.5
_LOG_DISPERSION, _DISPERSION_SPREAD = -3.0, 2.0
_SWEEPS_A_ROUND = 3
_FREEDOMS = np.geomspace(4, 100, 15)


class _Sample(NamedTuple):
    """Some tasks' rows. ``tasks`` numbers the owners of the blocks as the whole table does."""

    blocks: Blocks
    y: Grid
    plain: Float[np.ndarray, "blocks rows plain"]
    tasks: TaskNumbers

    def of(self, training: TaskNumbers) -> "_Sample":
        present = self.blocks.present & np.isin(self.tasks, training)[:, None]
        return self._replace(blocks=self.blocks._replace(present=present))

    def first_sites(self, warp: Warp, family: Family | None) -> Sites:
        """A normal target measures its latent value exactly."""
        z = warp.forward(self.y)
        return family.first_sites(z) if family else Sites(z, np.full_like(z, np.inf))

    def offsets(self, warp: Warp, family: Family | None) -> tuple[float, Grid]:
        """Where the intercept's prior is centred; and that plus each row's log exposure."""
        if family is None:
            return 0.0, np.zeros_like(self.y)
        offset, present = family.offset(self.plain), self.blocks.present
        level = family.level(warp.forward(self.y[present]), offset[present])
        return level, level + offset


class _Posterior(NamedTuple):
    coefficients: Float[np.ndarray, " terms"]
    root: Float[np.ndarray, "terms terms"]
    mean: Grid
    variance: Grid
    noise: Grid
    misfit: Float[np.ndarray, " tasks"]


class _Fit(NamedTuple):
    variances: Variances
    warp: Warp
    family: Family | None


class MixedTrainer:
    """Folds only mask rows, so that they and every family share one compiled step."""

    def __init__(
        self, tasks: TaskTable, order: TaskNumbers, basis: Basis, formula: Formula
    ) -> None:
        self.tasks, self.order, self.basis, self.formula = tasks, order, basis, formula
        self.steps_taken: dict[str, int] = {}
        self._locks: dict[str, threading.RLock] = {}
        self._whole: dict[str, _Fit] = {}
        self._sample = self._sampled(_ROWS_FOR_VARIANCES)

    def fit(
        self, candidate: Mixed, training: TaskNumbers, most_steps: int, follow: Follow
    ) -> MixedMember:
        """``follow(flow, state, end)`` runs the engine."""
        name, sample = candidate.name, self._sample.of(training)
        lock = self._locks.setdefault(name, threading.RLock())
        if len(self.tasks.y) <= SMALL_ROWS:
            return self._member(sample, self._variances(candidate, sample, most_steps, follow))
        with lock:  # so many rows cannot overfit the variances, so folds share them
            if name not in self._whole:
                self._whole[name] = self._variances(candidate, self._sample, most_steps, follow)
        if len(training) == len(self.order):
            sample = self._sampled(_ROWS_FOR_EFFECTS)
        return self._member(sample, self._whole[name])

    def _variances(
        self, candidate: Mixed, sample: _Sample, most_steps: int, follow: Follow
    ) -> _Fit:
        name, family, warp = candidate
        family = family and family._replace(dispersion=np.exp(_LOG_DISPERSION))
        seen, own = sample.y[sample.blocks.present], sample.blocks.own.shape[-1]
        bent = not family and seen.min() >= 0 and np.ptp(seen) > 0
        least_knee = _least_knee(seen) if bent else 0.0
        hyperprior = self._hyperprior(family, np.mean(seen) if bent else 1.0)
        particle, state = np.zeros(hyperprior.spread.shape[1]), None
        sites, (_, offset) = sample.first_sites(warp, family), sample.offsets(warp, family)
        for done in range(0, most_steps, _ROUND):
            if family or state is None:
                if family:
                    fit = _Fit(hyperprior.variances(particle, own), warp, family)
                    sites, family = _swept(sites, sample, fit, _SWEEPS_A_ROUND, refit=True)
                y = sample.y if bent else sites.value - offset
                data = sample.blocks, hyperprior, y, 1 / sites.precision, np.asarray(least_knee)
                flow = Flow(Evidence(*jax.device_put(data)), LBFGS())
                start = Measure(*jax.device_put((particle[None], np.ones(1))))
                state = initial_state(flow, start, None, 0)
            state = follow(flow, state, int(state.step) + min(_ROUND, most_steps - done))
            before, particle = particle, np.asarray(state.measure.particles)[0]
            if abs(particle - before).max() < _SETTLED:
                break
        with self._locks[name]:
            steps = min(done + _ROUND, most_steps)
            self.steps_taken[name] = max(self.steps_taken.get(name, 0), steps)
        variances = hyperprior.variances(particle, own)
        if bent:
            warp = Warp.fit(seen, least_knee + float(np.exp(variances.log_knee[0])))
        if family:
            family = _swept(sites, sample, _Fit(variances, warp, family), 1, refit=True)[1]
        return _Fit(variances, warp, family)

    def _member(self, sample: _Sample, fit: _Fit) -> MixedMember:
        variances, warp, family = fit
        sites, (level, offset) = sample.first_sites(warp, family), sample.offsets(warp, family)
        if family:
            sites = _swept(sites, sample, fit, SWEEPS)[0]
        posterior = _posterior(sample.blocks, sites, offset, variances)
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
        prior = MixedPrior(
            effects,
            self.formula.own.terms,
            loadings,
            variances.log_amplitude[own],
            variances.log_noise[own],
            LOG_FREEDOM_OF_NORMAL if family else _log_freedom(posterior.misfit, sizes),
        )
        return MixedMember(prior, warp, family)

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
        blocks = Blocks(shared, own, places < size, owner, np.zeros(round_up(len(sizes), 8)))
        return _Sample(blocks, tasks.y[rows], plain, numbers)

    def _hyperprior(self, family: Family | None, knee: float) -> Hyperprior:
        own = self.formula.own
        level = np.arange(len(own.group)) == 0
        broad = ~level & (own.order <= _BROAD_WAVES)
        is_start, is_arm = (own.kind[own.group] == kind for kind in ("own start", "own arm"))
        shares = np.sqrt(np.where(is_arm, is_arm.sum(), np.sum(broad & ~is_arm)).clip(1))
        spread = np.where(is_start, 0.45, 0.5 / shares)
        # A yes/no says too little about how its variances change with the inputs.
        slopes = Hyperprior(0 * level, np.diag(spread * broad * (not family or family.is_count)))
        noise = Hyperprior(_LOG_NOISE * level, slopes.spread + np.diag(_NOISE_SPREAD * level))
        parts = [
            _log_sizes(self.formula.shared),
            _log_sizes(own),
            slopes,
            slopes,
            Hyperprior(LOG_OF_NO_NOISE * level, 0 * noise.spread) if family else noise,
        ]
        centres = [_padded(centre) for centre, _ in parts]
        blocks = [_padded(part.spread.T).T for part in parts]
        spreads = scipy.linalg.block_diag(*blocks, _KNEE_SPREAD)
        return Hyperprior(np.concatenate([*centres, [np.log(knee)]]), _padded(spreads, 32))


def _least_knee(y: Float[np.ndarray, " rows"]) -> float:
    """A density rewards a low knee for each zero, and a spike of zeros then bends the mean.

    So the scale straightens as zeros get common, and is nearly linear once they are a third.
    """
    return np.quantile(y[y > 0], 0.2) / 2 * np.exp(15 * np.mean(y == 0))


def _log_sizes(part: Grouped) -> Hyperprior:
    """A number for each group's size, and one for how fast its waves fall off."""
    member = np.eye(len(part.centre))[part.group]
    decays = _DECAY_SPREAD * member * np.log(part.order)[:, None]
    spread = np.hstack([member * part.spread, decays[:, decays.any(0)]])
    return Hyperprior(part.likely_log_sizes(), spread)


def _swept(
    sites: Sites, sample: _Sample, fit: _Fit, sweeps: int, refit: bool = False
) -> tuple[Sites, Family]:
    """With ``refit``, a count's dispersion moves too."""
    (variances, warp, family), present = fit, sample.blocks.present
    assert family is not None, "a normal target is its own site"
    y, (value, precision) = warp.forward(sample.y[present]), map(np.copy, sites)
    offset = sample.offsets(warp, family)[1]
    for _ in range(sweeps):
        found = _posterior(sample.blocks, Sites(value, precision), offset, variances)
        own = Sites(value[present], precision[present])
        seen = own._replace(precision=1 / (found.noise[present] + 1 / own.precision))
        cavity = seen.cavity(found.mean[present], found.variance[present])
        value[present], precision[present] = family.refined(own, y, *cavity)
        if refit and family.is_count:
            family = _with_best_dispersion(family, y, *cavity)
    return Sites(value, precision), family


def _with_best_dispersion(family: Family, y: Grid, mean: Grid, variance: Grid) -> Family:
    """For predicting each count from all the others, under a weak prior."""

    def loss(log_dispersion: float) -> float:
        logs = family._replace(dispersion=np.exp(log_dispersion)).tilted(y, mean, variance)[0]
        return ((log_dispersion - _LOG_DISPERSION) / _DISPERSION_SPREAD) ** 2 / 2 - logs.sum()

    near = np.log(family.dispersion) + np.array([-2, 2])
    best = scipy.optimize.minimize_scalar(loss, bounds=near, options={"xatol": 0.05})
    return family._replace(dispersion=float(np.exp(best.x)))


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


def _log_freedom(misfit: Float[np.ndarray, " tasks"], sizes: Float[np.ndarray, " tasks"]) -> float:
    """The degrees of freedom of the tasks' scales: their logarithm's posterior mean."""
    nu = _FREEDOMS[:, None]
    logs = scipy.special.gammaln((nu + sizes) / 2) - scipy.special.gammaln(nu / 2)
    logs -= (sizes * np.log(nu - 2) + (nu + sizes) * np.log1p(misfit.clip(0) / (nu - 2))) / 2
    return float(scipy.special.softmax(logs.sum(1)) @ np.log(_FREEDOMS))


def _padded(array: np.ndarray, multiple: int = 8) -> np.ndarray:
    """With zeros after its last axis, so that like tables compile once."""
    spare = round_up(array.shape[-1], multiple) - array.shape[-1]
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, spare)])
