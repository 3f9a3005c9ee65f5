"""A log-sum-exp recursion as products of scaled probabilities (Rabiner, 1989, section V.A).

The carry is held as log(share) + after + offset. An iteration multiplies the shares by factors of
at most 1, so that nothing overflows, and every exp and log leaves the loop. A share is a sum, and
is right to rounding if it is above `_SMALLEST`, since what underflowed in it is far smaller. If any
falls below that, and is not exactly zero for a state that is impossible, the recursion is run again
on logarithms.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from pullback.ir.graph import Build, Node, between, order
from pullback.ir.operations.products import Matmul
from pullback.ir.operations.sums import RowMax
from pullback.ir.transforms.loops import Carry, History, Recurrence, scan
from pullback.ir.transforms.recurrences.chains import Chains, NoChain, find_chains
from pullback.ir.transforms.recurrences.normalisers import normalised
from pullback.ir.transforms.reverse import total
from pullback.ir.transforms.when import when

_SMALLEST = 1e-140  # its square is still a normal number
_LOWEST = -1e300  # a shift for numbers that are all -inf
_WRITTEN_OUT = 4  # states

Parts = list[Node]


def scaled_products(recurrence: Recurrence, group: Sequence[Carry]) -> list[History] | None:
    """The carries' histories, if they are those of a forward algorithm on logarithms."""
    f, origin = recurrence.f, group[0].update.origin
    body = between([carry.placeholder for carry in group], [carry.update for carry in group])
    used = {node.op for node in body}
    if "logaddexp" not in used and not {"log", "exp"} <= used:
        return None
    if any(carry.links is not None for carry in group):
        return None
    try:
        chains = find_chains(recurrence, group)
    except NoChain as reason:
        f.note(f"exp and log stay in the loop: {reason}", origin, applied=False)
        return None
    f.note("the log-sum-exp recursion runs as scaled products", origin)
    forward = _Forward(recurrence, chains, f.concat([carry.start for carry in group]))
    parts, gains = forward.run(rescaled=chains.normaliser is not None)
    if not chains.normaliser:
        parts = forward.with_offsets(parts, gains)
    places = forward.places(recurrence.length).reshape(recurrence.length, -1)
    values = f.gather(f.concat(parts), places[:, np.argsort(chains.states.ravel())].ravel())
    if chains.normaliser:
        values = normalised(recurrence, group, chains, values, gains)
    ends = np.cumsum([carry.start.size for carry in group])[:-1]
    columns = np.hsplit(np.arange(values.size).reshape(recurrence.length, -1), ends)
    return [
        recurrence.history(carry.start, f.gather(values, own.ravel()))
        for carry, own in zip(group, columns, strict=True)
    ]


class _Forward:
    """Builds the forward algorithm of `chains`, both in scaled products and in logarithms.

    An array with the states on its last axis is held as a list of parts. With few states there is
    one part for each, so that all work is elementwise over the chains. Otherwise the one part is
    the whole array.
    """

    def __init__(self, recurrence: Recurrence, chains: Chains, start: Node) -> None:
        self._recurrence, self._f = recurrence, recurrence.f
        self._chains, self._states = chains.states.shape
        self._sources = chains.sources
        self._few = self._states <= _WRITTEN_OUT
        self._start = self._split(start, chains.states)
        self._active = None if chains.active is None else chains.elements.node(chains.active)

        def total(terms: list[np.ndarray]) -> Parts:
            terms = terms or [0 * chains.states]
            nodes = ([*map(chains.elements.node, self._columns(each))] for each in terms)
            return functools.reduce(functools.partial(self._each, "add"), nodes)

        self._moves = total([each.reshape(len(each), -1) for each in chains.moves])
        # If any state can follow any other, no share is far below the least chance of a move.
        constants = (node.value for node in order(self._moves) if node.value is not None)
        self._mixes = not any(np.isneginf(each).any() for each in constants)
        self._before, self._after = (
            self._if_active(total(terms), total([])) for terms in (chains.before, chains.after)
        )

    def _columns(self, array: np.ndarray) -> list[np.ndarray]:
        return [*array.reshape(-1, array.shape[-1]).T] if self._few else [array.ravel()]

    def _split(self, node: Node, positions: np.ndarray) -> Parts:
        return [self._f.gather(node, column) for column in self._columns(positions)]

    def places(self, iterations: int = 1) -> np.ndarray:
        """Where each element of an array is, when its parts are laid end to end."""
        shape = iterations * self._chains, self._states
        return np.arange(math.prod(shape)).reshape(shape, order="F" if self._few else "C")

    def _each(self, op: str, *operands: Parts | Node | float) -> Parts:
        count = max(len(each) for each in operands if isinstance(each, list))
        lists = (each if isinstance(each, list) else [each] * count for each in operands)
        return [self._f(op, *args) for args in zip(*lists, strict=True)]

    def _over_states(self, op: str, parts: Parts, width: int = 0) -> Node:
        if not self._few:
            return _over_rows(self._f, op, parts[0], width or self._states)
        while len(parts) > 1:
            parts = [*parts[2:], self._f(op, *parts[:2])]
        return parts[0]

    def _spread(self, x: Node, width: int = 0) -> Node:
        return x if self._few else _repeated(self._f, x, width or self._states)

    def _if_active(self, yes: Parts, no: Parts) -> Parts:
        return self._each("select", self._spread(self._active), yes, no) if self._active else yes

    def _moved(self, shares: Parts, moves: Parts) -> Parts:
        count = self._states
        if self._few:
            products = (self._each("mul", shares, moves[j::count]) for j in range(count))
            moved = [self._over_states("add", each) for each in products]
        else:
            rows = self._chains if moves[0].size == count * count else 1
            moved = [self._f.apply(Matmul(rows, count, count), *shares, *moves)]
        return self._if_active(moved, shares)

    def _scaled(self, logs: Parts, width: int = 0) -> tuple[Parts, Node]:
        """Factors of at most 1, and the logarithm of what they were divided by."""
        f = self._f
        top = f("detach", f("max", self._over_states("max", logs, width), _LOWEST))
        return self._each("exp", self._each("sub", logs, self._spread(top, width))), top

    def run(self, rescaled: bool) -> tuple[Parts, Node]:
        """Each iteration's result, less an offset for each chain, and its gain to that offset.

        If `rescaled`, the offsets take up all of the drift.
        """
        f, shape = self._f, (self._recurrence.length, self._chains, self._states)
        fast, gains, lost = self._in_products()
        slow = when(f, lost, lambda: self._in_logarithms(rescaled), self._mixes)
        places = np.arange(math.prod(shape)).reshape(shape)
        slow_gains = f.slice(slow, places.size, gains.size) if rescaled else 0.0
        chosen = self._each("select", lost, self._split(slow, places), fast)
        return chosen, f("detach", f("select", lost, slow_gains, gains))

    def with_offsets(self, parts: Parts, gains: Node) -> Parts:
        f, outer = self._f, self._recurrence
        offset, gain = f.placeholder(self._chains), f.placeholder(self._chains)
        total = Carry(offset, f.zeros(offset.size), f("add", offset, gain))
        (offsets,) = scan(f, outer.length, outer.reverse, [total], {gain: gains})
        return self._each("add", parts, self._spread(offsets.outgoing(f)))

    def _in_products(self) -> tuple[Parts, Node, Node]:
        """The results and gains that `run` gives, and whether any share underflowed."""
        f, each = self._f, self._each
        shares, after = ([f.placeholder(part.size) for part in self._start] for _ in range(2))
        weights = each("add", after, self._before)
        factors, top = self._scaled(weights)
        moves, peak = self._scaled(self._moves, self._states**2)
        # Dividing by the last iteration's total, the division need not wait for the products.
        scale = f("detach", f("add", self._over_states("add", shares), _SMALLEST))
        moved = self._moved(each("mul", shares, factors), moves)
        moved = each("mul", moved, self._spread(f("div", 1.0, scale)))
        # A share of zero iterations back no adjoint, which could grow without bound.
        moved = each("select", each("lt", _SMALLEST, moved), moved, 0.0)
        peak = f("select", self._active, peak, 0.0) if self._active else peak
        gain = f("add", f("add", top, peak), f("log", scale))
        ones = [f.const(np.ones(part.size)) for part in shares]
        carries = [*map(Carry, after, self._start, self._after), *map(Carry, shares, ones, moved)]
        recurrence = self._recurrence.with_carries(carries)
        recurrence.solve()
        histories, new = recurrence.histories, [f.placeholder(part.size) for part in shares]
        recurrence.rows |= {n: histories[s].outgoing(f) for n, s in zip(new, shares, strict=True)}

        def count(truths: Parts) -> Node:
            return total(f, [f.sum(stack) for stack in recurrence.stack(truths)], 1)

        def underflows() -> Node:
            def possible(logs: Parts) -> Parts:
                return each("not", each("eq", logs, -math.inf))

            held = each("and", each("lt", 0.0, shares), possible(weights))
            reached = each("lt", 0.0, self._moved(held, possible(self._moves)))
            return count(each("and", reached, each("eq", new, 0.0)))

        lost = f(
            "lt", 0.0, when(f, count(each("not", each("lt", 0.0, new))), underflows, self._mixes)
        )
        *logs, gains = recurrence.stack(
            [*each("add", [_log(f, n) for n in new], self._after), gain]
        )
        return logs, gains, lost

    def _in_logarithms(self, rescaled: bool) -> Node:
        """The results by iteration, chain and state, then the gains. It is rare, so not tuned."""
        f, (count, width) = self._f, self._sources.shape

        def whole(parts: Parts) -> Node:
            return f.gather(f.concat(parts), self.places().ravel())

        x = f.placeholder(self._chains * count)
        chain, target, rank = np.indices((self._chains, count, width)).reshape(3, -1)
        source = self._sources[target, rank]
        moves = f.concat(self._moves)
        places = np.arange(moves.size).reshape(-1, count**2, order="F" if self._few else "C")
        moves = f.gather(moves, places[chain % len(places), source * count + target])
        terms = f("add", f.gather(f("add", x, whole(self._before)), chain * count + source), moves)
        top = f("detach", f("max", _over_rows(f, "max", terms, width), _LOWEST))
        sums = _over_rows(f, "add", f("exp", f("sub", terms, _repeated(f, top, width))), width)
        update = f("add", f("add", _log(f, sums), top), whole(self._after))
        if self._active:
            update = f("select", _repeated(f, self._active, count), update, x)
        carries = [Carry(x, whole(self._start), update)]
        if rescaled:
            gain = f("detach", f("max", _over_rows(f, "max", update, count), _LOWEST))
            carries = [
                Carry(x, carries[0].start, f("sub", update, _repeated(f, gain, count))),
                Carry(f.placeholder(gain.size), f.zeros(gain.size), gain),
            ]
        outer = self._recurrence
        found = scan(f, outer.length, outer.reverse, carries, outer.rows)
        return f.concat([history.outgoing(f) for history in found])


def _over_rows(f: Build, op: str, x: Node, width: int) -> Node:
    if op == "max":
        return f.apply(RowMax(width), x)
    return f.scatter(x, np.arange(x.size) // width, x.size // width)


def _repeated(f: Build, x: Node, times: int) -> Node:
    return f.gather(x, np.arange(x.size * times) // times)


def _log(f: Build, x: Node) -> Node:
    """log(x), with a slope of zero where x is zero."""
    zero = f("eq", x, 0.0)
    return f("select", zero, -math.inf, f("log", f("select", zero, 1.0, x)))
