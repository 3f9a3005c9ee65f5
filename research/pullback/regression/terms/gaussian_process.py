"""`gp()`: a Gaussian process, as sines whose weights have its spectral density as their variance.

This is the Hilbert-space approximation of Solin and Särkkä (arXiv 1401.5508), with the rule for its
resolution of Riutort-Mayol et al. (arXiv 2004.11408). As in brms, the inputs are scaled so that the
farthest two points are 1 apart, and the sines reach to `c` from their centre.

The sum over the sines is a quadrature of the spectral density. Their evenly spaced frequencies miss
the narrow peak that a long length scale has at 0, so here further ones crowd there.
"""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import gammaincinv

from pullback.regression.formulas.design import Design
from pullback.regression.prior_choice import SCALE
from pullback.regression.prior_text import rescaled
from pullback.regression.priors import Prior, sample_scalar
from pullback.regression.terms.surface import Surface
from pullback.regression.terms.term import WIDTH, Draws, Effect, Part, Scope

DEFAULT_SIZES = (40, 12)  # sines along each of one or two variables
CROWDED = (10, 5)  # further ones, which suit length scales up to that many times c / 5
LEAST_STEP = 0.03  # between the lowest frequencies, as a share of that between the highest
MAX_SINES = 1600
# Each kernel's Matérn order, and r such that k sines resolve length scales from r c / k.
KERNELS = {"exp_quad": (math.inf, 1.75), "matern52": (2.5, 2.65), "matern32": (1.5, 3.42)}


class GaussianProcess(Surface):
    """`gp(x, k, c, cov, scale, by)`, or the same of two variables with one length scale."""

    defaults = {"k": None, "c": 1.25, "cov": "exp_quad", "scale": True}
    is_centred = False

    def check_options(self) -> None:
        size, reach, kernel, scaled = self.options.values()
        self.require(not isinstance(size, list), "k is one number")
        self.require((size or 0) ** len(self.inputs) <= MAX_SINES, "k of two variables is up to 40")
        self.require(type(reach) in (int, float) and 1 <= reach < np.inf, "c is a number from 1")
        self.require(kernel in list(KERNELS), f"cov is one of {', '.join(map(repr, KERNELS))}")
        self.require(type(scaled) is bool, "scale is TRUE or FALSE")

    def shape(self, x: np.ndarray, learnt: dict[str, Any], design: Design) -> list[Part]:
        size, reach, kernel, scaled = self.options.values()
        size = size or DEFAULT_SIZES[x.shape[1] - 1]
        if not learnt:
            distinct = np.unique(x, axis=0)
            self.require(len(distinct) > 2, "three distinct values are needed")
            learnt |= {"lower": x.min(axis=0).tolist(), "upper": x.max(axis=0).tolist()}
            learnt |= {"span": _diameter(distinct), "spans": {}}
            learnt["crowded"] = CROWDED[x.shape[1] - 1]
            learnt["gap"] = float(np.diff(distinct[:, 0]).min()) if x.shape[1] == 1 else 0.0
        z = (x - np.add(learnt["lower"], learnt["upper"]) / 2) / learnt["span"]
        design.mark_beyond(self.text, ((x < learnt["lower"]) | (x > learnt["upper"])).any(axis=1))
        if (outside := (np.abs(z) >= reach).any(axis=1)).any():  # The sines repeat there.
            design.undefined[f"{self.text}, so far from the fitted rows,"] = outside
        crowded = learnt["crowded"]
        orders = np.array(list(itertools.product(range(1, size + crowded + 1), repeat=x.shape[1])))
        bend = np.tanh(orders / crowded) if crowded else np.ones(orders.shape)
        frequencies = (orders - (1 - LEAST_STEP) * crowded * bend) * np.pi / (2 * reach)
        steps = 1 - (1 - LEAST_STEP) * (1 - bend**2)
        basis = np.tile(np.sqrt(np.prod(steps / reach, axis=1)), (len(x), 1))
        for column, own, turns in zip(z.T, frequencies.T, orders.T, strict=True):
            basis *= np.sin(column[:, None] * own + turns * np.pi / 2)
        order, rule = KERNELS[kernel]
        finest, gap = rule * reach / size, learnt["gap"] / learnt["span"]
        length = 1.0 if scaled else learnt["span"]
        longest = CROWDED[x.shape[1] - 1] * reach / 5
        return [Sines("", {}, basis, frequencies, order, finest, longest, gap, length)]

    def multiplied(self, part: Part, by: np.ndarray, x: np.ndarray, learnt: dict[str, Any]) -> Part:
        """As in brms, `sdgp` is in a number's units, and `lscale` a share of a level's own span."""
        assert isinstance(part, Sines)
        part = replace(part, basis=part.basis * by[:, None], by_size=learnt.get("by_scale", 1.0))
        if "by_scale" in learnt or not self.options["scale"]:
            return part
        if part.name not in learnt["spans"]:
            learnt["spans"][part.name] = (by.any() and _diameter(x[by != 0])) or learnt["span"]
        return replace(part, length=learnt["span"] / learnt["spans"][part.name])


@dataclass(frozen=True, eq=False)
class Sines(Part):
    """They suit length scales from `finest` to `longest`. `gap` is the least that the data resolve.

    The user's length scales are in units of which the inputs' span is `length`.
    """

    frequencies: np.ndarray  # (sines, variables)
    order: float
    finest: float
    longest: float
    gap: float
    length: float
    by_size: float = 1.0

    def effect(self, scope: Scope) -> "Process":
        name, choose = scope.prefix + self.name, scope.shared.priors.choose
        unit = scope.unit / self.by_size
        default = Prior("student_t", (3, 0, WIDTH * unit))
        sd = choose([f"sdgp({name})", *scope.keys("sdgp")], SCALE, default)
        default = rescaled(_between(min(max(self.finest / 2, self.gap), 0.5), 1), self.length)
        length = choose([f"lscale({name})", *scope.keys("lscale")], SCALE, default)
        priors = rescaled(sd, 1 / unit), rescaled(length, 1 / self.length)
        return Process(name, self, *priors, scope.shared.suffix("gp"), scope)

    def root_density(self, length: Any, xp: Any) -> Any:
        """The root of the spectral density at each frequency, for a process of variance 1."""
        nu, half = self.order, self.frequencies.shape[1] / 2
        squares = np.sum(self.frequencies**2, axis=1) * length**2
        log = half * (math.log(math.tau) + 2 * xp.log(length))
        if nu == math.inf:
            return xp.exp((log - squares / 2) / 2)
        log += math.lgamma(nu + half) - math.lgamma(nu) - half * math.log(nu)
        return xp.exp((log - (nu + half) * xp.log1p(squares / (2 * nu))) / 2)


@dataclass(frozen=True, eq=False)
class Process(Effect):
    """Its sites are `sdgp`, `lscale` and `zgp`, each followed by `suffix`.

    The data cannot tell its level from an intercept, so in the model the intercept has that level.
    """

    name: str
    sines: Sines
    sd_prior: Prior
    length_prior: Prior
    suffix: str
    scope: Scope

    @property
    def parameters(self) -> list[str]:
        return [f"sdgp({self.name})", f"lscale({self.name})"]

    def site_names(self) -> dict[str, str]:
        return {f"zgp{self.suffix}": self.name}

    def add_to(self, eta: Any, sampled: dict[str, Any]) -> Any:
        sd = sample_scalar(f"sdgp{self.suffix}", self.sd_prior)
        length = sample_scalar(f"lscale{self.suffix}", self.length_prior)
        standard = dist.Normal().expand([self.sines.basis.shape[1]]).to_event(1)
        z = numpyro.sample(f"zgp{self.suffix}", standard)
        basis = self.sines.basis - self.scope.has_intercept * self.sines.basis.mean(axis=0)
        basis /= self.sines.by_size
        return eta + jnp.matmul(basis, sd * self.sines.root_density(length, jnp) * z)

    def in_user_units(self, draws: Draws) -> Draws:
        sd, length, z = (draws.pop(site + self.suffix) for site in ("sdgp", "lscale", "zgp"))
        sd = sd / self.sines.by_size
        weights = sd[..., None] * self.sines.root_density(length[..., None], np) * z
        if self.scope.has_intercept:
            beta = draws[self.scope.beta] = draws[self.scope.beta].copy()
            beta[..., 0] -= weights @ self.sines.basis.mean(axis=0)
        values = self.scope.unit * sd, self.sines.length * length, self.scope.unit * weights
        return dict(zip([*self.parameters, f"b({self.name})"], values, strict=True))

    def derived(self) -> list[str]:
        """A high frequency's weight is next to nothing, over many orders of magnitude."""
        return [f"b({self.name})"]

    def doubts(self, draws: Draws) -> list[str]:
        length = np.median(draws[self.parameters[1]])
        finest, longest = np.multiply([self.sines.finest, self.sines.longest], self.sines.length)
        if finest <= length <= longest:
            return []
        advice = "the curve may be too smooth. Double its k"
        return [
            f"The length scale of {self.name} is about {length:.2g}, and its basis is accurate "
            f"only from {finest:.2g} to {longest:.2g}, so "
            f"{advice if length < finest else 'sdgp and lscale may be off. Double its c and k'}."
        ]


def _diameter(points: np.ndarray) -> float:
    """The largest distance between two points, from the extreme ones in many directions."""
    angles = np.linspace(0, np.pi, 90)
    along = points @ np.array([np.cos(angles), np.sin(angles)])[: points.shape[1]]
    gaps = points[along.argmax(axis=0)] - points[along.argmin(axis=0)]
    return float(np.linalg.norm(gaps, axis=1).max())


def _between(low: float, high: float) -> Prior:
    """The inverse gamma with 1% of its mass on either side of these bounds."""
    shapes = np.geomspace(100, 0.5, 200)
    ratios = gammaincinv(shapes, 0.99) / gammaincinv(shapes, 0.01)
    shape = float(np.interp(high / low, ratios, shapes))
    return Prior("inverse_gamma", (shape, float(low * gammaincinv(shape, 0.99))))
