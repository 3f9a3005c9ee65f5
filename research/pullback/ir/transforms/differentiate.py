"""From the terms of an objective to the graph of its value and gradient."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Node, Origin, Stage
from pullback.ir.transforms.reverse import vjp
from pullback.ir.transforms.rewrites import totals
from pullback.ir.transforms.rewrites.gaussian import sufficient_statistics
from pullback.ir.transforms.rewrites.merge_rows import merge_rows
from pullback.ir.transforms.rewrites.prune import prune


@dataclass(frozen=True)
class Differentiated:
    value: Node  # -inf where a guard fails
    gradient: Node
    guards: Sequence[Node]


def differentiate(f: Builder, terms: Sequence[Node], params: Sequence[Node]) -> Differentiated:
    """The sum of all elements of `terms`, and its gradient by `params`, which tile the input."""
    objective = _rewrite(
        f, totals.Objective([totals.Summand(t, np.ones(1)) for t in terms if t.size])
    )
    total = totals.add_up(f, objective.summands)
    adjoints = vjp(f, [total], [f.const(1.0)], params)
    with f.at(Origin(stage=Stage.CHAIN)):
        gradient = f.concat(adjoints)
    return Differentiated(totals.guarded(f, total, objective.guards), gradient, objective.guards)


def _rewrite(f: Builder, objective: totals.Objective) -> totals.Objective:
    def pushed(objective: totals.Objective) -> totals.Objective:
        return totals.push_down(f, objective) if f.passes.identities else objective

    objective = pushed(objective.rewritten(functools.partial(prune, f)))
    if f.passes.sufficient_statistics:
        objective = sufficient_statistics(f, objective)
        objective = pushed(objective.rewritten(functools.partial(prune, f)))
    if f.passes.merge_rows or f.passes.sort_rows:
        objective = pushed(objective.rewritten(functools.partial(merge_rows, f)))
    return objective
