"""Some outputs of a traced function at many points, without XLA where the IR can."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np

from pullback.bayes.model.tracing.checks import check_outputs
from pullback.bayes.model.tracing.traced import Key, Traced
from pullback.ir.backends.interpreter import Interpreter
from pullback.ir.build import Builder
from pullback.ir.codegen.program import build_program
from pullback.ir.lowering.values import Tensor
from pullback.ir.passes import Passes
from pullback.ir.transforms.rewrites.prune import prune
from pullback.native.precision import in_precision

Values = Mapping[str, np.ndarray]
"""By site, (draws, ...)."""

CHUNK_CELLS = 1 << 22


def count_of(draws: Values) -> int:
    return len(next(iter(draws.values())))


def chunks(count: int, cells: int) -> Iterator[slice]:
    """Slices of `count` items, so many at a time that `cells` for each take bounded memory."""
    size = max(1, CHUNK_CELLS // max(1, cells))
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


class Outputs:
    """Call it with flat vectors as rows. With `elements`, each output is flattened and cut to
    those, and the interpreter computes no others."""

    def __init__(
        self, traced: Traced, keys: Sequence[Key], elements: np.ndarray | None = None
    ) -> None:
        self._avals, self._elements = {key: traced.aval(key) for key in keys}, elements
        self._traced, f = traced, Builder(Passes())
        outputs = traced.lower(f, keys).outputs
        check_outputs(outputs)
        self._native = {key: v.node for key, v in outputs.items() if isinstance(v, Tensor)}
        if elements is not None:
            cut = prune(f, [f.gather(node, elements) for node in self._native.values()])
            self._native = dict(zip(self._native, cut, strict=True))
        joined = f.concat(list(self._native.values()))
        self._program = build_program(f.const(0.0), joined, traced.size, f.passes)
        self._others = [key for key in outputs if key not in self._native]
        self._by_jax = jax.jit(jax.vmap(traced.by_jax(self._others)))
        in_jax = sum(math.prod(self._avals[key].shape) for key in self._others)
        self.cells = traced.size + joined.size + in_jax
        """The numbers that one point takes in memory."""

    def __call__(self, xs: np.ndarray) -> dict[Key, np.ndarray]:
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
        """For `count` draws of the inputs, a few at a time. An input that `values` lacks is zero.

        The interpreter skips a point that is not finite, so such a draw's real outputs are NaN.
        """
        results: dict[Key, np.ndarray] = {}
        for rows in chunks(count, self.cells):
            xs = np.zeros((rows.stop - rows.start, self._traced.size))
            for name, piece in self._traced.split(xs).items():
                if name in values:
                    piece[...] = values[name][rows]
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
