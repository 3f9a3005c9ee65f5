"""Data sets drawn at a few draws of the parameters at a time.

Each site is drawn given the observed values of the others, so a time series is replicated one step
ahead, and its residuals are independent under the right model. A censored value is drawn within its
interval, which completes the data (Gelman et al., Biometrics 61, 2005). So do the draws of a vector
of discrete latent values. They follow the data, and so take up what its residuals would show.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.extend.core import Var
from numpyro.distributions.transforms import AffineTransform

from pullback.bayes.model.outputs import Outputs, count_of
from pullback.bayes.model.replay import Inputs, Statement, replay, set_to_input
from pullback.bayes.model.tracing.arguments import unwrapped
from pullback.bayes.model.tracing.traced import Key
from pullback.bayes.posterior.draws import Draws
from pullback.bayes.posterior.fitted import Fitted
from pullback.bayes.posterior.loo.events import Events
from pullback.bayes.posterior.loo.observations import Observations
from pullback.bayes.predictive.recorded import Recorded, recorded, uncensored
from pullback.bayes.predictive.samplers import Sampler, sampler_of
from pullback.errors import InputError

FEWEST_VALUES = 20  # among which patterns are sought
_SEED = "random:seed"  # an input that is no site
_ROUNDS, _MOST_TRIES = 12, 1 << 19  # of drawing until a value falls within its interval


class Block(NamedTuple):
    """Each is (draws, values). `data` has a single row unless some are censored or latent.

    `means` are the expectations of `drawn`, and `terms` the data's log likelihood.
    """

    data: np.ndarray
    drawn: np.ndarray
    means: np.ndarray | None
    terms: np.ndarray | None


class Replicator:
    """Call it from any thread. `unlike` says why each site that it leaves out cannot be drawn.

    The `binary` sites can only be 0 or 1. The draws of the `latent` ones stand for data.
    """

    def __init__(self, observations: Observations, events: Mapping[str, Events]) -> None:
        model = self._model = observations.fitted.model
        if not events:
            raise InputError("A factor has no data to replicate.")
        if model.joint.marks != "all":
            raise InputError(
                "The data cannot be replicated, since the model passes the value of an observed "
                "site to NumPy or Python. Use jax.numpy on it, or use the data themselves there."
            )
        self.unlike = {name: own.unlike for name, own in events.items() if own.unlike}
        self.events = {n: own for n, own in events.items() if len(own.rows) and not own.unlike}
        self.latent = _latent_events(observations.fitted) if self.events else {}
        self.events |= self.latent
        self.binary: set[str] = set()
        self._samplers: dict[str, Sampler] = {}
        self._within: dict[str, Any] = {}
        self._keys: dict[str, list[Key]] = {}
        self._parts = {} if model.summed else observations.parts
        shapes = {name: model.sites[name].shape for name in model.names("latent")}
        self._traced = replay(model.joint, shapes | {_SEED: (2,)}, self._visit)
        if self.events.keys() <= self.latent.keys():
            cause = next(iter(self.unlike.values()), "every value is masked")
            raise InputError(f"The data cannot be set beside the model's draws: {cause}.")
        keys = [key for name in self.events for key in self._keys[name]]
        keys += [key for key in self._traced.positions if key[0] == "mean"]
        keys += [("term", part) for name in self.events for part in self._parts.get(name, ())]
        keys += [("term", name) for name in self.latent]
        self._outputs = Outputs(self._traced, keys)
        self.cells = self._traced.size + sum(math.prod(e.shape) for e in self.events.values())

    def __call__(self, given: Draws, rng: np.random.Generator, complete: bool) -> dict[str, Block]:
        """A block for each site. Unless asked to `complete` them, it leaves censored values."""
        count = count_of(given)
        found = self._outputs.at(given | {_SEED: rng.integers(2**32, size=(count, 2))}, count)
        with np.errstate(all="ignore"):
            blocks = {name: self._block(name, found, count, rng, complete) for name in self.events}
        for name in blocks.keys() & self.latent.keys():
            data, (_, drawn, means, _) = given[name].reshape(count, -1).astype(float), blocks[name]
            masked = found["term", name].reshape(count, -1) == 0  # its draws ignore its prior
            means = None if means is None else np.where(masked, data, means)
            blocks[name] = Block(data, np.where(masked, data, drawn), means, None)
        return blocks

    def data_read(self, name: str) -> list[np.ndarray]:
        """The arrays of data from which a site's distribution is computed."""
        closed, positions = self._traced.jaxpr, self._traced.positions
        atoms = [closed.jaxpr.outvars[positions[key]] for key in self._keys[name]]
        needed = {atom for atom in atoms if isinstance(atom, Var)}
        for equation in reversed(closed.jaxpr.eqns):
            if not needed.isdisjoint(equation.outvars):
                needed.update(atom for atom in equation.invars if isinstance(atom, Var))
        constants = zip(closed.jaxpr.constvars, closed.consts, strict=True)
        return [np.asarray(value) for var, value in constants if var in needed and np.ndim(value)]

    def _visit(self, statement: Statement, inputs: Inputs) -> None:
        set_to_input(statement, self._model.joint, inputs)
        if (name := statement.site) not in self.events:
            return
        site, own = self._model.sites[name], uncensored(statement.distribution)
        shape = self.events[name].shape[len(statement.steps) :]
        if site.discrete and own.support is dist.constraints.boolean:
            self.binary.add(name)
        in_branch = site.in_control_flow and not site.in_scan  # whose parameters may be unalike
        if found := None if in_branch else sampler_of(own, len(shape)):
            self._samplers[name] = found[0]
            self._within[name] = (
                recorded(statement.distribution, statement.value) or Recorded()
            ).within
            outputs = {f"parameter {k}": value for k, value in enumerate(found[1])}
        else:
            key = jax.random.wrap_key_data(inputs[_SEED].astype(np.uint32), impl="threefry2x32")
            for number in (list(self._model.sites).index(name), *statement.steps):
                key = jax.random.fold_in(key, number)
            try:
                if self.events[name].censored.any():
                    raise NotImplementedError
                outputs = {"drawn": own.expand(shape[: len(shape) - own.event_dim]).sample(key)}
            except NotImplementedError:
                censored = "censored " * bool(self.events.pop(name).censored.any())
                self.unlike[name] = (
                    f"{name} has a {censored}{type(own).__name__}, which cannot be drawn"
                )
                return
        self._keys[name] = [(kind, name) for kind in outputs]
        statement.outputs |= zip(self._keys[name], outputs.values(), strict=True)
        if name in self.latent and site.categorical:
            chances = unwrapped(own).probs
            mean = chances @ jnp.arange(chances.shape[-1])
        else:
            mean = None if site.categorical else _mean(own)
        if mean is not None:
            statement.output("mean", jnp.broadcast_to(mean, shape).astype(float))
        elif name in self.latent:
            del self.events[name]

    def _block(
        self, name: str, found: dict[Key, np.ndarray], count: int, rng: Any, complete: bool
    ) -> Block:
        events, parameters = self.events[name], [found[key] for key in self._keys[name]]

        def flat(values: np.ndarray) -> np.ndarray:
            values = np.asarray(values, float).reshape(count, -1)
            return values if values.shape[1] == len(events.rows) else values[:, events.positions]

        try:
            draw = self._samplers.get(name, lambda rng, size, drawn: drawn)
            drawn = flat(draw(rng, (count, *events.shape), *parameters))
        except ValueError as error:
            raise InputError(
                f"site {name!r} cannot be drawn: the sites before it gave its distribution a "
                f"parameter out of range ({error})."
            ) from None
        data, means, terms = events.values[None], found.get(("mean", name)), None
        if complete and (censored := events.censored).any():
            data = np.repeat(data, count, axis=0)
            data[:, censored] = self._completed(name, parameters, count, rng)
        if self._parts and self._model.sites[name].batch_shape == events.shape:
            terms = flat(functools.reduce(np.add, (found["term", p] for p in self._parts[name])))
        return Block(data, drawn, None if means is None else flat(means), terms)

    def _completed(self, name: str, parameters: list[Any], count: int, rng: Any) -> np.ndarray:
        events = self.events[name]
        positions, size = events.positions[censored := events.censored], (count, *events.shape)
        own = [np.broadcast_to(p, size).reshape(count, -1)[:, positions] for p in parameters]
        if within := self._within[name]:
            return np.asarray(within(positions)(rng, own[0].shape, *own))
        bounds = (np.tile(each[censored], count) for each in (events.lower, events.upper))
        values = _between(self._samplers[name], rng, [p.ravel() for p in own], *bounds)
        values = np.ceil(values) if self._model.sites[name].discrete else values
        return values.reshape(count, -1)


def _latent_events(fitted: Fitted) -> dict[str, Events]:
    """The vectors of discrete latent values, at the first draw.

    There are none beside a factor or weights, which move the draws away from their own prior.
    """
    sites, found = fitted.model.sites, {}
    if any(site.role == "factor" or site.scaled for site in sites.values()):
        return {}
    for name in fitted.model.summed:
        site, values = sites[name], fitted.latent[name][0].ravel().astype(float)
        if len(values) == max(site.shape, default=1) >= FEWEST_VALUES and not site.event_dim:
            places, ones = np.arange(len(values)), np.ones(len(values))
            columns = values, values, ones, np.nan * ones, ones > 0, -np.inf * ones, np.inf * ones
            found[name] = Events(site.shape, places, places, *columns, site.categorical, None)
    return found


def _between(
    sampler: Sampler, rng: Any, parameters: list[np.ndarray], lower: np.ndarray, upper: np.ndarray
) -> np.ndarray:
    """By rejection. An interval that no draw reaches is narrow, or else far out in a tail."""
    values = lower + (upper - lower) * rng.random(len(lower))
    values = np.where(np.isfinite(values), values, np.where(np.isfinite(lower), lower, upper))
    left = np.arange(len(values))
    for round_ in range(_ROUNDS):
        if not len(left):
            break
        size = (max(1, min(2**round_, _MOST_TRIES // len(left))), len(left))
        tries = sampler(rng, size, *(each[left] for each in parameters))
        inside = (tries > lower[left]) & (tries <= upper[left])
        hit = inside.any(axis=0)
        values[left[hit]] = tries[inside.argmax(axis=0)[hit], np.flatnonzero(hit)]
        left = left[~hit]
    return values


def _mean(distribution: dist.Distribution) -> Any:
    """None if NumPyro does not know it."""
    base = unwrapped(distribution)
    if type(base) is dist.TransformedDistribution:
        inner, (change, *more) = _mean(base.base_dist), base.transforms
        affine = inner is not None and not more and type(change) is AffineTransform
        return change(inner) if affine else None
    try:
        return base.mean
    except NotImplementedError:
        return None
