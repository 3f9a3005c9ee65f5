"""Whether a formula has a slope in a column, and the step at which differences give it exactly.

Both are found from the terms' values alone, so they hold for whatever functions a formula has.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from pullback.errors import InputError
from pullback.regression.formulas.design import Design
from pullback.regression.formulas.expression import Expression

STEP = 1e-5  # of a central difference, in the distance of a typical value from the median
TOLERANCE = 1e-6
INTERVALS, SWEEPS, HALVINGS, SHRINKINGS = 128, 16, 50, 60


class _Curve:
    """A term as a function of the column `name`, with the columns of any basis added up."""

    def __init__(self, design: Design, name: str, variables: Sequence[Expression]) -> None:
        self._design, self._name, self._variables = design, name, variables
        self.text = ":".join(variable.text for variable in variables)

    def __call__(self, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        def lookup(column: str, role: str) -> object:
            if column != self._name:
                return self._design.column(column, role)[rows]  # type: ignore[arg-type]
            if role == "factor":
                raise self.jumps()
            return x

        product = np.ones(len(x))
        for variable in self._variables:
            learnt = self._design.learnt(variable.text)
            values = None if "levels" in learnt else variable.evaluate(lookup, learnt)
            if values is None or isinstance(values, pd.Categorical):
                raise self.jumps()
            cells = np.column_stack(list(values.values()) if isinstance(values, dict) else [values])
            product = product * (cells @ np.cos(np.arange(cells.shape[1])))
        return product

    def jumps(self) -> InputError:
        return InputError(
            f"{self.text} makes the response jump, so {self._name} has no slope. Compare two of "
            "its values with contrasts."
        )


def steps(design: Design, name: str, terms: Iterable[Sequence[Expression]]) -> np.ndarray:
    """Each row's step in the column `name`. It is refused if one of the `terms` has no slope."""
    x = design.either(name)
    away = np.abs(np.unique(x) - np.median(x))
    step = np.maximum(STEP * (np.median(away) or np.abs(x[0]) or 1.0), 1e-10 * np.abs(x))
    owns = ([v for v in term if name in dict(v.columns)] for term in terms)
    curves = {(curve := _Curve(design, name, own)).text: curve for own in owns if own}
    with np.errstate(all="ignore"):
        for curve in curves.values():
            if _has_jump(curve, x):
                raise curve.jumps()
            if len(rows := _shrink(curve, x, step)):
                raise InputError(
                    f"{design.where(rows[0])}: {curve.text} has no slope where {name} is "
                    f"{x[rows[0]]:g}. Compare two values of {name} with contrasts."
                )
    return step


def _has_jump(curve: _Curve, x: np.ndarray) -> bool:
    """Each piece of the range is halved towards its larger change, which only a jump survives."""
    edges = np.quantile(np.unique(x), np.linspace(0, 1, INTERVALS + 1))
    low, high = np.tile(edges[:-1], SWEEPS), np.tile(edges[1:], SWEEPS)
    rows = np.random.default_rng(0).integers(len(x), size=len(low))  # for the other columns
    left, right = curve(low, rows), curve(high, rows)
    whole = np.abs(right - left)
    for _ in range(HALVINGS):
        least = TOLERANCE * whole + 1e-9 * np.fmax(np.abs(left), np.abs(right))
        if not (np.abs(right - left) > least).any():
            return False
        value = curve(middle := (low + high) / 2, rows)
        first = np.abs(value - left) > np.abs(right - value)
        low, left = np.where(first, (low, left), (middle, value))
        high, right = np.where(first, (middle, value), (high, right))
    return bool(np.any(np.abs(right - left) > least + 0.01 * whole))


def _shrink(curve: _Curve, x: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Shrinks `step` until halving it changes no difference. Gives the rows where it never does."""
    rows = np.arange(len(x))
    typical = np.nan_to_num(np.ptp(curve(x, rows)) / np.ptp(x))
    for _ in range(SHRINKINGS):
        at, h = x[rows], step[rows]
        whole, half = (
            (curve(at + own, rows) - curve(at - own, rows)) / ((at + own) - (at - own))
            for own in (h, h / 2)
        )
        rounding = 1e-14 * np.abs(curve(at, rows)) / h
        settled = np.abs(whole - half) <= TOLERANCE * (np.abs(half) + typical) + rounding
        if not len(rows := rows[~settled]):
            break
        step[rows] /= 8
    return rows
