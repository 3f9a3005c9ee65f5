"""Matrix products.

A constant matrix is stored in panels: `WIDTH` rows of its first column, the same rows of its
second, and so on, padded with zeros. A product with it from either side then streams it in order.
"""

from collections.abc import Callable

from pullback.ir.kernels.encoding import WIDTH
from pullback.ir.kernels.operands import Operands
from pullback.ir.kernels.values import DOUBLE, Value, Variable, first_lanes, loop, when, where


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

    def rows(panel: Value, count: int) -> None:
        sums = _zeros(columns, count)
        with loop(0, columns) as column:
            weight = x[column]
            for ahead, total in enumerate(sums):
                total.add(panels.lanes(((panel + ahead) * columns + column) * WIDTH) * weight)
        for ahead, total in enumerate(sums):
            out[(panel + ahead) * WIDTH] = total.get()

    _in_fours((operands.length + (WIDTH - 1)) >> WIDTH.bit_length() - 1, rows)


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
    """out = a @ b for `length` pairs of row-major matrices, m x k and k x n."""
    m, k, n = operands.integer(3), operands.integer(4), operands.integer(5)
    with loop(0, operands.length) as pair, loop(0, n, WIDTH) as column:
        out = operands.doubles(0) + (pair * m * n + column)
        a = operands.doubles(1) + pair * m * k
        b = operands.doubles(2) + (pair * k * n + column)

        def rows(row: Value, count: int) -> None:
            sums = _zeros(m, count)
            with loop(0, k) as inner:
                lanes = b.lanes(inner * n)
                for ahead, total in enumerate(sums):
                    total.add(lanes * a[(row + ahead) * k + inner])
            for ahead, total in enumerate(sums):
                out.store_first((row + ahead) * n, total.get(), n - column)

        _in_fours(m, rows)
