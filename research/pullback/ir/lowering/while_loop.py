"""`while_loop`, and so `fori_loop` with a bound that is computed."""

import math
from collections.abc import Sequence
from typing import Any

from pullback.ir.build import Builder
from pullback.ir.graph import Node
from pullback.ir.lowering import integers
from pullback.ir.lowering.rules import Call, any_value
from pullback.ir.lowering.tensors import SHORT, columns, elementwise
from pullback.ir.lowering.values import Tensor, Value, hull, tensors_only
from pullback.ir.operations.with_gradient import gated
from pullback.ir.transforms.loops import Carry
from pullback.ir.transforms.while_loop import MOST_PASSES, while_loop

PARAMETERS = any_value("cond_jaxpr cond_nconsts body_jaxpr body_nconsts")


def lower(f: Builder, call: Call, eqn: Any, args: Sequence[Value], live: Node) -> list[Value]:
    """Where `live` is false, as in a branch that is not taken, the loop makes no pass."""
    tested, fixed = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    starts = tensors_only(args[tested + fixed :])
    parts = [[f.placeholder(piece.size) for piece in _pieces(f, start)] for start in starts]
    guesses = {
        i: integers.carry_bounds(start.bounds, MOST_PASSES, var.aval.dtype)
        for i, (start, var) in enumerate(zip(starts, eqn.outvars, strict=True))
        if start.bounds
    }
    while True:  # until no integer outgrows the guess at its bounds
        state = [
            Tensor(f.concat(own), start.shape, guesses[i][0] if i in guesses else None)
            for i, (own, start) in enumerate(zip(parts, starts, strict=True))
        ]
        (going,) = tensors_only(call(eqn.params["cond_jaxpr"], [*args[:tested], *state]))
        updates = _one_pass(f, call, eqn, args[tested : tested + fixed], state, going)
        outgrown = [
            i
            for i, (guess, *_) in guesses.items()
            if not integers.carry_stays_within(starts[i], guess, updates[i], MOST_PASSES)
        ]
        if not outgrown:
            break
        for i in outgrown:
            del guesses[i][0]

    carries = [
        Carry(*three)
        for own, start, update in zip(parts, starts, updates, strict=True)
        for three in zip(own, _pieces(f, start), _pieces(f, update), strict=True)
    ]
    any_going = f("lt", 0.0, f.sum(going.node)) if going.shape else going.node
    found = iter(while_loop(f, carries, f("and", any_going, live)))
    return [
        Tensor(f.concat([next(found) for _ in own]), start.shape, hull(start, update))
        for own, start, update in zip(parts, starts, updates, strict=True)
    ]


def _pieces(f: Builder, x: Tensor) -> list[Node]:
    """A tiny array is carried as scalars, a longer one whole."""
    size = math.prod(x.shape)
    return columns(f, x.node, size) if size <= SHORT else [x.node]


def _one_pass(
    f: Builder, call: Call, eqn: Any, fixed: Sequence[Value], state: list[Tensor], going: Tensor
) -> list[Tensor]:
    """Under `vmap`, `going` runs along the carries' first axes, and members that end wait."""
    body = eqn.params["body_jaxpr"]
    if not going.shape:
        return tensors_only(call(body, [*fixed, *state]))

    def masked(apply: Any, *values: Tensor) -> Tensor:
        mask = Tensor(going.node, going.shape + (1,) * (len(values[0].shape) - len(going.shape)))
        result = elementwise(f, apply, mask, *values)
        return Tensor(result.node, result.shape, hull(*values))

    moved = call(body, [*fixed, *(masked(lambda on, x: gated(f, on, x), x) for x in state)])
    return [
        masked(lambda *nodes: f("select", *nodes), new, old)
        for new, old in zip(tensors_only(moved), state, strict=True)
    ]
