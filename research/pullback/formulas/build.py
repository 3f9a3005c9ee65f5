"""A formula and a table as a `MixedModel` in standard units, and its draws in the user's units."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pullback.data.tables.table import Table
from pullback.errors import InputError
from pullback.formulas.aliasing import find_aliases
from pullback.formulas.design import Design
from pullback.formulas.expression import Role
from pullback.formulas.families import family_named, read_response
from pullback.formulas.information import with_information
from pullback.formulas.layout import GroupLayout, Layout
from pullback.formulas.parse import parse
from pullback.formulas.prior_choice import LKJ, PriorChoice, rescaled
from pullback.formulas.scaling import Scaling, independent_columns
from pullback.formulas.terms import GroupTerm, Terms
from pullback.models.mixed import DISPERSION_SITES, Grouping, MixedModel
from pullback.models.priors import Prior

WIDTH = 2.5  # of the coefficients' priors, in units of the response
CONCENTRATION = 2.0
SHAPE_PRIOR = Prior("lognormal", (1.0, 2.0))
FAR = 3.0  # standard deviations from a predictor's mean at which zero is no longer near its data
MAX_EFFECTS = 50


class Problem:
    """`model` is ready to lower, `layout` describes it, and `notes` are for the user.

    The model has one observed site, with a term for each row of `design` and the response in the
    table's own units. Predictive draws, LOO and the checks of every family rest on that alone.
    """

    def __init__(
        self, text: str, table: Table, family: str, priors: Mapping[str, str] | None
    ) -> None:
        formula = parse(text, table)
        mean = formula.mean
        self._family = kind = family_named(family, formula.response)
        self._priors = PriorChoice(priors)
        state: dict = {}
        wanted: list[tuple[str, Role]] = [c for part in formula.response for c in part.columns]
        if kind != "bernoulli":
            # Reading them as numbers names the first cell that is not one.
            wanted = [(name, "numeric") for name, role in wanted if role == "any"] + wanted
        self.design = design = Design(table, wanted + mean.columns(), state)
        self.notes = [*formula.notes, *design.notes()]

        offset = design.total(mean.offsets)
        response = read_response(design, formula.response, kind, offset)
        self.notes += response.notes
        self._intercept = () in mean.fixed
        self._origin = response.centre if self._intercept else 0.0
        self._unit = response.unit

        coefficients, matrix, coefficient_priors = self._fixed(mean.fixed, response.centre)
        dispersion_prior = self._dispersion_prior()
        self._groups: list[GroupLayout] = []
        self._group_scalings: list[Scaling] = []
        groupings = [self._grouping(term) for term in mean.groups]
        self._priors.check_all_used()
        for spline, rows in design.beyond_knots.items():
            self.notes.append(f"{rows.sum():,} rows lie outside the bounds given to {spline}.")

        gaussian, shift = kind == "gaussian", offset + self._origin
        model = MixedModel(
            response=(response.values - shift) / self._unit if gaussian else response.values,
            design=matrix,
            coefficient_priors=coefficient_priors,
            groupings=groupings,
            family=kind,
            dispersion_prior=dispersion_prior,
            trials=response.trials,
            offset=None if gaussian else shift,
        )
        self.model = with_information(model)
        if gaussian:
            self.model = replace(self.model, response=response.values, units=(shift, self._unit))
        self.layout = Layout(
            formula.text,
            kind,
            len(design),
            len(table) - len(design),
            coefficients,
            self._groups,
            self._priors.chosen,
            state,
            self._aliases,
            list(formula.dot),
            design.described(),
            given_priors=dict(priors or {}),
        )

    @property
    def sites(self) -> list[str]:
        """The model's sites that `in_user_units` needs."""
        names = ["beta"] if self.layout.coefficients else []
        names += filter(None, [self.layout.dispersion])
        for k, group in enumerate(self._groups):
            count = len(group.effects)
            names += [f"tau{k}", f"L{k}"] if count > 1 else [f"tau{k}"]
            names += [f"b{k}.{i}" for i in range(count)]
        return names

    def in_user_units(self, draws: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The model's draws under the layout's names. It consumes `draws` to save memory."""
        named: dict[str, np.ndarray] = {}
        if self.layout.coefficients:
            beta = self._unit * self._scaling.undo(draws.pop("beta"))
            beta[..., 0] += self._origin
            named |= {name: beta[..., k] for k, name in enumerate(self.layout.coefficients)}
        if site := self.layout.dispersion:
            named[site] = self._unit * draws.pop(site)
        for k, (group, scaling) in enumerate(zip(self._groups, self._group_scalings, strict=True)):
            tau = draws.pop(f"tau{k}")
            cholesky = draws.pop(f"L{k}", np.ones((1, 1)))
            # The effects are z @ root, so their covariance is root.T @ root.
            root = self._unit * scaling.undo(np.swapaxes(tau[..., None] * cholesky, -1, -2))
            sd = np.linalg.norm(root, axis=-2)
            named |= {name: sd[..., i] for i, name in enumerate(group.sd_names)}
            for (i, j), name in group.cor_names.items():
                named[name] = np.sum(root[..., i] * root[..., j], axis=-1) / sd[..., i] / sd[..., j]
            effects = [draws.pop(f"b{k}.{i}") for i in range(len(group.effects))]
            for effect, scale, centre in zip(effects, scaling.scale, scaling.centre, strict=True):
                effect *= self._unit / scale
                if centre:
                    effects[0] -= centre * effect
            named |= dict(zip(group.effect_names, effects, strict=True))
        return {name: named[name] for name in dict.fromkeys([*self.layout.parameters, *named])}

    def _fixed(self, terms: Terms, level: float) -> tuple[dict[str, int], np.ndarray, list[Prior]]:
        names, matrix = self.design.matrix(terms)
        kept, unexplained = independent_columns(Scaling.of(matrix, self._intercept).apply(matrix))
        if redundant := [name for k, name in enumerate(names) if k not in kept]:
            self.notes.append(
                f"Left out {', '.join(redundant)}: the columns before determine each of them."
            )
        self._aliases = find_aliases(matrix, kept, self._intercept)
        matrix = matrix[:, kept]
        self._scaling = Scaling.of(matrix, self._intercept)
        # With no intercept, the coefficients must reach the response's level as well.
        reach = WIDTH * np.hypot(self._unit, level - self._origin)
        coefficients: dict[str, int] = {}
        priors = []
        for k, scale, share in zip(kept, self._scaling.scale, unexplained, strict=True):
            taken = names[k] in (*coefficients, DISPERSION_SITES.get(self._family))
            name = f"`{names[k]}`" if taken else names[k]
            coefficients[name] = k
            origin = self._origin if k == 0 else 0.0
            default = Prior("normal", (origin, reach / (scale * share)))
            sort = "intercept" if k == 0 and self._intercept else "coefficients"
            prior = self._priors.choose(name, sort, default)
            priors.append(rescaled(prior, scale / self._unit, origin))
        return coefficients, self._scaling.apply(matrix), priors

    def _dispersion_prior(self) -> Prior | None:
        if self._family not in DISPERSION_SITES:
            return None
        default = self._sd_default(1.0) if self._family == "gaussian" else SHAPE_PRIOR
        prior = self._priors.choose(DISPERSION_SITES[self._family], "dispersion", default)
        return rescaled(prior, 1 / self._unit)

    def _sd_default(self, scale: float) -> Prior:
        return Prior("exponential", (scale / self._unit,))

    def _grouping(self, term: GroupTerm) -> Grouping:
        effects, matrix = self.design.matrix(term.effects)
        codes, levels = self.design.groups(term.columns)
        group = GroupLayout(self._group_name(term, effects), effects, levels)
        self._check_grouping(group, matrix)

        cor_key = f"cor({group.name})"
        # Centring leaves a correlated term's likelihood as it is, but moves the point at which
        # the priors speak. So it is done only where zero, as in a year, is far from the data.
        centred = (
            () in term.effects
            and bool(np.any(np.abs(matrix.mean(axis=0)[1:]) > FAR * matrix.std(axis=0)[1:]))
            and not self._priors.is_given(group.sd_names[0], "sd")
            and not self._priors.is_given(cor_key, "cor")
        )
        if centred:
            self.notes.append(
                f"The priors of {group.sd_names[0]} and {cor_key} apply at the predictors' means."
            )
        scaling = Scaling.of(matrix, centred)
        scale_priors = [
            rescaled(self._priors.choose(name, "sd", self._sd_default(scale)), scale / self._unit)
            for name, scale in zip(group.sd_names, scaling.scale, strict=True)
        ]
        concentration = None
        if len(effects) > 1:
            default = Prior(LKJ, (CONCENTRATION,))
            (concentration,) = self._priors.choose(cor_key, "cor", default).arguments
        suffix = str(len(self._groups))
        self._groups.append(group)
        self._group_scalings.append(scaling)
        scaled = scaling.apply(matrix)
        return Grouping(codes, len(levels), scaled, scale_priors, concentration, suffix)

    def _group_name(self, term: GroupTerm, effects: list[str]) -> str:
        """The columns' names, numbered as in lme4 if an earlier term has one of these effects."""
        name, copies = ":".join(term.columns), 0
        while any(g.name == name and set(g.effects) & set(effects) for g in self._groups):
            copies += 1
            name = f"{':'.join(term.columns)}.{copies}"
        return name

    def _check_grouping(self, group: GroupLayout, matrix: np.ndarray) -> None:
        if len(group.levels) < 2:
            raise InputError(f"formula: {group.name} has one level, and a grouping needs two.")
        if len(group.effects) > MAX_EFFECTS:
            raise InputError(
                f"formula: {group.name} has {len(group.effects)} correlated effects, over the "
                f"limit of {MAX_EFFECTS}. Write (1 | g:f) in place of (f | g) for a factor f."
            )
        if len(group.levels) == len(matrix) and self._family in ("gaussian", "bernoulli"):
            self.notes.append(
                f"Every row is its own level of {group.name}, so the data cannot tell its effects "
                "from the noise."
            )
