"""Many evaluations of a graph as one, which is what `vmap` does in JAX."""

from collections.abc import Mapping, Sequence

from pullback.ir.graph import Batch, Build, Node, between


def batch(f: Build, roots: Sequence[Node], rows: Mapping[Node, Node], count: int) -> list[Node]:
    """Each root's `count` values end to end, given those of the nodes `rows`."""
    members = Batch(f, count, dict(rows))
    for node in between(rows, roots):
        if node not in rows:
            with f.at(node.origin):
                members.stacked[node] = node.operation.batch(f, node, members)
    return [members.stack(root) for root in roots]
