"""Keep the reverse pass out of a Cholesky factor L, where only A = L L^T matters.

That is so of the sum of log(diag(L)), of the sum of the squares of L^-1 b, and of L^-T L^-1 b: all
that a Gaussian or Student density does with its covariance. The values are computed as before. The
reverse pass then takes 2/3 n³ operations for the inverse, where that of the factor takes 4 n³.
Both ways form A^-1 and A^-1 b, so their range is the same, and both lose as many digits as A is
ill-conditioned.
"""

from dataclasses import replace

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Node, order
from pullback.ir.operations.matrices import lower_ones, transposed
from pullback.ir.operations.products import Matmul
from pullback.ir.operations.sums import Scatter
from pullback.ir.operations.triangular import Cholesky, Solve, cholesky_solve, precision
from pullback.ir.operations.views import as_gather
from pullback.ir.operations.with_gradient import WithGradient
from pullback.ir.transforms.rewrites.totals import Objective, Summand


def dense_covariance(f: Builder, objective: Objective) -> Objective:
    nodes = order(objective.roots)
    if not any(node.op == "cholesky" and node.value is None for node in nodes):
        return objective
    made: dict[Node, Node] = {}
    for old in nodes:
        node = f.remake(old, [made[arg] for arg in old.args])
        with f.at(node.origin):
            made[old] = node if node.value is not None else _rewritten(f, node) or node
    objective = objective.rewritten(lambda roots: [made[root] for root in roots])
    objective = replace(objective, summands=[_summand(f, each) for each in objective.summands])
    for node in _differentiated_factors(objective):
        text = "the reverse pass goes through a Cholesky factor, as more than a density uses it"
        f.note(text, node.origin, applied=False)
    return objective


def _differentiated_factors(objective: Objective) -> list[Node]:
    reached = {node for each in objective.summands for node in (each.node, each.factor) if node}
    nodes = order(objective.roots)
    for node in reversed(nodes):
        if node in reached and node.op != "detach":
            reached.update(node.args[node.op == WithGradient.name :])
    return [node for node in nodes if node in reached and node.op == "cholesky"]


def _summand(f: Builder, summand: Summand) -> Summand:
    with f.at(summand.node.origin):
        found = _by_rows(f, summand.node, np.broadcast_to(summand.weights, summand.node.size))
    return Summand(*found, summand.factor) if found else summand


def _rewritten(f: Builder, node: Node) -> Node | None:
    operation = node.operation
    if node.op == "sum" or isinstance(operation, Scatter):
        targets = getattr(operation, "index", np.zeros(node.args[0].size, int))
        found = _by_rows(f, node.args[0], targets)
        return f.scatter(*found, node.size) if found else None
    if isinstance(operation, Solve) and operation.transpose and not operation.unit:
        lower, inner = node.args
        if _whitens(inner) and inner.args[0] is lower:
            return f.apply(WithGradient(), node, _solution(f, lower, inner.args[1], operation.n))
    return None


def _whitens(node: Node) -> bool:
    """Whether it is L^-1 b, for a Cholesky factor that is not constant."""
    solve = node.operation
    if not isinstance(solve, Solve) or solve.transpose or solve.unit:
        return False
    factor = node.args[0].operation
    return isinstance(factor, Cholesky) and factor.n == solve.n and node.args[0].value is None


def _elements(terms: Node) -> tuple[str, Node, np.ndarray] | None:
    """`terms` as the squares or the logarithms of `source[positions]`."""
    node, index = as_gather(terms)
    if node.op == "concat":  # a narrow array is computed by columns
        found = [*filter(None, map(_elements, node.args))]
        if len(found) == len(node.args) and len({part[:2] for part in found}) == 1:
            return *found[0][:2], np.concatenate([part[2] for part in found])[index]
    elif node.op in ("square", "log") and node.value is None:
        (argument,) = node.args
        source, positions = as_gather(argument.args[0] if argument.op == "abs" else argument)
        return node.op, source, positions[index]
    return None


def _by_rows(f: Builder, terms: Node, labels: np.ndarray) -> tuple[Node, np.ndarray] | None:
    """Sums of whole rows of `terms` and their labels, if the terms of each row share a label."""
    if not (elements := _elements(terms)):
        return None
    function, source, positions = elements
    operation = source.operation
    if function == "square" and isinstance(operation, Solve) and _whitens(source):
        n, wanted = operation.n, np.arange(source.size)
        surrogate = _squares
    elif function == "log" and isinstance(operation, Cholesky):
        n = operation.n
        wanted = np.flatnonzero(np.resize(np.eye(n, dtype=bool), source.size))
        surrogate = _half_log_det
    else:
        return None
    if not (found := _whole_rows(positions, labels, wanted, n)):
        return None
    f.note("differentiated by the covariance, not through its Cholesky factor", f.origin)
    each = f(function, f.gather(source, wanted))
    sums = f.apply(WithGradient(), _row_sums(f, each, n), surrogate(f, source, n))
    return f.gather(sums, found[0]), found[1]


def _whole_rows(
    positions: np.ndarray, labels: np.ndarray, wanted: np.ndarray, n: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """The number and label of each row, if `positions` are rows of `wanted`, each at least once."""
    if not np.array_equal(np.unique(positions), wanted) or len(positions) % n:
        return None
    rows, columns = np.divmod(np.searchsorted(wanted, positions), n)
    ranks = np.lexsort((labels, rows, columns)).reshape(n, -1)
    even = (np.arange(n) == columns[ranks].T).all()
    if even and all((x[ranks] == x[ranks[0]]).all() for x in (rows, labels)):
        return rows[ranks[0]], labels[ranks[0]]
    return None


# The surrogates. Each is linear in A and b, and has the derivative of what it is named for.


def _half_log_det(f: Builder, source: Node, n: int) -> Node:
    """The differential of log det L, which is trace(A^-1 dA) / 2."""
    return _row_sums(f, f("mul", _half(f, source, n), f("detach", precision(f, source, n))), n * n)


def _squares(f: Builder, source: Node, n: int) -> Node:
    """The differential of |L^-1 b|², which is 2 x^T db - x^T dA x for x = A^-1 b."""
    lower, rows = source.args
    x = f("detach", cholesky_solve(f, lower, rows, n))
    product = f.apply(Matmul(rows.size * n // lower.size, n, n), x, _half(f, lower, n))
    return f("mul", _row_sums(f, f("mul", x, f("sub", rows, product)), n), 2.0)


def _solution(f: Builder, lower: Node, rows: Node, n: int) -> Node:
    """The differential of x = A^-1 b, which is A^-1 (db - dA x)."""
    x, half = f("detach", cholesky_solve(f, lower, rows, n)), _half(f, lower, n)
    whole = f("add", half, transposed(f, half, n, n))
    product = f.apply(Matmul(rows.size * n // lower.size, n, n), x, whole)
    return cholesky_solve(f, f("detach", lower), f("sub", rows, product), n)


def _half(f: Builder, lower: Node, n: int) -> Node:
    """The triangle H with A = H + H^T."""
    return f("mul", lower.args[0], lower_ones(lower.size, n, 0.5))


def _row_sums(f: Builder, x: Node, width: int) -> Node:
    return f.scatter(x, np.arange(x.size) // width, x.size // width)
