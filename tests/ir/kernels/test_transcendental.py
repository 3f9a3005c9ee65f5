"""The vectorised exponentials and logarithms over all of float64, against extended precision."""

import mpmath
import numpy as np
import pytest
import scipy.special

from pullback.ir.backends.interpreter import Interpreter
from pullback.ir.build import Builder
from pullback.ir.codegen.program import build_program
from pullback.ir.passes import Passes
from pullback.ir.transforms.reverse import vjp

from ..operations.test_functions import apply, run

RNG = np.random.default_rng(0)
TINY, HUGE = np.finfo(float).tiny, np.finfo(float).max
EDGES = [0.0, 1.0, np.inf, np.nan, 5e-324, 1e-310, TINY, HUGE, 709.78, 709.79, 708.4, 745.1, 745.2]
MAGNITUDES = np.concatenate(
    [
        EDGES,
        10.0 ** RNG.uniform(-323, 308, 20_000),
        RNG.uniform(0, 2, 20_000),
        RNG.uniform(0, 750, 20_000),
    ]
)
VALUES = np.concatenate([MAGNITUDES, -MAGNITUDES, 1 + RNG.normal(0, 1e-9, 1000)])

EXACT = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
    "softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))),
    "logistic": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))),
}


def on_constants(build, *arrays):
    """The entry point refuses inputs that are not finite, so these go in as unfolded data."""
    f = Builder(Passes(fold=False, identities=False))
    result = build(f, *map(f.const, arrays))
    program = build_program(f.const(0.0), result, 0, f.passes)
    assert program.instructions
    return Interpreter(program).run(np.zeros(0))[1]


@pytest.mark.parametrize("op", EXACT)
def test_within_four_ulp(op):
    found = on_constants(lambda f, x: apply(f, op, x), VALUES)
    with np.errstate(all="ignore"):
        exact = EXACT[op](VALUES.astype(np.longdouble))
        rounded = exact.astype(float)
    ordinary = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~ordinary], rounded[~ordinary])
    ulp = np.spacing(np.minimum(np.abs(rounded[ordinary]), HUGE / 2))
    assert (np.abs(found[ordinary] - exact[ordinary]) / ulp).max() <= 4


@pytest.mark.parametrize("op", EXACT)
def test_one_number_gives_what_a_vector_does(op):
    edges = np.array([*EDGES, *np.negative(EDGES)])
    alone = on_constants(lambda f, *xs: f.concat([apply(f, op, x) for x in xs]), *edges)
    np.testing.assert_allclose(alone, on_constants(lambda f, x: apply(f, op, x), edges), rtol=1e-15)


@pytest.mark.parametrize("scale", [1e-300, 1.0, 800.0])
@pytest.mark.parametrize("centre", [0.0, -500.0])
def test_a_sum_of_softplus_neither_overflows_nor_loses_small_terms(centre, scale):
    x = centre + scale * RNG.normal(size=20_003)
    found = on_constants(lambda f, x: f.sum(apply(f, "softplus", x)), x)
    np.testing.assert_allclose(found, EXACT["softplus"](x.astype(np.longdouble)).sum(), rtol=1e-13)


@pytest.mark.parametrize(
    ("op", "exact"),
    [
        ("lgamma", scipy.special.gammaln),
        ("digamma", scipy.special.digamma),
        ("log_ndtr", lambda x: scipy.special.log_ndtr(-x)),
    ],
)
def test_special_functions_far_out(op, exact):
    x = 10.0 ** RNG.uniform(-100, 100, 5000)
    found = on_constants(lambda f, x: f(op, x), -x if op == "log_ndtr" else x)
    np.testing.assert_allclose(found, exact(x), rtol=1e-13, atol=1e-13)


def test_logaddexp_of_infinities():
    a, b = (
        np.array([-np.inf, -np.inf, np.inf, np.inf, 1]),
        np.array([-np.inf, 2, np.inf, -np.inf, np.nan]),
    )
    found = on_constants(lambda f, *args: apply(f, "logaddexp", *args), a, b)
    np.testing.assert_array_equal(found, [-np.inf, 2, np.inf, np.inf, np.nan])


@pytest.mark.parametrize("op", ["sin", "cos"])
def test_waves_next_to_their_zeros(op):
    x = RNG.integers(2**22, size=5000) * (np.pi / 2)
    found = on_constants(lambda f, x: f(op, x), x)
    np.testing.assert_allclose(found, EXACT[op](x.astype(np.longdouble)), rtol=1e-15)


def test_the_remainder_is_exact():
    b = RNG.permutation(VALUES)
    with np.errstate(all="ignore"):
        for a in (VALUES, b * RNG.integers(100, size=len(b))):
            found = on_constants(lambda f, *args: f("rem", *args), a, b)
            np.testing.assert_array_equal(found, np.fmod(a, b))


@pytest.mark.parametrize("op", ["gammainc", "gammaincc"])
def test_incomplete_gamma_keeps_either_tail(op):
    rng, edges = np.random.default_rng(2), [-1.0, 0.0, 1e-300, 1.0, 1e300, np.inf, np.nan]
    a, x = np.hstack(
        [10 ** rng.uniform(-3, 2.5, (2, 20_000)), [*map(np.ravel, np.meshgrid(edges, edges))]]
    )
    found = on_constants(lambda f, *args: f(op, *args), a, x)
    np.testing.assert_allclose(found, getattr(scipy.special, op)(a, x), rtol=1e-12, atol=1e-300)


def test_incomplete_gamma_by_its_shape():
    a = np.repeat([1e-6, 0.3, 1.0, 2.0, 7.5, 60.0, 3000.5], 7)
    x = (a + 1) * np.tile([1e-8, 0.5, 0.97, 1.0, 1.05, 1.5, 30.0], 7)
    a, x = np.append(a, [1.0, 1e-3]), np.append(x, [5.001, 4.002])  # the slowest fractions

    def exact(a, x):
        sign, limits = (-1, (x, mpmath.inf)) if x > a else (1, (0, x))
        return sign * float(mpmath.diff(lambda s: mpmath.gammainc(s, *limits, regularized=True), a))

    found = on_constants(lambda f, *args: f("gammainc_by_shape", *args), a, x)
    np.testing.assert_allclose(found, [*map(exact, a, x)], rtol=1e-10, atol=1e-300)


def test_incomplete_gamma_by_a_huge_shape_joins_the_series():
    a, x = np.repeat(1e6 + np.array([0, 1e-9]), 9), np.tile(1e6 + 1e3 * np.arange(-4, 5), 2)
    found = on_constants(lambda f, *args: f("gammainc_by_shape", *args), a, x)
    np.testing.assert_allclose(found[9:], found[:9], rtol=2e-8)


def test_powers_are_within_eight_ulp():
    rng = np.random.default_rng(1)
    edges = np.array([*EDGES, *np.negative(EDGES), 2, -2, 3, -3, 0.5])
    x = np.concatenate([np.repeat(edges, len(edges)), VALUES])
    y = rng.normal(size=len(VALUES)) * 10 ** rng.uniform(-2, 3, len(VALUES))
    y = np.concatenate([np.tile(edges, len(edges)), y])
    found = on_constants(lambda f, x, y: f("pow", x, y), x, y)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found, np.power(x, y), rtol=8 * 2.0**-53, atol=5e-324)


@pytest.mark.parametrize("op", ["erf", "erfc", "log_ndtr"])
def test_the_normal_tail_keeps_its_digits(op):
    x = np.concatenate([np.linspace(-26, 26, 801), 10.0 ** np.arange(-300.0, 1, 20), [1e5, -1e5]])
    exact = {"log_ndtr": lambda x: mpmath.log1p(-mpmath.ncdf(-x))}.get(op) or getattr(mpmath, op)
    with mpmath.workdps(200):
        expected = [
            float(exact(each)) if each > -1e5 else getattr(scipy.special, op)(each) for each in x
        ]
    found = on_constants(lambda f, x: f(op, x), x)
    np.testing.assert_allclose(found, expected, rtol=1e-13 if op == "log_ndtr" else 1.5e-15)
    edges = np.array([np.inf, -np.inf, np.nan, HUGE, -HUGE])
    found = on_constants(lambda f, x: f(op, x), edges)
    np.testing.assert_array_equal(found, getattr(scipy.special, op)(edges))


def test_incomplete_beta_by_both_shapes():
    shapes = [(1e-3, 0.5), (0.5, 0.5), (1.0, 4.0), (2.0, 0.5), (7.5, 3.0), (300.5, 0.5), (90, 200)]
    a, b = np.repeat(shapes, 6, axis=0).T
    x = scipy.special.betaincinv(a, b, np.tile([1e-30, 0.01, 0.45, 0.6, 0.995, 1 - 1e-6], 7))
    x = np.clip(x, 1e-200, 1 - 1e-15)

    def slopes(f, a, b, x):
        value = f("betainc", a, b, x, f("sub", 1.0, x))
        return f.concat(vjp(f, [value], [f.const(np.ones(x.size))], [a, b]))

    def exact(a, b, x, order):
        return mpmath.diff(lambda p, q: mpmath.betainc(p, q, 0, x, regularized=True), (a, b), order)

    with mpmath.workdps(30):
        expected = [float(exact(*row, n)) for n in [(1, 0), (0, 1)] for row in np.c_[a, b, x]]
    f = Builder(Passes())
    found = slopes(f, *(f.param(i * len(x), len(x)) for i in range(3)))
    found = f.concat([found, f.zeros(len(x))])
    np.testing.assert_allclose(
        run(f, found, np.hstack([a, b, x]))[: 2 * len(x)], expected, rtol=1e-10
    )
