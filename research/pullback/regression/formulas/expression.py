"""One variable of a formula, such as `log(x + 1)` or `C(g)`: checked, then interpreted.

Nothing here is passed to `eval`. The syntax tree may hold columns, constants and what `functions`
lists, and anything else is refused before data is read.
"""

import ast
import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import pandas as pd

from pullback.data.tables.dates import is_date, read_dates
from pullback.data.tables.labels import known_order
from pullback.errors import InputError, nearest
from pullback.regression.formulas import functions as known
from pullback.regression.formulas.learnt import cut
from pullback.regression.formulas.syntax import (
    arguments_of,
    function_of,
    is_builtin,
    name_of,
    respelling,
    text_of,
)

# How a column is read. A "factor" is a label for which NA means missing; a group keeps its NA.
Role = Literal["any", "numeric", "factor", "group"]
Lookup = Callable[[str, Role], Any]

Term = tuple["Expression", ...]
Terms = tuple[Term, ...]
"""Each term is a product of variables. The intercept is the empty product, and comes first."""

MAX_BASIS = 100

_TRUTHS = {"TRUE": True, "FALSE": False}

# A checked expression: given the columns and what earlier rows taught it, its values.
_Node = Callable[[Lookup, dict[str, Any]], Any]


class Expression:
    """A variable of a formula, checked and ready to be evaluated on a table's rows.

    `columns` lists what it reads. A categorical one has `contrasts` and may fix its `levels`.
    `position` orders the variables of a formula by their first mention.
    """

    def __init__(self, tree: ast.expr, position: int = 0) -> None:
        self.text = name_of(tree) or text_of(tree)
        self.position = position
        self.columns: list[tuple[str, Role]] = []
        self.contrasts: Any = None
        self.levels: list[str] | None = None
        self._tree = tree
        self._calls = 0
        self._spline: tuple[_Node, str] | None = None
        try:
            self._node = self._outermost(tree)
        except InputError:
            raise
        except (TypeError, ValueError, OverflowError):
            raise InputError(f"formula: cannot read {self.text!r}.") from None

    @property
    def is_label(self) -> bool:
        """Whether it is a column, as it stands or as a factor."""
        tree = self._tree
        while isinstance(tree, ast.Call) and function_of(tree) in known.CATEGORICAL:
            tree = tree.args[0]
        return isinstance(tree, ast.Name)

    def is_logical(self, column_is_logical: Callable[[str], bool]) -> bool:
        """Whether R would give it the type logical."""
        tree = self._tree
        while isinstance(tree, ast.Call) and function_of(tree) == "I":
            tree = tree.args[0]
        if isinstance(tree, ast.BinOp):
            return type(tree.op) in known.LOGICAL
        if self.columns and (name := name_of(tree)):
            return column_is_logical(name)
        return isinstance(tree, ast.Compare) or function_of(tree) == "!"

    def evaluate(self, lookup: Lookup, state: dict[str, Any]) -> Any:
        """The values on the rows behind `lookup`. The first call fills `state`; later ones obey."""
        try:
            with np.errstate(all="ignore"):
                return self._node(lookup, state)
        except InputError:
            raise
        except (ArithmeticError, IndexError, TypeError, ValueError) as error:
            raise InputError(f"formula: cannot compute {self.text}: {error}") from None

    def order_of(self, values: pd.Categorical) -> list[str]:
        """The levels of its `values` from lowest to highest. The alphabet is no such order."""
        if levels := self.levels or known_order(values):
            return levels
        name = self.columns[0][0] if self.is_label else self.text
        listed = ", ".join(map(repr, values.categories[:9]))
        raise InputError(
            f"formula: the labels of {name} have no order. List them from lowest to highest, as in "
            f"factor({name}, levels=c({listed})), or give an ordered Categorical."
        )

    def beyond_knots(self, lookup: Lookup, state: dict[str, Any]) -> np.ndarray | None:
        """For a spline that has been evaluated, the rows that lie outside its boundary knots."""
        if self._spline is None:
            return None
        argument, key = self._spline
        with np.errstate(all="ignore"):
            values = argument(lookup, state)
        return (values < state[key]["lower_bound"]) | (values > state[key]["upper_bound"])

    def _refuse(self, what: str) -> InputError:
        return InputError(
            f"formula: {self.text!r} {what} A formula holds columns, arithmetic and the functions "
            f"{', '.join(known.FUNCTIONS)}."
        )

    def _column(self, name: str, role: Role) -> _Node:
        self.columns.append((name, role))
        return lambda lookup, state: lookup(name, role)

    def _outermost(self, node: ast.expr) -> _Node:
        if (name := name_of(node)) and not is_builtin(node):
            return self._column(name, "any")
        if isinstance(node, ast.Call) and function_of(node) == "relevel":
            return self._releveled(node)
        if isinstance(node, ast.Call) and function_of(node) == "cut":
            return self._stateful("cut", node)
        if isinstance(node, ast.Call) and function_of(node) == "interaction":
            if len(node.args) < 2 or {option.arg for option in node.keywords} - {"drop"}:
                raise InputError(
                    f"formula: in {self.text!r}, interaction takes two factors or more."
                )
            factors = list(map(self._as_labels, node.args))
            return lambda *given: known.interaction(*(own(*given) for own in factors))
        if isinstance(node, ast.Call) and _gives_labels(node):
            labels = self._labels(node)
            return lambda lookup, state: pd.Categorical(labels(lookup, state))
        if isinstance(node, ast.Call) and function_of(node) in known.CATEGORICAL:
            return self._categorical(node)
        if isinstance(node, ast.Call) and (name := function_of(node)) in known.BASES:
            return self._stateful(str(name), node)
        return self._number(node)

    def _number(self, node: ast.expr) -> _Node:
        match node:
            case ast.Name(word) if word in _TRUTHS:
                return self._number(ast.Constant(_TRUTHS[word]))
            case ast.Name("pi") if is_builtin(node):
                return self._number(ast.Constant(np.pi))
            case ast.Name():
                return self._column(str(name_of(node)), "numeric")
            case ast.Constant(int() | float() as number):
                value = np.float64(number)
                return lambda lookup, state: value
            case ast.Constant(str(text)) | ast.Call(
                ast.Name("as.Date"), [ast.Constant(str(text))], []
            ) if is_date(text):
                return self._number(ast.Constant(_day(text)))
            case ast.Compare(
                ast.Name() as column, [ast.Eq() | ast.NotEq() as op], [ast.Constant(str(label))]
            ) | ast.Compare(
                ast.Constant(str(label)), [ast.Eq() | ast.NotEq() as op], [ast.Name() as column]
            ):
                return self._among(column, [label], isinstance(op, ast.Eq))
            case ast.Compare(
                left, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE() as op], [right]
            ) if _is_label(left) or _is_label(right):
                return self._in_order(type(op), left, right)
            case ast.Compare(left, [ast.In()], [right]):
                return self._among(left, self._constants(right), True)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self._operator(type(op), [left, right])
            case ast.UnaryOp(op, operand):
                return self._operator(type(op), [operand])
            case ast.Call(ast.Name("!"), [operand]):
                return self._operator(ast.Not, [operand])
            case ast.Call():
                return self._call(node)
            case ast.BoolOp():
                raise InputError(f"formula: in {self.text!r}, R's || takes single values; write |.")
        raise self._refuse("is not allowed.")

    def _operator(self, operator: type, operands: list[ast.expr]) -> _Node:
        if operator in known.LOGICAL:
            return self._apply(functools.partial(known.three_valued, operator), operands)
        if function := known.ARITHMETIC.get(operator):
            return self._apply(function, operands)
        raise self._refuse("is not allowed.")

    def _among(self, node: ast.expr, choices: list[Any], wanted: bool) -> _Node:
        # A column may spell a date in many ways, so dates are compared as days.
        if all(is_date(text) and text[:4].isdigit() for text in map(str, choices)):
            values, choices = self._number(node), list(map(_day, choices))
        elif (name := name_of(node)) and any(isinstance(choice, str) for choice in choices):
            values, choices = self._column(name, "factor"), self._spellings(choices)
        else:
            values, choices = self._number(node), list(map(float, choices))
        return lambda lookup, state: (
            1.0 * (pd.Series(values(lookup, state)).isin(choices).to_numpy() == wanted)
        )

    def _in_order(self, operator: type, *sides: ast.expr) -> _Node:
        """An ordered factor against one of its levels, in the order that the fitted rows had."""
        names = [name for side in sides if (name := name_of(side))]
        if not names:
            raise InputError(f"formula: in {self.text!r}, a label must be compared with a column.")
        column = self._column(name := names[0], "factor")
        labels = [side.value if isinstance(side, ast.Constant) else None for side in sides]

        def compared(lookup: Lookup, state: dict[str, Any]) -> np.ndarray:
            values, key = column(lookup, state), f"order of {name}"
            if not (levels := state.setdefault(key, known_order(values))):
                raise ValueError(f"{name} has no order. Give an ordered Categorical, or use %in%.")
            ranks = (_ranks(values if own is None else [own], levels, name) for own in labels)
            return known.three_valued(operator, *ranks)

        return compared

    def _spellings(self, choices: list[Any]) -> list[str]:
        """The labels that match: pandas spells a logical column's TRUE as True."""
        labels = list(map(_label, choices))
        return labels + [str(_TRUTHS[label]) for label in labels if label in _TRUTHS]

    def _call(self, node: ast.Call) -> _Node:
        name = (function_of(node) or "").removeprefix("np.")
        if name in known.STATEFUL:
            return self._stateful(name, node)
        if name in (*known.BASES, *known.CATEGORICAL, "cut", "interaction", "offset"):
            raise InputError(f"formula: in {self.text!r}, {name}(...) must stand on its own.")
        if name not in known.FUNCTIONS:
            alone = known.FUNCTIONS if node is self._tree else ()
            usable = {*alone, *known.ELEMENTWISE, *known.PAIRWISE, *known.STATEFUL}
            raise self._refuse(f"calls {name}, which is not supported.{respelling(name, usable)}")
        if name == "ifelse":
            return self._apply(known.if_else, self._all_of(node, ("test", "yes", "no")))
        if name == "log" and len(node.args) + len(node.keywords) > 1:
            operands = self._all_of(node, ("x", "base"))
            return self._apply(lambda x, base: np.log(x) / np.log(base), operands)
        if name == "round" and len(node.args) + len(node.keywords) > 1:
            operands = self._all_of(node, ("x", "digits"))
            return self._apply(lambda x, digits: np.round(x, int(digits)), operands)
        count = 2 if name in known.PAIRWISE else 1
        if len(node.args) != count or node.keywords:
            raise InputError(f"formula: in {self.text!r}, {name} takes {count} argument(s).")
        return self._apply((known.ELEMENTWISE | known.PAIRWISE)[name], node.args)

    def _all_of(self, node: ast.Call, names: tuple[str, ...]) -> list[ast.expr]:
        if len(given := arguments_of(node, names)) < len(names):
            raise InputError(f"formula: {text_of(node)} needs {', '.join(names)}.")
        return [given[name] for name in names]

    def _labels(self, node: ast.expr) -> _Node:
        """An `ifelse` between labels. A row whose test is unknown gets none."""
        if isinstance(node, ast.Constant):
            return lambda lookup, state: _label(node.value)
        if (name := name_of(node)) and not is_builtin(node) and name not in _TRUTHS:
            column = self._column(name, "any")

            def labels(lookup: Lookup, state: dict[str, Any]) -> pd.Categorical:
                if not isinstance(values := column(lookup, state), pd.Categorical):
                    raise ValueError(f"ifelse mixes labels with the numbers of {name}.")
                return values

            return labels
        if not isinstance(node, ast.Call) or function_of(node) != "ifelse":
            raise InputError(f"formula: in {self.text!r}, ifelse mixes labels with other values.")
        test, yes, no = self._all_of(node, ("test", "yes", "no"))
        nodes = self._number(test), self._labels(yes), self._labels(no)
        return lambda lookup, state: known.if_else(
            *(np.asarray(own(lookup, state), object if k else float) for k, own in enumerate(nodes))
        )

    def _apply(self, function: Callable[..., Any], operands: list[ast.expr]) -> _Node:
        nodes = [self._number(operand) for operand in operands]
        return lambda lookup, state: 1.0 * function(*(node(lookup, state) for node in nodes))

    def _stateful(self, name: str, node: ast.Call) -> _Node:
        if not node.args:
            raise InputError(f"formula: {self.text!r} needs a column.")
        function: Callable[..., Any] = (known.STATEFUL | known.BASES | {"cut": cut})[name]
        values = self._number(node.args[0])

        def constant(given: ast.expr) -> Any:
            if name != "cut" or not isinstance(given, ast.Call) or function_of(given) != "quantile":
                return known.constant_of(given)
            own = arguments_of(given, ("x", "probs", "na.rm"))
            if "x" not in own or text_of(own["x"]) != text_of(node.args[0]):
                raise InputError(f"formula: in {self.text!r}, quantile must be of what is cut.")
            shares = known.constant_of(own["probs"]) if "probs" in own else np.linspace(0, 1, 5)
            return functools.partial(np.quantile, q=shares)

        args = list(map(constant, node.args[1:]))
        options = {str(option.arg): constant(option.value) for option in node.keywords}
        sizes = [*args, options.get("degree"), options.get("df")]
        if any(option.startswith("_") for option in options):
            raise self._refuse("is not allowed.")
        if name in known.BASES and any(type(n) is int and n > MAX_BASIS for n in sizes):
            raise InputError(f"formula: {self.text!r} asks for more than {MAX_BASIS} columns.")
        key, self._calls = f"call {self._calls}", self._calls + 1
        if name in known.SPLINES:
            self._spline = values, key
            if name != "ns" and options.get("extrapolation", "raise") == "raise":
                options["extrapolation"] = "extend"  # as in R
        return lambda lookup, state: function(
            values(lookup, state), *args, **options, _state=state.setdefault(key, {})
        )

    def _categorical(self, node: ast.Call) -> _Node:
        options = {str(option.arg): option.value for option in node.keywords}
        if len(node.args) == 2:  # In R, factor takes levels next and C takes contrasts.
            listed = isinstance(node.args[1], ast.List) or function_of(node.args[1]) == "c"
            options["levels" if listed else "contrasts"] = node.args[1]
        if len(node.args) not in (1, 2) or options.keys() - {"contrasts", "levels"}:
            raise InputError(
                f"formula: in {self.text!r}, write C(column, contrasts, levels=[...])."
            )
        if "contrasts" in options:
            self.contrasts = self._contrasts(options["contrasts"])
        if "levels" in options:
            self.levels = list(dict.fromkeys(map(_label, known.constant_of(options["levels"]))))
        outer = self.contrasts, self.levels  # as in R's C(factor(f), sum)
        labels = self._as_labels(node.args[0])
        self.contrasts, self.levels = outer[0] or self.contrasts, outer[1] or self.levels
        return labels

    def _as_labels(self, node: ast.expr) -> _Node:
        if name := name_of(node):
            return self._column(name, "factor")
        if function_of(node) in (*known.CATEGORICAL, "cut", "interaction") or _gives_labels(node):
            return self._outermost(node)
        values = self._number(node)
        return lambda lookup, state: pd.Categorical(values(lookup, state)).rename_categories(_label)

    def _releveled(self, node: ast.Call) -> _Node:
        inner, ref = self._all_of(node, ("x", "ref"))
        if not node.args or type(given := known.constant_of(ref)) not in (str, int):
            raise InputError(f'formula: in {self.text!r}, name the level, as in relevel(f, "b").')
        labels = self._as_labels(inner)
        listed, key = self.levels, f"first of {text_of(node)}"
        self.levels = listed and sorted(listed, key=self._level(given, listed).__ne__)

        def releveled(lookup: Lookup, state: dict[str, Any]) -> pd.Categorical:
            values: pd.Categorical = labels(lookup, state)
            if "levels" not in state and key not in state:
                state[key] = self._level(given, listed or list(values.categories))
            first = state.get(key, given)
            return values.reorder_categories(sorted(values.categories, key=lambda v: v != first))

        return releveled

    def _level(self, given: str | int, levels: list[str]) -> str:
        """The level with this name or, as in R, at this position from 1."""
        if isinstance(given, int) and 1 <= given <= len(levels):
            return levels[given - 1]
        if isinstance(given, int):
            hint = f" A number is a position, from 1 to {len(levels)}. Put a name in quotes."
        elif given in levels:
            return given
        else:
            hint = nearest(given, levels)
        raise InputError(f"formula: {self.text} has no level {given!r}.{hint}")

    def _contrasts(self, node: ast.expr) -> Any:
        """`Sum` or `contr.sum` and their kin; `Treatment("b")` names the reference level."""
        call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
        name = function_of(call) or ""
        kind = name.removeprefix("contr.").lower()
        given = [known.constant_of(a) for a in (*call.args, *(k.value for k in call.keywords))]
        # R's contr.treatment(3) counts the levels, and names none.
        counts = name == "contr.treatment" and any(not isinstance(level, str) for level in given)
        unknown = kind not in known.CONTRASTS or len(given) > (kind == "treatment")
        if unknown or counts:
            raise InputError(
                f"formula: in {self.text!r}, the contrasts must be Treatment, Treatment(level), "
                "Sum, Helmert, Diff or Poly."
            )
        return known.CONTRASTS[kind](*map(_label, given))

    def _constants(self, node: ast.expr) -> list[Any]:
        value = known.constant_of(node)
        return list(value) if isinstance(value, list | tuple) else [value]


def _gives_labels(node: ast.expr) -> bool:
    if not isinstance(node, ast.Call) or function_of(node) != "ifelse":
        return _is_label(node)
    return any(map(_gives_labels, [*node.args[1:], *(option.value for option in node.keywords)]))


def _is_label(node: ast.expr) -> bool:
    return (
        isinstance(node, ast.Constant) and isinstance(node.value, str) and not is_date(node.value)
    )


def _day(text: str) -> float:
    return float(read_dates([text], lambda _, cause: InputError(f"formula: {text!r} {cause}"))[0])


def _ranks(labels: Any, levels: list[str], name: str) -> np.ndarray:
    ranks = pd.Index(levels).get_indexer(pd.Index(np.asarray(labels)))
    if ranks.min() < 0:
        label = labels[ranks.argmin()]
        raise ValueError(f"no fitted row has {label!r} as {name}.{nearest(label, levels)}")
    return ranks


def _label(value: object) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
