"""`mo(x)`: an effect that keeps its direction over ordered levels (Bürkner and Charpentier 2020).

With D steps between the levels, a row of rank r gets b D (s[1] + ... + s[r]), where the shares s
sum to 1. That is b r, for which the rank is a plain column, and b times a deviation from that line.
The model centres both, so that an intercept's prior applies at the mean over the rows.
"""

import ast
import copy
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

from pullback.errors import InputError
from pullback.regression.formulas.design import Design
from pullback.regression.formulas.expression import MAX_BASIS, Expression, Lookup, Terms
from pullback.regression.prior_choice import PriorRange
from pullback.regression.prior_text import DIRICHLET
from pullback.regression.priors import Prior
from pullback.regression.terms.term import (
    Draws,
    Effect,
    Estimates,
    OnRows,
    Part,
    Scope,
    Special,
    SpecialVariable,
)


class Rank(SpecialVariable):
    """The position from 0 of an ordered factor's level, or of a whole number among those fitted.

    A step for each number between those would let the prior hold the curve to a straight line.
    """

    def _outermost(self, node: ast.expr) -> Any:
        if not isinstance(node, ast.Call) or len(node.args) != 1 or node.keywords:
            raise InputError(f"formula: {self.text} is not supported. mo() takes one variable.")
        self.inner = Expression(node.args[0])
        self.columns += self.inner.columns
        return self._ranks

    @property
    def is_label(self) -> bool:
        return self.inner.is_label

    def special(self, fixed: Terms) -> "Monotonic":
        return Monotonic(self, fixed)

    def _ranks(self, lookup: Lookup, state: dict[str, Any]) -> np.ndarray:
        values = self.inner.evaluate(lookup, state.setdefault("inner", {}))
        if "levels" not in state:
            state |= {"centred": True, "apart": True}
        if "levels" not in state and isinstance(values, pd.Categorical):
            state["levels"] = self.inner.order_of(values)
        elif "levels" not in state:
            if np.ndim(values) != 1 or np.any(values % 1 != 0) or len({*values}) > MAX_BASIS + 1:
                raise ValueError(f"it takes ordered labels, or up to {MAX_BASIS + 1} whole numbers")
            state["levels"] = list(map(int, np.unique(values)))
        levels = state["levels"]
        if not isinstance(levels[0], str) and np.all(
            (levels[0] <= values) & (values <= levels[-1])
        ):
            return np.asarray(np.interp(values, levels, np.arange(len(levels))))
        ranks = pd.Index(levels).get_indexer(pd.Index(np.asarray(values)))
        if ranks.min() < 0:
            raise ValueError(f"{values[ranks.argmin()]} is not one of {levels}")
        return ranks.astype(float)


class Monotonic(Special):
    """The deviations of every column that has this `rank` in it. Each has its own shares."""

    def __init__(self, rank: Rank, fixed: Terms) -> None:
        self.source = self.text = rank.text
        self._rank, self._fixed = rank, fixed
        alone = (sum(isinstance(v, Rank) for v in term) == 1 for term in fixed if rank in term)
        self.require(all(alone), "a product with another mo() is not supported")

    def parts(self, design: Design) -> list[Part]:
        rank = self._rank
        ranks, levels = design.vector(rank), design.learnt(self.text)["levels"]
        self.require(len(levels) > 2, "there are under three levels, so make it a plain term")
        one = copy.copy(rank)  # With 1 for the rank, a column is what multiplies it.
        one._node = lambda lookup, state: 1.0
        terms = tuple(tuple(one if v is rank else v for v in term) for term in self._fixed)
        names, matrix, owners = design.coded(terms)
        taken = np.clip(ranks[:, None] - np.arange(len(levels) - 1), 0, 1)
        own = (k for k, owner in enumerate(owners) if one in terms[owner])
        centred = design.learnt(self.text)["centred"]
        return [Steps(names[k], {}, taken * matrix[:, [k]], centred) for k in own]


@dataclass(frozen=True, eq=False)
class Steps(Part):
    """`basis` has a column for each step. It is named as its coefficient is."""

    centred: bool

    def effect(self, scope: Scope) -> "Shares":
        name, count = scope.prefix + self.name, self.basis.shape[1]
        if name not in scope.columns:
            raise InputError(f"formula: the terms before {name} determine it. Remove one of them.")
        keys, default = [f"simo({name})", *scope.keys("simo")], Prior(DIRICHLET, (1.0,))
        given = scope.shared.priors.choose(keys, PriorRange((DIRICHLET,)), default).arguments
        if len(given) not in (1, count):
            raise InputError(f"priors: {keys[0]} takes one concentration, or {count}, one a step.")
        position, scale = scope.columns[name]
        site, concentration = f"simo{scope.shared.suffix('simo')}", np.broadcast_to(given, count)
        basis = self.basis / scale
        centre = basis.mean(axis=0) * self.centred * (scope.has_intercept or scope.has_thresholds)
        return Shares(name, basis - centre, centre, concentration, site, scope, position)

    def added_to(self, eta: OnRows, estimates: Estimates) -> OnRows:
        shares = np.vstack(list(map(estimates.pooled, estimates.parameters)))
        weights = estimates.pooled(estimates.name) * (len(shares) * shares - 1)
        return lambda rows: eta(rows) + self.basis[rows] @ weights


@dataclass(frozen=True, eq=False)
class Shares(Effect):
    """Its coefficient is at `position` in the site `scope.beta`. `centre` was taken off `basis`."""

    name: str
    basis: np.ndarray
    centre: np.ndarray
    concentration: np.ndarray
    site: str
    scope: Scope
    position: int

    @property
    def parameters(self) -> list[str]:
        return [f"simo({self.name})[{k + 1}]" for k in range(len(self.concentration))]

    def site_names(self) -> dict[str, str]:
        return {self.site: f"simo({self.name})"}

    def add_to(self, eta: Any, sampled: dict[str, Any]) -> Any:
        shares = numpyro.sample(self.site, dist.Dirichlet(self.concentration))
        return eta + jnp.matmul(self.basis, self._weights(sampled[self.scope.beta], shares))

    def in_user_units(self, draws: Draws) -> Draws:
        shares, beta = draws.pop(self.site), draws[self.scope.beta].copy()
        level = self._weights(beta, shares) @ self.centre
        if self.scope.has_thresholds:
            draws["thresholds"] = draws["thresholds"] + level[..., None]
        else:
            beta[..., 0] -= level
            draws[self.scope.beta] = beta
        return dict(zip(self.parameters, np.moveaxis(shares, -1, 0), strict=True))

    def _weights(self, beta: Any, shares: Any) -> Any:
        return beta[..., self.position, None] * (len(self.concentration) * shares - 1)
