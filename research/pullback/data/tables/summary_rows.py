"""The rows of totals, means and the like with which people close or open a table. They are no data.

A name alone proves nothing, since Total is a company and SD a state. The numbers must agree.
A name that recurs may be a level, as Average is among ratings, so it needs more proof.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd

from pullback.data.tables.labels import Column, as_text, distinct
from pullback.data.tables.numbers import decimal_mark, plain_numbers, resembles_number, to_number

LAST_ROWS, FIRST_COLUMNS, FEWEST_ROWS, MOST_UNNAMED = 20, 64, 2, 3
FIRST_ROWS = 2000  # in which a total that does not close the table is sought

_ALL = r"(all|both|overall|combined|pooled)( .+)?|persons|insgesamt|ensemble"
_STATISTICS: dict[str, tuple[str, Callable[[np.ndarray], float]]] = {
    "total": (rf"(.+ )?(sub-?)?totaa?l[se]?( .+)?|sum|summe|gesamt\w*|somme|suma|{_ALL}", np.sum),
    "mean": (r"(\w+ )?(means?|averages?)( .+)?|avg|mittelwert|moyenne|m[eé]dia|promedio", np.mean),
    "sd": (r"s\.?d|std?\.? ?(dev)?(\.[ps])?|standard dev\w*|stabw", lambda v: v.std(ddof=1)),
    "se": (r"s\.?e\.?m?|std?\.? ?err\w*|standard error", lambda v: v.std(ddof=1) / len(v) ** 0.5),
    "variance": (r"var|variance", lambda v: v.var(ddof=1)),
    "median": (r"median|50%", lambda v: np.median(v)),
    "minimum": (r"min|minimum", np.min),
    "maximum": (r"max|maximum", np.max),
    "count": (r"n|count", len),
    "other": (r"cv%?|range|iqr|q[13]|[27]5%|mode|.*\bci\b.*", lambda v: np.nan),
}  # fmt: skip
_TELLING = ("total", "mean", "sd", "se", "variance")  # which no ordinary row equals by chance
_STALE = 0.05  # a total may have been typed before the last rows were added
# ALL in capitals is a leukaemia.
_POOLED = re.compile(r"\(?[Aa]ll\)?|(?i:overall( mean| average)?|grand total|pooled)")
_POOLED_SDS = 0.75  # a mean of two rows is this near their plain mean, whatever their weights
_LEAST_ODDS = 1000  # against a sum by chance, in a row without the name of a total


class SummaryRows:
    """`rows` are the positions of the summaries, and of any footnotes among and below them.

    `doubtful` is a last row with such a name whose numbers do not bear it out.
    """

    def __init__(self, columns: Sequence[Column], index: pd.Index | None = None) -> None:
        self._columns = list(columns[:FIRST_COLUMNS])
        if index is not None and index.dtype.kind == "O":  # as after df.loc["Total"] = df.sum()
            levels = map(index.get_level_values, range(index.nlevels))
            self._columns += [pd.Series(level) for level in levels if level.dtype.kind == "O"]
        self._count = len(self._columns[0]) if self._columns else 0
        self._numbers = functools.cache(lambda column: _numbers(self._columns[column]))
        first = max(FEWEST_ROWS, self._count - LAST_ROWS)
        tails = (map(_text, c.take(np.arange(first, self._count))) for c in self._columns)
        self._last = dict(enumerate(zip(*tails, strict=True), first))
        self._with_totals = [k for k, column in enumerate(self._columns) if _names_totals(column)]
        self.doubtful: int | None = None
        with np.errstate(all="ignore"):
            rows = self._named() or self._unnamed() or self._opening()
            self.rows = sorted(set(rows).union(*map(self._margin, self._with_totals)))

    def _named(self) -> list[int]:
        kinds: dict[int, tuple[int, str]] = {}
        for row, cells in reversed(self._last.items()):
            if not any(map(resembles_number, (cell for cell in cells if not _kind(cell)))):
                continue
            named = [(column, kind) for column, cell in enumerate(cells) if (kind := _kind(cell))]
            if not named:
                break
            kinds[row] = named[0]
        for column in {column for column, _ in kinds.values()}:
            if rows := self._closing_blocks(column):
                return rows
        for start, (column, kind) in sorted(kinds.items()):
            codes, labels = distinct(self._columns[column])
            is_single = np.sum(codes == codes[start]) == 1
            if not is_single and kind != "total":
                continue
            subtotals = np.array([_kind(cell) == "total" for cell in labels])[codes[:start]]
            for skipped in (np.zeros(start, bool), subtotals):
                body, below = np.flatnonzero(~skipped), [row for row in kinds if row >= start]
                agreed = {r: kinds[r][1] for r in below if self._agrees(r, kinds[r][1], body)}
                if start in agreed and set(agreed.values()).intersection(_TELLING):
                    self.doubtful = None
                    return [*np.flatnonzero(skipped).tolist(), *range(start, self._count)]
            if is_single and _POOLED.fullmatch(self._last[start][column]) and self._pools(start):
                return list(range(start, self._count))
            if kind in ("total", "mean") and is_single:
                self.doubtful = start
        return []

    def _pools(self, row: int) -> bool:
        """Whether a row may be a pivot table's margin, whose means have unseen weights."""
        found = []
        for column, cell in enumerate(self._last[row]):
            if resembles_number(cell):
                numbers = self._numbers(column)
                value, above = numbers[row], pd.Series(numbers[:row])
                is_central = abs(value - above.mean()) <= _POOLED_SDS * above.std()
                found.append(is_central or value in (above.min(), above.max()))
        return all(found)

    def _margin(self, column: int) -> list[int]:
        """A long table's totals over this column, one for each combination of the other keys.

        A key is a column that has the same values in the totals as in the other rows.
        """
        codes, labels = distinct(self._columns[column])
        named = np.array(list(map(_is_total, labels)))[codes]
        if not FEWEST_ROWS <= named.sum() <= self._count / 2:
            return []
        cells, amounts = np.zeros(self._count, int), []
        for other, values in enumerate(self._columns):
            if values.dtype == object and not all(map(pd.api.types.is_hashable, values)):
                continue
            own, found = pd.factorize(values, use_na_sentinel=False)
            if np.bincount(2 * own + named, minlength=2 * len(found)).all():
                cells = pd.factorize(cells * len(found) + own)[0]
            elif resembles_number(_text(_at(values, int(named.argmax())))):
                amounts.append(np.nan_to_num(self._numbers(other)))
        for amount in amounts:
            parts, totals = np.where(named, 0, amount), amount[named]
            sums, counts = (np.bincount(cells, own)[cells[named]] for own in (parts, parts != 0))
            agree = np.isclose(totals, sums, rtol=0.01, atol=0)  # The parts may be rounded.
            # One sum that recurs may be a design's, as the dose of two drugs combined is.
            if agree.mean() >= 0.9 and len(set(totals[agree & (counts > 1)])) > 1:
                return np.flatnonzero(named).tolist()
        return []

    def _closing_blocks(self, column: int) -> list[int]:
        """The rows that this column names, if each run of them summarises the block above it."""
        codes, labels = distinct(self._columns[column])
        kinds = np.array([_kind(cell) or "" for cell in labels])[codes]
        named = kinds != ""
        end = np.flatnonzero(named)[-1]
        blocks = np.split(np.arange(end + 1), np.flatnonzero(named[:end] & ~named[1 : end + 1]) + 1)

        def is_closed(block: np.ndarray) -> bool:
            telling = (row for row in block if kinds[row] in _TELLING)
            return any(self._agrees(row, kinds[row], block[~named[block]], True) for row in telling)

        if len(blocks) > 1 and all(map(is_closed, blocks)):
            return [*np.flatnonzero(named).tolist(), *range(end + 1, self._count)]
        return []

    def _opening(self) -> list[int]:
        """Totals elsewhere, of all the data or of the block below, or a first row of sums."""
        for column in self._with_totals:
            codes, labels = distinct(self._columns[column])
            named = np.array(list(map(_is_total, labels)))[codes]
            totals, body = np.flatnonzero(named), np.flatnonzero(~named)
            blocks = np.split(body, body.searchsorted(totals))[1:] if totals[1:].size else [body]
            if all(
                self._agrees(row, "total", block, True) or self._agrees(row, "total", body, True)
                for row, block in zip(totals.tolist(), blocks, strict=True)
            ):
                return totals.tolist()
        rest = np.arange(1, self._count)
        return [0] if len(rest) >= 5 and self._all_agree(0, "total", rest) else []

    def _agrees(self, row: int, kind: str, body: np.ndarray, strict: bool = False) -> bool:
        """One number is enough for a total or a mean, beside which there may be ratios."""
        found = [agrees for agrees in self._compared(row, kind, body, True) if agrees is not None]
        if strict:
            return 2 * sum(found) > len(found)
        return any(found) and (kind in ("total", "mean") or 2 * sum(found) >= len(found))

    def _unnamed(self) -> list[int]:
        """Every number must agree, in two columns. A mean alone may be a design's centre point.

        A row of sums may have any label, such as `World`.
        """
        for start in range(max(self._count - MOST_UNNAMED, 5), self._count):
            body, kinds = np.arange(start), []
            for row in range(start, self._count):
                filled = list(filter(None, self._last[row]))
                possible = _TELLING[: 3 if all(map(resembles_number, filled)) else 1]
                exact = (k for k in possible if self._all_agree(row, k, body))
                if not (kind := next(exact, None)):
                    break
                kinds.append(kind)
            if len(kinds) == self._count - start and set(kinds) != {"mean"}:
                return list(range(start, self._count))
        return []

    def _has_sums(self, row: int, body: np.ndarray) -> bool:
        """Whether a row has sums that are no coincidence, whatever ratios stand beside them.

        Such a sum is over twice any of its parts, and has many digits or is all that the row holds.
        """
        cells = [_text(_at(column, row)) for column in self._columns]
        odds, is_alone = 1.0, sum(map(bool, cells)) == 1 < len(cells)
        for column in np.flatnonzero(list(map(resembles_number, cells))):
            value, *some = _numbers(self._columns[column].take([row, *body[:LAST_ROWS]]))
            if not value > 2 * np.fmax.reduce(some):  # which spares reading the whole column
                continue
            value, parts = self._numbers(column)[row], np.nan_to_num(self._numbers(column)[body])
            if value > 2 * parts.max() > 0 and np.isclose(value, parts.sum(), rtol=1e-6, atol=0):
                digits = f"{value:.6g}".partition("e")[0].replace(".", "").strip("0")
                odds *= _LEAST_ODDS if is_alone else int(digits)
        return odds >= _LEAST_ODDS

    def _all_agree(self, row: int, kind: str, body: np.ndarray) -> bool:
        if kind == "total" and self._has_sums(row, body):
            return True
        count = 0
        for agrees in self._compared(row, kind, body, False):
            if agrees is False:
                return False
            count += bool(agrees)
        return count > 1

    def _compared(
        self, row: int, kind: str, body: np.ndarray, named: bool
    ) -> Iterator[bool | None]:
        """For each number in a row, whether it is that statistic. None if it cannot tell."""
        for column, cells in enumerate(self._columns):
            cell = _text(_at(cells, row))
            if not resembles_number(cell) or np.isnan(value := self._numbers(column)[row]):
                continue
            above = self._numbers(column)[body]
            above = above[np.isfinite(above)]
            if len(above) < FEWEST_ROWS or (
                not np.ptp(above) and (kind != "total" or value == above[0])
            ):
                yield None  # as a block's year, which its total repeats
                continue
            expected = float(_STATISTICS[kind][1](above))
            if kind == "total" and above.min() <= expected <= above.max():
                yield None if value == expected else False  # any row might have it
                continue
            places = len(np.format_float_positional(value).partition(".")[2])
            rounding = min(0.51 * 10.0**-places, (0.05 if named else 0.002) * abs(expected))
            stale = _STALE if named and kind == "total" else 1e-6
            yield bool(abs(value - expected) <= max(rounding, stale * abs(expected)))


@functools.lru_cache(4096)
def _kind(cell: str) -> str | None:
    name = re.sub(r"\(.*\)$", "", cell[:80]).strip(" :.=").casefold()
    return next(
        (kind for kind, (names, _) in _STATISTICS.items() if re.fullmatch(names, name)), None
    )


def _at(column: Column, row: int) -> object:
    return column.iloc[row] if isinstance(column, pd.Series) else column[row]


def _is_total(cell: str) -> bool:
    return _kind(cell) == "total"


def _names_totals(column: Column) -> bool:
    if column.dtype.kind in "biufmM":
        return False
    first = column[
        : LAST_ROWS if any(map(resembles_number, map(_text, column[:1]))) else FIRST_ROWS
    ]
    return any(map(_is_total, set(map(_text, [*first, *column[-LAST_ROWS:]]))))


def _text(cell: object) -> str:
    return as_text(cell) if pd.api.types.is_scalar(cell) else "?"


def _numbers(column: Column) -> np.ndarray:
    """NaN for whatever is no number."""
    if isinstance(column, pd.Series) and column.dtype.kind in "biuf":
        return column.to_numpy(np.float64, na_value=np.nan)
    if isinstance(column, np.ndarray) and (plain := plain_numbers(column)) is not None:
        return plain
    codes, cells = distinct(column)
    mark = decimal_mark(cells[:2000]) or "."
    return np.array([to_number(cell, mark) for cell in cells], float)[codes]
