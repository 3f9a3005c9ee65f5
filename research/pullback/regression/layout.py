"""What a fit must remember of its model in order to name its draws and to predict."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from pullback.bayes.posterior.draws import Labels
from pullback.data.tables.table import DataTable
from pullback.regression.families.family import RANKS, Family
from pullback.regression.families.joint import joint_family
from pullback.regression.families.table import FAMILIES
from pullback.regression.formulas.design import Design, restored
from pullback.regression.formulas.expression import Role
from pullback.regression.parse import Formula, parse
from pullback.regression.scaling import Alias
from pullback.regression.terms.groups import GroupLayout


@dataclass(frozen=True)
class PredictorLayout:
    """The linear predictor of one parameter, such as `mu` or `sigma`.

    `coefficients` maps each reported name to its column of the design, and `terms` to its term.
    `aliases` describe the columns that were left out, and are None if the fit's file lacks them.
    `parts` has the parameters of each part of its special terms, such as `s(x)`.
    """

    link: str
    coefficients: dict[str, int]
    groups: list[GroupLayout]
    aliases: list[Alias] | None = None
    parts: dict[str, list[str]] = field(default_factory=dict)
    terms: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "PredictorLayout":
        groups = [
            GroupLayout(**group | {"levels": list(map(tuple, group["levels"]))})
            for group in stored["groups"]
        ]
        aliases = stored.get("aliases") and [Alias(**alias) for alias in stored["aliases"]]
        stored |= {"groups": groups, "aliases": aliases}
        return cls(**stored)


@dataclass(frozen=True)
class Layout:
    """A fit's formula, family and priors, and what it learnt from the table's rows.

    `scalars` are the family's parameters that have no predictor, and `state` is `Design`'s.
    `dot` and `builtins` are `Formula`'s. `columns` describes what was read. By the `checksums` of
    those columns, a stored fit knows its table again. `prior_widths` has the factor by which each
    default prior was widened, and is None for a fit whose defaults rested on the bare response.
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
    given_priors: dict[str, str] | None = None
    checksums: dict[str, list[float]] = field(default_factory=dict)
    prior_widths: dict[str, float] | None = None
    builtins: list[str] = field(default_factory=list)
    responses: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        predictors = {k: PredictorLayout.from_json(v) for k, v in stored["predictors"].items()}
        stored |= {"predictors": predictors, "state": restored(stored["state"])}
        return cls(**stored)

    def parsed(self) -> Formula:
        """The formula, with the meaning that it had when it was fitted."""
        return parse(self.formula, self.dot, self.builtins)

    def design(self, table: DataTable, columns: Iterable[tuple[str, Role]]) -> Design:
        """A table's rows, read with the types, levels and centres of the fitted ones."""
        return Design(table, columns, copy.deepcopy(self.state))

    @property
    def kind(self) -> Family:
        """The family's record, which for several `responses` is made from their names."""
        return joint_family(self.responses) if self.responses else FAMILIES[self.family]

    @property
    def coefficients(self) -> list[str]:
        return [name for predictor in self.predictors.values() for name in predictor.coefficients]

    @property
    def groups(self) -> list[GroupLayout]:
        """Terms that are correlated across formulas count as one."""
        return [g for own in self.predictors.values() for g in own.groups if g.first == 0]

    @property
    def thresholds(self) -> list[str]:
        count = len(self.categories) if self.kind.domain is RANKS else 0
        return threshold_names(count - 1)

    @property
    def labels(self) -> Labels:
        """Each group's effects run over its levels."""
        return Labels(
            {name: [group.name] for group in self.groups for name in group.effect_names},
            {group.name: [":".join(level) for level in group.levels] for group in self.groups},
        )

    @property
    def parameters(self) -> list[str]:
        """The rows of the summary: everything but the groups' effects and the bases' weights."""
        names = [*self.thresholds, *self.coefficients, *self.scalars]
        names += [
            n for own in self.predictors.values() for part in own.parts.values() for n in part
        ]
        for group in self.groups:
            names += [*group.sd_names, *group.cor_names.values()]
        return names


def threshold_names(count: int) -> list[str]:
    """What an ordinal model's thresholds are called, as in brms."""
    return [f"Intercept[{k + 1}]" for k in range(count)]
