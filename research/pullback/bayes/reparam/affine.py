"""Nodes as sparse affine functions of some variables, with the data kept apart from the parameters.

Each entry adds weight * symbol * variable to one element. The weight is a number, and the symbol
is an element of a node that depends on the other parameters. Sums over rows of data can then be
taken once, here, and not in every gradient.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Node, between
from pullback.ir.operations.products import Matmul, Matvec
from pullback.ir.operations.sums import Cumsum, Scatter, Sum
from pullback.ir.operations.triangular import Solve
from pullback.ir.operations.views import VIEWS, Concat, as_gather, parts_of
from pullback.ir.operations.with_gradient import WithGradient
from pullback.ir.transforms.elements import Elements

MAX_ENTRIES = 1 << 23
NO_VARIABLE = -1
_MAX_DEPTH = 12  # to which what holds no variable is taken apart
_FEW_ROWS, _LONG_RUN = 16, 8


class TooCostly(Exception):
    """The transformation would take more work or memory than it could repay."""


class Entries(NamedTuple):
    row: np.ndarray
    variable: np.ndarray
    symbol: np.ndarray
    weight: np.ndarray

    def take(self, which: np.ndarray) -> "Entries":
        return Entries(*(column[which] for column in self))

    def of_variables(self) -> "Entries":
        return self.take(self.variable != NO_VARIABLE)


def stacked(parts: Sequence[Entries]) -> Entries:
    check_size(sum(len(part.row) for part in parts))
    return Entries(*map(np.concatenate, zip(*parts, strict=True)))


def check_size(entries: float) -> None:
    if entries > MAX_ENTRIES:
        raise TooCostly


def join(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every i and j with left[i] == right[j]."""
    counts = np.bincount(right, minlength=left.max(initial=0) + 1)
    matches = counts[left]
    check_size(matches.sum())
    i = np.repeat(np.arange(len(left)), matches)
    shifts = np.cumsum(counts)[left] - np.cumsum(matches)
    return i, np.argsort(right, kind="stable")[np.arange(len(i)) + shifts[i]]


def distinct(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct pairs, sorted, and which of them each pair is. `second` is not negative."""
    base = int(second.max(initial=0)) + 1
    keys, labels = np.unique(first.astype(np.int64) * base + second, return_inverse=True)
    return keys // base, keys % base, labels


def merged(entries: Entries) -> Entries:
    """The same sum with like entries added up, sorted by row."""
    variable, symbol, atom = distinct(entries.variable, entries.symbol)
    row, atom, labels = distinct(entries.row, atom)
    total = Entries(row, variable[atom], symbol[atom], np.bincount(labels, entries.weight))
    return total.take(total.weight != 0)


class Symbols(Elements):
    def __init__(self, f: Builder) -> None:
        super().__init__(f)
        self.f, self.one = f, int(self.of(f.const(1.0))[0])

    def of(self, node: Node) -> np.ndarray:
        return self.numbers(node, np.arange(node.size))

    def product(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Each distinct product is computed once."""
        result = np.where(a == self.one, b, a)
        if (both := (a != self.one) & (b != self.one)).any():
            low, high, labels = distinct(np.minimum(a, b)[both], np.maximum(a, b)[both])
            result[both] = self._each(self.f("mul", self.node(low), self.node(high)), labels)
        return result

    def inverse(self, symbols: np.ndarray) -> np.ndarray:
        distinct, labels = np.unique(symbols, return_inverse=True)
        inverses = self._each(self.f("div", 1.0, self.node(distinct)), labels)
        return np.where(symbols == self.one, self.one, inverses)

    def _each(self, node: Node, labels: np.ndarray) -> np.ndarray:
        return self.of(node)[labels % node.size]

    def monomials(self, node: Node, depth: int = _MAX_DEPTH) -> tuple[np.ndarray, np.ndarray]:
        """Each element as a symbol and a weight."""
        if node.value is not None:
            return np.full(node.size, self.one), node.value
        if depth and node.op in VIEWS:
            source, index = as_gather(node)
            symbol, weight = self.monomials(source, depth - 1)
            return symbol[index], weight[index]
        if depth and node.size > 1 and node.op == "mul":
            spread = (self.f.broadcast(arg, node.size) for arg in node.args)
            (a, first), (b, second) = (self.monomials(arg, depth - 1) for arg in spread)
            return self.product(a, b), first * second
        return self.of(node), np.ones(node.size)

    def times(self, entries: Entries, node: Node, at: np.ndarray) -> Entries:
        """Each entry times the element of `node` that is `at` it."""
        symbol, weight = (part[at % node.size] for part in self.monomials(node))
        symbol = self.product(entries.symbol, symbol)
        return entries._replace(symbol=symbol, weight=entries.weight * weight)

    def total(self, entries: Entries, size: int) -> Node:
        """The vector that entries without variables add up to."""
        f, (row, _, symbol, weight) = self.f, merged(entries)
        fixed = symbol == self.one
        result = f.const(np.bincount(row[fixed], weight[fixed], size))
        common = (8 * np.bincount(symbol)[symbol] >= size) & ~fixed
        if common.any():
            columns, column = np.unique(symbol[common], return_inverse=True)
            matrix = np.zeros((size, len(columns)))
            matrix[row[common], column] = weight[common]
            result = f("add", f.matvec(matrix, self.node(columns)), result)
        if (rest := ~common & ~fixed).any():
            result = f("add", self._sparse(row[rest], symbol[rest], weight[rest], size), result)
        return f.broadcast(result, size)

    def _sparse(self, row: np.ndarray, symbol: np.ndarray, weight: np.ndarray, size: int) -> Node:
        """Runs add up faster than a scatter, so a long product is reversed in order of symbol."""
        f = self.f

        def product(order: np.ndarray) -> Node:
            parts = f("mul", self.node(symbol[order]), weight[order])
            return f.scatter(f.broadcast(parts, len(order)), row[order], size)

        by_row = product(np.arange(len(row)))
        if len(row) < _LONG_RUN * max(size, len(np.unique(symbol))):
            return by_row
        return f.apply(WithGradient(), by_row, product(np.argsort(symbol, kind="stable")))


class Expansion:
    """The entries of nodes that are affine in `leaves`, whose elements are the variables."""

    def __init__(self, symbols: Symbols, leaves: Sequence[Node], roots: Sequence[Node]) -> None:
        self._symbols, self._f, self.size = symbols, symbols.f, 0
        self._entries: dict[Node, Entries] = {}
        for leaf in leaves:
            rows, one = np.arange(leaf.size), np.full(leaf.size, symbols.one)
            self._entries[leaf] = Entries(rows, self.size + rows, one, np.ones(leaf.size))
            self.size += leaf.size
        for node in between(leaves, roots):
            if node not in self._entries:
                self._entries[node] = self._expand(node, _MAX_DEPTH)

    def __getitem__(self, node: Node) -> Entries:
        return self._entries[node]

    def spread(self, sides: tuple[Node, Node]) -> tuple[Entries, Entries]:
        """Those of a product's two sides, with a row for each of its elements."""
        size = max(side.size for side in sides)
        found = {side: self._of(side, size, 0) for side in sides}
        return found[sides[0]], found[sides[1]]

    def _of(self, node: Node, size: int, depth: int) -> Entries:
        """Sums without variables are opened too, since their rows have few symbols among them."""
        if node in self._entries:
            entries = self._entries[node]
        elif node.value is None and depth and node.size >= _FEW_ROWS and _opens(node):
            entries = self._expand(node, depth - 1)
        else:
            none = np.full(node.size, NO_VARIABLE)
            entries = Entries(np.arange(node.size), none, *self._symbols.monomials(node))
            entries = entries.take(entries.weight != 0)
        return entries if size == node.size else _moved(entries, np.zeros(size, int))[0]

    def _expand(self, node: Node, depth: int) -> Entries:
        f, times, args = self._f, self._symbols.times, node.args
        if node.op in ("add", "sub"):
            a, b = (self._of(arg, node.size, depth) for arg in args)
            both = stacked([a, b if node.op == "add" else b._replace(weight=-b.weight)])
            return merged(both) if set(args) <= self._entries.keys() else both
        if node.op in ("mul", "div"):
            inner, outer = args[::-1] if args[1] in self._entries else args
            entries = self._of(inner, node.size, depth)
            return times(entries, outer if node.op == "mul" else f("div", 1.0, outer), entries.row)
        if isinstance(node.operation, Concat):
            parts = [(self._of(part, part.size, depth), start) for part, start in parts_of(node)]
            return stacked([each._replace(row=each.row + start) for each, start in parts])
        if node.op in VIEWS:
            index = as_gather(node)[1] if node.op != "broadcast" else np.zeros(node.size, int)
            return _moved(self._of(args[0], args[0].size, depth), index)[0]
        linear = args[-1] if args[-1] in self._entries else args[0]
        rows, columns, matrix, at = _as_matrix(f, node, linear)
        entries, which = _moved(self._of(linear, linear.size, depth), columns)
        return merged(times(entries._replace(row=rows[which]), matrix, at[which]))


def _opens(node: Node) -> bool:
    if isinstance(node.operation, Matvec):
        return node.operation.matrix.size <= MAX_ENTRIES // 8
    return node.op in ("add", "sub") or (node.op == "mul" and node.args[1].size == 1)


def _moved(entries: Entries, index: np.ndarray) -> tuple[Entries, np.ndarray]:
    """Those of `x[index]`, and their rows."""
    rows, which = join(index, entries.row)
    return entries.take(which)._replace(row=rows), rows


def _as_matrix(
    f: Builder, node: Node, linear: Node
) -> tuple[np.ndarray, np.ndarray, Node, np.ndarray]:
    """(rows, columns, matrix, at), such that node[rows] += matrix[at] * linear[columns]."""
    each, one = np.arange(linear.size), f.const(1.0)
    match node.operation:
        case Scatter(index):
            return index, each, one, each
        case Sum():
            return 0 * each, each, one, each
        case Matvec(matrix):
            rows, columns = np.nonzero(matrix)
            return rows, columns, f.const(matrix[rows, columns]), np.arange(len(rows))
        case Cumsum(width, reverse):
            rows, columns = join(each // width, each // width)
            kept = rows <= columns if reverse else rows >= columns
            return rows[kept], columns[kept], one, rows[kept]
        case Matmul(m, k, n):
            check_size(node.size * k)
            pair, i, j, inner = np.indices((node.size // (m * n), m, n, k)).reshape(4, -1)
            rows = (pair * m + i) * n + j
            left, right = (pair * m + i) * k + inner, (pair * k + inner) * n + j
            if linear is node.args[0]:
                return rows, left, node.args[1], right
            return rows, right, node.args[0], left
        case Solve(n, m, transpose, unit):
            lower = node.args[0]
            inverse = f.apply(
                Solve(n, n, transpose, unit), lower, f.const(np.resize(np.eye(n), lower.size))
            )
            rows, columns = join(each // n, each // n)
            kept = rows <= columns if transpose else rows >= columns
            rows, columns = rows[kept], columns[kept]
            return rows, columns, inverse, (rows // (m * n) * n + columns % n) * n + rows % n
    raise TooCostly
