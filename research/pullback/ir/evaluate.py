"""The graph's meaning, in NumPy. It folds constants, explains failures and checks the kernels."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pullback.ir.graph import Loop, Node, order
from pullback.ir.operations.functions import OPERATIONS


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
        elif node.op == "param":
            assert x is not None
            values[node] = x[node.attr : node.attr + node.size]
        elif node not in values:
            values[node] = compute(node.op, [values[a] for a in node.args], node.size, node.attr)
    return values


def compute(op: str, args: Sequence[np.ndarray], size: int, attr: Any) -> np.ndarray:
    with np.errstate(all="ignore"):
        if op in OPERATIONS:
            result = OPERATIONS[op].compute(*args)
        else:
            result = _structural(op, args, size, attr)
    return np.asarray(result, dtype=np.float64).reshape(-1)


def _structural(op: str, args: Sequence[np.ndarray], size: int, attr: Any) -> Any:
    x = args[0]
    match op:
        case "broadcast":
            return np.broadcast_to(x, size)
        case "slice":
            return x[attr : attr + size]
        case "gather":
            return x[attr]
        case "scatter":
            return np.bincount(attr, x, size)
        case "take":
            inside = (args[1] >= 0) & (args[1] < len(x))
            return np.where(inside, x[np.where(inside, args[1], 0).astype(int)], np.nan)
        case "put":
            inside = (args[1] >= 0) & (args[1] < size)
            return np.bincount(args[1][inside].astype(int), x[inside], size)
        case "concat":
            return np.concatenate(args)
        case "sum":
            return x.sum()
        case "cumsum":
            step = -1 if attr[1] else 1
            return x.reshape(-1, attr[0])[:, ::step].cumsum(axis=1)[:, ::step]
        case "row_max":
            return x.reshape(-1, attr).max(axis=1)
        case "matvec":
            return attr @ x
        case "vecmat":
            return x @ attr
        case "matmul":
            m, k, n = attr
            return x.reshape(-1, m, k) @ args[1].reshape(-1, k, n)
        case "cholesky":
            return [_cholesky(matrix) for matrix in x.reshape(-1, attr, attr)]
        case "solve":
            n, m, transpose = attr
            systems = zip(x.reshape(-1, n, n), args[1].reshape(-1, m, n), strict=True)
            return [_solve(lower, rows, transpose) for lower, rows in systems]
        case "scan":
            return _scan(attr, args)
    raise ValueError(f"{op} has no value of its own")


def _cholesky(matrix: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return np.full_like(matrix, np.nan)


def _solve(lower: np.ndarray, rows: np.ndarray, transpose: bool) -> Any:
    from scipy.linalg.blas import dtrsm

    return dtrsm(1.0, lower, rows.T, lower=1, trans_a=int(transpose)).T


def _scan(loop: Loop, args: Sequence[np.ndarray]) -> np.ndarray:
    given = dict(zip(loop.placeholders, args, strict=True))
    stacks = {row: given[row].reshape(loop.length, -1) for row in loop.rows}
    history = [[given[carry]] for carry in loop.carries]
    body, direction = order(loop.updates), -1 if loop.reverse else 1
    for t in range(loop.length)[::direction]:
        given.update((row, stack[t]) for row, stack in stacks.items())
        values = evaluate_in_order(body, None, given)
        for carry, update, past in zip(loop.carries, loop.updates, history, strict=True):
            given[carry] = values[update]
            past.append(values[update])
    return np.concatenate([np.concatenate(past[::direction]) for past in history])
