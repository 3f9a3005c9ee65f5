"""The parameters that belong to no special term, as a fit reports them in the user's units."""

from dataclasses import dataclass

import numpy as np

from pullback.regression.families.family import site_of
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
