"""Mixed precision for any function: its matrix products and convolutions in bfloat16.

Everything else, such as norms, softmax and the loss, keeps the float32 that it was written in. The
rewrite follows differentiation, so it also reaches the products inside custom gradients.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Var, jaxpr_as_fun

_NARROW, _WIDE = np.dtype(jnp.bfloat16), np.dtype(np.float32)


def autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, of pytrees of arrays, with its float32 products in bfloat16.

    A product with a vector, or one that asks for a precision, is left as it is.
    """

    def rewritten(value: Any) -> Any:
        if isinstance(value, Jaxpr):
            return value.replace(eqns=[new for old in value.eqns for new in equations(old)])
        if isinstance(value, ClosedJaxpr):
            return value.replace(jaxpr=rewritten(value.jaxpr))
        return tuple(map(rewritten, value)) if type(value) is tuple else value

    def equations(old: Any) -> Iterator[Any]:
        if _is_product(old):
            return _narrowed(old)
        return iter([old.replace(params={k: rewritten(v) for k, v in old.params.items()})])

    def mixed(*args: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        results = jaxpr_as_fun(rewritten(traced))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return mixed


def _is_product(equation: Any) -> bool:
    return (
        equation.primitive in (lax.dot_general_p, lax.conv_general_dilated_p)
        and equation.params["precision"] is None
        and equation.outvars[0].aval.dtype == _WIDE
        and all(x.aval.dtype in (_WIDE, _NARROW) and x.aval.ndim > 1 for x in equation.invars)
        and any(x.aval.dtype == _WIDE for x in equation.invars)
    )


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
