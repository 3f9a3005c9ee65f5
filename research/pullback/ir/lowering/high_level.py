"""Primitives that JAX 0.12 writes in JAX. One that is not here is lowered by `custom_rules.py`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Node
from pullback.ir.lowering.arithmetic import in_order, strictly_in_order
from pullback.ir.lowering.rules import result_shape, rule
from pullback.ir.lowering.tensors import broadcast_to, elementwise, to_last
from pullback.ir.lowering.values import Tensor, Unsupported

_WIDEST = 2100  # more doublings than lie between the smallest float and the largest


def _nonzero(f: Builder, eqn: Any, x: Tensor | None = None, *_: Tensor) -> list[Tensor]:
    """JAX 0.12 finds the indices of a triangle with this."""
    if x is None or x.data is None or len(eqn.params["_prim"].axes) != len(x.shape):
        raise Unsupported
    found = [Tensor(f.const(index), index.shape) for index in np.nonzero(x.data)]
    if [index.shape for index in found] != [var.aval.shape for var in eqn.outvars]:
        raise Unsupported
    return found


def _search(f: Builder, eqn: Any, table: Tensor, query: Tensor) -> list[Tensor]:
    """By bisection, in the very steps of JAX's, since a table of parameters may not be sorted."""
    search, shape = eqn.params["_prim"], result_shape(eqn)
    if not table.node.size:
        return [Tensor(f.const(np.zeros(shape)), shape)]
    if not search.method.startswith("scan") and table.data is None:
        raise Unsupported  # the other methods count, which differs where it is not sorted
    rows, width = to_last(f, table, [search.dimension])
    batch, own = query.shape[: search.batch_dims], query.shape[search.batch_dims :]
    spread = (*batch, *[1] * (len(shape) - len(query.shape)), *own)
    wanted = broadcast_to(f, Tensor(query.node, spread), shape).node
    starts = np.arange(wanted.size) // math.prod(own) * width
    goes_before = in_order if search.side == "left" else strictly_in_order
    low, high = f.zeros(wanted.size), f.broadcast(f.const(width), wanted.size)
    for _ in range(width.bit_length()):
        middle = f("floor", f("mul", f("add", low, high), 0.5))
        left = goes_before(f, wanted, f.take(rows, f("add", middle, starts)))
        low, high = f("select", left, low, middle), f("select", left, middle, high)
    return [Tensor(high, shape, (0, width))]


def _scaled(f: Builder, x: Node, exponent: Node) -> Node:
    """x 2^exponent, in three factors that stay within range."""
    exponent = f("min", f("max", exponent, -_WIDEST), _WIDEST)
    third = f("rint", f("mul", exponent, 1 / 3))
    for part in (third, third, f("sub", exponent, f("mul", third, 2.0))):
        x = f("mul", x, f("pow", 2.0, part))
    return x


def _ldexp(f: Builder, eqn: Any, x: Tensor, exponent: Tensor) -> list[Tensor]:
    return [elementwise(f, functools.partial(_scaled, f), x, exponent)]


def _frexp(f: Builder, eqn: Any, x: Tensor) -> list[Tensor]:
    """The rounded logarithm may be one off, which the mantissa then shows."""
    size = f("detach", f("abs", x.node))
    size = f("select", f("and", f("lt", 0.0, size), f("lt", size, math.inf)), size, 0.75)
    guess = f("rint", f("mul", f("log", size), 1 / math.log(2)))
    mantissa = _scaled(f, size, f("neg", guess))
    exponent = f("sub", f("add", guess, f("le", 1.0, mantissa)), f("lt", mantissa, 0.5))
    return [
        Tensor(_scaled(f, x.node, f("neg", exponent)), x.shape),
        Tensor(exponent, x.shape, (-_WIDEST, _WIDEST)),
    ]


_HIGH_LEVEL: dict[str, Callable[..., list[Tensor]]] = {
    "Frexp": _frexp,
    "Ldexp": _ldexp,
    "Nonzero": _nonzero,
    "SearchSorted": _search,
}


def _is_known(primitive: Any) -> bool:
    kind = type(primitive)
    return kind.__name__ in _HIGH_LEVEL and kind.__module__.startswith("jax.")


@rule("call_hi_primitive", _prim=_is_known)
def _high_level(f: Builder, eqn: Any, *args: Tensor) -> list[Tensor]:
    return _HIGH_LEVEL[type(eqn.params["_prim"]).__name__](f, eqn, *args)
