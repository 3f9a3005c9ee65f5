"""Some outputs of a traced function at many points, without XLA where the IR can."""

import copy
import itertools
import math
import threading
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np

from pullback.bayes.model.tracing.checks import check_outputs
from pullback.bayes.model.tracing.traced import Key, Traced
from pullback.ir.backends.interpreter import Interpreter
from pullback.ir.build import Builder
from pullback.ir.codegen.program import Program, build_program
from pullback.ir.graph import Node
from pullback.ir.lowering.values import Tensor
from pullback.ir.passes import Passes
from pullback.ir.transforms.rewrites.prune import prune
from pullback.native.precision import in_precision

Values = Mapping[str, np.ndarray]
"""By site, (draws, ...)."""

CHUNK_CELLS = 1 << 22

_BUILDING = threading.Lock()  # parts share the builder of the whole


def count_of(draws: Values) -> int:
    return len(next(iter(draws.values())))


def chunks(count: int, cells: int) -> Iterator[slice]:
    """Slices of `count` items, so many at a time that `cells` for each take bounded memory."""
    size = max(1, CHUNK_CELLS // max(1, cells))
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


class Outputs:
    """Call it with flat vectors as rows, from any thread."""

    def __init__(self, traced: Traced, keys: Sequence[Key]) -> None:
        self._avals = {key: traced.aval(key) for key in keys}
        self._traced, self._builder = traced, Builder(Passes())
        outputs = traced.lower(self._builder, keys).outputs
        check_outputs(outputs)
        self._native = {key: v.node for key, v in outputs.items() if isinstance(v, Tensor)}
        self._others = [key for key in outputs if key not in self._native]
        self._by_jax = jax.jit(jax.vmap(traced.by_jax(self._others)))
        self._elements: np.ndarray | None = None
        self._program: Program | None = None

    @property
    def nodes(self) -> Mapping[Key, Node]:
        """Those of the outputs that the IR computes."""
        return self._native

    @property
    def cells(self) -> int:
        """The numbers that one point takes in memory."""
        in_jax = sum(math.prod(self._avals[key].shape) for key in self._others)
        return self._traced.size + sum(node.size for node in self._native.values()) + in_jax

    def only(self, elements: np.ndarray) -> "Outputs":
        """With each output flattened and cut to these. The interpreter computes no others."""
        f, part = self._builder, copy.copy(self)
        with _BUILDING:
            cut = prune(f, [f.gather(node, elements) for node in self._native.values()])
        part._native = dict(zip(self._native, cut, strict=True))
        part._elements, part._program = elements, None
        return part

    def points(self, values: Values, count: int) -> np.ndarray:
        """The flat vectors of `count` draws of the inputs. One that `values` lacks is zero."""
        xs = np.zeros((count, self._traced.size))
        for name, piece in self._traced.split(xs).items():
            if name in values:
                piece[...] = values[name]
        return xs

    def __call__(self, xs: np.ndarray) -> dict[Key, np.ndarray]:
        if self._program is None:
            with _BUILDING:
                f, size = self._builder, self._traced.size
                joined = f.concat(list(self._native.values()))
                self._program = build_program(f.const(0.0), joined, size, f.passes)
        flat = Interpreter(self._program).run_rows(xs)[1]
        ends = list(itertools.accumulate(node.size for node in self._native.values()))
        values = dict(zip(self._native, np.hsplit(flat, ends), strict=False))
        if self._others:
            with in_precision():
                for key, value in zip(self._others, self._by_jax(xs), strict=True):
                    rows = np.asarray(value).reshape(len(xs), math.prod(value.shape[1:]))
                    values[key] = rows if self._elements is None else rows[:, self._elements]
        return {
            key: np.array(
                values[key], np.float64 if aval.dtype.kind == "f" else aval.dtype
            ).reshape(len(xs), *(aval.shape if self._elements is None else self._elements.shape))
            for key, aval in self._avals.items()
        }

    def at(self, values: Values, count: int) -> dict[Key, np.ndarray]:
        """For `count` draws of the inputs, as `points` takes them, a few at a time.

        The interpreter skips a point that is not finite, so such a draw's real outputs are NaN.
        """
        results: dict[Key, np.ndarray] = {}
        for rows in chunks(count, self.cells):
            own = {name: values[name][rows] for name in self._traced.shapes if name in values}
            xs = self.points(own, rows.stop - rows.start)
            skipped = ~np.isfinite(xs).all(axis=1)
            for key, part in self(xs).items():
                if part.dtype.kind == "f":
                    part[skipped] = np.nan
                if len(part) == count:
                    results[key] = part
                    continue
                if key not in results:
                    results[key] = np.empty((count, *part.shape[1:]), part.dtype)
                results[key][rows] = part
        return results
