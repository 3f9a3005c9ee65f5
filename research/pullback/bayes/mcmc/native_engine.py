"""Native chains on threads, with progress and Ctrl-C handled by the calling thread."""

import copy
import functools
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from pullback.bayes.mcmc.diagnose import diagnose, probes
from pullback.bayes.mcmc.nuts.chain import Adapts, Chain
from pullback.bayes.mcmc.nuts.metric import Metric
from pullback.bayes.mcmc.nuts.workspace import TRANSITION
from pullback.bayes.mcmc.pilot import Pilot
from pullback.bayes.mcmc.record import STATS, Nuts
from pullback.bayes.model.density import Density
from pullback.bayes.posterior.result import Posterior
from pullback.bayes.reparam.choice import Geometry, geometry_of
from pullback.bayes.reparam.coordinates import Coordinates
from pullback.bayes.sampler_code import advance
from pullback.bayes.sampler_settings import SamplerSettings
from pullback.bayes.verify.by_numpyro import numpyro_warnings
from pullback.bayes.verify.plain import Evaluated, PlainCheck, checked
from pullback.display.progress import progress as progress_bar
from pullback.ir.backends.executable import Executable
from pullback.ir.callbacks import raising
from pullback.native.resources import usable_cores

MAX_THREADS = 32
CHUNK_CELLS = 1 << 20  # unconstrained numbers that a chain holds before it constrains them
POLL_SECONDS = 0.1
GRADIENTS_PER_ITERATION = 64  # of a typical run: four chains, and 16 leapfrog steps
CHECKED_DRAWS = 4  # of each chain, beside its first and last state
# A chain's back end is chosen for as many draws as warm-up had, and anew each time that it has made
# them, for four times as many. So the first draws do not depend on how many are to follow.
LEAST_HORIZON, HORIZON_GROWTH = 100, 4

Watch = Callable[[int, Coordinates, np.ndarray, np.ndarray], None]
"""Is shown a chain's number and coordinates, a batch of its transitions, and their draws."""


@dataclass(frozen=True)
class Tuned:
    """Where a chain stopped, for a later run of the same density to go on from.

    `position` and `metric` are in the `coordinates`, and `point` is the model's own vector.
    A user's own tuning says what warm-up `adapts`, and `is_warm` unless warm-up is still to come.
    """

    coordinates: Coordinates
    position: np.ndarray
    metric: Metric
    step_size: float
    point: np.ndarray
    adapts: Adapts | None = None
    is_warm: bool = True


class _Job:
    """What the threads share. Each writes only the rows of its own chain."""

    def __init__(
        self,
        density: Density,
        geometry: Geometry,
        settings: SamplerSettings,
        one_draw: dict[str, np.ndarray],
        tuned: list[Tuned | None],
        watch: Watch | None,
    ) -> None:
        self.tuned, self._watch = tuned, watch
        self.density, self.geometry, self.settings = density, geometry, settings
        self.stop, self.interrupted = np.zeros(1, np.uint8), False
        self.pilot = Pilot(geometry, settings, self.stop)
        self.coordinates = geometry.coordinates  # those in which warm-up ended
        self.starts: list[Evaluated] = []  # the first chain's, in each set of coordinates
        self.evaluated: list[list[Evaluated]] = [[] for _ in range(settings.chains)]
        self.probes: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        shape = (settings.chains, settings.draws)
        self.draws = {name: np.empty(shape + v.shape[1:], v.dtype) for name, v in one_draw.items()}
        self.transitions = np.zeros((settings.chains, settings.draws * settings.thin), TRANSITION)
        self.kept = np.zeros(settings.chains, int)
        self.unrecorded_steps = np.zeros(settings.chains, int)
        self.seconds = np.zeros((settings.chains, 2))
        self.warm: list[int] = []  # the chains that are past warm-up
        self._running: dict[int, Chain] = {}
        self._finished: list[int] = []
        self._density_lock = threading.Lock()
        cells = max(density.size, sum(value.size for value in one_draw.values()))
        self._chunk = max(1, CHUNK_CELLS // cells)

    def iterations(self) -> int:
        return sum(self._finished) + sum(chain.iteration for chain in self._running.copy().values())

    def gradients(self) -> int:
        return int(self.unrecorded_steps.sum() + self.transitions["steps"].sum())

    def run_chain(self, index: int, start: np.ndarray, rng: np.random.Generator) -> None:
        if self.stop[0]:
            return
        settings, began = self.settings, time.perf_counter()
        chain, coordinates = self._warm_chain(index, start, rng)
        warmed = time.perf_counter()
        self.coordinates = coordinates
        self.warm.append(index)
        noise = rng.spawn(1)[0]  # apart from the chain's, so that the chunks' size has no effect
        made, wanted = 0, settings.draws * settings.thin
        horizon, evaluated = max(settings.warmup, LEAST_HORIZON), self.evaluated[index]
        evaluated.append(_state_of(chain, coordinates))
        while made < wanted and not self.stop[0]:
            if made == horizon:
                horizon *= HORIZON_GROWTH
                chain.switch_to(self._executable(coordinates, horizon))
            count = min(wanted - made, horizon - made, self._chunk)
            rows, transitions = chain.draw(count, self.geometry.repeats)
            if len(rows):
                stride = math.ceil(wanted / CHECKED_DRAWS)
                evaluated += [
                    Evaluated(coordinates, rows[i].copy(), transitions["log_density"][i].item())
                    for i in range((stride // 2 - made) % stride, len(rows), stride)
                ]
                positions, gaps = coordinates.restore(rows, noise)
                transitions["log_density"] += gaps
                self.transitions[index, made : made + len(rows)] = transitions
                self._keep(index, positions[-(made + 1) % settings.thin :: settings.thin])
                if not made or (transitions["diverging"].any() and not len(self.probes[index][1])):
                    self.probes[index] = probes(positions, transitions["diverging"])
                made += len(rows)
                self.tuned[index] = Tuned(
                    coordinates, chain.position, chain.metric, chain.step_size, positions[-1].copy()
                )
        evaluated.append(_state_of(chain, coordinates))
        self.unrecorded_steps[index] += chain.unrecorded_steps
        self.seconds[index] = warmed - began, time.perf_counter() - warmed
        self._finished.append(self._running.pop(index).iteration)

    def _warm_chain(
        self, index: int, start: np.ndarray, rng: np.random.Generator
    ) -> tuple[Chain, Coordinates]:
        settings, coordinates = self.settings, self.geometry.coordinates
        if tuned := self.tuned[index]:
            chain = self._start(index, tuned.coordinates, tuned.position, rng)
            chain.take_over(tuned.metric, tuned.step_size, tuned.adapts)
            if tuned.is_warm:
                self._finished.append(settings.warmup)
            else:
                chain.warm_up(settings.warmup, settings.metric)
            return chain, tuned.coordinates
        chain = self._start(index, coordinates, start[coordinates.positions], rng)
        if centred := self.pilot.warm_up(index, chain):
            self.unrecorded_steps[index], coordinates = chain.unrecorded_steps, centred.coordinates
            self._finished.append(done := chain.iteration)
            chain = self._start(index, coordinates, centred.enter(chain.position), rng)
            chain.warm_up(settings.warmup - done, settings.metric)
        return chain, coordinates

    def _start(
        self, index: int, coordinates: Coordinates, start: np.ndarray, rng: np.random.Generator
    ) -> Chain:
        settings = self.settings
        chain = self._running[index] = Chain(
            self._executable(coordinates, max(settings.warmup, LEAST_HORIZON)),
            start,
            rng,
            target_accept=settings.target_accept,
            max_depth=settings.max_depth,
            stop=self.stop,
            refine_steps=self.geometry.refines_steps,
        )
        if self._watch:
            chain.watch = functools.partial(self._watch, index, coordinates)
        if index == 0:
            self.starts.append(_state_of(chain, coordinates))
        return chain

    def _executable(self, coordinates: Coordinates, draws: int) -> Executable:
        """Not chosen by the number of chains or threads, which must not change a chain's draws."""
        settings = self.settings
        gradients = GRADIENTS_PER_ITERATION * (settings.warmup + draws)
        spare = min(settings.threads or MAX_THREADS, usable_cores()) // settings.chains
        return coordinates.native(gradients=gradients, threads=max(1, spare))

    def _keep(self, index: int, positions: np.ndarray) -> None:
        if not len(positions):
            return
        with self._density_lock:
            values = self.density.constrain(positions, list(self.draws))
        first, last = self.kept[index], self.kept[index] + len(positions)
        for name, array in self.draws.items():
            array[index, first:last] = values[name]
        self.kept[index] = last


def run_native(
    density: Density,
    settings: SamplerSettings,
    starts: Sequence[np.ndarray],
    rngs: Sequence[np.random.Generator],
    one_draw: dict[str, np.ndarray],
    progress: bool,
    tuned: list[Tuned | None] | None = None,
    watch: Watch | None = None,
) -> Posterior:
    """Run every chain. `one_draw` gives the sites to keep, with their shapes and types.

    By default all chains run at once, even on fewer cores: the system then balances the load,
    and an interrupted run has draws from every chain.
    """
    advance.code.load()
    began = time.perf_counter()
    last_states = tuned or [None] * settings.chains

    def run(density: Density, check: PlainCheck | None) -> _Job:
        if not check:
            last_states[:] = [None] * settings.chains  # they belong to the wrong program
        reparameterize = bool(check) and settings.reparameterize and settings.warmup > 0
        geometry = geometry_of(density, reparameterize, starts)
        job = _Job(density, geometry, settings, one_draw, last_states, watch)
        _run_chains(job, starts, copy.deepcopy(rngs), progress, check)
        return job

    job, warnings = checked(density, run)
    if not job.interrupted:
        points = np.concatenate([typical for typical, _ in job.probes.values()])
        warnings += numpyro_warnings(job.density, points, time.perf_counter() - began)
    chains, count = _largest_block(job.kept)
    transitions = job.transitions[chains, : count * settings.thin]
    warmup, sampling = job.seconds[chains].mean(axis=0).tolist()
    probed = [job.probes[index] for index in sorted(job.probes)]
    record = Nuts(
        stats={name: np.ascontiguousarray(transitions[name]) for name in STATS},
        settings=settings,
        gradients=job.gradients(),
        seconds={"warmup": warmup, "sampling": sampling},
        interrupted=job.interrupted,
        notes=list(job.coordinates.notes),
        warnings=warnings,
        model_diagnostics=diagnose(job.density, job.coordinates, probed),
    )
    draws = {name: array[chains, :count] for name, array in job.draws.items()}
    return Posterior.of(density, draws, record)


def _run_chains(
    job: _Job,
    starts: Sequence[np.ndarray],
    rngs: Sequence[np.random.Generator],
    progress: bool,
    check: PlainCheck | None,
) -> None:
    """This thread shows progress, takes Ctrl-C, and checks the start while the chains run."""
    settings = job.settings
    total = settings.chains * (settings.warmup + settings.draws * settings.thin)
    pool = ThreadPoolExecutor(settings.threads or MAX_THREADS, "pullback-chain")
    run_chain = raising(on_error=lambda: job.stop.fill(1))(job.run_chain)
    futures = []
    with progress_bar("sampling", total, progress) as bar, _one_blas_thread(job.coordinates):
        try:
            for index, (start, rng) in enumerate(zip(starts, rngs, strict=True)):
                futures.append(pool.submit(run_chain, index, start, rng))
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
    if not job.kept.any():
        raise KeyboardInterrupt
    if check:
        check.at_draws([each for chain in job.evaluated for each in chain], job.gradients())


def _state_of(chain: Chain, coordinates: Coordinates) -> Evaluated:
    return Evaluated(coordinates, chain.position, chain.log_density, chain.gradient)


def _one_blas_thread(coordinates: Coordinates) -> AbstractContextManager[object]:
    """Else a chain that has tuned its metric would raise the count under another's gradient."""
    calls_blas = any(each.kernel == "routines" for each in coordinates.program.instructions)
    return threadpool_limits(1, "blas") if calls_blas else nullcontext()


def _largest_block(kept: np.ndarray) -> tuple[slice | np.ndarray, int]:
    """The chains and the common length that keep the most draws."""
    count = max(sorted(kept), key=lambda length: length * np.sum(kept >= length))
    chains = np.flatnonzero(kept >= count)
    return slice(None) if len(chains) == len(kept) else chains, int(count)
