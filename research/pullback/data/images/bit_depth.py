"""16-bit images: which of their 65,536 values are spread over a network's 256."""

import statistics
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pullback.display.progress import notify
from pullback.errors import InputError

Range = tuple[int, int]
"""The 16-bit values that become black and white."""

_FEWEST_LEVELS = 16


class Depth(NamedTuple):
    """A 16-bit file's least and greatest value, and the width of its middle 99%.

    Only a grey file is `exact`: Pillow keeps the high byte of any other.
    """

    low: int
    high: int
    spread: float
    exact: bool


def measured(values: np.ndarray, exact: bool) -> Depth:
    step = 1 + max(values.shape) // 256
    low, high = np.percentile(values[::step, ::step], [0.5, 99.5])
    return Depth(int(values.min()), int(values.max()), high - low, exact)


def to_bytes(values: np.ndarray, used: Range | None) -> np.ndarray:
    """`used` spread over 0 to 255 and the rest clipped; without it, the high byte."""
    low, high = used or (0, 0xFFFF)
    above = np.clip(values.astype(np.int64), low, high) - low
    return (above * 256 // (high - low + 1)).astype(np.uint8)


def used_range(depths: Mapping[str, Depth]) -> Range | None:
    """The range that these files share, or None where the high byte does as well."""
    if not depths:
        return None
    low, high = min(d.low for d in depths.values()), max(d.high for d in depths.values())
    inexact = next((path for path, depth in depths.items() if not depth.exact), None)
    if inexact and high - low < 256 * _FEWEST_LEVELS:
        raise InputError(
            f"{inexact} has 16-bit colour or alpha, of which only the high byte is read, and the "
            f"images use no more than the range {low:,} to {high + 255:,}. Scale them to the full "
            "range, or save them as 8-bit or as 16-bit grey."
        )
    used = None if inexact or high - low >= 0x8000 else (low, max(high, low + 1))
    if used:
        notify(f"The 16-bit images range from {low:,} to {high:,}: those become black and white.")
    step = (high - low + 1) / 256 if used else 256
    levels = statistics.median(depth.spread for depth in depths.values()) / step
    if levels < _FEWEST_LEVELS:
        notify(
            f"Most of a typical 16-bit image falls on {int(levels) + 1} of the 256 levels that the "
            f"network sees, out of a range of {low:,} to {high:,}. Clip outliers or rescale them."
        )
    return used
