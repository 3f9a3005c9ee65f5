"""Workbooks and Parquet files, which pandas reads with the packages of the `tables` extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from pullback.data.tables.delimited import Cells, under_header
from pullback.data.tables.labels import as_text
from pullback.errors import InputError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET_SUFFIXES = (".parquet", ".pq")


def read_workbook(path: Path) -> Cells:
    """The first sheet that has cells, as text, so that it is read as its CSV export would be."""
    with _reading(path, "a workbook"):
        book = pd.read_excel(
            path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="calamine"
        )
    sheets = [name for name, sheet in book.items() if sheet.size]
    if not sheets:
        raise InputError(f"{path} is empty")
    rows = book[sheets[0]].to_numpy()
    records = ((number, list(map(as_text, row))) for number, row in enumerate(rows, 1))
    cells = under_header((record for record in records if any(record[1])), str(path), "row")
    if sheets[1:]:
        cells.notes.append(f"Read sheet {sheets[0]!r}, the first of {len(sheets)} in {path}.")
    return cells


def read_parquet(path: Path) -> pd.DataFrame:
    """The file's columns, a named index among them, with rows numbered from 1."""
    with _reading(path, "Parquet"):
        frame = pd.read_parquet(path, engine="pyarrow")
    named = [name for name in frame.index.names if name is not None and name not in frame]
    return frame.reset_index(named).set_axis(pd.RangeIndex(1, len(frame) + 1))


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise InputError(f"to read {path}, install the extra: pullback[tables]") from None
    except Exception as error:  # the engines' errors share no base class
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path} as {kind}: {cause}") from None
