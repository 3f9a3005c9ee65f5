"""Trace a model on its arguments, in float64 whatever precision they or the caller have."""

import dataclasses
import functools
import gc
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pullback.bayes.model.tracing.finite import own_copy
from pullback.bayes.model.tracing.handlers import abstractly, latent_sites
from pullback.bayes.model.tracing.terms import model_outputs
from pullback.bayes.model.tracing.traced import Key, Traced, trace
from pullback.errors import InputError
from pullback.ir.build import Builder
from pullback.ir.lowering.source import is_users
from pullback.ir.lowering.values import Tensor, measured
from pullback.ir.passes import Passes

_NEEDS_A_VALUE = (
    " A model runs on abstract values here, as under `jax.jit`: branch with `jnp.where`, take "
    "sizes from NumPy, and index with a parameter only into a `jnp` array."
)


def _wide_type(array: Any) -> Any:
    """In their own type, counts would wrap in a distribution's `y + 1` or `-y`."""
    kind = getattr(array.dtype, "kind", None)
    if kind == "f":
        return np.float64
    if kind not in ("i", "u"):
        return array.dtype
    # What `jax.random.PRNGKey` and `split` return must stay as it is.
    is_key = isinstance(array, jax.Array) and array.dtype == np.uint32 and array.shape[-1:] == (2,)
    too_large = array.dtype == np.uint64 and np.asarray(array).max(initial=0) >= 2**63
    return array.dtype if is_key or too_large else np.int64


def private_copy(argument: Any) -> Any:
    """Arrays are copied and widened to float64 or int64, and a pandas column becomes an array."""

    def copy_leaf(leaf: Any) -> Any:
        if type(leaf).__name__ == "Series" and np.asarray(leaf).dtype.kind in "fiub":
            leaf = np.asarray(leaf)
        if type(leaf) is np.ndarray:
            return np.array(leaf, _wide_type(leaf))
        if isinstance(leaf, np.number):
            return leaf.astype(_wide_type(leaf))
        if isinstance(leaf, jax.Array) and (wide := _wide_type(leaf)) != leaf.dtype:
            with jax.enable_x64():
                return jax.device_put(np.asarray(leaf, wide))
        return leaf

    if type(argument) is dict:  # JAX's trees would sort the keys
        return {key: private_copy(value) for key, value in argument.items()}
    if type(argument) in (list, tuple):
        return type(argument)(map(private_copy, argument))
    return copy_leaf(argument)


def trace_model(model: Callable[[], Any]) -> Traced:
    """JAX remembers its conversion of a NumPy array without the precision it was made for.

    So an array that the model closes over arrives rounded, or as the wrong kind of integer, once
    the caller has compiled the model in float32. Only clearing JAX's caches makes it forget.
    """
    try:
        traced = _trace(model)
        if not any(
            isinstance(c, np.ndarray) and c.dtype == np.float32 for c in traced.jaxpr.consts
        ):
            return traced
    except InputError as error:
        if "int32" not in str(error):
            raise
    jax.clear_caches()
    gc.collect()
    return _trace(model)


def _trace(model: Callable[[], Any]) -> Traced:
    try:
        # Without its custom rule, softmax is plain code, which lowers.
        with abstractly(), jax.softmax_custom_jvp(False):
            return _trace_joint(model)
    except (InputError, Warning, MemoryError):
        raise
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users(f.filename)]
        where = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
        first_line = str(error).strip().partition("\n")[0].rstrip(".")
        advice = _NEEDS_A_VALUE if isinstance(error, jax.errors.JAXTypeError) else ""
        raise InputError(
            f"the model failed{where} with {type(error).__name__}: {first_line}.{advice}"
        ) from error


def _trace_joint(model: Callable[[], Any]) -> Traced:
    """Traced again while a support is computed, as it may depend on an earlier discrete site."""
    shapes, finite = latent_sites(model)
    shapes |= {name: each.shape for name, each in finite.items()}
    shapes |= {own_copy(name): each.shape for name, each in finite.items()}
    while True:
        traced = trace(functools.partial(model_outputs, model, finite), shapes)
        if not traced.names("low"):
            return dataclasses.replace(traced, finite=finite)
        for name, bounds in _computed_bounds(traced).items():
            finite[name] = dataclasses.replace(finite[name], bounds=bounds)


def _computed_bounds(traced: Traced) -> dict[str, tuple[int, int]]:
    """Those that are data, or else the IR's bounds for the first site that still lacks its own."""
    names, found = traced.names("low"), {}
    keys: list[Key] = [(end, name) for name in names for end in ("low", "high")]
    outputs = traced.lower(Builder(Passes()), keys).outputs
    for name in names:
        ranges = [
            end.bounds if end.data is None else measured(end.data)
            for end in (outputs["low", name], outputs["high", name])
            if isinstance(end, Tensor) and (end.data is not None or name == names[0])
        ]
        if len(ranges) == 2 and ranges[0] and ranges[1]:
            found[name] = int(ranges[0][0]), int(ranges[1][1])
        elif name == names[0]:
            raise InputError(
                f"site {name!r} is discrete, and the ends of its support are neither data nor "
                "integers with known bounds, so it cannot be summed out"
            )
    return found
