"""When a product may be regrouped.

Of three factors, a * b * c, one must be moderate. Every partial product is then within `MODERATE`
of another factor or of the whole, so it overflows or underflows only where the product as written
comes that close to it. Nothing is assumed of parameters: any may be 1e200, or 1e-200.
"""

import numpy as np

from pullback.ir.graph import Node
from pullback.ir.operations.views import source
from pullback.ir.traits import Trait

MODERATE = 1e20


def is_moderate(x: Node | np.ndarray) -> bool:
    """Whether each element is known to be zero, or within a factor of `MODERATE` of 1."""
    if isinstance(x, Node):
        if x.value is None:
            return bool(source(x).traits & (Trait.TRUTH | Trait.UNIT_SIZE))
        x = x.value
    size = np.abs(x)
    return bool(((size < MODERATE) & ((size > 1 / MODERATE) | (size == 0))).all())


def may_regroup(*factors: Node | np.ndarray) -> bool:
    """Whether the factors can be multiplied in any order: all but two are moderate."""
    needed = len(factors) - 2
    for factor in sorted(factors, key=lambda each: each.size):
        needed -= needed > 0 and is_moderate(factor)
    return needed <= 0
