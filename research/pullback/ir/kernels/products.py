"""Matrix products.

A constant matrix is stored in panels: `WIDTH` rows of its first column, the same rows of its
second, and so on, padded with zeros. A product with it from either side then streams it in order.
"""

from collections.abc import Callable

from pullback.ir.kernels.encoding import WIDTH
from pullback.ir.kernels.operands import Operands
from pullback.ir.kernels.values import (
    DOUBLE,
    Pointer,
    Value,
    Variable,
    first_lanes,
    loop,
    when,
    where,
)
from pullback.native.machine_code import processor


def _zeros(like: Value, count: int) -> list[Variable]:
    return [Variable(like.constant(0.0, DOUBLE).splat()) for _ in range(count)]


def _in_fours(count: Value, body: Callable[[Value, int], None]) -> None:
    """Call `body(start, 4)` while four items are left, then `body(start, 1)`."""
    with loop(0, count & -4, 4) as start:
        body(start, 4)
    with loop(count & -4, count) as start:
        body(start, 1)


def matvec(operands: Operands) -> None:
    """out = matrix @ x, for `length` rows."""
    out, x, panels = operands.doubles(0), operands.doubles(1), operands.doubles(2)
    columns = operands.integer(3)

    count = (operands.length + (WIDTH - 1)) >> WIDTH.bit_length() - 1
    with loop(0, count, 4) as first:
        # Four sums take no longer than one, so the last panel stands in for those after it.
        own = [where(first + ahead < count, first + ahead, count - 1) for ahead in range(4)]
        sums, starts = _zeros(columns, 4), [panels + panel * columns * WIDTH for panel in own]
        with loop(0, columns) as column:
            for start, total in zip(starts, sums, strict=True):
                total.add(start.lanes(column * WIDTH) * x[column])
        for panel, total in zip(own, sums, strict=True):
            out[panel * WIDTH] = total.get()


def vecmat(operands: Operands) -> None:
    """out += x @ matrix, for `length` rows."""
    out, x, panels = operands.doubles(0), operands.doubles(1), operands.doubles(2)
    columns, length = operands.integer(3), operands.length
    whole = length & -WIDTH

    def some_columns(column: Value, count: int) -> None:
        sums = _zeros(columns, count)

        def step(row: Value, weights: Value) -> None:
            for ahead, total in enumerate(sums):
                total.add(panels.lanes(row * columns + (column + ahead) * WIDTH) * weights)

        with loop(0, whole, WIDTH) as row:
            step(row, x.lanes(row))
        with when(whole < length):
            step(whole, where(first_lanes(length - whole), x.lanes(whole), 0.0))
        if count == WIDTH:
            out[column] = out.lanes(column) + totals([total.get() for total in sums])
            return
        for ahead, total in enumerate(sums):
            out[column + ahead] = out[column + ahead] + total.get().total()

    with loop(0, columns & -WIDTH, WIDTH) as column:
        some_columns(column, WIDTH)
    _in_fours(columns & WIDTH - 1, lambda i, count: some_columns((columns & -WIDTH) + i, count))


def totals(vectors: list[Value]) -> Value:
    """In lane i, the sum of the lanes of vector i."""
    span = 1
    while len(vectors) > 1:
        low = [lane & ~span | WIDTH * bool(lane & span) for lane in range(WIDTH)]
        high = [lane | span for lane in low]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors, span = [a.shuffle(low, b) + a.shuffle(high, b) for a, b in pairs], 2 * span
    return vectors[0]


def matmul(operands: Operands) -> None:
    """out = a @ b for `length` pairs of row-major matrices, m x k and k x n.

    With the last operand set, `a` is stored by columns. A tile of the result stays in registers.
    """
    m, k, n, by_columns = (operands.integer(position) for position in range(3, 7))
    down, across = where(by_columns > 0, 1, k), where(by_columns > 0, m, 1)
    wide = "+avx512f" in processor()[1]  # 32 registers of 8 doubles, not 16 of 4 at best

    def tile(out: Pointer, a: Pointer, b: Pointer, rows: int, vectors: int, left: Value) -> None:
        sums = [_zeros(m, vectors) for _ in range(rows)]
        with loop(0, k) as inner:
            rights = [b.lanes(inner * n + j * WIDTH) for j in range(vectors)]
            for i, row in enumerate(sums):
                factor = (a + down * i)[inner * across].splat()
                for total, lanes in zip(row, rights, strict=True):
                    total.add(lanes * factor)
        for i, row in enumerate(sums):
            for j, total in enumerate(row[:-1]):
                out[n * i + j * WIDTH] = total.get()
        last, ends = out + (vectors - 1) * WIDTH, [row[-1].get() for row in sums]
        with when(left >= vectors * WIDTH):
            for i, lanes in enumerate(ends):
                last[n * i] = lanes
        with when(left < vectors * WIDTH):
            for i, lanes in enumerate(ends):
                last.store_first(n * i, lanes, left - (vectors - 1) * WIDTH)

    def band(pair: Value, row: Value, rows: int) -> None:
        out = operands.doubles(0) + (pair * m + row) * n
        a = operands.doubles(1) + (pair * m * k + row * down)
        b = operands.doubles(2) + pair * k * n
        paired = (n + (WIDTH - 1)) & -2 * WIDTH if wide else 0
        if isinstance(paired, Value):
            with loop(0, paired, 2 * WIDTH) as column:
                tile(out + column, a, b + column, rows, 2, n - column)
        with loop(paired, n, WIDTH) as column:
            tile(out + column, a, b + column, rows, 1, n - column)

    with loop(0, operands.length) as pair:
        done = Variable(m.constant(0))
        for rows in 6, 4, 1:
            with loop(done.get(), m - (rows - 1), rows) as row:
                band(pair, row, rows)
                done.add(rows)
