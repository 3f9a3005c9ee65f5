"""Sorting, and scatters by an extreme or a product."""

import numba
import numpy as np

from pullback.ir.kernels.sequential import Doubles, _kernel

_COUNTED = 96  # up to this width, comparing all pairs in vectors beats merging


@_kernel
def argsort(length: int, out: Doubles, source: Doubles, width: int) -> None:
    """Stable, with NaN last. A row of the result is room for the two halves of a merge sort."""
    all_keys, all_rows = numba.carray(source, length), numba.carray(out, length)
    for first in range(0, length, width):
        keys, row = all_keys[first : first + width], all_rows[first : first + width]
        numbers = 0
        for i in range(width):
            numbers += keys[i] == keys[i]
        if width <= _COUNTED and numbers == width:
            for i in range(width):
                rank, key = 0, keys[i]
                for j in range(width):
                    rank += (keys[j] < key) | ((keys[j] == key) & (j < i))
                row[rank] = i
            continue
        cells = row.view(np.int32)
        old, new, run = 0, width, 1
        while run < width:  # so that the last pass ends in the first half
            old, new, run = new, old, 2 * run
        front, back = 0, numbers
        for i in range(width):
            if keys[i] == keys[i]:
                cells[old + front] = i
                front += 1
            else:
                cells[back] = cells[width + back] = i
                back += 1
        run = 1
        while run < width:
            for start in range(0, numbers, 2 * run):
                middle, end = min(start + run, numbers), min(start + 2 * run, numbers)
                i, j = start, middle
                while i < middle and j < end:
                    left, right = cells[old + i], cells[old + j]
                    takes_right = keys[np.uint32(right)] < keys[np.uint32(left)]
                    cells[new + i + j - middle] = right if takes_right else left
                    i, j = i + 1 - takes_right, j + takes_right
                for rest in range(i, middle):
                    cells[new + rest + j - middle] = cells[old + rest]
                for rest in range(j, end):
                    cells[new + rest] = cells[old + rest]
            old, new, run = new, old, 2 * run
        for i in range(width - 1, -1, -1):
            row[i] = cells[i]


@_kernel
def put_extreme(
    length: int, out: Doubles, source: Doubles, index: Doubles, size: int, sign: int
) -> None:
    """The largest of each target's elements, the least if `sign` is -1, or NaN if it has one."""
    for i in range(size):
        out[i] = -sign * np.inf
    for i in range(length):
        if 0 <= index[i] < size:
            old, x = out[int(index[i])], source[i]
            out[int(index[i])] = x if (x * sign > old * sign) | (x != x) else old


@_kernel
def put_product(length: int, out: Doubles, source: Doubles, index: Doubles, size: int) -> None:
    for i in range(size):
        out[i] = 1.0
    for i in range(length):
        if 0 <= index[i] < size:
            out[int(index[i])] *= source[i]
