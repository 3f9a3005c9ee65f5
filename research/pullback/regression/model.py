"""The NumPyro model that every formula becomes. Each parameter of its family may have a predictor:

eta = X beta + the effects of its other terms, which are in `terms/`
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro

from pullback.regression.families.family import CATEGORIES, Family, Values, site_of
from pullback.regression.families.links import Linked
from pullback.regression.families.observation import Observation, likelihood
from pullback.regression.priors import Prior, sample_ordered, sample_scalar, sample_vector
from pullback.regression.reported import ResidualCorrelation
from pullback.regression.terms.groups import Grouping
from pullback.regression.terms.term import Effect


@dataclass(frozen=True, eq=False)
class LinearPredictor:
    """The parameter's link is `origin + unit * eta`. `suffix` follows the site `beta`."""

    design: np.ndarray  # (rows, coefficients)
    coefficient_priors: Sequence[Prior]
    groupings: Sequence[Grouping] = ()
    effects: Sequence[Effect] = ()
    link: str = "identity"
    origin: Any = 0.0  # a number, or one for each row
    unit: float = 1.0
    suffix: str = ""

    def sample_fixed(self, sampled: dict[str, Any]) -> Any:
        """X beta, the share of eta that the coefficients make."""
        if not self.coefficient_priors:
            return np.zeros(len(self.design))
        site = f"beta{self.suffix}"
        sampled[site] = sample_vector(site, self.coefficient_priors)
        return jnp.matmul(self.design, sampled[site])

    def sample_rest(self, eta: Any, sampled: dict[str, Any]) -> Linked:
        """The parameter on each row, once the other terms are added to X beta."""
        for effect in (*self.groupings, *self.effects):
            eta = effect.add_to(eta, sampled)
        return Linked(eta if self.unit == 1 else self.unit * eta, self.link, self.origin)


@dataclass(frozen=True, eq=False)
class Regression:
    """Data and priors of one regression. Call it to run the NumPyro model.

    Each of the family's parameters is in `predictors`, or is in `scalars` as a prior and the unit
    in which its site measures it. A categorical response has a predictor for each later category.
    """

    family: Family
    response: np.ndarray
    predictors: Mapping[str, LinearPredictor]
    scalars: Mapping[str, tuple[Prior, float]] = field(default_factory=dict)
    observation: Observation = field(default_factory=Observation)
    thresholds: tuple[Prior, int] | None = None  # their prior and their number
    rescor: ResidualCorrelation | None = None

    def __call__(self) -> None:
        sampled: dict[str, Any] = {}
        fixed = {name: own.sample_fixed(sampled) for name, own in self.predictors.items()}
        values: dict[str, Any] = {}
        for name, (prior, unit) in self.scalars.items():
            site = sample_scalar(site_of(name), prior)
            values[name] = Linked(site if unit == 1 else unit * site)
        if self.thresholds:
            values["thresholds"] = tuple(sample_ordered("thresholds", *self.thresholds))
        values |= self.rescor.sample() if self.rescor else {}
        for name, eta in fixed.items():
            values[name] = sampled[f"{name}~"] = self.predictors[name].sample_rest(eta, sampled)
        noise = likelihood(self.family, arranged(self.family, values), self.observation)
        numpyro.sample("y", noise, obs=self.response)


def arranged(family: Family, values: Values) -> Values:
    """The parameters as the family takes them: a categorical one has its means in a tuple."""
    return {"mu": tuple(values.values())} if family.domain is CATEGORIES else values
