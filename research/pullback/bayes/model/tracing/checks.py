"""Mistakes in a model's data that lowering brings to light."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pullback.bayes.model.tracing.containers import Place, is_pandas, is_table, replacing_parts
from pullback.bayes.model.tracing.traced import SUMMED, Key, Lowered, Traced
from pullback.errors import InputError
from pullback.ir.build import Builder
from pullback.ir.lowering.index_checks import Wrap
from pullback.ir.lowering.trials import differing
from pullback.ir.lowering.values import Opaque, Tensor, Value
from pullback.ir.passes import Passes


def check_new_data(traced: Traced, fitted: Traced) -> None:
    """Every check on a trace of the `fitted` model at other arguments, whichever engine runs it."""
    lowered = traced.lower(Builder(Passes()), keys := list(traced.positions))
    check_outputs(lowered.outputs)
    if lowered.wraps:
        known = fitted.lower(Builder(Passes()), list(fitted.positions)).wraps
        resized = {each.line for each in known if each not in lowered.wraps}  # a lag, say
        new = [each for each in lowered.wraps if each not in known and each.line not in resized]
        _check_wraps(traced, lowered, keys, new)


def check_density(traced: Traced, lowered: Lowered) -> None:
    """Every check on the data of a density that has been lowered."""
    check_outputs(lowered.outputs)
    terms = [key for key in lowered.outputs if key[0] in SUMMED]
    _check_wraps(traced, lowered, terms, [each for each in lowered.wraps if each.ambiguous])


def check_codes(traced: Traced, arguments: Any) -> None:
    """pandas' codes have 8 or 16 bits. A -1 among those is suspect even if no row has the last."""
    found: list[bool] = []

    def note(_: Place, part: Any) -> None:
        if is_pandas(part) and np.ndim(part) == 2:
            for _, column in part.items():
                note((), column)
        elif is_table(part) and getattr(part, "dtype", None) in (np.int8, np.int16):
            found.append(np.asarray(part).min(initial=0) == -1 and 0 in np.asarray(part))

    replacing_parts(arguments, note)
    if any(found):
        lowered = traced.lower(Builder(Passes()), keys := list(traced.positions))
        _check_wraps(traced, lowered, [key for key in keys if key[0] in SUMMED], lowered.wraps)


def check_outputs(outputs: Mapping[Key, Value]) -> None:
    """The support comes first: a category out of range is also an index out of range."""
    for (kind, name), inside in outputs.items():
        if kind == "inside" and isinstance(inside, Tensor) and inside.data is not None:
            _check_support(name, inside.data, outputs["observed", name])
    for (kind, failure), faults in outputs.items():
        if kind == "invalid" and isinstance(faults, Tensor) and faults.data is not None:
            _check_argument(failure, faults.data)
    for (_, name), value in outputs.items():
        if isinstance(value, Opaque) and value.error:
            raise InputError(
                f"site {name!r}: {value.error}. XLA would silently read another element, or drop a "
                'write. Indices count from 0. If it is meant, pass mode="clip", "fill" or "drop".'
            )


def _check_wraps(
    traced: Traced, lowered: Lowered, keys: Sequence[Key], suspects: Sequence[Wrap]
) -> None:
    """A -1 is harmless where the model masks its row, so that any other index would do as well."""
    for wrap in dict.fromkeys(suspects):
        moved = traced.lower(Builder(Passes()), keys, wrap.moved).outputs
        for _, name in differing(moved, lowered.outputs, traced.size, 1e-12):
            raise InputError(
                f"site {name!r}: the indices{wrap.line} hold -1, which is pandas' code for a "
                f"missing category. JAX would take it for the last of {wrap.size}. Drop or mask "
                f"those rows. If the last is meant, index with `i % {wrap.size}`."
            )


def _check_argument(failure: str, faults: np.ndarray) -> None:
    if len(wrong := np.argwhere(~np.isnan(faults))):
        index = tuple(wrong[0].tolist())
        element = f"element {list(index)}" if index else "it"
        raise InputError(
            f"{failure}, whatever the parameters: {element} is {faults[index]:.12g}. Correct the "
            "data, or mask those rows."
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
