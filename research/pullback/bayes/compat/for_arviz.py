"""The model that `az.from_numpyro` is given for a native run.

ArviZ calls a run's model three times: abstractly for the names of dimensions, eagerly for the data,
and on each draw for the log likelihood. The second compiles each operation by itself, and the third
fails if a site was summed out. A `Record` only states the run's sites, with their data and their
terms. That holds for the run's own samples alone, so no other reader is ever given one.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax._src.core import eval_context
from numpyro.primitives import CondIndepStackFrame, apply_stack

from pullback.bayes.compat.arviz_hook import DRAW
from pullback.bayes.compat.model import as_in_a_fit, is_transformed, without_handlers
from pullback.bayes.compat.predictive import Predictive, log_likelihood
from pullback.bayes.model.tracing.handlers import run_model, zeros
from pullback.bayes.model.tracing.precision import attempt
from pullback.bayes.model.tracing.sites import SiteInfo, with_role


class Record:
    """A model's `sites` on its arguments, and its `samples` with the chains end to end."""

    reads_draw_numbers = True

    def __init__(
        self,
        model: Callable[..., Any],
        event_dims: Mapping[str, list[str]],
        sites: Mapping[str, SiteInfo],
        args: Any,
        kwargs: Any,
        samples: Any,
    ) -> None:
        self._model, self._event_dims, self._has_samples = model, event_dims, bool(samples)
        self._sites, self._args, self._kwargs = sites, args, kwargs
        self._latent = {
            name: samples[name] for name in with_role(sites, "latent") if name in samples
        }

    def __call__(self) -> None:
        observed, row = with_role(self._sites, "observed", "factor"), numpyro.deterministic(DRAW, 0)
        for name in self._sites:
            if name not in observed:
                self._state(name, "deterministic", None, 0.0)
        for name in observed if self._has_samples else ():  # or no draws have terms
            data = 0.0 if is_transformed() else self._data[name]
            self._state(name, "sample", _Terms(name, row, lambda: self._terms), data)

    def _state(self, name: str, kind: str, distribution: Any, value: Any) -> None:
        """ArviZ names the leading axes after the plates, so each axis up to the last has one."""
        site, events = self._sites[name], self._event_dims.get(name, [])
        names = [*site.plates[: max(0, len(site.shape) - len(events))], *events]
        while names and names[-1] is None:
            names.pop()
        plates = [
            CondIndepStackFrame(own or f"{name}_dim_{axis}", axis - len(names), 0)
            for axis, own in enumerate(names)
        ]
        message = {"type": kind, "name": name, "fn": distribution, "value": value, "infer": {}}
        message |= {"is_observed": True, "cond_indep_stack": plates, "kwargs": {"rng_key": None}}
        apply_stack(message)

    @functools.cached_property
    def _data(self) -> dict[str, np.ndarray]:
        """As the model was given them, or else as it computes them at the first draw."""
        names, found = with_role(self._sites, "observed", "factor"), dict[str, Any]()

        def look() -> None:
            sites = run_model(lambda: self._model(*args, **kwargs), zeros)
            values = {name: sites[name]["value"] for name in names}
            found.update({n: v for n, v in values.items() if not isinstance(v, jax.core.Tracer)})

        with _apart(), attempt():
            args, kwargs = as_in_a_fit(self._model, (self._args, self._kwargs))
            jax.make_jaxpr(look)()
        if computed := [name for name in names if name not in found]:
            found |= self._at_first_draw(computed)
        return {name: np.broadcast_to(found[name], self._sites[name].shape) for name in names}

    def _at_first_draw(self, names: list[str]) -> dict[str, np.ndarray]:
        latent = {name: self._sites[name] for name in with_role(self._sites, "latent")}
        first: dict[str, Any] = {n: np.zeros((1, *s.shape), s.dtype) for n, s in latent.items()}
        first |= {name: draws[:1] for name, draws in self._latent.items()}
        with _apart():
            draw = Predictive(self._model, first, num_samples=1, return_sites=names)
            found = draw(np.zeros(2, np.uint32), *self._args, **self._kwargs)
        return {name: np.asarray(found[name])[0] for name in names}

    @functools.cached_property
    def _terms(self) -> Any:
        with _apart():
            terms = log_likelihood(self._model, self._latent, *self._args, **self._kwargs)
            return jax.device_put(terms)


class _Terms(dist.Distribution):
    """A site's terms in one `row` of a table, which is computed only if ArviZ asks for any."""

    def __init__(self, site: str, row: Any, table: Callable[[], Any]) -> None:
        super().__init__()
        self._site, self._row, self._table = site, row, table

    def log_prob(self, value: Any) -> Any:
        return self._table()[self._site][self._row]


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    """Outside ArviZ's handlers and JAX's trace."""
    with without_handlers(), eval_context():
        yield
