"""One parameter's terms as a linear predictor in standard units, with its priors and its names."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from pullback.errors import InputError
from pullback.regression.formulas.design import Design
from pullback.regression.layout import PredictorLayout, threshold_names
from pullback.regression.model import LinearPredictor
from pullback.regression.prior_choice import COEFFICIENT, INTERCEPT
from pullback.regression.prior_text import rescaled
from pullback.regression.priors import Prior
from pullback.regression.reported import Coefficients
from pullback.regression.scaling import Scaling, Units, find_aliases, independent_columns, leverage
from pullback.regression.terms.expansion import Predictor
from pullback.regression.terms.groups import Grouping, grouping
from pullback.regression.terms.term import WIDTH, Effect, Part, Scope, Shared


@dataclass(frozen=True)
class FixedColumns:
    """A predictor's unpenalised columns, with the name and term of each, and its other parts."""

    names: list[str]
    terms: list[str]
    matrix: np.ndarray
    parts: list[Part]

    @classmethod
    def of(cls, design: Design, predictor: Predictor) -> "FixedColumns":
        names, matrix, owners = design.coded(predictor.fixed)
        terms = [":".join(v.text for v in predictor.fixed[k]) or "Intercept" for k in owners]
        found, columns = [], [matrix]
        for term in predictor.specials:
            for part in term.parts(design):
                found.append(part)
                names += part.free
                terms += [term.text] * len(part.free)
                columns += part.free.values()
        return cls(names, terms, np.column_stack(columns) if found else matrix, found)


class PredictorBuilder:
    """Makes one parameter's linear predictor, `model`, and its description, `layout`.

    `reported` turns the sites of its terms, other than groupings, into the user's parameters.
    An ordinal response has a number of `thresholds`, which stand in for the intercept.
    """

    def __init__(
        self,
        shared: Shared,
        parameter: str,
        terms: Predictor,
        link: str,
        units: Units,
        thresholds: int = 0,
    ) -> None:
        self._shared, self._design, self._priors = shared, shared.design, shared.priors
        self._intercept = () in terms.fixed and terms.centred
        if thresholds and not self._intercept:
            raise InputError("formula: an ordinal model's thresholds are its intercept. Keep it.")
        self._origin, self._unit = units.centre if self._intercept else 0.0, units.unit
        offset = self._design.total(terms.offsets) if terms.offsets else 0.0
        origin, has_intercept = offset + self._origin, self._intercept and not thresholds
        scope = Scope(shared, parameter, self._unit, origin, has_intercept, thresholds > 0)
        self._prefix, self._keys, self._parameter = scope.prefix, scope.keys, parameter

        fixed = FixedColumns.of(self._design, terms)
        scaling, kept, shares = self._independent(fixed)
        first = 1 if thresholds else 0
        names = {self._name(fixed.names[k]): k for k in kept[first:]}
        # With no intercept, the coefficients must reach the response's level as well.
        reach = WIDTH * np.hypot(self._unit, units.centre - self._origin)
        wider = leverage(fixed.matrix[:, kept], self._intercept)
        each = np.column_stack([scaling.scale, reach / (scaling.scale * shares), wider])[first:]
        priors = [
            self._coefficient_prior(name, fixed.terms[k], k == 0, *own)
            for (name, k), own in zip(names.items(), each.tolist(), strict=True)
        ]
        suffix, cuts = self._prefix and f"_{parameter}", threshold_names(thresholds)
        scope.columns.update(zip(names, enumerate(scaling.scale[first:]), strict=True))
        effects = {self._prefix + part.name: part.effect(scope) for part in fixed.parts}
        groupings: list[Grouping] = []
        for term in terms.groups:
            groupings.append(grouping(term, scope, terms.groups, groupings))
        # An effect may move the intercept, so the coefficients come last.
        self.reported: list[Effect] = [
            *effects.values(),
            Coefficients(list(names), cuts, scope.beta, scaling, self._unit, self._origin),
        ]
        self.model = LinearPredictor(
            scaling.apply(fixed.matrix[:, kept])[:, first:],
            priors,
            groupings,
            list(effects.values()),
            link,
            scope.origin,
            self._unit,
            suffix,
        )
        self.layout = PredictorLayout(
            link,
            names,
            [own.group for own in groupings],
            find_aliases(fixed.matrix, kept, self._intercept),
            {name: effect.parameters for name, effect in effects.items()},
            {name: self._prefix + fixed.terms[k] for name, k in names.items()},
        )
        alone = {name for term in terms.fixed if len(term) == 1 for name, _ in term[0].columns}
        alone |= {name for term in terms.groups for name in term.columns}
        shared.notes += [n for term in terms.specials for n in term.notes(self._design, alone)]

    def regroup(self, new: Mapping[Grouping, Grouping]) -> None:
        """Puts these groupings in place of its own."""
        groupings = [new.get(own, own) for own in self.model.groupings]
        self.model = replace(self.model, groupings=groupings)
        self.layout = replace(self.layout, groups=[own.group for own in groupings])

    def _name(self, column: str) -> str:
        name = self._prefix + column
        while name in self._shared.taken:
            name = f"`{name}`"
        self._shared.taken.add(name)
        return name

    def _independent(self, fixed: FixedColumns) -> tuple[Scaling, list[int], np.ndarray]:
        matrix = fixed.matrix
        kept, unexplained = independent_columns(Scaling.of(matrix, self._intercept).apply(matrix))
        if redundant := [self._prefix + n for k, n in enumerate(fixed.names) if k not in kept]:
            self._shared.notes.append(
                f"Left out {', '.join(redundant)}: the columns before determine each of them."
            )
        return Scaling.of(matrix[:, kept], self._intercept), kept, unexplained

    def _coefficient_prior(
        self, name: str, term: str, first: bool, scale: float, width: float, wider: float
    ) -> Prior:
        origin, intercept = self._origin if first else 0.0, first and self._intercept
        own = self._prefix + term
        if own != name and (own in self._shared.taken or own in ("sd", "sds", "cor")):
            term = f"`{term}`"  # Without backticks it names another parameter.
        keys = [name, *(self._keys(term) if intercept else self._keys(term, "coefficients"))]
        if self._parameter in self._shared.nonlinear:
            keys.insert(keys.index(f"{self._prefix}coefficients"), self._parameter)
        sort = INTERCEPT if intercept else COEFFICIENT
        prior = self._priors.choose(keys, sort, Prior("normal", (origin, width)), wider)
        return rescaled(prior, scale / self._unit, origin)
