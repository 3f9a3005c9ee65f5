"""Mixed precision for any function: its matrix products and convolutions in bfloat16.

Everything else, such as norms, softmax and the loss, keeps the float32 that it was written in. The
rewrite follows differentiation, so it also reaches the products inside custom gradients.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Var, jaxpr_as_fun, jaxprs_in_params

from pullback.train.matrices import inner_inputs

_NARROW, _WIDE = np.dtype(jnp.bfloat16), np.dtype(np.float32)


def autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, of pytrees of arrays, with its float32 products in bfloat16.

    Its first argument is the parameters. A product is left as it is if it does not depend on them,
    has a vector, is an outer product, asks for a precision, or gives a sine's or cosine's angles.
    """
    angles: set[Any] = set()

    def rewritten(jaxpr: Jaxpr, learnt: set[Any]) -> Jaxpr:
        return jaxpr.replace(eqns=[new for old in jaxpr.eqns for new in equations(old, learnt)])

    def equations(old: Any, learnt: set[Any]) -> Iterator[Any]:
        def inside(value: Any) -> Any:
            if isinstance(value, Jaxpr):
                return rewritten(value, _dependents_inside(old, value, learnt))
            if isinstance(value, ClosedJaxpr):
                return value.replace(jaxpr=inside(value.jaxpr))
            return tuple(map(inside, value)) if type(value) is tuple else value

        if _is_product(old) and old.outvars[0] in learnt and old.outvars[0] not in angles:
            return _narrowed(old)
        return iter([old.replace(params={k: inside(v) for k, v in old.params.items()})])

    def mixed(params: Any, *args: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(params, *args)
        _find_angles(traced.jaxpr, angles)
        learnt = _dependents(traced.jaxpr, traced.jaxpr.invars[: len(jax.tree.leaves(params))])
        narrow = traced.replace(jaxpr=rewritten(traced.jaxpr, learnt))
        results = jaxpr_as_fun(narrow)(*jax.tree.leaves((params, args)))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return mixed


def _dependents(jaxpr: Jaxpr, inputs: Iterable[Any]) -> set[Any]:
    """These `inputs` and all that is computed from them."""
    found = set(inputs)
    for equation in jaxpr.eqns:
        if not any(isinstance(x, Var) and x in found for x in equation.invars):
            continue
        bodies = list(jaxprs_in_params(equation.params))
        if bodies and all(len(body.outvars) == len(equation.outvars) for body in bodies):
            for body in bodies:
                inner = _dependents_inside(equation, body, found)
                results = zip(equation.outvars, body.outvars, strict=True)
                found.update(x for x, own in results if isinstance(own, Var) and own in inner)
        else:
            found.update(equation.outvars)
    return found


def _dependents_inside(equation: Any, body: Any, outer: set[Any]) -> set[Any]:
    """What depends on `outer` in this use of `body`, which other equations may share."""
    found = _dependents(body, (own for x, own in inner_inputs(equation, body) if x in outer))
    if equation.primitive not in (lax.scan_p, lax.while_p):
        return found
    # A loop's carry is the last of the inputs that are not stacked, and comes back as a result.
    inputs = zip(reversed(equation.invars), reversed(body.invars), strict=False)
    results = zip(equation.outvars, body.outvars, strict=False)
    before = [own for x, own in inputs if x.aval.ndim == own.aval.ndim]
    after = [own for x, own in results if x.aval.ndim == own.aval.ndim]
    carried = [(x, y) for x, y in zip(before, after[::-1], strict=False) if isinstance(y, Var)]
    while more := {x for x, y in carried if y in found} - found:
        found = _dependents(body, found | more)
    return found


def _is_product(equation: Any) -> bool:
    return (
        equation.primitive in (lax.dot_general_p, lax.conv_general_dilated_p)
        and equation.params["precision"] is None
        and equation.outvars[0].aval.dtype == _WIDE
        and all(x.aval.dtype in (_WIDE, _NARROW) and x.aval.ndim > 1 for x in equation.invars)
        and any(x.aval.dtype == _WIDE for x in equation.invars)
        and not _is_outer(equation)
    )


def _is_outer(product: Any) -> bool:
    if product.primitive is not lax.dot_general_p:
        return False
    (summed, _), _ = product.params["dimension_numbers"]
    return math.prod(product.invars[0].aval.shape[axis] for axis in summed) == 1


def _find_angles(jaxpr: Jaxpr, angles: set[Any]) -> None:
    """Add what a sine, cosine or complex number is made from, back to the nearest products."""
    for equation in reversed(jaxpr.eqns):
        bodies = list(jaxprs_in_params(equation.params))
        for body in bodies:
            results = zip(equation.outvars, body.outvars, strict=False)
            angles.update(y for x, y in results if x in angles and isinstance(y, Var))
            _find_angles(body, angles)
            angles.update(x for x, own in inner_inputs(equation, body) if own in angles)
        turns = equation.primitive in (lax.sin_p, lax.cos_p) or any(
            jnp.issubdtype(y.aval.dtype, jnp.complexfloating)
            for y in equation.outvars
            if hasattr(y.aval, "dtype")
        )
        passes = not bodies and not _is_product(equation) and angles.intersection(equation.outvars)
        if turns or passes:
            angles.update(x for x in equation.invars if isinstance(x, Var))


def _narrowed(product: Any) -> Iterator[Any]:
    """The equations keep the product's scope and source line, for the profile."""

    def convert(source: Any, target: Var) -> Any:
        params = {"new_dtype": target.aval.dtype, "weak_type": False, "sharding": None}  # type: ignore[attr-defined]
        return product.replace(
            primitive=lax.convert_element_type_p, params=params, invars=[source], outvars=[target]
        )

    factors = [Var(x.aval.update(dtype=_NARROW, weak_type=False)) for x in product.invars]
    result = Var(product.outvars[0].aval.update(dtype=_NARROW, weak_type=False))
    yield from map(convert, product.invars, factors)
    params = product.params | {"preferred_element_type": _NARROW}
    yield product.replace(invars=factors, outvars=[result], params=params)
    yield convert(result, product.outvars[0])
