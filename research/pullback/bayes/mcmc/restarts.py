"""A chain that warm-up finds far below the posterior's mass starts again where the mass is.

The measure is Pathfinder's best normal, from starts of its own. Other chains would not do, since a
chain's draws must not depend on how many there are. A low log density only makes a chain suspect,
since a wide mode is low too. A normal is then fitted around the chain, and if that has mass, the
chain stays in its mode, so a second mode that matters keeps its chains and is reported.
"""

import math
import threading
from collections.abc import Iterator
from itertools import count, islice

import numpy as np

from pullback.bayes.mcmc.nuts.chain import Chain
from pullback.bayes.mcmc.nuts.metric import Window, one_blas_thread
from pullback.bayes.mcmc.paths import Normal, Run, best_normal, entropy, refined
from pullback.bayes.mcmc.starts import RADIUS
from pullback.bayes.reparam.choice import Geometry
from pullback.bayes.reparam.target import gradient_cost

MARGIN = 15.0  # in log density and in log mass, plus the root of the number of parameters
COLLAPSED = 0.02  # a step, in the metric's units
FIRST_LOOK = 2  # the stage of warm-up before which so small a step is still usual
# Paths cost little beside a run of so few parameters whose gradient takes so many nanoseconds. Its
# chains are all compared with them, which also frees those in a negligible mode.
FEW, DEAR = 100, 10_000.0
PATHS, MOST_PATHS, ITERATIONS = 4, 16, 200  # more are followed if the first few disagree
TRIES = 20


class Restarts:
    """What the chains of a run share. `given` says that the user chose their starts."""

    def __init__(
        self, geometry: Geometry, size: int, rng: np.random.Generator, given: bool
    ) -> None:
        self._coordinates = coordinates = geometry.coordinates
        self._starts = (geometry.plausible(rng.uniform(-RADIUS, RADIUS, size)) for _ in count())
        self._rng, self._lock = rng, threading.Lock()
        self._size = len(coordinates.positions)
        cheap = self._size <= FEW and gradient_cost(coordinates.program) >= DEAR
        self._always, self._normals = cheap and not given, list[Normal]()
        self._searched, self.gradients = False, 0

    def review(self, index: int, chain: Chain, stage: int, window: Window) -> str | None:
        """Move the chain if it is lost, and then say so."""
        recent = window.transitions[len(window.transitions) // 2 :]
        if not len(recent):
            return None
        failing = np.mean(recent["saturated"] | recent["diverging"]) > 0.5
        collapsed = failing or np.median(recent["step_size"]) < COLLAPSED
        if not (self._always or (collapsed and stage >= FIRST_LOOK)):
            return None
        best = max(self._found(chain.stop), key=lambda each: each.elbo, default=None)
        height, margin = recent["log_density"].max(), MARGIN + math.sqrt(self._size)
        if not best or min(best.height, best.elbo - entropy(chain.metric)) < height + margin:
            return None
        run, rng = self._counted(chain.stop), np.random.default_rng([index, stage])
        # Draws that are no further than a step away do not stray into another mode.
        near = chain.metric._replace(scale=chain.metric.scale * min(chain.step_size, 1.0))
        with self._lock, one_blas_thread():
            normal = refined(run, Normal(chain.position, near), rng)
            if normal.most_mass() < best.elbo - margin:  # the chain may still be climbing its mode
                normal = refined(run, best_normal(run, chain.position, rng, ITERATIONS), rng)
            if normal.most_mass() < best.elbo - margin:
                # Modes of like mass share the restarted chains.
                peers = [each for each in self._normals if each.elbo >= best.elbo - margin / 3]
                normal = peers[index % len(peers)]
            elif normal.height < height + margin:
                return None
            starts = normal.draws(rng.standard_normal((TRIES, self._size)))
            results = [run(start) for start in starts]
        for start, (value, gradient) in zip(starts, results, strict=True):
            if value > normal.height - margin and np.isfinite(gradient).all():
                chain.move_to(start, normal.metric.scale)
                state, gap = "had stalled" if collapsed else "was", normal.height - height
                return (
                    f"Restarted chain {index} after {chain.iteration:,} transitions of warm-up: it "
                    f"{state} {gap:,.0f} below Pathfinder's draws in log density."
                )
        return None

    def _found(self, stop: np.ndarray) -> list[Normal]:
        with self._lock:
            if not self._searched:
                with one_blas_thread():
                    for normal in self._paths(stop):
                        self._normals.append(normal)
                        agree = np.ptp([each.height for each in self._normals]) < MARGIN / 3
                        if len(self._normals) == PATHS and (agree or self._size > FEW):
                            break
                self._searched = True
        return self._normals

    def _counted(self, stop: np.ndarray) -> Run:
        native = self._coordinates.native(gradients=1)

        def run(x: np.ndarray) -> tuple[float, np.ndarray]:
            self.gradients += 1
            return (-math.inf, 0 * x) if stop[0] else native.run(x)

        return run

    def _paths(self, stop: np.ndarray) -> Iterator[Normal]:
        run, rng = self._counted(stop), self._rng
        for _ in range(MOST_PATHS):
            for point in islice(self._starts, TRIES):
                value, gradient = run(start := point[self._coordinates.positions])
                if math.isfinite(value) and np.isfinite(gradient).all():
                    if math.isfinite((normal := best_normal(run, start, rng, ITERATIONS)).elbo):
                        yield normal
                    break
