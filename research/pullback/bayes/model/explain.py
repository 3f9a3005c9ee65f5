"""Why a density or its gradient is not finite at a point: the site, the operation and the line."""

from collections.abc import Mapping, Sequence

import numpy as np

from pullback.bayes.model.tracing.traced import SUMMED, Key, Traced
from pullback.ir.backends.interpreter import Interpreter
from pullback.ir.build import Builder
from pullback.ir.codegen.program import build_program
from pullback.ir.diagnose import Fault, find_fault, first_bad_iteration
from pullback.ir.evaluate import evaluate
from pullback.ir.graph import Node, Stage, order
from pullback.ir.lowering.source import at_line
from pullback.ir.lowering.values import Tensor
from pullback.ir.passes import Passes
from pullback.ir.transforms.loops import Loop, Scan
from pullback.ir.transforms.reverse import vjp
from pullback.ir.transforms.rewrites.prune import prune
from pullback.jaxprs.causes import UNUSED_BRANCH


class Explainer:
    """Holds the graph with each site's terms apart and no row merged."""

    def __init__(self, traced: Traced, keys: Sequence[Key]) -> None:
        self._traced, self._f = traced, Builder(Passes())
        lowered = traced.lower(self._f, keys)
        terms = {key: term for key, term in lowered.outputs.items() if key[0] in SUMMED}
        native = {key: term.node for key, term in terms.items() if isinstance(term, Tensor)}
        self._params = lowered.params
        self._terms = dict(zip(native, prune(self._f, list(native.values())), strict=True))

    def __call__(self, x: np.ndarray) -> str:
        for name, piece in self._traced.split(x).items():
            if not np.isfinite(piece).all():
                return f"The point itself is not finite at site {name!r}."
        values = self._values([*self._terms.values()], x)
        for (_, name), term in self._terms.items():
            if fault := find_fault(term, values, self._in_scan):
                return _sentence("log density", name, fault)
        for (_, name), term in self._terms.items():
            adjoints = vjp(self._f, [term], [self._f.const(np.ones(term.size))], self._params)
            values = self._values(adjoints, x)
            for adjoint in adjoints:
                if fault := find_fault(adjoint, values, self._in_scan):
                    return _sentence("gradient", name, fault)
        return "Each site is finite, but their sum overflows."

    def _in_scan(self, node: Node, values: Mapping[Node, np.ndarray]) -> Fault | None:
        """Runs the iteration that went wrong by itself, with what it read as the input."""
        f, loop = self._f, node.operation
        if not isinstance(loop, Scan) or (read := first_bad_iteration(node, values)) is None:
            return None
        starts = np.cumsum([0, *map(len, read)]).tolist()
        inputs = {p: f.param(at, p.size) for p, at in zip(loop.placeholders, starts, strict=False)}
        updates = f.substitute(loop.updates, inputs)
        found = self._values(updates, np.concatenate(read))
        return next(filter(None, (find_fault(u, found, self._in_scan) for u in updates)), None)

    def _values(self, roots: Sequence[Node], x: np.ndarray) -> dict[Node, np.ndarray]:
        """Of every node. The interpreter runs the loops, which could take NumPy minutes."""
        f, loops = self._f, [node for node in order(roots) if isinstance(node.operation, Loop)]
        program = build_program(f.const(0.0), f.concat(loops), len(x), f.passes)
        found = np.split(Interpreter(program).run(x)[1], np.cumsum([n.size for n in loops]))
        return evaluate(roots, x, dict(zip(loops, found, strict=False)))


def _sentence(what: str, site: str, fault: Fault) -> str:
    usual = fault.usual if fault.origin.source.line() else None
    if usual and what == "gradient" and fault.origin.stage is Stage.FORWARD:  # the value hid it
        usual = usual if usual.kind == "overflow" else UNUSED_BRANCH
    # In a distribution's own formula, advice on what to write instead would not apply.
    advice = f" {usual.advice}" if usual and not fault.origin.source.in_log_prob() else ""
    place = at_line(fault.origin)
    return f"The {what} of site {site!r} is not finite: {fault.cause}{place}.{advice}"
