"""Which fitted draws still apply when a model is given new arguments.

A latent site is *local* if its size follows the number of rows. The draws of one belong to the
fitted rows, so new rows get new ones, however many they are.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pullback.bayes.model.outputs import Outputs, Values
from pullback.bayes.model.replay import Statement, at_values
from pullback.bayes.model.traced_model import TracedModel
from pullback.bayes.model.tracing.arguments import unwrapped
from pullback.bayes.model.tracing.containers import Place, is_pandas, replacing_parts
from pullback.bayes.model.tracing.sites import (
    SiteInfo,
)
from pullback.bayes.model.tracing.terms import unvalidated
from pullback.bayes.model.tracing.traced import Traced
from pullback.errors import InputError

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Locality:
    """Sets the `fitted` model beside `model`, which is what `trace` gave for the new `arguments`.

    `pair` has two draws of each fitted latent site.
    """

    def __init__(
        self,
        fitted: TracedModel,
        pair: Values,
        model: Traced,
        arguments: Arguments,
        trace: Callable[[Arguments], Traced],
    ) -> None:
        self._fitted, self._pair, self._model = fitted, pair, model
        self._arguments, self._trace = arguments, trace
        self._longer: dict[int, dict[str, SiteInfo] | None] = {}

    def kept(self, name: str, draws: np.ndarray) -> np.ndarray | None:
        """What applies of a site's draws: all, the first steps of a scan, or nothing."""
        old, new = self._fitted.sites[name], self._model.sites[name]
        if len(old.shape) != len(new.shape):
            if old.discrete:
                return None
            raise _other_size(name, old, new)
        resized = [axis for axis, size in enumerate(old.shape) if size != new.shape[axis]]
        axes = resized or [axis for axis in range(len(old.shape)) if self._has_new_rows(name, axis)]
        if not axes:
            return draws
        if old.in_scan and axes == [0]:
            changed = self._changed_steps(old.shape[0], new.shape[0])
            if resized and not changed and not old.in_reverse:
                return draws[:, : new.shape[0]]
            if self._is_tied(name, 0):
                cause = f"{changed} does not begin with the fitted values"
                warnings.warn(
                    f"Site {name!r} is drawn as a new series, and not from its fitted steps, since "
                    f"{cause if changed else 'its scan runs backwards'}.",
                    stacklevel=5,
                )
            return None
        if old.discrete or not any(self._is_tied(name, axis) for axis in axes):
            return None
        if resized:
            raise _other_size(name, old, new)
        self._check_distribution(name)
        warnings.warn(
            f"Site {name!r} keeps its draws for the fitted rows, since its elements are not one "
            "for each row. That is right if these are the same places or times as the fitted ones.",
            stacklevel=5,
        )
        return draws

    def _has_new_rows(self, name: str, axis: int) -> bool:
        """Whether an axis that has kept its size runs over rows, and those have other data now."""
        size, sites = self._fitted.sites[name].shape[axis], self._fitted.sites
        if not any(
            size in sites[other].shape for other in self._fitted.names("observed", "factor")
        ):
            return False
        pairs = self._pairs.values()
        if not any(len(old) == len(new) == size and _differ(old, new) for old, new in pairs):
            return False
        if size not in self._longer:
            self._longer[size] = self._with_one_more_row(size)
        longer = self._longer[size]
        return longer is None or (name in longer and longer[name].shape[axis] != size)

    def _with_one_more_row(self, size: int) -> dict[str, SiteInfo] | None:
        """The sites if the first row were repeated, or None if the model will not have that."""

        def repeated(_: Place, part: Any) -> Any:
            if not _is_table(part) or len(part) != size:
                return None
            rows = [*range(size), 0]
            if isinstance(part, list | tuple):
                return [part[row] for row in rows]
            return part.iloc[rows] if is_pandas(part) else part[np.array(rows)]

        try:
            with warnings.catch_warnings(action="ignore"):
                return dict(self._trace(replacing_parts(self._arguments, repeated)).sites)
        except InputError:
            return None

    def _changed_steps(self, before: int, after: int) -> str | None:
        """An argument that grew as a scan did, and is not the fitted one where they overlap."""
        for place, (old, new) in self._pairs.items():
            sizes = zip(old.shape, new.shape, strict=False)
            grew = any(b - a == after - before and (a != b or a == before) for a, b in sizes)
            if grew and _differ(old, new):
                return f"the argument {place[0]}"
        return None

    @functools.cached_property
    def _pairs(self) -> dict[Place, tuple[np.ndarray, np.ndarray]]:
        """Each array that is among both the fitted arguments and the new."""
        old, new = (
            _arrays(self._fitted.function, a) for a in (self._fitted.given, self._arguments)
        )
        return {place: (old[place], new[place]) for place in old if place in new}

    def _is_tied(self, name: str, axis: int) -> bool:
        """Whether an element along this axis bears on other rows than its own, as it was fitted.

        Every other element gets the value of another draw, and then no other row's term may move.
        """
        draws = {site: pair[[0, 0]] for site, pair in self._pair.items()}
        odd = (slice(None),) * axis + (slice(1, None, 2),)
        draws[name][1][odd] = self._pair[name][1][odd]
        rows = np.arange(self._fitted.sites[name].shape[axis]) % 2 == 1
        for before, after in self._fitted_terms.at(draws, 2).values():
            moved = np.asarray(~np.isclose(before, after, 0, 0, equal_nan=True))
            if moved.any() and not axes_where_only(moved, rows):
                return True
        return False

    @functools.cached_property
    def _fitted_terms(self) -> Outputs:
        view = at_values(self._fitted.joint, _output_elementwise)
        factors = [("term", name) for name in self._fitted.names("factor")]
        return Outputs(view, [*(k for k in view.positions if k[0] == "elementwise"), *factors])

    def _check_distribution(self, name: str) -> None:
        sites, key = self._model.sites, ("elementwise", name)
        draws = {n: v for n, v in self._pair.items() if n in sites and fits(v, sites[n])}
        now = Outputs(at_values(self._model, _output_elementwise), [key]).at(draws, 2)[key]
        if not np.allclose(now, self._fitted_terms.at(self._pair, 2)[key], 1e-9):
            raise InputError(
                f"With these arguments site {name!r} has another distribution, so its draws do not "
                "apply, and its elements depend on each other, so they cannot be drawn row by row. "
                "Give the new rows a site of their own, with its distribution given this one."
            )


def axes_where_only(moved: np.ndarray, expected: np.ndarray) -> list[int]:
    """The axes along which something moved, and nothing but what was `expected` to."""
    return [
        axis
        for axis, size in enumerate(moved.shape)
        if size == len(expected) and moved.any() and not moved.compress(~expected, axis).any()
    ]


def _output_elementwise(statement: Statement) -> None:
    """Its terms before any mask, and before `to_event` has added them up."""
    own = unvalidated(unwrapped(statement.distribution))
    shape = statement.shape[: len(statement.shape) - own.event_dim]
    statement.output("elementwise", jnp.broadcast_to(own.log_prob(statement.value), shape))


def fits(draws: np.ndarray, site: SiteInfo) -> bool:
    return draws.shape[1:] == site.shape


def _other_size(name: str, old: SiteInfo, new: SiteInfo) -> InputError:
    return InputError(
        f"With these arguments site {name!r} has shape {new.shape}, and its draws have "
        f"{old.shape}. Its elements are not one for each row. Keep its size as it was fitted, and "
        "give new groups a site of their own, which is drawn from its prior. To forecast it, write "
        "it with scan."
    )


def _is_table(part: Any) -> bool:
    """Whether it is an array, a column, a table or a list of numbers."""
    if isinstance(part, list | tuple):
        return bool(part) and all(isinstance(each, int | float | np.number) for each in part)
    return (isinstance(part, np.ndarray | jax.Array) or is_pandas(part)) and np.ndim(part) > 0


def _arrays(function: Callable[..., Any], arguments: Arguments) -> dict[Place, np.ndarray]:
    """By their places, each of which starts with a parameter's name."""
    found: dict[Place, np.ndarray] = {}

    def note(place: Place, part: Any) -> None:
        if is_pandas(part) and np.ndim(part) == 2:
            found.update({(*place, column): np.asarray(v) for column, v in part.items()})
        elif _is_table(part) and not jnp.issubdtype(_type_of(part), jax.dtypes.prng_key):
            found[place] = np.asarray(part)

    bound = inspect.signature(function).bind(*arguments[0], **arguments[1])
    bound.apply_defaults()
    for name, value in bound.arguments.items():
        replacing_parts({name: value}, note)
    return found


def _type_of(part: Any) -> Any:
    return part.dtype if isinstance(part, jax.Array) else float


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
