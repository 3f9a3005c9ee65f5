"""Starts that no prior rules out.

A start in (-2, 2) can lie hundreds of standard deviations from an informative prior. On its way
back, a chain may stall in a stiff solver or settle in a mode that the prior had excluded.
"""

import dataclasses

import numpy as np

from pullback.bayes.reparam.coordinates import Transformed
from pullback.bayes.reparam.target import Target
from pullback.ir.graph import order

_STEEP, _STEPS = 4.0, 60  # the slope of a log prior on the unconstrained scale; steps, at most


class TopPriors:
    """The priors of the sites that depend on no other."""

    def __init__(self, joint: Target) -> None:
        leaves, terms = set(joint.sites.values()), []
        for name, leaf in joint.sites.items():
            if leaves.intersection(order(joint.prior(name))) == {leaf}:
                terms += joint.prior(name)
        self._priors = Transformed(dataclasses.replace(joint, terms=terms)) if terms else None

    def nearer(self, start: np.ndarray) -> np.ndarray:
        """Each entry climbs its prior until that is no longer steep, with a stride of its own."""
        if not self._priors:
            return start
        run, moved = self._priors.native(gradients=1).run, start.copy()
        x = start[self._priors.positions]
        stride, heading, steep = np.full(len(x), 0.1), np.zeros(len(x)), np.ones(len(x), bool)
        for _ in range(_STEPS):
            gradient = run(x)[1]
            if not (steep := steep & (np.abs(gradient) > _STEEP)).any():
                break
            stride *= np.where(heading * gradient < 0, 0.5, 1.2)
            heading = np.sign(gradient) * steep
            x = x + stride * np.nan_to_num(heading)
        moved[self._priors.positions] = x
        return moved
