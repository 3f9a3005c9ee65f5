"""Climbing to a density's peak, and its curvature there.

L-BFGS runs in rounds. Each after the first works in coordinates that the Hessian has whitened, so
that neither the parameters' units nor their correlations decide how close it gets.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import minimize

from pullback.bayes.mcmc.starts import Init, find_starts
from pullback.bayes.model.density import Density, as_density
from pullback.bayes.sampler_settings import check_count, check_seed
from pullback.errors import InputError
from pullback.ir.backends.executable import Executable

MAX_HESSIAN_SIZE = 2000
ROUNDS, ITERATIONS = 8, 1000
TOLERANCE = 1e-8  # what may be left to gain, in log density: a 7,000th of a standard deviation
FLAT = 1e-8  # the least eigenvalue, with a unit diagonal, that differences of gradients resolve
SAME_HEIGHT = 1e-3


@dataclass(frozen=True)
class Curvature:
    """Minus the Hessian is `vectors @ diag(values) @ vectors.T` in units of `scale`."""

    scale: np.ndarray
    values: np.ndarray
    vectors: np.ndarray

    @property
    def root(self) -> np.ndarray:
        """`root @ root.T` is the covariance, where the density is concave."""
        return self.scale[:, None] * self.vectors / np.sqrt(np.maximum(abs(self.values), FLAT))


@dataclass(frozen=True)
class Peak:
    x: np.ndarray
    log_density: float
    converged: bool
    curvature: Curvature | None  # of a model that is small enough


def continuous_density(model: object, caller: str) -> Density:
    density = as_density(model, caller)
    if not density.size:
        raise InputError("The model has no continuous latent site, so there is no mode to find.")
    return density


def search(density: Density, starts: int, init: Init, seed: int) -> tuple[Peak, list[str]]:
    """The highest peak from so many starts, and the reasons to doubt that it is the mode."""
    check_count("starts", starts)
    check_seed(seed)
    native = density.native(gradients=starts * (ITERATIONS + 4 * density.size))
    points = find_starts(density, init, np.random.default_rng(seed).spawn(starts))
    peaks = [_climb(native, x) for x in points]
    best = max(peaks, key=lambda peak: (peak.converged, peak.log_density))
    doubts = []
    if not best.converged:
        doubts.append(
            "The search did not settle on a peak. The density may grow without bound, as that of "
            "a centred hierarchical model does when its scale goes to zero. Use pb.sample."
        )
    elif best.curvature and best.curvature.values[0] < FLAT:
        flat = density.source.traced.split(abs(best.curvature.vectors[:, 0]))
        sites = [name for name, shares in flat.items() if np.sum(shares**2) > 0.01]
        doubts.append(
            f"The peak is flat in a direction of {', '.join(map(str, sites))}, so other values fit "
            "as well. Give them priors, or centre their predictors."
        )
    gaps = [abs(best.log_density - peak.log_density) for peak in peaks]
    if best.converged and (others := [gap for gap in gaps if gap > SAME_HEIGHT]):
        doubts.append(
            f"{len(others)} of {starts} starts ended elsewhere, the nearest {min(others):.3g} away "
            "in log density, so there may be several modes. Try more starts, or pb.sample."
        )
    return best, doubts


def _climb(native: Executable, x: np.ndarray) -> Peak:
    value, gradient = native.run(x)
    curvature, scale = None, np.ones(len(x))
    for _ in range(ROUNDS):
        before, x = value, _lbfgs(native, x, curvature.root if curvature else None)
        value, gradient = native.run(x)
        left = value - before
        if len(x) <= MAX_HESSIAN_SIZE:
            curvature = _curvature(native, x, _curvature(native, x, scale).scale)
            scale, left = curvature.scale, np.sum((gradient @ curvature.root) ** 2) / 2
            if curvature.values[0] < -1e3 * FLAT:
                continue
        if left < TOLERANCE + 1e-14 * abs(value):
            return Peak(x, value, True, curvature)
    return Peak(x, value, False, curvature)


def _lbfgs(native: Executable, x: np.ndarray, root: np.ndarray | None) -> np.ndarray:
    start = native.run(x)[0]

    def moved(z: np.ndarray) -> Any:
        return x + (z if root is None else root @ z)

    def loss(z: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = native.run(moved(z))
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            return 1.0, np.zeros(len(z))  # worse than the start; infinity would end the search
        return start - value, -(gradient if root is None else gradient @ root)

    options = {"maxiter": ITERATIONS, "ftol": 1e-15, "gtol": 1e-9, "maxls": 50}
    with np.errstate(all="ignore"):
        found = minimize(loss, np.zeros(len(x)), jac=True, method="L-BFGS-B", options=options)
    return moved(found.x) if loss(found.x)[0] <= 0 else x  # type: ignore[no-any-return]


def _curvature(native: Executable, x: np.ndarray, scale: np.ndarray) -> Curvature:
    """By central differences of the gradient, over a small share of each coordinate's `scale`."""
    reach = 1 + abs(x)
    steps = (x + np.clip(1e-4 * scale, 1e-14 * abs(x), 1e-3 * reach)) - x
    below, above = (native.run_rows(x + np.diag(step))[1] for step in (-steps, steps))
    with np.errstate(all="ignore"):
        hessian = (below - above) / (2 * steps[:, None])
        scale = abs(np.diag(hessian)) ** -0.5
        scale = np.where(np.isfinite(scale) & (scale > 0), scale, reach)
        scaled = scale[:, None] * (hessian + hessian.T) / 2 * scale
    return Curvature(scale, *np.linalg.eigh(np.nan_to_num(scaled, posinf=0, neginf=0)))
