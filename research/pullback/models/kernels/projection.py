"""y = wᵀ x for several matrices w and one x, and its adjoints, with sides in multiples of 16.

The products follow Goto and van de Geijn (2008): a block of the left factor stays in the second
cache, a strip of the right one in the first, and six rows of sums in registers. The first result of
each handler is `WORKSPACE` elements of scratch memory.

One call does all the products that are ready, as XLA hands whatever else is ready to other threads.
"""

from typing import Any

from pullback.models.kernels import strips
from pullback.native.call_frame import (
    argument,
    argument_count,
    dimensions,
    only_asks_version,
    result,
)
from pullback.native.vector import LANES, at, internal, load, splat, store

_DEPTH = 384
_BLOCK = 128 * _DEPTH
_STRIP = LANES * _DEPTH
WORKSPACE = _STRIP + _BLOCK


@internal
def _put(target: Any, offset: int, sums: Any, add: bool) -> None:
    store(target, offset, load(target, offset) + sums if add else sums)


@internal
def _strip(y: Any, width: int, a: Any, pitch: int, b: Any, shape: Any, add: bool) -> None:
    """16 columns of y from a dense strip `b`. `shape` is that of `a`."""
    rows, depth = shape
    sixes = rows // 12 * 12
    for i in range(0, sixes, 6):
        a0, a3 = at(a, i * pitch), at(a, (i + 3) * pitch)
        s0 = s1 = s2 = s3 = s4 = s5 = splat(y, 0)
        for k in range(depth):
            v = load(b, k * LANES)
            s0, s1 = s0 + v * splat(y, a0[k]), s1 + v * splat(y, a0[pitch + k])
            s2, s3 = s2 + v * splat(y, a0[2 * pitch + k]), s3 + v * splat(y, a3[k])
            s4, s5 = s4 + v * splat(y, a3[pitch + k]), s5 + v * splat(y, a3[2 * pitch + k])
        _put(y, i * width, s0, add)
        _put(y, (i + 1) * width, s1, add)
        _put(y, (i + 2) * width, s2, add)
        _put(y, (i + 3) * width, s3, add)
        _put(y, (i + 4) * width, s4, add)
        _put(y, (i + 5) * width, s5, add)
    rest = at(a, sixes * pitch)
    strips.product(at(y, sixes * width), width, rest, (pitch, 1), b, rows - sixes, depth, add)


@internal
def _multiply(work: Any, y: Any, factors: Any, turned: Any, sides: Any, add: bool) -> None:
    """Set y to the product of two factors, or add that. A turned one is stored transposed."""
    (left, right), (rows, inner, width) = factors, sides
    strip, block = work, at(work, _STRIP)
    for k in range(0, inner, _DEPTH):
        depth = min(_DEPTH, inner - k)
        most_rows = _BLOCK // depth // LANES * LANES
        for i in range(0, rows, most_rows):
            height = min(most_rows, rows - i)
            a, pitch = at(left, i * inner + k), inner
            if turned[0]:
                a, pitch = block, depth
                strips.transpose(a, pitch, at(left, k * rows + i), rows, depth, height)
            for j in range(0, width, LANES):
                if turned[1]:
                    strips.transpose(strip, LANES, at(right, j * inner + k), inner, LANES, depth)
                else:
                    strips.copy(strip, LANES, at(right, k * width + j), width, depth, splat(y, 1))
                _strip(at(y, i * width + j), width, a, pitch, strip, (height, depth), add or k > 0)


def forward(frame: Any) -> int:
    """From x and each w, each y."""
    if only_asks_version(frame):
        return 0
    work, x = result(frame, 0), argument(frame, 0)
    inputs, tokens = dimensions(frame, 0)[0], dimensions(frame, 0)[1]
    for i in range(1, argument_count(frame)):
        w, outputs = argument(frame, i), dimensions(frame, i)[1]
        _multiply(work, result(frame, i), (w, x), (True, False), (outputs, inputs, tokens), False)
    return 0


def backward(frame: Any) -> int:
    """From x, each w and the adjoint of each y, the adjoints of x and of each w."""
    if only_asks_version(frame):
        return 0
    work, x, d_x = result(frame, 0), argument(frame, 0), result(frame, 1)
    inputs, tokens = dimensions(frame, 0)[0], dimensions(frame, 0)[1]
    count = argument_count(frame) // 2
    for i in range(1, count + 1):
        w, outputs = argument(frame, i), dimensions(frame, i)[1]
        d_y, d_w = argument(frame, count + i), result(frame, 1 + i)
        _multiply(work, d_w, (x, d_y), (False, True), (inputs, tokens, outputs), False)
        _multiply(work, d_x, (w, d_y), (False, False), (inputs, outputs, tokens), i > 1)
    return 0
