"""The terms of a model's sites, element by element: their values, and which elements they read.

What a term reads is taken from the lowered graph. It may be too much, and is never too little.
"""

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from pullback.bayes.model.discrete.dependence import Dependence
from pullback.bayes.model.discrete.variables import NONE
from pullback.bayes.model.outputs import Outputs, Values
from pullback.bayes.model.replay import Statement, at_values, inputs_read
from pullback.bayes.model.tracing.arguments import WRAPPERS, unwrapped
from pullback.bayes.model.tracing.sites import with_role
from pullback.bayes.model.tracing.terms import unvalidated
from pullback.bayes.model.tracing.traced import Lowered, Traced
from pullback.ir.build import Builder
from pullback.ir.lowering.values import Tensor
from pullback.ir.passes import Passes

Elements = dict[str, np.ndarray]
"""By latent site, booleans of its shape."""

_ROUNDING = 1e-5  # of a term, when its data have been through float32


class Terms:
    """Those of the sites in `names`, before `to_event` has added them up."""

    def __init__(self, model: Traced, names: Collection[str]) -> None:
        self._model, self._sites, self._latent = (
            model,
            model.sites,
            with_role(model.sites, "latent"),
        )
        self._view = at_values(model, lambda s: _output_terms(s) if s.site in names else None)
        # Factors, and data that the model passes to NumPy, leave no statement.
        kinds = {n: "counted" if ("counted", n) in self._view.positions else "term" for n in names}
        self._keys = {n: (kind, n) for n, kind in kinds.items()}
        reads = inputs_read(self._view)
        self.parents = {name: reads[key] - {name} for name, key in self._keys.items()}
        self.after = functools.cache(self._after)

    def at(self, names: Collection[str], draws: Values) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """For each site, its terms without any mask at two draws, and which of them are masked."""
        keys = [k for k in self._view.positions if k[0] in ("bare", "masked") and k[1] in names]
        keys += [self._keys[name] for name in names if self._keys[name][0] == "term"]
        found = Outputs(self._view, keys).at(draws, 2) if keys else {}
        terms = {name: values for (kind, name), values in found.items() if kind != "masked"}
        return {
            name: (own, np.asarray(found.get(("masked", name), np.zeros(own.shape)).all(axis=0)))
            for name, own in terms.items()
        }

    def altered_in(
        self, other: Traced, names: Collection[str], draws: Values
    ) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The terms that differ or have lost their mask in another trace, and the masks here.

        A site of another size is compared by position, with its last elements repeated if need be.
        """
        if not names or other is self._model:
            return {}
        shapes = {name: (2, *site.shape) for name, site in other.sites.items()}
        given = {
            name: resized(np.nan_to_num(values), shapes[name], "edge")
            for name, values in draws.items()
            if values.size and values.ndim == len(shapes.get(name, ()))
        }
        before, after = self.at(names, draws), Terms(other, names).at(names, given)
        found = {}
        for name in names:
            (old, was_masked), (new, is_masked) = before[name], after[name]
            altered = np.ones(old.shape[1:], bool)
            if old.ndim == new.ndim:
                is_close = np.isclose(resized(new, old.shape), old, _ROUNDING, _ROUNDING)
                altered = ~(is_close | np.isnan(old)).all(axis=0)
                altered |= was_masked & ~resized(is_masked, altered.shape)
                altered &= resized(np.ones(new.shape[1:], bool), altered.shape)
            if altered.any():
                found[name] = altered, was_masked
        return found

    def _after(self, name: str) -> set[str]:
        """The site, and those that may depend on it, directly or through latent sites."""
        found, count = {name}, 0
        while count != (count := len(found)):
            found.update(other for other, own in self.parents.items() if own & found)
        return found

    def reached(self, start: Elements, within: bool = True) -> Elements:
        """These elements, the latent ones that depend on them, and the data's terms that do.

        Unless `within`, the elements of a starting site do not reach each other.
        """
        found = dict(start)
        while True:
            labels = {n: np.where(own, 0, NONE) for n, own in found.items() if n in self._latent}
            before = sum(own.sum() for n, own in found.items() if n in labels)
            for name, counts in self._labels_read(labels).items():
                if counts.any() and (within or name not in start):
                    found[name] = self._with_later_steps(name, counts > 0) | found.get(name, False)
            if before == sum(own.sum() for n, own in found.items() if n in self._latent):
                return found

    def ties(self, labels: Mapping[str, np.ndarray]) -> bool:
        """Whether some term reads elements of two labels. They are numbers from 0, by site."""
        return any((counts > 1).any() for counts in self._labels_read(labels).values())

    def spread(self, name: str, of_terms: np.ndarray) -> np.ndarray:
        """From a latent site's terms to its elements, of which each event has several."""
        shape = self._sites[name].shape
        return np.repeat(of_terms.ravel(), math.prod(shape) // max(of_terms.size, 1)).reshape(shape)

    def is_within_event(self, name: str, axis: int) -> bool:
        """Whether the elements along an axis of a latent site have one joint distribution."""
        terms = math.prod(self._view.aval(self._keys[name]).shape)
        return math.prod(self._sites[name].shape[: axis + 1]) > terms

    def _with_later_steps(self, name: str, of_terms: np.ndarray) -> np.ndarray:
        """A latent scan is drawn from some step on, which also saves a pass for each step."""
        if name not in self._latent:
            return of_terms
        site, elements = self._sites[name], self.spread(name, of_terms)
        order = slice(None, None, -1 if site.in_reverse else 1)
        return np.logical_or.accumulate(elements[order])[order] if site.in_scan else elements

    @functools.cached_property
    def _lowered(self) -> Lowered:
        """Loops stay as they were written, since `Dependence` can follow those."""
        builder = Builder(Passes(in_place=False, scaled_products=False))
        return self._view.lower(builder, list(self._keys.values()))

    def _labels_read(self, labels: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """For each term of the sites that may read some, whether it reads 0, 1 or more labels."""
        filled = (name for name, shape in self._view.shapes.items() if math.prod(shape))
        inputs = zip(filled, self._lowered.params, strict=True)
        given = {node: labels[name].reshape(-1, 1) for name, node in inputs if name in labels}
        count = 1 + max(own.max(initial=0) for own in labels.values())
        readers = (n for n, own in self.parents.items() if n in labels or own & labels.keys())
        outputs = {name: self._lowered.outputs[self._keys[name]] for name in readers}
        nodes = {name: each.node for name, each in outputs.items() if isinstance(each, Tensor)}
        scopes = Dependence(self._view.size, np.zeros(count), np.ones(count))(nodes.values(), given)
        found = {}
        for name in outputs:
            if name not in nodes:  # the IR cannot compute it, so it may read anything
                found[name] = np.full(self._view.aval(self._keys[name]).shape, 2).ravel()
            elif (own := scopes.get(nodes[name])) is not None:
                found[name] = (own != NONE).sum(axis=1) + (own >= count).any(axis=1)
        return found


def resized(array: np.ndarray, shape: tuple[int, ...], mode: Any = "constant") -> np.ndarray:
    """Cut to this shape, or padded at the ends of its axes with zeros or as `np.pad` is told."""
    if array.shape == shape:
        return array
    cut = array[tuple(map(slice, shape))]
    return np.pad(cut, [(0, size - own) for size, own in zip(shape, cut.shape, strict=True)], mode)


def _output_terms(statement: Statement) -> None:
    """They are `bare` before the masks, and `counted` after them."""
    try:
        shape, value = statement.shape, statement.value
    except ValueError:  # a doubled model may have data that were not doubled
        shape = tuple(statement.distribution.shape())
        value = jnp.resize(statement.value, shape)
    own, wrapper = unvalidated(unwrapped(statement.distribution)), statement.distribution
    shape = shape[: len(shape) - own.event_dim]
    bare, masked = jnp.broadcast_to(own.log_prob(value), shape), jnp.zeros(shape, bool)
    while isinstance(wrapper, WRAPPERS):
        if isinstance(wrapper, dist.MaskedDistribution):
            event = (1,) * (wrapper.event_dim - own.event_dim)
            masked |= jnp.logical_not(wrapper._mask).reshape(jnp.shape(wrapper._mask) + event)
        wrapper = wrapper.base_dist
    statement.output("bare", bare)
    statement.output("masked", masked.astype(float))
    statement.output("counted", jnp.where(masked, 0.0, bare))
