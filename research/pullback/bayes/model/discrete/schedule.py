"""Eliminations gathered into blocks: like ones side by side, and repeating ones in a loop."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pullback.bayes.model.discrete.elimination import Tree
from pullback.bayes.model.discrete.variables import NONE, Variables

_MAX_PERIOD = 8
_MIN_ITERATIONS = 4


@dataclass(frozen=True)
class Step:
    """Sums out `variables`, which are (iterations, chains) and `NONE` past the end of a chain.

    Each has a table of `shape` over its clique. In a loop, the message of the step before has the
    axes `carried` of it.
    """

    variables: np.ndarray
    shape: tuple[int, ...]
    carried: tuple[int, ...] = ()


_Form = tuple[int, tuple[int, ...], tuple[int, ...]]  # a site's number, `shape` and `carried`
Block = list[Step]  # the body of a loop, or one step of one iteration


def schedule(variables: Variables, tree: Tree) -> list[Block]:
    """Blocks in an order in which each needs only the messages of those before it."""
    counts, owners = variables.counts.tolist(), variables.owners.tolist()
    separators = tree.separators
    children, heights = defaultdict[int, list[int]](list), dict[int, int]()
    deepest: dict[int, int] = {}
    for v, separator in separators.items():
        if children[v]:
            deepest[v] = max(children[v], key=heights.__getitem__)
        heights[v] = heights[deepest[v]] + 1 if v in deepest else 0
        if separator:
            children[separator[0]].append(v)

    def form(v: int) -> _Form:
        clique = [v, *separators[v]]
        carried = map(clique.index, separators[deepest[v]]) if v in deepest else ()
        return owners[v], tuple(counts[each] for each in clique), tuple(carried)

    # Each path down the deepest children is cut into stretches, found by their last variable.
    stretches: dict[int, tuple[list[int], int]] = {}
    for top in separators.keys() - deepest.values():
        path = [top]
        while path[-1] in deepest:
            path.append(deepest[path[-1]])
        path.reverse()
        for start, stop, period in _repeats([form(v) for v in path]):
            stretches[path[stop - 1]] = path[start:stop], period

    levels: dict[int, int] = {}
    groups = defaultdict[tuple[int, int, tuple], list[list[int]]](list)  # type: ignore[type-arg]
    for last in filter(stretches.__contains__, separators):
        members, period = stretches[last]
        levels[last] = 1 + max((levels.get(c, 0) for v in members for c in children[v]), default=0)
        forms = [form(v) for v in members[:period]] if period else [(0, form(last)[1], ())]
        # Chains share a loop if their lengths are within a factor of two.
        groups[levels[last], len(members).bit_length(), tuple(forms)].append(members)

    alone = np.delete(np.arange(len(variables)), list(separators))
    sizes = variables.counts[alone]
    blocks = [[Step(alone[None, sizes == size], (int(size),))] for size in np.unique(sizes)]
    for (_, _, body), chains in sorted(groups.items()):
        grid = np.full((max(map(len, chains)), len(chains)), NONE)
        for column, members in enumerate(sorted(chains)):
            grid[: len(members), column] = members
        blocks.append([Step(grid[i :: len(body)], *each[1:]) for i, each in enumerate(body)])
    return blocks


def _repeats(forms: Sequence[_Form]) -> Iterator[tuple[int, int, int]]:
    """The start, stop and period of each stretch that repeats. Other elements have period 0.

    A period starts at its earliest site. An observation of several chains then comes between
    iterations, and the transitions within one are the same each time.
    """
    start = 0
    while start < len(forms):
        for period in range(1, min(_MAX_PERIOD, (len(forms) - start) // _MIN_ITERATIONS) + 1):
            stop = start + period
            while stop < len(forms) and forms[stop] == forms[stop - period]:
                stop += 1
            first = forms[start] == min(forms[start : start + period])
            if first and (iterations := (stop - start) // period) >= _MIN_ITERATIONS:
                yield start, (start := start + iterations * period), period
                break
        else:
            yield start, (start := start + 1), 0
