"""The linear predictor of one parameter of a regression.

    eta = X beta + sum over smooths of basis @ w + sum over groupings of (design * b[codes]).sum(1)
    w = sds z,    b[j] = diag(tau) L z[j],    z ~ N(0, 1),    L ~ LKJCholesky

Effects are non-centred, and groups are indexed, so that no indicator matrix is ever built. A
grouping that knows how informative its rows are stretches z to suit; see `_stretched_effects`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from pullback.regression.families.links import Linked
from pullback.regression.priors import Prior, sample_scalar, sample_vector


@dataclass(frozen=True, eq=False)
class Grouping:
    """One grouping term. Its sites are `tau`, `L` and `z`, each followed by `suffix`."""

    codes: np.ndarray  # (rows,) in 0 .. levels - 1
    levels: int
    design: np.ndarray  # (rows, effects); a column of ones gives intercepts
    scale_priors: Sequence[Prior]  # one per effect
    concentration: float | None  # of the LKJ prior; None for independent effects
    suffix: str = ""
    information: np.ndarray | None = None  # (levels, effects): each effect's rough data precision
    targets: np.ndarray | None = None  # (levels,): roughly each level's fitted mean of eta


@dataclass(frozen=True, eq=False)
class Smooth:
    """The penalised part of a smooth. Its sites are `sds` and `w`, each followed by `suffix`."""

    basis: np.ndarray  # (rows, weights)
    scale_prior: Prior
    suffix: str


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
        if not self.coefficient_priors:
            return np.zeros(len(self.design))
        return jnp.matmul(self.design, sample_vector(f"beta{self.suffix}", self.coefficient_priors))

    def sample_rest(self, eta: Any) -> Linked:
        """The parameter, given what `sample_fixed` gave."""
        for smooth in self.smooths:
            scale = sample_scalar(f"sds{smooth.suffix}", smooth.scale_prior)
            standard = dist.Normal().expand([smooth.basis.shape[1]]).to_event(1)
            eta = eta + jnp.matmul(
                smooth.basis, scale * numpyro.sample(f"w{smooth.suffix}", standard)
            )
        for grouping in self.groupings:
            for effects, column in zip(
                _sample_effects(grouping, eta), grouping.design.T, strict=True
            ):
                eta = eta + effects[grouping.codes] * column
        return Linked(eta if self.unit == 1 else self.unit * eta, self.link, self.origin)


def _sample_effects(grouping: Grouping, eta: Any) -> list[Any]:
    """The columns of b, given the terms of eta that come before them."""
    count, suffix = grouping.design.shape[1], grouping.suffix
    tau = sample_vector(f"tau{suffix}", grouping.scale_priors)
    cholesky: Any = np.eye(count)
    if grouping.concentration is not None and count > 1:
        cholesky = numpyro.sample(f"L{suffix}", dist.LKJCholesky(count, grouping.concentration))
    root = tau[:, None] * cholesky
    if grouping.information is not None:
        return _stretched_effects(root, grouping.information, _excess(grouping, eta), suffix)
    z = numpyro.sample(f"z{suffix}", dist.Normal().expand([grouping.levels, count]).to_event(2))
    effects = jnp.matmul(z, root.T)
    return [effects[:, k] for k in range(count)]


def _excess(grouping: Grouping, eta: Any) -> Any:
    if grouping.targets is None:
        return None
    totals = jnp.zeros(grouping.levels).at[grouping.codes].add(eta)
    return totals / np.bincount(grouping.codes) - grouping.targets


def _stretched_effects(root: Any, information: np.ndarray, excess: Any, suffix: str) -> list[Any]:
    """The same b, from sites `z.k` that stay easy to sample when the data pin a level down.

    Given the earlier effects, effect k is m + s z with z standard normal. Rows with precision h
    confine z to a ridge along which s z is constant, so the site is instead

        z' = r z + s h m / r,    r = sqrt(1 + s² h).

    That is z itself where s² h is small and b sqrt(h) where it is large: a partial non-centring
    (Papaspiliopoulos et al., arXiv 0708.3797). Any h gives the same posterior. Half the rows'
    precision is used, which leaves z' least dependent on s. Rows pin a nested intercept down only
    together with the terms before it, so their `excess` over the level's target takes the place of
    its m. Each column of b is a site `b.k`.
    """
    standard: list[Any] = []
    effects = []
    for k, precision in enumerate(information.T / 2):
        mean, scale = sum(root[k, i] * z for i, z in enumerate(standard)), root[k, k]
        stretch = jnp.sqrt(1 + scale**2 * precision)
        known = mean if k else excess
        shift = 0.0 if known is None else scale * precision * known / stretch
        site = numpyro.sample(f"z{suffix}.{k}", dist.Normal(shift, stretch).to_event(1))
        standard.append((site - shift) / stretch)
        effects.append(numpyro.deterministic(f"b{suffix}.{k}", mean + scale * standard[k]))
    return effects
