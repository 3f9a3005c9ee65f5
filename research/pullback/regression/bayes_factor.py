"""The Savage-Dickey Bayes factor of an equality, from draws of the posterior and of the prior."""

from collections.abc import Callable

import numpy as np

ROOTS, HALVINGS = 100, 60
NEAREST, REACH = 100, 0.35  # Of the 100 draws nearest to a point, 10 lie within 0.1 of the way.
WINDOW = 0.7  # the share of the posterior's draws that the ratio is fitted to
PLATEAU = 1e-3  # A claim that holds exactly at this share of the draws is about a region.
FLAT = 400  # A prior with fewer draws among those is flat there.


class NotEstimable(Exception):
    """Its text is the cause, as the end of a sentence on the ratio."""


def linear_form(
    difference: Callable[[np.ndarray], np.ndarray], points: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """A linear function of (draws, parameters) that is 0 where `difference` is, among `points`.

    So `exp(a) = 1` is judged as `a = 0` is, and `a / b = 1` as `a = b`. A curved set of zeros has
    no such form, and its Bayes factor would depend on how the claim is written.
    """
    points = points[np.isfinite(difference(points))]
    centre, scale = np.median(points, axis=0), np.subtract(*np.quantile(points, [0.9, 0.1], axis=0))
    scale = np.where(scale > 0, scale, 1.0)

    def columns(at: np.ndarray) -> np.ndarray:
        return np.column_stack([(at - centre) / scale, np.ones(len(at))])

    values = difference(points)
    plane = columns(points) @ np.linalg.lstsq(columns(points), values)[0]
    if np.allclose(plane, values, 1e-8, 1e-10 * np.median(np.abs(values))):
        return difference
    below, above = (points[side][:ROOTS] for side in (values < 0, values > 0))
    if len(below) and len(above) and np.mean(values == 0) < PLATEAU:
        below, above = (np.resize(own, (ROOTS, len(centre))) for own in (below, above))
        for _ in range(HALVINGS):
            middle = (below + above) / 2
            is_above = difference(middle)[:, None] > 0
            below, above = np.where(is_above, below, middle), np.where(is_above, middle, above)
        jumps = difference(above) - difference(below)
        is_root = jumps < 1e-6 * np.median(np.abs(values))  # and no pole or step
        varies = np.append(np.ptp(points, axis=0) > 0, True)
        if len(roots := columns(middle[is_root])[:, varies]) > varies.sum():
            _, sizes, directions = np.linalg.svd(roots)
            if sizes[-1] < 1e-6 * sizes[0]:
                return lambda at: columns(at)[:, varies] @ directions[-1]
    raise NotEstimable("needs a claim that can be written as a linear one, such as a = 2 * b.")


def savage_dickey(posterior: np.ndarray, prior: np.ndarray) -> float:
    """A quantity's posterior density at 0, over its prior one.

    The ratio is a likelihood, which is smooth where a prior ends or has a peak. So its logarithm is
    fitted as a parabola around 0, by local likelihood, and neither density is estimated.
    """
    from scipy.optimize import minimize

    if not _reaches_zero(prior):
        raise NotEstimable("cannot be estimated, as the prior has next to no mass there.")
    width = np.quantile(np.abs(posterior), WINDOW)
    near, mass = prior[np.abs(prior) < width], 1 / len(prior)
    if len(near) < FLAT:
        nearest = prior[np.argsort(np.abs(prior))[:FLAT]]
        low, high = np.clip([min(0, nearest.min()), max(0, nearest.max())], -width, width)
        near, mass = np.linspace(low, high, FLAT), mass * (high - low) / np.ptp(nearest)
    if not _reaches_zero(posterior):
        # The posterior falls towards 0, so its density there is below its mean on the way.
        distances = np.sort(np.abs(posterior))[: NEAREST // 10]
        count = max(np.sum(np.abs(near) <= distances[-1]), 1)
        bound = len(distances) / len(posterior) / (count * mass)
        raise NotEstimable(
            f"is below about {bound:.1g}: too few draws lie near that point to say how far below."
        )

    def terms(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.vander(values / width, 3), np.maximum(1 - (values / width) ** 2, 0) ** 2

    (own, shares), (powers, kernel) = terms(posterior), terms(near)
    moments, kernel = shares @ own / shares.sum(), kernel * mass * len(posterior) / shares.sum()

    def loss(parabola: np.ndarray) -> tuple[float, np.ndarray]:
        expected = kernel * np.exp(powers @ parabola)
        return expected.sum() - moments @ parabola, expected @ powers - moments

    start = [0, 0, -np.log(kernel.sum())]
    return float(np.exp(minimize(loss, start, jac=True, tol=1e-9).x[-1]))


def _reaches_zero(draws: np.ndarray) -> bool:
    nearest = np.sort(np.abs(draws))[:NEAREST]
    return bool(nearest[len(nearest) // 10] < REACH * nearest[-1])
