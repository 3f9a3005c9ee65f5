"""A step: a chosen kernel whose operands are still nodes, not yet addresses."""

from collections.abc import Sequence
from dataclasses import dataclass

from pullback.ir.calls import Rows, Scratch, Table, Whole
from pullback.ir.graph import Node

Read = Rows[Node] | Whole[Node]
Operand = Read | Table | Scratch | int


@dataclass(eq=False)
class Step:
    """With an `initial`, the kernel adds to that. A divisible step can run a few rows at a time."""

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
