"""Give each slot its first cell, in the arena or in the pool of constants."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from pullback.ir.codegen.instructions import Body, Instruction, Place, Slot, walk
from pullback.ir.kernels.encoding import WIDTH


def aligned_zeros(cells: int) -> np.ndarray:
    """Cells that start on a cache line, with a vector to spare for kernels that read on."""
    spare = np.zeros(cells + 2 * WIDTH)
    return spare[-spare.ctypes.data % (8 * WIDTH) // 8 :][: cells + WIDTH]


class _Space:
    """Vectors start on a cache line. Scalars are packed into lines of their own."""

    def __init__(self) -> None:
        self.cells = 0
        self._next_scalar = 0

    def take(self, cells: int) -> int:
        if cells > 1:
            start, self.cells = self.cells, self.cells + cells + -cells % WIDTH
            return start
        if self._next_scalar % WIDTH == 0:
            self._next_scalar = self.take(WIDTH)
        self._next_scalar += 1
        return self._next_scalar - 1


def pool(body: Body, kept: Sequence[Slot]) -> tuple[dict[Slot, int], np.ndarray]:
    slots = [*kept, *(place.slot for each, _ in walk(body) for place in each.places)]
    space = _Space()
    starts = {
        slot: space.take(slot.cells) for slot in dict.fromkeys(slots) if slot.data is not None
    }
    cells = aligned_zeros(space.cells)
    for slot, start in starts.items():
        assert slot.data is not None
        cells[start : start + slot.cells].view(slot.data.dtype)[:] = slot.data.reshape(-1)
    return starts, cells


def arena(body: Body, kept: Sequence[Slot], reuse: bool) -> tuple[dict[Slot, int], int]:
    """With `reuse`, a slot takes over one of its size that was last read a moment ago."""
    space = _Space()
    starts = {slot: space.take(slot.cells) for slot in dict.fromkeys(kept) if slot.data is None}
    born, dying = defaultdict(list), defaultdict(list)
    for slot, (first, last) in _lifetimes(body).items():
        if slot not in starts:
            born[first].append(slot)
            dying[last].append(slot)
    free: dict[int, list[int]] = defaultdict(list)
    for time in sorted({*born, *dying}):
        for slot in born.get(time, ()):
            starts[slot] = free[slot.cells].pop() if free[slot.cells] else space.take(slot.cells)
        for slot in dying.get(time, ()) if reuse else ():
            free[slot.cells].append(starts[slot])
    return starts, space.cells


def _lifetimes(body: Body) -> dict[Slot, tuple[int, int]]:
    """A slot that carries anything between the iterations of a loop lives through the loop."""
    spans: dict[Slot, tuple[int, int]] = {}
    clock = itertools.count()

    def visit(items: Body) -> Iterator[Place]:
        for item in items:
            start = next(clock)
            if isinstance(item, Instruction):
                used, lasting, end = item.places, item.places, start
            else:
                used, end = [*visit(item.body), *filter(None, [item.condition])], next(clock)
                lasting = [p for p in used if p.step or spans[p.slot][0] < start]
            for place in lasting:
                spans[place.slot] = min(spans.get(place.slot, (start,))[0], start), end
            yield from used

    return {place.slot: spans[place.slot] for place in [*visit(body)] if place.slot.data is None}
