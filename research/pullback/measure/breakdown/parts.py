"""Time parts of a program, by running only their instructions on the values of a full run."""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from pullback.bayes.model.density import Density
from pullback.ir.backends.interpreter import Interpreter
from pullback.ir.build import Builder
from pullback.ir.codegen.instructions import Instruction
from pullback.ir.codegen.program import Program, build_program
from pullback.ir.graph import Stage
from pullback.ir.passes import Passes
from pullback.measure.timer import Contender, Timing, repeated, time_contenders

MOST_SITES = 12
_VALUE_STAGES = (Stage.CONSTRAIN, Stage.FORWARD, Stage.GUARD)


def looped(machine: Interpreter, points: np.ndarray) -> Contender:
    return lambda count: machine.run_rows(points, count)


def time_parts(density: Density, points: np.ndarray, seconds: float) -> dict[str, Any]:
    """Rows by stage, site and kind of instruction, and timings of what the program avoids."""
    # With slots shared, a part would read values that later instructions have overwritten.
    program = density.with_passes(reuse_slots=False).program
    machine = Interpreter(program)
    machine.run_rows(points)
    cells = [
        each.length * passes
        for each, passes in zip(program.instructions, program.passes(), strict=True)
    ]
    groups = {
        "stage": _grouped(program, lambda each: each.origin.stage.value),
        "site": _largest(_grouped(program, lambda each: each.origin.site or "(shared)"), cells),
        "kind": _grouped(program, lambda each: each.kernel if "." not in each.kernel else "scalar"),
    }
    contenders = {
        f"{by} {name}": looped(machine.part(members), points)
        for by, group in groups.items()
        for name, members in group.items()
    }
    value = set().union(*(groups["stage"].get(stage.value, ()) for stage in _VALUE_STAGES))
    arena, nothing = np.zeros(density.program.arena_cells), np.zeros(0)
    contenders |= {
        "value_only": looped(machine.part(value, reads_input=True), points),
        "allocate": repeated(lambda: np.zeros(len(arena))),
        "clear": repeated(lambda: arena.fill(0.0)),
        "input check": looped(Interpreter(_input_check(density.size)), points),
        "no input check": looped(Interpreter(_input_check(density.size, needed=False)), points),
        "clear nothing": repeated(lambda: nothing.fill(0.0)),
    }
    timings = time_contenders(contenders, seconds=seconds, rounds=7)

    def row(by: str, name: str, members: Collection[int]) -> dict[str, Any]:
        size = {"instructions": len(members), "cells": sum(cells[i] for i in members)}
        return {by: name, **size, **in_microseconds(timings[f"{by} {name}"])}

    def gap(name: str, baseline: str) -> float:
        return 1e6 * max(0, timings[name].median - timings[baseline].median)

    return {
        **{by: [row(by, *item) for item in group.items()] for by, group in groups.items()},
        "value_only": in_microseconds(timings["value_only"]),
        "allocating_us": 1e6 * timings["allocate"].median,
        "clearing_us": gap("clear", "clear nothing"),
        "input_check_us": gap("input check", "no input check"),
    }


def _input_check(size: int, needed: bool = True) -> Program:
    """The check that the entry point makes while it copies, as an instruction of its own."""
    f = Builder(Passes(identities=False))
    failures = f.sum(f("not", f("is_finite", f.param(0, size)))) if needed else f.const(0.0)
    return build_program(failures, f.const([]), size, f.passes)


def in_microseconds(timing: Timing) -> dict[str, float]:
    return {"us": 1e6 * timing.median, "spread": timing.spread}


def _grouped(program: Program, key: Callable[[Instruction], str]) -> dict[str, set[int]]:
    groups = defaultdict(set)
    for number, instruction in enumerate(program.instructions):
        groups[key(instruction)].add(number)
    return dict(groups)


def _largest(groups: dict[str, set[int]], cells: list[int]) -> dict[str, set[int]]:
    if len(groups) <= MOST_SITES:
        return groups
    names = sorted(groups, key=lambda name: -sum(cells[i] for i in groups[name]))
    kept, rest = names[: MOST_SITES - 1], names[MOST_SITES - 1 :]
    others = set().union(*(groups[name] for name in rest))
    return {**{name: groups[name] for name in kept}, f"({len(rest)} more)": others}
