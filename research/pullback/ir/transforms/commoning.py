"""Predictive commoning: a `while` loop keeps what its next iteration would compute again.

A solver tests its residual at the new point, and then steps from the same residual. This runs after
the reverse pass, which would multiply the last, unused value's derivative by zero, and get NaN
where that derivative is infinite.
"""

from collections.abc import Mapping, Sequence

from pullback.ir.graph import Build, Node, between, order
from pullback.ir.operations.derivatives import CHEAP
from pullback.ir.operations.functions import OPERATIONS
from pullback.ir.operations.views import VIEWS
from pullback.ir.transforms.while_loop import While


def carry_common_values(f: Build, roots: Sequence[Node]) -> list[Node]:
    """The same values, bit for bit but for where a product fuses with a sum."""
    for node in reversed(order(roots)):
        if type(node.operation) is While and (ahead := _computed_ahead(node.operation)):
            with f.at(node.origin):
                roots = _replaced(f, roots, {node: _carrying(f, node, node.operation, ahead)})
    return list(roots)


def _computed_ahead(loop: While) -> dict[Node, Node]:
    """Costly nodes of the body, each with the node that has its value in the next iteration."""
    body = between(loop.carries, loop.updates)
    moving = set(body)
    known = {(node.operation.key(), node.args): node for node in body if node.args}
    ahead = dict(zip(loop.carries, loop.updates, strict=True))
    for node in body:
        if node.args and all(arg in ahead or arg not in moving for arg in node.args):
            args = tuple(ahead.get(arg, arg) for arg in node.args)
            if same := known.get((node.operation.key(), args)):
                ahead[node] = same
    return {node: same for node, same in ahead.items() if _is_costly(node)}


def _is_costly(node: Node) -> bool:
    if node.op in OPERATIONS:
        return OPERATIONS[node.op].cost > CHEAP
    return node.op in ("matvec", "vecmat", "matmul")


def _carrying(f: Build, node: Node, loop: While, ahead: Mapping[Node, Node]) -> Node:
    """The loop's value, from a loop that also carries the keys of `ahead`."""
    kept = {each: f.placeholder(each.size) for each in ahead}
    updates = _replaced(f, [*loop.updates, *ahead.values()], kept)
    starts = f.substitute([*ahead], dict(zip(loop.placeholders, node.args, strict=True)))
    longer = While((*loop.carries, *kept.values()), loop.shared, tuple(updates))
    count = len(loop.carries)
    return f.slice(f.node(longer, *node.args[:count], *starts, *node.args[count:]), 0, node.size)


def _replaced(f: Build, roots: Sequence[Node], new: Mapping[Node, Node]) -> list[Node]:
    """`substitute` without identities: a product that was left whole must stay so."""
    made = dict(new)
    for node in between(new, roots):
        if node not in new:
            args = [made.get(arg, arg) for arg in node.args]
            with f.at(node.origin):
                is_view = node.op in VIEWS
                made[node] = f.remake(node, args) if is_view else f.node(node.operation, *args)
    return [made.get(root, root) for root in roots]
