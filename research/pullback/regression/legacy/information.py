"""How precisely each level's rows measure its effects, as formats 1 and 2 estimated it.

They centred group effects partly by this estimate. That left the posterior as it is, but changed
the log density that they stored with each draw. So nothing here may change.
"""

import numpy as np

from pullback.regression.families.family import COUNTS, OUTCOMES, SUCCESSES
from pullback.regression.families.links import LINKS
from pullback.regression.model import LinearPredictor, Regression
from pullback.regression.terms.groups import Grouping

SWEEPS = 10
TYPICAL_SHAPE = 3.0  # of a negative binomial


def information(model: Regression, made_in_format: int) -> dict[str, np.ndarray]:
    """(levels, effects) for each grouping that was partly centred, by its suffix."""
    mean, first = model.predictors.get("mu"), made_in_format == 1
    if mean is None or not mean.groupings or (model.family.name == "gaussian" and not first):
        return {}
    finest = max(mean.groupings, key=lambda grouping: grouping.levels)
    if (rows := _working_rows(model, mean, finest)) is None:
        return {}
    groupings = sorted(mean.groupings, key=lambda grouping: grouping.levels)
    found = [_by_level(grouping, rows[1]) for grouping in groupings]
    for k, child in reversed(list(enumerate(groupings))):
        if parent := _parent(child, groupings[:k]):
            # A level is measured through its children, each of which has its own effect as noise.
            (position, codes), own, working = parent, found[k][:, 0], rows[0]
            if first and model.family.domain.discrete:  # It pooled by child, and ignored offsets.
                working = (_working_rows(model, mean, child) or rows)[0] + mean.origin
            means = np.bincount(child.codes, working) / np.bincount(child.codes)
            variance = _variance_within(means, own, codes)
            found[position][:, 0] = np.bincount(codes, own / (1 + own * variance))
    return {grouping.suffix: own for grouping, own in zip(groupings, found, strict=True)}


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


def _working_rows(
    model: Regression, mean: LinearPredictor, pooled: Grouping
) -> tuple[np.ndarray, np.ndarray] | None:
    """Roughly each row's best eta, and the curvature there of its log likelihood."""
    y, family, seen = model.response, model.family, model.observation
    if family.domain in (OUTCOMES, SUCCESSES):
        trials = np.ones(len(y)) if seen.trials is None else seen.trials
        won, played = (np.bincount(pooled.codes, own)[pooled.codes] for own in (y, trials))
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
