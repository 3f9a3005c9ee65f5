"""What an elementwise jaxpr computes, apart from how its operands are broadcast or batched.

`vmap` adds broadcasts and transposes to a function's body and changes nothing else. So a body is
read as one formula for each element, and for each operand the result's axes that it runs along.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.core import Literal

from pullback.ir.lowering.arithmetic import ELEMENTWISE_PRIMITIVES
from pullback.ir.lowering.rules import PLACEMENT

_ON_BITS = "bitcast_convert_type shift_left shift_right_logical shift_right_arithmetic"
_ELEMENTWISE = ELEMENTWISE_PRIMITIVES | set(_ON_BITS.split())
_NO_MEANING = PLACEMENT | {"weak_type"}


class NotElementwise(Exception):
    """The jaxpr moves elements about, or holds something that no formula describes."""


@dataclass(frozen=True)
class Formula:
    """Formulas are the same if their digests are.

    `axes` has an entry for each operand that is read: the axes of this value along which that
    operand's long axes, those whose length is not 1, run in turn.
    """

    digest: bytes
    axes: Mapping[int, tuple[int, ...]]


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
            body = eqn.params["jaxpr" if name == "jit" else "call_jaxpr"]
            results = formulas(body.jaxpr, body.consts, args, values_only)
        else:
            results = [_applied(eqn, name, args)]
        known.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _digest(*parts: Any) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()


def _constant(value: Any) -> Formula:
    if not isinstance(value, int | float | np.ndarray | np.generic) and not hasattr(value, "val"):
        raise NotElementwise
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "fiub":
        raise NotElementwise
    number = array.item()
    return Formula(_digest(float(number) if float(number) == number else number), {})


def _applied(eqn: Any, name: str, args: list[Formula]) -> Formula:
    if (moves := _axis_moves(eqn, name)) is not None:
        axes = {i: tuple(moves[axis] for axis in along) for i, along in args[0].axes.items()}
        return Formula(args[0].digest, axes)
    if name not in _ELEMENTWISE:
        raise NotElementwise
    dtype = eqn.outvars[0].aval.dtype
    if name == "convert_element_type" and dtype in (np.float64, eqn.invars[0].aval.dtype):
        return args[0]
    merged: dict[int, tuple[int, ...]] = {}
    for arg in args:
        if any(merged.setdefault(i, along) != along for i, along in arg.axes.items()):
            raise NotElementwise
    parameters = sorted(item for item in eqn.params.items() if item[0] not in _NO_MEANING)
    kind = getattr(dtype, "kind", None)
    return Formula(_digest(name, parameters, kind, [arg.digest for arg in args]), merged)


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
