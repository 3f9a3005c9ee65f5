"""`nl = TRUE`: the mean's link is an expression in columns and in parameters that have formulas."""

import ast
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from pullback.regression.families.family import Family
from pullback.regression.families.links import Linked, numpy_for
from pullback.regression.formulas.design import Design
from pullback.regression.formulas.expression import Expression
from pullback.regression.formulas.syntax import function_of, name_of, names_in, text_of
from pullback.regression.terms.term import Effect, Estimates, OnRows, Part, Scope, Special

_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.USub: "negative",
    ast.UAdd: "positive",
}
_ALIKE = ("abs", "cos", "exp", "expm1", "log", "log10", "log1p", "log2", "sin", "tan", "tanh")
# NumPy's name for each function, and its number of arguments.
_FUNCTIONS = {name: (name, 1) for name in _ALIKE} | {"I": ("positive", 1), "ifelse": ("where", 3)}
_FUNCTIONS |= dict.fromkeys(("pmin", "fmin"), ("minimum", 2))
_FUNCTIONS |= dict.fromkeys(("pmax", "fmax"), ("maximum", 2))
_INVERSE_LINKS = {"inv_logit": "logit", "plogis": "logit", "Phi": "probit", "pnorm": "probit"}

# Its value, from the columns of data and the parameters' values, in NumPy or in JAX.
_Node = Callable[[Any, Mapping[str, Any]], Any]


class NonLinear(Special):
    """Its `variables` are the largest pieces of the expression that hold no parameter."""

    def __init__(self, tree: ast.expr, parameters: Collection[str]) -> None:
        self.source = self.text = text_of(tree)
        self.parameters = [name for name in parameters if name in set(names_in(tree))]
        self.require(self.parameters, "no name has a formula. Add one such as a + b ~ 1")
        self._node = self._read(tree)

    def check_family(self, family: Family, link: str) -> None:
        self.require(not family.has_categories, f"the {family.name} family is not supported")
        for name in {"mu", "se", "trials", *(own.name for own in family.parameters)}:
            self.require(name not in self.parameters, f"{name} is the family's, so rename it")

    def parts(self, design: Design) -> list["Curve"]:
        data = np.array(list(map(design.vector, self.variables))).reshape(-1, len(design))
        return [Curve(self.text, {}, data.T, self.parameters, self._node)]

    def _read(self, node: ast.expr) -> _Node:
        if not self._varies(node):
            if isinstance(node, ast.Constant) and type(number := node.value) in (int, float):
                return lambda data, values: number
            position, self.variables = len(self.variables), (*self.variables, Expression(node))
            return lambda data, values: data[position]
        if name := name_of(node):
            return lambda data, values: values[name]
        called = function_of(node) or ""
        match node:
            case ast.BinOp(left, ast.Pow(), right):
                base, exponent = self._read(left), self._read(right)
                return lambda *given: _power(base(*given), exponent(*given))
            case ast.Call(ast.Name("sqrt"), [operand], []):
                return self._read(ast.BinOp(operand, ast.Pow(), ast.Constant(0.5)))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return self._applied(_OPERATORS[type(op)], [left, right])
            case ast.UnaryOp(op, operand):
                return self._applied(_OPERATORS[type(op)], [operand])
            case ast.Call(_, [operand], []) if called in _INVERSE_LINKS:
                inner = self._read(operand)
                return lambda *given: Linked(inner(*given), _INVERSE_LINKS[called]).value
            case ast.Call(_, operands, []) if _FUNCTIONS.get(called, ("", 0))[1] == len(operands):
                jumps = called == "ifelse" and self._varies(operands[0])
                self.require(not jumps, "a condition cannot hold a parameter. Use pmin or pmax")
                return self._applied(_FUNCTIONS[called][0], operands)
        listed = ", ".join([*_FUNCTIONS, *_INVERSE_LINKS])
        raise self.error(
            f"{text_of(node)} is not supported. Parameters take + - * / ^, sqrt, {listed}"
        )

    def _varies(self, node: ast.expr) -> bool:
        return not set(names_in(node)).isdisjoint(self.parameters)

    def _applied(self, function: str, operands: list[ast.expr]) -> _Node:
        nodes = list(map(self._read, operands))

        def node(data: Any, values: Mapping[str, Any]) -> Any:
            xp = numpy_for(next(iter(values.values())))
            return getattr(xp, function)(*(own(data, values) for own in nodes))

        return node


def _power(base: Any, exponent: Any) -> Any:
    """A zero base, as of a placebo's `(dose / half)^h`, stays out of the derivative."""
    if isinstance(exponent, int):
        return base**exponent
    xp, zero = numpy_for(base + exponent), base == 0
    return xp.where(zero, xp.where(exponent > 0, 0, np.inf), xp.where(zero, 1, base) ** exponent)


@dataclass(frozen=True, eq=False)
class Curve(Part):
    """`basis` has a column for each of the expression's pieces of data."""

    parameters: list[str]
    node: _Node

    def at(self, values: Mapping[str, Any], rows: Any = slice(None), link: str = "identity") -> Any:
        """The inverse link of the expression, as (rows, cases), for values that broadcast so."""
        with np.errstate(all="ignore"):
            return Linked(self.node(self.basis[rows].T[..., None], values), link).value

    def effect(self, scope: Scope) -> "Value":
        return Value(self, scope.unit)

    def added_to(self, eta: OnRows, estimates: Estimates) -> OnRows:
        return lambda rows: (
            eta(rows)
            + self.at({name: estimates.predictors[name](rows) for name in self.parameters}, rows)
        )


@dataclass(frozen=True, eq=False)
class Value(Effect):
    curve: Curve
    unit: float

    def add_to(self, eta: Any, sampled: dict[str, Any]) -> Any:
        values = {name: jnp.asarray(sampled[f"{name}~"].whole) for name in self.curve.parameters}
        return eta + self.curve.node(self.curve.basis.T, values) / self.unit
