"""Weighted products of affine functions, collected as -u' Q u / 2 + b' u."""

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


class Product(NamedTuple):
    """The sum over rows of -precision * left * right / 2. In a square, `left` is `right`."""

    left: Entries
    right: Entries
    precision: Node

    def widths(self) -> np.ndarray:
        """For each row of a square, how many variables it joins."""
        if self.left is not self.right:
            return np.zeros(0, int)
        own = self.left.of_variables()
        return np.bincount(distinct(own.row, own.variable)[0])


def collect(symbols: Symbols, size: int, products: Sequence[Product]) -> Quadratic:
    """Of the sum of the products."""
    lefts, rights, rows = [], [], 0
    for one, other, precision in products:
        sides = [(one, one)] if one is other else [(one, other), (other, one)]
        for left, right in sides:
            left = symbols.times(own := left.of_variables(), precision, own.row)
            lefts.append(left._replace(row=left.row + rows, weight=left.weight / len(sides)))
            rights.append(right._replace(row=right.row + rows))
            rows += int(max(left.row.max(initial=-1), right.row.max(initial=-1))) + 1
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
