"""The one way to make nodes. It folds constants, simplifies and shares subexpressions."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from pullback.errors import InputError
from pullback.ir.evaluate import compute
from pullback.ir.graph import Node, Operation, Origin, Remark, between
from pullback.ir.operations.elementwise import Elementwise
from pullback.ir.operations.indexed import Put, Take
from pullback.ir.operations.leaves import Const, Param, Placeholder
from pullback.ir.operations.products import Matvec
from pullback.ir.operations.sums import Scatter, Sum
from pullback.ir.operations.views import VIEWS, Broadcast, Gather, Slice, concatenate, is_uniform
from pullback.ir.passes import Passes
from pullback.ir.traits import Trait

MAX_NODES = 5_000_000


class Builder:
    """Makes nodes tagged with `origin`. Calling it applies an elementwise function by name."""

    def __init__(self, passes: Passes) -> None:
        self.passes = passes
        self.origin = Origin()
        self._known: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()
        self._count = 0
        self.remarks: list[Remark] = []

    @contextmanager
    def at(self, origin: Origin) -> Iterator[None]:
        outer, self.origin = self.origin, origin
        try:
            yield
        finally:
            self.origin = outer

    def after_pass(self, name: str, roots: Sequence[Node]) -> None:
        """Called with each whole graph on the way to a program. The tests verify it here."""

    def note(self, text: str, origin: Origin, applied: bool = True) -> None:
        """Tell the user what a rewrite did or, if it was not `applied`, why not."""
        self.remarks.append(Remark(text, origin, applied))

    def apply(self, operation: Operation, *args: Node) -> Node:
        """The operation's result, in the simplest form that it knows."""
        return operation.build(self, *args)

    def __call__(self, op: str, *operands: Node | np.ndarray | float) -> Node:
        nodes = [x if isinstance(x, Node) else self.const(x) for x in operands]
        return Elementwise(op).build(self, *nodes)

    def const(self, values: Any) -> Node:
        array = np.array(values, dtype=np.float64).reshape(-1)
        if len(array) > 1 and is_uniform(array.view(np.int64)):
            return self.broadcast(self.const(array[0]), len(array))
        return self._intern(Const(len(array), array), (), array)

    def zeros(self, size: int) -> Node:
        return self.broadcast(self.const(0.0), size)

    def param(self, offset: int, size: int) -> Node:
        return self._intern(Param(size, offset), (), None) if size else self.const([])

    def placeholder(self, size: int) -> Node:
        return Node(Placeholder(size), Placeholder.name, (), size, self.origin)

    def broadcast(self, x: Node, size: int) -> Node:
        return x if x.size == size else self.node(Broadcast(size), x)

    def slice(self, x: Node, start: int, size: int) -> Node:
        return Slice(start, size).build(self, x)

    def gather(self, x: Node, index: np.ndarray) -> Node:
        return Gather(index).build(self, x)

    def concat(self, pieces: Sequence[Node]) -> Node:
        return concatenate(self, pieces)

    def scatter(self, x: Node, index: np.ndarray, size: int) -> Node:
        return Scatter(np.ascontiguousarray(index, dtype=np.int64), size).build(self, x)

    def sum(self, x: Node) -> Node:
        return Sum().build(self, x)

    def matvec(self, matrix: np.ndarray, x: Node) -> Node:
        return Matvec(np.ascontiguousarray(matrix)).build(self, x)

    def take(self, x: Node, index: Node) -> Node:
        return Take().build(self, x, index)

    def put(self, x: Node, index: Node, size: int) -> Node:
        return Put(size).build(self, x, index)

    def node(self, operation: Operation, *args: Node) -> Node:
        """The node as it is given, folded if its operands are constant."""
        values = [arg.value for arg in args if arg.value is not None]
        if len(values) < len(args):
            return self._intern(operation, args, None)
        if isinstance(operation, Broadcast):  # a constant that takes no memory
            return self._intern(operation, args, operation.compute(*values))
        value = compute(operation, values)
        if self.passes.fold or operation.name in VIEWS:
            return self.const(value)
        return self._intern(operation, args, value)

    def remake(self, node: Node, args: Sequence[Node]) -> Node:
        """`node` with other operands of the same sizes."""
        if all(new is old for new, old in zip(args, node.args, strict=True)):
            return node
        with self.at(node.origin):
            return node.operation.build(self, *args)

    def substitute(self, roots: Sequence[Node], new: Mapping[Node, Node]) -> list[Node]:
        """The roots, with the values of `new` in place of its keys."""
        made = dict(new)
        for node in between(new, roots):
            if node not in new:
                made[node] = self.remake(node, [made.get(arg, arg) for arg in node.args])
        return [made.get(root, root) for root in roots]

    def _intern(
        self, operation: Operation, args: tuple[Node, ...], value: np.ndarray | None
    ) -> Node:
        key = (operation.key(), *(arg.id for arg in args))
        shared = self.passes.cse or not args or operation.name in VIEWS
        if shared and (known := self._known.get(key)) is not None:
            return known
        self._count += 1
        if self._count > MAX_NODES:
            raise InputError(
                f"the model needs more than {MAX_NODES:,} operations: "
                "replace its Python loops by plates or `scan`"
            )
        size = operation.result_size(*args)
        node = Node(operation, operation.name, args, size, self.origin, value)
        _annotate(node)
        if shared:
            self._known[key] = node
        return node


def _annotate(node: Node) -> None:
    """Fills in a new node's traits, and what they and its operands say of its range."""
    traits, args = node.operation.traits, node.args
    node.traits = traits
    if node.value is not None and node.op != "broadcast":
        node.finite = bool(np.isfinite(node.value).all())
        node.positive = bool((node.value > 0).all())
        node.never_overflows = node.finite
        return
    node.positive = (
        Trait.POSITIVE in traits
        or (Trait.KEEPS_POSITIVE in traits and all(arg.positive for arg in args))
        or (Trait.MAXIMUM in traits and any(arg.positive for arg in args))
    )
    in_domain = Trait.KEEPS_FINITE in traits or (
        Trait.FINITE_ON_POSITIVE in traits and args[-1].positive
    )
    node.finite = Trait.TRUTH in traits or (in_domain and all(arg.finite for arg in args))
    node.never_overflows = Trait.TRUTH in traits or (
        Trait.NO_OVERFLOW in traits and all(arg.never_overflows for arg in args)
    )
