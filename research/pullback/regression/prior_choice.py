"""The user's priors, by parameter name and in the data's units, with defaults for the rest."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pullback.errors import InputError, nearest
from pullback.regression.formulas.syntax import respelling
from pullback.regression.prior_text import read_prior, widened
from pullback.regression.priors import (
    CONSTANT,
    HORSESHOE,
    KINDS,
    LINE,
    LKJ,
    POSITIVE,
    UNIFORM,
    Bounded,
    Prior,
)

LISTED_COLUMNS = 3  # A term with more prints its priors on one line.


@dataclass(frozen=True)
class PriorRange:
    """The kinds of prior that a parameter takes, and its range, at which they are cut."""

    kinds: tuple[str, ...]
    bounds: tuple[float, float] = LINE


_ON_LINE = tuple(name for name, kind in KINDS.items() if kind.support == LINE)
_SCALABLE = (*(name for name in KINDS if name != "beta"), CONSTANT)

INTERCEPT = PriorRange((*_ON_LINE, CONSTANT))
THRESHOLDS = PriorRange(tuple(name for name in _ON_LINE if name != UNIFORM))
COEFFICIENT = PriorRange((*_SCALABLE, HORSESHOE))
SCALE = PriorRange(_SCALABLE, POSITIVE)
CORRELATION = PriorRange((LKJ,))


def ranging(bounds: tuple[float, float]) -> PriorRange:
    return PriorRange((*_SCALABLE, "beta") if bounds == (0, 1) else _SCALABLE, bounds)


class PriorChoice:
    """Picks each parameter's prior, the user's or else a default, and lists it in `chosen`.

    A default is widened by its factor in `widths`. Unless those are a `stored` fit's, they grow to
    whatever `choose` is told that a default needs.
    """

    def __init__(
        self,
        given: Mapping[str, str] | None,
        rows: int,
        widths: Mapping[str, float] | None = None,
        stored: bool = False,
    ) -> None:
        if not isinstance(given, Mapping | None):
            raise InputError('priors is a dict such as {"x": "normal(0, 1)"}.')
        self._given = {name: read_prior(name, text, rows) for name, text in (given or {}).items()}
        self._asked: dict[str, PriorRange] = {}  # each key that the model has
        self.chosen: dict[str, str] = {}
        self.widths, self.stored = dict(widths or {}), stored

    def given(self, keys: Sequence[str]) -> Prior | None:
        return next((self._given[key] for key in keys if key in self._given), None)

    def choose(
        self, keys: Sequence[str], allowed: PriorRange, default: Prior, wider: float = 1.0
    ) -> Prior:
        """The prior given under the first of `keys` that has one, or else `default`, made `wider`.

        `keys` are the parameter's name and then those of ever wider classes that hold it.
        """
        self._asked |= dict.fromkeys(keys, allowed)
        name, prior = keys[0], self.given(keys)
        if prior is None:
            if wider > 1 and not self.stored:
                self.widths.setdefault(name, float(wider))
            prior = replace(widened(default, self.widths.get(name, 1)), default_of=name)
        if prior.kind not in allowed.kinds:
            raise InputError(
                f"priors: {name} cannot be {prior.kind}.{respelling(prior.kind, allowed.kinds)} "
                f"It takes {', '.join(allowed.kinds)}."
            )
        if allowed is THRESHOLDS and prior.bounds != LINE:
            raise InputError(f"priors: bounds on the thresholds ({name}) are not supported.")
        prior = _cut(name, prior, allowed.bounds)
        self.chosen[name] = str(prior)
        return prior

    def check_all_used(self) -> None:
        for name, prior in self._given.items():
            if name not in self._asked:
                usable = [key for key, own in self._asked.items() if prior.kind in own.kinds]
                listed = ", ".join(key for key in self._asked if "[" not in key)
                hint = nearest(str(name), usable) or f" It has {listed}."
                raise InputError(f"priors: the model has no parameter {name!r}.{hint}")


def with_class_b(given: Any, columns: Iterable[str]) -> Any:
    """The priors with brms's class `b` spelt as `coefficients`, unless `b` names a column."""
    if not isinstance(given, Mapping):
        return given
    taken = tuple(f"_{name}" for name in columns)

    def spelt(key: str) -> str:
        is_class = f"_{key}".endswith("_b") and not f"_{key}".replace(":", "_").endswith(taken)
        return f"{key[:-1]}coefficients" if is_class else key

    if twice := [key for key in given if spelt(key) != key and spelt(key) in given]:
        raise InputError(f"priors: {twice[0]} and {spelt(twice[0])} are one class. Give it once.")
    return {spelt(key): text for key, text in given.items()}


def compact(priors: Mapping[str, str], terms: Mapping[str, str]) -> dict[str, str]:
    """Priors to print. `terms` gives a coefficient's term, whose columns may share a line."""
    lines: dict[str, str] = {}
    for term, run in itertools.groupby(priors, lambda name: terms.get(name, name)):
        own = {name: priors[name] for name in run}
        forms: dict[str, list[str]] = {}
        for name, text in own.items():
            forms.setdefault(_NUMBER.sub("{}", text), []).append(name)
        for form, names in forms.items():
            if len(names) <= LISTED_COLUMNS:
                lines |= {name: own[name] for name in names}
                continue
            columns = zip(*(map(float, _NUMBER.findall(own[name])) for name in names), strict=True)
            spans = (dict.fromkeys(f"{end(c):.4g}" for end in (min, max)) for c in columns)
            lines[f"{term}, {len(names):,} columns"] = form.format(*map(" to ".join, spans))
    return lines


_NUMBER = re.compile(r"-?\d[\d.]*(?:e[-+]\d+)?")


def _cut(name: str, prior: Prior, bounds: tuple[float, float]) -> Prior:
    """The prior within the parameter's range. Its bounds stay only where they cut something off."""
    lower, upper = max(bounds[0], prior.bounds[0]), min(bounds[1], prior.bounds[1])
    if prior.kind == CONSTANT:
        usable = lower < prior.arguments[0] < upper
    elif prior.kind == UNIFORM:
        ends = max(lower, prior.arguments[0]), min(upper, prior.arguments[1])
        prior, usable = Prior(UNIFORM, ends), ends[0] < ends[1]
    elif kind := KINDS.get(prior.kind):
        least, most = kind.support
        ends = lower if lower > least else -math.inf, upper if upper < most else math.inf
        prior = replace(prior, bounds=ends)
        usable = ends == LINE or bool(Bounded(kind, prior.arguments, *ends).mass > 0)
    else:
        return prior
    if not usable:
        raise InputError(
            f"priors: {name} lies between {lower:g} and {upper:g}, and its prior has no mass there."
        )
    return prior
