"""The layouts of fits made in formats 1 and 2, and the first one's reading of a formula.

There formulaic expanded the terms, and expressions had Python's precedence. The stored draws
belong to that reading, so it must not change. It sees only formulas that it once accepted.
"""

import ast
import copy
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import formulaic
import numpy as np
import pandas as pd

from pullback.data.tables.table import DataTable
from pullback.regression.formulas.coding import Variable
from pullback.regression.formulas.design import Design
from pullback.regression.formulas.expression import Expression, Role, Terms, _label, _Node
from pullback.regression.formulas.functions import LOGICAL
from pullback.regression.formulas.response_terms import ResponseTerms
from pullback.regression.layout import Layout
from pullback.regression.parse import Formula
from pullback.regression.terms.expansion import Predictor
from pullback.regression.terms.groups import GroupTerm, grouped

_QUOTED = re.compile(r"""`[^`]*`|"[^"]*"|'[^']*'""")


@dataclass(frozen=True)
class OldLayout(Layout):
    """It stays one when it is saved again, since only the table can complete it."""

    made_in_format: int = 2

    def design(self, table: DataTable, columns: Iterable[tuple[str, Role]]) -> Design:
        return super().design(_with_binary_floats(table), columns)


class Format1Layout(OldLayout):
    def parsed(self) -> Formula:
        return Formula(self.formula, _response(self.formula), _predictor(self.formula), {})

    def design(self, table: DataTable, columns: Iterable[tuple[str, Role]]) -> Design:
        return _Design(_with_binary_floats(table), columns, copy.deepcopy(self.state))


OLD_LAYOUTS = {1: Format1Layout, 2: OldLayout}


def _with_binary_floats(table: DataTable) -> DataTable:
    """A float32 was taken at its binary value, in labels too."""
    table = copy.copy(table)
    table.reads_decimals = False
    return table


class _Design(Design):
    """Factors were coded by formulaic's rule, and a row with no label got zeros."""

    def _unlabelled(self, values: pd.Categorical) -> np.ndarray:
        return np.zeros(len(values), bool)

    def _factor(self, factor: Expression, values: pd.Categorical) -> Variable:
        return replace(super()._factor(factor, values), is_factor=False)


class _Expression(Expression):
    """A variable was named as it was typed, and a condition was never unknown."""

    def __init__(self, tree: ast.expr, text: str) -> None:
        super().__init__(tree)
        self.text = text

    def _operator(self, operator: type, operands: list[ast.expr]) -> _Node:
        if operator in LOGICAL:
            return self._apply(LOGICAL[operator], operands)
        return super()._operator(operator, operands)

    def _number(self, node: ast.expr) -> _Node:
        if isinstance(node, ast.Name):  # TRUE and FALSE too
            return self._column(node.id.strip("`"), "numeric")
        return super()._number(node)

    def _spellings(self, choices: list[Any]) -> list[str]:
        return list(map(_label, choices))


def _predictor(text: str) -> Predictor:
    fixed, offsets = [], []
    groups: dict[object, GroupTerm] = {}
    for summand in _split(_split(_source(text), "~")[1], r"(?=[+-])"):
        body = summand.removeprefix("+").strip()
        while re.fullmatch(r"\(_*\)", _outline(body)):
            body = body[1:-1].strip()
        if called := re.fullmatch(r"offset\s*\((_*)\)", _outline(body)):
            offsets.append(_expression(body[slice(*called.span(1))]))
        elif "|" in _outline(body) and "|" not in _outline(summand):
            effects, groupings = map(_terms, _split(body, r"\|\|?"))
            terms = grouped(effects, groupings, "||" in _outline(body))
            groups |= {term.identity: term for term in terms}
        else:
            fixed.append(summand)
    return Predictor(_terms(" ".join(fixed) or "1"), tuple(offsets), tuple(groups.values()))


def _response(text: str) -> ResponseTerms:
    left = _split(_source(text), "~")[0]
    if called := re.fullmatch(r"cbind\s*\((_*)\)", _outline(left)):
        successes, failures = map(_expression, _split(left[slice(*called.span(1))], ","))
        return ResponseTerms(successes, failures)
    return ResponseTerms(_expression(left.strip("`"), bool(re.fullmatch(r"`[^`]*`|[\w.]+", left))))


def _source(text: str) -> str:
    return re.sub(rf"({_QUOTED.pattern})|\^", lambda m: m[1] or "**", re.sub(r"\s", " ", text))


def _terms(text: str) -> Terms:
    return tuple(
        tuple(
            _expression(factor.expr, factor.eval_method.value == "lookup")
            for factor in term.factors
            if factor.expr != "1"
        )
        for term in formulaic.SimpleFormula(formulaic.Formula(text))
    )


def _expression(text: str, is_column: bool = False) -> Expression:
    if is_column:
        return _Expression(ast.Name(text), text)
    quoted = {f"_quoted_{k}_": name for k, name in enumerate(re.findall(r"`[^`]*`", text))}
    aliases = iter(quoted)
    source = re.sub(r"`[^`]*`", lambda _: next(aliases), text).strip()

    class Names(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.Name:
            return ast.Name(quoted.get(node.id, node.id))

        def visit_Attribute(self, node: ast.Attribute) -> ast.Name:
            # A number after contr.treatment named the reference level, as Treatment's does.
            return ast.Name(ast.unparse(node).replace("contr.treatment", "Treatment"))

    return _Expression(Names().visit(ast.parse(source, mode="eval").body), text)


def _outline(text: str) -> str:
    """`text` with whatever stands inside quotes or brackets blanked, at the same length."""
    outline, depth = [], 0
    for character in _QUOTED.sub(lambda match: "_" * len(match[0]), text):
        depth -= character in ")]}"
        outline.append(character if depth == 0 else "_")
        depth += character in "([{"
    return "".join(outline)


def _split(text: str, separator: str) -> list[str]:
    """Split at the matches of a pattern that stand outside quotes and brackets."""
    cuts = [0, *(i for m in re.finditer(separator, _outline(text)) for i in m.span()), len(text)]
    return [text[start:end].strip() for start, end in zip(cuts[::2], cuts[1::2], strict=True)]
