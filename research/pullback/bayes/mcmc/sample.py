"""`sample`: NUTS on a lowered model."""

import os
import time
from collections.abc import Sequence

import numpy as np

from pullback.bayes.mcmc.checkpoint import opened
from pullback.bayes.mcmc.job import Request, Tuned, Watch
from pullback.bayes.mcmc.native_engine import run_native
from pullback.bayes.mcmc.nuts.workspace import TRANSITION
from pullback.bayes.mcmc.starts import Init, find_starts
from pullback.bayes.model.bound import BoundModel
from pullback.bayes.model.density import Density, as_density
from pullback.bayes.model.fallback import fallback_cost
from pullback.bayes.model.traced_model import POINTS
from pullback.bayes.posterior.deferred import made_now, with_deferred
from pullback.bayes.posterior.result import Posterior
from pullback.bayes.sampler_settings import (
    MAX_DENSE_SIZE,
    Engine,
    MetricKind,
    SamplerSettings,
    check_seed,
)
from pullback.display.progress import notify
from pullback.errors import InputError, nearest
from pullback.native.resources import require_memory
from pullback.settings import validated


def sample(
    density: Density | BoundModel,
    chains: int = 4,
    warmup: int = 1000,
    draws: int = 1000,
    seed: int = 0,
    *,
    ess: int | None = None,
    max_draws: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    thin: int = 1,
    sites: Sequence[str] | None = None,
    init: Init = None,
    target_accept: float = 0.8,
    max_depth: int = 10,
    metric: MetricKind = "auto",
    reparameterize: bool = True,
    engine: Engine = "native",
    threads: int | None = None,
    progress: bool = True,
) -> Posterior:
    """Draw from a posterior with NUTS.

    Ctrl-C returns the draws so far, marked `interrupted`; if there are none it is raised as
    usual. Signs that the draws cannot be trusted are issued as `SamplingWarning`s.

    Args:
        density: The result of `lower(model, ...)`.
        chains: How many chains to run.
        warmup: How many iterations of each chain tune the sampler, and are not kept.
        draws: How many draws each chain keeps. With `ess`, this is the minimum.
        seed: The random seed. The draws do not depend on `threads`, and a longer run begins with
            those of a shorter one.
        ess: Go on until every parameter has this effective sample size, in bulk and tail, and
            R-hat shows convergence.
        max_draws: With `ess`, the most draws per chain. By default it is 20 times `draws`, or 20
            times `ess / chains` if that is more.
        checkpoint: A folder that keeps the run as it goes. The same call continues it, after a
            kill or to more draws. Another model, other data or other settings are refused.
        thin: Keep every `thin`-th iteration.
        sites: The latent and deterministic sites to keep; all by default.
        init: Initial values for some or all latent sites, on the model's own scale, as one dict
            or a list with one for each chain.
        target_accept: The target acceptance rate, Stan's `adapt_delta`. Higher means smaller
            steps and fewer divergences.
        max_depth: The maximum tree depth. A trajectory has fewer than `2 ** max_depth` steps.
        metric: The mass matrix: "diagonal", "low_rank", "dense", or "auto" to choose in warm-up.
        reparameterize: Integrate out Gaussian effects and partially centre others, where that
            helps. The draws are still those of the model's own sites.
        engine: `"xla"` runs NumPyro's NUTS instead.
        threads: How many chains run at once; all of them by default, up to 32.
        progress: Show a bar, if the run lasts long enough.

    Returns:
        A `Posterior`, with the `draws` by site, their `summary`, predictions and checks.

    Examples:
        >>> posterior = pb.sample(pb.lower(pb.radon()), ess=1000)
        >>> bool(posterior.summary().ess_bulk.min() >= 1000)
        True
    """
    lowered = as_density(density, "sample")
    values = {
        "chains": chains,
        "warmup": warmup,
        "draws": draws,
        "ess": ess,
        "max_draws": max_draws,
        "thin": thin,
        "target_accept": target_accept,
        "max_depth": max_depth,
        "metric": metric,
        "reparameterize": reparameterize,
        "engine": engine,
        "threads": threads,
    }
    settings = validated(SamplerSettings, values, "sample")
    posterior = run_sampler(lowered, settings, seed, sites, init, progress, checkpoint)
    if isinstance(density, BoundModel):
        posterior.describe_table(density)
    posterior.announce()
    return posterior


def run_sampler(
    density: Density,
    settings: SamplerSettings,
    seed: int,
    sites: Sequence[str] | None = None,
    init: Init = None,
    progress: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    tuned: list[Tuned | None] | None = None,
    watch: Watch | None = None,
) -> Posterior:
    """`sample` for validated settings. It leaves reporting the warnings to the caller.

    A native chain with an entry in `tuned` goes on from it. Each leaves its own last state there.
    """
    began = time.perf_counter()
    _check_request(density, settings, seed)
    if checkpoint is not None and settings.engine != "native":
        raise InputError('A checkpoint needs engine="native".')
    streams = np.random.SeedSequence(int(seed)).spawn(settings.chains)
    rngs = [np.random.Generator(np.random.SFC64(stream)) for stream in streams]
    starts = find_starts(density, init, rngs)
    kept = _kept_sites(density.constrain(starts[0][None], made_now(density.source, sites)), sites)
    _check_memory(kept, settings)
    started = time.perf_counter()

    notes = []
    if settings.engine == "xla":
        from pullback.bayes.mcmc.xla_engine import run_xla

        posterior = run_xla(density, settings, starts, rngs[0], list(kept), progress)
    else:
        if density.residual:
            notes.append(
                f"JAX computes an operation of {', '.join(map(str, density.residual))}. "
                + fallback_cost(density.program)
            )
            if progress:
                notify(notes[-1])
        given = isinstance(init, np.ndarray) or bool(init)
        last_states = tuned or [None] * settings.chains
        request = Request(settings, int(seed), starts, given, rngs, kept, last_states, watch)
        with opened(checkpoint, density, settings, seed, list(kept), starts) as folder:
            posterior = run_native(density, request, folder, progress)
    record = posterior.method
    if POINTS in kept:
        posterior = Posterior.of(density, with_deferred(density.source, posterior.draws), record)
    record.seed, record.notes = int(seed), notes + record.notes
    total = record.seconds.get("total", 0.0) + time.perf_counter() - began
    record.seconds |= {"starts": started - began, "total": total}
    return posterior


def _check_request(density: Density, settings: SamplerSettings, seed: object) -> None:
    if density.size == 0 and density.source.summed:
        raise InputError(
            "All the model's latent sites are discrete, so it needs no NUTS: "
            "density.constrain(np.zeros((4000, 0))) gives 4,000 exact, independent draws."
        )
    if density.size == 0:
        raise InputError("The model has no latent sites, so there is nothing to sample.")
    if settings.metric == "dense" and density.size > MAX_DENSE_SIZE:
        raise InputError(
            f"A dense metric is limited to {MAX_DENSE_SIZE:,} parameters and the model has "
            f'{density.size:,}. Use metric="low_rank".'
        )
    check_seed(seed)


def _kept_sites(
    one_draw: dict[str, np.ndarray], sites: Sequence[str] | None
) -> dict[str, np.ndarray]:
    if sites is None:
        return one_draw
    names = [sites] if isinstance(sites, str) else list(sites)
    if not names:
        raise InputError("sites is empty. Name at least one, or leave it out to keep them all.")
    for name in names:
        if name not in one_draw:
            raise InputError(
                f"sites: {name!r} is not a latent or deterministic site."
                f"{nearest(str(name), one_draw)}"
            )
    return {name: one_draw[name] for name in names}


def _check_memory(one_draw: dict[str, np.ndarray], settings: SamplerSettings) -> None:
    each = sum(value.nbytes for value in one_draw.values()) + settings.thin * TRANSITION.itemsize
    largest = max(one_draw, key=lambda name: one_draw[name].size)
    fewer = "Set a lower max_draws, or keep" if settings.ess else "Keep fewer draws, or"
    advice = f"{fewer} fewer sites (the largest is {largest!r})."
    require_memory(settings.chains * settings.most_draws * each, "The draws", advice)
