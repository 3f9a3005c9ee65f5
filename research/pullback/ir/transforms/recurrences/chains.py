"""Recognises the forward algorithm of a hidden Markov model, however its loop was written.

An iteration of it is x[j] = logsumexp over i of x[i] + terms[i, j]. Each element of the update is
followed back to the elements of the carry that it reads. What is added along such a path, and
depends on no carry, is a term of that pair of states.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pullback.ir.graph import Build, Node, between
from pullback.ir.operations.sums import Scatter
from pullback.ir.traits import Trait
from pullback.ir.transforms.elements import Elements, sources
from pullback.ir.transforms.loops import Carry, Recurrence

_BEFORE, _AFTER = 1, 2  # the axes of a table of `_Pairs` that hold states
_MOST_VISITS = 20_000
_SPARSEST = 16  # pairs of states for each pair that is joined
_SPARSEST_VARYING, _SMALL = (
    4,
    16,
)  # the same where each iteration has its own moves, over so many states


@dataclass(frozen=True)
class Chains:
    """Independent chains with equally many states. `states[b, i]` is a position in the carries.

    An iteration gives x[b, j] = after[b, j] + logsumexp(x[b] + before[b] + moves[b, :, j]), or
    keeps x[b] where `active[b]` is false. Each array is the sum of a list's arrays of numbers in
    `elements`. `moves` has a first axis of 1 if the chains share it. An active iteration also
    subtracts `normaliser[b]`, which is a log-sum-exp of x[b] plus terms. `moves[b, i, j]` is -inf
    unless i is in `sources[j]`.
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
    """The loop is no forward algorithm, or none that products would speed up. The text says why."""


_OTHER_FORM = "it is more than a log-sum-exp of its carry plus terms"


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
    """All paths from the elements of `root` back to the carries of `group`.

    Path k leads from element `target[k]` of the root to element `source[k]` of the joined carries.
    `ends` holds the same paths in batches, with the terms that were met on the way.
    """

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
            raise NoChain(_OTHER_FORM)
        self.source = np.concatenate([at for _, at in self.ends])
        self.target = np.concatenate([paths.target for paths, _ in self.ends])

    @property
    def only_adds(self) -> bool:
        return not any(paths.dropped or paths.active.any() for paths, _ in self.ends)

    def follow(self, node: Node, at: np.ndarray, paths: _Paths, in_logs: bool = True) -> _Ends:
        self._visits += 1
        if self._visits > _MOST_VISITS:
            raise NoChain("its body is too long to follow")
        for which, source, positions in sources(node, at % node.size):
            if source in self._inside:
                yield from (self._logs if in_logs else self._sums)(source, positions, paths[which])
            elif source.value is None or (source.value[positions] != [0, -math.inf][in_logs]).any():
                raise NoChain(_OTHER_FORM)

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
            raise NoChain(_OTHER_FORM)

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
            raise NoChain(_OTHER_FORM)

    def _is_shift(self, node: Node, at: np.ndarray) -> bool:
        """Whether it could be the maximum that a log-sum-exp subtracts and then adds back."""
        if node.op == "add":
            return all(self._is_shift(arg, at) for arg in node.args if arg in self._inside)
        found = (source for _, source, _ in sources(node, at % node.size))
        return all(source.op == "detach" or Trait.MAXIMUM in source.traits for source in found)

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
            raise NoChain(_OTHER_FORM)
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
    """The hidden Markov chains that these carries hold. Raises `NoChain` if there are none."""
    update = recurrence.f.concat([carry.update for carry in group])
    walk = _Walk(recurrence, group, update)
    pairs = _Pairs(walk, _states(walk.source, walk.target, update.size))
    before, after, varying = _varying_terms(pairs)
    moves = [*_fixed_terms(recurrence.f, pairs), *varying]
    if all((numbers == numbers[0]).all() for numbers in moves):
        moves = [numbers[:1] for numbers in moves]
    return Chains(
        elements=walk.elements,
        states=pairs.states,
        before=before,
        moves=moves,
        after=after,
        active=_condition(pairs),
        normaliser=_normaliser(recurrence, group, pairs),
        sources=pairs.predecessors(),
    )


def _states(source: np.ndarray, target: np.ndarray, size: int) -> np.ndarray:
    """The elements of the carries, with a row for each set that paths connect: a chain."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(source)), (source, target)), shape=(size, size))
    chains, labels = csgraph.connected_components(graph, directed=False)
    count = size // chains
    if len(source) <= size:
        raise NoChain(_OTHER_FORM)
    if (np.bincount(labels) != count).any():
        raise NoChain("its chains have different numbers of states")
    if size * count > _SPARSEST * len(source):
        raise NoChain("too few of its transitions are possible")
    return np.argsort(labels, kind="stable").reshape(chains, count)


class _Pairs:
    """A walk's paths as tables with the axes (chain, state before, state after).

    `joined` says which pairs of states have a path, and `chain` which chain each element is in.
    """

    def __init__(self, walk: _Walk, states: np.ndarray) -> None:
        self._walk, self.elements, self.states = walk, walk.elements, states
        count = states.shape[1]
        self.chain, state = np.divmod(np.argsort(states.ravel()), count)
        self._index = self.chain[walk.source], state[walk.source], state[walk.target]
        self.joined = np.zeros((len(states), count, count), bool)
        self.joined[self._index] = True
        if self.joined.sum() < len(walk.source):
            raise NoChain("it counts one transition twice")

    def tables(self, terms_of: Callable[[_Paths], Sequence[np.ndarray]]) -> Iterator[np.ndarray]:
        """Each path's first term, then each one's second, and so on, as numbers in `elements`.

        A path that has no more terms gives 0, the number of zero, and a pair without a path -1.
        """
        batches = [(terms_of(paths), np.zeros_like(at)) for paths, at in self._walk.ends]
        for k in range(max(len(terms) for terms, _ in batches)):
            table = np.full(self.joined.shape, -1)
            parts = [terms[k] if k < len(terms) else zeros for terms, zeros in batches]
            table[self._index] = np.concatenate(parts)
            yield table

    def without(self, table: np.ndarray, *axes: int) -> np.ndarray | None:
        """The table with these axes removed, or None if it varies along them."""
        largest = table.max(axis=axes, keepdims=True)
        return largest.clip(0).squeeze(axes) if (table == largest)[self.joined].all() else None

    def predecessors(self) -> np.ndarray:
        """For each state, those that can precede it in any chain, padded with some that cannot."""
        into = self.joined.any(axis=0).T
        return np.argsort(~into, axis=1, kind="stable")[:, : into.sum(axis=1).max()]


def _fixed_terms(f: Build, pairs: _Pairs) -> list[np.ndarray]:
    """The terms that are the same in every iteration, and -inf for impossible transitions."""
    (impossible,) = pairs.elements.numbers(f.const(-math.inf), np.zeros(1, int))
    tables = pairs.tables(lambda paths: paths.fixed)
    return [np.where(pairs.joined, 0, impossible), *(table.clip(0) for table in tables)]


def _varying_terms(pairs: _Pairs) -> tuple[list[np.ndarray], ...]:
    """The terms that change with the iteration: of the state before, of that after, of both."""
    before, after, moves = [], [], []
    for table in pairs.tables(lambda paths: paths.varying):
        if (by_target := pairs.without(table, _BEFORE)) is not None:
            after.append(by_target)
        elif (by_source := pairs.without(table, _AFTER)) is not None:
            before.append(by_source)
        else:
            moves.append(table.clip(0))
    sparse = pairs.joined.size > _SPARSEST_VARYING * pairs.joined.sum()
    if moves and sparse and pairs.states.shape[1] > _SMALL:
        raise NoChain("its transitions are sparse and change with each iteration")
    return before, after, moves


def _condition(pairs: _Pairs) -> np.ndarray | None:
    """For each chain, what says whether an iteration updates it. None if all always do."""
    (table,) = pairs.tables(lambda paths: [paths.active])
    active = pairs.without(table, _BEFORE, _AFTER)
    if active is None or active.any() != active.all():
        raise NoChain("its mask does not cover whole chains")
    return active if active.any() else None


def _normaliser(recurrence: Recurrence, group: Sequence[Carry], pairs: _Pairs) -> Node | None:
    """What an iteration subtracts from all states of each chain, if that depends on the carry."""
    normaliser = None
    for table in pairs.tables(lambda paths: paths.dropped):
        if (by_chain := pairs.without(table, _BEFORE, _AFTER)) is None:
            raise NoChain("its normaliser differs from state to state")
        term = pairs.elements.node(by_chain)
        normaliser = recurrence.f("add", normaliser, term) if normaliser else term
    if normaliser:
        walk = _Walk(recurrence, group, normaliser)
        within_chains = (pairs.chain[walk.source] == walk.target).all()
        if not (walk.only_adds and within_chains and len(set(walk.target)) == len(pairs.states)):
            raise NoChain("its normaliser is no log-sum-exp of each chain's own states")
    return normaliser
