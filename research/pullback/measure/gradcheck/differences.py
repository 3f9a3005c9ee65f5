"""Judging one claimed derivative by central differences.

A difference at step h is off by a truncation error that grows as h² and a rounding error that
grows as 1/h. A claim is called wrong only where both are known to be too small to explain it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

Status = Literal["agrees", "wrong", "inconclusive"]

KINK = "kink: the slopes to the left and right differ"
UNRESOLVED = "badly scaled: no step resolves the slope"
ROUGH = "too sensitive: the function is not smooth even at the shortest steps"
NO_ROOM = "the function is not finite on both sides"

# Error estimates are rough, so a claim gets this many times the estimate.
_MARGIN = 4.0
# Differences this uncertain, over the gradient's scale, can still confirm a claim.
_RESOLUTION = 1e-3
# Two slopes that differ by this many tolerances may be those on a stair and over the staircase.
_STAIR = 1000
# A wiggle counts if it is this many roundings of the value, and this part of its whole change.
_WIGGLE_ROUNDINGS, _WIGGLE_PART = 1000, 1e-4


@dataclass(frozen=True)
class Judgement:
    """On a kink, the slopes to the left and right are within `spread` of `numeric`."""

    status: Status
    numeric: float
    step: float
    reason: str = ""
    spread: float = 0.0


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


def judge(
    line: Line, claimed: float, scale: float, tolerance: float, steps: Sequence[float]
) -> Judgement:
    """Try `steps` in order until one confirms `claimed` to `tolerance` times `scale`."""
    allowed = tolerance * scale
    differences: list[_Difference] = []
    confirmed = None
    for step in steps:
        right, left = line.at(step), line.at(-step)
        if not math.isfinite(right - left):
            continue
        slope, gap = (right - left) / (2 * step), (right - 2 * line.centre + left) / step
        rounding = line.epsilon * max(abs(right), abs(left)) / (2 * step)
        if not math.isfinite(claimed):
            return Judgement("wrong", slope, step, "the gradient is not finite")
        if abs(slope - claimed) <= allowed and rounding <= allowed:
            confirmed = confirmed or Judgement("agrees", slope, step)
            if all(abs(d.slope - claimed) < _STAIR * allowed for d in differences):
                return confirmed
        differences.append(_Difference(step, slope, gap, rounding + line.input_noise / step))
    differences.sort(key=lambda d: d.step)
    if coarse := _over_stairs(differences, allowed):
        differences = coarse
    elif confirmed:
        return confirmed
    if len(differences) < 2:
        return Judgement("inconclusive", math.nan, steps[0], NO_ROOM)
    found = _explain(differences, claimed, allowed, max(tolerance, _RESOLUTION) * scale)
    if found.status == "wrong" and _is_rough(line, differences, found.step):
        return replace(found, status="inconclusive", reason=ROUGH)
    return found


def _is_rough(line: Line, differences: list[_Difference], step: float) -> bool:
    """Whether the slope at `step` is only a trend through wiggles, as in a chaotic system.

    Long steps agree with each other there, since the function is bounded. But shorter ones
    scatter, where those of a smooth function would converge until rounding takes over.
    """
    *finer, fine, coarse = differences[: [d.step for d in differences].index(step) + 2]
    change = max(d.step * max(abs(d.slope), abs(d.gap)) for d in differences)
    least = max(_WIGGLE_ROUNDINGS * line.epsilon * abs(line.centre), _WIGGLE_PART * change)
    truncation = _MARGIN * abs(fine.slope - coarse.slope)
    return any(abs(d.slope - fine.slope) > truncation + least / d.step for d in finer)


def _over_stairs(differences: list[_Difference], allowed: float) -> list[_Difference]:
    """The steps that span many stairs, if the function is a fine staircase, as bisection gives.

    The shortest steps stay on one stair and agree. The next one jumps, which nothing smooth does.
    Two longer ones agree on another slope, with no kink between the sides.
    """
    flat = differences[0].slope if differences else math.nan
    off = [d for d in differences if abs(d.slope - flat) > allowed + _MARGIN * d.rounding]
    for fine, coarse in pairwise(off):
        rise = abs(fine.slope - flat)
        is_smooth = max(abs(fine.slope - coarse.slope), abs(fine.gap), abs(coarse.gap)) < rise / 20
        is_sudden = abs(off[0].slope - flat) > max(rise / 4, _STAIR * off[0].rounding)
        if rise > _STAIR * allowed and is_smooth and is_sudden and off[0] is not differences[1]:
            height = 2 * off[0].step * abs(off[0].slope - flat)
            coarser = (d for d in differences if d.step >= fine.step)
            return [replace(d, rounding=d.rounding + height / d.step) for d in coarser]
    return []


def _explain(
    differences: list[_Difference], claimed: float, allowed: float, resolution: float
) -> Judgement:
    """No step confirmed the claim. Find the best estimate, and whether it can be trusted."""

    def uncertainty(pair: tuple[_Difference, _Difference]) -> float:
        return _MARGIN * (abs(pair[0].slope - pair[1].slope) + pair[0].rounding)

    pairs = list(pairwise(differences))
    fine, coarse = best = min(pairs, key=uncertainty)
    miss = abs(fine.slope - claimed)
    if miss <= allowed + uncertainty(best) and uncertainty(best) <= resolution:
        return Judgement("agrees", fine.slope, fine.step)

    # Curvature opens the gap in proportion to the step; what is left at step zero is a kink.
    ratio = coarse.step / fine.step
    jump = abs(ratio * fine.gap - coarse.gap) / (ratio - 1)
    if jump > max(4 * _MARGIN * fine.rounding, allowed, abs(fine.gap) / 2):
        spread = abs(fine.gap) / 2 + allowed + uncertainty(best)
        return Judgement("inconclusive", fine.slope, fine.step, KINK, spread)
    # A kink close by bends every step that crosses it, and the finest steps know better.
    finer_agrees = any(
        d.step < fine.step and abs(d.slope - claimed) + _MARGIN * d.rounding < miss / 2
        for d in differences
    )
    if miss > allowed + uncertainty(best) and not finer_agrees:
        return Judgement("wrong", fine.slope, fine.step)
    return Judgement("inconclusive", fine.slope, fine.step, KINK if finer_agrees else UNRESOLVED)
