"""Mistakes in the indices that a model's data give, which XLA would pass over in silence.

XLA moves a read that is out of range to the nearest element, and drops such a write. Where the
index is data and the user chose no `mode`, that is a mistake. An index that depends on a parameter
keeps JAX's meaning. In a scan an index is a placeholder, so it is judged when the loop is closed
and its value in every iteration is known. A read is only noted: the model may discard its result.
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
from pullback.ir.lowering.values import Opaque, Tensor, Value, measured
from pullback.ir.transforms.loops import Recurrence

_READS = (lax.gather_p, lax.dynamic_slice_p)
INDEXING = (
    *(*_READS, lax.dynamic_update_slice_p, lax.scatter_p, lax.scatter_add_p, lax.scatter_sub_p),
    *(lax.scatter_mul_p, lax.scatter_max_p, lax.scatter_min_p),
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
    """The last of the `mistakes` is refused whatever becomes of its result."""


@dataclass(frozen=True)
class Wrap:
    """A line at which the data's -1 stands for the last of `size` elements.

    If it is `ambiguous`, the same expression also names that element by its own number.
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
class Plant:
    """For a trial: the reads at this line give `number` wherever they are out of range."""

    line: str
    number: float

    def into(self, f: Builder, eqn: Any, args: Sequence[Value], values: list[Value]) -> list[Value]:
        if eqn.primitive not in _READS or at_line(f.origin) != self.line:
            return values
        windows, (read,) = windows_of(f, eqn, args), values
        if not windows or _mode_was_chosen(eqn) or _is_jaxs_own(f.origin):
            return values
        inside, dtype = windows.inside(f), eqn.outvars[0].aval.dtype
        if inside.value is not None and inside.value.all():
            return values
        if not isinstance(read, Tensor) or dtype.kind == "c":
            return [Opaque(eqn.primitive.name, "cannot be followed")]
        number = np.array(self.number).astype(np.int64).astype(dtype).astype(float)
        bounds = read.bounds and measured(np.array([*read.bounds, number]))
        return [Tensor(f("select", inside, read.node, float(number)), read.shape, bounds)]


@dataclass(frozen=True)
class _Use:
    """Each `index` starts a window of `width` on an axis of `size`, wherever `live` is true."""

    kind: Literal["refused", "read", "filled", "wrapped"]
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
        self.mistakes: list[Opaque] = []  # every index that was out of range
        self.reads: dict[str, Opaque] = {}  # the first such read at each line
        self._minus_one: dict[Any, Wrap] = {}  # by call site and size
        self._last: set[Any] = set()  # those where the last element is named by its own number

    @property
    def wraps(self) -> list[Wrap]:
        found = self._minus_one.items()
        return [dataclasses.replace(wrap, ambiguous=key in self._last) for key, wrap in found]

    def equation(
        self, eqn: Any, args: Sequence[Value], live: Node, in_loop: bool, in_rule: bool
    ) -> None:
        """`live` is false in a branch that is not taken. No trial sees a derivative rule's read."""
        if not in_loop:
            self._in_loop.clear()
        for use in self._uses(eqn, args, live):
            if use.kind == "refused" and eqn.primitive in _READS and not in_rule:
                use = dataclasses.replace(use, kind="read")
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
            self._note_wrap(use, index)
        elif len(outside := index[(index < 0) | (index > use.size - use.width)]):
            mistake = Opaque(use.origin.primitive, _out_of_range(use, outside[0]))
            if use.kind == "filled":
                self.filled = self.filled or mistake
            elif not _is_jaxs_own(use.origin):
                self.mistakes.append(mistake)
                if use.kind == "refused":
                    raise IndexOutOfRange
                self.reads.setdefault(at_line(use.origin), mistake)

    def _note_wrap(self, use: _Use, index: np.ndarray) -> None:
        source = use.origin.source
        if not isinstance(source, Traceback) or source.is_the_engines() or _is_jaxs_own(use.origin):
            return
        key = source.call_site(), use.size
        if index.min(initial=0) == -1:
            self._minus_one[key] = Wrap(at_line(use.origin), use.size)
        if index.max(initial=-1) == use.size - 1:
            self._last.add(key)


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
    """If it is JAX's `where(i < 0, i + size, i)` and `i` may name the last element: `i`, `size`."""
    if eqn.primitive is not lax.select_n_p or len(args) != 3:
        return None
    _, index, shifted = args
    if not (isinstance(index, Tensor) and index.bounds):
        return None
    if not (isinstance(shifted, Tensor) and shifted.bounds):
        return None
    (low, high), size = index.bounds, shifted.bounds[0] - index.bounds[0]
    # The bounds of what a loop carries are loose, so its values decide once they are known.
    if not 0 < size < math.inf or not (low <= -1 or low == high == size - 1):
        return None
    return (index, int(size)) if any(file in _ON_BEHALF for file, _ in _calls(origin)) else None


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
