"""From the terms of an objective to the graph of its value and gradient."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Node, Origin, Stage, order
from pullback.ir.operations.leaves import Param
from pullback.ir.operations.with_gradient import without_surrogates
from pullback.ir.passes import Passes
from pullback.ir.transforms.commoning import carry_common_values
from pullback.ir.transforms.reverse import add_shares, vjp
from pullback.ir.transforms.rewrites import totals
from pullback.ir.transforms.rewrites.dense_covariance import dense_covariance
from pullback.ir.transforms.rewrites.gaussian import sufficient_statistics
from pullback.ir.transforms.rewrites.merge_rows import merge_rows
from pullback.ir.transforms.rewrites.prune import prune
from pullback.ir.transforms.rewrites.vectorise import vectorise


@dataclass(frozen=True)
class Differentiated:
    value: Node  # -inf where a guard fails
    gradient: Node
    guards: Sequence[Node]


def differentiate(f: Builder, terms: Sequence[Node], params: Sequence[Node]) -> Differentiated:
    """The sum of all elements of `terms`, and its gradient by `params`, which tile the input."""
    objective = totals.Objective([totals.Summand(t, np.ones(1)) for t in terms if t.size])
    f.after_pass("lowering", objective.roots)
    for rewrite in _rewrites(f.passes):
        objective = rewrite(f, objective)
        f.after_pass(rewrite.__name__, objective.roots)
    total = totals.add_up(f, objective.summands)
    # A rewrite may read several of `params` as one.
    starts = {n: n.operation.offset for n in order([total]) if isinstance(n.operation, Param)}
    shares = zip(starts.values(), vjp(f, [total], [f.const(1.0)], [*starts]), strict=True)
    with f.at(Origin(stage=Stage.CHAIN)):
        gradient = add_shares(f, [*shares], sum(param.size for param in params))
    value = totals.guarded(f, total, objective.guards)
    value, gradient = without_surrogates(f, [value, gradient])
    if f.passes.identities:
        value, gradient = carry_common_values(f, [value, gradient])
    f.after_pass("reverse", [value, gradient])
    return Differentiated(value, gradient, objective.guards)


Rewrite = Callable[[Builder, totals.Objective], totals.Objective]


def _rewrites(passes: Passes) -> Iterator[Rewrite]:
    push_down: list[Rewrite] = [totals.push_down] if passes.identities else []
    yield from (_on_roots(prune), *push_down)
    if passes.vectorise:
        yield vectorise
    if passes.sufficient_statistics:
        yield from (sufficient_statistics, _on_roots(prune), *push_down)
    if passes.merge_rows or passes.sort_rows:
        yield from (_on_roots(merge_rows), *push_down)
    if passes.dense_covariance:
        yield dense_covariance


def _on_roots(rewrite: Callable[[Builder, Sequence[Node]], list[Node]]) -> Rewrite:
    """A rewrite of the objective, from one of nodes that keeps the value of each."""

    @functools.wraps(rewrite)
    def on_objective(f: Builder, objective: totals.Objective) -> totals.Objective:
        return objective.rewritten(functools.partial(rewrite, f))

    return on_objective
