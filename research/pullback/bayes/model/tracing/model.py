"""Trace a model on its arguments, with the meaning that it has in the caller's script."""

import contextlib
import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from pullback.bayes.model.tracing import handlers
from pullback.bayes.model.tracing.finite import Finite, finite_of, own_copy
from pullback.bayes.model.tracing.precision import Precision, attempt
from pullback.bayes.model.tracing.sites import (
    SiteInfo,
    describe,
    marking_data_if_possible,
    with_role,
)
from pullback.bayes.model.tracing.terms import model_outputs, own_terms
from pullback.bayes.model.tracing.traced import Key, Traced
from pullback.errors import InputError, Unsupported
from pullback.ir.build import Builder
from pullback.ir.lowering.source import is_users
from pullback.ir.lowering.values import Shape, Tensor, measured
from pullback.ir.passes import Passes

Model = Callable[[], Any]

_NEEDS_A_VALUE = (
    " A model runs on abstract values here, as under `jax.jit`: branch with `jnp.where`, take "
    "sizes from NumPy, and index with a parameter only into a `jnp` array."
)
_LEAKED = (
    "the model uses a value outside the `scan`, `cond` or `jit` that computed it. NumPyro's `scan` "
    "does so with a `handlers.scale` that varies by step: use `factor(name, weight * log_prob)`."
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
            outputs = functools.partial(view, bind(own), wide.finite, wide.marks)
            differs = caller.changes_meaning(wide, own.as_it_is(outputs, wide.shapes))
    return (trace_model(bind(own), own), own) if differs else (caller.widened(wide), caller)


def trace_model(model: Model, precision: Precision) -> Traced:
    """The joint density of a model whose precision has been chosen."""
    return _trace_joint(model, precision, precision.trace)


def _trace_joint(model: Model, precision: Precision, trace: Callable[..., Traced]) -> Traced:
    """Traced again while a support is computed, as it may depend on an earlier discrete site."""
    with failures_explained():
        with precision.tracing():
            survey = functools.partial(_survey, model)
            (sites, shapes, finite), marks = marking_data_if_possible(survey)
        shapes |= {name: each.shape for name, each in finite.items()}
        shapes |= {own_copy(name): each.shape for name, each in finite.items()}
        outputs = functools.partial(model_outputs, model, finite, marks)
        while (traced := trace(outputs, shapes)).names("low"):
            for name, bounds in _computed_bounds(traced).items():
                finite[name] = dataclasses.replace(finite[name], bounds=bounds)
    if any(isinstance(constant, jax.core.Tracer) for constant in traced.jaxpr.consts):
        raise InputError(_LEAKED)
    return dataclasses.replace(traced, finite=finite, sites=_with_terms(sites, traced), marks=marks)


def _survey(
    model: Model, marks: handlers.Marks
) -> tuple[dict[str, SiteInfo], dict[str, Shape], dict[str, Finite]]:
    """The sites, the unconstrained shapes of the continuous latent ones, and the discrete ones."""
    sites, shapes, finite = dict[str, SiteInfo](), {}, {}

    def record() -> None:
        messages = handlers.run_model(model, handlers.placeholder, marks)
        sites.update(describe(messages))
        for name in with_role(sites, "latent"):
            site, shape = messages[name], messages[name]["value"].shape
            if sites[name].discrete:
                finite[name] = finite_of(name, site["fn"].support, shape, sites[name].in_reverse)
            else:
                shapes[name] = tuple(handlers.bijection(site).inverse_shape(shape))

    jax.make_jaxpr(record)()
    return sites, shapes, finite


def _with_terms(sites: dict[str, SiteInfo], traced: Traced) -> dict[str, SiteInfo]:
    """Less a factor that is part of a prior. Axes that a `log_prob` adds up are one event."""
    found = {}
    for name, site in sites.items():
        if site.role == "deterministic":
            found[name] = site
        elif ("term", name) in traced.positions:
            summed = len(site.shape) - traced.aval(("term", name)).ndim
            found[name] = dataclasses.replace(site, event_dim=max(site.event_dim, summed))
        elif not (site.role == "factor" and str(name).endswith("_factor")):
            raise InputError(
                f"site {name!r} was gone when the model ran a second time. Does it use up an "
                "iterator, such as a `zip`? Pass a list."
            )
    return found


@contextlib.contextmanager
def failures_explained() -> Iterator[None]:
    """Around a trace of a model: an exception in its code becomes an `InputError` with the line."""
    try:
        yield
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
            raise Unsupported(
                f"site {name!r} is discrete, and the ends of its support are neither data nor "
                "integers with known bounds, so it cannot be summed out"
            )
    return found
