"""A model as a function of its sites' constrained values, evaluated for many draws at once."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var
from numpyro.handlers import substitute

from pullback.bayes.model.outputs import Outputs
from pullback.bayes.model.tracing import handlers
from pullback.bayes.model.tracing.precision import Precision
from pullback.bayes.model.tracing.terms import unvalidated
from pullback.bayes.model.tracing.traced import Key, Traced
from pullback.bayes.predictive.sites import Model, Site, failures_explained, survey

Values = Mapping[str, np.ndarray]
"""By site, (draws, ...)."""

CHUNK_CELLS = 1 << 22


def chunks(count: int, cells: int) -> Iterator[slice]:
    """Slices of `count` items, so many at a time that `cells` for each take bounded memory."""
    size = max(1, CHUNK_CELLS // max(1, cells))
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def evaluate(outputs: Outputs, traced: Traced, values: Values, count: int) -> dict[Key, np.ndarray]:
    """`outputs` for `count` draws. An input that `values` lacks is zero.

    The interpreter skips a point that is not finite, so such a draw's real outputs are NaN.
    """
    results: dict[Key, np.ndarray] = {}
    for rows in chunks(count, outputs.cells):
        xs = np.zeros((rows.stop - rows.start, traced.size))
        for name, piece in traced.split(xs).items():
            if name in values:
                piece[...] = values[name][rows]
        skipped = ~np.isfinite(xs).all(axis=1)
        for key, part in outputs(xs).items():
            if part.dtype.kind == "f":
                part[skipped] = np.nan
            if len(part) == count:
                results[key] = part
                continue
            if key not in results:
                results[key] = np.empty((count, *part.shape[1:]), part.dtype)
            results[key][rows] = part
    return results


def log_density(distribution: Callable[..., Any], given: Values, data: np.ndarray) -> np.ndarray:
    """The terms of `data` under `distribution(**parameters)`, for each of the `given` draws."""
    key: Key = ("term", "data")
    with failures_explained():
        traced = Precision(x64=True).trace(
            lambda parameters: {key: distribution(**parameters).log_prob(jnp.asarray(data))},
            {name: draws.shape[1:] for name, draws in given.items()},
        )
    return evaluate(Outputs(traced, [key]), traced, given, len(next(iter(given.values()))))[key]


def in_order(values: Mapping[str, Any], site: handlers.Site) -> Any:
    """A site's value. A backward scan stacks its steps in reverse, but reads them forwards."""
    value = values[site["name"]]
    return value[::-1] if site.get(handlers.IN_REVERSE) else value


def inputs_read(traced: Traced) -> dict[Key, set[str]]:
    """For each output, the inputs that it is computed from."""
    jaxpr = traced.jaxpr.jaxpr
    reads = {var: {name} for var, name in zip(jaxpr.invars, traced.shapes, strict=True)}

    def of(variables: Sequence[Any]) -> set[str]:
        return set().union(*(reads.get(v, ()) for v in variables if isinstance(v, Var)))

    for equation in jaxpr.eqns:
        reads |= dict.fromkeys(equation.outvars, of(equation.invars))
    return {key: of([jaxpr.outvars[position]]) for key, position in traced.positions.items()}


class Conditioned:
    """`model` takes no arguments. Each trace is made when it is first needed."""

    def __init__(self, model: Model, precision: Precision) -> None:
        self.model, self.precision = model, precision

    @functools.cached_property
    def sites(self) -> dict[str, Site]:
        return survey(self.model, self.precision)

    def names(self, *roles: str) -> list[str]:
        return [name for name, site in self.sites.items() if site.role in roles]

    def trace(
        self, inputs: Sequence[str], outputs: Callable[[dict[str, handlers.Site]], dict[Key, Any]]
    ) -> Traced:
        """`outputs` of the model's messages, with all latent sites and any data among `inputs`."""
        sites = self.sites

        def function(given: dict[str, Any]) -> dict[Key, Any]:
            values = {name: value.astype(sites[name].dtype) for name, value in given.items()}
            data = {name: v for name, v in values.items() if sites[name].role == "observed"}
            model = substitute(self.model, data) if data else self.model
            return outputs(handlers.run_model(model, lambda site: in_order(values, site)))

        with failures_explained():
            return self.precision.trace(function, {name: sites[name].shape for name in inputs})

    @functools.cached_property
    def _on_data(self) -> Traced:
        def outputs(messages: dict[str, handlers.Site]) -> dict[Key, Any]:
            found: dict[Key, Any] = {}
            for name, site in self.sites.items():
                message = messages[name]
                if site.role == "deterministic":
                    found["value", name] = message["value"]
                    continue
                value = jnp.asarray(message["value"])
                if site.role == "observed":
                    found["observed", name] = jnp.broadcast_to(value, site.shape)
                trusted = site.role == "latent"
                term = (unvalidated(message["fn"]) if trusted else message["fn"]).log_prob(value)
                scaled = term if message["scale"] is None else message["scale"] * term
                found["term", name] = jnp.broadcast_to(scaled, site.batch_shape)
            return found

        return self.trace(self.names("latent"), outputs)

    @functools.cached_property
    def roots(self) -> list[str]:
        """The latent sites whose distribution depends on no other."""
        reads = inputs_read(self._on_data)
        return [name for name in self.names("latent") if reads["term", name] <= {name}]

    def at(
        self, keys: Sequence[Key], draws: Values, elements: np.ndarray | None = None
    ) -> dict[Key, np.ndarray]:
        """Terms, data or deterministic values at `draws` of the latent sites."""
        count = len(next(iter(draws.values())))
        return evaluate(Outputs(self._on_data, keys, elements), self._on_data, draws, count)

    def totals(self, names: Sequence[str], draws: Values) -> dict[str, np.ndarray]:
        """Each named site's log density, summed over its elements, for each of the `draws`."""
        count, keys = len(next(iter(draws.values()))), [("term", name) for name in names]
        outputs = Outputs(self._on_data, keys)  # type: ignore[arg-type]
        totals = {name: np.empty(count) for name in names}
        for rows in chunks(count, outputs.cells):
            part, size = {name: v[rows] for name, v in draws.items()}, rows.stop - rows.start
            for (_, name), terms in evaluate(outputs, self._on_data, part, size).items():
                totals[name][rows] = terms.reshape(size, math.prod(terms.shape[1:])).sum(axis=1)
        return totals
