"""Ancestral sampling: each site is drawn from its distribution, given the sites before it.

The interpreter computes the distributions' parameters and NumPy draws. A model with a
distribution that `samplers` lacks, or with a site to draw inside a scan, is run by XLA instead.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import numpyro
from numpyro.handlers import seed, substitute

from pullback.bayes.model.outputs import Outputs
from pullback.bayes.model.tracing import handlers
from pullback.bayes.model.tracing.traced import Key
from pullback.bayes.predictive.conditioned import (
    Conditioned,
    Values,
    chunks,
    evaluate,
    in_order,
    inputs_read,
)
from pullback.bayes.predictive.samplers import Sampler, sampler_of
from pullback.bayes.predictive.sites import failures_explained, full_shape, role_of, unwrapped
from pullback.errors import InputError
from pullback.native.precision import in_precision

Drawn = dict[str, np.ndarray]
_SEED = "random:seed"  # an input that is no site


class Simulator:
    """Gives the `drawn` sample sites and the `computed` deterministic ones.

    Every other latent site must be given, and every other observed site keeps its data.
    """

    def __init__(
        self, model: Conditioned, drawn: Sequence[str], computed: Sequence[str] = ()
    ) -> None:
        self._model, self._drawn, self._computed = model, list(drawn), list(computed)
        self._given = [name for name in model.names("latent") if name not in drawn]
        self._cells = sum(
            math.prod(model.sites[n].shape) for n in (*self._given, *drawn, *computed)
        )
        self._samplers: dict[str, tuple[Sampler, list[Key]]] = {}
        if not any(model.sites[name].in_control_flow for name in drawn):
            self._traced = model.trace([*self._given, *drawn], self._parameters)
        self.uses_xla = len(self._samplers) < len(drawn)

    def pieces(self, given: Values, count: int, rng: np.random.Generator) -> Iterator[Drawn]:
        """`count` draws in bounded memory: one for each of the `given`, in order."""
        spans = list(chunks(count, self._cells))
        for rows in spans:
            part, size = {name: given[name][rows] for name in self._given}, rows.stop - rows.start
            if self.uses_xla:
                yield self._by_xla(part, size, spans[0].stop, rng)
            else:
                yield self._by_numpy(part, size, rng)

    def __call__(self, given: Values, count: int, rng: np.random.Generator) -> Drawn:
        """The pieces joined, in the model's order."""
        whole, start = Drawn(), 0
        for piece in self.pieces(given, count, rng):
            size = 0
            for name, part in piece.items():
                if name not in whole:
                    whole[name] = np.empty((count, *part.shape[1:]), part.dtype)
                whole[name][start : start + (size := len(part))] = part
            start += size
        return {name: whole[name] for name in self._model.sites if name in whole}

    def _parameters(self, messages: dict[str, handlers.Site]) -> dict[Key, Any]:
        outputs: dict[Key, Any] = {("value", n): messages[n]["value"] for n in self._computed}
        for name in self._drawn:
            if found := sampler_of(messages[name]["fn"], len(self._model.sites[name].shape)):
                sampler, values = found
                keys: list[Key] = [("term", f"{name}, parameter {k}") for k in range(len(values))]
                self._samplers[name] = sampler, keys
                outputs |= zip(keys, values, strict=True)
        return outputs

    @functools.cached_property
    def _stages(self) -> list[tuple[list[str], set[str], Outputs]]:
        """Groups of sites that do not depend on each other, what they read, and their program."""
        reads, depth = inputs_read(self._traced), dict[str, int]()
        keys = {name: self._samplers[name][1] for name in self._drawn}
        keys |= {name: [("value", name)] for name in self._computed}
        needs = {name: set().union(*(reads[key] for key in own)) for name, own in keys.items()}
        for name in keys:
            depth[name] = 1 + max((depth.get(other, 0) for other in needs[name]), default=0)
        stages = [[n for n in keys if depth[n] == level] for level in sorted(set(depth.values()))]
        return [
            (
                names,
                set().union(*(needs[name] for name in names)),
                Outputs(self._traced, [key for name in names for key in keys[name]]),
            )
            for names in stages
        ]

    def _by_numpy(self, given: Values, count: int, rng: np.random.Generator) -> Drawn:
        values = dict(given)
        for names, needs, outputs in self._stages:
            known = {name: value for name, value in values.items() if name in needs}
            found = evaluate(outputs, self._traced, known, count)
            for name in names:
                if name not in self._samplers:
                    values[name] = found["value", name]
                    continue
                site, (sampler, keys) = self._model.sites[name], self._samplers[name]
                try:
                    with np.errstate(all="ignore"):
                        draws = sampler(rng, (count, *site.shape), *(found[key] for key in keys))
                except ValueError as error:
                    raise InputError(
                        f"site {name!r} cannot be drawn: the sites before it gave its distribution "
                        f"a parameter out of range ({error})."
                    ) from None
                values[name] = draws.astype(site.dtype, copy=False)
        return {name: values[name] for name in (*self._drawn, *self._computed)}

    def _by_xla(self, given: Values, count: int, batch: int, rng: np.random.Generator) -> Drawn:
        """A short last piece is repeated to fill the `batch`, so that one compilation serves."""
        seeds = np.stack(np.divmod(rng.integers(2**63, size=batch), 2**32), axis=1)
        filled = [v[np.arange(batch) % count].reshape(batch, -1) for v in given.values()]
        with in_precision():
            results = self._compiled(np.hstack([seeds, *filled], dtype=np.float64))
        names, sites = (*self._drawn, *self._computed), self._model.sites
        return {
            name: np.array(value, sites[name].dtype if name in self._drawn else None)[:count]
            for name, value in zip(names, results, strict=True)
        }

    @functools.cached_property
    def _compiled(self) -> Any:
        kept = set(self._model.names("observed")) - set(self._drawn)

        def replicate(site: handlers.Site) -> Any:
            if role_of(site) != "observed" or site["name"] in kept:
                return None
            shape = full_shape(site)
            site["fn"] = site["fn"].expand(shape[: len(shape) - site["fn"].event_dim])
            return _draw(site, numpyro.prng_key())

        def one(given: dict[str, Any]) -> dict[Key, Any]:
            def value_of(site: handlers.Site) -> Any:
                if site["name"] in given:
                    return in_order(given, site).astype(self._model.sites[site["name"]].dtype)
                return _draw(site, numpyro.prng_key(), site["kwargs"].get("sample_shape", ()))

            key = jax.random.wrap_key_data(given[_SEED].astype(np.uint32), impl="threefry2x32")
            seeded = seed(self._model.model, key)
            messages = handlers.run_model(substitute(seeded, substitute_fn=replicate), value_of)
            return {("value", n): messages[n]["value"] for n in (*self._drawn, *self._computed)}

        shapes = {_SEED: (2,)} | {name: self._model.sites[name].shape for name in self._given}
        with failures_explained():
            traced = self._model.precision.trace(one, shapes)
        return jax.jit(jax.vmap(traced.by_jax(list(traced.positions))))


def _draw(site: handlers.Site, key: Any, shape: tuple[int, ...] = ()) -> Any:
    try:
        return site["fn"].sample(key, shape)
    except NotImplementedError:
        raise InputError(
            f"site {site['name']!r} cannot be drawn: {type(unwrapped(site['fn'])).__name__} has "
            "no sample method. Give it a proper distribution that has one."
        ) from None
