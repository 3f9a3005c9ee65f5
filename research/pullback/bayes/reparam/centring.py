"""Partial centring of location-scale sites, learned from warm-up draws.

Whatever the model does with its effects is replaced by a quadratic in each linear predictor, with
the slope and curvature that it had at those draws. With the prior, that gives an approximate
conditional normal, and the sampler moves in its standard coordinates. For one effect of prior
scale s, whose data have precision h and point to t,

    e = (u - (m / s² + h t) / q) sqrt(q),    q = 1 / s² + h.

That is the non-centred (u - m) / s where s² h is small and the centred u where it is large,
however the model was written. The map is a bijection and its Jacobian is counted, so a poor
approximation costs efficiency only.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from pullback.bayes.reparam import affine
from pullback.bayes.reparam.affine import NO_VARIABLE, Entries, Expansion, Symbols, TooCostly
from pullback.bayes.reparam.bounded import Straightened
from pullback.bayes.reparam.conditional import Conditional, plan, require_narrow
from pullback.bayes.reparam.coordinates import program_of, run_rows
from pullback.bayes.reparam.fixed_basis import FixedBasis, without_wide_rows
from pullback.bayes.reparam.marginal import slopes
from pullback.bayes.reparam.quadratic import Product, Quadratic, collect
from pullback.bayes.reparam.structure import factors, is_linear, jointly_polynomial
from pullback.bayes.reparam.target import Target, listed
from pullback.ir.graph import Node, between, order
from pullback.ir.operations.elementwise import Elementwise
from pullback.ir.transforms.loops import Loop

_FOLLOWED = 48  # parameters in a predictor that the effects' means follow; others are averaged
_FEW = 350  # effects, up to which the coefficients beside them are centred too
_SHARED = 64  # effects in a typical row of a predictor
_LONG = 32  # entries of a site of known scale, from which its correlations are taken out
# A Gaussian process has too many scales for a fixed basis, and mixes badly weight by weight. So
# where nothing else fits, a factor may take this multiple of the budget, up to these nanoseconds.
_STRETCH, _SMALL_DENSE = 2.5, 70_000.0


class Budget(NamedTuple):
    """The nanoseconds that centring may add to a gradient with little loss, and at most."""

    cheap: float
    most: float


class Form(NamedTuple):
    """It `is_whole` if it takes out all the correlations between the effects.

    It `is_close` if it follows the scales, or they vary too little for that to matter.
    """

    is_whole: bool
    is_close: bool


class Residual(NamedTuple):
    """Near its peak, a prior is -precision / 2 times the product of the two `sides`."""

    sides: tuple[Node, Node]
    precision: Node


class _Predictor(NamedTuple):
    """The means over the draws of each row's slope and curvature, and of each entry."""

    entries: Entries
    slope: np.ndarray
    curvature: np.ndarray
    parts: np.ndarray


def location_scale_sites(joint: Target, among: Sequence[str]) -> list[str]:
    """Those that can be centred together. None is another's scale.

    They have an unknown scale, or are long and have a prior that links their entries.
    """
    joint = Straightened(joint, np.zeros((1, joint.point.size))).linear
    large = [name for name in among if name in joint.effects or joint.sites[name].size >= _LONG]
    candidates = [name for name in large if name in joint.effects or _links(joint, name)]
    candidates.sort(key=lambda name: -joint.sites[name].size)
    kept = _together(joint, [name for name in candidates if _residuals(joint, name)])
    effects = [name for name in large if name in kept]
    few = effects and sum(joint.sites[name].size for name in effects) <= _FEW
    return _together(joint, effects + _coefficients(joint, effects, among)) if few else effects


def _together(joint: Target, names: Sequence[str]) -> list[str]:
    """Those on which no prior's precision depends, and in which all the priors' sides are affine.

    Of two that multiply each other, the earlier is kept.
    """
    residuals = [each for name in names for each in _residuals(joint, name)]
    precisions = set(order(each.precision for each in residuals))
    leaves = [joint.sites[name] for name in names if joint.sites[name] not in precisions]
    kept = jointly_polynomial(leaves, [side for r in residuals for side in r.sides], degree=1)
    return [name for name in names if joint.sites[name] in kept]


def _coefficients(joint: Target, effects: Sequence[str], among: Sequence[str]) -> list[str]:
    """Small sites of known scale that are only added to the effects' predictors.

    With few groups, an intercept and the groups' scale make a funnel of their own.
    """
    leaves, found = [joint.sites[name] for name in effects], list[str]()
    theirs = set(order(term for name in effects for term in joint.prior(name)))
    terms = [term for term in joint.terms if term not in theirs]
    predictors, room = set(_predictors(leaves, terms)), _FOLLOWED
    for name in [n for n in among if n not in joint.effects and n not in joint.bounded][:_FOLLOWED]:
        leaf, prior = joint.sites[name], joint.prior(name)
        if leaf in theirs or leaf.size > room or not _residuals(joint, name):
            continue
        others = [term for term in terms if term not in prior]
        if between([leaf], others) and set(_predictors([*leaves, leaf], others)) == predictors:
            found, leaves, terms, room = [*found, name], [*leaves, leaf], others, room - leaf.size
    return found


def _links(joint: Target, name: str) -> bool:
    """Whether the site's prior joins its entries, as a walk's does."""
    leaf = joint.sites[name]
    nodes = between([leaf], [side for each in _residuals(joint, name) for side in each.sides])
    return any(n is not leaf and not isinstance(n.operation, Elementwise) for n in nodes)


def _residuals(joint: Target, name: str) -> list[Residual]:
    """Normal, Student's t and Cauchy priors are functions of a square, and Laplace's of a size."""
    f, prior = joint.f, joint.prior(name)
    linear, kernels = {joint.sites[name]}, []
    for node in between(linear, prior):
        varying = [arg in linear for arg in node.args]
        if factors(node, linear) or (any(varying) and node.op == "abs"):
            kernels.append(node)
        elif any(varying) and is_linear(node, varying):
            linear.add(node)
    # The sampler differentiates the precision, and the gradient of a loop has no gradient.
    kernels = [
        kernel
        for kernel in kernels
        if not any(isinstance(node.operation, Loop) for node in between([kernel], prior))
    ]
    peak = {kernel: f.zeros(kernel.size) for kernel in kernels}
    return [
        Residual((k.args[0], k.args[-1]), f("square", w) if k.op == "abs" else f("mul", w, -2.0))
        for k, w in zip(kernels, f.substitute(slopes(joint, prior, kernels), peak), strict=True)
    ]


def centre(
    joint: Target, target: Target, sites: Sequence[str], points: np.ndarray, budget: Budget
) -> tuple[Target, Node, Form]:
    """`target` with `sites` centred, its leaves in terms of the old ones, and the form of that.

    `joint` is the target before anything was integrated out, and `points` are the model's vectors.
    Raises `TooCostly` if no form of it fits the `budget`.
    """
    bounded = {name: node for name, node in joint.bounded.items() if name in sites}
    straight = Straightened(dataclasses.replace(joint, bounded=bounded).with_own_builder(), points)
    joint, points = straight.linear, straight.points
    target = straight.applied(dataclasses.replace(target, f=joint.f))
    f, symbols, leaves = joint.f, Symbols(joint.f), [joint.sites[name] for name in sites]
    # A prior that two sites share is counted once.
    residuals = list({r.sides: r for name in sites for r in _residuals(joint, name)}.values())
    sides = [side for each in residuals for side in each.sides]
    own = set(between(sides, [term for name in sites for term in joint.prior(name)]))
    others = [term for term in joint.terms if term not in own]
    nodes = _predictors(leaves, others)
    expansion = Expansion(symbols, leaves, [*nodes, *sides])
    products = [Product(*expansion.spread(each.sides), each.precision) for each in residuals]
    # Effects that all share the rows, as a wide regression's do, gain nothing one by one.
    rows = [Product(expansion[node], expansion[node], node) for node in nodes]
    if shared := [each for each in rows if np.median(each.widths()) > _SHARED]:
        require_narrow(shared, budget.most)
    predictors = _measure(joint, symbols, leaves, others, {n: expansion[n] for n in nodes}, points)
    evaluate = functools.partial(_at, joint, points)
    conditional, is_whole = _affordable(symbols, leaves, products, predictors, budget, evaluate)

    standard = [f.placeholder(leaf.size) for leaf in leaves]
    gone = {
        leaf: f.const(points[:, joint.positions[name]].mean(axis=0))
        for name, leaf in joint.sites.items()
        if name not in target.sites
    }
    value, inverse, *log_scales = f.substitute(
        [
            conditional.value(f.concat(standard)),
            conditional.standard(f.concat(leaves)),
            *conditional.log_scales,
        ],
        gone,
    )
    # Else the map would not be affine in them, and `log_scales` would not be its Jacobian.
    assert not between(leaves, [value, *log_scales])
    moved = target.substituted(target.pieces(leaves, value))
    centred = dataclasses.replace(
        moved,
        sites={**target.sites, **dict(zip(sites, standard, strict=True))},
        terms=[*moved.terms, *log_scales],
        gaps=[*moved.gaps, *(f("neg", each) for each in log_scales)],
        notes=[*target.notes, f"Reparameterised {listed(list(sites))} by partial centring."],
    )
    pieces = target.pieces(leaves, *f.substitute([inverse], straight.inverse))
    pieces = straight.inverse | pieces
    form = Form(is_whole, isinstance(conditional, Conditional) or conditional.is_close)
    return centred, f.concat([pieces.get(leaf, leaf) for leaf in target.sites.values()]), form


def _predictors(leaves: Sequence[Node], terms: Sequence[Node]) -> list[Node]:
    """The last affine functions of the leaves. Every path from a leaf to a term crosses one."""
    nodes = between(leaves, terms)
    varying, ends = set(nodes), set(terms)
    while True:
        linear, stops = set(leaves), set(ends)
        for node in nodes:
            inputs = [arg for arg in node.args if arg in varying]
            open_inputs = linear.issuperset(inputs) and ends.isdisjoint(inputs)
            if open_inputs and is_linear(node, (arg in varying for arg in node.args)):
                linear.add(node)
            else:
                stops.update(linear.intersection(inputs))
        if stops == ends:
            return [node for node in nodes if node in linear and node in ends]
        ends = stops


def _measure(
    joint: Target,
    symbols: Symbols,
    leaves: Sequence[Node],
    terms: Sequence[Node],
    predictors: dict[Node, Entries],
    points: np.ndarray,
) -> list[_Predictor]:
    """Curvature is a secant over one standard deviation, with random signs to part the rows."""
    if not predictors:
        return []
    f, nodes = joint.f, list(predictors)
    entries = affine.stacked(list(predictors.values()))
    variable, symbol, atom = affine.distinct(entries.variable, entries.symbol)
    atoms = f(
        "mul", f.gather(f.concat([f.const(1.0), *leaves]), variable + 1), symbols.node(symbol)
    )
    free = [f.placeholder(node.size) for node in nodes]
    gradient = slopes(joint, f.substitute(terms, dict(zip(nodes, free, strict=True))), free)
    outputs = _at(joint, points, *nodes, atoms)
    values, parts = outputs[:, : -atoms.size], outputs[:, -atoms.size :].mean(axis=0)[atom]
    program, x = program_of(joint, [*joint.sites.values(), *free], gradient), joint.own(points)
    with np.errstate(all="ignore"):
        steps = np.random.default_rng(0).choice([-1.0, 1.0], values.shape) * values.std(axis=0)
        here, there = (run_rows(program, np.hstack([x, v])) for v in (values, values + steps))
        secants = np.nan_to_num((here - there) / steps, posinf=0, neginf=0)
    means = here.mean(axis=0), np.maximum(secants.mean(axis=0), 0)
    rows = np.cumsum([node.size for node in nodes])[:-1]
    cuts = np.cumsum([len(each.row) for each in predictors.values()])[:-1]
    columns = [*(np.split(mean, rows) for mean in means), np.split(parts * entries.weight, cuts)]
    return list(map(_Predictor, predictors.values(), *columns))


def _at(joint: Target, points: np.ndarray, *nodes: Node) -> np.ndarray:
    return run_rows(program_of(joint, list(joint.sites.values()), nodes), joint.own(points))


def _affordable(
    symbols: Symbols,
    leaves: Sequence[Node],
    priors: Sequence[Product],
    predictors: Sequence[_Predictor],
    budget: Budget,
    evaluate: Callable[[Node], np.ndarray],
) -> tuple[Conditional | FixedBasis, bool]:
    """The data's precision between all effects if that is cheap, or within sites, or none."""
    f, sizes = symbols.f, [leaf.size for leaf in leaves]
    size = sum(sizes)
    priors, wide = without_wide_rows(priors)
    multipliers = _multipliers(symbols, size, predictors)
    for groups in (None, np.repeat(np.arange(len(sizes)), sizes), np.arange(size)):
        with suppress(TooCostly):
            data = [_misfit(symbols, each, groups) for each in predictors]
            products = [*priors, *(Product(rows, rows, f.const(weight)) for rows, weight in data)]
            require_narrow(products, 8 * budget.most)
            quadratic = collect(symbols, size, products)
            shift = affine.stacked([quadratic.shift, *_slopes(predictors)])
            quadratic = quadratic._replace(shift=affine.merged(shift))
            own = budget if groups is None else Budget(budget.cheap, budget.cheap)
            return _factored(symbols, quadratic, wide, multipliers, own, evaluate), groups is None
    raise TooCostly


def _factored(
    symbols: Symbols,
    quadratic: Quadratic,
    wide: Sequence[Product],
    multipliers: np.ndarray,
    budget: Budget,
    evaluate: Callable[[Node], np.ndarray],
) -> Conditional | FixedBasis:
    """In every gradient, which is exact, unless that is dear and once will do."""
    ordering = None
    with suppress(TooCostly):
        ordering = plan(quadratic, budget.most)
    if not ordering or wide or ordering.cost > budget.cheap:
        with suppress(TooCostly):
            fixed = FixedBasis(symbols, quadratic, wide, multipliers, evaluate, budget.most)
            if fixed.is_close or not ordering or ordering.cost > 4 * budget.cheap:
                return fixed
    ordering = ordering or plan(quadratic, min(_STRETCH * budget.most, _SMALL_DENSE))
    return Conditional(symbols, quadratic, ordering)


def _multipliers(symbols: Symbols, size: int, predictors: Sequence[_Predictor]) -> np.ndarray:
    """For each variable, the symbol that it has in all the predictors, or else one."""
    low, high = np.full(size, np.iinfo(int).max), np.full(size, -1)
    for each in predictors:
        _, variable, symbol, _ = each.entries.of_variables()
        np.minimum.at(low, variable, symbol)
        np.maximum.at(high, variable, symbol)
    return np.where(low == high, low, symbols.one)


def _misfit(
    symbols: Symbols, predictor: _Predictor, groups: np.ndarray | None
) -> tuple[Entries, np.ndarray]:
    """The predictor less its mean, and each row's precision.

    With `groups` of variables, each group's share of a row is a row of its own.
    """
    entries, precision = predictor.entries, predictor.curvature
    kept = entries.variable != NO_VARIABLE
    if groups is None:
        counts = np.bincount(entries.symbol[~kept])
        kept |= np.isin(entries.symbol, np.argsort(-counts, kind="stable")[:_FOLLOWED])
    entries, parts = entries.take(kept), predictor.parts[kept]
    if groups is not None:
        rows, _, labels = affine.distinct(entries.row, groups[entries.variable])
        entries, precision = entries._replace(row=labels), precision[rows]
    size = len(precision)
    none, one = np.full(size, NO_VARIABLE), np.full(size, symbols.one)
    mean = Entries(np.arange(size), none, one, -np.bincount(entries.row, parts, size))
    return affine.stacked([entries, mean]), precision


def _slopes(predictors: Sequence[_Predictor]) -> Iterator[Entries]:
    for each in predictors:
        row, variable, symbol, weight = each.entries.of_variables()
        yield Entries(variable, np.full(len(row), NO_VARIABLE), symbol, weight * each.slope[row])
