"""The normal distribution that a quadratic defines, as graph: a sparse L D L' and its solves."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pullback.bayes.reparam.affine import NO_VARIABLE, Symbols, TooCostly, join
from pullback.bayes.reparam.ordering import Ordering, dense_cost, find_ordering
from pullback.bayes.reparam.quadratic import Product, Quadratic
from pullback.ir.graph import Node
from pullback.ir.operations.products import Matmul
from pullback.ir.operations.triangular import Cholesky, Solve

_ENTRY, _SYMBOL = 0.3, 3.0  # rough nanoseconds in a gradient: an entry of Q or b, and a product
_ANY = 5000.0  # under which a dense matrix's price is no guide to that of its rounds


class _Eliminated(NamedTuple):
    """A round. Its `pivots` count from its first variable, and `others` from after its last."""

    pivots: np.ndarray
    others: np.ndarray
    diagonal: Node
    multipliers: Node
    mean: Node  # if all later variables are zero


def require_narrow(products: Sequence[Product], budget: float) -> None:
    """A row that joins many variables makes them dense. That shows before anything is built."""
    if dense_cost(max(each.widths().max(initial=0) for each in products)) > 2 * budget + _ANY:
        raise TooCostly


def plan(quadratic: Quadratic, budget: float) -> Ordering:
    """Raises `TooCostly` if a gradient would take over `budget` nanoseconds more."""
    size, precision, shift = quadratic
    symbols = np.append(precision.symbol, shift.symbol)
    assembly = _ENTRY * len(symbols) + _SYMBOL * len(np.unique(symbols))
    found = find_ordering(size, precision.row, precision.variable, budget - assembly)
    return found._replace(cost=found.cost + assembly)


class Conditional:
    """With precision Q and mean Q^-1 b. `slope` is a further part of b.

    `log_scales` add up to -log(det(Q)) / 2, and `rises` to b' Q^-1 b. Standard coordinates
    are in the order of elimination.
    """

    def __init__(
        self, symbols: Symbols, quadratic: Quadratic, ordering: Ordering, slope: Node | None = None
    ) -> None:
        self._f = f = symbols.f
        self._rank, self._dense = rank, dense = ordering.rank, ordering.dense
        size, precision, shift = quadratic
        places = _Places(ordering)
        rows = places(rank[precision.row], rank[precision.variable])
        none = np.full(len(rows), NO_VARIABLE)
        matrix = symbols.total(precision._replace(row=rows, variable=none), places.size)
        vector = symbols.total(shift._replace(row=rank[shift.row]), size)
        if slope is not None:
            vector = f("add", vector, f.gather(slope, np.argsort(rank)))

        self._rounds, self.log_scales, self.rises, first = [], [], [], 0
        for count, pivots, others in ordering.rounds:
            diagonal, column, matrix = self._split(matrix, [count, len(pivots)])
            own, vector = self._split(vector, [count])
            inverse = f("div", 1.0, diagonal)
            pivots, first = pivots - first, first + count
            multipliers = column
            if len(pivots):
                multipliers = f("mul", column, f.gather(inverse, pivots))
                a, b = join(pivots, pivots)
                a, b = a[a <= b], b[a <= b]
                targets = places(others[a], others[b]) - (places.size - matrix.size)
                runs = np.argsort(targets, kind="stable")
                updates = f("mul", f.gather(multipliers, a[runs]), f.gather(column, b[runs]))
                matrix = f("sub", matrix, f.scatter(updates, targets[runs], matrix.size))
                moved = f("mul", multipliers, f.gather(own, pivots))
                vector = f("sub", vector, f.scatter(moved, others - first, vector.size))
            mean = f("mul", own, inverse)
            self._rounds.append(_Eliminated(pivots, others - first, diagonal, multipliers, mean))
            self.rises.append(f("mul", mean, own))
            self.log_scales.append(f("mul", f("log", diagonal), -0.5))
        if dense:
            i, j = np.indices((dense, dense)).reshape(2, -1) + first
            square = f.gather(matrix, places(i, j) - (places.size - matrix.size))
            self._lower = f.apply(Cholesky(dense), square)
            self._whitened = f.apply(Solve(dense, 1, False), self._lower, vector)
            pivot = f.gather(self._lower, np.arange(dense) * (dense + 1))
            self.rises.append(f("square", self._whitened))
            self.log_scales.append(f("neg", f("log", pivot)))

    def value(self, standard: Node | None = None) -> Node:
        """The variables at these standard coordinates, or else their mean."""
        f, later = self._f, self._f.const([])
        noise = self._by_round(standard) if standard else []
        if self._dense:
            whitened = f("add", self._whitened, noise[-1]) if noise else self._whitened
            later = f.apply(Solve(self._dense, 1, True), self._lower, whitened)
        for number, each in reversed(list(enumerate(self._rounds))):
            own = self._mean_given(each, later)
            if noise:
                own = f("add", own, f("div", noise[number], f("sqrt", each.diagonal)))
            later = f.concat([own, later])
        return f.gather(later, self._rank)

    def standard(self, value: Node) -> Node:
        """The inverse of `value`."""
        f, parts = self._f, []
        later = f.gather(value, np.argsort(self._rank))
        for each in self._rounds:
            own, later = self._split(later, [each.diagonal.size])
            gap = f("sub", own, self._mean_given(each, later))
            parts.append(f("mul", gap, f("sqrt", each.diagonal)))
        if dense := self._dense:
            lower = f("mul", self._lower, np.tri(dense))
            parts.append(f("sub", f.apply(Matmul(1, dense, dense), later, lower), self._whitened))
        return f.concat(parts)

    def _mean_given(self, each: _Eliminated, later: Node) -> Node:
        if not len(each.pivots):
            return each.mean
        f = self._f
        pull = f("mul", each.multipliers, f.gather(later, each.others))
        return f("sub", each.mean, f.scatter(pull, each.pivots, each.mean.size))

    def _by_round(self, node: Node) -> list[Node]:
        return self._split(node, [each.diagonal.size for each in self._rounds])

    def _split(self, node: Node, sizes: Sequence[int]) -> list[Node]:
        """Parts of these sizes, and the rest."""
        parts = np.split(np.arange(node.size), np.cumsum(sizes, dtype=int))
        return list(map(functools.partial(self._f.gather, node), parts))


class _Places:
    """Where an entry of the factor is stored: round by round, the diagonal and then the rest."""

    def __init__(self, ordering: Ordering) -> None:
        self._variables, keys, first = len(ordering.rank), [], 0
        for count, pivots, others in ordering.rounds:
            own = np.arange(first, first := first + count)
            keys += [self._key(own, own), self._key(pivots, others)]
        rows, columns = np.triu_indices(ordering.dense)
        self._keys = np.concatenate([*keys, self._key(rows + first, columns + first)])
        self._sorter, self.size = np.argsort(self._keys), len(self._keys)

    def __call__(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        return self._sorter[np.searchsorted(self._keys, self._key(i, j), sorter=self._sorter)]

    def _key(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        return np.asarray(np.minimum(i, j) * self._variables + np.maximum(i, j))
