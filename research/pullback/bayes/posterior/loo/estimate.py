"""Leave-one-out and K-fold cross-validation (Vehtari, Gelman and Gabry, arXiv 1507.04544).

Draws from an approximation are weighted towards the posterior (Magnusson et al., arXiv 1904.10679).
"""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from pullback.bayes.posterior.counts import are_counts, settings_of
from pullback.bayes.posterior.diagnostics import plain_r_hat
from pullback.bayes.posterior.draws import Sites
from pullback.bayes.posterior.fitted import Fitted
from pullback.bayes.posterior.loo import directions, matching, psis
from pullback.bayes.posterior.loo.blocks import left_out, over_rows
from pullback.bayes.posterior.loo.elpd import Elpd, Names
from pullback.bayes.posterior.loo.events import Events, events_of
from pullback.bayes.posterior.loo.groups import group_codes
from pullback.bayes.posterior.loo.integrated import OwnLatents
from pullback.bayes.posterior.loo.observations import Observations
from pullback.bayes.posterior.loo.tempering import (
    FEWEST_DRAWS,
    MOST_ERROR,
    effective_draws,
    tempered,
)
from pullback.bayes.posterior.loo.unvisited import MOST_OVERSTATED, Unvisited
from pullback.bayes.posterior.method import Purpose
from pullback.bayes.posterior.refit import affordable, refit, weighted
from pullback.bayes.sampler_settings import check_count, check_seed
from pullback.bayes.streams import stream
from pullback.display.progress import progress as progress_bar
from pullback.errors import InputError

T = TypeVar("T")

MAX_R_HAT = 1.1  # of a held-out log likelihood
MOST_STONES = 200
# A normal row whose own effect adds more to the effective parameters has a true k over 0.6.
MOST_OWN_PARAMETERS = 0.2
# Moment matching ends after so many passes over the draws, or so many failures in a row.
MOST_PASSES, MOST_FAILURES = 300, 5


def loo(
    fitted: Fitted,
    sites: Sites,
    refits: int | None,
    seed: int,
    progress: bool,
    moment_match: bool = False,
) -> Elpd:
    """By importance sampling. Where k is too high, by moment matching and then by `refits`."""
    refits = affordable(fitted.method) if refits is None else refits
    check_count("refits", refits, 0)
    check_seed(seed)
    observations = Observations(fitted, sites)
    key = ("psis", *observations.key)
    if key not in fitted.memo:
        fitted.memo[key] = plain = _by_importance(observations, progress)
        plain.singly = _singly(observations, plain)
        if _is_table(observations, plain):
            fitted.memo[key] = plain.singly
    if moment_match and (key, "matched") not in fitted.memo:
        fitted.memo[key, "matched"] = _matched(observations, fitted.memo[key], progress)
    result: Elpd = copy.deepcopy(fitted.memo[(key, "matched") if moment_match else key])
    _hold_out(
        observations, list(_worst_first(result)[:refits, None]), "row", result, seed, progress
    )
    return result


def kfold(fitted: Fitted, folds: int, groups: Any, sites: Sites, seed: int, progress: bool) -> Elpd:
    """Each of so many random folds is predicted by a refit without it. `groups` are not split."""
    check_count("folds", folds, 2)
    check_seed(seed)
    observations = Observations(fitted, sites)
    rows = np.arange(len(observations))
    units = rows if groups is None else group_codes(observations, groups)
    if (count := units.max() + 1) < 2:
        raise InputError("Cross-validation needs at least two observations, or two groups.")
    result = _blank(observations)
    if groups is None and _is_table(observations, result):
        raise InputError(
            "A fold of a table of counts would take all the observations of an outcome with it. "
            "Use loo(), give `groups`, or fit a row for each observation."
        )
    result.in_sample = _predicted(observations, rows, fitted, summed=True)[0]
    result.folds = stream("folds", seed).permutation(count)[units] % folds
    result.groups = None if groups is None else units
    held = [rows[result.folds == fold] for fold in range(min(folds, count))]
    _hold_out(observations, held, "fold", result, seed, progress)
    return result


def _kept(make: Callable[[Observations], T], observations: Observations) -> T:
    """Made once for a fit."""
    memo, key = observations.fitted.memo, (make, *observations.key)
    if key not in memo:
        memo[key] = make(observations)
    return memo[key]  # type: ignore[no-any-return]


def _blank(observations: Observations) -> Elpd:
    fitted, count = observations.fitted, len(observations)
    if (draws := math.prod(fitted.shape)) < psis.MIN_DRAWS:
        raise InputError(f"Cross-validation needs {psis.MIN_DRAWS} draws, and there are {draws}.")
    notes = list(fitted.method.warnings)
    if factors := observations.left_out:
        notes.insert(
            0,
            f"elpd leaves out the factors {', '.join(map(repr, factors[:8]))}, as if they were "
            "priors. If one holds data, such as censored rows, elpd and any ranking are wrong: "
            "name it in `sites`, beside the observed sites.",
        )
    return Elpd(
        names=Names(observations.name, count),
        pointwise=np.full(count, np.nan),
        in_sample=np.full(count, np.nan),
        pareto_k=np.full(count, np.nan),
        refitted=np.zeros(count, bool),
        matched=np.zeros(count, bool),
        doubtful=np.zeros(count, bool),
        k_limit=psis.k_limit(draws),
        events=events_of(observations),
        notes=notes,
        dropped=fitted.dropped(),
    )


def _by_importance(observations: Observations, progress: bool) -> Elpd:
    result, unvisited = _blank(observations), _kept(Unvisited, observations)
    plain = left_out(observations, np.arange(len(observations)), progress)
    result.pointwise[:], result.in_sample[:], result.pareto_k[:] = plain
    _integrate(observations, result, progress)
    result.pareto_k[unvisited.bounding_rows()] = np.inf
    result.pareto_k[unvisited.rows_that_hide_a_mode(result.pointwise, plain.in_sample)] = np.inf
    return result


def _counted(observations: Observations, result: Elpd) -> Events | None:
    """The one discrete site, if its weights may count its observations."""
    if len(result.events) != 1:
        return None
    ((name, own),) = result.events.items()
    is_discrete = observations.fitted.model.sites[name].discrete
    is_whole = np.array_equal(own.rows, np.arange(len(observations)))
    return own if is_discrete and is_whole and are_counts(own.weights) else None


def _is_table(observations: Observations, result: Elpd) -> bool:
    own = _counted(observations, result)
    if own is None or (predictors := observations.fitted.predictors()) is None:
        return False
    return settings_of(predictors | {"(trials)": own.trials}, own.values, own.weights) is not None


def _singly(observations: Observations, plain: Elpd) -> Elpd | None:
    """With one of each row's observations left out, if the weights may count them."""
    if (own := _counted(observations, plain)) is None:
        return None
    result, rows = copy.deepcopy(plain), np.flatnonzero(own.weights > 1)
    result.counts, counts = own.weights, own.weights[rows]

    def work(span: slice, terms: np.ndarray) -> psis.LeftOut:
        return psis.left_out(terms / counts[span, None], observations.fitted.method.log_weights)

    elpd, in_sample, k = np.hstack([found for _, found in over_rows(observations, rows, work)])
    result.pointwise[rows], result.in_sample[rows] = counts * elpd, counts * in_sample
    result.pareto_k[rows] = k
    return result


def _integrate(observations: Observations, result: Elpd, progress: bool) -> None:
    """Integrate out the rows' own latent variables. Where that fails, k becomes infinite."""
    fitted, own = observations.fitted, _kept(OwnLatents, observations)
    log_weights, xs = fitted.method.log_weights, _kept(Unvisited, observations).xs
    pinned = np.flatnonzero(result.in_sample - result.pointwise > MOST_OWN_PARAMETERS)
    # The search is costly, and needless where the rows' own elements are most of the parameters.
    is_explained = 2 * len(own.rows) > fitted.model.traced.size
    sought = np.setdiff1d(pinned, own.rows) if is_explained else pinned
    directed = directions.with_own_direction(observations, xs) if len(sought) else sought
    result.pareto_k[np.intersect1d(pinned, np.union1d(own.rows, directed))] = np.inf
    result.pareto_k[own.integrable] = np.inf
    blocks = own.over_rows(own.rows, fitted.latent, lambda terms: psis.left_out(terms, log_weights))
    with progress_bar("integrating", len(own.rows), progress and len(own.rows) > 0) as bar:
        done = 0
        for rows, found in blocks:
            result.pointwise[rows], result.in_sample[rows], result.pareto_k[rows] = found
            bar.update(done := done + len(rows))
    if len(directed):
        rows, terms = directions.integrated(observations, own.rows)
        if len(rows):
            result.pointwise[rows], result.in_sample[rows], k = psis.left_out(terms, log_weights)
            # Moment matching would go back to the plain terms, so only a refit may mend these.
            result.pareto_k[rows] = np.where(k > result.row_limits[rows], np.inf, k)


def _worst_first(result: Elpd) -> np.ndarray:
    """The unreliable rows that can be left out whole."""
    rows = result.unreliable
    rows = rows if result.counts is None else rows[result.counts[rows] == 1]
    return rows[np.argsort(-result.pareto_k[rows], kind="stable")]


def _matched(observations: Observations, plain: Elpd, progress: bool) -> Elpd:
    """It begins with the rows that are likeliest to be mended, and gives up where none is."""
    result, rows = copy.deepcopy(plain), _worst_first(plain)[::-1]
    own, is_weighted = _kept(OwnLatents, observations), observations.fitted.method.log_weights.any()
    rows = rows[np.isfinite(plain.pareto_k[rows]) & ~np.isin(rows, own.rows)]
    if not len(rows) or is_weighted or not observations.is_continuous:
        return result
    matcher, limits, failures = matching.Matcher(observations), plain.row_limits, 0
    with progress_bar("matching moments", len(rows), progress) as bar:
        for done, row in enumerate(rows, 1):
            if (elpd := matcher.elpd(row, limits[row])) is None:
                failures += 1
            else:
                result.pointwise[row], result.matched[row], failures = elpd, True, 0
            if failures == MOST_FAILURES or matcher.passes >= MOST_PASSES:
                break
            bar.update(done)
    return result


def _hold_out(
    observations: Observations,
    held: Sequence[np.ndarray],
    purpose: Purpose,
    result: Elpd,
    seed: int,
    progress: bool,
) -> None:
    """Set the elpd of each set of rows from a refit without them."""
    fitted, warned = observations.fitted, list[str]()
    errors, r_hats, overstated = np.zeros((3, len(observations)))
    is_rough, stones = np.zeros(len(observations), bool), affordable(fitted.method, MOST_STONES)
    seeds = itertools.islice(itertools.count(seed + len(held) + 1), stones)
    with progress_bar("refitting", len(held), progress) as bar:
        for done, rows in enumerate(held, 1):
            model = weighted(fitted.model, observations.weights_without(rows))
            again = refit(fitted, model, seed + done, purpose)
            warned += again.method.warnings[:1]
            means, draws, r_hats[rows] = _predicted(observations, rows, again, len(rows) == 1)
            result.pointwise[rows], result.refitted[rows] = means, True
            for row in rows[np.argsort(means)][draws[np.argsort(means)] < FEWEST_DRAWS]:
                exact = not again.method.log_weights.any()
                if exact and (found := tempered(observations, rows, row, again, seeds)):
                    result.pointwise[row], errors[row] = found
                else:
                    is_rough[row] = True
            overstated[rows] = _kept(Unvisited, observations).overstated_by(again, rows)
            bar.update(done)
    largest = errors.max()
    size = f"up to about {largest:.1f}" if largest < math.inf else "perhaps several units"
    doubts = {
        "no draw of the refit allows the value, so elpd is -inf. The true value may be finite, but "
        "is too low for these draws to measure. Use more draws, or a distribution whose support "
        "does not depend on parameters.": np.isneginf(result.pointwise),
        f"fewer than {FEWEST_DRAWS} draws of the refit count, so elpd is probably too low, perhaps "
        "by far. Use more draws.": is_rough,
        f"elpd has a large Monte Carlo error, of {size}. The posterior is very different without "
        "them, and may have several modes. Use more draws, or a model with heavier tails.": (
            errors > MOST_ERROR
        ),
        f"the refit's chains disagree (R-hat over {MAX_R_HAT}), so elpd is rough. Fit with more "
        "warm-up and draws.": r_hats > MAX_R_HAT,
        "the posterior without them has a mode that the refit did not reach, so elpd is too high, "
        f"by roughly {overstated.max():.1f} for the worst. If that mode is implausible, rule it "
        "out by the priors.": overstated > MOST_OVERSTATED,
    }
    for text, doubtful in doubts.items():
        if doubtful.any():
            result.doubtful |= doubtful
            result.notes.append(
                f"For {doubtful.sum():,} of the held-out observations, such as "
                f"{result.names[int(doubtful.argmax())]}, {text}"
            )
    if warned:
        result.notes.append(f"In {len(warned)} of {len(held)} refits: {warned[0]}")


def _predicted(
    observations: Observations, rows: np.ndarray, by: Fitted, summed: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's log mean likelihood in a fit, with its effective draws and its R-hat."""

    def work(terms: np.ndarray) -> tuple[np.ndarray, ...]:
        r_hat = plain_r_hat(terms.reshape(len(terms), *by.shape))  # NaN unless all are finite
        weights = by.method.log_weights
        return psis.log_mean(terms, weights), effective_draws(terms + weights), r_hat

    found = [
        each for _, each in over_rows(observations, rows, lambda _, t: work(t), by.latent, summed)
    ]
    means, draws, r_hats = map(np.concatenate, zip(*found, strict=True))
    held_out = by is not observations.fitted
    for some, each in _kept(OwnLatents, observations).over_rows(rows, by.latent, work, held_out):
        at = rows.searchsorted(some)
        means[at], draws[at], r_hats[at] = each
    return means, draws, r_hats
