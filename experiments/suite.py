"""The models of the comparison, written as a NumPyro user would write them.

Ten come from posteriordb (Stan developers, BSD 3-Clause). PULLBACK_DATA names the folder that
holds a checkout of stan-dev/posteriordb as posteriordb/. Those of suite_everyday.py and
suite_demanding.py simulate their data, and suite_applied.py has more of both kinds.
"""

import inspect
import json
import os
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import suite_applied
import suite_demanding
import suite_everyday
from jax.scipy.special import logsumexp
from numpyro import deterministic, factor, plate, sample
from numpyro.distributions import constraints

import pullback as pb


def flat(name, support=constraints.real, shape=()):
    return sample(name, dist.ImproperUniform(support, (), shape))


def eight_schools(J, y, sigma):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    with plate("schools", J):
        theta = deterministic("theta", mu + tau * sample("z", dist.Normal()))
        sample("y", dist.Normal(theta, sigma), obs=y)


def ark(K, T, y):
    alpha = sample("alpha", dist.Normal(0, 10))
    beta = sample("beta", dist.Normal(0, 10).expand([K]))
    sigma = sample("sigma", dist.HalfCauchy(2.5))
    lags = np.column_stack([y[K - k : T - k] for k in range(1, K + 1)])
    sample("y", dist.Normal(alpha + jnp.dot(lags, beta), sigma), obs=y[K:])


def garch11(y, sigma1, **_):
    mu, alpha0 = flat("mu"), flat("alpha0", constraints.positive)
    alpha1 = flat("alpha1", constraints.unit_interval)
    beta1 = flat("beta1", constraints.interval(0, 1 - alpha1))

    def step(scale, previous):
        scale = jnp.sqrt(alpha0 + alpha1 * (previous - mu) ** 2 + beta1 * scale**2)
        return scale, scale

    scales = jax.lax.scan(step, jnp.asarray(sigma1), y[:-1])[1]
    sample("y", dist.Normal(mu, jnp.append(sigma1, scales)), obs=y)


def gauss_mix(y, **_):
    mu = flat("mu", constraints.ordered_vector, (2,))
    factor("mu_prior", dist.Normal(0, 2).log_prob(mu).sum())
    sigma = sample("sigma", dist.HalfNormal(2).expand([2]))
    theta = sample("theta", dist.Beta(5, 5))
    mixing = dist.Categorical(jnp.stack([theta, 1 - theta]))
    sample("y", dist.MixtureSameFamily(mixing, dist.Normal(mu, sigma)), obs=y)


def hmm(y, K, **_):
    rows = [sample(f"theta{k + 1}", dist.Dirichlet(jnp.ones(K))) for k in range(K)]
    mu = flat("mu", constraints.positive_ordered_vector, (K,))
    factor("mu_prior", dist.Normal(jnp.array([3.0, 10.0]), 1).log_prob(mu).sum())
    log_transition = jnp.log(jnp.stack(rows))

    def step(forward, observed):
        moved = logsumexp(forward[:, None] + log_transition, axis=0)
        return moved + dist.Normal(mu, 1).log_prob(observed), None

    last = jax.lax.scan(step, dist.Normal(mu, 1).log_prob(y[0]), y[1:])[0]
    factor("y", logsumexp(last))


def gp_regr(N, x, y, **_):
    rho, alpha = sample("rho", dist.Gamma(25, 4)), sample("alpha", dist.HalfNormal(2))
    sigma = sample("sigma", dist.HalfNormal(1))
    kernel = alpha**2 * jnp.exp(-0.5 * ((x[:, None] - x) / rho) ** 2)
    sample("y", dist.MultivariateNormal(jnp.zeros(N), kernel + sigma * jnp.eye(N)), obs=y)


def diamonds(X, Y, **_):
    centred = X[:, 1:] - X[:, 1:].mean(axis=0)
    b = sample("b", dist.Normal().expand([centred.shape[1]]))
    intercept = sample("Intercept", dist.StudentT(3, 8, 10))
    sigma = sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    sample("Y", dist.Normal(intercept + jnp.dot(centred, b), sigma), obs=Y)


def irt_2pl(I, J, y):  # noqa: E741
    s_theta, s_a, s_b = (sample(name, dist.HalfCauchy(2)) for name in ("s_theta", "s_a", "s_b"))
    mu_b = sample("mu_b", dist.Normal(0, 5))
    with plate("people", J):
        theta = sample("theta", dist.Normal(0, s_theta))
    with plate("items", I):
        a, b = sample("a", dist.LogNormal(0, s_a)), sample("b", dist.Normal(mu_b, s_b))
    sample("y", dist.Bernoulli(logits=a[:, None] * (theta - b[:, None])), obs=y)


def election88(y, black, female, v_prev_full, **data):
    groups = ("age", "edu", "age_edu", "state", "region_full")
    beta = sample("beta", dist.Normal(0, 100).expand([5]))
    scales = sample("scales", dist.Uniform(0, 100).expand([len(groups)]))
    logits = beta[0] + beta[1] * black + beta[2] * female + beta[3] * female * black
    logits += beta[4] * v_prev_full
    for k, group in enumerate(groups):
        effects = sample(group, dist.Normal(0, scales[k]).expand([data[f"n_{group}"]]))
        logits += effects[data[group] - 1]
    sample("y", dist.Bernoulli(logits=logits), obs=y)


def wells(dist100, switched):
    beta = flat("beta", shape=(2,))
    sample("switched", dist.Bernoulli(logits=beta[0] + beta[1] * dist100), obs=switched)


def logistic(X, group, groups, y):
    intercept = sample("intercept", dist.Normal(0, 2.5))
    beta = sample("beta", dist.Normal().expand([X.shape[1]]))
    tau = sample("tau", dist.HalfNormal(1))
    effects = tau * sample("z", dist.Normal().expand([groups]))
    sample("y", dist.Bernoulli(logits=intercept + jnp.dot(X, beta) + effects[group]), obs=y)


def logistic_data(rows=100_000, predictors=20, groups=1000):
    rng = np.random.default_rng(0)
    X, group = rng.normal(size=(rows, predictors)), rng.integers(groups, size=rows)
    logits = X @ rng.normal(0, 0.3, predictors) + rng.normal(0, 0.5, groups)[group] - 0.5
    y = (rng.logistic(size=rows) < logits).astype(int)
    return {"X": X, "group": group, "groups": groups, "y": y}


# name: (model, posteriordb's data, posteriordb's reference draws)
POSTERIORDB = {
    "eight_schools": (eight_schools, "eight_schools", "eight_schools_noncentered"),
    "arK": (ark, "arK", "arK"),
    "garch11": (garch11, "garch", "garch11"),
    "gauss_mix": (gauss_mix, "low_dim_gauss_mix", "low_dim_gauss_mix"),
    "hmm": (hmm, "hmm_example", "hmm_example"),
    "gp_regr": (gp_regr, "gp_pois_regr", "gp_regr"),
    "diamonds": (diamonds, "diamonds", "diamonds"),
    "irt_2pl": (irt_2pl, "irt_2pl", None),
    "election88": (election88, "election88", None),
    "wells": (wells, "wells_data", None),
}
SIMULATED = {model.__name__: model for model in suite_everyday.MODELS + suite_demanding.MODELS}
SAMPLED = ["radon", *POSTERIORDB, "logistic"]  # the samplers are compared on these
NAMES = [*SAMPLED, *SIMULATED, *suite_applied.MODELS]


def _read(relative):
    if not os.environ.get("PULLBACK_DATA"):
        raise SystemExit("Set PULLBACK_DATA to the folder that holds posteriordb/.")
    path = Path(os.environ["PULLBACK_DATA"], "posteriordb/posterior_database", relative)
    with zipfile.ZipFile(f"{path}.json.zip") as archive:
        return json.loads(archive.read(archive.namelist()[0]))


def load(name):
    """The model and its keyword arguments."""
    if name == "radon":
        radon = pb.radon()
        return radon.function, radon.kwargs
    if name == "logistic":
        return logistic, logistic_data()
    if name in SIMULATED:
        return SIMULATED[name], {}
    model, source, *_ = POSTERIORDB.get(name) or suite_applied.MODELS[name]
    raw = _read(f"data/data/{source}") if source else {}
    if name in suite_applied.MODELS:
        raw = {key: raw[key] for key in inspect.signature(model).parameters}
    data = {key: np.array(v) if isinstance(v, list) else v for key, v in raw.items()}
    if name == "wells":
        data = {"dist100": data["dist"] / 100, "switched": data["switched"]}
    return model, data


def reference_draws(name):
    """Each scalar's draws as (chains, draws), under Stan's name for it."""
    _, source, posterior = POSTERIORDB[name]
    chains = _read(f"reference_posteriors/draws/draws/{source}-{posterior}")
    return {key: np.array([chain[key] for chain in chains]) for key in chains[0]}
