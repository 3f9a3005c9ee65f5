"""`pathfinder`: draws from normal approximations along several paths of L-BFGS.

See Zhang, Carpenter, Gelman and Vehtari (arXiv 2108.03782). The paths run on the density that NUTS
would start with, so Gaussian effects are integrated out and then drawn exactly. The best normal of
each mode is refined, and the proposal is their mixture, so a mode's weight does not depend on how
many paths found it. Other effects are centred as warm-up would centre them.
"""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from pullback.bayes.mcmc.nuts.metric import one_blas_thread
from pullback.bayes.mcmc.paths import Normal, Run, best_normal, far_starts, other_modes, refined
from pullback.bayes.mcmc.starts import Init, find_starts
from pullback.bayes.model.bound import BoundModel
from pullback.bayes.model.density import Density
from pullback.bayes.modes.approximation import JUDGED_DRAWS, Approximation, judge
from pullback.bayes.modes.search import continuous_density
from pullback.bayes.posterior.loo import psis
from pullback.bayes.posterior.method import Refit
from pullback.bayes.posterior.result import Posterior
from pullback.bayes.reparam.choice import Centred, Geometry, geometry_of
from pullback.bayes.reparam.coordinates import Coordinates
from pullback.bayes.sampler_settings import check_count, check_seed
from pullback.bayes.streams import stream
from pullback.bayes.verify.plain import Evaluated, PlainCheck, checked
from pullback.errors import InputError
from pullback.native.resources import require_memory

ITERATIONS = 1000
NEGLIGIBLE = 10.0  # how far a mode's log mass may lie below the best before the mode is left out
CLOSE = 2.0  # log ratios, or ELBOs, that differ by less are alike
FEW_MODES = 4  # paths that end in more, and mostly alone, have probably missed some
PROPOSED = 4  # for each draw
LESSON_DRAWS = 48  # from which the centring is learned
MIN_EFFECTIVE = 200  # proposals
# The share of heavy-tailed proposals, and their scale and limit in standard deviations. Further
# out, a solver may be slow and an integral lose its digits.
HEAVY_SHARE, HEAVY_SCALE, HEAVY_LIMIT = 0.3, 4.0, 40.0
HEAVY_ANGLE = np.arctan(HEAVY_LIMIT / HEAVY_SCALE)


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
        init: Initial values for latent sites, as one dict or a list with one for each path.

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
    require_memory(64.0 * count * lowered.size, "The proposals", "Ask for fewer draws.")
    starts = find_starts(lowered, init, np.random.default_rng(seed).spawn(paths))
    given = isinstance(init, np.ndarray) or bool(init)

    def run(density: Density, check: PlainCheck | None) -> Posterior:
        geometry, rng = geometry_of(density, bool(check), starts), stream("pathfinder", seed)
        coordinates, work = geometry.coordinates, count + paths * ITERATIONS
        gradient = coordinates.native(gradients=work).run
        firsts = np.array(starts if given else [*map(geometry.plausible, starts)])
        firsts = firsts[:, coordinates.positions]
        if check:
            check.at_start(Evaluated(coordinates, firsts[0], *gradient(firsts[0])))
        with one_blas_thread():
            normals = [best_normal(gradient, first, rng, ITERATIONS) for first in firsts]
            found = _modes(gradient, normals, [], rng)
            distinct, found = len(found), _with_mass(found)
            is_rugged = not given and distinct > max(FEW_MODES, paths / 2)
            if not given:
                known, point = [mode[0] for mode in found], starts[0].copy()
                point[coordinates.positions] = known[0].mean
                rises = geometry.rises(density, point, finely=is_rugged)
                more = itertools.chain(far_starts(known, rng), rises[:, coordinates.positions])
                others = other_modes(gradient, known, more, rng)
                found = _with_mass(_modes(gradient, others, found, rng))
            # No normal reaches a funnel's neck, and the weights need not show that.
            if geometry.may_centre and (centred := _centred(geometry, found[0][0], work, rng)):
                means = coordinates.restore(np.array([mode[0].mean for mode in found]), rng)[0]
                coordinates = centred.coordinates
                gradient = coordinates.native(gradients=work).run
                again = [best_normal(gradient, x, rng, ITERATIONS) for x in centred.enter(means)]
                found = _with_mass(_modes(gradient, again, [], rng))
            rows, log_q, modes = _proposals(found, count, rng)
        log_p = np.array([gradient(row)[0] for row in rows])
        chosen = _resampled(log_p - log_q, draws, rng)
        if check:
            some = [Evaluated(coordinates, rows[i], *gradient(rows[i])) for i in chosen[:3]]
            check.at_draws(some, count)
        points, gaps = coordinates.restore(rows[chosen], rng)
        record = _record(geometry.coordinates, normals, log_p - log_q, modes, log_p[chosen] + gaps)
        if is_rugged and not record.warnings:  # normals that fit poorly split one mode into many
            record.warnings.append(
                f"The {paths} paths ended in {distinct} different modes, so there are probably "
                "more, and one of those may hold the posterior. Use more paths, or tighter priors."
            )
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


def _modes(
    run: Run, normals: Sequence[Normal], modes: list[list[Normal]], rng: np.random.Generator
) -> list[list[Normal]]:
    """For each mode, the best first: its refined normal, and those of paths that are as good.

    The `normals` join the `modes` that are known already, or add to them.
    """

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
    if not modes:
        raise InputError("No path found a normal whose draws have a density. Use pb.sample.")
    return sorted(modes, key=lambda mode: -mode[0].elbo)


def _with_mass(modes: list[list[Normal]]) -> list[list[Normal]]:
    return [mode for mode in modes if mode[0].most_mass() > modes[0][0].elbo - NEGLIGIBLE]


def _centred(
    geometry: Geometry, normal: Normal, work: int, rng: np.random.Generator
) -> Centred | None:
    """The coordinates that warm-up would learn from the normal, if so many gradients repay it."""
    rows = normal.draws(rng.standard_normal((LESSON_DRAWS, len(normal.mean))))
    total, slopes = geometry.coordinates.native(gradients=1).run_rows(rows)
    if np.isfinite(total) and geometry.is_worth_centring(None, rows, slopes, True, work):
        return geometry.learn(geometry.coordinates, rows, slopes, steps=0.0)
    return None


def _proposals(
    modes: Sequence[Sequence[Normal]], count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draws from a mixture that is even over the modes, its log density, and each draw's mode."""
    parts = [(q, -(-count // (len(modes) * len(mode)))) for mode in modes for q in mode]
    rows = np.vstack([_heavy_draws(q, n, rng) for q, n in parts])
    log_q = logsumexp([_heavy_log_density(q, rows) + np.log(n) for q, n in parts], axis=0)
    return rows, log_q, np.argmax([mode[0].log_density(rows) for mode in modes], axis=0)


def _heavy_draws(normal: Normal, count: int, rng: np.random.Generator) -> np.ndarray:
    """A share of them have a Cauchy marginal in one parameter, and the rest follow it as before.

    A normal's own draws end at four standard deviations, so their weights cannot show mass beyond
    that, as in the long shoulder of a scale towards zero.
    """
    (scale, basis, variances), deviations = normal.metric, _deviations(normal)
    rows = normal.draws(rng.standard_normal((count, len(scale))))
    which = np.resize(rng.permutation(len(scale)), round(HEAVY_SHARE * count))
    heavy = np.arange(len(which)), which
    covariances = basis.T[which] * (variances - 1) @ basis
    covariances[heavy] += 1
    slopes = covariances * scale / (covariances[heavy] * scale[which])[:, None]
    cauchy = HEAVY_SCALE * np.tan(rng.uniform(-HEAVY_ANGLE, HEAVY_ANGLE, len(which)))
    values = normal.mean[which] + deviations[which] * cauchy
    rows[: len(which)] += slopes * (values - rows[heavy])[:, None]
    return rows


def _heavy_log_density(normal: Normal, rows: np.ndarray) -> np.ndarray:
    squares = ((rows - normal.mean) / _deviations(normal)) ** 2
    cauchy = -np.log(2 * HEAVY_ANGLE * (HEAVY_SCALE + squares / HEAVY_SCALE))
    ratios = np.where(squares > HEAVY_LIMIT**2, -np.inf, cauchy + (squares + np.log(2 * np.pi)) / 2)
    heavy = logsumexp(ratios, axis=1) + np.log(HEAVY_SHARE / len(normal.mean))
    return np.asarray(normal.log_density(rows) + np.logaddexp(np.log1p(-HEAVY_SHARE), heavy))


def _deviations(normal: Normal) -> np.ndarray:
    scale, basis, variances = normal.metric
    return np.asarray(scale * np.sqrt(1 + (variances - 1) @ basis**2))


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
