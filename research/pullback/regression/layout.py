"""What a fit must remember of its model in order to name its draws and to predict."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from pullback.bayes.posterior.labels import Labels
from pullback.regression import format1
from pullback.regression.aliasing import Alias
from pullback.regression.families.family import RANKS
from pullback.regression.families.table import FAMILIES
from pullback.regression.formulas.design import restored
from pullback.regression.formulas.parse import parse
from pullback.regression.formulas.response_terms import ResponseTerms
from pullback.regression.formulas.terms import Predictor


@dataclass(frozen=True)
class GroupLayout:
    """One grouping term. Each level is a label from each of the term's columns."""

    name: str
    effects: list[str]
    levels: list[tuple[str, ...]]

    @property
    def sd_names(self) -> list[str]:
        return [f"sd({self.name}:{effect})" for effect in self.effects]

    @property
    def effect_names(self) -> list[str]:
        return [f"b({self.name}:{effect})" for effect in self.effects]

    @property
    def cor_names(self) -> dict[tuple[int, int], str]:
        pairs = itertools.combinations(enumerate(self.effects), 2)
        return {(i, j): f"cor({self.name}:{a},{b})" for (i, a), (j, b) in pairs}


@dataclass(frozen=True)
class PredictorLayout:
    """The linear predictor of one parameter, such as `mu` or `sigma`.

    `coefficients` maps each reported name to its column of the design, and `terms` to its term.
    `aliases` are unknown for a fit made in format 1.
    """

    link: str
    coefficients: dict[str, int]
    groups: list[GroupLayout]
    aliases: list[Alias] | None = None
    smooths: list[str] = field(default_factory=list)
    terms: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "PredictorLayout":
        groups = [
            GroupLayout(group["name"], group["effects"], list(map(tuple, group["levels"])))
            for group in stored["groups"]
        ]
        aliases = stored.get("aliases") and [Alias(**alias) for alias in stored["aliases"]]
        stored |= {"groups": groups, "aliases": aliases}
        return cls(**stored)


@dataclass(frozen=True)
class Layout:
    """`scalars` are the family's parameters that have no predictor, and `state` is `Design`'s.

    `dot` lists what `.` stood for, and `columns` describes what was read. A fit made in format 1
    keeps that format's reading of its formula, and its `given_priors` are unknown.
    """

    formula: str
    family: str
    link: str
    rows: int
    dropped: int
    predictors: dict[str, PredictorLayout]
    scalars: list[str]
    priors: dict[str, str]
    state: dict[str, Any]
    categories: list[str] = field(default_factory=list)
    dot: list[str] = field(default_factory=list)
    columns: list[dict[str, str]] = field(default_factory=list)
    format1: bool = False
    given_priors: dict[str, str] | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Any], version: int) -> "Layout":
        if version == 1:
            family = FAMILIES[stored["family"]]
            link, scalars = family.links[0], [parameter.name for parameter in family.parameters]
            mean = {"link": link} | {key: stored.pop(key) for key in ("coefficients", "groups")}
            stored |= {
                "link": link,
                "predictors": {"mu": mean},
                "scalars": scalars,
                "format1": True,
            }
        predictors = {k: PredictorLayout.from_json(v) for k, v in stored["predictors"].items()}
        stored |= {"predictors": predictors, "state": restored(stored["state"])}
        return cls(**stored)

    def terms(self) -> dict[str, Predictor]:
        """The terms that each predictor's draws belong to."""
        if self.format1:
            return {"mu": format1.predictor(self.formula)}
        formula = parse(self.formula, self.dot)
        return {name: formula.others.get(name, formula.mean) for name in self.predictors}

    def response(self) -> ResponseTerms:
        if self.format1:
            return format1.response(self.formula)
        return parse(self.formula, self.dot).response

    @property
    def coefficients(self) -> list[str]:
        return [name for predictor in self.predictors.values() for name in predictor.coefficients]

    @property
    def groups(self) -> list[GroupLayout]:
        return [group for predictor in self.predictors.values() for group in predictor.groups]

    @property
    def thresholds(self) -> list[str]:
        count = len(self.categories) if FAMILIES[self.family].domain is RANKS else 0
        return [f"Intercept[{k}]" for k in range(1, count)]

    @property
    def labels(self) -> Labels:
        """Each group's effects run over its levels."""
        return Labels(
            {name: [group.name] for group in self.groups for name in group.effect_names},
            {group.name: [":".join(level) for level in group.levels] for group in self.groups},
        )

    @property
    def parameters(self) -> list[str]:
        """The rows of the summary: everything but the groups' effects and the smooths' weights."""
        names = [*self.thresholds, *self.coefficients, *self.scalars]
        names += [f"sds({name})" for own in self.predictors.values() for name in own.smooths]
        for group in self.groups:
            names += [*group.sd_names, *group.cor_names.values()]
        return names
