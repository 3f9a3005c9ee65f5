"""Values for other programs to read: strict JSON, and CSV that a spreadsheet cannot run."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
"""The characters that could steer a terminal."""


def jsonable(value: Any) -> Any:
    """`value` in JSON's types. A DataFrame becomes its rows; NaN and infinities become null."""
    if value is None or isinstance(value, str | bool | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "columns"):
        named = value.index.dtype.kind != "i" or value.index.name
        return jsonable((value.reset_index() if named else value).to_dict("records"))
    for method in ("tolist", "to_dict", "model_dump"):
        if hasattr(value, method):
            return jsonable(getattr(value, method)())
    raise TypeError(f"{type(value).__name__} has no JSON form")


def write_csv(frame: pd.DataFrame, path: str | os.PathLike[str], index: bool = False) -> None:
    """Write `frame`, with an apostrophe before any text that a spreadsheet would run."""
    if index:
        frame = frame.reset_index(allow_duplicates=True)
    frame.astype(object).map(_inert).rename(columns=_inert).to_csv(path, index=False)


def _inert(cell: Any) -> Any:
    if not isinstance(cell, str) or re.fullmatch(r"[+-]?[\d.]+", cell):
        return cell
    cell = CONTROL.sub("\ufffd", cell.replace("\r\n", "\n"))  # a bare CR would end the row
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
