"""Complex arithmetic that depends on parameters, as real arithmetic on pairs of tensors.

The reverse pass then differentiates it like any other, with no conventions about conjugates.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Node
from pullback.ir.lowering import fourier
from pullback.ir.lowering.fallback import Step, as_arrays
from pullback.ir.lowering.fourier import Pair, times
from pullback.ir.lowering.functions import hypot
from pullback.ir.lowering.rules import (
    RULES,
    any_value,
    counts,
    named,
    result_shape,
    understood,
    unset,
)
from pullback.ir.lowering.tensors import broadcast_to, transpose
from pullback.ir.lowering.values import Deferred, Foreign, Tensor, Unsupported, Value


@dataclass(frozen=True)
class Complex(Deferred):
    """Its parts serve this module. For a user without a rule here, JAX computes it again."""

    real: Tensor
    imaginary: Tensor


# Their real rules serve for each part in turn. Operands that are not complex say where to read.
_LINEAR = """add add_any sub neg copy reshape squeeze transpose broadcast_in_dim slice split unstack
concatenate stack tile rev pad gather dynamic_slice dynamic_update_slice scatter scatter-add
scatter-sub select_n reduce_sum cumsum stop_gradient optimization_barrier device_put"""
_BILINEAR = ("mul", "dot_general", "conv_general_dilated")
_PARAMETERS = {
    "out_dtype": unset,
    "fft_type": named("FFT", "IFFT", "RFFT", "IRFFT"),
    **counts("fft_lengths", 1),
    **counts("y", -math.inf),
    **any_value("accuracy input_dtype new_dtype weak_type"),
}


def _divide(f: Builder, a: Pair, b: Pair) -> Pair:
    """Scaled, so that the squares cannot overflow."""
    size = f("detach", f("add", f("abs", b[0]), f("abs", b[1])))
    p, q = (f("div", part, size) for part in b)
    norm = f("add", f("mul", p, b[0]), f("mul", q, b[1]))
    real, imaginary = times(f, a, (p, f("neg", q)))
    return f("div", real, norm), f("div", imaginary, norm)


def _polar(f: Builder, radius: Node, angle: Node) -> Pair:
    return f("mul", radius, f("cos", angle)), f("mul", radius, f("sin", angle))


def _exp(f: Builder, z: Pair) -> Pair:
    return _polar(f, f("exp", z[0]), z[1])


def _log(f: Builder, z: Pair) -> Pair:
    return f("log", hypot(f, *z)), f("atan2", z[1], z[0])


def _equal(f: Builder, a: Pair, b: Pair) -> Node:
    return f("and", f("eq", a[0], b[0]), f("eq", a[1], b[1]))


def _power(f: Builder, z: Pair, n: int) -> Pair:
    one = f.const(1.0), f.const(0.0)
    if n <= 1:
        return z if n == 1 else one if n == 0 else _divide(f, one, _power(f, z, -n))
    half = _power(f, z, n // 2)
    even = times(f, half, half)
    return times(f, even, z) if n % 2 else even


_ELEMENTWISE: dict[str, Callable[..., Pair | Node]] = {
    "real": lambda f, z: z[0],
    "imag": lambda f, z: z[1],
    "complex": lambda f, a, b: (a[0], b[0]),
    "conj": lambda f, z: (z[0], f("neg", z[1])),
    "abs": lambda f, z: hypot(f, *z),
    "square": lambda f, z: times(f, z, z),
    "div": _divide,
    "exp": _exp,
    "log": _log,
    "sqrt": lambda f, z: _polar(f, f("sqrt", hypot(f, *z)), f("mul", f("atan2", z[1], z[0]), 0.5)),
    "pow": lambda f, z, w: _exp(f, times(f, _log(f, z), w)),
    "eq": _equal,
    "ne": lambda f, a, b: f("not", _equal(f, a, b)),
}


def _is_complex(var: Any) -> bool:
    return bool(getattr(getattr(var.aval, "dtype", None), "kind", "") == "c")


def involved(eqn: Any) -> bool:
    return any(map(_is_complex, [*eqn.invars, *eqn.outvars]))


def lower(f: Builder, eqn: Any, args: Sequence[Value]) -> list[Value]:
    if as_arrays(eqn, args) is not None:
        raise Unsupported  # JAX computes it once
    operands = [_parts(f, x, var) for x, var in zip(args, eqn.invars, strict=True)]
    step, results = Step(eqn, args, ""), _apply(f, eqn, operands)
    return [
        Complex("", step, i, *results[i]) if _is_complex(var) else results[i][0]
        for i, var in enumerate(eqn.outvars)
    ]


def _parts(f: Builder, x: Value, var: Any) -> Sequence[Tensor]:
    """Two for a complex operand, and one for any other."""
    if isinstance(x, Complex):
        return x.real, x.imaginary
    if isinstance(x, Foreign) and _is_complex(var):
        array = np.asarray(x.array)
        return [Tensor(f.const(part), array.shape) for part in (array.real, array.imag)]
    if isinstance(x, Tensor):
        return (x,)
    raise Unsupported(x)


def _apply(f: Builder, eqn: Any, args: list[Sequence[Tensor]]) -> list[Sequence[Tensor]]:
    if not eqn.outvars:
        raise Unsupported
    name, shape = eqn.primitive.name, result_shape(eqn)
    if not any(var.aval.size for var in eqn.outvars):
        return [[Tensor(f.const([]), var.aval.shape)] * 2 for var in eqn.outvars]
    if name in _LINEAR.split() or name in _BILINEAR:
        fill = eqn.params.get("fill_value")  # it would go into both parts
        if not understood(eqn, RULES[name].parameters) or (fill and not np.isnan(fill)):
            raise Unsupported
        return _by_real_rule(f, eqn, args)
    if not understood(eqn, _PARAMETERS):
        raise Unsupported
    if name == "fft":
        return [_fft(f, args[0], eqn.params["fft_type"].name, eqn.params["fft_lengths"])]
    pairs = [(*(broadcast_to(f, part, shape).node for part in x), f.const(0.0))[:2] for x in args]
    result: Pair | Node
    if name == "convert_element_type" and eqn.outvars[0].aval.dtype.kind in "cf":
        result = pairs[0][0], pairs[0][1]
    elif name == "integer_pow":
        result = _power(f, (pairs[0][0], pairs[0][1]), eqn.params["y"])
    elif name in _ELEMENTWISE:
        result = _ELEMENTWISE[name](f, *pairs)
    else:
        raise Unsupported
    nodes = result if isinstance(result, tuple) else [result]
    return [[Tensor(f.broadcast(node, math.prod(shape)), shape) for node in nodes]]


def _by_real_rule(f: Builder, eqn: Any, args: list[Sequence[Tensor]]) -> list[Sequence[Tensor]]:
    real_rule = functools.partial(RULES[eqn.primitive.name].lower, f, eqn)
    if eqn.primitive.name not in _BILINEAR:
        parts = (real_rule(*(x[side] for x in args)) for side in (0, -1))
        return [*zip(*(x if isinstance(x, list) else [x] for x in parts), strict=True)]
    terms: list[list[Node]] = [[], []]
    for (i, a), (j, b) in ((a, b) for a in enumerate(args[0]) for b in enumerate(args[1])):
        if not any(x.data is not None and not x.data.any() for x in (a, b)):
            term = real_rule(a, b)
            assert isinstance(term, Tensor)
            terms[i ^ j].append(f("neg", term.node) if i & j else term.node)
    shape, add = result_shape(eqn), functools.partial(f, "add")
    return [[Tensor(functools.reduce(add, own, f.zeros(math.prod(shape))), shape) for own in terms]]


def _fft(f: Builder, x: Sequence[Tensor], kind: str, lengths: Sequence[int]) -> Sequence[Tensor]:
    """Over the last axes, one at a time. The very last is the real one, if any is."""
    rank = len(x[0].shape)
    axes = list(zip(range(rank - len(lengths), rank), map(int, lengths), strict=True))
    for axis, n in axes if kind == "IRFFT" else axes[::-1]:
        order = [axis, *(other for other in range(rank) if other != axis)]
        moved = [transpose(f, part, order) for part in x]
        pair, rest = (moved[0].node, moved[-1].node), moved[0].shape[1:]
        nodes: Sequence[Node]
        if len(x) == 1:
            nodes = fourier.real_transform(f, pair[0], n)
        elif kind == "IRFFT" and axis == rank - 1:
            if moved[0].shape[0] != n // 2 + 1:
                raise Unsupported
            nodes = [fourier.inverse_real_transform(f, pair, n)]
        else:
            nodes = fourier.transform(f, pair, n, inverse=kind.startswith("I"))
        nodes = [f("mul", node, 1 / n) for node in nodes] if kind.startswith("I") else nodes
        shape = (nodes[0].size // math.prod(rest), *rest)
        x = [transpose(f, Tensor(node, shape), np.argsort(order).tolist()) for node in nodes]
    return x
