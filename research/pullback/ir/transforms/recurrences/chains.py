"""Find whether a pass is x[j] = logsumexp over i of x[i] + terms[i, j], however it was written.

Each element of the update is followed back to the elements of the carry that it reads. What is
added along such a path, and depends on no carry, is a term of that pair of states.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pullback.ir.graph import Node, between
from pullback.ir.operations.sums import Scatter
from pullback.ir.transforms.elements import Elements, sources
from pullback.ir.transforms.loops import Carry, Recurrence

_SHIFTS = frozenset({"detach", "max", "max3", "max4", "row_max"})
_MOST_VISITS = 20_000
_SPARSEST = 16  # pairs of states for each pair that is joined
_SPARSEST_VARYING, _SMALL = 4, 16  # the same where each pass has its own moves, over so many states


@dataclass(frozen=True)
class Chains:
    """Independent chains with equally many states. `states[b, i]` is a position in the carries.

    A pass gives x[b, j] = after[b, j] + logsumexp(x[b] + before[b] + moves[b, :, j]), or keeps x[b]
    where `active[b]` is false. Each array is the sum of a list's arrays of numbers in `elements`.
    `moves` has a first axis of 1 if the chains share it. An active pass also subtracts
    `normaliser[b]`, which is a log-sum-exp of x[b] plus terms. `moves[b, i, j]` is -inf unless i is
    in `sources[j]`.
    """

    elements: Elements
    states: np.ndarray
    before: list[np.ndarray]
    moves: list[np.ndarray]
    after: list[np.ndarray]
    active: np.ndarray | None
    normaliser: Node | None
    sources: np.ndarray


class NoChain(Exception):
    pass


@dataclass(frozen=True)
class _Paths:
    """Paths from the elements `target` of the update. All else are numbers in `Elements`.

    `shifts` were added outside a logarithm, and have yet to be subtracted inside it. `dropped`
    depend on a carry too, and were subtracted without having been added.
    """

    target: np.ndarray
    active: np.ndarray  # 0 if there is no condition
    fixed: tuple[np.ndarray, ...] = ()
    varying: tuple[np.ndarray, ...] = ()
    shifts: tuple[np.ndarray, ...] = ()
    dropped: tuple[np.ndarray, ...] = ()

    @property
    def terms(self) -> tuple[tuple[np.ndarray, ...], ...]:
        return self.fixed, self.varying, self.shifts, self.dropped

    def __getitem__(self, which: np.ndarray) -> "_Paths":
        lists = (tuple(a[which] for a in each) for each in self.terms)
        return _Paths(self.target[which], self.active[which], *lists)


_Ends = Iterator[tuple[_Paths, np.ndarray]]  # with the position in the carries that each reads


class _Walk:
    def __init__(self, recurrence: Recurrence, group: Sequence[Carry], root: Node) -> None:
        self._f = recurrence.f
        self._inside = set(between([carry.placeholder for carry in group], [root]))
        self._moving = set(between(recurrence.rows, [root]))
        starts = np.cumsum([0, *(carry.start.size for carry in group)])
        self._starts = {carry.placeholder: at for carry, at in zip(group, starts, strict=False)}
        self.elements, self._visits = Elements(self._f), 0
        everything = np.arange(root.size)
        self.ends = list(self.follow(root, everything, _Paths(everything, 0 * everything)))
        if not self.ends:
            raise NoChain
        self.source = np.concatenate([at for _, at in self.ends])
        self.target = np.concatenate([paths.target for paths, _ in self.ends])

    @property
    def only_adds(self) -> bool:
        return not any(paths.dropped or paths.active.any() for paths, _ in self.ends)

    def follow(self, node: Node, at: np.ndarray, paths: _Paths, in_logs: bool = True) -> _Ends:
        self._visits += 1
        if self._visits > _MOST_VISITS:
            raise NoChain
        for which, source, positions in sources(node, at % node.size):
            if source in self._inside:
                yield from (self._logs if in_logs else self._sums)(source, positions, paths[which])
            elif source.value is None or (source.value[positions] != [0, -math.inf][in_logs]).any():
                raise NoChain

    def _logs(self, node: Node, at: np.ndarray, paths: _Paths) -> _Ends:
        if node in self._starts and not paths.shifts:
            yield paths, self._starts[node] + at
        elif node.op == "log":
            yield from self.follow(node.args[0], at, paths, in_logs=False)
        elif node.op == "logaddexp":
            for arg in node.args[:2]:
                yield from self.follow(arg, at, paths)
        elif node.op in ("add", "sub"):
            main, other = node.args
            if node.op == "add" and (main not in self._inside or self._is_shift(main, at)):
                main, other = other, main
            yield from self.follow(main, at, self._with_term(paths, other, at, node.op == "sub"))
        elif node.op == "select" and not any(paths.terms):
            yield from self._masked(node, at, paths)
        else:
            raise NoChain

    def _sums(self, node: Node, at: np.ndarray, paths: _Paths) -> _Ends:
        if node.op in ("exp", "abs", "add"):
            for arg in node.args:
                yield from self.follow(arg, at, paths, in_logs=node.op == "exp")
        elif node.op in ("sum", "scatter"):
            x, operation = node.args[0], node.operation
            index = operation.index if isinstance(operation, Scatter) else np.zeros(x.size, int)
            counts = np.bincount(index, minlength=node.size)
            which = np.repeat(np.arange(len(at)), counts[at])
            ranks = np.arange(len(which)) + (np.cumsum(counts)[at] - np.cumsum(counts[at]))[which]
            terms = np.argsort(index, kind="stable")[ranks]
            yield from self.follow(x, terms, paths[which], in_logs=False)
        else:
            raise NoChain

    def _is_shift(self, node: Node, at: np.ndarray) -> bool:
        if node.op == "add":
            return all(self._is_shift(arg, at) for arg in node.args if arg in self._inside)
        return all(source.op in _SHIFTS for _, source, _ in sources(node, at % node.size))

    def _with_term(self, paths: _Paths, term: Node, at: np.ndarray, negated: bool) -> _Paths:
        if term not in self._inside:
            numbers = self.elements.numbers(self._f("neg", term) if negated else term, at)
            if term in self._moving:
                return dataclasses.replace(paths, varying=(*paths.varying, numbers))
            return dataclasses.replace(paths, fixed=(*paths.fixed, numbers))
        if term.op == "add":
            for arg in term.args:
                paths = self._with_term(paths, arg, at, negated)
            return paths
        numbers = self.elements.numbers(term, at)
        if not negated:
            return dataclasses.replace(paths, shifts=(*paths.shifts, numbers))
        if not paths.shifts or (paths.shifts[-1] != numbers).any():
            return dataclasses.replace(paths, dropped=(*paths.dropped, numbers))
        return dataclasses.replace(paths, shifts=paths.shifts[:-1])

    def _masked(self, node: Node, at: np.ndarray, paths: _Paths) -> _Ends:
        """`where(condition, new, old)`, as for sequences that are padded to one length."""
        condition, yes, no = node.args
        if self._keeps(yes, at, paths):
            condition, yes, no = self._f("not", condition), no, yes
        if node.args[0] in self._inside or paths.active.any() or not self._keeps(no, at, paths):
            raise NoChain
        active = self.elements.numbers(condition, at)
        return self.follow(yes, at, dataclasses.replace(paths, active=active))

    def _keeps(self, node: Node, at: np.ndarray, paths: _Paths) -> bool:
        return all(
            source in self._starts and (self._starts[source] + own == paths.target[which]).all()
            for which, source, own in sources(node, at % node.size)
        )


def is_unnormalised(recurrence: Recurrence, group: Sequence[Carry], node: Node) -> bool:
    """Whether it is a log-sum-exp of the carries plus terms, with no mask and no normaliser."""
    try:
        return _Walk(recurrence, group, node).only_adds
    except NoChain:
        return False


def find_chains(recurrence: Recurrence, group: Sequence[Carry]) -> Chains:
    """Raises `NoChain` if the carries are anything else."""
    update = recurrence.f.concat([carry.update for carry in group])
    walk = _Walk(recurrence, group, update)
    ends, source, target = walk.ends, walk.source, walk.target
    states = _states(source, target, update.size)
    count = states.shape[1]
    chain, place = np.divmod(np.argsort(states.ravel()), count)
    pairs = chain[source], place[source], place[target]
    joined = np.zeros((len(states), count, count), bool)
    joined[pairs] = True
    if joined.sum() < len(source):  # two paths between one pair of states
        raise NoChain

    def arranged(lists: Sequence[Sequence[np.ndarray]]) -> Iterator[np.ndarray]:
        for depth in range(max(map(len, lists))):
            numbers = np.full(joined.shape, -1)
            parts = (
                each[depth] if depth < len(each) else 0 * at
                for each, (_, at) in zip(lists, ends, strict=True)
            )
            numbers[pairs] = np.concatenate([*parts])
            yield numbers

    def same_along(numbers: np.ndarray, *axes: int) -> np.ndarray | None:
        largest = numbers.max(axis=axes, keepdims=True)
        return largest.clip(0).squeeze(axes) if (numbers == largest)[joined].all() else None

    (impossible,) = walk.elements.numbers(recurrence.f.const(-math.inf), np.zeros(1, int))
    before, after, moves = [], [], [np.where(joined, 0, impossible)]
    moves += [numbers.clip(0) for numbers in arranged([paths.fixed for paths, _ in ends])]
    for numbers in arranged([paths.varying for paths, _ in ends]):
        if (by_target := same_along(numbers, 1)) is not None:
            after.append(by_target)
        elif (by_source := same_along(numbers, 2)) is not None:
            before.append(by_source)
        elif count > _SMALL and joined.size > _SPARSEST_VARYING * len(source):
            raise NoChain
        else:
            moves.append(numbers.clip(0))
    if all((numbers == numbers[0]).all() for numbers in moves):
        moves = [numbers[:1] for numbers in moves]
    active = same_along(next(arranged([[paths.active] for paths, _ in ends])), 1, 2)
    if active is None or active.any() != active.all():
        raise NoChain
    normaliser = None
    for numbers in arranged([paths.dropped for paths, _ in ends]):
        if (by_chain := same_along(numbers, 1, 2)) is None:
            raise NoChain
        term = walk.elements.node(by_chain)
        normaliser = recurrence.f("add", normaliser, term) if normaliser else term
    if normaliser:
        own = _Walk(recurrence, group, normaliser)
        each_its_own = (chain[own.source] == own.target).all()
        if not (own.only_adds and each_its_own and len(set(own.target)) == len(states)):
            raise NoChain
    mask = active if active.any() else None
    into = joined.any(axis=0).T
    froms = np.argsort(~into, axis=1, kind="stable")[:, : into.sum(axis=1).max()]
    return Chains(walk.elements, states, before, moves, after, mask, normaliser, froms)


def _states(source: np.ndarray, target: np.ndarray, size: int) -> np.ndarray:
    """A row for each set of elements that paths connect."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(source)), (source, target)), shape=(size, size))
    chains, labels = csgraph.connected_components(graph, directed=False)
    count = size // chains
    if len(source) <= size or (np.bincount(labels) != count).any():
        raise NoChain
    if size * count > _SPARSEST * len(source):
        raise NoChain
    return np.argsort(labels, kind="stable").reshape(chains, count)
