"""The NumPyro model that every formula becomes. Each parameter of its family may have a predictor:

    eta = X beta + sum over smooths of basis @ w + sum over groupings of (design * b[codes]).sum(1)
    w = sds z,    b[j] = diag(tau) L z[j],    z ~ N(0, 1),    L ~ LKJCholesky

Effects are non-centred, and the sampler centres them as far as their data call for. Groups are
indexed, so that no indicator matrix is ever built.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from pullback.regression.families.family import CATEGORIES, Family, Values
from pullback.regression.families.links import Linked
from pullback.regression.families.observation import Observation, likelihood
from pullback.regression.priors import Ordered, Prior, sample_scalar, sample_vector


@dataclass(frozen=True, eq=False)
class Grouping:
    """One grouping term. Its sites are `tau`, `L` and `z`, each followed by `suffix`."""

    codes: np.ndarray  # (rows,) in 0 .. levels - 1
    levels: int
    design: np.ndarray  # (rows, effects); a column of ones gives intercepts
    scale_priors: Sequence[Prior]  # one per effect
    concentration: float | None  # of the LKJ prior; None for a single effect
    suffix: str = ""

    def sample_root(self) -> Any:
        """diag(tau) L, the Cholesky factor of the covariance of one level's effects."""
        count = self.design.shape[1]
        tau = sample_vector(f"tau{self.suffix}", self.scale_priors)
        if self.concentration is None:
            return tau[:, None] * np.eye(count)
        lkj = dist.LKJCholesky(count, self.concentration)
        return tau[:, None] * numpyro.sample(f"L{self.suffix}", lkj)

    def add_to(self, eta: Any) -> Any:
        """The linear predictor `eta` with this term's effects added."""
        root = self.sample_root()
        standard = dist.Normal().expand([self.levels, len(root)]).to_event(2)
        effects = jnp.matmul(numpyro.sample(f"z{self.suffix}", standard), root.T)
        for k, column in enumerate(self.design.T):
            eta = eta + effects[:, k][self.codes] * column
        return eta


@dataclass(frozen=True, eq=False)
class Smooth:
    """The penalised part of a smooth. Its sites are `sds` and `w`, each followed by `suffix`."""

    basis: np.ndarray  # (rows, weights)
    scale_prior: Prior
    suffix: str

    def add_to(self, eta: Any) -> Any:
        """The linear predictor `eta` with this smooth added."""
        scale = sample_scalar(f"sds{self.suffix}", self.scale_prior)
        standard = dist.Normal().expand([self.basis.shape[1]]).to_event(1)
        return eta + jnp.matmul(self.basis, scale * numpyro.sample(f"w{self.suffix}", standard))


@dataclass(frozen=True, eq=False)
class LinearPredictor:
    """The parameter's link is `origin + unit * eta`. `suffix` follows the site `beta`."""

    design: np.ndarray  # (rows, coefficients)
    coefficient_priors: Sequence[Prior]
    groupings: Sequence[Grouping] = ()
    smooths: Sequence[Smooth] = ()
    link: str = "identity"
    origin: Any = 0.0  # a number, or one for each row
    unit: float = 1.0
    suffix: str = ""

    def sample_fixed(self) -> Any:
        """X beta, the share of eta that the coefficients make."""
        if not self.coefficient_priors:
            return np.zeros(len(self.design))
        return jnp.matmul(self.design, sample_vector(f"beta{self.suffix}", self.coefficient_priors))

    def sample_rest(self, eta: Any) -> Linked:
        """The parameter on each row, once smooths and group effects are added to X beta."""
        terms: list[Smooth | Grouping] = [*self.smooths, *self.groupings]
        for term in terms:
            eta = term.add_to(eta)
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
        numpyro.sample("y", noise, obs=self.response)


def arranged(family: Family, values: Values) -> Values:
    """The parameters as the family takes them: a categorical one has its means in a tuple."""
    return {"mu": tuple(values.values())} if family.domain is CATEGORIES else values
