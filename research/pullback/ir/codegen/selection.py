"""Choose a kernel for each node, folding its single-use operands into superinstructions."""

import dataclasses
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pullback.ir.calls import Encoded, Rows, Scratch, Whole
from pullback.ir.codegen.patterns import FUSED, PLAIN, Expression, Pattern
from pullback.ir.codegen.table import SCALAR
from pullback.ir.graph import Node, Origin, order
from pullback.ir.operations.leaves import Const
from pullback.ir.traits import Trait
from pullback.ir.transforms.loops import Scan

Read = Rows[Node] | Whole[Node]
Operand = Read | Encoded | Scratch | int


@dataclasses.dataclass(eq=False)
class Step:
    """A chosen kernel whose operands are still nodes, not yet addresses.

    With an `initial`, the kernel adds to that. A divisible step can run a few rows at a time.
    """

    kernel: str
    node: Node
    length: int
    operands: Sequence[Operand]
    initial: Node | None = None
    divisible: bool = False

    @property
    def reads(self) -> list[Read]:
        operands = [operand for operand in self.operands if isinstance(operand, Rows | Whole)]
        return operands + ([Rows(self.initial)] if self.initial else [])


def holder(read: Read) -> Node:
    """The node whose memory is read. Only a `Whole` needs a broadcast written out."""
    node = read.node
    if node.op == "broadcast" and isinstance(read, Rows):
        node = node.args[0]
    return node.args[0] if node.op == "slice" else node


ZERO, _ONE = (Node(Const(1, x), Const.name, (), 1, Origin(), x) for x in np.array([[0.0], [1.0]]))

_PATTERNS: dict[str, list[Pattern]] = defaultdict(list)
for _pattern in sorted(FUSED + PLAIN, key=lambda pattern: -len(pattern.operations)):
    _PATTERNS[_pattern.expression[0]].append(_pattern)


@functools.cache
def _patterns_over(op: str, absorbed: frozenset[str]) -> list[Pattern]:
    """Those that could match a node which may absorb operands of these operations alone."""
    return [
        pattern
        for pattern in _PATTERNS[op]
        if all(isinstance(part, str) or part[0] in absorbed for part in pattern.expression[1])
    ]


def select(roots: Sequence[Node], fuse: bool, in_blocks: Callable[[int], bool]) -> list[Step]:
    """The fewest steps that write every root to memory, operands first."""
    nodes = order(roots)
    uses = Counter([*roots, *(arg for node in nodes for arg in node.args)])
    selector = _Selector(uses, fuse, in_blocks)
    for node in nodes:
        if node.args and node.op != "slice":
            selector.choose(node)
    needed, steps = {holder(Whole(root)) for root in roots}, []
    for node in reversed(nodes):
        if node in needed and node.args:
            steps.append(selector.best[node])
            needed.update(map(holder, steps[-1].reads))
    return steps[::-1]


def as_recurrence(loop: Scan, body: Sequence[Step]) -> tuple[Node, Node] | None:
    """a and b, if the whole of a loop is x = x * a + b on one number."""
    if len(loop.carries) == 1 and [step.kernel for step in body] == ["mul_add" + SCALAR]:
        *factors, addend = (read.node for read in body[0].reads)
        others = [factor for factor in factors if factor is not loop.carries[0]]
        if len(others) == 1 and addend is not loop.carries[0] and loop.carries[0].size == 1:
            return others[0], addend
    return None


class _Selector:
    """Covers each tree of single-use nodes by dynamic programming, from the operands up."""

    def __init__(self, uses: Counter[Node], fuse: bool, in_blocks: Callable[[int], bool]) -> None:
        self._uses, self._fuse, self._in_blocks = uses, fuse, in_blocks
        self._count: dict[Node, int] = {}
        self.best: dict[Node, Step] = {}

    def choose(self, node: Node) -> None:
        self.best[node] = min(self._candidates(node), key=self._steps_under)
        self._count[node] = self._steps_under(self.best[node]) if self._uses[node] == 1 else 0

    def _steps_under(self, step: Step) -> int:
        return 1 + sum(self._count.get(read.node, 0) for read in step.reads)

    def _candidates(self, node: Node) -> Iterator[Step]:
        for inner, other in (node.args, node.args[::-1]) if node.op in ("add", "mul") else ():
            step = self.best.get(inner)
            # In blocks, waiting for the other operand would split the loop in two.
            if step and step.initial is ZERO and not self._in_blocks(step.length):
                if node.op == "add" and self._absorbs(node, inner):
                    yield dataclasses.replace(step, node=node, initial=other)
                elif inner.op == "sum" and self._absorbs(node, inner):
                    scaled = [*step.operands[:-1], Rows(other)]
                    yield dataclasses.replace(step, node=node, operands=scaled)
        call = node.operation.instruction(node)
        if call.kernel in _PATTERNS:
            yield from self._by_pattern(node)
        else:
            initial = ZERO if call.accumulates else None
            yield Step(call.kernel, node, call.length, call.operands, initial, call.divisible)

    def _by_pattern(self, node: Node) -> Iterator[Step]:
        absorbed = frozenset(arg.op for arg in node.args if self._absorbs(node, arg))
        for pattern in _patterns_over(node.op, absorbed):
            for operands in self._matches(pattern.expression, node):
                if pattern.sums:
                    unscaled = [*operands, Rows(_ONE)]
                    yield Step(pattern.name, node, node.args[0].size, unscaled, ZERO, True)
                else:
                    name = pattern.name + SCALAR * (node.size == 1)
                    yield Step(name, node, node.size, operands, divisible=True)

    def _absorbs(self, user: Node, node: Node) -> bool:
        alike = node.size == user.size or user.op == "sum"
        return self._fuse and alike and self._uses[node] == 1

    def _operand(self, part: Expression, user: Node, node: Node) -> list[list[Operand]]:
        if isinstance(part, str):
            return [[Rows(node)]]
        fits = node.op == part[0] and self._absorbs(user, node)
        return list(self._matches(part, node)) if fits else []

    def _matches(
        self, expression: tuple[str, tuple[Expression, ...]], node: Node
    ) -> Iterator[list[Operand]]:
        """The operands for each way in which `node` has this shape."""
        op, parts = expression
        if op == "gather":
            if self.best[node].kernel == "gather":
                yield list(self.best[node].operands)
            return
        swaps = Trait.COMMUTATIVE in node.traits and not all(
            isinstance(part, str) for part in parts
        )
        for args in (node.args, node.args[::-1]) if swaps else (node.args,):
            ways = (self._operand(part, node, arg) for part, arg in zip(parts, args, strict=True))
            for way in itertools.product(*ways):
                yield [operand for operands in way for operand in operands]
