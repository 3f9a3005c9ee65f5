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
    """Site by site, in C order. `elements` leaves out the terms that the model masks."""

    def __init__(self, fitted: Fitted, sites: str | Sequence[str] | None = None) -> None:
        self.fitted, self.sites = fitted, fitted.likelihood_sites(sites)
        self.elements = {n: fitted.model.observations(n, fitted.latent) for n in self.sites}
        sizes = [len(own) for own in self.elements.values()]
        self.site_of = np.repeat(np.arange(len(sizes)), sizes)
        self.element_of = np.concatenate(list(self.elements.values()))
        if not len(self):
            raise InputError("Every observation is masked, so there is nothing to predict.")

    def __len__(self) -> int:
        return len(self.element_of)

    def name(self, row: int) -> str:
        return self.fitted.name_of(self.sites[self.site_of[row]], int(self.element_of[row]))

    def by_site(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Where ascending `rows` lie among each site's terms."""
        own = {n: self.element_of[rows[self.site_of[rows] == k]] for k, n in enumerate(self.sites)}
        return {name: elements for name, elements in own.items() if len(elements)}

    def pieces(
        self, rows: np.ndarray, draws: Draws | None = None, summed: bool = True
    ) -> Iterator[np.ndarray]:
        """The log likelihood of ascending `rows` as (some rows, draws), in bounded memory.

        It is taken at other `draws`, or at the fitted ones. Discrete sites are `summed` out, which
        gives a row's given all the others, or else are held at their draws.
        """
        model, wanted, given = self.fitted.model, self.by_site(rows), draws or self.fitted.latent
        terms = model.log_likelihood if summed else functools.partial(model.at, "term")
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
