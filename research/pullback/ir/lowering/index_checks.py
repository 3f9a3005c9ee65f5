"""Mistakes in the indices that a model's data give, which XLA would pass over in silence.

XLA moves a read that is out of range to the nearest element, and drops such a write. Where the
index is data and the user chose no `mode`, that is a mistake. An index that depends on a parameter
keeps JAX's meaning. In a scan an index is a placeholder, so it is judged when the loop is closed
and its value in every iteration is known.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal

import jax
import numpy as np
from jax import lax

from pullback.ir.build import Builder
from pullback.ir.graph import Node, Origin, between, order
from pullback.ir.lowering.indexing import windows_of
from pullback.ir.lowering.source import Traceback, at_line, in_jax, jax_frames, scopes
from pullback.ir.lowering.values import Opaque, Tensor, Value
from pullback.ir.transforms.loops import Recurrence

INDEXING = (
    *(lax.gather_p, lax.dynamic_slice_p, lax.dynamic_update_slice_p, lax.scatter_p),
    *(lax.scatter_add_p, lax.scatter_sub_p, lax.scatter_mul_p, lax.scatter_max_p),
    lax.scatter_min_p,
)
_CHOSEN, _DEFAULT = "pullback mode chosen", "pullback mode not chosen"

# Inside JAX: the files that index on their caller's behalf, their helpers, and the libraries that
# index for ends of their own, where `jnp.repeat` for one counts on writes being dropped.
_NUMPY_STYLE = ("_src/numpy/indexing.py", "_src/numpy/array_methods.py")
_ON_BEHALF = (*_NUMPY_STYLE, "_src/lax/slicing.py", "_src/ops/scatter.py")
_HELPERS = ("_src/numpy/util.py", "_src/lax/lax.py", "_src/lax/control_flow/")
_LIBRARIES = (
    *("_src/numpy/", "_src/scipy/", "_src/lax/", "_src/nn/", "_src/random", "_src/image/"),
    *("_src/third_party/", "experimental/"),
)


class IndexOutOfRange(Exception):
    """Its message names the index, the size and the line."""


@dataclass(frozen=True)
class Wrap:
    """A line at which the data's -1 stands for the last of `size` elements.

    If it is `ambiguous`, the same array of indices also names that element by its own number.
    """

    line: str
    size: int
    ambiguous: bool = dataclasses.field(default=False, compare=False)

    def moved(self, f: Builder, eqn: Any, args: list[Value]) -> list[Value]:
        """The operands of any equation, changed so that this -1 stands for the first element."""
        if not (found := _wrapping(eqn, args, f.origin)):
            return args
        index, size = found
        first = Tensor(f.zeros(index.node.size), index.shape, (0, 0))
        return [*args[:2], first] if Wrap(at_line(f.origin), size) == self else args


@dataclass(frozen=True)
class _Use:
    """Each `index` starts a window of `width` on an axis of `size`, wherever `live` is true."""

    kind: Literal["refused", "filled", "wrapped"]
    index: Node
    live: Node
    size: int
    width: int
    origin: Origin


class IndexChecks:
    """Is shown each equation of one lowering. With `lenient`, no index is refused."""

    def __init__(self, f: Builder, lenient: bool) -> None:
        self._f, self._lenient = f, lenient
        self._in_loop: dict[_Use, None] = {}
        self.filled: Opaque | None = None  # the first gather that put NaN for an index in the data
        self.wraps: list[Wrap] = []

    def equation(self, eqn: Any, args: Sequence[Value], live: Node, in_loop: bool) -> None:
        """`live` is false in a branch that is not taken."""
        if not in_loop:
            self._in_loop.clear()
        for use in self._uses(eqn, args, live):
            self._judge(use)

    def close_loop(self, recurrence: Recurrence) -> None:
        """Judge the indices in the body of a scan that has been solved."""
        rows, waiting, self._in_loop = recurrence.rows, self._in_loop, {}

        def is_data(node: Node) -> bool:
            stacks = (rows[each] for each in between(rows, [node]) if each in rows)
            return all(each.op != "param" for each in order([node, *stacks]))

        for use in waiting:
            if not between(rows, [use.index]):
                self._judge(use)
            elif is_data(use.index):
                live = use.live if is_data(use.live) else self._f.const(np.ones(use.live.size))
                index, live = recurrence.stack([use.index, live])
                self._judge(dataclasses.replace(use, index=index, live=live))

    def _uses(self, eqn: Any, args: Sequence[Value], live: Node) -> Iterator[_Use]:
        origin = self._f.origin
        if found := _wrapping(eqn, args, origin):
            yield _Use("wrapped", found[0].node, live, found[1], 1, origin)
        elif eqn.primitive in INDEXING and (windows := windows_of(self._f, eqn, args)):
            fills = _fills_with_nan(eqn)
            if fills or not (self._lenient or _mode_was_chosen(eqn)):
                for axis, start in windows.starts.items():
                    sizes = windows.operand[axis], windows.sizes[axis]
                    yield _Use("filled" if fills else "refused", start, live, *sizes, origin)

    def _judge(self, use: _Use) -> None:
        if (index := use.index.value) is None:
            self._in_loop[use] = None
            return
        if (live := use.live.value) is not None and not live.all():
            index = index[np.repeat(live != 0, len(index) // len(live))]
        if use.kind == "wrapped":
            source = use.origin.source
            is_the_engines = isinstance(source, Traceback) and source.is_the_engines()
            if index.min(initial=0) == -1 and not is_the_engines and not _is_jaxs_own(use.origin):
                ambiguous = bool(index.max() == use.size - 1)
                self.wraps.append(Wrap(at_line(use.origin), use.size, ambiguous))
            return
        outside = index[(index < 0) | (index > use.size - use.width)]
        if len(outside) and use.kind == "filled":
            self.filled = self.filled or Opaque("gather", _out_of_range(use, outside[0]))
        elif len(outside) and not _is_jaxs_own(use.origin):
            raise IndexOutOfRange(_out_of_range(use, outside[0]))


def mode_scope(caller: FrameType) -> AbstractContextManager[Any]:
    """A scope that says whether the indexing function that was called first was given a mode."""
    frames = [f for f in jax_frames(caller) if in_jax(f.f_code.co_filename) in _ON_BEHALF]
    given = frames[-1].f_locals if frames else {}
    mode = given.get("mode")
    promised = str(getattr(mode, "name", mode)).lower() == "promise_in_bounds"
    chosen = not promised and (mode is not None or given.get("fill_value") is not None)
    return jax.named_scope(_CHOSEN if chosen else _DEFAULT)


def _mode_was_chosen(eqn: Any) -> bool:
    """The outermost scope is the user's call. Transformations bind the primitive again within."""
    if marks := [name for name in scopes(eqn) if name in (_CHOSEN, _DEFAULT)]:
        return marks[0] == _CHOSEN
    return "mode" in eqn.params and eqn.params["mode"].name != "PROMISE_IN_BOUNDS"


def _fills_with_nan(eqn: Any) -> bool:
    """The NaN shows, so the index is a mistake only if the model does not mask it."""
    if eqn.primitive is not lax.gather_p or eqn.params["mode"].name != "FILL_OR_DROP":
        return False
    fill = eqn.params["fill_value"]
    return eqn.outvars[0].aval.dtype.kind in "fc" if fill is None else bool(fill != fill)


def _wrapping(eqn: Any, args: Sequence[Value], origin: Origin) -> tuple[Tensor, int] | None:
    """If it is JAX's `where(i < 0, i + size, i)` and the least `i` may be -1: `i` and the size."""
    if eqn.primitive is not lax.select_n_p or len(args) != 3:
        return None
    _, index, shifted = args
    if not (isinstance(index, Tensor) and index.bounds and index.bounds[0] == -1):
        return None
    if not (isinstance(shifted, Tensor) and shifted.bounds and math.isfinite(shifted.bounds[0])):
        return None
    on_behalf = any(file in _ON_BEHALF for file, _ in _calls(origin))
    return (index, int(shifted.bounds[0]) + 1) if on_behalf else None


def _calls(origin: Origin) -> Iterable[tuple[str, str]]:
    return origin.source.jax_calls() if isinstance(origin.source, Traceback) else ()


def _is_jaxs_own(origin: Origin) -> bool:
    files = (file for file, _ in _calls(origin) if not file.startswith(_ON_BEHALF + _HELPERS))
    return any(file.startswith(_LIBRARIES) for file in files)


def _out_of_range(use: _Use, index: float) -> str:
    calls = list(_calls(use.origin))
    adds_size = any(file in _NUMPY_STYLE or name.startswith("dynamic_") for file, name in calls)
    written = index - use.size if index < 0 and adds_size else index
    window = f"a window of {use.width} from " if use.width > 1 else ""
    return (
        f"{window}index {written:.0f} is out of range for an axis of size {use.size}"
        f"{at_line(use.origin)}"
    )
