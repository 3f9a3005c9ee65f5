"""Link functions, and a parameter known through its linear predictor."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special

Function = Callable[[Any], Any]


@dataclass(frozen=True)
class Link:
    """`inverse(eta, numpy, special)` serves NumPy and JAX alike.

    `log` and `log1m` give log(value) and log(1 - value) from eta, where that keeps more digits.
    """

    apply: Function
    inverse: Callable[[Any, Any, Any], Any]
    log: Function | None = None
    log1m: Function | None = None


def numpy_for(x: Any) -> Any:
    """JAX's NumPy for a JAX array, and otherwise NumPy itself."""
    return jnp if isinstance(x, jax.Array) else np


def log1mexp(x: Any) -> Any:
    """log(1 - exp(x)), for a negative x."""
    return jnp.log(-jnp.expm1(x))


LINKS = {
    "identity": Link(lambda mu: mu, lambda eta, xp, sp: eta),
    "log": Link(np.log, lambda eta, xp, sp: xp.exp(eta), lambda eta: eta),
    "logm1": Link(lambda mu: np.log(mu - 1), lambda eta, xp, sp: 1 + xp.exp(eta)),
    "inverse": Link(lambda mu: 1 / mu, lambda eta, xp, sp: 1 / eta, lambda eta: -jnp.log(eta)),
    "sqrt": Link(np.sqrt, lambda eta, xp, sp: eta**2, lambda eta: 2 * jnp.log(eta)),
    "logit": Link(
        scipy.special.logit,
        lambda eta, xp, sp: sp.expit(eta),
        lambda eta: -jax.nn.softplus(-eta),
        lambda eta: -jax.nn.softplus(eta),
    ),
    "probit": Link(
        scipy.special.ndtri,
        lambda eta, xp, sp: sp.ndtr(eta),
        jax.scipy.special.log_ndtr,
        lambda eta: jax.scipy.special.log_ndtr(-eta),
    ),
    "cloglog": Link(
        lambda mu: np.log(-np.log1p(-mu)),
        lambda eta, xp, sp: -xp.expm1(-xp.exp(eta)),
        lambda eta: log1mexp(-jnp.exp(eta)),
        lambda eta: -jnp.exp(eta),
    ),
}


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["eta", "origin"], meta_fields=["link"]
)
@dataclass(frozen=True)
class Linked:
    """The parameter whose link is `origin + eta`. A large origin is kept apart to save digits."""

    eta: Any
    link: str = "identity"
    origin: Any = 0.0

    @property
    def whole(self) -> Any:
        return self.origin + self.eta

    @property
    def value(self) -> Any:
        eta = self.whole
        modules = (jnp, jax.scipy.special) if isinstance(eta, jax.Array) else (np, scipy.special)
        return LINKS[self.link].inverse(eta, *modules)

    @property
    def log(self) -> Any:
        exact = LINKS[self.link].log
        return exact(self.whole) if exact else jnp.log(self.value)

    @property
    def log1m(self) -> Any:
        exact = LINKS[self.link].log1m
        return exact(self.whole) if exact else jnp.log1p(-self.value)

    def residual(self, y: Any) -> Any:
        return (y - self.origin) - self.eta if self.link == "identity" else y - self.value
