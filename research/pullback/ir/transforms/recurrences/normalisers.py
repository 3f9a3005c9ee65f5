"""A log-sum-exp recursion that ends each pass with y - logsumexp(y), as a filter does.

Adding a number to all of a chain's states changes nothing in such a pass. So the recursion can run
without the subtraction, on any scale, and be normalised afterwards for all passes at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pullback.ir.graph import Node, between
from pullback.ir.transforms.elements import Elements, sources
from pullback.ir.transforms.loops import Carry, Recurrence
from pullback.ir.transforms.recurrences.chains import Chains, NoChain, elements_read


@dataclass(frozen=True)
class Normaliser:
    """`carries` lack the subtraction. `original` is what was subtracted from each element.

    `of_joint` is the same, computed from the placeholder `joint` for the updates of `carries`.
    """

    recurrence: Recurrence
    carries: list[Carry]
    original: Node
    joint: Node
    of_joint: Node

    def check(self, chains: Chains) -> None:
        """It must be one number for each chain, and a log-sum-exp of that chain's states."""
        numbers = Elements(self.recurrence.f).numbers(self.original, chains.states.ravel())
        source, target = elements_read(
            self.recurrence, Carry(self.joint, self.joint, self.of_joint)
        )
        chain = _chain_of(chains)
        same = not np.ptp(numbers.reshape(chains.states.shape), axis=1).any()
        if not same or (chain[source] != chain[target]).any() or len(set(target)) < len(chain):
            raise NoChain

    def apply(self, chains: Chains, joints: Node, gains: Node) -> Node:
        """The passes' results, given each one's `joint` less `gains`, from the `joint` before it.

        What was subtracted becomes a row of the recurrence, so that it is not computed again.
        """
        f, count, chain = self.recurrence.f, len(chains.states), _chain_of(chains)
        now, last, gain = (
            f.gather(self.of_joint, chains.states[:, 0]),
            f.placeholder(count),
            f.placeholder(count),
        )
        inner = self.recurrence.with_carries([Carry(last, f.zeros(count), now)])
        inner.rows |= {self.joint: joints, gain: gains}
        inner.solve()
        subtracted = f("add", f("sub", gain, last), now)
        for which, source, at in sources(self.original, chains.states[:, 0]):
            if np.array_equal(at, np.arange(source.size)):
                (self.recurrence.rows[source],) = inner.stack([f.gather(subtracted, which)])
        return inner.stack([f("sub", self.joint, f.gather(now, chain))])[0]


def _chain_of(chains: Chains) -> np.ndarray:
    return np.argsort(chains.states.ravel()) // chains.states.shape[1]


def find_normaliser(recurrence: Recurrence, group: Sequence[Carry]) -> Normaliser | None:
    """None unless each element of the updates is a difference of two values of the carries."""
    f, placeholders = recurrence.f, [carry.placeholder for carry in group]
    update, elements = f.concat([carry.update for carry in group]), Elements(f)
    inside, sides = set(between(placeholders, [update])), np.empty((2, update.size), np.int64)
    for which, source, at in sources(update, np.arange(update.size)):
        if source.op != "sub" or not inside.issuperset(source.args):
            return None
        sides[:, which] = [elements.numbers(arg, at) for arg in source.args]
    plain, original = map(elements.node, sides)
    joint, new = f.placeholder(plain.size), {}
    for which, source, at in sources(plain, np.arange(plain.size)):
        if not np.array_equal(np.sort(at), np.arange(source.size)):
            raise NoChain
        new[source] = f.gather(joint, which[np.argsort(at)])
    (of_joint,) = f.substitute([original], new)
    if between(placeholders, [of_joint]):
        raise NoChain
    starts = np.cumsum([0, *(each.size for each in placeholders)]).tolist()
    carries = [
        Carry(carry.placeholder, carry.start, f.slice(plain, start, carry.start.size))
        for carry, start in zip(group, starts, strict=False)
    ]
    return Normaliser(recurrence, carries, original, joint, of_joint)
