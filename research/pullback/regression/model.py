"""Regressions with group effects and smooths, for any family, as one NumPyro model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpyro

from pullback.regression.families.family import CATEGORIES, Family, Values
from pullback.regression.families.links import Linked
from pullback.regression.families.observation import Observation, likelihood
from pullback.regression.families.table import FAMILIES
from pullback.regression.linear_predictor import Grouping, LinearPredictor
from pullback.regression.priors import Ordered, Prior, sample_scalar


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
    response_site: str = "y"

    def __call__(self) -> None:
        fixed = {name: predictor.sample_fixed() for name, predictor in self.predictors.items()}
        values: dict[str, Any] = {}
        for name, (prior, unit) in self.scalars.items():
            site = sample_scalar(name, prior)
            values[name] = Linked(site if unit == 1 else unit * site)
        if self.thresholds:
            values["thresholds"] = tuple(numpyro.sample("thresholds", Ordered(*self.thresholds)))
        values |= {name: self.predictors[name].sample_rest(eta) for name, eta in fixed.items()}
        noise = likelihood(self.family, arranged(self.family, values), self.observation)
        numpyro.sample(self.response_site, noise, obs=self.response)


def arranged(family: Family, values: Values) -> Values:
    """The parameters as the family takes them, from one entry for each predictor or scalar."""
    return {"mu": tuple(values.values())} if family.domain is CATEGORIES else values


@dataclass(frozen=True, eq=False)
class MixedModel:
    """A `Regression` with the default link, in which only the mean has a predictor."""

    response: np.ndarray  # (rows,); successes for the binomial family
    design: np.ndarray  # (rows, coefficients)
    coefficient_priors: Sequence[Prior]
    groupings: Sequence[Grouping] = ()
    family: str = "gaussian"
    dispersion_prior: Prior | None = None  # of the family's one other parameter
    trials: np.ndarray | None = None
    offset: np.ndarray | None = None
    response_site: str = "y"

    def __call__(self) -> None:
        family, prior = FAMILIES[self.family], self.dispersion_prior
        mean = LinearPredictor(
            self.design,
            self.coefficient_priors,
            self.groupings,
            link=family.links[0],
            origin=0.0 if self.offset is None else self.offset,
        )
        scalars = {family.parameters[0].name: (prior, 1.0)} if prior else {}
        seen = Observation(self.trials)
        Regression(family, self.response, {"mu": mean}, scalars, seen, None, self.response_site)()
