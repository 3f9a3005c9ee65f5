"""Compute only the elements that are used.

This always runs, since it is more than a saving: a masked row that holds NaN would otherwise
reach the gradient as 0 * NaN.
"""

from collections.abc import Sequence

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Node, order
from pullback.ir.operations.functions import OPERATIONS

_BY_ELEMENT = OPERATIONS.keys() | {"gather", "slice", "concat", "matvec", "scatter"}


def prune(f: Builder, roots: Sequence[Node]) -> list[Node]:
    nodes = [node for node in order(roots) if node.value is None]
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
            args = [pick(arg, positions) for arg, positions in _reads(node, rows)]
            new[node] = _restricted(f, node, np.arange(node.size) if rows is None else rows, args)
    return [new.get(root, root) for root in roots]


def _demand(nodes: Sequence[Node], roots: Sequence[Node]) -> dict[Node, np.ndarray | None]:
    """The sorted positions to compute of each node that is used at all. None is all of them."""
    masks: dict[Node, np.ndarray | None] = dict.fromkeys(roots)
    kept: dict[Node, np.ndarray | None] = {}
    for node in reversed(nodes):
        if node not in masks:
            continue
        mask = masks.pop(node)
        if mask is not None and (widths := _row_widths(node)):
            mask = mask.reshape(-1, widths[2]).any(axis=1).repeat(widths[2])
        kept[node] = None if mask is None or mask.all() else np.flatnonzero(mask)
        for arg, positions in _reads(node, kept[node]):
            divisible = arg.size > 1 and (arg.op in _BY_ELEMENT or _row_widths(arg))
            if positions is None or not divisible or arg.value is not None:
                masks[arg] = None
            elif (wanted := masks.setdefault(arg, np.zeros(arg.size, bool))) is not None:
                wanted[positions] = True
    return kept


def _row_widths(node: Node) -> tuple[int, int, int] | None:
    """For a node that maps rows of one operand to rows: that operand and the two widths."""
    if node.op == "matmul" and node.size == node.attr[0] * node.attr[2]:
        return 0, node.attr[1], node.attr[2]
    if node.op == "solve" and node.args[0].size == node.attr[0] ** 2:
        return 1, node.attr[0], node.attr[0]
    if node.op == "cumsum":
        return 0, node.attr[0], node.attr[0]
    return (0, node.attr, 1) if node.op == "row_max" else None


def _reads(node: Node, rows: np.ndarray | None) -> list[tuple[Node, np.ndarray | None]]:
    """The operands that the elements `rows` read, each with its positions. None is all."""
    if node.op == "gather":
        return [(node.args[0], node.attr if rows is None else node.attr[rows])]
    if node.op == "slice":
        return [(node.args[0], node.attr + (np.arange(node.size) if rows is None else rows))]
    reads: list[tuple[Node, np.ndarray | None]] = [(arg, None) for arg in node.args]
    if rows is None:
        return reads
    if node.op in OPERATIONS:
        return [(arg, rows if arg.size > 1 else None) for arg in node.args]
    if node.op == "concat":
        parts = zip(node.args, np.split(rows, np.searchsorted(rows, node.attr[1:-1])), strict=True)
        return [(part, own - node.attr[i]) for i, (part, own) in enumerate(parts) if len(own)]
    if node.op == "scatter":
        inputs = np.flatnonzero(np.isin(node.attr, rows))
        return [(node.args[0], inputs)] if len(inputs) else []
    if widths := _row_widths(node):
        which, width_in, width_out = widths
        starts = rows[::width_out] // width_out * width_in
        reads[which] = node.args[which], (starts[:, None] + np.arange(width_in)).reshape(-1)
    return reads


def _restricted(f: Builder, node: Node, rows: np.ndarray, args: list[Node]) -> Node:
    size, attr = len(rows), node.attr
    match node.op:
        case "gather" | "slice" | "concat":
            return f.concat(args)
        case "matvec":
            return f.matvec(attr[rows], args[0])
        case "scatter":
            targets = np.searchsorted(rows, attr[np.isin(attr, rows)])
            return f.scatter(f.concat(args), targets, size)
        case "matmul":
            attr = (size // attr[2], *attr[1:])
        case "solve":
            attr = (attr[0], size // attr[0], attr[2])
        case op if op in OPERATIONS:
            return f.broadcast(f(op, *args), size)
    return f.node(node.op, tuple(args), size, attr)
