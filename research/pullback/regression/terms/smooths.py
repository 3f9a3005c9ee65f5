"""Penalised splines as mixed-model terms: a free straight line, and weights with one prior sd.

The basis is the thin plate regression spline of Wood (2003), which is mgcv's default. In one
dimension its penalty is the integral of the squared second derivative.
"""

import ast
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

from pullback.errors import InputError
from pullback.regression.formulas.design import Design
from pullback.regression.formulas.expression import MAX_BASIS, Expression
from pullback.regression.formulas.syntax import arguments_of, text_of
from pullback.regression.prior_choice import SCALE
from pullback.regression.prior_text import rescaled
from pullback.regression.priors import Prior, sample_scalar
from pullback.regression.terms.term import WIDTH, Draws, Effect, Part, Scope, Special

DEFAULT_SIZE = 10
MOST_KNOTS = 200
CHUNK_ROWS = 8192


class Smooth(Special):
    """`s(variable, k, bs, by)`. `size` is None where the formula leaves it open."""

    def __init__(self, call: ast.Call) -> None:
        text = text_of(call)
        if len(call.args) != 1:
            raise InputError(f"formula: {text} is not supported. A smooth has one variable.")
        given = arguments_of(call, ("x", "k", "bs", "by"))
        size, basis = (getattr(given.get(name), "value", given.get(name)) for name in ("k", "bs"))
        if size is not None and (type(size) is not int or not 3 <= size <= MAX_BASIS):
            raise InputError(f"formula: in {text}, k must be a whole number from 3 to {MAX_BASIS}.")
        if basis not in (None, "tp", "cr"):
            raise InputError(f"formula: the basis of {text} is not supported. bs is 'tp' or 'cr'.")
        self.variable, self.size, self.basis = Expression(given["x"]), size, str(basis or "tp")
        self.by = Expression(given["by"]) if "by" in given else None
        self.variables = (self.variable, *([self.by] if self.by else []))
        self.text = f"s({self.variable.text})" + (f":{self.by.text}" if self.by else "")

    def parts(self, design: Design) -> list["Curve"]:
        return _curves(design, self)

    def notes(self, design: Design, alone: set[str]) -> list[str]:
        if not self.by or alone >= dict(self.by.columns).keys() or len(self.parts(design)) == 1:
            return []
        return [
            f"The curves of {self.text} share one mean. Add {self.by.text} as a term to give each "
            "its own."
        ]


class Curve(Part):
    """One smooth, or one level's."""

    def effect(self, scope: Scope) -> "Wiggle":
        name, default = scope.prefix + self.name, Prior("student_t", (3, 0, WIDTH * scope.unit))
        prior = scope.shared.priors.choose([f"sds({name})", *scope.keys("sds")], SCALE, default)
        suffix = scope.shared.suffix("w")
        return Wiggle(name, self.basis, rescaled(prior, 1 / scope.unit), suffix, scope.unit)


@dataclass(frozen=True, eq=False)
class Wiggle(Effect):
    """A smooth's penalised columns. Its sites are `sds` and `w`, each followed by `suffix`."""

    name: str
    basis: np.ndarray  # (rows, weights)
    scale_prior: Prior
    suffix: str
    unit: float

    @property
    def parameters(self) -> list[str]:
        return [f"sds({self.name})"]

    def site_names(self) -> dict[str, str]:
        return {f"w{self.suffix}": self.name}

    def add_to(self, eta: Any, sampled: dict[str, Any]) -> Any:
        scale = sample_scalar(f"sds{self.suffix}", self.scale_prior)
        standard = dist.Normal().expand([self.basis.shape[1]]).to_event(1)
        return eta + jnp.matmul(self.basis, scale * numpyro.sample(f"w{self.suffix}", standard))

    def in_user_units(self, draws: Draws) -> Draws:
        sds = self.unit * draws.pop(f"sds{self.suffix}")
        weights = sds[..., None] * draws.pop(f"w{self.suffix}")
        return {f"sds({self.name})": sds, f"b({self.name})": weights}


def _curves(design: Design, term: Smooth) -> list[Curve]:
    """A smooth's columns on a design's rows: one curve, or one for each level of its `by`.

    As in mgcv, a curve sums to zero over the fitted rows, unless a number multiplies it.
    """
    x = design.vector(term.variable)
    learnt = design.learnt(f"{term.text}, k={term.size}, bs={term.basis}")
    if not learnt:
        learnt |= _learn(x, term)
    if (beyond := (x < learnt["lower"]) | (x > learnt["upper"])).any():
        design.beyond_knots[term.text] = beyond
    line = x - learnt["centre"]
    basis = _radial(line / learnt["scale"], *map(np.array, (learnt["knots"], learnt["weights"])))
    basis -= _with_constant(line / learnt["scale"]) @ np.array(learnt["trend"])
    if term.by is None:
        return [Curve(term.text, {term.text: line}, basis)]

    by = design.values(term.by)
    if isinstance(by, pd.Categorical):
        by = design.with_learnt_levels(term.by, by)
        masks = {str(level): np.asarray(by == level) for level in by.categories}
    elif learnt.setdefault("logical", term.by.is_logical(design.is_logical)):
        masks = {"False": by == 0, "True": by != 0}
    else:
        by = design.vector(term.by)
        size = learnt.setdefault("by_scale", float(np.sqrt(np.mean(by**2))) or 1.0)
        free = {term.by.text: by, term.text: by * line}
        return [Curve(term.text, free, by[:, None] / size * basis)]
    named = {f"{term.text}[{level}]": mask for level, mask in masks.items()}
    return [Curve(name, {name: line * mask}, basis * mask[:, None]) for name, mask in named.items()]


def _learn(x: np.ndarray, term: Smooth) -> dict[str, Any]:
    """The knots and weights that define a smooth's basis, as plain data.

    On `x`, its columns are orthogonal to the line and to each other, and their mean squares sum to
    1.
    """
    distinct = np.unique(x)
    size = term.size or min(DEFAULT_SIZE, len(distinct))
    if not 3 <= size <= len(distinct):
        raise InputError(
            f"formula: {term.text} needs {max(size, 3)} distinct values of {term.variable.text}, "
            f"and there are {len(distinct)}. Lower k, or make it a plain term."
        )
    centre, scale = float(x.mean()), float(x.std())
    count = size if term.basis == "cr" else min(len(distinct), MOST_KNOTS)
    knots = (np.quantile(distinct, np.linspace(0, 1, count)) - centre) / scale
    values, vectors = np.linalg.eigh(np.abs(knots[:, None] - knots) ** 3)
    largest = np.argsort(-np.abs(values))[:size]
    values, vectors = values[largest], vectors[:, largest]
    natural = np.linalg.qr(vectors.T @ _with_constant(knots), "complete")[0][:, 2:]
    penalties, directions = np.linalg.eigh(natural.T * values @ natural)
    usable = penalties > 1e-13 * penalties.max()  # Knots that nearly coincide give rounding error.
    weights = vectors @ natural @ directions[:, usable] / np.sqrt(penalties[usable])

    z = (x - centre) / scale
    basis = _radial(z, knots, weights)
    trend = np.linalg.lstsq(_with_constant(z), basis)[0]
    _, sizes, rotation = np.linalg.svd(basis - _with_constant(z) @ trend, full_matrices=False)
    change = rotation.T * np.sqrt(len(x) / np.sum(sizes**2))
    # The sign of a singular vector is arbitrary, and a fit's table may be read on another machine.
    change *= np.where((basis - _with_constant(z) @ trend)[x.argmax()] @ change < 0, -1, 1)
    arrays = {"knots": knots, "weights": weights @ change, "trend": trend @ change}
    numbers = {"centre": centre, "scale": scale, "lower": x.min(), "upper": x.max()}
    return {name: np.asarray(value).tolist() for name, value in (numbers | arrays).items()}


def _radial(z: np.ndarray, knots: np.ndarray, weights: np.ndarray) -> np.ndarray:
    distinct, codes = np.unique(z, return_inverse=True)
    pieces = np.split(distinct, range(CHUNK_ROWS, len(distinct), CHUNK_ROWS))
    return np.vstack([np.abs(piece[:, None] - knots) ** 3 @ weights for piece in pieces])[codes]


def _with_constant(z: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(z)), z])
