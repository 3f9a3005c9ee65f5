"""Discrete Fourier transforms as short matrix products, in O(n log n) for any length.

A length is split into small factors (Cooley and Tukey 1965, in Stockham's order). Each stage is one
product with a constant matrix, so it runs in full vectors and needs no reverse rule of its own. A
large prime becomes a convolution (Bluestein 1970).

A signal is a pair of nodes, real and imaginary. Each is a matrix with a row for each sample, so
that the transforms of a batch lie side by side.
"""

import math

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Node
from pullback.ir.lowering.linear_algebra import product
from pullback.ir.lowering.values import Tensor

Pair = tuple[Node, Node]

_RADIX = 16  # the largest factor that is chosen freely
_LARGEST_PRIME = 250  # up to here one matrix is quicker than Bluestein's two longer transforms


def times(f: Builder, a: Pair, b: Pair | np.ndarray) -> Pair:
    (p, q), (r, s) = a, (b.real, b.imag) if isinstance(b, np.ndarray) else b
    return f("sub", f("mul", p, r), f("mul", q, s)), f("add", f("mul", p, s), f("mul", q, r))


def transform(f: Builder, x: Pair, n: int, inverse: bool = False) -> Pair:
    """Neither direction divides by n."""
    if inverse:  # swapping the parts conjugates the kernel
        imaginary, real = transform(f, (x[1], x[0]), n)
        return real, imaginary
    if (radix := _first_factor(n)) > _LARGEST_PRIME:
        return _by_convolution(f, x, n)
    roots = _roots(radix, radix, radix)
    matrix = np.block([[roots.real, -roots.imag], [roots.imag, roots.real]])
    return _remaining_stages(f, _halves(f, _stage(f, matrix, f.concat(x))), radix, radix, n)


def real_transform(f: Builder, x: Node, n: int) -> Pair:
    """The first n // 2 + 1 rows. By symmetry, half of the first stage's results suffice."""
    k, batch = np.arange(n // 2 + 1), x.size // n
    if (radix := _first_factor(n)) > _LARGEST_PRIME:
        return _rows(f, _by_convolution(f, (x, f.zeros(x.size)), n), k, batch)
    kept = radix // 2 + 1
    roots = _roots(kept, radix, radix)
    first = _halves(f, _stage(f, np.vstack([roots.real, roots.imag]), x))
    mirrored = k % radix >= kept
    high, low = np.divmod(np.where(mirrored, n - k, k), radix)
    real, imaginary = _rows(
        f, _remaining_stages(f, first, kept, radix, n), high * kept + low, batch
    )
    return real, f("mul", imaginary, _signs(k, mirrored, n).repeat(batch))


def inverse_real_transform(f: Builder, x: Pair, n: int) -> Node:
    """The steps of `real_transform`, undone from last to first. It does not divide by n."""
    batch, radix = x[0].size // (n // 2 + 1), _first_factor(n)
    kept, rest = (1, n) if radix > _LARGEST_PRIME else (radix // 2 + 1, n // radix)
    k = (np.arange(rest)[:, None] * (n // rest) + np.arange(kept)).reshape(-1)
    real, imaginary = _rows(f, x, np.minimum(k, n - k), batch)
    x = real, f("mul", imaginary, _signs(k, 2 * k > n, n).repeat(batch))
    if rest > 1:
        x = transform(f, x, rest, inverse=True)
        x = _rows(f, x, np.arange(rest * kept).reshape(rest, kept).T, batch)
        x = times(f, x, _roots(kept, rest, n).conj().repeat(batch))
    if radix > _LARGEST_PRIME:
        return x[0]
    roots = _roots(radix, kept, radix) * np.where(2 * np.arange(kept) % radix, 2, 1)
    return _stage(f, np.hstack([roots.real, roots.imag]), f.concat(x))


def _signs(k: np.ndarray, mirrored: np.ndarray, n: int) -> np.ndarray:
    """For the imaginary parts of a real signal's spectrum, whose ends have none."""
    return np.where(mirrored, -1.0, 1.0) * (2 * k % n != 0)


def _rows(f: Builder, x: Pair, rows: np.ndarray, batch: int) -> Pair:
    index = (rows.reshape(-1, 1) * batch + np.arange(batch)).reshape(-1)
    return f.gather(x[0], index), f.gather(x[1], index)


def _first_factor(n: int) -> int:
    """One that leaves stages of about equal size. It is prime if it exceeds `_RADIX`."""
    stages = max(math.ceil(math.log(n, _RADIX) - 1e-9), 1)
    if small := [d for d in range(2, _RADIX + 1) if n % d == 0]:
        return min(small, key=lambda d: abs(math.log(d) - math.log(n) / stages))
    return next((d for d in range(_RADIX, math.isqrt(n) + 1) if n % d == 0), n)


def _roots(rows: int, columns: int, n: int) -> np.ndarray:
    """exp(-2 pi i row column / n), with exact zeros."""
    turns = np.multiply.outer(np.arange(rows), np.arange(columns)) % n
    roots = np.exp(-2j * np.pi * (turns / n))
    return np.where(4 * turns % n == 0, roots.round(), roots)


def _stage(f: Builder, matrix: np.ndarray, x: Node) -> Node:
    inner = matrix.shape[1]
    left = Tensor(f.const(matrix), (1, *matrix.shape))
    return product(f, left, Tensor(x, (1, inner, x.size // inner)))


def _halves(f: Builder, x: Node) -> Pair:
    return f.slice(x, 0, x.size // 2), f.slice(x, x.size // 2, x.size // 2)


def _remaining_stages(f: Builder, x: Pair, kept: int, radix: int, n: int) -> Pair:
    """From `kept` frequencies of the first stage, which join the batch of a shorter transform."""
    if (rest := n // radix) == 1:
        return x
    batch = x[0].size // (kept * rest)
    x = times(f, x, _roots(kept, rest, n).repeat(batch))
    return transform(f, _rows(f, x, np.arange(kept * rest).reshape(kept, rest).T, batch), rest)


def _by_convolution(f: Builder, x: Pair, n: int) -> Pair:
    batch, k = x[0].size // n, np.arange(n)
    length = min(c << (-(-(2 * n - 1) // c) - 1).bit_length() for c in (1, 3, 5, 7, 9))
    chirp = np.exp(-1j * np.pi * (k * k % (2 * n) / n))
    kernel = np.zeros(length, complex)
    kernel[k] = kernel[-k] = chirp.conj()
    real, imaginary = times(f, x, chirp.repeat(batch))
    padding = f.zeros((length - n) * batch)
    x = transform(f, (f.concat([real, padding]), f.concat([imaginary, padding])), length)
    x = times(f, x, np.fft.fft(kernel, norm="forward").repeat(batch))
    return times(f, _rows(f, transform(f, x, length, inverse=True), k, batch), chirp.repeat(batch))
