"""`Fit.hypothesis`: the evidence for a claim about the parameters, as brms gives it."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pullback.bayes.posterior.draws import Draws, interval
from pullback.errors import InputError, nearest
from pullback.regression.formulas.expression import Expression
from pullback.regression.formulas.syntax import read_formulas

COLUMNS = ("mean", "sd", "lower", "upper", "evidence_ratio", "probability")

_RELATION = re.compile(r"([<>]=?|==?)")


@dataclass(frozen=True)
class Claim:
    """That `difference`, the left side less the right, is above 0, below it, or equal to it."""

    text: str
    difference: Expression
    relation: str
    names: list[str]  # the parameters, which the expression knows by their positions

    @classmethod
    def read(cls, text: object, names: list[str]) -> "Claim":
        """The summary's names hold brackets and operators, so they are set aside before parsing."""
        listed = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        marked = re.sub(
            rf"`({listed})`|(?<![\w.])({listed})(?!\w|\.|\s*\()",
            lambda found: f"`#{names.index(found[1] or found[2])}`",
            str(text),
        )
        if len(parts := _RELATION.split(marked)) != 3 or not all(map(str.strip, parts)):
            raise InputError(f'hypothesis: {text!r} needs one of <, > and =, as in "x > 0".')
        for word in re.findall(r"(?<![\w.#])[^\W\d][\w.:]*+(?:\[[^\]]*\])?+(?!\s*\()", marked):
            if word != "pi":
                hint = nearest(word, names) or " Use the names of the summary's rows."
                raise InputError(f"hypothesis: the fit has no parameter {word!r}.{hint}")
        try:
            formulas, _ = read_formulas(f"y ~ I(({parts[0]}) - ({parts[2]}))")
            difference = Expression(formulas[0][1])
        except InputError:
            raise InputError(
                f"hypothesis: cannot read {text!r}. It may hold the names of the summary's rows, "
                "numbers, arithmetic and functions such as exp and abs."
            ) from None
        if not difference.columns or not all(own[0] == "#" for own, _ in difference.columns):
            raise InputError(f"hypothesis: {text!r} is not about the rows of the fit's summary.")
        return cls(str(text), difference, parts[1][0], names)

    def on(self, draws: Draws) -> np.ndarray:
        values = self.difference.evaluate(
            lambda key, _: draws[self.names[int(key[1:])]].ravel(), {}
        )
        if not np.isfinite(values).all():
            raise InputError(f"hypothesis: {self.text!r} is not a finite number at some draws.")
        return np.asarray(values)


def hypothesis(
    claims: str | Sequence[str] | Mapping[str, str],
    names: list[str],
    draws: Draws,
    level: float | None,
    priors: Callable[[], tuple[Draws, Draws] | None],
) -> pd.DataFrame:
    """See `Fit.hypothesis`. `priors` gives prior draws, and the same under wider defaults."""
    texts = [claims] if isinstance(claims, str) else claims
    labelled = texts if isinstance(texts, Mapping) else {text: text for text in texts}
    rows = {}
    for label, text in labelled.items():
        claim = Claim.read(text, names)
        values = claim.on(draws)
        if claim.relation == "=":
            ratio = _savage_dickey(claim, values, priors())
            probability = ratio / (1 + ratio)
        else:
            probability = float(np.mean(values > 0 if claim.relation == ">" else values < 0))
            ratio = probability / (1 - probability) if probability < 1 else np.inf
        shares = interval((0.95 if claim.relation == "=" else 0.9) if level is None else level)
        rows[label] = [
            values.mean(),
            values.std(),
            *np.quantile(values, shares),
            ratio,
            probability,
        ]
    return pd.DataFrame(rows.values(), pd.Index(rows, name="hypothesis"), COLUMNS)


def _savage_dickey(claim: Claim, values: np.ndarray, priors: tuple[Draws, Draws] | None) -> float:
    """The Bayes factor for a difference of 0: its posterior density there, over its prior one."""
    before, wider = map(claim.on, priors) if priors else (np.zeros(1), None)
    if wider is None or not np.allclose(before, wider, 1e-6, 1e-9 * before.std()):
        cause = "would be set by the width of a default prior. Give priors for its parameters."
    elif not np.quantile(before, 0.002) - 1e-3 * before.std() < 0 < np.quantile(before, 0.998):
        cause = "cannot be estimated, as the prior has next to no mass there."
    else:
        bounded = bool(before.min() >= 0)
        return _density_at_zero(values, bounded) / _density_at_zero(before, bounded)
    warnings.warn(f"The evidence ratio of {claim.text!r} {cause}", stacklevel=4)
    return np.nan


def _density_at_zero(values: np.ndarray, mirrored: bool) -> float:
    """By a Gaussian kernel of Silverman's width. Values that end at 0 are `mirrored` there."""
    values = np.append(values, -values) if mirrored else values
    spread = min(values.std(), np.ptp(np.quantile(values, [0.25, 0.75])) / 1.34)
    width = 0.9 * spread * len(values) ** -0.2
    return float(np.mean(np.exp(-((values / width) ** 2) / 2)) / width / np.sqrt(2 * np.pi))
