"""Roughly how precisely the rows of each level measure its effects.

The estimate only chooses the coordinates in which the effects are sampled. One that is several
times off costs a little speed, and none can change the posterior.
"""

from dataclasses import replace

import numpy as np

from pullback.models.mixed import Grouping, MixedModel

SWEEPS = 10
TYPICAL_SHAPE = 3.0  # of a negative binomial


def with_information(model: MixedModel) -> MixedModel:
    """The same model, its groupings from coarse to fine with `information` and `targets`."""
    if not model.groupings:
        return model
    weights = _row_precisions(model)
    groupings = sorted(model.groupings, key=lambda grouping: grouping.levels)
    information = [_by_level(grouping, weights) for grouping in groupings]
    for k, grouping in reversed(list(enumerate(groupings))):
        targets = None
        if parent := _parent(grouping, groupings[:k]):
            # A level is measured through its children, each of which has its own effect as noise.
            (position, codes), own = parent, information[k][:, 0]
            targets = _linked_means(model, grouping)
            variance = _variance_within(targets, own, codes)
            information[position][:, 0] = np.bincount(codes, own / (1 + own * variance))
        groupings[k] = replace(grouping, information=information[k], targets=targets)
    return replace(model, groupings=groupings)


def _parent(child: Grouping, earlier: list[Grouping]) -> tuple[int, np.ndarray] | None:
    """The finest grouping with intercepts in which the child's intercepts are nested."""
    for position, other in reversed(list(enumerate(earlier))):
        codes = np.zeros(child.levels, int)
        codes[child.codes] = other.codes
        intercepts = np.all(child.design[:, 0] == 1) and np.all(other.design[:, 0] == 1)
        if intercepts and np.array_equal(codes[child.codes], other.codes):
            return position, codes
    return None


def _linked_means(model: MixedModel, grouping: Grouping) -> np.ndarray:
    """Each level's mean response, on the scale of the linear predictor."""
    codes, y = grouping.codes, model.response
    if model.family in ("bernoulli", "binomial"):
        successes, trials = np.bincount(codes, y), np.bincount(codes, model.trials)
        return np.log((successes + 0.5) / (trials - successes + 0.5))
    linked = y if model.family == "gaussian" else np.log(y + 0.5)
    return np.bincount(codes, linked) / np.bincount(codes)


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


def _row_precisions(model: MixedModel) -> np.ndarray:
    """The curvature of each row's log likelihood in its linear predictor, near the best fit."""
    y = model.response
    if model.family == "gaussian":
        return np.full(len(y), 1 / _noise_variance(model))
    if model.family == "poisson":
        return y
    if model.family == "negative_binomial":
        return y / (1 + y / TYPICAL_SHAPE)
    trials = np.ones(len(y)) if model.trials is None else model.trials
    finest = max(model.groupings, key=lambda grouping: grouping.levels).codes
    share = (np.bincount(finest, y) / np.maximum(np.bincount(finest, trials), 1))[finest]
    return trials * share * (1 - share)


def _noise_variance(model: MixedModel) -> float:
    """By least squares on one column at a time, with one more residual of the response's size."""
    residual, rows = model.response.astype(float), len(model.response)
    squares = [np.maximum(_by_level(g, np.ones(rows)), 1e-300) for g in model.groupings]
    for _ in range(SWEEPS):
        for x in model.design.T:
            residual -= x * (x @ residual) / (x @ x)
        for grouping, by_level in zip(model.groupings, squares, strict=True):
            for x, total in zip(grouping.design.T, by_level.T, strict=True):
                slopes = np.bincount(grouping.codes, x * residual, grouping.levels) / total
                residual -= x * slopes[grouping.codes]
    freedom = max(0, rows - model.design.shape[1] - sum(s.size for s in squares))
    return float(residual @ residual + model.response.var()) / (freedom + 1)
