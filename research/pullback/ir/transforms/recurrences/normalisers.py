"""A log-sum-exp recursion that normalises its carry in each iteration, as a filter does.

Such an iteration is F(x) - s(x), where adding a number to all of a chain's states adds it to F and
to s. So p = F(p) - gain can run without s, for any gains. Then x = p - c, with c = s(last p) -
gain.
"""

from collections.abc import Sequence

import numpy as np

from pullback.ir.graph import Node, between
from pullback.ir.operations.functions import OPERATIONS
from pullback.ir.transforms.elements import Elements, sources
from pullback.ir.transforms.loops import Carry, Recurrence
from pullback.ir.transforms.recurrences.chains import Chains, is_unnormalised


def normalised(
    recurrence: Recurrence, group: Sequence[Carry], chains: Chains, scaled: Node, gains: Node
) -> Node:
    """The result x of each iteration, from its p in `scaled`.

    F(x) and s(x) become rows of the recurrence, so that what else reads them need not redo them.
    """
    f, normaliser, count = recurrence.f, chains.normaliser, len(chains.states)
    assert normaliser
    chain = np.argsort(chains.states.ravel()) // chains.states.shape[1]
    now, gain, last = f.placeholder(len(chain)), f.placeholder(count), f.placeholder(count)
    taken = normaliser
    if chains.active is not None:
        taken = f("select", chains.elements.node(chains.active), normaliser, last)
    excess = f("sub", taken, gain)

    inner = recurrence.with_carries([Carry(last, f.zeros(count), excess)])
    start = f.concat([carry.start for carry in group])
    placeholders = f.concat([carry.placeholder for carry in group])
    _hold(inner, placeholders, recurrence.history(start, scaled).incoming(f))
    inner.rows |= {now: scaled, gain: gains}
    moved, known = f("add", now, f.gather(gain, chain)), {normaliser: f("sub", normaliser, last)}
    if joint := _before_normalising(recurrence, group):
        _hold(inner, joint, *inner.stack([moved]))
        known[joint] = f("sub", moved, f.gather(last, chain))
    inner.solve()
    result, *stacks = inner.stack([f("sub", now, f.gather(excess, chain)), *known.values()])
    for node, stack in zip(known, stacks, strict=True):
        _hold(recurrence, node, stack)
    return result


def _before_normalising(recurrence: Recurrence, group: Sequence[Carry]) -> Node | None:
    """F(x), if the iteration ends with subtracting s(x) from it."""
    f = recurrence.f
    node, elements = f.concat([carry.update for carry in group]), Elements(f)
    inside = set(between([carry.placeholder for carry in group], [node]))
    while not is_unnormalised(recurrence, group, node):
        numbers = np.empty(node.size, np.int64)
        for which, source, at in sources(node, np.arange(node.size)):
            if source.op != "sub" or not inside.issuperset(source.args):
                return None
            numbers[which] = elements.numbers(source.args[0], at)
        node = elements.node(numbers)
    return node


def _hold(recurrence: Recurrence, node: Node, stack: Node) -> None:
    """Gives the values in all iterations of those sources of `node` that it has whole."""
    places = np.arange(stack.size).reshape(recurrence.length, -1)
    for which, source, at in sources(node, np.arange(node.size)):
        whole = np.array_equal(np.sort(at), np.arange(source.size))
        if whole and (source.op in OPERATIONS or source.op == "placeholder"):
            own = places[:, which[np.argsort(at)]].ravel()
            recurrence.rows[source] = recurrence.f.gather(stack, own)
