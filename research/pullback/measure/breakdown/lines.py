"""Instructions in the user's terms: the line of the model that they serve, and what they do."""

import inspect
import itertools
import linecache
import os
import traceback
from collections import Counter
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from numpyro.primitives import Messenger

from pullback.bayes.model.density import Density
from pullback.bayes.model.tracing.handlers import run_model
from pullback.ir.codegen.instructions import Instruction
from pullback.ir.codegen.table import PATTERNS, SCALAR
from pullback.ir.graph import Origin
from pullback.ir.lowering.source import is_users
from pullback.ir.operations.derivatives import CHEAP
from pullback.ir.operations.functions import OPERATIONS

Line = tuple[str, int]
SHARED = "(shared)"
_STEPS = "a loop's steps"

_PLAIN_NAMES = {
    "indexing": "gather repeat_runs copy_ranges tile take",
    "sums by group": "scatter sum_runs sum_short_runs sum_ranges sum_groups sum_tiles put",
    "matrix products": "matvec vecmat matmul",
    "triangular solves": "solve",
    "factorisations": "cholesky lu",
    "BLAS and LAPACK": "routines",
    "copying": "copy fill",
    "exp and log": "exp expm1 log log1p exp_neg_abs softplus logistic logaddexp xlogy xlog1py",
    "gamma functions": "lgamma digamma trigamma betaln",
    _STEPS: "recurrence",
}
_PLAIN = {name: plain for plain, names in _PLAIN_NAMES.items() for name in names.split()}


class Lines:
    """A site's own density is computed outside the model, and counts for its `sample` statement."""

    def __init__(self, density: Density) -> None:
        self._of_site = _SampleStatements(density).lines

    def of(self, origin: Origin) -> Line | None:
        return origin.source.line() or self._of_site.get(origin.site)

    def label(self, origin: Origin) -> str:
        line = self.of(origin)
        return f"{os.path.basename(line[0])}:{line[1]}" if line else SHARED

    def code(self, origin: Origin) -> str:
        return linecache.getline(*line).strip() if (line := self.of(origin)) else ""


class _SampleStatements(Messenger):
    """Records the line of each site, by running the model on abstract values."""

    def __init__(self, density: Density) -> None:
        super().__init__(density.source.bound)
        self.lines: dict[str, Line] = {}
        with density.source.precision.tracing():
            jax.make_jaxpr(self._run)()

    def _run(self) -> None:
        run_model(self, _zeros)

    def postprocess_message(self, message: dict[str, Any]) -> None:
        frames = traceback.walk_stack(inspect.currentframe())
        inside = itertools.takewhile(lambda at: at[0].f_code is not self._run.__code__, frames)
        lines = ((frame.f_code.co_filename, line) for frame, line in inside)
        if line := next((line for line in lines if is_users(line[0])), None):
            self.lines.setdefault(message.get("name") or "", line)


def _zeros(site: dict[str, Any]) -> Any:
    shape = site["fn"].shape(site["kwargs"].get("sample_shape", ()))
    return jnp.zeros(shape, int if site["fn"].support.is_discrete else float)


def main_work(instructions: Iterable[tuple[Instruction, int]]) -> str:
    """What most of the work is, by rough cost. Each instruction comes with how often it runs."""
    costs: Counter[str] = Counter()
    for each, iterations in instructions:
        kernel, pattern = each.kernel.removesuffix(SCALAR), PATTERNS.get(each.kernel)
        if iterations > 1 and each.length < 16:
            costs[_STEPS] += 10 * iterations
            continue
        sizes = [size for size in each.operands if isinstance(size, int) and size < 2**20]
        for op in pattern.operations if pattern else [kernel]:
            cost = OPERATIONS[op].cost if op in OPERATIONS else 3 * max([1, *sizes])
            cheap = op == "sum" or (op in OPERATIONS and cost <= 3 * CHEAP)
            name = _PLAIN.get(op, "arithmetic" if cheap else op.replace("_", " "))
            costs[name] += cost * each.length * iterations
    total = sum(costs.values())
    return ", ".join(name for name, cost in costs.most_common(2) if cost >= total / 5)
