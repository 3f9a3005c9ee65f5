"""The user's priors, by parameter name and in the data's units, with defaults for the rest."""

import math
import re
from collections.abc import Mapping

from pullback.errors import InputError, nearest
from pullback.formulas.suggestions import respelling
from pullback.models.priors import KINDS, POSITIVE_KINDS, REAL_KINDS, Prior

LKJ = "lkj"
_SPELLINGS = {kind.replace("_", ""): kind for kind in (*KINDS, LKJ)}
_ALLOWED = {
    "intercept": tuple(REAL_KINDS),
    "coefficients": tuple(KINDS),
    "sd": tuple(POSITIVE_KINDS),
    "dispersion": tuple(POSITIVE_KINDS),
    "cor": (LKJ,),
}
_CLASSES = ("coefficients", "sd", "cor")  # keys that stand for every parameter of their sort


class PriorChoice:
    """Answers each parameter's question once, and remembers the answers in `chosen`."""

    def __init__(self, given: Mapping[str, str] | None) -> None:
        if not isinstance(given, Mapping | None):
            raise InputError('priors is a dict such as {"x": "normal(0, 1)"}.')
        self._given = {name: _parse(name, text) for name, text in (given or {}).items()}
        self._asked: dict[str, str] = {}  # the sort of each key that the model has
        self.chosen: dict[str, str] = {}

    def is_given(self, name: str, sort: str) -> bool:
        return self._key(name, sort) is not None

    def choose(self, name: str, sort: str, default: Prior) -> Prior:
        self._asked |= dict.fromkeys([name, sort] if sort in _CLASSES else [name], sort)
        key = self._key(name, sort)
        prior = default if key is None else self._given[key]
        if prior.kind not in (allowed := _ALLOWED[sort]):
            raise InputError(
                f"priors: {name} cannot be {prior.kind}.{respelling(prior.kind, allowed)} "
                f"It takes {', '.join(allowed)}."
            )
        self.chosen[name] = str(prior)
        return prior

    def check_all_used(self) -> None:
        for name, prior in self._given.items():
            if name not in self._asked:
                usable = [key for key, sort in self._asked.items() if prior.kind in _ALLOWED[sort]]
                hint = nearest(str(name), usable) or f" It has {', '.join(self._asked)}."
                raise InputError(f"priors: the model has no parameter {name!r}.{hint}")

    def _key(self, name: str, sort: str) -> str | None:
        keys = (name, sort) if sort in _CLASSES else (name,)
        return next((key for key in keys if key in self._given), None)


def rescaled(prior: Prior, factor: float, origin: float = 0.0) -> Prior:
    """The prior of (x - origin) * factor. Only the kinds on the whole line can move origin."""
    if prior.kind == "lognormal":
        return Prior(prior.kind, (prior.arguments[0] + math.log(factor), prior.arguments[1]))
    arguments = []
    for name, value in zip(KINDS[prior.kind][1], prior.arguments, strict=True):
        moved = {"loc": (value - origin) * factor, "scale": value * factor, "rate": value / factor}
        arguments.append(float(moved.get(name, value)))
    return Prior(prior.kind, tuple(arguments))


def _parse(name: str, text: object) -> Prior:
    call = re.fullmatch(r"\s*(\w+)\s*\((.*)\)\s*", text) if isinstance(text, str) else None
    if not call:
        raise InputError(f'priors: {name} is {text!r}; write it like "normal(0, 1)".')
    kind = _SPELLINGS.get(call[1].lower().replace("_", ""))
    if kind is None:
        return Prior(call[1], ())  # `choose` refuses it, knowing what the parameter can take.
    names = ("concentration",) if kind == LKJ else KINDS[kind][1]
    try:
        values = dict(zip(names, map(float, call[2].split(",")), strict=True))
    except ValueError:
        raise InputError(f"priors: for {name}, write {kind}({', '.join(names)}).") from None
    for argument, value in values.items():
        if not math.isfinite(value) or (value <= 0 and argument != "loc"):
            needed = "finite" if argument == "loc" else "positive and finite"
            raise InputError(f"priors: for {name}, the {argument} of {kind} must be {needed}.")
    return Prior(kind, tuple(values.values()))
