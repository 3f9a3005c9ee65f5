"""What `s`, `t2` and `gp` share: a function of some numbers, which `by` repeats or multiplies."""

import ast
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pullback.regression.formulas.design import Design
from pullback.regression.formulas.expression import MAX_BASIS, Expression
from pullback.regression.formulas.functions import constant_of
from pullback.regression.formulas.response_terms import ResponseTerms
from pullback.regression.formulas.syntax import arguments_of, function_of, text_of
from pullback.regression.terms.term import Part, Special


class Surface(Special):
    """A call with one or two `inputs`, perhaps a `by`, and constant `options` with these defaults.

    As in mgcv, a spline sums to zero over the fitted rows, unless a number multiplies it.
    """

    defaults: dict[str, Any]
    is_centred = True

    def __init__(self, call: ast.Call, response: ResponseTerms | None) -> None:
        self.source, name = text_of(call), function_of(call)
        self.require(len(call.args) in (1, 2), f"{name}() takes one or two variables")
        given = arguments_of(ast.Call(call.func, [], call.keywords), (*self.defaults, "by"))
        self.inputs = [Expression(argument) for argument in call.args]
        self.by = Expression(given.pop("by")) if "by" in given else None
        self.options = self.defaults | {key: constant_of(node) for key, node in given.items()}
        self.variables = (*self.inputs, *([self.by] if self.by else []))
        self.text = f"{name}({', '.join(variable.text for variable in self.inputs)})"
        self.text += f":{self.by.text}" if self.by else ""
        for size in self.each("k"):
            usable = size is None or (type(size) is int and 3 <= size <= MAX_BASIS)
            self.require(usable, f"k must be a whole number from 3 to {MAX_BASIS}")
        self.check_options()

    def check_options(self) -> None:
        raise NotImplementedError

    def shape(self, x: np.ndarray, learnt: dict[str, Any], design: Design) -> Sequence[Part]:
        """Its parts at the points `x`, without `by`. Their names are only what follows `text`."""
        raise NotImplementedError

    def each(self, option: str) -> list[Any]:
        """An option for each input, where one value stands for all."""
        value = self.options[option]
        values = value if isinstance(value, list) else [value] * len(self.inputs)
        self.require(len(values) == len(self.inputs), f"{option} has the wrong length")
        return values

    def parts(self, design: Design) -> list[Part]:
        key = ", ".join([self.text, *(f"{k}={self.options.get(k)}" for k in ("k", "bs"))])
        key += f", knots={self.options['knots']}" if self.options.get("knots") else ""
        x, learnt = np.column_stack(list(map(design.vector, self.inputs))), design.learnt(key)
        shape, found = self.shape(x, learnt, design), []
        multipliers, size = self._multipliers(design, learnt)
        for name, by in multipliers.items():
            for part in shape:
                free = {name + own: by * column for own, column in part.free.items()}
                if size and self.by and self.is_centred and part is shape[0]:
                    free = {self.by.text: by} | free
                named = replace(part, name=name + part.name, free=free)
                found.append(self.multiplied(named, by, x, learnt))
        return found

    def multiplied(self, part: Part, by: np.ndarray, x: np.ndarray, learnt: dict[str, Any]) -> Part:
        """The part at the points `x` times a column, on whose size no default may depend."""
        return replace(part, basis=part.basis * (by[:, None] / learnt.get("by_scale", 1.0)))

    def notes(self, design: Design, alone: set[str]) -> list[str]:
        if not self.by or not self.is_centred or alone >= dict(self.by.columns).keys():
            return []
        if self._multipliers(design, {})[1]:
            return []
        return [
            f"The curves of {self.text} share one mean. Add {self.by.text} as a term to give each "
            "its own."
        ]

    def _multipliers(
        self, design: Design, learnt: dict[str, Any]
    ) -> tuple[dict[str, np.ndarray], float | None]:
        """Each curve's name and its factor on each row. A `by` that is a number has a size too."""
        if self.by is None:
            return {self.text: np.ones(len(design))}, None
        by = design.values(self.by)
        if isinstance(by, pd.Categorical):
            by = design.with_learnt_levels(self.by, by)
            masks = {str(level): np.asarray(by == level) for level in by.categories}
        elif learnt.setdefault("logical", self.by.is_logical(design.is_logical)):
            masks = {"False": by == 0, "True": by != 0}
        else:
            by = design.vector(self.by)
            size = learnt.setdefault("by_scale", float(np.sqrt(np.mean(by**2))) or 1.0)
            return {self.text: by}, size
        return {f"{self.text}[{level}]": 1.0 * mask for level, mask in masks.items()}, None
