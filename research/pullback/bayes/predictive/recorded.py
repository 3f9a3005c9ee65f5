"""What a distribution can tell of its data, beside their values: censoring, weights and trials."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from pullback.bayes.model.tracing.arguments import unwrapped
from pullback.bayes.predictive.samplers import Sampler

_ONE_SIDED = (dist.LeftCensoredDistribution, dist.RightCensoredDistribution)


@dataclass(frozen=True)
class Recorded:
    """A distribution may have one as its attribute `recorded`. Its draws are single, exact values.

    A value is above the first of its `bounds` and at most the second, or is exact if they are
    equal or NaN. `atoms` are the values of a continuous distribution that have a probability.
    `within(positions)` is a sampler of the values at those positions, given their bounds.
    `limits` are the ends at which it is truncated, if its support does not show them.
    """

    bounds: tuple[Any, Any] | None = None
    weights: Any = None
    trials: Any = None
    atoms: tuple[float, ...] = ()
    within: Callable[[np.ndarray], Sampler] | None = None
    limits: tuple[Any, Any] | None = None


def uncensored(distribution: dist.Distribution) -> dist.Distribution:
    """Without any mask or expansion, or NumPyro's censoring."""
    own = unwrapped(distribution)
    censors = isinstance(own, (*_ONE_SIDED, dist.IntervalCensoredDistribution))
    return unwrapped(own.base_dist) if censors else own


def recorded(distribution: dist.Distribution, value: Any) -> Recorded | None:
    """For NumPyro's distributions too. None if it says only that it is not `replicable`."""
    own = unwrapped(distribution)
    if isinstance(declared := getattr(own, "recorded", None), Recorded):
        return declared
    if isinstance(own, _ONE_SIDED):
        left = isinstance(own, dist.LeftCensoredDistribution)
        end = jnp.where(own.censored, -np.inf if left else np.inf, value)
        return Recorded((end, value) if left else (value, end))
    if isinstance(own, dist.IntervalCensoredDistribution):
        lower = jnp.where(own.left_censored, -np.inf, value[..., 0])
        return Recorded((lower, jnp.where(own.right_censored, np.inf, value[..., 1])))
    if not getattr(own, "replicable", True):
        return None
    binomial = isinstance(own, dist.BinomialLogits | dist.BinomialProbs | dist.BetaBinomial)
    return Recorded(trials=own.total_count if binomial else None)
