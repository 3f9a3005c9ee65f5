"""Batch norm and max pooling, over channels-last images with whole vectors of channels.

The last argument of a handler is the plan, which starts with the number of threads.
"""

import math
from typing import Any

from pullback.models.kernels.panels import share
from pullback.models.kernels.strips import clear
from pullback.native.call_frame import argument, dimensions, only_asks_version, result, table
from pullback.native.pages import prefer_huge_pages
from pullback.native.threads import in_parallel
from pullback.native.vector import LANES, at, internal, intrinsic, load, splat, store


@intrinsic
def _larger(_: Any, best: Any, x: Any) -> Any:
    """The maximum, or NaN if either is."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        best, x = arguments
        wins = builder.or_(builder.fcmp_ordered(">", x, best), builder.fcmp_unordered("!=", x, x))
        return builder.select(wins, x, best)

    return x(x, x), emit


@intrinsic
def _where_equal(_: Any, x: Any, y: Any, chosen: Any) -> Any:
    """`chosen` in those lanes, and zero in the others."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        x, y, chosen = arguments
        return builder.select(builder.fcmp_ordered("==", x, y), chosen, chosen.type(None))

    return x(x, x, x), emit


@internal
def _moments(frame: Any, thread: int) -> None:
    """A block is read twice, the second time from the cache."""
    plan, rows, channels = table(frame, 1), dimensions(frame, 0)[0], dimensions(frame, 0)[1]
    low, high = share(plan[1], thread, plan[0])
    for block in range(low, high):
        first, last = share(rows, block, plan[1])
        mean = at(result(frame, 0), 2 * block * channels)
        squares, x = at(mean, channels), argument(frame, 0)
        clear(mean, 2 * channels)
        for row in range(first, last):
            for c in range(0, channels, LANES):
                store(mean, c, load(mean, c) + load(x, row * channels + c))
        for c in range(0, channels, LANES):
            centre, total = load(mean, c) / splat(x, last - first), splat(x, 0)
            for row in range(first, last):
                deviation = load(x, row * channels + c) - centre
                total = total + deviation * deviation
            store(mean, c, centre)
            store(squares, c, total)


@internal
def _rectify(frame: Any, thread: int) -> None:
    rows, channels = dimensions(frame, 0)[0], dimensions(frame, 0)[1]
    x, y = argument(frame, 0), result(frame, 0)
    mean, factor, bias = argument(frame, 1), argument(frame, 2), argument(frame, 3)
    first, last = share(rows, thread, table(frame, 4)[0])
    for row in range(first, last):
        for c in range(0, channels, LANES):
            value = (load(x, row * channels + c) - load(mean, c)) * load(factor, c) + load(bias, c)
            store(y, row * channels + c, _larger(splat(x, 0), value))


@internal
def _adjoint_sums(frame: Any, thread: int) -> None:
    plan, rows, channels = table(frame, 3), dimensions(frame, 0)[0], dimensions(frame, 0)[1]
    x, g, mean = argument(frame, 0), argument(frame, 1), argument(frame, 2)
    low, high = share(plan[1], thread, plan[0])
    for block in range(low, high):
        first, last = share(rows, block, plan[1])
        plain = at(result(frame, 0), 2 * block * channels)
        weighted = at(plain, channels)
        clear(plain, 2 * channels)
        for row in range(first, last):
            for c in range(0, channels, LANES):
                term, deviation = (
                    load(g, row * channels + c),
                    load(x, row * channels + c) - load(mean, c),
                )
                store(plain, c, load(plain, c) + term)
                store(weighted, c, load(weighted, c) + term * deviation)


@internal
def _covered(plan: Any, output: int, side: int) -> tuple[int, int]:
    """The rows or columns of the input in a window. The plan has its size, stride and padding."""
    start = output * plan[2] - plan[3]
    return max(start, 0), min(start + plan[1], side)


@internal
def _pool(frame: Any, thread: int) -> None:
    plan, sizes, x, y = table(frame, 1), dimensions(frame, 0), argument(frame, 0), result(frame, 0)
    height, width, channels, rows, columns = sizes[1], sizes[2], sizes[3], plan[4], plan[5]
    low, high = share(sizes[0] * rows, thread, plan[0])
    for line in range(low, high):
        image = at(x, line // rows * height * width * channels)
        top, bottom = _covered(plan, line % rows, height)
        for column in range(columns):
            left, right = _covered(plan, column, width)
            for c in range(0, channels, LANES):
                best = splat(x, -math.inf)
                for i in range(top, bottom):
                    for j in range(left, right):
                        best = _larger(best, load(image, (i * width + j) * channels + c))
                store(y, (line * columns + column) * channels + c, best)


@internal
def _unpool(frame: Any, thread: int) -> None:
    """A thread takes whole images, since windows overlap."""
    plan, sizes, y, g = (
        table(frame, 3),
        dimensions(frame, 0),
        argument(frame, 1),
        argument(frame, 2),
    )
    height, width, channels, rows, columns = sizes[1], sizes[2], sizes[3], plan[4], plan[5]
    low, high = share(sizes[0], thread, plan[0])
    for image in range(low, high):
        start, cleared = image * height * width * channels, 0
        x, dx = at(argument(frame, 0), start), at(result(frame, 0), start)
        for row in range(rows):
            top, bottom = _covered(plan, row, height)
            end = (height if row == rows - 1 else bottom) * width * channels
            clear(at(dx, cleared), end - cleared)
            cleared = end
            for column in range(columns):
                left, right = _covered(plan, column, width)
                for c in range(0, channels, LANES):
                    output = ((image * rows + row) * columns + column) * channels + c
                    best, unclaimed = load(y, output), load(g, output)
                    for i in range(top, bottom):
                        for j in range(left, right):
                            place = (i * width + j) * channels + c
                            claimed = _where_equal(load(x, place), best, unclaimed)
                            store(dx, place, load(dx, place) + claimed)
                            unclaimed = unclaimed - claimed


_moments_all, _adjoint_sums_all = in_parallel(_moments), in_parallel(_adjoint_sums)
_pool_all, _unpool_all = in_parallel(_pool), in_parallel(_unpool)
_rectify_all = in_parallel(_rectify)


def moments(frame: Any) -> int:
    """From x (rows, C), the means and the sums of squared deviations of the plan's blocks."""
    if not only_asks_version(frame):
        _moments_all(frame, table(frame, 1)[0])
    return 0


def rectify(frame: Any) -> int:
    """From x, a mean, a factor and a bias, the positive part of (x - mean) factor + bias."""
    if not only_asks_version(frame):
        prefer_huge_pages(frame, 1)
        _rectify_all(frame, table(frame, 4)[0])
    return 0


def adjoint_sums(frame: Any) -> int:
    """From x, g and a mean, each block's sums of g and of g (x - mean)."""
    if not only_asks_version(frame):
        _adjoint_sums_all(frame, table(frame, 3)[0])
    return 0


def pool(frame: Any) -> int:
    """From x, the maxima. The plan ends with their rows and columns."""
    if not only_asks_version(frame):
        prefer_huge_pages(frame, 1)
        _pool_all(frame, table(frame, 1)[0])
    return 0


def unpool(frame: Any) -> int:
    """From x, the maxima and their adjoint, that of x. The first of equal maxima gets it."""
    if not only_asks_version(frame):
        prefer_huge_pages(frame, 1)
        _unpool_all(frame, table(frame, 3)[0])
    return 0
