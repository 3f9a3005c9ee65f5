"""Radon in Minnesota homes (Gelman and Hill, 2007), with county intercepts and floor slopes.

    log_radon ~ N(beta0 + beta1 floor + beta2 log_uranium + b0[county] + b1[county] floor, sigma)
    b[j] = diag(tau) L z[j],    z ~ N(0, 1),    L ~ LKJCholesky(2, concentration 2)
    beta ~ N(0, 10),    sigma, tau ~ HalfNormal(5)

`model` is the NumPyro form; `log_density` is the same density as a pure function.
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.stats import norm
from jax.typing import ArrayLike

BETA_SCALE = 10.0
SD_SCALE = 5.0
CONCENTRATION = 2.0


def model(
    county: ArrayLike, floor: ArrayLike, log_uranium: ArrayLike, log_radon: ArrayLike
) -> None:
    """The NumPyro model. `county` holds codes from 0; every argument has one entry per home."""
    county, floor, log_uranium = map(np.asarray, (county, floor, log_uranium))
    design = np.column_stack([np.ones(len(county)), floor, log_uranium])

    beta = numpyro.sample("beta", dist.Normal(0, BETA_SCALE).expand([3]).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(SD_SCALE))
    tau = numpyro.sample("tau", dist.HalfNormal(SD_SCALE).expand([2]).to_event(1))
    cholesky = numpyro.sample("L", dist.LKJCholesky(2, CONCENTRATION))
    z = numpyro.sample("z", dist.Normal().expand([int(county.max()) + 1, 2]).to_event(2))

    intercepts, slopes = (z @ (tau[:, None] * cholesky).T).T
    mean = design @ beta + intercepts[county] + slopes[county] * floor
    numpyro.sample("log_radon", dist.Normal(mean, sigma), obs=log_radon)


def init(key: jax.Array, counties: int) -> dict[str, jax.Array]:
    """Unconstrained parameters for `log_density`, uniform in (-1, 1)."""
    shapes = {"beta": (3,), "sigma": (), "tau": (2,), "L": (1,), "z": (counties, 2)}
    keys = jax.random.split(key, len(shapes))
    return {
        name: jax.random.uniform(subkey, shape, minval=-1, maxval=1)
        for subkey, (name, shape) in zip(keys, shapes.items(), strict=True)
    }


def log_density(
    params: Mapping[str, jax.Array],
    county: ArrayLike,
    floor: ArrayLike,
    log_uranium: ArrayLike,
    log_radon: ArrayLike,
) -> jax.Array:
    """The log joint density of `model` at unconstrained `params`, Jacobians included.

    `sigma` and `tau` are logarithms, and `L` is the inverse tanh of the correlation.
    """
    beta, z = params["beta"], params["z"]
    sigma, tau = jnp.exp(params["sigma"]), jnp.exp(params["tau"])
    angle = params["L"][0]
    log_sech = math.log(2) - jnp.logaddexp(angle, -angle)  # log sqrt(1 - correlation²)

    intercepts = tau[0] * z[:, 0]
    slopes = tau[1] * (jnp.tanh(angle) * z[:, 0] + jnp.exp(log_sech) * z[:, 1])
    mean = beta[0] + intercepts[county] + (beta[1] + slopes[county]) * floor + beta[2] * log_uranium

    log_scales = jnp.append(params["tau"], params["sigma"])
    scale_terms = math.log(2) + norm.logpdf(jnp.exp(log_scales), scale=SD_SCALE) + log_scales
    # In two dimensions LKJ is (1 - r²)^(c - 1) / B(1/2, c), and tanh's Jacobian is 1 - r².
    log_beta = math.lgamma(0.5) + math.lgamma(CONCENTRATION) - math.lgamma(CONCENTRATION + 0.5)
    return (
        norm.logpdf(beta, scale=BETA_SCALE).sum()
        + scale_terms.sum()
        + (2 * CONCENTRATION * log_sech - log_beta)
        + norm.logpdf(z).sum()
        + norm.logpdf(log_radon, mean, sigma).sum()
    )
