"""A formula in the language of R, lme4 and brms, as a response and linear predictors."""

import ast
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from pullback.data.tables.table import DataTable
from pullback.errors import InputError
from pullback.regression.formulas.functions import constant_of
from pullback.regression.formulas.response_terms import ResponseTerms
from pullback.regression.formulas.syntax import (
    mark_builtins,
    name_of,
    names_in,
    read_formulas,
    text_of,
)
from pullback.regression.terms.expansion import Predictor, expand
from pullback.regression.terms.nonlinear import NonLinear

MAX_LENGTH = 20_000
BUILTINS = ("Intercept", "pi")  # As in R, a column of that name comes first.


@dataclass(frozen=True)
class Formula:
    """A parsed formula: the response, the mean's terms, and the `others` by parameter.

    `dot` lists the columns that `.` stood for, and `builtins` the words that were no columns. With
    `rescor`, several responses have correlated noise.
    """

    text: str
    response: ResponseTerms
    mean: Predictor
    others: dict[str, Predictor]
    dot: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    builtins: tuple[str, ...] = ()
    nonlinear: NonLinear | None = None
    rescor: bool = False

    @property
    def inner(self) -> list[str]:
        """The parameters of a non-linear mean."""
        return self.nonlinear.parameters if self.nonlinear else []

    def predictor(self, parameter: str) -> Predictor:
        """A parameter's terms. The means of a categorical response share the first formula."""
        return self.others.get(parameter, self.mean)


def parse(
    text: str, scope: DataTable | Sequence[str] = (), builtins: Sequence[str] = ()
) -> Formula:
    """Read a formula's text, or raise an `InputError` that names what is wrong with it.

    `scope` gives `.` its meaning: the table to be fitted, or the `dot` of an earlier reading,
    which has its `builtins` too.
    """
    if not isinstance(text, str):
        raise InputError(
            f"A formula is text such as 'y ~ x + (1 | g)', not a {type(text).__name__}."
        )
    if len(text) > MAX_LENGTH:
        raise InputError(f"formula: it is longer than {MAX_LENGTH:,} characters.")
    try:
        formulas, given = read_formulas(text)
        left, right = formulas[0]
        sides = [(name, terms) for names, terms in formulas[1:] for name in _summed(names)]
        names, rights = [name for name, _ in sides], [right, *(terms for _, terms in sides)]
        if isinstance(scope, DataTable):
            builtins = [word for word in BUILTINS if word not in (*scope.columns, *names)]
        builtins = mark_builtins([left, *rights], builtins)
        response = ResponseTerms.of(left)
        options = _options(given, bool(response.joint))
        dot = (
            _other_columns(scope, response, rights)
            if isinstance(scope, DataTable)
            else tuple(scope)
        )
        rest, curve = [expand(terms, dot) for terms in rights[1:]], None
        if options.get("nl"):
            curve = NonLinear(right, names)
            mean = Predictor((), specials=(curve,))
            for k in map(names.index, curve.parameters):
                rest[k] = dataclasses.replace(rest[k], centred=False)
        else:
            for name in set(names_in(right)).intersection(names):
                if isinstance(scope, DataTable) and name not in scope:
                    raise InputError(f"formula: to make {name} a parameter, add ; nl = TRUE.")
            mean = expand(right, dot, None if response.joint else response)
    except RecursionError:
        raise InputError("formula: it chains too many operators.") from None
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"formula: {repeated[0]} has two formulas.")

    notes = [f"The dot stands for {', '.join(dot)}."] if dot else []
    if isinstance(scope, DataTable):  # A stored fit keeps the reading that it had.
        _refuse_slips(scope, response, [mean, *rest], bool(dot))
    fixed_columns = {name for name, _ in mean.columns(groups=False)}.intersection(dot)
    notes += [
        f"As in R, the dot makes {name} a predictor as well as a group. To avoid that, subtract it."
        for name in dict.fromkeys(name for term in mean.groups for name in term.columns)
        if name in fixed_columns
    ]
    own = [[] if response.failures else [v.text] for v in response.joint or [response.value]]
    repeats = [term for term in mean.fixed if term and [v.text for v in term] in own]
    notes += [f"Left out the term {term[0].text}: it is the response." for term in repeats]
    fixed = tuple(term for term in mean.fixed if term not in repeats)
    mean, others = dataclasses.replace(mean, fixed=fixed), dict(zip(names, rest, strict=True))
    rescor = options.get("rescor", bool(response.joint))
    return Formula(text, response, mean, others, dot, tuple(notes), tuple(builtins), curve, rescor)


def _refuse_slips(
    table: DataTable, response: ResponseTerms, predictors: Sequence[Predictor], has_dot: bool
) -> None:
    """What could be fitted, but not as it was meant."""
    for predictor in predictors:
        for name in predictor.removed if has_dot else ():
            table.find(name)  # A misspelling would leave the column in the model.
        for call in predictor.clashes:
            raise InputError(
                f"formula: {call} repeats another term. It can have one ar(), and a second smooth "
                "of x needs a name of its own, as in gp(I(x))."
            )
    ties = {(g.tie, g.columns) for own in predictors for g in own.groups if g.tie}
    if len({(tie, frozenset(columns)) for tie, columns in ties}) < len(ties):
        raise InputError("formula: tied grouping terms must have the same order of columns.")
    read = dict(response.columns() + [column for own in predictors for column in own.columns()])
    for word in {"T", "F"}.intersection(read).difference(table.columns):
        raise InputError(
            f"formula: {table.name} has no column {word!r}. Write TRUE or FALSE in full, and a "
            "column t or f in lower case."
        )


def _options(given: dict[str, ast.expr], joint: bool) -> dict[str, bool]:
    for name, value in given.items():
        if name not in ("nl", "rescor"):
            raise InputError(f'formula: to fix {name}, give it a prior like "constant(1)".')
        if joint != (name == "rescor"):
            raise InputError(
                f"formula: {name} {'does not apply to' if joint else 'needs'} mvbind()."
            )
        if not isinstance(constant_of(value), bool):
            raise InputError(f"formula: {name} is TRUE or FALSE, not {text_of(value)}.")
    return {name: constant_of(value) for name, value in given.items()}


def _summed(node: ast.expr) -> list[str]:
    """The parameters on the left of `a + b ~ terms`."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return _summed(node.left) + _summed(node.right)
    return [name_of(node) or text_of(node)]


def _other_columns(
    table: DataTable, response: ResponseTerms, rights: Sequence[ast.expr]
) -> tuple[str, ...]:
    """The named columns that the response does not use, spelt as the formula spells them."""
    names = [name for right in rights for name in names_in(right)]
    if "." not in names:
        return ()
    spellings = {table.find(name): name for name in names if name != "." and name in table}
    used = {table.find(name) for name, _ in response.columns() + response.columns(["cens_upper"])}
    return tuple(spellings.get(name, name) for name in table.columns if name and name not in used)
