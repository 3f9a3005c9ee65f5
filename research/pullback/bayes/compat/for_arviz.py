"""What `az.from_numpyro` needs of a native run.

ArviZ calls `mcmc.sampler.model(*mcmc._args)` three times: abstractly for the names of dimensions,
eagerly for the data, and on each draw for the log likelihood. The second compiles each operation
by itself, and the third fails if a site was summed out. So ArviZ finds a `Record` in `_args`, for
which the kernel's model only states the run's sites, with their data and their terms. That holds
for the run's own samples alone, so any other reader finds the real model and arguments.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax._src.core import eval_context
from numpyro.primitives import CondIndepStackFrame, apply_stack

from pullback.bayes.compat.model import is_transformed, named_leaves, without_handlers
from pullback.bayes.compat.predictive import Predictive, log_likelihood
from pullback.bayes.model.tracing.sites import SiteInfo, with_role

_COLUMNS = 4


def is_read_by_arviz() -> bool:
    """Whether the caller's caller is ArviZ, which has no other way to be given its own view."""
    return bool(sys._getframe(2).f_globals.get("__name__", "").startswith("arviz"))


def model_or_record(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The model itself, on any arguments but a `Record`."""
    if args and isinstance(args[0], Record):
        return args[0].state_sites()
    return model(*args, **kwargs)


class Record:
    """A model's `sites` on its arguments, and its `samples` with the chains end to end."""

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

    def state_sites(self) -> None:
        values, observed = {}, with_role(self._sites, "observed", "factor")
        for name in self._sites:
            if name not in observed:
                values[name] = self._state(name, "deterministic", None, 0.0)
        terms = functools.cache(lambda: self._terms_at([values[name] for name in self._latent]))
        for name in observed if self._has_samples else ():  # or ArviZ finds no draws to map over
            data = 0.0 if is_transformed() else self._data[name]
            self._state(name, "sample", _Terms(name, terms), data)

    def _state(self, name: str, kind: str, distribution: Any, value: Any) -> Any:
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
        return apply_stack(message)["value"]

    @functools.cached_property
    def _data(self) -> dict[str, np.ndarray]:
        names = with_role(self._sites, "observed", "factor")
        with _apart():
            latent = {name: self._sites[name] for name in with_role(self._sites, "latent")}
            first: dict[str, Any] = {n: np.zeros((1, *s.shape), s.dtype) for n, s in latent.items()}
            first |= {name: np.asarray(draws)[:1] for name, draws in self._latent.items()}
            draw = Predictive(self._model, jax.device_put(first), num_samples=1, return_sites=names)
            found = draw(np.zeros(2, np.uint32), *self._args, **self._kwargs)
        return {n: np.broadcast_to(np.asarray(found[n])[0], self._sites[n].shape) for n in names}

    def _terms_at(self, draw: list[Any]) -> Any:
        """All are computed at once, and those of ArviZ's traced draw are looked up by its value."""
        with _apart():
            table = log_likelihood(self._model, self._latent, *self._args, **self._kwargs)
        row: Any = 0
        if draw:
            known = np.column_stack(
                [np.asarray(v).reshape(len(v), -1) for v in self._latent.values()]
            )
            columns = _telling_columns(known)
            own = jnp.concatenate([jnp.ravel(value) for value in draw])[columns]
            row = jnp.argmax(jnp.all(own[:, None] == known[:, columns].T, axis=0))
        return {name: terms[row] for name, terms in table.items()}


def leaves_by_name(samples: dict[str, Any]) -> dict[str, Any]:
    """With an entry for each leaf of a site that is a pytree, which ArviZ cannot hold."""
    return {k: v for name, value in samples.items() for k, v in named_leaves(name, value).items()}


class _Terms(dist.Distribution):
    def __init__(self, site: str, terms: Callable[[], Any]) -> None:
        super().__init__()
        self._site, self._terms = site, terms

    def log_prob(self, value: Any) -> Any:
        return self._terms()[self._site]


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    """Outside ArviZ's handlers and JAX's trace."""
    with without_handlers(), eval_context():
        yield


def _telling_columns(rows: np.ndarray) -> np.ndarray:
    """A few columns, in which any two rows that differ do so."""
    size, distinct = rows.shape[1], len({row.tobytes() for row in rows})
    columns = np.unique(np.linspace(0, size - 1, min(size, _COLUMNS)).astype(int))
    suffice = len({row.tobytes() for row in rows[:, columns]}) == distinct
    return columns if suffice else np.arange(size)
