"""How new arguments differ from the fitted ones, and along which axes their rows lie."""

import contextlib
import functools
import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pullback.bayes.model.outputs import Values
from pullback.bayes.model.traced_model import TracedModel
from pullback.bayes.model.tracing.containers import Arguments, Place, is_pandas, parts_of, rebuilt
from pullback.bayes.model.tracing.sites import with_role
from pullback.bayes.model.tracing.traced import Traced
from pullback.bayes.predictive.growth import Growth
from pullback.bayes.predictive.terms import Terms
from pullback.errors import InputError

Joined = Callable[[int, int], Traced]
"""Traces the model on one set of rows followed by another: 0 for the fitted, 1 for the new."""


@dataclass(frozen=True)
class Change:
    """An axis of an `argument` that has changed, with its fitted `length` and what grows with it.

    The argument `differs` if it does not begin as the fitted one did. The axis `is_rows` if it runs
    over the observations. The growths `across` it are those of other axes that may do so as well.
    """

    argument: str
    length: int
    growth: Growth
    differs: bool
    is_resized: bool
    is_rows: bool
    across: tuple[Growth, ...] = ()


class Rows:
    """Sets the `fitted` model, with its `terms`, beside new `arguments`. `trace` traces any."""

    def __init__(
        self,
        fitted: TracedModel,
        terms: Terms,
        arguments: Arguments,
        trace: Callable[[Arguments], Traced],
    ) -> None:
        self._fitted, self._terms, self._trace = fitted, terms, trace
        self._given = _bound(fitted.function, fitted.given)
        self._new = _bound(fitted.function, arguments)
        self._passed = self._new.signature.bind(*arguments[0], **arguments[1]).arguments
        old, new = _arrays(self._given), _arrays(self._new)
        self._pairs = {place: (old[place], new[place]) for place in old if place in new}
        # In another kind of container, a table is the fitted one only if it has the same values.
        moved = [v for at, v in new.items() if at not in old and v.ndim and self._was_given(at)]
        lost = {place: v for place, v in old.items() if place not in new and v.ndim}
        if not all(any(_is_same(each, v) for v in lost.values()) for each in moved):
            others = (at for at, v in lost.items() if not any(_is_same(v, m) for m in moved))
            self._pairs |= {place: (old[place], np.zeros(())) for place in others}
        self._changed = {at: pair for at, pair in self._pairs.items() if not _is_same(*pair)}
        self._growth = functools.cache(self._doubled)
        self.growth_of_changed = functools.cache(self._with_changed_doubled)

    def changes(self, with_counts: bool) -> list[Change]:
        """Those of the tables and, `with_counts`, of whole numbers that may state a length."""
        found: list[Change] = []
        for place, (old, new) in self._changed.items():
            if old.ndim:
                found += self._of_table(_named(place), old, new)
            elif with_counts and old > 0:
                growth = self._growth(int(old))
                found.append(
                    Change(_named(place), int(old), growth, False, True, bool(growth.data))
                )
        return found

    def newly_missing(self, data: Collection[np.ndarray]) -> str | None:
        """An argument with a NaN, where the fitted one had none and was no site's `data`."""
        for place, (old, new) in self._changed.items():
            is_data = (_is_same(old.ravel(), each.ravel()) for each in data)
            if _has_nan(new) and not _has_nan(old) and not any(is_data):
                return _named(place)
        return None

    def check_axes(self, model: Traced) -> None:
        """Refuses a column in place of a vector, or the reverse, if it pairs every two rows."""
        for place, (old, new) in self._changed.items():
            for name in self._fitted.names("observed") if old.ndim != new.ndim else ():
                before = self._fitted.sites[name]
                shape = model.sites.get(name, before).shape
                has_pairs = new.size > 1 and shape.count(new.size) > 1
                if has_pairs and _long_axes(shape) > _long_axes(before.shape):
                    raise InputError(
                        f"The argument {_named(place)} has shape {new.shape}, and the fitted one "
                        f"had {old.shape}. Site {name!r} then has shape {shape}, with an element "
                        "for every pair of rows. Give the argument the fitted one's axes. If a "
                        "grid is meant, broadcast the arguments to it."
                    )

    def check_settings(self, draws: Values) -> None:
        """Refuses to leave out a setting whose default gives the data another distribution."""
        given = self._given.arguments
        for name, default in self._new.arguments.items():
            is_setting = np.isscalar(given[name]) or callable(given[name]) or given[name] is None
            if name in self._passed or not is_setting or given[name] is default:
                continue
            reset = inspect.BoundArguments(self._given.signature, given | {name: default})
            try:
                with warnings.catch_warnings(action="ignore"):
                    other = self._trace((reset.args, reset.kwargs))
            except InputError:  # the default does not suit the fitted data, as a length may not
                continue
            observed = set(self._fitted.names("observed")) & set(with_role(other.sites, "observed"))
            for site in self._terms.altered_in(other, sorted(observed), draws):
                raise InputError(
                    f"The model was fitted with {name}={given[name]!r}, and its default, "
                    f"{default!r}, gives site {site!r} another distribution. Pass {name} again, "
                    "with the value that you mean."
                )

    def joinings(self) -> Iterator[tuple[Joined, tuple[int, int]]]:
        """For each axis of rows that has changed, with its fitted and its new length."""
        found: dict[tuple[int, int], None] = {}
        for old, new in self._changed.values():
            axes = zip(old.shape, new.shape, strict=False)
            found |= dict.fromkeys([(a, b) for a, b in axes if b and self._growth(a).data][:1])
        return ((functools.partial(self._joined, lengths), lengths) for lengths in found)

    def _joined(self, lengths: tuple[int, int], first: int, second: int) -> Traced:
        """Whatever has no such rows is as in the new arguments."""
        fitted = _parts(self._given)

        def join(place: Place, new: Any) -> Any:
            old: Any = fitted.get(place)
            if _is_frame(old) and _is_frame(new):
                old = old[[column for column in new if column in old]]
                new = new[old.columns]
            axes = list(zip(np.shape(old), np.shape(new), strict=False))
            is_alike = np.ndim(old) == np.ndim(new) and all(
                a == b or (a, b) == lengths for a, b in axes
            )
            if is_alike and lengths in axes:
                return _concatenated((old, new)[first], (old, new)[second], axes.index(lengths))
            states_length = is_alike and not axes and (old, new) == lengths
            return lengths[first] + lengths[second] if states_length else new

        return self._trace(_replaced(self._new, join))

    @functools.cached_property
    def relabelled(self) -> dict[str, str]:
        """The sites with an element for each label of a column that has new ones, and its name."""
        found: dict[str, str] = {}
        for place, (old, new) in self._changed.items():
            if old.ndim == new.ndim == 1 and (relabel := _relabelling(place, old, new)):
                sites = self._traced(relabel).sites
                grown = (
                    n for n, s in self._fitted.sites.items() if sites.get(n, s).shape != s.shape
                )
                found |= dict.fromkeys(grown, _named(place))
        return found

    def _was_given(self, place: Place) -> bool:
        return self._given.arguments[str(place[0])] is not None

    def _of_table(self, argument: str, old: np.ndarray, new: np.ndarray) -> Iterator[Change]:
        """The rows are the first axis that runs over observations, and any other may be."""
        resized = {a for a, b in zip(old.shape, new.shape, strict=False) if a != b}
        differs = _differ(old, new)
        rows = next((n for n in old.shape if self._growth(n).data), len(old))

        def change(length: int, is_rows: bool, *across: Growth) -> Change:
            growth = self._growth(length)
            is_rows &= bool(growth.data)
            return Change(argument, length, growth, differs, length in resized, is_rows, across)

        if rows in resized:
            yield change(rows, True)
        elif differs:
            others = {n: self._growth(n) for n in old.shape if n != rows}
            across = (
                g for n, g in others.items() if g.adds_observations() or (g.data and n in resized)
            )
            yield change(rows, True, *across)
        yield from (change(length, rows not in resized) for length in sorted(resized - {rows}))

    def _doubled(self, length: int) -> Growth:
        """If the tables alone give no more data, an argument may state their length.

        Failing that, those that have not changed may have this length by chance.
        """
        attempts = [
            lambda: self._attempt(length, lambda place, part: np.ndim(part) > 0),
            lambda: self._attempt(length, lambda place, part: True),
            lambda: self.growth_of_changed(length),
        ]
        tried = []
        for attempt in attempts:
            tried.append(attempt())
            if tried[-1].data:
                return tried[-1]
        latent = self._fitted.names("latent")
        return next((each for each in tried[::-1] if any(map(each.grows, latent))), tried[0])

    def _with_changed_doubled(self, length: int) -> Growth:
        return self._attempt(length, lambda at, _: any(c[: len(at)] == at for c in self._changed))

    def _attempt(self, length: int, is_chosen: Callable[[Place, Any], bool]) -> Growth:
        def twice(place: Place, part: Any) -> Any:
            return _twice(part, length) if is_chosen(place, part) else part

        model = self._fitted.joint
        growth = Growth(model, self._terms, self._traced(twice))
        return Growth(model, self._terms, model) if growth.is_partial(length) else growth

    def _traced(self, replace: Callable[[Place, Any], Any]) -> Traced:
        """With parts of the fitted arguments replaced. The fitted trace, if the model objects."""
        arguments = _replaced(self._given, replace)
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(InputError):
            return self._trace(arguments)
        return self._fitted.joint


def in_fitted_order(fitted: TracedModel, arguments: Arguments) -> Arguments:
    """With data frames' columns in the fitted order, since a model may read them by position."""
    frames = {
        at: v for at, v in _parts(_bound(fitted.function, fitted.given)).items() if _is_frame(v)
    }

    def ordered(place: Place, new: Any) -> Any:
        if not (place in frames and _is_frame(new) and new.columns.is_unique):
            return new
        known = iter(frames[place].columns.intersection(new.columns, sort=False))
        return new[[next(known) if column in frames[place] else column for column in new]]

    try:
        return _replaced(_bound(fitted.function, arguments), ordered) if frames else arguments
    except TypeError:  # they do not suit the function, which the trace explains
        return arguments


def _bound(function: Callable[..., Any], arguments: Arguments) -> inspect.BoundArguments:
    bound = inspect.signature(function).bind(*arguments[0], **arguments[1])
    bound.apply_defaults()
    return bound


def _replaced(bound: inspect.BoundArguments, replace: Callable[[Place, Any], Any]) -> Arguments:
    """With each table and whole number replaced, at every place where it stands."""
    done: dict[int, tuple[Any, Any]] = {}  # it holds each part, so that no id is used again

    def visit(place: Place, part: Any) -> Any:
        if _is_table(part) or (isinstance(part, int | np.integer) and not isinstance(part, bool)):
            return replace(place, part)
        if id(part) not in done:
            done[id(part)] = part, part  # for a part that holds itself
            old = parts_of(part)
            new = {key: visit((*place, key), value) for key, value in old.items()}
            if any(new[key] is not old[key] for key in old):
                done[id(part)] = part, rebuilt(part, new)
        return done[id(part)][1]

    bound = inspect.BoundArguments(bound.signature, visit((), bound.arguments))
    return bound.args, bound.kwargs


def _parts(bound: inspect.BoundArguments) -> dict[Place, Any]:
    """The tables and the whole numbers, by places that start with a parameter's name."""
    found: dict[Place, Any] = {}
    _replaced(bound, found.setdefault)
    return found


def _arrays(bound: inspect.BoundArguments) -> dict[Place, np.ndarray]:
    """The same, with a data frame's columns apart."""
    found: dict[Place, np.ndarray] = {}
    for place, part in _parts(bound).items():
        if _is_frame(part):
            found.update({(*place, column): np.asarray(v) for column, v in part.items()})
        else:
            found[place] = np.asarray(part)
    return found


def _is_frame(part: Any) -> bool:
    return is_pandas(part) and np.ndim(part) == 2


def _is_table(part: Any) -> bool:
    """Whether it is an array, a column, a data frame, or a list of numbers, labels or rows."""
    if isinstance(part, jax.Array):
        return part.ndim > 0 and not jax.dtypes.issubdtype(part.dtype, jax.dtypes.prng_key)
    if isinstance(part, tuple):
        return bool(part) and not hasattr(part, "_fields") and all(map(np.isscalar, part))
    if isinstance(part, list | range) and part:
        if all(isinstance(each, dict) and all(map(np.isscalar, each.values())) for each in part):
            return True
        with contextlib.suppress(ValueError, TypeError):  # its items have unlike shapes
            return np.asarray(part).dtype != object
    return (isinstance(part, np.ndarray) or is_pandas(part)) and np.ndim(part) > 0


def _twice(part: Any, length: int) -> Any:
    """A table with its first axis of this `length` repeated, or twice a number that states it."""
    if not (shape := np.shape(part)):
        return 2 * part if part == length else part
    if length not in shape[: 1 if is_pandas(part) else None]:
        return part
    if isinstance(part, list | tuple | range):
        if len(part) == length:
            return 2 * (list(part) if isinstance(part, range) else part)
        return [_twice(each, length) for each in part]
    return part.take(np.tile(np.arange(length), 2), axis=shape.index(length))


def _concatenated(one: Any, other: Any, axis: int) -> Any:
    """In their own kind of container, if they have the same."""
    if all(isinstance(each, list | tuple | range) for each in (one, other)) and not axis:
        return [*one, *other]
    if all(isinstance(each, jax.Array) for each in (one, other)):
        return jnp.concatenate([one, other], axis)
    if not (is_pandas(one) and is_pandas(other)):
        return np.concatenate([one, other], axis)
    import pandas as pd

    both = [each if _is_frame(each) else pd.Series(each) for each in (one, other)]
    whole: Any = pd.concat(both, axis=1) if axis else pd.concat(both)
    return whole if isinstance(other, pd.Series | pd.DataFrame) else whole.array


def _long_axes(shape: tuple[int, ...]) -> int:
    return sum(size > 1 for size in shape)


def _relabelling(place: Place, old: np.ndarray, new: np.ndarray) -> Callable[..., Any] | None:
    """If the `new` rows have other labels, what changes the number of labels in the `old` ones."""
    is_number = old.dtype.kind == "f" and (old % 1).any()
    if is_number or not len(old) or not isinstance(old[0], Hashable):
        return None
    counts = Counter(old.tolist())
    if (label := next((each for each in new.tolist() if each not in counts), None)) is None:
        return None
    labels, (commonest, count) = old.tolist(), counts.most_common(1)[0]
    labels[labels.index(commonest)] = label if count > 1 else labels[-1]

    def relabel(at: Place, part: Any) -> Any:
        if at == place[:-1] and is_pandas(part):
            part = part.copy()
            part[place[-1]] = labels
        elif at == place:
            return type(part)(labels) if is_pandas(part) or type(part) is list else np.array(labels)
        return part

    return relabel


def _named(place: Place) -> str:
    return str(place[0]) + "".join(f"[{key!r}]" for key in place[1:])


def _has_nan(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and bool(np.isnan(array).any())


def _is_same(old: np.ndarray, new: np.ndarray) -> bool:
    return old.shape == new.shape and not _differ(old, new)


def _differ(old: np.ndarray, new: np.ndarray) -> bool:
    """Where they overlap. A trip through float32 changes nothing."""
    if old.ndim != new.ndim:
        return True
    overlap: Any = (*map(slice, np.minimum(old.shape, new.shape)), ...)
    old, new = old[overlap], new[overlap]
    if old.dtype.kind in "fiub" and new.dtype.kind in "fiub":
        narrow = np.float32 in (old.dtype, new.dtype)
        return not np.allclose(old, new, 1e-6 if narrow else 1e-12, 0, equal_nan=True)
    return not np.array_equal(old.astype(str), new.astype(str))
