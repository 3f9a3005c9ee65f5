"""How many digits a density's formulas lose when they are computed as written, as XLA does.

Far out in a tail the engine's identities keep digits that NumPyro loses. NumPyro's result is then
smooth and wrong, so that moving the point shows no noise. Rounding each operation up or down at
random does (Parker 1997, "Monte Carlo arithmetic").
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pullback.agreement import Evaluation, Tensors
from pullback.bayes.model.tracing.traced import SUMMED, Key, Traced
from pullback.ir.build import Builder
from pullback.ir.diagnose import GUARD_FAILED, find_fault
from pullback.ir.evaluate import evaluate
from pullback.ir.graph import Node, Operation, order
from pullback.ir.lowering.values import Tensor
from pullback.ir.operations.derivatives import SERIES
from pullback.ir.operations.elementwise import Elementwise
from pullback.ir.operations.functions import OPERATIONS
from pullback.ir.operations.log_tails import is_rounding_clip
from pullback.ir.passes import Passes
from pullback.ir.transforms.differentiate import differentiate
from pullback.ir.transforms.reverse import total, vjp
from pullback.ir.transforms.rewrites.prune import prune
from pullback.ir.transforms.while_loop import While

_TRIALS = 8
_ARITHMETIC = ("add", "sub", "mul", "div", "square", "sqrt")


class _Rounded(Elementwise):
    """Its inexact results move to a neighbouring float. Arithmetic on indices stays exact."""

    rng: np.random.Generator
    dtype: type

    def compute(self, *values: np.ndarray) -> Any:
        if not _is_series(self.name) and self.name not in _ARITHMETIC:
            return super().compute(*values)
        values = tuple(np.asarray(x, self.dtype).astype(float) for x in values)
        y: np.ndarray = np.asarray(super().compute(*values), self.dtype)
        if self.name in ("add", "sub"):
            a, b = values[0], values[1] if self.name == "add" else -values[1]
            inexact = (y - a != b) | (y - b != a)
        else:
            inexact = y != (0 if _is_series(self.name) else np.rint(y))
        away = self.rng.choice(np.array([-np.inf, np.inf], self.dtype), y.shape)
        return np.where(inexact & np.isfinite(y), np.nextafter(y, away), y)


def _is_series(name: str) -> bool:
    return OPERATIONS[name].cost >= SERIES and name not in ("rem", *_ARITHMETIC)


class _RoundingBuilder(Builder):
    """Arithmetic on the data alone stays exact, since comparisons and indices may rest on it."""

    def __init__(self, dtype: type) -> None:
        super().__init__(Passes(identities=False))
        self._rng, self._dtype = np.random.default_rng(0), dtype

    def node(self, operation: Operation, *args: Node) -> Node:
        if not isinstance(operation, Elementwise) or (
            all(arg.value is not None for arg in args) and not _is_series(operation.name)
        ):
            return super().node(operation, *args)
        rounded = _Rounded(operation.name)
        rounded.rng, rounded.dtype = self._rng, self._dtype
        return self._intern(rounded, args, None)


class AsWritten:
    """The terms among `keys`, without identities, in arithmetic of this `dtype`.

    The graph is built when it is first needed, and evaluated in NumPy. A model with a `while` loop
    gives no trials, since with noise the loop might never end.
    """

    def __init__(self, traced: Traced, keys: Sequence[Key], dtype: type = np.float64) -> None:
        self._traced, self._keys, self._f = traced, keys, _RoundingBuilder(dtype)

    @functools.cached_property
    def _lowered(self) -> tuple[dict[Key, Node], Sequence[Node]]:
        lowered = self._traced.lower(self._f, self._keys)
        outputs = lowered.outputs.items()
        nodes = {key: x.node for key, x in outputs if key[0] in SUMMED and isinstance(x, Tensor)}
        terms = prune(self._f, list(nodes.values()))
        if any(isinstance(node.operation, While) for node in order(terms)):
            return {}, []
        return dict(zip(nodes, terms, strict=True)), lowered.params

    @functools.cached_property
    def _value_and_gradient(self) -> tuple[Node, Node]:
        f, (terms, params) = self._f, self._lowered
        value = total(f, [*map(f.sum, terms.values())], 1)
        return value, f.concat(vjp(f, [value], [f.const(1.0)], params))

    def _flat(self, point: Tensors) -> np.ndarray:
        return self._traced.join(self._traced.split(np.zeros(self._traced.size)) | point)

    def trials(self, point: Tensors) -> list[Evaluation]:
        """Results at `point` that differ only in how each operation was rounded."""
        if not self._lowered[0]:
            return []
        value, gradient = self._value_and_gradient
        found = (evaluate([value, gradient], self._flat(point)) for _ in range(_TRIALS))
        results = [(float(each[value][0]), self._traced.split(each[gradient])) for each in found]
        return results + self._beyond_clips(value, self._flat(point))

    def _beyond_clips(self, value: Node, x: np.ndarray) -> list[Evaluation]:
        """Where a probability is at NumPyro's clip, up to rounding, what the identities give.

        Such a clip stands for digits that are lost, but no rounding shows how many.
        """
        clips = [node for node in order([value]) if is_rounding_clip(node)]
        at = evaluate(clips, x)
        if not any(np.isclose(at[clip], at[clip.args[1]], 1e-12, 0).any() for clip in clips):
            return []
        lowered = self._traced.lower(f := Builder(Passes()), self._keys)
        outputs = [t for key, t in lowered.outputs.items() if key[0] in SUMMED]
        found = differentiate(f, [t.node for t in outputs if isinstance(t, Tensor)], lowered.params)
        at = evaluate([found.value, found.gradient], x)
        return [(float(at[found.value][0]), self._traced.split(at[found.gradient]))]

    def term_trials(self, x: np.ndarray) -> Iterator[dict[Key, np.ndarray]]:
        """The same for the flattened elements of each term, at the flat vector `x`."""
        terms = self._lowered[0]
        for _ in range(_TRIALS if terms else 0):
            values = evaluate(terms.values(), x)
            yield {key: values[term] for key, term in terms.items()}

    def breaks_down(self, point: Tensors) -> bool:
        """Whether the value can come out infinite or NaN, and not for leaving a support."""
        terms = list(self._lowered[0].values())
        for _ in range(_TRIALS):
            values = evaluate(terms, self._flat(point))
            if faults := [fault for term in terms if (fault := find_fault(term, values))]:
                return all(fault.cause != GUARD_FAILED for fault in faults)
        return False
