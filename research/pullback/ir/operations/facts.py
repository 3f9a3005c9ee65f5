"""What is known of a node's range from its operands: see `Node.finite` and `Node.positive`."""

import numpy as np

from pullback.ir.graph import Node
from pullback.ir.traits import Trait


def annotate(node: Node) -> None:
    """Fills in a new node's traits, and what follows from them and from its operands."""
    traits, args = node.operation.traits, node.args
    node.traits = traits
    if node.value is not None and node.op != "broadcast":
        node.finite = bool(np.isfinite(node.value).all())
        node.positive = bool((node.value > 0).all())
        node.never_overflows = node.finite
        return
    node.positive = (
        Trait.POSITIVE in traits
        or (Trait.KEEPS_POSITIVE in traits and all(arg.positive for arg in args))
        or (Trait.MAXIMUM in traits and any(arg.positive for arg in args))
    )
    in_domain = Trait.KEEPS_FINITE in traits or (
        Trait.FINITE_ON_POSITIVE in traits and args[-1].positive
    )
    node.finite = Trait.TRUTH in traits or (in_domain and all(arg.finite for arg in args))
    node.never_overflows = Trait.TRUTH in traits or (
        Trait.NO_OVERFLOW in traits and all(arg.never_overflows for arg in args)
    )
