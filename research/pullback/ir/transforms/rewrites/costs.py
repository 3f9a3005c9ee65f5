"""A rough price of forward and backward work, in units of one addition per row."""

from collections import Counter
from collections.abc import Sequence

from pullback.ir.graph import Node
from pullback.ir.operations.functions import OPERATIONS

GATHER = 6  # with the scatter that is its reverse
INSTRUCTION = 60  # starting one, whatever its length


def cost_per_row(nodes: Sequence[Node]) -> dict[Node, float]:
    """Each node with its share of the equally long nodes that feed it. Operands come first."""
    uses = Counter(arg for node in nodes for arg in node.args)
    costs: dict[Node, float] = {}
    for node in nodes:
        if node.value is None and node.op in OPERATIONS:
            inputs = (costs.get(arg, 0) / uses[arg] for arg in node.args if arg.size == node.size)
            costs[node] = OPERATIONS[node.op].cost + sum(inputs)
        elif node.op == "matvec":
            costs[node] = node.args[0].size
        else:
            costs[node] = GATHER if node.op == "gather" else 0
    return costs
