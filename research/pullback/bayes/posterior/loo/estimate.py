"""Leave-one-out and K-fold cross-validation (Vehtari, Gelman and Gabry, arXiv 1507.04544).

Draws from an approximation are weighted towards the posterior (Magnusson et al., arXiv 1904.10679).
"""

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pullback.bayes.posterior.diagnostics import plain_r_hat
from pullback.bayes.posterior.draws import Sites, evenly
from pullback.bayes.posterior.fitted import Fitted
from pullback.bayes.posterior.loo import psis
from pullback.bayes.posterior.loo.elpd import Elpd
from pullback.bayes.posterior.loo.observations import Observations
from pullback.bayes.posterior.method import Purpose
from pullback.bayes.posterior.refit import affordable, refit, without
from pullback.bayes.sampler_settings import check_count, check_seed
from pullback.display.progress import progress as progress_bar
from pullback.errors import InputError

MAX_R_HAT = 1.1  # of a held-out log likelihood
SPREAD_DRAWS = 500


def loo(fitted: Fitted, sites: Sites, refits: int | None, seed: int, progress: bool) -> Elpd:
    """By importance sampling, but exactly for up to `refits` rows whose k is the most too high."""
    refits = affordable(fitted.method) if refits is None else refits
    check_count("refits", refits, 0)
    check_seed(seed)
    observations = Observations(fitted, sites)
    if (
        key := ("psis", *map(tuple, observations.parts.values()), *observations.left_out)
    ) not in fitted.memo:
        fitted.memo[key] = _by_importance(observations, progress)
    result: Elpd = copy.deepcopy(fitted.memo[key])
    rows = result.unreliable
    rows = rows[np.argsort(-result.pareto_k[rows], kind="stable")[:refits]]
    _hold_out(observations, list(rows[:, None]), "row", result, seed, progress)
    return result


def kfold(fitted: Fitted, folds: int, groups: Any, sites: Sites, seed: int, progress: bool) -> Elpd:
    """Each of so many random folds is predicted by a refit without it. `groups` are not split."""
    check_count("folds", folds, 2)
    check_seed(seed)
    observations = Observations(fitted, sites)
    rows = np.arange(len(observations))
    units = rows if groups is None else _group_codes(observations, groups)
    if (count := units.max() + 1) < 2:
        raise InputError("Cross-validation needs at least two observations, or two groups.")
    result = _blank(observations)
    result.in_sample = _log_predictive(fitted, observations.pieces(rows))
    result.folds = np.random.default_rng(seed).permutation(count)[units] % folds
    result.groups = None if groups is None else units
    held = [rows[result.folds == fold] for fold in range(min(folds, count))]
    _hold_out(observations, held, "fold", result, seed, progress)
    return result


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
        names=list(map(observations.name, range(count))),
        pointwise=np.full(count, np.nan),
        in_sample=np.full(count, np.nan),
        pareto_k=np.full(count, np.nan),
        refitted=np.zeros(count, bool),
        k_limit=psis.k_limit(draws),
        data=observations.digest(),
        discrete=all(fitted.model.sites[name].discrete for name in observations.sites),
        notes=notes,
    )


def _log_predictive(fitted: Fitted, pieces: Iterable[np.ndarray]) -> np.ndarray:
    """The log of each row's mean likelihood, from pieces of (rows, draws) of its logarithm."""
    weights = fitted.method.log_weights
    weights = weights - psis.log_mean_exp(weights)
    return np.concatenate([psis.log_mean_exp(terms + weights) for terms in pieces])


def _by_importance(observations: Observations, progress: bool) -> Elpd:
    fitted, result, done = observations.fitted, _blank(observations), 0
    with progress_bar("LOO", len(observations), progress) as bar:
        for terms in observations.pieces(np.arange(len(observations))):
            if not (finite := np.isfinite(terms).all(axis=1)).all():
                name = result.names[done + int(finite.argmin())]
                raise InputError(f"The log likelihood of {name} is not finite at every draw.")
            rows = slice(done, done := done + len(terms))
            weights, result.pareto_k[rows] = psis.smoothed(fitted.method.log_weights - terms)
            result.pointwise[rows] = psis.log_mean_exp(weights + terms) + math.log(terms.shape[1])
            result.in_sample[rows] = _log_predictive(fitted, [terms])
            bar.update(done)
    result.pareto_k[_bounding(observations)] = np.inf
    return result


def _bounding(observations: Observations) -> np.ndarray:
    """The rows that alone rule out some values of the parameters, as the largest of a uniform does.

    Without such a row the posterior has mass where there are no draws to weight. They show when the
    draws are spread to twice their distance from their mean.
    """
    model, rows = observations.fitted.model, np.arange(len(observations))
    if not model.traced.size:
        return rows[:0]
    draws = evenly(observations.fitted.latent, SPREAD_DRAWS)
    xs = model.points(draws)
    xs = xs[np.isfinite(xs).all(axis=1)]
    if not len(xs):
        return rows[:0]
    draws = {name: values[: len(xs)] for name, values in draws.items()}
    draws |= model.constrain(2 * xs - xs.mean(axis=0), list(model.traced.shapes))
    count, which, done = np.zeros(len(xs), int), np.zeros(len(xs), int), 0
    with np.errstate(all="ignore"):
        for terms in observations.pieces(rows, draws):
            ruled_out = ~np.isfinite(terms)
            count += ruled_out.sum(axis=0)
            which += rows[done : (done := done + len(terms))] @ ruled_out
    return np.unique(which[count == 1])


def _hold_out(
    observations: Observations,
    held: Sequence[np.ndarray],
    purpose: Purpose,
    result: Elpd,
    seed: int,
    progress: bool,
) -> None:
    """Set the elpd of each set of rows from a refit without them."""
    fitted, unmixed, doubted = observations.fitted, 0, list[str]()
    with progress_bar("refitting", len(held), progress) as bar:
        for done, rows in enumerate(held, 1):
            own = observations.by_site(rows)
            model = without(fitted.model, {p: own[n] for n in own for p in observations.parts[n]})
            again, parts, worst = refit(fitted, model, seed + done, purpose), [], 0.0
            doubted += again.method.warnings[:1]
            for terms in observations.pieces(rows, again.latent, summed=len(rows) == 1):
                parts.append(_log_predictive(again, [terms]))
                if len(finite := terms[np.isfinite(terms).all(axis=1)]):
                    r_hat = plain_r_hat(finite.reshape(len(finite), *again.shape))
                    worst = np.fmax.reduce(r_hat, initial=worst)
            result.pointwise[rows], result.refitted[rows] = np.concatenate(parts), True
            unmixed += int(worst > MAX_R_HAT)
            bar.update(done)
    if len(lost := np.flatnonzero(np.isneginf(result.pointwise))):
        more = f" and {len(lost) - 1:,} more" if len(lost) > 1 else ""
        result.notes.append(
            f"elpd is -inf, since no draw of a refit allows the held-out {result.names[lost[0]]}"
            f"{more}. The true value may be finite, but is too low for these draws to measure. "
            "Use more draws, or a distribution whose support does not depend on parameters."
        )
    if unmixed:
        result.notes.append(
            f"In {unmixed} of {len(held)} refits the chains disagree about a held-out observation "
            f"(R-hat over {MAX_R_HAT}), so elpd is rough. Fit with more warm-up and draws."
        )
    if doubted:
        result.notes.append(f"In {len(doubted)} of {len(held)} refits: {doubted[0]}")


def _group_codes(observations: Observations, groups: Any) -> np.ndarray:
    """`groups` has a label for each term of the likelihood, or names data that have."""
    fitted = observations.fitted
    labels, parts = np.asarray(fitted.column(groups) if isinstance(groups, str) else groups), []
    for name, elements in observations.elements.items():
        shape = fitted.model.sites[name].batch_shape
        if labels.shape != shape[: max(1, labels.ndim)]:
            raise InputError(
                f"groups has shape {labels.shape}, and the observations of {name!r} have {shape}."
            )
        parts.append(labels.ravel()[elements // (math.prod(shape) // labels.size)])
    codes = pd.factorize(np.concatenate(parts))[0]
    if codes.min() < 0:
        raise InputError(f"groups has no label for {observations.name(int(codes.argmin()))}.")
    return codes
