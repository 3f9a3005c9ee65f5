"""What a family asks of the response, where it centres the model, and how it predicts."""

import re
from dataclasses import dataclass
from typing import get_args

import numpy as np
import pandas as pd
from scipy.special import expit, logit, logsumexp

from pullback.errors import InputError
from pullback.formulas.design import Design
from pullback.formulas.expression import Expression
from pullback.formulas.suggestions import respelling
from pullback.models.mixed import Family

FAMILIES: tuple[Family, ...] = get_args(Family)
_SPELLINGS: dict[str, Family] = {
    **{family.replace("_", ""): family for family in FAMILIES},
    "normal": "gaussian",
    "negbinomial": "negative_binomial",
}


@dataclass(frozen=True)
class Response:
    """The response, and the typical level and spread of its linear predictor less the offset."""

    values: np.ndarray
    trials: np.ndarray | None
    centre: float
    unit: float
    notes: list[str]


def family_named(name: object, response: tuple[Expression, ...]) -> Family:
    """The family for a name. As in R, binomial without `cbind` means one trial a row."""
    family = _SPELLINGS.get(re.sub(r"[ _-]", "", str(name).lower()))
    if family is None:
        usable = FAMILIES if len(response) == 1 else ("binomial",)
        raise InputError(
            f"The family {name!r} is not supported.{respelling(str(name), usable)} "
            f"The families are {', '.join(FAMILIES)}."
        )
    if len(response) == 2 and family != "binomial":
        raise InputError(f"A cbind(...) response needs the binomial family, not {family}.")
    return "bernoulli" if family == "binomial" and len(response) == 1 else family


def observations(
    design: Design, response: tuple[Expression, ...], family: Family
) -> tuple[np.ndarray, np.ndarray | None, list[str]]:
    """The response of fitted or of new rows, any numbers of trials, and notes for the user."""
    if family == "gaussian":
        return design.vector(response[0]), None, []
    if family == "bernoulli":
        values, notes = _outcomes(design, response[0])
        return values, None, notes
    values, *failures = (_counts(design, part, family) for part in response)
    return values, values + failures[0] if failures else None, []


def read_response(
    design: Design, response: tuple[Expression, ...], family: Family, offset: np.ndarray
) -> Response:
    values, trials, notes = observations(design, response, family)
    if family == "gaussian":
        shifted = values - offset
        if np.ptp(shifted) == 0:
            raise InputError(
                f"{response[0].text} is the same in every row; there is nothing to fit"
            )
        return Response(values, None, float(shifted.mean()), float(shifted.std(ddof=1)), [])
    if family in ("poisson", "negative_binomial"):
        return Response(values, None, float(np.log(values.sum() + 0.5) - logsumexp(offset)), 1, [])
    share = (values.sum() + 0.5) / ((len(values) if trials is None else trials.sum()) + 1)
    return Response(values, trials, float(logit(share) - offset.mean()), 1, notes)


def _counts(design: Design, expression: Expression, family: Family) -> np.ndarray:
    values = design.vector(expression)
    bad = (values < 0) | (np.abs(values - np.round(values)) > 1e-8) | (values > 2**53)
    if bad.any():
        raise InputError(
            f"{design.where(bad.argmax())}: {expression.text} is {values[bad][0]:g}, and the "
            f"{family} family needs a whole number from 0"
        )
    return np.round(values).astype(np.int64)


def _outcomes(design: Design, expression: Expression) -> tuple[np.ndarray, list[str]]:
    labels = design.values(expression)
    if isinstance(labels, pd.Categorical):
        labels = design.with_learnt_levels(expression, labels)
        if len(labels.categories) != 2:
            raise InputError(
                f"The bernoulli family needs two outcomes, and {expression.text} has "
                f"{len(labels.categories):,}: {', '.join(map(repr, labels.categories[:5]))}"
            )
        note = (
            f"The model gives the probability that {expression.text} is {labels.categories[1]!r}."
        )
        return labels.codes.astype(np.int64), [note]
    values = design.vector(expression)
    if (bad := (values != 0) & (values != 1)).any():
        raise InputError(
            f"{design.where(bad.argmax())}: {expression.text} is {values[bad][0]:g}, not 0 or 1. "
            "For counts out of a total, write cbind(successes, failures) with the binomial family."
        )
    return values.astype(np.int64), []


def inverse_link(family: Family, eta: np.ndarray) -> np.ndarray:
    """The mean, or for the binomial family the probability."""
    if family == "gaussian":
        return eta
    return expit(eta) if family in ("bernoulli", "binomial") else np.exp(eta)


def simulate(
    family: Family,
    mean: np.ndarray,
    dispersion: np.ndarray,
    trials: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """One new observation for each entry of `mean`."""
    if family == "gaussian":
        return rng.normal(mean, dispersion)
    if family in ("bernoulli", "binomial"):
        return rng.binomial(trials, mean)
    if family == "negative_binomial":
        mean = rng.gamma(dispersion, mean / dispersion)
    return rng.poisson(np.minimum(mean, 1e18))  # NumPy's limit
