"""Average predictions with one column set to chosen values, and their differences and slopes.

Every other column keeps its value in each row (g-computation), so the answers are on the response's
scale and hold whatever links, interactions and smooths the model has.
"""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pullback.data.tables.labels import as_text
from pullback.data.tables.table import DataTable
from pullback.errors import InputError, nearest
from pullback.regression.formulas.expression import Expression, Role
from pullback.regression.linear import NOT_ESTIMABLE
from pullback.regression.predict import COLUMNS, PredictedRows, Prediction, described
from pullback.regression.response import read_weights, response_columns

STEP = 1e-6  # of a central difference, in the column's standard deviations
MOST_CELLS = 100_000_000  # averages × draws

Names = str | Sequence[str] | None
Effect = tuple[str, str, np.ndarray]  # the column, what is compared, and (cells, draws, ...)


class Averages:
    """A prediction averaged over a table's rows, within each combination of the `by` columns.

    Rows count by the formula's `weights()`. With `observed`, they must have a response too.
    """

    def __init__(self, prediction: Prediction, table: DataTable, by: Names, observed: bool) -> None:
        self.prediction, self.by = prediction, _listed(by)
        left = prediction.response
        weighted = left.weights and all(name in table for name, _ in left.weights.columns)
        more: list[tuple[str, Role]] = [(name, "group") for name in self.by]
        more += response_columns(left, prediction.family) if observed else []
        more += left.columns(["weights"]) if weighted else []
        self.design = design = prediction.design(table, more)
        as_fitted = observed and len(design) == prediction.layout.rows  # The fit has said so.
        notes = [] if as_fitted else [*table.guesses, *table.dropped_notes(len(design))]
        self._warned: set[str] = set()
        self._warn(*notes, *PredictedRows(prediction, design).marks.warnings)
        self.codes, self.cells = np.zeros(len(design), int), list[tuple[str, ...]]([()])
        if self.by:
            self.codes, self.cells = design.groups(self.by)
        if len(self.cells) * prediction.count > MOST_CELLS:
            raise InputError(f"by gives {len(self.cells):,} groups, which is too many.")
        self.weights = read_weights(design, left.weights) if left.weights and weighted else None

    @property
    def predictors(self) -> list[str]:
        """The columns of the fixed terms and smooths."""
        return list(dict.fromkeys(name for v in self._variables(False) for name, _ in v.columns))

    def named(self, name: str) -> str:
        """The formula's spelling of a column that the prediction depends on."""
        table, groups = self.design.table, self.prediction.options.groups
        used = [n for terms in self.prediction.terms.values() for n, _ in terms.columns(groups)]
        for own in used:
            if isinstance(name, str) and name in table and table.find(own) == table.find(name):
                return own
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
        values = self.design.either(name)
        if isinstance(values, pd.Categorical):
            return list(values.categories)
        return np.unique(values).tolist() if len(np.unique(values)) == 2 else None

    def at(self, name: str, value: Any, rows: np.ndarray | None = None, warn: bool = True) -> Any:
        """The averages as (cells, draws, ...), with a column set to one value or one a row."""
        rows = np.arange(len(self.design)) if rows is None else rows
        altered = PredictedRows(self.prediction, self.design.altered(rows, {name: value}))
        self._warn(*altered.marks.warnings if warn else ())
        codes, weights = self.codes[rows], 1.0 if self.weights is None else self.weights[rows]
        weights = np.broadcast_to(weights, len(rows))
        with np.errstate(invalid="ignore"):
            shares = weights / np.bincount(codes, weights)[codes]
        if NOT_ESTIMABLE in altered.marks.rows:
            shares[altered.marks.rows[NOT_ESTIMABLE]] = np.nan
        total: Any = 0.0
        for span, mean, _ in altered.responses():
            within = np.where(codes[span] == np.arange(len(self.cells))[:, None], shares[span], 0)
            total = total + np.tensordot(within, mean, 1)
        return total

    def contrasts(
        self, name: str, values: Sequence[Any] | None, pairwise: bool = False, ratio: bool = False
    ) -> Iterator[Effect]:
        name = self.named(name)
        chosen = self._checked(name, values)
        means = {as_text(value): self.at(name, value) for value in chosen}
        pairs = list(itertools.combinations(means, 2))
        for base, other in pairs if pairwise else pairs[: len(means) - 1]:
            compared = means[other] / means[base] if ratio else means[other] - means[base]
            yield name, f"{other} {'/' if ratio else '-'} {base}", compared

    def marginal(self, name: str) -> Iterator[Effect]:
        name = self.named(name)
        if self.levels(name):
            yield from self.contrasts(name, None)
            return
        for variable in self._variables(True):
            learnt = self.design.learnt(variable.text)
            if name in dict(variable.columns) and ("levels" in learnt or learnt.get("logical")):
                raise InputError(
                    f"{variable.text} makes the response jump, so {name} has no slope. Compare "
                    "two of its values with contrasts."
                )
        x = self.design.either(name)
        step = max(STEP * x.std(), 1e-9 * np.abs(x).max()) or STEP
        above, below = (self.at(name, x + sign * step, warn=False) for sign in (1, -1))
        yield name, "slope", (above - below) / (2 * step)

    def frame(self, effects: Sequence[Effect], level: float) -> pd.DataFrame:
        """The effects' summary, with a row for each effect, `by` group and category."""
        if not effects:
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

    def _warn(self, *texts: str) -> None:
        for text in texts:
            if text not in self._warned:
                self._warned.add(text)
                warnings.warn(text, stacklevel=4)


def marginal_effects(averages: Averages, names: Names, level: float) -> pd.DataFrame:
    chosen = averages.predictors if names is None else _listed(names)
    return averages.frame([effect for name in chosen for effect in averages.marginal(name)], level)


def _number(value: Any) -> float | bool:
    word = as_text(value).lower()
    return word == "true" if word in ("true", "false") else float(value)


def _listed(names: Names) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)
