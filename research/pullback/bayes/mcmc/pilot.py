"""Warm-up. The first chain decides on the centring, and the other chains follow it.

One decision means one program to build, and a chain's draws still do not depend on how many chains
or threads there are. Each change of coordinates begins a new leg, which warms up for what is left.
"""

import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from pullback.bayes.mcmc.nuts.chain import Chain
from pullback.bayes.mcmc.nuts.metric import Window, one_blas_thread
from pullback.bayes.mcmc.restarts import Restarts
from pullback.bayes.reparam.choice import Centred, Geometry, Lesson, whitened_steps
from pullback.bayes.reparam.coordinates import Coordinates
from pullback.bayes.sampler_settings import SamplerSettings

Moment = tuple[int, int]  # a leg, and a stage of its warm-up

# When centring is considered. After a first attempt, whatever came of it, only the last of a leg.
MOMENTS = ((0, 1), (0, 2), (0, 3), (1, 3))
LAST_STAGE = 3
RECORDED, MIN_DRAWS, FEW_RECORDED = 48, 12, 8
POLL_SECONDS = 0.05


class Warmed(NamedTuple):
    chain: Chain
    coordinates: Coordinates
    notes: list[str]


class Pilot:
    """Given the `lessons` of an earlier run's warm-up, it repeats that run's decisions."""

    def __init__(
        self,
        geometry: Geometry,
        settings: SamplerSettings,
        restarts: Restarts,
        lessons: Mapping[Moment, Lesson] | None = None,
    ) -> None:
        self._geometry, self._settings, self._restarts = geometry, settings, restarts
        undecided = MOMENTS if geometry.may_centre and lessons is None else ()
        self._decided = {moment: threading.Event() for moment in undecided}
        with one_blas_thread():
            self._chosen = {at: geometry.centred(each) for at, each in (lessons or {}).items()}
        self._has_tried = False

    @property
    def lessons(self) -> dict[Moment, Lesson]:
        return {moment: each.lesson for moment, each in self._chosen.items()}

    @property
    def coordinates(self) -> Coordinates:
        """Those in which warm-up ends."""
        return (self._last or self._geometry).coordinates

    def enter(self, points: np.ndarray) -> np.ndarray:
        """Rows of the model's vectors, in the coordinates in which warm-up ends."""
        return self._last.enter(points) if self._last else points[:, self.coordinates.positions]

    @property
    def _last(self) -> Centred | None:
        return self._chosen[max(self._chosen)] if self._chosen else None

    def warm_up(
        self, index: int, start: np.ndarray, begin: Callable[[Coordinates, np.ndarray], Chain]
    ) -> Warmed:
        """Warm up the chain that `begin` makes, from the model's vector `start`."""
        coordinates, left, leg = self._geometry.coordinates, self._settings.warmup, 0
        warmed = Warmed(begin(coordinates, start[coordinates.positions]), coordinates, [])
        while centred := self._leg(index, warmed, leg, left):
            chain, old, notes = warmed
            point = old.restore(chain.position[None], np.random.default_rng(0))[0]
            own, pilots = centred.enter(np.vstack([point, centred.lesson.points[-1]]))
            usable = np.isfinite(centred.coordinates.native(gradients=1).run(own)[0])
            if not usable:
                notes.append(
                    f"Restarted chain {index} from chain 0 in warm-up: its own position had no "
                    "finite density in the centred coordinates."
                )
            new = begin(centred.coordinates, own if usable else pilots)
            warmed = Warmed(new, centred.coordinates, notes)
            left, leg = left - chain.iteration, leg + 1
        return warmed

    def _leg(self, index: int, warmed: Warmed, leg: int, count: int) -> Centred | None:
        """To the end of warm-up, or until the chain should go on in the coordinates returned."""
        chain, recorded = warmed.chain, RECORDED if self._geometry.may_centre else FEW_RECORDED
        for stage, window in enumerate(
            chain.warm_up_in_stages(count, self._settings.metric, recorded)
        ):
            note = None
            if leg == 0 and stage <= LAST_STAGE:
                note = self._restarts.review(index, chain, stage, window)
                warmed.notes.extend([note] if note else [])
            if decided := self._decided.get((leg, stage)):
                if index == 0 and not note:
                    self._decide((leg, stage), warmed.coordinates, window, count - chain.iteration)
                if index == 0:
                    decided.set()
                while not decided.wait(POLL_SECONDS) and not chain.stop[0]:
                    pass
            if centred := self._chosen.get((leg, stage)):
                return centred
        return None

    def _decide(self, moment: Moment, current: Coordinates, window: Window, left: int) -> None:
        if len(window.positions) < MIN_DRAWS or (self._has_tried and moment[1] < LAST_STAGE):
            return
        transitions, positions, gradients = window.after_arrival()
        steps = float(np.median(transitions["steps"]))
        is_long = steps > 2 * whitened_steps(positions.shape[1])
        hindered = is_long or bool(transitions["diverging"].any())
        if self._has_tried and not self._chosen and not hindered:
            return
        # Counted as if two chains drew as much as they warm up, whatever the run asks for.
        remaining = 2 * steps * (left + self._settings.warmup)
        if transitions["moved"].sum() >= MIN_DRAWS and self._geometry.is_worth_centring(
            self._last, positions, gradients, hindered, remaining
        ):
            self._has_tried = True
            with one_blas_thread():
                if centred := self._geometry.learn(current, positions, gradients, steps):
                    self._chosen[moment] = centred
