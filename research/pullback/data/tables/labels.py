"""Columns as labels: their spelling, their order, and what a user should be told about them."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pandas as pd

from pullback.data.tables.dates import MONTH
from pullback.data.tables.numbers import MISSING, to_number

_WHOLE_WITH_POINT = re.compile(r"(-?\d+\.0)?")
_PERIOD = re.compile(r"\d{4}[-/ ]?[QWM]?\d[-/: \d]*")  # such as 2024-03 and 2024Q1
_DATE = re.compile(
    rf"([a-z]+,? )?(\d+[-/.]\d+[-/.]\d|\d{{4}}[-/ ]?[qwm]\d|\d{{4}}[-/]\d\d$|\d+:\d\d|"
    rf"\d*[-/. ]*{MONTH}[-/, ]+\d)",
    re.IGNORECASE,
)
_CURRENCY = r"[a-z]{0,3}[$¢-¥฿\u20a0-\u20cf]|usd|eur|gbp|chf|jpy|cny|inr|aud|cad|kr\.?|rs\.?"
_AMOUNT = re.compile(rf"[-+−(<>≤≥~= ]*({_CURRENCY})?[-− ]*[.,]?\d", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"[-–—?.*]+|#[A-Z/0]+[!?]|NaT")

Column = np.ndarray | pd.Series
"""A file's column as an array of text, or a DataFrame's column as it came."""


def distinct(column: Column) -> tuple[np.ndarray, list[str]]:
    """Each row's index into the column's distinct cells, which are in order of appearance."""
    values = column.astype(object)
    codes, found = pd.factorize(values, use_na_sentinel=False)
    return codes, [as_text(value) for value in found]


def as_text(value: object) -> str:
    if isinstance(value, str):
        return value.strip()
    if pd.isna(value):  # type: ignore[call-overload]
        return ""
    # One missing id turns a DataFrame's column of integers into floats.
    whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return str(int(value) if whole else value)  # type: ignore[call-overload]


def as_labels(column: Column, missing: Collection[str]) -> pd.Categorical:
    codes, cells = distinct(column)
    cells = [unicodedata.normalize("NFC", cell) for cell in cells]
    if isinstance(column, np.ndarray) and all(map(_WHOLE_WITH_POINT.fullmatch, cells)):
        cells = [cell.removesuffix(".0") for cell in cells]  # Integer ids, as pandas saves them.
    if isinstance(column.dtype, pd.CategoricalDtype):
        listed = [unicodedata.normalize("NFC", as_text(c)) for c in column.dtype.categories]
    else:
        listed = sorted(set(cells), key=_natural)
    levels = [level for level in dict.fromkeys(listed) if level.lower() not in missing]
    ordered = bool(getattr(column.dtype, "ordered", False))
    index: pd.Index = pd.Index(levels, dtype=str)
    return pd.Categorical.from_codes(index.get_indexer(pd.Index(cells))[codes], index, ordered)


def known_order(labels: pd.Categorical) -> list[str] | None:
    """The levels from lowest to highest, if they are declared as ordered, or numbers or periods."""
    levels = list(labels.categories)
    if labels.ordered:
        return levels
    are_numbers = all(to_number(level, ".") is not None for level in levels)
    are_periods = all(map(_PERIOD.fullmatch, levels))
    return sorted(levels, key=_natural) if are_numbers or are_periods else None


def _natural(label: str) -> tuple[bool, float, list[str], str]:
    """Numbers by value, then words alphabetically with g2 before g10."""
    number = to_number(label, ".")
    parts = [p.zfill(20) if p.isdigit() else p for p in re.split(r"(\d+)", label.casefold())]
    return number is None, number or 0.0, parts, label


def label_notes(column: str, levels: Iterable[str]) -> list[str]:
    """Labels are kept as written, so say where one may be a missing value or a slip of the pen."""
    levels = list(levels)
    notes = []
    if suspects := _may_be_missing(levels):
        named = " and one named ".join(suspects[:3])
        notes.append(f"{column} has a group named {named}; only an empty cell is missing.")
    spellings: dict[str, list[str]] = {}
    for level in levels:
        spellings.setdefault(_look(level), []).append(level)
    if alike := [names for names in spellings.values() if len(names) > 1]:
        more = f", and so do {len(alike) - 1:,} more sets" if alike[1:] else ""
        notes.append(
            f"In {column}, {alike[0][0]!r} and {alike[0][1]!r} look alike{more}. "
            "They are kept as separate groups."
        )
    return notes


def _may_be_missing(levels: list[str]) -> list[str]:
    """Markers of a missing value, and the one word among ids that are otherwise numbers."""
    words = [level for level in levels if to_number(_look(level), ".") is None]
    if len(words) == 1 and len(levels) > 3 and not any(map(str.isdigit, words[0])):
        return words
    markers = MISSING - {"none"}  # Among words, "none" is an answer and "Na" is sodium.
    return [w for w in words if (w.lower() in markers and w != "Na") or _PLACEHOLDER.fullmatch(w)]


def _look(label: str) -> str:
    """What is left without case, spacing, width, invisible characters and a final . or .0."""
    text = unicodedata.normalize("NFKC", label).casefold()
    if not text.isascii():
        text = "".join(c for c in text if unicodedata.category(c) != "Cf")
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(text.split())).rstrip(".")


def quantity_notes(column: str, levels: Sequence[str]) -> list[str]:
    """A note if the text that became labels undeclared is mostly dates or amounts."""
    sample = levels[:: 1 + len(levels) // 200]
    for pattern, kind in ((_DATE, "dates or times"), (_AMOUNT, "amounts")):
        found = list(filter(pattern.match, sample))
        if len(levels) > 2 and 2 * len(found) > len(sample):
            return [
                f"{column} looks like {kind}, such as {found[0]!r}, and is read as "
                f"{len(levels):,} labels. Convert it to numbers, or declare it as labels."
            ]
    return []
