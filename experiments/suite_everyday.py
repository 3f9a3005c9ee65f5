"""Models of the kinds in textbooks and tutorials, on simulated data of the usual sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import factor, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.contrib.hsgp.approximation import hsgp_squared_exponential


def normals(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def codes(seed, levels, rows):
    return np.random.default_rng(seed).integers(levels, size=rows)


def batting():
    """Beta-binomial partial pooling of 18 players."""
    mean, strength = sample("mean", dist.Uniform()), sample("strength", dist.Pareto(1, 1.5))
    with plate("player", 18):
        skill = sample("skill", dist.Beta(mean * strength, (1 - mean) * strength))
        sample("hits", dist.Binomial(45, probs=skill), obs=7 + codes(0, 12, 18))


def volatility():
    walk = dist.GaussianRandomWalk(sample("step", dist.Exponential(50.0)), 2500)
    returns = dist.StudentT(sample("tails", dist.Exponential(0.1)), 0, jnp.exp(sample("h", walk)))
    sample("returns", returns, obs=normals(0, 2500))


def horseshoe():
    x = normals(0, 150, 40)
    scales = sample("global", dist.HalfCauchy(0.1)) * sample(
        "local", dist.HalfCauchy().expand([40])
    )
    mean = jnp.dot(x, scales * sample("z", dist.Normal().expand([40])))
    sample("y", dist.Normal(mean, sample("sd", dist.HalfNormal())), obs=x[:, 0] + normals(1, 150))


def hilbert_process():
    x = np.linspace(-1, 1, 500)
    height, length = sample("height", dist.HalfNormal()), sample("length", dist.InverseGamma(5, 1))
    curve = hsgp_squared_exponential(x, height, length, ell=1.5, m=30)
    y = np.sin(5 * x) + 0.3 * normals(0, 500)
    sample("y", dist.Normal(curve, sample("sd", dist.HalfNormal())), obs=y)


def overdispersed():
    site = codes(0, 40, 1500)
    effects = sample("spread", dist.HalfNormal()) * sample("z", dist.Normal().expand([40]))
    rate = jnp.exp(effects[site] + normals(1, 1500, 3) @ sample("b", dist.Normal().expand([3])))
    counts = np.random.default_rng(2).negative_binomial(2, 0.4, 1500)
    sample("y", dist.NegativeBinomial2(rate, sample("shape", dist.Gamma(2, 0.5))), obs=counts)


def survival():
    times, ended = np.exp(normals(0, 400) / 2), codes(1, 4, 400) > 0
    scale = jnp.exp(normals(2, 400, 4) @ sample("b", dist.Normal().expand([4])))
    shape = sample("shape", dist.Gamma(2, 1))
    sample("events", dist.Weibull(scale[ended], shape), obs=times[ended])
    factor("censored", -((times[~ended] / scale[~ended]) ** shape))


def choices():
    """Softmax regression."""
    logits = normals(0, 600, 8) @ sample("w", dist.Normal().expand([8, 5]))
    logits += sample("bias", dist.Normal().expand([5]))
    sample("y", dist.Categorical(logits=logits), obs=codes(1, 5, 600))


def factorisation():
    users, items = (
        sample("u", dist.Normal().expand([100, 5])),
        sample("v", dist.Normal().expand([60, 5])),
    )
    mean = jnp.sum(users[codes(0, 100, 2000)] * items[codes(1, 60, 2000)], axis=-1)
    sample("y", dist.Normal(mean, sample("sd", dist.HalfNormal())), obs=normals(2, 2000))


def correlated_outcomes():
    scales = sample("scales", dist.HalfNormal().expand([5]))
    tril = scales[:, None] * sample("correlation", dist.LKJCholesky(5, 2.0))
    joint = dist.MultivariateNormal(sample("mean", dist.Normal().expand([5])), scale_tril=tril)
    sample("y", joint, obs=normals(0, 200, 5))


def local_level():
    """A latent state in NumPyro's own `scan`."""
    drift, sd = sample("drift", dist.HalfNormal()), sample("sd", dist.HalfNormal())

    def step(level, y):
        level = level + drift * sample("shock", dist.Normal())
        sample("y", dist.Normal(level, sd), obs=y)
        return level, None

    scan(step, sample("start", dist.Normal()), 0.3 * normals(0, 150).cumsum() + normals(1, 150))


def topics():
    """Topics summed out of a bag of words."""
    words = sample("words", dist.Dirichlet(jnp.ones(60)).expand([4]))
    shares = sample("shares", dist.Dirichlet(jnp.ones(4)).expand([30]))
    each = jnp.log(shares)[codes(0, 30, 1200)] + jnp.log(words).T[codes(1, 60, 1200)]
    factor("y", jax.nn.logsumexp(each, axis=-1))


MODELS = [
    batting,
    volatility,
    horseshoe,
    hilbert_process,
    overdispersed,
    survival,
    choices,
    factorisation,
    correlated_outcomes,
    local_level,
    topics,
]
