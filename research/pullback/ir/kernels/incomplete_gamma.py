"""The regularised incomplete gamma function, and its derivative by the shape, which SciPy lacks.

The series and the continued fraction (DLMF 8.7.1 and 8.9.2) are differentiated term by term, as in
Moore (1982), algorithm AS 187. Each gives a multiple of the density times x. A lane that has
converged adds nothing more, so its result does not depend on how long the others take.
"""

import math

from pullback.ir.kernels import from_scipy
from pullback.ir.kernels.special import digamma, lgamma
from pullback.ir.kernels.transcendental import exp, log, log1p
from pullback.ir.kernels.values import Value, Variable, patched, repeat, where

_CONVERGED = 2.0**-50
_LARGE_SHAPE = 40.0  # beyond it, the terms of the log density cancel
_HUGE_SHAPE = 1e6  # both take some 8 sqrt(a) terms near the median
_MOST_TERMS = 20_000.0


def tail(name: str, a: Value, x: Value) -> Value:
    """`gammainc` or `gammaincc`. SciPy is far slower, and serves where digits would be lost."""
    usual = (a > 0.0) & (a <= _LARGE_SHAPE) & (x > 0.0) & (x < math.inf)
    height, upper = exp(a * log(x) - x - lgamma(a)), x > a + 2.0
    below = height * _series(a, x, usual & ~upper)[0] / a
    above = height * _fraction(a, x, usual & upper)[0]
    if name == "gammainc":
        value = where(upper, 1.0 - above, below)
    else:
        value, usual = where(upper, above, 1.0 - below), usual & (upper | (below < 0.99))
    return patched(value, ~usual, lambda: from_scipy.call(name, a, x))


def by_shape(a: Value, x: Value) -> Value:
    log_x = log(x)
    height = exp(a * log_x - x - lgamma(a))
    iterates = (height > 0.0) & (a > 0.0) & (a <= _HUGE_SHAPE)
    upper, log_slope = x > a + 4.0, log_x - digamma(a + 1.0)
    total, total_slope = _series(a, x, iterates & ~upper)
    fraction, fraction_slope = _fraction(a, x, iterates & upper)
    ratio = where(
        upper,
        -(fraction * (log_slope + 1.0 / a) + fraction_slope),
        (total * log_slope + total_slope) / a,
    )
    ratio = patched(ratio, a > _HUGE_SHAPE, lambda: _asymptotic(a, x))
    return where(height.equals(0.0) | x.equals(math.inf), 0.0, height * ratio)


def _series(a: Value, x: Value, wanted: Value) -> tuple[Value, Value]:
    """The sum of x^n / ((a + 1) ... (a + n)), and its derivative."""
    one, zero = x.constant(1.0), x.constant(0.0)
    total, slope, harmonic, n = Variable(one), Variable(zero), Variable(zero), Variable(one)
    term = Variable(where(wanted, one, zero))

    def goes_on() -> Value:
        return term.get() > total.get() * 2.0**-56  # a smaller term leaves the total as it is

    with repeat(lambda: goes_on().any(), x):
        live, inverse = goes_on(), 1.0 / (a + n.get())
        term.set(where(wanted, term.get() * (x * inverse), 0.0))
        harmonic.add(inverse)
        total.add(term.get())
        slope.add(where(live, -term.get() * harmonic.get(), 0.0))
        n.add(1.0)
    return total.get(), slope.get()


def _fraction(a: Value, x: Value, wanted: Value) -> tuple[Value, Value]:
    """1 / (x + 1 - a + 1 (a - 1) / (x + 3 - a + 2 (a - 2) / ...)), and its derivative.

    It is summed as a series, by Steed's method. `d` is a ratio of successive denominators.
    """
    first = 1.0 / (x + 1.0 - a)
    d, term, total = (Variable(first) for _ in range(3))
    d_slope, term_slope, slope = (Variable(first * first) for _ in range(3))
    n = Variable(x.constant(1.0))

    def goes_on() -> Value:
        change = abs(term.get()) + abs(term_slope.get())
        return wanted & (change > total.get() * _CONVERGED) & (n.get() < _MOST_TERMS)

    with repeat(lambda: goes_on().any(), x):
        live, numerator = goes_on(), n.get() * (a - n.get())
        above, above_slope = numerator * d.get(), n.get() * d.get() + numerator * d_slope.get()
        d.set(1.0 / ((x + 1.0 - a) + 2.0 * n.get() + above))
        d_slope.set((1.0 - above_slope) * (d.get() * d.get()))
        factor, factor_slope = -above * d.get(), -above_slope * d.get() - above * d_slope.get()
        term_slope.set(where(live, term_slope.get() * factor + term.get() * factor_slope, 0.0))
        term.set(where(live, term.get() * factor, 0.0))
        total.add(term.get())
        slope.add(term_slope.get())
        n.add(1.0)
    return total.get(), slope.get()


def _asymptotic(a: Value, x: Value) -> Value:
    """From Temme's uniform expansion (DLMF 8.12), to first order in 1 / a."""
    excess = (x - a) / a
    return -(where(excess.equals(0.0), 1.0, log1p(excess) / excess) + 1.0 / (6.0 * a)) / a
