"""Integrate out the effects in which the log density is quadratic.

The integral is the density at the conditional mean, times det(Q)^-1/2. Written so, nothing large
is subtracted, an error in the mean enters squared, and the gradient needs no reverse pass through
the mean. No term is singled out as prior or likelihood: masks, scales and further normal terms
only change Q and b, and any other use of a site rules it out.

The `expanded` form is the density at zero, plus b' Q^-1 b / 2. With crossed groups it takes half
the passes over the rows, but its two parts cancel, so it is used only where warm-up draws allow.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pullback.bayes.reparam.affine import Expansion, Symbols, TooCostly
from pullback.bayes.reparam.conditional import Conditional, plan, require_narrow
from pullback.bayes.reparam.ordering import Ordering
from pullback.bayes.reparam.quadratic import Product, Quadratic, collect
from pullback.bayes.reparam.structure import factors, jointly_polynomial
from pullback.bayes.reparam.target import Target, listed
from pullback.ir.graph import Node, between, order
from pullback.ir.transforms.reverse import vjp

# The nanoseconds that may be added to a gradient: so many times its cost, and so many more.
_TIMES, _MORE = 8.0, 20_000.0
_HALF = 0.5 - 1e-15  # so that rounding never makes a remote point look better than it is
_TRIED_ALONE = 6  # sites, if not all can be integrated out together
_FOR_COEFFICIENTS = 1500.0  # nanoseconds that sites of known scale may add


class _Choice(NamedTuple):
    names: list[str]
    quadratic: Quadratic
    ordering: Ordering
    slope: Node


def integrate_out(target: Target, cost: float) -> Target:
    """`cost` is that of the model's gradient. The target is returned as it is if nothing pays."""
    if not target.effects:
        return target
    names = {target.sites[name]: name for name in target.largest_first()}
    normal = [
        names[leaf]
        for leaf in jointly_polynomial(list(names), target.terms, degree=2)
        if _products([leaf], target.prior(names[leaf]))
    ]
    effects = [name for name in normal if name in target.effects]
    if not effects:
        return target
    symbols, budget = Symbols(target.f), _TIMES * cost + _MORE
    choice = _attempt(target, symbols, effects, budget)
    if choice is None and len(effects) > 1:
        for name in effects[:_TRIED_ALONE]:
            if (more := [*(choice.names if choice else ()), name]) != effects:
                choice = _attempt(target, symbols, more, budget) or choice
    elif choice:
        # With few groups, an intercept and the groups' scale make a funnel of their own. The mean
        # of centred effects stays: its pivot is a difference that cancels as their scale shrinks.
        means = set(order(term for name in effects for term in target.prior(name)))
        others = [n for n in normal if n not in effects and target.sites[n] not in means]
        if others and choice.ordering.cost < _FOR_COEFFICIENTS:
            choice = _attempt(target, symbols, effects + others, _FOR_COEFFICIENTS) or choice
    return _integrated(target, symbols, choice) if choice else target


def _products(leaves: Sequence[Node], terms: Sequence[Node]) -> dict[Node, tuple[Node, Node]]:
    varying = dict.fromkeys(between(leaves, terms))
    return {node: sides for node in varying if (sides := factors(node, varying))}


def _attempt(target: Target, symbols: Symbols, names: list[str], budget: float) -> _Choice | None:
    f, leaves = target.f, [target.sites[name] for name in names]
    size, whole = (sum(leaf.size for leaf in each) for each in (leaves, target.sites.values()))
    budget *= min(1, 3 * size / whole)  # what remains may be as hard as the whole was
    if size == whole:
        return None
    squares = _products(leaves, target.terms)
    adjoints = slopes(target, target.terms, [*squares, *leaves])
    try:
        residuals = Expansion(symbols, leaves, [side for both in squares.values() for side in both])
        weighted = [
            Product(*residuals.spread(sides), f("mul", weight, -2.0))
            for sides, weight in zip(squares.values(), adjoints, strict=False)
        ]
        require_narrow(weighted, budget)
        quadratic = collect(symbols, residuals.size, weighted)
        slope = f.concat(adjoints[len(squares) :])
        return _Choice(names, quadratic, plan(quadratic, budget), slope)
    except TooCostly:
        return None


def slopes(target: Target, terms: Sequence[Node], nodes: Sequence[Node]) -> list[Node]:
    """The derivatives of the terms' sum by each of `nodes`, with the others held."""
    f = target.f
    return vjp(f, terms, [f.const(np.ones(term.size)) for term in terms], nodes)


def _integrated(target: Target, symbols: Symbols, choice: _Choice) -> Target:
    f, leaves = target.f, [target.sites[name] for name in choice.names]
    conditional = Conditional(symbols, choice.quadratic, choice.ordering, choice.slope)
    noise = f.placeholder(choice.quadratic.size)
    at_mean = f.substitute(target.terms, target.pieces(leaves, f("detach", conditional.value())))
    (point,) = f.substitute([target.point], target.pieces(leaves, conditional.value(noise)))
    at_zero = f.substitute(target.terms, {leaf: f.zeros(leaf.size) for leaf in leaves})
    rises = [f("mul", rise, _HALF) for rise in conditional.rises]
    note = (
        f"Integrated out {listed([name for name in target.sites if name in choice.names])} "
        f"({noise.size:,} parameters), then drew them from their exact conditional."
    )
    return dataclasses.replace(
        target,
        sites={name: leaf for name, leaf in target.sites.items() if name not in choice.names},
        terms=[*at_mean, *conditional.log_scales],
        expanded=[*at_zero, *rises, *conditional.log_scales],
        point=point,
        gaps=[f("mul", f("square", noise), -0.5), *(f("neg", s) for s in conditional.log_scales)],
        noise=[noise],
        notes=[*target.notes, note],
    )
