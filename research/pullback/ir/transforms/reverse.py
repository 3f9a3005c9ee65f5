"""The reverse pass. The gradient is more graph, so the same rewrites and kernels serve it."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence

from pullback.ir.graph import Build, Node, Stage, between
from pullback.ir.operations.views import Slice
from pullback.ir.operations.with_gradient import WithGradient

# An addition to an adjoint: the node is added to the elements from the given offset on.
Share = tuple[int, Node]


def vjp(
    f: Build, outputs: Sequence[Node], seeds: Sequence[Node], inputs: Sequence[Node]
) -> list[Node]:
    """The adjoints of the leaves `inputs`, given those of `outputs`."""
    nodes = between(inputs, outputs)
    active, leaves = set(inputs), set(inputs)
    for node in nodes:
        if not active.isdisjoint(_differentiable(node)):
            active.add(node)
    shares: dict[Node, list[Share]] = defaultdict(list)
    for output, seed in zip(outputs, seeds, strict=True):
        shares[output].append((0, seed))
    adjoints = {}
    for node in reversed(nodes):
        if node not in shares or node not in active:
            continue
        chain = node.origin.stage is Stage.CONSTRAIN or node in leaves
        with f.at(dataclasses.replace(node.origin, stage=Stage.CHAIN if chain else Stage.BACKWARD)):
            adjoint = add_shares(f, shares.pop(node), node.size)
            if node in leaves:
                adjoints[node] = adjoint
            elif isinstance(node.operation, Slice):  # see `add_shares`
                shares[node.args[0]].append((node.operation.start, adjoint))
            elif adjoint.value is None or adjoint.value.any():
                wanted = [arg in active for arg in node.args]
                for position, share in node.operation.pull_back(f, node, adjoint, wanted):
                    shares[node.args[position]].append((0, share))
    return [adjoints.get(leaf) or f.zeros(leaf.size) for leaf in inputs]


def _differentiable(node: Node) -> Sequence[Node]:
    """The operands that an adjoint can reach. A loop behind a `detach` is not reversed in vain."""
    if node.op == "detach":
        return ()
    return node.args[1:] if isinstance(node.operation, WithGradient) else node.args


def add_shares(f: Build, shares: list[Share], size: int) -> Node:
    """Add the shares of one adjoint. Slices are laid side by side, never padded one by one."""
    whole = [node for _, node in shares if node.size == size]
    partial = [(start, node) for start, node in shares if node.size < size]
    if not partial:
        return total(f, whole, size)
    cuts = sorted({0, size}.union(*((start, start + node.size) for start, node in partial)))
    if len(cuts) <= 5:  # in so few pieces, adding to each is cheaper than joining and then adding
        partial, whole = partial + [(0, node) for node in whole], []
    place = {cut: position for position, cut in enumerate(cuts)}
    pieces: list[list[Node]] = [[] for _ in cuts[1:]]
    for start, node in partial:
        for i in range(place[start], place[start + node.size]):
            pieces[i].append(f.slice(node, cuts[i] - start, cuts[i + 1] - cuts[i]))
    joined = f.concat([total(f, piece, cuts[i + 1] - cuts[i]) for i, piece in enumerate(pieces)])
    return total(f, [*whole, joined], size)


def total(f: Build, nodes: list[Node], size: int) -> Node:
    # Scatters come last, so that they can add into what is already there.
    nodes = sorted(nodes, key=lambda node: node.op == "scatter")
    return functools.reduce(functools.partial(f, "add"), nodes) if nodes else f.zeros(size)
