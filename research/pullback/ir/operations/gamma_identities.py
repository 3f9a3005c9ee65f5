"""Differences of log-gammas, and log(1 + x): what cancels when a concentration is huge."""

from collections.abc import Iterator

from pullback.ir.graph import Build, Node
from pullback.ir.operations.identities import rule
from pullback.ir.operations.peel import peel
from pullback.ir.operations.views import source

_DEPTH = 4  # of the additions that are searched for a term
_EXPANSIONS = 16

Path = tuple[int, ...]  # the operand to take at each addition


def _is_inlined(node: Node) -> bool:
    """Whether this is `betaln` as JAX 0.10 writes it out, with a series from max(a, b) = 8 on."""
    if source(node).op != "select":
        return False
    test, direct, series = map(source, source(node).args)
    if (test.op, direct.op, series.op) != ("lt", "sub", "add") or test.args[1].number != 8:
        return False
    first, gap = direct.args
    shared = first.op == "lgamma" and first in series.args
    return shared and gap.op == "lgamma_gap" and source(test.args[0]).op == "max"


def _function(f: Build, node: Node) -> tuple[str, tuple[Node, ...]]:
    if _is_inlined(node):
        return "betaln", peel(f, peel(f, peel(f, node, "select")[0], "lt")[0], "max")
    return source(node).op, peel(f, node, source(node).op)


def _terms(node: Node, sign: int, path: Path = ()) -> Iterator[tuple[Node, int, Path]]:
    if node.value is None and node.op in ("add", "sub") and len(path) < _DEPTH:
        yield from _terms(node.args[0], sign, (*path, 0))
        yield from _terms(node.args[1], sign if node.op == "add" else -sign, (*path, 1))
    elif node.value is None and (source(node).op in ("lgamma", "betaln") or _is_inlined(node)):
        yield node, sign, path


def _without(f: Build, node: Node, path: Path) -> Node:
    if not path:
        return f.const(0.0)
    args = (_without(f, arg, path[1:]) if i == path[0] else arg for i, arg in enumerate(node.args))
    return f(node.op, *args)


def _offset(f: Build, end: Node, start: Node) -> Node | None:
    """end - start, if they are sums that share every computed term of `start`."""
    weights: dict[Node, float] = {}
    pending, of_start = [(end, 1.0, False), (start, -1.0, True)], set()
    for _ in range(2 * _EXPANSIONS):
        node, weight, in_start = pending.pop()
        if args := peel(f, node, "add") or peel(f, node, "sub"):
            second = weight if source(node).op == "add" else -weight
            pending += [(args[0], weight, in_start), (args[1], second, in_start)]
        elif (args := peel(f, node, "mul")) and args[1].number is not None:
            pending.append((args[0], weight * args[1].number, in_start))
        else:
            weights[node] = weights.get(node, 0.0) + weight
            of_start |= {node} if in_start and node.value is None else set()
        if not pending:
            break
    if pending or any(weights[node] for node in of_start):
        return None
    return f("sub", _with_zeros(f, end, of_start), _with_zeros(f, start, of_start))


def _with_zeros(f: Build, node: Node, terms: set[Node]) -> Node:
    """The sum `node` with 0 for these terms. The rest keep their order, so none newly cancel."""
    if node in terms:
        return f.const(0.0)
    op = source(node).op
    args = peel(f, node, op) if op in ("add", "sub", "mul") else ()
    if not args or (op == "mul" and args[1].number is None):
        return node
    return f(op, *(_with_zeros(f, arg, terms) for arg in args))


def _gap(f: Build, end: Node, start: Node) -> Node | None:
    """end - start, for two values of one function."""
    (op, ends), (other, starts) = _function(f, end), _function(f, start)
    for origins in dict.fromkeys([starts, starts[::-1]]) if op == other else ():
        offsets = [k for pair in zip(ends, origins, strict=True) if (k := _offset(f, *pair))]
        if len(offsets) == len(ends):
            rough = f("tail_gap", end, start, 1.0)
            gap = f(f"{op}_gap", rough, *(ends if op == "lgamma" else ()), *origins, *offsets)
            # That series is off by 1e-8 for small arguments, where the engines should still agree.
            return (
                f("select", f("lt", 1e3, f("min", *origins)), gap, rough)
                if _is_inlined(end)
                else gap
            )
    return None


def _paired(f: Build, a: Node, b: Node, op: str) -> Node | None:
    for y, other_sign, y_path in _terms(b, 1 if op == "add" else -1):
        for x, sign, x_path in _terms(a, 1):
            if sign == other_sign:
                continue
            for end, start, direction in ((x, y, sign), (y, x, other_sign)):
                if gap := _gap(f, end, start):
                    rest = f(op, _without(f, a, x_path), _without(f, b, y_path))
                    return f("add" if direction > 0 else "sub", rest, gap)
    return None


@rule("add")
def log_gammas_meet(f: Build, a: Node, b: Node) -> Node | None:
    """lgamma(x + k) - lgamma(x) is one operation, wherever in a short sum the two stand.

    So is betaln(x + j, y + k) - betaln(x, y). Neither cancels, however large x is.
    """
    return _paired(f, a, b, "add")


@rule("sub")
def log_gammas_part(f: Build, a: Node, b: Node) -> Node | None:
    """The same as `log_gammas_meet`, where the two stand on either side of a subtraction."""
    return _paired(f, a, b, "sub")


def _less_one(f: Build, x: Node) -> Node | None:
    args = peel(f, x, "add")
    return args[0] if args and args[1].number == 1 else None


@rule("log")
def log_near_one(f: Build, x: Node) -> Node | None:
    """log(1 + x) = log1p(x), which keeps a tiny x."""
    return f("log1p", small) if (small := _less_one(f, x)) else None


@rule("xlogy")
def multiple_of_log_near_one(f: Build, x: Node, y: Node) -> Node | None:
    """xlogy(x, 1 + y) = xlog1py(x, y), which keeps a tiny y."""
    return f("xlog1py", x, small) if (small := _less_one(f, y)) else None
