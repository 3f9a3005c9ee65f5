"""A posterior's model with the draws of its own sites, which predictions and checks work from."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pullback.bayes.posterior.draws import Draws, Fingerprint, Sites, evenly, pooled
from pullback.bayes.posterior.method import Method
from pullback.bayes.sampler_settings import check_seed
from pullback.bayes.streams import stream
from pullback.errors import InputError, nearest
from pullback.native.resources import require_memory

if TYPE_CHECKING:
    from pullback.bayes.model.bound import BoundModel
    from pullback.bayes.model.density import Density
    from pullback.bayes.model.traced_model import TracedModel
    from pullback.bayes.model.tracing.containers import Arguments
    from pullback.bayes.predictive.new_data import NewData


class Fitted:
    """`draws` are those of the model's own sites, and `method` made them and makes refits.

    The `model` is made when it is first needed, and must then have the `stored` fingerprint, if the
    draws were stored. A model may be any function, so a pickle leaves all this out. A formula's fit
    has a subclass that speaks in its table's rows, columns and units. `memo` keeps slow results.
    """

    categories: Sequence[str] = ()  # the labels of the data, if their values are codes

    def __init__(
        self,
        method: Method,
        model: Callable[[], Density | BoundModel],
        draws: Draws,
        stored: Fingerprint | None = None,
    ) -> None:
        self.method, self._model, self._draws, self._stored = method, model, draws, stored
        self.memo: dict[Any, Any] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Fitted:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    @property
    def is_open(self) -> bool:
        """Whether the model can be had without reading and lowering it."""
        return self._stored is None or "density" in vars(self)

    @functools.cached_property
    def density(self) -> Density:
        from pullback.bayes.model.density import as_density
        from pullback.bayes.posterior.fingerprint import was_fitted

        density, stored = as_density(self._model(), "load"), self._stored
        if stored is not None and not was_fitted(density, self.draws, self.method, stored):
            raise InputError(
                "The draws were made with another model than this, or with other data."
            )
        return density

    @property
    def draws(self) -> Draws:
        return self._draws

    def fingerprint(self) -> Fingerprint:
        from pullback.bayes.posterior.fingerprint import fingerprint

        return fingerprint(self.density, self.draws)

    @property
    def model(self) -> TracedModel:
        return self.density.source

    @property
    def shape(self) -> tuple[int, int]:
        return self.method.shape

    @functools.cached_property
    def latent(self) -> Draws:
        """Every latent site's draws, with the chains end to end."""
        names = self.model.names("latent")
        if missing := [name for name in names if name not in self.draws]:
            raise InputError(
                f"This needs the draws of every latent site, and those of "
                f"{', '.join(map(repr, missing))} were not kept. Sample again without `sites`."
            )
        return {name: pooled(self.draws[name]) for name in names}

    @functools.cached_property
    def observed(self) -> Draws:
        """The data of each observed site."""
        model = self.model
        found = model.at("observed", model.names("observed"), evenly(self.latent, 1))
        return {name: np.broadcast_to(v[0], model.sites[name].shape) for name, v in found.items()}

    def predict(self, arguments: Arguments, keep: Sites, redraw: Sites, seed: int) -> Draws:
        from pullback.bayes.model.tracing.sites import with_role
        from pullback.bayes.predictive.simulate import Simulator, warn_of_nan

        check_seed(seed)
        model, given, drawn, kept = self.model.joint, self.latent, set[str](), Draws()
        if new := self._new_data(arguments, keep, redraw, for_likelihood=False):
            model, given, drawn, kept = new.model, new.known, set(new.drawn), new.kept
        if drawn.isdisjoint(self.model.names("observed")) and not (new and new.is_given_data()):
            drawn.update(with_role(model.sites, "observed"))
        in_order = [name for name in model.sites if name in drawn]
        simulate = Simulator(model, in_order, with_role(model.sites, "deterministic"), kept)
        found = simulate(given, math.prod(self.shape), stream("predict", seed))
        warn_of_nan(found, new.missing if new else None)
        return self.by_chain(found)

    def log_likelihood(self, arguments: Arguments, keep: Sites, redraw: Sites) -> Draws:
        """Discrete latent sites are summed out: a term is then given the other observations."""
        from pullback.bayes.predictive.new_data import mark_missing
        from pullback.bayes.predictive.simulate import warn_of_nan

        new = self._new_data(arguments, keep, redraw, for_likelihood=True)
        model, latent = new.for_likelihood() if new else (self.model, self.latent)
        names = model.names("observed", "factor")
        cells = sum(math.prod(self.shape + model.sites[name].batch_shape) for name in names)
        require_memory(8 * cells, "The log likelihood", "loo() and kfold() work in pieces.")
        as_drawn = new and new.given_discrete
        terms = model.at("term", names, latent) if as_drawn else model.log_likelihood(names, latent)
        if new:
            mark_missing(terms, model, latent)
            warn_of_nan(terms, new.missing)
        return self.by_chain(terms)

    def _new_data(
        self, arguments: Arguments, keep: Sites, redraw: Sites, for_likelihood: bool
    ) -> NewData | None:
        """None if the fitted draws serve as they are. Masked discrete ones do not, to predict."""
        from pullback.bayes.predictive.new_data import NewData
        from pullback.bayes.predictive.reuse import Choices

        if not (any(arguments) or keep or redraw or (self.model.summed and not for_likelihood)):
            return None
        kept, redrawn = ([n] if isinstance(n, str) else list(n or ()) for n in (keep, redraw))
        choices = Choices(kept, redrawn, for_likelihood)
        return NewData(self.model, self.latent, arguments if any(arguments) else None, choices)

    def reported(self, draws: Draws) -> Draws:
        """Draws of all the model's sites, under the names and in the units of the summary."""
        return draws

    def parameters(self, latent: Draws) -> Draws:
        """What `check` may examine, as one chain, from pooled draws of the latent sites."""
        return {name: values[None] for name, values in latent.items()}

    def column(self, name: str) -> Any:
        """The data that the user knows by this name, with an entry for each observation."""
        model = self.model
        known = inspect.signature(model.function).bind_partial(*model.args).arguments | model.kwargs
        if name not in known:
            raise InputError(
                f"groups: the model was given no argument {name!r}.{nearest(name, known)} "
                "Pass an array with a label for each observation."
            )
        return known[name]

    def responses(self) -> list[str]:
        """What the user calls the one observed site, or each of its columns, if not by the site."""
        return []

    def predictors(self) -> dict[str, Any] | None:
        """Each row's predictors and groups by name, if these are known. Groups are categorical."""
        return None

    def dropped(self) -> tuple[int, ...]:
        """The positions of the rows of the user's table that are no observations."""
        return ()

    def by_chain(self, values: Draws) -> Draws:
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
        shape = self.model.sites[site].batch_shape
        return f"{site}[{','.join(map(str, np.unravel_index(element, shape)))}]" if shape else site
