"""Find where an infinity or a NaN comes from, by following one bad element back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from pullback.ir.graph import Node, Origin, Stage, order
from pullback.ir.operations.functions import OPERATIONS
from pullback.ir.operations.products import Matvec
from pullback.ir.operations.views import VIEWS, as_gather, parts_of
from pullback.ir.transforms.loops import Scan
from pullback.ir.transforms.while_loop import MOST_ITERATIONS
from pullback.jaxprs.causes import Cause, cause_of

GUARD_FAILED = "a guard failed: a value is outside the support"


@dataclass(frozen=True)
class Fault:
    origin: Origin
    cause: str
    usual: Cause | None = None


# Given a scan and the values of its operands and itself: the fault in its body, if there is one.
Inside = Callable[[Node, Mapping[Node, np.ndarray]], Fault | None]


def find_fault(
    root: Node, values: Mapping[Node, np.ndarray], inside: Inside = lambda *_: None
) -> Fault | None:
    """None if `root` is finite. `values` comes from `evaluate`."""
    if (element := _first_bad(values[root])) is None:
        return None
    node, origin = root, root.origin
    while node.value is None:
        origin = node.origin
        if node.op == "select":
            condition, yes, no = node.args
            chosen = yes if _element(values, condition, element) else no
            if chosen is yes and yes.value is not None and origin.source.failure():
                return Fault(origin, origin.source.failure())
            if chosen is no and no.value is not None and origin.primitive == "while":
                return Fault(origin, f"a loop did not end in {MOST_ITERATIONS:,} iterations")
            if chosen.number == -np.inf:
                return _failed_guard(node, values)
        if not (found := _bad_operand(node, element, values)):
            within = inside(node, values) if isinstance(node.operation, Scan) else None
            return within or _described(node, element, values)
        node, element = found
    bad = _element(values, node, element)
    return Fault(origin, f"the data, or what is computed from them alone, hold {bad}")


def _failed_guard(select: Node, values: Mapping[Node, np.ndarray]) -> Fault:
    for test in reversed(order(select.args[:1])):
        failure = test.origin.source.failure()
        if failure and test.op == "le" and not values[test].all():
            unknown = (find_fault(x, values) for x in test.args if np.isnan(values[x]).any())
            return next(unknown, None) or Fault(test.origin, failure)
    return Fault(select.origin, GUARD_FAILED)


def first_bad_iteration(node: Node, values: Mapping[Node, np.ndarray]) -> list[np.ndarray] | None:
    """What a scan's placeholders hold in the first iteration that leaves a carry not finite."""
    loop = node.operation
    assert isinstance(loop, Scan)
    ends = np.cumsum([(loop.length + 1) * carry.size for carry in loop.carries])
    histories = [each.reshape(loop.length + 1, -1) for each in np.split(values[node], ends[:-1])]
    finite = np.isfinite(np.hstack(histories)).all(axis=1)
    bad = np.flatnonzero(~(finite[:-1] if loop.reverse else finite[1:]))
    if not len(bad) or loop.links:
        return None
    t = bad[-1 if loop.reverse else 0]
    given = [values[arg] for arg in node.args[len(histories) :]]
    rows = [stack.reshape(loop.length, -1)[t] for stack in given[: len(loop.rows)]]
    return [*(past[t + loop.reverse] for past in histories), *rows, *given[len(rows) :]]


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


def _described(node: Node, element: int, values: Mapping[Node, np.ndarray]) -> Fault:
    origin, result = node.origin, _element(values, node, element)
    if isinstance(node.operation, Matvec) and not np.isfinite(node.operation.matrix[element]).all():
        return Fault(origin, "a matrix of data holds NaN or an infinity")
    inputs = [_element(values, arg, element) for arg in node.args if node.op in OPERATIONS]
    if origin.stage in (Stage.BACKWARD, Stage.CHAIN):
        name = origin.primitive or node.op
        return Fault(origin, f"the derivative of {name} is {result}", cause_of(name, inputs, True))
    call = (
        f"{node.op}({', '.join(f'{x:.6g}' for x in inputs)}) is" if inputs else f"{node.op} gives"
    )
    return Fault(origin, f"{call} {result}", cause_of(node.op, inputs))
