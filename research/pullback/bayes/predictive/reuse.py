"""Which fitted draws still apply when a model is given new arguments.

A latent site keeps its draws unless it has an element for each row of an argument that has changed,
and no argument indexes it. Such a site is drawn anew if its rows are independent, goes on from its
draws if the arguments only continue the fitted ones, and is otherwise refused.
"""

import functools
import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from pullback.bayes.model.outputs import Values
from pullback.bayes.model.traced_model import TracedModel
from pullback.bayes.model.tracing.sites import with_role
from pullback.bayes.model.tracing.traced import Traced
from pullback.bayes.predictive.growth import Growth
from pullback.bayes.predictive.rows import Change, Rows
from pullback.bayes.predictive.terms import Elements, Terms, resized
from pullback.errors import InputError

_SHOWN = 4  # sites in a refusal


@dataclass(frozen=True)
class Choices:
    """The sites that the caller says to `keep`, and to `redraw`.

    With `for_likelihood`, the new rows' discrete sites are summed out, so they may be tied.
    """

    keep: Collection[str] = ()
    redraw: Collection[str] = ()
    for_likelihood: bool = False


class Reuse:
    """Sets the `fitted` model, with its `terms`, beside `model`, which is its trace on new `rows`.

    `pair` has two draws of each fitted latent site. `kept` has the elements that keep their draws,
    by position, in the new shape of each site that has any. `ahead` names the sites to be drawn
    beyond the data, as a forecast is: new ones, missing data, and those that no observation reads.
    """

    def __init__(
        self,
        fitted: TracedModel,
        terms: Terms,
        pair: Values,
        model: Traced,
        rows: Rows | None = None,
        choices: Choices = Choices(),
    ) -> None:
        self._fitted, self._terms, self._pair, self._model = fitted, terms, pair, model
        self._rows, self._choices, self._old, self._new = rows, choices, fitted.sites, model.sites
        self._data = set(fitted.names("observed", "factor"))
        self._names = [name for name in with_role(model.sites, "latent") if name in pair]
        self._unclear: dict[str, str] = {}
        is_resized = any(map(self._is_resized, self._names)) or self._old.keys() != self._new.keys()
        self._changes = rows.changes(is_resized) if rows else []

        chosen = set(choices.redraw).intersection(self._names)
        redrawn = chosen.union(self._terms.reached(self._whole(chosen)) if chosen else ())
        undecided = [n for n in self._names if n not in redrawn and n not in choices.keep]
        kept = [n for n in self._names if n in choices.keep or (n in undecided and self._keeps(n))]
        self.kept = {name: self._overlap(name) for name in kept}
        self._redraw_outdated([name for name in kept if name in undecided])
        self._redraw_masked()
        self.ahead = set(filter(self._is_ahead, with_role(model.sites, "latent")))
        self._check_held_data(undecided)
        self._check_reparameterised()
        if self._unclear:
            raise InputError(_refusal(self._unclear))

    def serves_new_rows(self, name: str) -> bool:
        """Whether other rows than the fitted ones read a site that keeps its draws."""
        after = self._terms.after(name)
        changes = [c for c in self._changes if c.growth.failed or after.intersection(c.growth.data)]
        is_shared = not self._old[name].in_scan and not self._followed(name)
        return name in self.kept and (name in self._choices.keep or (is_shared and bool(changes)))

    def _keeps(self, name: str) -> bool:
        old, new = self._old[name], self._new[name]
        followed, is_resized = self._followed(name), self._is_resized(name)
        if not followed and not is_resized:
            if argument := self._rows and self._rows.relabelled.get(name):
                reason = f"has an element for each label in {argument}, which has other labels now"
                return self._doubt(name, reason)
            return self._has_fitted_rows(name)
        if 0 in old.shape + new.shape or not self._terms.after(name) & self._data:
            return False  # its draws are no better than new ones
        differs, can_go_on = any(c.differs for c in followed), self._can_keep(name)
        if old.in_scan and can_go_on and not differs and old.shape[1:] == new.shape[1:]:
            return True
        is_local = any(self._is_local(name, change) for change in followed)
        if is_local and (is_resized or any(c.is_resized and c.growth.loop(name) for c in followed)):
            return False
        if not followed:
            return self._doubt(name, f"has shape {new.shape}, and its draws have {old.shape}")
        altered = {n: own for n, own in self._altered.items() if n in self._terms.after(name)}
        if can_go_on and not any(self._is_seen(n, own) for n, own in altered.items()):
            if altered or not differs:
                return True
            # No term has changed. The site may follow another table, of the same length by chance.
            assert self._rows
            alone = [self._rows.growth_of_changed(change.length) for change in followed]
            if not any(growth.failed or growth.grows(name) for growth in alone):
                return True
            is_compared = self._terms.after(name) <= self._new.keys()
            is_local &= not is_compared or any(growth.grows(name) for growth in alone)
        return not is_local and self._doubt(name, self._reason(name, followed))

    def _followed(self, name: str) -> list[Change]:
        """The changes along which a site has its elements, unless an index says which is which."""

        def follows(change: Change) -> bool:
            growth = change.growth
            if not (change.differs or self._is_resized(name) or growth.loop(name)):
                return False
            if growth.grows(name):
                return not (change.is_rows and growth.is_indexed(name))
            return any(each.grows(name) and each.is_tied(name) for each in change.across)

        return list(filter(follows, self._changes))

    def _is_local(self, name: str, change: Change) -> bool:
        """Whether each row has elements of its own, whichever axis holds the rows."""
        may_be_tied = self._choices.for_likelihood and name in self._fitted.summed

        def is_own(growth: Growth) -> bool:
            return growth.grows(name) and (may_be_tied or not growth.is_tied(name))

        growths = (change.growth, *change.across)
        if not change.is_rows or not all(map(is_own, growths)):
            return False
        return growths[0].is_indexed(name) is False and not growths[0].is_shared(
            name, change.length
        )

    def _reason(self, name: str, followed: list[Change]) -> str:
        change = max(followed, key=lambda each: each.differs)
        subject = f"has its size from the argument {change.argument}, which has changed, and"
        if not change.is_rows:
            return f"{subject} that may describe the fitted units or new ones"
        if change.across:
            return f"{subject} either of its axes may hold the new rows"
        if change.growth.is_tied(name):
            return f"{subject} its rows depend on each other, as in a time series"
        if change.growth.is_shared(name, change.length):
            return f"{subject} several rows share each of its elements"
        return f"{subject} an argument may index it"

    def _has_fitted_rows(self, name: str) -> bool:
        """Where the model fixes its number of rows, only a site's size hints at what it is for."""
        if not any(change.differs for change in self._changes):
            return True
        site, fixed = (
            self._old[name],
            self._data.difference(*(c.growth.data for c in self._changes)),
        )
        for other in sorted(self._terms.after(name) & fixed):
            shape = [size for size in self._old[other].shape if size > 1]
            steps = max([*shape, 3]) - 1  # a series has one less than its data
            if shape and (site.in_scan or any(n == shape[0] or n >= steps for n in site.shape)):
                altered = (n for n in (name, other) if n in self._altered)
                if any(self._is_seen(n, self._altered[n]) for n in altered):
                    reason = f"may have an element for each row of {other!r}, which has other data"
                    return self._doubt(name, reason)
        return True

    def _redraw_outdated(self, names: list[str]) -> None:
        """Elements whose distribution is no longer the fitted one, where no data saw them.

        A prior that depends on the data, such as one scaled by their spread, has done its work.
        """
        drawn, parents = set(self._names) - self.kept.keys(), self._terms.parents
        children = [name for name in names if parents[name] & drawn]
        orphans = self._terms.reached(self._whole(drawn)) if children else {}
        for name in names:
            site, altered = self._old[name], self._altered_latent.get(name)
            if name in orphans and not self._redraw_unseen(name, orphans[name]):
                self._doubt(name, "depends on a site that is drawn anew")
            is_prior = not site.in_scan and (math.prod(site.shape) == 1 or not parents[name])
            if altered is not None and not self._redraw_unseen(name, altered) and not is_prior:
                self._doubt(name, "has another distribution than it was fitted with")

    def _redraw_masked(self) -> None:
        """The draws of a masked discrete element are uniform."""
        discrete = [name for name in self.kept if self._old[name].discrete]
        for name, (_, masked) in self._terms.at(discrete, self._pair).items():
            if masked.any():
                self._redraw_unseen(name, self._terms.spread(name, masked))

    def _redraw_unseen(self, name: str, elements: np.ndarray) -> bool:
        """Drops these elements and all that depend on them, unless an observation does."""
        reached = self._terms.reached({name: elements})
        if reached.keys() & self._data:
            return False
        for other in reached.keys() & self.kept.keys():
            self.kept[other] &= ~resized(reached[other], self._new[other].shape)
        return True

    def _is_ahead(self, name: str) -> bool:
        if name not in self._pair:
            return True
        if name in self.kept and self.kept[name].all():
            return False
        is_gap = name.removesuffix("_unobserved") + "_observed" in self._data  # obs_mask
        return is_gap or not self._terms.after(name) & self._data

    def _check_held_data(self, names: list[str]) -> None:
        """New elements are drawn from the prior, which would ignore data that are held fixed.

        That matters to the sites that the fit lacks and, where a series goes on, to all `ahead`.
        """
        held = self._data.intersection(with_role(self._new, "observed", "factor"))
        names = [n for n in names if n not in self.kept or not self._overlap(n).all()]
        if not (held and names and self.ahead) or self._choices.for_likelihood:
            return
        terms = Terms(self._model, [*held, *with_role(self._new, "latent")])
        for name in names:
            wanted = self.ahead if name in self.kept else self.ahead - self._pair.keys()
            if 0 in self._new[name].shape or not all(terms.after(name) & n for n in (held, wanted)):
                continue
            reached = terms.reached({name: np.ones(self._new[name].shape, bool)}).keys()
            ignored = sorted(reached & held)
            if name in self.kept:  # its draws have seen the fitted terms
                fitted = _unmasked(self._terms, self._data.intersection(ignored))
                ignored = [n for n, k in _unmasked(terms, ignored).items() if k > fitted.get(n, 0)]
            if ignored and reached & wanted:
                reason = f"would be drawn without regard to the new data of {ignored[0]!r}"
                self._doubt(name, f"{reason}, which only a fit that includes them can use")

    def _check_reparameterised(self) -> None:
        """A site that the fit computed from others must not be taken for a new one."""
        lost = self._pair.keys() - with_role(self._new, "latent", "observed")
        computed = {*self._fitted.names("deterministic"), *with_role(self._new, "deterministic")}
        for name in set(with_role(self._new, "latent")) - {*self._pair, *self._data}:
            is_meant = name in self._choices.redraw or f"{name}_observed" in self._data  # obs_mask
            if lost and computed & {name, *lost} and not is_meant:
                raise InputError(
                    f"With these arguments the model has other parameters: {name!r} has no draws, "
                    f"and those of {min(lost)!r} are not used. Pass the options that it was fitted "
                    f"with, or redraw_sites={[name]} to draw it from its prior."
                )

    def _doubt(self, name: str, reason: str) -> bool:
        """Notes a site for the refusal. Until then it counts as kept, if it can be."""
        self._unclear.setdefault(name, reason)
        return self._can_keep(name)

    def _is_resized(self, name: str) -> bool:
        return self._old[name].shape != self._new[name].shape

    def _can_keep(self, name: str) -> bool:
        """Whether its first elements can stay while others are drawn or dropped."""
        old, new = self._old[name], self._new[name]
        axes = [k for k, (a, b) in enumerate(zip(old.shape, new.shape, strict=False)) if a != b]
        if len(old.shape) != len(new.shape) or (old.in_reverse and 0 in axes):
            return False
        return not any(self._terms.is_within_event(name, axis) for axis in axes)

    def _overlap(self, name: str) -> np.ndarray:
        old, new = self._old[name].shape, self._new[name].shape
        if not self._can_keep(name):
            raise InputError(
                f"keep_sites: {name!r} has shape {new}, and its draws have {old}. It cannot be "
                "continued from its first elements. Give the new elements a site of their own, "
                "with its distribution given this one, or write it with a forward scan."
            )
        return resized(np.ones(old, bool), new)

    def _whole(self, names: Collection[str]) -> Elements:
        return {name: np.ones(self._old[name].shape, bool) for name in names}

    def _is_seen(self, name: str, altered: np.ndarray) -> bool:
        """Whether these are terms that the fit counted, or elements that such a term depends on."""
        if name in self._data:
            return bool(altered.any())
        return bool(self._terms.reached({name: altered}).keys() & self._data)

    @functools.cached_property
    def _altered_latent(self) -> Elements:
        """The elements that have another distribution, or have lost their mask."""
        found = self._terms.altered_in(self._model, self._names, self._values)
        return {name: self._terms.spread(name, altered) for name, (altered, _) in found.items()}

    @functools.cached_property
    def _altered(self) -> dict[str, np.ndarray]:
        """The same and, for the data of which any terms have changed, those that had no mask."""
        names = self._data.intersection(with_role(self._new, "latent", "observed", "factor"))
        found = self._terms.altered_in(self._model, names, self._values)
        return self._altered_latent | {n: own & ~masked for n, (own, masked) in found.items()}

    @functools.cached_property
    def _values(self) -> Values:
        """The fitted data stand in for any that the new arguments leave out."""
        data = self._fitted.at("observed", self._fitted.names("observed"), self._pair)
        return {**self._pair, **data}


def _unmasked(terms: Terms, names: Collection[str]) -> dict[str, int]:
    """How many terms of each site count."""
    return {name: int((~masked).sum()) for name, (_, masked) in terms.at(names, {}).items()}


def _refusal(reasons: dict[str, str]) -> str:
    names = list(reasons)
    lines = [f"Site {name!r} {reasons[name]}." for name in names[:_SHOWN]]
    return (
        f"These arguments leave open which fitted draws apply. {' '.join(lines)} Pass "
        f"keep_sites={names} if the elements are the fitted ones, by position, and any further "
        f"ones are new. Pass redraw_sites={names} to draw them all from the prior."
    )
