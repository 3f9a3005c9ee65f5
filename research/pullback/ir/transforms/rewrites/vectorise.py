"""Many short terms of one form, as a Python loop over sites makes them, become one vector.

op(a1, b1), op(a2, b2), ... = op(a1 a2 ..., b1 b2 ...), exactly. The graph is cut into trees at each
node with several uses. Trees of one form are joined if their longest paths to the objective are
equally long, for then none depends on another.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Node, order
from pullback.ir.operations.functions import OPERATIONS
from pullback.ir.operations.leaves import Param
from pullback.ir.operations.products import Matvec
from pullback.ir.traits import Trait
from pullback.ir.transforms.elements import sources
from pullback.ir.transforms.rewrites import totals
from pullback.ir.transforms.rewrites.totals import Objective, Summand

_FEWEST = 8  # trees that are worth joining
_LONGEST = 256  # a longer vector is fast enough alone

_Homes = dict[Node, tuple[Node, int]]  # the node that now holds each one, and from which element


def vectorise(f: Builder, objective: Objective) -> Objective:
    nodes = [node for node in order(objective.roots) if node.value is None]
    groups, operands, heights = _groups(nodes, objective.roots)
    if not groups:
        return objective
    homes: _Homes = {}

    def new(node: Node) -> Node:
        home, start = homes.get(node, (node, 0))
        return f.slice(home, start, node.size)

    for node in sorted(nodes, key=lambda node: -heights[node]):
        if node not in groups:
            homes[node] = f.remake(node, [*map(new, node.args)]), 0
        elif node not in homes:
            members = groups[node]
            sizes = [member.size for member in members]
            with f.at(node.origin):
                if node.op == "matvec":
                    matrices = [
                        m.operation.matrix for m in members if isinstance(m.operation, Matvec)
                    ]
                    vector = f.matvec(np.vstack(matrices), new(node.args[0]))
                else:
                    columns = zip(*(operands[member] for member in members), strict=True)
                    vector = f(node.op, *(_joined(f, column, sizes, homes) for column in columns))
                vector = f.broadcast(vector, sum(sizes))
            starts = np.cumsum([0, *sizes]).tolist()
            homes |= {m: (vector, start) for m, start in zip(members, starts, strict=False)}

    terms: dict[Hashable, list[Summand]] = defaultdict(list)
    guards: dict[Node, list[Node]] = defaultdict(list)
    for number, summand in enumerate(objective.summands):
        terms[groups[summand.node][0] if summand.node in groups else number].append(summand)
    for guard in objective.guards:
        guards[groups.get(guard, [guard])[0]].append(guard)
    joined = Objective(
        [_as_one(f, alike, homes) for alike in terms.values()],
        [_joined(f, alike, [guard.size for guard in alike], homes) for alike in guards.values()],
    )
    return totals.push_down(f, joined) if f.passes.identities else joined


def _groups(
    nodes: Sequence[Node], roots: Sequence[Node]
) -> tuple[dict[Node, list[Node]], dict[Node, Sequence[Node]], Counter[Node]]:
    """Each node's group, its operands in an order that the group shares, and its height."""
    uses = Counter([*roots, *(arg for node in nodes for arg in node.args)])
    numbers: dict[Hashable, int] = {}
    forms: dict[Node, int] = {}
    operands: dict[Node, Sequence[Node]] = {}

    def form(arg: Node) -> int:
        leaf = -1 - (arg.value is None) - 2 * (arg.size > 1)
        return forms.get(arg, leaf) if uses[arg] == 1 else leaf

    for node in nodes:
        if node.size <= _LONGEST and (node.op in OPERATIONS or node.op == "matvec"):
            commutes = Trait.COMMUTATIVE in node.traits
            operands[node] = sorted(node.args, key=form) if commutes else node.args
            parts = node.args if node.op == "matvec" else map(form, operands[node])
            forms[node] = numbers.setdefault((node.op, *parts), len(numbers))

    heights: Counter[Node] = Counter()
    roles: dict[Node, int] = {}
    members: dict[int, list[Node]] = defaultdict(list)
    for node in reversed(nodes):
        for arg in node.args:
            heights[arg] = max(heights[arg], heights[node] + 1)
        if node in forms:
            tree = ("tree", heights[node], forms[node])
            role = roles[node] if node in roles else numbers.setdefault(tree, len(numbers))
            members[role].append(node)
            for position, arg in enumerate(operands[node]):
                if uses[arg] == 1 and node.op != "matvec":
                    roles[arg] = numbers.setdefault((role, position), len(numbers))
    large = [group[::-1] for group in members.values() if len(group) >= _FEWEST]
    return {node: group for group in large for node in group}, operands, heights


def _joined(f: Builder, parts: Sequence[Node], sizes: Sequence[int], homes: _Homes) -> Node:
    """The new values of `parts` end to end, with a scalar repeated to its size."""
    values = [part.value for part in parts if part.value is not None]
    if len(values) == len(parts):
        return f.const(np.concatenate([*map(np.resize, values, sizes)]))
    found: dict[Node, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
    inputs, end = [], 0
    for part, size in zip(parts, sizes, strict=True):
        for which, source, at in sources(part, np.arange(size) % part.size):
            if isinstance(source.operation, Param):
                inputs.append((end + which, source.operation.offset + at))
            else:
                home, start = homes.get(source, (source, 0))
                found[home].append((end + which, start + at))
        end += size
    if inputs:  # the parameters of many sites are read as one
        targets, at = map(np.concatenate, zip(*inputs, strict=True))
        found[f.param(int(at.min()), int(np.ptp(at)) + 1)].append((targets, at - at.min()))
    index, start = np.empty(end, np.int64), 0
    for home, pieces in found.items():
        for targets, at in pieces:
            index[targets] = start + at
        start += home.size
    return f.gather(f.concat([*found]), index)


def _as_one(f: Builder, summands: Sequence[Summand], homes: _Homes) -> Summand:
    first, sizes = summands[0], [summand.node.size for summand in summands]
    with f.at(first.node.origin):
        node = _joined(f, [summand.node for summand in summands], sizes, homes)
        if any(summand.factor is not first.factor for summand in summands):
            factors = [summand.factor or f.const(1.0) for summand in summands]
            node, factor = f("mul", node, _joined(f, factors, sizes, homes)), None
        else:
            factor = first.factor and _joined(f, [first.factor], [1], homes)
    if len(summands) == 1:
        return Summand(node, first.weights, factor)
    f.note(f"{len(summands):,} terms of one form are computed as one vector", first.node.origin)
    weights = np.concatenate([np.resize(s.weights, s.node.size) for s in summands])
    return Summand(node, weights[:1] if (weights == weights[0]).all() else weights, factor)
