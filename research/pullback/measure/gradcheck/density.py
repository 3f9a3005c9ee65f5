"""A Density as objectives at one point: XLA, which is the reference, and each back end.

All of those run the model as it was traced, so NumPyro's own potential energy checks the tracing.
"""

import dataclasses
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from pullback.agreement import Tensors
from pullback.bayes.model.density import Density
from pullback.bayes.verify.as_written import AsWritten
from pullback.bayes.verify.by_numpyro import numpyro_log_density
from pullback.errors import InputError
from pullback.ir.backends.interpreter import Interpreter
from pullback.measure.gradcheck.objective import Objective, of_function


def density_objectives(
    density: Density, point: Any, seed: int, notes: list[str]
) -> dict[str, Objective]:
    """`point` is unconstrained: a flat vector, a dict of sites, or None for a seeded one.

    What cannot be compared is added to `notes`.
    """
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
    try:
        by_jax, written = density.by_jax(x), AsWritten(density)
    except InputError:
        notes.append("JAX cannot differentiate this model, so only XLA's value was compared.")
        by_jax, written = density.source.traced.sum_by_jax(density._keys), None

    def log_density(tensors: Tensors) -> Any:
        return by_jax(jnp.concatenate([jnp.ravel(tensors[name]) for name in start]))

    xla = of_function(log_density, OrderedDict(start), "float64", value_only=not written)
    objectives = {
        "XLA": dataclasses.replace(xla, as_written=written),
        "interpreter": objective(density.value_and_grad),
    }
    if not isinstance(fastest := density.native(), Interpreter):
        objectives["compiled"] = objective(fastest.run)
    if density.is_numpyros_potential:
        for name, own in _by_numpyro(density, everything, start, notes).items():
            objectives[name] = dataclasses.replace(own, as_written=written)
    return objectives


def _by_numpyro(
    density: Density, everything: Tensors, start: Tensors, notes: list[str]
) -> dict[str, Objective]:
    by_numpyro = numpyro_log_density(density.source, density.source.traced.join(everything))

    def log_density(tensors: Tensors) -> Any:
        return by_numpyro({**everything, **tensors})

    try:
        objective = of_function(log_density, OrderedDict(start), "float64")
        value, gradient = objective.evaluate(start)
    except Exception as error:  # the model's own code runs, on other kinds of array
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        notes.append(f"NumPyro's own potential was not compared, since it fails: {cause}.")
        return {}
    if math.isfinite(value) and not all(np.isfinite(each).all() for each in gradient.values()):
        notes.append("NumPyro's own gradient is not finite, so only its value was compared.")
        objective = dataclasses.replace(objective, gradient=lambda _: {})
    return {"NumPyro": objective}


def _finite_point(density: Density, rng: np.random.Generator) -> np.ndarray:
    for radius in np.repeat([1.0, 0.1, 2.0], 30):
        point = rng.uniform(-radius, radius, density.size)
        if math.isfinite(density.value_and_grad(point)[0]):
            break
    return point
