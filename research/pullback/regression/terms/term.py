"""What a kind of term declares. Each kind has a file here, and an entry in `table.py`.

A `Special` term is what the formula says. On a table's rows it has one or more `Part`s, which hold
its columns. A part joins the model as an `Effect`, which has its priors and parameters, and it
predicts from their draws. All that a term learns from the fitted rows goes in `design.learnt`,
which a fit stores.
"""

import ast
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pullback.errors import InputError
from pullback.regression.families.family import Family
from pullback.regression.formulas.design import Design
from pullback.regression.formulas.expression import Expression, Role, Terms
from pullback.regression.formulas.response_terms import ResponseTerms
from pullback.regression.prior_choice import PriorChoice

Draws = dict[str, np.ndarray]
OnRows = Callable[[slice], np.ndarray]
"""A linear predictor on some of a design's rows, as (rows, draws)."""

WIDTH = 2.5  # of the default priors, in units of the response


@dataclass
class Shared:
    """What the predictors of one model have in common. `taken` holds the parameters' names.

    `means` are the parameters that make the mean: `mu`, or one for each category or response.
    `nonlinear` are those within it.
    """

    design: Design
    priors: PriorChoice
    notes: list[str]
    taken: set[str]
    means: Sequence[str]
    nonlinear: Sequence[str]
    counts: Counter[str] = field(default_factory=Counter)

    def suffix(self, kind: str) -> str:
        """A number that tells the sites of one term from those of others of its kind."""
        self.counts[kind] += 1
        return str(self.counts[kind] - 1)


@dataclass(frozen=True)
class Scope:
    """The predictor that a term is added to: its `parameter`'s link is `origin + unit * eta`.

    `columns` has each coefficient's position in the site `beta`, and the scale of its column. If it
    `has_intercept`, that is the first, and its prior applies at the other columns' means. So do
    the priors of an ordinal model, which `has_thresholds` instead.
    """

    shared: Shared
    parameter: str
    unit: float
    origin: Any
    has_intercept: bool
    has_thresholds: bool = False
    columns: dict[str, tuple[int, float]] = field(default_factory=dict)

    @property
    def beta(self) -> str:
        """The site of the coefficients."""
        return "beta" + (self.prefix and f"_{self.parameter}")

    @property
    def prefix(self) -> str:
        """As in brms, names start with that of any parameter but `mu`, as `sigma_x` does."""
        return "" if self.parameter == "mu" else f"{self.parameter}_"

    def keys(self, *classes: str) -> list[str]:
        """The keys by which `priors` can name these classes, such as `sigma_sd` for `sd`.

        Each parameter of the mean also answers to the key that has no prefix.
        """
        is_mean = self.parameter in (*self.shared.means, *self.shared.nonlinear)
        prefixes = dict.fromkeys([self.prefix, ""] if is_mean else [self.prefix])
        return [prefix + name for name in classes for prefix in prefixes]


class Effect:
    """A part in the NumPyro model. Its `parameters` are its rows of the summary."""

    @property
    def parameters(self) -> list[str]:
        return []

    def add_to(self, eta: Any, sampled: dict[str, Any]) -> Any:
        """The linear predictor with this added. Effects share values through `sampled`."""
        raise NotImplementedError

    def in_user_units(self, draws: Draws) -> Draws:
        """The draws that a fit keeps. It takes its own sites out of `draws`, to save memory."""
        return {}

    def site_names(self) -> dict[str, str]:
        """What to call its sites in a note."""
        return {}

    def derived(self) -> list[str]:
        """Those of its draws that only follow from the others, and so get no warnings."""
        return []

    def doubts(self, draws: Draws) -> list[str]:
        """What the draws, in the user's units, say against the term as it was written."""
        return []


@dataclass(frozen=True)
class Estimates:
    """What a part predicts from: its `name` in the fit, its `parameters` and all the `draws`.

    `predictors` has the linear predictors of the parameters that come before its own.
    """

    name: str
    parameters: Sequence[str]
    draws: Mapping[str, np.ndarray]
    predictors: Mapping[str, OnRows]

    def pooled(self, name: str) -> np.ndarray:
        """(elements, draws)"""
        values = self.draws[name]
        return values.reshape(values.shape[0] * values.shape[1], -1).T


@dataclass(frozen=True, eq=False)
class Part:
    """A term, or one level's share of it, on a design's rows: `basis` times its weights.

    The columns in `free` join the plain ones, and get coefficients as those do.
    """

    name: str
    free: dict[str, np.ndarray]
    basis: np.ndarray

    def effect(self, scope: Scope) -> Effect:
        raise NotImplementedError

    def added_to(self, eta: OnRows, estimates: Estimates) -> OnRows:
        """The predicted `eta` with this part added."""
        weights = estimates.pooled(f"b({estimates.name})")
        return lambda rows: eta(rows) + self.basis[rows] @ weights

    def carried(self, noise: np.ndarray, estimates: Estimates) -> np.ndarray:
        """The noise of all the rows, once that of each has been carried to those that follow."""
        return noise


class Special:
    """A call in a formula, such as `s(x)`. `response` is None in another parameter's formula.

    `source` is the call, `text` what the fit calls it, and `variables` the predictors in it. One
    that is `serial` ties the rows' noise together, and is added after all the others. `ranked`
    names a column whose labels it puts in their order.
    """

    source: str
    text: str
    variables: tuple[Expression, ...] = ()
    serial = False
    ranked: str | None = None

    def __init__(self, call: ast.Call, response: ResponseTerms | None) -> None:
        raise NotImplementedError

    def error(self, cause: str) -> InputError:
        return InputError(f"formula: in {self.source}, {cause}.")

    def require(self, condition: object, cause: str) -> None:
        if not condition:
            raise self.error(cause)

    def check_family(self, family: Family, link: str) -> None:
        """Refuses a model that the term does not suit."""

    @property
    def columns(self) -> list[tuple[str, Role]]:
        return [column for variable in self.variables for column in variable.columns]

    def parts(self, design: Design) -> Sequence[Part]:
        raise NotImplementedError

    def notes(self, design: Design, alone: set[str]) -> list[str]:
        """Doubts about it in a predictor where the columns `alone` are terms or groups."""
        return []


class SpecialVariable(Expression):
    """A call that is a variable, and so enters products as `mo(x) * z` does, and a term as well."""

    def special(self, fixed: Terms) -> Special:
        """What it adds to a predictor that has these plain terms."""
        raise NotImplementedError
