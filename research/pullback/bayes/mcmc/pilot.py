"""The first chain's warm-up decides on the centring, and the other chains follow it.

One decision means one program to build, and a chain's draws still do not depend on how many chains
or threads there are.
"""

import threading

import numpy as np

from pullback.bayes.mcmc.nuts.chain import Chain
from pullback.bayes.mcmc.nuts.metric import Window
from pullback.bayes.reparam.choice import Centred, Geometry
from pullback.bayes.sampler_settings import SamplerSettings

STAGES = (1, 2, 3)  # of warm-up, after which centring is considered
RECORDED, MIN_DRAWS = 48, 12
POLL_SECONDS = 0.05


class Pilot:
    def __init__(self, geometry: Geometry, settings: SamplerSettings, stop: np.ndarray) -> None:
        self._geometry, self._settings, self._stop = geometry, settings, stop
        self._decided = {stage: threading.Event() for stage in STAGES if geometry.may_centre}
        self._tried: dict[int, Centred | None] = {}

    def warm_up(self, index: int, chain: Chain) -> Centred | None:
        """Warm a chain up to the end, or until it should go on in the coordinates returned."""
        settings, recorded = self._settings, RECORDED if self._decided else 0
        stages = chain.warm_up_in_stages(settings.warmup, settings.metric, recorded)
        for stage, window in enumerate(stages):
            if stage not in self._decided:
                continue
            if index == 0:
                self._decide(stage, window)
            while not self._decided[stage].wait(POLL_SECONDS) and not self._stop[0]:
                pass
            if centred := self._tried.get(stage):
                return centred
        return None

    def _decide(self, stage: int, window: Window) -> None:
        """Building the coordinates takes time, so a run does it once at most."""
        if not self._tried and len(window.positions) >= MIN_DRAWS:
            transitions, positions, gradients = window.after_arrival()
            diverged = bool(transitions["diverging"].any())
            if transitions["moved"].sum() >= MIN_DRAWS and self._geometry.may_gain_by_centring(
                positions, gradients, diverged
            ):
                self._tried[stage] = self._geometry.centred(positions, gradients)
        for later, event in self._decided.items():
            if later == stage or self._tried:
                event.set()
