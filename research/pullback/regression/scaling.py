"""Centring and scaling the columns of a design, and finding the ones that are redundant."""

from dataclasses import dataclass

import numpy as np

TOLERANCE = 1e-7  # as in lme4's check of rank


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
