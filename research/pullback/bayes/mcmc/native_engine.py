"""Native chains on threads, with progress and Ctrl-C handled by the calling thread."""

import math
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from threadpoolctl import threadpool_limits

from pullback.bayes.mcmc.checkpoint import Checkpoint
from pullback.bayes.mcmc.diagnose import diagnose
from pullback.bayes.mcmc.job import MAX_THREADS, Job, Request
from pullback.bayes.mcmc.missed_modes import on_missed_modes
from pullback.bayes.mcmc.record import STATS, Nuts
from pullback.bayes.model.density import Density
from pullback.bayes.model.traced_model import POINTS
from pullback.bayes.posterior import advice
from pullback.bayes.posterior.deferred import with_deferred
from pullback.bayes.posterior.result import Posterior
from pullback.bayes.reparam.choice import geometry_of
from pullback.bayes.reparam.coordinates import Coordinates
from pullback.bayes.sampler_code import advance
from pullback.bayes.verify.by_numpyro import numpyro_warnings
from pullback.bayes.verify.plain import PlainCheck, checked
from pullback.display.progress import progress as progress_bar
from pullback.ir.callbacks import raising

POLL_SECONDS = 0.1
# A run that falls short of its `ess` grows by the shortfall with a margin, within these factors.
MARGIN, LEAST_GROWTH, MOST_GROWTH = 1.2, 1.5, 4.0


def run_native(
    density: Density, request: Request, checkpoint: Checkpoint | None, progress: bool
) -> Posterior:
    """Run every chain.

    By default all chains run at once, even on fewer cores: the system then balances the load,
    and an interrupted run has draws from every chain.
    """
    advance.load()
    began, settings = time.perf_counter(), request.settings

    def run(density: Density, check: PlainCheck | None) -> tuple[Job, list[str]]:
        if not check:  # what there is belongs to the wrong program
            request.tuned[:] = [None] * settings.chains
            if checkpoint:
                checkpoint.clear()
        reparameterize = bool(check) and settings.reparameterize and settings.warmup > 0
        geometry = geometry_of(density, reparameterize, request.starts)
        job = Job(density, geometry, request, checkpoint if check else None)
        _run_chains(job, progress, check)
        shortfall = _run_to_ess(job, progress, check) if settings.ess else []
        if check:
            check.at_draws([each for own in job.chains for each in own.evaluated], job.gradients())
        return job, shortfall

    (job, shortfall), warnings = checked(density, run)
    probed = [own.probes for own in job.chains if own.probes]
    if not job.interrupted:
        points = np.concatenate([typical for typical, _ in probed])
        warnings += numpyro_warnings(job.density, points, time.perf_counter() - began)
    chains, count = _largest_block(job.kept())
    draws = {name: np.ascontiguousarray(array[chains, :count]) for name, array in job.draws.items()}
    if not (job.interrupted or request.given) and settings.warmup:
        warnings += on_missed_modes(job, [*filter(None, request.tuned)], draws, request.seed)
    transitions = job.transitions[chains, : count * settings.thin]
    warmup, sampling = np.array([own.seconds for own in job.chains])[chains].mean(axis=0).tolist()
    record = Nuts(
        stats={name: np.ascontiguousarray(transitions[name]) for name in STATS},
        settings=job.settings,
        gradients=job.gradients(),
        seconds={"warmup": warmup, "sampling": sampling, "total": job.earlier_seconds},
        interrupted=job.interrupted,
        notes=[*job.coordinates.notes, *(note for own in job.chains for note in own.notes)],
        warnings=warnings + shortfall,
        model_diagnostics=diagnose(job.density, job.coordinates, probed),
    )
    return Posterior.of(density, draws, record)


def _run_to_ess(job: Job, progress: bool, check: PlainCheck | None) -> list[str]:
    """Go on until the draws suffice. Gives a warning if the budget ends first."""
    ess, most = job.settings.ess or 0, job.settings.most_draws
    while not job.interrupted:
        count = job.settings.draws
        draws = {name: array[:, :count] for name, array in job.draws.items()}
        if POINTS in draws:
            draws = with_deferred(job.density.source, draws)
        try:
            ratio, cause = advice.shortfall(draws, ess)
        except KeyboardInterrupt:
            job.interrupted = True
            break
        if not cause:
            break
        if count >= most:
            return [
                f"ess={ess:,} was not reached within the budget of {most:,} draws a chain: "
                f"{cause}. Raise max_draws, unless the other warnings name a cause."
            ]
        growth = np.clip(MARGIN * ratio, LEAST_GROWTH, MOST_GROWTH)
        job.aim_at(min(most, math.ceil(growth * count)))
        _run_chains(job, progress, check)
    return []


def _run_chains(job: Job, progress: bool, check: PlainCheck | None) -> None:
    """This thread shows progress, takes Ctrl-C, and checks the start while the chains run."""
    settings = job.settings
    total = settings.chains * (settings.warmup + settings.draws * settings.thin)
    pool = ThreadPoolExecutor(settings.threads or MAX_THREADS, "pullback-chain")
    run_chain = raising(on_error=lambda: job.stop.fill(1))(job.run_chain)
    futures, job.stop[0] = [], 0
    with progress_bar("sampling", total, progress) as bar, _one_blas_thread(job.coordinates):
        try:
            for index in range(settings.chains):
                futures.append(pool.submit(run_chain, index))
            while True:
                done, pending = wait(futures, POLL_SECONDS, FIRST_EXCEPTION)
                bar.update(min(total, job.iterations()))
                while check and job.starts:
                    check.at_start(job.starts.pop())
                if not pending or any(future.exception() for future in done):
                    break
        except KeyboardInterrupt:
            job.interrupted = True
        finally:
            job.stop[0] = 1
            pool.shutdown(wait=False)
            # A chain in warm-up has nothing to hand over, and may be busy with a large metric.
            wait([futures[index] for index in job.warm.copy() if index < len(futures)])
    for future in futures:
        if future.done():
            future.result()
    if not job.kept().any():
        raise KeyboardInterrupt


def _one_blas_thread(coordinates: Coordinates) -> AbstractContextManager[object]:
    """Else a chain that has tuned its metric would raise the count under another's gradient."""
    calls_blas = any(each.kernel == "routines" for each in coordinates.program.instructions)
    return threadpool_limits(1, "blas") if calls_blas else nullcontext()


def _largest_block(kept: np.ndarray) -> tuple[slice | np.ndarray, int]:
    """The chains and the common length that keep the most draws."""
    count = max(sorted(kept), key=lambda length: length * np.sum(kept >= length))
    chains = np.flatnonzero(kept >= count)
    return slice(None) if len(chains) == len(kept) else chains, int(count)
