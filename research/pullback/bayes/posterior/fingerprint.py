"""How stored draws know their model and data again."""

import numpy as np

from pullback.bayes.model.density import Density
from pullback.bayes.model.traced_model import same_checksum
from pullback.bayes.posterior.draws import Draws, evenly, pooled
from pullback.bayes.posterior.method import Method

COMPARED_DRAWS = 9


def fingerprint(density: Density, draws: Draws) -> dict[str, list[float]]:
    """Of every term and observation, at two of the draws if all latent sites were kept."""
    latent = _latent(density, draws) or density.constrain(_fixed_points(density))
    return {"checksum": density.source.checksum(evenly(latent, 2))}


def was_fitted(
    density: Density, draws: Draws, method: Method, stored: dict[str, list[float]]
) -> bool:
    """Whether `density` is the one that gave the draws, whose fingerprint was `stored`.

    Draws from before format 3 have no checksum, but they have the log density at each.
    """
    if "checksum" in stored:
        return same_checksum(stored["checksum"], fingerprint(density, draws)["checksum"])
    if latent := _latent(density, draws):
        points = density.source.points(evenly(latent, COMPARED_DRAWS))
        (expected,) = evenly({"": method.per_draw("log_density").ravel()}, COMPARED_DRAWS).values()
    else:
        points, expected = _fixed_points(density), np.array(stored.get("fixed_points"), float)
    found = np.array([density.value_and_grad(x)[0] for x in points])
    agree = np.isclose(found, expected, 1e-9, 1e-5)
    # Most, since a draw next to a bound has lost digits, and a fixed point may have no density.
    return bool(agree.mean() >= 0.5)


def _latent(density: Density, draws: Draws) -> Draws:
    """The pooled draws of the latent sites, or none unless each has draws of its shape."""
    sites, names = density.source.sites, density.source.names("latent")
    suits = all(name in draws and draws[name].shape[2:] == sites[name].shape for name in names)
    return {name: pooled(draws[name]) for name in names} if suits else {}


def _fixed_points(density: Density) -> np.ndarray:
    return np.sin(np.arange(1, density.size + 1)) * np.array([[0.1], [1.0]])
