"""How often `check()` finds a planted trouble, and how often it cries wolf on a right model.

    python experiments/check_power.py --seeds 20

Each case is 200 simulated rows in 20 groups. The sampler's own warnings are not counted.
"""

import argparse
import warnings
from collections import Counter

import numpy as np
import pandas as pd
from scipy.special import expit

import pullback as pb

ROWS, GROUPS = 200, 20


def cases(rng):
    """By name: the response, and the options of its fit."""
    x, g = rng.normal(size=ROWS), np.arange(ROWS) % GROUPS
    eta, noise = 1 + 0.5 * x + rng.normal(0, 0.5, GROUPS)[g], rng.normal(size=ROWS)
    mixed = rng.poisson(np.exp(eta) * rng.gamma(2, 1 / 2, ROWS))
    poisson = {"family": "poisson"}
    return (x, g), {
        "right: gaussian": (eta + noise, {}),
        "right: bernoulli": (rng.random(ROWS) < expit(eta), {"family": "bernoulli"}),
        "right: poisson": (rng.poisson(np.exp(eta)), poisson),
        "right: negative binomial": (mixed, {"family": "negative_binomial"}),
        "right: tight prior": (eta + noise, {"priors": {"x": "normal(0.5, 0.02)"}}),
        "overdispersed poisson": (mixed, poisson),
        "20% extra zeros": (rng.poisson(np.exp(eta + 1)) * (rng.random(ROWS) > 0.2), poisson),
        "an outlier of 7 sd": (eta + np.r_[7, noise[1:]], {}),
        "a tight, wrong prior": (eta + noise, {"priors": {"x": "normal(0, 0.02)"}}),
        "a missing square": (eta + x + 0.7 * x**2 + noise, {}),
        "spread that grows": (eta + x + noise * np.exp(0.5 * x), {}),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=20)
    seeds, found = parser.parse_args().seeds, {}
    warnings.simplefilter("ignore", pb.SamplingWarning)
    for seed in range(seeds):
        (x, g), each = cases(np.random.default_rng(seed))
        for name, (y, options) in each.items():
            table = pd.DataFrame({"y": y.astype(float), "x": x, "g": g})
            fit = pb.fit("y ~ x + (1 | g)", table, seed=seed, chains=2, progress=False, **options)
            status = fit.check(seed=seed).to_frame()["status"].drop("sampler")
            problems = list(status.index[status == "problem"])
            found.setdefault(name, Counter()).update(["any", *problems] if problems else [])
    print(f"Fits of {seeds} with a problem, by check")
    print(pd.DataFrame(list(found.values()), list(found)).fillna(0).astype(int).to_string())


if __name__ == "__main__":
    main()
