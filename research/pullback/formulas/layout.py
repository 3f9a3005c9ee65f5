"""What a fit must remember of its model in order to name its draws and to predict."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from pullback.bayes.posterior.labels import Labels
from pullback.formulas import format1
from pullback.formulas.aliasing import Alias
from pullback.formulas.expression import Expression
from pullback.formulas.parse import parse
from pullback.formulas.terms import Predictor
from pullback.models.mixed import DISPERSION_SITES, Family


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
class Layout:
    """`coefficients` maps each reported name to its column of the design; `state` is `Design`'s.

    `dot` lists what `.` stood for, and `columns` describes what was read. A fit made in format 1
    keeps that format's reading of its formula, and its `aliases` and `given_priors` are unknown.
    """

    formula: str
    family: Family
    rows: int
    dropped: int
    coefficients: dict[str, int]
    groups: list[GroupLayout]
    priors: dict[str, str]
    state: dict[str, Any]
    aliases: list[Alias] | None = None
    dot: list[str] = field(default_factory=list)
    columns: list[dict[str, str]] = field(default_factory=list)
    format1: bool = False
    given_priors: dict[str, str] | None = None

    def predictor(self) -> Predictor:
        """The terms that the draws belong to."""
        if self.format1:
            return format1.predictor(self.formula)
        return parse(self.formula, self.dot).mean

    def response(self) -> tuple[Expression, ...]:
        return parse(self.formula, self.dot).response

    @property
    def dispersion(self) -> str | None:
        return DISPERSION_SITES.get(self.family)

    @property
    def labels(self) -> Labels:
        """Each group's effects run over its levels."""
        return Labels(
            {name: [group.name] for group in self.groups for name in group.effect_names},
            {group.name: [":".join(level) for level in group.levels] for group in self.groups},
        )

    @property
    def parameters(self) -> list[str]:
        """The rows of the summary: everything but the groups' own effects."""
        names = [*self.coefficients, *filter(None, [self.dispersion])]
        for group in self.groups:
            names += [*group.sd_names, *group.cor_names.values()]
        return names
