"""The terms of a model's likelihood as one numbered list of observations."""

import functools
import hashlib
import math
from collections.abc import Iterator, Sequence

import numpy as np

from pullback.bayes.model.outputs import chunks, count_of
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

    def __len__(self) -> int:
        return len(self.element_of)

    def name(self, row: int) -> str:
        return self.fitted.name_of(self.sites[self.site_of[row]], int(self.element_of[row]))

    def rows_with_data(self, name: str) -> np.ndarray:
        """Those of a site that it does not mask. A factor alone may stand for the others."""
        own = self.site_of == self.sites.index(name)
        return np.flatnonzero(own & np.isin(self.element_of, self.unmasked[name]))

    def by_site(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Where ascending `rows` lie among each site's terms."""
        own = {n: self.element_of[rows[self.site_of[rows] == k]] for k, n in enumerate(self.sites)}
        return {name: elements for name, elements in own.items() if len(elements)}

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

    def pieces(
        self, rows: np.ndarray, draws: Draws | None = None, summed: bool = True
    ) -> Iterator[np.ndarray]:
        """The log likelihood of ascending `rows` as (some rows, draws), in bounded memory.

        It is taken at other `draws`, or at the fitted ones. Discrete sites are `summed` out, which
        gives a row's given all the others, or else are held at their draws.
        """
        model, wanted, given = self.fitted.model, self.by_site(rows), draws or self.fitted.latent
        terms = functools.partial(self.terms, summed=summed)
        count, largest = count_of(given), max(math.prod(model.sites[n].batch_shape) for n in wanted)
        if len(list(chunks(largest, count))) == 1:
            # A model with a site for each row would otherwise be lowered once for each.
            for span in chunks(len(wanted), count * largest):
                found = terms(list(wanted)[span], given)
                yield np.vstack([v.reshape(count, -1).T[wanted[n]] for n, v in found.items()])
            return
        for name, elements in wanted.items():
            for span in chunks(len(elements), count):
                yield np.ascontiguousarray(terms([name], given, elements[span])[name].T)

    def data(self, name: str) -> np.ndarray:
        """An observed site's data as (observations, ...)."""
        site = self.fitted.model.sites[name]
        event = site.shape[len(site.batch_shape) :]
        flat = self.fitted.observed[name].reshape(math.prod(site.batch_shape), *event)
        return flat[self.elements[name]]

    def digest(self) -> str:
        """Equal for equal data, whatever their type, even if they passed through float32."""
        digest = hashlib.sha256()
        for name in self.sites:
            if name in self.fitted.observed:
                digest.update((self.data(name).astype(np.float32) + np.float32(0)).tobytes())
        return digest.hexdigest()
