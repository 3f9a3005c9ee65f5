"""The values that a discrete latent site can take."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from pullback.errors import Unsupported
from pullback.ir.lowering.values import Shape


@dataclass(frozen=True)
class Finite:
    """Each element of an array of `shape` is an integer within `bounds`, if those are known yet."""

    shape: Shape
    bounds: tuple[int, int] | None
    in_reverse: bool = False  # it is in a scan that runs backwards

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def value(self, given: Any) -> Any:
        """The site's value from a float input. Clipping tells the IR how large it can be."""
        whole = given.astype(int)
        return whole if self.bounds is None else jnp.clip(whole, *self.bounds)


def own_copy(name: str) -> str:
    """The input at which a site's own log probability is taken.

    With that apart from the value that the rest of the model sees, a chain's probabilities are
    computed once for each previous state, and not for each pair of states.
    """
    return f"own:{name}"


def finite_of(name: str, support: Any, shape: Shape, in_reverse: bool) -> Finite:
    low, high = ends(name, support)
    if isinstance(low, jax.core.Tracer) or isinstance(high, jax.core.Tracer):
        return Finite(shape, None, in_reverse)
    return Finite(shape, (int(np.min(low)), int(np.max(high))), in_reverse)


def ends(name: str, support: Any) -> tuple[Any, Any]:
    """The least and greatest value of each element."""
    base = _base(support)
    if isinstance(base, type(constraints.boolean)):
        return 0, 1
    if isinstance(base, constraints.integer_interval):
        return base.lower_bound, base.upper_bound
    if isinstance(base, constraints.multinomial):
        return 0, base.upper_bound
    raise Unsupported(
        f"site {name!r} is discrete and not observed, and its support {base} is infinite, so it "
        "cannot be summed out. Pass its data as obs, or bound it: a Categorical over 0 to N, with "
        "this distribution's log_prob as its logits."
    )


def is_uniform(name: str, support: Any) -> bool:
    """Whether every value between the site's overall bounds is in the support."""
    plain = all(isinstance(end, int | np.integer) for end in ends(name, support))
    return plain and not isinstance(_base(support), constraints.multinomial)


def _base(support: Any) -> Any:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support
