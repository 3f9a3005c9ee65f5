"""Roughly how precisely the rows of each level measure its effects.

The estimate only chooses the coordinates in which the effects are sampled. One that is several
times off costs a little speed, and none can change the posterior.
"""

from dataclasses import replace

import numpy as np

from pullback.regression.families.family import COUNTS, OUTCOMES, SUCCESSES
from pullback.regression.families.links import LINKS
from pullback.regression.linear_predictor import Grouping, LinearPredictor
from pullback.regression.model import Regression

SWEEPS = 10
TYPICAL_SHAPE = 3.0  # of a negative binomial


def with_information(model: Regression) -> Regression:
    """The same model, its mean's groupings from coarse to fine with `information` and `targets`.

    A Gaussian model needs none, since the sampler integrates its effects out.
    """
    mean = model.predictors.get("mu")
    if model.family.name == "gaussian":
        return model
    if mean is None or not mean.groupings or (rows := _working_rows(model, mean)) is None:
        return model
    working, weights = rows
    groupings = sorted(mean.groupings, key=lambda grouping: grouping.levels)
    information = [_by_level(grouping, weights) for grouping in groupings]
    for k, grouping in reversed(list(enumerate(groupings))):
        targets = None
        if parent := _parent(grouping, groupings[:k]):
            # A level is measured through its children, each of which has its own effect as noise.
            (position, codes), own = parent, information[k][:, 0]
            targets = np.bincount(grouping.codes, working) / np.bincount(grouping.codes)
            variance = _variance_within(targets, own, codes)
            information[position][:, 0] = np.bincount(codes, own / (1 + own * variance))
        groupings[k] = replace(grouping, information=information[k], targets=targets)
    return replace(model, predictors={**model.predictors, "mu": replace(mean, groupings=groupings)})


def _parent(child: Grouping, earlier: list[Grouping]) -> tuple[int, np.ndarray] | None:
    """The finest grouping with intercepts in which the child's intercepts are nested."""
    for position, other in reversed(list(enumerate(earlier))):
        codes = np.zeros(child.levels, int)
        codes[child.codes] = other.codes
        intercepts = np.all(child.design[:, 0] == 1) and np.all(other.design[:, 0] == 1)
        if intercepts and np.array_equal(codes[child.codes], other.codes):
            return position, codes
    return None


def _variance_within(means: np.ndarray, precisions: np.ndarray, parents: np.ndarray) -> float:
    """The variance of siblings' effects: that of their means, less the typical error."""
    sizes = np.bincount(parents)
    deviations = means - (np.bincount(parents, means) / sizes)[parents]
    variance = deviations @ deviations / max(1, len(means) - len(sizes))
    return max(0.0, variance - 1 / max(float(np.median(precisions)), 1e-300))


def _by_level(grouping: Grouping, weights: np.ndarray) -> np.ndarray:
    columns = grouping.design.T
    sums = [np.bincount(grouping.codes, weights * x**2, grouping.levels) for x in columns]
    return np.column_stack(sums)


def _working_rows(model: Regression, mean: LinearPredictor) -> tuple[np.ndarray, np.ndarray] | None:
    """Roughly each row's best eta, and the curvature there of its log likelihood."""
    y, family, seen = model.response, model.family, model.observation
    if family.domain in (OUTCOMES, SUCCESSES):
        trials = np.ones(len(y)) if seen.trials is None else seen.trials
        finest = max(mean.groupings, key=lambda grouping: grouping.levels).codes
        won, played = np.bincount(finest, y)[finest], np.bincount(finest, trials)[finest]
        share = won / np.maximum(played, 1)
        linked = LINKS[mean.link].apply((won + 0.5) / (played + 1))
        return linked - mean.origin, trials * share * (1 - share)
    if family.domain is COUNTS and mean.link == "log":
        return np.log(y + 0.5) - mean.origin, y / (1 + y / TYPICAL_SHAPE * bool(family.parameters))
    with np.errstate(all="ignore"):
        linked = np.log(y) if family.of_logs else LINKS[mean.link].apply(y)
    if family.domain.discrete or not np.isfinite(linked).all():
        return None
    working = (linked - mean.origin) / mean.unit
    known = 0 if seen.se is None else (seen.se / mean.unit) ** 2
    learnt = seen.se is None or "sigma" in {*model.scalars, *model.predictors}
    return working, np.ones(len(y)) / (known + learnt * _noise_variance(mean, working))


def _noise_variance(model: LinearPredictor, response: np.ndarray) -> float:
    """By least squares on one column at a time, with one more residual of the response's size."""
    residual, rows = response.copy(), len(response)
    squares = [np.maximum(_by_level(g, np.ones(rows)), 1e-300) for g in model.groupings]
    for _ in range(SWEEPS):
        for x in model.design.T:
            residual -= x * (x @ residual) / (x @ x)
        for grouping, by_level in zip(model.groupings, squares, strict=True):
            for x, total in zip(grouping.design.T, by_level.T, strict=True):
                slopes = np.bincount(grouping.codes, x * residual, grouping.levels) / total
                residual -= x * slopes[grouping.codes]
    freedom = max(0, rows - model.design.shape[1] - sum(s.size for s in squares))
    return float(residual @ residual + response.var()) / (freedom + 1)
