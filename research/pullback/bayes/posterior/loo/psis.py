"""Pareto-smoothed importance sampling (Vehtari et al., arXiv 1507.02646), for many rows at once."""

import math
from typing import NamedTuple

import numpy as np

from pullback.bayes.posterior.loo.log_sums import log_products, log_sum_exp

MIN_DRAWS = 100
_INFLUENTIAL_P, _INFLUENTIAL_K = 0.5, 0.5
_NO_WEIGHT = -1e300  # stands for the log ratio of a draw that the target rules out
_LEVEL = 1e-12  # log ratios that differ by less are equal
_PRIOR_K, _PRIOR_DRAWS = 0.5, 10  # k is shrunk towards this, with the weight of so many draws


class LeftOut(NamedTuple):
    """For each row: its log predictive density without it and with it, and its Pareto k."""

    elpd: np.ndarray
    in_sample: np.ndarray
    k: np.ndarray


def smoothed(log_ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Normalised log weights and the Pareto k for each row of (rows, draws).

    Ratios that are level at the top have no tail to fit. They stay as they are, with k = 0.
    """
    weights = np.maximum(log_ratios - log_ratios.max(axis=1, keepdims=True), _NO_WEIGHT)
    rows, first = np.arange(len(weights))[:, None], -_tail_size(weights.shape[1]) - 1
    largest = np.argpartition(weights, first, axis=1)[:, first:]
    largest = largest[rows, np.argsort(weights[rows, largest], axis=1)]
    weights[rows, largest[:, 1:]], k = _smoothed_tail(weights[rows, largest])
    weights -= log_sum_exp(weights)[:, None]
    return weights, k


def left_out(terms: np.ndarray, log_weights: np.ndarray) -> LeftOut:
    """From a finite log likelihood of (rows, draws), each of whose rows may be reordered.

    The draws have `log_weights` towards the posterior.
    """
    in_sample = log_mean(terms, log_weights)
    if log_weights.any():
        weights, k = smoothed(log_weights - terms)
        return LeftOut(log_sum_exp(weights + terms), in_sample, k)
    # Outside the tail a ratio times its likelihood is 1, so no draw has to be found again.
    size = _tail_size(terms.shape[1])
    terms.partition(size, axis=1)
    ratios = np.sort(-terms[:, : size + 1], axis=1)
    top = ratios[:, -1].copy()
    ratios -= top[:, None]
    tail, k = _smoothed_tail(ratios)
    above = np.logaddexp(math.log(terms.shape[1] - size), log_sum_exp(tail - ratios[:, 1:]))
    below = np.logaddexp(log_sum_exp(terms[:, size:], negate=True), top + log_sum_exp(tail))
    return LeftOut(above - below, in_sample, k)


def log_mean(terms: np.ndarray, log_weights: np.ndarray) -> np.ndarray:
    """The logarithm of the weighted mean of exp(terms), for each row of (rows, draws)."""
    weighted = terms + log_weights if log_weights.any() else terms
    return log_sum_exp(weighted) - log_sum_exp(log_weights[None])


def k_limit(draws: int) -> float:
    """The Pareto k above which so many draws give no reliable estimate."""
    return min(0.7, 1 - 1 / math.log10(draws))


def row_limits(limit: float, p: np.ndarray) -> np.ndarray:
    """The `limit` of k for rows that add `p` to the effective parameters.

    The k of a row of high leverage is often underestimated, and its elpd is then too high by units.
    So such a row needs weights of finite variance.
    """
    return np.where(p > _INFLUENTIAL_P, min(_INFLUENTIAL_K, limit), limit)


def _tail_size(draws: int) -> int:
    return int(min(draws / 5, 3 * math.sqrt(draws)))


def _smoothed_tail(ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Ascending log ratios up to 0, less the first, as quantiles of their fitted tail; and k."""
    tail, ratios = ordered[:, 1:], np.exp(ordered)
    cutoff, size = ratios[:, :1], tail.shape[1]
    with np.errstate(all="ignore"):
        k, scale = _fit_pareto(ratios[:, 1:] - cutoff)
        surprise = -np.log1p(-(np.arange(size) + 0.5) / size)
        quantiles = np.log(cutoff + (scale / k)[:, None] * np.expm1(k[:, None] * surprise))
    level = tail[:, 0] >= -_LEVEL
    fitted = ~level & np.isfinite(k) & (scale > 0)
    tail = np.where(fitted[:, None], np.minimum(quantiles, 0), tail)
    return tail, np.where(fitted, k, np.where(level, 0, np.inf))


def _fit_pareto(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The generalised Pareto shape and scale of ascending rows, by Zhang and Stephens (2009).

    Their estimate of b = -shape / scale is a mean over a grid, weighted by the profile likelihood.
    """
    size = x.shape[1]
    points = 30 + int(math.sqrt(size))
    steps = 1 - np.sqrt(points / (np.arange(points) + 0.5))
    grid = 1 / x[:, -1:] + steps / (3 * x[:, int(size / 4 + 0.5) - 1, None])
    shapes = log_products(grid, x) / size
    profile = size * (np.log(-grid / shapes) - shapes - 1)
    b = np.sum(grid * np.exp(profile - log_sum_exp(profile)[:, None]), axis=1)
    shape = np.log1p(-b[:, None] * x).mean(axis=1)
    return (size * shape + _PRIOR_DRAWS * _PRIOR_K) / (size + _PRIOR_DRAWS), -shape / b
