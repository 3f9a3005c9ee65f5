"""Loops. Only what depends on a carry stays inside; the rest is vectorised over the iterations."""

import abc
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pullback.ir.calls import Call, Rows, Whole
from pullback.ir.evaluate import evaluate_in_order
from pullback.ir.graph import Batch, Build, Node, Operation, batch, between, order
from pullback.ir.operations.functions import OPERATIONS
from pullback.ir.operations.products import transposed
from pullback.ir.operations.sums import Cumsum
from pullback.ir.traits import Trait
from pullback.ir.transforms.reverse import total, vjp
from pullback.native.resources import require_memory

_BYTES_PER_STATE = 32  # each is kept, with its adjoint and what is computed from it


class Loop(Operation):
    """An operation with a closed body, which maps `placeholders` to `results` in each iteration."""

    traits = Trait.NONE

    @property
    @abc.abstractmethod
    def placeholders(self) -> tuple[Node, ...]:
        """The leaves of the body, one for each operand of the loop."""

    @property
    @abc.abstractmethod
    def results(self) -> tuple[Node, ...]: ...

    def instruction(self, node: Node) -> Call[Node]:
        """It becomes a region. The carries' starts are copied, so a scalar can stand for one."""
        starts, others = node.args[: len(self.results)], node.args[len(self.results) :]
        return Call(self.name, 1, [*map(Rows, starts), *map(Whole, others)])

    def key(self) -> Hashable:
        return self


@dataclass(frozen=True, eq=False)
class Carry:
    """A placeholder, its value before the first iteration, and its value after an iteration.

    With `links`, an iteration reads not what the last one wrote, but the elements of the history
    that its row of `links` names. The start is then zeros, and no later element is named twice.
    """

    placeholder: Node
    start: Node
    update: Node
    links: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class History:
    """The `length + 1` values of a carry, laid out as in `Scan`."""

    node: Node
    length: int
    reverse: bool
    links: np.ndarray | None = None

    def incoming(self, f: Build) -> Node:
        """What each iteration reads, by iteration number."""
        if self.links is not None:
            return f.gather(self.node, self.links.reshape(-1))
        width = self.node.size // (self.length + 1)
        return f.slice(self.node, width if self.reverse else 0, self.length * width)

    def outgoing(self, f: Build) -> Node:
        """What each iteration writes, by iteration number."""
        width = self.node.size // (self.length + 1)
        return f.slice(self.node, 0 if self.reverse else width, self.length * width)

    def final(self, f: Build) -> Node:
        width = self.node.size // (self.length + 1)
        return f.slice(self.node, 0 if self.reverse else self.length * width, width)


@dataclass(frozen=True, eq=False)
class Scan(Loop):
    """`length` iterations that map `carries` to `updates`. The value is each carry's history.

    Forwards, iteration t reads row t of a history and writes row t + 1. In reverse, the start is
    the last row, and iteration t reads row t + 1 and writes row t. For `links`, see `Carry`.
    """

    name = "scan"
    length: int
    reverse: bool
    carries: tuple[Node, ...]
    rows: tuple[Node, ...]
    shared: tuple[Node, ...]
    updates: tuple[Node, ...]
    links: Mapping[Node, np.ndarray] = field(default_factory=dict)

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
            own = f.slice(value, start, size)
            found.append(History(own, self.length, self.reverse, self.links.get(carry)))
            start += size
        return found

    def compute(self, *values: np.ndarray) -> Any:
        given = dict(zip(self.placeholders, values, strict=True))
        stacks = {row: given[row].reshape(self.length, -1) for row in self.rows}
        history = {carry: np.tile(given[carry], (self.length + 1, 1)) for carry in self.carries}
        body = order(self.updates)
        for t in range(self.length)[:: -1 if self.reverse else 1]:
            given.update((row, stack[t]) for row, stack in stacks.items())
            given.update((c, history[c].reshape(-1)[at[t]]) for c, at in self.links.items())
            found = evaluate_in_order(body, None, given)
            for carry, update in zip(self.carries, self.updates, strict=True):
                given[carry] = history[carry][t + (not self.reverse)] = found[update]
        return np.concatenate([past.reshape(-1) for past in history.values()])

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        return _side_by_side(f, self, node, batch)

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        return enumerate(_pull_back(f, self, node, g))


def scan(
    f: Build, length: int, reverse: bool, carries: Sequence[Carry], rows: Mapping[Node, Node]
) -> list[History]:
    """Run `carries` for `length` iterations. `rows` maps placeholders to their stacked values."""
    recurrence = Recurrence(f, length, reverse, list(carries), dict(rows))
    recurrence.solve()
    return [recurrence.histories[carry.placeholder] for carry in carries]


# Given carries that read no other waiting one: their histories by a faster way, if it knows one.
Shortcut = Callable[["Recurrence", Sequence[Carry]], Sequence[History] | None]


@dataclass
class Recurrence:
    """A scan that is being taken apart. A carry whose history is found is a row for the others."""

    f: Build
    length: int
    reverse: bool
    waiting: list[Carry]
    rows: dict[Node, Node]
    histories: dict[Node, History] = field(default_factory=dict)

    def with_carries(self, carries: Sequence[Carry]) -> "Recurrence":
        """Another recurrence over the same iterations and rows."""
        return Recurrence(self.f, self.length, self.reverse, list(carries), dict(self.rows))

    def stack(self, nodes: Sequence[Node]) -> list[Node]:
        """The values in all iterations of nodes that read no waiting carry."""
        return batch(self.f, nodes, self.rows, self.length)

    def history(self, start: Node, outgoing: Node, links: np.ndarray | None = None) -> History:
        node = self.f.concat([outgoing, start] if self.reverse else [start, outgoing])
        return History(node, self.length, self.reverse, links)

    def solve(self, *shortcuts: Shortcut) -> None:
        while self.solve_without_loops(list(self.waiting)):
            reads = self._reads()
            needed = {other for carry in reads for other in reads[carry] - {carry}}
            core = [c for c in reads if c in needed or (c in reads[c] and not _is_total(c))]
            groups = ([c for c in reads if c in each] for each in _closed_groups(core, reads))
            tried = ((group, way(self, group)) for group in groups for way in shortcuts)
            core, found = next((pair for pair in tried if pair[1]), (core, None))
            self._settle(core, found or _loop(self, core))

    def solve_without_loops(self, among: Sequence[Carry]) -> list[Carry]:
        """Solves carries that read none, running totals, and loops on data. Gives what is left."""
        while left := [carry for carry in among if carry in self.waiting]:
            reads = self._reads()
            if free := [carry for carry in left if not reads[carry]]:
                updates = zip(free, self.stack([carry.update for carry in free]), strict=True)
                self._settle(free, [self.history(c.start, new, c.links) for c, new in updates])
            elif totals := [
                carry for carry in left if reads[carry] == {carry} and _is_total(carry)
            ]:
                self._settle(totals, [self._total(carry) for carry in totals])
            elif known := _on_data_alone(left, self.rows):
                self._settle(known, _loop(self, known))
            else:
                break
        return left

    def _reads(self) -> dict[Carry, set[Carry]]:
        owners = {carry.placeholder: carry for carry in self.waiting}
        since = min(placeholder.id for placeholder in owners)
        return {
            carry: {owners[node] for node in order([carry.update], since) if node in owners}
            for carry in self.waiting
        }

    def _settle(self, group: Sequence[Carry], found: Sequence[History]) -> None:
        for carry, history in zip(group, found, strict=True):
            self.waiting.remove(carry)
            self.histories[carry.placeholder] = history
            self.rows[carry.placeholder] = history.incoming(self.f)
            if carry.update.op in OPERATIONS and carry.update.value is None:
                self.rows[carry.update] = history.outgoing(self.f)  # not to be computed again

    def _total(self, carry: Carry) -> History:
        """A running total as a cumulative sum. Its last value is a plain sum, for the rewrites."""
        f, width, iterations = self.f, carry.start.size, self.length + 1
        if carry.update is carry.placeholder:
            return self.history(carry.start, self.stack([carry.start])[0])
        (step,) = f.substitute([carry.update], {carry.placeholder: f.zeros(width)})
        terms = self.history(carry.start, self.stack([step])[0]).node
        sums = f.apply(Cumsum(iterations, self.reverse), transposed(f, terms, iterations, width))
        earlier = History(
            transposed(f, sums, width, iterations), self.length, self.reverse
        ).incoming(f)
        return self.history(earlier, f.scatter(terms, np.arange(terms.size) % width, width))


def _is_total(carry: Carry) -> bool:
    """Whether an iteration only adds to the carry."""
    chain = between([carry.placeholder], [carry.update])
    return carry.links is None and all(
        node.op in ("add", "sub")
        and node.size == last.size
        and [arg in chain for arg in node.args] in ([True, False], [False, node.op == "add"])
        for last, node in itertools.pairwise(chain)
    )


def _closed_groups(core: Sequence[Carry], reads: Mapping[Carry, set[Carry]]) -> list[set[Carry]]:
    """Each carry with all that it depends on, the smallest groups first."""
    groups: list[set[Carry]] = []
    for carry in core:
        group = {carry}
        while more := set().union(*(reads[each] for each in group)) - group:
            group |= more
        if group not in groups:
            groups.append(group)
    return sorted(groups, key=len)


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


def _loop(recurrence: Recurrence, carries: Sequence[Carry]) -> list[History]:
    f, rows, length = recurrence.f, recurrence.rows, recurrence.length
    placeholders = tuple(carry.placeholder for carry in carries)
    width = sum(each.size for each in placeholders)
    what = f"A loop that carries {width:,} numbers through {length:,} iterations"
    require_memory(_BYTES_PER_STATE * width * length, what, "Carry less, or take fewer steps.")
    # A row that is one number throughout, such as an adjoint of zero, can fold.
    uniform = {r: f.broadcast(s.args[0], r.size) for r, s in rows.items() if s.op == "broadcast"}
    updates = f.substitute([carry.update for carry in carries], uniform)
    body, hoisted, shared = close(f, placeholders, updates, [*rows])
    links = {carry.placeholder: carry.links for carry in carries if carry.links is not None}
    inputs = placeholders, (*hoisted.values(),), (*shared.values(),)
    loop = Scan(length, recurrence.reverse, *inputs, body, links)
    starts = (carry.start for carry in carries)
    return loop.histories(f, f.node(loop, *starts, *batch(f, [*hoisted], rows, length), *shared))


def _side_by_side(f: Build, loop: Scan, node: Node, members: Batch) -> Node:
    """A batch of scans as one scan, whose carries hold those of every member."""
    outer, count = dict(zip(loop.placeholders, node.args, strict=True)), members.count

    def swapped(x: Node, major: int, minor: int) -> np.ndarray:
        return np.arange(x.size).reshape(major, minor, -1).swapaxes(0, 1).reshape(minor, -1)

    def links(carry: Node) -> np.ndarray | None:
        if carry not in loop.links:
            return None
        row, column = np.divmod(loop.links[carry], carry.size)
        return np.hstack([(row * count + member) * carry.size + column for member in range(count)])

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
        Carry(wide[carry], members.stack(outer[carry]), update, links(carry))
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
    own = [f.placeholder(carry.size) for carry in loop.carries]
    # What a linked carry wrote may never be read, so its own adjoint cannot wait for a reader.
    seeds = [
        f("add", adjoint, extra) if carry in loop.links else adjoint
        for carry, adjoint, extra in zip(loop.carries, later, own, strict=True)
    ]
    pulled = _one_iteration_back(f, loop, seeds)
    # An iteration's results are in the history, so they need not be computed again.
    results = {
        update: state.outgoing(f)
        for update, state in zip(loop.updates, states, strict=True)
        if update.op in OPERATIONS
    }
    stand_ins = {update: f.placeholder(update.size) for update in results}
    pulled = f.substitute(pulled, {shared: outer[shared] for shared in loop.shared} | stand_ins)
    carries, own_rows = [], {stand_ins[update]: results[update] for update in results}
    for adjoint, extra, through, history in zip(later, own, pulled, direct, strict=True):
        if history.links is None:
            own_rows[extra] = history.incoming(f)
            carries.append(Carry(adjoint, history.final(f), f("add", through, extra)))
        else:
            own_rows[extra] = history.outgoing(f)
            readers = _readers(history.links, loop.reverse)
            carries.append(Carry(adjoint, f.zeros(adjoint.size), through, readers))
    adjoints = scan(f, loop.length, not loop.reverse, carries, rows | own_rows)
    own_rows |= {each: past.incoming(f) for each, past in zip(later, adjoints, strict=True)}
    seeds = batch(f, seeds, own_rows, loop.length)

    stacks = {row: f.placeholder(stack.size) for row, stack in rows.items()}
    updates = batch(f, loop.updates, stacks, loop.length)
    others = vjp(f, updates, seeds, [*(stacks[row] for row in loop.rows), *loop.shared])
    real = {stacks[row]: rows[row] for row in rows} | {s: outer[s] for s in loop.shared}
    real |= {
        stacked: results[update]
        for update, stacked in zip(loop.updates, updates, strict=True)
        if update in results and stacked.op in OPERATIONS and stacked.value is None
    }
    return [history.final(f) for history in adjoints] + f.substitute(others, real)


def _readers(links: np.ndarray, reverse: bool) -> np.ndarray:
    """The links of the reverse loop: from each element that was written to the read of it."""
    size, width = links.size, links.shape[1]
    readers = np.full(size + width, 0 if reverse else size)
    readers[links.reshape(-1)] = np.arange(size) + width * reverse
    return (readers[:size] if reverse else readers[width:]).reshape(links.shape)


def _one_iteration_back(f: Build, loop: Scan, later: list[Node]) -> list[Node]:
    # A `custom_vjp` need not be linear in the adjoint: it may clip it.
    custom = any(node.op == "transposed" for node in order(loop.updates))
    if custom or sum(carry.size for carry in loop.carries) > min(len(loop.carries), 4):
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
