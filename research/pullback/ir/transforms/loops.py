"""Loops. Only what depends on a carry stays inside; the rest is computed for all passes at once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Loop, Node, between, order
from pullback.ir.operations.functions import OPERATIONS


@dataclass(frozen=True)
class Carry:
    """A placeholder, its value before the first pass, and its value after a pass."""

    placeholder: Node
    start: Node
    update: Node


@dataclass(frozen=True)
class History:
    """The `length + 1` values of a carry, laid out as in `Loop`."""

    node: Node
    length: int
    reverse: bool

    def incoming(self, f: Builder) -> Node:
        """What each pass reads, by pass number."""
        width = self.node.size // (self.length + 1)
        return f.slice(self.node, width if self.reverse else 0, self.length * width)

    def outgoing(self, f: Builder) -> Node:
        """What each pass writes, by pass number."""
        width = self.node.size // (self.length + 1)
        return f.slice(self.node, 0 if self.reverse else width, self.length * width)

    def final(self, f: Builder) -> Node:
        width = self.node.size // (self.length + 1)
        return f.slice(self.node, 0 if self.reverse else self.length * width, width)


def histories(f: Builder, loop: Loop, value: Node) -> list[History]:
    """Cut the value of a scan, or its adjoint, into one history for each carry."""
    found, start = [], 0
    for carry in loop.carries:
        size = (loop.length + 1) * carry.size
        found.append(History(f.slice(value, start, size), loop.length, loop.reverse))
        start += size
    return found


def scan(
    f: Builder, length: int, reverse: bool, carries: Sequence[Carry], rows: Mapping[Node, Node]
) -> list[History]:
    """Run `carries` for `length` passes. `rows` maps placeholders to their stacked values.

    A carry that does not feed itself needs no loop, and one that depends on the data alone (a
    counter, say) is run at once. Both become rows for the others.
    """
    rows, waiting, done = dict(rows), list(carries), {}

    def settle(group: Sequence[Carry], found: Sequence[History]) -> None:
        for carry, history in zip(group, found, strict=True):
            waiting.remove(carry)
            done[carry], rows[carry.placeholder] = history, history.incoming(f)

    while waiting:
        open_carries = [carry.placeholder for carry in waiting]
        if free := [carry for carry in waiting if not between(open_carries, [carry.update])]:
            updates = batch(f, [carry.update for carry in free], rows, length)
            ends = [
                (c.start, u)[:: -1 if reverse else 1] for c, u in zip(free, updates, strict=True)
            ]
            settle(free, [History(f.concat(pair), length, reverse) for pair in ends])
        else:
            group = _on_data_alone(waiting, rows) or list(waiting)
            settle(group, _loop(f, length, reverse, group, rows))
    return [done[carry] for carry in carries]


def _on_data_alone(carries: Sequence[Carry], rows: Mapping[Node, Node]) -> list[Carry]:
    leaves = {
        carry: {node for node in order([carry.update]) if node.op in ("param", "placeholder")}
        for carry in carries
    }
    group = [carry for carry in carries if carry.start.value is not None]
    while True:
        known = {carry.placeholder for carry in group}
        known |= {row for row, stack in rows.items() if stack.value is not None}
        closed = [carry for carry in group if leaves[carry] <= known]
        if len(closed) == len(group):
            return group
        group = closed


def _loop(
    f: Builder, length: int, reverse: bool, carries: Sequence[Carry], rows: Mapping[Node, Node]
) -> list[History]:
    placeholders = tuple(carry.placeholder for carry in carries)
    updates = [carry.update for carry in carries]
    inside = between(placeholders, updates)
    varying, within = set(between(rows, updates)), set(inside)
    operands = dict.fromkeys([*(arg for node in inside for arg in node.args), *updates])
    outside = [node for node in operands if node not in within]
    hoisted = [node for node in outside if node in varying]
    shared = [node for node in outside if node not in varying and node.value is None]

    new = {node: f.placeholder(node.size) for node in hoisted + shared}
    stand_ins = tuple(new.values())
    for node in inside:
        new[node] = f.remake(node, [new.get(arg, arg) for arg in node.args])
    body = tuple(new.get(update, update) for update in updates)
    cut = len(hoisted)
    loop = Loop(length, reverse, placeholders, stand_ins[:cut], stand_ins[cut:], body)
    args = (*(carry.start for carry in carries), *batch(f, hoisted, rows, length), *shared)
    size = (length + 1) * sum(node.size for node in placeholders)
    return histories(f, loop, f.node("scan", args, size, loop))


def batch(f: Builder, roots: Sequence[Node], rows: Mapping[Node, Node], count: int) -> list[Node]:
    """Each root's values for `count` passes, stacked, given the stacked placeholders `rows`."""
    stacked = dict(rows)

    def stack(node: Node) -> Node:
        if node in stacked:
            return stacked[node]
        return f.gather(node, np.tile(np.arange(node.size), count))

    for node in between(rows, roots):
        if node not in rows:
            with f.at(node.origin):
                stacked[node] = _batched(f, node, count, stack, [a in stacked for a in node.args])
    return [stack(root) for root in roots]


def _batched(
    f: Builder, node: Node, count: int, stack: Callable[[Node], Node], varies: list[bool]
) -> Node:
    op, first, size = node.op, node.args[0], count * node.size

    def per_pass(index: np.ndarray, stride: int) -> np.ndarray:
        return (np.arange(count)[:, None] * stride + index).reshape(-1)

    def spread(arg: Node) -> Node:
        if arg.size == node.size:
            return stack(arg)
        return f.gather(stack(arg), per_pass(np.zeros(node.size, int), 1))

    def shifted(index: Node, stride: int) -> Node:
        return f("add", stack(index), per_pass(np.zeros(index.size), stride))

    match op:
        case _ if op in OPERATIONS:
            return f(op, *map(spread, node.args))
        case "broadcast":
            return spread(first)
        case "slice" | "gather":
            index = node.attr if op == "gather" else node.attr + np.arange(node.size)
            return f.gather(stack(first), per_pass(index, first.size))
        case "sum" | "scatter":
            index = node.attr if op == "scatter" else np.zeros(first.size, int)
            return f.scatter(stack(first), per_pass(index, node.size), size)
        case "concat":
            places = [
                count * start + np.arange(count * part.size).reshape(count, -1)
                for part, start in zip(node.args, node.attr, strict=False)
            ]
            return f.gather(f.concat([*map(stack, node.args)]), np.hstack(places).reshape(-1))
        case "take" if not varies[0]:
            return f.take(first, stack(node.args[1]))
        case "take":
            return f.take(stack(first), shifted(node.args[1], first.size))
        case "put":
            return f.put(stack(first), shifted(node.args[1], node.size), size)
        case "matvec" | "vecmat":
            matrix = f.const(node.attr.T if op == "matvec" else node.attr)
            return f.node("matmul", (stack(first), matrix), size, (count, first.size, node.size))
        case "matmul" if not varies[1] and node.size == node.attr[0] * node.attr[2]:
            m, k, n = node.attr
            return f.node(op, (stack(first), node.args[1]), size, (count * m, k, n))
        case "solve" if not varies[0] and first.size == node.attr[0] ** 2:
            n, m, transpose = node.attr
            return f.node(op, (first, stack(node.args[1])), size, (n, count * m, transpose))
        case "matmul" | "solve" | "cholesky" | "cumsum" | "row_max":
            return f.node(op, tuple(map(stack, node.args)), size, node.attr)
    raise ValueError(f"{op} cannot be inside a loop")
