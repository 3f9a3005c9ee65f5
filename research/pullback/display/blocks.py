"""The pieces that a result describes itself with, for the terminal and for HTML alike."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pullback.display.records import CONTROL

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Note:
    """A warning."""

    text: str


@dataclass(frozen=True)
class Code:
    """Text whose lines and spacing are kept."""

    text: str


@dataclass(frozen=True)
class Fields:
    values: Mapping[str, Any]


@dataclass(frozen=True)
class Table:
    """A DataFrame; `formats` gives columns a format specification such as ".2f".

    `spreads` gives columns, for each row, a difference that the cell's digits must show.
    """

    frame: pd.DataFrame
    title: str = ""
    formats: Mapping[str, str] = field(default_factory=dict)
    index: bool = False
    spreads: Mapping[str, Iterable[float]] = field(default_factory=dict)

    def columns(self) -> list[tuple[str, bool, list[str]]]:
        """Each column's name, whether it holds numbers, and its cells as text."""
        index = self.frame.index
        shown = [(str(index.name or ""), False, [str(v) for v in index])] if self.index else []
        for name, column in self.frame.items():
            spec, spreads = self.formats.get(str(name)), self.spreads.get(str(name), repeat(0.0))
            cells = [format_value(v, spec, s) for v, s in zip(column, spreads, strict=False)]
            shown.append((str(name), column.dtype.kind in "iuf", cells))
        return shown


@dataclass(frozen=True)
class Picture:
    """A PNG file or its bytes. It is embedded in HTML and left out of a terminal."""

    png: Path | bytes
    caption: str = ""


Block = str | Heading | Note | Code | Fields | Table | Picture


def printable(text: str) -> str:
    """`text` with the characters that could steer a terminal replaced by U+FFFD."""
    return CONTROL.sub("\ufffd", text.replace("\r\n", "\n"))


def format_value(value: Any, spec: str | None = None, spread: float = 0.0) -> str:
    """One cell: four significant digits unless `spec` says otherwise, and nothing for NaN.

    A value that is far larger than `spread` gets as many digits as show two of the spread's.
    """
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bool):
        return "yes" if value else "no"
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if not isinstance(value, numbers.Real):
        return str(value)
    if 0 < 10 * spread < (size := abs(float(value))) < math.inf:
        power = math.floor(math.log10(size))
        digits = min(max(power - math.floor(math.log10(spread)) + 2, 4), 16)
        spec = f",.{max(digits - power - 1, 0)}f" if -4 <= power < 12 else f".{digits}g"
    if spec:
        return format(value, spec)
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.0f}" if 1e4 <= abs(float(value)) < 1e12 else f"{value:.4g}"
