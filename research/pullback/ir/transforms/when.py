"""A part of the graph that is computed only if a condition holds, and so is its gradient."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pullback.ir.graph import Batch, Build, Node, batch, order
from pullback.ir.transforms.reverse import vjp
from pullback.ir.transforms.while_loop import While


@dataclass(frozen=True, eq=False)
class When(While):
    """A loop that runs at most once. It carries the condition, and a result that starts at 0."""

    rare: bool = False

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        outer = dict(zip(self.shared, node.args[2:], strict=True))
        chosen = [i for i in range(2, len(wanted)) if wanted[i]]
        if not chosen:
            return
        seed = f.placeholder(g.size - 1)
        adjoints = vjp(f, self.updates[1:], [seed], [self.placeholders[i] for i in chosen])
        outer[seed] = f.slice(g, 1, seed.size)
        rest = _guarded(f, node.args[0], f.concat(adjoints), outer, self.rare)
        for i, adjoint in zip(chosen, adjoints, strict=True):
            yield i, f.slice(rest, 0, adjoint.size)
            rest = f.slice(rest, adjoint.size, rest.size - adjoint.size)

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        return _if_any(f, self, node, batch)


def when(f: Build, condition: Node, make: Callable[[], Node], rare: bool = False) -> Node:
    """What `make` builds if the scalar `condition` is not zero, and else zeros.

    If that is `rare`, the compiled program leaves it to the interpreter.
    """
    since = f.placeholder(0).id
    result = make()
    inside = order([result], since)
    operands = dict.fromkeys([result, *(arg for node in inside for arg in node.args)])
    inputs = {n: f.placeholder(n.size) for n in operands if n.id < since and n.value is None}
    new = dict(inputs)
    for node in inside:
        new[node] = f.remake(node, [new.get(arg, arg) for arg in node.args])
    outer = {placeholder: node for node, placeholder in inputs.items()}
    return _guarded(f, condition, new.get(result, result), outer, rare)


def _guarded(
    f: Build, condition: Node, result: Node, outer: Mapping[Node, Node], rare: bool
) -> Node:
    """`outer` gives the values of the placeholders that `result` reads."""
    shared = tuple(filter(set(order([result])).__contains__, outer))
    carries = f.placeholder(1), f.placeholder(result.size)
    branch = When(carries, shared, (f.const(0.0), result), rare=rare)
    value = f.node(branch, condition, f.zeros(result.size), *(outer[each] for each in shared))
    return f.slice(value, 1, result.size)


def _if_any(f: Build, branch: When, node: Node, members: Batch) -> Node:
    outer, count = dict(zip(branch.shared, node.args[2:], strict=True)), members.count
    wide = {s: f.placeholder(count * s.size) for s in outer if outer[s] in members.stacked}
    (result,) = batch(f, branch.updates[1:], wide, count)
    outer |= {wide[s]: members.stacked[outer[s]] for s in wide}
    result = _guarded(f, f.sum(f("abs", members.stack(node.args[0]))), result, outer, branch.rare)
    result = f("select", members.spread(node.args[0], node.size - 1), result, 0.0)
    places = np.hstack([np.zeros((count, 1), int), 1 + np.arange(result.size).reshape(count, -1)])
    return f.gather(f.concat([f.const(0.0), result]), places.reshape(-1))
