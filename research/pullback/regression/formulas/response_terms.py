"""The left-hand side of a formula: the response, and brms's terms after a bar."""

import ast
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from pullback.errors import InputError
from pullback.regression.formulas.expression import Expression, Role
from pullback.regression.formulas.functions import constant_of
from pullback.regression.formulas.syntax import (
    arguments_of,
    function_of,
    is_bracketed,
    name_of,
    respelling,
    text_of,
)

MAX_RESPONSES = 12

# Each term's arguments, under brms's names, and the field that each fills.
_FIELDS = {
    "weights": {"x": "weights"},
    "se": {"x": "se", "sigma": "with_sigma"},
    "trials": {"x": "trials"},
    "cens": {"x": "cens", "y2": "cens_upper"},
    "trunc": {"lb": "lb", "ub": "ub"},
}
_UNSUPPORTED = {"cat", "dec", "index", "mi", "rate", "subset", "thres", "vint", "vreal", "bhaz"}


@dataclass(frozen=True)
class ResponseTerms:
    """A formula's response, and the terms after its bar, such as `weights(w)`.

    `failures` is the second column of a `cbind`, and `names` lists the terms that were given.
    If `cens` is the event of R's `Surv()`, `surv` is its type, which says how that is coded.
    `joint` has all the responses of an `mvbind`, of which `value` is the first.
    """

    value: Expression
    failures: Expression | None = None
    names: tuple[str, ...] = ()
    weights: Expression | None = None
    se: Expression | None = None
    with_sigma: bool = False
    trials: Expression | None = None
    cens: Expression | None = None
    cens_upper: Expression | None = None
    lb: Expression | None = None
    ub: Expression | None = None
    surv: str | None = None
    joint: tuple[Expression, ...] = ()

    @classmethod
    def of(cls, node: ast.expr) -> "ResponseTerms":
        calls: list[ast.Call] = []
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr) and _has_terms(node):
            calls, node = _calls(node.right), node.left
        if isinstance(node, ast.Call) and function_of(node) == "mvbind":
            joint = tuple(map(Expression, node.args))
            distinct = len({own.text for own in joint}) == len(joint)
            if calls or node.keywords or not distinct or not 2 <= len(joint) <= MAX_RESPONSES:
                raise InputError(
                    f"formula: mvbind() takes 2 to {MAX_RESPONSES} different responses, and no "
                    "terms after a bar."
                )
            return cls(joint[0], joint=joint)
        surv = None
        if isinstance(node, ast.Call) and function_of(node) == "Surv":
            node, surv, implied = _survival(node)
            calls += implied
        bound = isinstance(node, ast.Call) and function_of(node) == "cbind"
        parts = node.args if isinstance(node, ast.Call) and bound else [node]
        if bound and (len(parts) != 2 or getattr(node, "keywords", None)):
            raise InputError("formula: write cbind(successes, failures).")
        names = tuple(str(function_of(call)) for call in calls)
        if len(set(names)) < len(names):
            cause = ", once by Surv()" if surv else ""
            raise InputError(f"formula: {max(names, key=names.count)}() is given twice{cause}.")
        given = {field: tree for call in calls for field, tree in _fields(call).items()}
        if not isinstance(sigma := constant_of(given.pop("with_sigma", ast.Constant(False))), bool):
            raise InputError(f"formula: in se(), sigma is TRUE or FALSE, not {sigma}.")
        value, *failures = map(Expression, parts)
        terms: dict[str, Any] = {field: Expression(tree) for field, tree in given.items()}
        return cls(value, next(iter(failures), None), names, with_sigma=sigma, surv=surv, **terms)

    def columns(self, fields: Collection[str] | None = None) -> list[tuple[str, Role]]:
        """The columns that these fields read; by default, all that a fitted row must have."""
        if fields is None:
            fields = ("value", "failures", "weights", "se", "trials", "cens", "lb", "ub")
        read = [*(getattr(self, field) for field in fields), *self.joint * ("value" in fields)]
        return [column for own in read if own for column in own.columns]


def _survival(call: ast.Call) -> tuple[ast.expr, str | None, list[ast.Call]]:
    """The time of a `Surv()`, its type, and the response terms that it stands for."""
    given = arguments_of(call, ["time", "time2", "event", "type"])
    kind = text_of(given.pop("type")).strip("'") if "type" in given else None
    columns = [given[name] for name in ("time", "time2", "event") if name in given]
    kind = kind or ("counting" if len(columns) == 3 else "right")

    def term(name: str, *arguments: ast.expr) -> ast.Call:
        return ast.Call(ast.Name(name), list(arguments), [])

    match kind, columns if "time" in given else []:
        case "right", [time]:
            return time, None, []
        case "right" | "left", [time, event]:
            return time, kind, [term("cens", event)]
        case "counting", [start, stop, event]:
            return stop, kind, [term("cens", event), term("trunc", start)]
        case "interval", [time, end, event]:
            return time, kind, [term("cens", event, end)]
    raise InputError(
        f"formula: {text_of(call)} is not supported. Write Surv(time, event), perhaps with "
        'type="left"; Surv(start, stop, event); or Surv(time, time2, event, type="interval").'
    )


def _has_terms(bar: ast.BinOp) -> bool:
    """Whether a bar starts response terms. If not, `a | b` is a logical response."""
    names = filter(None, map(function_of, ast.walk(bar.right)))
    known = {*_FIELDS, *_UNSUPPORTED}
    return not is_bracketed(bar) and any(
        name.removeprefix("resp_") in known or respelling(name, _FIELDS) for name in names
    )


def _calls(node: ast.expr) -> list[ast.Call]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return _calls(node.left) + _calls(node.right)
    name = (function_of(node) or "").removeprefix("resp_")
    if not isinstance(node, ast.Call) or name not in _FIELDS:
        advice = " Add offset(log(...)) to the terms." if name == "rate" else ""
        raise InputError(
            f"formula: the response term {f'{name}()' if name else text_of(node)} is not "
            f"supported.{advice or respelling(name, _FIELDS)} The terms are "
            f"{'(), '.join(_FIELDS)}(), joined by +."
        )
    return [ast.Call(ast.Name(name), node.args, node.keywords)]


def _fields(call: ast.Call) -> dict[str, ast.expr]:
    fields = _FIELDS[str(function_of(call))]
    given = arguments_of(call, list(fields))
    if not given or ("x" in fields and "x" not in given):
        raise InputError(f"formula: {text_of(call)} needs a column or a number.")
    infinite = {name for name, tree in given.items() if _is_open(name, tree)}
    return {fields[name]: tree for name, tree in given.items() if name not in infinite}


def _is_open(argument: str, tree: ast.expr) -> bool:
    return (argument, name_of(tree) or text_of(tree)) in (("lb", "-Inf"), ("ub", "Inf"))
