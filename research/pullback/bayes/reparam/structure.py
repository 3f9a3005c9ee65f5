"""In which sites a graph is linear or quadratic, as its operations alone show."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence

from pullback.ir.graph import Node, between
from pullback.ir.traits import Trait

_PRODUCT = Trait.SCALES_FIRST | Trait.SCALES_SECOND


def is_linear_in(node: Node, position: int) -> bool:
    """Whether the node is an affine function of this operand while the others are held."""
    scales = Trait.SCALES_SECOND if position else Trait.SCALES_FIRST
    return bool(node.traits & (Trait.LINEAR | scales))


def is_linear(node: Node, varying: Iterable[bool]) -> bool:
    """Whether the node is an affine function of those of its operands that are `varying`."""
    positions = [position for position, varies in enumerate(varying) if varies]
    if Trait.LINEAR in node.traits:
        return True
    return len(positions) == 1 and is_linear_in(node, positions[0])


def factors(node: Node, varying: Container[Node]) -> tuple[Node, Node] | None:
    """The two sides of a square, or of a product of two `varying` nodes."""
    if node.op in ("square", "mul") and all(arg in varying for arg in node.args):
        return node.args[0], node.args[-1]
    return None


def jointly_polynomial(leaves: Sequence[Node], roots: Sequence[Node], degree: int) -> list[Node]:
    """Leaves in which, together, every root has at most this degree, which is 1 or 2.

    Degree 2 must come from `square`, or from a `mul` with the same leaves on both sides. Of two
    leaves that otherwise multiply each other, the earlier is kept.
    """
    reads: dict[Node, int] = defaultdict(int, {leaf: 1 << i for i, leaf in enumerate(leaves)})
    squared: dict[Node, int] = defaultdict(int)
    excluded, products = 0, set()
    for node in between(leaves, roots):
        for position, arg in enumerate(node.args):
            reads[node] |= reads[arg]
            squared[node] |= squared[arg]
            if node.op == "square" and degree == 2:
                excluded |= squared[arg]
                squared[node] = reads[arg]
            elif not is_linear_in(node, position):
                excluded |= reads[arg]
        if node.traits & _PRODUCT:
            a, b = (reads[arg] for arg in node.args)
            shared = a & b if node.op == "mul" and degree == 2 else 0
            excluded |= squared[node] & shared
            squared[node] |= shared
            products |= {(a & ~shared, b), (a, b & ~shared)}
    chosen = 0
    for leaf in leaves:
        trial = chosen | reads[leaf]
        if not reads[leaf] & excluded and not any(a & trial and b & trial for a, b in products):
            chosen = trial
    return [leaf for leaf in leaves if reads[leaf] & chosen]


def _scales(node: Node, reached: Container[Node]) -> bool:
    others = [arg for arg in node.args if arg not in reached]
    return bool(node.traits & _PRODUCT) and any(arg.value is None for arg in others)


def has_unknown_scale(leaf: Node, prior: Sequence[Node]) -> bool:
    """Whether a parameter scales the leaf in its own prior, which makes a funnel."""
    reached = set(between([leaf], prior))
    return any(_scales(node, reached) for node in reached)


def of_unknown_scale(priors: Mapping[Node, Sequence[Node]], terms: Sequence[Node]) -> set[Node]:
    """The leaves that a parameter scales: in their prior, or before anything is added to them.

    That is what sets group effects, centred or not, apart from a regression's coefficients.
    """
    found = {leaf for leaf, prior in priors.items() if has_unknown_scale(leaf, prior)}
    source = {leaf: leaf for leaf in priors}  # of what is linear in one leaf, with nothing added
    for node in between(priors, terms):
        for leaf in {source[arg] for arg in node.args if arg in source}:
            own = [arg for arg in node.args if source.get(arg) is leaf]
            if not is_linear(node, (arg in own for arg in node.args)):
                continue
            if _scales(node, own):
                found.add(leaf)
            elif Trait.LINEAR not in node.traits or len(own) == len(node.args):
                source[node] = leaf
    return found
