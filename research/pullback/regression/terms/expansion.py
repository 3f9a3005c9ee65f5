"""The right-hand side of a formula, expanded into terms by the rules of R's `terms.formula`."""

import ast
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from pullback.errors import InputError
from pullback.regression.formulas.expression import Expression, Role, Term, Terms
from pullback.regression.formulas.functions import constant_of
from pullback.regression.formulas.response_terms import ResponseTerms
from pullback.regression.formulas.syntax import (
    arguments_of,
    function_of,
    is_bracketed,
    is_builtin,
    name_of,
    text_of,
)
from pullback.regression.terms.groups import GroupTerm, grouped
from pullback.regression.terms.table import TERMS, UNSUPPORTED, VARIABLES
from pullback.regression.terms.term import Special, SpecialVariable

MAX_EXPANSION = 100_000

_BAR_ADVICE = "A grouping term stands in parentheses and is added, as in y ~ x + (1 + x | g)."


@dataclass(frozen=True)
class Predictor:
    """The linear predictor of one parameter. `removed` names the columns that follow a minus.

    Unless it is `centred`, its intercept is a coefficient like any other, whose prior applies at 0.
    `clashes` lists the calls that it lacks because another of its terms has their name.
    """

    fixed: Terms
    offsets: tuple[Expression, ...] = ()
    groups: tuple[GroupTerm, ...] = ()
    removed: tuple[str, ...] = ()
    specials: tuple[Special, ...] = ()
    centred: bool = True
    clashes: tuple[str, ...] = ()

    def variables(self, groups: bool = True) -> list[Expression]:
        """Those of its terms, with or without the effects of the grouping terms."""
        effects = (term.effects for term in self.groups if groups)
        own = (term.variables for term in self.specials)
        return list(itertools.chain(*itertools.chain(self.fixed, *effects, own)))

    def columns(self, groups: bool = True) -> list[tuple[str, Role]]:
        """The columns that it reads, with or without those of the grouping terms."""
        found = [
            c for variable in (*self.variables(groups), *self.offsets) for c in variable.columns
        ]
        found += [(name, "group") for term in self.groups if groups for name in term.columns]
        return found + [column for term in self.specials for column in term.columns]


def expand(node: ast.expr, dot: Sequence[str], response: ResponseTerms | None = None) -> Predictor:
    """The terms of a formula's right-hand side. `dot` lists the columns that `.` stands for.

    Only the mean's formula is given the `response`.
    """
    expansion = _Expansion(dot, response)
    terms = expansion.terms(node, added=True, sign=True)
    fixed = (*[()] * (expansion.intercept or expansion.named_intercept), *sorted(terms, key=len))
    variables = dict.fromkeys(itertools.chain(*fixed))
    specials = [v.special(fixed) for v in variables if isinstance(v, SpecialVariable)]
    specials += sorted(expansion.specials.values(), key=lambda special: special.serial)
    return Predictor(
        fixed,
        tuple(expansion.offsets.values()),
        tuple(expansion.groups.values()),
        tuple(expansion.removed),
        tuple(specials),
        not expansion.named_intercept,
        tuple(expansion.clashes),
    )


class _Expansion:
    """Expands a syntax tree into terms, and collects its offsets, groupings and special terms.

    As in R, the intercept is no term. The last 0 or 1 sets it, however deep in brackets.
    """

    def __init__(self, dot: Sequence[str], response: ResponseTerms | None) -> None:
        self.intercept, self.named_intercept = True, False
        self.offsets: dict[str, Expression] = {}
        self.groups: dict[object, GroupTerm] = {}
        self.specials: dict[str, Special] = {}
        self.removed: list[str] = []
        self.clashes: list[str] = []
        self._dot, self._response = dot, response
        self._variables: dict[str, Expression] = {}
        self._work = 0

    def terms(self, node: ast.expr, added: bool, sign: bool) -> list[Term]:
        """`added`: only sums enclose the node. `sign`: an even number of minus signs do."""
        kept: dict[frozenset[Expression], Term] = {}
        for plus, summand in _summands(node):
            for term in self._summand(summand, added and plus, sign == plus):
                if plus:
                    kept.setdefault(frozenset(term), term)
                else:
                    kept.pop(frozenset(term), None)
                    self.removed += [name for variable in term for name, _ in variable.columns]
        return list(kept.values())

    def _summand(self, node: ast.expr, added: bool, sign: bool) -> list[Term]:
        match node:
            case ast.BinOp(op=ast.Add() | ast.Sub()) | ast.UnaryOp():
                return self.terms(node, added, sign)
            case ast.Constant(0 | 1 as value):
                self.intercept = bool(value) == sign
                return []
            case ast.Name("Intercept") if is_builtin(node):
                self.named_intercept = sign
                return []
            case ast.Name("."):
                return [(self._variable(ast.Name(f"`{name}`")),) for name in self._dot]
            case ast.BinOp(left, ast.BitOr(), right) | ast.BoolOp(_, [left, right]):
                if not added or not is_bracketed(node):
                    raise InputError(f"formula: cannot read {text_of(node)!r}. {_BAR_ADVICE}")
                self.groups |= {term.identity: term for term in self._group(node, left, right)}
                return []
            case ast.BinOp(left, ast.Pow(), right):
                return self._power(self.terms(left, False, sign), right)
            case ast.BinOp(left, ast.MatMult() | ast.Mult() | ast.Div() as operator, right):
                return self._combined(node, operator, left, right, sign)
            case ast.Compare(left, [ast.In()], [right]):
                return self._combined(node, ast.In(), left, right, sign)
            case ast.Call(args=[argument], keywords=[]) if function_of(node) == "offset":
                if not added:
                    raise InputError(f"formula: {text_of(node)} can only be added to the terms.")
                self.offsets[text_of(argument)] = Expression(argument)
                return []
            case ast.Call() if kind := TERMS.get(function_of(node) or ""):
                if not added:
                    raise InputError(
                        f"formula: {text_of(node)} can only be added to the terms. A smooth "
                        "takes a factor f as in f + s(x, by=f)."
                    )
                special = kind(node, self._response)
                if self.specials.setdefault(special.text, special).source != special.source:
                    self.clashes.append(special.source)
                return []
            case ast.Call() if (name := function_of(node)) in UNSUPPORTED:
                cause = f"the term {name}() of brms or mgcv is not supported"
                raise InputError(f"formula: {cause}.{UNSUPPORTED[name]}")
            case ast.Set([inner]):
                return [(self._variable(inner),)]
            case ast.Name() | ast.Call() | ast.Compare() | ast.BinOp(op=ast.BitAnd()):
                self._check_brackets(node)
                return [(self._variable(node),)]
        raise InputError(f"formula: {text_of(node)} is not a term. Put arithmetic inside I(...).")

    def _check_brackets(self, node: ast.expr) -> None:
        """R reads `x + w > 0` and `!flag + x` as one logical variable, which nobody means."""
        loose = isinstance(node, ast.Compare | ast.BinOp) or function_of(node) == "!"
        if loose and not is_bracketed(node) and any(map(_is_sum, ast.walk(node))):
            raise InputError(
                f"formula: R would read {text_of(node)} as a single term. Put the condition "
                "inside I(...)."
            )

    def _combined(
        self, node: ast.expr, operator: ast.AST, left: ast.expr, right: ast.expr, sign: bool
    ) -> list[Term]:
        first, second = self.terms(left, False, sign), self.terms(right, False, sign)
        if not first or (not second and isinstance(operator, ast.MatMult | ast.In)):
            raise InputError(
                f"formula: in {text_of(node)}, one side has no variable, so R would drop both. "
                "Put arithmetic inside I(...)."
            )
        if isinstance(operator, ast.MatMult):
            return self._products(first, second)
        if isinstance(operator, ast.Mult):
            return first + second + self._products(first, second)
        if isinstance(operator, ast.Div):
            return first + self._products([_product(first)], second)
        return self._products([_product(second)], first)

    def _power(self, base: list[Term], exponent: ast.expr) -> list[Term]:
        power = exponent.value if isinstance(exponent, ast.Constant) else None
        if not isinstance(power, int) or power < 1:
            raise InputError(
                f"formula: the power of terms is a whole number from 1, not {text_of(exponent)}. "
                "Put arithmetic inside I(...)."
            )
        terms = base
        for _ in range(min(power, len(base)) - 1):
            terms = self._products(base, terms)
        return terms

    def _products(self, first: list[Term], second: list[Term]) -> list[Term]:
        self._work += len(first) * len(second)
        if self._work > MAX_EXPANSION:
            raise InputError("formula: it expands to too many terms.")
        distinct: dict[frozenset[Expression], Term] = {}
        for term in map(_product, itertools.product(first, second)):
            distinct.setdefault(frozenset(term), term)
        return list(distinct.values())

    def _variable(self, node: ast.expr) -> Expression:
        text = name_of(node) or text_of(node)
        if text not in self._variables:
            kind = VARIABLES.get(function_of(node) or "", Expression)
            self._variables[text] = kind(node, position=len(self._variables))
        return self._variables[text]

    def _group(self, node: ast.expr, left: ast.expr, right: ast.expr) -> Iterator[GroupTerm]:
        text = f"({text_of(node)})"
        given: dict[str, ast.expr] = {}
        if isinstance(right, ast.Call) and function_of(right) == "gr" and right.args:
            given = arguments_of(right, ("g", "cov", "cor", "id"))
            right = given["g"]
        if isinstance(left, ast.BinOp) and isinstance(left.op, ast.BitOr):
            given["id"], left = left.right, left.left
        tie, cov = (
            text_of(given[key]).strip("'`") if key in given else None for key in ("id", "cov")
        )
        apart = isinstance(node, ast.BoolOp)
        correlated = "cor" not in given or bool(constant_of(given["cor"]))
        effects, groupings = (expand(side, self._dot) for side in (left, right))
        if any(side.groups or side.offsets or side.specials for side in (effects, groupings)):
            raise InputError(f"formula: {text} cannot hold an offset, s(), mo() or such a term.")
        if not effects.fixed:
            raise InputError(f"formula: {text} has no effects.")
        if not any(groupings.fixed):
            raise InputError(f"formula: {text} names no grouping column.")
        if not all(variable.is_label for term in groupings.fixed for variable in term):
            raise InputError(f"formula: in {text}, groups must be columns, joined by : or /.")
        if cov and sum(map(len, groupings.fixed)) > 1:
            raise InputError(f"formula: in {text}, cov takes a grouping of one column.")
        terms = grouped(effects.fixed, groupings.fixed, apart and correlated)
        tie = tie if correlated and not apart else None
        return (replace(term, tie=tie, cov=cov, correlated=correlated) for term in terms)


def _summands(node: ast.expr) -> list[tuple[bool, ast.expr]]:
    """A sum's parts, each with whether it is added. A sum can be too long for recursion."""
    found = []
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
        found.append((isinstance(node.op, ast.Add), node.right))
        node = node.left
    if isinstance(node, ast.UnaryOp):
        return [(isinstance(node.op, ast.UAdd), node.operand), *reversed(found)]
    return [(True, node), *reversed(found)]


def _is_sum(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub)


def _product(terms: Iterable[Term]) -> Term:
    return tuple(dict.fromkeys(itertools.chain(*terms)))
