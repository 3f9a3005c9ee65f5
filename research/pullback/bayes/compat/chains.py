"""The native chains behind an `MCMC`: their start, their warm-up and their draws.

Warm-up and sampling are always two runs of the sampler, each seeded by the key that NumPyro's state
would hold then. So `warmup` followed by `run` gives the draws of `run` alone.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pullback.bayes.compat.kernel import LoweredKernel
from pullback.bayes.compat.states import Fields, Stop, fields_of
from pullback.bayes.compat.tuning import Blocks, Tuning
from pullback.bayes.mcmc.job import Tuned, Watch
from pullback.bayes.mcmc.nuts.chain import Adapts
from pullback.bayes.mcmc.nuts.workspace import TRANSITION
from pullback.bayes.mcmc.record import STATS, Nuts
from pullback.bayes.mcmc.sample import run_sampler
from pullback.bayes.mcmc.starts import Init, find_starts
from pullback.bayes.model.outputs import Outputs
from pullback.bayes.posterior.result import Posterior
from pullback.bayes.reparam.coordinates import Coordinates
from pullback.bayes.sampler_settings import SamplerSettings
from pullback.bayes.streams import stream
from pullback.errors import InputError, Unsupported
from pullback.settings import validated

_FEWEST_FOR_METRIC = 20  # transitions of warm-up, under which NumPyro keeps a given matrix too
_FIXED = Adapts(step_size=False, metric=False)


class Chains:
    """`warm` them up or `resume` them, and then `draw`. Each step leaves them at a new `stop`."""

    stop: Stop

    def __init__(self, mcmc: Any, target: LoweredKernel) -> None:
        self._mcmc, self._kernel, self.target = mcmc, mcmc.sampler, target
        kernel, depth = self._kernel, self._kernel._max_tree_depth
        self._blocks = Blocks(target, kernel._dense_mass, kernel._inverse_mass_matrix)
        self._warmup_depth, depth = depth if isinstance(depth, tuple | list) else (depth, depth)
        values = {
            "chains": int(mcmc.num_chains),
            "warmup": mcmc.num_warmup,
            "draws": mcmc.num_samples // mcmc.thinning,
            "thin": mcmc.thinning,
            "target_accept": float(kernel._target_accept_prob),
            "metric": self._blocks.metric_kind,
        }
        try:
            validated(SamplerSettings, values | {"max_depth": int(self._warmup_depth)}, "MCMC")
            self._settings = validated(SamplerSettings, values | {"max_depth": int(depth)}, "MCMC")
        except InputError as error:
            raise Unsupported(str(error)) from None
        self._warmup: Any = None  # its record

    def warm(self, key: np.ndarray, z: Any, collect: bool = False) -> tuple[np.ndarray, Fields]:
        """From `z` or the kernel's strategy. Gives the points and fields, if it is to `collect`."""
        target, count = self.target, self._settings.warmup
        seeds = np.random.SeedSequence([*key, 0]).generate_state(3).tolist()
        init = target.starts(seeds[0]) if z is None else target.points(z)
        given, adapts = self._given()
        tuned: list[Any] = [None] * self._settings.chains
        if given:
            rngs = np.random.default_rng(seeds[0]).spawn(len(tuned))
            init = np.array(find_starts(target.density, init, rngs))
            tuned = [self._blocks.tuned(given, x, adapts, is_warm=not count) for x in init]
        stats: Any = np.zeros((len(tuned), 1), TRANSITION)
        history = _History(seeds[2])
        if count and target.density.size:
            changes = {"draws": 1, "thin": 1, "max_depth": int(self._warmup_depth)}
            watch = history if collect else None
            self._warmup = self._run(changes, seeds[1], [], init, tuned, watch).method
            own = [[each.coordinates.native(gradients=1).run(each.position)[0]] for each in tuned]
            stats = self._warmup.stats
            stats = stats | {"energy": _energy(stats, stats["energy"] + own, tuned, seeds[1])}

        @functools.cache
        def tunings() -> list[Tuning]:
            if given and not adapts.metric:
                return [given._replace(step_size=each.step_size) for each in tuned]
            accept = self._settings.target_accept
            found = [self._blocks.learned(each, count, accept, seeds[2]) for each in tuned]
            if given and not adapts.step_size:
                return [each._replace(step_size=given.step_size) for each in found]
            return found

        ended = [dataclasses.replace(each, adapts=adapts) for each in tuned]
        self._stop_at(ended, tunings, [*key, 0], fields_of(stats, count - 1))
        batches = history.batches
        points, transitions = _last(batches, count) if batches else self._at_rest(count)
        return points, fields_of(transitions, 0)

    def resume_native(self, stop: Stop) -> bool:
        """Go on with the chains of an earlier run, unless its density was another."""
        self.target.points(stop.z)  # refuses other sites, or another number of chains
        self.stop = dataclasses.replace(stop, target=self.target)
        return stop.holds_for(self.target.density)

    def resume(self, state: Any) -> bool:
        """Go on with the tuning in NumPyro's state, unless the density has changed at its `z`."""
        density, points = self.target.density, self.target.points(state.z)
        if len(points) == 1:
            state = jax.tree.map(lambda v: np.asarray(v)[None], _without_keys(state))
        now = [-density.interpreted(x)[0] for x in points]
        has_changed = not np.allclose(now, state.potential_energy, 1e-4, 0.05)
        if not np.isfinite(now).all() or (has_changed and self._settings.warmup):
            return False
        steps, matrices = state.adapt_state.step_size, state.adapt_state.inverse_mass_matrix
        if matrices is None:  # as an earlier release pickled it
            return False
        by_block = matrices if isinstance(matrices, dict) else {None: matrices}
        dense = [block for block, matrix in by_block.items() if np.ndim(matrix) == 3]
        dense_mass = bool(dense) if None in by_block else dense
        self._blocks = blocks = Blocks(self.target, dense_mass, matrices)
        given = [
            blocks.given(steps[i], {block: matrix[i] for block, matrix in by_block.items()})
            for i in range(len(points))
        ]
        tuned = [blocks.tuned(*each, _FIXED, True) for each in zip(given, points, strict=True)]
        last = {
            name: np.asarray(getattr(state, name))[:, None] for name in ("i", "mean_accept_prob")
        }
        self._stop_at(tuned, lambda: given, [0], last)
        return True

    def draw(self, key: np.ndarray, sites: list[str]) -> tuple[Posterior, Fields]:
        """The draws of these sites, and the fields of every transition behind them.

        As in NumPyro, the transitions that thinning leaves over come first.
        """
        if spare := self._mcmc.num_samples % self._settings.thin:
            self._draw([*key, 2], sites, {"draws": spare, "thin": 1})
        return self._draw([*key, 1], sites, {})

    def _draw(
        self, words: list[Any], sites: list[str], changes: dict[str, Any]
    ) -> tuple[Posterior, Fields]:
        stop, settings = self.stop, self._settings.model_copy(update=changes)
        seed = int(np.random.SeedSequence(words).generate_state(1)[0])
        tuned: list[Any] = list(stop.tuned)
        batches = defaultdict[int, list[Any]](list)

        def watch(chain: int, _: Coordinates, transitions: np.ndarray, rows: np.ndarray) -> None:
            """The record adds up the steps of the several trajectories behind one draw."""
            by_draw = transitions.reshape(len(rows), -1)
            kinetic = by_draw["energy"][:, -1] + by_draw["log_density"][:, -1]
            batches[chain].append((by_draw["steps"].max(axis=1), kinetic))

        if self.target.density.size:
            starts = np.array([each.point for each in tuned])
            posterior = self._run(changes, seed, sites, starts, tuned, watch)
            steps, kinetic = _last(batches, settings.draws * settings.thin)
            energy = _energy(posterior.stats, kinetic, tuned, seed)
            stats = posterior.stats | {"steps": steps, "energy": energy}
        else:
            posterior = self._without_parameters(settings, seed, sites)
            stats = posterior.stats
        if self._warmup:
            _add_warmup(posterior.method, self._warmup)
        done = int(stop.last["i"][0, -1])
        before = max(done - settings.warmup, 0), stop.last["mean_accept_prob"][:, -1:]
        fields = fields_of(stats, done, *before)
        ended = [dataclasses.replace(each, adapts=stop.tuned[0].adapts) for each in tuned]
        self.stop = Stop.at(self.target, ended, stop.dense, stop.tunings, words, fields)
        return posterior, fields

    def _stop_at(
        self, tuned: list[Tuned], tunings: Callable[[], list[Tuning]], seed: list[Any], last: Fields
    ) -> None:
        self.stop = Stop.at(self.target, tuned, self._blocks.dense, tunings, seed, last)

    def _given(self) -> tuple[Tuning | None, Any]:
        """The kernel's tuning and what may change of it, unless warm-up is free to find its own."""
        kernel, count = self._kernel, self._settings.warmup
        adapts = Adapts(bool(kernel._adapt_step_size), bool(kernel._adapt_mass_matrix))
        if not count or not self.target.density.size:
            adapts = _FIXED
        if all(adapts) and kernel._inverse_mass_matrix is None:
            return None, None
        adapts = adapts._replace(metric=adapts.metric and count >= _FEWEST_FOR_METRIC)
        return self._blocks.given(kernel._step_size, kernel._inverse_mass_matrix), adapts

    def _run(
        self,
        changes: dict[str, Any],
        seed: int,
        sites: list[str],
        init: Init,
        tuned: list[Any],
        watch: Watch | None,
    ) -> Posterior:
        density, settings = self.target.density, self._settings
        if tuned[0] and tuned[0].adapts:
            kind = "diagonal" if settings.metric == "auto" else settings.metric
            changes = changes | {"reparameterize": False, "metric": kind}
        settings, kept = settings.model_copy(update=changes), sites or list(density.sites)[:1]
        progress = self._mcmc.progress_bar
        posterior = run_sampler(
            density, settings, seed, kept, init, progress, tuned=tuned, watch=watch
        )
        if posterior.interrupted:
            self._mcmc.posterior = posterior if sites else None
            raise KeyboardInterrupt
        return posterior

    def _at_rest(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The points and transitions of chains that have nothing to move."""
        transitions = np.zeros((self._settings.chains, count), TRANSITION)
        transitions["accept"], transitions["steps"] = 1.0, 1
        return np.zeros((*transitions.shape, 0)), transitions

    def _without_parameters(
        self, settings: SamplerSettings, seed: int, sites: Sequence[str]
    ) -> Posterior:
        """Any latent sites are discrete, and their draws exact."""
        density, shape = self.target.density, (settings.chains, settings.draws)
        transitions = self._at_rest(settings.draws * settings.thin)[1]
        transitions["log_density"] = density.interpreted(np.zeros(0))[0]
        transitions["energy"] = -transitions["log_density"]
        source, xs = density.source, np.zeros((math.prod(shape), 0))
        if source.marginal:
            xs = source.marginal.complete(xs, np.random.default_rng(seed))
        values = Outputs(source.joint, [("value", name) for name in sites])(xs)
        record = Nuts(stats={name: transitions[name] for name in STATS}, settings=settings)
        record.seed = seed
        draws = {name: v.reshape(shape + v.shape[1:]) for (_, name), v in values.items()}
        return Posterior.of(density, draws, record)


class _History:
    """Watches a warm-up, and keeps its draws in the model's own coordinates."""

    def __init__(self, seed: int) -> None:
        self._seed, self.batches = seed, defaultdict[int, list[Any]](list)

    def __call__(
        self, chain: int, coordinates: Coordinates, transitions: np.ndarray, rows: np.ndarray
    ) -> None:
        rng = np.random.default_rng([self._seed, chain, len(self.batches[chain])])
        points, gaps = coordinates.restore(rows.copy(), rng)
        repeats = len(transitions) // len(rows)
        own = transitions[repeats - 1 :: repeats].copy()
        own["log_density"] += gaps
        own["energy"] += _kinetic_of_the_rest(points.shape[1] - rows.shape[1], len(own), rng) - gaps
        self.batches[chain].append((points, own))


def _last(batches: dict[int, list[Any]], count: int) -> tuple[np.ndarray, np.ndarray]:
    """The last so many rows of each chain, from its batches, which are pairs of arrays."""
    chains = [batches[chain] for chain in sorted(batches)]
    first, second = (
        np.array([np.concatenate([batch[part] for batch in own])[-count:] for own in chains])
        for part in range(2)
    )
    return first, second


def _energy(stats: Fields, kinetic: np.ndarray, tuned: Sequence[Tuned], seed: int) -> np.ndarray:
    """The model's own potential plus the `kinetic` energy. The record's is in other coordinates."""
    rngs = stream("momenta", seed).spawn(len(tuned))
    rest = [
        _kinetic_of_the_rest(len(each.point) - len(each.position), kinetic.shape[1], rng)
        for each, rng in zip(tuned, rngs, strict=True)
    ]
    return np.asarray(kinetic + rest - stats["log_density"])


def _kinetic_of_the_rest(size: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Parameters that are integrated out are drawn exactly, and so is their kinetic energy."""
    return rng.gamma(size / 2, size=count)


def _without_keys(state: Any) -> Any:
    adapted = state.adapt_state._replace(rng_key=None, mm_state=None)
    return state._replace(rng_key=None, adapt_state=adapted)


def _add_warmup(record: Any, warmup: Nuts) -> None:
    record.gradients += warmup.gradients
    record.notes = list(dict.fromkeys([*warmup.notes, *record.notes]))
    record.warnings = list(dict.fromkeys([*warmup.warnings, *record.warnings]))
    record.seconds = {k: v + warmup.seconds.get(k, 0.0) for k, v in record.seconds.items()}
