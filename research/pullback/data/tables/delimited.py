"""From delimited text to columns of cells: the separator, the header and each row's line."""

import csv
import io
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pullback.data.tables.numbers import is_number
from pullback.errors import InputError

MOST_COLUMNS = 100_000

# In order of preference on a tie: a comma may be a decimal mark, the others cannot.
_SEPARATORS = "\t;|,"
_SAMPLE_ROWS = 200
# Rows that outlive a small chunk cost more in garbage collection than in parsing.
_CHUNK_CELLS = 2_000

Record = tuple[int, list[str]]


@dataclass(frozen=True)
class Cells:
    header: list[str]
    columns: list[np.ndarray]
    lines: np.ndarray
    notes: list[str]
    separator: str | None = None


def split_cells(text: str, name: str) -> Cells:
    """Split `text`, skipping blank rows and whatever stands above the header."""
    if re.match(r"\s*<(!doctype|html|\?xml)", text[:200], re.IGNORECASE):
        raise InputError(f"{name} is a web page, not a table")
    if "\0" in text:
        raise InputError(f"{name} is not a table: it holds NUL bytes")
    content = text.encode()
    hint = re.match(r'"?sep=(.)"?[\r\n]', text)
    separator = hint[1] if hint else _separator(content)
    spanning: list[Record] = []
    cells = under_header(_records(content, separator, name, spanning), name, "line")
    # A cell that swallowed the rows between two stray quotes has a whole row's separators in it.
    for line, row in spanning:
        if any(_breaks(cell) and cell.count(separator) >= len(cells.header) - 1 for cell in row):
            cells.notes.append(
                f"{name}, lines {line} to {line + sum(map(_breaks, row))} are read as one row, "
                "because a quote joins them. If they are rows of their own, remove the quote."
            )
            break
    return replace(cells, separator=separator)


def _breaks(cell: str) -> int:
    return cell.count("\n") or cell.count("\r")


def under_header(records: Iterator[Record], name: str, unit: str) -> Cells:
    """Find the header among rows that are not blank. `unit` is what their numbers count."""
    sample = list(itertools.islice(records, _SAMPLE_ROWS))
    if not sample:
        raise InputError(f"{name} is empty")
    start = _header_position([cells for _, cells in sample])
    line, header = sample[start]
    header = [cell.strip() for cell in header]
    while not header[-1]:
        header.pop()
    if all(is_number(cell) for cell in header if cell):
        raise InputError(f"{name}, {unit} {line}: expected a header of names, found numbers")
    if len(header) > MOST_COLUMNS:
        raise InputError(f"{name} has {len(header):,} columns; the limit is {MOST_COLUMNS:,}")

    body = itertools.chain(sample[start + 1 :], records)
    blocks, lines = [], []
    while chunk := list(itertools.islice(body, 1 + _CHUNK_CELLS // len(header))):
        rows = [_fitted(record, len(header), name, unit) for record in chunk]
        blocks.append(np.strings.strip(np.array(rows, dtype=np.dtypes.StringDType())))
        lines.append(np.array([line for line, _ in chunk]))
    if not blocks:
        raise InputError(f"{name} has a header and no rows")
    notes = []
    if any(not cells[0].startswith("sep=") for _, cells in sample[:start]):
        notes.append(f"Took {unit} {line} of {name} as the header, and skipped what is above it.")
    return Cells(header, list(np.concatenate(blocks).T), np.concatenate(lines), notes)


def _records(content: bytes, separator: str, name: str, spanning: list[Record]) -> Iterator[Record]:
    """Each row that is not blank, with its first line. Those of several lines join `spanning`."""
    lines = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")
    # The extra line shows whether the last quote was closed: only then is it a row of its own.
    reader = csv.reader(itertools.chain(lines, ["\0"]), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if cells == ["\0"]:
                return
            if cells and cells[-1].endswith("\0"):
                break
            if reader.line_num > line:
                spanning.append((line, cells))
            if "".join(cells).strip():
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        pass
    raise InputError(f"{name}, line {line}: a quote is never closed, or a cell is over 128 KiB")


def _separator(content: bytes) -> str:
    """The separator that splits the most rows into the same number of cells."""

    def rows_alike(separator: str) -> int:
        widths: Counter[int] = Counter()
        try:
            for _, cells in itertools.islice(_records(content, separator, "", []), _SAMPLE_ROWS):
                widths[len(cells)] += 1
        except InputError:
            pass  # Reported once the separator is chosen, if it is this one.
        single = widths.pop(1, 0)
        return max(widths.values()) if widths and widths.total() >= single / 4 else 0

    best = max(_SEPARATORS, key=rows_alike)
    return best if rows_alike(best) else ","


def _header_position(rows: list[list[str]]) -> int:
    """The first row about as full as the rows below it; titles and notes are emptier."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    for position, row in enumerate(rows[:-1]):
        usual = statistics.median_high(filled[position + 1 :])
        # pandas and R leave the column of row names unnamed.
        if filled[position] + (not row[0].strip()) >= usual:
            return position
        below = rows[position + 1]
        if filled[position] > 1 and filled[position + 1] >= usual and any(map(is_number, below)):
            return position  # Data begins, so this is the header, though a name is missing.
    return len(rows) - 1


def _fitted(record: Record, width: int, name: str, unit: str) -> list[str]:
    line, cells = record
    if len(cells) == width:
        return cells
    if len(cells) > width and not "".join(cells[width:]).strip():
        return cells[:width]
    advice = (
        "Name every column, and quote any cell that holds the separator."
        if len(cells) > width
        else "Complete the row or remove it."
    )
    raise InputError(
        f"{name}, {unit} {line}: {len(cells)} cell{'s' * (len(cells) > 1)} under a header of "
        f"{width}, starting with {cells[0][:40]!r}. {advice}"
    )
