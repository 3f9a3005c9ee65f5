"""The one table reader. Cells stay text until a caller says which columns it uses, and as what."""

import copy
import functools
import os
import unicodedata
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from pullback.data.decoding import read_text
from pullback.data.files import WORKBOOK_SUFFIXES, file_and_sheet
from pullback.data.tables.dates import Refusal, are_dates, days, is_day_first, read_dates
from pullback.data.tables.delimited import split_cells
from pullback.data.tables.formats import PARQUET_SUFFIXES, read_parquet, read_workbook
from pullback.data.tables.labels import Column, as_labels, distinct, quantity_notes
from pullback.data.tables.numbers import (
    MISSING,
    as_typed,
    decimal_mark,
    plain_numbers,
    resembles_number,
    to_number,
)
from pullback.data.tables.summary_rows import SummaryRows
from pullback.errors import InputError, nearest

MOST_BYTES = 1 << 30

_SAMPLE_CELLS = 2000
_LEVELS_SHOWN = 4
_ALL_LABELS = (
    "is not a number, and the column has none. A response with labels needs the family bernoulli, "
    "cumulative or categorical."
)


def read_table(source: "str | os.PathLike[str] | pd.DataFrame | DataTable") -> "DataTable":
    """Open delimited text, a workbook, Parquet or a DataFrame, all under the same rules."""
    if isinstance(source, DataTable):
        return source
    if isinstance(source, pd.DataFrame):
        return _from_frame(source, "the table")
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a table is a DataFrame or a path, not a {type(source).__name__}")
    path, sheet = file_and_sheet(given := Path(source).expanduser())
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return _from_frame(read_parquet(path), str(path))
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        cells, unit, notes = read_workbook(path, sheet), "row", list[str]()
    else:
        text, notes = read_text(path, MOST_BYTES)
        cells, unit = split_cells(text, str(path)), "line"
    notes += cells.notes
    return DataTable(
        str(given), cells.header, cells.columns, unit, cells.lines, cells.separator, notes
    )


def _from_frame(frame: pd.DataFrame, name: str) -> "DataTable":
    if not len(frame):
        raise InputError(f"{name} has no rows")
    names, columns = [str(column) for column in frame], [column for _, column in frame.items()]
    return DataTable(name, names, columns, "row", frame.index, ",")


def _as_decimals(column: pd.Series) -> pd.Series:
    levels = getattr(column.dtype, "categories", None)
    if levels is not None and levels.dtype == np.float32:
        return column.cat.rename_categories(as_typed(levels.to_numpy()).tolist())
    size = getattr(column.dtype, "itemsize", 8)
    if column.dtype.kind == "f" and size < 8:
        return pd.Series(as_typed(column.to_numpy(f"f{size}", na_value=np.nan)))
    return column


class DataTable:
    """Named columns, and for each row the place where the user will find it.

    Attributes:
        guesses: Sentences for the user on each guess that could change a result: those about the
            file, and then those about the columns that `select` has read so far.
        in_days: "date" or "duration", for each column that `select` has turned into days.
        day_first: For a column of dates like 01/06/1973, whether they start with the day. An entry
            made before `select` holds where the cells do not show that.
        reads_decimals: Whether a float32 is the decimal that it shows, and not its binary value.
    """

    reads_decimals = True

    def __init__(
        self,
        name: str,
        names: Sequence[str],
        columns: Sequence[Column],
        unit: str,
        places: np.ndarray | pd.Index,
        separator: str | None,
        guesses: Iterable[str] = (),
    ) -> None:
        self.name = name
        self.columns = tuple(names)
        self.guesses = list(guesses)
        self.in_days: dict[str, str] = {}
        self.day_first: dict[str, bool | None] = {}
        self._cells = columns
        self._unit, self._places, self._separator = unit, places, separator
        self._missing: dict[str, np.ndarray] = {}
        self._left_out = np.zeros(len(places), bool)
        self._set_summaries_aside()

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, name: str) -> bool:
        return bool(self._matches(name))

    def where(self, row: int) -> str:
        """The file and line of the row at this position, for a message."""
        return f"{self.name}, {self._unit} {self._places[row]}"

    def find(self, name: str, advice: str = "") -> str:
        """The table's own spelling of a column's name; case and spacing may differ.

        `advice` ends the error if there is no such column.
        """
        matches = self._matches(name)
        if len(matches) > 1:
            raise InputError(f"{self.name} has {len(matches)} columns named {name!r}; rename one")
        if not matches:
            listed = ", ".join(map(repr, self.columns[:12])) + ", ..." * (len(self.columns) > 12)
            hint = nearest(name, self.columns) or f" Its columns are {listed}."
            raise InputError(f"{self.name} has no column {name!r}.{hint}{advice}")
        return matches[0]

    def holds_words(self, name: str) -> bool:
        """Whether a column has text in it and no number."""
        column = self._column(name)
        if any(map(resembles_number, distinct(column[:_SAMPLE_CELLS])[1])):
            return False
        return _all_words(distinct(column)[1])

    def numbers(self, name: str) -> np.ndarray:
        """A column of numbers, with NaN where one is missing, as all may be."""
        return np.asarray(self._typed(name, self._column(name), True), float)

    def select(
        self, columns: Iterable[str], labels: Collection[str] = (), numeric: Collection[str] = ()
    ) -> pd.DataFrame:
        """The complete rows of these columns, named as asked and indexed by position.

        `labels` become categoricals of text, in which only an empty cell is missing. `numeric`
        columns become float64. Any other column is one or the other throughout, or is refused.
        """
        chosen: dict[str, np.ndarray | pd.Categorical] = {}
        for name in dict.fromkeys([*columns, *labels, *numeric]):
            column = self._column(name)
            if name in labels:
                chosen[name] = as_labels(column, missing={""})
            else:
                chosen[name] = self._typed(name, column, name in numeric)
        frame = pd.DataFrame(chosen, index=pd.RangeIndex(len(self)))
        self._missing |= {name: frame[name].isna().to_numpy() for name in chosen}
        complete = frame.dropna()
        if not len(complete):
            worst = frame.isna().sum().idxmax()
            raise InputError(
                f"{self.name} has no complete row; column {worst!r} has the most missing values"
            )
        labelled = map(str, frame.select_dtypes("category"))
        used = {name: complete[name].cat.remove_unused_categories() for name in labelled}
        return complete.assign(**used)

    def without(self, rows: np.ndarray, note: str) -> "DataTable":
        """The table with the rows at these positions left empty, and a note that says why."""
        other = copy.copy(self)
        other.guesses, other._missing = [*self.guesses, note], {}
        other._left_out = self._left_out | np.isin(np.arange(len(self)), rows)
        return other

    def dropped_notes(
        self, kept: int, missing: Mapping[str, np.ndarray] | None = None
    ) -> list[str]:
        """What to tell the user when `kept` rows are left.

        `missing` marks each column's gaps, by default as `select` found them.
        """
        count = len(self) - int(self._left_out.sum())
        gaps = {n: np.sum(own & ~self._left_out) for n, own in (missing or self._missing).items()}
        listed = ", ".join(f"{gaps[name]:,} in {name}" for name in gaps if gaps[name])
        note = f"Dropped {count - kept:,} of {count:,} rows for a missing value: {listed}."
        return [note] if kept < count else []

    def day_notes(self) -> list[str]:
        """The unit of the columns that were turned into days."""
        return [
            f"{name} is counted in days{' since 1970-01-01' * (kind == 'date')}, so its "
            "coefficient is the change in one day."
            for name, kind in self.in_days.items()
        ]

    def _guessed(self, *notes: str) -> None:
        self.guesses += [note for note in notes if note not in self.guesses]

    def _set_summaries_aside(self) -> None:
        index = self._places if isinstance(self._places, pd.Index) else None
        found = SummaryRows(self._cells, index)
        if rows := found.rows:
            self._left_out[rows] = True
            more = f" and {len(rows) - 1:,} more below it" if rows[1:] else ""
            self._guessed(f"Left out {self.where(rows[0])}{more}, as a summary of other rows.")
        elif found.doubtful is not None:
            self._guessed(
                f"{self.where(found.doubtful)} is named like a total or a mean, but its numbers "
                "do not show that it is one, so it is read as data. If it is one, delete it."
            )

    def _column(self, name: str) -> Column:
        column = self._cells[self.columns.index(self.find(name))]
        if column.dtype == object and not all(map(pd.api.types.is_hashable, column)):
            raise InputError(f"{self.name}: column {name!r} holds lists or records, not values")
        if isinstance(column, pd.Series) and self.reads_decimals:
            column = _as_decimals(column)
        if not self._left_out.any():
            return column
        if isinstance(column, pd.Series):
            return column.mask(self._left_out)
        return np.where(self._left_out, "", column)

    def _matches(self, name: str) -> list[str]:
        exact = [column for column in self.columns if column == name]
        return exact or [column for column in self.columns if _folded(column) == _folded(name)]

    def _typed(self, name: str, column: Column, numeric: bool) -> np.ndarray | pd.Categorical:
        if isinstance(column.dtype, pd.CategoricalDtype) and not numeric:
            return as_labels(column, missing={""})
        if isinstance(column, pd.Series) and column.dtype.kind in "biuf":
            values = column.to_numpy(np.float64, na_value=np.nan)
        elif isinstance(column, pd.Series) and column.dtype.kind in "mM":
            self.in_days[name] = "date" if column.dtype.kind == "M" else "duration"
            values = days(column)
        elif isinstance(column, pd.Series) and column.dtype.kind == "c":
            raise InputError(f"{self.name}: convert column {name!r} from {column.dtype} to numbers")
        elif isinstance(column, np.ndarray) and (plain := _plain(column)) is not None:
            values = plain
        else:
            codes, cells = distinct(column)
            refuse = functools.partial(self._refusal, name, codes, cells)
            if are_dates(cells):
                self.in_days[name] = "date"
                self.day_first[name] = is_day_first(cells, self.day_first.get(name))
                return read_dates(cells, refuse, self.day_first[name])[codes]
            if not numeric and _all_words(cells):
                # Among words, "none" is an answer.
                words = as_labels(column, missing=MISSING - {"none"})
                self._guessed(*quantity_notes(name, list(words.categories)))
                return words
            values = self._numbers(name, cells, numeric, refuse)[codes]
        if np.isinf(values).any():
            row = int(np.isinf(values).argmax())
            raise InputError(f"{self.where(row)}: column {name!r} holds an infinite value")
        return values

    def _refusal(
        self, name: str, codes: np.ndarray, cells: list[str], code: int, cause: str
    ) -> InputError:
        place = self.where(int((codes == code).argmax()))
        return InputError(f"{place}: {cells[code][:60]!r} in column {name!r} {cause}")

    def _numbers(self, name: str, cells: list[str], numeric: bool, refuse: Refusal) -> np.ndarray:
        own = decimal_mark(cells[:_SAMPLE_CELLS]) or decimal_mark(cells)
        mark = own or self._decimal_mark
        values = np.full(len(cells), np.nan)
        for code, cell in enumerate(cells):
            guess = "," if self._separator == ";" and "," in cell else "."
            if (value := to_number(cell, mark or guess)) is None:
                if cell.lower() in MISSING:
                    continue
                if numeric and not any(map(resembles_number, cells)):
                    raise refuse(code, _ALL_LABELS)
                advice = "" if numeric else " If the column holds labels, declare it as such."
                raise refuse(code, f"is not a number. Correct it or leave it empty.{advice}")
            if mark is None and "," in cell and self._separator != ";":
                raise refuse(code, "may have a decimal comma or grouped digits. Remove the comma.")
            values[code] = value
        if own is None:
            self._note_decimal_mark(name, cells, values, mark)
        return values

    def _note_decimal_mark(
        self, name: str, cells: list[str], values: np.ndarray, mark: str | None
    ) -> None:
        """Say how a column like 1.234 or 1,234 was read, unless a decimal point is evident."""
        evident = mark == "." or (mark is None and self._separator != ";")
        for cell, value in zip(cells, values, strict=True):
            if not np.isnan(value) and ("," in cell or ("." in cell and not evident)):
                self._guessed(
                    f"In {name}, {cell!r} is read as {value:.12g}: the column does not show "
                    "whether that mark groups digits or starts the decimals."
                )
                return

    @functools.cached_property
    def _decimal_mark(self) -> str | None:
        """What the whole table suggests, for a column that could be read either way."""
        if self._separator is None:  # A workbook's numbers were spelled here, with points.
            return "."
        texts = (column[:200] for column in self._cells if isinstance(column, np.ndarray))
        return decimal_mark(cell for column in texts for cell in column)


def describe_columns(columns: Iterable[tuple[Hashable, pd.Series]]) -> list[dict[str, str]]:
    """A row for each name and values from `DataTable.select`: column, type, and range or levels.

    The rows are plain text, to be shown or stored as they are.
    """
    return [{"column": str(name), **_described(values)} for name, values in columns]


def _described(values: pd.Series) -> dict[str, str]:
    if isinstance(values.dtype, pd.CategoricalDtype):
        levels = [level[:30] for level in values.cat.remove_unused_categories().cat.categories]
        count = f"{len(levels):,} level{'s' * (len(levels) != 1)}"
        if len(levels) > _LEVELS_SHOWN + 1:
            levels[_LEVELS_SHOWN - 1 : -1] = ["..."]
        return {"type": "labels", "values": f"{count}: {', '.join(levels)}"}
    if (values == values.round()).all() and values.abs().max() < 1e15:
        return {"type": "integer", "values": f"{values.min():.0f} to {values.max():.0f}"}
    return {"type": "number", "values": f"{values.min():.6g} to {values.max():.6g}"}


def _plain(column: np.ndarray) -> np.ndarray | None:
    """The quick way for a long column, if its start shows that it has decimal points."""
    return plain_numbers(column) if decimal_mark(column[:_SAMPLE_CELLS]) == "." else None


def _all_words(cells: list[str]) -> bool:
    return not any(map(resembles_number, cells)) and any(c.lower() not in MISSING for c in cells)


def _folded(name: str) -> str:
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())
