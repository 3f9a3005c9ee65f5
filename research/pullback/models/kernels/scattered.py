"""Matrix products whose operands lie scattered in memory, as a convolution's patches do.

A scattered matrix is three arguments: an array, and int32 tables of rows and of columns. Its entry
(r, c) is the vector of 16 numbers that starts at rows[r] + columns[c]. The caller checks bounds.

Each handler keeps six sums, which hide the latency of a multiply-add and fit in AVX2's registers.
"""

from typing import Any

from pullback.native.call_frame import argument, dimensions, only_asks_version, result, table
from pullback.native.vector import LANES, at, load, splat, store

MIXED_ROWS = 6
LEFT_ROWS, RIGHT_ROWS = 3, 2


def mix(frame: Any) -> int:
    """y += wᵀ x in place, for scattered y and x and a dense w. Entries of y may overlap.

    The rows of y are a multiple of `MIXED_ROWS`.
    """
    if only_asks_version(frame):
        return 0
    y_all, y_rows, y_columns = result(frame, 0), table(frame, 1), table(frame, 2)
    x_all, x_rows, x_columns = argument(frame, 3), table(frame, 4), table(frame, 5)
    w_all, depth, rows = argument(frame, 6), dimensions(frame, 6)[0], dimensions(frame, 6)[1]
    for c in range(dimensions(frame, 2)[0]):
        y, x = at(y_all, y_columns[c]), at(x_all, x_columns[c])
        for r in range(0, rows, MIXED_ROWS):
            s0 = s1 = s2 = s3 = s4 = s5 = splat(x, 0)
            for d in range(depth):
                v, w = load(x, x_rows[d]), at(w_all, d * rows + r)
                s0, s1 = s0 + v * splat(x, w[0]), s1 + v * splat(x, w[1])
                s2, s3 = s2 + v * splat(x, w[2]), s3 + v * splat(x, w[3])
                s4, s5 = s4 + v * splat(x, w[4]), s5 + v * splat(x, w[5])
            for i, total in enumerate((s0, s1, s2, s3, s4, s5)):
                store(y, y_rows[r + i], load(y, y_rows[r + i]) + total)
    return 0


def pair(frame: Any) -> int:
    """a bᵀ in each lane, for scattered a and b, as a dense (rows of a, rows of b, 16).

    The rows of a are a multiple of `LEFT_ROWS`, and those of b of `RIGHT_ROWS`.
    """
    if only_asks_version(frame):
        return 0
    a, a_rows, a_columns = argument(frame, 0), table(frame, 1), table(frame, 2)
    b, b_rows, b_columns = argument(frame, 3), table(frame, 4), table(frame, 5)
    height, columns = dimensions(frame, 1)[0], dimensions(frame, 2)[0]
    sums, width = result(frame, 0), dimensions(frame, 4)[0]
    for j in range(0, width, RIGHT_ROWS):
        b0, b1 = at(b, b_rows[j]), at(b, b_rows[j + 1])
        for i in range(0, height, LEFT_ROWS):
            a0, a1, a2 = at(a, a_rows[i]), at(a, a_rows[i + 1]), at(a, a_rows[i + 2])
            s0 = s1 = s2 = s3 = s4 = s5 = splat(a, 0)
            for c in range(columns):
                left, right = a_columns[c], b_columns[c]
                u0, u1, u2 = load(a0, left), load(a1, left), load(a2, left)
                v0, v1 = load(b0, right), load(b1, right)
                s0, s2, s4 = s0 + u0 * v0, s2 + u1 * v0, s4 + u2 * v0
                s1, s3, s5 = s1 + u0 * v1, s3 + u1 * v1, s5 + u2 * v1
            for k, total in enumerate((s0, s1, s2, s3, s4, s5)):
                store(sums, ((i + k // RIGHT_ROWS) * width + j + k % RIGHT_ROWS) * LANES, total)
    return 0
