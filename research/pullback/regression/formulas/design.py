"""From the rows of a table to design matrices, in a way that can be repeated on new rows."""

import copy
import math
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms.contrasts import TreatmentContrasts

from pullback.data.tables.dates import as_date
from pullback.data.tables.labels import as_text, label_notes
from pullback.data.tables.numbers import MISSING
from pullback.data.tables.table import DataTable, describe_columns
from pullback.errors import InputError, nearest
from pullback.regression.formulas.coding import Columns, Variable, design_matrix
from pullback.regression.formulas.expression import Expression, Role, Terms

MAX_COLUMNS = 2000
MAX_CELLS = 250_000_000


class Design:
    """The rows of `table` that are complete in `columns`, and the formula's values on them.

    `state` is plain data. An empty one learns the columns' types, the factors' levels and the
    transforms' centres from these rows; one that has learnt them imposes them.

    `undefined` and `beyond_knots` hold, by variable, the new rows at which it is not finite (zero
    stands in for it there) or outside its spline's range. `new_labels` holds, by column, those in
    which a comparison such as `f == "a"` meets a label that no fitted row had.
    """

    def __init__(
        self, table: DataTable, columns: Iterable[tuple[str, Role]], state: dict[str, Any]
    ) -> None:
        self.table = table
        self.undefined: dict[str, np.ndarray] = {}
        self.beyond_knots: dict[str, np.ndarray] = {}
        self.new_labels: dict[str, np.ndarray] = {}
        self._learning = not state
        self.is_altered = False  # If it is, the table's responses are not those of its rows.
        self.state = state
        self._types: dict[str, Role] = state.setdefault("types", {})
        self._factors: dict[str, dict[str, Any]] = state.setdefault("factors", {})
        read = {column: self._read(*column) for column in dict.fromkeys(columns)}
        complete, self._missing = np.ones(len(table), bool), dict[str, np.ndarray]()
        for (name, _), values in read.items():
            gaps = np.bincount(values.index, minlength=len(table)) == 0
            self._missing[name] = self._missing.get(name, gaps) | gaps
            complete &= ~gaps
        self.rows = np.flatnonzero(complete)
        if not len(self.rows):
            raise InputError(f"{table.name} has no row with a value in every column used")
        self._columns = {column: values.reindex(self.rows) for column, values in read.items()}
        for name in {name for name, role in read if role != "group" and self._learning}:
            self.learnt(f"column {name}")["levels"] = _levels(self.either(name))

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, row: int | np.integer) -> str:
        return self.table.where(int(self.rows[row]))

    def notes(self, ranked: Iterable[str] = ()) -> list[str]:
        """The guesses made in reading, how many rows were dropped, and labels that may be slips.

        Only the order of the `ranked` columns is used, so their periods need not be numbers.
        """
        table = self.table
        notes = [*table.guesses, *table.day_notes(), *table.dropped_notes(len(self), self._missing)]
        for (name, _), values in self._columns.items():
            if isinstance(values.dtype, pd.CategoricalDtype):
                notes += label_notes(name, values.cat.remove_unused_categories().cat.categories)
        needless = tuple(f"{name} looks like dates" for name in ranked)
        return [note for note in dict.fromkeys(notes) if not note.startswith(needless)]

    def described(self) -> list[dict[str, str]]:
        """Each column's type and its range or levels, once for each way in which it is read."""
        rows = describe_columns((self.table.find(n), v) for (n, _), v in self._columns.items())
        for row, (name, role) in zip(rows, self._columns, strict=True):
            if role in ("any", "numeric") and self.is_logical(name):
                true = int(self._columns[name, role].sum())
                row |= {"type": "logical", "values": f"{len(self) - true:,} false, {true:,} true"}
            elif role in ("any", "numeric") and self.table.in_days.get(name) == "date":
                ends = self._columns[name, role].agg(["min", "max"])
                row |= {"type": "date", "values": " to ".join(map(as_date, ends))}
        return list({tuple(row.values()): row for row in rows}.values())

    def numbers(self) -> dict[str, np.ndarray]:
        """Each column that was read, as numbers. A label becomes a hash of its text."""
        found: dict[str, np.ndarray] = {}
        for (name, _), values in self._columns.items():
            if isinstance(values.dtype, pd.CategoricalDtype):
                hashes = [zlib.crc32(label.encode()) for label in values.cat.categories]
                found.setdefault(name, np.array(hashes, float)[values.cat.codes])
            else:
                found[name] = values.to_numpy()
        return found

    def column(self, name: str, role: Role) -> Any:
        values = self._columns[name, role]
        if isinstance(values.dtype, pd.CategoricalDtype):
            return values.array.remove_unused_categories()
        return values.to_numpy()

    def either(self, name: str) -> Any:
        """A column as numbers if some term reads it so, and otherwise as labels."""
        read = [self.column(*column) for column in self._columns if column[0] == name]
        return min(read, key=lambda values: isinstance(values, pd.Categorical))

    def levels(self, name: str) -> list[Any] | None:
        """A column's labels or its two values, as the fitted rows had them. Others have none."""
        values = self.either(name)
        levels = self.learnt(f"column {name}").get("levels", _levels(values))
        return levels if levels and pd.Series(values).isin(levels).all() else _labels(values)

    def values(self, expression: Expression, strict: bool = False) -> Any:
        """A variable's values: a categorical, a vector, or the columns of a basis.

        One that is not finite is refused in the fitted rows, and with `strict` in new ones too.
        """
        state = self.learnt(expression.text)
        values = expression.evaluate(self.column, state)
        if (beyond := expression.beyond_knots(self.column, state)) is not None:
            self.mark_beyond(expression.text, beyond)
        if isinstance(values, pd.Categorical):
            bad = self._unlabelled(values)
        else:
            if not isinstance(values, dict) and np.ndim(values) == 0:
                values = np.full(len(self), values)
            bad = ~np.isfinite(_cells(values)).all(axis=1)
            self._check_labels(expression, state)
        if bad.any() and (strict or self._learning):
            raise InputError(
                f"{self.where(bad.argmax())}: {expression.text} is not a finite number "
                f"(rows affected: {bad.sum():,})"
            )
        if bad.any():
            self.undefined[expression.text] = bad
        return values

    def mark_beyond(self, text: str, rows: np.ndarray) -> None:
        """Records the rows that lie outside the range of the curve with this name."""
        if rows.any():
            self.beyond_knots[text] = self.beyond_knots.get(text, False) | rows

    def vector(self, expression: Expression, strict: bool = False) -> np.ndarray:
        """The `values` of a variable that must be one column of numbers."""
        values = self.values(expression, strict)
        if isinstance(values, pd.Categorical | dict) or np.ndim(values) != 1:
            raise InputError(f"formula: {expression.text} must be one column of numbers.")
        return _finite(np.asarray(values, float))

    def total(self, expressions: Iterable[Expression]) -> np.ndarray:
        return sum(map(self.vector, expressions), np.zeros(len(self)))

    def learnt(self, text: str) -> dict[str, Any]:
        """What is remembered of the fitted rows under this name."""
        return self._factors.setdefault(text, {})

    def altered(
        self, rows: np.ndarray, values: Mapping[str, Any], regroup: bool = True
    ) -> "Design":
        """A design of some of the rows, with the named columns set to one value or one a row.

        Without `regroup`, each row stays in its own groups.
        """
        other = copy.copy(self)
        other.rows, other.is_altered = self.rows[rows], True
        other.undefined, other.beyond_knots, other.new_labels = {}, {}, {}
        other._columns = {column: own.iloc[rows] for column, own in self._columns.items()}
        for (name, role), own in other._columns.items():
            if name in values and (regroup or role != "group"):
                cells = pd.Series(values[name], own.index)
                is_text = isinstance(own.dtype, pd.CategoricalDtype)
                new = cells.map(as_text).astype("category") if is_text else cells.astype(float)
                other._columns[name, role] = new
        return other

    def matrix(self, terms: Terms) -> Columns:
        """Column names and values, with factors coded so that the columns are not redundant."""
        return self.coded(terms)[:2]

    def coded(self, terms: Terms) -> tuple[list[str], np.ndarray, list[int]]:
        """What `matrix` gives, and for each column the position of its term among `terms`."""
        expressions = {expression.text: expression for term in terms for expression in term}
        variables = {text: self._variable(expression) for text, expression in expressions.items()}
        products = [tuple(variables[expression.text] for expression in term) for term in terms]
        width = sum(math.prod(variable.width for variable in product) for product in products)
        if width > MAX_COLUMNS or width * len(self) > MAX_CELLS:
            widest = max(variables, key=lambda text: variables[text].width)
            advice = "Use fewer terms or interactions."
            if variables[widest].width > 2 and expressions[widest].is_label:
                advice = f"Write a factor with many levels as a grouping term: (1 | {widest})."
            raise InputError(
                f"formula: the design would be {len(self):,} × {width:,}, over the limit of "
                f"{MAX_COLUMNS:,} columns or {MAX_CELLS:,} cells. {advice}"
            )
        return design_matrix(products, len(self))

    def groups(self, columns: Iterable[str]) -> tuple[np.ndarray, list[tuple[str, ...]]]:
        """Each row's group as a code, and the combinations of the columns' labels that occur."""
        labels = [self.column(name, "group") for name in columns]
        stacked = np.column_stack([column.codes for column in labels])
        seen, codes = np.unique(stacked, axis=0, return_inverse=True)
        names = [column.categories[seen[:, k]] for k, column in enumerate(labels)]
        return codes.ravel(), list(zip(*names, strict=True))

    def _check_labels(self, expression: Expression, state: dict[str, Any]) -> None:
        for name in (name for name, role in expression.columns if role == "factor"):
            labels, key = self.column(name, "factor"), f"labels of {name}"
            if self._learning:
                state[key] = list(labels.categories)
            elif key in state and (new := ~labels.isin(state[key])).any():
                self.new_labels[name] = new

    def _unlabelled(self, values: pd.Categorical) -> np.ndarray:
        return values.isna()

    def _read(self, name: str, role: Role) -> pd.Series:
        actual = self._types.get(name, role) if role == "any" else role
        fitted = self.learnt(f"column {name}")
        self.table.day_first.setdefault(name, fitted.get("day first"))
        values = self.table.select(
            [name],
            labels=[name] if actual in ("factor", "group") else [],
            numeric=[name] if actual == "numeric" else [],
        )[name]
        is_text = isinstance(values.dtype, pd.CategoricalDtype)
        if not is_text:
            fitted.setdefault("day first", self.table.day_first[name])
            are_dates = self.table.in_days.get(name) == "date"
            if fitted.setdefault("dates", are_dates) != are_dates:
                kind = "dates" if fitted["dates"] else "numbers"
                raise InputError(f"{self.table.name}: {name} must hold {kind}, as in the fit.")
        if role == "any":
            self._types[name] = "factor" if is_text else "numeric"
        if is_text and role != "group":
            absent = [v for v in values.cat.categories if v.lower() in MISSING - {"none"}]
            return values[~values.isin(absent)]
        return values

    def _variable(self, expression: Expression) -> Variable:
        values, learnt = self.values(expression), self._factors[expression.text]
        if isinstance(values, pd.Categorical):
            return self._factor(expression, values)
        if self._learning and expression.is_logical(self.is_logical):
            learnt["logical"] = True
        if learnt.get("logical"):
            return self._logical(expression, _finite(values))
        cells = _finite(_cells(values))
        metadata = getattr(values, "__formulaic_metadata__", None)
        names = [expression.text]
        if isinstance(values, dict) or np.ndim(values) == 2:
            fields = values if isinstance(values, dict) else getattr(metadata, "column_names", None)
            if not fields:  # Fits of earlier formats count from 0.
                first = learnt.setdefault("first", int(self._learning))
                fields = range(first, first + cells.shape[1])
            names = [f"{expression.text}[{field}]" for field in fields]
        return Variable(
            lambda reduced: (names[1:], cells[:, 1:]) if reduced else (names, cells),
            len(names),
            spans_constant=getattr(metadata, "spans_intercept", False),
            is_apart=learnt.get("apart", False),
        )

    def is_logical(self, name: str) -> bool:
        """Whether a column that reads as 0 and 1 is spelt as true and false."""
        values = self._columns.get((name, "any"), self._columns.get((name, "numeric")))
        if values is None or values.dtype.kind != "f" or not values.isin([0, 1]).all():
            return False
        labels = self.table.select([name], labels=[name])[name].cat.categories
        return {label.lower() for label in labels} <= {"true", "false", *MISSING}

    def _logical(self, expression: Expression, values: np.ndarray) -> Variable:
        """A factor whose one contrast, TRUE against FALSE, has the variable's own name."""
        text = expression.text
        if (bad := (values != 0) & (values != 1)).any():
            raise InputError(
                f"{self.where(bad.argmax())}: {text} is {values[bad][0]:g}, not TRUE or FALSE"
            )
        both = [f"{text}[False]", f"{text}[True]"], np.column_stack([1 - values, values])
        contrast = [text], values[:, None]
        return Variable(
            lambda reduced: contrast if reduced else both, 2, True, True, expression.position
        )

    def with_learnt_levels(self, factor: Expression, values: pd.Categorical) -> pd.Categorical:
        """A factor's values, coded by the levels of the fitted rows. A new level is refused."""
        seen = list(values.categories)
        levels = self.learnt(factor.text).setdefault("levels", factor.levels or seen)
        if unknown := sorted(set(seen) - set(levels)):
            place = self.where(np.argmax(values == unknown[0]))
            raise InputError(
                f"{place}: {unknown[0]!r} is not a level of {factor.text} in this model."
                f"{nearest(unknown[0], levels)}"
            )
        return values.set_categories(levels)

    def _factor(self, factor: Expression, values: pd.Categorical) -> Variable:
        values = self.with_learnt_levels(factor, values)
        levels = list(values.categories)
        if len(levels) < 2:
            raise InputError(f"formula: {factor.text} has only the level {levels[0]!r}. Remove it.")
        base = getattr(factor.contrasts, "base", None)
        if isinstance(base, str) and base not in levels:
            hint = nearest(base, levels)
            raise InputError(f"formula: {factor.text} has no level {base!r}.{hint}")
        contrasts = factor.contrasts or TreatmentContrasts()
        codes = values.codes

        def columns(reduced: bool) -> Columns:
            coding = contrasts.get_coding_matrix(levels, reduced)
            name = contrasts.get_factor_format(levels, reduced).format
            names = [name(name=factor.text, field=field) for field in coding.columns]
            return names, coding.to_numpy(float)[codes] * (codes >= 0)[:, None]

        return Variable(columns, len(levels), True, True, factor.position)


def _labels(values: Any) -> list[Any] | None:
    return list(values.categories) if isinstance(values, pd.Categorical) else None


def _levels(values: Any) -> list[Any] | None:
    return _labels(values) or (sorted(two.tolist()) if len(two := pd.unique(values)) == 2 else None)


def _cells(values: Any) -> np.ndarray:
    """A vector, a matrix or a dict of vectors as (rows, columns)."""
    cells = np.column_stack(list(values.values())) if isinstance(values, dict) else values
    return np.asarray(cells, float).reshape(len(cells), -1)


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0.0)


def restored(state: Any) -> Any:
    """A design's state after a trip through JSON, which turns whole-number keys into text."""

    def restore(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {int(key) if key.isdecimal() else key: restore(v) for key, v in value.items()}

    factors = {text: restore(learnt) for text, learnt in state["factors"].items()}
    return {"types": state["types"], "factors": factors}
