"""What a run's threads do: warm each chain up, draw from it, and keep its draws and its state."""

import copy
import functools
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pullback.bayes.mcmc.checkpoint import Checkpoint, Part
from pullback.bayes.mcmc.diagnose import probes
from pullback.bayes.mcmc.nuts.chain import Adapts, Chain
from pullback.bayes.mcmc.nuts.metric import Metric
from pullback.bayes.mcmc.nuts.workspace import TRANSITION
from pullback.bayes.mcmc.pilot import Moment, Pilot
from pullback.bayes.mcmc.record import STATS
from pullback.bayes.mcmc.restarts import Restarts
from pullback.bayes.model.density import Density
from pullback.bayes.reparam.centring import Budget
from pullback.bayes.reparam.choice import Geometry, Lesson
from pullback.bayes.reparam.coordinates import Coordinates
from pullback.bayes.reparam.target import gradient_cost
from pullback.bayes.sampler_settings import SamplerSettings
from pullback.bayes.verify.plain import Evaluated
from pullback.ir.backends.executable import Executable
from pullback.native.resources import usable_cores

MAX_THREADS = 32
CHUNK_CELLS = 1 << 20  # unconstrained numbers that a chain holds before it constrains them
GRADIENTS_PER_ITERATION = 64  # of a typical run: four chains, and 16 leapfrog steps
CHECKED_DRAWS = 4  # of each chain, beside its first and last state
# A chain's back end is chosen for as many draws as warm-up had, and anew each time that it has made
# them, for four times as many. So the first draws do not depend on how many are to follow.
LEAST_HORIZON, HORIZON_GROWTH = 100, 4
SAVE_SECONDS = 5.0  # between a chain's parts of a checkpoint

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
    min_depth: int = 0


class Request(NamedTuple):
    """`given` says that the user chose the `starts`, and `one_draw` has the sites to keep.

    A chain with an entry in `tuned` goes on from it, and each leaves its last state there.
    """

    settings: SamplerSettings
    seed: int
    starts: Sequence[np.ndarray]
    given: bool
    rngs: Sequence[np.random.Generator]
    one_draw: dict[str, np.ndarray]
    tuned: list[Tuned | None]
    watch: Watch | None


@dataclass
class Progress:
    """Of one chain. It has `made` transitions since warm-up, and so many are `saved` on disk.

    `noise` draws the integrated effects, apart from `rng` so that the chunks' size has no effect.
    """

    rng: np.random.Generator
    noise: np.random.Generator
    made: int = 0
    saved: int = 0
    iterations: int = 0  # warm-up included, less those of the chain that is running
    unrecorded_steps: int = 0
    seconds: list[float] = field(default_factory=lambda: [0.0, 0.0])  # of warm-up and sampling
    notes: list[str] = field(default_factory=list)
    probes: tuple[np.ndarray, np.ndarray] | None = None
    evaluated: list[Evaluated] = field(default_factory=list)


class Job:
    """What the threads share. Each writes only its own chain's rows and `Progress`."""

    def __init__(
        self, density: Density, geometry: Geometry, request: Request, checkpoint: Checkpoint | None
    ) -> None:
        self.density, self.geometry, self._request = density, geometry, request
        self.settings, self._tuned, self._checkpoint = request.settings, request.tuned, checkpoint
        self.stop, self.interrupted = np.zeros(1, np.uint8), False
        self.coordinates = geometry.coordinates  # those in which warm-up ended
        self.starts: list[Evaluated] = []  # the first chain's, in each set of coordinates
        self.chains = [Progress(rng, rng.spawn(1)[0]) for rng in copy.deepcopy(request.rngs)]
        shape = len(self.chains), 0
        self.draws = {
            n: np.empty(shape + v.shape[1:], v.dtype) for n, v in request.one_draw.items()
        }
        self.transitions = np.zeros(shape, TRANSITION)
        self.warm: list[int] = []  # the chains that are past warm-up
        self._running: dict[int, Chain] = {}
        self._density_lock = threading.Lock()
        cells = max(density.size, sum(value.size for value in request.one_draw.values()))
        self._chunk = max(1, CHUNK_CELLS // cells)
        self.aim_at(self.settings.draws)

        stored = [self._load(checkpoint, index) if checkpoint else {} for index in range(shape[0])]
        self.earlier_seconds = max(sum(own.seconds) for own in self.chains)  # before a resume
        lessons = next((_lessons(part) for part in stored if part), None)
        scouts = np.random.default_rng([request.seed, 2])
        self._restarts = Restarts(geometry, density.size, scouts, request.given)
        self.pilot = Pilot(geometry, self.settings, self._restarts, lessons)
        for index, part in enumerate(stored):
            if checkpoint and part:
                self._tuned[index] = self._stored_state(checkpoint, part)

    def aim_at(self, draws: int) -> None:
        """Make so many draws of each chain the goal."""
        self.settings = self.settings.model_copy(update={"draws": draws})
        self._make_room(draws * self.settings.thin)

    def iterations(self) -> int:
        running = sum(chain.iteration for chain in self._running.copy().values())
        return running + sum(own.iterations for own in self.chains)

    def kept(self) -> np.ndarray:
        """How many of the wanted draws each chain has."""
        counts = [own.made // self.settings.thin for own in self.chains]
        return np.minimum(counts, self.settings.draws)

    def gradients(self) -> int:
        steps = self.transitions["steps"][:, : self.settings.draws * self.settings.thin].sum()
        unrecorded = sum(own.unrecorded_steps for own in self.chains)
        return int(steps + unrecorded + self._restarts.gradients)

    def run_chain(self, index: int) -> None:
        if self.stop[0]:
            return
        own, began = self.chains[index], time.perf_counter()
        chain, coordinates = self._warm_chain(index)
        chain.refine_steps(self.geometry.refines_steps(coordinates))
        warmed = time.perf_counter()
        own.seconds[0] += warmed - began
        self.coordinates = coordinates
        self.warm.append(index)
        own.evaluated.append(_state_of(chain, coordinates))
        wanted, saved_at = self.settings.draws * self.settings.thin, warmed
        count = 1 if self._checkpoint else self._chunk
        while own.made < wanted and not self.stop[0]:
            began, horizon = time.perf_counter(), self._horizon(own.made)
            count = min(wanted - own.made, horizon - own.made, count)
            is_whole = self._draw(index, chain, coordinates, count)
            own.seconds[1] += (now := time.perf_counter()) - began
            if own.made == horizon and own.made < wanted:
                chain.switch_to(self._executable(coordinates, own.made))
            if not self._checkpoint:
                count = self._chunk
                continue
            # A transition that was stopped has used random numbers, so no state follows from it.
            if is_whole and (own.made in (1, wanted) or now - saved_at > SAVE_SECONDS):
                self._save(self._checkpoint, index, chain)
                saved_at = now
            fitting = count * SAVE_SECONDS / 4 / max(now - began, 1e-9)
            count = int(np.clip(fitting, 1, min(self._chunk, 32 * count)))
        own.evaluated.append(_state_of(chain, coordinates))
        self._retire(index)

    def _draw(self, index: int, chain: Chain, coordinates: Coordinates, count: int) -> bool:
        """Whether all of `count` transitions were made."""
        own, thin = self.chains[index], self.settings.thin
        rows, transitions = chain.draw(count, self.geometry.repeats)
        if not len(rows):
            return False
        stride = math.ceil(self.settings.draws * thin / CHECKED_DRAWS)
        own.evaluated += [
            Evaluated(coordinates, rows[i].copy(), transitions["log_density"][i].item())
            for i in range((stride // 2 - own.made) % stride, len(rows), stride)
        ]
        positions, gaps = coordinates.restore(rows, own.noise)
        transitions["log_density"] += gaps
        self.transitions[index, own.made : own.made + len(rows)] = transitions
        if len(kept := positions[-(own.made + 1) % thin :: thin]):
            with self._density_lock:
                values = self.density.constrain(kept, list(self.draws))
            for name, array in self.draws.items():
                array[index, own.made // thin :][: len(kept)] = values[name]
        found = probes(positions, transitions["diverging"])
        own.probes = max(own.probes or found, found, key=lambda p: (len(p[1]) > 0, len(p[0])))
        own.made += len(rows)
        state = chain.position, chain.metric, chain.step_size, positions[-1].copy()
        adapts = before.adapts if (before := self._tuned[index]) else None
        self._tuned[index] = Tuned(coordinates, *state, adapts, min_depth=chain.min_depth)
        return len(rows) == count

    def _warm_chain(self, index: int) -> tuple[Chain, Coordinates]:
        settings, own = self.settings, self.chains[index]
        if tuned := self._tuned[index]:
            chain = self._start(index, tuned.coordinates, tuned.position)
            chain.take_over(tuned.metric, tuned.step_size, tuned.adapts, tuned.min_depth)
            if tuned.is_warm:
                own.iterations = settings.warmup + own.made
            else:
                chain.warm_up(settings.warmup, settings.metric)
            return chain, tuned.coordinates
        begin = functools.partial(self._start, index)
        start = self._request.starts[index]
        if settings.warmup and not self._request.given:
            start = self.geometry.plausible(start)
        chain, coordinates, own.notes = self.pilot.warm_up(index, start, begin)
        return chain, coordinates

    def _start(self, index: int, coordinates: Coordinates, start: np.ndarray) -> Chain:
        self._retire(index)
        settings, own = self.settings, self.chains[index]
        chain = self._running[index] = Chain(
            self._executable(coordinates, own.made),
            start,
            own.rng,
            target_accept=settings.target_accept,
            max_depth=settings.max_depth,
            stop=self.stop,
            refine_steps=self.geometry.has_long_steps,
            cost=gradient_cost(coordinates.program),
        )
        if watch := self._request.watch:
            chain.watch = functools.partial(watch, index, coordinates)
        if index == 0:
            self.starts.append(_state_of(chain, coordinates))
        return chain

    def _retire(self, index: int) -> None:
        if chain := self._running.pop(index, None):
            self.chains[index].iterations += chain.iteration
            self.chains[index].unrecorded_steps += chain.unrecorded_steps

    def _horizon(self, made: int) -> int:
        horizon = max(self.settings.warmup, LEAST_HORIZON)
        while horizon <= made:
            horizon *= HORIZON_GROWTH
        return horizon

    def _executable(self, coordinates: Coordinates, made: int) -> Executable:
        """Not chosen by the number of chains or threads, which must not change a chain's draws."""
        settings = self.settings
        gradients = GRADIENTS_PER_ITERATION * (settings.warmup + self._horizon(made))
        spare = min(settings.threads or MAX_THREADS, usable_cores()) // settings.chains
        return coordinates.native(gradients=gradients, threads=max(1, spare))

    def _make_room(self, transitions: int) -> None:
        if transitions > self.transitions.shape[1]:
            self.transitions = _longer(self.transitions, transitions)
            count = transitions // self.settings.thin
            self.draws = {name: _longer(array, count) for name, array in self.draws.items()}

    def _save(self, checkpoint: Checkpoint, index: int, chain: Chain) -> None:
        own, tuned, thin = self.chains[index], self._tuned[index], self.settings.thin
        assert tuned and own.probes
        kept, made = slice(own.saved // thin, own.made // thin), slice(own.saved, own.made)
        part: Part = {
            **{f"draws/{name}": array[index, kept] for name, array in self.draws.items()},
            **{f"stats/{name}": self.transitions[name][index, made] for name in STATS},
            **dict(zip(("typical", "divergent"), own.probes, strict=True)),
            "span": [own.saved, own.made],
            "position": tuned.position,
            "point": tuned.point,
            "log_density": chain.log_density,
            "generators": [each.bit_generator.state for each in (own.rng, own.noise)],
            "unrecorded_steps": own.unrecorded_steps + chain.unrecorded_steps,
            "seconds": own.seconds,
        }
        if not own.saved:
            lessons = self.pilot.lessons
            part |= tuned.metric._asdict() | {"notes": own.notes}
            part |= {"step_size": tuned.step_size, "min_depth": tuned.min_depth}
            part |= {"lessons": [(moment, each.budget) for moment, each in lessons.items()]}
            part |= {f"lesson/{k}": each.points for k, each in enumerate(lessons.values())}
        checkpoint.write(index, own.saved, part)
        own.saved = own.made

    def _load(self, checkpoint: Checkpoint, index: int) -> Part:
        """Take over a chain's stored draws, as far as no part is missing. Gives its last state."""
        own, thin, state = self.chains[index], self.settings.thin, dict[str, Any]()
        for part in checkpoint.parts(index):
            first, last = part["span"]
            if first > own.made:
                break
            if last <= own.made:
                continue
            self._make_room(last)
            for name, array in self.draws.items():
                array[index, first // thin : last // thin] = part.pop(f"draws/{name}")
            for name in STATS:
                self.transitions[name][index, first:last] = part.pop(f"stats/{name}")
            state |= part
            own.made = own.saved = last
        if state:
            own.rng.bit_generator.state, own.noise.bit_generator.state = state["generators"]
            own.unrecorded_steps, own.seconds = state["unrecorded_steps"], state["seconds"]
            own.notes, own.probes = state["notes"], (state["typical"], state["divergent"])
        return state

    def _stored_state(self, checkpoint: Checkpoint, state: Part) -> Tuned:
        coordinates, position = self.pilot.coordinates, state["position"]
        if len(position) != len(coordinates.positions) or not math.isclose(
            coordinates.native(gradients=1).run(position)[0],
            state["log_density"],
            rel_tol=1e-8,
            abs_tol=1e-5,
        ):
            raise checkpoint.mismatch("is of another model, other data or another version")
        metric = Metric(*(state[name] for name in Metric._fields))
        tuning = metric, state["step_size"], state["point"]
        return Tuned(coordinates, position, *tuning, min_depth=state.get("min_depth", 0))


def _lessons(state: Part) -> dict[Moment, Lesson]:
    return {
        (leg, stage): Lesson(state[f"lesson/{k}"], Budget(*budget))
        for k, ((leg, stage), budget) in enumerate(state["lessons"])
    }


def _longer(array: np.ndarray, length: int) -> np.ndarray:
    longer = np.zeros((len(array), length, *array.shape[2:]), array.dtype)
    longer[:, : array.shape[1]] = array
    return longer


def _state_of(chain: Chain, coordinates: Coordinates) -> Evaluated:
    return Evaluated(coordinates, chain.position, chain.log_density, chain.gradient)
