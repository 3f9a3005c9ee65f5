"""What is known of a node's range from its operands: see `Node.finite` and `Node.positive`."""

import numpy as np

from pullback.ir.graph import Node
from pullback.ir.operations.functions import TRUTH_VALUED
from pullback.ir.operations.products import Matvec, Vecmat
from pullback.ir.operations.views import VIEWS

_MOVES = VIEWS | {"concat", "detach"}
_KEEPS_POSITIVE = _MOVES | {"add", "mul", "div", "sqrt", "square", "sum", "cumsum", "min"}
_ALWAYS_POSITIVE = frozenset({"exp", "exp_neg_abs", "softplus", "logistic", "cosh", "ndtr", "i0e"})
_TOTAL = (_KEEPS_POSITIVE - {"div", "sqrt"}) | _ALWAYS_POSITIVE
_TOTAL |= {"param", "sub", "neg", "abs", "max", "select", "tanh", "expm1", "logaddexp", "sin"}
_TOTAL |= {"cos", "scatter", "matmul", "row_max", "max3", "max4", "min3", "min4"}
_TOTAL_ON_POSITIVES = frozenset({"div", "sqrt", "log", "log1p", "lgamma"})
_NO_LARGER = _MOVES | {
    "param",
    "neg",
    "abs",
    "max",
    "min",
    "select",
    "row_max",
    "tanh",
    "sin",
    "cos",
}


def annotate(node: Node) -> None:
    operation, op, args = node.operation, node.op, node.args
    if node.value is not None and op != "broadcast":
        node.finite = bool(np.isfinite(node.value).all())
        node.positive = bool((node.value > 0).all())
        node.never_overflows = node.finite
        return
    node.positive = (
        op in _ALWAYS_POSITIVE
        or (op in _KEEPS_POSITIVE and all(arg.positive for arg in args))
        or (op == "max" and any(arg.positive for arg in args))
    )
    total = (
        op in _TOTAL
        or (op in _TOTAL_ON_POSITIVES and args[-1].positive)
        or (isinstance(operation, Matvec | Vecmat) and bool(np.isfinite(operation.matrix).all()))
    )
    node.finite = op in TRUTH_VALUED or (total and all(arg.finite for arg in args))
    node.never_overflows = op in TRUTH_VALUED or (
        op in _NO_LARGER and all(arg.never_overflows for arg in args)
    )
