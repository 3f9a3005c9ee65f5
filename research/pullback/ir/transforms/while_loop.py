"""A loop that ends on a condition. As in JAX, no gradient passes back through one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.ir.evaluate import evaluate_in_order
from pullback.ir.graph import Batch, Build, Node, order
from pullback.ir.transforms.batch import batch
from pullback.ir.transforms.loops import Carry, Loop, close


@dataclass(frozen=True, eq=False)
class While(Loop):
    """Maps `carries` to `updates` while the first carry is true. The value is the last carries."""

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
        return iter(())

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        return _until_all_end(f, self, node, batch)


def while_loop(f: Build, carries: Sequence[Carry], condition: Node) -> list[Node]:
    """The carries' last values. `condition` is a truth value, computed from their placeholders."""
    first, later = (
        f.substitute([condition], {carry.placeholder: getattr(carry, when) for carry in carries})[0]
        for when in ("start", "update")
    )
    carries = [Carry(f.placeholder(1), first, later), *carries]
    placeholders = tuple(carry.placeholder for carry in carries)
    body, _, shared = close(f, placeholders, [carry.update for carry in carries])
    loop = While(placeholders, tuple(shared.values()), body)
    value = f.node(loop, *(carry.start for carry in carries), *shared)
    starts = np.cumsum([each.size for each in placeholders]).tolist()
    return [f.slice(value, at, c.size) for c, at in zip(placeholders[1:], starts, strict=False)]


def _until_all_end(f: Build, loop: While, node: Node, members: Batch) -> Node:
    """A member that has ended keeps its carries while the others go on."""
    outer, count = dict(zip(loop.placeholders, node.args, strict=True)), members.count
    wide = {carry: f.placeholder(count * carry.size) for carry in loop.carries}
    pairs = zip(loop.carries, loop.updates, strict=True)
    kept = [f("select", loop.carries[0], update, carry) for carry, update in pairs]
    stacks = {s: members.stacked[outer[s]] for s in loop.shared if outer[s] in members.stacked}
    updates = f.substitute(batch(f, kept, wide | stacks, count), {s: outer[s] for s in loop.shared})
    carries = [
        Carry(wide[carry], members.stack(outer[carry]), update)
        for carry, update in zip(loop.carries, updates, strict=True)
    ]
    found = while_loop(f, carries, f("lt", 0.0, f.sum(wide[loop.carries[0]])))
    ends = np.cumsum([each.size for each in found])
    places = [np.arange(e - x.size, e).reshape(count, -1) for x, e in zip(found, ends, strict=True)]
    return f.gather(f.concat(found), np.hstack(places).reshape(-1))
