"""Results that print in a terminal and a notebook, and convert to a DataFrame, JSON and CSV.

A result describes itself once, as a list of blocks. Whatever a block holds is text: it is never
read as HTML, as terminal markup or, in a CSV, as a spreadsheet formula.
"""

from __future__ import annotations

import json
import math
import numbers
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pullback.records import CONTROL, jsonable, write_csv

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
    """A DataFrame; `formats` gives columns a format specification such as ".2f"."""

    frame: pd.DataFrame
    title: str = ""
    formats: Mapping[str, str] = field(default_factory=dict)
    index: bool = False

    def columns(self) -> list[tuple[str, bool, list[str]]]:
        """Each column's name, whether it holds numbers, and its cells as text."""
        index = self.frame.index
        shown = [(str(index.name or ""), False, [str(v) for v in index])] if self.index else []
        for name, column in self.frame.items():
            cells = [format_value(v, self.formats.get(str(name))) for v in column]
            shown.append((str(name), column.dtype.kind in "iuf", cells))
        return shown


@dataclass(frozen=True)
class Picture:
    """A PNG file or its bytes. It is embedded in HTML and left out of a terminal."""

    png: Path | bytes
    caption: str = ""


Block = str | Heading | Note | Code | Fields | Table | Picture


class Result(ABC):
    """What a command or a public function returns."""

    passed: bool = True
    interrupted: bool = False

    @abstractmethod
    def blocks(self) -> list[Block]:
        """The result as a person reads it."""

    @abstractmethod
    def to_frame(self) -> pd.DataFrame:
        """The main table."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Everything that `--json` prints."""

    def illustrated(self) -> list[Block]:
        """`blocks` for a page or a notebook, with any pictures that take time to draw."""
        return self.blocks()

    def to_json(self) -> str:
        return json.dumps(jsonable(self.to_dict()), indent=2, allow_nan=False)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        frame = self.to_frame()
        write_csv(frame, path, index=frame.index.dtype.kind != "i" or bool(frame.index.name))

    def show(self) -> None:
        from pullback.terminal import print_blocks

        print_blocks(self.blocks())

    def __repr__(self) -> str:
        from pullback.terminal import plain_text

        return plain_text(self.blocks())

    def _repr_html_(self) -> str:
        from pullback.markup import to_html

        return to_html(self.illustrated())


@dataclass(repr=False)
class Summary(Result):
    """A title and a flat set of facts."""

    title: str
    values: Mapping[str, Any]

    def blocks(self) -> list[Block]:
        return [Heading(self.title), Fields(self.values)]

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame([dict(self.values)])

    def to_dict(self) -> dict[str, Any]:
        return dict(self.values)


@dataclass(repr=False)
class Rows(Result):
    """A title and one table, whose index is shown."""

    title: str
    frame: pd.DataFrame

    def blocks(self) -> list[Block]:
        return [Heading(self.title), Table(self.frame, index=True)]

    def to_frame(self) -> pd.DataFrame:
        return self.frame.copy()

    def to_dict(self) -> dict[str, Any]:
        return {"rows": self.frame}


def printable(text: str) -> str:
    """`text` with the characters that could steer a terminal replaced by U+FFFD."""
    return CONTROL.sub("\ufffd", text.replace("\r\n", "\n"))


def format_value(value: Any, spec: str | None = None) -> str:
    """One cell: four significant digits unless `spec` says otherwise, and nothing for NaN."""
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bool):
        return "yes" if value else "no"
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if not isinstance(value, numbers.Real):
        return str(value)
    if spec:
        return format(value, spec)
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.0f}" if 1e4 <= abs(float(value)) < 1e12 else f"{value:.4g}"
