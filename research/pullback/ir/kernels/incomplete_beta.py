"""The derivative of the regularised incomplete beta function by a shape, which SciPy and JAX lack.

It differentiates the continued fraction (DLMF 8.17.22) term by term, from whichever end of the
interval that converges quickly.
"""

from pullback.ir.kernels.special import betaln, digamma
from pullback.ir.kernels.transcendental import exp, log, log1p
from pullback.ir.kernels.values import Value, Variable, repeat, where

_CONVERGED = 2.0**-60
_MOST_TERMS = 100_000.0  # it takes about the square root of the larger shape


def by_shape(a: Value, b: Value, x: Value, rest: Value) -> Value:
    """By `a`. `rest` is 1 - x, and whichever of the two is small has all its digits."""
    log_x, log_rest = (where(u < 0.5, log(u), log1p(-v)) for u, v in ((x, rest), (rest, x)))
    height = exp(a * log_x + b * log_rest - betaln(a, b))
    lower = x * (a + b + 2.0) < a + 1.0
    p, q, u = where(lower, a, b), where(lower, b, a), where(lower, x, rest)
    by_p = where(lower, x.constant(1.0), x.constant(0.0))
    total, slope = _fraction(p, q, u, by_p, (height > 0.0) & (a > 0.0) & (b > 0.0))
    log_slope = log_x - digamma(a + by_p) + digamma(a + b)
    size = height / p * (total * log_slope + slope)
    return where(height.equals(0.0), 0.0, where(lower, size, -size))


def _fraction(p: Value, q: Value, u: Value, by_p: Value, wanted: Value) -> tuple[Value, Value]:
    """1 / (1 + n1 / (1 + n2 / ...)) by Steed's method, and its derivative by p, or else by q."""
    d, term, total = (Variable(u.constant(1.0)) for _ in range(3))
    d_slope, term_slope, slope, count = (Variable(u.constant(0.0)) for _ in range(4))

    def take(live: Value, numerator: Value, numerator_slope: Value) -> None:
        above = numerator * d.get()
        above_slope = numerator_slope * d.get() + numerator * d_slope.get()
        d.set(1.0 / (1.0 + above))
        d_slope.set(-above_slope * (d.get() * d.get()))
        factor = -above * d.get()  # which is d - 1, so that it has the slope of d
        term_slope.set(where(live, term_slope.get() * factor + term.get() * d_slope.get(), 0.0))
        term.set(where(live, term.get() * factor, 0.0))
        total.add(term.get())
        slope.add(term_slope.get())

    def goes_on() -> Value:
        change = abs(term.get()) + abs(term_slope.get())
        return wanted & (change > total.get() * _CONVERGED) & (count.get() < _MOST_TERMS)

    with repeat(lambda: goes_on().any(), u):
        live, m = goes_on(), count.get()
        first, second, third = (1.0 / (p + (2.0 * m + i)) for i in (0.0, 1.0, 2.0))
        odd = -(p + m) * (p + q + m) * u * first * second
        take(live, odd, odd * (1.0 / (p + q + m) + by_p * (1.0 / (p + m) - first - second)))
        scale = (m + 1.0) * u * second * third
        even = scale * (q - (m + 1.0))
        take(live, even, (1.0 - by_p) * scale - by_p * even * (second + third))
        count.add(1.0)
    return total.get(), slope.get()
