"""Standard units: the response's level and spread, and a design's columns centred and scaled.

A column that earlier ones determine is left out. A new row can then be estimated only if it lies
in the span of the fitted rows, where that column is the same combination of the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from pullback.errors import InputError
from pullback.regression.families.family import AMOUNTS, REALS, SHARES, Family
from pullback.regression.families.links import LINKS
from pullback.regression.response import ResponseData

TOLERANCE = 1e-7  # as in lme4's check of rank
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Units:
    """The typical level and spread of a linear predictor less its offset. They set its priors."""

    centre: float
    unit: float = 1.0


def mean_units(
    family: Family, link: str, response: ResponseData, offset: np.ndarray, text: str
) -> tuple[Units, float]:
    """The units of the mean's predictor, and the response's spread, which is `sigma`'s unit."""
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


@dataclass(frozen=True)
class Scaling:
    """Columns enter the model as (x - centre) / scale. Any centring moves into column 0."""

    centre: np.ndarray
    scale: np.ndarray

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
        original[..., 0] -= original @ self.centre
        return original

    def redo(self, coefficients: np.ndarray) -> np.ndarray:
        """The inverse of `undo`."""
        scaled = coefficients * self.scale
        scaled[..., 0] += coefficients @ self.centre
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
