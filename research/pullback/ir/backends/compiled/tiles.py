"""Products with a matrix of data, inside a fused loop, so that the matrix is read once.

The loop goes a tile of rows at a time: the product from the right, then the elementwise work, then
the product from the left while the tile is still in the nearest cache that holds it.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from pullback.ir.backends.compiled.cells import Cells
from pullback.ir.codegen.instructions import Instruction
from pullback.ir.kernels.encoding import WIDTH
from pullback.ir.kernels.values import (
    DOUBLE,
    INDEX,
    WORD,
    Pointer,
    Value,
    Variable,
    call,
    first_lanes,
    loop,
    on_stack,
    where,
)

_TILE = 4 * WIDTH
_PANELS = range(0, _TILE, WIDTH)
_LEAST_ROWS = 2 * _TILE
_CACHED_CELLS = 2**16  # a larger matrix is taken to come from beyond the L2 cache
_FETCHED_COLUMNS = 256  # wider tiles, fetched ahead, would push the one at work out of the cache
_STACK_CELLS = 2**13  # that the fused loops of one function share
_stacks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def is_product(instruction: Instruction) -> bool:
    return instruction.kernel in ("matvec", "vecmat")


def fit(body: Sequence[Instruction]) -> bool:
    """Whether the products among these instructions can share a loop."""
    products = [*filter(is_product, body)]
    long = all(each.length >= _LEAST_ROWS for each in products)
    return long and sum(map(_stack_cells, products)) <= _STACK_CELLS


def _columns(product: Instruction) -> int:
    columns = product.operands[3]
    assert isinstance(columns, int)
    return columns


def _stack_cells(product: Instruction) -> int:
    """For its rows of one tile, and a `vecmat`'s vector of sums for each column."""
    return _TILE + WIDTH * _columns(product) * (product.kernel == "vecmat")


class Tiles:
    """The rows of one fused loop, and its products."""

    def __init__(self, cells: Cells, body: Sequence[Instruction]) -> None:
        self._cells, self._length = cells, cells.zero.constant(body[0].length, WORD)
        self._zeros, self._start = cells.zero.splat(), self._length
        self._buffers: dict[Instruction, Pointer] = {}
        used = 0
        for product in filter(is_product, body):
            self._buffers[product] = _stack(cells.zero) + used
            used += _stack_cells(product)

    @contextmanager
    def offsets(self) -> Iterator[Value]:
        """The loop, which gives the first row of each vector."""
        length, buffers = self._length, self._buffers
        if not buffers:
            with loop(0, length, WIDTH) as offset:
                yield offset
            return
        vecmats = [each for each in buffers if each.kernel == "vecmat"]
        for each in vecmats:
            with loop(_TILE, length.constant(_stack_cells(each)), WIDTH) as cell:
                buffers[each][cell] = self._zeros
        with loop(0, length, _TILE) as self._start:
            for each, buffer in buffers.items():
                rows = [self._zeros] * len(_PANELS) if each in vecmats else self._matvec(each)
                for row, lanes in zip(_PANELS, rows, strict=True):
                    buffer[row] = lanes
            end = self._start + _TILE
            with loop(self._start, where(end < length, end, length), WIDTH) as offset:
                yield offset
            for each in vecmats:
                self._vecmat(each)
        for each in vecmats:
            out = self._cells.address(each.result)
            with loop(0, length.constant(_columns(each))) as column:
                out[column] += buffers[each].lanes(column * WIDTH + _TILE).total()

    def result(self, matvec: Instruction, offset: Value) -> Value:
        return self._buffers[matvec].lanes(offset - self._start)

    def add(self, vecmat: Instruction, offset: Value, weights: Value) -> None:
        if vecmat.length % WIDTH:
            weights = where(first_lanes(self._length - offset), weights, 0.0)
        self._buffers[vecmat][offset - self._start] = weights

    def _matvec(self, product: Instruction) -> list[Value]:
        x, sums = self._cells.address(product.places[1]), [Variable(self._zeros) for _ in _PANELS]
        with self._over_columns(product) as (column, panels):
            factor = x[column].splat()
            for total, lanes in zip(sums, panels, strict=True):
                total.add(lanes * factor)
        return [total.get() for total in sums]

    def _vecmat(self, product: Instruction) -> None:
        buffer = self._buffers[product]
        weights = [buffer.lanes(row) for row in _PANELS]
        with self._over_columns(product) as (column, panels):
            at, terms = column * WIDTH + _TILE, zip(panels, weights, strict=True)
            buffer[at] = sum((lanes * weight for lanes, weight in terms), buffer.lanes(at))

    @contextmanager
    def _over_columns(self, product: Instruction) -> Iterator[tuple[Value, list[Value]]]:
        """Each column of the tile. A matrix's products share the fetching of a later tile."""
        table, columns, start = product.places[2], _columns(product), self._start
        matrix, last = self._cells.address(table), product.length - 1 & -WIDTH
        # The last panel stands in for those after it, whose weights are zero.
        panels = [matrix + where(start + i < last, start + i, last) * columns for i in _PANELS]
        readers = [each for each in self._buffers if each.places[2] == table]
        share = _PANELS[readers.index(product) :: len(readers)]
        later = matrix + (start + 3 * _TILE) * columns
        fetches = table.slot.cells > _CACHED_CELLS and columns <= _FETCHED_COLUMNS
        with loop(0, start.constant(columns)) as column:
            yield column, [panel.lanes(column * WIDTH) for panel in panels]
            for line in share if fetches else ():
                _prefetch(later + (column * _TILE + line))


def _stack(like: Value) -> Pointer:
    function = like.builder.function
    if function not in _stacks:
        space = on_stack(like, ir.ArrayType(DOUBLE, _STACK_CELLS)).raw
        space.align = 8 * WIDTH
        _stacks[function] = weakref.ref(space)
    return Pointer(like.new(_stacks[function]()))


def _prefetch(place: Pointer) -> None:
    """Into the L2 cache. An address past the end does no harm."""
    hints = (place.address.new(INDEX(number)) for number in (0, 2, 1))
    call("llvm.prefetch.p0", ir.VoidType(), place.address, *hints)
