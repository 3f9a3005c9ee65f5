"""The objective as a weighted sum, with the sums pushed down through linear operations.

sum(a * s - b) becomes s * sum(a) - sum(b), so that terms that are the same in every row are
multiplied by the row count and constants are added up once. `select(ok, x, -inf)` becomes x and
a guard. Regrouping a sum can cancel digits. So a difference of two plain values, which is exact
however large they are, stays whole, and so does one with a large constant. Other terms have been
rounded already, and summing them apart adds an error of that size. A factor leaves the sum only as
`operations/ranges.py` allows.
"""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Node, Stage, order
from pullback.ir.operations.elementwise import Elementwise
from pullback.ir.operations.ranges import is_moderate, may_regroup
from pullback.ir.operations.sums import Scatter, Sum
from pullback.ir.operations.views import VIEWS, as_gather, parts_of
from pullback.ir.operations.with_gradient import WithGradient
from pullback.ir.traits import Trait

_LARGE = 1e6


@dataclass(frozen=True)
class Summand:
    """factor * sum(weights * node). There is one weight, or one for each element."""

    node: Node
    weights: np.ndarray
    factor: Node | None = None


@dataclass(frozen=True)
class Objective:
    """The sum of the summands where every element of every guard is true, and -inf elsewhere."""

    summands: Sequence[Summand]
    guards: Sequence[Node] = ()

    @property
    def roots(self) -> list[Node]:
        factors = [summand.factor for summand in self.summands if summand.factor]
        return [*(summand.node for summand in self.summands), *factors, *self.guards]

    def rewritten(self, rewrite: Callable[[list[Node]], list[Node]]) -> "Objective":
        new = dict(zip(self.roots, rewrite(self.roots), strict=True))
        summands = [
            Summand(new[s.node], s.weights, s.factor and new[s.factor]) for s in self.summands
        ]
        return Objective(summands, [new[guard] for guard in self.guards])


def push_down(f: Builder, objective: Objective) -> Objective:
    """The same objective, with each summand replaced by its operands' wherever the sum distributes.

    A node is opened only if nothing else needs it, since otherwise it is cheaper to sum as it is.
    """
    nodes = order(objective.roots)
    uses = Counter(arg for node in nodes for arg in node.args)
    uses.update(objective.roots[len(objective.summands) :])
    plain = _plain_values(nodes)
    pending: dict[Node, dict[Node | None, np.ndarray]] = defaultdict(dict)

    def add(summand: Summand) -> None:
        known = pending[summand.node]
        known[summand.factor] = known.get(summand.factor, 0.0) + summand.weights

    for summand in objective.summands:
        add(summand)
    summands, guards = [], list(objective.guards)
    for node in reversed(nodes):
        own = [Summand(node, weights, factor) for factor, weights in pending.pop(node, {}).items()]
        if (
            not own
            or uses[node]
            or node.value is not None
            or not _sum_distributes_over(node, own, plain)
        ):
            summands += own
            continue
        with f.at(node.origin):
            inner = [list(_open(f, summand)) for summand in own]
        guards += [node.args[0]] if node.op == "select" else []
        uses.subtract(summand.node for summand in inner[0])
        for summand in (summand for group in inner for summand in group):
            add(summand)
    return Objective(summands[::-1], _conditions(guards))


def _plain_values(nodes: Sequence[Node]) -> set[Node]:
    """Parameters and data, moved, chosen, scaled or added. These can be large and nearly equal."""
    plain: set[Node] = set()
    for node in nodes:
        values = node.args[1:] if node.op == "select" else node.args
        values = values[:1] if node.op in ("take", "put") else values
        # One branch of a choice is enough, since the others round nothing in its rows.
        chosen = Trait.CHOICE in node.traits and any(v in plain and v.value is None for v in values)
        kept = Trait.KEEPS_OFFSET in node.traits and plain.issuperset(values)
        if node.value is not None or kept or chosen:
            plain.add(node)
    return plain


def _sum_distributes_over(node: Node, summands: Sequence[Summand], plain: set[Node]) -> bool:
    match node.op:
        case "add" | "sub":
            large = any(a.value is not None and np.abs(a.value).max() > _LARGE for a in node.args)
            return node not in plain and not large
        case "mul":
            split = _split_product(node)
            return split is not None and all(_may_leave(split[1], each) for each in summands)
        case "select":
            falls = all(s.factor is None and (s.weights > 0).all() for s in summands)
            return falls and node.args[2].number == -math.inf
        case "gather":  # an element left out may be NaN, which no weight of 0 would hide
            return bool(np.bincount(as_gather(node)[1], minlength=node.args[0].size).all())
    return node.op in ("sum", "scatter", "broadcast", "concat")


def _split_product(node: Node) -> tuple[Node, Node] | None:
    """The side to go on summing, and the side that is a weight or a factor."""
    for inner, outer in (node.args, node.args[::-1]):
        if outer.value is not None or outer.size < node.size or inner.op == "sum":
            return (inner, outer) if outer.size == 1 or outer.value is not None else None
    return None


def _may_leave(outer: Node, summand: Summand) -> bool:
    """Whether `outer` can join the weights or the factor without a change of range."""
    if outer.value is not None:
        return is_moderate(summand.weights) or is_moderate(outer)
    alone = summand.factor is None or may_regroup(summand.node, summand.factor, outer)
    return alone and is_moderate(summand.weights)


def _open(f: Builder, summand: Summand) -> Iterator[Summand]:
    node, weights, factor = summand.node, summand.weights, summand.factor
    each = np.broadcast_to(weights, node.size)

    def onto(arg: Node, scaled: np.ndarray, by: Node | None = factor) -> Summand:
        if arg.size < node.size:
            scaled = np.broadcast_to(scaled, node.size).sum(keepdims=True)
        return Summand(arg, scaled, by)

    match node.op:
        case "add" | "sub":
            yield onto(node.args[0], weights)
            yield onto(node.args[1], weights if node.op == "add" else -weights)
        case "mul" if split := _split_product(node):
            inner, outer = split
            if outer.value is not None:
                yield onto(inner, weights * outer.value)
            else:
                yield onto(inner, weights, f("mul", factor, outer) if factor else outer)
        case "select":
            yield onto(node.args[1], weights)
        case "sum" | "broadcast":
            yield onto(node.args[0], weights)
        case "gather":
            yield Summand(node.args[0], np.bincount(as_gather(node)[1], each), factor)
        case _ if isinstance(node.operation, Scatter):
            spread = each[node.operation.index] if len(weights) > 1 else weights
            yield Summand(node.args[0], spread, factor)
        case "concat":
            for part, start in parts_of(node):
                yield Summand(part, each[start : start + part.size], factor)


def _conditions(guards: list[Node]) -> list[Node]:
    """The same guards, split at each `and`, and with no element checked twice."""
    found: dict[Node, None] = {}
    while guards:
        guard = guards.pop()
        source, index = as_gather(guard) if guard.op in VIEWS else (guard, None)
        if index is not None and np.bincount(index, minlength=source.size).all():
            guards.append(source)
        elif guard.op in ("and", "concat"):
            guards += guard.args
        elif guard.value is None or not guard.value.all():
            found[guard] = None
    return sorted(found, key=lambda guard: guard.id)


def add_up(f: Builder, summands: Sequence[Summand]) -> Node:
    """The total as one node. Summands of equal weight and factor share one multiplication."""
    groups: dict[tuple[Node | None, float], list[Summand]] = defaultdict(list)
    constants: dict[Node | None, float] = defaultdict(float)
    for summand in summands:
        node, weights, factor = summand.node, summand.weights, summand.factor
        if node.value is not None and f.passes.fold:
            with np.errstate(all="ignore"):
                constants[factor] += float(np.sum(weights * node.value))
        elif (weights == weights[0]).all():
            groups[factor, float(weights[0])].append(Summand(node, weights[:1] * 0 + 1))
        else:
            groups[factor, 1.0].append(summand)

    total = f.const(constants.pop(None, 0.0))
    for factor, weight in [*groups, *((key, 1.0) for key in constants if (key, 1.0) not in groups)]:
        bare = factor is None and weight == 1
        group = total if bare else f.const(constants.pop(factor, 0.0) if weight == 1 else 0.0)
        origin = factor.origin if factor else f.origin
        for summand in groups.get((factor, weight), ()):
            origin = summand.node.origin
            with f.at(origin):
                term = _weighted_sum(f, summand.node, summand.weights)
                group = term if group.number == 0 else f("add", term, group)
        with f.at(origin):
            scaled = f("mul", f("mul", group, weight), factor or 1.0)
            total = group if bare else f("add", scaled, total)
    return total


def _weighted_sum(f: Builder, node: Node, weights: np.ndarray) -> Node:
    """sum(weights * node), with a quicker gradient where the node is (v s)² for a scalar s.

    That sum S has the slope 2 S / s by s, which needs no second loop over v and no square of v or s
    alone. The surrogate 2 S log|s| + 2 sum(w (v s) s v), with all but v and log|s| detached, has
    the slopes of S.
    """

    def of(x: Node) -> Node:
        return f.sum(f("mul", x, weights) if len(weights) > 1 else x)

    product = node.args[0] if node.op == "square" and f.passes.identities else node
    if product is node or product.op != "mul":
        return of(node)
    v, s = product.args
    if s.size == v.size or s.value is not None:
        return of(node)
    value, inverted = of(node), s.op == "div" and s.args[0].number == 1
    log_scale = f("log", f("abs", s.args[1] if inverted else s))
    by_scale = f("mul", f("mul", f("detach", value), log_scale), -2.0 if inverted else 2.0)
    if len(weights) > 1:  # one loop takes both factors, so that neither is carried along
        slope = f("detach", f("mul", f("mul", f("detach", product), weights), s))
    else:
        slope = f("mul", f("detach", product), f("detach", s))
    by_rows = f("mul", f.node(Sum(), f.node(Elementwise("mul"), slope, v)), 2.0)
    return f.apply(WithGradient(), value, f("add", by_rows, by_scale))


def guarded(f: Builder, value: Node, guards: Sequence[Node]) -> Node:
    """`value`, or -inf if a guard fails. Counting the failures needs no branch."""
    failures = f.const(0.0)
    for guard in guards:
        with f.at(dataclasses.replace(guard.origin, stage=Stage.GUARD)):
            failures = f("add", f.sum(f("not", guard)), failures)
    with f.at(dataclasses.replace(f.origin, stage=Stage.GUARD)):
        return f("select", failures, -math.inf, value)
