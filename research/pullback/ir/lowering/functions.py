"""Functions of JAX that bring a derivative of their own, or a body that works on bits.

A call is taken for one of them only if its body, and its derivative rule if it has one, are the
very formulas that the installed JAX traces for that function. Any other is lowered by its rule:
these are here because the body or the rule would be slower or lose digits.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special

from pullback.ir.build import Builder
from pullback.ir.graph import Node
from pullback.ir.lowering.arithmetic import logaddexp
from pullback.ir.lowering.formulas import Formula, NotElementwise, formulas, long_axes, operand
from pullback.ir.lowering.rules import result_shape
from pullback.ir.lowering.tensors import broadcast_to, elementwise, transpose
from pullback.ir.lowering.values import Shape, Tensor


def hypot(f: Builder, a: Node, b: Node) -> Node:
    """Scaled so that it cannot overflow, and flat at the origin."""
    size = f("detach", f("max", f("abs", a), f("abs", b)))
    at_origin = f("eq", size, 0.0)
    x, y = (f("div", side, f("add", size, at_origin)) for side in (a, b))
    scaled = f("sqrt", f("add", f("add", f("square", x), f("square", y)), at_origin))
    return f("select", f("eq", size, math.inf), math.inf, f("mul", size, scaled))


def _gamma(f: Builder, x: Node) -> Node:
    """Below zero the sign alternates between the poles, where the value is NaN."""
    below = f("floor", x)
    alternating = f("add", f("mul", f("rem", below, 2.0), 2.0), 1.0)
    sign = f("select", f("eq", x, below), math.nan, alternating)
    return f("mul", f("exp", f("lgamma", x)), f("select", f("lt", x, 0.0), sign, 1.0))


def _log1mexp(f: Builder, x: Node) -> Node:
    """Mächler (2012). The form for large x is kept from a small one, where its slope is 0 / 0."""
    small = f("lt", x, math.log(2))
    near = f("log", f("neg", f("expm1", f("neg", x))))
    far = f("log1p", f("neg", f("exp", f("neg", f("select", small, 1.0, x)))))
    return f("select", small, near, far)


_Native = Callable[..., Node]

# By number of operands. Each is traced when it is first compared, so the cheap ones come first.
_WITH_A_RULE: dict[int, dict[Callable[..., Any], _Native]] = {
    1: {
        jax.nn.relu: lambda f, x: f("select", f("le", x, 0.0), 0.0, x),
        special.logit: lambda f, x: f("log", f("div", x, f("sub", 1.0, x))),
        jax.nn.log1mexp: _log1mexp,
        special.log_ndtr: lambda f, x: f("log_ndtr", x),
        special.ndtr: lambda f, x: f("ndtr", x),
        special.ndtri: lambda f, x: f("ndtri", x),
        special.gamma: _gamma,
    },
    2: {
        special.xlogy: lambda f, x, y: f("xlogy", x, y),
        special.xlog1py: lambda f, x, y: f("xlog1py", x, y),
        jnp.logaddexp: logaddexp,
        jnp.hypot: hypot,
    },
}


def lower_known(f: Builder, eqn: Any, args: Sequence[Tensor]) -> Tensor | None:
    """The first result of a `custom_jvp_call` or a `jit`, if its function is a known one."""
    candidates = _candidates(eqn)
    if not candidates or not (value := _value(eqn)):
        return None
    for function, native in candidates.items():
        theirs = _reference(function, len(args), eqn.primitive.name)
        if theirs and _same(eqn, value, *theirs):
            shape = result_shape(eqn)
            placed = [_placed(f, x, value.axes[i], len(shape)) for i, x in enumerate(args)]
            return broadcast_to(f, elementwise(f, functools.partial(native, f), *placed), shape)
    return None


def has_faithful_body(eqn: Any) -> bool:
    """Whether this is JAX's logsumexp, whose rule would compute the exponentials a second time."""
    if eqn.primitive.name != "custom_jvp_call" or len(eqn.invars) != 1 or len(eqn.outvars) != 1:
        return False
    if not (value := _value(eqn)) or value.reduced is None:
        return False
    theirs = _reference(special.logsumexp, 1, eqn.primitive.name, (2,))
    return theirs is not None and _same(eqn, value, *theirs)


def _candidates(eqn: Any) -> dict[Callable[..., Any], _Native]:
    if not eqn.outvars:
        return {}
    if eqn.primitive.name == "custom_jvp_call":
        return {} if eqn.params["num_consts"] else _WITH_A_RULE.get(len(eqn.invars), {})
    if eqn.primitive.name == "jit" and len(eqn.invars) == 2:
        steps = eqn.params["jaxpr"].eqns
        if any(step.primitive.name == "lgamma" for step in steps):
            return {special.betaln: lambda f, a, b: f("betaln", a, b)}
    return {}


@functools.cache
def _reference(
    function: Callable[..., Any], arity: int, primitive: str, shape: Shape = ()
) -> tuple[Any, Formula] | None:
    """The call that JAX traces for `function` and its formula, if it is one `primitive`."""
    operands = [jax.ShapeDtypeStruct(shape, np.float64)] * arity
    jaxpr = jax.make_jaxpr(lambda *args: function(*args))(*operands).jaxpr
    while len(jaxpr.eqns) == 1 and list(jaxpr.eqns[0].invars) == list(jaxpr.invars):
        (eqn,) = jaxpr.eqns
        if eqn.primitive.name == primitive:
            return (eqn, value) if (value := _value(eqn)) else None
        if eqn.primitive.name != "jit":
            break
        jaxpr = eqn.params["jaxpr"].jaxpr
    return None


def _same(eqn: Any, value: Formula, reference: Any, reference_value: Formula) -> bool:
    if value.digest != reference_value.digest:
        return False
    if eqn.primitive.name == "jit":
        return True
    try:
        ours = _derivative_rule(eqn)
    except NotElementwise:
        return False
    except Exception:
        # JAX cannot differentiate its xlogy of integers, so there is no rule to depart from.
        return any(var.aval.dtype.kind != "f" for var in eqn.invars)
    digests = [formula.digest for formula in _derivative_rule(reference)]
    alike = all((x.axes, x.reduced) == (value.axes, value.reduced) for x in ours)
    return alike and [x.digest for x in ours] == digests


def _operands(eqn: Any, role: str = "operand") -> list[Formula]:
    return [operand(i, var.aval.shape, role) for i, var in enumerate(eqn.invars)]


def _value(eqn: Any) -> Formula | None:
    has_rule = eqn.primitive.name != "jit"
    body = eqn.params["call_jaxpr" if has_rule else "jaxpr"]
    try:
        return formulas(body.jaxpr, body.consts, _operands(eqn), values_only=has_rule)[0]
    except NotElementwise:
        return None


def _derivative_rule(eqn: Any) -> list[Formula]:
    """The value and the tangent that a `custom_jvp` gives under differentiation."""
    jaxpr, consts, _ = eqn.params["jvp_jaxpr_fun"].call_wrapped(*[False] * len(eqn.invars))
    return formulas(jaxpr, consts, _operands(eqn) + _operands(eqn, "tangent"), values_only=True)


def _placed(f: Builder, x: Tensor, along: tuple[int, ...], rank: int) -> Tensor:
    """`x` with `rank` axes, and its long axes at `along`."""
    lengths: Shape = tuple(x.shape[axis] for axis in long_axes(x.shape))
    ordered = transpose(f, Tensor(x.node, lengths), np.argsort(along).tolist())
    at = dict(zip(along, lengths, strict=True))
    return Tensor(ordered.node, tuple(at.get(axis, 1) for axis in range(rank)))
