"""A NumPyro distribution whose random draws come from NumPy."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist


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
            return np.asarray(sampler(rng, size, *map(np.asarray, values)), dtype)

        result, seed = jax.ShapeDtypeStruct(size, dtype), jax.random.bits(key, (4,), np.uint32)
        return jax.pure_callback(draw, result, seed, *parameters, vmap_method="sequential")
