"""Coordinates in which a bounded site is linear, except right next to its bounds.

A random walk on a bounded site is Gaussian in the constrained values, and far from it in their
logits or logarithms. So the sampler's coordinate t is the value itself, as a share of the interval,
until it is within a few widths w of a bound:

    logit = log softplus(t / w) - log softplus((1 - t) / w),    or    log = log(w softplus(t / w)).

NumPyro moves a positive ordered vector by the logarithms of its log ratios. If the first entry is a
scale near zero and the second is well known, that is a thin curved ridge. So such a vector moves by
the logarithms of its increments, as in Stan. Each map is a bijection, and its Jacobian is counted.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from pullback.bayes.model.density import Density
from pullback.bayes.reparam.target import Target
from pullback.ir.build import Builder
from pullback.ir.graph import Node, between
from pullback.ir.transforms.reverse import vjp

_ORDERED_SHAPES = [(size,) for size in range(2, 17)]
_WIDTH, _WIDEST = 0.5, 0.05  # of a typical entry's standard deviation; of an interval


class Straightened:
    """The `bounded` sites of `joint` in such coordinates, with widths from the model's `points`.

    `linear` is `joint` in them as if the bounds were not near, and `points` are in them too.
    `inverse` has each coordinate in terms of the old leaf, nearly.
    """

    def __init__(self, joint: Target, points: np.ndarray) -> None:
        f, lines = joint.f, dict[Node, Node]()
        self._leaves, self.inverse = dict[Node, Node](), dict[Node, Node]()
        self.points = points.copy()
        self._log_slopes: list[Node] = []
        for name, node in joint.bounded.items():
            leaf, at = joint.sites[name], joint.positions[name]
            links = {each.op for each in between([leaf], [node]) if leaf in each.args}
            if not links & {"logistic", "exp"}:
                continue
            is_interval = "logistic" in links
            link = expit if is_interval else np.exp
            # What moves all entries alike is left out: beside a bound, it must not bend them.
            values = link(points[:, at])
            spread = float(np.median((values - values.mean(axis=1, keepdims=True)).std(axis=0)))
            width = min(_WIDTH * spread or _WIDEST, _WIDEST if is_interval else math.inf)
            old, self.inverse[leaf] = _maps(f, leaf, width, is_interval)
            self._leaves[leaf] = old
            self._log_slopes.append(f("log", *vjp(f, [old], [f.const(np.ones(leaf.size))], [leaf])))
            self.points[:, at] = [_at(f, self.inverse[leaf], leaf, row) for row in points[:, at]]
            first, second = (_at(f, node, leaf, np.full(leaf.size, x)) for x in (0.0, 1.0))
            slope = (second - first) / (link(1.0) - link(0.0))
            lines[node] = f("add", f("mul", leaf, slope), first - slope * link(0.0))
        for name in joint.ordered:
            leaf, at = joint.sites[name], joint.positions[name]
            self._leaves[leaf], self.inverse[leaf], log_slopes = _by_increments(f, leaf)
            self._log_slopes.append(log_slopes)
            self.points[:, at] = [_at(f, self.inverse[leaf], leaf, row) for row in points[:, at]]
        self.linear = self.applied(joint, lines)

    def applied(self, target: Target, others: dict[Node, Node] | None = None) -> Target:
        if not self._leaves:
            return target
        moved = target.substituted(self._leaves | (others or {}))
        gaps = [*moved.gaps, *(target.f("neg", each) for each in self._log_slopes)]
        return dataclasses.replace(moved, terms=[*moved.terms, *self._log_slopes], gaps=gaps)


def positive_ordered(density: Density, names: Sequence[str]) -> list[str]:
    """Those of the sites whose values are the exponentials of an ordered vector."""
    if not (short := [n for n in names if density.sites[n] in _ORDERED_SHAPES]):
        return []
    x = np.sin(np.arange(density.size) + 1.0) / 2
    own, values = density.source.traced.split(x), density.constrain(x[None], short)
    steps = {name: np.append(own[name][0], np.exp(own[name][1:])) for name in short}
    return [
        name
        for name in short
        if values[name][0].shape == own[name].shape
        and np.allclose(values[name][0], np.exp(steps[name].cumsum()), 1e-9, 0)
    ]


def _by_increments(f: Builder, x: Node) -> tuple[Node, Node, Node]:
    """As `_maps`, and the logarithms of the first one's slopes."""
    first, rest, sums = f.slice(x, 0, 1), f.slice(x, 1, x.size - 1), np.tri(x.size)
    totals = f.matvec(sums, f("exp", x))
    old = f("log", f("log1p", f("div", f("exp", rest), f.slice(totals, 0, rest.size))))
    log_slopes = f("sub", f("sub", rest, f("log", f.slice(totals, 1, rest.size))), old)
    logs = f.matvec(sums[:-1], f.concat([first, f("exp", rest)]))
    new = f("add", logs, f("log", f("expm1", f("exp", rest))))
    return f.concat([first, old]), f.concat([first, new]), log_slopes


def _maps(f: Builder, x: Node, width: float, is_interval: bool) -> tuple[Node, Node]:
    """The old coordinate if `x` is the new, and the new one if it is the old."""

    def log_ramp(t: Node) -> Node:
        return f("log", f("softplus", ratio := f("div", t, width), f("exp_neg_abs", ratio)))

    def excess(value: Node) -> Node:
        """What the ramp's inverse adds to a distance from the bound."""
        return f("mul", f("log", f("neg", f("expm1", f("div", value, -width)))), width)

    if not is_interval:
        value = f("exp", x)
        return f("add", log_ramp(x), math.log(width)), f("add", value, excess(value))
    share, rest = (f("div", 1.0, f("add", f("exp", f("mul", x, s)), 1.0)) for s in (-1.0, 1.0))
    new = f("add", share, f("sub", excess(share), excess(rest)))
    return f("sub", log_ramp(x), log_ramp(f("sub", 1.0, x))), new


def _at(f: Builder, node: Node, leaf: Node, values: np.ndarray) -> np.ndarray:
    return np.asarray(f.substitute([node], {leaf: f.const(values)})[0].value)
