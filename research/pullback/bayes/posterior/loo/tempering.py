"""A held-out row's predictive density, where few draws of the refit come near the row.

That happens when the row has a latent variable of its own, which it pins far more tightly than the
prior does. The density is then a product of stepping stones (Xie et al., Systematic Biology 60,
2011): refits in which the row's likelihood has a rising power, each close enough to the next for
importance sampling.
"""

from collections.abc import Iterator

import numpy as np
from scipy.special import logsumexp

from pullback.bayes.posterior.fitted import Fitted
from pullback.bayes.posterior.loo.observations import Observations
from pullback.bayes.posterior.refit import refit, weighted

FEWEST_DRAWS = 10  # effective ones, below which a mean likelihood is not trusted
_KEPT = 0.05  # the share of a stone's draws that stay effective on the way to the next
_STEPS = 0.8 ** np.arange(200)


def effective_draws(terms: np.ndarray) -> np.ndarray:
    """Of the mean likelihood, along the last axis of log likelihoods. NaN if they are all -inf."""
    with np.errstate(invalid="ignore"):
        weights = np.exp(terms - terms.max(axis=-1, keepdims=True))
        return np.asarray(weights.sum(axis=-1) ** 2 / np.square(weights).sum(axis=-1))


def tempered(
    observations: Observations, held: np.ndarray, row: int, first: Fitted, seeds: Iterator[int]
) -> float | None:
    """The elpd of a `row` among the `held` ones, which `first` was fitted without.

    Each refit takes one of the `seeds`. None if they run out.
    """
    [(site, element)] = observations.by_site(np.array([row])).items()
    stone, power, total = first, 0.0, 0.0
    while True:
        terms = observations.terms([site], stone.latent, element, summed=False)[site].ravel()
        least = _KEPT * np.isfinite(terms).sum()
        steps = (1 - power) * _STEPS
        step = next((each for each in steps if effective_draws(each * terms) >= least), steps[-1])
        total += logsumexp(step * terms) - np.log(len(terms))
        if step == steps[0]:
            return float(total)
        if (seed := next(seeds, None)) is None:
            return None
        power += step
        powers = observations.weights_without(held)
        for part in observations.parts[site]:
            powers[part].flat[element] = power
        stone = refit(observations.fitted, weighted(observations.fitted.model, powers), seed, "row")
