"""Ancestral sampling: each site is drawn from its distribution, given the sites before it.

The interpreter computes the distributions' parameters and NumPy draws. A model with a
distribution that `samplers` lacks, or with a site to draw inside a scan, is run by XLA instead.
Either way, a parameter out of range is refused, and one that is NaN gives NaN.
"""

import functools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from pullback.bayes.model.outputs import Outputs, Values, chunks
from pullback.bayes.model.replay import (
    Inputs,
    Statement,
    at_values,
    inputs_read,
    replay,
    set_to_input,
)
from pullback.bayes.model.tracing.arguments import nan_arguments, requirements, unwrapped
from pullback.bayes.model.tracing.containers import replacing_parts
from pullback.bayes.model.tracing.sites import with_role
from pullback.bayes.model.tracing.traced import Key, Traced
from pullback.bayes.predictive.host_drawn import LARGEST_COUNT
from pullback.bayes.predictive.samplers import Sampler, sampler_of
from pullback.errors import InputError
from pullback.native.precision import in_precision
from pullback.native.resources import require_memory

Drawn = dict[str, np.ndarray]
_SEED = "random:seed"  # an input that is no site
_LARGE_RATE = 1e4  # from which a corrected normal is a Poisson distribution to six digits
_STAND_IN = 0.5  # for a NaN parameter, whose draw is discarded: every sampler accepts it


class Simulator:
    """Gives the `drawn` sample sites and the `computed` deterministic ones of a traced model.

    Every other latent site must be given, and every other observed site keeps its data. A drawn
    site is given too if booleans of its shape say that some of its elements are `kept`.
    """

    def __init__(
        self,
        model: Traced,
        drawn: Sequence[str],
        computed: Sequence[str] = (),
        kept: Mapping[str, np.ndarray] = {},
    ) -> None:
        self._model, self._drawn, self._computed = model, list(drawn), list(computed)
        sites = self._sites = model.sites
        self._given = {n: sites[n].shape for n in with_role(sites, "latent") if n not in drawn}
        self._given |= {name: sites[name].shape for name in kept}
        self._kept = kept
        self._cells = sum(math.prod(sites[n].shape) for n in (*self._given, *drawn, *computed))
        observed = [name for name in drawn if sites[name].role == "observed"]
        if observed and model.marks != "all":
            raise InputError(
                "The data cannot be replicated, since the model passes the value of an observed "
                "site to NumPy or Python. Use jax.numpy on it, or use the data themselves there."
            )
        self._samplers: dict[str, tuple[Sampler, list[Key]]] = {}
        self._failures: dict[str, list[str]] = {}
        self._traced = at_values(model, self._parameters, observed)
        self._reads = inputs_read(self._traced)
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
        cells = sum(math.prod(self._sites[n].shape) for n in (*self._drawn, *self._computed))
        require_memory(8 * count * cells, "These draws", "Ask for fewer rows or draws at a time.")
        whole, start = Drawn(), 0
        for piece in self.pieces(given, count, rng):
            size = 0
            for name, part in piece.items():
                if name not in whole:
                    whole[name] = np.empty((count, *part.shape[1:]), part.dtype)
                whole[name] = whole[name].astype(np.result_type(whole[name], part), copy=False)
                whole[name][start : start + (size := len(part))] = part
            start += size
        return {name: whole[name] for name in self._sites if name in whole}

    def _parameters(self, statement: Statement) -> None:
        if (name := statement.site) not in self._drawn:
            return
        site, distribution = self._sites[name], statement.distribution
        found = None if site.in_control_flow else sampler_of(distribution, len(site.shape))
        if found:
            keys: list[Key] = [(f"parameter {k}", name) for k in range(len(found[1]))]
            self._samplers[name] = found[0], keys
            statement.outputs |= zip(keys, found[1], strict=True)
        self._guard(statement, by_itself=bool(found) and not site.discrete)

    def _guard(self, statement: Statement, by_itself: bool = False) -> None:
        """Outputs which requirement `fails`, from 1, and where the draws are `missing` for NaN.

        NumPy's continuous samplers give NaN `by_itself`.
        """
        failures, number = self._failures.setdefault(statement.site, []), jnp.zeros(())
        for each in requirements(statement.distribution):
            failures.append(each.failure)
            number = jnp.where(jnp.any(~each.holds & ~jnp.isnan(each.value)), len(failures), number)
        statement.output("fails", number)
        if not by_itself:
            missing = nan_arguments(statement.distribution, statement.arguments, statement.shape)
            statement.output("missing", missing.astype(float))

    def _check_parameters(self, name: str, found: Mapping[Key, np.ndarray]) -> None:
        if number := int(np.fmax.reduce(found["fails", name], axis=None, initial=0)):
            raise InputError(
                f"site {name!r} cannot be drawn: at some draws of the sites before it, "
                f"{self._failures[name][number - 1]}."
            )

    def _with_nan(self, name: str, draws: np.ndarray, missing: np.ndarray | None) -> np.ndarray:
        """Whole numbers stay so unless some are missing, or too large for an integer."""
        if not self._sites[name].discrete or (draws < LARGEST_COUNT).all():
            draws = draws.astype(self._sites[name].dtype, copy=False)
        elif self.uses_xla:  # its integers have saturated
            draws = np.where(draws < LARGEST_COUNT, draws, np.nan)
        if missing is not None and (missing != 0).any():
            draws = np.where(missing.reshape(draws.shape) != 0, np.nan, draws)
        passes_nan_on = self.uses_xla and not self._sites[name].discrete
        if passes_nan_on or not np.isnan(draws[0]).any():
            return draws
        if len(always := np.argwhere(np.isnan(draws).all(axis=0))) and self._is_read(name):
            raise InputError(
                f"{_element(name, always[0])} cannot be drawn, since a parameter of its "
                "distribution is NaN, and other sites depend on it. Is a value missing in the data?"
            )
        return draws

    def _is_read(self, name: str) -> bool:
        return any(name in self._needs[other] for other in self._needs if other != name)

    @functools.cached_property
    def _keys(self) -> dict[str, list[Key]]:
        """The outputs that give each site, or its distribution."""
        keys: dict[str, list[Key]] = {n: [] for n in self._drawn}
        for kind, name in self._traced.positions:
            if kind.startswith(("parameter", "fails", "missing")):
                keys[name].append((kind, name))
        return keys | {name: [("value", name)] for name in self._computed}

    @functools.cached_property
    def _needs(self) -> dict[str, set[str]]:
        return {n: set().union(*map(self._reads.__getitem__, own)) for n, own in self._keys.items()}

    @functools.cached_property
    def _stages(self) -> list[tuple[list[str], Outputs]]:
        """Groups of sites that do not depend on each other, and the program for each."""
        depth: dict[str, int] = {}
        for name, needs in self._needs.items():
            depth[name] = 1 + max((depth.get(other, 0) for other in needs), default=0)
        stages = [[n for n in depth if depth[n] == level] for level in sorted(set(depth.values()))]
        return [
            (names, Outputs(self._traced, [key for name in names for key in self._keys[name]]))
            for names in stages
        ]

    def _by_numpy(self, given: Values, count: int, rng: np.random.Generator) -> Drawn:
        values = dict(given)
        for names, outputs in self._stages:
            needs = set().union(*(self._needs[name] for name in names))
            found = outputs.at({name: v for name, v in values.items() if name in needs}, count)
            for name in names:
                is_drawn = name in self._samplers
                values[name] = self._draw(name, found, rng) if is_drawn else found["value", name]
                if name in self._kept:
                    values[name] = np.where(self._kept[name], given[name], values[name])
        return {name: values[name] for name in (*self._drawn, *self._computed)}

    def _draw(self, name: str, found: dict[Key, np.ndarray], rng: np.random.Generator) -> Any:
        self._check_parameters(name, found)
        (sampler, keys), missing = self._samplers[name], found.get(("missing", name))
        parameters = [found[key] for key in keys]
        if missing is not None and (missing != 0).any():
            parameters = [np.where(np.isnan(each), _STAND_IN, each) for each in parameters]
        size = (len(found["fails", name]), *self._sites[name].shape)
        try:
            with np.errstate(all="ignore"):
                draws = sampler(rng, size, *parameters)
        except ValueError as error:
            raise InputError(
                f"site {name!r} cannot be drawn: the sites before it gave its distribution a "
                f"parameter out of range ({error})."
            ) from None
        return self._with_nan(name, draws, missing)

    def _by_xla(self, given: Values, count: int, batch: int, rng: np.random.Generator) -> Drawn:
        """A short last piece is repeated to fill the `batch`, so that one compilation serves."""
        seeds = np.stack(np.divmod(rng.integers(2**63, size=batch), 2**32), axis=1)
        filled = [v[np.arange(batch) % count].reshape(batch, -1) for v in given.values()]
        keys, compiled = self._compiled
        with in_precision():
            results = compiled(np.hstack([seeds, *filled], dtype=np.float64))
        found = {key: np.asarray(rows)[:count] for key, rows in zip(keys, results, strict=True)}
        values = {name: found["value", name].copy() for name in self._computed}
        for name in self._drawn:
            self._check_parameters(name, found)
            draws = found["drawn", name].reshape(count, *self._sites[name].shape).copy()
            values[name] = self._with_nan(name, draws, found["missing", name])
        return values

    @functools.cached_property
    def _compiled(self) -> tuple[list[Key], Any]:
        def visit(statement: Statement, inputs: Inputs) -> None:
            if statement.site not in self._drawn:
                return set_to_input(statement, self._model, inputs)
            self._guard(statement)
            key = jax.random.wrap_key_data(inputs[_SEED].astype(np.uint32), impl="threefry2x32")
            for number in (self._drawn.index(statement.site), *statement.steps):
                key = jax.random.fold_in(key, number)
            value = jnp.asarray(_sample(statement, key))
            if (name := statement.site) in self._kept:
                kept, known = (statement.part(each) for each in (self._kept[name], inputs[name]))
                value = jnp.where(kept.reshape(value.shape), known.reshape(value.shape), value)
            statement.value = value
            return statement.output("drawn", value)

        traced = replay(self._model, {_SEED: (2,)} | self._given, visit)
        keys: list[Key] = [(kind, n) for n in self._drawn for kind in ("drawn", "fails", "missing")]
        keys += [("value", name) for name in self._computed]
        return keys, jax.jit(jax.vmap(traced.by_jax(keys)))


def warn_of_nan(draws: Drawn, missing: str | None = None) -> None:
    """For a public function's draws, each (draws, ...), and an argument with `missing` values."""
    for name, values in draws.items():
        if values.dtype.kind == "f" and len(found := np.argwhere(np.isnan(values).any(axis=0))):
            more = f", and so have {len(found) - 1:,} more elements" if len(found) > 1 else ""
            warnings.warn(
                f"{_element(name, found[0])} has draws that are NaN{more}. A value is missing in "
                "the data, or a parameter has overflowed.",
                stacklevel=3,
            )
            return
    if missing:
        warnings.warn(
            f"The argument {missing} has NaN, which the fitted one did not, and no result is NaN. "
            "A comparison takes NaN as false, so those rows may be wrong unless the model handles "
            "missing values itself.",
            stacklevel=3,
        )


def _element(name: str, index: np.ndarray) -> str:
    return f"{name}[{','.join(map(str, index))}]" if len(index) else f"site {name!r}"


class _Poisson(dist.Poisson):
    """JAX draws counts in float32, which gives large ones the wrong spread."""

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        small = super().sample(key, sample_shape)
        z = jax.random.normal(key, small.shape)
        large = jnp.round(self.rate * (1 + z / jnp.sqrt(self.rate)) + (z**2 - 1) / 6)
        return jnp.where(self.rate > _LARGE_RATE, large.astype(small.dtype), small)


def _sample(statement: Statement, key: Any) -> Any:
    def widened(_: Any, part: Any) -> Any:
        return _Poisson(part.rate, validate_args=False) if type(part) is dist.Poisson else None

    distribution = replacing_parts(statement.distribution, widened)
    shape = statement.shape
    try:
        return distribution.expand(shape[: len(shape) - distribution.event_dim]).sample(key)
    except NotImplementedError:
        raise InputError(
            f"site {statement.site!r} cannot be drawn: {type(unwrapped(distribution)).__name__} "
            "has no sample method. Give it a proper distribution that has one."
        ) from None
