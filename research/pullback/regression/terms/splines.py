"""The basis of a penalised spline, in which the penalty is the sum of the squared weights.

Every spline here is a sum of one kernel at some knots, and of what the penalty leaves free. "tp" is
the thin plate regression spline of Wood (2003), which keeps the kernel's leading eigenvectors. "cr"
is the natural cubic spline on a few knots, and "cc" the periodic one. In one dimension the penalty
is the integral of the squared second derivative.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import xlogy

KNOTS_PER_VARIABLE = 200
CHUNK_ROWS = 8192

Spline = dict[str, Any]
"""Plain data: the `knots` and `weights` that define a basis, and the range that it was made on."""


def learn_spline(x: np.ndarray, kind: str, size: int, ends: Sequence[float] = ()) -> Spline:
    """For points `x` of (rows, variables). A cycle has these `ends`, or else those of `x`.

    On `x`, its columns are orthogonal to the free ones and to each other, and their mean squares
    sum to 1.
    """
    distinct, most = np.unique(x, axis=0), KNOTS_PER_VARIABLE * x.shape[1]
    # One scale for all the variables, since a thin plate is the same in every direction.
    spline: Spline = {"centre": x.mean(axis=0), "scale": np.sqrt(x.var(axis=0).mean())}
    if x.shape[1] > 1:
        knots = np.random.default_rng(0).permutation(distinct)[:most]
    elif kind == "cc":
        distinct = np.union1d(distinct, ends)
        knots = np.quantile(distinct, np.linspace(0, 1, size))[:-1, None]
        spline |= {"scale": np.ptp(distinct), "cyclic": True}
    else:
        count = size if kind == "cr" else min(len(distinct), most)
        knots = np.quantile(distinct, np.linspace(0, 1, count))[:, None]
    knots, z = ((points - spline["centre"]) / spline["scale"] for points in (knots, x))

    values, vectors = np.linalg.eigh(_kernel(spline, knots, knots))
    largest = np.argsort(-np.abs(values))[:size]
    values, vectors, free = values[largest], vectors[:, largest], _free(spline, knots)
    natural = np.linalg.qr(vectors.T @ free, "complete")[0][:, free.shape[1] :]
    penalties, directions = np.linalg.eigh(natural.T * values @ natural)
    usable = penalties > 1e-13 * penalties.max()  # Knots that nearly coincide give rounding error.
    weights = vectors @ natural @ directions[:, usable] / np.sqrt(penalties[usable])

    basis, free = _radial(spline, z, knots, weights), _free(spline, z)
    trend = np.linalg.lstsq(free, basis)[0]
    basis -= free @ trend
    _, sizes, rotation = np.linalg.svd(basis, full_matrices=False)
    change = rotation.T * np.sqrt(len(x) / np.sum(sizes**2))
    # The sign of a singular vector is arbitrary, and a fit's table may be read on another machine.
    change *= np.where(basis[x[:, 0].argmax()] @ change < 0, -1, 1)
    spline |= {"knots": knots, "weights": weights @ change, "trend": trend @ change}
    spline |= {"lower": x.min(axis=0), "upper": x.max(axis=0)}
    return {name: np.asarray(value).tolist() for name, value in spline.items()}


def spline_columns(spline: Spline, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The free lines, centred and in x's units; the penalised columns; the rows out of range."""
    lines, knots = x - spline["centre"], np.reshape(spline["knots"], (-1, x.shape[1]))
    z = lines / spline["scale"]
    basis = _radial(spline, z, knots, np.array(spline["weights"]))
    basis -= _free(spline, z) @ np.array(spline["trend"])
    if spline.get("cyclic"):
        return lines[:, :0], basis, np.zeros(len(x), bool)
    return lines, basis, ((x < spline["lower"]) | (x > spline["upper"])).any(axis=1)


def _kernel(spline: Spline, z: np.ndarray, knots: np.ndarray) -> np.ndarray:
    gaps = z[:, None] - knots
    if z.shape[1] > 1:
        squares = np.sum(gaps**2, axis=-1)
        return np.asarray(xlogy(squares, squares))
    if spline.get("cyclic"):
        share = gaps[..., 0] % 1
        return np.asarray(-((share * (1 - share)) ** 2))  # The fourth Bernoulli polynomial, shifted
    return np.asarray(np.abs(gaps[..., 0]) ** 3)


def _radial(spline: Spline, z: np.ndarray, knots: np.ndarray, weights: np.ndarray) -> np.ndarray:
    distinct, codes = np.unique(z, axis=0, return_inverse=True)
    pieces = np.split(distinct, range(CHUNK_ROWS, len(distinct), CHUNK_ROWS))
    return np.vstack([_kernel(spline, piece, knots) @ weights for piece in pieces])[codes.ravel()]


def _free(spline: Spline, z: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(z)), z[:, :0] if spline.get("cyclic") else z])
