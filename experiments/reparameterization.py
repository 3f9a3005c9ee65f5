"""Effective draws per second with and without reparameterisation, on funnels and on the suite.

    python experiments/reparameterization.py [MODEL ...] --seeds 5

Each run has the defaults, 4 chains of 1,000 + 1,000. It starts from a fresh density with no machine
code, so its time covers analysis, compilation, warm-up, sampling and recovering the effects. The
ESS is the least bulk ESS over all latent scalars.
"""

import argparse
import copy
import gc
import time
import warnings

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import suite
from numpyro import sample
from scipy.special import expit

import pullback as pb
from pullback.ir.backends.compiled.executable import machine_code


def noise(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def neal_funnel():
    sample("x", dist.Normal(0, jnp.exp(sample("v", dist.Normal(0, 3)) / 2)).expand([9]))


def centred_schools():
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    theta = sample("theta", dist.Normal(mu, tau).expand([8]))
    errors = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    sample("y", dist.Normal(theta, errors), obs=np.array([28.0, 8, -3, 7, -1, 1, 18, 12]))


def uneven_groups():
    trials = np.repeat([5000, 3], [5, 55])
    hits = np.random.default_rng(1).binomial(trials, expit(0.3 * noise(0, 60)))
    prior = dist.Normal(sample("mean", dist.Normal()), sample("sd", dist.HalfNormal(1)))
    sample("y", dist.Binomial(trials, logits=sample("effect", prior.expand([60]))), obs=hits)


def local_level():
    step, error = sample("scales", dist.HalfNormal(1).expand([2]))
    level = sample("level", dist.GaussianRandomWalk(step, 200))
    sample("y", dist.Normal(level, error), obs=0.2 * noise(0, 200).cumsum() + noise(1, 200))


def volatility():
    returns = np.exp(0.075 * noise(0, 300).cumsum()) * noise(1, 300)
    level = sample("level", dist.GaussianRandomWalk(sample("step", dist.HalfNormal(1)), 300))
    sample("y", dist.Normal(0, jnp.exp(level / 2)), obs=returns)


def horseshoe():
    x = noise(0, 100, 30)
    scales = sample("local", dist.HalfCauchy(1).expand([30])) * sample("tau", dist.HalfCauchy(0.1))
    mean = x @ (scales * sample("z", dist.Normal().expand([30])))
    y = x[:, :3] @ [3.0, -2, 1] + noise(1, 100)
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(2))), obs=y)


def centred_radon(county, floor, log_uranium, log_radon):
    beta, sigma = (
        sample("beta", dist.Normal(0, 10).expand([3])),
        sample("sigma", dist.HalfNormal(5)),
    )
    tau, root = sample("tau", dist.HalfNormal(5).expand([2])), sample("L", dist.LKJCholesky(2, 2.0))
    prior = dist.MultivariateNormal(beta[:2], scale_tril=tau[:, None] * root)
    b = sample("b", prior.expand([county.max() + 1]))[county]
    sample(
        "y", dist.Normal(b[:, 0] + b[:, 1] * floor + beta[2] * log_uranium, sigma), obs=log_radon
    )


HARD = [neal_funnel, centred_schools, uneven_groups, local_level, volatility, horseshoe]
OWN = {model.__name__: model for model in HARD}


def lowered(name):
    if name == "centred_radon":
        return pb.lower(centred_radon, **pb.radon().kwargs)
    model, kwargs = (OWN[name], {}) if name in OWN else suite.load(name)
    return pb.lower(model, **kwargs)


def fresh(density):
    """A copy that keeps nothing from earlier runs."""
    machine_code.cache_clear()
    density = copy.copy(density)
    gc.freeze()  # else a full collection, which visits all of JAX, lands in a run at random
    return density


def measure(density, reparameterize, seed):
    density, began = fresh(density), time.perf_counter()
    posterior = pb.sample(density, seed=seed, reparameterize=reparameterize, progress=False)
    seconds = time.perf_counter() - began
    ess = posterior.summary(list(density.sites)).ess_bulk.min()
    return {"ESS": ess, "div": posterior.divergences, "s": seconds, "ESS/s": ess / seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = [*OWN, "centred_radon", "radon", "eight_schools", "irt_2pl", "election88"]
    parser.add_argument("names", nargs="*", default=names)
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    warnings.simplefilter("ignore", pb.SamplingWarning)

    pb.sample(lowered("neal_funnel"), progress=False)  # loads the sampler
    print(f"Medians over {args.seeds} seeds: as written, then reparameterised")
    for name in args.names:
        density = lowered(name)
        runs = {(on, s): measure(density, on, s) for s in range(args.seeds) for on in (False, True)}
        medians = pd.DataFrame(runs).T.groupby(level=0).median()
        cells = (f"{key} {off:.4g} → {on:.4g}" for key, (off, on) in medians.items())
        print(f"{name:16}", *cells, sep="   ", flush=True)


if __name__ == "__main__":
    main()
