"""A formula in the language of R, lme4 and brms, as a response and linear predictors."""

import ast
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from pullback.data.tables.table import DataTable
from pullback.errors import InputError
from pullback.regression.formulas.response_terms import ResponseTerms
from pullback.regression.formulas.syntax import name_of, names_in, read_formulas, text_of
from pullback.regression.terms.expansion import Predictor, expand

MAX_LENGTH = 20_000


@dataclass(frozen=True)
class Formula:
    """A parsed formula: the response, the mean's terms, and the `others` by parameter.

    `dot` lists the columns that `.` stood for.
    """

    text: str
    response: ResponseTerms
    mean: Predictor
    others: dict[str, Predictor]
    dot: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def predictor(self, parameter: str) -> Predictor:
        """A parameter's terms. The means of a categorical response share the first formula."""
        return self.others.get(parameter, self.mean)


def parse(text: str, scope: DataTable | Sequence[str] = ()) -> Formula:
    """Read a formula's text, or raise an `InputError` that names what is wrong with it.

    `scope` gives `.` its meaning: the table to be fitted, or the `dot` of an earlier reading.
    """
    if not isinstance(text, str):
        raise InputError(
            f"A formula is text such as 'y ~ x + (1 | g)', not a {type(text).__name__}."
        )
    if len(text) > MAX_LENGTH:
        raise InputError(f"formula: it is longer than {MAX_LENGTH:,} characters.")
    try:
        lefts, rights = zip(*read_formulas(text), strict=True)
        response = ResponseTerms.of(lefts[0])
        dot = (
            _other_columns(scope, response, rights)
            if isinstance(scope, DataTable)
            else tuple(scope)
        )
        mean, rest = expand(rights[0], dot, response), [expand(r, dot) for r in rights[1:]]
        names = [name_of(left) or text_of(left) for left in lefts[1:]]
    except RecursionError:
        raise InputError("formula: it chains too many operators.") from None
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"formula: {repeated[0]} has two formulas.")

    notes = [f"The dot stands for {', '.join(dot)}."] if dot else []
    if dot and isinstance(scope, DataTable):
        for name in (name for predictor in (mean, *rest) for name in predictor.removed):
            scope.find(name)  # A misspelling would leave the column in the model.
    fixed_columns = {name for name, _ in mean.columns(groups=False)}.intersection(dot)
    notes += [
        f"As in R, the dot makes {name} a predictor as well as a group. To avoid that, subtract it."
        for name in dict.fromkeys(name for term in mean.groups for name in term.columns)
        if name in fixed_columns
    ]
    own = None if response.failures else [response.value.text]
    fixed = tuple(term for term in mean.fixed if [variable.text for variable in term] != own)
    if fixed != mean.fixed:
        notes.append(f"Left out the term {response.value.text}: it is the response.")
    mean, others = dataclasses.replace(mean, fixed=fixed), dict(zip(names, rest, strict=True))
    return Formula(text, response, mean, others, dot, tuple(notes))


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
