"""Judging one claimed derivative by central differences.

A difference at step h is off by a truncation error that grows as h² and a rounding error that
grows as 1/h. Two neighbouring steps therefore give a slope and its uncertainty. The claim agrees
if it lies in a narrow such interval, is wrong if it lies outside one, and is otherwise undecided.

A derivative is the limit of short steps. So a longer step has a say, for the claim or against it,
only if what the shorter ones show is small enough to be noise.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

Status = Literal["agrees", "wrong", "inconclusive"]

KINK = "kink: the slopes to the left and right differ"
UNRESOLVED = "badly scaled: no step resolves the slope"
ROUGH = "rough: the function jumps or wiggles even at the shortest steps"
NO_ROOM = "the function is not finite on both sides"

# Error estimates are rough, so a claim gets this many times the estimate.
_MARGIN = 4.0
# Two slopes that differ by this many tolerances may be those on a stair and over the staircase.
_STAIR = 1000
# A wiggle counts if it is this many roundings of the value, and this part of its whole change.
_WIGGLE_ROUNDINGS, _WIGGLE_PART = 1000, 1e-4


@dataclass(frozen=True)
class Judgement:
    """The slope is within `uncertainty` of `numeric`. On a kink, both one-sided slopes are."""

    status: Status
    numeric: float
    step: float
    uncertainty: float
    reason: str = ""


@dataclass(frozen=True)
class Line:
    """The function along one direction: `at(t)`, with `centre` = `at(0)`.

    `epsilon` is the relative rounding error of a value, and `input_noise` the absolute change in
    a value that rounding the inputs could make.
    """

    at: Callable[[float], float]
    centre: float
    epsilon: float
    input_noise: float


@dataclass(frozen=True)
class _Difference:
    step: float
    slope: float
    gap: float  # right slope minus left slope
    rounding: float
    confirms: bool  # it gives the claimed slope, and not merely because both are lost in rounding


def resolution(tolerance: float, epsilon: float) -> float:
    """Differences this uncertain, over the gradient's scale, can still confirm a claim."""
    slack = 100 if epsilon < 1e-10 else 1000  # float32 leaves a slope only about three digits
    return max(tolerance, slack * min(tolerance, 1e-5))


def judge(
    line: Line, claimed: float, scale: float, tolerance: float, steps: Sequence[float]
) -> Judgement:
    """Compare `claimed` with the slope of `line`, to `tolerance` times `scale`.

    The `steps` are tried in order, and the rest are spared once one settles the matter.
    """
    allowed = tolerance * scale
    differences: list[_Difference] = []
    for step in steps:
        right, left = line.at(step), line.at(-step)
        slope, gap = (right - left) / (2 * step), (right - 2 * line.centre + left) / step
        if not math.isfinite(claimed):
            return Judgement("wrong", slope, step, 0.0, "the gradient is not finite")
        if not math.isfinite(slope):
            continue
        rounding = line.epsilon * max(abs(right), abs(left)) / (2 * step)
        confirms = max(abs(slope - claimed), rounding) <= allowed
        # Where the slope changes by a part q within a step, the difference is off by about q².
        is_straight = abs(gap) <= math.sqrt(tolerance) * max(scale, abs(slope))
        is_disputed = any(
            abs(d.slope - claimed)
            > (allowed + _MARGIN * d.rounding if d.step < step else _STAIR * allowed)
            for d in differences
        )
        if confirms and is_straight and not is_disputed:
            return Judgement("agrees", slope, step, rounding)
        rounding += line.input_noise / step
        differences.append(_Difference(step, slope, gap, rounding, confirms))
    differences = _until_truncation(sorted(differences, key=lambda d: d.step), allowed)
    differences = _over_stairs(differences, allowed) or differences
    for d in differences:
        if d.confirms and not _is_overruled(line, differences, d, allowed, allowed):
            return Judgement("agrees", d.slope, d.step, allowed)
    if len(differences) < 2:
        return Judgement("inconclusive", math.nan, steps[0], math.inf, NO_ROOM)
    resolved = resolution(tolerance, line.epsilon) * scale
    return _by_best_pair(line, differences, claimed, allowed, resolved)


def _until_truncation(differences: list[_Difference], allowed: float) -> list[_Difference]:
    """Once the slope is seen to drift as h², longer steps can only miss what lies between them."""
    for k in range(2, len(differences)):
        fine, middle, coarse = differences[k - 2 : k + 1]
        near, far = middle.slope - fine.slope, coarse.slope - middle.slope
        is_visible = abs(far) > allowed and abs(near) > _MARGIN * fine.rounding
        is_curved = abs(coarse.gap) >= 3 * abs(middle.gap) >= 9 * abs(fine.gap)
        if is_visible and is_curved and abs(far / near * (fine.step / middle.step) ** 2 - 1) < 0.25:
            return differences[: k + 1]
    return differences


def _over_stairs(differences: list[_Difference], allowed: float) -> list[_Difference]:
    """The steps that span many stairs, if the function is a fine staircase, as bisection gives.

    The shortest steps stay on one stair and agree. The next one jumps, which nothing smooth does.
    Two longer ones agree on another slope, with no kink between the sides.
    """
    flat = differences[0].slope if differences else math.nan
    off = [d for d in differences if abs(d.slope - flat) > allowed + _MARGIN * d.rounding]
    for fine, coarse in pairwise(off):
        rise, height = abs(fine.slope - flat), 2 * off[0].step * abs(off[0].slope - flat)
        is_smooth = max(abs(fine.slope - coarse.slope), abs(fine.gap), abs(coarse.gap)) < rise / 20
        is_sudden = abs(off[0].slope - flat) > max(rise / 4, _STAIR * off[0].rounding)
        is_fine = off[0] is not differences[1] and height < _change(differences) / 100
        if rise > _STAIR * allowed and is_smooth and is_sudden and is_fine:
            coarser = (d for d in differences if d.step >= fine.step)
            return [replace(d, rounding=d.rounding + height / d.step) for d in coarser]
    return []


def _change(differences: list[_Difference]) -> float:
    return max(d.step * max(abs(d.slope), abs(d.gap)) for d in differences)


def _is_overruled(
    line: Line, differences: list[_Difference], long: _Difference, truncation: float, met: float
) -> bool:
    """Whether shorter steps show that the slope at `long` is only a trend, as in a chaotic system.

    If it has `met` the claim to some precision, noise of about that size is no objection.
    """
    wiggle = max(
        _WIGGLE_ROUNDINGS * line.epsilon * abs(line.centre),
        _WIGGLE_PART * _change(differences),
        10 * met * long.step,
    )
    shorter = (d for d in differences if d.step < long.step)
    return any(abs(d.slope - long.slope) > truncation + wiggle / d.step for d in shorter)


def _by_best_pair(
    line: Line, differences: list[_Difference], claimed: float, allowed: float, resolved: float
) -> Judgement:
    """By the least uncertain pair of steps that is not overruled. The shortest pair never is."""
    ranked = sorted(range(len(differences) - 1), key=lambda k: _uncertainty(*differences[k:][:2]))
    for k in ranked:
        fine, coarse = differences[k : k + 2]
        found = _by_pair(differences[: k + 2], claimed, allowed, resolved)
        drift = abs(fine.slope - coarse.slope)
        met = allowed + found.uncertainty if found.status == "agrees" else 0.0
        if not _is_overruled(line, differences, fine, _MARGIN * drift, met):
            break
    rounding = _MARGIN * line.epsilon * abs(line.centre) / fine.step
    if k == ranked[0] or met or drift <= abs(fine.slope) / 1000 + rounding:
        return found
    return replace(found, status="inconclusive", reason=ROUGH)


def _by_pair(
    differences: list[_Difference], claimed: float, allowed: float, resolved: float
) -> Judgement:
    """By the last two `differences`."""
    *finer, fine, coarse = differences
    miss, uncertainty = abs(fine.slope - claimed), _uncertainty(fine, coarse)
    found = Judgement("inconclusive", fine.slope, fine.step, uncertainty, UNRESOLVED)
    if miss <= allowed + uncertainty and uncertainty <= resolved:
        return replace(found, status="agrees", reason="")
    # A kink is most of the gap, or else is the same at the next step, which noise is not.
    kink = _kink(fine, coarse)
    is_steady = any(abs(_kink(d, fine) - kink) < kink / 10 for d in finer[-1:])
    if kink > max(4 * _MARGIN * fine.rounding, allowed) and (is_steady or kink > abs(fine.gap) / 2):
        return replace(found, uncertainty=uncertainty + kink / 2, reason=KINK)
    # A kink close by bends every step that crosses it, and the finest steps know better.
    if any(abs(d.slope - claimed) + _MARGIN * d.rounding < miss / 2 for d in finer):
        return replace(found, uncertainty=max(uncertainty, miss), reason=KINK)
    return replace(found, status="wrong", reason="") if miss > allowed + uncertainty else found


def _uncertainty(fine: _Difference, coarse: _Difference) -> float:
    return _MARGIN * (abs(fine.slope - coarse.slope) + fine.rounding)


def _kink(fine: _Difference, coarse: _Difference) -> float:
    """Curvature opens the gap in proportion to the step. This is what is left at step zero."""
    ratio = coarse.step / fine.step
    return abs(ratio * fine.gap - coarse.gap) / (ratio - 1)
