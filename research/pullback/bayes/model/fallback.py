"""Which sites need the JAX fallback, and what that costs."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pullback.errors import InputError, first_line
from pullback.ir.codegen.instructions import walk
from pullback.ir.codegen.program import Program
from pullback.ir.graph import Node, Origin, order
from pullback.ir.lowering.source import at_line
from pullback.ir.operations.fallback import Fallback
from pullback.ir.operations.views import Gather, Slice
from pullback.ir.transforms.loops import Scan
from pullback.ir.transforms.transposed import Transposed
from pullback.ir.transforms.while_loop import While

# Rough microseconds: of a call of JAX from a program, and of a leapfrog step of NumPyro's, which
# is a fixed part and a part for each element that the program computes.
_CALL, _STEP, _PER_ELEMENT = 25.0, 5.0, 1e-3

_Causes = dict[Node, Origin | None]


def fallbacks_by_site(
    program: Program, sites: Sequence[str], terms: Sequence[Node]
) -> dict[str, Origin]:
    """For each site with a term that needs one of the program's callbacks, where that is from."""
    if not (called := {callback.name for callback, _, _ in program.callbacks}):
        return {}
    causes = _causes(terms, called, {})
    pairs = zip(sites, terms, strict=True)
    return {site: cause for site, term in pairs if (cause := causes[term])}


def _causes(roots: Sequence[Node], called: set[str], given: _Causes) -> _Causes:
    causes, of_carries = dict(given), dict[Node, list[Origin | None]]()
    for node in order(roots):
        found = [causes.get(node), *(causes[arg] for arg in node.args)]
        match node.operation:
            case Fallback(function) if function.cause in called:
                found.append(dataclasses.replace(node.origin, primitive=function.cause))
            case Transposed(adjoints=body):
                found += _causes(body, called, {}).values()
            case Scan() | While() as loop:
                found = of_carries[node] = _of_carries(loop, found[1:], called)
            case Slice() | Gather() as view if (source := node.args[0]) in of_carries:
                assert isinstance(source.operation, Scan | While)
                ends = np.cumsum([carry.size for carry in source.operation.carries])
                read = np.searchsorted(ends * (source.size // ends[-1]), view.index, side="right")
                found = [of_carries[source][carry] for carry in np.unique(read)]
        causes[node] = next(filter(None, found), None)
    return causes


def _of_carries(
    loop: Scan | While, operands: Sequence[Origin | None], called: set[str]
) -> list[Origin | None]:
    given = dict(zip(loop.placeholders, operands, strict=True))
    while True:
        inner = _causes(loop.updates, called, given)
        pairs = zip(loop.carries, loop.updates, strict=True)
        if not (new := {carry: inner[u] for carry, u in pairs if inner[u] and not given[carry]}):
            decides = given[loop.carries[0]] if isinstance(loop, While) else None
            return [given[carry] or decides for carry in loop.carries]
        given |= new


def fallback_warnings(program: Program, causes: Mapping[str, Origin]) -> Iterator[str]:
    for site, cause in causes.items():
        yield (
            f"site {site!r} uses {cause.primitive}{at_line(cause)}, which the interpreter does not "
            f"have. JAX computes that operation. {fallback_cost(program)}"
        )


def fallback_cost(program: Program) -> str:
    """In a sentence or two. It is estimated from the program, so no clock has a say."""
    calls = sum(iterations for _, _, iterations in program.callbacks)
    elements = sum(each.length * iterations for each, iterations in walk(program.body))
    times = "once" if calls == 1 else f"{calls:,} times"
    cost = f"Each gradient calls back into Python at least {times}, and chains take turns at that."
    if calls * _CALL < _STEP + elements * _PER_ELEMENT:
        return cost
    return f'{cost} Sampling will likely be slower than NumPyro\'s own: use engine="xla".'


@contextlib.contextmanager
def differentiated_by_jax() -> Iterator[None]:
    """The engine has reverse rules that JAX lacks, as for a `while_loop`."""
    try:
        yield
    except (ValueError, NotImplementedError) as error:
        cause = first_line(error).partition(". ")[0].rstrip(".")
        raise InputError(
            f"JAX cannot differentiate this model, so XLA cannot run it: {cause}. "
            "pb.gradcheck and the default engine of pb.sample do without."
        ) from error
