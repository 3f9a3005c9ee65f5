"""The terms of a model's likelihood as one numbered list of observations."""

import hashlib
import math
from collections.abc import Iterator, Sequence

import numpy as np

from pullback.bayes.posterior.fitted import Drawn, Fitted, evenly
from pullback.bayes.predictive.conditioned import chunks
from pullback.errors import InputError


class Observations:
    """Site by site, in C order. `elements` leaves out masked terms, which are always zero."""

    def __init__(self, fitted: Fitted, sites: str | Sequence[str] | None = None) -> None:
        self.fitted, self.sites = fitted, fitted.likelihood_sites(sites)
        terms = fitted.model.at([("term", name) for name in self.sites], evenly(fitted.latent, 8))
        self.elements = {
            name: np.flatnonzero(terms["term", name].any(axis=0)) for name in self.sites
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

    def by_site(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Where ascending `rows` lie among each site's terms."""
        own = {n: self.element_of[rows[self.site_of[rows] == k]] for k, n in enumerate(self.sites)}
        return {name: elements for name, elements in own.items() if len(elements)}

    def pieces(self, rows: np.ndarray, refit: Drawn | None = None) -> Iterator[np.ndarray]:
        """The log likelihood of ascending `rows` as (some rows, draws), in bounded memory.

        It is taken at the fitted draws, or at those of a `refit`.
        """
        fitted = self.fitted
        count = len(next(iter((refit or fitted.latent).values())))
        for name, elements in self.by_site(rows).items():
            for span in chunks(len(elements), count):
                if refit:
                    terms = fitted.model.at([("term", name)], refit, elements[span])["term", name]
                else:
                    terms = fitted.pointwise(name, elements[span])
                yield np.ascontiguousarray(terms.T)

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
