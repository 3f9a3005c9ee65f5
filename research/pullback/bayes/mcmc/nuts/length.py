"""Whether trajectories should go on past their U-turn.

The U-turn is decided by all parameters together, so many easy ones cut short the few that need
longer. Those then move by a random walk, and twice the length gives up to four times the effective
draws. But it gives nothing where a parameter's range is limited by the energy, as in a funnel, so
warm-up tries it. Ignoring U-turns in trees of a given depth keeps the draws exact.
"""

from typing import NamedTuple

import numpy as np

from pullback.bayes.mcmc.nuts.metric import Window

MIN_DRAWS = 100
FEW = 10  # parameters, among which each has its say in the U-turn
MIN_DEPTH = 3  # of the usual tree; smaller ones are as short for every parameter
# A parameter's mobility is one less the correlation between its consecutive draws.
SLOW, AS_SLOW = 0.5, 1.5  # a mobility; the ratio to the least up to which others are watched too
WORTHWHILE = 1.6  # times the mobility, which about doubles the effective draws


class Trial(NamedTuple):
    """Of trees that are at least so deep, for the parameters `at` these places in the vector."""

    min_depth: int
    at: np.ndarray
    usual_jumps: np.ndarray

    def is_passed_by(self, positions: np.ndarray) -> bool:
        """Whether the parameters move enough further between these consecutive draws."""
        return bool(np.mean(_jumps(positions[:, self.at]) / self.usual_jumps) > WORTHWHILE)


def trial_after(window: Window, max_depth: int) -> Trial | None:
    """None if no parameter is slow in these draws, or trees cannot grow."""
    draws, size = window.positions.shape
    if draws < MIN_DRAWS or size <= FEW:
        return None
    depth, jumps = int(np.median(window.transitions["depth"])), _jumps(window.positions)
    if not MIN_DEPTH <= depth < max_depth - 1 or not jumps.all():
        return None
    mobility = jumps / (2 * window.positions.var(axis=0))
    at = np.flatnonzero(mobility < min(SLOW, AS_SLOW * mobility.min()))
    return Trial(depth + 1, at, jumps[at]) if len(at) else None


def _jumps(positions: np.ndarray) -> np.ndarray:
    return np.asarray(np.mean(np.diff(positions, axis=0) ** 2, axis=0))
