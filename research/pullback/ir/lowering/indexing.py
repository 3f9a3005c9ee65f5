"""Gathers, scatters and dynamic slices, all as positions in the flat operand.

An index out of range means what it does in XLA: it is clipped, filled or dropped. Whether it is a
mistake is for `index_checks.py` to say.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Node
from pullback.ir.lowering.rules import Accepts, any_value, counts, flags, named, operand_kind, rule
from pullback.ir.lowering.tensors import broadcast_to, columns, elementwise
from pullback.ir.lowering.values import Shape, Tensor, Unsupported, Value
from pullback.ir.operations.ordering import PutReduce

_SHARED = {
    "mode": named("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS"),
    **counts("dimension_numbers"),
    **flags("indices_are_sorted unique_indices"),
}


@dataclass(frozen=True)
class Windows:
    """Boxes of `sizes` in an operand, laid out as an array of `shape`.

    `starts` gives each box's corner on some of the operand's axes. `counted` maps an operand axis
    to the axis of `shape` that runs along it. `batch` is the shape of the corners within `shape`.
    """

    operand: Shape
    sizes: Sequence[int]
    starts: dict[int, Node]
    counted: dict[int, int]
    batch: Shape
    shape: Shape

    def positions(self, f: Builder) -> Node:
        """A box that is not inside the operand is moved in."""
        strides = [math.prod(self.operand[axis + 1 :]) for axis in range(len(self.operand))]
        corner = f.const(0.0)
        for axis, start in self.starts.items():
            inside = f("clamp_index", start, self.operand[axis] - self.sizes[axis])
            step = inside if strides[axis] == 1 else f("mul", inside, strides[axis])
            corner = step if corner.number == 0 else f("add", corner, step)
        places = np.indices(self.shape, sparse=True) if self.counted else ()
        offsets = sum(places[along] * strides[axis] for axis, along in self.counted.items())
        corners = self._spread(f, corner)
        return f("add", corners, np.broadcast_to(offsets, self.shape)) if self.counted else corners

    def inside(self, f: Builder) -> Node:
        inside = f.const(1.0)
        for axis, start in self.starts.items():
            last = self.operand[axis] - self.sizes[axis]
            inside = f("and", inside, f("and", f("le", 0.0, start), f("le", start, last)))
        return self._spread(f, inside)

    def _spread(self, f: Builder, per_box: Node) -> Node:
        boxes = Tensor(f.broadcast(per_box, math.prod(self.batch)), self.batch)
        return broadcast_to(f, boxes, self.shape).node


def windows_of(f: Builder, eqn: Any, args: Sequence[Value]) -> Windows | None:
    """Those of an equation that indexes, if there are any and its indices are tensors."""
    name = eqn.primitive.name
    indices = args[1:2] if "dimension_numbers" in eqn.params else args[1 + ("update" in name) :]
    tensors = [each for each in indices if isinstance(each, Tensor)]
    if len(tensors) < len(indices):
        return None
    windows = _windows(f, eqn, tensors)
    return windows if math.prod(windows.shape) else None


def _windows(f: Builder, eqn: Any, indices: Sequence[Tensor]) -> Windows:
    operand, name = eqn.invars[0].aval.shape, eqn.primitive.name
    if name in ("gather", "dynamic_slice"):
        shape = eqn.outvars[0].aval.shape
    else:
        shape = eqn.invars[1 if name == "dynamic_update_slice" else 2].aval.shape
    if "dimension_numbers" not in eqn.params:  # one box, with a start for each axis
        corner = {axis: start.node for axis, start in enumerate(indices)}
        return Windows(operand, shape, corner, {axis: axis for axis in corner}, (), shape)
    # The dimension numbers of a gather and of a scatter have one layout.
    window_axes, collapsed, indexed, batched, index_batched = eqn.params["dimension_numbers"]
    spanned = [axis for axis in range(len(operand)) if axis not in (*collapsed, *batched)]
    batch_axes = [axis for axis in range(len(shape)) if axis not in window_axes]
    counted = dict(zip(spanned, window_axes, strict=True))
    sizes = [shape[counted[axis]] if axis in counted else 1 for axis in range(len(operand))]
    counted |= {axis: batch_axes[i] for axis, i in zip(batched, index_batched, strict=True)}
    rows = indices[0].node
    corners = [rows] if len(indexed) == 1 else columns(f, rows, len(indexed))
    batch = tuple(1 if axis in window_axes else length for axis, length in enumerate(shape))
    return Windows(operand, sizes, dict(zip(indexed, corners, strict=True)), counted, batch, shape)


def _float_holds(fill: Any) -> bool:
    """The default for unsigned 64 bits, an end of the range, is allowed to round."""
    return not isinstance(fill, int | np.integer) or float(fill) == int(fill) or fill == 2**64 - 1


@rule("gather", fill_value=_float_holds, **_SHARED, **any_value("slice_sizes"))
def _gather(f: Builder, eqn: Any, x: Tensor, indices: Tensor) -> Tensor:
    windows, mode, fill = (
        _windows(f, eqn, [indices]),
        eqn.params["mode"].name,
        eqn.params["fill_value"],
    )
    taken, shape = f.take(x.node, windows.positions(f)), windows.shape
    if mode != "FILL_OR_DROP":
        return Tensor(taken, shape)
    if fill is None and operand_kind(eqn) != "f":
        raise Unsupported
    fill = (
        math.nan if fill is None else float(np.asarray(fill).astype(eqn.outvars[0].aval.dtype).real)
    )
    return Tensor(f("select", windows.inside(f), taken, fill), shape)


@rule("dynamic_slice", **any_value("slice_sizes"))
def _dynamic_slice(f: Builder, eqn: Any, x: Tensor, *starts: Tensor) -> Tensor:
    windows = _windows(f, eqn, starts)
    return Tensor(f.take(x.node, windows.positions(f)), windows.shape)


@rule("dynamic_update_slice")
def _dynamic_update(f: Builder, eqn: Any, x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    positions = _windows(f, eqn, starts).positions(f)
    return Tensor(_overwrite(f, x.node, positions, update.node), x.shape)


def _combines_by(primitive: str | None) -> dict[str, Accepts]:
    """The parameters of a scatter whose update is `primitive(old, new)`, or the new value."""

    def accepts(jaxpr: Any) -> bool:
        if jaxpr is None or len(jaxpr.eqns) != 1:
            return jaxpr is None and primitive is None
        (eqn,) = jaxpr.eqns
        wired = list(eqn.invars) == list(jaxpr.invars) and list(eqn.outvars) == list(jaxpr.outvars)
        return wired and eqn.primitive.name == primitive

    return {"update_jaxpr": accepts, "update_consts": lambda consts: not consts, **_SHARED}


@rule("scatter", **_combines_by(None))
@rule("scatter-add", **_combines_by("add"))
@rule("scatter-sub", **_combines_by("sub"))
@rule("scatter-mul", **_combines_by("mul"))
@rule("scatter-max", **_combines_by("max"))
@rule("scatter-min", **_combines_by("min"))
def _scatter(f: Builder, eqn: Any, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    if not updates.node.size:
        return x
    windows, mode = _windows(f, eqn, [indices]), eqn.params["mode"].name
    positions = windows.positions(f)
    size = x.node.size
    kept = f.const(1.0) if mode == "CLIP" else windows.inside(f)
    spare = int(kept.value is None or not kept.value.all())  # an element for what is dropped
    positions = f("select", kept, positions, size) if spare else positions
    if eqn.primitive.name in ("scatter-mul", "scatter-max", "scatter-min"):
        values = f.concat([x.node, f.zeros(spare), updates.node])
        index = f.concat([f.const(np.arange(size + spare)), positions])
        reduced = f.apply(PutReduce(eqn.primitive.name[-3:], size + spare), values, index)
        return Tensor(f.slice(reduced, 0, size), x.shape)
    if eqn.primitive.name != "scatter":
        sums = f.slice(f.put(updates.node, positions, size + spare), 0, size)
        combine = functools.partial(f, eqn.primitive.name[-3:])  # add or sub
        return elementwise(f, combine, x, Tensor(sums, x.shape))
    if (
        positions.value is None
        and not eqn.params["unique_indices"]
        and math.prod(windows.batch) > 1
    ):
        raise Unsupported
    return Tensor(_overwrite(f, x.node, positions, updates.node, spare), x.shape)


def _overwrite(f: Builder, x: Node, positions: Node, updates: Node, spare: int = 0) -> Node:
    """What goes to one of the `spare` positions after the end is dropped."""
    if positions.value is None:
        written, values = (
            f.slice(f.put(each, positions, x.size + spare), 0, x.size)
            for each in (f.const(np.ones(updates.size)), updates)
        )
        return f("select", written, values, x)
    index = np.arange(x.size + spare)
    index[positions.value.astype(np.int64)] = x.size + np.arange(updates.size)
    return f.gather(f.concat([x, updates]), index[: x.size])
