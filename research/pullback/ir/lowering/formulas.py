"""What an elementwise jaxpr computes, apart from how its operands are broadcast or batched.

`vmap` adds broadcasts and transposes to a function's body and changes nothing else. So a body is
read as one formula for each element, and for each operand the result's axes that it runs along.
"""

import functools
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from pullback.ir.lowering.arithmetic import ELEMENTWISE_PRIMITIVES
from pullback.ir.lowering.rules import PLACEMENT
from pullback.jaxprs.interpreter import body_of

_ON_BITS = "bitcast_convert_type shift_left shift_right_logical shift_right_arithmetic"
_ELEMENTWISE = ELEMENTWISE_PRIMITIVES | set(_ON_BITS.split())
_NO_MEANING = PLACEMENT | {"weak_type"}
_GONE = -1
_SERIAL = itertools.count()


class NotElementwise(Exception):
    """The jaxpr moves elements about, or holds something that no formula describes."""


@dataclass(frozen=True)
class Formula:
    """Formulas are the same if their digests are.

    `axes` has an entry for each operand that is read: the axes of this value along which that
    operand's long axes, those whose length is not 1, run in turn. It is `_GONE` for one that has
    been reduced. A function of one operand may reduce, always over the long axes `reduced`.
    """

    digest: bytes
    axes: Mapping[int, tuple[int, ...]]
    reduced: tuple[int, ...] | None = None


def long_axes(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis for axis, length in enumerate(shape) if length != 1)


def operand(position: int, shape: Sequence[int], role: str = "operand") -> Formula:
    return Formula(_digest(role, position), {position: long_axes(shape)})


def formulas(
    jaxpr: Any, consts: Sequence[Any], operands: Sequence[Formula], values_only: bool
) -> list[Formula]:
    """Those of the outputs. With `values_only`, a nested `custom_jvp` stands for its body."""
    known = dict(zip(jaxpr.constvars, map(_constant, consts), strict=True))
    known.update(zip(jaxpr.invars, operands, strict=True))

    def read(atom: Any) -> Formula:
        return _constant(atom.val) if isinstance(atom, Literal) else known[atom]

    for eqn in jaxpr.eqns:
        name, args = eqn.primitive.name, [read(atom) for atom in eqn.invars]
        if name == "jit" or (name == "custom_jvp_call" and values_only):
            body = body_of(eqn)
            results = formulas(body.jaxpr, body.consts, args, values_only)
        else:
            results = [_applied(eqn, name, args)]
        known.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def dataflow(closed: Any, operands: Sequence[object] | None = None) -> list[object]:
    """For each output of any jaxpr, a key that another has only if it is computed alike.

    What cannot be compared, such as a loop or a nested rule, gets a key that equals no other.
    """
    jaxpr, unique = closed.jaxpr, functools.partial(next, _SERIAL)

    def constant(value: Any) -> object:
        if not _is_numeric(value):
            return unique()
        array = np.asarray(value)
        return _digest(array.dtype, array.shape, array.tobytes())

    def read(atom: Any) -> object:
        return constant(atom.val) if isinstance(atom, Literal) else known[atom]

    known = dict(zip(jaxpr.constvars, map(constant, closed.consts), strict=True))
    known.update(zip(jaxpr.invars, operands or map(str, range(len(jaxpr.invars))), strict=True))
    for eqn in jaxpr.eqns:
        args, results = [*map(read, eqn.invars)], list[object]()
        if eqn.primitive.name == "jit":
            results = dataflow(eqn.params["jaxpr"], args)
        else:
            opaque = eqn.primitive.name == "call_hi_primitive" or [*jaxprs_in_params(eqn.params)]
            meaning = unique() if opaque else sorted(eqn.params.items())
            results += (_digest(eqn.primitive, meaning, args, i) for i in range(len(eqn.outvars)))
        known.update(zip(eqn.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _digest(*parts: Any) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()


def _is_numeric(value: Any) -> bool:
    return isinstance(value, int | float | np.ndarray | np.generic) or hasattr(value, "val")


def _constant(value: Any) -> Formula:
    if not _is_numeric(value):
        raise NotElementwise
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "fiub":
        raise NotElementwise
    number = array.item()
    return Formula(_digest(float(number) if float(number) == number else number), {})


def _applied(eqn: Any, name: str, args: list[Formula]) -> Formula:
    if (moves := _axis_moves(eqn, name)) is not None:
        return Formula(args[0].digest, _moved(args[0], moves), args[0].reduced)
    if name in ("reduce_sum", "reduce_max"):
        return _reduced(eqn, name, args[0])
    if name not in _ELEMENTWISE:
        raise NotElementwise
    dtype = eqn.outvars[0].aval.dtype
    if name == "convert_element_type" and dtype in (np.float64, eqn.invars[0].aval.dtype):
        return args[0]
    merged: dict[int, tuple[int, ...]] = {}
    for i, along in (item for arg in args for item in arg.axes.items()):
        merged[i] = tuple(map(max, merged.get(i, along), along))
    for i, along in (item for arg in args for item in arg.axes.items()):
        if any(axis not in (_GONE, place) for axis, place in zip(along, merged[i], strict=True)):
            raise NotElementwise
    if len(reduced := {arg.reduced for arg in args} - {None}) > 1:
        raise NotElementwise
    parameters = sorted(item for item in eqn.params.items() if item[0] not in _NO_MEANING)
    kind = getattr(dtype, "kind", None)
    return Formula(_digest(name, parameters, kind, [arg.digest for arg in args]), merged, *reduced)


def _moved(x: Formula, moves: Mapping[int, int]) -> dict[int, tuple[int, ...]]:
    return {i: tuple(moves.get(axis, _GONE) for axis in along) for i, along in x.axes.items()}


def _reduced(eqn: Any, name: str, x: Formula) -> Formula:
    shape, axes = eqn.invars[0].aval.shape, eqn.params["axes"]
    if x.axes.keys() != {0} or tuple(sorted(x.axes[0])) != long_axes(shape):
        raise NotElementwise
    over = tuple(i for i, axis in enumerate(x.axes[0]) if axis in axes)
    if x.reduced not in (None, over):
        raise NotElementwise
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    return Formula(_digest(name, x.digest), _moved(x, {a: i for i, a in enumerate(kept)}), over)


def _axis_moves(eqn: Any, name: str) -> Mapping[int, int] | None:
    """Where each long axis goes, if the equation does no more than place axes."""
    if name == "broadcast_in_dim":
        return dict(enumerate(map(int, eqn.params["broadcast_dimensions"])))
    if name == "transpose":
        return {int(axis): place for place, axis in enumerate(eqn.params["permutation"])}
    if name in ("squeeze", "copy") or (name == "reshape" and eqn.params["dimensions"] is None):
        before, after = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
        if [n for n in before if n != 1] == [n for n in after if n != 1]:
            return dict(zip(long_axes(before), long_axes(after), strict=True))
    return None
