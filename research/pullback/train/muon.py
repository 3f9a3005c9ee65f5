"""Muon (Jordan 2024) from Optax's parts, with the orthogonalisation shared out among devices."""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.lax import with_sharding_constraint
from jax.sharding import NamedSharding
from optax.contrib import MuonDimensionNumbers, scale_by_muon

from pullback.train.layout import SPLIT, Layout
from pullback.train.problem import Params

_UPDATE_RMS = 0.2  # AdamW's typical update size, so that one rate serves both


def directions(momentum: float, layout: Layout | None) -> optax.GradientTransformation:
    """Orthogonalised momentum of AdamW's size, for kernels whose output axis is last."""

    def matrix_axes(params: Params) -> Params:
        return jax.tree.map(
            lambda value: MuonDimensionNumbers(tuple(range(value.ndim - 1)), value.ndim - 1), params
        )

    options: dict[str, Any] = {"beta": momentum, "weight_dimension_numbers": matrix_axes}
    resized = optax.stateless_with_tree_map(_to_adam_size)
    if layout is None or layout.mesh.size == 1:
        return optax.chain(scale_by_muon(**options), resized)
    shared = optax.stateless(lambda updates, _: _orthogonalized(updates, layout))
    return optax.chain(scale_by_muon(ns_steps=0, **options), shared, resized)


def _orthogonalized(updates: Any, layout: Layout) -> Any:
    """Kernels of one shape are stacked, and each device takes some of them whole."""

    def at_home(kernel: jax.Array) -> jax.Array:
        return with_sharding_constraint(kernel, layout.sharding(kernel))

    kernels, structure = jax.tree.flatten(updates)
    groups, by_kernel = defaultdict(list), NamedSharding(layout.mesh, SPLIT)
    for index, kernel in enumerate(kernels):
        groups[kernel.shape, kernel.dtype].append(index)
    for (shape, _), group in groups.items():
        own = [at_home(kernels[index]) for index in group]
        padding = [jnp.zeros_like(own[0])] * (-len(own) % layout.mesh.size)
        home = NamedSharding(layout.mesh, jax.P(None, *layout.spec(own[0])))
        stack = with_sharding_constraint(jnp.stack(own + padding), home)
        stack = with_sharding_constraint(stack, by_kernel)
        axes = MuonDimensionNumbers(tuple(range(1, len(shape))), len(shape))
        rule = scale_by_muon(beta=0.0, nesterov=False, weight_dimension_numbers=axes)
        stack = with_sharding_constraint(rule.update(stack, rule.init(stack))[0], by_kernel)
        stack = with_sharding_constraint(stack, home)
        for place, index in enumerate(group):
            kernels[index] = stack[place]
    return jax.tree.unflatten(structure, kernels)


def _to_adam_size(update: jax.Array, _: object) -> jax.Array:
    """A semi-orthogonal matrix has an RMS of one over the root of its longer side."""
    outputs = update.shape[-1]
    return update * (_UPDATE_RMS * max(update.size // outputs, outputs) ** 0.5)
