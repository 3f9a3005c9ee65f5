"""The values of the primitive cases that JAX ships. PULLBACK_TEST_HARNESSES=all runs every one."""

import os

import jax
import numpy as np
import pytest

from pullback.ir.build import Builder
from pullback.ir.evaluate import evaluate
from pullback.ir.graph import Origin
from pullback.ir.lowering.jaxpr import lower_jaxpr
from pullback.ir.lowering.rules import RULES
from pullback.ir.lowering.values import Tensor
from pullback.ir.passes import Passes

pytestmark = pytest.mark.slow
# JAX is the inexact one on digamma, and symmetrises what it hands to Cholesky.
SETTLED = {"digamma", "cholesky"}


def differs(case):
    """Whether any output differs with every operand a parameter. None if nothing was compared."""
    args = [np.asarray(arg) for arg in case.dyn_args_maker(np.random.RandomState(0))]
    if not args or any(a.dtype.kind not in "fb" or not 0 < a.size < 5000 for a in args):
        return None
    args = [a.astype(float) if a.dtype.kind == "f" else a for a in args]
    passes = Passes(identities=all(np.isfinite(a).all() for a in args))  # they assume so
    f, starts = Builder(passes), np.cumsum([0, *(a.size for a in args)]).tolist()
    inputs = [Tensor(f.param(s, a.size), a.shape) for s, a in zip(starts, args, strict=False)]
    try:
        closed = jax.make_jaxpr(case.dyn_fun)(*args)
    except TypeError:  # the case fixes a float32 operand of its own
        return None
    wanted = {i: Origin() for i in range(len(closed.out_avals))}
    outputs = list(lower_jaxpr(f, closed, inputs, wanted)[0].values())
    if not all(isinstance(output, Tensor) for output in outputs):
        return None
    x = np.concatenate([a.ravel() for a in args]).astype(float)
    expected = jax.tree.leaves(jax.jit(case.dyn_fun)(*args))
    return not all(
        np.allclose(evaluate([o.node], x)[o.node], np.ravel(e), 1e-6, 1e-9, equal_nan=True)
        for o, e in zip(outputs, expected, strict=True)
    )


def test_values_agree_with_xla():
    from jax._src.internal_test_util.test_harnesses import all_harnesses

    groups = RULES.keys() - SETTLED
    cases = [c for c in all_harnesses if c.dtype == np.float32 and c.group_name in groups]
    step = 1 if os.environ.get("PULLBACK_TEST_HARNESSES") == "all" else 2
    with jax.enable_x64():
        found = {case.fullname: differs(case) for case in cases[::step] if case.filter("cpu")}
    assert [name for name, wrong in found.items() if wrong] == []
    assert sum(wrong is False for wrong in found.values()) > 50
