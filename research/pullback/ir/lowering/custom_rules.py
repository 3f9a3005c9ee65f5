"""Functions that bring their own derivative. The rule is lowered like any other code.

Differentiating the body instead could give another result, or have to go through a long loop.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from pullback.ir.build import Builder
from pullback.ir.lowering.formulas import dataflow
from pullback.ir.lowering.hooks import guarding
from pullback.ir.lowering.rules import Call, any_value
from pullback.ir.lowering.tensors import elementwise
from pullback.ir.lowering.values import Foreign, Tensor, Unsupported, Value, tensors_only
from pullback.ir.operations.with_gradient import WithGradient
from pullback.ir.transforms.transposed import transposed
from pullback.jaxprs.interpreter import bind

PARAMETERS = {
    "custom_jvp_call": any_value("call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros"),
    "custom_vjp_call": any_value(
        "call_jaxpr fwd_jaxpr_thunk bwd out_trees num_consts symbolic_zeros"
    ),
    "call_hi_primitive": any_value("_prim"),
    "custom_linear_solve": any_value("const_lengths jaxprs"),
}


class CustomRules:
    """`call` must take each `custom_jvp` and `custom_vjp` for its body, as a rule calls itself."""

    def __init__(self, f: Builder, call: Call) -> None:
        self._f, self._call = f, call
        # An unrolled loop meets an equation many times.
        self._traced, self.body = functools.cache(_traced), functools.cache(_body)
        self.adds_nothing = functools.cache(_adds_nothing)

    def function(self, eqn: Any, args: Sequence[Value]) -> list[Value]:
        """A `custom_jvp_call`, a `custom_vjp_call`, or a primitive that is written in JAX."""
        tensors_only([arg for arg in args if not isinstance(arg, Foreign)])
        varying = {
            i: arg
            for i, (arg, var) in enumerate(zip(args, eqn.invars, strict=True))
            if isinstance(arg, Tensor) and arg.data is None and _is_real(var)
        }
        if not varying or not any(_is_real(var) and var.aval.size for var in eqn.outvars):
            return self._call(self.body(eqn), [*map(self._detached, args)])
        closed, count = self._traced(eqn, tuple(varying)), len(eqn.outvars)
        if eqn.primitive.name == "custom_jvp_call":
            # The tangent is linear, so it has the right gradient at any operand, such as x itself.
            both = self._call(closed, [*map(self._detached, args), *varying.values()])
            return self._joined(eqn, both[:count], tensors_only(both[count:]))
        found: list[Value] = []

        def pull_back(seeds: list[Tensor]) -> Sequence[Value]:
            found.extend(self._call(closed, [*args, *seeds]))
            return found[count:]

        surrogates = self._transposed([*varying.values()], eqn.outvars, pull_back)
        return self._joined(eqn, found[:count], surrogates)

    def linear_solve(self, eqn: Any, args: Sequence[Value], matvec: Call) -> list[Value]:
        """x solves A x = b, so dx = A⁻¹ (db - dA x). `matvec` lowers A x, with any rules in it."""
        jaxprs, rest, fixed = eqn.params["jaxprs"], list(args), {}
        for name, length in eqn.params["const_lengths"]._asdict().items():
            fixed[name], rest = rest[:length], rest[length:]
        rights = tensors_only(rest)
        found = self._call(jaxprs.solve, [*fixed["solve"], *rights])
        solution = [*map(self._detached, found)]
        if jaxprs.transpose_solve is None:
            raise Unsupported
        products = matvec(jaxprs.matvec, [*fixed["matvec"], *solution[: len(rights)]])
        gaps = [
            elementwise(self._f, functools.partial(self._f, "sub"), b, product)
            for b, product in zip(rights, tensors_only(products), strict=True)
        ]

        def pull_back(seeds: list[Tensor]) -> Sequence[Value]:
            operands = [*fixed["transpose_solve"], *seeds]
            return self._call(jaxprs.transpose_solve, operands)[: len(rights)]

        surrogates = self._transposed(gaps, eqn.outvars[: len(rights)], pull_back)
        return self._joined(eqn, solution[: len(rights)], surrogates) + solution[len(rights) :]

    def _detached(self, x: Value) -> Value:
        if not isinstance(x, Tensor) or x.data is not None or x.bounds:
            return x
        return elementwise(self._f, functools.partial(self._f, "detach"), x)

    def _transposed(
        self,
        inputs: Sequence[Tensor],
        results: Sequence[Any],
        pull_back: Callable[[list[Tensor]], Sequence[Value]],
    ) -> list[Tensor]:
        """Surrogates for the real ones of `results`, from the inputs' adjoints given theirs."""
        f, avals = self._f, [var.aval for var in results if _is_real(var)]
        starts = np.cumsum([0, *(aval.size for aval in avals)]).tolist()

        def cut(joined: Any) -> list[Tensor]:
            pairs = zip(starts, avals, strict=False)
            return [Tensor(f.gather(joined, at + np.arange(a.size)), a.shape) for at, a in pairs]

        seed = f.placeholder(starts[-1])
        pairs = zip(inputs, tensors_only(pull_back(cut(seed))), strict=True)
        adjoints = [(x.node, adjoint.node) for x, adjoint in pairs if x.data is None]
        if not adjoints:
            return cut(f.zeros(seed.size))
        return cut(transposed(f, [x for x, _ in adjoints], seed, [g for _, g in adjoints]))

    def _joined(self, eqn: Any, values: list[Value], surrogates: list[Tensor]) -> list[Value]:
        join, rest = functools.partial(self._f.apply, WithGradient()), iter(surrogates)
        return [
            elementwise(self._f, join, x, next(rest)) if _is_real(var) else x
            for x, var in zip(tensors_only(values), eqn.outvars, strict=False)
        ]


def _is_real(var: Any) -> bool:
    return bool(jax.dtypes.issubdtype(var.aval.dtype, np.floating))


def _body(eqn: Any) -> Any:
    if eqn.primitive.name != "call_hi_primitive":
        return eqn.params.get("call_jaxpr") or eqn.params["jaxpr"]
    if eqn.effects:
        raise Unsupported
    expand = functools.partial(eqn.primitive.to_lojax, **eqn.params)
    return jax.make_jaxpr(expand)(*(var.aval for var in eqn.invars))


def _adds_nothing(eqn: Any) -> bool:
    """Whether a `custom_jvp`'s rule is the very jaxpr that JAX derives from its body.

    The body then serves, and identities that keep its value's digits keep the gradient's too.
    """
    if eqn.primitive.name != "custom_jvp_call":
        return False
    varying = tuple(i for i, var in enumerate(eqn.invars) if _is_real(var))
    try:
        plain = _traced(eqn, varying, jaxpr_as_fun(eqn.params["call_jaxpr"]))
        return dataflow(plain) == dataflow(_traced(eqn, varying))
    except Unsupported:
        return False


def derivative_of(eqn: Any) -> Any:
    """The jaxpr of a function with its rule, by all of its real operands."""
    own = enumerate(eqn.invars)
    return _traced(eqn, tuple(i for i, v in own if _is_real(v) and i >= eqn.params["num_consts"]))


def _traced(eqn: Any, varying: tuple[int, ...], instead: Callable[..., Any] | None = None) -> Any:
    """The jaxpr from operands and tangents, or adjoints, to results and theirs, as JAX has it."""
    forward = eqn.primitive.name == "custom_jvp_call"

    def with_derivative(operands: list[Any], seeds: list[Any]) -> list[Any]:
        def function(*moving: Any) -> tuple[list[Any], list[Any]]:
            given = dict(enumerate(operands)) | dict(zip(varying, moving, strict=True))
            results = instead(*given.values()) if instead else bind(eqn, [*given.values()])
            real = [x for x, var in zip(results, eqn.outvars, strict=True) if _is_real(var)]
            return real, results

        at = [operands[i] for i in varying]
        if forward:
            _, tangents, results = jax.jvp(function, at, seeds, has_aux=True)
            return [*results, *tangents]
        _, pull_back, results = jax.vjp(function, *at, has_aux=True)
        return [*results, *pull_back(seeds)]

    seeded = [eqn.invars[i] for i in varying] if forward else filter(_is_real, eqn.outvars)
    avals = ([var.aval for var in variables] for variables in (eqn.invars, seeded))
    try:
        with guarding():
            return jax.make_jaxpr(with_derivative)(*avals)
    except Exception:
        raise Unsupported from None  # JAX raises it again, if the gradient is ever needed
