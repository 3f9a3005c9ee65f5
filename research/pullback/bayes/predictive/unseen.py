"""Elements of a latent site that no data saw, and whose distribution new arguments have changed.

Such are the future steps of a scan, test rows, and rows that were masked. Their draws are those of
the old prior, so they are drawn again, whatever the site's size and however it is indexed.
"""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np

from pullback.bayes.model.outputs import Outputs, Values
from pullback.bayes.model.replay import Statement, at_values
from pullback.bayes.model.traced_model import TracedModel
from pullback.bayes.model.tracing.terms import unvalidated
from pullback.bayes.model.tracing.traced import Traced
from pullback.bayes.predictive.local import fits, output_elementwise

Elements = dict[str, np.ndarray]
"""By site, booleans of its shape."""


class Unseen:
    """Sets the `fitted` model beside `model`, its trace on new arguments, at a `pair` of draws."""

    def __init__(self, fitted: TracedModel, pair: Values, model: Traced) -> None:
        self._fitted, self._pair, self._model = fitted, pair, model
        self.found = Elements()

    def altered(self, names: Collection[str]) -> Elements:
        """The elements of these sites that have another distribution, or have lost their mask."""
        if not names:
            return {}
        sites, fitted = self._model.sites, self._fitted
        data = fitted.at("observed", fitted.names("observed"), self._pair)
        given = {
            n: v for n, v in {**self._pair, **data}.items() if n in sites and fits(v, sites[n])
        }
        before = _terms(fitted.joint, names).at(self._pair, 2)
        after = _terms(self._model, names).at({n: np.nan_to_num(v) for n, v in given.items()}, 2)
        found = {}
        for name in names:
            old, new = (each["elementwise", name] for each in (before, after))
            other = ~np.isclose(old, new, 1e-6, 1e-9, equal_nan=True).all(axis=0)
            was_masked, is_masked = (each["masked", name].all(axis=0) for each in (before, after))
            found[name] = self._spread(name, other) | self._spread(name, was_masked & ~is_masked)
        return {name: elements for name, elements in found.items() if elements.any()}

    def add(self, name: str, elements: np.ndarray) -> bool:
        """Adds these elements and all that depend on them, unless an observation does."""
        fitted, found = self._fitted, {name: elements}
        while True:
            found = {n: self._with_later_steps(n, own) for n, own in found.items()}
            moved = self._moved(found)
            if any(moved[n].any() for n in fitted.names("observed", "factor")):
                return False
            more = {n: moved[n] | found.get(n, False) for n in fitted.names("latent")}
            if sum(map(np.sum, more.values())) == sum(map(np.sum, found.values())):
                self.found |= {n: own | self.found.get(n, False) for n, own in found.items()}
                return True
            found = {n: own for n, own in more.items() if own.any()}

    def add_masked(self, names: Collection[str]) -> None:
        """Adds the masked elements of these discrete sites, whose draws are uniform."""
        for name in names:
            masked = self._all_terms.at(self._pair, 2)["masked", name].all(axis=0)
            if masked.any():
                self.add(name, self._spread(name, masked))

    def _moved(self, elements: Elements) -> Elements:
        """The elements whose terms move as these get other values."""
        draws = {name: pair[[0, 0]] for name, pair in self._pair.items()}
        for name, own in elements.items():
            first, other = self._pair[name]
            if self._fitted.sites[name].discrete:
                other = np.where(other == first, first == 0, other)
            draws[name][1] = np.where(own, other, first)
        differ = {
            key: ~np.isclose(terms[0], terms[1], 0, 0, equal_nan=True)
            for key, terms in self._all_terms.at(draws, 2).items()
        }
        return {
            name: self._spread(name, moved)
            & self._spread(name, differ.get(("elementwise", name), moved))
            for (kind, name), moved in differ.items()
            if kind == "term"
        }

    @functools.cached_property
    def _all_terms(self) -> Outputs:
        return _terms(self._fitted.joint, self._fitted.names("latent", "observed", "factor"))

    def _with_later_steps(self, name: str, elements: np.ndarray) -> np.ndarray:
        site = self._fitted.sites[name]
        if not site.in_scan:
            return elements
        order = slice(None, None, -1 if site.in_reverse else 1)
        return np.logical_or.accumulate(elements[order])[order]

    def _spread(self, name: str, of_terms: Any) -> np.ndarray:
        """From the site's terms to its elements."""
        site = self._fitted.sites[name]
        shape = of_terms.shape if site.role == "factor" else site.shape
        padded = np.reshape(of_terms, of_terms.shape + (1,) * (len(shape) - of_terms.ndim))
        return np.broadcast_to(padded, shape)


def _terms(model: Traced, names: Collection[str]) -> Outputs:
    """Those of some sites, both as they count and before masks and `to_event`."""

    def look(statement: Statement) -> None:
        if statement.site in names:
            output_elementwise(statement)
            terms = unvalidated(statement.distribution).log_prob(statement.value)
            statement.output("masked", (terms == 0).astype(float))

    view, kinds = at_values(model, look), ("term", "elementwise", "masked")
    return Outputs(view, [key for key in view.positions if key[0] in kinds and key[1] in names])
