"""A sum of squared residuals that are linear in k unknowns, as k + 1 squares.

With mean A t + c, any centre t0, and the QR factor R of sqrt(w) [A | y - c - A t0],

    sum w (y - A t - c)² = |R[:, k] - R[:, :k] (t - t0)|².

A'A is never formed, so collinear columns lose no more digits than they do row by row. The centre
is a least-squares fit and its residual is a compensated sum, so a large offset in y is gone before
anything is rounded.

A mean such as b (t - m) takes a difference first, which A t undoes. That costs as many digits as A
is ill-conditioned, so such a mean is left alone unless A is well-conditioned.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Node, order
from pullback.ir.operations.products import Matvec
from pullback.ir.operations.ranges import is_moderate, may_regroup
from pullback.ir.operations.views import Gather
from pullback.ir.transforms.rewrites.costs import INSTRUCTION, cost_per_row

_MAX_WORK = 5e9  # rows times k², which is what a factorisation costs
_MAX_STEPS = 10_000
_CHUNK = 8192
_WELL_CONDITIONED = 1e3
_SPLITTER = 2.0**27 + 1


@dataclass(frozen=True)
class CompensatedSum:
    """A sum of products with twice the digits of float64 (Ogita, Rump and Oishi 2005, Dot2).

    It is `high + low`, where `low` collects what rounding took from `high`. NumPy's `longdouble`
    would not do: on Apple Silicon and Windows it is float64.
    """

    high: np.ndarray
    low: np.ndarray

    def plus_product(self, a: np.ndarray | float, b: np.ndarray | float) -> "CompensatedSum":
        (a_high, a_low), (b_high, b_low), product = _split(a), _split(b), a * b
        lost = a_low * b_low - (((product - a_high * b_high) - a_low * b_high) - a_high * b_low)
        high = self.high + product
        added = high - self.high
        lost = lost + ((self.high - (high - added)) + (product - added))
        return CompensatedSum(high, self.low + lost)

    def __getitem__(self, rows: slice) -> "CompensatedSum":
        return CompensatedSum(self.high[rows], self.low[rows])

    def rounded(self) -> np.ndarray:
        return self.high + self.low


def _split(a: np.ndarray | float) -> tuple[np.ndarray | float, np.ndarray | float]:
    """`a` as the sum of two halves of 26 bits, whose products are exact."""
    scaled = _SPLITTER * a
    high = scaled - (scaled - a)
    return high, a - high


@dataclass
class _Linear:
    """Parts (unknown, coefficients, source), each with a coefficient for each row, less `offset`.

    The source says how rows read the unknown: an index, a matrix, or empty for a scalar.
    `cancels` says that the model may subtract nearly equal values before it scales or adds.
    """

    offset: CompensatedSum
    cancels: bool = False
    parts: list[tuple[Node, np.ndarray, np.ndarray]] = field(default_factory=list)


def as_quadratic_form(
    f: Builder, mean: Node, rows: np.ndarray, weights: np.ndarray, data: tuple[np.ndarray, ...]
) -> Node | str:
    """A short vector whose squares add up as those of sqrt(weights) (sum(data) - mean[rows]) do.

    Or else the reason why there is none.
    """
    linear = _decompose(f, mean, rows)
    if linear is None:
        return "the mean is not linear in the parameters"
    unknowns = list(dict.fromkeys(unknown for unknown, _, _ in linear.parts))
    starts = np.cumsum([0, *(unknown.size for unknown in unknowns)])
    k, column = int(starts[-1]), dict(zip(unknowns, starts, strict=False))
    row_by_row = len(rows) * (cost_per_row(order([mean]))[mean] + 2)
    if (
        k * (k + 1) + 4 * INSTRUCTION > row_by_row
        or len(rows) * k * k > _MAX_WORK
        or k >= len(rows)
    ):
        return f"the mean has too many unknowns ({k:,}) for a quadratic form to pay"

    def design(chunk: slice) -> np.ndarray:
        own = rows[chunk]
        matrix = np.zeros((len(own), k))
        for unknown, coefficients, source in linear.parts:
            scale, start = (
                coefficients[chunk] if len(coefficients) > 1 else coefficients,
                column[unknown],
            )
            if source.ndim == 2:
                matrix[:, start : start + unknown.size] += scale[:, None] * source[own]
            else:
                matrix[np.arange(len(own)), start + (source[own] if len(source) else 0)] += scale
        return matrix

    def misfit(matrix: np.ndarray, chunk: slice) -> np.ndarray:
        rest = target[chunk]
        for entries, unknown in zip(matrix.T, centre, strict=True):
            rest = rest.plus_product(entries, -unknown)
        return rest.rounded()

    target = functools.reduce(lambda total, y: total.plus_product(y, 1.0), data, linear.offset)
    first = _factor(design, weights, lambda matrix, chunk: target[chunk].rounded())
    if not np.isfinite(first).all():
        return "its predictors are not all finite"
    # Cutting off weak directions keeps the centre, and so t - t0, no larger than the data need.
    norms = np.linalg.norm(first[:, :k], axis=0)
    norms[norms == 0] = 1
    fit, _, _, singular = np.linalg.lstsq(first[:, :k] / norms, first[:, k], rcond=1e-4)
    if linear.cancels and singular[0] > _WELL_CONDITIONED * singular[-1]:
        return "multiplying out a difference in the mean would lose digits: centre the predictor"
    centre = fit / norms
    factor = _factor(design, weights, misfit)
    moved = f("sub", f.concat(unknowns), centre)
    return f("sub", factor[:, k], f.matvec(factor[:, :k], moved))


def _factor(
    design: Callable[[slice], np.ndarray],
    weights: np.ndarray,
    last_column: Callable[[np.ndarray, slice], np.ndarray],
) -> np.ndarray:
    """R of the weighted rows, a chunk at a time so that the whole matrix is never held."""
    factors: list[Any] = []
    for start in range(0, len(weights), _CHUNK):
        matrix = design(chunk := slice(start, start + _CHUNK))
        block = np.column_stack([matrix, last_column(matrix, chunk)])
        factors = [np.linalg.qr(np.vstack([*factors, block * np.sqrt(weights[chunk, None])]), "r")]
    return factors[0]


def _decompose(f: Builder, mean: Node, rows: np.ndarray) -> _Linear | None:
    """Whatever is not a linear step from `mean` is an unknown, if it is a scalar or is indexed."""
    linear = _Linear(CompensatedSum(np.zeros(len(rows)), np.zeros(len(rows))))
    stack: list[tuple[Node, np.ndarray, Node | None]] = [(mean, np.ones(1), None)]
    for _ in range(_MAX_STEPS):
        if not stack:
            return linear if linear.parts else None
        node, scale, factor = stack.pop()
        if node.value is not None:
            values = node.value[rows] if node.size > 1 else node.value
            if factor is None:
                linear.offset = linear.offset.plus_product(-scale, values)
            else:
                linear.parts.append((factor, scale * values, np.zeros(0, int)))
        elif inner := node.size > 1 and list(_linear_step(f, node, rows, scale, factor)):
            stack += inner
            scaled = factor is not None or bool((scale != 1).any())
            on_data = any(arg.value is not None for arg in node.args)
            linear.cancels |= node.op == "sub" or (node.op == "add" and (scaled or on_data))
        elif read := _unknown(node):
            unknown, source = read
            if factor and source.ndim == 2 and not is_moderate(source):
                return None
            linear.parts.append((f("mul", unknown, factor) if factor else unknown, scale, source))
        else:
            return None
    return None


def _unknown(node: Node) -> tuple[Node, np.ndarray] | None:
    match node.operation:
        case Gather(source) | Matvec(source) if node.size > 1:
            return node.args[0], source
    return (node, np.zeros(0, int)) if node.size == 1 else None


def _linear_step(
    f: Builder, node: Node, rows: np.ndarray, scale: np.ndarray, factor: Node | None
) -> Iterator[tuple[Node, np.ndarray, Node | None]]:
    if node.op in ("add", "sub", "broadcast"):
        yield node.args[0], scale, factor
        if node.op != "broadcast":
            yield node.args[1], scale if node.op == "add" else -scale, factor
    elif node.op == "mul":
        for inner, outer in (node.args, node.args[::-1]):
            if outer.value is not None:
                if not is_moderate(outer):
                    return
                yield inner, scale * (outer.value[rows] if outer.size > 1 else outer.value), factor
                return
        if node.args[1].size == 1 and (factor is None or may_regroup(*node.args, factor)):
            yield node.args[0], scale, f("mul", factor, node.args[1]) if factor else node.args[1]
