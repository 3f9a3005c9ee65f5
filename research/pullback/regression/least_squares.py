"""Where a non-linear formula's parameters lie, roughly, and in what units they act.

No rule on the columns tells that, and from a random start the sampler may never find the curve. So
each parameter is taken as one number, and fitted by least squares from many starts. The result sets
the default priors' widths, as the response's spread does in a linear model, and the chains' start.

Curves that fit alike then may not do so once the parameters vary, as when a drug's rates of uptake
and elimination trade places and only one differs between people. A linearised model chooses.
Where the groups' curves cancel out, so that no single one fits, some groups are fitted one by one.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pullback.errors import InputError
from pullback.regression.families.family import Family
from pullback.regression.formulas.design import Design
from pullback.regression.model import Regression
from pullback.regression.parse import Formula
from pullback.regression.predictor import FixedColumns
from pullback.regression.priors import CONSTANT, KINDS, Prior, vector_sites
from pullback.regression.response import ResponseData
from pullback.regression.scaling import Units
from pullback.regression.terms.expansion import Predictor
from pullback.regression.terms.nonlinear import Curve
from pullback.regression.terms.term import Shared

STARTS, HOPS, STEPS, MOST_ROWS = 100, 3, 40, 200
ALIKE, MOST_CURVES = 1.1, 8  # times the least sum of squares, and how many such are compared
CLEARLY = 1.0  # the gain in log likelihood for which another curve replaces the first
UNEXPLAINED, MOST_GROUPS = 0.8, 9  # Where one curve leaves this share, so many groups are fitted.
START_NOISE = 0.1  # of the response's spread
FAR, COLLINEAR = 3.0, 0.995  # times a column's range, and the cosine of two parameters' slopes
NUDGE = 1e-6  # of a value, for a derivative or to keep off a bound


def rough_units(
    formula: Formula, shared: Shared, response: ResponseData, family: Family, link: str
) -> dict[str, Units]:
    """Each parameter's estimate, and the change in it that moves the curve by the data's spread."""
    if (term := formula.nonlinear) is None:
        return {}
    if not (learnt := shared.design.learnt(f"units of {term.text}")):
        keys = ([f"{n}_Intercept", n, f"{n}_coefficients", "coefficients"] for n in term.parameters)
        trials = response.observation.trials
        with np.errstate(all="ignore"):
            y = response.values / (1 if trials is None else trials)
            y = np.log(y) if family.of_logs else y
        (curve,), priors = term.parts(shared.design), list(map(shared.priors.given, keys))
        predictors = [formula.predictor(name) for name in term.parameters]
        fit = functools.partial(_fitted, curve, link=link, priors=priors, design=shared.design)
        units, left = fit(y, predictors=predictors)
        if left > UNEXPLAINED * (variance := np.var(y[np.isfinite(y)])):
            groups = _largest_groups(y, shared.design, predictors)
            found = [(*fit(own, predictors=[]), np.nanvar(own)) for own in groups]
            if found and np.mean([own_left for _, own_left, _ in found]) < left / 2:
                units = np.median([own * [1, np.sqrt(variance / v)] for own, _, v in found], axis=0)
        learnt["units"] = units.tolist()
    return {name: Units(*own) for name, own in zip(term.parameters, learnt["units"], strict=True)}


def refuse_far_groups(formula: Formula, shared: Shared, rough: Mapping[str, Units]) -> None:
    """In `a + b * year`, only the difference of a group's two effects could give it a slope.

    Both would have to be huge, which the default priors forbid, so they would hide the slopes.
    """
    if (term := formula.nonlinear) is None or shared.priors.stored:
        return
    (curve,), centres = term.parts(shared.design), {n: own.centre for n, own in rough.items()}
    columns = zip(term.variables, curve.basis.T, strict=True)
    far = [own.text for own, x in columns if 0 < FAR * np.ptp(x) < abs(x.mean())]
    slopes = {}
    for name in term.parameters:
        if formula.predictor(name).groups and not shared.priors.given([f"{name}_sd", "sd"]):
            moved = centres | {name: centres[name] + NUDGE * rough[name].unit}
            slopes[name] = np.ravel(curve.at(moved) - curve.at(centres))
    for (one, a), (other, b) in itertools.combinations(slopes.items(), 2):
        if far and abs(a @ b) > COLLINEAR * np.linalg.norm(a) * np.linalg.norm(b):
            raise term.error(
                f"{far[0]} lies so far from 0 that the groups' effects on {one} and {other} cannot "
                f"be told apart. Write center({far[0]}), or give priors for {one}_sd and {other}_sd"
            )


def _fitted(
    curve: Curve,
    whole: np.ndarray,
    link: str,
    priors: list[Prior | None],
    design: Design,
    predictors: list[Predictor],
) -> tuple[np.ndarray, float]:
    """Each parameter's estimate and unit, and the variance that the curve leaves.

    The user's `priors` bound the search, and choose between curves that fit alike.
    """
    rng = np.random.default_rng(0)
    usable = rng.permutation(np.flatnonzero(np.isfinite(whole)))
    y = whole[rows := usable[:MOST_ROWS]]
    noise = y.std() or 1.0
    lower, centre, width, upper = np.array(list(map(_outline, priors))).T[..., None]

    def residuals(values: np.ndarray, rows: np.ndarray = rows) -> np.ndarray:
        fitted = curve.at(dict(zip(curve.parameters, values, strict=True)), rows, link)
        return np.vstack([(fitted - whole[rows, None]) / noise, (values - centre) / width])

    def chosen(curves: list[np.ndarray]) -> np.ndarray:
        rows = _in_whole_groups(usable, design, predictors)[:MOST_ROWS]
        ways = [(k, c) for k, own in enumerate(predictors) for c in _covariances(design, own, rows)]
        if len(curves) == 1 or all(not np.ptp(c) for _, c in ways):
            return curves[0]
        on_rows, scores = functools.partial(residuals, rows=rows), []
        for values in curves:
            left, of_priors = np.split(on_rows(values)[:, 0], [len(rows)])
            slopes = _slopes(on_rows, values)[0, : len(rows)].T
            parts = [np.outer(slopes[k], slopes[k]) * c for k, c in ways]
            scores.append(_log_likelihood(left, parts) - of_priors @ of_priors / 2)
        scores[0] += CLEARLY
        return curves[np.argmax(np.fmax(scores, -np.inf))]

    sizes = np.abs(curve.basis).mean(axis=0)
    sizes = np.r_[1, np.abs(y).max(), sizes[sizes > 0], 1 / sizes[sizes > 0]]
    shape = len(priors), STARTS

    def starts() -> np.ndarray:
        own = rng.choice(sizes, shape) * rng.lognormal(size=shape)
        own *= rng.choice([1, 1, 1, -1], shape)
        return np.where(np.isfinite(width), rng.normal(size=shape) * width + centre, own)

    with np.errstate(all="ignore"):
        values, losses = _descended(residuals, starts(), lower, upper)
        for _ in range(HOPS):
            # The best may have one of two peaks. Keep some of it, and try the data's own places.
            places = rng.choice(np.append(curve.basis[rows], 1), shape)
            ways = [values[:, [losses.argmin()]]] * 3 + [starts(), places, places / 10]
            hopped = _descended(residuals, np.choose(rng.choice(6, shape), ways), lower, upper)
            if ALIKE * hopped[1].min() + 1e-6 < losses.min():
                values, losses = hopped
        if not np.isfinite(losses).any():
            raise InputError(
                f"formula: {curve.name} is not finite at any values that were tried. Check it, or "
                "give its parameters priors that say where they lie."
            )
        best = chosen(_alike(values, losses * (1 + 1e-4 * np.sum(values < 0, axis=0))))
        spread = noise  # The priors weighed too much while all of y's spread counted as noise.
        noise *= max(residuals(best)[: len(y)].std(), 1e-3)
        best = _descended(residuals, best, lower, upper)[0]
        slopes = np.nan_to_num(_slopes(residuals, best)[0, : len(y)]) * noise / spread
        units = 1 / np.sqrt(np.mean(slopes**2, axis=0))
        left = np.sum((noise * residuals(best)[: len(y)]) ** 2) / max(len(y) - len(priors), 1)
    return np.column_stack([best, np.where(np.isfinite(units), units, 1.0)]), float(left)


def _largest_groups(y: np.ndarray, design: Design, predictors: list[Predictor]) -> list[np.ndarray]:
    """For each, `y` with NaN in the other rows. Those of a group share all their parameters."""
    columns = [design.groups(term.columns)[0] for own in predictors for term in own.groups]
    columns += [FixedColumns.of(design, own).matrix for own in predictors]
    for shared in (np.column_stack(columns), *columns):  # or else those of one term
        codes = np.unique(shared, axis=0, return_inverse=True)[1].ravel()
        counts = np.bincount(codes, np.isfinite(y))
        largest = np.argsort(-counts, kind="stable")[:MOST_GROUPS]
        if len(largest := largest[counts[largest] > len(predictors) + 1]) > 1:
            groups = (np.where(np.isfinite(y) & (codes == code), y, np.nan) for code in largest)
            return [own for own in groups if np.nanvar(own) > 0]
    return []


def _alike(values: np.ndarray, losses: np.ndarray) -> list[np.ndarray]:
    """The distinct columns that fit about as well as the best, which comes first."""
    found: list[np.ndarray] = []
    for k in np.argsort(losses, kind="stable"):
        is_new = not any(np.allclose(values[:, [k]], own, 0.1, 0) for own in found)
        if is_new and losses[k] <= ALIKE * losses.min() + 1e-6:
            found.append(values[:, [k]])
    return found[:MOST_CURVES]


def _in_whole_groups(rows: np.ndarray, design: Design, predictors: list[Predictor]) -> np.ndarray:
    """The rows in an order whose start shows how they vary within groups and between them."""
    terms = [term for own in predictors for term in own.groups]
    if not terms:
        return rows
    codes = pd.Series(design.groups(terms[0].columns)[0][rows])
    turns = codes.groupby(codes).cumcount() // (MOST_ROWS // 10)
    return rows[np.lexsort((pd.factorize(codes)[0], turns))]


def _covariances(design: Design, terms: Predictor, rows: np.ndarray) -> Iterator[np.ndarray]:
    """For each way in which a parameter varies, the covariance of these rows, up to a factor."""
    fixed = FixedColumns.of(design, terms)
    yield np.ones((len(rows), len(rows)))
    for matrix in (fixed.matrix, *(part.basis for part in fixed.parts)):
        scaled = (matrix[rows] - matrix[rows].mean(axis=0)) / (np.ptp(matrix, axis=0) + 1e-300)
        yield scaled @ scaled.T
    for term in terms.groups:
        codes = design.groups(term.columns)[0][rows]
        for column in design.matrix(term.effects)[1][rows].T:
            yield np.outer(column, column) * (codes[:, None] == codes)


def _log_likelihood(residuals: np.ndarray, parts: list[np.ndarray]) -> float:
    """Of a normal whose covariance is the best mix of noise and these parts, by MM steps."""
    if not np.isfinite(parts).all() or not 0 < (size := residuals @ residuals) < np.inf:
        return -np.inf
    kept = np.array([own / own.trace() for own in (np.eye(len(residuals)), *parts) if own.any()])
    shares = np.full(len(kept), size / len(kept))
    for _ in range(STEPS // 2):
        inverse = np.linalg.inv(np.tensordot(shares, kept, 1))
        solved = inverse @ residuals
        shares *= np.sqrt(np.abs(kept @ solved @ solved / np.tensordot(kept, inverse)))
        shares[0] = max(shares[0], NUDGE * size)
    return float(np.linalg.slogdet(inverse)[1] - solved @ residuals) / 2


def start_at(model: Regression, rough: Mapping[str, Units]) -> dict[str, Any]:
    """The sites' values at which each of these parameters is about its estimate on every row."""
    start: dict[str, Any] = {}
    if rough and "sigma" in model.scalars and model.scalars["sigma"][0].default_of:
        start["sigma"] = START_NOISE  # Under much noise, a chain could leave the curve.
    for name, units in rough.items():
        own = model.predictors[name]
        start |= {g.site: np.zeros((g.levels, len(g.scale_priors))) for g in own.groupings}
        if priors := own.coefficient_priors:
            eta = np.broadcast_to((units.centre - own.origin) / own.unit, len(own.design))
            lower, _, _, upper = np.array(list(map(_outline, priors))).T
            beta = np.clip(np.linalg.lstsq(own.design, eta)[0], lower, upper)
            sites = vector_sites(f"beta{own.suffix}", priors).items()
            start |= {site: beta[k] for site, k in sites if priors[k[0]].kind in KINDS}
    return start


def _outline(prior: Prior | None) -> tuple[float, float, float, float]:
    """A prior's least value, its centre and width, and its greatest value, just within bounds."""
    if prior and prior.kind == CONSTANT:
        return prior.arguments[0], prior.arguments[0], 1.0, prior.arguments[0]
    if not prior or prior.kind not in KINDS:
        return -np.inf, 0.0, np.inf, np.inf
    from scipy import stats

    law = KINDS[prior.kind].in_scipy(stats, *prior.arguments)
    (least, most), (above, beyond) = law.support(), law.sf(prior.bounds)
    low, centre, high = law.isf(above - (above - beyond) * np.array([0.16, 0.5, 0.84]))
    margin = NUDGE * (high - low)
    lower, upper = max(least, prior.bounds[0]) + margin, min(most, prior.bounds[1]) - margin
    return lower, centre, (high - low) / 2, upper


def _slopes(residuals: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> np.ndarray:
    """(cases, residuals, parameters)"""
    steps, here = NUDGE * np.maximum(np.abs(values), NUDGE), residuals(values)
    moves = np.eye(len(values))[..., None] * steps
    return np.array([(residuals(values + move) - here) / move.sum(axis=0) for move in moves]).T


def _descended(
    residuals: Callable[[np.ndarray], np.ndarray], values: np.ndarray, lower: Any, upper: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Levenberg-Marquardt on every column of `values` at once, and each one's sum of squares."""
    values, damping = np.clip(values, lower, upper), np.ones(values.shape[1])
    losses = np.fmin(np.sum(residuals(values) ** 2, axis=0), np.inf)
    for _ in range(STEPS):
        slopes = np.nan_to_num(_slopes(residuals, values), posinf=0, neginf=0)
        sizes = np.linalg.norm(slopes, axis=1, keepdims=True) + 1e-300
        slopes /= sizes
        normal = slopes.mT @ slopes + damping[:, None, None] * np.eye(len(values))
        steps = np.linalg.solve(normal, slopes.mT @ residuals(values).T[..., None]) / sizes.mT
        trial = np.clip(values - steps[..., 0].T, lower, upper)
        better = (own := np.sum(residuals(trial) ** 2, axis=0)) < losses
        values, losses = np.where(better, trial, values), np.where(better, own, losses)
        damping = np.maximum(damping * np.where(better, 0.2, 5), 1e-10)
    return values, losses
