"""Matrix products with a panel: a dense matrix of 64 columns, which is read from the L1 cache.

The other matrices are a pointer and a pitch, the elements from one row to the next.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from pullback.native.vector import (
    LANES,
    at,
    broadcast,
    internal,
    intrinsic,
    load,
    store,
    vector_pointer,
)

PANEL = 64


def _tile(rows: int) -> Any:
    """`multiply` for this many rows, with every sum in a register.

    AVX-512 has room for the panel's whole width. Other processors take 16 columns at a time.
    """

    @intrinsic
    def tile(
        _: Any, c: Any, pitch: Any, a: Any, down: Any, across: Any, b: Any, depth: Any, add: Any
    ) -> Any:
        def emit(context: Any, builder: Any, __: Any, arguments: Any) -> None:
            wide = "+avx512f" in context.codegen().magic_tuple()[2]
            width = PANEL if wide else LANES
            for first in range(0, PANEL, width):
                _emit_tile(builder, rows, range(first, first + width, LANES), *arguments)

        whole = types.intp
        return types.void(c, whole, c, whole, whole, c, whole, types.boolean), emit

    return tile


def _emit_tile(builder: Any, rows: int, columns: range, *arguments: Any) -> None:
    c, pitch, a, down, across, b, depth, add = arguments
    number, zero = pitch.type, ir.VectorType(c.type.pointee, LANES)(None)

    def vector(matrix: Any, row_start: Any, column: int) -> Any:
        first = builder.gep(matrix, [builder.add(row_start, number(column))])
        return vector_pointer(builder, first, LANES)

    places = [(i, j) for i in range(rows) for j in columns]
    targets = {(i, j): vector(c, builder.mul(pitch, number(i)), j) for i, j in places}
    sums = {place: cgutils.alloca_once_value(builder, zero) for place in places}
    with cgutils.for_range(builder, depth) as loop:
        start = builder.mul(loop.index, number(PANEL))
        row = {j: builder.load(vector(b, start, j), align=1) for j in columns}
        column = builder.gep(a, [builder.mul(loop.index, across)])
        for i in range(rows):
            entry = builder.load(builder.gep(column, [builder.mul(down, number(i))]))
            factor = broadcast(builder, entry, LANES)
            for j in columns:
                term = builder.fmul(factor, row[j], flags=["contract"])
                total = builder.fadd(builder.load(sums[i, j]), term, flags=["contract"])
                builder.store(total, sums[i, j])
    with builder.if_then(add):
        for place in places:
            before = builder.load(targets[place], align=1)
            builder.store(builder.fadd(builder.load(sums[place]), before), sums[place])
    for place in places:
        builder.store(builder.load(sums[place]), targets[place], align=1)


_six, _four, _one = _tile(6), _tile(4), _tile(1)


@internal
def multiply(c: Any, pitch: int, a: Any, pitches: Any, b: Any, shape: Any, add: bool) -> None:
    """Set 64 columns of c to a @ b, or add that. `a` has this `shape` and a pitch for each axis."""
    (rows, depth), (down, across), i = shape, pitches, 0
    while i < rows:
        left, sums, factors = rows - i, at(c, i * pitch), at(a, i * down)
        if left >= 6 and left != 8:
            _six(sums, pitch, factors, down, across, b, depth, add)
            i += 6
        elif left >= 4:
            _four(sums, pitch, factors, down, across, b, depth, add)
            i += 4
        else:
            _one(sums, pitch, factors, down, across, b, depth, add)
            i += 1


@internal
def pack(panel: Any, source: Any, pitch: int, rows: int) -> None:
    for i in range(rows):
        for j in range(0, PANEL, LANES):
            store(panel, i * PANEL + j, load(source, i * pitch + j))


@internal
def share(count: int, index: int, parts: int) -> tuple[int, int]:
    """The start and the end of one of nearly equal parts."""
    return count * index // parts, count * (index + 1) // parts
