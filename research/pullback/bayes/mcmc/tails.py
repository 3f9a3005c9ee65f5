"""The warning on a tail so heavy that no standard deviation of the draws can be trusted."""

import math

import numpy as np

from pullback.bayes.posterior.advice import REVIEWED_QUICKLY, suspects
from pullback.bayes.posterior.draws import Draws, Labels
from pullback.bayes.posterior.loo import psis
from pullback.bayes.posterior.method import Method

# A tail is heavy if its Pareto k is over this, and the farthest 1% of the draws make this share of
# the variance.
MAX_TAIL_K, FAR_SHARE, MIN_TAIL_DRAWS = 0.5, 0.5, 400


def on_tails(draws: Draws, labels: Labels, method: Method) -> list[str]:
    """Of the scalar whose variance rests most on a few draws, if its tail is too heavy for one.

    Above a Pareto k of 0.5, the draws reach ever further as they go on (Vehtari et al., arXiv
    1507.02646), and any number of them is likely to understate the standard deviation.
    """
    scalars, numbers = suspects(draws, labels, method)
    count = math.prod(method.shape)
    if not len(numbers) or count < MIN_TAIL_DRAWS:
        return []
    rows = scalars.take(numbers).reshape(len(numbers), count)
    with np.errstate(all="ignore"):
        squares = (rows - rows.mean(axis=1, keepdims=True)) ** 2
        far = np.partition(squares, -count // 100, axis=1)[:, -count // 100 :]
        shares = np.nan_to_num(far.sum(axis=1) / squares.sum(axis=1))
        worst = [i for i in np.argsort(-shares)[:REVIEWED_QUICKLY] if shares[i] > FAR_SHARE]
        worst = [i for i in worst if len(np.unique(rows[i])) > count / 10]  # else it is discrete
        if not worst:
            return []
        distances = np.abs(rows[worst] - np.median(rows[worst], axis=1, keepdims=True))
        k = _tail_shape(np.log(distances))
    if not (heavy := np.flatnonzero(np.isfinite(k) & (k > MAX_TAIL_K))).size:
        return []
    first, *others = scalars.labels(numbers[worst[i]] for i in heavy)
    also = f" So {'do' if others[1:] else 'does'} {', '.join(others)}." if others else ""
    return [
        f"{first} has a heavy tail that the draws have not covered: its Pareto k is "
        f"{k[heavy[0]]:.2f}, and 1% of the draws make {shares[worst[heavy[0]]]:.0%} of its "
        f"variance.{also} The sd and the mean may be far off. Report quantiles, or use a prior "
        "with a lighter tail."
    ]


def _tail_shape(logs: np.ndarray) -> np.ndarray:
    """The Pareto k of each row of logarithms, raised halfway to Hill's estimate if that is higher.

    The fit rests on the very farthest draws, which are those that a chain fails to reach. Hill's
    estimate does not, but alone it takes a skewed distribution for one with a heavy tail.
    """
    tail = np.sort(logs, axis=1)[:, -logs.shape[1] // 20 :]
    fitted, hill = psis.smoothed(logs)[1], np.mean(tail - tail[:, :1], axis=1)
    return np.asarray(np.maximum(fitted, (fitted + hill) / 2))
