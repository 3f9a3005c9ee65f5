"""A NumPyro model's log density and gradient, run as machine code."""

import dataclasses
import functools
import math
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pullback.bayes import sampler_code
from pullback.bayes.model.bound import BoundModel
from pullback.bayes.model.explain import Explainer
from pullback.bayes.model.fallback import (
    differentiated_by_jax,
    fallback_warnings,
    fallbacks_by_site,
)
from pullback.bayes.model.traced_model import Part, TracedModel
from pullback.bayes.model.tracing.checks import check_density
from pullback.bayes.model.tracing.missing import with_nan_filled
from pullback.bayes.model.tracing.traced import SUMMED, Key, Traced
from pullback.errors import InputError, nearest
from pullback.ir.backends.choice import Backends
from pullback.ir.backends.dispatch import entry_address
from pullback.ir.backends.executable import Executable
from pullback.ir.build import Builder
from pullback.ir.codegen.program import Program, build_program
from pullback.ir.graph import Node, Origin
from pullback.ir.lowering.source import at_line
from pullback.ir.lowering.values import tensors_only
from pullback.ir.lowering.walk import SHAPE_ADVICE
from pullback.ir.passes import Passes
from pullback.ir.transforms.differentiate import differentiate
from pullback.native.precision import in_precision
from pullback.native.resources import usable_cores, within_memory

_FLOAT = np.dtype(np.float64)
_FEWEST_CALLS = 100  # before anything is spent on finding what compiling would cost
_KEPT_ROWS = 1 << 15  # with more data than this, the graph is lowered again when it is wanted


class Graph(NamedTuple):
    """The latent sites that have elements, and the parts of the log density."""

    sites: dict[str, Node]
    terms: dict[Key, Node]
    passes: Passes


def lower(model: Callable[..., Any] | BoundModel, /, *args: Any, **kwargs: Any) -> "Density":
    """Turn a NumPyro model and its data into a log density with a fast gradient.

    The model is traced once and translated ("lowered") to Pullback's own program, which runs at
    once in an interpreter. The data are copied, so later changes to them have no effect.

    Args:
        model: A NumPyro model, or what `pb.radon` returns.
        *args: The model's positional arguments.
        **kwargs: The model's keyword arguments.

    Returns:
        The density, which `sample`, `optimize`, `gradcheck` and `profile` take.

    Examples:
        >>> density = pb.lower(model, x, y=y)
        >>> value, gradient = density.value_and_grad(np.zeros(density.size))
    """
    if isinstance(model, BoundModel):
        return lower(model.function, *args, **(model.kwargs | kwargs))
    if not callable(model):
        raise InputError(f"lower takes a NumPyro model, which is a function, not {model!r:.80}")
    sampler_code.advance.code.build_ahead()  # after installing, while the interpreter is built
    entry_address()  # loading the interpreter is no part of lowering
    with within_memory("lowering the model", SHAPE_ADVICE):
        density = Density(TracedModel(model, args, kwargs), Passes())
    for message in fallback_warnings(density.program, density._fallbacks):
        warnings.warn(message, stacklevel=2)
    return density


def as_density(model: object, caller: str) -> "Density":
    """`model` if it is lowered, or a `BoundModel` lowered now. `caller` is named in the refusal."""
    density = lower(model) if isinstance(model, BoundModel) else model
    if not isinstance(density, Density):
        raise InputError(
            f"{caller} takes a lowered model, not a {type(model).__name__}: "
            "give it pb.lower(model, *args)."
        )
    return density


class Density:
    """A model's log density on unconstrained space. Any number of threads may use one.

    Attributes:
        size (int): The length of the flat vector of unconstrained parameters.
        sites (dict): Each latent site's unconstrained shape, in the order of the flat vector.
        program (Program): The instructions that compute the gradient. It prints as a listing.
        residual (tuple): The sites that are left to JAX, as Pullback cannot compile them.
        residual_causes (dict): For each of those, the JAX operation that is the cause.
    """

    def __init__(self, source: TracedModel, passes: Passes, part: Part = "whole") -> None:
        start = time.perf_counter()
        self.source, self._passes, self._part = source, passes, part
        self.keys, self._threads = source.density_keys(part), threading.local()
        self.model, self.args, self.kwargs = source.function, source.args, source.kwargs
        self.sites = dict(source.traced.shapes)
        self.size = source.traced.size
        self._shape = (self.size,)
        self.program, self._fallbacks, graph = _compile(source.traced, self.keys, passes)
        rows = sum(term.size for term in graph.terms.values())
        self._graph = graph if rows <= _KEPT_ROWS else None
        self.derived: dict[Hashable, Any] = {}  # what other parts work out from it, and keep
        self.residual_causes = {name: cause.primitive for name, cause in self._fallbacks.items()}
        self.residual = tuple(self.residual_causes)
        self.backends = Backends(self.program)
        self._calls = 0  # of `value_and_grad`
        self._threads.interpreter = self.native(gradients=1).run
        self._seconds = source.seconds + time.perf_counter() - start

    def value_and_grad(self, x: Any) -> tuple[float, np.ndarray]:
        """Compute the log density, which is minus NumPyro's potential energy, and its gradient.

        Args:
            x: The flat vector of unconstrained parameters.

        Returns:
            The value and the gradient. Where the model is invalid, they are -inf and zeros.
        """
        if type(x) is not np.ndarray or x.shape != self._shape or x.dtype is not _FLOAT:
            x = self._points(x, 1)
        own = self._threads.__dict__
        if "fastest" not in own:
            self._calls += 1
            if self._calls < _FEWEST_CALLS or self._calls < self.backends.break_even:
                return self.interpreted(x)
            own["fastest"] = self.native().run
        return own["fastest"](x)  # type: ignore[no-any-return]

    def interpreted(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """`value_and_grad` of a flat vector, whose last bits owe nothing to earlier calls."""
        try:
            run = self._threads.interpreter
        except AttributeError:
            run = self._threads.interpreter = self.native(gradients=1).run
        return run(x)  # type: ignore[no-any-return]

    def _points(self, x: Any, rank: int) -> np.ndarray:
        try:
            array = np.ascontiguousarray(x, np.float64)
        except (TypeError, ValueError):
            raise InputError(f"a point is {self.size} numbers, not {x!r:.80}") from None
        if array.ndim != rank or array.shape[-1] != self.size:
            wanted = f"({self.size},)" if rank == 1 else f"(points, {self.size})"
            raise InputError(f"expected an array of shape {wanted}, not {array.shape}")
        return array

    def native(self, *, gradients: float = math.inf, threads: int = 1) -> Executable:
        """Give the density as a C function, for one thread to call.

        Args:
            gradients: How many gradients will be taken. For few, nothing is compiled.
            threads: How many threads may share one gradient on long data.

        Returns:
            An object whose `address` is `double f(void *context, double *x, double *gradient)`.
                That and its `context` are valid for as long as the object lives.
        """
        return self.backends.executable(gradients, threads)

    def program_of(self, site: str) -> Program:
        """One site's term alone, rewritten as it is in `program`."""
        return _compile(self.source.traced, [("term", site)], self._passes)[0]

    def graph(self) -> Graph:
        """The density before any rewrite."""
        return self._graph or _lower(Builder(self._passes), self.source.traced, self.keys)[0]

    def constrain(self, xs: Any, sites: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        """Turn unconstrained points into the values of the model's sites.

        Args:
            xs: An array with a flat vector in each row.
            sites: The sites to compute. By default they are all latent and deterministic ones.

        Returns:
            For each site, an array of shape (points, ...).
        """
        points = self._points(xs, 2)
        if not np.isfinite(points).all():
            raise InputError("only finite points can be constrained")
        return self.source.constrain(points, sites)

    def unconstrain(self, values: Mapping[str, Any], x: Any) -> np.ndarray:
        """Find the unconstrained point at which latent sites have given values.

        Args:
            values: A constrained value for some or all of the continuous latent sites.
            x: The flat vector that supplies the other sites.

        Returns:
            A copy of `x` in which the named sites have been set.
        """
        return self.source.unconstrain(values, self._points(x, 1))

    def explain(self, x: Any) -> str | None:
        """Say why the log density or its gradient is not finite at a point.

        Args:
            x: The flat vector of unconstrained parameters.

        Returns:
            A sentence that names the site, the operation and the line, or None if both are finite.
        """
        value, gradient = self.value_and_grad(x)
        if math.isfinite(value) and np.isfinite(gradient).all():
            return None
        return self._explainer(self._points(x, 1))

    def with_passes(self, **switches: bool) -> "Density":
        """Lower the density again with some optimisation passes switched, to measure their worth.

        Args:
            **switches: True or False for each pass that is to change, such as `identities=False`.

        Returns:
            A density that computes the same function.
        """
        names = [field.name for field in dataclasses.fields(Passes)]
        for name in switches.keys() - names:
            raise InputError(f"{name!r} is not a pass.{nearest(name, names)}")
        passes = dataclasses.replace(self._passes, **switches)
        return self if passes == self._passes else Density(self.source, passes, self._part)

    @functools.cached_property
    def prior(self) -> "Density":
        """The density of the prior: the latent sites' terms, without those of the data."""
        return Density(self.source, self._passes, "prior")

    @functools.cached_property
    def without_jacobian(self) -> "Density":
        """The density of the constrained values, still as a function of the unconstrained ones."""
        if self._part == "prior":
            raise InputError("a prior has no form without the Jacobian; pass jacobian=True")
        return Density(self.source, self._passes, "no_jacobian")

    def as_jax(self) -> Callable[[Any], jax.Array]:
        """Give the log density as a JAX function, for use under `jit`, `grad` and `vmap`.

        XLA calls the machine code directly, on a CPU. Its memory is held until the process ends.

        Returns:
            A function from the flat vector of unconstrained parameters to the log density.
        """
        return self._as_jax

    @functools.cached_property
    def _as_jax(self) -> Callable[[Any], jax.Array]:
        from pullback.bayes.model import foreign  # which imports Numba

        if self.residual:
            raise InputError(
                f"as_jax needs a model with no JAX fallback, and {', '.join(self.residual)} has "
                "one. Use numpyro.infer.util.initialize_model for this model."
            )
        if not self.size:
            raise InputError("the model has no continuous latent site, so its density is a number")
        return foreign.as_jax([self.native() for _ in range(usable_cores())])

    @property
    def is_numpyros_potential(self) -> bool:
        """Whether NumPyro's potential energy of `model` is meant to be minus this density.

        Where discrete sites are summed out, it is the potential given those that is meant.
        """
        return self._part == "whole" and not self.source.traced.names("departs")

    def by_jax(self, x: np.ndarray) -> Callable[[Any], Any]:
        """The density as a JAX function of the flat vector. Use it under `in_precision`.

        `x` is a point with a finite value, at which NaN in the data is tested for doing harm.
        """
        traced = self.source.traced
        as_written = traced.sum_by_jax(self.keys)
        with in_precision():
            with differentiated_by_jax():
                value, gradient = jax.jit(jax.value_and_grad(as_written))(x)
            if np.isfinite(gradient).all():
                return as_written
            filled = with_nan_filled(traced).sum_by_jax(self.keys)
            return filled if math.isclose(jax.jit(filled)(x), value, rel_tol=1e-12) else as_written

    @functools.cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self.source.traced, self.keys)

    def facts(self) -> dict[str, Any]:
        """Sizes of the model and of its program, and the seconds that lowering took."""
        traced = self.source.joint
        observed = [] if self._part == "prior" else traced.names("observed")
        return {
            "observations": sum(math.prod(traced.aval(("term", name)).shape) for name in observed),
            "parameters": self.size,
            "instructions": len(self.program.instructions),
            "arena_cells": self.program.arena_cells,
            "constant_cells": len(self.program.constants),
            "guards": len(self.program.guards),
            "residual": dict(self.residual_causes),
            "passes_off": [k for k, on in dataclasses.asdict(self._passes).items() if not on],
            "lower_seconds": self._seconds,
        }

    def __copy__(self) -> "Density":
        return Density(self.source, self._passes, self._part)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Density":
        """The trace owns its data and never changes, so a copy shares it."""
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        """A jaxpr cannot be pickled, so the model is, and is lowered again on arrival."""
        model = (self.model, *self.source.given, self.source.precision)
        return _unpickled, (model, self._passes, self._part, self.sites, _samples(self))

    def __repr__(self) -> str:
        shown = [f"{name}{list(shape) or ''}" for name, shape in list(self.sites.items())[:12]]
        sites = ", ".join(shown) + (", ..." if len(self.sites) > 12 else "")
        fallback = f"; JAX evaluates {', '.join(self.residual)}" if self.residual else ""
        count = len(self.program.instructions)
        return f"<Density of {self.size} parameters ({sites}) in {count} instructions{fallback}>"


def _samples(density: Density) -> list[float]:
    points = np.sin(np.arange(1, density.size + 1)) * np.array([[0.1], [1.0], [2.0]])
    return [density.value_and_grad(x)[0] for x in points]


def _unpickled(
    model: tuple[Any, ...], passes: Passes, part: Part, sites: Any, samples: list[float]
) -> Density:
    density = Density(TracedModel(*model), passes, part)
    if density.sites != sites or not np.allclose(_samples(density), samples, rtol=1e-8):
        raise InputError(
            "the pickled Density cannot be restored: its model's code, or data that the model "
            "reads from outside its arguments, have changed since pb.lower. Lower it again."
        )
    return density


def _lower(f: Builder, traced: Traced, keys: Sequence[Key]) -> tuple[Graph, list[Node]]:
    """The graph, and what nothing in it reads."""
    lowered = traced.lower(f, keys)
    check_density(traced, lowered)
    keys = [key for key in keys if key[0] in SUMMED]
    terms = [term.node for term in tensors_only([lowered.outputs[key] for key in keys])]
    names = [name for name, shape in traced.shapes.items() if math.prod(shape)]
    sites = dict(zip(names, lowered.params, strict=True))
    return Graph(sites, dict(zip(keys, terms, strict=True)), f.passes), lowered.dead_code


def _compile(
    traced: Traced, keys: Sequence[Key], passes: Passes
) -> tuple[Program, dict[str, Origin], Graph]:
    """The program for the terms, and the sites that need the JAX fallback, each with a cause."""
    f = Builder(passes)
    graph, dead_code = _lower(f, traced, keys)
    terms = list(graph.terms.values())
    result = differentiate(f, terms, list(graph.sites.values()))
    guards = ["the input is finite, checked as it is copied in"] + [
        f"site {guard.origin.site!r}: {guard.op}[{guard.size}]{at_line(guard.origin)}"
        for guard in result.guards
    ]
    program = build_program(
        result.value, result.gradient, traced.size, passes, dead_code, guards, f.remarks
    )
    return program, fallbacks_by_site(program, [name for _, name in graph.terms], terms), graph
