"""Starts that no prior rules out, and the lines along which the priors leave room for a mode.

A start in (-2, 2) can lie hundreds of standard deviations from an informative prior. On its way
back, a chain may stall in a stiff solver or settle in a mode that the prior had excluded.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from pullback.bayes.reparam.coordinates import Transformed, program_of
from pullback.bayes.reparam.target import Target
from pullback.ir.backends.interpreter import Interpreter
from pullback.ir.graph import order

_STEEP, _STEPS = 4.0, 60  # the slope of a log prior on the unconstrained scale; steps, at most
_NEAREST, _FURTHEST, _DROP = 0.25, 1e9, 8.0  # of a ray's points; the fall in log prior that ends it


class TopPriors:
    """The priors of the sites that depend on no other. `nearer` acts only if it `climbs`."""

    def __init__(self, joint: Target, climbs: bool) -> None:
        leaves, terms, own = set(joint.sites.values()), [], []
        for name, leaf in joint.sites.items():
            if leaves.intersection(order(joint.prior(name))) <= {leaf}:
                terms += joint.prior(name)
                own.append(joint.positions[name])
        priors = dataclasses.replace(joint.with_own_builder(), terms=terms)
        self._priors = Transformed(priors) if terms and climbs else None
        total = priors.f.sum(priors.f.concat([priors.f.const(0.0), *map(priors.f.sum, terms)]))
        self._height = program_of(priors, list(joint.sites.values()), [total])
        self._positions = np.concatenate([joint.positions[name] for name in joint.sites])
        # Small sites come first.
        self.entries = np.concatenate([np.zeros(0, int), *sorted(own, key=len)])

    def rays(
        self, point: np.ndarray, entries: np.ndarray, ratio: float
    ) -> Iterator[tuple[int, int, list[float]]]:
        """An entry, a sign and values ever further out, by this ratio, that its prior allows."""
        run = Interpreter(self._height).run
        for entry, sign in itertools.product(entries, (-1, 1)):
            values, moved, distance, highest = [], point.copy(), _NEAREST, -np.inf
            while distance < _FURTHEST:
                moved[entry] = point[entry] + sign * distance
                if not (height := run(moved[self._positions])[1][0]) > highest - _DROP:
                    break
                values.append(moved[entry])
                distance, highest = distance * ratio, max(highest, height)
            yield entry, sign, values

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
