"""Models as applied work has them, whose gradients or posteriors were among the slowest.

All but the last two come from posteriordb (Stan developers, BSD 3-Clause). A model's arguments are
named after the entries of its data set, in which indices start at 1.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.experimental.ode import odeint
from numpyro import factor, plate, sample
from numpyro.distributions import constraints
from suite_everyday import normals

MODELS = {}  # by name: the model, and posteriordb's name of its data or None


def on(data):
    def register(model):
        MODELS[model.__name__] = model, data
        return model

    return register


def flat(name, shape=(), support=constraints.real):
    return sample(name, dist.ImproperUniform(support, (), shape))


@on("arma")
def arma11(y):
    mu = sample("mu", dist.Normal(0, 10))
    phi = sample("phi", dist.Normal(0, 2))
    theta = sample("theta", dist.Normal(0, 2))
    sigma = sample("sigma", dist.HalfCauchy(2.5))

    def step(carry, now):
        last, error = carry
        mean = mu + phi * last + theta * error
        return (now, now - mean), mean

    _, mean = jax.lax.scan(step, (mu, 0.0), y)
    sample("y", dist.Normal(mean, sigma), obs=y)


@on("hudson_lynx_hare")
def lotka_volterra(ts, y_init, y):
    def rates(z, t, theta):
        return jnp.stack(
            [(theta[0] - theta[1] * z[1]) * z[0], (-theta[2] + theta[3] * z[0]) * z[1]]
        )

    theta = sample(
        "theta",
        dist.TruncatedNormal(
            jnp.array([1, 0.05, 1, 0.05]), jnp.array([0.5, 0.05, 0.5, 0.05]), low=0.0
        ),
    )
    z_init = sample("z_init", dist.LogNormal(jnp.log(10), 1).expand([2]))
    sigma = sample("sigma", dist.LogNormal(-1, 1).expand([2]))
    z = odeint(rates, z_init, np.append(0.0, ts), theta, rtol=1e-5, atol=1e-3, mxstep=500)
    sample("y", dist.LogNormal(jnp.log(z), sigma), obs=np.vstack([y_init, y]))


@on("GLMM_Poisson_data")
def glmm_poisson(n, C, year):
    alpha = sample("alpha", dist.Uniform(-20, 20))
    b1, b2, b3 = (sample(f"beta{k}", dist.Uniform(-10, 10)) for k in (1, 2, 3))
    sigma = sample("sigma", dist.Uniform(0, 5))
    with plate("year", n):
        eps = sample("eps", dist.Normal(0, sigma))
        sample(
            "C", dist.Poisson(jnp.exp(alpha + b1 * year + b2 * year**2 + b3 * year**3 + eps)), obs=C
        )


@on("seeds_data")
def seeds(n, N, x1, x2):
    a0, a1, a2, a12 = (sample(f"alpha{k}", dist.Normal(0, 1000)) for k in (0, 1, 2, 12))
    tau = sample("tau", dist.Gamma(1e-3, 1e-3))
    with plate("plate", len(n)):
        b = sample("b", dist.Normal(0, 1 / jnp.sqrt(tau)))
        sample("n", dist.Binomial(N, logits=a0 + a1 * x1 + a2 * x2 + a12 * x1 * x2 + b), obs=n)


@on("surgical_data")
def surgical(N, r, n):
    mu, variance = (
        sample("mu", dist.Normal(0, 1000)),
        sample("sigmasq", dist.InverseGamma(1e-3, 1e-3)),
    )
    with plate("hospital", N):
        sample(
            "r", dist.Binomial(n, logits=sample("b", dist.Normal(mu, jnp.sqrt(variance)))), obs=r
        )


@on("sat")
def hier_2pl(J, ii, jj, y):
    mu = sample("mu", dist.Normal(0, jnp.array([1.0, 5.0])))
    tau = sample("tau", dist.Exponential(0.1).expand([2]))
    L = sample("L_Omega", dist.LKJCholesky(2, 4.0))
    with plate("item", int(ii.max())):
        xi = sample("xi", dist.MultivariateNormal(mu, scale_tril=tau[:, None] * L))
    with plate("person", J):
        theta = sample("theta", dist.Normal())
    alpha, beta = jnp.exp(xi[:, 0]), xi[:, 1]
    sample("y", dist.Bernoulli(logits=alpha[ii - 1] * (theta[jj - 1] - beta[ii - 1])), obs=y)


@on("traffic_accident_nyc")
def bym2(N, node1, node2, y, E, scaling_factor):
    beta0, sigma = sample("beta0", dist.Normal()), sample("sigma", dist.HalfNormal())
    rho = sample("rho", dist.Beta(0.5, 0.5))
    theta, phi = sample("theta", dist.Normal().expand([N])), flat("phi", (N,))
    factor("icar", -0.5 * jnp.sum((phi[node1 - 1] - phi[node2 - 1]) ** 2))
    factor("sum_to_zero", dist.Normal(0, 0.001 * N).log_prob(phi.sum()))
    effect = jnp.sqrt(1 - rho) * theta + jnp.sqrt(rho / scaling_factor) * phi
    sample("y", dist.Poisson(E * jnp.exp(beta0 + sigma * effect)), obs=y)


@on("uk_drivers")
def uk_drivers(n, y, x, w):
    reach = 3 * y.std(ddof=1)
    mu = sample("mu", dist.Uniform(y.mean() - reach, y.mean() + reach).expand([n]))
    seasonal, beta, lam = flat("seasonal", (n,)), flat("beta"), flat("lambda")
    sigma = flat("sigma", (3,), constraints.positive_ordered_vector)
    factor("sigma_prior", dist.StudentT(4, 0, 1).log_prob(sigma).sum())
    factor(
        "season",
        dist.Normal(0, sigma[0]).log_prob(jnp.convolve(seasonal, jnp.ones(12), "valid")).sum(),
    )
    factor("level", dist.Normal(mu[:-1], sigma[1]).log_prob(mu[1:]).sum())
    sample("y", dist.Normal(mu + beta * x + lam * w + seasonal, sigma[2]), obs=y)


@on("rstan_downloads")
def prophet(t, y, S, t_change, X, sigmas, tau, s_a, s_m):
    A = (t[:, None] >= t_change).astype(float)
    k, m = sample("k", dist.Normal(0, 5)), sample("m", dist.Normal(0, 5))
    delta, beta = (
        sample("delta", dist.Laplace(0, tau).expand([S])),
        sample("beta", dist.Normal(0, sigmas)),
    )
    trend = (k + A @ delta) * t + m + A @ (-t_change * delta)
    mean = trend * (1 + X @ (beta * s_m)) + X @ (beta * s_a)
    sample("y", dist.Normal(mean, sample("sigma_obs", dist.HalfNormal(0.5))), obs=y)


@on("state_wide_presidential_votes")
def hierarchical_gp(
    N_states, N_regions, N_years_obs, N_years, state_region_ind, state_ind, region_ind, year_ind, y
):
    sd = jnp.sqrt(
        17
        * sample("prop_var", dist.Dirichlet(2 * jnp.ones(17)))
        * sample("tot_var", dist.Gamma(3, 3))
    )
    gaps = np.subtract.outer(np.arange(N_years), np.arange(N_years)) ** 2

    def process(name, count, sd_long, sd_short):
        long, short = (
            sample(f"length_GP_{name}_long", dist.Weibull(8, 30)),
            sample(f"length_GP_{name}_short", dist.Weibull(3, 30)),
        )
        kernel = sd_long**2 * jnp.exp(-0.5 * gaps / long**2) + sd_short**2 * jnp.exp(
            -0.5 * gaps / short**2
        )
        return jnp.linalg.cholesky(kernel + 1e-6 * jnp.eye(N_years)) @ sample(
            f"GP_{name}_std", dist.Normal().expand([N_years, count])
        )

    year = sd[0] * sample("year_std", dist.Normal().expand([N_years_obs]))
    region = sd[1] * sample("region_std", dist.Normal().expand([N_regions]))
    state = sd[2:12][state_region_ind - 1] * sample("state_std", dist.Normal().expand([N_states]))
    by_region, by_state = (
        process("region", N_regions, sd[12], sd[14]),
        process("state", N_states, sd[13], sd[15]),
    )
    t, r, s = year_ind - 1, region_ind - 1, state_ind - 1
    mean = (
        sample("mu", dist.Normal(0.5, 0.5))
        + year[t]
        + state[s]
        + region[r]
        + by_region[t, r]
        + by_state[t, s]
    )
    sample("y", dist.Normal(mean, sd[16]), obs=y)


@on("three_men1")
def lda(V, M, w, doc):
    with plate("document", M):
        theta = sample("theta", dist.Dirichlet(jnp.ones(2)))
    with plate("topic", 2):
        phi = sample("phi", dist.Dirichlet(jnp.ones(V)))
    with plate("word", len(w)):
        topic = sample("z", dist.Categorical(theta[doc - 1]))
        sample("w", dist.Categorical(phi[topic]), obs=w - 1)


@on("ovarian")
def ovarian(d, y, x, scale_icept, scale_global, slab_scale, slab_df):
    tau = sample("tau", dist.HalfCauchy(2 * scale_global))
    c = slab_scale * jnp.sqrt(sample("caux", dist.InverseGamma(slab_df / 2, slab_df / 2)))
    with plate("gene", d):
        z, lam = sample("z", dist.Normal()), sample("lambda", dist.HalfCauchy(1))
    beta = z * tau * jnp.sqrt(c**2 * lam**2 / (c**2 + tau**2 * lam**2))
    sample(
        "y", dist.Bernoulli(logits=sample("beta0", dist.Normal(0, scale_icept)) + x @ beta), obs=y
    )


@on(None)
def wide_regression():
    """1,001 parameters on 500 rows."""
    mean = jnp.dot(normals(0, 500, 1000), sample("b", dist.Normal(0, 0.1).expand([1000])))
    sample("y", dist.StudentT(4, mean, sample("sd", dist.HalfNormal())), obs=normals(1, 500))


@on(None)
def patients():
    """Absorption and saturating elimination of a drug: six solves under `vmap`."""
    rates = sample("rates", dist.LogNormal(np.log([1.0, 0.6, 2.0]), 0.2).expand([6, 3]))
    hours = np.array([0, 0.5, 1, 2, 3, 4, 6, 8, 12])

    def change(amounts, _, own):
        gut, blood = amounts
        return jnp.stack([-own[0] * gut, own[0] * gut - own[1] * blood / (own[2] + blood)])

    def solve(own):
        return odeint(change, jnp.array([5.0, 0.0]), hours, own, rtol=1e-6, atol=1e-6)[1:, 1]

    seen = 4.5 * (np.exp(-0.1 * hours[1:]) - np.exp(-hours[1:])) + normals(0, 6, 8) / 5
    sample("y", dist.Normal(jax.vmap(solve)(rates), sample("sd", dist.HalfNormal())), obs=seen)
