"""Gathering a sharded weight anew for each use, so that no device holds all the weights at once.

Differentiation keeps a gathered weight from the forward pass until the backward pass needs it. This
rewrite repeats the all-gather instead, as FSDP does (Zhao et al. 2023).
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, Var, jaxpr_as_fun, no_effects

_GATHERS = ("all_gather", "sharding_constraint")  # on each device, or in a program that XLA splits
# What is made of gathered weights by these alone is as large as they are, and is made again too.
_REARRANGEMENTS = ("convert_element_type", "transpose", "reshape", "concatenate", "rev")


def gathering_at_each_use(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, of pytrees of arrays, with each all-gather of an input moved to its uses."""

    def rewritten(*args: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        moved = traced.replace(jaxpr=traced.jaxpr.replace(eqns=_moved(traced.jaxpr)))
        results = jaxpr_as_fun(moved)(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return rewritten


def _moved(jaxpr: Jaxpr) -> list[Any]:
    """A barrier ties each use's shards to the newest activation of the use before it.

    So XLA cannot merge the gathers again, and one use's gathers overlap the work of the last.
    """
    recipes: dict[Any, Any] = {}  # for each gathered value, the equation that makes it
    made_at: dict[Any, int] = {}
    equations: list[Any] = []
    last_activation: list[Any] = []

    def remade(value: Any, use: Any, narrowing: Any = None) -> Any:
        """`narrowing` rounds the value. It is moved to the shards, which halves what is sent."""
        if not isinstance(value, Var) or value not in recipes:
            return value
        recipe = recipes[value]
        if _narrows(recipe):
            return remade(recipe.invars[0], use, recipe)
        dtype = (narrowing.outvars[0] if narrowing else value).aval.dtype  # type: ignore[union-attr]
        if recipe.primitive.name in _GATHERS:
            tied = [*recipe.invars, *last_activation]
            inputs = [Var(each.aval) for each in tied]
            barrier = {"primitive": lax.optimization_barrier_p, "effects": no_effects}
            equations.append(use.replace(invars=tied, outvars=inputs[:], params={}, **barrier))
            del inputs[1:]
            if narrowing:
                shard, inputs = inputs, [Var(inputs[0].aval.update(dtype=dtype))]
                equations.append(narrowing.replace(invars=shard, outvars=inputs[:]))
        elif narrowing and recipe.primitive is lax.convert_element_type_p:
            recipe, inputs = narrowing, [remade(value, use)]
        else:
            inputs = [remade(each, use, narrowing) for each in recipe.invars]
        fresh = Var(value.aval.update(dtype=dtype))
        equations.append(
            recipe.replace(invars=inputs, outvars=[fresh], source_info=use.source_info)
        )
        return fresh

    for place, equation in enumerate(jaxpr.eqns):
        variables = [each for each in equation.invars if isinstance(each, Var)]
        gathered = [each in recipes for each in variables]
        if equation.primitive.name in _GATHERS:
            repeated = not any(each in made_at for each in variables)
        else:
            repeated = equation.primitive.name in _REARRANGEMENTS and all(gathered or [False])
        if repeated:
            recipes[equation.outvars[0]] = equation  # it also stays, and is dead unless returned
        elif any(gathered):
            equation = equation.replace(invars=[remade(x, equation) for x in equation.invars])
            activations = [each for each in variables if each in made_at and each not in recipes]
            last_activation = sorted(activations, key=made_at.__getitem__)[-1:] or last_activation
        equations.append(equation)
        made_at.update(dict.fromkeys(equation.outvars, place))
    return equations


def _narrows(equation: Any) -> bool:
    types = [x.aval.dtype.name for x in (*equation.invars, *equation.outvars)]
    return types == ["float32", "bfloat16"]
