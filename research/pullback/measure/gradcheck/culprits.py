"""Why a gradient is wrong or zero: the rules, cuts and NaNs that explain what the probes show."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import numpy as np
from jax.extend.core import Literal

from pullback.agreement import Tensors, dot, rms
from pullback.jaxprs import source
from pullback.jaxprs.interpreter import is_real, nested
from pullback.jaxprs.nan import search
from pullback.jaxprs.nan_report import NanReport
from pullback.jaxprs.tape import Value
from pullback.measure.gradcheck.coverage import is_large
from pullback.measure.gradcheck.cuts import Holding, cut_name, is_users_cut, why_zero
from pullback.measure.gradcheck.objective import Objective
from pullback.measure.gradcheck.probes import ALL, Probe, random_weights
from pullback.measure.gradcheck.program import Program, aligned
from pullback.measure.gradcheck.recording import Recording, Suspect, suspect
from pullback.measure.gradcheck.rules import Culprit, RuleCheck
from pullback.native.host import cpu_device
from pullback.native.precision import in_precision

_ABSORBS = 1e15  # in float64, a number near 1 is lost when it is added to this
_DIRECTIONS = 32  # over which the part of the gradient that a cut hides is measured


class Diagnosis:
    """Of an objective that has a program, at its point.

    Attributes:
        culprits: What has been found so far.
        notes: On what differs without being a fault of the user's.
    """

    def __init__(self, objective: Objective, gradient: Tensors, tolerance: float, seed: int):
        assert objective.program and objective.recording
        self._forward = objective.recording.forward
        self._objective, self._program, self._point = objective, objective.program, objective.point
        self._gradient, self._tolerance = gradient, tolerance
        self._rng = np.random.default_rng(seed)
        self._only: dict[str, np.ndarray] = {}  # the entries that move, if not all do
        self.culprits: list[Culprit] = []
        self.notes: list[str] = []

    def check_rules(self, recording: Recording | None, sample: bool = False) -> None:
        """A `sample` of the calls in a long loop will do until the gradient proves wrong."""
        if not recording or not recording.sites:
            return
        # Uphill in every entry, so that no rule's part of the slope is zero by chance.
        uphill = self._direction(self._point)
        for name, g in self._gradient.items():
            np.copysign(uphill[name], g, out=uphill[name])
        step, slope = self._objective.epsilon**0.5, self._slope(uphill)
        check = RuleCheck(self._program, step, slope, self._tolerance, self._rng, sample)
        for found in check.culprits(recording, [*self._point.values()], self._moved(uphill, step)):
            self._add(found)
        if not sample and not self.culprits and any(site.stride > 1 for site in recording.sites):
            self._note("A rule is called too often for all its calls to be checked. Try less data.")

    def explain(
        self, probes: list[Probe], probe: Callable[[Objective], list[Probe]]
    ) -> list[Probe]:
        """Look for what the `probes` show. They are taken again if a library's cut upsets them."""
        if not all(math.isfinite(each.analytic) for each in probes if not each.nearby):
            report = find_nan_in(self._program, self._point)
            text = f"The gradient is not finite. {report.sentence()}"
            self._add(Culprit(report.operation, report.file, report.line, math.nan, "", text))
            return probes
        present = set(map(suspect, nested(self._program.closed.eqns)))
        if _wrong(probes) and Suspect.LIBRARY in present:
            self.check_rules(Recording(self._program, Suspect.LIBRARY, forward=self._forward))
        if held := self._check_cuts(probes):
            probes = probe(held)
        if _wrong(probes) and not self.culprits:
            self._narrow_to(probes)
            self.check_rules(self._objective.recording)
            if self._only and (held := self._check_cuts(probes)):
                probes = probe(held)
            self._only = {}
        if _wrong(probes) and Suspect.LAST in present and not self.culprits:
            self.check_rules(Recording(self._program, Suspect.LAST, forward=self._forward))
        if _wrong(probes) and not self.culprits and (huge := _huge_constant(self._program)):
            self._note(
                f"The function has a constant of {huge:.3g}. What is added to that is lost to "
                "the value but not to the gradient, as in a row that is masked whole. If it is "
                "an additive mask, use jnp.where instead."
            )
        return probes

    def zeros(self, names: Collection[str]) -> dict[str, str]:
        return why_zero(
            self._program, self._point, names, run=not (self._forward or is_large(self._point))
        )

    def _narrow_to(self, probes: list[Probe]) -> None:
        """Move only the wrong entries, so that larger slopes and kinks elsewhere hide nothing."""
        located = (p for p in probes if p.index is not None and not p.nearby)
        if wrong := [p for p in located if p.status == "wrong"]:
            self._only = {name: np.zeros(x.shape, bool) for name, x in self._point.items()}
        for each in wrong:
            self._only[each.tensor][each.index] = True

    def _check_cuts(self, probes: list[Probe]) -> Objective | None:
        """Gives the objective with libraries' cuts held, if those make a difference."""
        wrong = _wrong(probes)
        unclear = wrong or {each.tensor for each in probes if each.status == "inconclusive"}

        def chosen(eqn: object) -> bool:
            return cut_name(eqn) not in ("", "" if wrong else "stop_gradient")

        if (
            not unclear
            or not cpu_device()
            or not any(map(chosen, nested(self._program.closed.eqns)))
        ):
            return None
        holding = Holding(self._program, chosen)
        value = holding.around(*self._point.values())
        direction = self._direction(unclear & self._point.keys() or self._point)
        if ALL in unclear:
            direction = self._balanced(direction)
        # The step is long enough for the miss to stand out from the rounding of a large value.
        noise = 10 * self._objective.epsilon * abs(self._objective.value(self._point))
        misses = (abs(p.analytic - p.numeric) for p in probes if p.status == "wrong")
        step = max(
            self._objective.epsilon**0.4, min(100 * noise / max(misses, default=math.inf), 1 / 64)
        )

        def along(direction: Tensors) -> Callable[[list[int]], float]:
            """The slope, with some cuts held."""
            ahead, behind = self._moved(direction, step), self._moved(direction, -step)
            return lambda held: (value(held, *ahead) - value(held, *behind)) / (2 * step)

        size = math.hypot(*(np.linalg.norm(self._gradient[n] * d) for n, d in direction.items()))
        allowed = self._tolerance * size + noise / step
        claimed = self._slope(direction)
        found = holding.explaining(along(direction), claimed, allowed, alone=not self.culprits)
        own = [k for k in found if wrong and is_users_cut(holding.cuts[k])]
        estimated = sum(d.size for d in direction.values()) > _DIRECTIONS
        drawn = ((self._direction(direction), 1.0) for _ in range(_DIRECTIONS))
        slopes = np.array(
            [
                np.divide([*map(along(each), [[], *([k] for k in own)])], length)
                for each, length in (() if not own else drawn if estimated else _axes(direction))
            ]
        )
        theirs = []
        for k in found:
            path = holding.cuts[k]
            name, line = cut_name(path[-1]), source.line_of(path)
            if not wrong:
                self._note(f"The {name} at {line} makes the function jump at this point.")
            elif k in own:
                hidden = rms(slopes[:, 0] - slopes[:, 1 + own.index(k)])
                error = hidden / (rms(slopes[:, 0]) or hidden or 1)
                text = f"The {name} at {line} hides part of the slope from the gradient."
                self._add(Culprit(name, *line, error, "", text, estimated))
            else:
                theirs.append(k)
                self._note(
                    f"A library leaves part of the slope out on purpose, with the {name} at "
                    f"{source.innermost_line(path)} under {line}. "
                    "The gradient was checked with that value held fixed."
                )

        def value_around(point: Tensors) -> Callable[[Tensors], float]:
            value = holding.around(*point.values())
            return lambda tensors: value(theirs, *map(tensors.get, point))

        held = replace(self._objective, value_around=value_around)
        return held.moved_to(self._point) if theirs else None

    def _direction(self, names: Collection[str]) -> Tensors:
        chosen = ((name, x) for name, x in self._point.items() if name in names)
        sizes = {name: np.float64(rms(x) or 1) * self._only.get(name, 1) for name, x in chosen}
        return {
            name: np.asarray(random_weights(self._rng, self._point[name].shape) * size)
            for name, size in sizes.items()
        }

    def _balanced(self, direction: Tensors) -> Tensors:
        """Shrunk in the tensors with steep slopes, which would drown a fault in the others."""
        norms = {n: float(np.linalg.norm(self._gradient[n] * d)) for n, d in direction.items()}
        unit = max(min(norms.values()), max(norms.values()) / 1e4) or 1.0
        return {name: d / max(norms[name] / unit, 1) for name, d in direction.items()}

    def _slope(self, direction: Tensors) -> float:
        slopes = (dot(self._gradient[name], d) for name, d in direction.items())
        return sum(filter(math.isfinite, slopes))

    def _moved(self, direction: Tensors, step: float) -> list[np.ndarray]:
        moved = {name: aligned(x.shape, x.dtype) for name, x in self._point.items()}
        for name, x in self._point.items():
            np.multiply(direction.get(name, 0), step, out=moved[name])
            moved[name] += x
        return [*moved.values()]

    def _add(self, culprit: Culprit) -> None:
        """A rule that is used in many places is listed once, where it is worst beyond noise."""
        for k, each in enumerate(self.culprits):
            if (each.name, each.file, each.line) == (culprit.name, culprit.file, culprit.line):
                self.culprits[k] = culprit if culprit.error > 1.01 * each.error else each
                return
        self.culprits.append(culprit)

    def _note(self, text: str) -> None:
        self.notes += [] if text in self.notes else [text]


def _axes(direction: Tensors) -> Iterator[tuple[Tensors, float]]:
    """Each entry that moves, by itself and with its length."""
    for name, move in direction.items():
        for k in np.flatnonzero(move):
            yield {name: move * (np.arange(move.size) == k).reshape(move.shape)}, move.flat[k]


def _wrong(probes: list[Probe]) -> set[str]:
    return {each.tensor for each in probes if each.status == "wrong"}


def _huge_constant(program: Program) -> float | None:
    operands = (var for eqn in nested(program.closed.eqns) for var in eqn.invars)
    literals = [var.val for var in operands if isinstance(var, Literal) and is_real(var.aval)]
    for constant in (*literals, *filter(is_real, program.closed.consts)):
        values = np.asarray(constant, np.float64)
        if (huge := values[np.isfinite(values) & (np.abs(values) > _ABSORBS)]).size:
            return float(huge[0])
    return None


def find_nan_in(program: Program, point: Tensors) -> NanReport:
    pairs = zip(point.items(), program.closed.in_avals, strict=True)
    inputs = [Value(x.astype(aval.dtype), name=name) for (name, x), aval in pairs]
    with in_precision(program.traced_x64):
        return search(program.closed, inputs, range(len(inputs)))
