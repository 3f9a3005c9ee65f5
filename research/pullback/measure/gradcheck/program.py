"""A traced function, compiled with its arithmetic raised to float64."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import Literal, Var, jaxpr_as_fun, jaxprs_in_params

from pullback.jaxprs.interpreter import body_of, is_real, nested, opened
from pullback.jaxprs.source import JAX
from pullback.jaxprs.widen import Widening, as_type, wide
from pullback.native.precision import in_precision

_ALIGNMENT = 64
_GAMMA = "random_gamma"  # also behind beta, Dirichlet and t draws
# JAX rounds these by itself, in the derivatives of erf, erfc, erf_inv, exp2 and cbrt.
_NUMBERS_OF_JAX = (2 / math.sqrt(math.pi), math.sqrt(math.pi) / 2, math.log(2), 1 / 3)


@dataclass(eq=False)
class Compiling(Widening):
    """Widens if `raised`, and lets callbacks have their float64 arrays."""

    raised: bool
    numbers: set[float]

    def constant(self, value: Any, aval: Any) -> Any:
        """A number gets back its digits, so that `x * 0.1` and a rule's `g / 10` agree.

        A comparison keeps the rounded one, which the script's data may equal.
        """
        held = super().constant(value, aval)
        compared = self.path and not any(is_real(var.aval) for var in self.path[-1].outvars)
        if not self.raised or compared or not is_real(aval) or aval.shape:
            return held
        size = abs(float(held))
        if not math.isfinite(size) or (4 * size).is_integer():
            return held
        numbers = np.array([*self.numbers])
        with np.errstate(over="ignore"):
            alike = numbers[numbers.astype(aval.dtype) == size]
        return np.copysign(min(alike, key=lambda each: abs(each - size), default=size), held)

    def keeps_its_types(self, eqn: Any) -> bool:
        return _is_draw(eqn) or super().keeps_its_types(eqn)

    def dtype(self, dtype: Any) -> Any:
        return wide(dtype) if self.raised else dtype

    def changes(self, eqn: Any) -> bool:
        special = ("pure_callback", "debug_callback", "reduce_precision") if self.raised else ()
        return eqn.primitive.name in (*special, _GAMMA) or super().changes(eqn)

    def equation(self, eqn: Any, args: list[Any]) -> list[Any]:
        if eqn.primitive.name == _GAMMA:
            key, shape = args[0], jnp.asarray(args[1])
            [unit] = super().equation(eqn, [key, jnp.ones_like(shape)])
            moved = functools.partial(_at_same_quantile, eqn.params["log_space"])
            return on_host(moved, [unit, shape], [jax.typeof(unit)])
        name = eqn.primitive.name if self.raised else ""
        if name == "reduce_precision" and eqn.invars[0].aval.dtype != np.float64:
            return args  # in a program that is float64 already, the rounding is meant
        if name == "debug_callback":
            return on_host(eqn.params["callback"], args, [])
        if name == "pure_callback":
            given = [as_type(x, var.aval.dtype) for x, var in zip(args, eqn.invars, strict=True)]
            results = on_host(eqn.params["callback"], given, [var.aval for var in eqn.outvars])
            return [as_type(x, wide(x.dtype)) for x in results]
        return super().equation(eqn, args)


@dataclass(frozen=True)
class Program:
    """A jaxpr, traced with JAX's x64 setting at `traced_x64`, that runs in float64 if `x64`.

    `numbers` has the size of each Python float that its traces were given, before rounding.
    """

    closed: Any
    traced_x64: bool
    x64: bool
    numbers: set[float] = field(default_factory=lambda: set(_NUMBERS_OF_JAX))

    def traced(self, function: Callable[..., Any], avals: Sequence[Any]) -> "Program":
        """Another function, in the same precision."""

        def note(value: Any) -> None:
            if type(value) in (float, np.float64) and math.isfinite(value):
                self.numbers.add(abs(value))

        with in_precision(self.traced_x64, note):
            return replace(self, closed=jax.make_jaxpr(function)(*avals))

    def text(self) -> str | None:
        """The jaxpr as JAX prints it, unless that leaves out arrays or callbacks."""
        eqns = [*nested(self.closed.eqns)]
        inner = [self.closed, *(each for eqn in eqns for each in jaxprs_in_params(eqn.params))]
        arrays = (
            x for eqn in eqns for x in eqn.invars if isinstance(x, Literal) and np.ndim(x.val)
        )
        hides = any(each.constvars for each in map(opened, inner)) or any(arrays)
        return None if hides or any("callback" in e.params for e in eqns) else str(self.closed)

    def compiled(self, compiling: Compiling | None = None) -> "Compiled":
        compiling = compiling or Compiling(self.traced_x64, self.x64, self.numbers)
        with in_precision(self.x64):
            closed = compiling.retraced(self.closed)
            return Compiled(closed, jax.jit(jaxpr_as_fun(closed)), self.x64)


@dataclass(frozen=True)
class Compiled:
    """Takes and gives NumPy arrays."""

    closed: Any
    function: Callable[..., Any]
    x64: bool

    def __call__(self, *arrays: Any) -> list[np.ndarray]:
        with in_precision(self.x64):
            results = [np.asarray(each) for each in self.function(*arrays)]
            jax.effects_barrier()
        return results

    @property
    def arithmetic(self) -> np.dtype:
        """The coarsest type that the inputs pass through."""
        inputs = [aval.dtype for aval in self.closed.in_avals if is_real(aval)]
        return coarsest([*inputs, *_types_downstream(self.closed.jaxpr)])


def is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(getattr(array, "dtype", int), jax.dtypes.prng_key))


def _is_draw(eqn: Any) -> bool:
    """Whether it is a sampler that no parameter moves. Any other is raised, on the same bits."""
    if eqn.primitive.name != "jit" or not any(is_key(var.aval) for var in eqn.invars):
        return False
    fixed = all(isinstance(var, Literal) or not is_real(var.aval) for var in eqn.invars)
    return fixed and (opened(body_of(eqn)).debug_info.func_filename or "").startswith(JAX)


def _at_same_quantile(in_logs: bool, unit: Any, shape: Any) -> list[np.ndarray]:
    """Gamma draws of shape 1, moved to another `shape`.

    JAX's gradient holds a draw's quantile fixed, which its rejection sampler does not do at a
    fixed key. So this, and not the sampler, is the function that has that gradient.
    """
    from scipy.special import gammaincinv

    draws = np.asarray(unit, np.float64)
    found = gammaincinv(np.asarray(shape), -np.expm1(-(np.exp(draws) if in_logs else draws)))
    found = np.maximum(found, np.finfo(unit.dtype).tiny)
    return [np.asarray(np.log(found) if in_logs else found, unit.dtype)]


def aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An empty array that XLA reads in place. It would copy NumPy's own, at each call."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def coarsest(types: Sequence[Any]) -> np.dtype:
    return np.dtype(max(types, key=lambda each: float(jnp.finfo(each).eps)))


def on_host(function: Callable[..., Any], args: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """Call `function` from the traced program, for results of these shapes and types.

    The x64 setting is that of one thread, and a callback may run in another. So arrays of 64-bit
    numbers travel as pairs of 32-bit words.
    """

    def is_long(x: Any) -> bool:
        return x.dtype in (np.float64, np.int64, np.uint64)

    def call(*words: Any) -> list[np.ndarray]:
        arrays = (
            np.array(x).view(aval.dtype)[..., 0] if is_long(aval) else x
            for x, aval in zip(words, avals, strict=True)
        )
        with jax.enable_x64():
            found = [*map(np.array, function(*map(jax.device_put, arrays)) or ())]
        if [x.dtype for x in found] != [x.dtype for x in results]:
            raise TypeError("a callback does not return the types that it declares")
        return [x[..., None].view(np.uint32) if is_long(x) else x for x in found]

    avals, cast = [*map(jax.typeof, args)], jax.lax.bitcast_convert_type
    shapes = [jax.ShapeDtypeStruct((*x.shape, 2), np.uint32) if is_long(x) else x for x in results]
    found = io_callback(call, shapes, *(cast(x, np.uint32) if is_long(x) else x for x in args))
    return [cast(x, y.dtype) if is_long(y) else x for x, y in zip(found, results, strict=True)]


def _types_downstream(jaxpr: Any) -> Iterator[np.dtype]:
    """The type of each floating-point value that is computed from the floating-point inputs."""
    reached = {var for var in jaxpr.invars if is_real(var.aval)}
    for eqn in jaxpr.eqns:
        if any(isinstance(var, Var) and var in reached for var in eqn.invars):
            foreign = eqn.primitive.name in ("bitcast_convert_type", "io_callback")
            reached.update(var for var in eqn.outvars if foreign or is_real(var.aval))
            yield from (var.aval.dtype for var in eqn.outvars if is_real(var.aval))
            for inner in jaxprs_in_params(eqn.params):
                yield from _types_downstream(inner)
