"""`while_loop`, and so `fori_loop` with a bound that is computed."""

from collections.abc import Sequence
from typing import Any

from pullback.ir.build import Builder
from pullback.ir.graph import Node
from pullback.ir.lowering.carries import Carried, carries_of, revised
from pullback.ir.lowering.rules import Call, any_value, counts
from pullback.ir.lowering.tensors import elementwise
from pullback.ir.lowering.values import Tensor, Value, hull, tensors_only
from pullback.ir.operations.with_gradient import gated
from pullback.ir.transforms.while_loop import MOST_ITERATIONS, while_loop

PARAMETERS = {**counts("cond_nconsts body_nconsts"), **any_value("cond_jaxpr body_jaxpr")}


def lower(f: Builder, call: Call, eqn: Any, args: Sequence[Value], live: Node) -> list[Value]:
    """Where `live` is false, as in a branch that is not taken, the loop makes no iteration."""
    tested, fixed = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    starts = tensors_only(args[tested + fixed :])
    pairs = zip(starts, eqn.outvars, strict=True)
    state = [Carried(f, start, var.aval.dtype, MOST_ITERATIONS) for start, var in pairs]
    while True:
        current = tensors_only([each.value for each in state])
        (going,) = tensors_only(call(eqn.params["cond_jaxpr"], [*args[:tested], *current]))
        updates = _iteration(f, call, eqn, args[tested : tested + fixed], current, going)
        if not revised(state, updates):
            break
    carries = carries_of(state, updates)
    any_going = f("lt", 0.0, f.sum(going.node)) if going.shape else going.node
    found = while_loop(f, carries, f("and", any_going, live))
    last = {carry.placeholder: node for carry, node in zip(carries, found, strict=True)}
    return [each.final(last, *ends) for each, *ends in zip(state, starts, updates, strict=True)]


def _iteration(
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
