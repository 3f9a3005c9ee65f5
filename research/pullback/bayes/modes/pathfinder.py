"""`pathfinder`: draws from normal approximations along several paths of L-BFGS.

See Zhang, Carpenter, Gelman and Vehtari (arXiv 2108.03782). The paths run on the density that NUTS
would start with, so Gaussian effects are integrated out and then drawn exactly. The best normal of
each mode is refined, and the proposal is their mixture, so a mode's weight does not depend on how
many paths found it.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from pullback.bayes.mcmc.nuts.metric import one_blas_thread
from pullback.bayes.mcmc.paths import Normal, Run, best_normal, refined
from pullback.bayes.mcmc.starts import Init, find_starts
from pullback.bayes.model.bound import BoundModel
from pullback.bayes.model.density import Density
from pullback.bayes.modes.approximation import JUDGED_DRAWS, Approximation, judge
from pullback.bayes.modes.search import continuous_density
from pullback.bayes.posterior.loo import psis
from pullback.bayes.posterior.method import Refit
from pullback.bayes.posterior.result import Posterior
from pullback.bayes.reparam.choice import geometry_of
from pullback.bayes.reparam.coordinates import Coordinates
from pullback.bayes.sampler_settings import check_count, check_seed
from pullback.bayes.streams import stream
from pullback.bayes.verify.plain import Evaluated, PlainCheck, checked
from pullback.errors import InputError
from pullback.native.resources import require_memory

ITERATIONS = 1000
NEGLIGIBLE = 10.0  # how far a mode's log mass may lie below the best before the mode is left out
CLOSE = 2.0  # log ratios, or ELBOs, that differ by less are alike
PROPOSED = 4  # for each draw
MIN_EFFECTIVE = 200  # proposals


@dataclass(kw_only=True, eq=False)
class Pathfinder(Approximation):
    """The record of `pathfinder`. `elbos` has the evidence lower bound of each path."""

    name = "pathfinder"
    title = "Pathfinder approximation"

    elbos: list[float]

    def refit(self, request: Refit) -> Posterior:
        paths = len(self.elbos)
        init = request.init(paths)
        return pathfinder(request.density, self.shape[1], request.seed, paths=paths, init=init)

    def description(self) -> str:
        return (
            f"{self.title}: {self.shape[1]:,} draws, resampled from proposals whose importance "
            f"weights have a Pareto k of {self.pareto_k:.2f} and an efficiency of "
            f"{self.efficiency:.0%}."
        )


def pathfinder(
    density: Density | BoundModel,
    draws: int = 1000,
    seed: int = 0,
    *,
    paths: int = 8,
    init: Init = None,
) -> Posterior:
    """Approximate draws by multi-path Pathfinder, resampled by their importance weights.

    Args:
        density: The result of `lower(model, ...)`.
        draws: How many to return. They are taken with replacement from four times as many
            proposals, and from at least 4,000.
        seed: Decides the starts and the draws.
        paths: How many runs of L-BFGS to follow, each from its own start.
        init: Constrained starts for any sites, as one dict or a list with one for each path.

    Returns:
        A posterior with one chain. Its `pareto_k` and `efficiency` say how well the proposals
        cover the posterior, or the mode that they cover worst. A poor cover is a `SamplingWarning`.

    Examples:
        >>> posterior = pb.pathfinder(pb.lower(pb.radon()))
        >>> posterior.draws["sigma"].shape
        (1, 1000)
    """
    began = time.perf_counter()
    check_count("draws", draws)
    check_count("paths", paths)
    check_seed(seed)
    lowered, count = continuous_density(density, "pathfinder"), max(PROPOSED * draws, JUDGED_DRAWS)
    require_memory(32.0 * count * lowered.size, "The proposals", "Ask for fewer draws.")
    starts = find_starts(lowered, init, np.random.default_rng(seed).spawn(paths))

    def run(density: Density, check: PlainCheck | None) -> Posterior:
        geometry, rng = geometry_of(density, bool(check), starts), stream("pathfinder", seed)
        coordinates = geometry.coordinates
        native = coordinates.native(gradients=count + paths * ITERATIONS)
        firsts = np.array(
            starts if isinstance(init, np.ndarray) or init else [*map(geometry.plausible, starts)]
        )
        firsts = firsts[:, coordinates.positions]
        if check:
            check.at_start(Evaluated(coordinates, firsts[0], *native.run(firsts[0])))
        with one_blas_thread():
            normals = [best_normal(native.run, first, rng, ITERATIONS) for first in firsts]
            rows, log_q, modes = _proposals(_modes(native.run, normals, rng), count, rng)
        log_p = np.array([native.run(row)[0] for row in rows])
        chosen = _resampled(log_p - log_q, draws, rng)
        if check:
            found = [Evaluated(coordinates, rows[i], *native.run(rows[i])) for i in chosen[:3]]
            check.at_draws(found, count)
        points, gaps = coordinates.restore(rows[chosen], rng)
        record = _record(coordinates, normals, log_p - log_q, modes, log_p[chosen] + gaps)
        by_site = {name: values[None] for name, values in density.constrain(points).items()}
        return Posterior.of(lowered, by_site, record)

    posterior, doubts = checked(lowered, run)
    record = posterior.method
    record.seed, record.seconds["total"] = int(seed), time.perf_counter() - began
    record.warnings[:0] = doubts
    if isinstance(density, BoundModel):
        posterior.describe_table(density)
    posterior.announce()
    return posterior


def _modes(run: Run, normals: Sequence[Normal], rng: np.random.Generator) -> list[list[Normal]]:
    """For each mode that may have mass: its refined normal, and those of paths that are as good."""
    modes: list[list[Normal]] = []

    def mode_of(normal: Normal) -> list[Normal] | None:
        """The first whose normal accounts for the density at this one's mean."""
        height = run(normal.mean)[0]
        for mode in modes:
            ratio = height - mode[0].log_density(normal.mean[None])[0]
            if ratio < mode[0].elbo + CLOSE * (1 + mode[0].misfit ** 0.5):
                return mode
        return None

    for normal in sorted(normals, key=lambda each: -each.elbo):
        if not np.isfinite(normal.elbo):
            continue
        if not (mode := mode_of(normal)):
            fitted = refined(run, normal, rng)
            if not (mode := mode_of(fitted)):
                modes.append(mode := [fitted])
        if normal.elbo > mode[0].elbo - CLOSE:
            mode.append(normal)
    best = max((mode[0].elbo for mode in modes), default=-np.inf)
    return [mode for mode in modes if mode[0].most_mass() > best - NEGLIGIBLE]


def _proposals(
    modes: Sequence[Sequence[Normal]], count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draws from a mixture that is even over the modes, its log density, and each draw's mode."""
    if not modes:
        raise InputError("No path found a normal whose draws have a density. Use pb.sample.")
    parts = [
        (number, normal, -(-count // (len(modes) * len(mode))))
        for number, mode in enumerate(modes)
        for normal in mode
    ]
    rows = np.vstack([q.draws(rng.standard_normal((n, len(q.mean)))) for _, q, n in parts])
    log_q = logsumexp([q.log_density(rows) + np.log(n) for _, q, n in parts], axis=0)
    return rows, log_q, np.concatenate([np.full(n, number) for number, _, n in parts])


def _resampled(log_ratios: np.ndarray, draws: int, rng: np.random.Generator) -> np.ndarray:
    """Systematically, which repeats no more proposals than their smoothed weights call for."""
    weights = np.exp(psis.smoothed(log_ratios[None])[0][0]) * np.isfinite(log_ratios)
    ends = np.cumsum(weights)
    return rng.permutation(ends.searchsorted((np.arange(draws) + rng.random()) / draws * ends[-1]))


def _record(
    coordinates: Coordinates,
    normals: Sequence[Normal],
    log_ratios: np.ndarray,
    modes: np.ndarray,
    log_p: np.ndarray,
) -> Pathfinder:
    # A mode that is covered poorly gets too little weight to show in the Pareto k of the whole.
    ks, efficiencies = zip(*(judge(log_ratios[modes == m]) for m in np.unique(modes)), strict=True)
    k, efficiency = max(ks), min(judge(log_ratios)[1], *efficiencies)
    record = Pathfinder(
        stats={"log_density": log_p[None]},
        pareto_k=k,
        efficiency=efficiency,
        elbos=[normal.elbo for normal in normals],
        notes=list(coordinates.notes),
    )
    if k > psis.k_limit(len(log_ratios)) or efficiency * len(log_ratios) < MIN_EFFECTIVE:
        record.distrust()
    return record
