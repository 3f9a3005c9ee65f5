"""Winograd's 3 x 3 convolution, whose transforms and products share the caches.

`cnn/winograd.py` has the method. Images are (B, H, W, C), and both counts of channels are multiples
of 64. A thread takes a block of tiles at a time, and transforms the filters 64 x 64 channels at a
time as it needs them, so nothing transformed goes to main memory.

The last argument of a handler is the plan: threads, parts of the tiles, most tiles in a block,
scratch elements of a thread, and padding. Threads that have the same tiles share out the panels of
output channels. The first result is scratch memory.
"""

from typing import Any

from pullback.models.kernels.panels import PANEL, multiply, share
from pullback.models.kernels.strips import clear
from pullback.native.call_frame import argument, dimensions, only_asks_version, result, table
from pullback.native.pages import prefer_huge_pages
from pullback.native.threads import in_parallel
from pullback.native.vector import LANES, at, internal, load, splat, store

# Pitches have a vector to spare: at a power of two, rows would evict each other from the cache.
_FILTERS = PANEL * PANEL + LANES
_ROW = 6 * LANES
_STAGE = 6 * _ROW


def workspace(block: int, channels: int) -> int:
    return 2 * _STAGE + 36 * (_FILTERS + block * (PANEL + channels + LANES) + 2 * LANES)


@internal
def _input_line(y: Any, step: int, x: Any, pitch: int) -> None:
    """Bᵀ x."""
    x0, x1, x2 = load(x, 0), load(x, pitch), load(x, 2 * pitch)
    x3, x4, x5 = load(x, 3 * pitch), load(x, 4 * pitch), load(x, 5 * pitch)
    two, four = splat(x, 2), splat(x, 4)
    a, b, c, d = x4 - four * x2, x3 - four * x1, x4 - x2, x3 - x1
    store(y, 0, four * (x0 - x2) + c)
    store(y, step, a + b)
    store(y, 2 * step, a - b)
    store(y, 3 * step, c + two * d)
    store(y, 4 * step, c - two * d)
    store(y, 5 * step, x5 - x3 - four * d)


@internal
def _output_line(y: Any, step: int, x: Any, pitch: int) -> None:
    """Aᵀ x."""
    x1, x2, x3, x4 = load(x, pitch), load(x, 2 * pitch), load(x, 3 * pitch), load(x, 4 * pitch)
    a, b, c, d = x1 + x2, x1 - x2, x3 + x4, x3 - x4
    store(y, 0, load(x, 0) + a + c)
    store(y, step, b + splat(x, 2) * d)
    store(y, 2 * step, a + splat(x, 4) * c)
    store(y, 3 * step, b + splat(x, 8) * d + load(x, 5 * pitch))


@internal
def _adjoint_line(y: Any, step: int, x: Any, pitch: int) -> None:
    """A x."""
    x0, x1, x2, x3 = load(x, 0), load(x, pitch), load(x, 2 * pitch), load(x, 3 * pitch)
    a, b, c, d = x0 + x2, x1 + x3, x0 + splat(x, 4) * x2, splat(x, 2) * x1 + splat(x, 8) * x3
    store(y, 0, x0)
    store(y, step, a + b)
    store(y, 2 * step, a - b)
    store(y, 3 * step, c + d)
    store(y, 4 * step, c - d)
    store(y, 5 * step, x3)


@internal
def _filter_line(y: Any, step: int, x: Any, pitch: int) -> None:
    """G x."""
    x0, x1, x2 = load(x, 0), load(x, pitch), load(x, 2 * pitch)
    a, b = (x0 + x2) * splat(x, -1 / 6), x1 * splat(x, -1 / 6)
    c, d = x0 * splat(x, 1 / 24) + x2 * splat(x, 1 / 6), x1 * splat(x, 1 / 12)
    store(y, 0, x0 * splat(x, 1 / 4))
    store(y, step, a + b)
    store(y, 2 * step, a - b)
    store(y, 3 * step, c + d)
    store(y, 4 * step, c - d)
    store(y, 5 * step, x2)


@internal
def _gradient_line(x: Any, pitch: int) -> Any:
    """Gᵀ x."""
    x1, x2, x3, x4 = load(x, pitch), load(x, 2 * pitch), load(x, 3 * pitch), load(x, 4 * pitch)
    a, c = (x1 + x2) * splat(x, -1 / 6), (x3 + x4) * splat(x, 1 / 24)
    return (
        load(x, 0) * splat(x, 1 / 4) + a + c,
        (x2 - x1) * splat(x, 1 / 6) + (x3 - x4) * splat(x, 1 / 12),
        a + splat(x, 4) * c + load(x, 5 * pitch),
    )


@internal
def _place(tile: int, height: int, width: int) -> tuple[int, int, int]:
    """The image of a tile, and its first row and column among outputs of this size."""
    rows, columns = (height + 3) // 4, (width + 3) // 4
    return tile // (rows * columns), tile // columns % rows * 4, tile % columns * 4


@internal
def _window(stage: Any, x: Any, shape: Any, corner: Any, side: int) -> Any:
    """A square of pixels and its two pitches: in place, or staged with zeros beyond the edges."""
    (height, width, channels), (top, left) = shape, corner
    if top >= 0 and left >= 0 and top + side <= height and left + side <= width:
        return at(x, (top * width + left) * channels), width * channels, channels
    clear(stage, side * _ROW)
    for i in range(max(0, -top), min(side, height - top)):
        for j in range(max(0, -left), min(side, width - left)):
            store(stage, i * _ROW + j * LANES, load(x, ((top + i) * width + left + j) * channels))
    return stage, _ROW, LANES


@internal
def _inputs(v: Any, step: int, stage: Any, frame: Any, first: int, count: int) -> None:
    """Bᵀ d B of a block of the first argument, as (36, tiles, channels)."""
    sizes, padding, half = dimensions(frame, 0), table(frame, 2)[4], at(stage, _STAGE)
    shape = height, width, channels = sizes[1], sizes[2], sizes[3]
    for t in range(count):
        image, top, left = _place(first + t, height + 2 * padding - 2, width + 2 * padding - 2)
        x = at(argument(frame, 0), image * height * width * channels)
        for c in range(0, channels, LANES):
            d, down, across = _window(stage, at(x, c), shape, (top - padding, left - padding), 6)
            for i in range(6):
                _input_line(at(half, i * _ROW), LANES, at(d, i * down), across)
            target = at(v, t * (channels + LANES) + c)
            for j in range(6):
                _input_line(at(target, j * step), 6 * step, at(half, j * LANES), _ROW)


@internal
def _filters(u: Any, half: Any, w: Any, channels: int, outputs: int) -> None:
    """G w Gᵀ of 64 x 64 channels, as 36 panels."""
    tap = channels * outputs
    for c in range(PANEL):
        for o in range(0, PANEL, LANES):
            for i in range(3):
                _filter_line(at(half, i * _ROW), LANES, at(w, 3 * i * tap + c * outputs + o), tap)
            for j in range(6):
                target = at(u, j * _FILTERS + c * PANEL + o)
                _filter_line(target, 6 * _FILTERS, at(half, j * LANES), _ROW)


@internal
def _outputs(y: Any, shape: Any, stage: Any, m: Any, step: int, first: int, count: int) -> None:
    """Aᵀ m A of a block, into 64 channels of y."""
    (height, width, outputs), half = shape, at(stage, _STAGE)
    for t in range(count):
        image, top, left = _place(first + t, height, width)
        rows, columns = min(4, height - top), min(4, width - left)
        for o in range(0, PANEL, LANES):
            for j in range(6):
                _output_line(at(half, j * LANES), _ROW, at(m, j * step + t * PANEL + o), 6 * step)
            for i in range(rows):
                line = at(y, ((image * height + top + i) * width + left) * outputs + o)
                if columns == 4:
                    _output_line(line, outputs, at(half, i * _ROW), LANES)
                    continue
                _output_line(stage, LANES, at(half, i * _ROW), LANES)
                for j in range(columns):
                    store(line, j * outputs, load(stage, j * LANES))


@internal
def _adjoints(m: Any, step: int, stage: Any, g: Any, shape: Any, first: int, count: int) -> None:
    """A g Aᵀ of a block of 64 channels of g, as 36 panels."""
    (height, width, outputs), half = shape, at(stage, _STAGE)
    for t in range(count):
        image, top, left = _place(first + t, height, width)
        for o in range(0, PANEL, LANES):
            pixels = at(g, image * height * width * outputs + o)
            d, down, across = _window(stage, pixels, shape, (top, left), 4)
            for i in range(4):
                _adjoint_line(at(half, i * _ROW), LANES, at(d, i * down), across)
            for j in range(6):
                _adjoint_line(at(m, j * step + t * PANEL + o), 6 * step, at(half, j * LANES), _ROW)


@internal
def _add_gradient(w: Any, half: Any, u: Any, channels: int, outputs: int) -> None:
    """Add Gᵀ u G to 64 x 64 channels of w."""
    tap = channels * outputs
    for c in range(PANEL):
        for o in range(0, PANEL, LANES):
            for j in range(6):
                line = _gradient_line(at(u, j * _FILTERS + c * PANEL + o), 6 * _FILTERS)
                for i in range(3):
                    store(half, i * _ROW + j * LANES, line[i])
            for i in range(3):
                line = _gradient_line(at(half, i * _ROW), LANES)
                for j in range(3):
                    place = (3 * i + j) * tap + c * outputs + o
                    store(w, place, load(w, place) + line[j])


@internal
def _job(frame: Any, thread: int) -> Any:
    """The outputs' shape; this thread's tiles, blocks and channels; and its scratch memory."""
    plan, sizes, outputs = table(frame, 2), dimensions(frame, 0), dimensions(frame, 1)[3]
    shape = height, width, _ = sizes[1] + 2 * plan[4] - 2, sizes[2] + 2 * plan[4] - 2, outputs
    tiles = sizes[0] * ((height + 3) // 4) * ((width + 3) // 4)
    first, last = share(tiles, thread % plan[1], plan[1])
    low, high = share(outputs // PANEL, thread // plan[1], plan[0] // plan[1])
    steps = plan[2] * PANEL + LANES, plan[2] * (sizes[3] + LANES) + LANES
    stage = at(result(frame, 0), thread * plan[3])
    u = at(stage, 2 * _STAGE)
    m = at(u, 36 * _FILTERS)
    blocks = first, last - first, (last - first + plan[2] - 1) // plan[2]
    return shape, blocks, (low * PANEL, high * PANEL), (stage, u, m, at(m, 36 * steps[0])), steps


@internal
def _convolve(frame: Any, thread: int) -> None:
    shape, (start, tiles, blocks), (low, high), (stage, u, m, v), steps = _job(frame, thread)
    w, channels, outputs, held = argument(frame, 1), dimensions(frame, 0)[3], shape[2], -1
    for block in range(blocks):
        first, last = share(tiles, block, blocks)
        count = last - first
        _inputs(v, steps[1], stage, frame, start + first, count)
        for o in range(low, high, PANEL):
            for c in range(0, channels, PANEL):
                if held != c * outputs + o:
                    held = c * outputs + o
                    _filters(u, stage, at(w, held), channels, outputs)
                for p in range(36):
                    sums, a, b = at(m, p * steps[0]), at(v, p * steps[1] + c), at(u, p * _FILTERS)
                    multiply(sums, PANEL, a, (channels + LANES, 1), b, (count, PANEL), c > 0)
            _outputs(at(result(frame, 1), o), shape, stage, m, steps[0], start + first, count)


@internal
def _filter_gradient(frame: Any, thread: int) -> None:
    shape, (start, tiles, blocks), (low, high), (stage, u, m, v), steps = _job(frame, thread)
    g, channels, outputs = argument(frame, 1), dimensions(frame, 0)[3], shape[2]
    w = at(result(frame, 1), thread % table(frame, 2)[1] * 9 * channels * outputs)
    for row in range(9 * channels):
        clear(at(w, row * outputs + low), high - low)
    for block in range(blocks):
        first, last = share(tiles, block, blocks)
        count = last - first
        _inputs(v, steps[1], stage, frame, start + first, count)
        for o in range(low, high, PANEL):
            _adjoints(m, steps[0], stage, at(g, o), shape, start + first, count)
            for c in range(0, channels, PANEL):
                for p in range(36):
                    sums, a, b = at(u, p * _FILTERS), at(v, p * steps[1] + c), at(m, p * steps[0])
                    multiply(sums, PANEL, a, (1, channels + LANES), b, (PANEL, count), False)
                _add_gradient(at(w, c * outputs + o), stage, u, channels, outputs)


_convolve_all, _filter_gradient_all = in_parallel(_convolve), in_parallel(_filter_gradient)


def convolve(frame: Any) -> int:
    """From x and w, y."""
    if not only_asks_version(frame):
        prefer_huge_pages(frame, 2)
        _convolve_all(frame, table(frame, 2)[0])
    return 0


def filter_gradient(frame: Any) -> int:
    """From x and the adjoint of y, that of w for each part of the tiles."""
    if not only_asks_version(frame):
        prefer_huge_pages(frame, 2)
        _filter_gradient_all(frame, table(frame, 2)[0])
    return 0
