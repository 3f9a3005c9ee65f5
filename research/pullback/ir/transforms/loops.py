"""Loops. Only what depends on a carry stays inside; the rest is computed for all passes at once."""

import abc
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.ir.calls import Call, Whole
from pullback.ir.evaluate import evaluate_in_order
from pullback.ir.graph import Batch, Build, Node, Operation, between, order
from pullback.ir.operations.functions import OPERATIONS
from pullback.ir.transforms.batch import batch
from pullback.ir.transforms.reverse import total, vjp


class Loop(Operation):
    """An operation with a closed body, which maps `placeholders` to `results` in each pass."""

    @property
    @abc.abstractmethod
    def placeholders(self) -> tuple[Node, ...]:
        """One for each operand."""

    @property
    @abc.abstractmethod
    def results(self) -> tuple[Node, ...]: ...

    def instruction(self, node: Node) -> Call[Node]:
        return Call(self.name, 1, [*map(Whole, node.args)])  # which becomes a region

    def key(self) -> Hashable:
        return self


@dataclass(frozen=True)
class Carry:
    """A placeholder, its value before the first pass, and its value after a pass."""

    placeholder: Node
    start: Node
    update: Node


@dataclass(frozen=True)
class History:
    """The `length + 1` values of a carry, laid out as in `Scan`."""

    node: Node
    length: int
    reverse: bool

    def incoming(self, f: Build) -> Node:
        """What each pass reads, by pass number."""
        width = self.node.size // (self.length + 1)
        return f.slice(self.node, width if self.reverse else 0, self.length * width)

    def outgoing(self, f: Build) -> Node:
        """What each pass writes, by pass number."""
        width = self.node.size // (self.length + 1)
        return f.slice(self.node, 0 if self.reverse else width, self.length * width)

    def final(self, f: Build) -> Node:
        width = self.node.size // (self.length + 1)
        return f.slice(self.node, 0 if self.reverse else self.length * width, width)


@dataclass(frozen=True, eq=False)
class Scan(Loop):
    """Each of `length` passes maps `carries` to `updates`. The value is each carry's history.

    Forwards, pass t reads row t of a history and writes row t + 1. In reverse, the start is the
    last row, and pass t reads row t + 1 and writes row t.
    """

    name = "scan"
    length: int
    reverse: bool
    carries: tuple[Node, ...]
    rows: tuple[Node, ...]
    shared: tuple[Node, ...]
    updates: tuple[Node, ...]

    @property
    def placeholders(self) -> tuple[Node, ...]:
        return self.carries + self.rows + self.shared

    @property
    def results(self) -> tuple[Node, ...]:
        return self.updates

    def result_size(self, *args: Node) -> int:
        return (self.length + 1) * sum(carry.size for carry in self.carries)

    def accepts(self, *args: Node) -> bool:
        sizes = [
            each.size * (self.length if each in self.rows else 1) for each in self.placeholders
        ]
        carried = [update.size for update in self.updates] == sizes[: len(self.carries)]
        return carried and [arg.size for arg in args] == sizes

    def histories(self, f: Build, value: Node) -> list[History]:
        """Cut the value of a scan, or its adjoint, into one history for each carry."""
        found, start = [], 0
        for carry in self.carries:
            size = (self.length + 1) * carry.size
            found.append(History(f.slice(value, start, size), self.length, self.reverse))
            start += size
        return found

    def compute(self, *values: np.ndarray) -> Any:
        given = dict(zip(self.placeholders, values, strict=True))
        stacks = {row: given[row].reshape(self.length, -1) for row in self.rows}
        history = [[given[carry]] for carry in self.carries]
        body, direction = order(self.updates), -1 if self.reverse else 1
        for t in range(self.length)[::direction]:
            given.update((row, stack[t]) for row, stack in stacks.items())
            found = evaluate_in_order(body, None, given)
            for carry, update, past in zip(self.carries, self.updates, history, strict=True):
                given[carry] = found[update]
                past.append(found[update])
        return np.concatenate([np.concatenate(past[::direction]) for past in history])

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        return _side_by_side(f, self, node, batch)

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        return enumerate(_pull_back(f, self, node, g))


def scan(
    f: Build, length: int, reverse: bool, carries: Sequence[Carry], rows: Mapping[Node, Node]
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


def close(
    f: Build, carries: Sequence[Node], results: Sequence[Node], varying: Sequence[Node] = ()
) -> tuple[tuple[Node, ...], dict[Node, Node], dict[Node, Node]]:
    """`results` as a closed body, in which all that depends on no carry is a placeholder.

    Also the nodes that those stand for: first those that depend on `varying`, then the others.
    """
    inside = between(carries, results)
    moving, within = set(between(varying, results)), set(inside)
    operands = dict.fromkeys([*(arg for node in inside for arg in node.args), *results])
    outside = [node for node in operands if node not in within]
    hoisted = {node: f.placeholder(node.size) for node in outside if node in moving}
    shared = {n: f.placeholder(n.size) for n in outside if n not in moving and n.value is None}
    new = hoisted | shared
    for node in inside:
        new[node] = f.remake(node, [new.get(arg, arg) for arg in node.args])
    return tuple(new.get(result, result) for result in results), hoisted, shared


def _loop(
    f: Build, length: int, reverse: bool, carries: Sequence[Carry], rows: Mapping[Node, Node]
) -> list[History]:
    placeholders = tuple(carry.placeholder for carry in carries)
    body, hoisted, shared = close(f, placeholders, [carry.update for carry in carries], [*rows])
    loop = Scan(length, reverse, placeholders, (*hoisted.values(),), (*shared.values(),), body)
    starts = (carry.start for carry in carries)
    return loop.histories(f, f.node(loop, *starts, *batch(f, [*hoisted], rows, length), *shared))


def _side_by_side(f: Build, loop: Scan, node: Node, members: Batch) -> Node:
    """A batch of scans as one scan, whose carries hold those of every member."""
    outer, count = dict(zip(loop.placeholders, node.args, strict=True)), members.count

    def swapped(x: Node, major: int, minor: int) -> np.ndarray:
        return np.arange(x.size).reshape(major, minor, -1).swapaxes(0, 1).reshape(minor, -1)

    wide = {carry: f.placeholder(count * carry.size) for carry in loop.carries}
    varying = [each for each in loop.rows + loop.shared if outer[each] in members.stacked]
    wide |= {each: f.placeholder(count * each.size) for each in varying}
    rows = {row: outer[row] for row in loop.rows if row not in wide}
    for row in filter(wide.__contains__, loop.rows):
        stack = members.stack(outer[row])
        rows[wide[row]] = f.gather(stack, swapped(stack, count, loop.length).reshape(-1))
    real = {wide.get(s, s): members.stacked.get(outer[s], outer[s]) for s in loop.shared}
    updates = f.substitute(batch(f, loop.updates, wide, count), real)
    carries = [
        Carry(wide[carry], members.stack(outer[carry]), update)
        for carry, update in zip(loop.carries, updates, strict=True)
    ]
    found = [history.node for history in scan(f, loop.length, loop.reverse, carries, rows)]
    starts = np.cumsum([0, *(history.size for history in found)])
    places = [at + swapped(h, loop.length + 1, count) for h, at in zip(found, starts, strict=False)]
    return f.gather(f.concat(found), np.hstack(places).reshape(-1))


def _pull_back(f: Build, loop: Scan, node: Node, g: Node) -> list[Node]:
    """The carries' adjoints come from a loop in the other direction, and all else from no loop."""
    outer = dict(zip(loop.placeholders, node.args, strict=True))
    states, direct = loop.histories(f, node), loop.histories(f, g)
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
        carries.append(Carry(adjoint, history.final(f), f("add", through, own)))
    adjoints = scan(f, loop.length, not loop.reverse, carries, rows | own_rows)

    stacks = {row: f.placeholder(stack.size) for row, stack in rows.items()}
    updates = batch(f, loop.updates, stacks, loop.length)
    seeds = [history.incoming(f) for history in adjoints]
    others = vjp(f, updates, seeds, [*(stacks[row] for row in loop.rows), *loop.shared])
    real = {stacks[row]: rows[row] for row in rows} | {s: outer[s] for s in loop.shared}
    real |= {
        stacked: results[update]
        for update, stacked in zip(loop.updates, updates, strict=True)
        if update in results and stacked.op in OPERATIONS and stacked.value is None
    }
    return [history.final(f) for history in adjoints] + f.substitute(others, real)


def _one_pass_back(f: Build, loop: Scan, later: list[Node]) -> list[Node]:
    if sum(carry.size for carry in loop.carries) > min(len(loop.carries), 4):
        return vjp(f, loop.updates, later, loop.carries)
    # For a few scalars the Jacobian is small, and it leaves the loop since no adjoint is in it.
    jacobian = [vjp(f, [update], [f.const(1.0)], loop.carries) for update in loop.updates]
    return [
        total(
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
