"""Give each step's operands their places, and write out loops, blocks and concatenations."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from pullback.ir.calls import Encoded, Rows, Scratch, Whole
from pullback.ir.codegen import blocks
from pullback.ir.codegen.instructions import Instruction, Place, Region, Slot
from pullback.ir.codegen.selection import ZERO, Operand, Step, as_recurrence, holder, select
from pullback.ir.codegen.table import SCALAR, SUMS
from pullback.ir.graph import ArrayKey, Node, Origin, Stage, order
from pullback.ir.kernels.encoding import WIDTH
from pullback.ir.operations.leaves import Param
from pullback.ir.operations.views import Slice, parts_of
from pullback.ir.passes import Passes
from pullback.ir.transforms.loops import Loop, Scan
from pullback.ir.transforms.when import When
from pullback.ir.transforms.while_loop import While


class Emitter:
    """Collects a program's `body`. `place` says where a root was left."""

    def __init__(self, input_size: int, passes: Passes) -> None:
        self.body: list[Instruction | Region] = []
        self.input = Slot.for_vector(input_size)
        self._passes = passes
        self._places: dict[Node, Place] = {}
        self._tables: dict[Any, Place] = {}

    def run(self, roots: Sequence[Node]) -> None:
        in_blocks = self._passes.blocks
        steps = select(roots, self._passes.fuse, lambda rows: in_blocks and rows >= blocks.MIN_ROWS)
        self._claim(steps)
        reads = Counter(holder(read) for step in steps for read in step.reads)
        reads.update(holder(Whole(root)) for root in roots)
        for group in blocks.schedule(steps) if in_blocks else [[step] for step in steps]:
            if len(group) == 1:
                self._whole(group[0])
            else:
                self._in_blocks(group, reads)

    def place(self, node: Node) -> Place:
        if isinstance(node.operation, Slice):
            return self.place(node.args[0]).moved(node.operation.start)
        if isinstance(node.operation, Param):
            return Place(self.input, node.operation.offset)
        if node not in self._places:
            if node.op == "const":
                self._places[node] = Place(Slot(node.size, node.value))
            else:
                single = node.size == 1 and node.op != "matvec"
                self._places[node] = Place(Slot(1) if single else Slot.for_vector(node.size))
        return self._places[node]

    def _rows(self, node: Node) -> Place:
        node = node.args[0] if node.op == "broadcast" else node
        place = self.place(node)
        return Place(place.slot, place.cell, place.step, scalar=node.size == 1)

    def _add(self, kernel: str, length: int, origin: Origin, *operands: Place | int) -> None:
        self.body.append(Instruction(kernel, length, operands, origin))

    @contextmanager
    def _region(self, origin: Origin, iterations: int, **kind: Any) -> Iterator[None]:
        outer, self.body = self.body, []
        yield
        outer.append(Region(self.body, origin, iterations, **kind))
        self.body = outer

    def _copy(self, target: Place, node: Node, origin: Origin) -> None:
        if (source := self._rows(node)) != dataclasses.replace(target, scalar=source.scalar):
            self._add(_copy_kernel(node), node.size, origin, target, source)

    def _claim(self, steps: Sequence[Step]) -> None:
        """Let a part of a concatenation be computed where it belongs, if it overruns no other."""
        computed = {step.node for step in steps if step.kernel not in ("concat", "fill")}
        for node in (step.node for step in steps if step.kernel == "concat"):
            for part, start in parts_of(node):
                fits = (part.size == 1 and part.op != "matvec") or start + part.size == node.size
                if fits and part in computed and part not in self._places:
                    self._places[part] = self.place(node).moved(start)

    def _whole(self, step: Step) -> None:
        node, out = step.node, self.place(step.node)
        if step.kernel == "concat":
            for part, start in parts_of(node):
                self._copy(out.moved(start), part, node.origin)
        elif isinstance(node.operation, Loop):
            self._loop(node, node.operation)
        else:
            operands = [self._operand(operand) for operand in step.operands]
            if step.kernel in SUMS:
                operands.append(self._rows(step.initial or ZERO))
            else:
                self._initialise(step)
            tables = (each.source for each in step.operands if isinstance(each, Encoded))
            index = next((source for source in tables if source.dtype.kind == "i"), None)
            self.body.append(
                Instruction(step.kernel, step.length, (out, *operands), node.origin, index)
            )

    def _initialise(self, step: Step) -> None:
        if step.initial is None:
            return
        node, origin = step.node, step.node.origin
        if step.initial is ZERO and origin.stage in (Stage.BACKWARD, Stage.CHAIN):
            origin = dataclasses.replace(origin, stage=Stage.CLEAR)
        kernel = "fill" + SCALAR * (node.size == 1)
        self._add(kernel, node.size, origin, self.place(node), self._rows(step.initial))

    def _operand(self, operand: Operand, block: int = 0) -> Place | int:
        match operand:
            case Rows(node):
                return self._rows(node)
            case Whole(node, start):
                return self.place(node).moved(start)
            case Encoded():
                return self._table(operand, block or len(operand.source))
            case Scratch(cells):
                return Place(Slot.for_vector(cells))
        return operand if isinstance(operand, int) else int(operand)  # a Callback must stay alive

    def _table(self, table: Encoded, block: int) -> Place:
        key = (ArrayKey(table.source), table.encode, block)
        if key not in self._tables:
            data = _in_rows(table, block)
            self._tables[key] = Place(Slot(data.nbytes // 8, data), step=data.strides[0] // 8)
        place = self._tables[key]
        return place if block < len(table.source) else Place(place.slot)

    def _in_blocks(self, group: Sequence[Step], reads: Counter[Node]) -> None:
        iterations, rest = divmod(group[0].length, blocks.BLOCK)
        inner = Counter(
            read.node for step in group for read in step.reads if isinstance(read, Rows)
        )
        local = [s.node for s in group if s.initial is None and inner[s.node] == reads[s.node]]
        for step in group:
            self._initialise(step)
        sums = [(self.place(step.node), step.node.size) for step in group if step.initial]
        with self._region(group[0].node.origin, iterations, sums=sums):
            self._one_block(group, local, blocks.BLOCK, None)
        if rest:
            self._one_block(group, local, rest, iterations)

    def _one_block(
        self, group: Sequence[Step], local: list[Node], rows: int, at: int | None
    ) -> None:
        """The loop's body, or its iteration `at` alone. Local nodes never exist in full."""
        buffers = {node: Place(Slot.for_vector(rows, room=blocks.BLOCK)) for node in local}

        def resolve(operand: Operand) -> Place | int:
            if isinstance(operand, Rows) and operand.node in buffers:
                return buffers[operand.node]
            place = self._operand(operand, blocks.BLOCK)
            if isinstance(place, int):
                return place
            if isinstance(operand, Rows) and not place.scalar:
                place = place.moved(0, blocks.BLOCK)
            return place if at is None else place.moved(at * place.step, -place.step)

        for step in group:
            out = resolve(Whole(step.node) if step.initial else Rows(step.node))
            operands = [*map(resolve, step.operands), *([out] if step.kernel in SUMS else [])]
            self._add(step.kernel, rows, step.node.origin, out, *operands)

    def _loop(self, node: Node, loop: Loop) -> None:
        outer = dict(zip(loop.placeholders, node.args, strict=True))
        steps = select(loop.results, self._passes.fuse, lambda rows: False)
        # Another node may have the same body. Constants may have a place outside it already.
        own = [n for n in order(loop.results) if n.op != "const" and n not in self._places]
        if isinstance(loop, Scan):
            self._scan(node, loop, outer, steps)
        else:
            assert isinstance(loop, While)
            self._while(node, loop, outer, steps)
        for inner in (*own, *loop.placeholders):
            self._places.pop(inner, None)

    def _standing(self, node: Node, origin: Origin) -> Place:
        """A place that an inner loop can read: one that does not move with the loop around it."""
        return self._copied(node, origin) if self.place(node).step else self.place(node)

    def _copied(self, node: Node, origin: Origin) -> Place:
        place = Place(Slot(1) if node.size == 1 else Slot.for_vector(node.size))
        self._copy(place, node, origin)
        return place

    def _scan(self, node: Node, loop: Scan, outer: dict[Node, Node], steps: list[Step]) -> None:
        history, targets, recalls = 0, [], []
        sign = -1 if loop.reverse else 1
        for carry in loop.carries:
            start = self.place(node).moved(history + loop.reverse * loop.length * carry.size)
            self._copy(start, outer[carry], node.origin)
            self._places[carry] = start.moved(0, sign * carry.size)
            targets.append(self._places[carry].moved(sign * carry.size))
            size = (loop.length + 1) * carry.size
            if carry in loop.links:
                self._places[carry] = Place(Slot.for_vector(carry.size))
                past, links = self.place(node).moved(history), loop.links[carry][::sign]
                table = Place(Slot(links.size, links.astype(float).reshape(-1)), step=carry.size)
                recalls.append((carry, (self._places[carry], past, table, size)))
            history += size
        for row in loop.rows:
            first = loop.reverse * (loop.length - 1) * row.size
            self._places[row] = self._standing(outer[row], node.origin).moved(
                first, sign * row.size
            )
        self._places |= {s: self._standing(outer[s], node.origin) for s in loop.shared}

        direct = {
            step.node for step in steps if step.kernel.endswith(SCALAR) or step.kernel in SUMS
        }
        for update, target in zip(loop.updates, targets, strict=True):
            if update in direct and update not in self._places:
                self._places[update] = target
        if not loop.links and (linear := as_recurrence(loop, steps)):
            start = self._places[loop.carries[0]]
            operands = (Place(start.slot, start.cell), *map(self._rows, linear))
            self._add("recurrence", loop.length, node.origin, targets[0], *operands)
            return
        self._claim(steps)
        carries = [(self._places[c], c.size) for c in loop.carries if c not in loop.links]
        with self._region(node.origin, loop.length, carries=carries):
            for carry, recall in recalls:
                self._add("take", carry.size, node.origin, *recall)
            for step in steps:
                self._whole(step)
            for update, target in zip(loop.updates, targets, strict=True):
                self._copy(target, update, node.origin)

    def _while(self, node: Node, loop: While, outer: dict[Node, Node], steps: list[Step]) -> None:
        place, origin = self.place(node), node.origin
        for carry in loop.carries:
            self._copy(place, outer[carry], origin)
            self._places[carry], place = place, place.moved(carry.size)
        self._places |= {s: self._standing(outer[s], origin) for s in loop.shared}
        self._claim(steps)
        rare = isinstance(loop, When) and loop.rare
        condition, repeats = self._places[loop.carries[0]], not isinstance(loop, When)
        with self._region(origin, 1, condition=condition, rare=rare, repeats=repeats):
            for step in steps:
                self._whole(step)
            # The carries are overwritten in place, so one that is passed on is saved first.
            changed = [
                (c, u) for c, u in zip(loop.carries, loop.updates, strict=True) if u is not c
            ]
            saved = {u: self._copied(u, origin) for _, u in changed if holder(Rows(u)) in outer}
            for carry, update in changed:
                source = saved.get(update) or self._rows(update)
                self._add(_copy_kernel(carry), carry.size, origin, self._places[carry], source)


def _copy_kernel(node: Node) -> str:
    return "copy" + SCALAR * (node.size == 1)


def _in_rows(table: Encoded, block: int) -> np.ndarray:
    """One row for each block, padded with zeros to whole vectors and to one length."""
    starts = range(0, len(table.source), block)
    pieces = [table.encode(table.source[start : start + block]) for start in starts]
    longest = max(map(len, pieces))
    rows = np.zeros((len(pieces), longest + -longest % WIDTH), pieces[0].dtype)
    for row in rows[::-1]:
        row[: len(pieces[-1])] = pieces[-1]
        del pieces[-1]
    return rows
