"""Which sites of a model grow with a length of its arguments, and how their elements are read.

The model is traced with every table of that length given twice. That doubles whatever is made for
each row, however its size is worked out, and leaves the groups and the columns as they were.
"""

import functools
from collections.abc import Hashable

import numpy as np

from pullback.bayes.model.replay import mark_of
from pullback.bayes.model.tracing.sites import with_role
from pullback.bayes.model.tracing.traced import Traced
from pullback.bayes.predictive.terms import Elements, Terms
from pullback.errors import InputError
from pullback.ir.lowering.source import is_users
from pullback.jaxprs.interpreter import nested


class Growth:
    """What becomes of the sites of `model`, whose `terms` these are, in `doubled`.

    `data` names the observed sites and factors that grow. If doubling has `failed`, `doubled` is
    the model itself, and nothing grows.
    """

    def __init__(self, model: Traced, terms: Terms, doubled: Traced) -> None:
        self._before, self._terms, self._doubled = model.sites, terms, doubled
        self._after, self.failed = doubled.sites, doubled is model
        (_, self._old_batches), (self._places, self._batches) = map(_statements, (model, doubled))
        self._all_data = with_role(model.sites, "observed", "factor")
        self.data = [name for name in self._all_data if self.grows(name)]
        self.is_tied = functools.cache(self._is_tied)
        self.is_indexed = functools.cache(self._is_indexed)

    def grows(self, name: str) -> bool:
        """Data of another length than the doubled tables hide that their distribution has grown."""
        is_wider = name in self._batches and self._batches[name] != self._old_batches.get(name)
        return bool(is_wider or self._axes(name) or self.loop(name))

    def loop(self, name: str) -> list[str]:
        """The sites of its sample statement, if a Python loop now makes more of them."""
        own = [other for other, place in self._places.items() if place == self._places.get(name)]
        return own if set(own) - self._before.keys() else []

    def adds_observations(self) -> bool:
        """Whether the data get more terms, and not only longer events."""
        return any(
            self.loop(name) or self._before[name].batch_shape != self._after[name].batch_shape
            for name in self.data
        )

    def is_partial(self, length: int) -> bool:
        """Whether some data of this `length` have doubled, and their distribution has not."""
        return any(
            data == 2 * length and own not in (1, data)
            for name, shape in self._batches.items()
            for own, data in zip(shape[::-1], self._after[name].batch_shape[::-1], strict=False)
        )

    def is_shared(self, name: str, length: int) -> bool:
        """Whether a latent site is made for blocks of the `length` rows, as for weeks of days."""
        own = [each for each in self.loop(name) if each in self._before] or [name]
        whole = {each: np.ones(self._before[each].shape, bool) for each in own}
        if (count := self._rows(name, whole)) >= length:
            return False
        reached = self._terms.reached(whole)
        read = {n: self._terms.spread(n, reached[n]) for n in self.data if n in reached}
        return any(self._rows(each, read) > count for each in read)

    def _rows(self, name: str, elements: Elements) -> int:
        """In how many of a growing site's rows, or passes of its loop, these `elements` lie."""
        if loop := self.loop(name):
            return len(elements.keys() & loop)
        positions = np.nonzero(np.atleast_1d(elements[name]))
        return max((len(np.unique(positions[axis])) for axis in self._axes(name)), default=0)

    def _axes(self, name: str) -> list[int]:
        shapes = self._before[name].shape, self._after.get(name, self._before[name]).shape
        return [axis for axis, (a, b) in enumerate(zip(*shapes, strict=False)) if a != b]

    def _is_tied(self, name: str) -> bool:
        """Whether a term reads what a latent site has for two rows, as in a random walk."""
        if loop := [each for each in self.loop(name) if each in self._before]:
            if name != loop[0]:
                return self.is_tied(loop[0])
            return self._terms.ties(
                {n: np.full(self._before[n].shape, k) for k, n in enumerate(loop)}
            )
        rows = np.indices(self._before[name].shape)
        return any(self._terms.ties({name: rows[axis]}) for axis in self._axes(name)[:1])

    def _is_indexed(self, name: str) -> bool | None:
        """Whether the data read a latent site through an index that the arguments hold.

        With every row twice, such an index names the same elements twice, and none that was added.
        It is None if only some of the data do, or if the doubled model cannot be lowered.
        """
        if loop := self.loop(name):
            if name != loop[0]:
                return self.is_indexed(loop[0])
            added = {n: np.ones(self._after[n].shape, bool) for n in loop if n not in self._before}
        else:
            added = {name: np.ones(self._after[name].shape, bool)}
            added[name][tuple(map(slice, self._before[name].shape))] = False
        readers = self._terms.after(name).intersection(self._all_data)
        try:
            reached = self._doubled_terms.reached(added, within=False) if readers else {}
        except InputError:
            return None
        by_index = {
            each for each in readers if reached.keys().isdisjoint(self.loop(each) or [each])
        }
        if (growing := readers.intersection(self.data)) and growing <= by_index:
            return True
        return None if by_index else False

    @functools.cached_property
    def _doubled_terms(self) -> Terms:
        return Terms(self._doubled, with_role(self._after, "latent", "observed", "factor"))


def _statements(model: Traced) -> tuple[dict[str, Hashable], dict[str, tuple[int, ...]]]:
    """Each site's place in the user's code, with the calls that led there, and its batch shape."""
    places: dict[str, Hashable] = {}
    shapes = {}
    for eqn in nested(model.jaxpr.jaxpr.eqns):
        if (mark := mark_of(eqn)) and mark.site in model.sites:
            stack, shapes[mark.site] = eqn.source_info.traceback, tuple(mark.template.batch_shape)
            places[mark.site] = tuple(
                (code, stack.code_addr2location(code, offset))
                for code, offset in zip(*stack.raw_frames(), strict=True)
                if is_users(code.co_filename)
            )
    return places, shapes
