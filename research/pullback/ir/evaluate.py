"""The graph's meaning, in NumPy. It folds constants, explains failures and checks the kernels."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from pullback.ir.graph import Node, Operation, order
from pullback.ir.operations.leaves import Param


def evaluate(
    roots: Iterable[Node], x: np.ndarray | None = None, given: Mapping[Node, np.ndarray] = {}
) -> dict[Node, np.ndarray]:
    """The value of every node under `roots`, for the input `x` and the placeholders `given`."""
    return evaluate_in_order(order(roots), x, given)


def evaluate_in_order(
    nodes: Sequence[Node], x: np.ndarray | None, given: Mapping[Node, np.ndarray]
) -> dict[Node, np.ndarray]:
    values = dict(given)
    for node in nodes:
        if node.value is not None:
            values[node] = node.value
        elif isinstance(node.operation, Param):
            assert x is not None
            values[node] = x[node.operation.offset :][: node.size]
        elif node not in values:
            values[node] = compute(node.operation, [values[arg] for arg in node.args])
    return values


def compute(operation: Operation, args: Sequence[np.ndarray]) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(operation.compute(*args), dtype=np.float64).reshape(-1)
