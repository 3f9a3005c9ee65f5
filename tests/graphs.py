"""What must hold of every graph. The tests check it after each pass."""

from collections.abc import Container, Iterable

import numpy as np

from pullback.ir.graph import Node, order
from pullback.ir.transforms.loops import Loop


class MalformedGraph(AssertionError):
    pass


def verify(roots: Iterable[Node], bound: Container[Node] | None = None) -> None:
    """`bound` is given for a loop's body, and holds the only inputs that it may read."""
    for node in order(roots):
        if problem := _problem(node, bound):
            sizes = [arg.size for arg in node.args]
            raise MalformedGraph(f"{node}, on operands of sizes {sizes}, {problem}")
        if isinstance(node.operation, Loop):
            verify(node.operation.results, set(node.operation.placeholders))


def _problem(node: Node, bound: Container[Node] | None) -> str | None:
    operation, value = node.operation, node.value
    if node.op != operation.name:
        return f"holds the operation {operation.name}"
    if any(arg.id >= node.id for arg in node.args):
        return "is older than an operand"
    if not operation.accepts(*node.args):
        return f"does not fit {operation!r:.200}"
    if node.size != operation.result_size(*node.args):
        return f"should have size {operation.result_size(*node.args)}"
    if node.op == "placeholder" and node not in (bound or ()):
        return "belongs to no loop around it"
    if node.op == "param" and bound is not None:
        return "is read by a loop's body, and not passed to it"
    on_data = all(arg.value is not None for arg in node.args) if node.args else node.op == "const"
    if on_data != (value is not None):
        return "has a value, or depends on an input, but not both"
    if value is not None and (value.shape != (node.size,) or value.dtype != np.float64):
        return f"has a value of shape {value.shape} and type {value.dtype}"
    if value is not None and node.finite and not np.isfinite(value).all():
        return "is said to be finite"
    return None
