"""Whether a model means something else once its arguments have been converted for tracing.

A pandas column becomes an array, though its `std()` and its labels are not an array's. An unsigned
integer is widened, though `~y` depends on its width.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pullback.bayes.model.tracing import constants, handlers
from pullback.bayes.model.tracing.containers import Arguments, is_pandas
from pullback.bayes.model.tracing.precision import Bound, Precision, attempt, map_arrays, widened
from pullback.bayes.model.tracing.traced import Key
from pullback.errors import InputError
from pullback.jaxprs.interpreter import nested


def with_meaning_kept(
    precision: Precision, function: Callable[..., Any], arguments: Arguments
) -> Precision:
    """`precision`, which keeps pandas' columns if the model relies on them."""
    arrays: list[Any] = []
    map_arrays(arrays.append, arguments)
    if any(map(is_pandas, arrays)):
        columns = dataclasses.replace(precision, keeps_columns=True)
        if own := _distributions(precision, columns.bind(function, *arguments)):
            plain = _distributions(precision, precision.bind(function, *arguments))
            precision = columns if not plain or constants.differ(own, plain, False) else precision
    if types := [array.dtype for array in arrays if _is_widened_unsigned(array)]:
        _check_unsigned(precision, function, arguments, types[0])
    return precision


def _is_widened_unsigned(array: Any) -> bool:
    return getattr(array.dtype, "kind", "?") == "u" and widened(array) is not array


def _check_unsigned(
    precision: Precision, function: Callable[..., Any], arguments: Arguments, dtype: Any
) -> None:
    """Either meaning may be the intended one: the script's for `~y`, the wide one for `y - 1`."""

    def unless_unsigned(array: Any) -> Any:
        return precision.converted(array, widens=not _is_widened_unsigned(array))

    own = _distributions(precision, Bound(function, *map_arrays(unless_unsigned, arguments)))
    wide = own and _distributions(precision, precision.bind(function, *arguments))
    if wide and (_inverts(own) or constants.differ(own, wide, False)):
        raise InputError(
            f"the model's result depends on an argument being of type {dtype}, as `~y` does, or a "
            "difference that wraps around below zero. Pass that argument with .astype(int), and "
            f"write `{np.iinfo(dtype).max} - y` for `~y`."
        )


def _inverts(closed: Any) -> bool:
    inversions = (eqn for eqn in nested(closed.jaxpr.eqns) if eqn.primitive.name == "not")
    return any(eqn.outvars[0].aval.dtype.kind == "u" for eqn in inversions)


def _distributions(precision: Precision, model: Bound) -> Any:
    """A jaxpr of every site's data and its distribution's arguments, or None if the model fails."""

    def outputs(_: Any) -> dict[Key, Any]:
        sites = handlers.run_model(model, handlers.zeros).values()
        leaves = jax.tree.leaves([[s.get(key) for key in ("fn", "value", "scale")] for s in sites])
        numbers = (x for x in leaves if hasattr(x, "dtype") or isinstance(x, int | float))
        return {("value", str(i)): jnp.asarray(x) for i, x in enumerate(numbers)}

    with attempt():
        return precision.as_it_is(outputs, {}).jaxpr
    return None
