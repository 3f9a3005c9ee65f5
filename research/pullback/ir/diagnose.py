"""Find where an infinity or a NaN comes from, by following one bad element back."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pullback.ir.graph import Node, Origin, Stage
from pullback.ir.operations.functions import OPERATIONS
from pullback.ir.operations.products import Matvec
from pullback.ir.operations.views import VIEWS, as_gather, parts_of
from pullback.ir.transforms.while_loop import MOST_PASSES

GUARD_FAILED = "a guard failed: a value is outside the support"


@dataclass(frozen=True)
class Fault:
    origin: Origin
    cause: str


def find_fault(root: Node, values: Mapping[Node, np.ndarray]) -> Fault | None:
    """None if `root` is finite. `values` comes from `evaluate`."""
    if (element := _first_bad(values[root])) is None:
        return None
    node, origin = root, root.origin
    while node.value is None:
        origin = node.origin
        if node.op == "select":
            condition, yes, no = node.args
            chosen = yes if _element(values, condition, element) else no
            if chosen is no and no.value is not None and origin.primitive == "while":
                return Fault(origin, f"a loop did not end in {MOST_PASSES:,} passes")
            if chosen.number == -np.inf:
                return Fault(origin, GUARD_FAILED)
        if not (found := _bad_operand(node, element, values)):
            return Fault(origin, _describe(node, element, values))
        node, element = found
    bad = _element(values, node, element)
    return Fault(origin, f"the data, or what is computed from them alone, hold {bad}")


def _first_bad(array: np.ndarray) -> int | None:
    bad = np.flatnonzero(~np.isfinite(array))
    return int(bad[0]) if len(bad) else None


def _element(values: Mapping[Node, np.ndarray], node: Node, element: int) -> float:
    return float(values[node][element % node.size])


def _bad_operand(
    node: Node, element: int, values: Mapping[Node, np.ndarray]
) -> tuple[Node, int] | None:
    if node.op == "select":
        condition, yes, no = node.args
        chosen = yes if _element(values, condition, element) else no
        return chosen, element % chosen.size
    if node.op in VIEWS:
        source, index = as_gather(node)
        return source, int(index[element])
    if node.op == "concat":
        part, start = next(pair for pair in reversed(parts_of(node)) if pair[1] <= element)
        return part, element - start
    for arg in node.args:
        if node.op in OPERATIONS:
            if not np.isfinite(_element(values, arg, element)):
                return arg, element % arg.size
        elif (bad := _first_bad(values[arg])) is not None:
            return arg, bad
    return None


def _describe(node: Node, element: int, values: Mapping[Node, np.ndarray]) -> str:
    result = _element(values, node, element)
    if isinstance(node.operation, Matvec) and not np.isfinite(node.operation.matrix[element]).all():
        return "a matrix of data holds NaN or an infinity"
    if node.origin.stage in (Stage.BACKWARD, Stage.CHAIN):
        return f"the derivative of {node.origin.primitive or node.op} is {result}"
    if node.op not in OPERATIONS:
        return f"{node.op} gives {result}"
    operands = ", ".join(f"{_element(values, arg, element):.6g}" for arg in node.args)
    return f"{node.op}({operands}) is {result}"
