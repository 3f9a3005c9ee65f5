"""Columns that a fit left out, and the new rows that its data therefore cannot estimate.

A row is estimable if it lies in the span of the fitted rows: each left-out column must be the
same combination of the kept columns in it as it was in them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pullback.regression.scaling import TOLERANCE, Scaling

_ROUNDING = 1e-12


@dataclass(frozen=True)
class Alias:
    """In the fitted rows, `column` equalled the columns `sources` times `weights`, to `slack`."""

    column: int
    sources: list[int]
    weights: list[float]
    slack: float

    def broken_by(self, matrix: np.ndarray) -> np.ndarray:
        """The rows of a design in which that does not hold."""
        parts = matrix[:, self.sources] * self.weights
        rounding = _ROUNDING * np.abs(parts).sum(axis=1)
        return np.abs(matrix[:, self.column] - parts.sum(axis=1)) > self.slack + rounding


def find_aliases(matrix: np.ndarray, kept: Sequence[int], intercept: bool) -> list[Alias]:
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
