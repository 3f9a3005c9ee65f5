"""Which inputs of a model's graph bear on a single row, and which prior terms they bear on."""

from collections.abc import Iterator, Sequence

import numpy as np

from pullback.bayes.model.discrete.variables import NONE
from pullback.bayes.reparam.structure import is_linear
from pullback.ir.build import Builder
from pullback.ir.graph import Node, Read, between, order
from pullback.ir.operations.leaves import Param
from pullback.ir.operations.products import Matvec, Vecmat


def owners(terms: Sequence[tuple[Node, np.ndarray]], size: int) -> np.ndarray:
    """For each of `size` inputs the one row that reads it, or `NONE`.

    `terms` has nodes with the row of each element, or `NONE`. An input has one reader if, for each
    binary digit, it is read either by the rows whose number has that digit or by the others.
    """
    found, alone = np.zeros(size, int), np.ones(size, bool)
    for digit in range(max(1, *(int(rows.max(initial=0)).bit_length() for _, rows in terms))):
        clear, is_set = (
            read(
                [(n, np.flatnonzero((r != NONE) & (r >> digit & 1 == bit))) for n, r in terms], size
            )
            for bit in (0, 1)
        )
        found, alone = found + (is_set << digit), alone & (clear != is_set)
        if not alone.any():
            break
    return np.where(alone, found, NONE)


def read(roots: Sequence[Read], size: int) -> np.ndarray:
    """Which of `size` inputs these elements may read."""
    found, masks = np.zeros(size, bool), dict[Node, np.ndarray]()

    def mark(reads: Sequence[Read]) -> None:
        for node, positions in reads:
            if node.value is None and (positions is None or len(positions)):
                mask = masks.setdefault(node, np.zeros(node.size, bool))
                mask[slice(None) if positions is None else positions] = True

    mark(roots)
    for node in reversed(order(masks)):
        if (mask := masks.pop(node, None)) is None:
            continue
        match operation := node.operation:
            case Param():
                found[operation.offset : operation.offset + node.size] |= mask
            case Matvec():
                mark([(node.args[0], np.flatnonzero(operation.matrix[mask].any(axis=0)))])
            case Vecmat():
                mark([(node.args[0], np.flatnonzero(operation.matrix[:, mask].any(axis=1)))])
            case _ if granule := operation.granule(node):
                mask = mask.reshape(-1, granule).any(axis=1).repeat(granule)
                mark(operation.reads(node, np.flatnonzero(mask)))
            case _:
                mark(operation.reads(node, None))
    return found


def summands(f: Builder, total: Node, leaves: Sequence[Node]) -> Iterator[Node]:
    """Nodes whose elements add up to the `total`, less a part that does not depend on the `leaves`.

    They are as fine as its sums allow, so the prior of a vector is taken apart by element.
    """
    nodes, weights = between(leaves, [total]), {total: f.const(1.0)}
    reached = set(nodes)
    for node in reversed(nodes):
        if node not in weights:
            continue
        weight, varying = f.broadcast(weights[node], node.size), [a in reached for a in node.args]
        if node.op == "select" and (refusal := node.args[2].number) and np.isneginf(refusal):
            # A guard. The condition is a term of its own, so that it need not join the others.
            yield f("select", node.args[0], 0.0, refusal)
            shares = [(1, weight if node.args[1].size > 1 else f.sum(weight))]
        elif node.args and is_linear(node, varying):
            shares = list(node.operation.pull_back(f, node, weight, varying))
        else:
            yield f("mul", weight, node)
            continue
        for position, share in shares:
            share = f.broadcast(share, (arg := node.args[position]).size)
            weights[arg] = f("add", weights[arg], share) if arg in weights else share
