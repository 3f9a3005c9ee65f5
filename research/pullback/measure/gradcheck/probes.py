"""One comparison of a gradient with central differences: its direction, steps and scale."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pullback.agreement import Tensors, dot, rms, value_noise
from pullback.measure.gradcheck.differences import KINK, Judgement, Line, Status, judge
from pullback.measure.gradcheck.objective import Objective
from pullback.measure.gradcheck.program import aligned

RMS_FLOOR = 1e-4
ALL = "(all)"  # in place of a tensor's name, for a direction through many of them
_ROUNDINGS = 100
_GROSS = 1e-2  # small entries may be off by this part of their own RMS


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

    `uncertainty` is that of `numeric`, in the unit of `error`. On a kink, the slopes to the left
    and right are within `spread` of `numeric`. A pass rests on it for the entries that it `covers`.
    """

    tensor: str
    shape: tuple[int, ...]
    index: tuple[int, ...] | None
    analytic: float
    numeric: float
    error: float
    uncertainty: float
    step: float
    status: Status
    reason: str
    spread: float
    nearby: bool
    covers: int = 0


def random_weights(rng: np.random.Generator, shape: int | tuple[int, ...]) -> np.ndarray:
    """Between 1/2 and 3/2 in size, so that every entry counts; each is exact in binary.

    Hardly any two are equal, which would hide that their entries are swapped.
    """
    draws = rng.integers(-(2**14), 2**14, shape, np.int16)
    return (draws + ((draws >> 15) | 1) * np.int16(2**13)) * np.float32(2.0**-14)


class Prober:
    """Takes probes of `gradient`, which is the objective's at its point."""

    def __init__(
        self,
        objective: Objective,
        gradient: Tensors,
        method: Method,
        rng: np.random.Generator,
        nearby: bool = False,
    ) -> None:
        self.gradient, self.method, self.rng, self.nearby = gradient, method, rng, nearby
        self.point, self._value, self.epsilon = objective.point, objective.value, objective.epsilon
        self.centre = objective.value(objective.point)
        self.rms = {name: rms(g) for name, g in gradient.items()}
        # The floor must not wave through a gradient that is tiny because the loss is, or because
        # the parameters are huge.
        self.floor = RMS_FLOOR * min(1.0, max(abs(self.centre), *self.rms.values()) or 1.0)

    def entry(self, name: str, position: int, own_scale: bool = False) -> Probe:
        return self.direction(name, np.array([position]), np.empty(0), own_scale)

    def direction(
        self, name: str, entries: np.ndarray, weights: np.ndarray, own_scale: bool = False
    ) -> Probe:
        """Through some `entries` of a flattened tensor, all of whose entries have `weights`.

        The tolerance is a part of the tensor's RMS, or with `own_scale` of these entries'.
        """
        tensor, is_single = self.point[name], len(entries) == 1
        line, claimed = self._line(name, entries, np.ones(1) if is_single else weights[entries])
        values = tensor.ravel()[entries]
        size = rms(self.gradient[name].ravel()[entries]) if own_scale else self.rms[name]
        floor = self.floor / max(rms(values), 1.0)
        if own_scale and self.rms[name] < self.floor:
            # A tensor that is small as a whole may be off only by the rounding of larger slopes.
            rounding = _ROUNDINGS * self.epsilon * len(entries) * max(self.rms.values())
            floor = min(floor, rounding / _GROSS) or floor
        scale = max(size, floor)
        if own_scale:
            scale = max(scale * max(1.0, _GROSS / self.method.tolerance), abs(claimed))
        found = self._judge(line, claimed, scale, self._steps(values))
        index = tuple(map(int, np.unravel_index(entries[0], tensor.shape))) if is_single else None
        return self._probe(name, tensor.shape, index, claimed, found, max(size, RMS_FLOOR))

    def together(self, norms: dict[str, float]) -> Probe:
        """Along one direction, to whose slope each of these tensors adds about as much."""
        point = {name: self.point[name] for name in norms}
        unit = max(min(norms.values()), self.floor)
        shrunk = {name: 2.0 ** -round(math.log2(max(norms[name] / unit, 1))) for name in point}
        weights = {name: random_weights(self.rng, x.shape) for name, x in point.items()}
        moved = {name: aligned(x.shape, x.dtype) for name, x in point.items()}

        def at(distance: float) -> float:
            for name, x in point.items():  # the factor is a power of two, so float32 is exact
                np.add(x, weights[name] * np.float32(distance * shrunk[name]), out=moved[name])
            return self._value({**self.point, **moved})

        claimed = sum(shrunk[name] * dot(self.gradient[name], weights[name]) for name in point)
        noise = self.epsilon * math.hypot(*(norms[name] * rms(x) for name, x in point.items()))
        # The steps are short, since any longer one takes some unit of a ReLU across its kink.
        # They grow only as far as the rounding of the value demands.
        resolving = self.epsilon * abs(self.centre) / (self.method.tolerance * unit)
        first = 2.0 ** math.ceil(math.log2(min(max(2.0**-27, resolving), 2.0**-12)))
        steps = [first * factor for factor in (1, 1 / 8, 8, 64)]
        found = self._judge(Line(at, self.centre, self.epsilon, noise), claimed, unit, steps)
        size = sum(x.size for x in point.values())
        return replace(self._probe(ALL, (size,), None, claimed, found, unit), covers=size)

    def locate(self, name: str, entries: np.ndarray, weights: np.ndarray, step: float) -> int:
        """Halve a wrong direction, keeping the worse half, until one entry is left."""

        def miss(entries: np.ndarray) -> float:
            line, claimed = self._line(name, entries, weights[entries])
            return abs((line.at(step) - line.at(-step)) / (2 * step) - claimed)

        while len(entries) > 1:
            entries = max(np.array_split(entries, 2), key=miss)
        return int(entries[0])

    def _probe(
        self,
        name: str,
        shape: tuple[int, ...],
        index: tuple[int, ...] | None,
        claimed: float,
        found: Judgement,
        unit: float,
    ) -> Probe:
        errors = abs(claimed - found.numeric) / unit, found.uncertainty / unit
        spread = found.uncertainty if found.reason == KINK else 0.0
        outcome = *errors, found.step, found.status, found.reason, spread
        return Probe(name, shape, index, claimed, found.numeric, *outcome, self.nearby)

    def _line(self, name: str, entries: np.ndarray, weights: np.ndarray) -> tuple[Line, float]:
        """The function along a direction, and the slope that the gradient claims for it."""
        tensor = self.point[name]
        start, gradient = tensor.ravel()[entries], self.gradient[name].ravel()[entries]

        def at(distance: float) -> float:
            moved = tensor.flatten()
            moved[entries] = start + distance * weights
            return self._value({**self.point, name: moved.reshape(tensor.shape)})

        with np.errstate(invalid="ignore"):
            noise = self.epsilon * float(np.linalg.norm(gradient * start))
        return Line(at, self.centre, self.epsilon, noise), float(gradient @ weights)

    @cached_property
    def _noise(self) -> float:
        return value_noise(self._value, self.point, self.epsilon)

    def _judge(self, line: Line, claimed: float, scale: float, steps: list[float]) -> Judgement:
        found = judge(line, claimed, scale, self.method.tolerance, steps)
        if found.status == "wrong" and self._noise > line.input_noise:
            # An ill-conditioned function rounds by far more than its size suggests.
            line = replace(line, input_noise=self._noise)
            found = judge(line, claimed, scale, self.method.tolerance, steps)
        size = self.floor / RMS_FLOOR
        if found.status == "inconclusive" and size < 100 * self.epsilon and size < 20 * self._noise:
            # The value and the gradient are tiny because they are zero, but for rounding.
            found = judge(line, claimed, RMS_FLOOR, self.method.tolerance, steps)
        return found

    def _steps(self, values: np.ndarray) -> list[float]:
        if step := self.method.step:
            # The others are tried only after a miss, to tell a wrong gradient from a poor step.
            return [step, step / 4, step / 16, step * 4]
        # Powers of two, which add exactly: from 1/64 down to 4e-9, both of 1 and of the entries.
        exponent = round(math.log2(max(rms(values) or 1.0, 1e-12)))
        ladder = [2.0**n for n in range(max(exponent, 0) - 6, min(exponent, 0) - 29, -2)]
        # A step that is lost when it is added would confirm a gradient of zero.
        lost = 2 * self.epsilon * np.abs(values[np.isfinite(values)]).max(initial=0.0)
        moving = [step for step in ladder if step > lost or step in ladder[:2]]
        return sorted(moving, key=lambda step: abs(math.log2(step) + 18))
