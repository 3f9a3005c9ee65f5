"""Mistakes in a model's data that lowering brings to light."""

from collections.abc import Mapping

import numpy as np

from pullback.bayes.model.tracing.traced import Key
from pullback.errors import InputError
from pullback.ir.lowering.values import Opaque, Tensor, Value


def check_outputs(outputs: Mapping[Key, Value]) -> None:
    """The support comes first: a category out of range is also an index out of range."""
    for (kind, name), inside in outputs.items():
        if kind == "inside" and isinstance(inside, Tensor) and inside.data is not None:
            _check_support(name, inside.data, outputs["observed", name])
    for (_, name), value in outputs.items():
        if isinstance(value, Opaque) and value.error:
            raise InputError(
                f"site {name!r}: {value.error}. XLA would silently use another element. Indices "
                "count from 0."
            )


def _check_support(name: str, inside: np.ndarray, observed: Value) -> None:
    if inside.all():
        return
    outside = np.argwhere(inside == 0)
    index = tuple(int(i) for i in outside[0])
    element = f"{name}[{', '.join(map(str, index))}]" if index else name
    if isinstance(observed, Tensor) and (data := observed.data) is not None:
        if data.shape[: inside.ndim] != inside.shape:
            data = np.broadcast_to(data, inside.shape) if data.ndim <= inside.ndim else data
        if data.shape[: inside.ndim] == inside.shape:
            element += " = " + np.array2string(data[index], formatter={"float": "{:.12g}".format})
    others = f", as are {len(outside) - 1:,} more" if len(outside) > 1 else ""
    raise InputError(
        f"site {name!r}: {element} is outside the support of its distribution{others}. "
        "Correct the data, or mask those rows."
    )
