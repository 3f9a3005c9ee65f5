"""Average predictions with one column set to chosen values, and their differences and slopes.

Every other column keeps its value in each row (g-computation), so the answers are on the response's
scale and hold whatever links, interactions and smooths the model has.
"""

import copy
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pullback.data.tables.dates import as_date, is_date, read_dates
from pullback.data.tables.labels import as_text
from pullback.data.tables.numbers import as_typed
from pullback.data.tables.table import DataTable
from pullback.errors import InputError, nearest
from pullback.regression.formulas.expression import Expression, Role
from pullback.regression.linear import NOT_ESTIMABLE
from pullback.regression.predict import COLUMNS, PredictedRows, Prediction, described
from pullback.regression.response import read_weights, response_columns
from pullback.regression.slopes import steps
from pullback.regression.terms.groups import GroupLayout, GroupTerm

MOST_CELLS = 100_000_000  # averages × draws

Names = str | Sequence[str] | None
Effect = tuple[str, str, np.ndarray]  # the column, what is compared, and (cells, draws, ...)
Quantity = Callable[[PredictedRows], Iterator[tuple[slice, np.ndarray]]]


def _expected(rows: PredictedRows) -> Iterator[tuple[slice, np.ndarray]]:
    return ((span, mean) for span, mean, _ in rows.responses())


class Averages:
    """A prediction averaged over a table's rows, within each combination of the `by` columns.

    Rows count by the formula's `weights()`. With `observed`, they are those that were fitted.
    `more` has the columns that a row must have, beside those of the prediction.
    """

    def __init__(self, prediction: Prediction, table: DataTable, by: Names, observed: bool) -> None:
        left = prediction.response
        if left.surv == "counting":
            # Survival given each row's start would depend on how follow-up was cut into rows.
            prediction = copy.copy(prediction)
            prediction.known = replace(prediction.known, lb=None)
        self.prediction, self.by = prediction, _listed(by)
        weighted = left.weights and all(name in table for name, _ in left.weights.columns)
        more: list[tuple[str, Role]] = [(name, "group") for name in self.by]
        more += left.columns(["weights"]) if weighted else []
        if observed:
            more += response_columns(left, prediction.family)
            more += [column for terms in prediction.terms.values() for column in terms.columns()]
        self.more = more
        self.design = design = prediction.design(table, more)
        as_fitted = observed and len(design) == prediction.layout.rows  # The fit has said so.
        notes = [] if as_fitted else [*table.guesses, *table.dropped_notes(len(design))]
        self._warned: set[str] = set()
        marks = PredictedRows(prediction, design).marks
        self._warn(*notes, *marks.warnings)
        self._has_unknown = NOT_ESTIMABLE in marks.rows
        self.codes, self.cells = np.zeros(len(design), int), list[tuple[str, ...]]([()])
        if self.by:
            self.codes, self.cells = design.groups(self.by)
        if len(self.cells) * prediction.count > MOST_CELLS:
            raise InputError(f"by gives {len(self.cells):,} groups, which is too many.")
        if left.weights and len(design) > len(self.cells):
            for name, _ in left.weights.columns:
                table.find(name, " Rows count by their weights; to count each once, add it as 1s.")
        self.weights = read_weights(design, left.weights) if left.weights and weighted else None

    @property
    def predictors(self) -> list[str]:
        """The columns of the fixed terms and smooths."""
        return list(dict.fromkeys(name for v in self._variables(False) for name, _ in v.columns))

    def named(self, name: str) -> str:
        """The formula's spelling of a column that the prediction depends on."""
        table, groups = self.design.table, self.prediction.options.groups
        used = [n for terms in self.prediction.terms.values() for n, _ in terms.columns(groups)]
        column = table.find(name) if isinstance(name, str) and name in table else None
        match [own for own in dict.fromkeys(used) if table.find(own) == column]:
            case [own]:
                return own
            case [one, other, *_]:
                raise InputError(f"The formula spells one column as {one} and {other}. Choose one.")
        hint = nearest(str(name), used) or f" Its columns are {', '.join(dict.fromkeys(used))}."
        raise InputError(f"The formula has no predictor {name!r}.{hint}")

    def levels(self, name: str) -> list[Any] | None:
        """A column's labels, or its two values. Any other column of numbers has none."""
        for variable in self._variables(True):
            learnt = self.design.learnt(variable.text)
            if variable.is_label and variable.columns[0][0] == name:
                if "levels" in learnt:
                    return list(learnt["levels"])
                if learnt.get("logical"):
                    return [False, True]
        return self.design.levels(name)

    def is_date(self, name: str) -> bool:
        return self.design.table.in_days.get(name) == "date"

    def label(self, name: str, value: Any) -> str:
        """A value of a column, as the table has it."""
        is_day = self.is_date(name) and not isinstance(value, str) and value % 1 == 0
        return as_date(value) if is_day else as_text(value)

    def at(
        self,
        name: str,
        value: Any,
        rows: np.ndarray | None = None,
        warn: bool = True,
        factors: Any = 1.0,
        quantity: Quantity = _expected,
    ) -> Any:
        """The averages as (cells, draws, ...), with a column set to one value or one a row.

        It is of the `quantity` on these `rows`, times the `factors` of the design's rows.
        """
        rows = np.arange(len(self.design)) if rows is None else rows
        codes = self.codes[rows]
        weights = np.ones(len(rows)) if self.weights is None else self.weights[rows]
        with np.errstate(invalid="ignore"):
            shares = weights / np.bincount(codes, weights)[codes]
        shares *= np.broadcast_to(factors, len(self.design))[rows]
        sampled = self._sampled_groups(name)
        regroup = not any(name in term.columns for term, _ in sampled)
        total: Any = 0.0
        for own in [codes == k for k in np.unique(codes)] if sampled else [slice(None)]:
            prediction = self._in_population(sampled, rows[own], weights[own])
            values = {name: value[own] if np.ndim(value) else value}
            altered = PredictedRows(prediction, self.design.altered(rows[own], values, regroup))
            self._warn(*altered.marks.warnings if warn else ())
            counts = np.where(altered.marks.rows.get(NOT_ESTIMABLE, False), np.nan, shares[own])
            for span, found in quantity(altered):
                inside = codes[own][span] == np.arange(len(self.cells))[:, None]
                total = total + np.tensordot(np.where(inside, counts[span], 0), found, 1)
        return total

    def _sampled_groups(self, name: str) -> list[tuple[GroupTerm, GroupLayout]]:
        """The grouping terms by which a predictor's effect varies, as in `(x | g)` or `(1 | g:x)`.

        Their levels are a sample from a population, unless `by` asks about each of them.
        """
        prediction, found = self.prediction, []
        if not prediction.options.groups or name not in self.predictors:
            return []
        for key, terms in prediction.terms.items():
            for term, group in zip(
                terms.groups, prediction.layout.predictors[key].groups, strict=True
            ):
                slopes = {own for effect in term.effects for v in effect for own, _ in v.columns}
                others = [column for column in term.columns if column != name]
                if name in (*slopes, *term.columns) and not self._is_within(others):
                    found.append((term, group))
        return found

    def _is_within(self, columns: Sequence[str]) -> bool:
        """Whether each average is over the rows of one level of these columns."""
        if not columns:
            return False
        pairs = self.design.groups(columns)[0] * len(self.cells) + self.codes
        return len(np.unique(pairs)) == len(self.cells)

    def _in_population(
        self, sampled: list[tuple[GroupTerm, GroupLayout]], rows: np.ndarray, weights: np.ndarray
    ) -> Prediction:
        """The prediction with these terms' effects less their mean over the rows, draw by draw.

        That mean is the chance by which the groups at hand differ from their population. Without
        it an effect has the coefficient's uncertainty, and the groups keep their spread.
        """
        draws = dict(self.prediction.draws)
        for term, group in sampled:
            codes, levels = self.design.groups(term.columns)
            totals = dict(zip(levels, np.bincount(codes[rows], weights, len(levels)), strict=True))
            shares = np.array([totals.get(level, 0.0) for level in group.levels])
            for name in group.effect_names if shares.any() else ():
                draws[name] = draws[name] - (draws[name] @ shares / shares.sum())[..., None]
        return self.prediction.with_draws(draws)

    def contrasts(
        self, name: str, values: Sequence[Any] | None, pairwise: bool = False, ratio: bool = False
    ) -> Iterator[Effect]:
        name = self.named(name)
        chosen = self._checked(name, values)
        means = {self.label(name, value): self.at(name, value) for value in chosen}
        pairs = list(itertools.combinations(means, 2))
        for base, other in pairs if pairwise else pairs[: len(means) - 1]:
            compared = means[other] / means[base] if ratio else means[other] - means[base]
            yield name, f"{other} {'/' if ratio else '-'} {base}", compared

    def marginal(self, names: Names) -> Iterator[Effect]:
        for name in self.predictors if names is None else _listed(names):
            yield from self._marginal(self.named(name))

    def _marginal(self, name: str) -> Iterator[Effect]:
        if self.levels(name):
            yield from self.contrasts(name, None)
            return
        x, step = self.design.either(name), steps(self.design, name, self._terms())
        ends = x + step, x - step
        above, below = (
            self.at(name, end, warn=False, factors=1 / np.subtract(*ends)) for end in ends
        )
        if not np.isfinite(above - below).all() and not self._has_unknown:
            raise InputError(
                f"The curve has no slope at some values of {name}, as a power has none at 0. "
                "Compare two of them with contrasts."
            )
        yield name, "slope", above - below

    def frame(self, found: Iterator[Effect], level: float) -> pd.DataFrame:
        """The effects' summary, with a row for each effect, `by` group and category."""
        if not (effects := list(found)):
            raise InputError("The formula has no predictor, so there is no effect to give.")
        categories: list[tuple[str, ...]] = [(category,) for category in self.prediction.categories]
        keys = [
            (name, label, *cell, *category)
            for name, label, _ in effects
            for cell, category in itertools.product(self.cells, categories or [()])
        ]
        names = ["predictor", "contrast", *self.by, *([self.prediction.axis] if categories else [])]
        cells = [described(draws, draws, level).reshape(-1, len(COLUMNS)) for *_, draws in effects]
        # Levels in the order of the rows keep the index sorted, which pandas needs to look up fast.
        levels = [pd.Categorical(own, list(dict.fromkeys(own))) for own in zip(*keys, strict=True)]
        return pd.DataFrame(
            np.vstack(cells), pd.MultiIndex.from_arrays(levels, names=names), COLUMNS
        )

    def _checked(self, name: str, values: Sequence[Any] | None) -> list[Any]:
        levels = self.levels(name)
        if values is None:
            if levels is None:
                raise InputError(f"{name} is a number, so give the values of it to compare.")
            return levels
        chosen = [values] if isinstance(values, str) or np.ndim(values) == 0 else list(values)
        chosen = [float(as_typed(np.array(v))) if isinstance(v, np.float32) else v for v in chosen]
        if len(set(map(as_text, chosen))) < 2:
            raise InputError(f"A contrast needs two different values of {name}.")
        if isinstance(self.design.either(name), pd.Categorical):
            for label in map(as_text, chosen):
                if label not in (levels or ()):
                    raise InputError(
                        f"{name} has no level {label!r}.{nearest(label, levels or ())}"
                    )
            return chosen
        try:
            return [_number(value) for value in chosen]
        except (TypeError, ValueError):
            raise InputError(f"{name} is a number, and its values here are {chosen}.") from None

    def _variables(self, groups: bool) -> Iterator[Expression]:
        for terms in self.prediction.terms.values():
            yield from terms.variables(groups)

    def _terms(self) -> Iterator[Sequence[Expression]]:
        """Each product of variables in the prediction, and each variable that is in none."""
        groups = self.prediction.options.groups
        for terms in self.prediction.terms.values():
            effects = (own for term in terms.groups if groups for own in term.effects)
            yield from (products := [*terms.fixed, *effects])
            rest = set(terms.variables(groups)).difference(*products)
            yield from ((variable,) for variable in (*rest, *terms.offsets))

    def _warn(self, *texts: str) -> None:
        for text in texts:
            if text not in self._warned:
                self._warned.add(text)
                warnings.warn(text, stacklevel=4)


def _number(value: Any) -> float | bool:
    word = as_text(value).lower()
    if is_date(str(value)):
        return float(read_dates([str(value)], lambda *_: ValueError(value))[0])
    return word == "true" if word in ("true", "false") else float(value)


def _listed(names: Names) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)
