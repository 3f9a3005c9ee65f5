"""Each metric's effective draws per gradient and per second, from which the default was chosen.

    python experiments/sampler_metrics.py --seeds 8
    python experiments/sampler_metrics.py radon diamonds

Each run is 2 chains of 1,000 + 1,000. The ESS is the least bulk ESS over every latent scalar, and
warm-up counts towards both gradients and seconds. PULLBACK_DATA must be set; see suite.py.
"""

import argparse
import itertools
import warnings

import pandas as pd
import suite

import pullback as pb

METRICS = ("auto", "diagonal", "low_rank", "dense")


def measure(density, metric, seed):
    options = {"sites": list(density.sites), "metric": metric, "progress": False}
    posterior = pb.sample(density, chains=2, seed=seed, reparameterize=False, **options)
    ess = posterior.summary().ess_bulk.min()
    return {
        "ESS per 1,000 gradients": 1000 * ess / posterior.gradients,
        "ESS per second": ess / posterior.seconds["total"],
        "divergences": posterior.divergences,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=["radon", *suite.POSTERIORDB])
    parser.add_argument("--seeds", type=int, default=8)
    args = parser.parse_args()
    warnings.simplefilter("ignore", pb.SamplingWarning)

    rows = {}
    for name in args.names:
        model, data = suite.load(name)
        density = pb.lower(model, **data)
        for seed, metric in itertools.product(range(args.seeds), METRICS):
            rows[f"{name} ({density.size})", metric, seed] = measure(density, metric, seed)
    medians = pd.DataFrame(rows).T.groupby(level=[0, 1], sort=False).median()
    for column, values in medians.items():
        print(f"\n{column}, median of {args.seeds} seeds")
        print(values.unstack(sort=False).to_string(float_format="{:,.2f}".format))


if __name__ == "__main__":
    main()
