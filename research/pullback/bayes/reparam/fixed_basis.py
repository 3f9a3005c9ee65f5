"""Standard coordinates for a large sparse precision, which is factored once and not per gradient.

The precision is Q = Σ s_k A_k and the mean Q^-1 Σ s_k b_k, in a few symbols s_k that depend on the
other parameters. At the warm-up's centre, a sparse Cholesky factor gives a basis T with T' Q T = I,
as in sparse NUTS (Monnahan et al., arXiv 2603.02437). Elsewhere only the diagonal follows:

    u = m + T (r / d + e / √d),    d = diag(T' Q T),    r = T' (b - Q m),

where m is the mean at the centre. Both d and r are linear in the symbols, so a gradient costs one
sparse solve each way. The dense end of T, which is all of it in a small model, is turned so that it
also diagonalises the A_k whose symbol varies most. With one unknown scale that is exact.

A non-centred effect is first multiplied by its scale. The data's part of Q is then constant, and
what the diagonal misses does not grow with the amount of data.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pullback.bayes.reparam.affine import Entries, Symbols, TooCostly, check_size
from pullback.bayes.reparam.ordering import unlinked
from pullback.bayes.reparam.quadratic import Product, Quadratic
from pullback.ir.graph import Node

_ROUND, _SPARSE, _DENSE = 200.0, 2.0, 0.15  # rough nanoseconds: a round, and an entry of each kind
_ALL_DENSE = 400  # variables, up to which there are no sparse rounds
_MOST_SYMBOLS = 64
_WIDE, _MOST_WIDE = 64, 16  # variables in a row that would make the factor dense; such rows
_STEADY = 0.25  # the relative spread of a symbol that the diagonal follows well enough
# The say of each symbol in turning the basis, beside the one that varies more. It only breaks ties,
# since what it leaves off the diagonal grows with that one, which in a funnel's neck is by far.
_NEXT = 1e-6


def without_wide_rows(priors: Sequence[Product]) -> tuple[list[Product], list[Product]]:
    """The priors less a few rows that join many variables, as a sum to zero does; and those."""
    narrow, wide = [], []
    for each in priors:
        rows = np.flatnonzero(each.widths() > _WIDE)
        if not 0 < len(rows) <= _MOST_WIDE:
            narrow.append(each)
            continue
        own = np.isin(each.left.row, rows)
        narrow.append(Product(rest := each.left.take(~own), rest, each.precision))
        wide.append(Product(rest := each.left.take(own), rest, each.precision))
    return narrow, wide


class _Round(NamedTuple):
    """Its variables are their coordinates times `scale`, less `pull` times the later variables."""

    scale: np.ndarray
    pull: sparse.csr_array


class FixedBasis:
    """As `Conditional`. `evaluate` gives a node's values at the warm-up's draws.

    `multipliers` has the symbol by which the data see each variable.
    The `wide` squares stay out of the factor, and shrink their own directions after it. `is_close`
    says that the symbols vary little, apart from one that the basis diagonalises.
    """

    def __init__(
        self,
        symbols: Symbols,
        quadratic: Quadratic,
        wide: Sequence[Product],
        multipliers: np.ndarray,
        evaluate: Callable[[Node], np.ndarray],
        budget: float,
    ) -> None:
        self._f = f = symbols.f
        self._units = f.broadcast(symbols.node(units := symbols.inverse(multipliers)), len(units))
        size, precision, shift = quadratic
        precision = _in_units(symbols, precision, units[precision.row], units[precision.variable])
        shift = _in_units(symbols, shift, units[shift.row])
        if not 0 < len(np.unique(precision.symbol)) <= _MOST_SYMBOLS:
            raise TooCostly
        used = np.unique(np.append(precision.symbol, shift.symbol))
        values = evaluate(node := f.broadcast(symbols.node(used), len(used)))
        if not np.isfinite(values).all():
            raise TooCostly
        centre, scales = values.mean(axis=0), np.searchsorted(used, np.unique(precision.symbol))
        parts = [_symmetric(precision.take(precision.symbol == used[k]), size) for k in scales]
        whole = sum(centre[k] * part for k, part in zip(scales, parts, strict=True))
        budget -= 2 * _DENSE * size * len(used)
        self._order, self._rounds, self._dense = _factored(whole, budget)
        parts = [part[self._order][:, self._order] for part in parts]

        thin, thick = self._columns()
        spread = np.log(np.abs(values[:, scales]) + 1e-300).std(axis=0)
        self.is_close = bool(np.sum(spread > _STEADY) <= (0 if self._rounds else 1))
        says = centre[scales] * _NEXT ** np.argsort(np.argsort(-spread))
        varying = sum(say * part for say, part in zip(says, parts, strict=True))
        turn = np.linalg.eigh(thick.T @ (varying @ thick))[1]
        self._dense, thick = self._dense @ turn, thick @ turn
        diagonals = [
            np.append(thin.multiply(part @ thin).sum(axis=0), np.sum(thick * (part @ thick), 0))
            for part in parts
        ]

        def whitened(columns: np.ndarray) -> np.ndarray:
            return np.concatenate([thin.T @ columns, thick.T @ columns])

        rows = np.hstack([np.zeros((size, 0)), *(_rows(symbols, w, units, evaluate) for w in wide)])
        self._stiff, stiffness, _ = np.linalg.svd(whitened(rows[self._order]), full_matrices=False)
        self._shrink = (1 + stiffness**2) ** -0.5

        def shrunk(columns: np.ndarray) -> np.ndarray:
            return np.asarray(
                columns + self._stiff * (self._shrink - 1) @ (self._stiff.T @ columns)
            )

        places = shift.row, np.searchsorted(used, shift.symbol)
        pulls = sparse.coo_array((shift.weight, places), (size, len(used))).toarray()[self._order]
        inner = shrunk(shrunk(whitened(pulls @ centre)))
        self._mean = thin @ inner[: thin.shape[1]] + thick @ inner[thin.shape[1] :]
        pulls[:, scales] -= np.column_stack([part @ self._mean for part in parts])
        diagonal = f.matvec(np.column_stack(diagonals), f.gather(node, scales))
        self._sd = f("div", 1.0, f("sqrt", diagonal))
        self._offset = f("mul", f.matvec(shrunk(whitened(pulls)), node), self._sd)
        own = np.concatenate([self._shrink, *(each.scale for each in self._rounds)])
        fixed = f.const(np.log(own).sum() + np.linalg.slogdet(self._dense)[1])
        self.log_scales = [
            fixed,
            f("mul", f("log", diagonal), -0.5),
            f("log", f("abs", self._units)),
        ]

    def value(self, standard: Node) -> Node:
        """The variables at these standard coordinates."""
        f = self._f
        inner = self._stretched(f("mul", f("add", standard, self._offset), self._sd), self._shrink)
        end = inner.size - len(self._dense)
        later = f.matvec(self._dense, f.slice(inner, end, len(self._dense)))
        for scale, pull in reversed(self._rounds):
            own = f("mul", f.slice(inner, end := end - len(scale), len(scale)), scale)
            later = f.concat([f("sub", own, self._times(pull, later)), later])
        return f("mul", f.gather(f("add", later, self._mean), np.argsort(self._order)), self._units)

    def standard(self, value: Node) -> Node:
        """The inverse of `value`."""
        f, parts = self._f, []
        later = f("sub", f.gather(f("div", value, self._units), self._order), self._mean)
        for scale, pull in self._rounds:
            own, later = f.slice(later, 0, len(scale)), f.slice(later, *pull.shape)
            parts.append(f("div", f("add", own, self._times(pull, later)), scale))
        inner = f.concat([*parts, f.matvec(np.linalg.inv(self._dense), later)])
        return f("sub", f("div", self._stretched(inner, 1 / self._shrink), self._sd), self._offset)

    def _columns(self) -> tuple[sparse.csr_array, np.ndarray]:
        """T, as the columns of the rounds and those of the dense end."""
        thin, thick = sparse.csr_array((len(self._dense), 0)), self._dense
        for scale, pull in reversed(self._rounds):
            blocks = [[sparse.diags_array(scale), -pull @ thin], [None, thin]]
            thin = sparse.block_array(blocks, format="csr")
            check_size(thin.nnz + thin.shape[0] * thick.shape[1] / 4)
            thick = np.vstack([-pull @ thick, thick])
        return thin, thick

    def _stretched(self, node: Node, factors: np.ndarray) -> Node:
        f = self._f
        if not len(factors):
            return node
        return f("add", node, f.matvec(self._stiff * (factors - 1), f.matvec(self._stiff.T, node)))

    def _times(self, matrix: sparse.csr_array, node: Node) -> Node:
        f, entries = self._f, matrix.tocoo()
        if not entries.nnz:
            return f.zeros(matrix.shape[0])
        parts = f("mul", f.gather(node, entries.col.astype(np.int64)), entries.data)
        return f.scatter(parts, entries.row, matrix.shape[0])


def _in_units(symbols: Symbols, entries: Entries, *units: np.ndarray) -> Entries:
    return entries._replace(symbol=functools.reduce(symbols.product, units, entries.symbol))


def _symmetric(upper: Entries, size: int) -> sparse.csr_array:
    matrix = sparse.csr_array((upper.weight, (upper.row, upper.variable)), (size, size))
    return sparse.csr_array(matrix + sparse.triu(matrix, 1).T)


def _rows(
    symbols: Symbols, square: Product, units: np.ndarray, evaluate: Callable[[Node], np.ndarray]
) -> np.ndarray:
    """As columns, each row of a square times the root of its precision, at the centre."""
    f, entries = symbols.f, square.left.of_variables()
    entries, size = _in_units(symbols, entries, units[entries.variable]), len(units)
    row, variable, symbol, weight = symbols.times(entries, f("sqrt", square.precision), entries.row)
    weight = weight * np.nan_to_num(evaluate(symbols.node(symbol)).mean(axis=0))
    rows, column = np.unique(row, return_inverse=True)
    return np.asarray(sparse.coo_array((weight, (variable, column)), (size, len(rows))).toarray())


def _factored(
    matrix: sparse.csr_array, budget: float
) -> tuple[np.ndarray, list[_Round], np.ndarray]:
    """The order of elimination, its rounds, and a root of the covariance of what is left."""
    left, cost = np.arange(matrix.shape[0]), 0.0
    taken: list[tuple[np.ndarray, np.ndarray, _Round]] = []
    while len(left) > (1 if taken else _ALL_DENSE):
        links = sparse.triu(matrix, 1).tocoo()
        free, degree = unlinked(len(left), np.arange(len(left)), links.row, links.col)
        free[-1] &= not free.all()
        price = _ROUND + _SPARSE * degree[free].sum()
        if price > _DENSE * (len(left) ** 2 - np.sum(~free) ** 2):
            break
        cost, pivots = cost + price, matrix.diagonal()[free]
        if cost > budget or not (pivots > 0).all():
            raise TooCostly
        check_size(np.sum(degree[free] ** 2.0) / 8)
        across = matrix[free][:, ~free]
        pull = sparse.csr_array(sparse.diags_array(1 / pivots) @ across)
        matrix = sparse.csr_array(matrix[~free][:, ~free] - across.T @ pull)
        taken.append((left[free], left := left[~free], _Round(pivots**-0.5, pull)))
    if cost + _DENSE * len(left) ** 2 > budget:
        raise TooCostly
    dense = matrix.toarray()
    try:
        # The ridge is for a direction that only a wide row holds.
        lower = np.linalg.cholesky(dense + 1e-10 * np.diag(np.diag(dense)))
    except np.linalg.LinAlgError:
        raise TooCostly from None
    order = np.concatenate([*(own for own, _, _ in taken), left])
    rank = np.argsort(order)
    rounds = [each._replace(pull=each.pull[:, np.argsort(rank[later])]) for _, later, each in taken]
    return order, rounds, np.linalg.inv(lower).T
