"""Test statistics for predictive checks, by the type of the response.

Those of the residuals depend on the parameters too, so the data have a value for each draw
(Gelman, Meng and Stern 1996).
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pullback.bayes.posterior.checks.responses import Response

MAX_P, MIN_Z = 0.002, 3.0
BINS, MIN_BIN, MOST_CATEGORIES = 8, 5, 20

_TAILS = "Look at the worst rows, or use a family with heavier tails, such as Student's t."
_BOUNDS = "Use a family that keeps to the response's range, or transform the response."
_LEVEL = "Widen the priors, and check that the model has an intercept."
_OVER = (
    "The counts are overdispersed. Use a negative binomial or beta-binomial family, or give each "
    "row an effect of its own."
)
_UNDER = "The data vary less than the family allows. Use one with a free scale, or widen its prior."


@dataclass(frozen=True)
class Statistic:
    """With what to do if the data's value is too high or too low. None: that is no fault."""

    name: str
    observed: np.ndarray
    drawn: np.ndarray
    if_high: str | None
    if_low: str | None

    @functools.cached_property
    def p(self) -> float:
        """The share of drawn data sets with a higher value. Ties count half."""
        return float(np.mean(self.drawn > self.observed) + np.mean(self.drawn == self.observed) / 2)

    @property
    def advice(self) -> str | None:
        """None unless the data are both out in the tail and far from its middle."""
        gaps = (self.drawn - self.observed)[np.isfinite(self.drawn)]
        if min(self.p, 1 - self.p) > MAX_P or not len(gaps):
            return None
        # The spread on the data's side alone, which a long tail on the other does not widen.
        middle, near = np.quantile(gaps, [0.5, 0.84 if self.p < 0.5 else 0.16])
        if abs(middle) <= MIN_Z * abs(near - middle):
            return None
        return self.if_high if self.p < 0.5 else self.if_low


def _skewness(values: np.ndarray) -> np.ndarray:
    centred = values - values.mean(axis=1, keepdims=True)
    squares = centred * centred
    return np.nan_to_num((squares * centred).mean(axis=1) / squares.mean(axis=1) ** 1.5)


def of_values(response: Response) -> list[Statistic]:
    found = []

    def add(name: str, f: Callable[[np.ndarray], np.ndarray], high: str, low: str) -> None:
        with np.errstate(all="ignore"):
            found.append(Statistic(name, f(response.data[None]), f(response.drawn), high, low))

    if response.kind in ("binary", "categorical"):
        most = int(max(response.data.max(), response.drawn.max()))
        for k in [1] if response.kind == "binary" else range(min(most + 1, MOST_CATEGORIES)):
            add(f"share of {k}", lambda y, k=k: np.mean(y == k, axis=1), _LEVEL, _LEVEL)  # type: ignore[misc]
        return found
    add("mean", lambda y: y.mean(axis=1), _LEVEL, _LEVEL)
    if len(response.data) < 3:
        return found
    wider = _OVER if response.kind == "count" else "Widen the priors of the scales."
    narrower = _UNDER if response.kind == "count" else _BOUNDS
    add("sd", lambda y: y.std(axis=1), wider, narrower)
    if response.kind == "count":
        zeros = "Use a negative binomial, zero-inflated or hurdle family."
        add("share of zeros", lambda y: np.mean(y == 0, axis=1), zeros, "Use a hurdle family.")
        add("maximum", lambda y: y.max(axis=1), wider, _BOUNDS)
    else:
        skewed = "Transform the response, or use a skewed family such as the lognormal."
        add("skewness", _skewness, skewed, skewed)
        add("minimum", lambda y: y.min(axis=1), _BOUNDS, _TAILS)
        add("maximum", lambda y: y.max(axis=1), _TAILS, _BOUNDS)
    return found


def of_prior(response: Response) -> list[Statistic]:
    """Weak priors always spread data wider than they are, so that is no fault."""
    advice = "Widen or move the priors, and check the data's units."
    if response.kind in ("binary", "categorical"):
        return [replace(each, if_high=advice, if_low=advice) for each in of_values(response)]
    both = response.data[None], response.drawn
    with np.errstate(all="ignore"):
        medians, sds = ([f(values, axis=1) for values in both] for f in (np.median, np.std))
    return [
        Statistic("median", medians[0], medians[1], advice, advice),
        Statistic("sd", sds[0], sds[1], advice, None),
    ]


def of_residuals(response: Response) -> list[Statistic]:
    if response.kind == "categorical" or len(response.data) < 3:
        return []
    both = [response.residuals(values) for values in (response.data[None], response.drawn)]
    found = []

    def add(name: str, f: Callable[[np.ndarray], np.ndarray], high: str, low: str | None) -> None:
        found.append(Statistic(name, f(both[0]), f(both[1]), high, low))

    if response.kind != "binary":
        add("largest residual", lambda r: np.abs(r).max(axis=1), _TAILS, None)
    if response.means is None:
        return found
    if response.kind == "count":
        add("dispersion", lambda r: np.mean(r * r, axis=1), _OVER, _UNDER)
    if len(response.data) < BINS * MIN_BIN:
        return found
    # Bins follow each draw's own means: residuals do trend with the posterior's, by shrinkage.
    edges = np.unique(np.quantile(response.means[:10], np.arange(1, BINS) / BINS))
    cells = edges.searchsorted(response.means) + BINS * np.arange(len(response.means))[:, None]
    sizes = np.maximum(_totals(cells, None), 1)
    trend = (
        "The mean is misshapen. Add a spline, an interaction or a predictor, or change the link."
    )
    add("residual trend", lambda r: np.sum(_totals(cells, r) ** 2 / sizes, axis=1), trend, None)
    if response.kind == "continuous":
        ranks = (cells % BINS).astype(float)
        ranks -= ranks.mean(axis=1, keepdims=True)
        uneven = "The spread changes with the mean. Transform the response, or model the scale."
        add("spread trend", lambda r: np.mean(np.abs(r) * ranks, axis=1), uneven, uneven)
    return found


def _totals(cells: np.ndarray, values: np.ndarray | None) -> np.ndarray:
    weights = None if values is None else values.ravel()
    return np.bincount(cells.ravel(), weights, BINS * len(cells)).reshape(-1, BINS)
