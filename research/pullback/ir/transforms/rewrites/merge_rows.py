"""Compute each distinct row once, in an order that turns gathers and scatters into runs.

op(a[i], b[j], data) = op(a[i'], b[j'], data')[labels], exactly, where the primed rows are one of
each kind. Applied to a whole term this merges rows, and the sum turns the last gather into
weights. Applied to a part, it computes per group what is constant per group.

Every elementwise node gets a frame: the partition whose rows it computes. It keeps its users'
frame unless its own is so much coarser that the work saved pays for a gather between the two.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from pullback.ir.build import Builder
from pullback.ir.graph import Node, order
from pullback.ir.operations.functions import OPERATIONS
from pullback.ir.operations.products import Matvec
from pullback.ir.operations.views import Gather
from pullback.ir.transforms.rewrites.costs import GATHER, INSTRUCTION, cost_per_row
from pullback.ir.transforms.rewrites.partitions import MIN_ROWS, Partition, Partitions

_WORTH_MERGING = 0.85  # the share of distinct rows under which weights and shorter loops win
_LONG_RUN = 8


@dataclass(eq=False)
class _Frame:
    """Connected nodes that compute the same rows in the same order."""

    partition: Partition | None
    nodes: list[Node] = field(default_factory=list)
    rows: np.ndarray | None = None  # the original row that each new row is; None if unchanged
    places: np.ndarray | None = None  # the new row that each original row is


def merge_rows(f: Builder, roots: Sequence[Node]) -> list[Node]:
    nodes = [node for node in order(roots) if node.value is None]
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for arg in node.args:
            users[arg].append(node)
    frames = _connect(_choose_partitions(f, nodes, users))
    for each in dict.fromkeys(frames.values()):
        _choose_order(f, each, frames, users)
        _remark(f, each)

    new: dict[Node, Node] = {}

    def at(node: Node, rows: np.ndarray | None) -> Node:
        """The given rows of the original node."""
        places = frames[node].places if node in frames else None
        index = rows if places is None else places if rows is None else places[rows]
        rebuilt = new.get(node, node)
        return rebuilt if index is None or node.size == 1 else f.gather(rebuilt, index)

    for node in nodes:
        frame = frames.get(node)
        with f.at(node.origin):
            if frame and frame.rows is not None and isinstance(node.operation, Matvec):
                new[node] = f.matvec(node.operation.matrix[frame.rows], at(node.args[0], None))
            elif frame and frame.rows is not None:
                args = [new[a] if frames.get(a) is frame else at(a, frame.rows) for a in node.args]
                new[node] = f.broadcast(f(node.op, *args), len(frame.rows))
            elif (
                node.op == "sum"
                and (inner := frames.get(node.args[0]))
                and inner.places is not None
            ):
                new[node] = f.sum(f("mul", new[node.args[0]], np.bincount(inner.places)))
            else:
                new[node] = f.remake(node, [at(arg, None) for arg in node.args])
    result = []
    for root in roots:
        with f.at(root.origin):
            result.append(at(root, None))
    return result


def _remark(f: Builder, frame: _Frame) -> None:
    last = max(frame.nodes, key=lambda node: node.id)
    rows, origin = f"{last.size:,} rows", last.origin
    if frame.partition is not None:
        f.note(f"equal rows merged: {rows} became {len(frame.partition):,}", origin)
    elif f.passes.merge_rows and _reads_data(frame):
        text = f"not merged: too few of its {rows} repeat, as they hold continuous data"
        f.note(text, origin, applied=False)
    elif f.passes.merge_rows:
        f.note(f"not merged: too few of its {rows} share their parameters", origin, applied=False)
    if frame.partition is None and frame.rows is not None:
        f.note(f"{rows} sorted by group", origin)


def _reads_data(frame: _Frame) -> bool:
    """Whether some constant of the frame has mostly distinct values."""
    columns = (arg.value for node in frame.nodes for arg in node.args if arg.size == node.size)
    return any(node.op == "matvec" for node in frame.nodes) or any(
        column is not None and len(np.unique(column[:MIN_ROWS])) > MIN_ROWS // 2
        for column in columns
    )


def _has_frame(node: Node) -> bool:
    return node.size >= MIN_ROWS and (node.op in OPERATIONS or node.op == "matvec")


def _choose_partitions(
    f: Builder, nodes: Sequence[Node], users: dict[Node, list[Node]]
) -> dict[Node, Partition | None]:
    partitions, costs = Partitions(), cost_per_row(nodes)
    chosen: dict[Node, Partition | None] = {}
    for node in filter(_has_frame, reversed(nodes)):
        own = partitions.of(node) if f.passes.merge_rows else None
        asked = {
            chosen[user] if user.op in OPERATIONS else None
            for user in users[node]
            if user.op not in ("sum", "gather")
        }
        if own is None or own in asked or len(asked) > 1:
            chosen[node] = own
        elif not asked:
            chosen[node] = own if len(own) <= _WORTH_MERGING * node.size else None
        else:
            theirs = asked.pop()
            rows = node.size if theirs is None else len(theirs)
            pays = (rows - len(own)) * costs[node] > rows * GATHER + INSTRUCTION
            chosen[node] = own if pays else theirs
    return chosen


def _connect(chosen: dict[Node, Partition | None]) -> dict[Node, _Frame]:
    frames: dict[Node, _Frame] = {}
    for node in reversed(chosen):  # operands first
        frames[node] = frame = _Frame(chosen[node], [node])
        for arg in node.args if node.op != "matvec" else ():
            if arg in chosen and chosen[arg] is chosen[node] and frames[arg] is not frame:
                smaller, frame = sorted((frame, frames[arg]), key=lambda each: len(each.nodes))
                frame.nodes += smaller.nodes
                frames.update(dict.fromkeys(smaller.nodes, frame))
    return frames


def _choose_order(
    f: Builder, frame: _Frame, frames: dict[Node, _Frame], users: dict[Node, list[Node]]
) -> None:
    partition, movable, indices = frame.partition, True, []
    for node in frame.nodes:
        outside = [user for user in users[node] if frames.get(user) is not frame]
        movable &= all(user.op in ("sum", "gather") for user in outside)
        for arg in node.args if node.op != "matvec" else ():
            if isinstance(arg.operation, Gather):
                indices.append(arg.operation.index)
            elif arg in frames and (other := frames[arg].partition) not in (None, partition):
                indices.append(other.labels)  # type: ignore[union-attr]
            elif arg.size > 1 and arg.value is None and frames.get(arg) is not frame:
                movable = False
    if partition is not None:
        frame.rows, frame.places = partition.first, partition.labels
        indices = [index[partition.first] for index in indices]
    if f.passes.sort_rows and (movable or partition) and (ranks := _by_group(indices)) is not None:
        back = np.empty_like(ranks)
        back[ranks] = np.arange(len(ranks))
        frame.rows = ranks if partition is None else partition.first[ranks]
        frame.places = back if partition is None else back[partition.labels]


def _by_group(indices: list[np.ndarray]) -> np.ndarray | None:
    """An order with long runs in the grouping that most gathers use, unless it has them now."""
    if not indices:
        return None
    rows = len(indices[0])
    groups = [np.count_nonzero(np.bincount(index)) for index in indices]
    shared = Counter(count for count in groups if count * _LONG_RUN <= rows)
    if not shared:
        return None
    best = max(shared, key=lambda count: (shared[count], count))
    in_runs = sum(np.count_nonzero(np.diff(index)) * _LONG_RUN < rows for index in indices)
    if in_runs >= shared[best]:
        return None
    others = sorted(set(shared) - {best})[:2]
    return np.lexsort([indices[groups.index(count)] for count in [best, *others][::-1]])
