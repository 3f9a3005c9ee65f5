"""Mass that the posterior has without some rows, in places where there are no draws.

Pareto k is computed from the draws, so it cannot show such mass. Neither can a refit whose chains
start at those draws and stay in their mode.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp
from threadpoolctl import threadpool_limits

from pullback.bayes.model.density import Density
from pullback.bayes.posterior.fitted import Fitted
from pullback.bayes.posterior.loo import psis
from pullback.bayes.posterior.loo.blocks import over_rows, terms_at
from pullback.bayes.posterior.loo.observations import Observations
from pullback.bayes.posterior.refit import weighted
from pullback.bayes.streams import stream

Run = Callable[[np.ndarray], tuple[float, np.ndarray]]

MOST_OVERSTATED = 0.4  # of a row's elpd. A second mode of equal mass can take log 2 from it.
_DRAWS, _TRIAL_DRAWS = 500, 8
_STARTS, _ITERATIONS, _MOST_SUSPECTS = 8, 30, 3
_FAR = 3.0  # posterior standard deviations
_NOTICED = 4.0  # a fall in log density that is more than the draws' own scatter
_SLIGHT = -10.0  # a log weight at which trial draws show that a mode has no mass


class Unvisited:
    """`xs` are some of the fit's draws, unconstrained."""

    def __init__(self, observations: Observations) -> None:
        self._observations, self._rows = observations, np.arange(len(observations))
        self.xs = _points(observations.fitted)[0]
        self._is_searched = observations.is_continuous and len(self.xs) > 1

    def bounding_rows(self) -> np.ndarray:
        """Those that alone rule out some values of the parameters, as a uniform's largest does.

        They show when the draws are spread to twice their distance from their mean.
        """
        if not self.xs.size:
            return self._rows[:0]
        draws = self._observations.draws_at(2 * self.xs - self.xs.mean(axis=0))

        def ruled_out(span: slice, terms: np.ndarray) -> np.ndarray:
            """For each draw, how many of these rows rule it out, and the sum of their numbers."""
            out = ~np.isfinite(terms)
            some = out.any(axis=1)
            return np.stack([out[some].sum(axis=0), self._rows[span][some] @ out[some]])

        with np.errstate(all="ignore"):
            blocks = over_rows(self._observations, self._rows, ruled_out, draws)
            count, which = np.sum([found for _, found in blocks], axis=0)
        return np.unique(which[count == 1])

    def rows_that_hide_a_mode(self, elpd: np.ndarray, in_sample: np.ndarray) -> list[int]:
        """Those without which another mode makes their `elpd` too high."""
        fitted, found = self._observations.fitted, []
        for row, start in self._suspects(in_sample).items() if self._is_searched else ():
            self._starts.append(start)  # so that a refit is searched from there too
            rows = np.array([row])
            without = weighted(fitted.model, self._observations.weights_without(rows))
            if self._overstated(fitted, without, rows, -elpd[row]) > MOST_OVERSTATED:
                found.append(row)
        return found

    def overstated_by(self, refit: Fitted, rows: np.ndarray) -> np.ndarray | float:
        """Roughly how far the modes that a refit without these rows missed would lower each."""
        return self._overstated(refit, refit.density, rows, 0.0) if self._is_searched else 0.0

    @functools.cached_property
    def _starts(self) -> list[np.ndarray]:
        """The draws' mirror image, points near zero, and points in the parameters' own units."""
        centre = self.xs.mean(axis=0)
        noise = stream("other modes", 0).uniform(-2, 2, (_STARTS // 2, len(centre)))
        return [-centre, *noise, *(noise[1:] * (np.abs(centre) + _FAR * self.xs.std(axis=0)))]

    def _suspects(self, typical: np.ndarray) -> dict[int, np.ndarray]:
        """Some rows, each with a point that is improbable mainly because of it, beyond a valley.

        The points lie on paths up the posterior. `typical` is each row's log likelihood in the fit.
        """
        run = _run(self._observations.fitted.density)
        paths = [_climb(run, start) for start in self._starts]
        if not (visited := [step for path in paths for step in path]):
            return {}
        xs, heights = map(np.array, zip(*visited, strict=True))

        def worst(span: slice, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            losses = np.nan_to_num(typical[span, None] - terms)
            return losses.max(axis=0), span.start + losses.argmax(axis=0)

        blocks = over_rows(self._observations, self._rows, worst, self._observations.draws_at(xs))
        losses, rows = map(np.array, zip(*(found for _, found in blocks), strict=True))
        rows = rows[losses.argmax(axis=0), np.arange(len(xs))]
        level = np.median(_heights(run, self.xs[:: 1 + len(self.xs) // _TRIAL_DRAWS]))
        shares = losses.max(axis=0) / (np.maximum(level - heights, 0) + _NOTICED)
        path_of = np.repeat(np.arange(len(paths)), list(map(len, paths)))
        order = np.argsort(-shares)[: np.sum(shares > 0.5)]
        found: dict[int, np.ndarray] = {}
        for best in order[np.sort(np.unique(path_of[order], return_index=True)[1])]:
            if len(found) < _MOST_SUSPECTS and (row := rows[best]) not in found:
                line = np.linspace(self.xs[0], xs[best], 16)
                without = _heights(run, line) - self._terms(np.array([row]), line)[0]
                if not without.min() > min(without[0], without[-1]) - 1:
                    found[row] = xs[best]
        return found

    def _overstated(
        self, by: Fitted, without: Density, rows: np.ndarray, log_mass: float
    ) -> np.ndarray:
        """For the density `without` the rows, whose mass near the draws is `log_mass` over `by`'s.

        The draws are shifted to each other mode. That keeps volumes, so their importance weights
        give its mass, and a spike without mass, such as a funnel's neck, counts for nothing.
        """
        run, (xs, log_weights), found = _run(without), _points(by), np.zeros(len(rows))
        own = functools.cache(lambda: _run(by.density))
        trial = slice(None, None, 1 + len(xs) // _TRIAL_DRAWS)

        def log_ratios(some: slice, shift: np.ndarray) -> np.ndarray:
            ratios = _heights(run, xs[some] + shift) - _heights(own(), xs[some]) - log_mass
            return np.nan_to_num(ratios, nan=-np.inf, posinf=-np.inf, neginf=-np.inf)

        with np.errstate(all="ignore"):
            for shift, is_new in _shifts(run, self._starts, xs):
                if log_ratios(trial, shift).max() < _SLIGHT:
                    continue
                weights = np.where(is_new, log_weights + log_ratios(slice(None), shift), -np.inf)
                if (total := np.logaddexp(0, logsumexp(weights))) > MOST_OVERSTATED:
                    here = psis.log_mean(self._terms(rows, xs), log_weights)
                    there = logsumexp(self._terms(rows, xs + shift) + weights, axis=1)
                    found = np.fmax(found, here - np.logaddexp(here, there) + total)
        return found

    def _terms(self, rows: np.ndarray, xs: np.ndarray) -> np.ndarray:
        terms = terms_at(self._observations, rows, self._observations.draws_at(xs))
        return np.where(np.isnan(terms), -np.inf, terms)


def _points(fitted: Fitted) -> tuple[np.ndarray, np.ndarray]:
    """Some draws that are finite when unconstrained, and their normalised log weights."""
    weights = fitted.method.log_weights
    some = np.linspace(0, len(weights) - 1, min(len(weights), _DRAWS), dtype=int)
    if not fitted.model.traced.size:
        return np.empty((0, 0)), weights[:0]
    xs = fitted.model.points({name: values[some] for name, values in fitted.latent.items()})
    weights = weights[some][finite := np.isfinite(xs).all(axis=1)]
    return xs[finite], weights - np.logaddexp.reduce(weights)


def _shifts(
    run: Run, starts: list[np.ndarray], xs: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """From the draws `xs` to each other peak, and which of them it takes beyond all the draws.

    In many dimensions a peak lies off the draws of its mode, and a climb may not reach it. So a
    shift is tried from the draws' own peak, and again in the farthest coordinates alone.
    """
    centre, sd = xs.mean(axis=0), xs.std(axis=0)
    per_sd = np.where(sd > 0, 1 / sd, 0)
    home = (_climb(run, centre) or [(centre, 0.0)])[-1][0]
    ends = [path[-1] for start in starts if (path := _climb(run, start))]
    seen = [home]
    for peak, _ in sorted(ends, key=lambda end: -end[1]):
        if all(np.max(np.abs(peak - other) * per_sd) > _FAR for other in seen):
            seen.append(peak)
            distances = np.abs(peak - centre) * per_sd
            for shift in (peak - home, (peak - centre) * (distances > distances.max() / 3)):
                heading = shift * per_sd**2
                yield shift, (xs + shift) @ heading > np.max(xs @ heading)


def _run(density: Density) -> Run:
    return density.native(gradients=_STARTS * _ITERATIONS).run


def _heights(run: Run, xs: np.ndarray) -> np.ndarray:
    return np.array([run(x)[0] for x in xs])


def _climb(run: Run, start: np.ndarray) -> list[tuple[np.ndarray, float]]:
    """The ever higher points that L-BFGS tries, with their log densities."""
    path: list[tuple[np.ndarray, float]] = []

    def loss(x: np.ndarray) -> tuple[float, np.ndarray]:
        height, gradient = run(x)
        if not (np.isfinite(height) and np.isfinite(gradient).all()):
            # Worse than the start, since infinity would end the search.
            return 1 - path[0][1] if path else 0.0, np.zeros(len(x))
        if not path or height > path[-1][1]:
            path.append((x.copy(), height))
        return -height, -gradient

    # Its products are so small that BLAS's threads would only wait for each other.
    with np.errstate(all="ignore"), threadpool_limits(1, "blas"):
        minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": _ITERATIONS})
    return path
