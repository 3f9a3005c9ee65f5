"""The order in which variables are summed out (Koller and Friedman 2009, chapter 9)."""

import heapq
import math
from dataclasses import dataclass

import numpy as np

from pullback.bayes.model.discrete.variables import (
    MAX_CELLS,
    NONE,
    Variables,
    neighbours,
    too_large,
)

_UNIT = 1 << 20  # weights are logarithms in fixed point, so that equal tables tie exactly
_HOPELESS = 64 * MAX_CELLS  # up to here a sum that is refused is counted to its end


@dataclass(frozen=True)
class Tree:
    """Summing out v leaves a message over `separators[v]`, which are summed out in that order.

    The first of those is v's parent, which takes in the message. A variable that shares no factor
    with another is not in `separators`, whose keys are in the order of elimination.
    """

    separators: dict[int, list[int]]
    ranks: np.ndarray  # each variable's place in the order
    cliques: np.ndarray  # each variable and then its separator, padded with NONE


def eliminate(variables: Variables, scopes: list[np.ndarray]) -> Tree:
    """Always the variable with the smallest table.

    Among equals it is a neighbour of the last one, so that a chain is walked from end to end.
    """
    if (values := int(variables.counts.sum())) > MAX_CELLS:
        largest = variables.names(np.array([variables.counts.argmax()]))
        raise too_large(largest, "there are too many values", math.log(values))
    others = neighbours(scopes)
    logs = np.rint(np.log(variables.counts) * _UNIT).astype(int).tolist()
    weights = {v: logs[v] + sum(logs[other] for other in near) for v, near in others.items()}
    heap = [(weight, 0, v) for v, weight in weights.items()]
    heapq.heapify(heap)
    found: dict[int, set[int]] = {}
    counts, cells, widest = variables.counts.tolist(), 0, (0, list[int]())
    while heap:
        weight, _, v = heapq.heappop(heap)
        if v in found or weight != weights[v]:
            continue
        found[v] = near = others[v]
        cells += math.prod(counts[each] for each in (v, *near))
        widest = max(widest, (weight, [v, *near]))
        if cells > _HOPELESS:
            break
        for other in near:
            new = near - others[other] - {other}
            others[other].remove(v)
            others[other] |= new
            weights[other] += sum(logs[each] for each in new) - logs[v]
            heapq.heappush(heap, (weights[other], -len(found), other))
    if cells > MAX_CELLS:
        cause = f"the factors tie {len(widest[1]):,} discrete values together"
        raise too_large(variables.names(np.array(widest[1])), cause, math.log(cells))

    places = {v: place for place, v in enumerate(found)}
    separators = {v: sorted(near, key=places.__getitem__) for v, near in found.items()}
    ranks = np.zeros(len(variables), int)
    ranks[list(found)] = np.arange(len(found))
    cliques = np.full((len(variables), 1 + max(map(len, found.values()), default=0)), NONE)
    cliques[:, 0] = np.arange(len(variables))
    for v, separator in separators.items():
        cliques[v, 1 : 1 + len(separator)] = separator
    return Tree(separators, ranks, cliques)
