"""A model with draws of its latent sites, which is what predictions and checks work from."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from pullback.bayes.posterior.nuts_run import NutsRun
from pullback.bayes.sampler_settings import SamplerSettings, check_seed
from pullback.errors import InputError, nearest

if TYPE_CHECKING:
    from pullback.bayes.model.density import Density
    from pullback.bayes.predictive.conditioned import Conditioned

Drawn = dict[str, np.ndarray]


class Sampler(Protocol):
    def __call__(
        self,
        density: Density,
        settings: SamplerSettings,
        seed: int,
        sites: Sequence[str] | None,
        init: Any,
        *,
        progress: bool,
    ) -> NutsRun: ...


@dataclass(eq=False)
class Fitted:
    """`draws` are the model's own, each (chains, draws, ...), and `sampler` makes refits.

    A formula's fit supplies `row_name`, which says where the user finds an observation;
    `reported`, which turns the model's draws into those of the summary; and the user's name for the
    `response`. `memo` keeps slow results.
    """

    density: Density
    draws: Drawn
    settings: SamplerSettings
    sampler: Sampler
    row_name: Callable[[int], str] | None = None
    reported: Callable[[Drawn], Drawn] | None = None
    response: str | None = None
    memo: dict[Any, Any] = field(default_factory=dict, init=False)

    @functools.cached_property
    def model(self) -> Conditioned:
        from pullback.bayes.predictive.prior import conditioned

        return conditioned(self.density)

    @property
    def shape(self) -> tuple[int, int]:
        chains, draws = next(iter(self.draws.values())).shape[:2]
        return chains, draws

    @functools.cached_property
    def latent(self) -> Drawn:
        """Every latent site's draws, with the chains end to end."""
        names = self.model.names("latent")
        if missing := [name for name in names if name not in self.draws]:
            raise InputError(
                f"This needs the draws of every latent site, and those of "
                f"{', '.join(map(repr, missing))} were not kept. Sample again without `sites`."
            )
        return {name: pooled(self.draws[name]) for name in names}

    @functools.cached_property
    def observed(self) -> Drawn:
        """The data of each observed site."""
        first = {name: draws[:1] for name, draws in self.latent.items()}
        found = self.model.at([("observed", n) for n in self.model.names("observed")], first)
        return {name: values[0] for (_, name), values in found.items()}

    def predict(self, args: tuple[Any, ...], kwargs: dict[str, Any], seed: int) -> Drawn:
        from pullback.bayes.predictive.simulate import Simulator

        check_seed(seed)
        model = self._on(args, kwargs)
        given = self._suiting(model)
        drawn = [name for name in model.names("latent") if name not in given]
        if not set(drawn) & set(self.model.names("observed")):
            drawn = [n for n in model.sites if n in drawn or n in model.names("observed")]
        simulate = Simulator(model, drawn, model.names("deterministic"))
        count = math.prod(self.shape)
        return self.by_chain(simulate(given, count, np.random.default_rng(seed)))

    def log_likelihood(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Drawn:
        """Discrete latent sites are summed out: a term is then given the other observations."""
        from pullback.bayes.model.traced_model import TracedModel

        model = self._on(args, kwargs)
        for name in model.names("latent"):
            if name not in self.latent:
                raise InputError(
                    f"With these arguments site {name!r} is not observed and has no draws, so "
                    "there is no likelihood. Pass its data."
                )
        source, given = self.density.source, self._suiting(model)
        if source.summed and model is not self.model:
            source = TracedModel(self.density.model, args, kwargs, model.precision)
        names = model.names("observed", "factor")
        terms = {n: t for n in names if (t := source.marginal_terms(n, given)) is not None}
        others = [name for name in names if name not in terms]
        for name in others:
            if (
                len(given) < len(model.names("latent"))
                and ("term", name) not in source.traced.positions
            ):
                raise InputError(
                    f"A term of site {name!r} adds up over many discrete values, which have no "
                    "draws with these arguments. Observe it in a plate, without `to_event`."
                )
        if others:
            terms |= {n: t for (_, n), t in model.at([("term", n) for n in others], given).items()}
        return self.by_chain({name: terms[name] for name in names})

    def pointwise(self, name: str, elements: np.ndarray) -> np.ndarray:
        """(draws, elements) of a site's log likelihood, with discrete latent sites summed out."""
        from pullback.bayes.predictive.conditioned import chunks

        source = self.density.source
        if not source.marginal or name not in source.marginal.pointwise:
            return self.model.at([("term", name)], self.latent, elements)["term", name]
        parts = []
        for rows in chunks(math.prod(self.shape), math.prod(self.model.sites[name].shape)):
            terms: Any = source.marginal_terms(name, {n: v[rows] for n, v in self.latent.items()})
            parts.append(terms.reshape(len(terms), -1)[:, elements])
        return np.concatenate(parts)

    def points(self, draws: Drawn) -> np.ndarray:
        """The unconstrained point of each of the pooled `draws`."""
        names, zeros = list(self.density.sites), np.zeros(self.density.size)
        each = zip(*(draws[name] for name in names), strict=True)
        return np.array(
            [self.density.unconstrain(dict(zip(names, one, strict=True)), zeros) for one in each]
        )

    def as_reported(self, latent: Drawn) -> Drawn:
        """Pooled draws of the latent sites as one chain, by the names and units of the summary."""
        if not self.reported:
            return {name: values[None] for name, values in latent.items()}
        keys: list[Any] = [("value", name) for name in self.model.names("deterministic")]
        computed = {n: v for (_, n), v in self.model.at(keys, latent).items()} if keys else {}
        return self.reported({name: v[None].copy() for name, v in (latent | computed).items()})

    def by_chain(self, values: Drawn) -> Drawn:
        return {name: v.reshape(self.shape + v.shape[1:]) for name, v in values.items()}

    def likelihood_sites(self, sites: str | Sequence[str] | None) -> list[str]:
        """The sites whose elements count as observations: by default all but the factors."""
        observed, factors = self.model.names("observed"), self.model.names("factor")
        names = observed if sites is None else [sites] if isinstance(sites, str) else list(sites)
        for name in names:
            if name not in observed + factors:
                raise InputError(
                    f"sites: {name!r} is not an observed site or a factor."
                    f"{nearest(str(name), observed + factors)}"
                )
        if not names:
            cause = "The model has no observed site, so it has no pointwise likelihood."
            if factors:
                cause += f" If a factor has a term for each observation, pass sites={factors[0]!r}."
            raise InputError(cause)
        return list(dict.fromkeys(names))

    def name_of(self, site: str, element: int) -> str:
        """An observation, by its place among the site's terms."""
        if self.row_name:
            return self.row_name(element)
        shape = self.model.sites[site].batch_shape
        return f"{site}[{','.join(map(str, np.unravel_index(element, shape)))}]" if shape else site

    def _suiting(self, model: Conditioned) -> Drawn:
        """The draws, without those of discrete sites that have another shape in `model`."""
        return {
            name: draws
            for name, draws in self.latent.items()
            if name not in model.sites or model.sites[name].shape == draws.shape[1:]
        }

    def _on(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Conditioned:
        """The model on new arguments, or on the fitted ones if there are none."""
        from pullback.bayes.model.tracing.precision import private_copy
        from pullback.bayes.predictive.conditioned import Conditioned

        if not args and not kwargs:
            return self.model
        precision = self.density.source.precision
        model = Conditioned(
            precision.bind(self.density.model, *private_copy((args, kwargs))), precision
        )
        for name in model.names("latent"):
            new, draws = model.sites[name].shape, self.latent.get(name)
            if draws is not None and new != draws.shape[1:] and not model.sites[name].discrete:
                raise InputError(
                    f"With these arguments site {name!r} has shape {new}, and its draws have "
                    f"{draws.shape[1:]}. Keep its size as it was fitted, and give new groups a "
                    "site of their own, which is drawn from its prior."
                )
        return model


def pooled(draws: np.ndarray) -> np.ndarray:
    """(chains, draws, ...) as (chains × draws, ...)."""
    return draws.reshape(draws.shape[0] * draws.shape[1], *draws.shape[2:])


def evenly(draws: Drawn, most: int) -> Drawn:
    """Up to `most` of the pooled draws, evenly spaced."""
    count = len(next(iter(draws.values())))
    if count <= most:
        return draws
    return {name: v[np.linspace(0, count - 1, most, dtype=int)] for name, v in draws.items()}


def fingerprint(density: Density) -> list[float | None]:
    """The log density at fixed points, by which stored draws know their model and data again."""
    points = np.sin(np.arange(1, density.size + 1)) * np.array([[0.1], [1.0]])
    values = (density.value_and_grad(x)[0] for x in points)
    return [float(value) if math.isfinite(value) else None for value in values]


def same_fingerprint(one: Sequence[float | None], other: Sequence[float | None]) -> bool:
    return np.allclose(np.array(one, float), np.array(other, float), 1e-9, 1e-9, equal_nan=True)


class ModelLink:
    """A posterior's way to its model. A model may be any function, so a pickle leaves it out."""

    def __init__(
        self,
        source: Fitted | Callable[[], Fitted] | None = None,
        ask: str = "pb.load(folder, model=pb.lower(model, *args))",
        parts: Callable[[], Any] | None = None,
    ) -> None:
        """A function is called on first use, and `ask` says how to supply a missing `source`.

        `parts` gives whatever else the maker of the link has that cannot be pickled.
        """
        self._source, self._ask = source, ask
        self.parts: Callable[[], Any] = parts or self.get

    @property
    def is_open(self) -> bool:
        return isinstance(self._source, Fitted)

    @property
    def exists(self) -> bool:
        return self._source is not None

    def get(self) -> Fitted:
        if self._source is None:
            raise InputError(
                "This needs the model and its data, which are not saved or pickled with the "
                f"draws. Open the saved folder with {self._ask}."
            )
        if not isinstance(self._source, Fitted):
            self._source = self._source()
        return self._source

    def __deepcopy__(self, memo: dict[int, Any]) -> ModelLink:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelLink, (None, self._ask)
