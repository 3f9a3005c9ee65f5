"""Dates and durations as numbers of days. Dates count from 1970-01-01, as R's do."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from pullback.data.tables.numbers import MISSING

_DAY, _EPOCH = pd.Timedelta(days=1), pd.Timestamp(0, unit="s", tz="UTC")
_TIME = r"(,?[ T]\d\d?:\d\d.*)?"
_YEAR_FIRST = re.compile(rf"\d{{4}}([-/.])\d\d?\1\d\d?{_TIME}")
_YEAR_LAST = re.compile(rf"(\d\d?)([-/.])(\d\d?)\2(\d\d|\d{{4}}){_TIME}")
MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_IN_WORDS = re.compile(
    rf"([a-z]+,? )?(\d\d?[-. ]*{MONTH}|{MONTH} \d\d?)[-, ]*(?<!\d)(?P<year>\d\d|\d{{4}}){_TIME}",
    re.I,
)
_SAMPLE_CELLS = 200
_MOST_YEARS = 14  # two-digit years that range more widely than the days are more like days

Refusal = Callable[[int, str], Exception]
"""The error for the cell at a position, given what is wrong with it."""


def days(times: pd.Series) -> np.ndarray:
    """Of a column of pandas' dates or durations. One with a time zone is taken in UTC."""
    spans: Any = times if times.dtype.kind == "m" else pd.to_datetime(times, utc=True) - _EPOCH
    return np.array((spans / _DAY).to_numpy(np.float64, na_value=np.nan))


def period_starts(labels: pd.Index) -> np.ndarray:
    """The first days of periods such as 2024-03, 2024Q1 and 2024-03-04/2024-03-10, or else NaN."""
    texts = pd.Series(labels.str.replace(r"/\d{4}-.*", "", regex=True).str.replace("M", "-"))
    texts = texts.str.replace(r"-?Q([1-4])", lambda q: f"-{3 * int(q[1]) - 2}", regex=True)
    texts = texts.where(texts.str.match(r"\d{4}"))
    return days(pd.to_datetime(texts, format="mixed", errors="coerce", utc=True))


def is_date(cell: str) -> bool:
    return any(form.fullmatch(cell) for form in (_YEAR_FIRST, _YEAR_LAST, _IN_WORDS))


def are_dates(cells: list[str]) -> bool:
    """Whether most of a column's distinct cells are written as a day, a month and a year."""
    filled = [cell for cell in cells[:_SAMPLE_CELLS] if cell.lower() not in MISSING]
    return 2 * sum(map(is_date, filled)) > len(filled)


def is_day_first(cells: list[str], otherwise: bool | None = None) -> bool | None:
    """Some number over 12 shows where the day is. So do points, unless they would make the same
    month of several years out of what may be monthly data."""
    found = list(filter(None, map(_YEAR_LAST.fullmatch, cells)))
    firsts, seconds, years = ({int(parts[k]) for parts in found} for k in (1, 3, 4))
    is_monthly = len(seconds) == 1 and len(firsts) > 2 and len(years) > 1
    if any((parts[2] == "." and not is_monthly) or int(parts[1]) > 12 for parts in found):
        return True
    return False if any(int(parts[3]) > 12 for parts in found) else otherwise


def read_dates(cells: list[str], refuse: Refusal, day_first: bool | None = None) -> np.ndarray:
    """The days of distinct cells, with NaN for the missing ones. `day_first` settles a doubt."""
    written = _with_year_first(cells, refuse, is_day_first(cells, day_first))
    texts = pd.Series([cell if is_date(cell) else None for cell in written], dtype=object)
    values = days(pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True))
    # The general parser is slow, and would read a 13th month as a day.
    hard = [k for k in np.flatnonzero(np.isnan(values)) if texts[k] and not _is_bare(texts[k])]
    values[hard] = days(pd.to_datetime(texts.take(hard), format="mixed", errors="coerce", utc=True))
    for code in np.flatnonzero(np.isnan(values)):
        if cells[code].lower() not in MISSING:
            raise refuse(int(code), "is not a date. Correct it, or declare the column as labels.")
    return values


def as_date(count: float) -> str:
    return str((_EPOCH + pd.Timedelta(seconds=round(count * 86400))).date())


def _is_bare(cell: str) -> bool:
    found = _YEAR_FIRST.fullmatch(cell)
    return bool(found and not found[2])


def _year(digits: str) -> int:
    """Two digits are read as R and POSIX read them."""
    return int(digits) + (0 if len(digits) > 2 else 1900 if int(digits) > 68 else 2000)


def _with_century(cell: str) -> str:
    if not (parts := _IN_WORDS.fullmatch(cell)):
        return cell
    return f"{cell[: parts.start('year')]}{_year(parts['year'])}{cell[parts.end('year') :]}"


def _with_year_first(cells: list[str], refuse: Refusal, day_first: bool | None) -> list[str]:
    found = {
        code: parts for code, cell in enumerate(cells) if (parts := _YEAR_LAST.fullmatch(cell))
    }
    if found and all(len(parts[4]) == 2 for parts in found.values()):
        firsts, middles, lasts = (np.array([int(p[k]) for p in found.values()]) for k in (1, 3, 4))
        may_be_days = middles.max() <= 12 and lasts.min() >= 1 and lasts.max() <= 31
        if may_be_days and np.ptp(lasts) > max(np.ptp(firsts), _MOST_YEARS):
            raise refuse(min(found), "may have its year first or last. Write dates as 2024-12-31.")
    written = list(map(_with_century, cells))
    for code, parts in found.items():
        first, second, year = int(parts[1]), int(parts[3]), _year(parts[4])
        if day_first is None and first != second:
            raise refuse(code, "may have its day or its month first. Write dates as 2024-12-31.")
        month, day = (second, first) if day_first else (first, second)
        written[code] = f"{year:04}-{month:02}-{day:02}{parts[5] or ''}" if month <= 12 else ""
    return written
