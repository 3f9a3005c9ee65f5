"""Where NumPyro's own formulas lose their digits. The reference is mpmath, at 60 digits or more."""

import functools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy import special
from numpyro.distributions.transforms import AffineTransform

import pullback as pb

from ...reference import assert_close, assert_matches, free, kernels

COUNTS = np.array([0, 3, 41, 17, 60, 2])
LOWS = np.array([2.0, 1.0, -3.0, 0.5, 1.5, 2.05])
Y = 2.1


def assert_exact(log_prob, exact, xs, tolerance=1e-10):
    """Of one parameter, with the slope from central differences in the same precision."""
    density = pb.lower(lambda: numpyro.factor("y", jnp.sum(log_prob(free("x")))))
    assert density.residual == ()
    with mp.workdps(90):
        step = mp.mpf(10) ** -20
        ends = [(exact(mp.mpf(x) + step), exact(mp.mpf(x) - step)) for x in xs]
        expected = [(float((b + a) / 2), [float((b - a) / 2 / step)]) for b, a in ends]
    assert_matches(density, np.array(xs, float)[:, None], expected, tolerance)


# Each family's distribution function, and its density.
FAMILIES = {
    dist.Normal: (mp.ncdf, mp.npdf),
    dist.Logistic: (lambda z: 1 / (1 + mp.exp(-z)), lambda z: 1 / (2 * mp.cosh(z / 2)) ** 2),
    dist.Laplace: (
        lambda z: mp.exp(z) / 2 if z < 0 else 1 - mp.exp(-z) / 2,
        lambda z: mp.exp(-abs(z)) / 2,
    ),
    dist.Cauchy: (lambda z: mp.atan2(1, -z) / mp.pi, lambda z: 1 / (mp.pi * (1 + z * z))),
}


def mass(family, low, high):
    def cdf(z):
        return FAMILIES[family][0](z) if mp.isfinite(z) else z > 0

    return cdf(-low) - cdf(-high) if low > 0 else cdf(high) - cdf(low)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
@pytest.mark.parametrize(
    ("low", "high"),
    [(2.0, 12.0), (LOWS, 3.0), (LOWS[:2], 3.0), (2.0, None), (LOWS, None), (None, 3.0)],
    ids=["both", "rows", "two rows", "left", "left rows", "right"],
)
def test_truncated(family, low, high):
    def exact(mean):
        top, lows = mp.inf if high is None else high, np.atleast_1d(-np.inf if low is None else low)
        height = FAMILIES[family][1](Y - mean)
        return sum(mp.log(height / mass(family, float(a) - mean, top - mean)) for a in lows)

    def log_prob(mean):
        top = None if high is None else np.full(np.shape(low), high)
        return dist.TruncatedDistribution(family(mean, 1.0), low=low, high=top).log_prob(Y)

    assert_exact(log_prob, exact, [0.3, 2.5, -6, -7, -30, -60, -900, 21, 70, 900], 1e-9)


@pytest.mark.parametrize("family", [dist.Normal, dist.Logistic], ids=["probit", "logit"])
def test_ordered_categories(family):
    cuts, seen = np.array([-1.0, 0.5, 2.0]), np.array([0, 1, 2, 3, 3, 1])
    edges, slopes = [-mp.inf, *cuts, mp.inf], np.linspace(0.8, 1.2, 6)

    def log_prob(x):
        if family is dist.Logistic:
            return dist.OrderedLogistic(x * slopes, cuts).log_prob(seen)
        below = special.ndtr(cuts - x * slopes[:, None])
        probs = jnp.diff(below, prepend=0.0, append=1.0)
        return jnp.log(probs[np.arange(6), seen])

    def exact(x):
        rows = zip(seen, slopes.tolist(), strict=True)
        return sum(mp.log(mass(family, edges[k] - x * b, edges[k + 1] - x * b)) for k, b in rows)

    assert_exact(log_prob, exact, [0.2, -9, 9, -25, 25])


def upper_gamma(a, x):
    return mp.gammainc(a, x, mp.inf, regularized=True)


SURVIVAL = {
    "normal": (lambda x: jnp.log(1 - dist.Normal().cdf(x)), lambda x: mp.ncdf(-x)),
    "erf": (lambda x: jnp.log(1 - 0.5 * (1 + special.erf(x))), lambda x: mp.erfc(x) / 2),
    "sigmoid": (lambda x: jnp.log1p(-jax.nn.sigmoid(x)), lambda x: 1 / (1 + mp.exp(x))),
    "log-normal": (
        lambda x: jnp.log1p(-dist.LogNormal(-x).cdf(1.0)),
        lambda x: mp.ncdf(-x),
    ),
    "exponential": (lambda x: jnp.log1p(-dist.Exponential(x).cdf(3.0)), lambda x: mp.exp(-3 * x)),
    "weibull": (lambda x: jnp.log1p(-dist.Weibull(1.0, 2.0).cdf(x)), lambda x: mp.exp(-x * x)),
    "gamma": (
        lambda x: jnp.log1p(-dist.Gamma(jnp.sqrt(x), x).cdf(3.0)),
        lambda x: upper_gamma(mp.sqrt(x), 3 * x),
    ),
    "gamma interval": (
        lambda x: jnp.log(dist.Gamma(2.5, x).cdf(4.0) - dist.Gamma(2.5, x).cdf(3.0)),
        lambda x: upper_gamma(2.5, 3 * x) - upper_gamma(2.5, 4 * x),
    ),
    "censored": (
        lambda x: dist.RightCensoredDistribution(dist.Normal(-x / 10), True).log_prob(1.5),
        lambda x: mp.ncdf(-1.5 - x / 10),
    ),
}


@pytest.mark.parametrize("name", SURVIVAL)
def test_upper_tail(name):
    log_prob, probability = SURVIVAL[name]
    assert_exact(log_prob, lambda x: mp.log(probability(x)), [0.01, 0.4, 7, 9, 25, 60])


def lower_beta(a, b, x):
    return mp.betainc(a, b, 0, x, regularized=True)


def student_tail(df, z):
    half = lower_beta(df / 2, 0.5, df / (df + z * z)) / 2
    return half if z > 0 else 1 - half


def student_by_cases(df, z):
    half = 0.5 * special.betainc(df / 2, 0.5, df / (df + z**2))
    return jnp.where(z > 0, 1 - half, half)


BETA_TAILS = {
    "t by cases": (
        lambda x: jnp.log1p(-student_by_cases(30.0, x - 1)),
        lambda x: student_tail(30, x - 1),
    ),
    "F": (
        lambda x: jnp.log(1 - special.betainc(1.5, 4.0, 3 * jnp.exp(x) / (3 * jnp.exp(x) + 8))),
        lambda x: lower_beta(4, 1.5, 8 / (3 * mp.exp(x) + 8)),
    ),
    "binomial": (
        lambda x: jnp.log1p(-special.betainc(40.0 - 7, 7 + 1.0, 1 - jnp.exp(-x))),
        lambda x: lower_beta(8, 33, mp.exp(-x)),
    ),
    "beta with nearly all its mass at 0": (
        lambda x: jnp.log(1 - special.betainc(0.01, 2.0, jnp.exp(-x))),
        lambda x: 1 - lower_beta(mp.mpf(0.01), 2, mp.exp(-x)),
    ),
    "t interval": (
        lambda x: jnp.log(dist.StudentT(30.0, -x).cdf(2.0) - dist.StudentT(30.0, -x).cdf(1.0)),
        lambda x: student_tail(30, 1 + x) - student_tail(30, 2 + x),
    ),
    "exponential interval": (
        lambda x: jnp.log(dist.Exponential(x).cdf(4.0) - dist.Exponential(x).cdf(3.0)),
        lambda x: mp.exp(-3 * x) - mp.exp(-4 * x),
    ),
    "truncated t": (
        lambda x: (
            dist.StudentT(30.0, -x).log_prob(2.0)
            - dist.TruncatedDistribution(dist.StudentT(30.0, -x), low=1.0, high=3.0).log_prob(2.0)
        ),
        lambda x: student_tail(30, 1 + x) - student_tail(30, 3 + x),
    ),
}


@pytest.mark.parametrize("name", BETA_TAILS)
def test_upper_tail_of_beta_and_its_relatives(name):
    log_prob, probability = BETA_TAILS[name]
    assert_exact(log_prob, lambda x: mp.log(probability(x)), [0.01, 0.4, 7, 25, 60])


# A distribution with the parameter x, and its survival function at y. Large x is far in the tail.
CENSORED = {
    "t": (lambda x: dist.StudentT(30.0, -x, 0.5), lambda x, y: student_tail(30, 2 * (y + x))),
    "t by all": (
        lambda x: dist.StudentT(3 + x, -x, 1 / (1 + x)),
        lambda x, y: student_tail(3 + x, (y + x) * (1 + x)),
    ),
    "t by its degrees": (
        lambda x: dist.StudentT(3 * x, 1.5, 0.01),
        lambda x, y: student_tail(3 * x, 100 * (y - 1.5)),
    ),
    "beta": (
        lambda x: dist.TransformedDistribution(dist.Beta(1 + x / 9, 3 * x), AffineTransform(0, 8)),
        lambda x, y: lower_beta(3 * x, 1 + x / 9, 1 - y / 8),
    ),
    "negative binomial": (
        lambda x: dist.NegativeBinomial2(jnp.exp(-x), 2 + x),
        lambda x, y: lower_beta(y + 1, 2 + x, 1 / (1 + (2 + x) * mp.exp(x))),
    ),
    "Poisson": (
        lambda x: dist.Poisson(jnp.exp(-x)),
        lambda x, y: mp.gammainc(y + 1, 0, mp.exp(-x), regularized=True),
    ),
    "gamma": (lambda x: dist.Gamma(2 + x / 9, x), lambda x, y: upper_gamma(2 + x / 9, x * y)),
    "normal": (lambda x: dist.Normal(-x / 3), lambda x, y: mp.ncdf(-y - x / 3)),
    "half-normal": (lambda x: dist.HalfNormal(9 / x), lambda x, y: 2 * mp.ncdf(-y * x / 9)),
    "logistic": (lambda x: dist.Logistic(-x), lambda x, y: 1 / (1 + mp.exp(y + x))),
    "Gumbel": (lambda x: dist.Gumbel(-x), lambda x, y: -mp.expm1(-mp.exp(-y - x))),
    "Weibull": (lambda x: dist.Weibull(9 / x, 1.5), lambda x, y: mp.exp(-((y * x / 9) ** 1.5))),
    "exponential": (dist.Exponential, lambda x, y: mp.exp(-x * y)),
}
TIMES = np.array([2.0, 1.0, 3.0, 5.0, 1.0, 4.0])


@pytest.mark.parametrize("rows", [pytest.param(1, marks=pytest.mark.slow), 6])
@pytest.mark.parametrize("name", CENSORED)
@pytest.mark.one_in(2)
def test_right_censored(name, rows):
    family, survival = CENSORED[name]
    assert_exact(
        lambda x: dist.RightCensoredDistribution(family(x), np.True_).log_prob(TIMES[:rows]),
        lambda x: sum(mp.log(survival(x, mp.mpf(y))) for y in TIMES[:rows]),
        [0.4, 9, 45],
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(CENSORED.keys() - {"beta"}))  # where NumPyro raises
def test_censored_to_intervals_and_on_either_side(name):
    family, survival = CENSORED[name]
    left, right = np.eye(6, dtype=bool)[[2, 3]]

    def log_prob(x):
        censored = dist.IntervalCensoredDistribution(family(x), left, right)
        return censored.log_prob(np.c_[TIMES, TIMES + 1])

    def exact(x):
        above = [1 if a else survival(x, mp.mpf(y)) for a, y in zip(left, TIMES, strict=True)]
        beyond = [0 if b else survival(x, mp.mpf(y + 1)) for b, y in zip(right, TIMES, strict=True)]
        return sum(mp.log(a - b) for a, b in zip(above, beyond, strict=True))

    assert_exact(log_prob, exact, [0.4, 9, 45], 1e-9)


@pytest.mark.parametrize("y", [0, 1])
def test_probit_regression_has_no_floor(y):
    assert_exact(
        lambda x: dist.Bernoulli(special.ndtr(x)).log_prob(y),
        lambda x: mp.log(mp.ncdf(x if y else -x)),
        [-60, -9, 0.4, 9, 60],
    )


def test_the_models_own_clip_stays():
    assert_exact(
        lambda x: dist.Bernoulli(jnp.clip(special.ndtr(x), 0.0, 1 - 2.0**-40)).log_prob(0),
        lambda x: mp.log(max(mp.ncdf(-x), mp.mpf(2) ** -40)),
        [0.4, 6, 9, 60],
    )


@pytest.mark.slow
def test_the_checks_know_that_numpyro_stops_at_its_clip():
    def model():
        family = dist.Normal(numpyro.sample("mean", dist.Normal(0, 0.3)))
        censored = dist.RightCensoredDistribution(family, np.arange(4) == 3)
        numpyro.sample("y", censored, obs=np.array([0.1, -0.3, 0.2, 20.0]))

    density = pb.lower(model)
    assert pb.gradcheck(density, np.zeros(1)).passed
    draws = pb.sample(density, chains=2, warmup=200, draws=1000, progress=False).draws["mean"]
    assert draws.mean() == pytest.approx(1.327, abs=0.05)  # it is 0 under the clip


def test_a_censored_tail_that_underflows_stays_finite():
    assert_exact(
        lambda x: dist.RightCensoredDistribution(dist.Gamma(2.0, x), np.True_).log_prob(3.0),
        lambda x: mp.log(1e-300),
        [1e4],
    )


def log_rising(a, k):
    return mp.loggamma(a + int(k)) - mp.loggamma(a)


def negative_binomial(shape, k):
    odds = 50 / shape
    return log_rising(shape, k) - log_rising(1, k) + k * mp.log(odds) - (shape + k) * mp.log1p(odds)


def beta_binomial(size, k):
    chances = log_rising(size / 4, k) + log_rising(size * 3 / 4, 60 - k) - log_rising(size, 60)
    return mp.log(mp.binomial(60, k)) + chances


def student(df, y):
    height = mp.loggamma((df + 1) / 2) - mp.loggamma(df / 2) - mp.log(df * mp.pi) / 2
    return height - (df + 1) / 2 * mp.log1p((y / mp.mpf(8)) ** 2 / df)


CONCENTRATED = {
    "NegativeBinomial2": (
        lambda c, k: dist.NegativeBinomial2(50.0, c).log_prob(k),
        negative_binomial,
    ),
    "NegativeBinomialLogits": (
        lambda c, k: dist.NegativeBinomialLogits(c, jnp.log(50 / c)).log_prob(k),
        negative_binomial,
    ),
    "BetaBinomial": (
        lambda c, k: dist.BetaBinomial(c / 4, 0.75 * c, 60).log_prob(k),
        beta_binomial,
    ),
    "DirichletMultinomial": (
        lambda c, k: dist.DirichletMultinomial(c * np.array([0.25, 0.75]), 60).log_prob(
            np.stack([k, 60 - k], -1)
        ),
        beta_binomial,
    ),
    "StudentT": (lambda c, k: dist.StudentT(c).log_prob(k / 8), student),
    "by hand": (lambda c, k: special.gammaln(k + c) - special.gammaln(c), log_rising),
}


@pytest.mark.parametrize("counts", [COUNTS[2:3], COUNTS[:3], COUNTS], ids=len)
@pytest.mark.parametrize("name", CONCENTRATED)
def test_huge_concentration(name, counts):
    log_prob, exact = CONCENTRATED[name]
    assert_exact(
        lambda x: log_prob(jnp.exp(x), counts),
        lambda x: sum(exact(mp.exp(x), k) for k in counts.tolist()),
        [-1, 2, 5, 6, 8, 18, 35, 46, 70],
        1e-10 if jax.__version_info__ >= (0, 12) else 1e-7,  # the error of its `betaln`
    )


@pytest.mark.parametrize("states", [2, 3, 6])
@pytest.mark.parametrize("form", ["logsumexp", "logaddexp", "unrolled"])
def test_impossible_states(states, form):
    """A chain that moves only to the right, against the forward algorithm on probabilities."""
    signal = np.repeat(np.arange(states), 2) + 0.3
    stays, steps = np.diag(np.arange(states) < states - 1), np.eye(states, k=1)

    def chain(total, weigh, into):
        def model():
            stay = jax.nn.sigmoid(free("stay", states))[:, None]
            moves = into(stay * stays + (1 - stay) * steps + (np.eye(states) - stays))

            def step(state, y):
                seen = into(jnp.exp(dist.Normal(jnp.arange(states) + free_shift).log_prob(y)))
                return weigh(total(weigh(state[:, None], moves)), seen), None

            state, free_shift = into(np.eye(states)[0]), free("shift")
            for y in signal if form == "unrolled" else ():
                state = step(state, y)[0]
            state = state if form == "unrolled" else jax.lax.scan(step, state, signal)[0]
            numpyro.factor("y", total(state) if into is jnp.log else jnp.log(total(state)))

        return pb.lower(model)

    def log_total(x):
        return (
            functools.reduce(jnp.logaddexp, x) if form == "logaddexp" else special.logsumexp(x, 0)
        )

    x = np.linspace(-0.5, 0.7, states + 1)
    expected = chain(lambda x: x.sum(0), jnp.multiply, jnp.asarray).value_and_grad(x)
    assert_matches(chain(log_total, jnp.add, jnp.log), [x], [expected])


@pytest.mark.parametrize("total", [40, COUNTS + 1, COUNTS], ids=["one", "rows", "with zeros"])
def test_binomial_logits_reach_softplus(total):
    density = pb.lower(
        lambda: numpyro.sample("y", dist.Binomial(total, logits=free("x", 6)), obs=COUNTS // 2)
    )
    assert any("softplus" in kernel for kernel in kernels(density))
    assert_close(density.value_and_grad(np.zeros(6))[1], COUNTS // 2 - total / 2)


@pytest.mark.parametrize("x", [20.0, 28.0, 35.0])
def test_a_probability_near_one_keeps_its_gradient(x):
    density = pb.lower(lambda: numpyro.sample("p", dist.Beta(2, 2)))
    np.testing.assert_allclose(density.value_and_grad([x])[1], -2 * np.tanh(x / 2), rtol=1e-12)
