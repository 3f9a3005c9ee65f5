"""A long carry of which an iteration touches few elements: `h.at[t].set(...)`, or a rolling window.

Where the positions are data, it is known which earlier iteration wrote each element that an
iteration reads. The carry then shrinks to a few slots, one for each element touched, and each slot
is linked to the last one that held its element. Time and memory no longer depend on the carry's
length.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from pullback.ir.graph import Node, between, order
from pullback.ir.operations.views import VIEWS, Slice, as_gather
from pullback.ir.transforms.elements import sources
from pullback.ir.transforms.loops import Carry, Recurrence

_AS_SCALARS = 4  # slots
_WORTH_UNROLLING = 128  # elements
_COSTLY = 32  # elements, from which the user is told of a carry that is copied


class _Refused(Exception):
    pass


class OuterPositions(Exception):
    """The positions change with a loop around this one. Unrolling either loop would fix them."""


def in_place(
    recurrence: Recurrence, buffer: Node, outputs: Sequence[Node], may_unroll: bool
) -> tuple[Callable[[], Node], list[Node]] | None:
    """Replaces the waiting carry `buffer`, if it can.

    Gives a function for its last value, to call when all is solved, and the new `outputs`.
    """
    f = recurrence.f
    (carry,) = (each for each in recurrence.waiting if each.placeholder is buffer)
    others = [each for each in recurrence.waiting if each is not carry]
    roots = [*outputs, *(each.update for each in others)]
    try:
        uses = _Uses(recurrence, carry, roots)
    except (_Refused, OuterPositions) as refusal:
        if may_unroll and buffer.size >= _WORTH_UNROLLING and isinstance(refusal, OuterPositions):
            raise
        if str(refusal) and buffer.size >= _COSTLY:
            text = f"a carry of {buffer.size:,} elements is copied in each iteration: {refusal}"
            f.note(text, carry.update.origin, applied=False)
        return None
    touched = np.hstack([*uses.positions.values()])
    cells, slots = _slots(touched, buffer.size)
    iterations = np.arange(recurrence.length)[:: -1 if recurrence.reverse else 1]
    cells = _permuted(uses.moves, cells, iterations[:, None])
    earlier, latest = _previous_holders(cells, iterations, buffer.size + 1)

    start = f.concat([carry.start, f.const(0.0)])
    initial = f.gather(start, np.where(earlier < 0, cells, buffer.size).ravel())
    held, pieces = _as_window(recurrence, earlier, initial) or _linked(recurrence, earlier, initial)
    update, *roots = uses.on_slots(held, slots)
    width = pieces[0].start.size
    updates = [
        *(f.slice(update, at, width) for at in range(0, update.size, width)),
        *roots[len(outputs) :],
    ]
    recurrence.waiting[:] = [
        dataclasses.replace(each, update=new)
        for each, new in zip([*pieces, *others], updates, strict=True)
    ]
    f.note(f"a carry of {buffer.size:,} elements is updated in place", carry.update.origin)

    def final() -> Node:
        at = _permuted(uses.moves, np.arange(buffer.size), recurrence.length)
        written = [recurrence.histories[piece.placeholder].outgoing(f) for piece in pieces]
        places = np.arange(cells.size).reshape(len(pieces), -1, width).swapaxes(0, 1).ravel()
        index = np.where(latest[at] < 0, cells.size + at, places[latest[at]])
        return f.gather(f.concat([*written, carry.start]), index)

    return final, roots[: len(outputs)]


# The slots at the start of an iteration, and carries for them that still lack their updates. These
# are made from each slot's `earlier` holder, or -1, and its `initial` value if it has none, or
# zero.
_Slots = tuple[Node, list[Carry]]


def _linked(recurrence: Recurrence, earlier: np.ndarray, initial: Node) -> _Slots:
    f, count = recurrence.f, earlier.shape[1]
    first, nothing = (0, earlier.size) if recurrence.reverse else (count, 0)  # in the history
    slots, row = f.placeholder(count), f.placeholder(count)
    recurrence.rows[row] = initial
    links = np.where(earlier < 0, nothing, first + earlier)
    return f("add", slots, row), [Carry(slots, f.zeros(count), slots, links)]


def _as_window(recurrence: Recurrence, earlier: np.ndarray, initial: Node) -> _Slots | None:
    """Ordinary carries, if each slot is always new or always takes over one from just before."""
    f, count = recurrence.f, earlier.shape[1]
    places = np.arange(earlier.size).reshape(earlier.shape)
    step = -1 if recurrence.reverse else 1
    later = earlier[::step][1:]
    heirs = np.where(later < 0, -1, later - places[::step][:-1, :1])
    new = later[0] < 0
    if (heirs != heirs[0]).any() or ((later < 0) != new).any() or (heirs[0, ~new] < 0).any():
        return None
    start = f.scatter(f.gather(initial, places[::step][0, ~new]), heirs[0, ~new], count)
    width = 1 if count <= _AS_SCALARS else count
    parts = [f.placeholder(width) for _ in range(0, count, width)]
    carries = [Carry(part, f.slice(start, i * width, width), part) for i, part in enumerate(parts)]
    if new.any():
        parts.append(f.placeholder(int(new.sum())))
        recurrence.rows[parts[-1]] = f.gather(initial, places[:, new].ravel())
    return f.gather(f.concat(parts), np.where(new, count - 1 + np.cumsum(new), heirs[0])), carries


class _Uses:
    """How an iteration uses a buffer.

    A version is the buffer after some updates. The iteration ends with the elements `moves` of the
    version `last`, once `fresh` values are written to it. `positions` has the elements that each
    read or write touches, in a row for each iteration. One past the end is an element to be
    dropped.
    """

    def __init__(self, recurrence: Recurrence, carry: Carry, roots: Sequence[Node]) -> None:
        self._recurrence, self._buffer, self._roots = recurrence, carry.placeholder, roots
        self._versions = {self._buffer}
        self.positions: dict[Node, np.ndarray] = {}
        for node in between([self._buffer], [carry.update, *roots]):
            if self._is_version(node):
                self._versions.add(node)
        self._find_moves(carry.update)
        for node in between([self._buffer], [self._last, self._fresh, *roots]):
            if node in self._versions:
                puts = (_put_under(arg, node.size) for arg in node.args)
                self.positions |= {put: self._known(put.args[1]) for put in puts if put}
            elif self._versions.isdisjoint(node.args):
                continue
            elif node.op == "take" and node.args[1] not in self._versions:
                self.positions[node] = self._known(node.args[1])
            elif node.op in VIEWS and 2 * node.size <= self._buffer.size:
                self.positions[node] = self._in_every_iteration(as_gather(node)[1])
            else:
                raise _Refused("an iteration reads all of it")
        if not self._versions.isdisjoint(roots):
            raise _Refused("an iteration gives out all of it")
        self.positions[self._buffer] = self._in_every_iteration(self._overwritten)
        touched = np.hstack([*self.positions.values()])
        if not touched.size:
            raise _Refused
        if 2 * len({column.tobytes() for column in touched.T}) > self._buffer.size:
            raise _Refused("an iteration touches most of it")

    def _is_version(self, node: Node) -> bool:
        def kind(arg: Node) -> str:
            is_put = _put_under(arg, self._buffer.size)
            return "v" if arg in self._versions else "p" if is_put else "s" * (arg.size == 1) or "?"

        forms = {"select": ("ppv", "svv"), "add": ("vp", "pv"), "sub": ("vp",), "detach": ("v",)}
        return "".join(map(kind, node.args)) in forms.get(node.op, ())

    def _find_moves(self, update: Node) -> None:
        f, size = self._recurrence.f, self._buffer.size
        parts = [each for each in sources(update, np.arange(size)) if each[1] in self._versions]
        self._last, self.moves = parts[0][1] if parts else self._buffer, np.full(size + 1, -1)
        for which, version, at in parts:
            if version is self._last:
                self.moves[which] = at
        self.moves[size] = size
        kept = np.zeros(size + 1, bool)
        kept[self.moves[self.moves >= 0]] = True
        _, firsts = np.unique(self.moves, return_index=True)
        fresh = np.setdiff1d(np.arange(size), firsts[self.moves[firsts] >= 0])
        if 2 * len(fresh) > size:
            raise _Refused
        self.moves[fresh] = self._overwritten = np.flatnonzero(~kept)
        self._fresh = f.concat([f.slice(update, int(i), 1) for i in fresh])

    def _in_every_iteration(self, positions: np.ndarray) -> np.ndarray:
        return np.tile(positions, (self._recurrence.length, 1))

    def _known(self, index: Node) -> np.ndarray:
        recurrence = self._recurrence
        if not between([carry.placeholder for carry in recurrence.waiting], [index]):
            (stack,) = recurrence.stack([index])
            if (at := stack.value) is not None and ((at >= 0) & (at <= self._buffer.size)).all():
                return at.astype(np.int64).reshape(recurrence.length, -1)
            if any(node.op == "placeholder" for node in order([stack])):
                raise OuterPositions("the positions depend on a loop around this one")
        raise _Refused("the positions depend on a parameter")

    def on_slots(self, held: Node, slots: np.ndarray) -> list[Node]:
        """The new update and roots. `slots` has the columns of `positions`, as places in `held`."""
        f, rows = self._recurrence.f, self._recurrence.rows
        ends = np.cumsum([each.shape[1] for each in self.positions.values()])
        own = dict(zip(self.positions, np.hsplit(slots, ends[:-1]), strict=True))

        def index(user: Node) -> Node:
            if (own[user] == own[user][0]).all():
                return f.const(own[user][0])
            row = f.placeholder(own[user].shape[1])
            rows[row] = f.const(own[user])
            return row

        def operand(arg: Node) -> Node:
            if put := _put_under(arg, self._buffer.size):
                return f.put(new.get(put.args[0], put.args[0]), index(put), held.size)
            return new.get(arg, arg)

        new = {self._buffer: held}
        for node in between([self._buffer], [self._last, self._fresh, *self._roots])[1:]:
            with f.at(node.origin):
                if node in self._versions:
                    new[node] = f(node.op, *map(operand, node.args))
                elif node in own and node.op != "put":
                    new[node] = f.take(new[node.args[0]], index(node))
                else:
                    new[node] = f.remake(node, [new.get(arg, arg) for arg in node.args])
        update = new[self._last]
        if self._fresh.size:
            at, ones = index(self._buffer), f.const(np.ones(self._fresh.size))
            fresh = f.put(new.get(self._fresh, self._fresh), at, held.size)
            update = f("select", f.put(ones, at, held.size), fresh, update)
        return [update, *(new.get(root, root) for root in self._roots)]


def _put_under(node: Node, size: int) -> Node | None:
    """The `put` that gives these `size` elements, and perhaps one more that is dropped."""
    if node.size != size:
        return None
    if isinstance(node.operation, Slice) and node.operation.start == 0:
        node = node.args[0]
    return node if node.op == "put" else None


def _slots(touched: np.ndarray, nowhere: int) -> tuple[np.ndarray, np.ndarray]:
    """Each iteration's distinct elements, padded with `nowhere`, and each touched one's slot."""
    seen: dict[bytes, int] = {}
    alike = np.array([seen.setdefault(column.tobytes(), len(seen)) for column in touched.T])
    cells = touched[:, np.unique(alike, return_index=True)[1]]
    keys = cells + (nowhere + 1) * np.arange(len(cells))[:, None]
    _, firsts, labels = np.unique(keys.ravel(), return_index=True, return_inverse=True)
    slots = firsts[labels].reshape(cells.shape) % cells.shape[1]
    return np.where(slots == np.arange(cells.shape[1]), cells, nowhere), slots[:, alike]


def _permuted(moves: np.ndarray, positions: np.ndarray, times: np.ndarray | int) -> np.ndarray:
    """`moves` applied so many times: where an element would be if none were ever moved."""
    while np.any(times):
        positions = np.where(times & 1, moves[positions], positions)
        moves, times = moves[moves], times >> 1
    return positions


def _previous_holders(
    cells: np.ndarray, iterations: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each slot the one that held its cell before, and for each cell its last. -1 is none."""
    slots = np.arange(cells.size).reshape(cells.shape)[iterations].ravel()
    slots = slots[cells.ravel()[slots] < size - 1]
    slots = slots[np.argsort(cells.ravel()[slots], kind="stable")]
    held = cells.ravel()[slots]
    earlier, latest = np.full(cells.size, -1), np.full(size, -1)
    earlier[slots[1:]] = np.where(held[1:] == held[:-1], slots[:-1], -1)
    np.maximum.at(latest, held, np.arange(len(slots)))
    return earlier.reshape(cells.shape), np.append(slots, -1)[latest]
