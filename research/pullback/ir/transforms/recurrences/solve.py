"""Lowers a scan, trying each rewrite of this folder on its carries before a plain loop."""

from collections.abc import Sequence

from pullback.ir.graph import Node
from pullback.ir.transforms.loops import Recurrence, Shortcut
from pullback.ir.transforms.recurrences import buffers
from pullback.ir.transforms.recurrences.scaled_products import scaled_products
from pullback.ir.transforms.recurrences.squares import squared_carry


def solve(
    recurrence: Recurrence, outputs: Sequence[Node], may_unroll: bool
) -> tuple[dict[Node, Node], dict[Node, Node]]:
    """The last value of each carry, by its placeholder, and the values of each output.

    If the caller `may_unroll` the scan or the one around it, `OuterPositions` tells it to.
    """
    f, emitted, finals = recurrence.f, list(outputs), {}
    vectors = [carry for carry in recurrence.waiting if carry.start.size > 1]
    if f.passes.in_place and vectors:
        # Counters first: they give the positions.
        recurrence.solve_without_loops([c for c in recurrence.waiting if c not in vectors])
        for placeholder in [carry.placeholder for carry in vectors]:
            if found := buffers.in_place(recurrence, placeholder, emitted, may_unroll):
                finals[placeholder], emitted = found
    shortcuts: list[Shortcut] = [scaled_products] if f.passes.scaled_products else []
    recurrence.solve(*shortcuts, *([squared_carry] if f.passes.squared_carries else []))
    last = {placeholder: past.final(f) for placeholder, past in recurrence.histories.items()}
    last |= {placeholder: final() for placeholder, final in finals.items()}
    return last, dict(zip(outputs, recurrence.stack(emitted), strict=True))
