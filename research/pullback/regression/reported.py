"""How the model's sites, which are in standard units, become the parameters that a fit reports.

Each kind of term has a record here. Its `in_user_units` takes that term's sites out of the draws,
to save memory, and gives its parameters. `site_names` says what to call its sites in a note.
"""

from dataclasses import dataclass

import numpy as np

from pullback.regression.layout import GroupLayout
from pullback.regression.scaling import Scaling

Draws = dict[str, np.ndarray]


@dataclass(frozen=True)
class Scalar:
    """A parameter of the family that has no predictor, such as `sigma`."""

    name: str
    unit: float

    def site_names(self) -> dict[str, str]:
        return {}

    def in_user_units(self, draws: Draws) -> Draws:
        return {self.name: self.unit * draws.pop(self.name)}


@dataclass(frozen=True)
class Coefficients:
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


@dataclass(frozen=True)
class SmoothWeights:
    """The weights of a smooth's penalised columns, and their standard deviation."""

    name: str
    suffix: str
    unit: float

    def site_names(self) -> dict[str, str]:
        return {f"w{self.suffix}": self.name}

    def in_user_units(self, draws: Draws) -> Draws:
        sds = self.unit * draws.pop(f"sds{self.suffix}")
        weights = sds[..., None] * draws.pop(f"w{self.suffix}")
        return {f"sds({self.name})": sds, f"b({self.name})": weights}


@dataclass(frozen=True)
class GroupEffects:
    """A grouping term's effect on each level, with their standard deviations and correlations."""

    group: GroupLayout
    suffix: str
    scaling: Scaling
    unit: float

    @property
    def site(self) -> str:
        """The site of the standardised effects."""
        return f"z{self.suffix}"

    def site_names(self) -> dict[str, str]:
        return {self.site: f"the effects of {self.group.name}"}

    def root(self, draws: Draws) -> np.ndarray:
        """diag(tau) L, the Cholesky factor of the effects' covariance in standard units."""
        tau = draws[f"tau{self.suffix}"]
        return tau[..., None] * draws.get(f"L{self.suffix}", np.ones((1, 1)))

    def in_user_units(self, draws: Draws) -> Draws:
        group, scaling = self.group, self.scaling
        # The effects are z @ standard, so their covariance is standard.T @ standard.
        standard = self.root(draws).mT
        root = self.unit * scaling.undo(standard)
        sd = np.linalg.norm(root, axis=-2)
        named = {name: sd[..., i] for i, name in enumerate(group.sd_names)}
        for (i, j), name in group.cor_names.items():
            named[name] = np.sum(root[..., i] * root[..., j], axis=-1) / sd[..., i] / sd[..., j]
        effects = np.moveaxis(draws.pop(self.site) @ standard, -1, 0)
        for effect, scale, centre in zip(effects, scaling.scale, scaling.centre, strict=True):
            effect *= self.unit / scale
            if centre:
                effects[0] -= centre * effect
        return named | dict(zip(group.effect_names, effects, strict=True))

    def standardised(self, reported: Draws, draws: Draws) -> np.ndarray:
        """The draws of `site` again, from the reported effects and the model's other `draws`."""
        effects = np.stack([reported[name] for name in self.group.effect_names], axis=-1)
        return np.linalg.solve(self.unit * self.root(draws), self.scaling.redo(effects).mT).mT


Reported = Scalar | Coefficients | SmoothWeights | GroupEffects
