"""The two sums that take most of PSIS's time, as vector code that runs without Python's lock."""

import ctypes
import math
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir

from pullback.ir.kernels import encoding, transcendental, values
from pullback.ir.kernels.encoding import WIDTH
from pullback.ir.kernels.values import Pointer, Value, Variable, define, loop, where
from pullback.native.machine_code import CachedCode, object_file

_MANTISSA, _BIAS = (1 << 52) - 1, 1023


def log_sum_exp(x: np.ndarray, negate: bool = False) -> np.ndarray:
    """log(sum(exp(x))) of each row of a matrix, or the same of -x."""
    if x.dtype != np.float64 or x.strides[1] != x.itemsize:
        x = np.ascontiguousarray(x, np.float64)
    out = np.empty(len(x))
    _run("log_sum_exp", out.ctypes.data, x.ctypes.data, *x.shape, x.strides[0], 1 - 2 * negate)
    return out


def log_products(b: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The sum over i of log(1 - b[row, j] * x[row, i]), where all these factors are positive."""
    b, x = np.ascontiguousarray(b, np.float64), np.ascontiguousarray(x, np.float64)
    out = np.empty(b.shape)
    _run("log_products", out.ctypes.data, b.ctypes.data, x.ctypes.data, *b.shape, x.shape[1])
    return out


def _write_log_sum_exp(module: Any) -> None:
    out, x, rows, width, row_bytes, sign = define(module, "log_sum_exp", ir.VoidType(), 6)
    whole, scale = width & -WIDTH, sign.to_double()
    with loop(0, rows) as row:
        own = Pointer(x + row * row_bytes)
        rest = own.load_first(whole, width - whole) * scale
        rest = where(values.first_lanes(width - whole), rest, -math.inf)
        tops = Variable(rest)
        with loop(0, whole, WIDTH) as at:
            tops.set(_larger(own.lanes(at) * scale, tops.get()))
        top = tops.get().lane(0)
        for lane in range(1, WIDTH):
            top = _larger(tops.get().lane(lane), top)
        top = where(abs(top) < math.inf, top, 0.0)
        total = Variable(transcendental.exp(rest - top))
        with loop(0, whole, WIDTH) as at:
            total.add(transcendental.exp(own.lanes(at) * scale - top))
        Pointer(out)[row] = top + transcendental.log(total.get().total())
    out.builder.ret_void()


def _larger(a: Value, b: Value) -> Value:
    return where(a > b, a, b)


def _write_log_products(module: Any) -> None:
    """One logarithm of the product, whose exponent is kept apart so that it cannot overflow."""
    out, b, x, rows, width, count = define(module, "log_products", ir.VoidType(), 6)
    with loop(0, rows) as row, loop(0, width, WIDTH) as at:
        slopes, own = Pointer(b).load_first(row * width + at, width - at), Pointer(x) + row * count
        product, exponent = Variable(slopes.constant(1.0)), Variable(slopes.bits().constant(0))
        with loop(0, count) as i:
            bits = (product.get() * (1.0 - slopes * own[i])).bits()
            exponent.add((bits >> 52) - _BIAS)
            product.set(((bits & _MANTISSA) | (_BIAS << 52)).from_bits())
        doublings = values.by_lane(Value.to_double, exponent.get())
        result = transcendental.log(product.get()) + doublings * math.log(2)
        Pointer(out).store_first(row * width + at, result, width - at)
    out.builder.ret_void()


def _build() -> bytes:
    module = ir.Module()
    _write_log_sum_exp(module)
    _write_log_products(module)
    return object_file(str(module))


_SOURCES = __file__, encoding.__file__, transcendental.__file__, values.__file__
_CODE = CachedCode("log_sums", map(Path, _SOURCES), _build)
_SIX_WORDS = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)


def _run(name: str, *words: int) -> None:
    _SIX_WORDS(_CODE.address(name))(*words)
