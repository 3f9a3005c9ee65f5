"""Arithmetic that writes machine code: how kernels get explicit SIMD out of LLVM.

A kernel is a plain Python function over `Value`s. It runs while the interpreter or a program is
compiled, and each operator appends one LLVM instruction. The same function gives scalar or
vector code, according to the values it is handed. LLVM splits a vector of `WIDTH` doubles into
whatever registers the machine has.

Multiplications and additions may contract into FMAs. Nothing is reassociated, and NaN and
infinity keep their meaning.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from pullback.ir.kernels.encoding import WIDTH

DOUBLE = ir.DoubleType()
WORD = ir.IntType(64)
INDEX = ir.IntType(32)
LANES = ir.VectorType(DOUBLE, WIDTH)


def define(module: Any, name: str, result: Any, words: int) -> list[Value]:
    """Starts a function of so many 64-bit words, and gives its arguments."""
    kind = ir.FunctionType(result, [WORD] * words)
    function = ir.Function(module, kind, module.get_unique_name(name))
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block())
    return [Value(builder, arg) for arg in function.args]


def _element(kind: Any) -> Any:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _shaped_like(kind: Any, element: Any) -> Any:
    return ir.VectorType(element, kind.count) if isinstance(kind, ir.VectorType) else element


def _constant(element: Any, number: float) -> Any:
    return _interned(element, float(number).hex() if element == DOUBLE else int(number))


# Making and printing constants is most of the time that llvmlite takes.
@functools.lru_cache(4096)
def _interned(element: Any, number: str | int) -> Any:
    return ir.Constant(element, float.fromhex(number) if isinstance(number, str) else number)


@functools.lru_cache(4096)
def _repeated(scalar: Any) -> Any:
    return ir.Constant(ir.VectorType(scalar.type, WIDTH), [scalar] * WIDTH)


@functools.lru_cache(4096)
def _mask(lanes: tuple[int, ...]) -> Any:
    return ir.Constant(ir.VectorType(INDEX, len(lanes)), [_constant(INDEX, lane) for lane in lanes])


def _operator(on_floats: str, on_integers: str, swap: bool = False) -> Callable[..., Value]:
    def apply(self: Value, other: Value | float) -> Value:
        a, b = _unify(other, self) if swap else _unify(self, other)
        if a.is_float:
            return a.new(getattr(a.builder, on_floats)(a.raw, b.raw, flags=("contract",)))
        return a.new(getattr(a.builder, on_integers)(a.raw, b.raw))

    return apply


def _comparison(symbol: str) -> Callable[..., Value]:
    def apply(self: Value, other: Value | float) -> Value:
        a, b = _unify(self, other)
        compare = a.builder.fcmp_ordered if a.is_float else a.builder.icmp_signed
        return a.new(compare(symbol, a.raw, b.raw))

    return apply


class Value:
    """A double, integer or truth value in the code being written, or a vector of them."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder = builder
        self.raw = raw

    __add__, __radd__ = _operator("fadd", "add"), _operator("fadd", "add", swap=True)
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", swap=True)
    __mul__, __rmul__ = _operator("fmul", "mul"), _operator("fmul", "mul", swap=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", swap=True)
    __mod__ = _operator("frem", "srem")
    __and__, __or__ = _operator("", "and_"), _operator("", "or_")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")
    equals = _comparison("==")

    def __neg__(self) -> Value:
        return self.new(self.builder.fneg(self.raw))

    def __invert__(self) -> Value:
        return self.new(self.builder.not_(self.raw))

    def __abs__(self) -> Value:
        return self.intrinsic("fabs")

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is being written: use `where`")

    @property
    def is_float(self) -> bool:
        return bool(_element(self.raw.type) == DOUBLE)

    @property
    def is_vector(self) -> bool:
        return isinstance(self.raw.type, ir.VectorType)

    @property
    def is_zero(self) -> bool:
        """Whether it is known to be, while the code is being written."""
        zero = _constant(DOUBLE, 0.0)
        return self.raw is zero or self.raw is _repeated(zero)

    def new(self, raw: Any) -> Value:
        return Value(self.builder, raw)

    def constant(self, number: float, element: Any = None) -> Value:
        """`number` with this value's shape, and its element type unless another is given."""
        scalar = _constant(element or _element(self.raw.type), number)
        return self.new(_repeated(scalar) if self.is_vector else scalar)

    def splat(self) -> Value:
        """A scalar repeated in every lane."""
        if self.is_vector:
            return self
        if isinstance(self.raw, ir.Constant):
            return self.new(_repeated(self.raw))
        empty = ir.Constant(ir.VectorType(self.raw.type, WIDTH), ir.Undefined)
        return self.new(empty).with_lane(0, self).shuffle([0] * WIDTH)

    def shuffle(self, lanes: list[int], other: Value | None = None) -> Value:
        """The given lanes of this vector and, from `WIDTH` on, of the other."""
        second = self if other is None else other
        return self.new(self.builder.shuffle_vector(self.raw, second.raw, _mask(tuple(lanes))))

    def lane(self, position: int) -> Value:
        return self.new(self.builder.extract_element(self.raw, _constant(INDEX, position)))

    def with_lane(self, position: int, scalar: Value) -> Value:
        at = _constant(INDEX, position)
        return self.new(self.builder.insert_element(self.raw, scalar.raw, at))

    def to_integer(self) -> Value:
        return self.new(self.builder.fptosi(self.raw, WORD))

    def to_double(self) -> Value:
        return self.new(self.builder.sitofp(self.raw, DOUBLE))

    def to_float32(self) -> Value:
        """The nearest float32, held as a double."""
        short = self.builder.fptrunc(self.raw, _shaped_like(self.raw.type, ir.FloatType()))
        return self.new(self.builder.fpext(short, self.raw.type))

    def total(self) -> Value:
        """The sum of the lanes, pairwise."""
        value, half = self, WIDTH // 2
        while half:
            value = value + value.shuffle([lane ^ half for lane in range(WIDTH)])
            half //= 2
        return value.lane(0)

    def any(self) -> Value:
        if not self.is_vector:
            return self
        return ~self.new(self.builder.bitcast(self.raw, ir.IntType(WIDTH))).equals(0)

    def bits(self) -> Value:
        return self.new(self.builder.bitcast(self.raw, _shaped_like(self.raw.type, WORD)))

    def from_bits(self) -> Value:
        return self.new(self.builder.bitcast(self.raw, _shaped_like(self.raw.type, DOUBLE)))

    def intrinsic(self, name: str, *others: Value) -> Value:
        suffix = f"v{WIDTH}f64" if self.is_vector else "f64"
        return call(f"llvm.{name}.{suffix}", self.raw.type, self, *others)


def _unify(a: Any, b: Any) -> tuple[Value, Value]:
    a = a if isinstance(a, Value) else b.constant(a)
    b = b if isinstance(b, Value) else a.constant(b)
    return (a.splat(), b.splat()) if a.is_vector != b.is_vector else (a, b)


def call(callee: str | Value, result: Any, *args: Value) -> Value:
    """Calls a function by its name, which LLVM or the process must know, or by its address."""
    kind = ir.FunctionType(result, [arg.raw.type for arg in args])
    if isinstance(callee, Value):
        builder = callee.builder
        function = builder.inttoptr(callee.raw, kind.as_pointer())
    else:
        builder = args[0].builder
        function = builder.module.globals.get(callee) or ir.Function(builder.module, kind, callee)
    return Value(builder, builder.call(function, [arg.raw for arg in args]))


def on_stack(like: Value, kind: Any, count: int | None = None) -> Value:
    """The address of room that lasts as long as the function being written."""
    with like.builder.goto_entry_block():
        return like.new(like.builder.alloca(kind, count))


def where(condition: Value, yes: Value | float, no: Value | float) -> Value:
    if not isinstance(yes, Value) and not isinstance(no, Value):
        yes = condition.constant(yes, DOUBLE)
    a, b = _unify(yes, no)
    return a.new(a.builder.select(condition.raw, a.raw, b.raw))


def pack(scalars: list[Value]) -> Value:
    vector = scalars[0].splat()
    for position, scalar in enumerate(scalars[1:], 1):
        vector = vector.with_lane(position, scalar)
    return vector


def first_lanes(count: Value) -> Value:
    """True in the first `count` lanes."""
    return count.new(ir.Constant(ir.VectorType(WORD, WIDTH), list(range(WIDTH)))) < count


def by_lane(function: Callable[..., Value], *args: Value) -> Value:
    """A function of scalars, applied to vectors one lane at a time."""
    if not args[0].is_vector:
        return function(*args)
    return pack([function(*(arg.lane(i) for arg in args)) for i in range(WIDTH)])


def libm(name: str, *args: Value) -> Value:
    """The C library's function."""
    return by_lane(functools.partial(call, name, DOUBLE), *args)


def patched(value: Value, rare: Value, slow: Callable[[], Value]) -> Value:
    """`where(rare, slow(), value)`, running `slow` only when some lane needs it."""
    result = Variable(value)
    with when(rare.any(), likely=False):
        result.set(where(rare, slow(), value))
    return result.get()


class Variable:
    """A value that changes inside a loop or branch. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self._home = on_stack(first, first.raw.type)
        self.set(first)

    def get(self) -> Value:
        return self._home.new(self._home.builder.load(self._home.raw))

    def set(self, value: Value) -> None:
        value.builder.store(value.raw, self._home.raw)

    def add(self, value: Value | float) -> None:
        self.set(self.get() + value)


class Pointer:
    """The address of doubles, 32-bit indices or 64-bit words. Integers load as 64 bits."""

    def __init__(self, address: Value, element: Any = DOUBLE) -> None:
        self.address = address
        self.element = element

    def __add__(self, offset: Value | int) -> Pointer:
        step = offset.raw if isinstance(offset, Value) else WORD(offset)
        moved = self.address.builder.gep(self._as(self.element), [step])
        return Pointer(self.address.new(moved), self.element)

    def __getitem__(self, offset: Value | int) -> Value:
        builder = self.address.builder
        loaded = builder.load((self + offset).address.raw)
        return Value(builder, builder.sext(loaded, WORD) if self.element == INDEX else loaded)

    def __setitem__(self, offset: Value | int, value: Value) -> None:
        is_index = self.element == INDEX
        raw = value.builder.trunc(value.raw, INDEX) if is_index else value.raw
        value.builder.store(raw, (self + offset)._as(raw.type), align=4 if is_index else 8)

    def lanes(self, offset: Value | int) -> Value:
        return self.address.new(self.address.builder.load((self + offset)._as(LANES), align=8))

    def load_first(self, offset: Value | int, count: Value) -> Value:
        """At most `count` lanes, then zeros. The memory after them is not touched."""
        source = count.new((self + offset)._as(LANES))
        zeros = count.constant(0.0, DOUBLE).splat()
        name = f"llvm.masked.load.v{WIDTH}f64.p0"
        return call(name, LANES, source, count.new(INDEX(8)), first_lanes(count), zeros)

    def store_first(self, offset: Value | int, value: Value, count: Value) -> None:
        """Store at most `count` lanes and leave the memory after them alone."""
        target = value.new((self + offset)._as(LANES))
        name = f"llvm.masked.store.v{WIDTH}f64.p0"
        call(name, ir.VoidType(), value, target, value.new(INDEX(8)), first_lanes(count))

    def _as(self, element: Any) -> Any:
        builder, raw = self.address.builder, self.address.raw
        convert = builder.inttoptr if raw.type == WORD else builder.bitcast
        return convert(raw, element.as_pointer())


@contextmanager
def when(condition: Value, likely: bool | None = None) -> Iterator[None]:
    with condition.builder.if_then(condition.raw, likely=likely):
        yield


@contextmanager
def loop(
    start: Value | int, stop: Value, step: Value | int = 1, unroll: bool = False
) -> Iterator[Value]:
    """`for i in range(start, stop, step)`, never vectorised. With `unroll`, LLVM may unroll it."""
    builder, module = stop.builder, stop.builder.module
    counter = Variable(_unify(start, stop)[0])
    test, body, done = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch((counter.get() < stop).raw, body, done)
    builder.position_at_end(body)
    yield counter.get()
    counter.add(step)  # type: ignore[arg-type]
    hints = [module.add_metadata(["llvm.loop.isvectorized", INDEX(1)])]
    if not unroll:
        hints.append(module.add_metadata(["llvm.loop.unroll.disable"]))
    identity = ir.MDValue(module, hints, name=str(len(module.metadata)))
    identity.operands = (identity, *hints)  # LLVM asks that a loop's hints refer to themselves
    builder.branch(test).set_metadata("llvm.loop", identity)
    builder.position_at_end(done)


@contextmanager
def repeat(condition: Callable[[], Value], like: Value) -> Iterator[Value]:
    """`while condition():`. It gives a counter that stays 0."""
    builder = like.builder
    test, body, done = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().raw, body, done)
    builder.position_at_end(body)
    yield like.constant(0)
    builder.branch(test)
    builder.position_at_end(done)
