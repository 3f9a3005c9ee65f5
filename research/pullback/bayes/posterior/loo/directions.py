"""Latent variables of a row's own in other coordinates, as the elements of `cholesky @ z` are.

Every row reads all of z, but some direction in z moves one row's term and no other's. Along it a
standard normal z has a known prior, given the rest, so the row's likelihood can be integrated.
"""

import math
from collections.abc import Iterator

import numpy as np

from pullback.bayes.model.outputs import chunks, count_of
from pullback.bayes.posterior.draws import Draws, evenly
from pullback.bayes.posterior.loo.blocks import terms_at
from pullback.bayes.posterior.loo.observations import Observations
from pullback.bayes.posterior.loo.quadrature import MOST_DIMENSIONS, Which, log_integral

MOST_JACOBIAN = 1 << 23  # rows times parameters
_STEP = 1e-4  # of a posterior standard deviation, for a derivative
_TRIAL_DRAWS = 32
_SKETCH = 4  # random directions, along which slopes that are not parallel differ
_SLACK = 1.1  # rows to a parameter. Rounding parts some slopes, and a matrix may lack a few ranks.
_ARRAYS = 32  # of a block's size, which quadrature holds at once

Directions = dict[str, np.ndarray]
"""By site, a unit vector for each row, or else zeros, as (rows, elements)."""


def with_own_direction(observations: Observations, xs: np.ndarray) -> np.ndarray:
    """The rows whose term some combination of the parameters moves, and no other's.

    `xs` are some unconstrained draws. Where the Jacobian is too large, it gives those that may be.
    """
    model, count = observations.fitted.model, len(observations)
    rng, size = np.random.default_rng(0), model.traced.size

    def slopes(steps: int, moving: np.ndarray | bool = True) -> np.ndarray:
        moves = _STEP * xs.std(axis=0) * moving * rng.normal(size=(steps, size))
        around = model.constrain(xs[0] + np.r_[moves, -moves], list(model.traced.shapes))
        return _slopes(observations, around)

    if not xs.size:
        return np.empty(0, int)
    if count * size <= MOST_JACOBIAN:
        # Random directions span as much as the axes do, and no more are needed than there are rows.
        return np.flatnonzero(_inverse(slopes(min(size, count))).any(axis=1))
    found = np.zeros(count, bool)
    for own in model.traced.split(np.arange(size)).values():
        if own.size > MOST_DIMENSIONS:
            found |= _unshared(slopes(_SKETCH, np.isin(np.arange(size), own)), own.size)
    return np.flatnonzero(found)


def _unshared(slopes: np.ndarray, size: int) -> np.ndarray:
    """The rows whose slopes are parallel to no other's, if `size` parameters can part them all."""
    moved = np.flatnonzero(slopes.any(axis=1))
    moved = moved[np.argsort(np.abs(slopes[moved, 0]))]
    is_new = np.abs(np.diff(np.abs(slopes[moved]), axis=0, prepend=np.inf)).max(axis=1) > 1e-5
    found = np.zeros(len(slopes), bool)
    found[moved] = is_new & np.roll(is_new, -1) & (is_new.sum() <= _SLACK * size)
    return found


def integrated(observations: Observations, owning: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some rows, and their terms as (rows, draws), integrated along their own directions.

    The `owning` rows have elements of their own, and are left out unless those are among these.
    """
    directions, draws = dict(_directions(observations)), observations.fitted.latent
    if not 0 < len(directions) <= MOST_DIMENSIONS:
        return owning[:0], np.empty((0, count_of(draws)))
    widths = np.array([np.sum(np.abs(own) > 1e-6, axis=1) for own in directions.values()])
    rows = np.flatnonzero((widths > 1).any(axis=0))
    rows = rows[(widths == 1).any(axis=0)[rows] | ~np.isin(rows, owning)]
    directions = {name: own[rows] for name, own in directions.items() if own[rows].any()}
    terms = np.empty((len(rows), count_of(draws)))
    for span in chunks(count_of(draws) if len(rows) else 0, _ARRAYS * len(directions) * len(rows)):
        some = {name: values[span] for name, values in draws.items()}
        terms[:, span] = _integral(observations, rows, some, directions).T
    good = np.isfinite(terms).all(axis=1)
    return rows[good], terms[good]


def _integral(
    observations: Observations, rows: np.ndarray, draws: Draws, directions: Directions
) -> np.ndarray:
    """All the rows move at once, since each feels only its own move."""
    count = count_of(draws)
    drawn = np.array([draws[name].reshape(count, -1) @ own.T for name, own in directions.items()])

    def density(which: Which, values: np.ndarray) -> np.ndarray:
        steps = np.where(finite := np.isfinite(values), values - drawn[:, which], 0)
        some = {name: own[which] for name, own in draws.items()}
        # So far out the prior has no mass, and a step's rounding would reach the other rows.
        terms = terms_at(observations, rows, _moved(some, directions, steps.clip(-50, 50))).T
        total = terms - np.sum(values**2 + math.log(math.tau), axis=0) / 2
        return np.where(finite.all(axis=0) & (total < np.inf), total, -np.inf)

    start = np.broadcast_to(drawn.mean(axis=1, keepdims=True), drawn.shape)
    return log_integral(density, start, np.ones((len(drawn), 1, len(rows))), drawn)


def _directions(observations: Observations) -> Iterator[tuple[str, np.ndarray]]:
    """For each standard normal site that has any, if they are the same at every draw."""
    model, rows = observations.fitted.model, np.arange(len(observations))
    draws, rng = evenly(observations.fitted.latent, _TRIAL_DRAWS), np.random.default_rng(0)
    count, priors = count_of(draws), [*model.names("latent"), *observations.left_out]
    for name in () if model.summed else model.names("latent"):
        z = draws[name].reshape(count, -1)
        if model.sites[name].distribution != "Normal" or z.shape[1] < 2:
            continue
        if z.shape[1] * max(z.shape[1], len(rows)) > MOST_JACOBIAN:
            continue
        steps = _STEP * np.eye(z.shape[1])
        around = (z[0] + np.r_[steps, -steps]).reshape(-1, *draws[name].shape[1:])
        if not (own := _inverse(_slopes(observations, {name: around}))).any():
            continue
        chosen = rng.random((count, len(rows))) < 0.5
        moved = _moved(draws, {name: own}, chosen[None])
        changes = terms_at(observations, rows, moved) - terms_at(observations, rows, draws)
        before, after = (sum(model.totals(priors, each).values()) for each in (draws, moved))
        standard = np.sum(z**2 - moved[name].reshape(z.shape) ** 2, axis=1) / 2
        if np.allclose(np.r_[changes.T[~chosen], after - before - standard], 0, atol=1e-3):
            yield name, own


def _slopes(observations: Observations, around: Draws) -> np.ndarray:
    """Of each row's term along some steps, scaled to length 1, as (rows, steps).

    `around` is the first draw after each of those steps, and then after their opposites.
    """
    first = {name: values[:1] for name, values in observations.fitted.latent.items()}
    draws = {name: np.repeat(v, count_of(around), axis=0) for name, v in first.items()} | around
    terms = terms_at(observations, np.arange(len(observations)), draws)
    with np.errstate(all="ignore"):
        return _of_length_one(np.subtract(*np.hsplit(terms, 2)))


def _inverse(slopes: np.ndarray) -> np.ndarray:
    """For each row of leverage 1, the unit combination of steps that moves it alone; else zeros."""
    left, sizes, right = np.linalg.svd(slopes, full_matrices=False)
    left, right, sizes = left[:, kept := sizes > 1e-7], right[kept], sizes[kept]
    is_alone = np.sum(left**2, axis=1, keepdims=True) > 1 - 1e-6
    with np.errstate(all="ignore"):
        return _of_length_one(is_alone * left / sizes @ right)


def _of_length_one(vectors: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.nan_to_num(vectors / lengths, posinf=0, neginf=0)


def _moved(draws: Draws, directions: Directions, steps: np.ndarray) -> Draws:
    """`steps` is (sites, draws, rows)."""
    pairs = zip(directions.items(), steps, strict=True)
    return draws | {n: draws[n] + (step @ own).reshape(draws[n].shape) for (n, own), step in pairs}
