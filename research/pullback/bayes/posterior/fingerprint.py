"""How stored draws know their model and data again."""

import numpy as np

from pullback.bayes.model.density import Density
from pullback.bayes.model.tracing.containers import arrays_in
from pullback.bayes.posterior.draws import Draws, Fingerprint, evenly, pooled
from pullback.bayes.posterior.method import Method

COMPARED_DRAWS = 9


def fingerprint(density: Density, draws: Draws) -> Fingerprint:
    """Checksums of every term and observation, at two of the draws if all latent sites were kept.

    Two draws need not meet all the data. So each argument has its own, and so have the
    deterministic sites and the density with its discrete sites summed out.
    """
    model = density.source
    latent = evenly(_latent(density, draws) or density.constrain(_fixed_points(density)), 2)
    found = {"checksum": _checksum(model.terms_and_data(latent))}
    if model.summed:
        summed = [density.value_and_grad(x)[0] for x in model.points(latent)]
        found["summed"] = _checksum([np.array(summed)])
    if computed := [name for name in model.names("deterministic") if name in draws or not draws]:
        values = model.at("value", computed, latent)
        found |= {f"site {name}": _checksum([values[name]]) for name in computed}
    for place, array in arrays_in(model.function, model.given).items():
        if array.dtype.kind in "fiub":
            found[f"argument {'.'.join(map(str, place))}"] = _checksum([array])
    return found


def same_fingerprint(one: Fingerprint, other: Fingerprint) -> bool:
    """Whether what both have differs by no more than rounding on another machine could make it."""
    shared = one.keys() & other.keys()
    return all(np.allclose(one[key], other[key], 0, 1e-8 * one[key][0] ** 0.5) for key in shared)


def was_fitted(density: Density, draws: Draws, method: Method, stored: Fingerprint) -> bool:
    """Whether `density` is the one that gave the draws, whose fingerprint was `stored`.

    Draws from before format 3 have no checksum, but they have the log density at each.
    """
    if "checksum" in stored:
        return same_fingerprint(stored, fingerprint(density, draws))
    if latent := _latent(density, draws):
        points = density.source.points(evenly(latent, COMPARED_DRAWS))
        (expected,) = evenly({"": method.per_draw("log_density").ravel()}, COMPARED_DRAWS).values()
    else:
        points, expected = _fixed_points(density), np.array(stored.get("fixed_points"), float)
    found = np.array([density.value_and_grad(x)[0] for x in points])
    agree = np.isclose(found, expected, 1e-9, 1e-5)
    # Most, since a draw next to a bound has lost digits, and a fixed point may have no density.
    return bool(agree.mean() >= 0.5)


def _checksum(arrays: list[np.ndarray]) -> list[float]:
    """How many numbers they hold, and two sums of those with irregular weights."""
    numbers = np.concatenate([array.ravel() for array in arrays], dtype=float)
    # On this scale, large numbers do not drown small ones, and those that are not finite count too.
    numbers = np.arcsinh(np.nan_to_num(numbers, nan=np.pi))
    angles = np.arange(len(numbers), dtype=float) ** 2
    return [len(numbers), *(float(np.sum(numbers * wave(angles))) for wave in (np.cos, np.sin))]


def _latent(density: Density, draws: Draws) -> Draws:
    """The pooled draws of the latent sites, or none unless each has draws of its shape."""
    sites, names = density.source.sites, density.source.names("latent")
    suits = all(name in draws and draws[name].shape[2:] == sites[name].shape for name in names)
    return {name: pooled(draws[name]) for name in names} if suits else {}


def _fixed_points(density: Density) -> np.ndarray:
    return np.sin(np.arange(1, density.size + 1)) * np.array([[0.1], [1.0]])
