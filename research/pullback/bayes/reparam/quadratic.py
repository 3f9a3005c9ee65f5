"""Weighted squares of affine functions, collected as -u' Q u / 2 + b' u."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pullback.bayes.reparam.affine import (
    MAX_ENTRIES,
    NO_VARIABLE,
    Entries,
    Symbols,
    TooCostly,
    check_size,
    distinct,
    stacked,
)
from pullback.ir.graph import Node

_MAX_PRODUCTS = 32 * MAX_ENTRIES


class Quadratic(NamedTuple):
    """`precision` is Q's upper triangle, with `variable` as the column. `shift` is b."""

    size: int
    precision: Entries
    shift: Entries


def collect(symbols: Symbols, size: int, squares: Sequence[tuple[Entries, Node]]) -> Quadratic:
    """Of the sum of -precision * residual² / 2 over the rows of each (residual, precision)."""
    lefts, rights, rows = [], [], 0
    for residual, precision in squares:
        left = residual.take(residual.variable != NO_VARIABLE)
        lefts.append(symbols.times(left, precision, left.row)._replace(row=left.row + rows))
        rights.append(residual._replace(row=residual.row + rows))
        rows += int(residual.row.max(initial=-1)) + 1
    left, right = stacked(lefts), stacked(rights)
    if (
        np.bincount(left.row, minlength=rows) @ np.bincount(right.row, minlength=rows)
        > _MAX_PRODUCTS
    ):
        raise TooCostly
    row, first, a = distinct(left.variable, left.symbol)
    column, second, b = distinct(right.variable, right.symbol)
    by_row = np.bincount(right.row, minlength=rows)
    check_size(np.minimum(np.bincount(a, by_row[left.row]), len(column)).sum())
    gram = (
        sparse.csr_array((left.weight, (a, left.row)), (len(row), rows))
        @ sparse.csr_array((right.weight, (right.row, b)), (rows, len(column)))
    ).tocoo()
    kept = (row[gram.row] <= column[gram.col]) | (column[gram.col] == NO_VARIABLE)
    a, b = gram.row[kept], gram.col[kept]
    linear = column[b] == NO_VARIABLE

    def entries(which: np.ndarray, sign: float) -> Entries:
        symbol = symbols.product(first[a[which]], second[b[which]])
        return Entries(row[a[which]], column[b[which]], symbol, sign * gram.data[kept][which])

    return Quadratic(size, entries(~linear, 1.0), entries(linear, -1.0))
