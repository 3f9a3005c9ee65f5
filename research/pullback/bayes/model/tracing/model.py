"""Trace a model on its arguments, with the meaning that it has in the caller's script."""

import dataclasses
import functools
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from pullback.bayes.model.tracing.finite import own_copy
from pullback.bayes.model.tracing.handlers import latent_sites
from pullback.bayes.model.tracing.precision import Precision, attempt
from pullback.bayes.model.tracing.terms import model_outputs, own_terms
from pullback.bayes.model.tracing.traced import Key, Traced
from pullback.errors import InputError
from pullback.ir.build import Builder
from pullback.ir.lowering.source import is_users
from pullback.ir.lowering.values import Tensor, measured
from pullback.ir.passes import Passes

Model = Callable[[], Any]

_NEEDS_A_VALUE = (
    " A model runs on abstract values here, as under `jax.jit`: branch with `jnp.where`, take "
    "sizes from NumPy, and index with a parameter only into a `jnp` array."
)


def trace_in_suitable_precision(
    bind: Callable[[Precision], Model], caller: Precision
) -> tuple[Traced, Precision]:
    """The float64 trace if that means what the caller's does, else the caller's, widened.

    `bind` gives the model on arguments of the types for a precision.
    """
    own = caller.callers
    try:
        wide = _trace_joint(bind(caller), caller, caller.as_it_is)
    except InputError as error:
        if not error.__cause__:  # a mistake in any precision, and no exception of the model's
            raise
        return trace_model(bind(own), own), own
    differs = False
    if not caller.is_float64:
        with attempt():
            # Only float32 data can reach a distribution as other numbers than in the wide trace.
            view = model_outputs if caller.float32_data else own_terms
            outputs = functools.partial(view, bind(own), wide.finite)
            differs = caller.changes_meaning(wide, own.as_it_is(outputs, wide.shapes))
    return (trace_model(bind(own), own), own) if differs else (caller.widened(wide), caller)


def trace_model(model: Model, precision: Precision) -> Traced:
    """The joint density of a model whose precision has been chosen."""
    return _trace_joint(model, precision, precision.trace)


def _trace_joint(model: Model, precision: Precision, trace: Callable[..., Traced]) -> Traced:
    """Traced again while a support is computed, as it may depend on an earlier discrete site."""
    try:
        with precision.tracing():
            shapes, finite = latent_sites(model)
        shapes |= {name: each.shape for name, each in finite.items()}
        shapes |= {own_copy(name): each.shape for name, each in finite.items()}
        while (traced := trace(functools.partial(model_outputs, model, finite), shapes)).names(
            "low"
        ):
            for name, bounds in _computed_bounds(traced).items():
                finite[name] = dataclasses.replace(finite[name], bounds=bounds)
        return dataclasses.replace(traced, finite=finite)
    except (InputError, Warning, MemoryError):
        raise
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users(f.filename)]
        where = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
        advice = _NEEDS_A_VALUE if isinstance(error, jax.errors.JAXTypeError) else ""
        raise InputError(
            f"the model failed{where} with {type(error).__name__}: {_gist(error)}.{advice}"
        ) from error


def _gist(error: Exception) -> str:
    """The first line of its message, and the next if that only announces it."""
    first, *others = filter(None, map(str.strip, str(error).splitlines() or ["no message"]))
    return (f"{first} {others[0]}" if first.endswith(":") and others else first).rstrip(".")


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
