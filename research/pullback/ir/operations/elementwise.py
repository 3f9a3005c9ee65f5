"""A function of `functions.py`, applied to each element. An operand may be a scalar."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.ir.calls import Call, Rows
from pullback.ir.graph import Batch, Build, Node, Operation, Read
from pullback.ir.kernels import from_scipy
from pullback.ir.operations import (  # noqa: F401 (for their rules)
    cdf_formulas,
    gamma_identities,
    log_tails,
    tail_identities,
)
from pullback.ir.operations.functions import OPERATIONS
from pullback.ir.operations.identities import simplify
from pullback.ir.operations.views import is_uniform
from pullback.ir.traits import Trait


@dataclass(frozen=True, eq=False)
class Elementwise(Operation):
    name: str

    @property
    def traits(self) -> Trait:
        return OPERATIONS[self.name].traits

    def result_size(self, *args: Node) -> int:
        return max(arg.size for arg in args)

    def accepts(self, *args: Node) -> bool:
        arity = len(OPERATIONS[self.name].pullbacks)
        return len(args) == arity and len({arg.size for arg in args} - {1}) <= 1

    def compute(self, *values: np.ndarray) -> Any:
        return OPERATIONS[self.name].compute(*values)

    def pull_back(
        self, f: Build, node: Node, g: Node, wanted: Sequence[bool]
    ) -> Iterator[tuple[int, Node]]:
        rules = OPERATIONS[self.name].pullbacks
        for i, (arg, rule) in enumerate(zip(node.args, rules, strict=True)):
            if wanted[i] and rule:
                share = f.broadcast(rule(f, g, node, *node.args), node.size)
                yield i, share if arg.size == node.size else f.sum(share)

    def batch(self, f: Build, node: Node, batch: Batch) -> Node:
        return f.apply(self, *(batch.spread(arg, node.size) for arg in node.args))

    def instruction(self, node: Node) -> Call[Node]:
        for name in OPERATIONS[self.name].scipy:
            from_scipy.link(name)
        return Call(self.name, node.size, [*map(Rows, node.args)], divisible=True)

    def build(self, f: Build, *args: Node) -> Node:
        op, size = self.name, self.result_size(*args)
        args = tuple(arg.args[0] if arg.op == "broadcast" else arg for arg in args)
        if Trait.COMMUTATIVE in self.traits:
            args = tuple(sorted(args, key=lambda a: (a.size == 1, a.value is not None, a.id)))
        result = None
        if op == "select" and args[0].value is not None:
            result = _choose(f, args[0].value != 0, args[1], args[2])
        elif f.passes.identities and any(arg.value is None for arg in args):
            result = simplify(f, op, args)
        return f.broadcast(result or f.node(self, *args), size)

    def granule(self, node: Node) -> int:
        return 1

    def reads(self, node: Node, positions: np.ndarray | None) -> list[Read]:
        return [(arg, positions if arg.size > 1 else None) for arg in node.args]

    def restricted(self, f: Build, positions: np.ndarray, args: Sequence[Node]) -> Node:
        return f.broadcast(f.apply(self, *args), len(positions))

    def key(self) -> Hashable:
        return self.name


def _choose(f: Build, mask: np.ndarray, yes: Node, no: Node) -> Node:
    """A select on data is an index map, so the rows it drops are never computed."""
    if is_uniform(mask):
        return yes if mask[0] else no
    rows = np.arange(len(mask))
    index = np.where(mask, rows % yes.size, yes.size + rows % no.size)
    return f.gather(f.concat([yes, no]), index)
