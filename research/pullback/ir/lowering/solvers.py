"""JAX's solvers that stop at a limit on their steps, and return what they have without a word.

`minimize` is not among them: its result says whether it succeeded.
"""

import math
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

from jax import lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from pullback.ir.lowering.guards import guard
from pullback.ir.lowering.source import in_jax, jax_frames
from pullback.jaxprs.interpreter import leading_to

# By the file and the function that hold the loop.
_SOLVERS = {
    ("experimental/ode.py", "scan_fun"): "odeint ran out of steps, or its step fell to zero",
    ("_src/scipy/sparse/linalg.py", "_cg_solve"): "cg did not converge in maxiter steps",
    ("_src/scipy/sparse/linalg.py", "_bicgstab_solve"): "bicgstab did not converge",
    ("_src/scipy/sparse/linalg.py", "_gmres_solve"): "gmres did not converge in maxiter steps",
}
_SOLVED = 1e-14  # a residual that has shrunk by this will do, even for a tolerance of zero


def unless_unfinished(
    caller: FrameType, args: Sequence[Any], params: Mapping[str, Any], finals: Sequence[Any]
) -> Sequence[Any]:
    """The results of a `while`, as NaN if it is a solver's and ended short of its goal."""
    calls = ((in_jax(each.f_code.co_filename), each.f_code.co_name) for each in jax_frames(caller))
    if not (failure := next(filter(None, map(_SOLVERS.get, calls)), None)):
        return finals
    # The goal is the first comparison of floats: a time to reach, or a residual to get below.
    closed, tested = params["cond_jaxpr"], args[: params["cond_nconsts"]]
    goal = next(
        each
        for each in closed.jaxpr.eqns
        if each.primitive.name in ("lt", "gt") and each.invars[0].aval.dtype.kind == "f"
    )
    outputs = [goal.outvars[0], goal.invars[0]]
    test = jaxpr_as_fun(ClosedJaxpr(leading_to(closed.jaxpr, outputs), closed.consts))
    unfinished, residual = test(*tested, *finals)
    if goal.primitive.name == "gt":
        unfinished &= residual > _SOLVED * test(*tested, *args[-len(finals) :])[1]
    with guard(failure):
        return [
            lax.select(unfinished, lax.full_like(x, math.nan), x) if x.dtype.kind in "fc" else x
            for x in finals
        ]
