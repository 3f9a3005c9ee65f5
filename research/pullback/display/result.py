"""Results that print in a terminal and a notebook, and convert to a DataFrame, JSON and CSV.

A result describes itself once, as a list of blocks. Whatever a block holds is text: it is never
read as HTML, as terminal markup or, in a CSV, as a spreadsheet formula.
"""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pullback.display.blocks import (
    Block,
    Fields,
    Heading,
    Table,
)
from pullback.display.records import jsonable, write_csv

if TYPE_CHECKING:
    import pandas as pd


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
        from pullback.display.terminal import print_blocks

        print_blocks(self.blocks())

    def __repr__(self) -> str:
        from pullback.display.terminal import plain_text

        return plain_text(self.blocks())

    def _repr_html_(self) -> str:
        from pullback.display.markup import to_html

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
class TableResult(Result):
    """A title and one table, whose index is shown."""

    title: str
    frame: pd.DataFrame

    def blocks(self) -> list[Block]:
        return [Heading(self.title), Table(self.frame, index=True)]

    def to_frame(self) -> pd.DataFrame:
        return self.frame.copy()

    def to_dict(self) -> dict[str, Any]:
        return {"rows": self.frame}
