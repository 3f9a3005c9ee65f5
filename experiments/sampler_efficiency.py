"""Effective draws per second on radon, beside nutpie and stanli, in turns within one process.

    python experiments/sampler_efficiency.py --seeds 20

Each run is 2 chains of 1,000 + 1,000 on a thread each. Its time covers warm-up and sampling, and
its ESS is ArviZ's least bulk ESS over beta, sigma and tau. A first run on a density also
analyses it and builds its programs; no peer's compilation is counted. Needs Python 3.12 and the
bench extra.
"""

import argparse
import functools
import time
import warnings

import pandas as pd
from peer_models import SITES
from peers import Nutpie, PeerRun, Stanli
from reparameterization import fresh, lowered

import pullback as pb


def pullback_run(density, first, seed, **options):
    """The whole call: finding starts, constraining every site and checking the chains too."""
    density, began = fresh(density) if first else density, time.perf_counter()
    posterior = pb.sample(density, chains=2, seed=seed, progress=False, **options)
    seconds = time.perf_counter() - began
    kept = {site: posterior.draws[site] for site in SITES["radon"]}
    return PeerRun(seconds, kept, posterior.stats["steps"].mean(), posterior.divergences)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=20)
    args = parser.parse_args()
    warnings.simplefilter("ignore")

    radon, shipped, centred = pb.radon(), lowered("radon"), lowered("centred_radon")
    contenders = {
        "Pullback, first run": functools.partial(pullback_run, shipped, True),
        "Pullback, later runs": functools.partial(pullback_run, shipped, False),
        "Pullback, centred, first run": functools.partial(pullback_run, centred, True),
        "Pullback, off": functools.partial(pullback_run, shipped, False, reparameterize=False),
        "stanli": Stanli("radon", radon.kwargs).sample,
        "nutpie": Nutpie("radon", radon.kwargs).sample,  # its low-rank metric is far slower here
    }
    for sample in contenders.values():
        sample(args.seeds)
    rows = []
    for seed in range(args.seeds):
        for name, sample in list(contenders.items())[:: -1 if seed % 2 else 1]:
            run = sample(seed)
            row = {"seconds": run.seconds, "steps": run.steps, "ESS": run.least_ess()}
            rows.append({"sampler": name, **row, "divergences": run.divergences})

    runs = pd.DataFrame(rows).eval("rate = ESS / seconds").groupby("sampler", sort=False)
    table = runs.median().rename(columns={"rate": "ESS/s"})
    table["divergences"] = runs.divergences.sum()
    table["lower quartile"], table["upper quartile"] = (runs.rate.quantile(q) for q in (0.25, 0.75))
    print(f"Medians over {args.seeds} seeds; divergences are totals")
    print(table.to_string(float_format="{:,.3f}".format))
    leads = table["ESS/s"].filter(like="Pullback") / table["ESS/s"][["nutpie", "stanli"]].max()
    print("Over the best peer", leads.round(1).to_string(header=False), sep="\n")


if __name__ == "__main__":
    main()
