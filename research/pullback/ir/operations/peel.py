"""For rules that match an expression: seeing through the views between its operations."""

from collections.abc import Callable

from pullback.ir.graph import Build, Node
from pullback.ir.operations.views import as_gather, source


def peel(f: Build, node: Node, op: str) -> tuple[Node, ...]:
    """The operands for which the elementwise `op` gives `node`, or none."""
    inner = source(node)
    if inner.op != op or inner.value is not None:
        return ()
    if inner is node or inner.size == 1:
        return inner.args
    index = as_gather(node)[1]
    args = (f.gather(arg, index) if arg.size > 1 else arg for arg in inner.args)
    return tuple(arg.args[0] if arg.op == "broadcast" else arg for arg in args)


def unscaled(f: Build, node: Node, factor: float) -> Node | None:
    """x, if `node` is x * factor."""
    args = peel(f, node, "mul")
    return args[0] if args and args[1].number == factor else None


def by_parts(f: Build, node: Node, function: Callable[[Node], Node | None]) -> Node | None:
    """An elementwise `function` of each part that `node` is joined from, if it takes them all."""
    if source(node).op != "concat" or node.value is not None:
        result = function(node)
        return result and f.broadcast(result, node.size)
    parts = []
    for part in source(node).args:
        if not (result := by_parts(f, part, function)):
            return None
        parts.append(result)
    return f.gather(f.concat(parts), as_gather(node)[1])
