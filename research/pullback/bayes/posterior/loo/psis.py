"""Pareto-smoothed importance sampling (Vehtari et al., arXiv 1507.02646), by arviz-stats."""

import math

import numpy as np
from scipy.special import logsumexp

MIN_DRAWS = 100
_NO_WEIGHT = -1e300  # stands for the log ratio of a draw that the target rules out


def smoothed(log_ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Normalised log weights and the Pareto k for each row of (rows, draws).

    Ratios that are level at the top have no tail to fit. They stay as they are, with k = 0.
    """
    from arviz_stats.base import array_stats

    top = log_ratios.max(axis=1, keepdims=True)
    log_ratios = np.maximum(log_ratios - top, _NO_WEIGHT)
    count = log_ratios.shape[1]
    at_top = np.sum(log_ratios >= -1e-12, axis=1)
    level = at_top >= int(min(count / 5, 3 * math.sqrt(count)))
    weights, k = np.empty(log_ratios.shape), np.zeros(len(log_ratios))
    if level.any():
        weights[level] = log_ratios[level] - logsumexp(log_ratios[level], axis=1, keepdims=True)
    if not level.all():
        with np.errstate(all="ignore"):
            # It takes a log likelihood, which is minus the log ratio.
            weights[~level], k[~level] = array_stats.psislw(-log_ratios[~level])
    return weights, np.where(np.isnan(k), np.inf, k)


def k_limit(draws: int) -> float:
    """The Pareto k above which so many draws give no reliable estimate."""
    return min(0.7, 1 - 1 / math.log10(draws))


def log_mean_exp(values: np.ndarray) -> np.ndarray:
    """Along the last axis."""
    top = np.nan_to_num(values.max(axis=-1))
    with np.errstate(divide="ignore"):
        return top + np.log(np.exp(values - top[..., None]).mean(axis=-1))
