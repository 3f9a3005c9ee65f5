"""Seconds from starting Python to a summary of the radon posterior, in fresh processes in turns.

    python experiments/start_to_summary.py --rounds 5
    python experiments/start_to_summary.py Pullback NumPyro

Each runs 2 chains of 1,000 + 1,000 in parallel and summarises them with its own library.
`imports` only imports NumPyro and pandas, and `Pullback+empty` has an empty cache, as after
installing. One untimed round comes first and fills the disk caches. No peer says when its warm-up
ends, so that is timed by a second run once the clock has stopped, unless `--no-split`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

PHASES = ["import", "lower or compile", "warm-up", "sampling", "summary"]


class Clock:
    """Laps since the parent started this process."""

    def __init__(self, started, splits):
        self.seconds, self._last, self.splits = {}, started, splits

    def lap(self, phase):
        now = time.time()
        self.seconds[phase] = self.seconds.get(phase, 0.0) + now - self._last
        self._last = now

    def move(self, seconds, source, target):
        self.seconds[source] -= seconds
        self.seconds[target] = self.seconds.get(target, 0.0) + seconds


def imports(clock, data, seed, folder):
    import numpyro  # noqa: F401
    import pandas  # noqa: F401

    clock.lap("import")


def pullback(clock, data, seed, folder, cold=False):
    import numpyro  # noqa: F401  (a script has it before it asks Pullback for anything)
    import pandas  # noqa: F401

    if cold:
        os.environ["PULLBACK_CACHE"] = str(folder / f"cache {seed}")
    from pullback import lower, sample
    from pullback.models.radon import model

    clock.lap("import")
    density = lower(model, **data)
    clock.lap("lower or compile")
    posterior = sample(density, chains=2, seed=seed, progress=False)
    clock.lap("sampling")
    repr(posterior)
    clock.lap("summary")
    clock.move(posterior.seconds["warmup"], "sampling", "warm-up")


def numpyro(clock, data, seed, folder, cached=False):
    import jax
    from numpyro.diagnostics import summary
    from numpyro.infer import MCMC, NUTS

    from pullback.models.radon import model

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 2)
    if cached:
        jax.config.update("jax_compilation_cache_dir", str(folder / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    clock.lap("import")
    mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=1000, num_chains=2, progress_bar=False)
    mcmc.run(jax.random.key(seed), **data)
    draws = jax.block_until_ready(mcmc.get_samples(group_by_chain=True))
    clock.lap("lower or compile")
    summary(draws)
    clock.lap("summary")

    if not clock.splits:
        return
    # `run` compiles and samples in one call. The same transitions, compiled first, split it.
    kernel = NUTS(model)
    state = kernel.init(jax.random.key(seed), 1000, model_kwargs=data)
    loop = jax.jit(lambda s: jax.lax.fori_loop(0, 1000, lambda _, s: kernel.sample(s, (), data), s))
    compiled = loop.lower(state).compile()
    for phase in ("warm-up", "sampling"):
        began = time.time()
        state = jax.block_until_ready(compiled(state))
        clock.move(time.time() - began, "lower or compile", phase)


def _peer(clock, kind, data, seed, summarise):
    clock.lap("import")
    peer = kind("radon", data)
    clock.lap("lower or compile")
    peer.sample(seed)
    clock.lap("sampling")
    summarise(peer.result)
    clock.lap("summary")
    if clock.splits:
        clock.move(peer.sample(seed, draws=1).seconds, "sampling", "warm-up")


def stanli(clock, data, seed, folder):
    import stanli
    from peers import Stanli

    _peer(clock, Stanli, data, seed, stanli.Fit.summary)


def nutpie(clock, data, seed, folder):
    import arviz
    import nutpie  # noqa: F401
    import pymc  # noqa: F401
    from peers import Nutpie

    _peer(clock, Nutpie, data, seed, arviz.summary)


CONTENDERS = {
    "imports": imports,
    "Pullback": pullback,
    "Pullback+empty": lambda *args: pullback(*args, cold=True),
    "NumPyro": numpyro,
    "NumPyro+cache": lambda *args: numpyro(*args, cached=True),  # JAX's compilation cache on disk
    "stanli": stanli,
    "nutpie": nutpie,
}


def child(name, seed, folder, splits, started):
    clock, folder = Clock(float(started), splits == "True"), Path(folder)
    CONTENDERS[name](clock, dict(np.load(folder / "radon.npz")), int(seed), folder)
    print(json.dumps(clock.seconds))


def measure(name, seed, folder, splits):
    command = [sys.executable, __file__, "--child", *map(str, (name, seed, folder, splits))]
    command.append(str(time.time()))
    # Without bytecode on disk, as pip leaves it, every import would compile its source.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise SystemExit(f"{name} failed:\n{done.stderr}")
    seconds = json.loads(done.stdout.splitlines()[-1])
    return {
        "sampler": name,
        **{p: seconds.get(p, 0) for p in PHASES},
        "total": sum(seconds.values()),
    }


def print_medians(runs, rounds):
    table = runs.median().assign(least=runs.total.min(), most=runs.total.max())
    table["over the first"] = table.total / table.total.iloc[0]
    print(f"Median seconds over {rounds} rounds")
    print(table.to_string(float_format="{:.2f}".format))


def main():
    import pandas as pd

    import pullback as pb

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"of {', '.join(CONTENDERS)}; all by default")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-split", dest="splits", action="store_false")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "radon.npz"), **pb.radon().kwargs)
        names = args.names or list(CONTENDERS)
        for name in sorted(set(names) - {"Pullback+empty", "NumPyro"}):  # these keep nothing
            measure(name, args.rounds, folder, False)
        rows = [measure(n, seed, folder, args.splits) for seed in range(args.rounds) for n in names]
    runs = pd.DataFrame(rows).groupby("sampler", sort=False)
    print_medians(runs, args.rounds)


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
