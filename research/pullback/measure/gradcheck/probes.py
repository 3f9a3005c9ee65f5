"""Which entries and directions of each tensor are probed, and how a wrong entry is located."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pullback.agreement import Tensors, dot, rms, value_noise
from pullback.display.progress import progress
from pullback.measure.gradcheck.differences import KINK, Judgement, Line, Status, judge
from pullback.measure.gradcheck.objective import Objective
from pullback.measure.gradcheck.program import aligned

RMS_FLOOR = 1e-4
ALL = "(all)"  # in place of a tensor's name, for a direction through many of them
_NUDGE = 1e-3
_LARGE = 1_000_000
_ROUNDINGS = 100
_BAND = 64  # tensors share a direction if the norms of their gradients are within this factor
# Kinks that partly cancel, as ReLUs behind a zero weight do, put a sound gradient outside both
# one-sided slopes, but rarely by this many times the widest kink of the tensor.
_BEYOND_KINK = 10
_OUTSIDE = "the gradient lies far outside the slopes to the left and right of a kink"
_SMALL, _GROSS = 1e-3, 1e-2  # entries under this part of their tensor's RMS may be off by so much


@dataclass(frozen=True)
class Method:
    """`step` is None for a ladder of steps with a random direction per tensor.

    With `jointly`, a large network gets a few directions that its tensors share instead.
    """

    entries: int
    tolerance: float
    step: float | None
    jointly: bool = False


@dataclass(frozen=True)
class Probe:
    """`index` is None for a random direction. `nearby` probes are at a slightly moved point.

    On a kink, the slopes to the left and right are within `spread` of `numeric`.
    """

    tensor: str
    shape: tuple[int, ...]
    index: tuple[int, ...] | None
    analytic: float
    numeric: float
    error: float
    step: float
    status: Status
    reason: str
    spread: float = 0.0
    nearby: bool = False


def probe_objective(
    objective: Objective, gradient: Tensors, method: Method, seed: int, label: str
) -> list[Probe]:
    """Probe every tensor of `gradient`, which is the objective's at its point.

    One that sits on a kink is probed again just off it.
    """
    rng = np.random.default_rng(seed)
    jointly = method.jointly and is_large(objective.point) and objective.arithmetic == np.float64
    names = [ALL] if jointly else list(objective.point)
    probes = _Prober(objective, gradient, method, rng).tensors(names, label)
    kinked = list(dict.fromkeys(probe.tensor for probe in probes if probe.reason == KINK))
    if kinked:
        size = 10 * method.step if method.step else _NUDGE
        point = {
            name: np.asarray(x + size * min(_magnitude(x), 1) * rng.normal(size=x.shape), x.dtype)
            for name, x in objective.point.items()
        }
        if math.isfinite(objective.value(point)):
            nearby = _Prober(
                replace(objective, point=point), objective.gradient(point), method, rng
            )
            again = nearby.tensors(kinked, label)
            probes += [replace(probe, nearby=True) for probe in again]
    return probes


def is_large(point: Tensors) -> bool:
    return sum(x.size for x in point.values()) > _LARGE


def random_weights(rng: np.random.Generator, shape: int | tuple[int, ...]) -> np.ndarray:
    """No weight is near zero, so that every entry counts; each is exact in binary."""
    draws = rng.integers(-64, 64, shape, np.int8)
    return (draws + np.sign(2 * draws + 1) * np.int8(32)) * np.float32(1 / 64)


class _Prober:
    def __init__(
        self, objective: Objective, gradient: Tensors, method: Method, rng: np.random.Generator
    ) -> None:
        self.objective, self.method, self.rng = objective, method, rng
        self.centre = objective.value(objective.point)
        self.gradient = gradient
        self.rms = {name: rms(g) for name, g in self.gradient.items()}
        # The floor must not wave through a gradient that is tiny because the loss is, or because
        # the parameters are huge.
        self.floor = RMS_FLOOR * min(1.0, max(abs(self.centre), *self.rms.values()) or 1.0)
        self.epsilon = objective.epsilon

    @cached_property
    def _noise(self) -> float:
        return value_noise(self.objective.value, self.objective.point, self.epsilon)

    @cached_property
    def _is_only_rounding(self) -> bool:
        """Whether the value and the gradient are tiny because they are zero, but for rounding."""
        size = self.floor / RMS_FLOOR
        return size < 100 * self.epsilon and size < 20 * self._noise

    def tensors(self, names: list[str], label: str) -> list[Probe]:
        probes: list[Probe] = []
        with progress(f"checking {label}", len(names)) as bar:
            for done, name in enumerate(names, 1):
                probes += self._all_tensors() if name == ALL else self._alone(name)
                bar.update(done)
        return probes

    def _alone(self, name: str) -> list[Probe]:
        """A kink excuses only a miss of about its own size."""
        probes = [*self._tensor(name)]
        spread = max((p.spread for p in probes if p.index is not None), default=0.0)
        return [
            replace(p, status="wrong", reason=_OUTSIDE)
            if p.index is not None and _is_beyond_kink(p, spread)
            else p
            for p in probes
        ]

    def _all_tensors(self) -> Iterator[Probe]:
        """A direction for each band of tensors, so that no steep one drowns a flat one."""
        point = self.objective.point
        norms = {name: self.rms[name] * math.sqrt(x.size) for name, x in point.items()}
        while norms:
            least = max(norms.values()) / _BAND
            band = {n: x for n, x in norms.items() if not max(x, self.floor) < least}
            norms = {n: x for n, x in norms.items() if n not in band}
            if _is_beyond_kink(probe := self._together(band)):  # which one direction cannot judge
                yield from (each for name in band for each in self._alone(name))
            else:
                yield probe

    def _together(self, norms: dict[str, float]) -> Probe:
        """Along one direction, to whose slope each of these tensors adds about as much."""
        point, gradient = {name: self.objective.point[name] for name in norms}, self.gradient
        unit = max(min(norms.values()), self.floor)
        shrunk = {name: 2.0 ** -round(math.log2(max(norms[name] / unit, 1))) for name in point}
        weights = {name: random_weights(self.rng, x.shape) for name, x in point.items()}
        moved = {name: aligned(x.shape, x.dtype) for name, x in point.items()}

        def at(distance: float) -> float:
            for name, x in point.items():
                np.multiply(weights[name], np.float64(distance * shrunk[name]), out=moved[name])
                moved[name] += x
            return self.objective.value({**self.objective.point, **moved})

        claimed = sum(shrunk[name] * dot(gradient[name], weights[name]) for name in point)
        noise = self.epsilon * math.hypot(*(norms[name] * rms(x) for name, x in point.items()))
        # The steps are short, since any longer one takes some unit of a ReLU across its kink.
        # They grow only as far as the rounding of the value demands.
        resolving = self.epsilon * abs(self.centre) / (self.method.tolerance * unit)
        first = 2.0 ** math.ceil(math.log2(min(max(2.0**-27, resolving), 2.0**-12)))
        steps = [first * factor for factor in (1, 1 / 8, 8, 64)]
        line = Line(at, self.centre, self.epsilon, noise)
        found = self._judge(line, claimed, unit, steps)
        error, size = abs(claimed - found.numeric) / unit, sum(x.size for x in point.values())
        figures = (claimed, found.numeric, error, found.step, found.status, found.reason)
        return Probe(ALL, (size,), None, *figures, found.spread)

    def _tensor(self, name: str) -> Iterator[Probe]:
        gradient = self.gradient[name].ravel()
        size = gradient.size
        entries = self.rng.choice(size, min(self.method.entries, size), replace=False)
        broken = np.flatnonzero(~np.isfinite(gradient))[:1]
        probed = sorted({*entries.tolist(), *broken.tolist()})
        yield from (self._probe(name, np.array([entry]), np.ones(1)) for entry in probed)
        if len(broken):
            return
        if not self.method.step and len(probed) < size:
            weights = random_weights(self.rng, size).astype(np.float64)
            yield (direction := self._probe(name, np.arange(size), weights))
            if direction.status == "wrong":
                culprit = self._locate(name, np.arange(size), weights, direction.step)
                if culprit not in probed:
                    yield self._probe(name, np.array([culprit]), np.ones(1))
                return
        yield from self._small_entries(name)

    def _small_entries(self, name: str) -> Iterator[Probe]:
        """Probes that show a gross error in entries which the others, or the floor, would drown."""
        gradient = self.gradient[name].ravel()
        entries = np.flatnonzero(np.abs(gradient) < max(_SMALL * self.rms[name], self.floor))
        if not len(entries):
            return
        weights = np.random.default_rng(0).uniform(0.5, 1.5, gradient.size)
        np.copysign(weights, gradient, out=weights)  # uphill, so that their slopes add up
        if (direction := self._probe(name, entries, weights[entries], True)).status == "wrong":
            yield direction
            if len(entries) > 1:
                culprit = np.array([self._locate(name, entries, weights, direction.step)])
                if (single := self._probe(name, culprit, np.ones(1), True)).status == "wrong":
                    yield single

    def _locate(self, name: str, entries: np.ndarray, weights: np.ndarray, step: float) -> int:
        """Halve a wrong direction, keeping the worse half, until one entry is left."""

        def miss(entries: np.ndarray) -> float:
            line, claimed = self._line(name, entries, weights[entries])
            return abs((line.at(step) - line.at(-step)) / (2 * step) - claimed)

        while len(entries) > 1:
            entries = max(np.array_split(entries, 2), key=miss)
        return int(entries[0])

    def _line(self, name: str, entries: np.ndarray, weights: np.ndarray) -> tuple[Line, float]:
        """The function along a direction, and the slope that the gradient claims for it."""
        point = self.objective.point
        start, gradient = point[name].ravel()[entries], self.gradient[name].ravel()[entries]

        def at(distance: float) -> float:
            moved = point[name].flatten()
            moved[entries] = start + distance * weights
            return self.objective.value({**point, name: moved.reshape(point[name].shape)})

        with np.errstate(invalid="ignore"):
            noise = self.epsilon * float(np.linalg.norm(gradient * start))
        return Line(at, self.centre, self.epsilon, noise), float(gradient @ weights)

    def _probe(
        self, name: str, entries: np.ndarray, weights: np.ndarray, own_scale: bool = False
    ) -> Probe:
        """The tolerance is a part of the tensor's RMS, or with `own_scale` of these entries."""
        tensor = self.objective.point[name]
        weights = np.ones(1) if len(weights) == 1 else weights
        line, claimed = self._line(name, entries, weights)
        magnitude = _magnitude(tensor.ravel()[entries])
        size = abs(claimed) if own_scale else self.rms[name]
        floor = self.floor / max(magnitude, 1.0)
        if own_scale and self.rms[name] < self.floor:
            # A tensor that is small as a whole may be off only by the rounding of larger slopes.
            rounding = _ROUNDINGS * self.epsilon * len(entries) * max(self.rms.values())
            floor = min(floor, rounding / _GROSS) or floor
        scale = max(size, floor)
        scale *= max(1.0, _GROSS / self.method.tolerance) if own_scale else 1.0
        found = self._judge(line, claimed, scale, self._steps(magnitude))
        index = tuple(map(int, np.unravel_index(entries[0], tensor.shape)))
        return Probe(
            tensor=name,
            shape=tensor.shape,
            index=index if len(entries) == 1 else None,
            analytic=claimed,
            numeric=found.numeric,
            error=abs(claimed - found.numeric) / max(size, RMS_FLOOR),
            step=found.step,
            status=found.status,
            reason=found.reason,
            spread=found.spread,
        )

    def _judge(self, line: Line, claimed: float, scale: float, steps: list[float]) -> Judgement:
        found = judge(line, claimed, scale, self.method.tolerance, steps)
        if found.status == "wrong" and self._noise > line.input_noise:
            # An ill-conditioned function rounds by far more than its size suggests.
            line = replace(line, input_noise=self._noise)
            found = judge(line, claimed, scale, self.method.tolerance, steps)
        if found.status == "inconclusive" and self._is_only_rounding:
            found = judge(line, claimed, RMS_FLOOR, self.method.tolerance, steps)
        return found

    def _steps(self, magnitude: float) -> list[float]:
        if step := self.method.step:
            # The others are tried only after a miss, to tell a wrong gradient from a poor step.
            return [step, step / 4, step / 16, step * 4]
        # Powers of two, which add exactly: from 1/64 down to 4e-9, both of 1 and of the entry.
        exponent = round(math.log2(max(magnitude, 1e-12)))
        ladder = range(max(exponent, 0) - 6, min(exponent, 0) - 29, -2)
        return [2.0**power for power in sorted(ladder, key=lambda power: abs(power + 18))]


def _is_beyond_kink(probe: Probe, spread: float = 0.0) -> bool:
    """`spread` is that of the widest kink in the tensor's other probes."""
    miss = abs(probe.analytic - probe.numeric)
    return probe.spread > 0 and miss > _BEYOND_KINK * max(probe.spread, spread)


def _magnitude(values: np.ndarray) -> float:
    return rms(values) or 1.0
