"""One parameter's terms as a linear predictor in standard units, and its draws in the user's."""

from dataclasses import dataclass

import numpy as np

from pullback.errors import InputError
from pullback.regression.aliasing import find_aliases
from pullback.regression.formulas.design import Design
from pullback.regression.formulas.smooths import Curve, curves
from pullback.regression.formulas.terms import GroupTerm, Predictor
from pullback.regression.layout import GroupLayout, PredictorLayout
from pullback.regression.linear_predictor import Grouping, LinearPredictor, Smooth
from pullback.regression.prior_choice import COEFFICIENT, CORRELATION, INTERCEPT, SCALE, PriorChoice
from pullback.regression.prior_text import rescaled
from pullback.regression.priors import LKJ, Prior
from pullback.regression.scaling import Scaling, independent_columns
from pullback.regression.units import Units

WIDTH = 2.5  # of the coefficients' priors, in units of the response
CONCENTRATION = 2.0
FAR = 3.0  # standard deviations from a predictor's mean at which zero is no longer near its data
MAX_EFFECTS = 50

Draws = dict[str, np.ndarray]


@dataclass(frozen=True)
class FixedColumns:
    """A predictor's unpenalised columns, with the name and term of each, and its smooths."""

    names: list[str]
    terms: list[str]
    matrix: np.ndarray
    curves: list[Curve]

    @classmethod
    def of(cls, design: Design, predictor: Predictor) -> "FixedColumns":
        names, matrix, owners = design.coded(predictor.fixed)
        terms = [":".join(v.text for v in predictor.fixed[k]) or "Intercept" for k in owners]
        found, columns = [], [matrix]
        for term in predictor.smooths:
            for curve in curves(design, term):
                found.append(curve)
                names += curve.free
                terms += [term.text] * len(curve.free)
                columns += curve.free.values()
        return cls(names, terms, np.column_stack(columns) if found else matrix, found)


@dataclass
class Shared:
    """What the predictors of one model have in common. `taken` holds the names given out."""

    design: Design
    priors: PriorChoice
    notes: list[str]
    taken: set[str]
    groupings: int = 0
    smooths: int = 0


class PredictorBuilder:
    """Makes `model` and `layout`. With `thresholds`, those stand in for the intercept.

    As in brms, the names of any parameter but `mu` start with its own, as `sigma_x` does.
    """

    def __init__(
        self,
        shared: Shared,
        parameter: str,
        terms: Predictor,
        link: str,
        units: Units,
        thresholds: bool = False,
    ) -> None:
        self._shared, self._design, self._priors = shared, shared.design, shared.priors
        self._prefix = "" if parameter == "mu" else f"{parameter}_"
        self._is_mean, self._thresholds = parameter.startswith("mu"), thresholds
        self._intercept = () in terms.fixed
        if thresholds and not self._intercept:
            raise InputError("formula: an ordinal model's thresholds are its intercept. Keep it.")
        self._origin, self._unit = units.centre if self._intercept else 0.0, units.unit
        self._groups: list[GroupLayout] = []
        self._group_scalings: list[Scaling] = []

        fixed = FixedColumns.of(self._design, terms)
        self._scaling, kept, shares = self._independent(fixed)
        first = int(thresholds)
        names = {self._name(fixed.names[k]): k for k in kept[first:]}
        # With no intercept, the coefficients must reach the response's level as well.
        reach = WIDTH * np.hypot(self._unit, units.centre - self._origin)
        scales = zip(names.items(), self._scaling.scale[first:], shares[first:], strict=True)
        priors = [
            self._coefficient_prior(name, fixed.terms[k], k == 0, scale, reach / (scale * share))
            for (name, k), scale, share in scales
        ]
        self._smooths = [self._smooth(curve) for curve in fixed.curves]
        self._groupings = [self._grouping(term) for term in terms.groups]
        offset = self._design.total(terms.offsets) if terms.offsets else 0.0
        self.model = LinearPredictor(
            self._scaling.apply(fixed.matrix[:, kept])[:, first:],
            priors,
            self._groupings,
            self._smooths,
            link,
            offset + self._origin,
            self._unit,
            self._prefix and f"_{parameter}",
        )
        self.layout = PredictorLayout(
            link,
            names,
            self._groups,
            find_aliases(fixed.matrix, kept, self._intercept),
            [self._prefix + curve.name for curve in fixed.curves],
            {name: self._prefix + fixed.terms[k] for name, k in names.items()},
        )
        self._note_uncentred(terms)

    def sites(self, model: LinearPredictor) -> list[str]:
        """Those that `in_user_units` needs of `model`, which is this one's in any coordinates."""
        names = [f"beta{model.suffix}"] if model.coefficient_priors else []
        names += ["thresholds"] if self._thresholds else []
        names += [f"{site}{smooth.suffix}" for smooth in model.smooths for site in ("sds", "w")]
        for grouping in model.groupings:
            count, k = grouping.design.shape[1], grouping.suffix
            names += [f"tau{k}", f"L{k}"] if count > 1 else [f"tau{k}"]
            names += (
                [f"z{k}"] if grouping.information is None else [f"b{k}.{i}" for i in range(count)]
            )
        return names

    def terms_by_site(self) -> dict[str, str]:
        groups = zip(self._groupings, self._groups, strict=True)
        smooths = zip(self._smooths, self.layout.smooths, strict=True)
        return {
            f"beta{self.model.suffix}": "the coefficients",
            **{f"z{own.suffix}": f"the effects of {group.name}" for own, group in groups},
            **{f"w{own.suffix}": name for own, name in smooths},
        }

    def in_user_units(self, draws: Draws) -> Draws:
        """This predictor's draws under the layout's names. It consumes them to save memory."""
        named = self._coefficient_draws(draws)
        for name, smooth in zip(self.layout.smooths, self._smooths, strict=True):
            named[f"sds({name})"] = sds = self._unit * draws.pop(f"sds{smooth.suffix}")
            named[f"b({name})"] = sds[..., None] * draws.pop(f"w{smooth.suffix}")
        for parts in zip(self._groups, self._groupings, self._group_scalings, strict=True):
            named |= self._group_draws(draws, *parts)
        return named

    def _coefficient_draws(self, draws: Draws) -> Draws:
        names, site = list(self.layout.coefficients), f"beta{self.model.suffix}"
        if not self._thresholds:
            if not names:
                return {}
            beta = self._unit * self._scaling.undo(draws.pop(site))
            beta[..., 0] += self._origin
            return {name: beta[..., k] for k, name in enumerate(names)}
        cuts = draws.pop("thresholds")
        standard = draws.pop(site) if names else cuts[..., :0]
        beta = self._scaling.undo(np.insert(standard, 0, 0, axis=-1))
        cuts = cuts - (beta[..., :1] + self._origin)
        named = {f"Intercept[{k + 1}]": cuts[..., k] for k in range(cuts.shape[-1])}
        return named | {name: beta[..., k + 1] for k, name in enumerate(names)}

    def _group_draws(
        self, draws: Draws, group: GroupLayout, grouping: Grouping, scaling: Scaling
    ) -> Draws:
        k = grouping.suffix
        tau, cholesky = draws.pop(f"tau{k}"), draws.pop(f"L{k}", np.ones((1, 1)))
        # The effects are z @ standard, so their covariance is standard.T @ standard.
        standard = np.swapaxes(tau[..., None] * cholesky, -1, -2)
        root = self._unit * scaling.undo(standard)
        sd = np.linalg.norm(root, axis=-2)
        named = {name: sd[..., i] for i, name in enumerate(group.sd_names)}
        for (i, j), name in group.cor_names.items():
            named[name] = np.sum(root[..., i] * root[..., j], axis=-1) / sd[..., i] / sd[..., j]
        if f"z{k}" in draws:
            effects = list(np.moveaxis(draws.pop(f"z{k}") @ standard, -1, 0))
        else:
            effects = [draws.pop(f"b{k}.{i}") for i in range(len(group.effects))]
        for effect, scale, centre in zip(effects, scaling.scale, scaling.centre, strict=True):
            effect *= self._unit / scale
            if centre:
                effects[0] -= centre * effect
        return named | dict(zip(group.effect_names, effects, strict=True))

    def _keys(self, *classes: str) -> list[str]:
        """A class's own key, and for one of a categorical response's means the key of them all."""
        prefixes = dict.fromkeys([self._prefix, ""] if self._is_mean else [self._prefix])
        return [prefix + name for name in classes for prefix in prefixes]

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
        self, name: str, term: str, first: bool, scale: float, width: float
    ) -> Prior:
        origin, intercept = self._origin if first else 0.0, first and self._intercept
        own = self._prefix + term
        if own != name and (own in self._shared.taken or own in ("sd", "sds", "cor")):
            term = f"`{term}`"  # Without backticks it names another parameter.
        keys = [name, *(self._keys(term) if intercept else self._keys(term, "coefficients"))]
        sort = INTERCEPT if intercept else COEFFICIENT
        prior = self._priors.choose(keys, sort, Prior("normal", (origin, width)))
        return rescaled(prior, scale / self._unit, origin)

    def _smooth(self, curve: Curve) -> Smooth:
        keys = [f"sds({self._prefix}{curve.name})", *self._keys("sds")]
        prior = self._priors.choose(keys, SCALE, Prior("student_t", (3, 0, WIDTH * self._unit)))
        self._shared.smooths += 1
        return Smooth(curve.basis, rescaled(prior, 1 / self._unit), str(self._shared.smooths - 1))

    def _note_uncentred(self, terms: Predictor) -> None:
        alone = {name for term in terms.fixed if len(term) == 1 for name, _ in term[0].columns}
        alone |= {name for term in terms.groups for name in term.columns}
        for term in terms.smooths:
            by_level = any(
                name.startswith(f"{self._prefix}{term.text}[") for name in self.layout.smooths
            )
            if term.by and by_level and not alone >= {name for name, _ in term.by.columns}:
                self._shared.notes.append(
                    f"The curves of {term.text} share one mean. Add {term.by.text} as a term to "
                    "give each its own."
                )

    def _grouping(self, term: GroupTerm) -> Grouping:
        columns, matrix = self._design.matrix(term.effects)
        effects = [self._prefix + name for name in columns]
        codes, levels = self._design.groups(term.columns)
        group = GroupLayout(self._group_name(term, effects), effects, levels)
        _check_grouping(group)

        cor_keys, sd_keys = (self._keys(f"{sort}({group.name})", sort) for sort in ("cor", "sd"))
        # Centring leaves a correlated term's likelihood as it is, but moves the point at which
        # the priors speak. So it is done only where zero, as in a year, is far from the data.
        centred = (
            () in term.effects
            and bool(np.any(np.abs(matrix.mean(axis=0)[1:]) > FAR * matrix.std(axis=0)[1:]))
            and not self._priors.is_given([group.sd_names[0], *sd_keys, *cor_keys])
        )
        if centred:
            self._shared.notes.append(
                f"The priors of {group.sd_names[0]} and {cor_keys[0]} apply at the predictors' "
                "means."
            )
        scaling, scale_priors = Scaling.of(matrix, centred), []
        for name, scale in zip(group.sd_names, scaling.scale / self._unit, strict=True):
            prior = self._priors.choose([name, *sd_keys], SCALE, Prior("exponential", (scale,)))
            scale_priors.append(rescaled(prior, scale))
        concentration = None
        if len(effects) > 1:
            default = Prior(LKJ, (CONCENTRATION,))
            (concentration,) = self._priors.choose(cor_keys, CORRELATION, default).arguments
        suffix = str(self._shared.groupings)
        self._shared.groupings += 1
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


def _check_grouping(group: GroupLayout) -> None:
    if len(group.levels) < 2:
        raise InputError(f"formula: {group.name} has one level, and a grouping needs two.")
    if len(group.effects) > MAX_EFFECTS:
        raise InputError(
            f"formula: {group.name} has {len(group.effects)} correlated effects, over the "
            f"limit of {MAX_EFFECTS}. Write (1 | g:f) in place of (f | g) for a factor f."
        )
