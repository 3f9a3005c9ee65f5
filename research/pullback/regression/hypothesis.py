"""`Fit.hypothesis`: the evidence for a claim about the parameters, as brms gives it."""

import ast
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pullback.bayes.posterior.draws import Draws, interval
from pullback.errors import InputError, nearest
from pullback.regression.bayes_factor import NotEstimable, linear_form, savage_dickey
from pullback.regression.formulas.expression import Expression
from pullback.regression.formulas.functions import STATEFUL
from pullback.regression.formulas.syntax import function_of, mark_builtins, read_formulas

COLUMNS = ("mean", "sd", "lower", "upper", "evidence_ratio", "probability")

_RELATION = re.compile(r"([<>]=?|==?)")
_RESPELT = {"**": r"(?:\*\*|\^)", "'": "['\"]"}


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
        patterns = {name: _spellings(name) for name in sorted(names, key=len, reverse=True)}

        def position(found: re.Match[str]) -> str:
            typed = found[1] or found[2]
            alike = (name for name, own in patterns.items() if re.fullmatch(own, typed))
            return f"`#{names.index(typed if typed in names else next(alike))}`"

        listed = "|".join(patterns.values())
        marked = re.sub(rf"`({listed})`|(?<![\w.])({listed})(?!\w|\.|\s*\()", position, str(text))
        if len(parts := _RELATION.split(marked)) != 3 or not all(map(str.strip, parts)):
            raise InputError(f'hypothesis: {text!r} needs one of <, > and =, as in "x > 0".')
        for word in re.findall(r"(?<![\w.#])[^\W\d][\w.:]*+(?:\[[^\]]*\])?+(?!\s*\()", marked):
            if word != "pi":
                hint = nearest(word, names) or " Use the names of the summary's rows."
                raise InputError(f"hypothesis: the fit has no parameter {word!r}.{hint}")
        try:
            tree = read_formulas(f"y ~ ({parts[0]}) - ({parts[2]})")[0][0][1]
            mark_builtins([tree], ["pi"])
            difference = Expression(tree)
        except InputError:
            raise InputError(
                f"hypothesis: cannot read {text!r}. It may hold the names of the summary's rows, "
                "numbers, arithmetic and functions such as exp and abs."
            ) from None
        # Such a call is a misspelt row, or else it would summarise the draws.
        misspelt = {"I", *STATEFUL}.intersection(map(function_of, ast.walk(tree)))
        if misspelt or {own[0] for own, _ in difference.columns} != {"#"}:
            raise InputError(f"hypothesis: {text!r} is not about the rows of the fit's summary.")
        return cls(str(text), difference, parts[1][0], names)

    def points(self, draws: Draws) -> np.ndarray:
        """(draws, parameters), of those that it names."""
        return np.column_stack([draws[self.names[int(key[1:])]].ravel() for key in self._keys])

    def at(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(self.difference.evaluate(lambda k, _: points[:, self._keys.index(k)], {}))

    @property
    def _keys(self) -> list[str]:
        return list(dict(self.difference.columns))


def _spellings(name: str) -> str:
    """A pattern for a row's name. A call may be typed as in the formula, such as `I(x^2)`."""
    if "(" not in name:
        return re.escape(name)
    tokens = re.findall(r"\w+|\*\*|\S", name.strip())
    return r"\s*".join(_RESPELT.get(token, re.escape(token)) for token in tokens)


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
        if not np.isfinite(values := claim.at(claim.points(draws))).all():
            raise InputError(f"hypothesis: {claim.text!r} is not a finite number at some draws.")
        if claim.relation == "=":
            ratio = _bayes_factor(claim, draws, priors())
            probability = ratio / (1 + ratio)
        else:
            probability = float(np.mean(values > 0 if claim.relation == ">" else values < 0))
            ratio = probability / (1 - probability) if probability < 1 else np.inf
        shares = interval((0.95 if claim.relation == "=" else 0.9) if level is None else level)
        lower, upper = np.quantile(values, shares)
        rows[label] = values.mean(), values.std(), lower, upper, ratio, probability
    return pd.DataFrame(rows.values(), pd.Index(rows, name="hypothesis"), COLUMNS)


def _bayes_factor(claim: Claim, draws: Draws, priors: tuple[Draws, Draws] | None) -> float:
    """That of an equality, or NaN with a warning that says why."""
    try:
        before, wider = map(claim.points, priors) if priors else (np.zeros(1), None)
        if wider is None or not np.allclose(before, wider, 1e-6, 1e-9 * before.std(axis=0)):
            raise NotEstimable(
                "would be set by the width of a default prior. Give priors for its parameters."
            )
        linear = linear_form(claim.at, before)
        return savage_dickey(linear(claim.points(draws)), linear(before))
    except NotEstimable as cause:
        warnings.warn(f"The evidence ratio of {claim.text!r} {cause}", stacklevel=4)
        return np.nan
