"""What is checked: a scalar function of named NumPy tensors, and the gradient that it claims."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from pullback.agreement import Tensors
from pullback.errors import InputError
from pullback.jaxprs.interpreter import nested
from pullback.jaxprs.modules import settings_in
from pullback.jaxprs.nan import parameter_names
from pullback.measure.gradcheck.program import Program, aligned, coarsest
from pullback.measure.gradcheck.recording import Recording, Suspect
from pullback.native.precision import in_precision

if TYPE_CHECKING:
    from pullback.bayes.verify.as_written import AsWritten

_MOST_FORWARD = 2000  # parameters, for a `while_loop`, which has only forward mode
_UNTRACEABLE = (jax.errors.JAXTypeError, jax.errors.NonConcreteBooleanIndexError)


@dataclass(frozen=True)
class Implementations:
    """Scalar JAX functions of the same parameters that claim to be one function, by name.

    The first of them is the reference. Those in `value_only` have no gradient, and need not be
    traceable. `coverage` has fields for the result, such as which kernels ran. `also` has the same
    functions on other inputs. All are traced in the precision of the check.
    """

    functions: Mapping[str, Callable[[Any], Any]]
    value_only: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    coverage: Mapping[str, str] = field(default_factory=dict)
    also: "Implementations | None" = None


@dataclass(frozen=True)
class Objective:
    """`arithmetic` is the coarsest floating-point type that the value passes through.

    An objective that has only a value gives a gradient with no tensor. A JAX function that can be
    traced has its `program`, and a `recording` of the user's derivative rules in that. If the
    value holds something as it is at the point, `value_around` gives that for another point.
    """

    point: Tensors
    value: Callable[[Tensors], float]
    gradient: Callable[[Tensors], Tensors]
    arithmetic: np.dtype
    as_written: "AsWritten | None" = None  # for a density under XLA, which may lose digits
    program: Program | None = None
    recording: Recording | None = None
    value_around: Callable[[Tensors], Callable[[Tensors], float]] | None = None

    @property
    def epsilon(self) -> float:
        return float(jnp.finfo(self.arithmetic).eps)

    def evaluate(self, tensors: Tensors) -> tuple[float, Tensors]:
        return self.value(tensors), self.gradient(tensors)

    def moved_to(self, point: Tensors) -> "Objective":
        value = self.value_around(point) if self.value_around else self.value
        return replace(self, point=point, value=value)


def of_function(
    function: Callable[[Any], Any],
    params: Any,
    precision: str,
    value_only: bool = False,
    any_type: bool = False,
) -> Objective:
    """A JAX function of a pytree. Leaves that are not floating-point are held constant.

    Other types can mean other draws, branches and constants. So for float64 it is traced just as
    the caller's script would trace it, and that program is raised. It gets parameters of the
    check's own precision only if it is written for `any_type`, or fails on the script's.
    """
    if not callable(function):
        raise InputError(f"gradcheck takes a function or a Density, not {type(function).__name__}")
    paths, structure = jax.tree_util.tree_flatten_with_path(params)
    leaves = [leaf for _, leaf in paths]
    positions: dict[str, int] = {}
    is_setting = settings_in(params)
    for position, (path, leaf) in enumerate(paths):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        name = name or parameter_names(function, 1)[0]
        dtype = getattr(leaf, "dtype", None) or np.dtype(type(leaf))
        if jnp.issubdtype(dtype, jnp.complexfloating):
            raise InputError(f"{name} is complex; pass its real and imaginary parts as two tensors")
        if jnp.issubdtype(dtype, jnp.floating) and np.size(leaf) and not is_setting[position]:
            positions[f"{name} ({position})" if name in positions else name] = position
    if not positions:
        raise InputError("there is nothing to check: params holds no floating-point number")
    point = {name: aligned(np.shape(leaves[at]), precision) for name, at in positions.items()}
    for name, at in positions.items():
        point[name][...] = leaves[at]

    def loss(*tensors: Any) -> Any:
        given = dict(zip(positions.values(), map(jnp.asarray, tensors), strict=True))
        out = function(
            jax.tree.unflatten(structure, [given.get(at, old) for at, old in enumerate(leaves)])
        )
        if isinstance(out, tuple | list) and out:
            out = out[0]
        if isinstance(out, Mapping):
            out = out.get("loss", out)
        if not hasattr(out, "shape") and not isinstance(out, float):
            raise InputError(f"the function must return one number, not a {type(out).__name__}")
        if jnp.size(out) != 1 or not jnp.issubdtype(jnp.result_type(out), jnp.floating):
            raise InputError(f"the function must return one real number, not {jax.typeof(out)}")
        return jnp.reshape(out, ())

    x64 = precision == "float64"

    def objective(traced_x64: bool, types: Sequence[Any]) -> Objective:
        try:
            program = Program(None, traced_x64, x64).traced(loss, types)
            return _compiled(program, point, value_only)
        except _UNTRACEABLE:
            return _eager(loss, point, traced_x64, types, value_only)

    if x64 and not any_type:
        own = (jax.typeof(leaves[at]) for at in positions.values())
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in own]
        with contextlib.suppress(TypeError, ValueError, AssertionError, RuntimeError):
            return objective(jnp.result_type(float) == np.float64, types)
    try:
        return objective(x64, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in point.values()])
    except TypeError as error:
        raise InputError(f"the function fails: {error}") from error


def _compiled(program: Program, point: Tensors, value_only: bool) -> Objective:
    recording, pull_back = None, None
    if not value_only:
        with _differentiating(passing=_UNTRACEABLE):
            recording, pull_back = _differentiated(program)
    compiled = program.compiled()  # only now are all its `numbers` known

    def value(tensors: Tensors) -> float:
        return float(compiled(*map(tensors.get, point))[0])

    def gradient(tensors: Tensors) -> Tensors:
        found = pull_back(*map(tensors.get, point)) if pull_back else []
        return {name: np.asarray(g, np.float64) for name, g in zip(point, found, strict=False)}

    objective = Objective(point, value, gradient, compiled.arithmetic, None, program, recording)
    if any(e.primitive.name in ("ffi_call", "pure_callback") for e in nested(program.closed.eqns)):
        objective.evaluate(point)  # foreign code shows only now whether it takes these types
    return objective


def _differentiated(program: Program) -> tuple[Recording, Callable[..., list[np.ndarray]]]:
    """A recording of the user's rules, and the gradient. In reverse mode they are one program."""
    avals = program.closed.in_avals
    try:
        return (Recording(program, Suspect.USER),) * 2
    except ValueError as error:
        if "while_loop" not in str(error) or sum(each.size for each in avals) > _MOST_FORWARD:
            raise
    gradient = jax.jacfwd(lambda args: jaxpr_as_fun(program.closed)(*args)[0])
    compiled = program.traced(lambda *args: gradient(args), avals).compiled()
    return Recording(program, Suspect.USER, forward=True), compiled


def _eager(
    loss: Callable[..., Any], point: Tensors, x64: bool, types: Sequence[Any], value_only: bool
) -> Objective:
    """For a function that branches on values in Python, or passes them to NumPy."""

    def of_tensors(tensors: Tensors) -> Any:
        pairs = zip(point, types, strict=True)
        return loss(*(jnp.asarray(tensors[name], each.dtype) for name, each in pairs))

    def value(tensors: Tensors) -> float:
        with in_precision(x64):
            return float(of_tensors(tensors))

    def gradient(tensors: Tensors) -> Tensors:
        with in_precision(x64), _differentiating():
            found = {} if value_only else jax.grad(of_tensors)(tensors)
        return {name: np.asarray(g, np.float64) for name, g in found.items()}

    with in_precision(x64):  # the result's type is all that shows of its arithmetic
        result = jnp.result_type(of_tensors(point))
    return Objective(point, value, gradient, coarsest([result, *(each.dtype for each in types)]))


@contextlib.contextmanager
def _differentiating(passing: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    try:
        yield
    except passing:
        raise
    except (TypeError, ValueError, NotImplementedError) as error:
        raise InputError(f"JAX cannot differentiate the function: {error}") from error
