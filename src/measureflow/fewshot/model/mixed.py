"""An additive mixed model, whose shared coefficients stay uncertain.

    latent(x) = terms(x) . beta + amplitude(x) own_terms(x) . b + noise(x)

Tasks share beta, and each draws its own b. The latent value is the warped target, the log odds of
a yes, or the log rate of a count.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from measureflow.fewshot.model.domain import Placed
from measureflow.fewshot.model.families import FAMILIES, POISSON, Sites
from measureflow.fewshot.model.member import Adapted
from measureflow.fewshot.model.prior import NOISE_FLOOR, NUM_FEATURES, RowPrior
from measureflow.fewshot.model.readouts import Targets, squares, whitener_of
from measureflow.fewshot.model.terms import Effects, Plain, Terms
from measureflow.fewshot.model.warp import Warp
from measureflow.tables.encoding import Expanded

SWEEPS = 10  # always as many, so that no task's answer depends on its batch mates


class MixedPrior(NamedTuple):
    """``exposure`` is the plain input that multiplies a count's rate, if there is one.

    ``top`` is the logarithm of a count's highest rate in training.
    """

    effects: Effects
    own_terms: Terms
    loadings: Float[np.ndarray, "own own"]  # from standard normal numbers to a task's coefficients
    log_amplitude: Float[np.ndarray, " own"]
    log_noise: Float[np.ndarray, " own"]
    freedom: float
    exposure: int | None
    top: float | None = None

    def rows(self, inputs: Expanded) -> RowPrior:
        """The features are the task's own, and then the doubt about what is shared."""
        own, shared = self.own_terms(inputs.plain), self.effects.terms(inputs.plain)
        mean = shared @ self.effects.coefficients + log_exposure(inputs.plain, self.exposure)
        features = own @ self.loadings * np.exp(own @ self.log_amplitude)[..., None]
        return RowPrior(
            mean=mean,
            features=np.concatenate([features, shared @ self.effects.root], -1),
            coordinates=own[..., :0],
            amplitude=np.zeros_like(mean),
            noise=np.exp(2 * own @ self.log_noise) + NOISE_FLOOR**2,
            excess=own[..., :0],
        )


@dataclasses.dataclass(frozen=True)
class MixedMember:
    """``family`` is one of ``FAMILIES``, or "normal". For a count, ``warp`` only restores units."""

    prior: MixedPrior
    warp: Warp
    family: str

    def features(self, placed: Placed) -> Float[np.ndarray, "rows features"]:
        own = placed.described_by(self.prior).features[:, : len(self.prior.loadings)]
        return np.pad(own, ((0, 0), (0, NUM_FEATURES)))[:, :NUM_FEATURES]

    def doubt(self, placed: Placed) -> Float[np.ndarray, "rows features"]:
        """``Effects.doubt``, for the population's mean target."""
        rows = placed.described_by(self.prior)
        variance = squares(rows.features) + rows.noise
        slope = self._moments(self._tempered(rows.mean, variance, placed, np.zeros(0)), variance)[2]
        return placed.doubt(self.prior.effects, rows) * slope[:, None]

    def certain(self) -> "MixedMember":
        """This member, were what tasks share known exactly."""
        effects = self.prior.effects._replace(root=self.prior.effects.root[:, :0])
        return dataclasses.replace(self, prior=self.prior._replace(effects=effects))

    def adapt(self, context: Placed, y: Targets) -> Adapted:
        """Condition tasks that have equally many context rows, possibly none."""
        known, cells = context.described_by(self.prior), context.cells
        # A context says nothing of coefficients outside the span of its rows' features.
        span, upper = np.linalg.qr(_widened(known, cells).mT)
        features, y, family = upper.mT, self.warp.forward(y), FAMILIES.get(self.family)
        sites = first_sites(self.family, y)
        for sweeps_left in range(SWEEPS if family else 0, -1, -1):
            weight, residual = 1 / (known.noise + 1 / sites.precision), sites.value - known.mean
            whitener = whitener_of(features.mT @ (features * weight[..., None]), 1.0)
            white = features @ whitener
            centre = white.mT @ (weight * residual)[..., None]
            if family and sweeps_left:
                mean = known.mean + (white @ centre)[..., 0]
                sites = family.refined(sites, y, mean, squares(white), known.noise)
        misfit = np.maximum(np.sum(weight * residual**2, 1) - squares(centre[..., 0]), 0)
        freedom = self.prior.freedom - 2
        scale = np.ones(len(y)) if family else (freedom + misfit) / (freedom + y.shape[1])

        rates = np.log1p(y.clip(0)) - log_exposure(context.nearest.plain, self.prior.exposure)

        def latent(query: Placed) -> tuple[RowPrior, Targets, np.ndarray, Targets]:
            rows = query.described_by(self.prior)
            whole = _widened(rows, cells)
            inside = whole @ span
            left = np.concatenate([whole - inside @ span.mT, inside @ whitener], -1)
            mean = rows.mean + (inside @ (whitener @ centre))[..., 0]
            inner = squares(left) - squares(rows.excess)
            mean = self._tempered(mean, inner.clip(0) + rows.noise, query, rates)
            return rows, mean, left * np.sqrt(scale)[:, None, None], rows.noise * scale[:, None]

        def moments(query: Placed) -> tuple[Targets, Targets]:
            rows, mean, left, noise = latent(query)
            variance = squares(left)
            target_mean, total, _ = self._moments(mean, variance + noise)
            if rows.excess.size and self.family != "yes/no":
                # Doubt about a row outside the data must not lift its mean.
                inside = np.maximum(variance - squares(rows.excess), 0) + noise
                target_mean = self._moments(mean, inside)[0]
            return target_mean, total

        def joint(query: Placed) -> tuple[Targets, np.ndarray, Targets]:
            _, mean, left, noise = latent(query)
            _, total, slope = self._moments(mean, squares(left) + noise)
            left = left * slope[..., None]
            return moments(query)[0], left @ left.mT, np.maximum(total - squares(left), 0)

        return Adapted(misfit, moments, joint)

    def _tempered(self, mean: Targets, variance: Targets, rows: Placed, rates: Targets) -> Targets:
        """Past the highest rate in training or in ``rates``, a count's mean grows only linearly.

        A log link would otherwise compound effects that were never seen together.
        """
        if self.prior.top is None:
            return mean
        top = rates.max(-1, initial=self.prior.top, keepdims=True)
        top = top + log_exposure(rows.nearest.plain, self.prior.exposure)
        over = np.maximum(np.log(POISSON.moments(mean, variance)[0]) - top, 0)
        return mean - over + np.log1p(over)

    def _moments(self, mean: Targets, variance: Targets) -> tuple[Targets, Targets, Targets]:
        if (family := FAMILIES.get(self.family)) is None:
            return *self.warp.moments(mean, variance), self.warp.slope(mean, variance)
        mean, variance, slope = family.moments(mean, variance)
        return *self.warp.moments(mean, variance), slope * self.warp.spread


def first_sites(family: str, y: Targets) -> Sites:
    """A normal target measures its latent value exactly."""
    if family in FAMILIES:
        return FAMILIES[family].first_sites(y)
    return Sites(y, np.full_like(y, np.inf))


def log_exposure(plain: Plain, column: int | None) -> Float[np.ndarray, "*rows"]:
    if column is None:
        return np.zeros(plain.shape[:-1])
    return np.log(np.maximum(plain[..., column], 1e-30))


def _widened(rows: RowPrior, cells: int) -> np.ndarray:
    """The features with the excess, which is zero where no row has any."""
    excess = rows.excess if rows.excess.size else np.zeros((*rows.mean.shape, cells))
    return np.concatenate([rows.features, excess], -1)
