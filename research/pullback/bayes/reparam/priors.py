"""Priors that are written as factors or as observed differences, found from the density alone.

A term is a site's prior if the site reaches it only through squares, products or sizes of linear
functions that hold no data: a random walk, a seasonal sum, an ICAR term, a sum-to-zero penalty.
A mistake here changes which coordinates are tried, and never the posterior.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from pullback.bayes.reparam.structure import is_linear_in
from pullback.ir.build import Builder
from pullback.ir.graph import Node, between, order
from pullback.ir.operations.elementwise import Elementwise
from pullback.ir.operations.products import Matmul
from pullback.ir.traits import Trait

_FEWEST, _MOST_SUMMANDS = 3, 16  # entries of a site; parts into which a term is split


def plainly(f: Builder, terms: Sequence[Node]) -> list[Node]:
    """The terms with inner products as sums, less the guards that only overflow could trip."""
    made: dict[Node, Node] = {}
    for node in order(terms):
        args = [made.get(arg, arg) for arg in node.args]
        if node.op == "select" and _is_idle(args[0]) and np.all(args[2].value == -np.inf):
            made[node] = f.broadcast(args[1], node.size)
        elif isinstance(node.operation, Matmul) and node.size == 1 and node.value is None:
            with f.at(node.origin):
                made[node] = f.sum(f("mul", *args))
        else:
            made[node] = f.remake(node, args)
    return [made[term] for term in terms]


def _is_idle(test: Node) -> bool:
    if test.op == "is_finite":
        return test.args[0].finite
    return test.op in ("and", "broadcast") and all(map(_is_idle, test.args))


def summands(f: Builder, term: Node) -> list[Node]:
    """The parts of a total, such as one factor that holds both a prior and a likelihood."""
    found, left = list[Node](), [(term, 1.0)]
    while left:
        node, sign = left.pop()
        if node.op in ("add", "sub") and node.size == 1 and len(found) < _MOST_SUMMANDS:
            left += [(node.args[0], sign), (node.args[1], sign if node.op == "add" else -sign)]
        else:
            with f.at(node.origin):
                found.append(node if sign > 0 else f("neg", node))
    return found


def priors_among(
    sites: Mapping[str, Node], terms: Sequence[Node]
) -> dict[str, tuple[Node, list[int]]]:
    """For each site with such a prior: the node that it is placed on, and which terms it is.

    That node is the site's leaf, or else its constrained value.
    """
    owners = _values({name: leaf for name, leaf in sites.items() if leaf.size >= _FEWEST}, terms)
    bits = {node: 1 << number for number, node in enumerate(owners)}
    linear = defaultdict(int, bits)
    squared, other = defaultdict[Node, int](int), defaultdict[Node, int](int)
    data = _holding_data(terms)
    for node in between(owners, terms):
        kernel = 0
        if node.op in ("square", "abs", "mul") and data.isdisjoint(node.args):
            kernel = linear[node.args[0]] & linear[node.args[-1]]
        squared[node] |= kernel
        for position, arg in enumerate(node.args):
            squared[node] |= squared[arg]
            other[node] |= other[arg]
            (linear if is_linear_in(node, position) else other)[node] |= linear[arg] & ~kernel
    priors = [squared[term] & ~other[term] & ~linear[term] for term in terms]
    found: dict[str, tuple[Node, list[int]]] = {}
    for node, name in owners.items():
        if numbers := [number for number, mask in enumerate(priors) if mask & bits[node]]:
            found.setdefault(name, (node, numbers))
    return found


def _values(sites: Mapping[str, Node], terms: Sequence[Node]) -> dict[Node, str]:
    """The leaves, and then the elementwise functions of one leaf alone that are used elsewhere."""
    used = {leaf: name for name, leaf in sites.items()}
    alone = dict(used)
    for node in between(alone, terms):
        owners = {alone.get(arg) for arg in node.args if arg.value is None}
        if isinstance(node.operation, Elementwise) and len(owners) == 1 and None not in owners:
            alone[node] = alone[next(arg for arg in node.args if arg in alone)]
        else:
            used |= {arg: alone[arg] for arg in node.args if arg in alone}
    return used


def _holding_data(terms: Sequence[Node]) -> set[Node]:
    """The nodes to which a constant was added that is no common location."""
    found: set[Node] = set()
    for node in order(terms):
        added = [arg.value for arg in node.args if arg.value is not None]
        if Trait.LINEAR not in node.traits:
            added = []
        if any(np.any(value != (value[0] if node.size > 1 else 0)) for value in added) or any(
            arg in found and is_linear_in(node, position) for position, arg in enumerate(node.args)
        ):
            found.add(node)
    return found
