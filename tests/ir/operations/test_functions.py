"""Each elementwise operation: its kernel against JAX, its derivative against differences too."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special

from pullback.ir.backends.interpreter import Interpreter
from pullback.ir.build import Builder
from pullback.ir.codegen.patterns import FUSED
from pullback.ir.codegen.program import build_program
from pullback.ir.codegen.table import OPCODES
from pullback.ir.evaluate import evaluate
from pullback.ir.operations.functions import OPERATIONS
from pullback.ir.passes import Passes
from pullback.ir.traits import Trait
from pullback.ir.transforms.reverse import vjp

ANY, POSITIVE, UNIT, TRUTH = (-4, 4), (0.05, 30), (-0.9, 0.9), None

LARGE = (200, 500)


def constant(function):
    return lambda *args: function(*jax.lax.stop_gradient(args))


def betaln(a, b):
    return special.gammaln(a) + special.gammaln(b) - special.gammaln(a + b)


# The same function in JAX, and the range of each operand.
IN_JAX = {
    "add": (jnp.add, ANY, ANY),
    "sub": (jnp.subtract, ANY, ANY),
    "mul": (jnp.multiply, ANY, ANY),
    "div": (jnp.divide, ANY, POSITIVE),
    "rem": (jax.lax.rem, ANY, (0.5, 2)),
    "pow": (jnp.power, POSITIVE, UNIT),
    "max": (jnp.maximum, ANY, ANY),
    "min": (jnp.minimum, ANY, ANY),
    **{f"max{n}": (lambda *a: jnp.stack(a).max(0), *[ANY] * n) for n in (3, 4)},
    **{f"min{n}": (lambda *a: jnp.stack(a).min(0), *[ANY] * n) for n in (3, 4)},
    "cbrt": (jnp.cbrt, ANY),
    "log_ndtr_slope": (
        lambda x: jax.lax.stop_gradient(jax.vmap(jax.grad(special.log_ndtr))(x)),
        ANY,
    ),
    "to_float32": (lambda x: x + jax.lax.stop_gradient(x.astype("float32") - x), TRUTH),
    "neg": (jnp.negative, ANY),
    "select": (jnp.where, TRUTH, ANY, ANY),
    "detach": (jax.lax.stop_gradient, ANY),
    "max_grad_weight": (jax.vmap(jax.grad(jnp.maximum)), TRUTH, TRUTH),
    "clamp_index": (lambda i, last: jax.lax.stop_gradient(jnp.clip(i, 0, last)), ANY, (1, 3)),
    "is_finite": (jnp.isfinite, ANY),
    "lt": (jnp.less, TRUTH, TRUTH),
    "le": (jnp.less_equal, TRUTH, TRUTH),
    "eq": (jnp.equal, TRUTH, TRUTH),
    "not": (jnp.logical_not, TRUTH),
    "and": (jnp.logical_and, TRUTH, TRUTH),
    "or": (jnp.logical_or, TRUTH, TRUTH),
    "exp_neg_abs": (lambda x: jax.lax.stop_gradient(jnp.exp(-abs(x))), ANY),
    "softplus": (jax.nn.softplus, ANY),
    "logistic": (special.expit, ANY),
    "logaddexp": (jnp.logaddexp, ANY, ANY),
    "xlogy": (special.xlogy, ANY, POSITIVE),
    "xlog1py": (special.xlog1py, ANY, POSITIVE),
    "lgamma": (special.gammaln, (-4, 20)),
    "digamma": (special.digamma, (-4, 20)),
    "trigamma": (lambda x: jax.lax.stop_gradient(special.polygamma(1, x)), POSITIVE),
    "betaln": (betaln, POSITIVE, POSITIVE),
    "log_ndtr": (special.log_ndtr, (-19, 6)),
    "ndtr": (special.ndtr, ANY),
    "ndtri": (special.ndtri, (0.01, 0.99)),
    "erfinv": (special.erfinv, UNIT),
    "i0e": (special.i0e, (-30, 30)),
    "i1e": (special.i1e, (-30, 30)),
    "gammainc": (special.gammainc, POSITIVE, POSITIVE),
    "gammaincc": (special.gammaincc, POSITIVE, POSITIVE),
    "gammainc_by_shape": (constant(jax.lax.igamma_grad_a), POSITIVE, POSITIVE),
    "betainc": (lambda x: special.betainc(2.5, 0.7, x), (0.01, 0.99)),
    "betainc_by_shape": (constant(lambda x: x * jnp.log(x)), (0.01, 0.99)),  # of x^a, at a = 1
    "log_probability": (jnp.log, (0.01, 0.99)),
    "laplace_cdf": (jax.scipy.stats.laplace.cdf, ANY),
    "cauchy_cdf": (jax.scipy.stats.cauchy.cdf, ANY),
    "lgamma_gap": (lambda a, k: special.gammaln(a + k) - special.gammaln(a), LARGE, (50, 200)),
    "digamma_gap": (constant(lambda a, k: special.digamma(a + k) - special.digamma(a)), LARGE, ANY),
    "betaln_gap": (
        lambda a, b, j, k: betaln(a + j, b + k) - betaln(a, b),
        *[LARGE] * 2,
        *[(50, 150)] * 2,
    ),
    "tail_gap": (lambda p, q, sign: (p - q) * jax.lax.stop_gradient(sign), ANY, ANY, TRUTH),
    "div_or_zero": (constant(jnp.divide), ANY, POSITIVE),
    "half_if_nan": (constant(jnp.positive), ANY),
    "erf": (special.erf, ANY),
    "erfc": (special.erfc, ANY),
    "atan2": (jnp.atan2, ANY, ANY),
    "acosh": (jnp.acosh, (1.1, 9)),
    **{name: (getattr(jnp, name), POSITIVE) for name in ("sqrt", "log", "log1p")},
    **{name: (getattr(jnp, name), UNIT) for name in ("tan", "asin", "acos", "atanh")},
    **{name: (getattr(jnp, name), ANY) for name in ("square", "abs", "exp", "expm1", "tanh")},
    **{name: (getattr(jnp, name), ANY) for name in ("floor", "trunc", "rint", "sign")},
    **{name: (getattr(jnp, name), ANY) for name in ("sin", "cos", "atan", "sinh", "cosh", "asinh")},
}
# By design, unlike their slope.
NO_DERIVATIVE = {"detach", "exp_neg_abs", "trigamma", "log_ndtr_slope", "clamp_index"}
NO_DERIVATIVE |= {
    "gammainc_by_shape",
    "betainc_by_shape",
    "digamma_gap",
    "div_or_zero",
    "half_if_nan",
}


def apply(f, op, *args):
    if op in ("softplus", "logistic", "logaddexp"):
        args = (*args, f("exp_neg_abs", f("sub", *args) if args[1:] else args[0]))
    if op == "log_ndtr_slope":
        args = (*args, f("log_ndtr", *args))
    if op == "betainc":
        args = (2.5, 0.7, *args, f("sub", 1.0, *args))
    if op == "log_probability":
        args = (f("sub", 1.0, *args), *args)
    if op == "betainc_by_shape":
        args = (1.0, 1.0, *args, f("sub", 1.0, *args))
    if op in ("lgamma_gap", "digamma_gap", "betaln_gap"):
        name, starts = op.removesuffix("_gap"), args[: len(args) // 2]
        ends = [f("add", *pair) for pair in zip(starts, args[len(starts) :], strict=True)]
        rough = f("sub", f(name, *ends), f(name, *starts))
        args = (rough, *(ends if name == "lgamma" else ()), *args)
    return f(op, *args)


def run(f, output, x):
    return Interpreter(build_program(f.const(0.0), output, len(x), f.passes)).run(x)[1]


def test_every_operation_has_a_case():
    assert OPERATIONS.keys() == IN_JAX.keys()


@pytest.mark.parametrize("op", IN_JAX)
@pytest.mark.one_in(3)
def test_operation(op):
    function, *ranges = IN_JAX[op]
    rng, n = np.random.default_rng(0), 21
    args = np.array(
        [1.0 * rng.integers(2, size=n) if r is TRUTH else rng.uniform(*r, n) for r in ranges]
    )

    def value_and_slopes(*operands):
        value, pull = jax.vjp(lambda *a: function(*a).astype(float), *operands)
        return jnp.stack([value, *pull(jnp.ones(n))])

    with jax.enable_x64():
        expected = np.asarray(jax.jit(value_and_slopes)(*args))

    for size in (n, 1):  # the vector kernel and the scalar one
        f, x = Builder(Passes(identities=False)), args[:, :size].ravel()
        params = [f.param(i * size, size) for i in range(len(args))]
        result = apply(f, op, *params)
        both = f.concat([result, *vjp(f, [result], [f.const(np.ones(size))], params)])
        for found in (run(f, both, x), evaluate([both], x)[both]):
            np.testing.assert_allclose(found, expected[:, :size].ravel(), rtol=1e-10, atol=1e-12)

    f = Builder(Passes(identities=False))
    result = apply(f, op, *(f.param(i * n, n) for i in range(len(args))))
    for i in (i for i, r in enumerate(ranges) if r is not TRUTH and op not in NO_DERIVATIVE):
        step = 1e-6 * (np.arange(len(args)) == i)[:, None]
        above, below = (run(f, result, (args + sign * step).ravel()) for sign in (1, -1))
        np.testing.assert_allclose((above - below) / 2e-6, expected[1 + i], rtol=1e-5, atol=1e-6)


def observed_traits(op):
    """The traits that no point of a grid refutes, by the function's meaning in NumPy."""
    f, arity = Builder(Passes(identities=False)), len(IN_JAX[op]) - 1

    def at(args):
        y = apply(f, op, *(f.param(i * args.shape[1], args.shape[1]) for i in range(arity)))
        return evaluate([y], args.ravel())[y]

    def grid(*values):
        return np.array([*itertools.product(values, repeat=arity)]).T

    def scales(*operands):
        factors = np.where(np.isin(range(arity), operands), -2.0, 1.0)[:, None]
        return np.allclose(at(x * factors), -2 * y, equal_nan=True)

    x = grid(-5.5, -2.0, -1.0, -0.3, 0.0, 0.3, 1.0, 2.0, 5.5)
    y, extremes = at(x), grid(-1.7e308, -1.0, 0.0, 1.0, 1.7e308)
    truths = np.isin(at(grid(-2.0, 0.0, 1.0, np.inf, np.nan)), [0, 1]).all()
    holds = {
        Trait.COMMUTATIVE: arity == 2 and np.allclose(at(x[::-1]), y, equal_nan=True),
        Trait.TRUTH: truths,
        Trait.UNIT_SIZE: np.isin(np.abs(at(extremes)), [0, 0.5, 1]).all(),
        Trait.POSITIVE: not (y <= 0).any(),
        Trait.KEEPS_POSITIVE: (y[(x > 0).all(axis=0)] > 0).all(),
        Trait.KEEPS_FINITE: np.isfinite(y).all(),
        Trait.FINITE_ON_POSITIVE: np.isfinite(y[x[-1] > 0]).all(),
        Trait.NO_OVERFLOW: np.isfinite(at(extremes)).all(),
        Trait.KEEPS_OFFSET: np.abs(at(grid(1.0, 1e12))).max() > 1e11,
        Trait.CHOICE: (y == x).any(axis=0).all(),
        Trait.MAXIMUM: (y == x.max(axis=0)).all(),
        Trait.LINEAR: np.allclose(at(x + 3 * np.roll(x, 7, 1)), y + 3 * np.roll(y, 7)),
        Trait.SCALES_FIRST: scales(0),
        Trait.SCALES_SECOND: scales(1),
        Trait.SYMMETRIC_CDF: np.allclose(at(-x), 1 - y),
    }
    assert holds.keys() == set(Trait)
    return {trait for trait, found in holds.items() if found}


# A function that has one of these must say so, unless it is listed here with its reason.
NEVER_OMITTED = Trait.COMMUTATIVE | Trait.TRUTH | Trait.POSITIVE | Trait.KEEPS_FINITE | Trait.LINEAR
UNSTATED = {
    "detach": Trait.LINEAR,  # its derivative is not that of its value
    "is_finite": Trait.POSITIVE,  # the grid is finite
    "half_if_nan": Trait.LINEAR,  # the same
    "to_float32": Trait.LINEAR,  # it rounds
    "logaddexp": Trait.COMMUTATIVE,  # it has a third operand
    "betaln": Trait.COMMUTATIVE,  # `gamma_identities.py` tries both orders itself
}


@pytest.mark.parametrize("op", IN_JAX)
def test_traits_are_true_and_none_is_omitted(op):
    stated = OPERATIONS[op].traits
    with np.errstate(all="ignore"):
        observed = observed_traits(op)
    if Trait.TRUTH in stated:
        observed -= {Trait.KEEPS_FINITE}  # which follows from it
    assert not set(stated) - observed
    assert not (observed & set(NEVER_OMITTED)) - set(stated | UNSTATED.get(op, Trait.NONE))


@pytest.mark.parametrize("traits", [Trait.NONE, Trait.KEEPS_FINITE | Trait.POSITIVE], ids=str)
def test_a_false_or_omitted_trait_is_found(traits, monkeypatch):
    monkeypatch.setitem(OPERATIONS, "sin", dataclasses.replace(OPERATIONS["sin"], traits=traits))
    with pytest.raises(AssertionError):
        test_traits_are_true_and_none_is_omitted("sin")


@pytest.mark.parametrize("pattern", FUSED, ids=lambda pattern: pattern.name)
@pytest.mark.parametrize("size", [1, 21, 5000])
def test_superinstruction_is_chosen_and_equals_its_parts(pattern, size):
    if size == 1 and not pattern.has_scalar_form:
        size = 8
    f, rng, leaves = Builder(Passes(identities=False, blocks=False)), np.random.default_rng(1), []

    def build(expression):
        if isinstance(expression, str):
            leaves.append(f.param(len(leaves) * size, size))
            return leaves[-1]
        op, parts = expression
        args = [build(part) for part in parts]
        if op in ("softplus", "logistic", "logaddexp"):  # its last operand is no free one
            args[-1] = f("exp_neg_abs", f("sub", *args[:2]) if op == "logaddexp" else args[0])
        if op == "gather":
            return f.gather(args[0], rng.permutation(size))
        return f.sum(*args) if op == "sum" else f(op, *args)

    root = build(pattern.expression)
    x = rng.uniform(0.1, 2, len(leaves) * size)
    program = build_program(f.const(0.0), root, len(x), f.passes)
    assert program.instructions[-1].kernel.removesuffix(".scalar") == pattern.name
    found = Interpreter(program).run(x)[1]
    np.testing.assert_allclose(found, evaluate([root], x)[root], rtol=1e-12, atol=1e-14)


@pytest.mark.slow
@pytest.mark.parametrize("op", sorted(IN_JAX.keys() - {"detach"}))  # which needs no instruction
def test_a_fault_planted_in_a_kernel_is_found(op, monkeypatch):
    monkeypatch.setitem(OPCODES, op, OPCODES["abs" if op == "neg" else "neg"])
    with pytest.raises(AssertionError, match="Not equal"):
        test_operation(op)
