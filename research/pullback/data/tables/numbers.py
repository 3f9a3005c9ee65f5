"""Numbers as tables spell them: decimal points or commas, grouped digits, missing values."""

import re
from collections.abc import Iterable

import numpy as np

MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", ".", "\\n"})

_SWITCHES = {"true": 1.0, "false": 0.0}
_SPACES = " '’\u00a0\u202f\u2009"


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group}{_SPACES}][0-9]{{3}})+)"
    digits = rf"(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)"
    return re.compile(rf"[-+−]?(?:{digits}(?:e[-+−]?[0-9]+)?|inf|infinity)", re.IGNORECASE)


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_TO_PLAIN = {
    ".": str.maketrans("−", "-", "," + _SPACES),
    ",": str.maketrans("−,", "-.", "." + _SPACES),
}
_DECORATION = "$€£¥%() \u00a0"


def to_number(cell: str, decimal: str) -> float | None:
    """The value of `cell` where `decimal` is the decimal mark, or None if it is no number."""
    if _PATTERNS[decimal].fullmatch(cell):
        return float(cell.translate(_TO_PLAIN[decimal]))
    return _SWITCHES.get(cell.lower())


def plain_numbers(cells: np.ndarray) -> np.ndarray | None:
    """A whole array of text at once, or None unless each cell is like 1.5e3, empty or NA."""
    if (np.strings.find(cells, "_") >= 0).any():  # Python reads 1_2 as twelve.
        return None
    try:
        return np.where((cells == "") | (cells == "NA"), "nan", cells).astype(np.float64)
    except ValueError:
        return None


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell.strip()) for pattern in _PATTERNS.values())


def resembles_number(cell: str) -> bool:
    """Whether `cell` is a number, or an amount or percentage that must not pass for a label."""
    return cell.lower() in _SWITCHES or is_number(cell.lstrip("-").strip(_DECORATION))


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark that most of the telling cells use; 1,234 and 12 tell nothing."""
    balance = sum(
        bool(_PATTERNS["."].fullmatch(cell)) - bool(_PATTERNS[","].fullmatch(cell))
        for cell in cells
    )
    return None if not balance else "." if balance > 0 else ","


def as_typed(narrow: np.ndarray) -> np.ndarray:
    """Floats of few bits as the short decimals that they stand for, so that 0.3 is not over 0.3."""
    exact, digits = narrow.astype(np.float64), np.finfo(narrow.dtype).precision
    found = exact
    with np.errstate(all="ignore"):
        for count in (digits + 1, digits):
            places = count - 1 - np.floor(np.log10(np.abs(exact)))
            up, down = 10 ** np.maximum(places, 0), 10 ** np.maximum(-places, 0)
            short = np.round(exact * up / down) * down / up
            found = np.where(short.astype(narrow.dtype) == narrow, short, found)
    return found
