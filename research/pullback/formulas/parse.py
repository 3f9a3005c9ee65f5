"""A formula in the language of R and lme4, as a response and a linear predictor."""

import ast
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from pullback.data.tables.table import Table
from pullback.errors import InputError
from pullback.formulas.expression import Expression
from pullback.formulas.syntax import function_of, names_in, read_formula
from pullback.formulas.terms import Predictor, expand

MAX_LENGTH = 20_000

# What brms writes after a bar on the left-hand side.
_RESPONSE_TERMS = frozenset(
    {"cat", "cens", "dec", "index", "mi", "rate", "se", "subset", "thres", "trials", "trunc"}
    | {"vint", "vreal", "weights"}
)


@dataclass(frozen=True)
class Formula:
    """`dot` lists the columns that `.` stood for, and `notes` are for the user."""

    text: str
    response: tuple[Expression, ...]  # two for cbind(successes, failures)
    mean: Predictor
    dot: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def parse(text: str, scope: Table | Sequence[str] = ()) -> Formula:
    """`scope` gives `.` its meaning: the table to be fitted, or the `dot` of an earlier reading."""
    if not isinstance(text, str):
        raise InputError(
            f"A formula is text such as 'y ~ x + (1 | g)', not a {type(text).__name__}."
        )
    if len(text) > MAX_LENGTH:
        raise InputError(f"formula: it is longer than {MAX_LENGTH:,} characters.")
    try:
        left, right = read_formula(text)
        response = _response(left)
        dot = _other_columns(scope, response, right) if isinstance(scope, Table) else tuple(scope)
        mean = expand(right, dot)
    except RecursionError:
        raise InputError("formula: it chains too many operators.") from None

    notes = [f"The dot stands for {', '.join(dot)}."] if dot else []
    if dot and isinstance(scope, Table):
        for name in mean.removed:
            scope.find(name)  # A misspelling would leave the column in the model.
    fixed_columns = {name for name, _ in mean.columns(groups=False)}.intersection(dot)
    notes += [
        f"As in R, the dot makes {name} a predictor as well as a group. To avoid that, subtract it."
        for name in dict.fromkeys(name for term in mean.groups for name in term.columns)
        if name in fixed_columns
    ]
    own = [response[0].text] if len(response) == 1 else None
    fixed = tuple(term for term in mean.fixed if [variable.text for variable in term] != own)
    if fixed != mean.fixed:
        notes.append(f"Left out the term {response[0].text}: it is the response.")
    return Formula(text, response, dataclasses.replace(mean, fixed=fixed), dot, tuple(notes))


def _response(node: ast.expr) -> tuple[Expression, ...]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):
        for name in map(function_of, ast.walk(node.right)):
            if name in _RESPONSE_TERMS:
                advice = " Write cbind(successes, failures)." if name == "trials" else ""
                raise InputError(f"formula: the response term {name}() is not supported.{advice}")
    if isinstance(node, ast.Call) and function_of(node) == "cbind":
        if len(node.args) != 2 or node.keywords:
            raise InputError("formula: write cbind(successes, failures).")
        return tuple(map(Expression, node.args))
    return (Expression(node),)


def _other_columns(
    table: Table, response: tuple[Expression, ...], right: ast.expr
) -> tuple[str, ...]:
    """The named columns that the response does not use, spelt as the formula spells them."""
    names = list(names_in(right))
    if "." not in names:
        return ()
    spellings = {table.find(name): name for name in names if name != "." and name in table}
    used = {table.find(name) for part in response for name, _ in part.columns}
    return tuple(spellings.get(name, name) for name in table.columns if name and name not in used)
