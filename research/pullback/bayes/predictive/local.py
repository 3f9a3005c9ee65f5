"""Which fitted draws still apply when a model is given new arguments.

A latent site is *local* if its size follows the number of rows and no argument indexes it. The
draws of one belong to the fitted rows, so new rows get new ones, however many they are.
"""

import functools
import warnings
from collections.abc import Collection

import jax.numpy as jnp
import numpy as np

from pullback.bayes.model.outputs import Outputs, Values
from pullback.bayes.model.replay import Statement, at_values, inputs_read
from pullback.bayes.model.traced_model import TracedModel
from pullback.bayes.model.tracing.arguments import unwrapped
from pullback.bayes.model.tracing.sites import SiteInfo
from pullback.bayes.model.tracing.terms import unvalidated
from pullback.bayes.model.tracing.traced import Key, Traced
from pullback.bayes.predictive.indexed import is_indexed
from pullback.bayes.predictive.rows import Rows
from pullback.errors import InputError

_ELEMENTS_TRIED = 16


class Locality:
    """Sets the `fitted` model beside `model`, which is its trace on the new `rows`.

    `pair` has two draws of each fitted latent site.
    """

    def __init__(self, fitted: TracedModel, pair: Values, model: Traced, rows: Rows) -> None:
        self._fitted, self._pair, self._model, self._rows = fitted, pair, model, rows

    def kept(self, name: str, draws: np.ndarray) -> np.ndarray | None:
        """What applies of a site's draws: all, the first steps of a scan, or nothing."""
        old, new = self._fitted.sites[name], self._model.sites[name]
        if len(old.shape) != len(new.shape):
            if old.discrete:
                return None
            raise _other_size(name, old, new)
        resized = [axis for axis, size in enumerate(old.shape) if size != new.shape[axis]]
        axes: list[int] | None = resized or self._axes_of_new_rows(name)
        if axes is None:
            return None
        if not axes:
            if self._rows.lies_across(name) and not old.in_scan:
                warnings.warn(
                    f"Site {name!r} keeps its draws, since the data have other sizes only along a "
                    "later axis, which is taken for the rows. If its elements stand for other "
                    "units than the fitted ones, give those a site of their own.",
                    stacklevel=5,
                )
            return draws
        if old.in_scan and axes == [0]:
            changed = self._rows.changed_steps(old.shape[0], new.shape[0])
            if resized and not changed and not old.in_reverse:
                return draws[:, : new.shape[0]]
            if self._is_tied(name, 0):
                cause = f"{changed} does not begin with the fitted values" if changed else None
                backwards = resized and old.in_reverse
                warn_of_new_series(
                    name, cause or ("its scan runs backwards" if backwards else None)
                )
            return None
        if self._is_indexed(name):
            if resized:
                raise _other_size(name, old, new)
            return draws
        if 0 in new.shape:
            return None
        if resized and not old.discrete and self._is_shared(name):
            raise _other_size(name, old, new)
        if old.discrete or not any(self._is_tied(name, axis) for axis in axes):
            if not resized:
                self._warn_if_crossed(name, axes[0])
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

    def check_conditioned(self, name: str, data: np.ndarray) -> None:
        """Refuses `data` for the first steps of a scan, if they would move a latent state."""
        fitted = self._fitted
        if name not in fitted.names("observed"):
            return
        own = fitted.at("observed", [name], self._pair)[name][0]
        if own.size == data.size and np.allclose(own.ravel(), data.ravel(), 1e-6, 0, True):
            return
        for state in fitted.names("latent"):
            site = fitted.sites[state]
            bears = site.in_scan and name in self.after([state])
            if bears and (site.discrete or self._is_tied(state, 0)):
                raise InputError(
                    f"Site {name!r} is conditioned on other data than the fitted ones, and the "
                    f"draws of the latent state {state!r} are given those. To forecast from these "
                    "data, fit the model to them."
                )

    def _warn_if_crossed(self, name: str, axis: int) -> None:
        """Says so if nothing but the order of the axes tells the rows from the columns."""
        moved, observed = self._moved(name, axis), self._fitted.names("observed")
        if any(each.sum() > 1 for site in observed for each in moved[site]):
            warnings.warn(
                f"Site {name!r} is drawn anew, since it follows the rows of data that have "
                "changed. If the rows are the fitted units with other columns, index it by an "
                f"argument, as in {name}[unit], to keep its draws.",
                stacklevel=6,
            )

    def _axes_of_new_rows(self, name: str) -> list[int] | None:
        """Those that run over rows whose data have changed. None if all of it is such a row's."""
        if not (lengths := self._rows.changed):
            return []
        axes, observed = set[int](), self._observed_after(name)
        for growth in self._rows.growths(lengths, observed):
            if growth is None:  # only its size can tell
                sizes = lengths & {n for each in observed for n in self._fitted.sites[each].shape}
                axes |= {k for k, n in enumerate(self._fitted.sites[name].shape) if n in sizes}
            elif (loop := growth.loop(name)) and self._has_changed(loop):
                return None
            else:
                axes.update(growth.axes(name))
        return sorted(axes) if axes and self._has_changed([name]) else []

    def serves_new_rows(self, name: str) -> bool:
        """Whether other rows than the fitted ones read a site that is not one for each row."""
        lengths = self._rows.changed | self._rows.resized
        growths = self._rows.growths(lengths, self._observed_after(name))
        is_local = any(each and each.grows(name) for each in growths)
        return bool(growths) and (not is_local or self._is_indexed(name))

    def _is_shared(self, name: str) -> bool:
        """Whether more rows are known to leave its size as it is."""
        lengths = self._rows.changed | self._rows.resized
        growths = list(self._rows.growths(lengths, self._observed_after(name)))
        return bool(growths) and all(each and not each.grows(name) for each in growths)

    def _is_indexed(self, name: str) -> bool:
        """Whether it grows with the rows, but is read through an index that the arguments hold."""
        lengths = self._rows.changed | self._rows.resized
        growths = self._rows.growths(lengths, self._observed_after(name))
        grown = [each for each in growths if each and each.axes(name)]
        return bool(grown) and all(is_indexed(name, each, self._pair) for each in grown)

    def after(self, names: Collection[str]) -> set[str]:
        """These sites, and those whose distribution depends on them, directly or through others."""
        found = set(names)
        for (_, site), reads in self._reads.items():
            if reads & found:
                found.add(site)
        return found

    def _observed_after(self, name: str) -> Collection[str]:
        observed = self._fitted.names("observed", "factor")
        return self.after([name]).intersection(observed) or observed

    def has_other_data(self, name: str) -> bool:
        """Whether changed arrays alter the term of an observation that a site bears on."""
        keys = (
            [("elementwise", n) for n in self._observed_after(name)] if self._rows.changed else []
        )
        return any(
            not np.allclose(self._new_terms[key], self._terms_at_pair[key], 1e-6, 0, equal_nan=True)
            for key in keys
            if key in self._new_terms
        )

    def _has_changed(self, names: Collection[str]) -> bool:
        """Whether the new arguments alter a term that these sites bear on."""
        sites, after = self._model.sites, self.after(names)
        keys = [key for key in self._reads if key[1] in after and key[1] in sites]
        if any(
            k != "elementwise" or sites[n].shape != self._fitted.sites[n].shape for k, n in keys
        ):
            return True
        now, before = self._new_terms, self._terms_at_pair
        return not all(
            key in now and np.allclose(now[key], before[key], 1e-6, 0, equal_nan=True)
            for key in keys
        )

    def _is_tied(self, name: str, axis: int) -> bool:
        """Whether an element along this axis bears on several rows, as it was fitted.

        Each may move the terms of one row only, and a term of the whole site may not move with two.
        """
        for moved in self._moved(name, axis).values():
            if moved[0].size == 1:
                if moved.sum() > 1:
                    return True
                continue
            for cells in (np.argwhere(each.squeeze()) for each in moved):
                if len(cells) and np.ptp(cells, axis=0).all():
                    return True
        return False

    def _moved(self, name: str, axis: int) -> dict[str, np.ndarray]:
        """Which terms of each site move as some elements in turn get the value of another draw."""
        size = self._fitted.sites[name].shape[axis]
        tried = np.unique(np.linspace(0, size - 1, min(size, _ELEMENTS_TRIED)).astype(int))
        draws = {site: pair[[0] * (1 + len(tried))] for site, pair in self._pair.items()}
        for row, position in enumerate(tried, 1):
            element = (slice(None),) * axis + (position,)
            draws[name][row][element] = self._pair[name][1][element]
        terms = self._fitted_terms.at(draws, 1 + len(tried))
        return {n: ~np.isclose(v[1:], v[0], 0, 0, equal_nan=True) for (_, n), v in terms.items()}

    @functools.cached_property
    def _view(self) -> Traced:
        return at_values(self._fitted.joint, output_elementwise)

    @functools.cached_property
    def _reads(self) -> dict[Key, set[str]]:
        """The latent sites that each sample site's terms read, in the model's order."""
        reads, sites = inputs_read(self._view), self._fitted.names("latent", "observed", "factor")
        keys = [("elementwise" if ("elementwise", n) in reads else "term", n) for n in sites]
        return {key: reads[key] for key in keys}

    @functools.cached_property
    def _fitted_terms(self) -> Outputs:
        return Outputs(self._view, list(self._reads))

    @functools.cached_property
    def _terms_at_pair(self) -> dict[Key, np.ndarray]:
        return self._fitted_terms.at(self._pair, 2)

    @functools.cached_property
    def _new_terms(self) -> dict[Key, np.ndarray]:
        """Of the sites that have kept their shape, with the fitted data where none are given."""
        fitted, sites = self._fitted, self._model.sites
        same = {n for _, n in self._reads if n in sites and sites[n].shape == fitted.sites[n].shape}
        data = fitted.at("observed", fitted.names("observed"), self._pair)
        draws = {n: v for n, v in {**self._pair, **data}.items() if n in same and fits(v, sites[n])}
        view = at_values(self._model, lambda s: output_elementwise(s) if s.site in same else None)
        keys = [key for key in view.positions if key[0] == "elementwise"]
        return Outputs(view, keys).at({n: np.nan_to_num(v) for n, v in draws.items()}, 2)

    def _check_distribution(self, name: str) -> None:
        key = "elementwise", name
        if not np.allclose(self._new_terms[key], self._terms_at_pair[key], 1e-9):
            raise InputError(
                f"With these arguments site {name!r} has another distribution, so its draws do not "
                "apply, and its elements depend on each other, so they cannot be drawn row by row. "
                "Give the new rows a site of their own, with its distribution given this one."
            )


def warn_of_new_series(name: str, cause: str | None = None) -> None:
    warnings.warn(
        f"Site {name!r} is drawn as a new series, and not from its fitted steps, since "
        f"{cause or 'the arguments give those other data'}.",
        stacklevel=6,
    )


def axes_where_only(moved: np.ndarray, expected: np.ndarray) -> list[int]:
    """The axes along which something moved, and nothing but what was `expected` to."""
    return [
        axis
        for axis, size in enumerate(moved.shape)
        if size == len(expected) and moved.any() and not moved.compress(~expected, axis).any()
    ]


def output_elementwise(statement: Statement) -> None:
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
