"""A linear predictor's centre and unit, which also set its default priors."""

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from pullback.errors import InputError
from pullback.regression.families.family import AMOUNTS, REALS, SHARES, Family
from pullback.regression.families.links import LINKS
from pullback.regression.response import Response


@dataclass(frozen=True)
class Units:
    """The typical level and spread of a linear predictor less its offset."""

    centre: float
    unit: float = 1.0


def mean_units(
    family: Family, link: str, response: Response, offset: np.ndarray, text: str
) -> tuple[Units, float]:
    """Those of the mean's predictor, and the response's spread, which is `sigma`'s unit."""
    y, trials, discrete = response.values, response.observation.trials, family.domain.discrete
    if family.has_categories:
        return Units(-float(offset.mean()) + 0.0), 1.0
    if family.of_logs or family.domain is AMOUNTS:
        offset, y = offset[y > 0], y[y > 0]
    y = np.log(y) if family.of_logs else y
    shifted = y - offset if link == "identity" else y
    varies = len(y) > 0 and np.ptp(shifted) > 0
    if not varies and not discrete:
        raise InputError(f"{text} is the same in every row; there is nothing to fit")
    spread = float(shifted.std(ddof=1)) if varies else 1.0
    if link == "identity":
        return Units(float(shifted.mean()), spread), spread

    total = float(y.sum() + 0.5 * discrete)
    if link in SHARES.links:
        share = total / ((len(y) if trials is None else trials.sum()) + discrete)
        return Units(float(LINKS[link].apply(share) - offset.mean())), spread
    if family.domain is REALS and total <= 0:
        raise InputError(f"The {link} link needs a positive mean, and {text}'s is {y.mean():g}.")
    if link == "log":
        return Units(float(np.log(total) - logsumexp(offset))), spread
    mean = total / len(y)
    slope = 1 / mean**2 if link == "inverse" else 0.5 / np.sqrt(mean)
    return Units(float(LINKS[link].apply(mean) - offset.mean()), float(slope * spread)), spread
