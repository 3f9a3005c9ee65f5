"""A NumPyro distribution whose random draws come from NumPy."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

MOST_EVENTS = 1e18  # NumPy's limit on a Poisson rate
LARGEST_COUNT = 9.2e18  # just under the largest int64


def poisson(rng: np.random.Generator, size: Any, rate: Any) -> np.ndarray:
    """Beyond NumPy's limit the counts are floats, and normal to nine digits."""
    counts, huge = rng.poisson(np.fmin(rate, MOST_EVENTS), size), np.logical_not(rate < MOST_EVENTS)
    if not huge.any():
        return np.asarray(counts)
    spread = rng.standard_normal(size) / np.sqrt(np.maximum(rate, MOST_EVENTS))
    return np.where(huge, rate * (1 + spread), counts)


class HostDrawn(dist.Distribution):
    """Pullback calls `host_sampler` directly, and JAX reaches it by a callback."""

    def host_sampler(self) -> tuple[Callable[..., np.ndarray], list[Any]]:
        """`sampler(rng, size, *parameters)`, and the parameters, which broadcast to that size."""
        raise NotImplementedError

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        sampler, parameters = self.host_sampler()
        size, dtype = self.shape(sample_shape), jnp.result_type(int if self.is_discrete else float)

        def draw(seed: Any, *values: Any) -> np.ndarray:
            rng = np.random.default_rng(np.asarray(seed))
            draws = sampler(rng, size, *map(np.asarray, values))
            return np.asarray(np.fmin(draws, LARGEST_COUNT) if self.is_discrete else draws, dtype)

        result, seed = jax.ShapeDtypeStruct(size, dtype), jax.random.bits(key, (4,), np.uint32)
        return jax.pure_callback(draw, result, seed, *parameters, vmap_method="sequential")
