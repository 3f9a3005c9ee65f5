"""Time parts of a program, by running only their instructions on the values of a full run."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback.bayes.model.density import Density
from pullback.ir.backends.executable import Executable
from pullback.ir.backends.interpreter import Interpreter
from pullback.ir.build import Builder
from pullback.ir.codegen.instructions import Instruction, regions, walk
from pullback.ir.codegen.program import Program, build_program
from pullback.ir.graph import Stage
from pullback.ir.operations.fallback import Fallback
from pullback.ir.passes import Passes
from pullback.measure.breakdown.lines import SHARED, Lines, main_work
from pullback.measure.timer import Contender, Timing, repeated, time_contenders

MOST_SITES = 12
_COSTLY = 0.2  # of the whole gradient
FALLBACK_STAGE = "residual"
_VALUE_STAGES = (Stage.CONSTRAIN, Stage.FORWARD, Stage.GUARD)


def looped(machine: Executable, points: np.ndarray) -> Contender:
    return lambda count: machine.run_rows(points, count)


def time_parts(
    density: Density, points: np.ndarray, seconds: float, whole_us: float
) -> dict[str, Any]:
    """Rows by stage, line, site and kind of instruction, and timings of what the program avoids.

    A part alone neither overlaps with the others in the processor nor competes for its cache, so
    each table is scaled to add up, with `copies_us`, to `whole_us`.
    """
    # With slots shared, a part would read values that later instructions have overwritten.
    program, lines = density.with_passes(reuse_slots=False).program, Lines(density)
    machine = Interpreter(program)
    machine.run_rows(points)
    runs = list(walk(program.body))
    cells = [each.length * iterations for each, iterations in runs]
    groups = {
        "stage": _grouped(program, _stage),
        "line": _largest(_grouped(program, lambda each: lines.label(each.origin)), cells),
        "site": _largest(_grouped(program, lambda each: each.origin.site or SHARED), cells),
        "kind": _grouped(program, lambda each: each.kernel if "." not in each.kernel else "scalar"),
    }
    contenders = {
        f"{by} {name}": looped(machine.part(members), points)
        for by, group in groups.items()
        for name, members in group.items()
    }
    value = {i for i, (each, _) in enumerate(runs) if each.origin.stage in _VALUE_STAGES}
    arena, nothing = np.zeros(density.program.arena_cells), np.zeros(0)
    contenders |= {
        "value_only": looped(machine.part(value, reads_input=True), points),
        "nothing": looped(machine.part(()), points),
        "copies": looped(machine.part((), reads_input=True, writes_output=True), points),
        "allocate": repeated(lambda: np.zeros(len(arena))),
        "clear": repeated(lambda: arena.fill(0.0)),
        "input check": looped(Interpreter(_input_check(density.size)), points),
        "no input check": looped(Interpreter(_input_check(density.size, needed=False)), points),
        "clear nothing": repeated(lambda: nothing.fill(0.0)),
    }
    timings = time_contenders(contenders, seconds=seconds, rounds=7)

    def gap(name: str, baseline: str) -> float:
        return 1e6 * max(0, timings[name].median - timings[baseline].median)

    copies_us = min(1e6 * timings["copies"].median, whole_us)

    def table(by: str) -> list[dict[str, Any]]:
        # A floor, since a few scalar instructions can vanish in the cost of an empty run.
        alone = {name: max(gap(f"{by} {name}", "nothing"), 1e-4) for name in groups[by]}
        return [
            {
                by: name,
                "instructions": len(members),
                "cells": sum(cells[i] for i in members),
                "us": alone[name] / sum(alone.values()) * (whole_us - copies_us),
                "spread": timings[f"{by} {name}"].spread,
            }
            for name, members in groups[by].items()
        ]

    tables = {by: table(by) for by in groups}
    for row in tables["line"]:
        own = [runs[i] for i in sorted(groups["line"][row["line"]])]
        one_line = row["line"] == lines.label(own[0][0].origin)
        row |= {"work": main_work(own), "code": lines.code(own[0][0].origin) if one_line else ""}
    return {
        **tables,
        "rewrites": _rewrites(program, lines, tables["site"], whole_us),
        "copies_us": copies_us if runs else whole_us,
        "value_only": in_microseconds(timings["value_only"]),
        "allocating_us": 1e6 * timings["allocate"].median,
        "clearing_us": gap("clear", "clear nothing"),
        "input_check_us": gap("input check", "no input check"),
    }


def _rewrites(
    program: Program, lines: Lines, sites: list[dict[str, Any]], whole_us: float
) -> list[dict[str, Any]]:
    """Those that applied, and what kept a costly site from one if none applied to it."""
    helped = {remark.origin.site for remark in program.remarks if remark.applied}
    costly = {row["site"] for row in sites if row["us"] >= _COSTLY * whole_us} - helped
    shown = {
        (origin.site, text): {"line": lines.label(origin), "applied": applied}
        for text, origin, applied in program.remarks
        if applied or origin.site in costly
    }
    return [{"site": site, **about, "text": text} for (site, text), about in shown.items()]


def _input_check(size: int, needed: bool = True) -> Program:
    """The check that the entry point makes while it copies, as an instruction of its own."""
    f = Builder(Passes(identities=False))
    failures = f.sum(f("not", f("is_finite", f.param(0, size)))) if needed else f.const(0.0)
    return build_program(failures, f.const([]), size, f.passes)


def in_microseconds(timing: Timing) -> dict[str, float]:
    return {"us": 1e6 * timing.median, "spread": timing.spread}


def _stage(instruction: Instruction) -> str:
    return FALLBACK_STAGE if instruction.kernel == Fallback.name else instruction.origin.stage.value


def _grouped(program: Program, key: Callable[[Instruction], str]) -> dict[str, set[int]]:
    """A loop that ends on a condition cannot be run in part, so it counts as one instruction.

    So does a loop around it, since on the stale inputs of another iteration it might never end.
    """
    stand_ins = {
        each: Instruction("while loop", 1, (), region.origin)
        for region in reversed([*regions(program.body)])
        if region.condition or any(inner.condition for inner in regions(region.body))
        for each, _ in walk(region.body)
    }
    groups = defaultdict(set)
    for number, instruction in enumerate(program.instructions):
        groups[key(stand_ins.get(instruction, instruction))].add(number)
    return dict(groups)


def _largest(groups: dict[str, set[int]], cells: list[int]) -> dict[str, set[int]]:
    if len(groups) <= MOST_SITES:
        return groups
    names = sorted(groups, key=lambda name: -sum(cells[i] for i in groups[name]))
    kept, rest = names[: MOST_SITES - 1], names[MOST_SITES - 1 :]
    others = set().union(*(groups[name] for name in rest))
    return {**{name: groups[name] for name in kept}, f"({len(rest)} more)": others}
