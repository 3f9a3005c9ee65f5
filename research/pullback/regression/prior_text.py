"""Priors from their text, such as `normal(0, 1, lb=0)`, and in other units."""

import math
import re
from dataclasses import replace

from pullback.errors import InputError
from pullback.regression.priors import (
    CONSTANT,
    HORSESHOE,
    HORSESHOE_DEFAULTS,
    KINDS,
    LINE,
    LKJ,
    UNIFORM,
    Prior,
)

DIRICHLET = "dirichlet"
ARGUMENTS = {name: kind.arguments for name, kind in KINDS.items()} | {
    CONSTANT: ("value",),
    HORSESHOE: tuple(HORSESHOE_DEFAULTS),
    LKJ: ("concentration",),
    DIRICHLET: ("concentration",),
}
_SPELLINGS = {kind.replace("_", ""): kind for kind in ARGUMENTS} | {
    "invgamma": "inverse_gamma",
    "doubleexponential": "laplace",
    "lkjcorrcholesky": LKJ,
}
_POSITIONS = ("loc", "low", "high", "value")  # Every other argument is positive.
_POWERS = {"scale": 1, "rate": -1}


def read_prior(name: str, text: object, rows: int) -> Prior:
    """The prior that a user wrote for the parameter `name`, in a table of so many `rows`.

    An unknown kind comes back with no arguments, so that the error can list the kinds that suit.
    """
    call = re.fullmatch(r"\s*(\w+)\s*\((.*)\)\s*", text) if isinstance(text, str) else None
    if not call:
        raise InputError(f'priors: {name} is {text!r}; write it like "normal(0, 1)".')
    kind = _SPELLINGS.get(call[1].lower().replace("_", ""))
    if kind is None:
        return Prior(call[1], ())
    names, listed = ARGUMENTS[kind], call[2]
    if kind == DIRICHLET:  # It has one number for all the shares, or one for each.
        listed = re.sub(r"^\s*c\((.*)\)\s*$", r"\1", listed)
        names += tuple(f"concentration {k + 2}" for k in range(listed.count(",")))
    extra = ("lb", "ub") if kind in KINDS else ("par_ratio",) if kind == HORSESHOE else ()
    try:
        given = _arguments(listed, names, extra)
        if "par_ratio" in given:
            given["scale_global"] = given["par_ratio"] / math.sqrt(rows)
        complete = HORSESHOE_DEFAULTS | given if kind == HORSESHOE else given
        values = {key: complete[key] for key in names}
    except (KeyError, ValueError):
        raise InputError(f"priors: for {name}, write {kind}({', '.join(names)}).") from None
    for argument, value in values.items():
        if not math.isfinite(value) or (value <= 0 and argument not in _POSITIONS):
            needed = "finite" if argument in _POSITIONS else "positive and finite"
            raise InputError(f"priors: for {name}, the {argument} of {kind} must be {needed}.")
    bounds = given.get("lb", LINE[0]), given.get("ub", LINE[1])
    if not bounds[0] < bounds[1] or (kind == UNIFORM and values["low"] >= values["high"]):
        raise InputError(f"priors: for {name}, the lower bound must be below the upper.")
    return Prior(kind, tuple(values.values()), bounds)


def rescaled(prior: Prior, factor: float, origin: float = 0.0) -> Prior:
    """The prior of (x - origin) * factor. Only the kinds on the whole line can move origin.

    A horseshoe is stated in standard units already.
    """
    if prior.kind == HORSESHOE:
        return prior
    lower, upper = ((bound - origin) * factor for bound in prior.bounds)
    if prior.kind == "lognormal":
        loc, scale = prior.arguments
        return replace(prior, arguments=(loc + math.log(factor), scale), bounds=(lower, upper))
    arguments = []
    for name, value in zip(ARGUMENTS[prior.kind], prior.arguments, strict=True):
        moved = dict.fromkeys(_POSITIONS, (value - origin) * factor)
        moved |= {"scale": value * factor, "rate": value / factor}
        arguments.append(float(moved.get(name, value)))
    return replace(prior, arguments=tuple(arguments), bounds=(lower, upper))


def widened(prior: Prior, factor: float) -> Prior:
    """The prior with its scale times `factor`, around the same centre."""
    powers = (_POWERS.get(name, 0) for name in ARGUMENTS[prior.kind])
    arguments = (value * factor**k for value, k in zip(prior.arguments, powers, strict=True))
    return replace(prior, arguments=tuple(arguments))


def _arguments(text: str, names: tuple[str, ...], extra: tuple[str, ...]) -> dict[str, float]:
    pairs = [part.rpartition("=") for part in text.split(",")] if text.strip() else []
    given = {key.strip(): float(value) for key, _, value in pairs if key}
    ordered = [float(value) for key, _, value in pairs if not key]
    free = [name for name in names if name not in given]
    if given.keys() - {*names, *extra} or len(ordered) > len(free):
        raise ValueError(text)
    return given | dict(zip(free, ordered, strict=False))
