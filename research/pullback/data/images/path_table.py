"""A table with a row for each image file: its path, its label and perhaps its split."""

import os
import unicodedata
from pathlib import Path

from pullback.data.files import WORKBOOK_SUFFIXES
from pullback.data.images.image_folder import Listing
from pullback.data.images.splits import plain_splits
from pullback.data.images.table_keys import TableKeys
from pullback.data.tables.formats import PARQUET_SUFFIXES
from pullback.data.tables.labels import label_notes
from pullback.data.tables.table import DataTable, read_table
from pullback.display.progress import notify
from pullback.errors import InputError

_USUAL_NAMES = {
    "path": (
        *("path", "file", "filename", "file_name", "filepath", "file_path"),
        *("image", "image_path"),
    ),
    "label": ("label", "labels", "class", "class_name", "category", "target"),
}
_SPLIT = "split"
_SUFFIXES = (".csv", ".tsv", ".txt", *PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES)


def is_table(path: Path) -> bool:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return path.is_file() and suffix in _SUFFIXES


def list_table(file: Path, keys: TableKeys) -> Listing:
    table = read_table(file)
    columns = [_column(table, "path", keys.path_column), _column(table, "label", keys.label_column)]
    if columns[0] == columns[1]:
        raise InputError(f"{file}: column {columns[0]!r} cannot hold both paths and labels")
    if _SPLIT in table and table.find(_SPLIT) not in columns:
        columns.append(table.find(_SPLIT))
    frame = table.select([], labels=columns)
    root = file.parent / Path(keys.image_dir or "").expanduser()
    rows: dict[str, tuple[int, str, str]] = {}
    for row, cell, label, *given in frame.itertuples(name=None):
        split = plain_splits(given).get(given[0]) if given else "train"
        if split is None:
            raise InputError(
                f"{table.where(row)}: the split is {given[0]!r}, not train, validation or test"
            )
        path = _located(root, cell)
        first, *before = rows.setdefault(path, (row, split, label))
        if before != [split, label]:
            raise InputError(
                f"{table.where(row)}: {cell} is {label!r} in the {split} split, but "
                f"{before[1]!r} in the {before[0]} split at {table.where(first)}"
            )
    if not any(map(os.path.isfile, rows)):
        path, (row, *_) = next(iter(rows.items()))
        raise InputError(
            f"{table.where(row)}: {path} does not exist, nor does any other file of column "
            f"{columns[0]!r}. Paths start from the table's folder, or from data.image_dir"
        )
    roles = zip(("paths", "labels", "splits"), columns, strict=False)
    notes = [f"{file}: " + ", ".join(f"{role} from column {name!r}" for role, name in roles) + "."]
    notes += [*table.guesses, *table.dropped_notes(len(frame))]
    notes += label_notes(columns[1], frame[columns[1]].cat.categories)
    if repeats := len(frame) - len(rows):
        notes.append(f"{repeats:,} row(s) repeat an earlier one, and count once.")
    for note in notes:
        notify(note)
    listing: Listing = {}
    for path, (_, split, label) in sorted(rows.items(), key=lambda item: (*item[1][1:], item[0])):
        listing.setdefault(split, {}).setdefault(label, []).append(path)
    return listing


def _column(table: DataTable, role: str, chosen: str | None) -> str:
    if chosen is not None:
        return table.find(chosen)
    found = list(dict.fromkeys(table.find(name) for name in _USUAL_NAMES[role] if name in table))
    if len(found) != 1:
        raise InputError(
            f"{table.name}: set data.{role}_column to the column of the images' {role}s, among "
            + ", ".join(map(repr, found or table.columns[:12]))
        )
    return found[0]


def _located(root: Path, cell: str) -> str:
    """Windows writes backslashes, and macOS spells accents apart from their letters."""
    forward = cell.replace("\\", "/")
    spellings = (cell, forward, unicodedata.normalize("NFD", forward))
    paths = [os.path.normpath(root / os.path.expanduser(each)) for each in spellings]
    return next(filter(os.path.isfile, paths), paths[1])
