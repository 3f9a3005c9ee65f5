"""Holds kernels to the cells that `kernels/encoding.py` allows them. `pytest --poison` uses it.

Every slot is set apart, and all memory that holds no number is poison. A stray write changes some
poison, and a stray read that reaches a result makes that depend on the poison.
"""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from pullback.ir.backends.compiled import plan
from pullback.ir.backends.compiled.cells import Cells
from pullback.ir.backends.compiled.executable import Compiled
from pullback.ir.backends.compiled.shards import Sharded
from pullback.ir.backends.interpreter import Interpreter
from pullback.ir.codegen import layout
from pullback.ir.codegen.instructions import regions, walk
from pullback.ir.codegen.table import PATTERNS, SCALAR
from pullback.ir.kernels.encoding import WIDTH

GAP = 5 * WIDTH  # wider than a tile

WHOLE_VECTORS = {"fill", "gather", "matvec"} | {
    name for name, pattern in PATTERNS.items() if not pattern.sums and not name.endswith(SCALAR)
}

# No two cells are alike, so a copy of poison shows. Any arithmetic changes a signalling NaN.
POISONS = {
    "signalling NaN": lambda cells: (0x7FF0_0000_0000_0001 + cells).view(np.float64),
    "huge": lambda cells: 1e300 * np.cos(cells),
    "slow to converge": lambda cells: 35 + np.cos(cells),
    "a valid index": lambda cells: 0.5 + 0.1 * np.cos(cells),
}


def rounded(size):
    return size + -size % WIDTH


def strides(body):
    """The cells of one copy, for each slot that has a copy for each shard."""
    sharded = (region for region in regions(body) if isinstance(region, Sharded))
    return {slot: stride for region in sharded for slot, stride in region.private.items()}


def check_padding(body):
    """What a kernel writes past its result must be padding: not a later row, block or part."""
    private = strides(body)
    for each, _ in walk(body):
        if each.kernel in WHOLE_VECTORS and each.length % WIDTH:
            place, cells = each.result, private.get(each.result.slot, each.result.slot.cells)
            last = place.cell + each.length == cells - place.slot.padding and not place.step
            assert last and place.cell + rounded(each.length) <= cells, (
                f"{each.kernel}[{each.length}] would write into cells that are not padding"
            )


def _writable(program, body, starts, cells):
    private, writable = strides(body), np.zeros(cells, bool)
    ends = {slot: private.get(slot, slot.cells) - slot.padding for slot in starts}
    ends[program.input.slot] = rounded(program.input_size)
    for each, _ in walk(body):
        if each.kernel in WHOLE_VECTORS and (slot := each.result.slot) in starts:
            ends[slot] = max(ends[slot], each.result.cell + rounded(each.length))
    for slot, start in starts.items():
        if slot.data is None:
            for copy in range(start, start + slot.cells, private.get(slot, slot.cells)):
                writable[copy : copy + ends[slot]] = True
    return writable


def _apart(slots):
    starts, cells = {}, GAP
    for slot in slots:
        starts[slot] = cells
        cells += rounded(slot.cells) + GAP
    return starts, cells


class Memory:
    """The arenas and pools of constants that were made under `poisoned`."""

    def __init__(self):
        self._watched = []  # cells, which of them are poisoned, and which may be written
        self._before = []

    def watch(self, cells, poisoned, writable):
        self._watched.append((cells, poisoned, writable))
        self._poison("signalling NaN", *self._watched[-1])

    def poison(self, kind):
        self._before = []
        for watched in self._watched:
            self._poison(kind, *watched)

    def _poison(self, kind, cells, poisoned, writable):
        cells[poisoned] = POISONS[kind](np.flatnonzero(poisoned))
        self._before.append(cells.view(np.int64)[~writable])

    def check(self):
        for (cells, _, writable), before in zip(self._watched, self._before, strict=True):
            changed = np.flatnonzero(~writable)[cells.view(np.int64)[~writable] != before]
            assert not len(changed), f"a stray write, to cells {changed}"


@contextmanager
def poisoned():
    """For programs and executables that are made inside it. It checks the poison on leaving."""
    memory, bodies = Memory(), {}
    arena, pool, with_shards = layout.arena, layout.pool, plan.with_shards
    interpreter, compiled = Interpreter.__init__, Compiled.__init__

    def spread_pool(body, kept):
        packed, constants = pool(body, kept)
        starts, size = _apart(packed)
        cells = layout.aligned_zeros(size)
        gaps = np.ones(len(cells), bool)
        for slot, start in starts.items():
            cells[start:][: slot.cells] = constants[packed[slot] :][: slot.cells]
            gaps[start:][: slot.cells] = False
        memory.watch(cells, gaps, np.zeros(len(cells), bool))
        return starts, cells

    def sharded(body):
        bodies[id(body)] = with_shards(body)
        return bodies[id(body)]

    def watch_arena(cells, *where):
        memory.watch(cells, np.ones(len(cells), bool), _writable(*where, len(cells)))

    def start_interpreter(self, program, body=None, arena=None):
        interpreter(self, program, body, arena)
        if arena is None:
            watch_arena(self._arena, program, program.body, program.starts)

    def start_compiled(self, code, *args):
        compiled(self, code, *args)
        if body := bodies.get(id(code.program.body)):
            watch_arena(self._arena, code.program, body, code.starts)

    with (
        mock.patch.object(
            layout, "arena", lambda body, kept, _: _apart(arena(body, kept, False)[0])
        ),
        mock.patch.object(layout, "pool", spread_pool),
        mock.patch.object(plan, "with_shards", sharded),
        mock.patch.object(Interpreter, "__init__", start_interpreter),
        mock.patch.object(Compiled, "__init__", start_compiled),
    ):
        yield memory
    memory.check()


@contextmanager
def without_registers():
    """Compiled code stores every result and loads every operand, so that the poison sees it."""
    with (
        mock.patch.object(plan, "_in_memory", lambda body, users: users),
        mock.patch.object(Cells, "hold"),
    ):
        yield
