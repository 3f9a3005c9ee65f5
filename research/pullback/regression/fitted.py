"""A formula's model with its draws, which speaks in the table's rows, columns and units."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from pullback.bayes.posterior.draws import Draws
from pullback.bayes.posterior.fitted import Fitted
from pullback.bayes.posterior.result import Posterior
from pullback.regression.formulas.syntax import names_in, read_formulas

if TYPE_CHECKING:
    from pullback.regression.build import Specification


class FittedFormula(Fitted):
    """`model` gives the specification, and the draws of its sites less the groups' effects."""

    def __init__(
        self, posterior: Posterior, formula: str, model: Callable[[], tuple[Specification, Draws]]
    ) -> None:
        super().__init__(posterior.method, lambda: self.spec.density, posterior.draws)
        self._open = functools.cache(model)
        self._left = formula.partition("~")[0].partition("|")[0].strip()

    @property
    def spec(self) -> Specification:
        return self._open()[0]

    @functools.cached_property
    def draws(self) -> Draws:
        return self.spec.with_effects(self._open()[1], self._draws)

    @property
    def is_open(self) -> bool:
        """Never, since a fit has its own labels and checksums, and needs none from its model."""
        return False

    def reported(self, draws: Draws) -> Draws:
        return self.spec.in_user_units(draws)

    def parameters(self, latent: Draws) -> Draws:
        computed = self.model.at("value", self.model.names("deterministic"), latent)
        return self.reported({name: v[None].copy() for name, v in (latent | computed).items()})

    def column(self, name: str) -> Any:
        design = self.spec.design
        return design.table.select((), [name])[name].reindex(design.rows)

    def responses(self) -> list[str]:
        return [own.text for own in self.spec.layout.parsed().response.joint] or [self._left]

    def predictors(self) -> dict[str, Any]:
        design, sides = self.spec.design, read_formulas(self.spec.layout.formula)[0]
        outcomes = {name for left, _ in sides for name in names_in(left)}
        return {name: design.either(name) for name in design.numbers() if name not in outcomes}

    def dropped(self) -> tuple[int, ...]:
        design = self.spec.design
        return tuple(np.delete(np.arange(len(design.table)), design.rows).tolist())

    def name_of(self, site: str, element: int) -> str:
        return self.spec.design.where(element).rpartition(", ")[2]
