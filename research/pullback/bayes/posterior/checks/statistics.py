"""Test statistics for predictive checks, and when the data's value is beyond the replicates'."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from pullback.bayes.posterior.checks.responses import Response

MAX_P = 0.002
FALSE_ALARMS = 0.02  # shared among the tails of all the statistics
MOST_CATEGORIES = 20

TAILS = "Look at the worst rows, or use a family with heavier tails, such as Student's t."
OVER = (
    "The counts are overdispersed. Use a negative binomial or beta-binomial family, or give each "
    "row an effect of its own."
)
UNDER = "The data vary less than the family allows. Use one with a free scale, or widen its prior."
_BOUNDS = "Use a family that keeps to the response's range, or transform the response."
_LEVEL = "Widen the priors, and check that the model has an intercept."
_ZEROS = "Use a negative binomial, zero-inflated or hurdle family."
_SKEWED = "Transform the response, or use a skewed family such as the lognormal."
_PRIORS = "Widen or move the priors, and check the data's units."


class Test(NamedTuple):
    """A statistic's name, and what to do if it is too high or too low. None: that is no fault.

    It is computed `along` some predictors or groups, or from the response as a whole.
    """

    name: str
    if_high: str | None
    if_low: str | None = None
    along: tuple[str, ...] = ()


Measured = dict[Test, np.ndarray]
"""A value for each data set."""


@dataclass(frozen=True)
class Statistic:
    """Its values for the data and the replicates at each draw, judged at a tail of this `level`."""

    test: Test
    observed: np.ndarray
    drawn: np.ndarray
    level: float = MAX_P

    @functools.cached_property
    def p(self) -> float:
        """The share of drawn data sets with a higher value. Ties count half."""
        higher, lower = np.mean(self.drawn > self.observed), np.mean(self.drawn < self.observed)
        return float(0.5 + (higher - lower) / 2)

    @functools.cached_property
    def z(self) -> float:
        """By the spread on the data's side alone, which a long tail on the other does not widen."""
        gaps = (self.drawn - self.observed)[np.isfinite(self.drawn) & np.isfinite(self.observed)]
        if not len(gaps):
            return 0.0
        middle, near = np.quantile(gaps, [0.5, 0.84 if self.p < 0.5 else 0.16])
        return float(abs(middle) / max(abs(near - middle), 1e-12 * abs(middle), 1e-300))

    @property
    def advice(self) -> str | None:
        """None unless the data are both out in the tail and far from its middle."""
        if min(self.p, 1 - self.p) > self.level or self.z <= -ndtri(self.level):
            return None
        return self.test.if_high if self.p < 0.5 else self.test.if_low


def judged(measured: list[list[tuple[Measured, Measured]]]) -> list[list[Statistic]]:
    """From each response's blocks of the data's values and the replicates'."""
    tests = [test for blocks in measured for test in blocks[0][1]]
    tails = sum((test.if_high is not None) + (test.if_low is not None) for test in tests)
    level = min(MAX_P, FALSE_ALARMS / max(tails, 1))

    def statistic(test: Test, blocks: list[tuple[Measured, Measured]]) -> Statistic:
        pairs = [np.broadcast_arrays(data[test], drawn[test]) for data, drawn in blocks]
        observed, drawn = np.concatenate(pairs, axis=1)
        return Statistic(test, observed, drawn, level)

    return [[statistic(test, blocks) for test in blocks[0][1]] for blocks in measured]


def average(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Of each row. The weights have a mean of 1."""
    return np.asarray((values if weights is None else values * weights).mean(axis=1))


def of_values(response: Response, y: np.ndarray) -> Measured:
    """Of data sets as (draws, values)."""
    weights, mean = response.weights, functools.partial(average, weights=response.weights)
    if response.kind in ("binary", "categorical"):
        return {Test(f"share of {k}", _LEVEL, _LEVEL): mean(y == k) for k in _categories(response)}
    found = {Test("mean", _LEVEL, _LEVEL): (centre := mean(y))}
    if y.shape[1] < 3:
        return found
    centred = y - centre[:, None]
    sd = np.sqrt(mean(squares := centred * centred))
    # A weighted row may stand for many observations, whose extremes are not those of one.
    if response.kind == "count":
        found[Test("sd", OVER, UNDER)] = sd
        found[Test("share of zeros", _ZEROS, "Use a hurdle family.")] = mean(y == 0)
        return found | ({Test("maximum", OVER, _BOUNDS): y.max(axis=1)} if weights is None else {})
    found[Test("sd", "Widen the priors of the scales.", _BOUNDS)] = sd
    found[Test("skewness", _SKEWED, _SKEWED)] = np.nan_to_num(mean(squares * centred) / sd**3)
    if weights is None:
        found[Test("minimum", _BOUNDS, TAILS)] = y.min(axis=1)
        found[Test("maximum", TAILS, _BOUNDS)] = y.max(axis=1)
    return found


def of_prior(response: Response, y: np.ndarray) -> Measured:
    """Of the response's `sample`. Weak priors spread data too wide, which is no fault."""
    if response.kind in ("binary", "categorical"):
        shares = {k: np.mean(y == k, axis=1) for k in _categories(response)}
        return {Test(f"share of {k}", _PRIORS, _PRIORS): share for k, share in shares.items()}
    return {
        Test("median", _PRIORS, _PRIORS): np.median(y, axis=1),
        Test("sd", _PRIORS): y.std(axis=1),
    }


def _categories(response: Response) -> range:
    if response.kind == "binary":
        return range(1, 2)
    return range(min(int(response.data.max()) + 1, MOST_CATEGORIES))
