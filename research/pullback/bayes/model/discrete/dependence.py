"""Which variables each element of a graph's nodes reads.

The answer may list too many, never too few: an operation with no rule here reads all of its
operands. It is a matrix of scopes, with a row for each element, sorted and padded with -1.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from pullback.bayes.model.discrete.variables import NONE, colour, from_pairs, pairs, tidy, widened
from pullback.ir.evaluate import evaluate_in_order
from pullback.ir.graph import Node, order
from pullback.ir.operations.elementwise import Elementwise
from pullback.ir.operations.indexed import Take
from pullback.ir.operations.leaves import Leaf, Param
from pullback.ir.operations.products import Matmul, Matvec
from pullback.ir.operations.sums import RowWise, Scatter
from pullback.ir.operations.triangular import Cholesky, Solve
from pullback.ir.operations.views import Broadcast, Concat, Gather, Slice
from pullback.ir.operations.with_gradient import WithGradient
from pullback.ir.transforms.loops import Scan

MAX_WIDTH = 26  # the table of a wider scope is too large whatever its variables are
_MAX_TRIALS = 4096  # of the values of a computed index

Scopes = dict[Node, np.ndarray]
Data = Callable[[Node], np.ndarray | None]


class Dependence:
    """Variable i is input `first + i`, and takes `counts[i]` values from `lows[i]` up.

    A scope of more than `MAX_WIDTH` is replaced by one number past the variables' own, so that a
    sum over a plate that is spread over the plate again takes little memory.
    """

    def __init__(self, first: int, lows: np.ndarray, counts: np.ndarray) -> None:
        self._first, self._lows, self._counts = first, lows, counts
        self._wide: dict[int, np.ndarray] = {}

    def __call__(self, roots: Iterable[Node], given: Scopes | None = None) -> Scopes:
        """The scopes of those nodes that read any variable. Those of some inputs may be `given`."""
        return self._through(order(roots), dict(given or {}), lambda node: node.value)

    def everything(self, variables: np.ndarray, size: int) -> np.ndarray:
        """The scopes of `size` elements that may each read all of `variables`."""
        return self._by_blocks(variables[:, None], 1, size)

    def example(self, stand_in: int) -> np.ndarray:
        """The variables of one of the wide scopes that this number replaces."""
        found = self._wide[stand_in]
        inner = found[found >= len(self._counts)]
        return self.example(int(inner[-1])) if len(inner) else found

    def _through(self, nodes: Sequence[Node], found: Scopes, data: Data) -> Scopes:
        for node in nodes:
            if isinstance(node.operation, Param) and node.operation.offset >= self._first:
                own = node.operation.offset - self._first + np.arange(node.size)
                scopes = tidy(np.where(self._counts[own] > 1, own, NONE)[:, None])
            elif any(arg in found for arg in node.args):
                args = [found.get(arg, np.empty((arg.size, 0), int)) for arg in node.args]
                scopes = self._of(node, args, data)
            else:
                continue
            if scopes.shape[1]:
                found[node] = scopes
        return found

    def _of(self, node: Node, args: list[np.ndarray], data: Data) -> np.ndarray:
        operation, size = node.operation, node.size
        match operation:
            case Elementwise():
                return self._union(size, _heeded(node, args, data))
            case WithGradient():  # a derivative reads no more than its function does
                return self._union(size, args[:1])
            case Broadcast():
                return self._union(size, args)
            case Gather() | Slice():
                return args[0][operation.index]
            case Concat():
                return _stacked(args)
            case Scatter():
                return self._pooled(args[0], operation.index, size)
            case Matvec():
                used = np.flatnonzero(args[0][:, 0] != NONE)
                rows, columns = np.nonzero(operation.matrix[:, used])
                return self._pooled(args[0][used[columns]], rows, size)
            case Matmul(m=m, k=k, n=n):
                pair, rest = np.divmod(np.arange(len(args[1])), k * n)
                columns = self._pooled(args[1], pair * n + rest % n, size // m)
                pair, rest = np.divmod(np.arange(size), m * n)
                rows = self._by_blocks(args[0], size // n, size)
                return self._union(size, [rows, columns[pair * n + rest % n]])
            case Take() if args[0].shape[1] and (tried := self._values_of(node.args[1])):
                inside = [np.clip(index, 0, len(args[0]) - 1).astype(int) for index in tried]
                rows = np.tile(np.arange(size), len(inside))
                taken = self._pooled(args[0][np.concatenate(inside)], rows, size)
                return self._union(size, [taken, args[1]])
            case Take():
                return self._union(size, [self._by_blocks(args[0], 1, 1), args[1]])
            case Scan() if not operation.links:
                return self._through_scan(operation, node, args, data)
        blocks = _independent_blocks(node)
        return self._union(size, [*map(self._by_blocks, args, blocks, itertools.repeat(size))])

    def _union(self, size: int, parts: Sequence[np.ndarray]) -> np.ndarray:
        spread = [np.broadcast_to(part, (size, part.shape[1])) for part in parts if part.shape[1]]
        if len(spread) == 1:
            return spread[0]
        joined = tidy(np.hstack([np.empty((size, 0), int), *spread]))
        return (
            joined if joined.shape[1] <= MAX_WIDTH else self._pooled(joined, np.arange(size), size)
        )

    def _pooled(self, scopes: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
        """The union of the scopes in each of `count` groups."""
        rows, variables = pairs(scopes, groups)
        widths = np.bincount(rows, minlength=count)
        if widths.max() > MAX_WIDTH:
            stand_in = len(self._counts) + len(self._wide)
            self._wide[stand_in] = variables[rows == widths.argmax()]
            variables = np.where(widths[rows] > MAX_WIDTH, stand_in, variables)
            rows, variables = pairs(variables[:, None], rows)
        return from_pairs(rows, variables, count)

    def _by_blocks(self, scopes: np.ndarray, blocks: int, size: int) -> np.ndarray:
        """Each of the equal blocks of a result of `size` reads that block of an operand."""
        pooled = self._pooled(scopes, np.arange(len(scopes)) * blocks // len(scopes), blocks)
        return np.repeat(pooled, size // blocks, axis=0)

    def _values_of(self, index: Node) -> list[np.ndarray]:
        """Vectors that hold every value of each element, if only a few variables decide them."""
        nodes = order([index])
        for leaf in (node.operation for node in nodes if node.value is None):
            if isinstance(leaf, Leaf) and getattr(leaf, "offset", -1) < self._first:
                return []
        scopes = self([index]).get(index)
        if scopes is None or scopes.max() >= len(self._counts):
            return []
        colours, sizes = colour(scopes, self._counts)
        if math.prod(sizes) > _MAX_TRIALS:
            return []
        tried = []
        for states in itertools.product(*map(range, sizes)):
            x = np.append(np.zeros(self._first), self._lows + np.array(states)[colours])
            tried.append(evaluate_in_order(nodes, x, {})[index])
        return tried

    def _through_scan(
        self, loop: Scan, node: Node, args: list[np.ndarray], data: Data
    ) -> np.ndarray:
        """By iterations. Only a carry that feeds itself is in a loop, so a chain is not."""
        given = dict(zip(loop.placeholders, args, strict=True))
        values = dict(zip(loop.placeholders, map(data, node.args), strict=True))
        known = {shared: values[shared] for shared in loop.shared}
        history = [[given[carry]] for carry in loop.carries]
        body, direction = order(loop.updates), -1 if loop.reverse else 1
        for t in range(loop.length)[::direction]:
            now = given | {c: past[-1] for c, past in zip(loop.carries, history, strict=True)}
            for row in loop.rows:
                span, stack = slice(t * row.size, (t + 1) * row.size), values[row]
                now[row], known[row] = given[row][span], None if stack is None else stack[span]
            reading = {leaf: scopes for leaf, scopes in now.items() if scopes.shape[1]}
            found = self._through(body, reading, lambda each: known.get(each, each.value))
            for update, past in zip(loop.updates, history, strict=True):
                past.append(found.get(update, np.empty((update.size, 0), int)))
        return _stacked([scopes for past in history for scopes in past[::direction]])


def _stacked(parts: Sequence[np.ndarray]) -> np.ndarray:
    width = max(part.shape[1] for part in parts)
    return np.vstack([widened(part, width) for part in parts])


def _heeded(node: Node, args: list[np.ndarray], data: Data) -> list[np.ndarray]:
    """Without what the data rule out: a branch that is not chosen, or a factor of zero."""

    def only(scopes: np.ndarray, where: np.ndarray) -> np.ndarray:
        return tidy(np.where(where[:, None] != 0, scopes, NONE))

    if node.op == "select" and (condition := data(node.args[0])) is not None:
        return [only(args[1], condition), only(args[2], condition == 0)]
    if node.op == "mul":
        for own, other in ((0, 1), (1, 0)):
            if (factor := data(node.args[other])) is not None and not factor.all():
                return [only(args[own], factor)]
    return args


def _independent_blocks(node: Node) -> list[int]:
    """For each operand, into how many blocks it and the result fall that have nothing in common."""
    operation, blocks = node.operation, [1] * len(node.args)
    if isinstance(operation, Cholesky):
        return [node.size // operation.n**2]
    if isinstance(operation, Solve):
        return [node.args[0].size // operation.n**2, node.size // operation.n]
    if isinstance(operation, RowWise) and (widths := operation.row_widths(node)):
        blocks[widths[0]] = node.size // widths[2]
    return blocks
