"""Workbooks and Parquet files, which pandas reads with the packages of the `tables` extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from pullback.data.tables.delimited import Cells, under_header
from pullback.data.tables.labels import as_text
from pullback.errors import InputError, nearest

PARQUET_SUFFIXES = (".parquet", ".pq")


def read_workbook(path: Path, sheet: str | None) -> Cells:
    """A sheet, by default the first with cells, as text: it is read as its CSV export would be."""
    with _reading(path, "a workbook"), pd.ExcelFile(path, engine="calamine") as book:
        names = list(map(str, book.sheet_names))
        for name in names if sheet is None else [_sheet_named(sheet, names, path)]:
            rows = pd.read_excel(book, name, header=None, dtype=object, na_filter=False)
            if rows.size:
                break
    shown = str(path) if sheet is None else f"{path}#{sheet}"
    records = ((number, list(map(as_text, row))) for number, row in enumerate(rows.to_numpy(), 1))
    cells = under_header((record for record in records if any(record[1])), shown, "row")
    if sheet is None and (later := names[names.index(name) + 1 :]):
        cells.notes.append(
            f"Read sheet {name!r}, the first of {1 + len(later)} in {path}. For another, write "
            f"{path.name}#{later[0]}."
        )
    return cells


def _sheet_named(sheet: str, names: list[str], path: Path) -> str:
    """By its name, in any letter case, or else by its position from 1."""
    known = {str(number): name for number, name in enumerate(names, 1)}
    known |= {name.strip().casefold(): name for name in names}
    if (name := known.get(sheet.strip().casefold())) is None:
        hint = nearest(sheet, names) or f" Its sheets are {', '.join(map(repr, names[:12]))}."
        raise InputError(f"{path} has no sheet {sheet!r}.{hint}")
    return name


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
    except InputError:
        raise
    except ImportError:
        raise InputError(f"to read {path}, install the extra: pullback[tables]") from None
    except Exception as error:  # the engines' errors share no base class
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path} as {kind}: {cause}") from None
