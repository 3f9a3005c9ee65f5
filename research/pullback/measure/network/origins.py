"""Which scope, pass and source line each instruction of a compiled XLA module came from."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pullback.jaxprs import layers
from pullback.jaxprs.source import named_scopes
from pullback.train.model import LIBRARIES

NO_SCOPE = "(no scope)"

_MODELS = Path(__file__).parents[2] / "models"
_TRANSFORMER = _MODELS / "transformer" / "model.py"
_TRAINERS_SCOPES = ("optimizer", "all-reduce")
_CONTROL_FLOW = ("while", "conditional", "call")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = .*? ([\w-]+)\((.*)")
_COMPUTATION = re.compile(r"(?:ENTRY )?%?([\w.-]+) \(.*\{$")


class Origin(NamedTuple):
    """`phase` is "forward", "backward" or "other". `line` is a file and a number."""

    scope: str
    phase: str
    line: tuple[str, int] | None


UNKNOWN = Origin(NO_SCOPE, "other", None)


@dataclass
class _Instruction:
    opcode: str
    operands: list[str]
    origin: Origin | None


def scope_of(name_stack: str) -> str:
    return named_scopes(name_stack) or NO_SCOPE


def origins(module: str) -> dict[str, Origin]:
    """By instruction name, from the text of a module. Loops and calls are only their contents.

    A fusion counts as its product or convolution, or else as its result. What XLA added, such as a
    copy, counts as the instruction that needs it.
    """
    lines = _source_lines(module)
    found: dict[str, _Instruction] = {}
    bodies: dict[str, list[_Instruction]] = {}
    users = defaultdict(list)
    body: list[_Instruction] = []
    for text in module.splitlines():
        if start := _COMPUTATION.match(text):
            body = bodies[start[1]] = []
        elif match := _INSTRUCTION.match(text):
            name, opcode, rest = match.groups()
            origin = None if opcode in ("parameter", "constant") else _origin(rest, lines)
            if opcode == "fusion" and (called := re.search(r"calls=%?([\w.-]+)", rest)):
                inner = [each for each in bodies.get(called[1], ()) if each.origin]
                heavy = [each for each in inner if each.opcode in ("dot", "convolution")]
                origin = (
                    heavy[0].origin if heavy else origin or (inner[-1].origin if inner else None)
                )
            operands = re.findall(r"%([\w.-]+)", rest.partition("), ")[0])
            body.append(found.setdefault(name, _Instruction(opcode, operands, origin)))
            for operand in operands:
                users[operand].append(name)
    for name, each in reversed(found.items()):
        each.origin = each.origin or next(
            filter(None, (found[u].origin for u in users[name])), None
        )
    for each in found.values():
        sources = (found[name].origin for name in each.operands if name in found)
        each.origin = each.origin or next(filter(None, sources), None)
    return {n: e.origin or UNKNOWN for n, e in found.items() if e.opcode not in _CONTROL_FLOW}


def _origin(attributes: str, lines: dict[int, tuple[str, int] | None]) -> Origin | None:
    named = re.search(r'op_name="([^";]*)', attributes)
    # XLA names collectives that it has combined `common/(first:second)`.
    stack = re.sub(r"(^|/)\(([^:]*):.*", r"\1\2", named[1]).rpartition("/")[0] if named else ""
    frame = re.search(r"stack_frame_id=(\d+)", attributes)
    scope, line = scope_of(stack), lines.get(int(frame[1])) if frame else None
    if scope.partition("/")[0] in _TRAINERS_SCOPES:
        return Origin(scope.partition("/")[0], "other", None)
    if scope == NO_SCOPE and line is None:
        return None
    return Origin(scope, "backward" if "transpose(" in stack else "forward", line)


def _source_lines(module: str) -> dict[int, tuple[str, int] | None]:
    """For each stack frame, the innermost of its callers that a user would edit."""
    names = module.partition("\nFileNames\n")[2].partition("\n\n")[0]
    files = dict(re.findall(r'^(\d+) "(.*)"$', names, re.MULTILINE))
    pattern = r"^(\d+) \{file_name_id=(\d+) function_name_id=\d+ line=(\d+)"
    places = {n: (files[f], int(line)) for n, f, line in re.findall(pattern, module, re.MULTILINE)}
    pattern = r"^(\d+) \{file_location_id=(\d+) parent_frame_id=(\d+)"
    frames = re.findall(pattern, module, re.MULTILINE)
    best: dict[int, tuple[int, tuple[str, int] | None]] = {}
    for number, place, parent in frames:
        # The first frame has no parent, which shows how far XLA's numbers for parents are off.
        rank, line = best.get(int(parent) - int(frames[0][2]), (0, None))
        file = Path(places[place][0])
        if file == Path(layers.__file__):
            pass  # it stands between a module and the one that calls it
        elif file.is_relative_to(_MODELS.parent / "measure") or file.match("pullback/train/*"):
            rank, line = 0, None  # its callers only asked for the profile
        elif file == _TRANSFORMER or not str(file).startswith(LIBRARIES):
            rank, line = 2, places[place]
        elif file.is_relative_to(_MODELS) and rank < 2:
            rank, line = 1, places[place]
        best[int(number)] = rank, line
    return {number: line for number, (_, line) in best.items()}
