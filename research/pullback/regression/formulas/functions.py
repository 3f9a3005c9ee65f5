"""The operators and functions that an expression may use. Truth values are 0, 1 or NaN, R's NA."""

import ast
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from formulaic import transforms
from formulaic.transforms import contrasts
from scipy import special

from pullback.errors import InputError
from pullback.regression.formulas import learnt
from pullback.regression.formulas.syntax import arguments_of, text_of

MAX_SEQUENCE = 10_000

_NUMPY = ("abs", "ceil", "cos", "exp", "expm1", "floor", "log", "log10", "log1p", "log2")
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in (*_NUMPY, "sin", "sqrt", "tan", "tanh")},
    "ceiling": np.ceil,
    "I": np.positive,
    "as.numeric": np.positive,
    "as.integer": np.trunc,
    "round": np.round,
    "qlogis": special.logit,
    "plogis": special.expit,
    "qnorm": special.ndtri,
    "pnorm": special.ndtr,
}
PAIRWISE = {"minimum": np.minimum, "maximum": np.maximum, "pmin": np.minimum, "pmax": np.maximum}
# These learn from the fitted rows. The bases give several columns, so they cannot be nested.
STATEFUL = {"center": transforms.center, "scale": transforms.scale}
STATEFUL |= {name: learnt.summary(getattr(np, name)) for name in ("mean", "median", "min", "max")}
STATEFUL["sd"] = learnt.summary(functools.partial(np.std, ddof=1))
AVERAGES = ("center", "scale", "mean", "median", "sd", "quantile", "poly")  # of unweighted rows
SPLINES = {"bs": transforms.basis_spline, "cr": transforms.natural_cubic_spline}
SPLINES["ns"] = learnt.natural_spline
BASES = {"poly": transforms.poly, **SPLINES}
CATEGORICAL = ("C", "factor", "as.factor", "ordered", "as.ordered", "relevel")
_OTHERS = ("cut", "ifelse", "interaction")
CONTRASTS = {
    "treatment": contrasts.TreatmentContrasts,
    "sum": contrasts.SumContrasts,
    "helmert": contrasts.HelmertContrasts,
    "diff": contrasts.DiffContrasts,
    "poly": contrasts.PolyContrasts,
}
FUNCTIONS = (*ELEMENTWISE, *PAIRWISE, *STATEFUL, *BASES, *CATEGORICAL, *_OTHERS)

ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.Mod: np.mod,
    ast.FloorDiv: np.floor_divide,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
LOGICAL: dict[type, Callable[..., Any]] = {
    ast.BitAnd: np.logical_and,
    ast.BitOr: np.logical_or,
    ast.Not: np.logical_not,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}


_WORDS = {"TRUE": True, "T": True, "FALSE": False, "F": False, "Inf": np.inf, "pi": np.pi}


def constant_of(node: ast.expr) -> Any:
    """The value of an argument such as `5/4`, `"cr"`, `TRUE` or `c(0, 2 * pi)`, which is a list."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(word) if word in _WORDS:
            return _WORDS[word]
        case ast.Call(ast.Name("c"), items, []) | ast.List(items) | ast.Tuple(items):
            parts = map(constant_of, items)
            return [v for part in parts for v in (part if isinstance(part, list) else [part])]
        case ast.Call(ast.Name("seq")):
            return _sequence(node)
        case ast.UnaryOp(op, operand) if type(value := constant_of(operand)) in (int, float):
            return -value if isinstance(op, ast.USub) else value
        case ast.BinOp(left, op, right) if type(op) in ARITHMETIC:
            sides = constant_of(left), constant_of(right)
            if all(type(side) in (int, float) for side in sides):
                with np.errstate(all="ignore"):
                    return float(ARITHMETIC[type(op)](*map(float, sides)))
    raise InputError(f"formula: {text_of(node)} stands where a constant belongs.")


def _sequence(call: ast.Call) -> list[float]:
    """R's `seq(from, to, by)`."""
    given = {"from": ast.Constant(None), "to": ast.Constant(None), "by": ast.Constant(1)}
    named = given | arguments_of(call, list(given))
    start, end, step = map(constant_of, named.values())
    numbers = all(type(own) in (int, float) for own in (start, end, step))
    if not numbers or not step or not 0 <= (steps := (end - start) / step) < MAX_SEQUENCE:
        raise InputError(f"formula: write {text_of(call)} as seq(0, 10, by=2), with few steps.")
    return [float(f"{start + k * step:.15g}") for k in range(int(steps + 1e-10) + 1)]


def interaction(*factors: pd.Categorical) -> Any:
    """The combinations that occur, named and ordered as R's are."""
    codes = np.column_stack([own.codes for own in reversed(factors)])
    seen, found = np.unique(codes, axis=0, return_inverse=True)
    names = (own.categories[k] for own, k in zip(factors, seen.T[::-1], strict=True))
    labels = pd.Index(list(map(".".join, zip(*names, strict=True))))
    return pd.Categorical.from_codes(np.where(codes.min(axis=1) < 0, -1, found.ravel()), labels)


def if_else(test: Any, yes: Any, no: Any) -> Any:
    return np.where(np.isnan(test), np.nan, np.where(test, yes, no))


def three_valued(operator: type, *operands: Any) -> Any:
    """An unknown operand makes the answer unknown, unless the other side of & or | settles it."""
    arrays = np.array(np.broadcast_arrays(*operands), float)
    unknown = np.isnan(arrays).any(axis=0)
    if operator is ast.BitAnd:
        unknown &= ~(arrays == 0).any(axis=0)
    elif operator is ast.BitOr:
        unknown &= ~(np.abs(arrays) > 0).any(axis=0)
    return np.where(unknown, np.nan, LOGICAL[operator](*arrays))
