"""How new arguments differ from the fitted ones, and which sites grow with their rows.

The model is traced with the rows of its tables given twice. That doubles whatever is made for each
row, however its size is worked out, and leaves the groups and the columns as they were.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection, Hashable
from typing import Any

import numpy as np

from pullback.bayes.model.replay import mark_of
from pullback.bayes.model.traced_model import TracedModel
from pullback.bayes.model.tracing.containers import (
    Arguments,
    Place,
    arrays_in,
    is_table,
    replacing_parts,
)
from pullback.bayes.model.tracing.traced import Traced
from pullback.errors import InputError
from pullback.ir.lowering.source import is_users
from pullback.jaxprs.interpreter import nested


class Growth:
    """What becomes of the sites of `model` in `doubled`, which has twice the rows."""

    def __init__(self, model: Traced, doubled: Traced) -> None:
        self.model, self.doubled = model, doubled
        self._before, self._after = model.sites, doubled.sites
        (_, shapes), (self._places, after) = _statements(model), _statements(doubled)
        # Data of another length than the doubled tables hide that their distribution has grown.
        self._wider = {name for name in shapes if after.get(name, shapes[name]) != shapes[name]}
        self._shapes = after

    def is_partial(self, length: int) -> bool:
        """Whether some data have doubled while their distribution still has `length` rows."""
        return any(
            sizes == (length, 2 * length)
            for name, shape in self._shapes.items()
            if name in self._after
            for sizes in zip(shape[::-1], self._after[name].batch_shape[::-1], strict=False)
        )

    def axes(self, name: str) -> list[int]:
        shapes = self._before[name].shape, self._after.get(name, self._before[name]).shape
        return [axis for axis, (a, b) in enumerate(zip(*shapes, strict=False)) if a != b]

    def loop(self, name: str) -> set[str]:
        """The sites of its sample statement, if a Python loop now makes more of them."""
        own = {other for other, place in self._places.items() if place == self._places.get(name)}
        return own if own - self._before.keys() else set()

    def grows(self, name: str) -> bool:
        return name in self._before and bool(
            name in self._wider or self.axes(name) or self.loop(name)
        )


class Rows:
    """Sets the `fitted` arguments beside the new `arguments`, for which `trace` gave `model`.

    `changed` has the lengths of the tables with other values, and `resized` of those with another
    length. A table that has kept its length, and not its width, has its rows along a later axis.
    """

    def __init__(
        self,
        fitted: TracedModel,
        model: Traced,
        arguments: Arguments,
        trace: Callable[[Arguments], Traced],
    ) -> None:
        self._model, self._arguments, self._trace = model, arguments, trace
        old, new = (arrays_in(fitted.function, each) for each in (fitted.given, arguments))
        self._pairs = {place: (old[place], new[place]) for place in old if place in new}
        self.changed = {len(b) for a, b in self._pairs.values() if _differ(a, b)}
        self.resized = {len(b) for a, b in self._pairs.values() if len(a) != len(b)}
        unlike = (b for a, b in self._pairs.values() if a.shape != b.shape or _differ(a, b))
        self._later_axes = {size for array in unlike for size in array.shape[1:]}
        wider = [(a, b) for a, b in self._pairs.values() if _has_other_width(a, b)]
        self._across = {len(b) for _, b in wider}
        sizes = (each for a, b in wider for each in zip(a.shape, b.shape, strict=True))
        self._widths = {after for before, after in sizes if before != after}
        self._growth = functools.cache(self._doubled)

    def growths(self, lengths: Collection[int], sites: Collection[str]) -> list[Growth | None]:
        """For each length that gives some of `sites` their rows. None if the model won't double.

        Rows lie along the tables' first axes or, if those give the sites none, along later ones.
        """
        first = [self._growth(length, False) for length in sorted(set(lengths) - self._across)]
        first += [self._growth(width, True) for width in sorted(self._widths)]
        found = [each for each in first if each is None or any(map(each.grows, sites))]
        if any(found) or not lengths:
            return found
        later = (self._growth(length, True) for length in sorted(self._later_axes))
        return [each for each in later if each and any(map(each.grows, sites))] or found

    def lies_across(self, name: str) -> bool:
        """Whether a site follows the first axis of a changed table whose rows are a later one."""
        growths = (self._growth(length, False) for length in self._across & self.changed)
        return any(each and each.grows(name) for each in growths)

    def changed_steps(self, before: int, after: int) -> str | None:
        """An argument with a scan's steps that is not the fitted one where they overlap."""
        for place, (old, new) in self._pairs.items():
            sizes = zip(old.shape, new.shape, strict=False)
            grew = any(a == before or b - a == after - before != 0 for a, b in sizes)
            if grew and _differ(old, new):
                return f"the argument {place[0]}"
        return None

    def newly_missing(self) -> str | None:
        """An argument with a NaN, where the fitted one had none."""
        for place, (old, new) in self._pairs.items():
            if _has_nan(new) and not _has_nan(old):
                return str(place[0]) + "".join(f"[{key!r}]" for key in place[1:])
        return None

    def _doubled(self, length: int, any_axis: bool) -> Growth | None:
        """If tables alone cannot be doubled, an argument may state their length.

        Failing that, those that are as they were fitted may have this length by chance.
        """
        kept = [b for a, b in self._pairs.values() if a.shape == b.shape and not _differ(a, b)]

        def twice(_: Place, part: Any) -> Any:
            if not is_table(part) or length not in np.shape(part)[: None if any_axis else 1]:
                return None
            if isinstance(part, list | tuple):
                return 2 * part
            rows = np.tile(np.arange(length), 2)
            return part.take(rows, axis=np.shape(part).index(length))

        def if_changed(place: Place, part: Any) -> Any:
            is_kept = is_table(part) and any(np.array_equal(part, each) for each in kept)
            return None if is_kept else twice(place, part)

        def stated(part: Any) -> Any:
            return 2 * part if isinstance(part, int | np.integer) and part == length else part

        args, kwargs = tables = replacing_parts(self._arguments, twice)
        counts = tuple(map(stated, args)), {key: stated(value) for key, value in kwargs.items()}
        for arguments in (tables, counts, replacing_parts(self._arguments, if_changed)):
            with warnings.catch_warnings(action="ignore"), contextlib.suppress(InputError):
                if not (growth := Growth(self._model, self._trace(arguments))).is_partial(length):
                    return growth
        return None


def _statements(model: Traced) -> tuple[dict[str, Hashable], dict[str, tuple[int, ...]]]:
    """Each site's place in the user's code, with the calls that led there, and its batch shape."""
    places: dict[str, Hashable] = {}
    shapes = {}
    for eqn in nested(model.jaxpr.jaxpr.eqns):
        if mark := mark_of(eqn):
            stack, shapes[mark.site] = eqn.source_info.traceback, tuple(mark.template.batch_shape)
            places[mark.site] = tuple(
                (code, stack.code_addr2location(code, offset))
                for code, offset in zip(*stack.raw_frames(), strict=True)
                if is_users(code.co_filename)
            )
    return places, shapes


def _has_other_width(old: np.ndarray, new: np.ndarray) -> bool:
    return old.ndim == new.ndim and len(old) == len(new) and old.shape != new.shape


def _has_nan(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and bool(np.isnan(array).any())


def _differ(old: np.ndarray, new: np.ndarray) -> bool:
    """Where they overlap. A trip through float32 changes nothing."""
    if old.ndim != new.ndim:
        return True
    overlap = tuple(map(slice, np.minimum(old.shape, new.shape)))
    old, new = old[overlap], new[overlap]
    if old.dtype.kind in "fiub" and new.dtype.kind in "fiub":
        narrow = np.float32 in (old.dtype, new.dtype)
        return not np.allclose(old, new, 1e-6 if narrow else 1e-12, 0, equal_nan=True)
    return not np.array_equal(old.astype(str), new.astype(str))
