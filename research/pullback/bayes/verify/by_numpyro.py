"""A model's log density by NumPyro's own potential energy, which owes nothing to our tracing."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.handlers import condition
from numpyro.infer.util import potential_energy

from pullback.bayes.model.traced_model import TracedModel
from pullback.bayes.model.tracing.handlers import Fixed, abstractly
from pullback.native.precision import in_precision


def numpyro_log_density(source: TracedModel, x: np.ndarray) -> Callable[[Mapping[str, Any]], Any]:
    """A JAX function of the unconstrained sites, in their order. Use it under `in_precision`.

    Discrete sites are held at a draw z given `x`, since p(x) = p(x, z) / p(z | x) (Chib 1995).
    """
    model: Any = functools.partial(source.function, *source.args, **source.kwargs)
    log_conditional = None
    if source.marginal:
        draw, log_conditional = source.marginal.drawn(x)
        # NumPyro reads the values of a backward scan in the order of its steps.
        finite = source.joint.finite
        draw = {name: z[::-1] if finite[name].in_reverse else z for name, z in draw.items()}
        with in_precision():
            model = condition(model, jax.device_put(draw))

    def log_density(sites: Mapping[str, Any]) -> Any:
        with abstractly():
            joint = -potential_energy(Fixed(model), (), {}, sites)
        if log_conditional is None:
            return joint
        return joint - log_conditional(jnp.concatenate([jnp.ravel(v) for v in sites.values()]))

    return log_density
