"""Statistics of the residuals: their size, and their patterns along predictors, groups and rows.

A residual depends on the parameters, so the data have a value for each draw, as each replicate has
(Gelman, Meng and Stern 1996). Both are measured alike, so no statistic needs a known distribution.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from pullback.bayes.model.outputs import chunks
from pullback.bayes.posterior.checks.replicates import FEWEST_VALUES
from pullback.bayes.posterior.checks.responses import Response
from pullback.bayes.posterior.checks.statistics import OVER, TAILS, UNDER, Measured, Test, average

BINS, MIN_BIN = 8, 5
MOST_PREDICTORS, MOST_PAIRED, MOST_SERIES, MOST_INDICATORS = 40, 5, 2, 6
CLIP = 3.0  # patterns are sought in clipped residuals, so that no outlier makes or hides one
_TRIMMED_MEAN = 0.657  # of the smallest 90% of a standard normal's absolute values
_LEAST_VARIANCE = 0.25  # of a bin's total, which is nearly zero where events are rare

LARGEST, TREND = "largest residual", "residual trend"
_MISSHAPEN = (
    "The mean is misshapen. Add a spline, an interaction or a predictor, or change the link."
)
_UNEVEN = "The spread changes with the mean. Transform the response, or model the scale."
_DEPENDENT = (
    "Neighbouring rows are not independent. Model what orders them: a trend in time, a group, or "
    "autoregressive errors, of a higher order if the model has them."
)

Codes = dict[tuple[str, ...], np.ndarray]
"""Each value's bin, by the predictors that make the bins."""


class Scaling(NamedTuple):
    """For each value, from some replicates: what standardises it, and its clipped moments."""

    centre: np.ndarray
    scale: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    size: np.ndarray

    @classmethod
    def of(cls, pilot: np.ndarray, discrete: bool) -> "Scaling":
        """From (values, draws). The scale holds whatever the tails, and a rare event's is not 0."""
        found, count = np.empty((len(cls._fields), len(pilot))), pilot.shape[1]
        for span in chunks(len(pilot), 16 * count):
            own = np.sort(pilot[span], axis=1)
            own -= (centre := own[:, count // 2].copy())[:, None]
            sizes = np.sort(np.abs(own), axis=1)
            scale = sizes[:, : round(0.9 * count)].mean(axis=1) / _TRIMMED_MEAN
            scale = np.where(scale > 0, scale, sizes.mean(axis=1))
            scale = np.maximum(scale, 0.5 if discrete else 1e-30)
            own = np.clip(own / scale[:, None], -CLIP, CLIP)
            own -= (mean := own.mean(axis=1))[:, None]
            found[:, span] = centre, scale, mean, (own * own).mean(1), np.abs(own).mean(1)
        return cls(*np.nan_to_num(found))

    def standardised(self, values: np.ndarray) -> np.ndarray:
        return np.asarray((values - self.centre) / self.scale)

    def clipped(self, residuals: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        """With an average of zero in each data set."""
        own = np.clip(residuals, -CLIP, CLIP) - self.mean
        return np.asarray(own - average(own, weights)[:, None])


class Bins:
    """Several ways to divide the values into bins, each of which is `along` some predictors."""

    def __init__(self, codes: Codes, weights: np.ndarray) -> None:
        self.along, sizes = list(codes), [int(own.max()) + 1 for own in codes.values()]
        self._sizes, self._starts = np.array(sizes), np.cumsum([0, *sizes[:-1]])
        cells = np.column_stack(list(codes.values())).astype(np.int32)
        cells += self._starts
        ends = np.arange(0, cells.size + 1, len(sizes))
        entries = np.repeat(weights, len(sizes)), cells.ravel(), ends
        self._sums, self._weights = sparse.csc_array(entries, (sum(sizes), len(weights))), weights

    def variances(self, each: np.ndarray) -> np.ndarray:
        """Of the bins' totals, from the variance of each value."""
        return np.asarray(self._sums @ (self._weights * each) + _LEAST_VARIANCE)

    def scatter(self, values: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """The mean square of the bins' standardised totals, as (ways, draws)."""
        squares = (self._sums @ values.T) ** 2 / variances[:, None]
        return np.asarray(np.add.reduceat(squares, self._starts) / self._sizes[:, None])


class Residuals:
    """Of one response, less its means if it `has_means`, and else less each value's median.

    `pilot` holds some replicates as (values, draws), less their means or else less the data.
    `unjudged` lists the patterns that cannot be sought. Rows that are known to be sorted by the
    response, or are found to be, have no order to examine.
    """

    def __init__(
        self, response: Response, pilot: np.ndarray, has_means: bool, is_sorted: bool
    ) -> None:
        self.is_sorted = is_sorted
        self.response, self.has_means, self.unjudged = response, has_means, list[str]()
        data, weights, discrete = response.data, response.weights, response.kind != "continuous"
        self.scaling = Scaling.of(pilot, discrete)
        self._indicators: dict[float, Scaling] = {}
        if response.kind == "categorical":
            for code in pd.Series(data).value_counts().index[:MOST_INDICATORS]:
                chosen = pilot == (code - data)[:, None].astype(pilot.dtype)
                self._indicators[code] = Scaling.of(chosen.astype(np.float32), True)
        self._reach = None if weights is None else np.sqrt(np.minimum(weights, 1))
        self._weights = np.ones(len(data)) if weights is None else weights
        self.codes = self._codes() if len(data) >= FEWEST_VALUES else {}
        self._series = self._orders() if len(data) >= FEWEST_VALUES else {}
        single: Codes = {along: codes for along, codes in self.codes.items() if len(along) == 1}
        ways = [Bins(self.codes, self._weights), *self._slopes(single)] if self.codes else []
        scalings = (self.scaling, *self._indicators.values())
        self._trends = [(bins, [bins.variances(s.variance) for s in scalings]) for bins in ways]
        self._spread_bins = None
        if single and response.kind in ("count", "continuous"):
            self._spread_bins = Bins(single, self._weights)
            variance = np.maximum(self.scaling.variance - self.scaling.size**2, 0)
            self._spread_variances = self._spread_bins.variances(variance)

    def of(self, values: np.ndarray, means: np.ndarray | None) -> np.ndarray:
        """Standardised, as (draws, values)."""
        return self.scaling.standardised(values - (means if self.has_means else self.response.data))

    def sizes(self, residuals: np.ndarray) -> np.ndarray:
        """By which outliers are judged. A row of little weight may be a rare one, sought out."""
        return np.abs(residuals if self._reach is None else residuals * self._reach)

    def by_mean(self, means: np.ndarray | None) -> np.ndarray | None:
        """Bins by each draw's own means: residuals do trend with the posterior's, by shrinkage."""
        if means is None or not self.has_means or means.shape[1] < BINS * MIN_BIN:
            return None
        edges = np.quantile(means[:, :: 1 + means.shape[1] // 1000], np.arange(1, BINS) / BINS, 1)
        cells = np.zeros(means.shape, np.uint8)
        for edge in edges:
            cells += means > edge[:, None]
        return cells + BINS * np.arange(len(means))[:, None]

    def measured(
        self, values: np.ndarray, residuals: np.ndarray, cells: np.ndarray | None
    ) -> Measured:
        """The statistics of data sets with these `residuals`, and with the `cells` of `by_mean`."""
        kind, weights, found = self.response.kind, self.response.weights, Measured()
        if residuals.shape[1] < 3:
            return found
        if kind in ("count", "continuous"):
            advice = OVER if kind == "count" else TAILS
            found[Test(LARGEST, advice)] = self.sizes(residuals).max(axis=1)
        if kind == "count" and self.has_means:
            found[Test("dispersion", OVER, UNDER)] = average(residuals * residuals, weights)
        clipped = [self.scaling.clipped(residuals, weights)]
        clipped += [
            s.clipped(s.standardised(values == k), weights) for k, s in self._indicators.items()
        ]
        spread = None
        if kind in ("count", "continuous"):
            spread = np.abs(clipped[0]) - self.scaling.size
            spread -= average(spread, weights)[:, None]
        if cells is not None:
            found |= self._with_the_mean(
                clipped[0], spread if kind == "continuous" else None, cells
            )
        # Where weights depend on the response, only the weighted residuals have a mean of zero.
        weighted = clipped if weights is None else [own * weights for own in clipped]
        for test, order in self._series.items():
            each = [own if order is None else own[:, order] for own in weighted]
            products = sum(np.einsum("ij,ij->i", own[:, 1:], own[:, :-1]) for own in each)
            found[test] = np.nan_to_num(products / sum(np.einsum("ij,ij->i", c, c) for c in each))
        for bins, variances in self._trends:
            scatter = np.mean(list(map(bins.scatter, clipped, variances)), axis=0)
            found |= zip(map(self._trend, bins.along), np.sqrt(scatter), strict=True)
        if self._spread_bins and spread is not None:
            scatter = self._spread_bins.scatter(spread, self._spread_variances)
            found |= zip(map(_spread, self._spread_bins.along), np.sqrt(scatter), strict=True)
        return found

    def _with_the_mean(
        self, clipped: np.ndarray, spread: np.ndarray | None, cells: np.ndarray
    ) -> Measured:
        def totals(values: np.ndarray) -> np.ndarray:
            weighted = np.broadcast_to(values * self._weights, cells.shape).ravel()
            sums = np.bincount(cells.ravel(), weighted, BINS * len(cells)).reshape(-1, BINS)
            return sums.round(8)  # Equal means make one bin, whose total is only rounding error.

        variances = totals(self.scaling.variance * self._weights) + _LEAST_VARIANCE
        found = {Test(TREND, _MISSHAPEN): np.sqrt(np.mean(totals(clipped) ** 2 / variances, 1))}
        if spread is not None:
            slope = totals(spread) @ np.linspace(-1, 1, BINS) / cells.shape[1]
            found[Test("spread trend", _UNEVEN, _UNEVEN)] = slope
        return found

    def _trend(self, along: tuple[str, ...]) -> Test:
        name = " and ".join(along)
        if along[1:]:
            advice = f"{name} interact. Add their interaction, or let a slope vary by group."
        elif self.response.predictors[name].dtype == "category":
            advice = (
                f"The levels of {name} differ in a way that the model misses. Give each an effect."
            )
        else:
            advice = f"The effect of {name} is misshapen. Add a spline, or transform it."
        return Test(f"{TREND} with {name}", advice, None, along)

    def _codes(self) -> Codes:
        """Bins of each predictor, and coarser ones of each pair of the first few."""
        count, predictors = len(self.response.data), self.response.predictors
        bins = int(np.clip(count // (2 * MIN_BIN), 3, BINS))
        if len(predictors) > MOST_PREDICTORS:
            self.unjudged.append(f"residuals against more than {MOST_PREDICTORS} predictors")
        found: Codes = {
            (n,): _binned(v, bins) for n, v in itertools.islice(predictors.items(), MOST_PREDICTORS)
        }
        found = {along: codes for along, codes in found.items() if 0 < codes.max() < count / 2}
        first = list(found)[:MOST_PAIRED]
        coarse = {(along, k): _binned(predictors[along[0]], k) for along in first for k in (2, 3)}
        for one, other in itertools.combinations(first, 2):
            bins = 3 if max(found[one].max(), found[other].max()) < BINS else 2
            codes = pd.factorize(coarse[one, bins] * count + coarse[other, bins])[0]
            if max(coarse[one, bins].max(), coarse[other, bins].max()) < codes.max() < count / 3:
                found[one + other] = codes
        return found

    def _slopes(self, single: Codes) -> Iterator[Bins]:
        """Each number's slopes within the levels of each large group, in place of the pair's bins.

        Those would hold too few values each, and mostly show the levels' own means.
        """
        first = [name for (name,) in single][:MOST_PAIRED]
        columns, weights = self.response.predictors, self._weights
        for group, name in itertools.permutations(first, 2):
            if (codes := single[group,]).max() < BINS or columns[name].dtype == "category":
                continue
            x = _binned(columns[name], BINS)
            x = x - (np.bincount(codes, weights * x) / np.bincount(codes, weights))[codes]
            if x.std() > 0.5:
                yield Bins({tuple(sorted((group, name), key=first.index)): codes}, weights * x)

    def _orders(self) -> dict[Test, np.ndarray | None]:
        """The rows' own order, and that within each of the first groups that it interleaves."""
        response, count = self.response, len(self.response.data)
        if response.kind != "continuous" and response.weights is not None:
            counted = response.weights / response.weights.min()
            if np.allclose(counted, np.round(counted)):
                return {}  # These may be counts, whose rows have no order.
        if response.units is not None or self.is_sorted:
            return {}
        single = {along[0]: codes for along, codes in self.codes.items() if not along[1:]}
        changes = {name: codes[1:] != codes[:-1] for name, codes in single.items()}
        runs = [own for own in changes.values() if own.sum() <= count / 3]
        steps = np.diff(response.data)[~np.any([np.zeros(count - 1, bool), *runs], axis=0)]
        if np.ptp(response.data) and not (np.any(steps > 0) and np.any(steps < 0)):
            self.is_sorted = True
            self.unjudged.append(f"autocorrelation, as the rows are sorted by {response.name}")
            return {}
        # Without means, the posterior's own uncertainty correlates the replicates' residuals.
        if_low = _DEPENDENT if self.has_means else None
        orders: dict[Test, np.ndarray | None] = {Test("autocorrelation", _DEPENDENT, if_low): None}
        groups = [n for n in single if response.predictors[n].dtype == "category"]
        for name in [n for n in groups if changes[n].sum() > count / 2][:MOST_SERIES]:
            test = Test(f"autocorrelation within {name}", _DEPENDENT, None, (name,))
            orders[test] = np.argsort(single[name], kind="stable")
        return orders


def _spread(along: tuple[str, ...]) -> Test:
    (name,) = along
    advice = f"The spread changes with {name}. Let the family's scale or shape depend on it."
    return Test(f"spread trend with {name}", advice, None, along)


def _binned(values: pd.Series, bins: int) -> np.ndarray:
    """Codes from 0: one for each level of a group, or for equal shares of a number's values."""
    if values.dtype == "category":
        return np.asarray(pd.factorize(values, sort=True, use_na_sentinel=False)[0])
    numbers = np.nan_to_num(values.to_numpy(float))
    edges = np.unique(numbers)
    if len(edges) > bins:
        edges = np.quantile(numbers, np.arange(1, bins) / bins, method="lower")
    codes = edges.searchsorted(numbers)
    return np.asarray(np.cumsum(np.bincount(codes) > 0)[codes] - 1)
