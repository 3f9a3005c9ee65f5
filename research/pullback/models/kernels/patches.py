"""Convolution as a product with patches, which are copied a block at a time.

Images are (B, H, W, C), and the outputs' channels are a multiple of 64. The last argument of a
handler is the plan: threads, most pixels in a block, and scratch elements of a thread; the window's
size, stride and padding; the input's H, W and C; and the output's H and W. The first result is
scratch memory.
"""

from typing import Any

from pullback.models.kernels.panels import PANEL, multiply, pack, share
from pullback.models.kernels.strips import clear
from pullback.native.call_frame import argument, dimensions, only_asks_version, result, table
from pullback.native.pages import prefer_huge_pages
from pullback.native.threads import in_parallel
from pullback.native.vector import LANES, at, internal, load, store

_DEPTH = 160  # rows of a panel


def workspace(block: int, depth: int) -> int:
    return _DEPTH * PANEL + -(-block * (depth + LANES) // LANES) * LANES


@internal
def _job(frame: Any, thread: int) -> Any:
    """The pixels of one image's output, a patch's numbers, and this thread's panel and patches."""
    plan = table(frame, 2)
    panel = at(result(frame, 0), thread * plan[2])
    return plan[9] * plan[10], plan[3] * plan[3] * plan[8], panel, at(panel, _DEPTH * PANEL)


@internal
def _window(plan: Any, pixel: int) -> Any:
    """Where an output pixel's window starts, and its rows and numbers of a row in the image."""
    size, stride, padding, height, width = plan[3], plan[4], plan[5], plan[6], plan[7]
    line, column = divmod(pixel, plan[10])
    image, row = divmod(line, plan[9])
    top, left = row * stride - padding, column * stride - padding
    rows = max(0, -top), min(size, height - top)
    numbers = max(0, -left) * plan[8], min(size, width - left) * plan[8]
    return ((image * height + top) * width + left) * plan[8], rows, numbers


@internal
def _gather(patches: Any, x: Any, plan: Any, first: int, count: int) -> None:
    size, run = plan[3], plan[3] * plan[8]
    for p in range(count):
        corner, (top, bottom), (low, high) = _window(plan, first + p)
        patch = at(patches, p * (size * run + LANES))
        if bottom - top < size or high - low < run:
            clear(patch, size * run)
        for i in range(top, bottom):
            source, target = at(x, corner + i * plan[7] * plan[8]), at(patch, i * run)
            if high - low < LANES:
                for j in range(low, high):
                    target[j] = source[j]
                continue
            for j in range(low, high, LANES):
                start = min(j, high - LANES)  # the last vector may overlap the one before
                store(target, start, load(source, start))


@internal
def _scatter(x: Any, patches: Any, plan: Any, first: int, count: int) -> None:
    size, run = plan[3], plan[3] * plan[8]
    for p in range(count):
        corner, (top, bottom), (low, high) = _window(plan, first + p)
        patch = at(patches, p * (size * run + LANES))
        for i in range(top, bottom):
            source, target = at(patch, i * run), at(x, corner + i * plan[7] * plan[8])
            for j in range(low, high, LANES):
                store(target, j, load(target, j) + load(source, j))


@internal
def _product(
    c: Any, pitch: int, a: Any, pitches: Any, b: Any, sides: Any, panel: Any, add: bool
) -> None:
    """Set c to a @ b, or add that, for a dense b."""
    rows, inner, width = sides
    pieces = (inner + _DEPTH - 1) // _DEPTH
    for piece in range(pieces):
        k, end = share(inner, piece, pieces)
        for j in range(0, width, PANEL):
            pack(panel, at(b, k * width + j), width, end - k)
            factor = at(a, k * pitches[1])
            multiply(at(c, j), pitch, factor, pitches, panel, (rows, end - k), add or k > 0)


@internal
def _convolve(frame: Any, thread: int) -> None:
    plan, (pixels, depth, panel, patches) = table(frame, 2), _job(frame, thread)
    x, w, outputs = argument(frame, 0), argument(frame, 1), dimensions(frame, 1)[3]
    start, end = share(dimensions(frame, 0)[0] * pixels, thread, plan[0])
    for first in range(start, end, plan[1]):
        count, y = min(plan[1], end - first), at(result(frame, 1), first * outputs)
        _gather(patches, x, plan, first, count)
        _product(y, outputs, patches, (depth + LANES, 1), w, (count, depth, outputs), panel, False)


@internal
def _input_gradient(frame: Any, thread: int) -> None:
    """A thread takes whole images, since windows overlap."""
    plan, (pixels, depth, panel, patches) = table(frame, 2), _job(frame, thread)
    x, turned, outputs = result(frame, 1), argument(frame, 1), dimensions(frame, 0)[3]
    start, end = share(dimensions(frame, 0)[0], thread, plan[0])
    image = plan[6] * plan[7] * plan[8]
    clear(at(x, start * image), (end - start) * image)
    for first in range(start * pixels, end * pixels, plan[1]):
        count, g = min(plan[1], end * pixels - first), at(argument(frame, 0), first * outputs)
        sides = count, outputs, depth
        _product(patches, depth + LANES, g, (outputs, 1), turned, sides, panel, False)
        _scatter(x, patches, plan, first, count)


@internal
def _filter_gradient(frame: Any, thread: int) -> None:
    plan, (pixels, depth, panel, patches) = table(frame, 2), _job(frame, thread)
    x, outputs = argument(frame, 0), dimensions(frame, 1)[3]
    w = at(result(frame, 1), thread * depth * outputs)
    start, end = share(dimensions(frame, 0)[0] * pixels, thread, plan[0])
    clear(w, depth * outputs)
    for first in range(start, end, plan[1]):
        count, g = min(plan[1], end - first), at(argument(frame, 1), first * outputs)
        _gather(patches, x, plan, first, count)
        _product(w, outputs, patches, (1, depth + LANES), g, (depth, count, outputs), panel, True)


_convolve_all, _filter_gradient_all = in_parallel(_convolve), in_parallel(_filter_gradient)
_input_gradient_all = in_parallel(_input_gradient)


def convolve(frame: Any) -> int:
    """From x and w, y."""
    if not only_asks_version(frame):
        prefer_huge_pages(frame, 2)
        _convolve_all(frame, table(frame, 2)[0])
    return 0


def input_gradient(frame: Any) -> int:
    """From the adjoint of y and w as (O, K, K, C), that of x. C is a multiple of 64."""
    if not only_asks_version(frame):
        prefer_huge_pages(frame, 2)
        _input_gradient_all(frame, table(frame, 2)[0])
    return 0


def filter_gradient(frame: Any) -> int:
    """From x and the adjoint of y, each thread's part of that of w."""
    if not only_asks_version(frame):
        prefer_huge_pages(frame, 2)
        _filter_gradient_all(frame, table(frame, 2)[0])
    return 0
