"""The terms of a model's likelihood as one numbered list of observations."""

import functools
import math
from collections.abc import Hashable, Sequence

import numpy as np

from pullback.bayes.posterior.draws import Draws
from pullback.bayes.posterior.fitted import Fitted
from pullback.errors import InputError


class Observations:
    """Site by site, in C order. `elements` leaves out the terms that the model masks.

    A row's term is the sum of its site's `parts`: that site, and any factor over the same rows, as
    for censored data. `left_out` has the factors that do not count, unless `sites` chose.
    """

    def __init__(self, fitted: Fitted, sites: str | Sequence[str] | None = None) -> None:
        model, chosen = fitted.model, fitted.likelihood_sites(sites)
        self.fitted, self.parts, self.left_out = fitted, {n: [n] for n in chosen}, list[str]()
        factors = [name for name in model.names("factor") if sites is None or name in chosen]
        self.unmasked = {n: model.observations(n, fitted.latent) for n in (*chosen, *factors)}
        observed = [name for name in chosen if name not in factors]
        masked = {
            n: math.prod(model.sites[n].batch_shape) - len(self.unmasked[n]) for n in observed
        }
        for name in factors:
            shape = model.sites[name].batch_shape
            alike = [n for n in observed if shape and model.sites[n].batch_shape == shape]
            hosts = [n for n in alike if masked[n]] or ([] if model.may_be_prior(name) else alike)
            if len(hosts) == 1:
                self.parts[hosts[0]].append(name)
                self.parts.pop(name, None)
            elif name in chosen or any(count and shape == (count,) for count in masked.values()):
                self.parts[name] = [name]
            else:
                self.left_out.append(name)
        self.sites = list(self.parts)
        self.elements = {
            name: functools.reduce(np.union1d, [self.unmasked[part] for part in parts])
            for name, parts in self.parts.items()
        }
        sizes = [len(own) for own in self.elements.values()]
        self.site_of = np.repeat(np.arange(len(sizes)), sizes)
        self.element_of = np.concatenate(list(self.elements.values()))
        if not len(self):
            raise InputError("Every observation is masked, so there is nothing to predict.")

    @property
    def key(self) -> tuple[Hashable, ...]:
        """Equal for the same choice among one model's sites."""
        return *map(tuple, self.parts.values()), *self.left_out

    @property
    def is_continuous(self) -> bool:
        """Whether there are continuous sites, and each term is a function of those alone."""
        model, parts = self.fitted.model, [part for own in self.parts.values() for part in own]
        return model.traced.size > 0 and (not model.summed or all(map(model.is_summed_in, parts)))

    def __len__(self) -> int:
        return len(self.element_of)

    def name(self, row: int) -> str:
        return self.fitted.name_of(self.sites[self.site_of[row]], int(self.element_of[row]))

    def by_site(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Where ascending `rows` lie among each site's terms."""
        own = {n: self.element_of[rows[self.site_of[rows] == k]] for k, n in enumerate(self.sites)}
        return {name: elements for name, elements in own.items() if len(elements)}

    def weights_without(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """For each term of the sites that have some of these `rows`: 0 at those, and else 1."""
        weights = {}
        for name, elements in self.by_site(rows).items():
            for part in self.parts[name]:
                weights[part] = np.ones(self.fitted.model.sites[part].batch_shape)
                weights[part].flat[elements] = 0
        return weights

    def draws_at(self, xs: np.ndarray) -> Draws:
        """The latent sites at unconstrained points. Discrete ones have some of the fit's draws."""
        model, latent = self.fitted.model, self.fitted.latent
        discrete = {n: latent[n][np.arange(len(xs)) % len(latent[n])] for n in model.summed}
        return discrete | model.constrain(xs, list(model.traced.shapes))

    def terms(
        self,
        names: Sequence[str],
        draws: Draws,
        elements: np.ndarray | None = None,
        summed: bool = True,
    ) -> Draws:
        """As the model's `log_likelihood`, with the parts of each site added up."""
        model, parts = self.fitted.model, [part for name in names for part in self.parts[name]]
        terms = model.log_likelihood if summed else functools.partial(model.at, "term")
        found = terms(parts, draws, elements)
        return {n: functools.reduce(np.add, [found[part] for part in self.parts[n]]) for n in names}
