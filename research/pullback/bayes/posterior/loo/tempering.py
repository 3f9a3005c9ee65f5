"""A held-out row's predictive density, where few draws of the refit come near the row.

That happens to a gross outlier, and to a row that pins latent variables which cannot be integrated
out. The density is then a product of stepping stones (Xie et al., Systematic Biology 60, 2011):
refits in which the row's likelihood has a rising power. The draws of both neighbours estimate each
step, by the optimal bridge (Meng and Wong, Statistica Sinica 6, 1996), which also gives its error.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from pullback.bayes.posterior.diagnostics import COLUMNS, describe
from pullback.bayes.posterior.fitted import Fitted
from pullback.bayes.posterior.loo.observations import Observations
from pullback.bayes.posterior.refit import refit, weighted

FEWEST_DRAWS = 10  # effective ones, below which a mean likelihood is not trusted
MOST_ERROR = 0.3  # the Monte Carlo error of a row's elpd
_MOST_STONES = 20  # for one row
_KEPT = 0.05  # the share of a stone's draws that stay effective on the way to the next
_STEPS = 0.8 ** np.arange(200)


def effective_draws(terms: np.ndarray) -> np.ndarray:
    """Of the mean likelihood, along the last axis of log likelihoods. NaN if they are all -inf."""
    with np.errstate(invalid="ignore"):
        weights = np.exp(terms - terms.max(axis=-1, keepdims=True))
        return np.asarray(weights.sum(axis=-1) ** 2 / np.square(weights).sum(axis=-1))


def tempered(
    observations: Observations, held: np.ndarray, row: int, first: Fitted, seeds: Iterator[int]
) -> tuple[float, float] | None:
    """The elpd of a `row` among the `held` ones, which `first` was fitted without, and its error.

    Each refit takes one of the `seeds`, and goes where the error is largest. None if there is none.
    """
    [(site, element)] = observations.by_site(np.array([row])).items()
    fitted = observations.fitted

    def terms(stone: Fitted) -> np.ndarray:
        found = observations.terms([site], stone.latent, element, summed=False)[site]
        return found.reshape(stone.shape)

    def at(power: float, seed: int) -> np.ndarray:
        powers = observations.weights_without(held)
        for part in observations.parts[site]:
            powers[part].flat[element] = power
        return terms(refit(fitted, weighted(fitted.model, powers), seed, "row"))

    if len(held) == 1:
        stones = {0.0: terms(first), 1.0: terms(fitted)}
    elif (seed := next(seeds, None)) is not None:
        stones = {0.0: terms(first), 1.0: at(1.0, seed)}
    else:
        return None
    bridge = functools.cache(lambda low, high: _bridge(stones[low], stones[high], high - low))
    while True:
        gaps = list(itertools.pairwise(sorted(stones)))
        steps, variances = np.array([bridge(*gap) for gap in gaps]).T
        error = math.sqrt(variances.sum())
        if (
            error <= MOST_ERROR
            or len(stones) == _MOST_STONES
            or (seed := next(seeds, None)) is None
        ):
            return float(steps.sum()), error
        low, high = gaps[variances.argmax()]
        below, lengths = stones[low].ravel(), (high - low) / 2 * _STEPS
        least = _KEPT * np.isfinite(below).sum()
        step = next(
            (each for each in lengths if effective_draws(each * below) >= least), lengths[-1]
        )
        stones[low + step] = at(low + step, seed)


def _bridge(below: np.ndarray, above: np.ndarray, step: float) -> tuple[float, float]:
    """The log ratio of two stones' normalising constants, and its variance.

    They are given by the row's terms, as (chains, draws). Where these have nothing in common, the
    chains may have kept to different modes, whose masses no number of stones would show.
    """
    logits = step * np.r_[below.ravel(), above.ravel()] + math.log(above.size / below.size)
    finite = logits[np.isfinite(logits)]
    ratio = brentq(
        lambda r: expit(logits - r).sum() - above.size, finite.min() - 50, finite.max() + 50
    )
    chances = expit(logits - ratio)
    overlap = np.sum(chances * (1 - chances))
    if np.quantile(below, 0.99, method="lower") < np.quantile(above, 0.01) or not overlap:
        return ratio, math.inf
    sides = zip(np.split(chances, [below.size]), (below, above), strict=True)
    column = COLUMNS.index("mcse_mean")
    errors = [own.size * describe(own.reshape(1, *stone.shape))[0, column] for own, stone in sides]
    if_independent = 1 / overlap - 1 / below.size - 1 / above.size
    return ratio, max(np.nansum(np.square(errors)) / overlap**2, if_independent)
