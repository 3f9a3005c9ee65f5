"""A Density as objectives at one point: XLA, which is the reference, and each back end.

All of those run the model as it was traced, so NumPyro's own density checks the tracing.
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
from pullback.bayes.verify.by_numpyro import compare_with_numpyro
from pullback.errors import InputError
from pullback.ir.backends.interpreter import Interpreter
from pullback.measure.gradcheck.objective import Objective, of_function
from pullback.measure.gradcheck.result import GradCheck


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
        by_jax, written = density.by_jax(x), AsWritten(density.source.traced, density.keys)
    except InputError:
        notes.append("JAX cannot differentiate this model, so only XLA's value was compared.")
        by_jax, written = density.source.traced.sum_by_jax(density.keys), None

    def log_density(tensors: Tensors) -> Any:
        return by_jax(jnp.concatenate([jnp.ravel(tensors[name]) for name in start]))

    xla = of_function(log_density, OrderedDict(start), "float64", not written, any_type=True)
    objectives = {
        "XLA": dataclasses.replace(xla, as_written=written),
        "interpreter": objective(density.interpreted),
    }
    if not isinstance(fastest := density.native(), Interpreter):
        objectives["compiled"] = objective(fastest.run)
    return objectives


def add_numpyros_terms(density: Density, point: Tensors, check: GradCheck) -> None:
    """Compare the traced model with NumPyro's own density, if that is meant to be the same."""
    if not density.is_numpyros_potential:
        return
    traced = density.source.traced
    x = traced.join(traced.split(np.zeros(density.size)) | point)
    try:
        check.comparisons["traced model", "NumPyro"] = [*compare_with_numpyro(density, x[None])]
    except InputError as error:
        check.notes.append(f"NumPyro's own density was not compared. {error}")


def _finite_point(density: Density, rng: np.random.Generator) -> np.ndarray:
    for radius in np.repeat([1.0, 0.1, 2.0], 30):
        point = rng.uniform(-radius, radius, density.size)
        if math.isfinite(density.value_and_grad(point)[0]):
            break
    return point
