"""One parameter's terms as a linear predictor in standard units, with its priors and its names."""

from dataclasses import dataclass

import numpy as np

from pullback.errors import InputError
from pullback.regression.formulas.design import Design
from pullback.regression.formulas.smooths import Curve, curves
from pullback.regression.formulas.terms import GroupTerm, Predictor
from pullback.regression.layout import GroupLayout, PredictorLayout, threshold_names
from pullback.regression.model import Grouping, LinearPredictor, Smooth
from pullback.regression.prior_choice import COEFFICIENT, CORRELATION, INTERCEPT, SCALE, PriorChoice
from pullback.regression.prior_text import rescaled
from pullback.regression.priors import LKJ, Prior
from pullback.regression.reported import Coefficients, GroupEffects, Reported, SmoothWeights
from pullback.regression.scaling import Scaling, Units, find_aliases, independent_columns

WIDTH = 2.5  # of the coefficients' priors, in units of the response
CONCENTRATION = 2.0
FAR = 3.0  # standard deviations from a predictor's mean at which zero is no longer near its data
MAX_EFFECTS = 50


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
    """What the predictors of one model have in common. `taken` holds the parameters' names."""

    design: Design
    priors: PriorChoice
    notes: list[str]
    taken: set[str]
    groupings: int = 0
    smooths: int = 0


class PredictorBuilder:
    """Makes one parameter's linear predictor, `model`, and its description, `layout`.

    `reported` has a record for each term, which turns its sites into the user's parameters.
    An ordinal response has a number of `thresholds`, which stand in for the intercept.
    As in brms, the names of any parameter but `mu` start with its own, as `sigma_x` does.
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
        self._prefix = "" if parameter == "mu" else f"{parameter}_"
        self._is_mean = parameter.startswith("mu")
        self._intercept = () in terms.fixed
        if thresholds and not self._intercept:
            raise InputError("formula: an ordinal model's thresholds are its intercept. Keep it.")
        self._origin, self._unit = units.centre if self._intercept else 0.0, units.unit
        self._groups: list[GroupLayout] = []

        fixed = FixedColumns.of(self._design, terms)
        scaling, kept, shares = self._independent(fixed)
        first = 1 if thresholds else 0
        names = {self._name(fixed.names[k]): k for k in kept[first:]}
        # With no intercept, the coefficients must reach the response's level as well.
        reach = WIDTH * np.hypot(self._unit, units.centre - self._origin)
        scales = zip(names.items(), scaling.scale[first:], shares[first:], strict=True)
        priors = [
            self._coefficient_prior(name, fixed.terms[k], k == 0, scale, reach / (scale * share))
            for (name, k), scale, share in scales
        ]
        suffix, cuts = self._prefix and f"_{parameter}", threshold_names(thresholds)
        self.reported: list[Reported] = [
            Coefficients(list(names), cuts, f"beta{suffix}", scaling, self._unit, self._origin)
        ]
        smooths = [self._smooth(curve) for curve in fixed.curves]
        groupings = [self._grouping(term) for term in terms.groups]
        offset = self._design.total(terms.offsets) if terms.offsets else 0.0
        self.model = LinearPredictor(
            scaling.apply(fixed.matrix[:, kept])[:, first:],
            priors,
            groupings,
            smooths,
            link,
            offset + self._origin,
            self._unit,
            suffix,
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

    def _keys(self, *classes: str) -> list[str]:
        """The keys by which `priors` can name these classes, such as `sigma_sd` for `sd`.

        Each mean of a categorical response also answers to the key that has no prefix.
        """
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
        suffix = str(self._shared.smooths)
        self._shared.smooths += 1
        self.reported.append(SmoothWeights(self._prefix + curve.name, suffix, self._unit))
        return Smooth(curve.basis, rescaled(prior, 1 / self._unit), suffix)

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
        self.reported.append(GroupEffects(group, suffix, scaling, self._unit))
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
