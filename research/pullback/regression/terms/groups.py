"""Grouping terms, `(x | g)`: each level has effects b = diag(tau) L z, with z ~ N(0, 1).

They are non-centred, and the sampler centres them as far as their data call for. Groups are
indexed, so that no indicator matrix is ever built.
"""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from pullback.errors import InputError
from pullback.regression.formulas.design import Design
from pullback.regression.formulas.expression import Terms
from pullback.regression.prior_choice import CORRELATION, SCALE, PriorChoice
from pullback.regression.prior_text import rescaled
from pullback.regression.priors import LKJ, Prior, sample_vector
from pullback.regression.scaling import Scaling, leverage
from pullback.regression.terms.known_covariance import known_levels
from pullback.regression.terms.term import Draws, Effect, OnRows, Scope

CONCENTRATION = 2.0
FAR = 3.0  # standard deviations from a predictor's mean at which zero is no longer near its data
TOO_FAR = 10.0  # and those at which a slope and an intercept at zero are all but one effect
MAX_EFFECTS = 50


@dataclass(frozen=True)
class GroupTerm:
    """`(effects | columns)`: one covariance matrix, and a level for each combination seen.

    Terms with the same `tie`, the p of `(1 | p | g)`, share that matrix. `cov` names a known
    covariance between the levels. Unless `correlated`, the matrix is diagonal.
    """

    effects: Terms
    columns: tuple[str, ...]
    tie: str | None = None
    cov: str | None = None
    correlated: bool = True

    @property
    def identity(self) -> object:
        """Equal for two spellings of one term."""
        effects = frozenset(tuple(variable.text for variable in term) for term in self.effects)
        return frozenset(self.columns), effects, self.cov


def grouped(effects: Terms, groupings: Terms, independent: bool) -> Iterator[GroupTerm]:
    """The grouping terms of `(effects | groupings)`, or of `||` if they are `independent`.

    As in lme4, `||` separates terms, and the columns of one factor stay correlated.
    """
    blocks = [(term,) for term in effects] if independent else [effects]
    for grouping, block in itertools.product(filter(None, groupings), blocks):
        yield GroupTerm(block, tuple(variable.columns[0][0] for variable in grouping))


@dataclass(frozen=True)
class GroupLayout:
    """One grouping term. Each level is a label from each of the term's columns.

    Tied terms each list the `effects` of all, among which their own start at `first`. A new level's
    covariance is that of the effects times `variance`.
    """

    name: str
    effects: list[str]
    levels: list[tuple[str, ...]]
    first: int = 0
    variance: float = 1.0
    correlated: bool = True

    @property
    def sd_names(self) -> list[str]:
        return [f"sd({self.name}:{effect})" for effect in self.effects]

    @property
    def effect_names(self) -> list[str]:
        return [f"b({self.name}:{effect})" for effect in self.effects]

    @property
    def cor_names(self) -> dict[tuple[int, int], str]:
        pairs = itertools.combinations(enumerate(self.effects if self.correlated else ()), 2)
        return {(i, j): f"cor({self.name}:{a},{b})" for (i, a), (j, b) in pairs}

    def covariance_root(self, draws: Draws) -> np.ndarray:
        """(chains, draws, effects, effects): an R for which R R' is the effects' covariance."""
        sd = np.stack([draws[name] for name in self.sd_names], axis=-1)
        correlation = np.tile(np.eye(len(self.effects)), (*sd.shape[:-1], 1, 1))
        for (i, j), name in self.cor_names.items():
            correlation[..., i, j] = correlation[..., j, i] = draws[name]
        # Not Cholesky, which fails on correlations that round to one.
        values, vectors = np.linalg.eigh(correlation)
        return sd[..., None] * vectors * np.sqrt(np.maximum(values, 0))[..., None, :]


@dataclass(frozen=True, eq=False)
class Grouping(Effect):
    """One grouping term. Its sites are `tau`, `L` and `z`, each followed by `suffix`.

    Tied terms differ only in their `design` and in `group.first`.
    """

    term: GroupTerm
    group: GroupLayout
    codes: np.ndarray  # (rows,) in 0 .. levels - 1
    design: np.ndarray  # (rows, effects); a column of ones gives intercepts
    scale_priors: Sequence[Prior]  # one per effect
    concentration: float | None  # of the LKJ prior; None without correlations
    suffix: str
    scaling: Scaling
    unit: float
    between: np.ndarray | None = None  # a root of the levels' known covariance

    @property
    def levels(self) -> int:
        return len(self.group.levels)

    @property
    def site(self) -> str:
        """The site of the standardised effects."""
        return f"z{self.suffix}"

    def site_names(self) -> dict[str, str]:
        return {self.site: f"the effects of {self.group.name}"}

    def add_to(self, eta: Any, sampled: dict[str, Any]) -> Any:
        if self.site not in sampled:
            sampled[self.site] = self._sample()
        for k, column in enumerate(self.design.T, self.group.first):
            eta = eta + sampled[self.site][:, k][self.codes] * column
        return eta

    def _sample(self) -> Any:
        count = len(self.scale_priors)
        tau = sample_vector(f"tau{self.suffix}", self.scale_priors)
        factor = np.eye(count)
        if self.concentration is not None:
            factor = numpyro.sample(f"L{self.suffix}", dist.LKJCholesky(count, self.concentration))
        root = tau[:, None] * factor
        standard = dist.Normal().expand([self.levels, count]).to_event(2)
        z = numpyro.sample(self.site, standard)
        return jnp.matmul(z if self.between is None else jnp.matmul(self.between, z), root.T)

    def root(self, draws: Draws) -> np.ndarray:
        """diag(tau) L, the Cholesky factor of the effects' covariance in standard units."""
        tau = draws[f"tau{self.suffix}"]
        return tau[..., None] * draws.get(f"L{self.suffix}", np.eye(tau.shape[-1]))

    def in_user_units(self, draws: Draws) -> Draws:
        group, scaling = self.group, self.scaling
        # The effects are z @ standard, so their covariance is standard.T @ standard.
        standard = self.root(draws).mT
        root = self.unit * scaling.undo(standard)
        sd = np.linalg.norm(root, axis=-2)
        named = {name: sd[..., i] for i, name in enumerate(group.sd_names)}
        for (i, j), name in group.cor_names.items():
            named[name] = np.sum(root[..., i] * root[..., j], axis=-1) / sd[..., i] / sd[..., j]
        effects = np.moveaxis(draws.pop(self.site) @ standard, -1, 0)
        effects = effects if self.between is None else effects @ self.between.T
        for effect, scale in zip(effects, scaling.scale, strict=True):
            effect *= self.unit / scale
        for own in scaling.blocks:  # This is `scaling.undo`, without a copy of the draws.
            for k in own.start + np.flatnonzero(scaling.centre[own]):
                effects[own.start] -= scaling.centre[k] * effects[k]
        return named | dict(zip(group.effect_names, effects, strict=True))

    def standardised(self, reported: Draws, draws: Draws) -> np.ndarray:
        """The draws of `site` again, from the reported effects and the model's other `draws`."""
        effects = np.stack([reported[name] for name in self.group.effect_names], axis=-1)
        if self.between is not None:  # Its columns are orthogonal.
            effects = (effects.mT @ (self.between / np.sum(self.between**2, axis=0))).mT
        return np.linalg.solve(self.unit * self.root(draws), self.scaling.redo(effects).mT).mT


def grouping(
    term: GroupTerm, scope: Scope, terms: Sequence[GroupTerm], earlier: Sequence[Grouping]
) -> Grouping:
    """One of a predictor's grouping `terms` on the fitted rows, with its priors."""
    shared, priors = scope.shared, scope.shared.priors
    columns, matrix = shared.design.matrix(term.effects)
    effects = [scope.prefix + name for name in columns]
    codes, levels = shared.design.groups(term.columns)
    between, variance = None, 1.0
    if term.cov:
        codes, levels, between = known_levels(shared.design, term.cov, term.columns[0])
        variance = float(f"{np.sum(between**2) / len(levels):.9g}")
    title = _name(term, effects, [own.group for own in earlier])
    group = GroupLayout(title, effects, levels, 0, variance, term.correlated)
    _check(group)

    cor_keys, sd_keys = (scope.keys(f"{sort}({group.name})", sort) for sort in ("cor", "sd"))
    # Centring leaves a correlated term's likelihood as it is, but moves the point at which
    # the priors speak. So it is done only where zero, as in a year, is far from the data.
    varies = np.ptp(matrix, axis=0) > 0
    distances = np.abs(matrix.mean(axis=0)) / np.where(varies, matrix.std(axis=0), np.inf)
    far, name = distances.max() > FAR, columns[distances.argmax()]
    beside = any(() in own.effects for own in terms if {*own.columns} == {*term.columns})
    cor_keys = [f"cor({group.name})", "cor"] if term.tie else cor_keys
    intercept = f"sd({group.name}:{scope.prefix}Intercept)"
    given = priors.given([intercept, *sd_keys, *cor_keys])
    chosen = priors.stored or priors.given([intercept, *sd_keys])
    if centred := bool(() in term.effects and term.correlated and far and not given):
        shared.notes.append(
            f"The priors of {intercept} and {cor_keys[0]} apply at the predictors' means."
        )
    elif beside and distances.max() > TOO_FAR and not chosen:
        raise InputError(
            f"formula: {name} lies so far from 0 that {group.name}'s slopes would need huge "
            f"intercepts, which the default priors forbid. Write center({name}) in the grouping "
            "term, or give a prior for sd."
        )
    elif far and (beside or term.tie):
        shared.notes.append(
            f"The priors of {group.name}'s effects apply where {name} is 0, far from the data, and "
            f"may hold its slopes near 0. For priors at its mean, write center({name})."
        )
    scaling, scale_priors = Scaling.of(matrix, centred), []
    scaling = replace(scaling, scale=scaling.scale * variance**0.5)
    each = group.sd_names, scaling.scale / scope.unit, leverage(matrix, False)
    for name, scale, wider in zip(*each, strict=True):
        prior = priors.choose([name, *sd_keys], SCALE, Prior("exponential", (scale,)), wider)
        scale_priors.append(rescaled(prior, scale))
    concentration = None if term.tie else _concentration(group, cor_keys, priors)
    standard = scaling.apply(matrix), scale_priors, concentration
    return Grouping(term, group, codes, *standard, shared.suffix("z"), scaling, scope.unit, between)


def tied(groupings: Sequence[Grouping], priors: PriorChoice) -> dict[Grouping, Grouping]:
    """For each of a model's groupings that has a tie, the one that shares its covariance matrix."""
    blocks: dict[object, list[Grouping]] = {}
    for own in groupings:
        if own.term.tie:
            blocks.setdefault((own.term.tie, own.term.columns), []).append(own)
    found = {}
    for block in blocks.values():
        group = replace(block[0].group, effects=[e for own in block for e in own.group.effects])
        _check(group)
        if len({own.term.cov for own in block}) > 1 or len({*group.effects}) < len(group.effects):
            raise InputError(
                f"formula: the terms of {group.name} that {block[0].term.tie} ties must have the "
                "same cov and different effects."
            )
        scales = np.concatenate([own.scaling.scale / own.unit for own in block])
        centres = np.concatenate([own.scaling.centre for own in block])
        ends = itertools.accumulate((len(own.group.effects) for own in block), initial=0)
        spans = tuple(slice(*own) for own in itertools.pairwise(ends))
        whole = replace(
            block[0],
            scale_priors=[prior for own in block for prior in own.scale_priors],
            concentration=_concentration(group, [f"cor({group.name})", "cor"], priors),
            scaling=Scaling(centres, scales, spans),
            unit=1.0,
        )
        for own in block:
            first = group.effects.index(own.group.effects[0])
            found[own] = replace(whole, group=replace(group, first=first), design=own.design)
    return found


def _concentration(group: GroupLayout, keys: list[str], priors: PriorChoice) -> float | None:
    if not group.cor_names:
        return None
    return priors.choose(keys, CORRELATION, Prior(LKJ, (CONCENTRATION,))).arguments[0]


def _name(term: GroupTerm, effects: list[str], earlier: Sequence[GroupLayout]) -> str:
    """The columns' names, numbered as in lme4 if an earlier term has one of these effects."""
    name, copies = ":".join(term.columns), 0
    while any(g.name == name and set(g.effects) & set(effects) for g in earlier):
        copies += 1
        name = f"{':'.join(term.columns)}.{copies}"
    return name


def _check(group: GroupLayout) -> None:
    if len(group.levels) < 2:
        raise InputError(f"formula: {group.name} has one level, and a grouping needs two.")
    if len(group.effects) > MAX_EFFECTS:
        raise InputError(
            f"formula: {group.name} has {len(group.effects)} correlated effects, over the "
            f"limit of {MAX_EFFECTS}. Write (1 | g:f) in place of (f | g) for a factor f."
        )


class GroupDraws:
    """One grouping term's share of a predicted linear predictor."""

    def __init__(
        self, term: GroupTerm, group: GroupLayout, design: Design, draws: Draws, seed: int
    ) -> None:
        self._group, self._seed = group, seed
        self._matrix = design.matrix(term.effects)[1]
        self._codes, self._levels = design.groups(term.columns)
        self._known = {level: k for k, level in enumerate(group.levels)}
        self._effects = [draws[name].reshape(-1, len(group.levels)) for name in group.effect_names]
        count = len(group.effects)
        self._root = group.covariance_root(draws).reshape(-1, count, count) * group.variance**0.5

    def added_to(self, eta: OnRows) -> OnRows:
        return lambda rows: eta(rows) + self._on(rows)

    def _on(self, rows: slice) -> np.ndarray:
        present, codes = np.unique(self._codes[rows], return_inverse=True)
        effects = np.stack([self._of(self._levels[code]) for code in present], axis=1)
        columns = enumerate(self._matrix[rows].T, self._group.first)
        return np.asarray(sum(effects[k][codes] * x[:, None] for k, x in columns))

    def _of(self, level: tuple[str, ...]) -> np.ndarray:
        """One level's effects, as (effects, draws). A new level's are seeded by its name."""
        if level in self._known:
            return np.array([effect[:, self._known[level]] for effect in self._effects])
        name = json.dumps([self._seed, self._group.sd_names, level]).encode()
        rng = np.random.default_rng(int.from_bytes(hashlib.sha256(name).digest()))
        return np.einsum("dij,dj->id", self._root, rng.standard_normal(self._root.shape[:2]))
