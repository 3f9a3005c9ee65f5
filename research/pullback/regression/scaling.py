"""Standard units: the response's level and spread, and a design's columns centred and scaled.

A column that earlier ones determine is left out. A new row can then be estimated only if it lies
in the span of the fitted rows, where that column is the same combination of the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logsumexp, ndtri

from pullback.errors import InputError
from pullback.regression.families.family import AMOUNTS, REALS, SHARES, Family, Parameter
from pullback.regression.families.links import LINKS
from pullback.regression.families.observation import Observation
from pullback.regression.prior_text import rescaled
from pullback.regression.response import ResponseData

TOLERANCE = 1e-7  # as in lme4's check of rank
_ROUNDING = 1e-12
_MOST_CENSORED = 0.99
_BULK = 4.0  # median absolute deviations, which exceed the sd of all but a long-tailed column


@dataclass(frozen=True)
class Units:
    """The typical level and spread of a linear predictor less its offset. They set its priors."""

    centre: float
    unit: float = 1.0


def parameters_of(family: Family, response: ResponseData) -> list[Parameter]:
    """The family's parameters beside the mean, with a shift confined below the least response."""
    if not any(own.is_shift for own in family.parameters):
        return list(family.parameters)
    y, censored = response.values, response.observation.censored
    ends = y if censored is None else np.where(np.isnan(censored[:, 1]), y, censored[:, 1])
    least = float(min(ends.min(), y.max()))
    return [
        replace(p, prior=rescaled(p.prior, least), typical=p.typical * least, bounds=(0, least))
        if p.is_shift
        else p
        for p in family.parameters
    ]


def mean_units(
    family: Family, link: str, response: ResponseData, offset: np.ndarray, text: str, bare: bool
) -> tuple[Units, float]:
    """The units of the mean's predictor, and the response's spread, which is `sigma`'s unit.

    They allow for weights, standard errors, censoring and truncation, unless they are to be those
    of the `bare` response, in which the draws of earlier formats are stored.
    """
    y, seen, discrete = response.values, response.observation, family.domain.discrete
    if family.has_categories:
        return Units(-float(offset.mean()) + 0.0), 1.0
    seen = Observation(seen.trials) if bare else seen
    if family.of_logs or family.domain is AMOUNTS:
        offset, seen, y = offset[y > 0], seen[y > 0], y[y > 0]
    weights = np.ones(len(y))
    if seen.weights is not None and np.count_nonzero(seen.weights) > 1:
        weights = seen.weights / seen.weights.mean()
    if family.of_logs:
        y = np.log(y - _shift(y) if any(p.is_shift for p in family.parameters) else y)
    shifted = y - offset if link == "identity" else y
    spread = _spread(shifted, weights, seen)
    if not spread and not discrete:
        raise InputError(f"{text} is the same in every row; there is nothing to fit")
    spread = (spread or 1.0) * _hidden_spread(y, weights, seen, family.of_logs)
    if link == "identity":
        return Units(float(np.mean(weights * shifted)), spread), spread

    total = float(np.sum(weights * y) + 0.5 * discrete)
    if link in SHARES.links:
        share = total / (np.sum(weights * (1 if seen.trials is None else seen.trials)) + discrete)
        return Units(float(LINKS[link].apply(share) - np.mean(weights * offset))), spread
    if family.domain is REALS and total <= 0:
        raise InputError(f"The {link} link needs a positive mean, and {text}'s is {y.mean():g}.")
    if link == "log":
        # As in an exponential model, the mean is the total time over the number of events.
        ended = 1 - _open_share(seen, weights, 1)
        return Units(float(np.log(total / ended) - logsumexp(offset, b=weights))), spread
    mean = total / len(y)
    slope = 1 / mean**2 if link == "inverse" else 0.5 / np.sqrt(mean)
    centre = LINKS[link].apply(mean) - np.mean(weights * offset)
    return Units(float(centre), float(slope * spread)), spread


def _shift(y: np.ndarray) -> float:
    """That which puts the logarithms' median midway between their ends, or 0."""
    low, middle, high = np.quantile(y, [0, 0.5, 1])
    if not low < middle < (low + high) / 2:
        return 0.0
    return max(0.0, float(low - (middle - low) ** 2 / (low + high - 2 * middle)))


def _spread(y: np.ndarray, weights: np.ndarray, seen: Observation) -> float:
    """The response's standard deviation. Rows that agree by chance still have their `se()`."""
    least = 0.0 if seen.se is None else float(np.sqrt(np.mean(weights * seen.se**2)))
    if not len(y) or not np.ptp(y[weights > 0]):
        return least
    squares = weights * (y - np.mean(weights * y)) ** 2
    return max(least, float(np.sqrt(squares.sum() / (len(y) - 1))))


def _open_share(seen: Observation, weights: np.ndarray, end: int) -> float:
    """The share of rows that are censored on the left (`end` 0) or on the right (1)."""
    if seen.censored is None:
        return 0.0
    return min(float(np.mean(weights * np.isinf(seen.censored[:, end]))), _MOST_CENSORED)


def _hidden_spread(y: np.ndarray, weights: np.ndarray, seen: Observation, logs: bool) -> float:
    """About how many times as widely the response would vary if it were not censored or truncated.

    For censoring it is the ratio of a normal distribution that is cut off at one value.
    """
    ratio = 1.0
    for share in filter(None, (_open_share(seen, weights, end) for end in (0, 1))):
        cut = -ndtri(share)
        height = np.exp(-(cut**2) / 2) / np.sqrt(2 * np.pi)
        ratio /= np.sqrt(1 - share - cut * height + share * cut**2 - (share * cut - height) ** 2)
    if seen.truncated is not None:
        with np.errstate(all="ignore"):
            gaps = np.abs((np.log(seen.truncated) if logs else seen.truncated) - y[:, None])
        ratio *= 1 + np.sum(gaps.mean(axis=0) < 2 * y.std())  # for each bound that cuts the bulk
    return float(ratio)


def leverage(matrix: np.ndarray, intercept: bool) -> np.ndarray:
    """How many times as wide each column's default prior must be, for its far-out rows.

    A few such rows set a column's standard deviation, though under a logit link, for one, they say
    next to nothing of its coefficient. They also draw the mean, at which the intercept's prior
    applies, away from the other rows.
    """
    ratios, shifts = np.ones(matrix.shape[1]), np.zeros(matrix.shape[1])
    for k, column in enumerate(matrix.T):
        away = column - np.median(column)
        if away.any() and (bulk := _BULK * np.median(np.abs(away[away != 0]))) < column.std():
            ratios[k], shifts[k] = column.std() / bulk, away.mean() / bulk
    if intercept:
        ratios[0] = np.hypot(1, np.linalg.norm(shifts))
    return ratios


@dataclass(frozen=True)
class Scaling:
    """Columns enter the model as (x - centre) / scale. Any centring moves into column 0.

    Where the columns are those of several terms, it moves into the first of each one's `blocks`.
    """

    centre: np.ndarray
    scale: np.ndarray
    blocks: tuple[slice, ...] = (slice(0, None),)

    @classmethod
    def of(cls, matrix: np.ndarray, centred: bool) -> "Scaling":
        """Give columns a root mean square of one. `centred` needs an intercept in column 0."""
        centre = np.zeros(matrix.shape[1])
        if centred:
            # A constant's mean need not round to the constant itself.
            centre[1:] = np.where(np.ptp(matrix, axis=0) > 0, matrix.mean(axis=0), matrix[0])[1:]
        scale = np.sqrt(np.mean((matrix - centre) ** 2, axis=0))
        return cls(centre, np.where(scale > 0, scale, 1.0))

    def apply(self, matrix: np.ndarray) -> np.ndarray:
        return (matrix - self.centre) / self.scale

    def undo(self, coefficients: np.ndarray) -> np.ndarray:
        """Coefficients of the scaled columns, on the last axis, as those of the original ones."""
        original = coefficients / self.scale
        for own in self.blocks:
            original[..., own.start] -= original[..., own] @ self.centre[own]
        return original

    def redo(self, coefficients: np.ndarray) -> np.ndarray:
        """The inverse of `undo`."""
        scaled = coefficients * self.scale
        for own in self.blocks:
            scaled[..., own.start] += (
                coefficients[..., own] @ self.centre[own] * self.scale[own.start]
            )
        return scaled


def independent_columns(scaled: np.ndarray) -> tuple[list[int], np.ndarray]:
    """The columns that earlier ones do not determine, and how much of each no other explains.

    The second is the root mean square of the column's residual on all the other kept columns.
    """
    factor = np.linalg.qr(scaled, mode="r") / np.sqrt(len(scaled))
    kept: list[int] = []
    basis = np.zeros((min(factor.shape), len(factor)))
    for k, column in enumerate(factor.T):
        span = basis[: len(kept)]
        for _ in range(2):  # once loses orthogonality on nearly dependent columns
            column = column - (span @ column) @ span
        if (length := np.linalg.norm(column)) > TOLERANCE:
            basis[len(kept)] = column / length
            kept.append(k)
    inverse = np.linalg.inv(basis[: len(kept)] @ factor[:, kept])
    return kept, 1 / np.linalg.norm(inverse, axis=1)


@dataclass(frozen=True)
class Alias:
    """In the fitted rows, `column` equalled the columns `sources` times `weights`, to `slack`."""

    column: int
    sources: list[int]
    weights: list[float]
    slack: float

    def broken_by(self, matrix: np.ndarray) -> np.ndarray:
        """The rows of a design in which the column is not that combination of its sources."""
        parts = matrix[:, self.sources] * self.weights
        rounding = _ROUNDING * np.abs(parts).sum(axis=1)
        return np.abs(matrix[:, self.column] - parts.sum(axis=1)) > self.slack + rounding


def find_aliases(matrix: np.ndarray, kept: Sequence[int], intercept: bool) -> list[Alias]:
    """An `Alias` for each column of a design that is not among those `kept`."""
    left_out = sorted(set(range(matrix.shape[1])) - set(kept))
    if not left_out:
        return []
    scaling = Scaling.of(matrix, intercept)
    scaled = scaling.apply(matrix)
    solutions = np.linalg.lstsq(scaled[:, kept], scaled[:, left_out])[0].T
    solutions[np.abs(solutions) < _ROUNDING] = 0
    aliases = []
    for column, solution in zip(left_out, solutions, strict=True):
        scale = scaling.scale[column]
        weights = np.zeros(matrix.shape[1])
        weights[kept] = scale * solution
        weights = scaling.undo(weights)
        weights[0] += scaling.centre[column]
        sources = np.flatnonzero(weights)
        error = np.abs(matrix[:, column] - matrix[:, sources] @ weights[sources]).max()
        slack = float(10 * max(error, TOLERANCE * scale))
        aliases.append(Alias(column, sources.tolist(), weights[sources].tolist(), slack))
    return aliases
