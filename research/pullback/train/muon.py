"""Muon (Jordan 2024) from Optax's parts, with the orthogonalisation shared out among devices."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.lax import with_sharding_constraint
from jax.sharding import NamedSharding
from optax.contrib import MuonDimensionNumbers, scale_by_muon

from pullback.train.layout import SPLIT, Layout
from pullback.train.matrices import Matrix
from pullback.train.problem import Params

_UPDATE_RMS = 0.2  # AdamW's typical update size, so that one rate serves both


def directions(
    momentum: float, matrices: Mapping[str, Matrix], layout: Layout | None
) -> optax.GradientTransformation:
    """Orthogonalised momentum of AdamW's size, for each matrix of a stack apart."""

    def matrix_axes(params: Params) -> Params:
        return jax.tree.map_with_path(
            lambda path, _: MuonDimensionNumbers(*matrices[path[0].key]), params
        )

    def to_adam_size(path: Any, update: jax.Array) -> jax.Array:
        """A semi-orthogonal matrix has an RMS of one over the root of its longer side."""
        sides = (math.prod(update.shape[axis] for axis in side) for side in matrices[path[0].key])
        return update * (_UPDATE_RMS * max(sides) ** 0.5)

    options: dict[str, Any] = {"beta": momentum, "weight_dimension_numbers": matrix_axes}
    resized = optax.stateless(lambda updates, _: jax.tree.map_with_path(to_adam_size, updates))
    if layout is None or layout.mesh.size == 1:
        return optax.chain(scale_by_muon(**options), resized)
    shared = optax.stateless(lambda updates, _: _orthogonalized(updates, matrices, layout))
    return optax.chain(scale_by_muon(ns_steps=0, **options), shared, resized)


def _orthogonalized(updates: Any, matrices: Mapping[str, Matrix], layout: Layout) -> Any:
    """Kernels of one shape are stacked, and each device takes some of them whole."""

    def at_home(kernel: jax.Array) -> jax.Array:
        return with_sharding_constraint(kernel, layout.sharding(kernel))

    kernels, structure = jax.tree.flatten(updates)
    groups, by_kernel = defaultdict(list), NamedSharding(layout.mesh, SPLIT)
    for index, (path, kernel) in enumerate(jax.tree.leaves_with_path(updates)):
        groups[matrices[path[0].key], kernel.shape, kernel.dtype].append(index)
    for (matrix, *_), group in groups.items():
        own = [at_home(kernels[index]) for index in group]
        padding = [jnp.zeros_like(own[0])] * (-len(own) % layout.mesh.size)
        home = NamedSharding(layout.mesh, jax.P(None, *layout.spec(own[0])))
        stack = with_sharding_constraint(jnp.stack(own + padding), home)
        stack = with_sharding_constraint(stack, by_kernel)
        axes = MuonDimensionNumbers(*(tuple(axis + 1 for axis in side) for side in matrix))
        rule = scale_by_muon(beta=0.0, nesterov=False, weight_dimension_numbers=axes)
        stack = with_sharding_constraint(rule.update(stack, rule.init(stack))[0], by_kernel)
        stack = with_sharding_constraint(stack, home)
        for place, index in enumerate(group):
            kernels[index] = stack[place]
    return jax.tree.unflatten(structure, kernels)
