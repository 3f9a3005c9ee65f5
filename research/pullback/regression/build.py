"""A formula and a table as a `Regression` in standard units, and its draws in the user's units."""

import ast
import functools
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from pullback.bayes.model.density import Density, lower
from pullback.data.tables.table import DataTable
from pullback.errors import InputError, nearest
from pullback.native.precision import in_precision
from pullback.regression.families.family import (
    CATEGORIES,
    OUTCOMES,
    RANKS,
    REALS,
    Family,
    Parameter,
)
from pullback.regression.families.links import LINKS
from pullback.regression.family_choice import family_named
from pullback.regression.formulas.design import Design
from pullback.regression.formulas.functions import AVERAGES
from pullback.regression.formulas.syntax import function_of, read_formulas
from pullback.regression.layout import Layout
from pullback.regression.least_squares import refuse_far_groups, rough_units, start_at
from pullback.regression.model import Regression
from pullback.regression.parse import Formula, parse
from pullback.regression.predictor import PredictorBuilder
from pullback.regression.prior_choice import (
    CORRELATION,
    THRESHOLDS,
    PriorChoice,
    ranging,
    with_class_b,
)
from pullback.regression.prior_text import rescaled
from pullback.regression.priors import LKJ, Prior
from pullback.regression.reported import ResidualCorrelation, Scalar
from pullback.regression.response import (
    ResponseData,
    read_response,
    response_columns,
    without_weightless,
)
from pullback.regression.scaling import Units, mean_units, parameters_of
from pullback.regression.terms.groups import CONCENTRATION, Grouping, tied
from pullback.regression.terms.known_covariance import learn_covariances
from pullback.regression.terms.term import WIDTH, Draws, Effect, Shared

WEIGHED = "rows of weight 0 are left out"  # a mark in the design's state
CHECKSUM_ROUNDING = 1e-11  # of a column's norm: a trip through a CSV file may change the last digit


class Specification:
    """A formula on a table: its NumPyro `model`, the `layout` that describes it, and `notes`.

    The model has one observed site, with a term for each row of `design` and the response in the
    table's own units. Predictive draws, LOO and the checks of every family rest on that alone.
    """

    def __init__(
        self,
        text: str,
        table: DataTable,
        family: str,
        priors: Mapping[str, str] | None,
        link: str | None = None,
        stored: Layout | None = None,
        widths: Mapping[str, float] | None = None,
        data2: Mapping[str, Any] | None = None,
    ) -> None:
        formula = stored.parsed() if stored else parse(text, table)
        left = formula.response
        kind, link = family_named(family, link, left, bool(formula.inner))
        for special in formula.mean.specials:
            special.check_family(kind, link)
        wanted = response_columns(left, kind)
        every = formula.mean, *formula.others.values()
        wanted += [column for terms in every for column in terms.columns()]
        weighed = not stored or WEIGHED in stored.state["factors"]  # Earlier formats kept them.
        if left.weights and weighed:
            table = without_weightless(table, left.weights)
        self.design = design = stored.design(table, wanted) if stored else Design(table, wanted, {})
        if left.weights and weighed:
            design.learnt(WEIGHED)
        learn_covariances(design, {g.cov for terms in every for g in terms.groups if g.cov}, data2)
        self._data2, self._stored, inner = data2, stored, formula.inner
        widths = stored.prior_widths if stored else widths or {}
        given = with_class_b(priors, [*dict(wanted), *inner])
        choice = PriorChoice(given, len(design), widths, bool(stored))
        response = read_response(design, left, kind)
        uses = [name for name, _ in wanted]
        ranked = [s.ranked for s in formula.mean.specials if s.ranked and uses.count(s.ranked) == 1]
        self.notes = [*formula.notes, *design.notes(ranked), *response.notes]

        means, others = _parameters(formula, kind, response)
        scalars = [parameter for parameter in others if parameter.name not in formula.others]
        shared = Shared(design, choice, self.notes, {own.name for own in scalars}, means, inner)
        units, spreads = _units(design, formula, kind, link, response, means, widths is None)
        thresholds, cuts = None, len(response.categories) - 1 if kind.domain is RANKS else 0
        if cuts:
            prior = choice.choose(["Intercept"], THRESHOLDS, Prior("student_t", (3, 0, WIDTH)))
            thresholds = prior, cuts
        rough = rough_units(formula, shared, response, kind, link)
        refuse_far_groups(formula, shared, rough)
        self._builders: dict[str, PredictorBuilder] = {}
        for name, unit in (rough | units).items():
            terms, own_link = formula.predictor(name), "identity" if name in inner else link
            self._builders[name] = PredictorBuilder(shared, name, terms, own_link, unit, cuts)
        self._scalars: dict[str, tuple[Prior, float]] = {}
        for parameter in others:
            self._add(shared, parameter, formula, spreads.get(parameter.name, 1.0))
        rescor = None
        if formula.rescor:
            prior = choice.choose(["rescor"], CORRELATION, Prior(LKJ, (CONCENTRATION,)))
            rescor = ResidualCorrelation(kind.responses, prior.arguments[0])
        joined = tied([g for own in self._builders.values() for g in own.model.groupings], choice)
        for builder in self._builders.values():
            builder.regroup(joined)
        choice.check_all_used()

        predictors = {name: builder.model for name, builder in self._builders.items()}
        y, seen = response.values, response.observation
        self.model = Regression(kind, y, predictors, self._scalars, seen, thresholds, rescor)
        self.reported: list[Effect] = [Scalar(n, unit) for n, (_, unit) in self._scalars.items()]
        self.reported += [rescor] if rescor else []
        for builder in self._builders.values():
            self.reported += builder.reported
            self.reported += [own for own in builder.model.groupings if not own.group.first]
        self.start = start_at(self.model, rough)
        """The values of some sites from which to sample."""
        self._columns = design.numbers()
        if (censored := seen.censored) is not None:
            self._columns["cens()"] = np.where(np.isfinite(censored), censored, 0).ravel()
        coefficients = (n for own in self._builders.values() for n in own.layout.coefficients)
        first = filter(choice.chosen.get, ["Intercept", *coefficients, *self._scalars])
        self.layout = Layout(
            formula.text,
            kind.name,
            link,
            len(design),
            len(table) - len(design),
            {name: builder.layout for name, builder in self._builders.items()},
            [*self._scalars, *(rescor.parameters if rescor else ())],
            dict.fromkeys(first, "") | choice.chosen,
            design.state,
            response.categories,
            list(formula.dot),
            design.described(),
            dict(priors or {}),
            {name: _checksum(values) for name, values in self._columns.items()},
            None if widths is None else choice.widths,
            list(formula.builtins),
            list(kind.responses),
        )
        self._note_doubts(formula)

    @classmethod
    def of_fit(cls, layout: Layout, table: DataTable, priors: Mapping[str, str] | None) -> Self:
        """The specification of a stored fit. A table other than the fitted one is refused."""
        try:
            spec = cls(layout.formula, table, layout.family, priors, layout.link, layout)
        except InputError as error:
            raise other_data(table, str(error)) from None
        own = spec.layout
        if own.rows != layout.rows:
            raise other_data(table, f"It used {layout.rows:,} rows, and these are {own.rows:,}.")
        for name, stored in layout.checksums.items():
            tolerance = CHECKSUM_ROUNDING * np.linalg.norm(spec._columns.get(name, 0))
            if not np.allclose(own.checksums.get(name, np.nan), stored, 0, tolerance):
                raise other_data(table, f"The values of {name} differ, or their order does.")
        if (own.parameters, own.groups) != (layout.parameters, layout.groups):
            raise other_data(table, "The levels of a factor or group differ, or their order does.")
        return spec

    def widened(self, factors: Mapping[str, float]) -> Self:
        """The same model, with these parameters' default priors so many times as wide."""
        own, widths = self.layout, self.layout.prior_widths or {}
        widths = widths | {name: widths.get(name, 1) * by for name, by in factors.items()}
        model = own.formula, self.design.table, own.family, own.given_priors, own.link
        stored = replace(self._stored, prior_widths=widths) if self._stored else None
        return type(self)(*model, stored, widths, self._data2)

    @functools.cached_property
    def density(self) -> Density:
        """The lowered model. It is float64 throughout, whatever the caller's JAX is set to."""
        with in_precision():
            return lower(self.model)

    def in_user_units(self, draws: Draws) -> Draws:
        """The model's draws under the layout's names. It consumes `draws` to save memory."""
        named: Draws = {}
        for term in self.reported:
            named |= term.in_user_units(draws)
        return {name: named[name] for name in dict.fromkeys([*self.layout.parameters, *named])}

    def without_effects(self, draws: Draws) -> Draws:
        """The model's draws less the groups' effects, which are many, and are reported anyway."""
        effects = {term.site for term in self.reported if isinstance(term, Grouping)}
        return {name: values for name, values in draws.items() if name not in effects}

    def with_effects(self, draws: Draws, reported: Draws) -> Draws:
        """The inverse of `without_effects`, given the draws in the user's units."""
        terms = (t for t in self.reported if isinstance(t, Grouping) and t.site not in draws)
        return draws | {term.site: term.standardised(reported, draws) for term in terms}

    @property
    def effects(self) -> list[Effect]:
        return [effect for own in self.model.predictors.values() for effect in own.effects]

    def doubts(self, draws: Draws) -> list[str]:
        """What the draws, in the user's units, say against terms of the formula."""
        return [doubt for effect in self.effects for doubt in effect.doubts(draws)]

    def in_user_terms(self, note: str) -> str:
        """A note of the sampler's, with the formula's terms in place of the model's sites."""
        terms = {site: name for term in self.reported for site, name in term.site_names().items()}
        # A vector with several forms of prior is several sites, such as beta.0 and beta.2.
        sites = rf"\b({'|'.join(map(re.escape, terms))})(\.\d+(, \1\.\d+)*)?\b"
        return re.sub(sites, lambda found: terms[found[1]], note)

    def _add(self, shared: Shared, parameter: Parameter, formula: Formula, unit: float) -> None:
        name, link = parameter.name, parameter.link
        if terms := formula.others.get(name):
            typical = LINKS[link].apply(unit * parameter.typical)
            units = Units(float(typical - np.mean(self.design.total(terms.offsets))))
            self._builders[name] = PredictorBuilder(shared, name, terms, link, units)
            return
        default = rescaled(parameter.prior, unit)
        keys = [name, "sigma"] if formula.response.joint else [name]
        prior = shared.priors.choose(keys, ranging(parameter.bounds), default)
        self._scalars[name] = rescaled(prior, 1 / unit), unit

    def _note_doubts(self, formula: Formula) -> None:
        for spline, rows in self.design.beyond_knots.items():
            self.notes.append(f"{rows.sum():,} rows lie outside the bounds given to {spline}.")
        domain, left = self.model.family.domain, formula.response
        weights, rights = self.model.observation.weights, read_formulas(formula.text)[0]
        called = {function_of(node) for _, right in rights for node in ast.walk(right)}
        used = [name for name in AVERAGES if name in called]
        if used and weights is not None and np.ptp(weights):
            self.notes.append(
                f"As in R, {used[0]}() counts each row of the table once, whatever its weight."
            )
        if domain in (REALS, OUTCOMES) and (not left.se or left.with_sigma):
            self.notes += [
                f"Every row is its own level of {own.group.name}, so the data cannot tell its "
                "effects from the noise."
                for own in self.model.predictors["mu"].groupings
                if own.levels == len(self.design) and not own.term.cov
            ]


def other_data(table: DataTable, cause: str) -> InputError:
    """The error for a table that is not the one that a stored fit was made on."""
    return InputError(f"The fit was made on other data than {table.name}. {cause}")


def _checksum(values: np.ndarray) -> list[float]:
    """Two weighted sums. Unlike a hash, they hardly move when the last digit of a value does."""
    angles = np.arange(len(values), dtype=float) ** 2
    return [float(np.sum(values * wave(angles))) for wave in (np.cos, np.sin)]


def _units(
    design: Design,
    formula: Formula,
    family: Family,
    link: str,
    response: ResponseData,
    means: list[str],
    bare: bool,
) -> tuple[dict[str, Units], dict[str, float]]:
    """The units of each mean's predictor, and of each parameter that is a scale."""
    units, spreads = {}, {}
    if not family.responses:
        offset, text = design.total(formula.mean.offsets), formula.response.value.text
        shared, spread = mean_units(family, link, response, offset, text, bare)
        spreads = {own.name: spread for own in family.parameters if own.is_scale}
        return dict.fromkeys(means, shared), spreads
    for name, sigma, y in zip(means, family.parameters, response.values.T, strict=True):
        offset, own = design.total(formula.predictor(name).offsets), replace(response, values=y)
        units[name], spreads[sigma.name] = mean_units(family, link, own, offset, name, bare)
    return units, spreads


def _parameters(
    formula: Formula, family: Family, response: ResponseData
) -> tuple[list[str], list[Parameter]]:
    """The names of the means, and the other parameters. Any further formula must be for one."""
    means = list(family.responses or ["mu"])
    if family.domain is CATEGORIES:
        means = [f"mu{category}" for category in response.categories[1:]]
    known_noise = formula.response.se and not formula.response.with_sigma
    others = [p for p in parameters_of(family, response) if not (known_noise and p.is_scale)]
    allowed = [name for name in (*means, *(p.name for p in others)) if name != "mu"]
    for name in formula.others:
        if name not in (*allowed, *formula.inner):
            advice = f" It can have one for {', '.join(allowed)}." if allowed else ""
            if known_noise and name == "sigma":
                advice = " Write se(..., sigma=TRUE) to have sigma."
            raise InputError(
                f"formula: a formula for {name} is not supported in this {family.name} model."
                f"{nearest(name, allowed) or advice}"
            )
    return means, others
