"""The precision in which a model is traced, so that it means what it does in the caller's script.

Nearly every model is traced in float64, which gives each constant, distribution and special
function all its digits. Some would then mean something else, or fail: they draw from a fixed key,
take a tolerance from a dtype, or start a loop from a float32 array. Those are traced exactly as
the caller's JAX would trace them, and their arithmetic is widened afterwards.
"""

import contextlib
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import Literal, jaxprs_in_params

from pullback.bayes.model.tracing import constants, trace_cache
from pullback.bayes.model.tracing.authors import Author, author_of
from pullback.bayes.model.tracing.containers import is_column, is_pandas, replacing_parts
from pullback.bayes.model.tracing.handlers import abstractly
from pullback.bayes.model.tracing.traced import Key, Traced, trace
from pullback.bayes.model.tracing.vector_signs import with_float32_signs
from pullback.bayes.model.tracing.widen import ModelWidening
from pullback.ir.lowering.custom_rules import derivative_of
from pullback.ir.lowering.values import Shape
from pullback.jaxprs.interpreter import RULES, nested
from pullback.native.precision import in_precision

Function = Callable[[dict[str, Any]], dict[Key, Any]]

_ON_BITS = ("shift_left", "shift_right_logical", "shift_right_arithmetic", "xor", "not", "clz")


@dataclass(frozen=True, eq=False)
class Bound:
    """A model on its arguments. `functools.partial` would merge those of a model that is one."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        """On copies, since it is run several times and may change its arguments in place."""
        args, kwargs = private_copy((self.args, self.kwargs))
        return self.function(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class Precision:
    """How one lowered model is traced. Under each of these its functions read their globals anew.

    `x64` is the setting of the caller's JAX, and `float32_data` says whether an argument is
    narrower than float64. `as_caller` models are traced in the caller's precision. A numeric
    pandas column reaches the model as an array, unless it `keeps_columns`.
    """

    x64: bool
    float32_data: bool = False
    as_caller: bool = False
    keeps_columns: bool = False

    @property
    def callers(self) -> "Precision":
        return dataclasses.replace(self, as_caller=True)

    @property
    def is_float64(self) -> bool:
        """Whether the caller's script has nothing but float64 to begin with."""
        return self.x64 and not self.float32_data

    @property
    def traces_x64(self) -> bool:
        return self.x64 or not self.as_caller

    @functools.cached_property
    def _cache_key(self) -> object:
        return trace_cache.shared_key()

    def bind(self, function: Callable[..., Any], args: Any, kwargs: Any) -> "Bound":
        """The model on its arguments, in the types that it is traced on."""
        return Bound(function, *map_arrays(self.converted, (args, kwargs)))

    def converted(self, array: Any, widens: bool = True) -> Any:
        """One array or column among the arguments, as the model is given it."""
        array = np.array(array) if is_pandas(array) and not self.keeps_columns else array
        if not widens or not isinstance(array.dtype, np.dtype):
            return array
        return _callers(array) if self.as_caller else widened(array)

    @contextlib.contextmanager
    def tracing(self, watch: Callable[[Any], None] | None = None) -> Iterator[None]:
        """In this, the model can be run on abstract values."""
        with (
            abstractly(),
            in_precision(self.traces_x64, watch),
            jax.softmax_custom_jvp(False),  # without its rule it is plain code, which lowers
            # A cached trace would show `watch` nothing.
            trace_cache.cached_under(trace_cache.new_key() if watch else self._cache_key),
        ):
            yield

    def as_it_is(self, function: Function, shapes: Mapping[str, Shape]) -> Traced:
        """A function that runs the model, with the types and constants that JAX gives it."""
        with self.tracing():
            return trace(function, shapes)

    def trace(self, function: Function, shapes: Mapping[str, Shape]) -> Traced:
        """A function that runs the model, as a float64 jaxpr with the caller's meaning."""
        if not self.as_caller:
            return self.widened(self.as_it_is(function, shapes))
        digits = constants.Digits()
        with self.tracing(digits.watch):
            traced = trace(function, shapes)
        if not self.x64:
            with attempt():  # libraries round their own constants before JAX is given them
                digits.learn(wide := Precision(True).as_it_is(function, shapes).jaxpr)
                with in_precision():
                    for eqn in nested(wide.jaxpr.eqns):
                        if eqn.primitive.name in RULES:
                            digits.learn(derivative_of(eqn))
        return self.widened(traced, digits)

    def widened(self, traced: Traced, digits: Callable[[Any], Any] = lambda x: x) -> Traced:
        everywhere = self.float32_data and not self.x64
        ties = None if self.is_float64 else constants.Ties(traced.jaxpr)
        ties = ties if ties and ties.found else None
        widen = ModelWidening(self.traces_x64, self.x64, everywhere, digits, ties)
        with in_precision():
            jaxpr = widen(traced.jaxpr)
            jaxpr = jaxpr if self.x64 else with_float32_signs(jaxpr)
        return dataclasses.replace(traced, jaxpr=jaxpr)

    def matters_to(self, traced: Traced) -> bool:
        """Whether a model that was traced so may mean something else to a 64-bit JAX."""
        inputs = [False] * len(traced.shapes)
        return self.as_caller or ModelWidening(True, self.x64).decides(traced.jaxpr.jaxpr, inputs)

    def changes_meaning(self, wide: Traced, own: Traced) -> bool:
        """Whether a model's float64 trace is another function than the caller's `own`."""
        if self.x64:  # widening the arguments would hide which comparisons are float32's
            inputs = [False] * len(own.shapes)
            if ModelWidening(True, True).decides(own.jaxpr.jaxpr, inputs):
                return True
        elif _draws(wide.jaxpr.jaxpr) or _works_on_bits(own.jaxpr.jaxpr):
            return True
        return constants.differ(own.jaxpr, wide.jaxpr, self.float32_data)


def callers_precision(arguments: Any) -> Precision:
    """That of JAX at this moment, for a model with these arguments."""
    types: list[Any] = []
    map_arrays(lambda x: types.append(np.asarray(x).dtype if is_pandas(x) else x.dtype), arguments)
    narrow = any(jax.dtypes.issubdtype(t, np.floating) and t.itemsize < 8 for t in types)
    return Precision(jax.dtypes.canonicalize_dtype(float) == np.float64, narrow)


@contextlib.contextmanager
def attempt() -> Iterator[None]:
    """For a trace that is only compared. The model need not work in both precisions."""
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def private_copy(arguments: Any) -> Any:
    """Arrays and tables are copied, in any container."""

    def copied(_: Any, part: Any) -> Any:
        if isinstance(part, np.ndarray) or (is_pandas(part) and hasattr(part, "copy")):
            return part.copy()
        return part if inspect.isroutine(part) else None

    return replacing_parts(map_arrays(lambda array: array, arguments), copied)


def map_arrays(function: Callable[[Any], Any], tree: Any) -> Any:
    """With `function` applied to each array and numeric column in plain dicts, lists and tuples."""
    if type(tree) is dict:  # JAX's trees would sort the keys
        return {key: map_arrays(function, value) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map(functools.partial(map_arrays, function), tree))
    is_array = type(tree) is np.ndarray or isinstance(tree, np.number | jax.Array)
    return function(tree) if is_array or is_column(tree) else tree


def widened(array: Any) -> Any:
    """In their own type, counts would wrap in a distribution's `y + 1` or `-y`."""
    kind = getattr(array.dtype, "kind", "?")
    # What `jax.random.PRNGKey` and `split` return must stay as it is.
    is_key = isinstance(array, jax.Array) and array.dtype == np.uint32 and array.shape[-1:] == (2,)
    too_large = array.dtype == np.uint64 and np.asarray(array).max(initial=0) >= 2**63
    if kind not in "fiu" or is_key or too_large:
        return array
    return _with_type(array, np.float64 if kind == "f" else np.int64)


def _callers(array: Any) -> Any:
    short = getattr(array.dtype, "kind", "?") in "iu" and array.dtype.itemsize < 4
    return _with_type(array, np.int32) if short else array


def _with_type(array: Any, dtype: Any) -> Any:
    if array.dtype == dtype or not isinstance(array, jax.Array) or isinstance(array, Tracer):
        return array if array.dtype == dtype else array.astype(dtype)
    with in_precision():
        return jax.device_put(np.asarray(array, dtype))


def _works_on_bits(jaxpr: Any, outer: Author = Author.USER) -> bool:
    """Whether the user's code does what depends on the width of a type, as a hash does."""
    for eqn in jaxpr.eqns:
        name, inner = eqn.primitive.name, [*jaxprs_in_params(eqn.params)]
        if name == "nextafter" and author_of(eqn, outer) is not Author.NUMERICS:
            return True
        if name in _ON_BITS or name == "mul":
            kind = eqn.outvars[0].aval.dtype.kind
            if kind in ("u" if name == "mul" else "iu") and author_of(eqn, outer) is Author.USER:
                return True
        elif inner and any(_works_on_bits(each, author_of(eqn, outer)) for each in inner):
            return True
    return False


def _draws(jaxpr: Any) -> bool:
    """Whether a result depends on random numbers. Those that initialise a module seldom do."""
    live = {var for var in jaxpr.outvars if not isinstance(var, Literal)}
    for eqn in reversed(jaxpr.eqns):
        if not live.isdisjoint(eqn.outvars):
            inner = jaxprs_in_params(eqn.params)
            if eqn.primitive.name in ("random_bits", "random_gamma") or any(map(_draws, inner)):
                return True
            live.update(var for var in eqn.invars if not isinstance(var, Literal))
    return False
