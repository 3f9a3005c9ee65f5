"""Leave one equation to JAX: now if it reads the data alone, else whenever the program runs."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from pullback.ir.build import Builder
from pullback.ir.graph import Node
from pullback.ir.lowering.hooks import guarding
from pullback.ir.lowering.integers import type_bounds
from pullback.ir.lowering.values import Deferred, Opaque, Tensor, Value, fits, from_array, to_array
from pullback.ir.operations.fallback import JaxFunction, call_jax
from pullback.jaxprs.interpreter import RULES, bind
from pullback.jaxprs.source import name_of


@dataclass(frozen=True, eq=False)
class Step:
    """An equation on its operands. Sorting by id puts the steps that it reads first."""

    eqn: Any
    args: Sequence[Value]
    cause: str
    id: int = field(default_factory=itertools.count().__next__)


def deferred(eqn: Any, args: Sequence[Value], cause: str) -> list[Value]:
    step = Step(eqn, args, cause)
    return [Deferred(cause, step, position) for position in range(len(eqn.outvars))]


def as_arrays(eqn: Any, args: Sequence[Value]) -> list[Any] | None:
    """The operands as JAX wants them, or None if one depends on a parameter."""
    arrays = [to_array(arg, var.aval) for arg, var in zip(args, eqn.invars, strict=True)]
    return None if any(array is None for array in arrays) else arrays


def by_jax(
    f: Builder, eqn: Any, args: Sequence[Value], live: Node, cause: str = "", stepwise: bool = False
) -> list[Value]:
    """Where `live` is false, as in a branch that is not taken, JAX computes nothing.

    `cause` is a primitive inside the equation that is to blame for this. `stepwise` keeps XLA
    from merging the deferred steps, so that each rounds as it does outside `jit`.
    """
    if not eqn.outvars:
        return []
    for mistake in (arg for arg in args if isinstance(arg, Opaque)):
        return [mistake] * len(eqn.outvars)
    arrays = as_arrays(eqn, args)
    # A callback may be there to raise an error, in a branch that is never taken.
    if arrays is not None and (live.number or "callback" not in eqn.params):
        with guarding():
            return [from_array(f, array) for array in bind(eqn, arrays)]

    cause = cause or _cause(eqn, args)
    values, start = deferred(eqn, args, cause), 0
    held = {i: var.aval for i, var in enumerate(eqn.outvars) if _is_exact(var.aval)}
    size = sum(aval.size for aval in held.values())
    joined = _call(f, Step(eqn, args, cause), [*held], live, stepwise) if size else f.const([])
    for i, aval in held.items():
        bounds = type_bounds(aval.dtype) if aval.dtype.kind in "iu" else None
        values[i] = Tensor(f.gather(joined, start + np.arange(aval.size)), aval.shape, bounds)
        start += aval.size
    return values


def _is_exact(aval: Any) -> bool:
    """Whether float64 holds every value of this type."""
    return fits(aval) and (aval.dtype.kind not in "iu" or aval.dtype.itemsize < 8)


def _call(f: Builder, last: Step, positions: Sequence[int], live: Node, stepwise: bool) -> Node:
    """The results at `positions`, end to end. The deferred steps that they need are run too."""
    found, waiting = {last}, [last]
    while waiting:
        new = {arg.step for arg in waiting.pop().args if isinstance(arg, Deferred)} - found
        found |= new
        waiting += new
    steps = sorted(found, key=lambda step: step.id)
    tensors = (arg for step in steps for arg in step.args if isinstance(arg, Tensor))
    operands = list(dict.fromkeys(tensor.node for tensor in tensors if tensor.data is None))

    def function(*flat: Any) -> Any:
        given, results = dict(zip(operands, flat, strict=True)), dict[Step, list[Any]]()

        def read(value: Value, aval: Any) -> Any:
            if isinstance(value, Deferred):
                return results[value.step][value.position]
            if isinstance(value, Tensor) and value.data is None:
                return given[value.node].reshape(aval.shape).astype(aval.dtype)
            return to_array(value, aval)

        for step in steps:
            avals = (var.aval for var in step.eqn.invars)
            args = [*map(read, step.args, avals)]
            with guarding():
                results[step] = bind(step.eqn, optimization_barrier(args) if stepwise else args)
        return jnp.concatenate([jnp.ravel(results[last][i]).astype(float) for i in positions])

    sizes = tuple(node.size for node in operands)
    size = sum(last.eqn.outvars[i].aval.size for i in positions)
    return call_jax(f, JaxFunction(last.cause, function, sizes, size), operands, live)


def _cause(eqn: Any, args: Sequence[Value]) -> str:
    for earlier in (arg for arg in args if isinstance(arg, Deferred) and arg.primitive):
        return earlier.primitive
    name = str(eqn.primitive.name)
    return f"{name.removesuffix('_call')} {name_of(eqn)}" if name in RULES else name
