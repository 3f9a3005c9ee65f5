"""The reverse pass. The gradient is more graph, so the same rewrites and kernels serve it."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Loop, Node, Stage, between
from pullback.ir.operations.functions import OPERATIONS
from pullback.ir.transforms import loops

# An addition to an adjoint: the node is added to the elements from the given offset on.
Share = tuple[int, Node]


def vjp(
    f: Builder, outputs: Sequence[Node], seeds: Sequence[Node], inputs: Sequence[Node]
) -> list[Node]:
    """The adjoints of the leaves `inputs`, given those of `outputs`."""
    nodes = between(inputs, outputs)
    active, leaves = set(nodes), set(inputs)
    shares: dict[Node, list[Share]] = defaultdict(list)
    for output, seed in zip(outputs, seeds, strict=True):
        shares[output].append((0, seed))
    adjoints = {}
    for node in reversed(nodes):
        if node not in shares:
            continue
        chain = node.origin.stage is Stage.CONSTRAIN or node in leaves
        with f.at(dataclasses.replace(node.origin, stage=Stage.CHAIN if chain else Stage.BACKWARD)):
            adjoint = _add_up(f, shares.pop(node), node.size)
            if node in leaves:
                adjoints[node] = adjoint
            elif node.op == "slice":
                shares[node.args[0]].append((node.attr, adjoint))
            elif adjoint.value is None or adjoint.value.any():
                wanted = [arg in active for arg in node.args]
                for position, share in _pull_back(f, node, adjoint, wanted):
                    shares[node.args[position]].append((0, share))
    return [adjoints.get(leaf) or f.zeros(leaf.size) for leaf in inputs]


def _add_up(f: Builder, shares: list[Share], size: int) -> Node:
    """Add the shares of one adjoint. Slices are laid side by side, never padded one by one."""
    whole = [node for _, node in shares if node.size == size]
    partial = [(start, node) for start, node in shares if node.size < size]
    if not partial:
        return _total(f, whole, size)
    cuts = sorted({0, size}.union(*((start, start + node.size) for start, node in partial)))
    if len(cuts) <= 5:  # in so few pieces, adding to each is cheaper than joining and then adding
        partial, whole = partial + [(0, node) for node in whole], []
    place = {cut: position for position, cut in enumerate(cuts)}
    pieces: list[list[Node]] = [[] for _ in cuts[1:]]
    for start, node in partial:
        for i in range(place[start], place[start + node.size]):
            pieces[i].append(f.slice(node, cuts[i] - start, cuts[i + 1] - cuts[i]))
    joined = f.concat([_total(f, piece, cuts[i + 1] - cuts[i]) for i, piece in enumerate(pieces)])
    return _total(f, [*whole, joined], size)


def _total(f: Builder, nodes: list[Node], size: int) -> Node:
    # Scatters come last, so that they can add into what is already there.
    nodes = sorted(nodes, key=lambda node: node.op == "scatter")
    return functools.reduce(functools.partial(f, "add"), nodes) if nodes else f.zeros(size)


def _pull_back(f: Builder, node: Node, g: Node, wanted: list[bool]) -> Iterator[tuple[int, Node]]:
    """The share of each wanted operand, by position."""
    op, x, attr = node.op, node.args[0], node.attr
    if op in OPERATIONS:
        for i, (arg, rule) in enumerate(zip(node.args, OPERATIONS[op].pullbacks, strict=True)):
            if wanted[i] and rule:
                share = f.broadcast(rule(f, g, node, *node.args), node.size)
                yield i, share if arg.size == node.size else f.sum(share)
    elif op == "concat":
        for i in np.flatnonzero(wanted).tolist():
            yield i, f.slice(g, int(attr[i]), node.args[i].size)
    elif op == "matmul":
        m, k, n = attr
        if wanted[0]:
            yield 0, _matmul(f, g, _transpose(f, node.args[1], k, n), m, n, k)
        if wanted[1]:
            yield 1, _matmul(f, _transpose(f, x, m, k), g, k, m, n)
    elif op == "solve":
        yield from _solve(f, node, g, wanted)
    elif op == "scan":
        yield from enumerate(_scan(f, node, attr, g))
    elif wanted[0]:
        yield 0, _first_operand(f, node, g)


def _first_operand(f: Builder, node: Node, g: Node) -> Node:
    x, attr = node.args[0], node.attr
    match node.op:
        case "broadcast":
            return f.sum(g)
        case "sum":
            return f.broadcast(g, x.size)
        case "gather":
            return f.scatter(g, attr, x.size)
        case "scatter":
            return f.gather(g, attr)
        case "take":
            return f.put(g, node.args[1], x.size)
        case "put":
            return f.take(g, node.args[1])
        case "matvec":
            return f.linear("vecmat", g, x.size, attr)
        case "vecmat":
            return f.linear("matvec", g, x.size, attr)
        case "cumsum":
            return f.node("cumsum", (g,), x.size, (attr[0], not attr[1]))
        case "row_max":  # as in JAX, tied elements share the adjoint equally
            row = np.arange(x.size) // attr
            largest = f("eq", x, f.gather(node, row))
            return f("mul", largest, f.gather(f("div", g, f.scatter(largest, row, node.size)), row))
        case "cholesky":
            return _cholesky(f, node, g)
    raise ValueError(f"{node.op} has no reverse rule")


def _transpose(f: Builder, x: Node, rows: int, columns: int) -> Node:
    return f.gather(x, np.arange(x.size).reshape(-1, rows, columns).swapaxes(1, 2).reshape(-1))


def _matmul(f: Builder, a: Node, b: Node, m: int, k: int, n: int) -> Node:
    return f.node("matmul", (a, b), a.size // k * n, (m, k, n))


def _lower(size: int, n: int, diagonal: float = 1.0) -> np.ndarray:
    return np.resize(np.tri(n, k=-1) + diagonal * np.eye(n), size)


def _cholesky(f: Builder, factor: Node, g: Node) -> Node:
    """S = L^-T Phi(L^T G) L^-1 folded onto the lower triangle (Murray 2016, arXiv 1602.07527)."""
    n, size = factor.attr, factor.size
    half_lower = _lower(size, n, 0.5)
    inner = f("mul", _matmul(f, _transpose(f, factor, n, n), g, n, n, n), half_lower)
    once = f.node("solve", (factor, inner), size, (n, n, True))
    twice = f.node("solve", (factor, _transpose(f, once, n, n)), size, (n, n, True))
    return f("mul", f("add", twice, _transpose(f, twice, n, n)), half_lower)


def _solve(f: Builder, node: Node, g: Node, wanted: list[bool]) -> Iterator[tuple[int, Node]]:
    lower, (n, m, transpose) = node.args[0], node.attr
    right = f.node("solve", (lower, g), node.size, (n, m, not transpose))
    if wanted[0]:
        a, b = (node, right) if transpose else (right, node)
        outer = _matmul(f, _transpose(f, a, m, n), b, n, m, n)
        yield 0, f("mul", outer, -_lower(lower.size, n))
    if wanted[1]:
        yield 1, right


def _scan(f: Builder, node: Node, loop: Loop, g: Node) -> list[Node]:
    """The carries' adjoints come from a loop in the other direction, and all else from no loop."""
    outer = dict(zip(loop.placeholders, node.args, strict=True))
    states, direct = loops.histories(f, loop, node), loops.histories(f, loop, g)
    rows = {row: outer[row] for row in loop.rows}
    rows |= {carry: state.incoming(f) for carry, state in zip(loop.carries, states, strict=True)}

    later = [f.placeholder(carry.size) for carry in loop.carries]
    pulled = _one_pass_back(f, loop, later)
    # A pass's results are in the history, so they need not be computed again.
    results = {
        update: state.outgoing(f)
        for update, state in zip(loop.updates, states, strict=True)
        if update.op in OPERATIONS
    }
    stand_ins = {update: f.placeholder(update.size) for update in results}
    pulled = f.substitute(pulled, {shared: outer[shared] for shared in loop.shared} | stand_ins)
    carries, own_rows = [], {stand_ins[update]: results[update] for update in results}
    for adjoint, through, history in zip(later, pulled, direct, strict=True):
        own = f.placeholder(adjoint.size)
        own_rows[own] = history.incoming(f)
        carries.append(loops.Carry(adjoint, history.final(f), f("add", through, own)))
    adjoints = loops.scan(f, loop.length, not loop.reverse, carries, rows | own_rows)

    stacks = {row: f.placeholder(stack.size) for row, stack in rows.items()}
    updates = loops.batch(f, loop.updates, stacks, loop.length)
    seeds = [history.incoming(f) for history in adjoints]
    others = vjp(f, updates, seeds, [*(stacks[row] for row in loop.rows), *loop.shared])
    real = {stacks[row]: rows[row] for row in rows} | {s: outer[s] for s in loop.shared}
    real |= {
        stacked: results[update]
        for update, stacked in zip(loop.updates, updates, strict=True)
        if update in results and stacked.op in OPERATIONS and stacked.value is None
    }
    return [history.final(f) for history in adjoints] + f.substitute(others, real)


def _one_pass_back(f: Builder, loop: Loop, later: list[Node]) -> list[Node]:
    if sum(carry.size for carry in loop.carries) > min(len(loop.carries), 4):
        return vjp(f, loop.updates, later, loop.carries)
    # For a few scalars the Jacobian is small, and it leaves the loop since no adjoint is in it.
    jacobian = [vjp(f, [update], [f.const(1.0)], loop.carries) for update in loop.updates]
    return [
        _total(
            f,
            [
                f("mul", a, row[i])
                for a, row in zip(later, jacobian, strict=True)
                if row[i].number != 0
            ],
            1,
        )
        for i in range(len(later))
    ]
