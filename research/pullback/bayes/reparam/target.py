"""A log density as a graph, in coordinates that can be exchanged for others."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pullback.bayes.model.density import Density
from pullback.bayes.reparam.priors import plainly, priors_among, summands
from pullback.bayes.reparam.structure import of_unknown_scale
from pullback.ir.build import Builder
from pullback.ir.codegen.instructions import walk
from pullback.ir.codegen.program import Program
from pullback.ir.graph import Node, order
from pullback.ir.transforms.rewrites.prune import prune

_IMPUTED = "_unobserved"  # how NumPyro's `obs_mask` ends the name of its latent site


@dataclass(frozen=True)
class Target:
    """The sum of `terms`, as a function of the leaves in `sites`.

    `point` is the model's own flat vector, and `gaps` add up to the model's log density there less
    this one. Both may also read `noise`, which is standard normal. `positions` says where in the
    model's vector a site's leaf lies, and `priors` which of the terms are the site's prior.
    The prior of a site in `bounded` is placed on that function of its leaf, and the sites in
    `ordered` are positive and increasing.
    """

    f: Builder
    sites: Mapping[str, Node]
    positions: Mapping[str, np.ndarray]
    priors: Mapping[str, Sequence[int]]
    terms: Sequence[Node]
    point: Node
    gaps: Sequence[Node] = ()
    noise: Sequence[Node] = ()
    notes: Sequence[str] = ()
    expanded: Sequence[Node] = ()  # the same sum as `terms`, in a form that can lose digits
    bounded: Mapping[str, Node] = dataclasses.field(default_factory=dict)
    ordered: Sequence[str] = ()

    def with_own_builder(self) -> "Target":
        """So that threads can share a target, and what one builds never depends on another's."""
        return dataclasses.replace(self, f=Builder(self.f.passes))

    def prior(self, site: str) -> list[Node]:
        return [self.terms[number] for number in self.priors[site]]

    @functools.cached_property
    def effects(self) -> dict[str, Node]:
        """The sites of unknown scale."""
        priors = {leaf: self.prior(name) for name, leaf in self.sites.items()}
        found = of_unknown_scale(priors, self.terms)
        return {name: leaf for name, leaf in self.sites.items() if leaf in found}

    def own(self, points: np.ndarray) -> np.ndarray:
        """The leaves' entries, end to end, in rows of the model's vectors."""
        return points[:, np.concatenate([self.positions[name] for name in self.sites])]

    def largest_first(self) -> list[str]:
        return sorted(self.sites, key=lambda name: -self.sites[name].size)

    def substituted(self, new: Mapping[Node, Node]) -> "Target":
        point, *rest = self.f.substitute([self.point, *self.terms, *self.gaps], new)
        count = len(self.terms)
        return dataclasses.replace(self, point=point, terms=rest[:count], gaps=rest[count:])

    def pieces(self, leaves: Sequence[Node], joined: Node) -> dict[Node, Node]:
        """For each leaf, its part of a vector that holds them end to end."""
        starts = itertools.accumulate((leaf.size for leaf in leaves), initial=0)
        pairs = zip(leaves, starts, strict=False)
        return {leaf: self.f.slice(joined, start, leaf.size) for leaf, start in pairs}

    def as_inputs(self, leaves: Sequence[Node]) -> dict[Node, Node]:
        """For each leaf, its part of a program's input."""
        starts = itertools.accumulate((leaf.size for leaf in leaves), initial=0)
        pairs = zip(leaves, starts, strict=False)
        return {leaf: self.f.param(start, leaf.size) for leaf, start in pairs}


def as_written(density: Density) -> Target:
    """The model's own coordinates, less the entries that `obs_mask` leaves unused."""
    sites, terms, passes = density.graph()
    f, traced, priors = Builder(passes), density.source.traced, dict[str, list[int]]()
    by_key = {key: term for key, term in terms.items() if term.size}
    factors = set(density.source.names("factor"))
    parts, others = list[Node](), list[int]()
    for (_, name), term in zip(by_key, plainly(f, list(by_key.values())), strict=True):
        for part in summands(f, term) if name in factors else [term]:
            (priors.setdefault(name, []) if name in sites else others).append(len(parts))
            parts.append(part)
    parts, bounded = prune(f, parts), {}
    for name, (node, found) in priors_among(sites, [parts[number] for number in others]).items():
        priors.setdefault(name, []).extend(others[number] for number in found)
        if node is not sites[name]:
            bounded[name] = node
    positions = {name: at.ravel() for name, at in traced.split(np.arange(traced.size)).items()}
    target = Target(
        f,
        sites,
        positions,
        {name: priors.get(name, []) for name in sites},
        parts,
        f.concat(list(sites.values())),
        bounded={name: node for name, node in bounded.items() if not str(name).endswith(_IMPUTED)},
    )
    for name in sites:
        if str(name).endswith(_IMPUTED):
            target = _without_unused(target, name)
    return target


def _without_unused(target: Target, name: str) -> Target:
    f, leaf = target.f, target.sites[name]
    used = np.full(leaf.size, leaf in target.terms)
    for node in order(target.terms):
        for arg, read in node.operation.reads(node, None) if leaf in node.args else ():
            if arg is leaf:
                used[slice(None) if read is None else read] = True
    count = int(used.sum())
    if used.all() or (not count and len(target.sites) == 1):
        return target
    kept = f.placeholder(count) if count else f.const([])
    whole = f.gather(f.concat([kept, f.const(0.0)]), np.where(used, np.cumsum(used) - 1, count))
    note = f"Not sampled: the {leaf.size - count:,} entries of {name} that obs_mask leaves unused."
    return dataclasses.replace(
        target.substituted({leaf: whole}),
        sites={key: node for key, node in {**target.sites, name: kept}.items() if node.size},
        positions={**target.positions, name: target.positions[name][used]},
        notes=[*target.notes, note],
    )


def gradient_cost(program: Program) -> float:
    """Rough nanoseconds."""
    work = sum(iterations * (5 + 0.25 * each.length) for each, iterations in walk(program.body))
    return work + 0.15 * len(program.constants)


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 5:,} more" if len(names) > 6 else ""
    return ", ".join(map(str, names[:5] if more else names)) + more
