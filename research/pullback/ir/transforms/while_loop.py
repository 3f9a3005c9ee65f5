"""A loop that ends on a condition. Unlike JAX's, it has a reverse rule, and it always ends."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.ir.evaluate import evaluate_in_order
from pullback.ir.graph import Batch, Build, Node, batch, order
from pullback.ir.operations.with_gradient import gated
from pullback.ir.transforms.loops import Carry, Loop, close
from pullback.ir.transforms.reverse import vjp

MOST_ITERATIONS = 1_000_000  # as many steps as Stan allows its Runge-Kutta solver
_LEVELS = 3


@dataclass(frozen=True, eq=False)
class While(Loop):
    """Maps `carries` to `updates` while the first carry is true. The value is the last carries.

    The second carry counts the iterations.
    """

    name = "while"
    carries: tuple[Node, ...]
    shared: tuple[Node, ...]
    updates: tuple[Node, ...]

    @property
    def placeholders(self) -> tuple[Node, ...]:
        return self.carries + self.shared

    @property
    def results(self) -> tuple[Node, ...]:
        return self.updates

    def result_size(self, *args: Node) -> int:
        return sum(carry.size for carry in self.carries)

    def accepts(self, *args: Node) -> bool:
        sizes = [each.size for each in self.placeholders]
        carried = [update.size for update in self.updates] == sizes[: len(self.carries)]
        return carried and sizes[0] == 1 and [arg.size for arg in args] == sizes

    def compute(self, *values: np.ndarray) -> Any:
        given, body = dict(zip(self.placeholders, values, strict=True)), order(self.updates)
        while given[self.carries[0]][0]:
            found = evaluate_in_order(body, None, given)
            given |= {c: found[u] for c, u in zip(self.carries, self.updates, strict=True)}
        return np.concatenate([given[carry] for carry in self.carries])

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        return enumerate(_pull_back(f, self, node, g))

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        return _until_all_end(f, self, node, batch)


def while_loop(f: Build, carries: Sequence[Carry], condition: Node) -> list[Node]:
    """The carries' last values, or NaN if the loop has not ended after `MOST_ITERATIONS`.

    `condition` is a truth value, computed from the carries' placeholders.
    """
    iterations, *found = _counted(f, carries, lambda done: f("and", condition, _in_time(f, done)))
    return [f("select", _in_time(f, iterations), each, math.nan) for each in found]


def _in_time(f: Build, iterations: Node) -> Node:
    return f("lt", iterations, MOST_ITERATIONS)


def _counted(f: Build, carries: Sequence[Carry], goes_on: Callable[[Node], Node]) -> list[Node]:
    """The number of iterations, and the last values. `goes_on` is given the number so far."""
    iterations = f.placeholder(1)
    carries = [Carry(iterations, f.const(0.0), f("add", iterations, 1.0)), *carries]
    condition = goes_on(iterations)
    first, later = (
        f.substitute([condition], {carry.placeholder: getattr(carry, when) for carry in carries})[0]
        for when in ("start", "update")
    )
    carries = [Carry(f.placeholder(1), first, later), *carries]
    placeholders = tuple(carry.placeholder for carry in carries)
    body, _, shared = close(f, placeholders, [carry.update for carry in carries])
    loop = While(placeholders, tuple(shared.values()), body)
    return _cut(f, f.node(loop, *(carry.start for carry in carries), *shared), placeholders)[1:]


def _cut(f: Build, joined: Node, like: Sequence[Node]) -> list[Node]:
    starts = np.cumsum([0, *(each.size for each in like)]).tolist()
    return [f.slice(joined, at, each.size) for each, at in zip(like, starts, strict=False)]


def _repeated(
    f: Build, step: Callable[[list[Node]], Sequence[Node]], starts: Sequence[Node], times: Node
) -> list[Node]:
    state = [f.placeholder(start.size) for start in starts]
    carries = [*map(Carry, state, starts, step(state))]
    return _counted(f, carries, lambda iterations: f("lt", iterations, times))[1:]


def _pull_back(f: Build, loop: While, node: Node, g: Node) -> list[Node]:
    """No history can be kept of an unknown number n of iterations, so states are computed again.

    The iterations are cut into r stretches, each of those into r again, and so on down to single
    iterations, with r ** `_LEVELS` >= n. Each stretch is reached from the start of the one around
    it, which takes about `_LEVELS` n r / 2 iterations in all (Griewank and Walther 2008, chapter
    12).
    """
    starts, shared = node.args[: len(loop.carries)], node.args[len(loop.carries) :]
    iterations = f.slice(node, 1, 1)
    iterations = f("select", _in_time(f, iterations), iterations, 0.0)
    radix = f("add", f("floor", f("pow", iterations, 1 / _LEVELS)), 1.0)

    def at(state: Sequence[Node], nodes: Sequence[Node]) -> list[Node]:
        return f.substitute(nodes, dict(zip(loop.placeholders, [*state, *shared], strict=True)))

    def one_back(state: Sequence[Node], adjoints: Sequence[Node]) -> list[Node]:
        seeds = [f.placeholder(carry.size) for carry in loop.carries]
        pulled = at(state, vjp(f, loop.updates, seeds, loop.placeholders))
        pulled = f.substitute(pulled, dict(zip(seeds, adjoints, strict=False)))
        sums = zip(pulled[len(seeds) :], adjoints[len(seeds) :], strict=True)
        return [*pulled[: len(seeds)], *(f("add", *pair) for pair in sums)]

    def back(state: Sequence[Node], count: Node, later: Sequence[Node], level: int) -> list[Node]:
        stride = f("rint", f("pow", radix, level))
        left, adjoints = f.placeholder(1), [f.placeholder(each.size) for each in later]
        before = f("sub", left, 1.0)
        skipped = f("sub", before, f("rem", before, stride))
        there = _repeated(f, lambda now: at(now, loop.updates), state, skipped)
        if level:
            earlier = back(there, f("sub", left, skipped), adjoints, level - 1)
        else:
            earlier = one_back(there, adjoints)
        carries = [Carry(left, count, skipped), *map(Carry, adjoints, later, earlier)]
        return _counted(f, carries, lambda _: f("lt", 0.0, left))[2:]

    last = [*_cut(f, g, loop.carries), *(f.zeros(each.size) for each in shared)]
    return back(starts, iterations, last, _LEVELS - 1)


def _until_all_end(f: Build, loop: While, node: Node, members: Batch) -> Node:
    """A member that has ended keeps its carries while the others go on."""
    outer, count = dict(zip(loop.placeholders, node.args, strict=True)), members.count
    wide, going = (
        {carry: f.placeholder(count * carry.size) for carry in loop.carries},
        loop.carries[0],
    )
    stacks = {s: members.stacked[outer[s]] for s in loop.shared if outer[s] in members.stacked}
    moved = f.substitute(loop.updates, {each: gated(f, going, each) for each in wide | stacks})
    kept = [f("select", going, new, old) for new, old in zip(moved, loop.carries, strict=True)]
    updates = f.substitute(batch(f, kept, wide | stacks, count), {s: outer[s] for s in loop.shared})
    carries = [
        Carry(wide[carry], members.stack(outer[carry]), update)
        for carry, update in zip(loop.carries, updates, strict=True)
    ]
    found = _counted(f, carries, lambda _: f("lt", 0.0, f.sum(wide[going])))[1:]
    ends = np.cumsum([each.size for each in found])
    places = [np.arange(e - x.size, e).reshape(count, -1) for x, e in zip(found, ends, strict=True)]
    return f.gather(f.concat(found), np.hstack(places).reshape(-1))
