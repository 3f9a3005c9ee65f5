"""Operations on strips: matrices of 16 columns, so that a row is one vector.

A matrix is a pointer and a pitch, the elements from one row to the next. A dense strip has a pitch
of 16 and is given by its pointer alone.
"""

import math
from typing import Any

from pullback.native.vector import (
    LANES,
    TILE,
    at,
    exp,
    internal,
    load,
    maximum,
    splat,
    store,
    turn_tile,
)


@internal
def clear(target: Any, size: int) -> None:
    for i in range(0, size, LANES):
        store(target, i, splat(target, 0))


@internal
def copy(target: Any, pitch: int, source: Any, source_pitch: int, rows: int, scale: Any) -> None:
    for i in range(rows):
        store(target, i * pitch, load(source, i * source_pitch) * scale)


@internal
def transpose(
    target: Any, pitch: int, source: Any, source_pitch: int, rows: int, columns: int
) -> None:
    """`source` is (rows, columns), both multiples of eight."""
    for j in range(0, columns, TILE):
        for i in range(0, rows, TILE):
            tile = at(source, i * source_pitch + j)
            turn_tile(at(target, j * pitch + i), pitch, tile, source_pitch)


@internal
def rotate(
    target: Any, pitch: int, source: Any, source_pitch: int, rows: int, angles: Any, factors: Any
) -> None:
    """Turn row i with row i + rows / 2. `angles` holds a cosine and a sine row for each pair.

    `factors` multiply the two: they scale the result, and reverse the turn if their signs differ.
    """
    half = rows // 2
    for i in range(half):
        cos = load(angles, 2 * i * LANES) * splat(target, factors[0])
        sin = load(angles, (2 * i + 1) * LANES) * splat(target, factors[1])
        first, second = load(source, i * source_pitch), load(source, (i + half) * source_pitch)
        store(target, i * pitch, first * cos - second * sin)
        store(target, (i + half) * pitch, second * cos + first * sin)


@internal
def product(
    target: Any, pitch: int, a: Any, pitches: Any, b: Any, rows: int, depth: int, add: bool
) -> None:
    """Set a strip to a @ b, or add that to it. `rows` is a multiple of four.

    `a` is (rows, depth) with a pitch for each axis, and `b` a dense strip of `depth` rows.
    """
    down, across = pitches
    for i in range(0, rows, 4):
        sums, factors = at(target, i * pitch), at(a, i * down)
        s0 = s1 = s2 = s3 = splat(target, 0)
        if add:
            s0, s1 = load(sums, 0), load(sums, pitch)
            s2, s3 = load(sums, 2 * pitch), load(sums, 3 * pitch)
        for k in range(depth):
            row, column = load(b, k * LANES), at(factors, k * across)
            s0 = s0 + row * splat(target, column[0])
            s1 = s1 + row * splat(target, column[down])
            s2 = s2 + row * splat(target, column[2 * down])
            s3 = s3 + row * splat(target, column[3 * down])
        store(sums, 0, s0)
        store(sums, pitch, s1)
        store(sums, 2 * pitch, s2)
        store(sums, 3 * pitch, s3)


@internal
def causal_weights(scores: Any, rows: int) -> Any:
    """Softmax down a dense strip whose columns are the last 16 of its rows' positions.

    The scores become unnormalised weights, and the result is one over each column's sum.
    """
    diagonal = at(scores, (rows - LANES) * LANES)
    for key in range(LANES):
        for query in range(key):
            diagonal[key * LANES + query] = -math.inf
    peak, total = load(scores, 0), splat(scores, 0)
    for i in range(0, rows * LANES, LANES):
        peak = maximum(load(scores, i), peak)
    for i in range(0, rows * LANES, LANES):
        weight = exp(load(scores, i) - peak)
        store(scores, i, weight)
        total = total + weight
    return splat(scores, 1) / total


@internal
def softmax_adjoint(adjoint: Any, weights: Any, inverse: Any, rows: int) -> None:
    """From the adjoint of the probabilities, times `inverse`, to that of the scores, in place."""
    mean = splat(adjoint, 0)
    for i in range(0, rows * LANES, LANES):
        mean = mean + load(weights, i) * load(adjoint, i)
    mean = mean * inverse
    for i in range(0, rows * LANES, LANES):
        store(adjoint, i, load(weights, i) * (load(adjoint, i) - mean))
