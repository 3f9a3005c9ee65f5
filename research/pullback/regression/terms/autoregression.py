"""`ar()`: each row's mean gains a share of the residuals of the rows before it, as in brms.

So a row's likelihood is that given the earlier rows of its series, the first of which has none.
"""

import ast
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pullback.data.tables.dates import period_starts
from pullback.errors import InputError
from pullback.regression.families.family import Family
from pullback.regression.formulas.design import Design
from pullback.regression.formulas.expression import Expression, Role
from pullback.regression.formulas.functions import constant_of
from pullback.regression.formulas.response_terms import ResponseTerms
from pullback.regression.formulas.syntax import arguments_of, name_of, text_of
from pullback.regression.prior_choice import INTERCEPT
from pullback.regression.priors import Prior, sample_vector
from pullback.regression.terms.term import Draws, Effect, Estimates, OnRows, Part, Scope, Special

MAX_ORDER = 50


class Autoregression(Special):
    """`ar(time, gr, p)`. Each level of `gr` is a series, in the order of `time` or of the rows."""

    text, serial = "ar", True

    def __init__(self, call: ast.Call, response: ResponseTerms | None) -> None:
        self.source = text_of(call)
        given = arguments_of(call, ("time", "gr", "p", "cov"))
        given = {name: node for name, node in given.items() if name_of(node) != "NA"}
        self._time = Expression(given["time"]) if "time" in given else None
        self.ranked = name_of(given["time"]) if "time" in given else None
        self._series = text_of(given["gr"]).replace("`", "").split(":") if "gr" in given else []
        self._order = constant_of(given.get("p", ast.Constant(1)))
        usable = type(self._order) is int and 1 <= self._order <= MAX_ORDER
        self.require(usable, f"p must be a whole number from 1 to {MAX_ORDER}")
        self.require(not ("cov" in given and constant_of(given["cov"])), "cov is not supported")
        self.require(response, "only the mean of a single response has residuals")
        assert response
        self.require(not {"cens", "trunc"} & {*response.names}, "cens() and trunc() do not apply")
        self._response, self._weights = response.value, response.weights

    @property
    def columns(self) -> list[tuple[str, Role]]:
        series: list[tuple[str, Role]] = [(name, "group") for name in self._series]
        return series + (self._time.columns if self._time else [])

    def check_family(self, family: Family, link: str) -> None:
        suits = family.name in ("gaussian", "student") and link == "identity"
        self.require(suits, "only the gaussian and student families with no link are supported")

    def parts(self, design: Design) -> list[Part]:
        y, (series, time) = _if_given(design, self._response), self._places(design)
        # An observation of weight 0 is predicted, and is no other row's past.
        is_past = np.isnan(y) | (_if_given(design, self._weights) != 0)
        order = np.lexsort((is_past, time, series))
        past = order[is_past[order]]
        tied = past[1:][(np.diff(series[past]) == 0) & (np.diff(time[past]) == 0)]
        if len(tied) and not np.isnan(y).all():
            raise InputError(
                f"{design.where(tied[0])}: an earlier row has the same time in {self.source}. If "
                "there are several series, name their column as gr."
            )
        before = (np.cumsum(is_past[order]) - is_past[order])[np.argsort(order)]
        steps = before - np.searchsorted(series[past], series)
        back = np.arange(1, self._order + 1)
        earlier = (past if len(past) else order)[np.maximum(before[:, None] - back, 0)]
        return [Lags(self.text, {}, 1.0 * (steps[:, None] >= back), earlier, steps, y)]

    def notes(self, design: Design, alone: set[str]) -> list[str]:
        series, time = self._places(design)
        order = np.lexsort((time, series))
        if self._time and isinstance(labels := design.values(self._time), pd.Categorical):
            starts = period_starts(labels.categories)
            time = starts[labels.codes] if np.isfinite(starts).all() else time
        gaps = np.diff(time[order])[np.diff(series[order]) == 0]
        self.require(len(gaps), "no series has two rows")
        if not (uneven := np.sum(gaps > 1.5 * np.median(gaps))):
            return []
        return [f"As in brms, {self.source} counts each of {uneven:,} gaps in time as one step."]

    def _places(self, design: Design) -> tuple[np.ndarray, np.ndarray]:
        series = design.groups(self._series)[0] if self._series else np.zeros(len(design), int)
        if not self._time or design.is_altered:
            return series, np.argsort(np.lexsort((design.rows, series)))
        if isinstance(time := design.values(self._time), pd.Categorical):
            levels = self._time.order_of(time)
            self.require(set(time.categories) <= set(levels), "the levels must list every time")
            return series, time.set_categories(levels).codes.astype(int)
        return series, design.vector(self._time)


def _if_given(design: Design, expression: Expression | None) -> np.ndarray:
    """The response or its weight, which new rows need not have. NaN stands for what they lack."""
    table = design.table
    if not expression or design.is_altered or any(n not in table for n, _ in expression.columns):
        return np.full(len(design), np.nan)

    def column(name: str, role: Role) -> Any:
        if role == "factor":
            return table.select([name], labels=[name])[name].reindex(design.rows).array
        return table.numbers(name)[design.rows]

    return np.zeros(len(design)) + expression.evaluate(column, design.learnt(expression.text))


@dataclass(frozen=True, eq=False)
class Lags(Part):
    """`earlier` has the rows at each lag, where `basis` is 1. `steps` counts the rows before."""

    earlier: np.ndarray
    steps: np.ndarray
    response: np.ndarray

    def effect(self, scope: Scope) -> "Carry":
        names = [f"ar[{k + 1}]" for k in range(self.basis.shape[1])]
        default = Prior("normal", (0, 1))  # Given its past, a series need not be stationary.
        priors = [scope.shared.priors.choose([name, "ar"], INTERCEPT, default) for name in names]
        return Carry(names, priors, self, (self.response - scope.origin) / scope.unit)

    def added_to(self, eta: OnRows, estimates: Estimates) -> OnRows:
        """Given the responses of the earlier rows that have one."""
        unknown = np.isnan(self.response)

        @functools.cache
        def whole() -> np.ndarray:
            mean = eta(slice(None))
            residuals = np.where(unknown[:, None], 0, self.response[:, None] - mean)
            return mean + self._inherited(residuals, estimates)

        return eta if unknown.all() else lambda rows: whole()[rows]

    def carried(self, noise: np.ndarray, estimates: Estimates) -> np.ndarray:
        return noise + self._inherited(noise * np.isnan(self.response)[:, None], estimates)

    def _inherited(self, own: np.ndarray, estimates: Estimates) -> np.ndarray:
        """Each row's share of the earlier rows' values. A row with no response passes its on."""
        weights = np.vstack(list(map(estimates.pooled, estimates.parameters)))
        found, unknown = np.zeros_like(own), np.isnan(self.response)
        order = np.argsort(self.steps, kind="stable")
        for rows in np.split(order, np.cumsum(np.bincount(self.steps))[:-1]):
            for earlier, present, weight in zip(self.earlier.T, self.basis.T, weights, strict=True):
                found[rows] += present[rows, None] * weight * own[earlier[rows]]
            own[rows] += unknown[rows, None] * found[rows]
        return found


@dataclass(frozen=True, eq=False)
class Carry(Effect):
    """`response` is in the standard units of eta. Its site is `ar`."""

    names: list[str]
    priors: Sequence[Prior]
    lags: Lags
    response: np.ndarray

    @property
    def parameters(self) -> list[str]:
        return self.names

    def add_to(self, eta: Any, sampled: dict[str, Any]) -> Any:
        weights, residuals = sample_vector("ar", self.priors), self.response - eta
        for k, earlier in enumerate(self.lags.earlier.T):
            eta = eta + weights[k] * (residuals[earlier] * self.lags.basis[:, k])
        return eta

    def in_user_units(self, draws: Draws) -> Draws:
        return dict(zip(self.names, np.moveaxis(draws.pop("ar"), -1, 0), strict=True))
