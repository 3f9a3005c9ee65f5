"""What is checked: a scalar function of named NumPy tensors, and the gradient that it claims."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var, jaxprs_in_params

from pullback.agreement import Tensors
from pullback.errors import InputError
from pullback.native.precision import in_precision

if TYPE_CHECKING:
    from pullback.bayes.verify.as_written import AsWritten


@dataclass(frozen=True)
class Implementations:
    """Scalar JAX functions of the same parameters that claim to be one function, by name.

    The first of `functions` is the reference. Those in `value_only` have no gradient, and need not
    be traceable. `coverage` has fields for the result, such as which kernels ran.
    """

    functions: Mapping[str, Callable[[Any], Any]]
    value_only: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    coverage: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Objective:
    """`arithmetic` is the coarsest floating-point type that the value passes through.

    An objective that has only a value gives a gradient with no tensor.
    """

    point: Tensors
    value: Callable[[Tensors], float]
    gradient: Callable[[Tensors], Tensors]
    arithmetic: np.dtype
    as_written: "AsWritten | None" = None  # for a density under XLA, which may lose digits

    @property
    def epsilon(self) -> float:
        return float(jnp.finfo(self.arithmetic).eps)

    def evaluate(self, tensors: Tensors) -> tuple[float, Tensors]:
        return self.value(tensors), self.gradient(tensors)


def of_function(
    function: Callable[[Any], Any], params: Any, precision: str, value_only: bool = False
) -> Objective:
    """A JAX function of a pytree. Leaves that are not floating-point are held constant."""
    if not callable(function):
        raise InputError(f"gradcheck takes a function or a Density, not {type(function).__name__}")
    paths, structure = jax.tree_util.tree_flatten_with_path(params)
    leaves = [leaf for _, leaf in paths]
    positions: dict[str, int] = {}
    for position, (path, leaf) in enumerate(paths):
        name = jax.tree_util.keystr(path, simple=True, separator=".") or "x"
        dtype = getattr(leaf, "dtype", None) or np.dtype(type(leaf))
        if jnp.issubdtype(dtype, jnp.complexfloating):
            raise InputError(f"{name} is complex; pass its real and imaginary parts as two tensors")
        if jnp.issubdtype(dtype, jnp.floating) and np.size(leaf):
            positions[f"{name} ({position})" if name in positions else name] = position
    if not positions:
        raise InputError("there is nothing to check: params holds no floating-point number")
    point = {name: np.array(leaves[at], dtype=precision) for name, at in positions.items()}

    def loss(tensors: Mapping[str, Any]) -> Any:
        given = {positions[name]: jnp.asarray(tensor) for name, tensor in tensors.items()}
        out = function(
            jax.tree.unflatten(structure, [given.get(at, old) for at, old in enumerate(leaves)])
        )
        if not hasattr(out, "shape") and not isinstance(out, float):
            raise InputError(f"the function must return one number, not a {type(out).__name__}")
        if jnp.size(out) != 1 or not jnp.issubdtype(jnp.result_type(out), jnp.floating):
            raise InputError(f"the function must return one real number, not {jax.typeof(out)}")
        return jnp.reshape(out, ())

    x64 = precision == "float64"
    types = [np.dtype(precision)]
    value, gradient = loss, jax.grad(loss)
    with in_precision(x64):
        try:
            jaxpr = jax.make_jaxpr(loss)(point).jaxpr
            types += _types_downstream(jaxpr)
            value, gradient = jax.jit(value), jax.jit(gradient)
        except (jax.errors.ConcretizationTypeError, jax.errors.NonConcreteBooleanIndexError):
            pass  # The function branches on values in Python, which works without jit.
        except TypeError as error:
            if value_only and isinstance(error, jax.errors.JAXTypeError):
                types.append(jnp.result_type(loss(point)))  # all that shows of its arithmetic
            else:
                mixed = x64 and "float32" in str(error)
                advice = " If it works only in float32, pass precision='float32'." if mixed else ""
                raise InputError(f"the function fails in {precision}: {error}{advice}") from error

    def value_at(tensors: Tensors) -> float:
        with in_precision(x64):
            return float(value(tensors))

    def gradient_at(tensors: Tensors) -> Tensors:
        if value_only:
            return {}
        try:
            with in_precision(x64):
                return {name: np.asarray(g, np.float64) for name, g in gradient(tensors).items()}
        except (TypeError, ValueError, NotImplementedError) as error:
            raise InputError(f"JAX cannot differentiate the function: {error}") from error

    return Objective(
        point, value_at, gradient_at, max(types, key=lambda t: float(jnp.finfo(t).eps))
    )


def _types_downstream(jaxpr: Any) -> Iterator[np.dtype]:
    """The type of each floating-point value that is computed from the floating-point inputs."""

    def floating(variables: Any) -> list[Var]:
        return [v for v in variables if jnp.issubdtype(getattr(v.aval, "dtype", int), jnp.floating)]

    reached = set(floating(jaxpr.invars))
    for equation in jaxpr.eqns:
        if any(isinstance(v, Var) and v in reached for v in equation.invars):
            reached.update(outputs := floating(equation.outvars))
            yield from (v.aval.dtype for v in outputs)  # type: ignore[attr-defined]
            for inner in jaxprs_in_params(equation.params):
                yield from _types_downstream(inner)
