"""`s()` and `t2()`: splines as mixed-model terms, with free lines and weights of one prior sd."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from pullback.errors import InputError
from pullback.regression.formulas.design import Design
from pullback.regression.prior_choice import SCALE
from pullback.regression.prior_text import rescaled
from pullback.regression.priors import Prior, sample_scalar
from pullback.regression.scaling import leverage
from pullback.regression.terms.splines import learn_spline, spline_columns
from pullback.regression.terms.surface import Surface
from pullback.regression.terms.term import WIDTH, Draws, Effect, Part, Scope

DEFAULT_SIZES = (10, 30)  # of s() in one and two variables, as in mgcv
MARGIN_SIZE, MAX_TENSOR = 5, 400
_BASES = ("tp", "cr", "cc")


class Smooth(Surface):
    """`s(x, k, bs, by)` or `s(x, z, k, by)`. `knots` are the two ends of a cycle."""

    defaults = {"k": None, "bs": "tp", "knots": None}

    def check_options(self) -> None:
        size, basis, ends = self.options.values()
        self.require(basis != "re", f"write a group's effects as (1 | {self.inputs[0].text})")
        self.require(basis in _BASES, "the basis is not supported. bs is 'tp', 'cr' or 'cc'")
        self.require(not isinstance(size, list), "k is one number")
        if len(self.inputs) > 1:
            self.require(basis == "tp", "only bs='tp' takes two variables. Use t2() for others")
            self.require(size != 3, "k must be at least 4")
        pair = isinstance(ends, list) and [type(end) in (int, float) for end in ends] == [True] * 2
        usable = ends is None or (pair and basis == "cc" and 0 < ends[1] - ends[0] < np.inf)
        self.require(usable, "knots are the two ends of a cycle, as in bs='cc', knots=c(0, 24)")

    def shape(self, x: np.ndarray, learnt: dict[str, Any], design: Design) -> list[Part]:
        size, basis, ends = self.options.values()
        if not learnt:
            within = not ends or ends[0] <= x.min() <= x.max() <= ends[1]
            self.require(within, f"the values, {x.min():g} to {x.max():g}, lie beyond the knots")
            size = _size(self, x, size, DEFAULT_SIZES[x.shape[1] - 1])
            learnt |= learn_spline(x, basis, size, ends or ())
        lines, columns, beyond = spline_columns(learnt, x)
        design.mark_beyond(self.text, beyond)
        names = [f"[{variable.text}]" for variable in self.inputs] if x.shape[1] > 1 else [""]
        return [Curve("", dict(zip(names, lines.T, strict=False)), columns, x)]

    def notes(self, design: Design, alone: set[str]) -> list[str]:
        notes = super().notes(design, alone)
        if self.options["bs"] == "cc" and not self.options["knots"]:
            x = design.vector(self.inputs[0])
            notes.append(
                f"As in mgcv, {self.text} takes {x.min():g} and {x.max():g} for the same point of "
                "its cycle. To give other ends, as for months, write knots=c(0.5, 12.5)."
            )
        return notes


class Tensor(Surface):
    """`t2(x, z, k, bs, by)`, of Wood, Scheipl and Faraway (2013), for variables in unlike units.

    It has the products of two splines' columns, with a prior sd for each way to penalise them: in
    both variables, in the first alone, and in the second alone.
    """

    defaults = {"k": None, "bs": "cr"}

    def check_options(self) -> None:
        self.require(len(self.inputs) == 2, "t2() takes two variables. For one, write s()")
        known = all(basis in _BASES for basis in self.each("bs"))
        self.require(known, "the basis is not supported. bs is 'tp', 'cr' or 'cc'")
        count = np.prod([size or MARGIN_SIZE for size in self.each("k")])
        self.require(count <= MAX_TENSOR, f"the product of the two k is over {MAX_TENSOR}")

    def shape(self, x: np.ndarray, learnt: dict[str, Any], design: Design) -> list[Part]:
        margins, free = [], {"": np.ones(len(x))}
        for k, (size, basis) in enumerate(zip(self.each("k"), self.each("bs"), strict=True)):
            own, key = x[:, [k]], f"margin {k}"
            if key not in learnt:
                learnt[key] = learn_spline(own, basis, _size(self, own, size, MARGIN_SIZE))
            lines, columns, beyond = spline_columns(learnt[key], own)
            design.mark_beyond(self.text, beyond)
            margins.append([columns, np.insert(lines / learnt[key]["scale"], 0, 1, axis=1)])
            text = self.inputs[k].text
            free |= {f"{name}:{text}": v * line for name, v in free.items() for line in lines.T}

        def centred(key: str, columns: np.ndarray) -> Any:
            return columns - learnt.setdefault(f"mean of {key}", columns.mean(axis=0).tolist())

        free = {f"[{name[1:]}]": centred(name, column) for name, column in free.items() if name}
        blocks = (functools.reduce(_products, pair) for pair in itertools.product(*margins))
        parts: list[Part] = []
        for k, block in enumerate(itertools.islice(blocks, 3), 1):
            block = centred(f"block {k}", block)
            size = learnt.setdefault(f"size of block {k}", float(np.sqrt(block.var(axis=0).sum())))
            parts.append(Curve(f"[{k}]", {} if parts else free, block / size, x))
        return parts


def _products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray(first[:, :, None] * second[:, None]).reshape(len(first), -1)


def _size(term: Surface, x: np.ndarray, given: int | None, default: int) -> int:
    """The number of basis functions, which the points `x` must be able to tell apart."""
    count, least = len(np.unique(x, axis=0)), 2 + x.shape[1]
    size = given or min(default, count)
    if not least <= size <= count:
        raise InputError(
            f"formula: {term.text} needs {max(size, least)} distinct values, and there are "
            f"{count}. Lower k, or make it a plain term."
        )
    spread = np.linalg.matrix_rank(x - x.mean(axis=0), rtol=1e-9) == x.shape[1]
    term.require(spread, "the points lie on a line. Smooth one of the variables")
    return size


@dataclass(frozen=True, eq=False)
class Curve(Part):
    """A spline's columns that share a prior sd, at the `points` of (rows, variables)."""

    points: np.ndarray

    def effect(self, scope: Scope) -> "Wiggle":
        name, default = scope.prefix + self.name, Prior("student_t", (3, 0, WIDTH * scope.unit))
        # Far-out rows set the wiggle's size, which grows as the distance to the power 3/2.
        wider = float(np.prod(leverage(self.points, False))) ** 1.5
        keys = [f"sds({name})", *scope.keys("sds")]
        prior = scope.shared.priors.choose(keys, SCALE, default, wider)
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
