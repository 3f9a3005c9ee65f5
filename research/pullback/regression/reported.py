"""The parameters that belong to no special term, as a fit reports them in the user's units."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist

from pullback.regression.families.family import Values, site_of
from pullback.regression.families.joint import rescor_names
from pullback.regression.families.links import Linked
from pullback.regression.scaling import Scaling
from pullback.regression.terms.term import Draws, Effect


@dataclass(frozen=True)
class Scalar(Effect):
    """A parameter of the family that has no predictor, such as `sigma`."""

    name: str
    unit: float

    def in_user_units(self, draws: Draws) -> Draws:
        return {self.name: self.unit * draws.pop(site_of(self.name))}


@dataclass(frozen=True)
class ResidualCorrelation(Effect):
    """The correlations between these responses' noise, under an LKJ prior. Its site is `rescor`."""

    responses: Sequence[str]
    concentration: float

    @property
    def parameters(self) -> list[str]:
        return list(rescor_names(self.responses).values())

    def sample(self) -> Values:
        lkj = dist.LKJCholesky(len(self.responses), self.concentration)
        return {name: Linked(v) for name, v in self._named(numpyro.sample("rescor", lkj)).items()}

    def in_user_units(self, draws: Draws) -> Draws:
        return self._named(draws.pop("rescor"))

    def _named(self, root: Any) -> dict[str, Any]:
        pairs = rescor_names(self.responses).items()
        return {name: (root[..., i, :] * root[..., j, :]).sum(axis=-1) for (i, j), name in pairs}


@dataclass(frozen=True)
class Coefficients(Effect):
    """A predictor's coefficients. An ordinal model has `thresholds` in place of the intercept."""

    names: list[str]
    thresholds: list[str]
    site: str
    scaling: Scaling
    unit: float
    origin: float

    def site_names(self) -> dict[str, str]:
        return {self.site: "the coefficients"}

    def in_user_units(self, draws: Draws) -> Draws:
        if not self.thresholds:
            if not self.names:
                return {}
            beta = self.unit * self.scaling.undo(draws.pop(self.site))
            beta[..., 0] += self.origin
            return {name: beta[..., k] for k, name in enumerate(self.names)}
        cuts = draws.pop("thresholds")
        standard = draws.pop(self.site) if self.names else cuts[..., :0]
        beta = self.scaling.undo(np.insert(standard, 0, 0, axis=-1))
        cuts = cuts - (beta[..., :1] + self.origin)
        named = {name: cuts[..., k] for k, name in enumerate(self.thresholds)}
        return named | {name: beta[..., k + 1] for k, name in enumerate(self.names)}
