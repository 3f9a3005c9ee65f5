"""How many digits a density's formulas lose when they are computed as written, as XLA does.

Far out in a tail the engine's identities keep digits that NumPyro loses. NumPyro's result is then
smooth and wrong, so that moving the point shows no noise. Rounding each operation up or down at
random does (Parker 1997, "Monte Carlo arithmetic").
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.agreement import Evaluation, Tensors
from pullback.bayes.model.density import Density
from pullback.bayes.model.tracing.traced import SUMMED
from pullback.ir.build import Builder
from pullback.ir.diagnose import GUARD_FAILED, find_fault
from pullback.ir.evaluate import evaluate
from pullback.ir.graph import Node, Operation, order
from pullback.ir.lowering.values import Tensor
from pullback.ir.operations.derivatives import SERIES
from pullback.ir.operations.elementwise import Elementwise
from pullback.ir.operations.functions import OPERATIONS
from pullback.ir.passes import Passes
from pullback.ir.transforms.reverse import total, vjp
from pullback.ir.transforms.rewrites.prune import prune
from pullback.ir.transforms.while_loop import While

_TRIALS = 8


class _Rounded(Elementwise):
    """Its inexact results move to a neighbouring float. Arithmetic on indices stays exact."""

    rng: np.random.Generator

    def compute(self, *values: np.ndarray) -> Any:
        y, inexact = np.asarray(super().compute(*values), float), np.False_
        if self.name in ("add", "sub"):
            a, b = values[0], values[1] if self.name == "add" else -values[1]
            inexact = (y - a != b) | (y - b != a)
        elif self.name in ("mul", "div", "square", "sqrt"):
            inexact = y != np.rint(y)
        elif OPERATIONS[self.name].cost >= SERIES and self.name != "rem":
            inexact = y != 0
        moved = np.nextafter(y, self.rng.choice([-np.inf, np.inf], y.shape))
        return np.where(inexact & np.isfinite(y), moved, y)


class _RoundingBuilder(Builder):
    def __init__(self) -> None:
        super().__init__(Passes(identities=False))
        self._rng = np.random.default_rng(0)

    def node(self, operation: Operation, *args: Node) -> Node:
        if isinstance(operation, Elementwise) and any(arg.value is None for arg in args):
            operation = _Rounded(operation.name)
            operation.rng = self._rng
        return super().node(operation, *args)


class AsWritten:
    """The graph without identities. It is built when first asked, and evaluated in NumPy."""

    def __init__(self, density: Density) -> None:
        self._traced, self._keys = density.source.traced, density._keys

    @functools.cached_property
    def _graph(self) -> tuple[Sequence[Node], Node, Node] | None:
        f = _RoundingBuilder()
        lowered = self._traced.lower(f, self._keys)
        outputs = [x for key, x in lowered.outputs.items() if key[0] in SUMMED]
        terms = prune(f, [x.node for x in outputs if isinstance(x, Tensor)])
        if any(isinstance(node.operation, While) for node in order(terms)):
            return None  # with noise, it might never end
        value = total(f, [*map(f.sum, terms)], 1)
        return terms, value, f.concat(vjp(f, [value], [f.const(1.0)], lowered.params))

    def _flat(self, point: Tensors) -> np.ndarray:
        return self._traced.join(self._traced.split(np.zeros(self._traced.size)) | point)

    def trials(self, point: Tensors) -> list[Evaluation]:
        """Results at `point` that differ only in how each operation was rounded."""
        if not self._graph:
            return []
        _, value, gradient = self._graph
        found = (evaluate([value, gradient], self._flat(point)) for _ in range(_TRIALS))
        return [(float(each[value][0]), self._traced.split(each[gradient])) for each in found]

    def breaks_down(self, point: Tensors) -> bool:
        """Whether the value can come out infinite or NaN, and not for leaving a support."""
        terms = self._graph[0] if self._graph else []
        for _ in range(_TRIALS):
            values = evaluate(terms, self._flat(point))
            if faults := [fault for term in terms if (fault := find_fault(term, values))]:
                return all(fault.cause != GUARD_FAILED for fault in faults)
        return False
