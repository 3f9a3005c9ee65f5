"""The one way to make nodes. It folds constants, applies identities and shares subexpressions.

Views always compose, whatever the passes: a gather of a gather, a slice or a concatenation is one
index map, so reshaping and transposing cost nothing until a value is used.
"""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from pullback.errors import InputError
from pullback.ir.evaluate import compute
from pullback.ir.graph import VIEWS, ArrayKey, Node, Origin, as_gather, between
from pullback.ir.operations import facts
from pullback.ir.operations.functions import COMMUTATIVE, OPERATIONS
from pullback.ir.operations.identities import simplify
from pullback.ir.passes import Passes

MAX_NODES = 5_000_000


class IndexOutOfRange(Exception):
    def __init__(self, index: float, size: float) -> None:
        super().__init__(f"index {index:.0f} is out of range for an axis of size {size:.0f}")


class Builder:
    """Makes nodes tagged with `origin`. Calling it applies an elementwise operation."""

    def __init__(self, passes: Passes) -> None:
        self.passes = passes
        self.origin = Origin()
        self._known: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()
        self._count = 0

    @contextmanager
    def at(self, origin: Origin) -> Iterator[None]:
        outer, self.origin = self.origin, origin
        try:
            yield
        finally:
            self.origin = outer

    def const(self, values: Any) -> Node:
        array = np.array(values, dtype=np.float64).reshape(-1)
        if len(array) > 1 and _is_uniform(array.view(np.int64)):
            return self.broadcast(self.const(array[0]), len(array))
        return self._intern("const", (), len(array), None, array)

    def zeros(self, size: int) -> Node:
        return self.broadcast(self.const(0.0), size)

    def param(self, offset: int, size: int) -> Node:
        return self._intern("param", (), size, offset, None) if size else self.const([])

    def placeholder(self, size: int) -> Node:
        return Node("placeholder", (), size, None, self.origin)

    def __call__(self, op: str, *operands: Node | np.ndarray | float) -> Node:
        nodes = [x if isinstance(x, Node) else self.const(x) for x in operands]
        size = max(node.size for node in nodes)
        args = tuple(node.args[0] if node.op == "broadcast" else node for node in nodes)
        if op in COMMUTATIVE:
            args = tuple(sorted(args, key=lambda a: (a.size == 1, a.value is not None, a.id)))
        result = None
        if op == "select" and args[0].value is not None:
            result = self._choose(args[0].value != 0, args[1], args[2])
        elif op == "clamp_index" and args[0].value is not None and args[1].number is not None:
            check_range(args[0].value, args[1].number + 1)
        elif self.passes.identities and any(arg.value is None for arg in args):
            result = simplify(self, op, args)
        result = result or self.node(op, args, max(arg.size for arg in args))
        return self.broadcast(result, size)

    def _choose(self, mask: np.ndarray, yes: Node, no: Node) -> Node:
        """A select on data is an index map, so the rows it drops are never computed."""
        if _is_uniform(mask):
            return yes if mask[0] else no
        rows = np.arange(len(mask))
        index = np.where(mask, rows % yes.size, yes.size + rows % no.size)
        return self.gather(self.concat([yes, no]), index)

    def broadcast(self, x: Node, size: int) -> Node:
        if x.size == size:
            return x
        value = None if x.value is None else np.broadcast_to(x.value, size)
        return self._intern("broadcast", (x,), size, None, value)

    def slice(self, x: Node, start: int, size: int) -> Node:
        if size == x.size:
            return x
        if x.op == "slice":
            return self.slice(x.args[0], x.attr + start, size)
        if x.op in VIEWS or x.op == "concat":
            return self.gather(x, np.arange(start, start + size))
        return self.node("slice", (x,), size, start)

    def gather(self, x: Node, index: np.ndarray) -> Node:
        if len(index) == 0:
            return self.const([])
        if x.size == 1 or x.op == "broadcast":
            return self.broadcast(x if x.size == 1 else x.args[0], len(index))
        if x.op in VIEWS:
            index = index + x.attr if x.op == "slice" else x.attr[index]
            x = x.args[0]
        if x.op == "concat":
            return self._gather_parts(x, index)
        if _is_uniform(index):
            return self.broadcast(self.slice(x, int(index[0]), 1), len(index))
        if is_range(index):
            return self.slice(x, int(index[0]), len(index))
        return self.node("gather", (x,), len(index), np.ascontiguousarray(index, dtype=np.int64))

    def _gather_parts(self, x: Node, index: np.ndarray) -> Node:
        bounds = x.attr
        owner = np.searchsorted(bounds, index, side="right") - 1
        if _is_uniform(owner):
            return self.gather(x.args[owner[0]], index - bounds[owner[0]])
        if is_range(index):
            cuts = np.clip(bounds, index[0], index[-1] + 1)
            return self.concat(
                [
                    self.slice(x.args[i], int(cuts[i] - bounds[i]), int(cuts[i + 1] - cuts[i]))
                    for i in range(owner[0], owner[-1] + 1)
                ]
            )
        used = np.bincount(owner, minlength=len(x.args)) > 0
        if not used.all():
            dropped = np.cumsum(np.diff(bounds) * ~used)
            fewer = self.concat([part for part, keep in zip(x.args, used, strict=True) if keep])
            return self.gather(fewer, index - dropped[owner])
        return self.node("gather", (x,), len(index), np.ascontiguousarray(index, dtype=np.int64))

    def concat(self, pieces: Sequence[Node]) -> Node:
        parts = [p for x in pieces for p in (x.args if x.op == "concat" else [x]) if p.size]
        if len(parts) <= 1:
            return parts[0] if parts else self.const([])
        source = _source(parts[0])
        if source.op != "concat" and all(_source(part) is source for part in parts):
            return self.gather(source, np.concatenate([as_gather(part)[1] for part in parts]))
        bounds = np.cumsum([0, *(part.size for part in parts)])
        return self.node("concat", tuple(parts), int(bounds[-1]), bounds)

    def scatter(self, x: Node, index: np.ndarray, size: int) -> Node:
        if len(index) == 0:
            return self.zeros(size)
        if _is_uniform(index) or is_range(index):
            inner, start = x if is_range(index) else self.sum(x), int(index[0])
            after = size - start - inner.size
            return self.concat([self.zeros(start), inner, self.zeros(after)])
        if len(index) == size and np.bincount(index).max() == 1:
            return self.gather(x, np.argsort(index))
        return self.linear("scatter", x, size, np.ascontiguousarray(index, dtype=np.int64))

    def sum(self, x: Node) -> Node:
        if x.size <= 1:
            return x if x.size else self.const(0.0)
        return self.linear("sum", x, 1)

    def matvec(self, matrix: np.ndarray, x: Node) -> Node:
        return self.linear("matvec", x, len(matrix), np.ascontiguousarray(matrix))

    def linear(self, op: str, x: Node, size: int, attr: Any = None) -> Node:
        """A linear map of `x`. A scalar factor of `x` moves outside, where it meets others."""
        if self.passes.identities and x.value is None and size < x.size:
            if x.op == "broadcast":
                return self(
                    "mul", self.node(op, (self.const(np.ones(x.size)),), size, attr), *x.args
                )
            if x.op == "mul" and x.args[1].size == 1:
                return self("mul", self.linear(op, x.args[0], size, attr), x.args[1])
        return self.node(op, (x,), size, attr)

    def take(self, x: Node, index: Node) -> Node:
        if index.value is not None:
            return self.gather(x, index.value.astype(np.int64))
        return self.node("take", (x, index), index.size)

    def put(self, x: Node, index: Node, size: int) -> Node:
        if index.value is not None:
            return self.scatter(x, index.value.astype(np.int64), size)
        return self.node("put", (x, index), size)

    def node(self, op: str, args: tuple[Node, ...], size: int, attr: Any = None) -> Node:
        """The node as it is given, folded if its operands are constant."""
        values = [arg.value for arg in args if arg.value is not None]
        value = compute(op, values, size, attr) if len(values) == len(args) else None
        if value is not None and (self.passes.fold or op in VIEWS):
            return self.const(value)
        return self._intern(op, args, size, attr, value)

    def remake(self, node: Node, args: Sequence[Node]) -> Node:
        """`node` with other operands of the same sizes."""
        if all(new is old for new, old in zip(args, node.args, strict=True)):
            return node
        with self.at(node.origin):
            match node.op:
                case op if op in OPERATIONS:
                    return self(op, *args)
                case "broadcast":
                    return self.broadcast(args[0], node.size)
                case "slice":
                    return self.slice(args[0], node.attr, node.size)
                case "gather":
                    return self.gather(args[0], node.attr)
                case "concat":
                    return self.concat(args)
                case "sum" | "scatter" | "matvec" | "vecmat":
                    return self.linear(node.op, args[0], node.size, node.attr)
            return self.node(node.op, tuple(args), node.size, node.attr)

    def substitute(self, roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
        new = dict(replacements)
        for node in between(replacements, roots):
            if node not in replacements:
                new[node] = self.remake(node, [new.get(arg, arg) for arg in node.args])
        return [new.get(root, root) for root in roots]

    def _intern(
        self, op: str, args: tuple[Node, ...], size: int, attr: Any, value: np.ndarray | None
    ) -> Node:
        content = value if op == "const" else attr
        if isinstance(content, np.ndarray):
            content = content.tobytes() if content.size <= 64 else ArrayKey(content)
        key = (op, tuple(arg.id for arg in args), size, content)
        shared = self.passes.cse or not args or op in VIEWS
        if shared and (known := self._known.get(key)) is not None:
            return known
        self._count += 1
        if self._count > MAX_NODES:
            raise InputError(
                f"the model needs more than {MAX_NODES:,} operations: "
                "replace its Python loops by plates or `scan`"
            )
        node = Node(op, args, size, attr, self.origin, value)
        facts.annotate(node)
        if shared:
            self._known[key] = node
        return node


def check_range(index: np.ndarray, size: float) -> None:
    outside = (index < 0) | (index >= size)
    if outside.any():
        worst = index[outside].flat[0]
        # JAX has already added the size to a negative index.
        raise IndexOutOfRange(worst - size if worst < 0 else worst, size)


def _source(node: Node) -> Node:
    while node.op in VIEWS:
        node = node.args[0]
    return node


def _is_uniform(array: np.ndarray) -> bool:
    return bool(array[0] == array[-1] and (len(array) <= 2 or (array == array[0]).all()))


def is_range(index: np.ndarray) -> bool:
    """Whether `index` counts up in steps of one."""
    if index[-1] - index[0] != len(index) - 1:
        return False
    return len(index) <= 2 or bool((np.diff(index) == 1).all())
