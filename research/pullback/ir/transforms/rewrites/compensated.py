"""Sums of products with twice the digits of float64 (Ogita, Rump and Oishi 2005, Dot2).

NumPy's `longdouble` would not do: on Apple Silicon and Windows it is float64.
"""

from dataclasses import dataclass

import numpy as np

_SPLITTER = 2.0**27 + 1


@dataclass(frozen=True)
class CompensatedSum:
    """`high + low`, where `low` collects what rounding took from `high`."""

    high: np.ndarray
    low: np.ndarray

    def plus_product(self, a: np.ndarray | float, b: np.ndarray | float) -> "CompensatedSum":
        (a_high, a_low), (b_high, b_low), product = _split(a), _split(b), a * b
        lost = a_low * b_low - (((product - a_high * b_high) - a_low * b_high) - a_high * b_low)
        high = self.high + product
        added = high - self.high
        lost = lost + ((self.high - (high - added)) + (product - added))
        return CompensatedSum(high, self.low + lost)

    def __getitem__(self, rows: slice) -> "CompensatedSum":
        return CompensatedSum(self.high[rows], self.low[rows])

    def rounded(self) -> np.ndarray:
        return self.high + self.low


def _split(a: np.ndarray | float) -> tuple[np.ndarray | float, np.ndarray | float]:
    """`a` as the sum of two halves of 26 bits, whose products are exact."""
    scaled = _SPLITTER * a
    high = scaled - (scaled - a)
    return high, a - high
