"""Whether a smooth has basis functions enough, as mgcv's `k.check` asks.

A pattern that is too fine for the basis leaves no trace in the smooth's own parameters. It stays in
the residuals, which are then alike in neighbouring rows.
"""

import numpy as np

from pullback.regression.build import Specification
from pullback.regression.predict import Options, PredictedRows, Prediction
from pullback.regression.terms.surface import Surface
from pullback.regression.terms.term import Draws

DRAWS, MOST_CORRELATION, STANDARD_ERRORS = 40, 0.25, 5.0


def coarse_smooths(spec: Specification, draws: Draws) -> list[str]:
    """A warning for each smooth of the mean along which the residuals are correlated."""
    model, design = spec.model, spec.design
    formula = spec.layout.parsed()
    means = map(formula.predictor, [*(model.family.responses or ["mu"]), *formula.inner])
    smooths = {s.text: s for own in means for s in own.specials if isinstance(s, Surface)}
    if not smooths or model.family.has_categories or model.observation.censored is not None:
        return []
    rows = PredictedRows(Prediction(spec.layout, draws, Options()).thinned(DRAWS), design)
    fitted = np.concatenate([mean.mean(axis=1) for _, mean, _ in rows.responses()])
    trials = model.observation.trials
    residuals = model.response / (1 if trials is None else np.maximum(trials, 1)) - fitted
    if not np.isfinite(residuals).all():
        return []
    # Shuffled, since rows with the same inputs may be in an order that means something else.
    order = np.random.default_rng(0).permutation(len(design))
    residuals, found = residuals.reshape(len(design), -1)[order], []
    for smooth in smooths.values():
        x = np.column_stack([design.vector(own) for own in smooth.inputs])[order]
        one, other = _neighbours(x)
        correlation = max(_correlation(own[one], own[other]) for own in residuals.T)
        if correlation > MOST_CORRELATION:
            found.append(
                f"The residuals of rows that are neighbours in {smooth.text} are correlated, so "
                "the curve may be too smooth. Raise its k, or add what else such rows share, as "
                "with ar() or a group."
            )
    return found


def _neighbours(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of rows that follow each other along the last input, within strips of the first."""
    strips = np.zeros(len(x), np.intp)
    if x.shape[1] > 1:
        edges = np.quantile(x[:, 0], np.linspace(0, 1, int(len(x) ** 0.5)))
        strips = np.searchsorted(edges, x[:, 0])
    order = np.lexsort((x[:, -1], strips))
    return order[:-1], order[1:]


def _correlation(one: np.ndarray, other: np.ndarray) -> float:
    """Or 0, if chance explains it. Its standard error holds however unequal the rows' spreads."""
    products = (one - one.mean()) * (other - other.mean())
    if products.sum() <= STANDARD_ERRORS * np.linalg.norm(products):
        return 0.0
    return float(products.mean() / one.std() / other.std())
