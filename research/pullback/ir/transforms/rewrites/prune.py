"""Compute only the elements that are used.

This always runs, since it is more than a saving: a masked row that holds NaN would otherwise
reach the gradient as 0 * NaN.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Node, between, order


def prune(f: Builder, roots: Sequence[Node], leaves: Iterable[Node] | None = None) -> list[Node]:
    """With `leaves`, only what depends on them is cut down."""
    reached = order(roots) if leaves is None else between(leaves, roots)
    nodes = [node for node in reached if node.value is None]
    kept = _demand(nodes, roots)
    new: dict[Node, Node] = {}

    def pick(node: Node, positions: np.ndarray | None) -> Node:
        if kept.get(node) is None:
            rebuilt = new.get(node, node)
            return rebuilt if positions is None else f.gather(rebuilt, positions)
        assert positions is not None
        return f.gather(new[node], np.searchsorted(kept[node], positions))  # type: ignore[arg-type]

    for node in nodes:
        if node not in kept:
            continue
        if kept[node] is None and all(kept.get(arg) is None for arg in node.args):
            new[node] = f.remake(node, [new.get(arg, arg) for arg in node.args])
            continue
        rows = kept[node]
        with f.at(node.origin):
            args = [pick(arg, positions) for arg, positions in node.operation.reads(node, rows)]
            rows = np.arange(node.size) if rows is None else rows
            new[node] = node.operation.restricted(f, rows, args)
    return [new.get(root, root) for root in roots]


def _demand(nodes: Sequence[Node], roots: Sequence[Node]) -> dict[Node, np.ndarray | None]:
    """The sorted positions to compute of each node that is used at all. None is all of them."""
    masks: dict[Node, np.ndarray | None] = dict.fromkeys(roots)
    kept: dict[Node, np.ndarray | None] = {}
    for node in reversed(nodes):
        if node not in masks:
            continue
        mask = masks.pop(node)
        if mask is not None and (granule := node.operation.granule(node)) > 1:
            mask = mask.reshape(-1, granule).any(axis=1).repeat(granule)
        kept[node] = None if mask is None or mask.all() else np.flatnonzero(mask)
        for arg, positions in node.operation.reads(node, kept[node]):
            divisible = arg.size > 1 and arg.operation.granule(arg)
            if positions is None or not divisible or arg.value is not None:
                masks[arg] = None
            elif (wanted := masks.setdefault(arg, np.zeros(arg.size, bool))) is not None:
                wanted[positions] = True
    return kept
