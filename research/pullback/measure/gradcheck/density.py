"""A Density as objectives at one point: XLA, which is the reference, and each back end."""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from pullback.bayes.model.density import Density
from pullback.errors import InputError
from pullback.ir.backends.compiled.executable import Compiled
from pullback.measure.agreement import Tensors
from pullback.measure.gradcheck.objective import Objective, of_function


def density_objectives(density: Density, point: Any, seed: int) -> dict[str, Objective]:
    """`point` is unconstrained: a flat vector, a dict of sites, or None for a seeded one."""
    if not density.size:
        raise InputError("the model has no latent site, so there is no gradient to check")
    split, join = density.source.traced.split, density.source.traced.join
    if point is None:
        point = _finite_point(density, np.random.default_rng(seed))
    elif isinstance(point, Mapping) and point.keys() == density.sites.keys():
        point = join(point)
    if isinstance(point, Mapping) or np.shape(point) != (density.size,):
        raise InputError(f"a point is a vector of {density.size} or a dict like {density.sites}")
    everything = split(x := np.array(point, np.float64))
    start = {name: tensor for name, tensor in everything.items() if tensor.size}

    def objective(run: Callable[[np.ndarray], tuple[float, np.ndarray]]) -> Objective:
        return Objective(
            start,
            lambda tensors: float(run(join(everything | tensors))[0]),
            lambda tensors: split(run(join(everything | tensors))[1]),
            np.dtype(np.float64),
        )

    if not math.isfinite(density.value_and_grad(x)[0]):
        raise InputError(f"there is no gradient at this point: {density.explain(x)}")
    by_jax = density.by_jax(x)

    def log_density(tensors: Tensors) -> Any:
        return by_jax(jnp.concatenate([jnp.ravel(tensors[name]) for name in start]))

    objectives = {
        "XLA": of_function(log_density, OrderedDict(start), "float64"),
        "interpreter": objective(density.value_and_grad),
    }
    if isinstance(fastest := density.native(), Compiled):
        objectives["compiled"] = objective(fastest.run)
    return objectives


def _finite_point(density: Density, rng: np.random.Generator) -> np.ndarray:
    for radius in np.repeat([1.0, 0.1, 2.0], 30):
        point = rng.uniform(-radius, radius, density.size)
        if math.isfinite(density.value_and_grad(point)[0]):
            break
    return point
