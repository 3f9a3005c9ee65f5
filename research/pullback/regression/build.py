"""A formula and a table as a `Regression` in standard units, and its draws in the user's units."""

import re
from collections.abc import Mapping

import numpy as np

from pullback.data.tables.table import Table
from pullback.errors import InputError, nearest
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
from pullback.regression.formulas.parse import Formula, parse
from pullback.regression.information import with_information
from pullback.regression.layout import Layout
from pullback.regression.model import Regression
from pullback.regression.predictor import WIDTH, Draws, PredictorBuilder, Shared
from pullback.regression.prior_choice import THRESHOLDS, PriorChoice, ranging
from pullback.regression.prior_text import rescaled
from pullback.regression.priors import Prior
from pullback.regression.response import Response, read_response, response_columns
from pullback.regression.units import Units, mean_units


class Problem:
    """`model` is ready to lower, `layout` describes it, and `notes` are for the user.

    The model has one observed site, with a term for each row of `design` and the response in the
    table's own units. Predictive draws, LOO and the checks of every family rest on that alone.
    """

    def __init__(
        self,
        text: str,
        table: Table,
        family: str,
        priors: Mapping[str, str] | None,
        link: str | None = None,
    ) -> None:
        formula = parse(text, table)
        left, state = formula.response, dict[str, dict]()
        kind, link = family_named(family, link, left)
        wanted = response_columns(left, kind)
        wanted += [c for terms in (formula.mean, *formula.others.values()) for c in terms.columns()]
        self.design = design = Design(table, wanted, state)
        choice = PriorChoice(priors, len(design))
        response = read_response(design, left, kind)
        self.notes = [*formula.notes, *design.notes(), *response.notes]

        means, others = _parameters(formula, kind, response)
        scalars = [parameter for parameter in others if parameter.name not in formula.others]
        shared = Shared(design, choice, self.notes, {parameter.name for parameter in scalars})
        offset = design.total(formula.mean.offsets)
        units, spread = mean_units(kind, link, response, offset, left.value.text)
        thresholds = None
        if kind.domain is RANKS:
            prior = choice.choose(["Intercept"], THRESHOLDS, Prior("student_t", (3, 0, WIDTH)))
            thresholds = prior, len(response.categories) - 1
        self._builders = {
            name: PredictorBuilder(
                shared, name, formula.others.get(name, formula.mean), link, units, bool(thresholds)
            )
            for name in means
        }
        self._scalars: dict[str, tuple[Prior, float]] = {}
        for parameter in others:
            self._add(shared, parameter, formula, spread if parameter.is_scale else 1.0)
        choice.check_all_used()

        predictors = {name: builder.model for name, builder in self._builders.items()}
        self.model = with_information(
            Regression(
                kind, response.values, predictors, self._scalars, response.observation, thresholds
            )
        )
        coefficients = (n for own in self._builders.values() for n in own.layout.coefficients)
        first = filter(choice.chosen.get, ["Intercept", *coefficients, *self._scalars])
        self.layout = Layout(
            formula.text,
            kind.name,
            link,
            len(design),
            len(table) - len(design),
            {name: builder.layout for name, builder in self._builders.items()},
            list(self._scalars),
            dict.fromkeys(first, "") | choice.chosen,
            state,
            response.categories,
            list(formula.dot),
            design.described(),
            given_priors=dict(priors or {}),
        )
        self._note_doubts(formula)

    @property
    def sites(self) -> list[str]:
        """The model's sites that `in_user_units` needs."""
        own = (self._builders[name].sites(model) for name, model in self.model.predictors.items())
        return [*self._scalars, *(site for sites in own for site in sites)]

    def in_user_units(self, draws: Draws) -> Draws:
        """The model's draws under the layout's names. It consumes `draws` to save memory."""
        named = {name: unit * draws.pop(name) for name, (_, unit) in self._scalars.items()}
        for builder in self._builders.values():
            named |= builder.in_user_units(draws)
        return {name: named[name] for name in dict.fromkeys([*self.layout.parameters, *named])}

    def in_user_terms(self, note: str) -> str:
        """A note of the sampler's, with the formula's terms in place of the model's sites."""
        terms = {k: v for own in self._builders.values() for k, v in own.terms_by_site().items()}
        # Each column of a grouping may be a site of its own, as z0.0 and z0.1 are.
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
        prior = shared.priors.choose([name], ranging(parameter.bounds), default)
        self._scalars[name] = rescaled(prior, 1 / unit), unit

    def _note_doubts(self, formula: Formula) -> None:
        for spline, rows in self.design.beyond_knots.items():
            self.notes.append(f"{rows.sum():,} rows lie outside the bounds given to {spline}.")
        domain, left = self.model.family.domain, formula.response
        if domain in (REALS, OUTCOMES) and (not left.se or left.with_sigma):
            self.notes += [
                f"Every row is its own level of {group.name}, so the data cannot tell its effects "
                "from the noise."
                for group in self.layout.predictors["mu"].groups
                if len(group.levels) == len(self.design)
            ]


def _parameters(
    formula: Formula, family: Family, response: Response
) -> tuple[list[str], list[Parameter]]:
    """The names of the means, and the other parameters. Any further formula must be for one."""
    means = ["mu"]
    if family.domain is CATEGORIES:
        means = [f"mu{category}" for category in response.categories[1:]]
    known_noise = formula.response.se and not formula.response.with_sigma
    others = [p for p in family.parameters if not (known_noise and p.is_scale)]
    allowed = [name for name in (*means, *(p.name for p in others)) if name != "mu"]
    for name in formula.others:
        if name not in allowed:
            advice = f" It can have one for {', '.join(allowed)}." if allowed else ""
            if known_noise and name == "sigma":
                advice = " Write se(..., sigma=TRUE) to have sigma."
            raise InputError(
                f"formula: a formula for {name} is not supported in this {family.name} model."
                f"{nearest(name, allowed) or advice}"
            )
    return means, others
