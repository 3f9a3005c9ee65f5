"""Eigenvectors and singular vectors with JAX's own signs.

The engine calls the LAPACK routines that JAX does, so one matrix gives the same vectors in both.
But the last bit of an element can turn a vector over, as it regularly does from order 26 on, where
LAPACK divides and conquers. Where that would show in a result, JAX must compute the matrix too.
Even its own signs then vary with what XLA fuses, so they are those that it gives outside `jit`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.lowering import fallback
from pullback.ir.lowering.values import Tensor, Value
from pullback.jaxprs.interpreter import leading_to

DECOMPOSITIONS = ("eigh", "svd", "eig")
SHOWS = 1e-4  # a relative change in a result that is more than rounding, however ill-conditioned


def rounded_otherwise(f: Builder, eqn: Any, args: list[Value]) -> list[Value]:
    """The operands of any equation, with the last bits changed if it is a decomposition."""
    if eqn.primitive.name not in DECOMPOSITIONS or not isinstance(matrix := args[0], Tensor):
        return args
    noise = np.random.default_rng(0).integers(-2, 3, matrix.node.size) * np.finfo(float).eps
    return [Tensor(f("mul", matrix.node, 1 + noise), matrix.shape), *args[1:]]


def from_the_start_by_jax(
    f: Builder, jaxpr: Any, last: Any, read: Callable[[Any], Value], primitive: str
) -> list[Value]:
    """The results of the equation `last`, for which JAX computes all that leads to it as well.

    `read` gives the jaxpr's inputs and constants, and `primitive` is the decomposition in `last`.
    """
    values: dict[int, Value] = {}
    cause = f"{primitive} with signs that depend on rounding"
    for eqn in leading_to(jaxpr, last.outvars).eqns:
        args = [values.get(id(var)) or read(var) for var in eqn.invars]
        if eqn is last or fallback.as_arrays(eqn, args) is not None:
            results = fallback.by_jax(f, eqn, args, f.const(1.0), cause, stepwise=True)
        else:
            results = fallback.deferred(eqn, args, cause)
        values.update(zip(map(id, eqn.outvars), results, strict=True))
    return results
