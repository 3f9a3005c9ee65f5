"""Which inputs of a model's graph bear on a single row, and which prior terms they bear on."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pullback.bayes.model.discrete.dependence import Dependence
from pullback.bayes.model.discrete.variables import NONE, pairs, tidy
from pullback.bayes.reparam.structure import is_linear
from pullback.ir.build import Builder
from pullback.ir.graph import Node, Read, between, order
from pullback.ir.operations.leaves import Param
from pullback.ir.operations.products import Matvec, Vecmat

Numbered = Sequence[tuple[Node, np.ndarray]]  # nodes with the row of each element, or `NONE`


class Prior(NamedTuple):
    """The terms, outside the likelihood, that read some row's own inputs."""

    owner: np.ndarray  # the row of each input, or `NONE`
    terms: Node  # each is there once for every row whose inputs it reads
    rows: np.ndarray  # that row
    scopes: np.ndarray  # sets of rows that share a term
    tied: np.ndarray  # the rows that share one with too many others


def prior_of(f: Builder, total: Node, owner: np.ndarray, likelihood: Numbered) -> Prior:
    """From the `total` of those terms. A row also owns what only its own inputs' prior reads."""
    size = len(owner)
    unread = ~read([(node, np.flatnonzero(rows != NONE)) for node, rows in likelihood], size)
    inputs = [(n, n.operation) for n in order([total]) if isinstance(n.operation, Param)]
    while True:
        is_own = owner != NONE
        leaves = [node for node, at in inputs if is_own[at.offset : at.offset + node.size].any()]
        terms = f.concat([f.const(0.0), *_summands(f, total, leaves)])
        found = Dependence(0, np.zeros(size), 1 + is_own)([terms])
        scopes = found.get(terms, np.empty((terms.size, 0), int))
        is_wide = scopes.max(axis=1, initial=NONE) >= size
        scopes = tidy(np.where((scopes == NONE) | is_wide[:, None], NONE, owner[scopes % size]))
        elements, rows = pairs(scopes, np.arange(terms.size))
        own_terms = f.gather(terms, elements)
        shared = read([(terms, np.setdiff1d(np.arange(terms.size), elements))], size)
        parents = np.where(unread & ~is_own & ~shared, owners([(own_terms, rows)], size), NONE)
        if (parents == NONE).all():
            tied = owner[read([(terms, np.flatnonzero(is_wide))], size)]
            return Prior(owner, own_terms, rows, scopes, tied)
        owner = np.maximum(owner, parents)


def owners(terms: Numbered, size: int) -> np.ndarray:
    """For each of `size` inputs the one row that reads it, or `NONE`.

    An input has one reader if, for each binary digit, it is read either by the rows whose number
    has that digit or by the others.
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


def _summands(f: Builder, total: Node, leaves: Sequence[Node]) -> Iterator[Node]:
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
