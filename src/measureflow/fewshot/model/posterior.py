"""What a network and the mixed model have in common: from a prior and a context to answers."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from measureflow.fewshot.model.domain import Placed
from measureflow.fewshot.model.families import Family, Sites
from measureflow.fewshot.model.prior import Prior, RowPrior
from measureflow.fewshot.model.readouts import Bayes, Readout, Targets, squares
from measureflow.fewshot.model.warp import Moments, Warp

SWEEPS = 10  # always as many, so that no task's answer depends on its batch mates
_NUDGE = 0.01
_ABSENT = 1e30  # the noise of a row that only pads a short task


class Adapted(NamedTuple):
    """A member that has seen the contexts of a batch of tasks. It answers in the target's units."""

    misfit: Float[np.ndarray, " tasks"]
    moments: Callable[[Placed], tuple[Targets, Targets]]  # the mean, and the variance with noise
    joint: Callable[[Placed], tuple[Targets, Float[np.ndarray, "tasks rows rows"], Targets]]


class Conditional(abc.ABC):
    """With no ``family``, the warped target is normal. With one, ``warp`` only restores units."""

    prior: Prior
    warp: Warp
    family: Family | None

    @property
    def readout(self) -> Readout:
        return Bayes()

    @abc.abstractmethod
    def features(self, placed: Placed) -> Float[np.ndarray, "rows features"]:
        """Those along which tasks differ most."""

    def doubt(self, placed: Placed) -> Float[np.ndarray, "rows features"]:
        """``Effects.doubt``, for the population's mean target."""
        rows, effects = self._described(placed), self.prior.effects
        assert effects is not None, "only an ensemble with a shared_freedom asks"
        variance = squares(rows.features) + rows.amplitude**2
        mean = self._tempered(rows.mean, variance, placed, np.zeros(0))
        usual, wider = (self._moments(mean, k * variance, k * rows.noise) for k in (1, 1 + _NUDGE))
        # On a curved scale the variance moves the mean too, and is known from no more tasks than
        # the latent mean is. For a logarithm this is Cox's interval for a log-normal mean.
        by_variance = (wider.mean - usual.mean) / _NUDGE * np.sqrt(2 / (variance + rows.noise))
        shift, features = np.hsplit(placed.doubt(effects, rows), [1])
        reach = np.hypot(usual.slope, by_variance)
        return np.hstack([shift * usual.slope[:, None], features * reach[:, None]])

    def measured(
        self, rows: RowPrior, y: Targets, present: Bool[np.ndarray, "tasks rows"] | bool = True
    ) -> tuple[Targets, Targets]:
        """Normal measurements of these rows' latent values, and their noise."""
        z, noise = self.warp.forward(y), np.where(present, rows.noise, _ABSENT)
        if self.family is None or not z.size:
            return z, noise
        sites = self.family.first_sites(z)
        for _ in range(SWEEPS):
            known = rows._replace(noise=noise + 1 / sites.precision)
            posterior = Bayes().condition(self.prior, known, sites.value - rows.mean)
            shift, variance, _ = posterior.update(rows, False)
            seen = Sites(sites.value, 1 / known.noise)
            sites = self.family.refined(sites, z, *seen.cavity(rows.mean + shift, variance))
        return sites.value, noise + 1 / sites.precision

    def adapt(self, context: Placed, y: Targets) -> Adapted:
        """Condition tasks that have equally many context rows, possibly none."""
        known, family = self._described(context), self.family
        z, noise = self.measured(known, y)
        misfit, update = self.readout.condition(
            self.prior, known._replace(noise=noise), z - known.mean
        )
        rates = y
        if family:
            rates = np.log1p(self.warp.forward(y).clip(0)) - family.offset(context.nearest.plain)

        def answer(query: Placed, joint: bool) -> tuple[Moments, np.ndarray]:
            rows = self._described(query)
            shift, spread, noise = update(rows, joint)
            variance = _diagonal(spread) if joint else spread
            # Doubt about a row outside the data must not lift its mean.
            inside = np.maximum(variance - squares(rows.excess), 0)
            latent = self._tempered(rows.mean + shift, inside, query, rates)
            found = self._moments(latent, variance, noise)
            if rows.excess.size and (family is None or family.is_count):
                found = found._replace(mean=self._moments(latent, inside, noise).mean)
            return found, spread

        def moments(query: Placed) -> tuple[Targets, Targets]:
            found = answer(query, False)[0]
            return found.mean, found.signal + found.noise

        def joint(query: Placed) -> tuple[Targets, np.ndarray, Targets]:
            found, covariance = answer(query, True)
            scale = np.sqrt(found.signal / (_diagonal(covariance) + 1e-300))
            return found.mean, covariance * scale[..., None] * scale[:, None], found.noise

        return Adapted(misfit, moments, joint)

    def _described(self, placed: Placed) -> RowPrior:
        rows = placed.described_by(self.prior)
        if self.family is None:
            return rows
        return rows._replace(mean=rows.mean + self.family.offset(placed.nearest.plain))

    def _tempered(self, mean: Targets, variance: Targets, rows: Placed, rates: Targets) -> Targets:
        """Past the highest rate in training or in ``rates``, a count's mean grows only linearly.

        A log link would otherwise compound effects that were never seen together.
        """
        if (family := self.family) is None or family.top is None:
            return mean
        top = rates.max(-1, initial=family.top, keepdims=True) + family.offset(rows.nearest.plain)
        over = np.maximum(np.log(family.moments(mean, variance).mean) - top, 0)
        return mean - over + np.log1p(over)

    def _moments(self, mean: Targets, variance: Targets, noise: Targets) -> Moments:
        """A family brings its own noise."""
        if self.family:
            mean, signal, noise, slope = self.family.moments(mean, variance)
            unit = self.warp.spread
            return Moments(mean * unit, signal * unit**2, noise * unit**2, slope * unit)
        both = variance + noise
        (centre, total), slope = self.warp.moments(mean, both), self.warp.slope(mean, both)
        return Moments(centre, total * variance / both, total * noise / both, slope)


def _diagonal(covariance: Float[np.ndarray, "tasks rows rows"]) -> Targets:
    return np.einsum("tii->ti", covariance).clip(0)
