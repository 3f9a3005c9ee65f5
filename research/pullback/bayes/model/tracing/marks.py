"""Marks that keep a model's sample statements in its jaxpr, so that it need never be run again.

A statement leaves an identity operation on each traced argument of its distribution, and then one
on its value, which holds the distribution without those arguments. Neither engine computes anything
for them. `bayes/model/replay.py` finds them, and can give each statement another value.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from numpyro.distributions import Distribution

from pullback.bayes.model.tracing.containers import Place, replacing_parts

ARGUMENT = "pullback argument"


@dataclass(frozen=True)
class _Argument:
    position: int


@dataclass(frozen=True, eq=False)
class Mark:
    """Call it with the traced arguments for the distribution. JAX holds what is callable weakly."""

    site: str
    template: Any

    def __call__(self, arguments: Sequence[Any]) -> Distribution:
        def filled(_: Place, part: Any) -> Any:
            return arguments[part.position] if isinstance(part, _Argument) else None

        return replacing_parts(self.template, filled)


def marked(site: str, distribution: Distribution, value: Any) -> Any:
    """The statement's `value`, as the rest of the model must see it."""
    arguments: list[Any] = []

    def taken_out(_: Place, part: Any) -> Any:
        if isinstance(part, jax.core.Tracer):
            arguments.append(part)
            return _Argument(len(arguments) - 1)
        return part.copy() if isinstance(part, np.ndarray) else None

    mark: Any = Mark(site, replacing_parts(distribution, taken_out))
    value = jnp.asarray(value)
    if value.dtype.kind in "biu" and not has_discrete_support(distribution):
        value = value.astype(float)  # so that a replicate of whole numbers can take their place
    checkpoint_name(arguments, ARGUMENT)
    return checkpoint_name(value, mark)


def has_discrete_support(distribution: Distribution) -> bool:
    """A user's own distribution may declare no support."""
    try:
        return bool(distribution.support.is_discrete)
    except (AttributeError, NotImplementedError):
        return False
