"""From the names that a user gives to a family and a link, which must suit the formula."""

import re

from pullback.errors import InputError
from pullback.regression.families.continuous import GAUSSIAN, STUDENT
from pullback.regression.families.family import SUCCESSES, Family
from pullback.regression.families.joint import joint_family
from pullback.regression.families.table import FAMILIES
from pullback.regression.formulas.response_terms import ResponseTerms
from pullback.regression.formulas.syntax import respelling

_SPELLINGS = {name.replace("_", ""): name for name in FAMILIES} | {"normal": "gaussian"}
_CALL = re.compile(r"""\s*([\w -]+?)\s*\(\s*(?:link\s*=\s*)?["']?(\w*)["']?\s*\)\s*""")
_TAKES = {
    "se": lambda family: family in (GAUSSIAN, STUDENT),
    "trials": lambda family: family.domain is SUCCESSES,
    "cens": lambda family: family.cdf,
    "trunc": lambda family: family.cdf,
}


def family_named(
    name: object, link: object, response: ResponseTerms, nonlinear: bool = False
) -> tuple[Family, str]:
    """The family and the link that a user named, the link perhaps as in `binomial("probit")`.

    A `nonlinear` formula can keep any mean in its range, so it may always have the identity.
    """
    if call := _CALL.fullmatch(str(name)):
        if link is not None and call[2] not in ("", link):
            raise InputError(f"The family {name!r} and the link {link!r} disagree.")
        name, link = call[1], call[2] or link
    family = _suited(_spelt(str(name), response), response)
    if response.joint:
        if family.name != "gaussian":
            raise InputError(f"formula: mvbind() takes the gaussian family, not {family.name}.")
        family = joint_family([own.text for own in response.joint])
    if link is not None and link not in family.links and not (nonlinear and link == "identity"):
        raise InputError(
            f"The link {link!r} is not supported for {family.name}."
            f"{respelling(str(link), family.links)} Its links are {', '.join(family.links)}."
        )
    return family, str(link or family.links[0])


def _spelt(name: str, response: ResponseTerms) -> Family:
    folded = re.sub(r"[ _-]", "", name.lower()).replace("negbinomial", "negativebinomial")
    if folded not in _SPELLINGS:
        usable = _taking("trials") if response.failures or response.trials else FAMILIES
        raise InputError(
            f"The family {name!r} is not supported.{respelling(name, usable)} "
            f"The families are {', '.join(FAMILIES)}."
        )
    return FAMILIES[_SPELLINGS[folded]]


def _suited(family: Family, response: ResponseTerms) -> Family:
    """The family, if it takes the response's terms. As in R, a binomial needs no trials."""
    if response.failures and family.domain is not SUCCESSES:
        raise InputError(f"A cbind(...) response needs the binomial family, not {family.name}.")
    if response.failures and response.trials:
        raise InputError("formula: give cbind(successes, failures) or trials(), and not both.")
    for term in response.names:
        if term in _TAKES and not _TAKES[term](family):
            raise InputError(
                f"formula: {term}() is not supported for {family.name}. It applies to "
                f"{', '.join(_taking(term))}."
            )
    if family.domain is not SUCCESSES or response.failures or response.trials:
        return family
    if family.name != "binomial":
        raise InputError(f"The {family.name} family needs the trials: write y | trials(n) ~ ...")
    return FAMILIES["bernoulli"]


def _taking(term: str) -> list[str]:
    return [name for name, family in FAMILIES.items() if _TAKES[term](family)]
