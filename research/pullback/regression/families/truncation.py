"""The mean and the draws of a family between bounds, however little of its mass lies there."""

from typing import Any

import jax
import numpy as np

from pullback.regression.families.family import Family, Values
from pullback.regression.families.tails import mass_between

LEAST_MASS = 1e-250  # Below it, probabilities are about to underflow.


class Truncated:
    """A family given that lower < Y <= upper. `bounds` has those two on its last axis."""

    def __init__(self, family: Family, p: Values, bounds: np.ndarray) -> None:
        from scipy import stats

        assert family.cdf
        self._family, self._cdf, self._stats, self._p = family, family.cdf, stats, p
        self._lower, self._upper = np.moveaxis(bounds, -1, 0)
        self._whole = family.cdf.in_scipy(stats, p)
        self._mass = mass_between(self._whole, self._lower, self._upper)

    def mean(self) -> np.ndarray:
        part = self._cdf.partial_mean(self._stats, self._p, self._lower, self._upper)
        mean = part / np.maximum(self._mass, LEAST_MASS)
        if (far := self._mass < LEAST_MASS).any():
            mean[far] = self._tail(far).mean()
        return mean

    def draw(self, rng: np.random.Generator, size: tuple[int, ...]) -> np.ndarray:
        # Plain draws are much quicker than quantiles, and most of them are usually in bounds.
        values, shares = np.array(self._family.draw(rng, size, self._p), float), rng.random(size)
        far = np.broadcast_to(self._mass < LEAST_MASS, size)
        again = ~((values > self._lower) & (values <= self._upper) | far)
        own, (lower, mass) = self._at(again, self._lower, self._mass)
        above, share = own.sf(lower), shares[again] * mass
        values[again] = np.where(
            above < 0.5, own.isf(above - share), own.ppf(own.cdf(lower) + share)
        )
        if far.any():
            values[far] = self._tail(far).quantile(shares[far])
        return np.clip(values, self._lower + self._family.domain.discrete, self._upper)

    def _at(self, cells: np.ndarray, *arrays: np.ndarray) -> tuple[Any, list[np.ndarray]]:
        """SciPy's distribution and the `arrays`, at the `cells` that are true."""
        p, picked = jax.tree.map(
            lambda v: np.broadcast_to(v, cells.shape)[cells], (self._p, list(arrays))
        )
        return self._cdf.in_scipy(self._stats, p), picked

    def _tail(self, cells: np.ndarray) -> "_FarTail":
        domain = self._family.domain
        own, (lower, upper) = self._at(cells, self._lower, self._upper)
        ends = np.maximum(lower, domain.bounds[0]), np.minimum(upper, domain.bounds[1])
        return _FarTail(own, *ends, domain.discrete)


class _FarTail:
    """So far out, the density falls about exponentially from the bound that is nearer its bulk.

    The rate is its mean slope over four times the mean excess, which makes a Gaussian's mean right
    to the second order. For counts, the whole part of that excess is geometric.
    """

    def __init__(self, whole: Any, lower: np.ndarray, upper: np.ndarray, discrete: bool) -> None:
        above = whole.sf(lower) < 0.5
        self._discrete, self._sign = discrete, np.where(above, 1, -1)
        self._start, self._width = np.where(above, lower + discrete, upper), upper - lower
        log_density = whole.logpmf if discrete else whole.logpdf
        step = 1e-7 * (np.abs(self._start) + np.abs(whole.mean() - self._start))
        with np.errstate(all="ignore"):
            for _ in range(3):
                step = np.ones_like(step) if discrete else np.minimum(step, self._width / 2)
                fall = log_density(self._start) - log_density(self._start + self._sign * step)
                self._rate = np.where(fall > 0, fall / step, np.inf)
                step = 4 / self._rate

    def mean(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            excess = 1 / np.expm1(self._rate) if self._discrete else 1 / self._rate
            cut = np.nan_to_num(self._width / np.expm1(self._rate * self._width))
        return self._start + self._sign * (excess - cut)

    def quantile(self, share: np.ndarray) -> np.ndarray:
        """Counted from the nearer bound."""
        excess = -np.log1p(share * np.expm1(-self._rate * self._width)) / self._rate
        return self._start + self._sign * (np.floor(excess) if self._discrete else excess)
