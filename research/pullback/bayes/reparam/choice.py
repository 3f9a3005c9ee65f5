"""Which coordinates a run uses. Counts and warm-up draws decide, and never the clock."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pullback.bayes.model.density import Density
from pullback.bayes.reparam import centring
from pullback.bayes.reparam.affine import TooCostly
from pullback.bayes.reparam.coordinates import (
    Coordinates,
    Transformed,
    Untransformed,
    program_of,
    run_rows,
)
from pullback.bayes.reparam.marginal import integrate_out
from pullback.bayes.reparam.target import Target, as_written, gradient_cost

_MEASURED, _COMPARED = 12, 48  # warm-up draws that give the curvature, and that judge the result
# Centring is tried if the effects leave some other parameter this many times less variance than
# it has, and kept if it promises this gain in effective draws per second.
_TIGHTER, _WORTHWHILE = 4.0, 1.15
_MORE = 10_000.0  # nanoseconds that centring may add to a gradient, beyond what it could repay
_FEW, _CHEAP = 10, 5000.0  # parameters, and nanoseconds for a gradient
_LONG, _LARGEST_PART = 20_000.0, 1e8  # nanoseconds for a gradient; a term of the log density


class Centred(NamedTuple):
    """`enter` maps a point of the coordinates that the run began in to these."""

    coordinates: Coordinates
    enter: Callable[[np.ndarray], np.ndarray]


class Geometry:
    """What is known of a density before sampling. Runs on the same density share it."""

    def __init__(self, density: Density, reparameterize: bool) -> None:
        self._joint = self._target = joint = as_written(density)
        effects = list(joint.effects)
        self._plain: Coordinates = (
            Transformed(joint, effects) if joint.notes else Untransformed(density, effects)
        )
        self.coordinates: Coordinates = self._plain
        self._sites = {}
        if reparameterize:
            self._target = integrate_out(joint, gradient_cost(density.program))
            if self._target is not joint:
                self.coordinates = Transformed(self._target)
            self._sites = centring.location_scale_sites(joint, list(self._target.sites))
        sites = self._target.sites.items()
        self._is_effect = np.concatenate([np.full(v.size, k in self._sites) for k, v in sites])
        self.may_centre = bool(self._sites) and not self._is_effect.all()
        # Where a funnel must remain, refining steps would hide its divergences.
        self.refines_steps = self.may_centre or self._target is not joint
        if not self.may_centre:
            del self._joint, self._target  # the graph holds copies of the data

    @functools.cached_property
    def repeats(self) -> int:
        """Transitions for each draw.

        In very few dimensions a trajectory turns after two or three steps, so it moves little and
        costs less than drawing the integrated effects does.
        """
        size, cheap = len(self._is_effect), gradient_cost(self.coordinates.program) < _CHEAP
        if self.coordinates is self._plain or not cheap:
            return 1
        return 1 if size > _FEW else max(3, 5 - size)

    def is_sound_at(self, density: Density, starts: Sequence[np.ndarray]) -> bool:
        """Whether the chains can start. A singular precision or an overflow can prevent that."""
        new = self.coordinates
        if new is self._plain or not isinstance(new, Transformed):
            return True
        return new.agrees_with(density, np.array([start[new.positions] for start in starts]))

    def may_gain_by_centring(
        self, positions: np.ndarray, gradients: np.ndarray, diverged: bool
    ) -> bool:
        """Whether warm-up draws show anything that centring might cure."""
        return diverged or self._steps(positions, gradients)[0] ** 2 > _TIGHTER

    def _steps(self, positions: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """How many steps each parameter that is no effect needs to cross its range, most first.

        The variance of its gradient is its precision given all the rest, which sets the step.
        """
        return np.sort((positions.std(axis=0) * gradients.std(axis=0))[~self._is_effect])[::-1]

    def _cheapest_at(self, positions: np.ndarray) -> Target:
        """The expanded form of an integral over long data, if it loses no digits that matter."""
        target = self._target
        if not target.expanded or gradient_cost(self.coordinates.program) < _LONG:
            return target
        sums = list(map(target.with_own_builder().f.sum, target.expanded))
        parts = run_rows(program_of(target, list(target.sites.values()), sums), positions)
        exact = np.abs(parts).max() < _LARGEST_PART
        return dataclasses.replace(target, terms=target.expanded) if exact else target

    def centred(self, positions: np.ndarray, gradients: np.ndarray) -> Centred | None:
        """Coordinates learned from warm-up draws, if they pay."""
        chosen = np.linspace(0, len(positions) - 1, min(_COMPARED, len(positions))).astype(int)
        positions, gradients = positions[chosen], gradients[chosen]
        few = positions[:: max(1, len(positions) // _MEASURED)]
        points = self.coordinates.restore(few, np.random.default_rng(0))[0]
        cost, old = gradient_cost(self.coordinates.program), self._cheapest_at(few)
        before = self._steps(positions, gradients)
        try:
            budget = 2 * before[0] * cost + _MORE
            target, inverse = centring.centre(self._joint, old, self._sites, points, budget)
        except TooCostly:
            return None
        new, way_in = Transformed(target), program_of(old, list(old.sites.values()), [inverse])
        run = new.native(gradients=1).run
        values, slopes = zip(*map(run, run_rows(way_in, positions)), strict=True)
        if not np.isfinite(values).all() or not np.isfinite(slopes).all():
            return None
        step = 2.0 * positions.shape[1]  # what the sampler itself takes
        dearer = (gradient_cost(new.program) + step) / (cost + step)
        after, tenth = self._steps(positions, np.array(slopes)), max(1, len(before) // 10)
        # The slowest of many is largely noise in so few draws, so the slowest tenth counts too.
        gain = max(before[0] / after[0], before[:tenth].sum() / after[:tenth].sum())
        if not gain > _WORTHWHILE * dearer**0.5:
            return None

        def enter(position: np.ndarray) -> np.ndarray:
            own, pilots = run_rows(way_in, np.array([position, positions[-1]]))
            return np.array(own if np.isfinite(new.native(gradients=1).run(own)[0]) else pilots)

        return Centred(new, enter)


def geometry_of(density: Density, reparameterize: bool, starts: Sequence[np.ndarray]) -> Geometry:
    key = Geometry, reparameterize
    if key not in density.derived:
        density.derived[key] = Geometry(density, reparameterize)
    geometry: Geometry = density.derived[key]
    return (
        geometry if geometry.is_sound_at(density, starts) else geometry_of(density, False, starts)
    )
