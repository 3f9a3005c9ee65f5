"""Suggestions for a misspelt family, prior or function, which never offer another model."""

from collections.abc import Iterable

# Real names in R, mgcv and brms that are one slip away from something else here.
_OTHER_MEANINGS = frozenset(
    {"acos", "asin", "atan", "cosh", "sinh", "sign", "logb", "lag", "max", "min", "dexp", "pexp"}
    | {"pbs", "lgamma", "dgamma", "igamma", "ggamma", "lnormal", "tnormal", "zpoisson", "gpoisson"}
    | {"bbinomial", "nbinomial", "exgaussian", "inormal", "igaussian"}
)


def respelling(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the shortest valid name a single slip away from `name`, or "".

    Names that merely look alike, as hurdle_poisson and poisson do, mean different models.
    """
    typed = name.casefold()
    if len(typed) < 3 or typed in _OTHER_MEANINGS:
        return ""
    close = [option for option in valid if len(option) > 2 and _one_slip(typed, option.casefold())]
    return f" Did you mean {min(sorted(close), key=len)!r}?" if close else ""


def _one_slip(a: str, b: str) -> bool:
    """Whether at most one letter is added, dropped, changed or swapped with the next."""
    while a and b and a[0] == b[0]:
        a, b = a[1:], b[1:]
    swapped = a[:2] == b[:2][::-1] and a[2:] == b[2:]
    return swapped or a[1:] == b[1:] or a[1:] == b or a == b[1:]
