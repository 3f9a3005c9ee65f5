"""Moment matching (Paananen et al., arXiv 1906.08850), for rows whose Pareto k is too high.

The unconstrained draws are moved, by affine maps, to the moments that their importance weights give
them. They are then weighted anew by the density, and kept if k has fallen.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from pullback.bayes.posterior.loo import psis
from pullback.bayes.posterior.loo.blocks import terms_at
from pullback.bayes.posterior.loo.log_sums import log_sum_exp
from pullback.bayes.posterior.loo.observations import Observations

MOST_MOVES = 10  # for one row
DRAWS_PER_DIMENSION = 10  # at least, to match a covariance


class _Move(NamedTuple):
    """x to (x - old) * scale + new. A matrix as the `scale` is upper triangular, and multiplies."""

    old: np.ndarray
    new: np.ndarray
    scale: np.ndarray

    def __call__(self, xs: np.ndarray) -> np.ndarray:
        xs = xs - self.old
        return (xs @ self.scale if self.scale.ndim == 2 else xs * self.scale) + self.new

    def inverse(self) -> "_Move":
        scale = np.linalg.inv(self.scale) if self.scale.ndim == 2 else 1 / self.scale
        return _Move(self.new, self.old, scale)

    @property
    def log_volume(self) -> float:
        return float(np.log(np.diag(self.scale) if self.scale.ndim == 2 else self.scale).sum())


class _Weighted(NamedTuple):
    """Points, the log density and a row's term at each, and their log weights without that row."""

    xs: np.ndarray
    density: np.ndarray
    term: np.ndarray
    weights: np.ndarray
    k: float


class Matcher:
    """`passes` counts the times that the density has been taken at all the draws."""

    def __init__(self, observations: Observations) -> None:
        self._observations, self.passes = observations, 0
        self._fitted = observations.fitted
        self._xs = self._fitted.model.points(self._fitted.latent)
        self._run = self._fitted.density.native(gradients=MOST_MOVES * len(self._xs)).run
        self._at_draws = self._density(self._xs)

    def elpd(self, row: int, k_limit: float) -> float | None:
        """The row's log predictive density without it, or None if k stays over `k_limit`."""
        if not np.isfinite(self._at_draws).all():  # a draw was rounded to the edge of its support
            return None
        best, moves = self._weighted(row, self._xs, self._at_draws, self._at_draws), list[_Move]()
        while best.k > k_limit and len(moves) < MOST_MOVES:
            for move in _candidates(best.xs, np.exp(best.weights)):
                xs = move(best.xs)
                if (moved := self._weighted(row, xs, self._density(xs), self._at_draws)).k < best.k:
                    best, moves = moved, [*moves, move]
                    break
            else:
                break
        if best.k > k_limit or (mixed := self._split(row, best, moves)).k > k_limit:
            return None
        possible = np.isfinite(mixed.term)
        return float(log_sum_exp((mixed.weights + mixed.term)[None, possible])[0])

    def _split(self, row: int, moved: _Weighted, moves: list[_Move]) -> _Weighted:
        """Half the draws moved and half as they were, weighted as draws from the mixture of both.

        The moved ones cover the posterior without the row, and the others its likelihood's peak.
        """
        half, back = len(self._xs) // 2, [move.inverse() for move in reversed(moves)]
        sources = functools.reduce(lambda xs, move: move(xs), back, self._xs[half:])
        at_sources = np.r_[self._at_draws[:half], self._density(sources)]
        density = np.r_[moved.density[:half], self._at_draws[half:]]
        proposal = np.logaddexp(density, at_sources - sum(move.log_volume for move in moves))
        return self._weighted(row, np.r_[moved.xs[:half], self._xs[half:]], density, proposal)

    def _density(self, xs: np.ndarray) -> np.ndarray:
        self.passes += 1
        return np.array([self._run(x)[0] for x in xs])

    def _weighted(
        self, row: int, xs: np.ndarray, density: np.ndarray, proposal: np.ndarray
    ) -> _Weighted:
        (term,) = terms_at(self._observations, np.array([row]), self._observations.draws_at(xs))
        with np.errstate(invalid="ignore"):
            ratios = density - term - proposal
        # Where the row itself rules a point out, the density without it is not known.
        if np.isneginf(term).any() or not np.isfinite(ratios).any():
            return _Weighted(xs, density, term, ratios, np.inf)
        (weights,), (k,) = psis.smoothed(np.where(np.isfinite(ratios), ratios, -np.inf)[None])
        return _Weighted(xs, density, term, weights, k)


def _candidates(xs: np.ndarray, weights: np.ndarray) -> Iterator[_Move]:
    """To the weighted mean; also to the variances; also to the covariance."""
    move: Callable[[np.ndarray], _Move] = functools.partial(
        _Move, old := xs.mean(axis=0), new := weights @ xs
    )
    if not np.isfinite(new).all():
        return
    yield move(np.ones(len(old)))
    centred = xs - new
    with np.errstate(all="ignore"):
        scale = np.sqrt(weights @ centred**2 / xs.var(axis=0))
    if not (np.isfinite(scale) & (scale > 0)).all():
        return
    yield move(scale)
    if 1 < len(old) <= len(xs) / DRAWS_PER_DIMENSION:
        try:
            have = np.linalg.cholesky(np.cov(xs.T, bias=True), upper=True)
            wanted = np.linalg.cholesky(weights * centred.T @ centred, upper=True)
        except np.linalg.LinAlgError:
            return
        yield move(solve_triangular(have, wanted))
