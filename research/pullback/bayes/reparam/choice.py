"""Which coordinates a run uses. Counts and warm-up draws decide, and never the clock."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pullback.bayes.model.density import Density
from pullback.bayes.reparam import centring
from pullback.bayes.reparam.affine import TooCostly
from pullback.bayes.reparam.bounded import positive_ordered
from pullback.bayes.reparam.centring import Budget, Form
from pullback.bayes.reparam.coordinates import (
    Coordinates,
    Transformed,
    Untransformed,
    program_of,
    run_rows,
)
from pullback.bayes.reparam.marginal import integrate_out
from pullback.bayes.reparam.plausible import TopPriors
from pullback.bayes.reparam.structure import has_unknown_scale
from pullback.bayes.reparam.target import Target, as_written, gradient_cost
from pullback.ir.codegen.instructions import regions

_MEASURED, _COMPARED = 12, 48  # warm-up draws that give the curvature, and that judge the result
_TIGHTER = 4.0  # times less variance than it has, which the others leave a hindered parameter
# Early draws have seen little of a funnel, so they understate what centring gains. It is kept
# unless they promise under this share of the effective draws per second.
_KEPT = 0.7
_NEARLY_FREE, _WORTHWHILE = 1.6, 1.15  # times a gradient's cost; the least gain of a dearer form
_MISFIT = 0.6  # in the mean or log scale of a tenth of the centred effects, to learn them again
# Nanoseconds: that centring may add to any gradient; of a run's set-up, for each of its gradients;
# to build the coordinates, for each number of the data.
_MORE, _SET_UP, _TO_BUILD = 20_000.0, 3000.0, 2000.0
_UNNOTICED = 3e7  # nanoseconds of building
_FEW, _CHEAP = 10, 5000.0  # parameters, and nanoseconds for a gradient
_LONG, _LARGEST_PART = 20_000.0, 1e8  # nanoseconds for a gradient; a term of the log density
_SWEPT, _RISES = 8, 8  # at most: entries that are moved across their priors, and points found so
_COARSE, _FINE = 1.6, 1.01  # the ratio between the distances that an entry is moved


class Lesson(NamedTuple):
    """All that centred coordinates are made from: some of the model's vectors, and a budget."""

    points: np.ndarray
    budget: Budget


class Centred(NamedTuple):
    """`enter` maps rows of the model's vectors to these coordinates."""

    coordinates: Coordinates
    enter: Callable[[np.ndarray], np.ndarray]
    lesson: Lesson
    form: Form


class Geometry:
    """What is known of a density before sampling. Runs on the same density share it."""

    def __init__(self, density: Density, reparameterize: bool) -> None:
        self._joint = self._target = joint = as_written(density)
        effects = list(joint.effects)
        self._plain: Coordinates = (
            Transformed(joint, effects) if joint.notes else Untransformed(density, effects)
        )
        self.coordinates: Coordinates = self._plain
        self._sites = []
        if reparameterize:
            self._target = integrate_out(joint, gradient_cost(density.program))
            if self._target is not joint:
                self.coordinates = Transformed(
                    self._target, [n for n in effects if n in self._target.sites]
                )
            self._sites = centring.location_scale_sites(joint, list(self._target.sites))
        sites = self._target.sites.items()
        self._is_effect = np.concatenate([np.full(v.size, k in self._sites) for k, v in sites])
        self.may_centre = bool(self._sites)
        self.has_long_steps = self.may_centre or self._target is not joint
        self._funnels = {n for n in effects if has_unknown_scale(joint.sites[n], joint.prior(n))}
        # For a cheaper model, building the priors' gradient would take longer than it could save.
        self._priors = TopPriors(joint, climbs=gradient_cost(density.program) > _CHEAP)
        if self.may_centre:
            others = [name for name in self._target.sites if name not in self._sites]
            self._joint = dataclasses.replace(joint, ordered=positive_ordered(density, others))
        else:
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

    def refines_steps(self, coordinates: Coordinates) -> bool:
        """After warm-up. Where a funnel remains, that would hide its divergences."""
        return self.has_long_steps and self._funnels.isdisjoint(coordinates.effects)

    def plausible(self, start: np.ndarray) -> np.ndarray:
        """A random start, as the model's vector, moved out of its priors' far tails."""
        moved, own = self._priors.nearer(start), self.coordinates
        if moved is start:
            return start
        value, gradient = own.native(gradients=1).run(moved[own.positions])
        return moved if np.isfinite(value) and np.isfinite(gradient).all() else start

    def rises(self, density: Density, point: np.ndarray, finely: bool = False) -> np.ndarray:
        """Where the density rises again, as one entry of the model's vector crosses its prior.

        In the data's own units, a second mode may be thousands of standard deviations away. A
        model with a solver is not tried, since so far out that may take a million steps.
        """
        own, found = self.coordinates, list[tuple[float, int, float]]()
        run, entries = own.native(gradients=1).run, self._priors.entries
        has_solver = any(loop.condition is not None for loop in regions(own.program.body))
        count = 0 if has_solver or density.residual else _SWEPT  # JAX's part may be a solver
        entries = entries[np.isin(entries, own.positions)][:count]
        for entry, sign, values in self._priors.rays(point, entries, _FINE if finely else _COARSE):
            x, at = point[own.positions], np.argmax(own.positions == entry)
            last, has_fallen, was_rising = np.inf, False, False
            for x[at] in values:
                height, gradient = run(x)
                is_rising = height > last or sign * gradient[at] > 0
                if is_rising and has_fallen:
                    if was_rising:  # the last point of a rise stands for it
                        found.pop()
                    found.append((height, entry, x[at]))
                last, has_fallen, was_rising = height, has_fallen or not is_rising, is_rising
        rows = np.tile(point, (min(len(found), _RISES), 1))
        for row, (_, entry, value) in zip(rows, sorted(found, reverse=True), strict=False):
            row[entry] = value
        # An integral that has lost its digits rises and falls at random.
        return rows[[self.is_sound_at(density, [row]) for row in rows]]

    def is_sound_at(self, density: Density, starts: Sequence[np.ndarray]) -> bool:
        """Whether the chains can start. A singular precision or an overflow can prevent that."""
        new = self.coordinates
        if new is self._plain or not isinstance(new, Transformed):
            return True
        return new.agrees_with(density, np.array([start[new.positions] for start in starts]))

    def is_worth_centring(
        self,
        current: Centred | None,
        positions: np.ndarray,
        gradients: np.ndarray,
        hindered: bool,
        remaining: float,
    ) -> bool:
        """Whether to build coordinates from these draws, with so many gradients `remaining`.

        `hindered` says that the transitions diverged or were long. A form that is not close is
        always learned again, since the draws that it was made from had hardly moved the scales.
        """
        if current and current.form.is_close:
            misfit = np.abs([positions.mean(axis=0), np.log(gradients.std(axis=0) + 1e-300)])
            if np.quantile(misfit[:, self._is_effect].max(axis=0), 0.9) < _MISFIT:
                return False
        program = self.coordinates.program
        data = len(program.constants) + max(term.size for term in self._joint.terms)
        hindered |= _steps(positions, gradients).max() ** 2 > _TIGHTER
        affordable = (0.2 if hindered else 0.02) * remaining * gradient_cost(program)
        return _TO_BUILD * data < _UNNOTICED + affordable

    def _cheapest_at(self, positions: np.ndarray) -> Target:
        """The expanded form of an integral over long data, if it loses no digits that matter."""
        target = self._target
        if not target.expanded or gradient_cost(self.coordinates.program) < _LONG:
            return target
        sums = list(map(target.with_own_builder().f.sum, target.expanded))
        parts = run_rows(program_of(target, list(target.sites.values()), sums), positions)
        exact = np.abs(parts).max() < _LARGEST_PART
        return dataclasses.replace(target, terms=target.expanded) if exact else target

    def learn(
        self, current: Coordinates, positions: np.ndarray, gradients: np.ndarray, steps: float
    ) -> Centred | None:
        """Coordinates from warm-up draws in the `current` ones, unless they look worse than those.

        `steps` is the length of the trajectories that led to the draws.
        """
        chosen = np.linspace(0, len(positions) - 1, min(_COMPARED, len(positions))).astype(int)
        positions, gradients = positions[chosen], gradients[chosen]
        points = current.restore(positions, np.random.default_rng(0))[0]
        before, cost = _steps(positions, gradients), gradient_cost(self.coordinates.program)
        most = max(4, 2 * before[~self._is_effect].max(initial=0), steps / 8) * cost + _MORE
        budget = Budget(4 * cost + _MORE, max(most, 2 * gradient_cost(current.program)))
        rest = 2.0 * positions.shape[1] + _SET_UP  # with what the sampler itself takes
        for each in (budget, Budget(cost + _SET_UP, cost + _SET_UP)):
            try:
                new = self.centred(Lesson(points[:: max(1, len(points) // _MEASURED)], each))
            except TooCostly:
                break
            moved, program = new.enter(points), new.coordinates.program
            total, slopes = new.coordinates.native(gradients=1).run_rows(moved)
            if not np.isfinite(total) or not np.isfinite(slopes).all():
                break
            gain = self._gain(before, _steps(moved, slopes))
            if new.form.is_whole:
                gain = max(gain, steps / whitened_steps(positions.shape[1]))
            dearer = (gradient_cost(program) + rest) / (gradient_cost(current.program) + rest)
            if gain > max(_KEPT * dearer**0.5, _WORTHWHILE * (dearer > _NEARLY_FREE)):
                return new
            if dearer < _NEARLY_FREE or not new.form.is_whole:  # no cheaper form is left
                break
        return None

    def _gain(self, before: np.ndarray, after: np.ndarray) -> float:
        """The most by which the effects got easier, or the slowest of the other parameters."""
        effects = self._is_effect
        gains = [np.median(before[effects]) / np.median(after[effects])]
        if len(slowest := np.flatnonzero(~effects)[np.argsort(-before[~effects])]):
            # The slowest of many is largely noise in so few draws, so the slowest tenth counts too.
            tenth = max(1, len(slowest) // 10)
            others = np.sort(after[~effects])[::-1]
            gains += [before[slowest[:n]].sum() / others[:n].sum() for n in (1, tenth)]
        return float(max(gains))

    def centred(self, lesson: Lesson) -> Centred:
        """The same lesson always gives the same coordinates. Raises `TooCostly`."""
        old = self._cheapest_at(self._target.own(lesson.points))
        target, inverse, form = centring.centre(self._joint, old, self._sites, *lesson)
        way_in = program_of(old, list(old.sites.values()), [inverse])
        new = Transformed(target, [n for n in self.coordinates.effects if n not in self._sites])
        return Centred(new, lambda rows: run_rows(way_in, old.own(rows)), lesson, form)


def whitened_steps(size: int) -> float:
    """About how long a trajectory is on a posterior without correlations."""
    return float(4 * size**0.25)


def _steps(positions: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """How many steps each parameter needs to cross its range.

    The variance of its gradient is its precision given all the rest, which sets the step.
    """
    return np.asarray(positions.std(axis=0) * gradients.std(axis=0))


def geometry_of(density: Density, reparameterize: bool, starts: Sequence[np.ndarray]) -> Geometry:
    key = Geometry, reparameterize
    if key not in density.derived:
        density.derived[key] = Geometry(density, reparameterize)
    geometry: Geometry = density.derived[key]
    return (
        geometry if geometry.is_sound_at(density, starts) else geometry_of(density, False, starts)
    )
