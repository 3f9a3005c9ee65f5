"""Many programs in a worker process that may crash, with a log from which to continue."""

import dataclasses
import hashlib
import json
import os
import subprocess
import sys
import textwrap
from collections import Counter, defaultdict, deque
from pathlib import Path

import jax
import numpyro

import pullback
from pullback.ir.codegen.table import KERNELS
from pullback.ir.operations.identities import RULES

from .compare import REWRITES, SWITCHES, Outcome

ROOT = Path(__file__).parents[2]
WORKER = (sys.executable, "-m", "tests.fuzz.worker")


def default_log():
    """Named for the code, so that a pass on other code is never counted."""
    digest = hashlib.sha256(f"{jax.__version__} {numpyro.__version__}".encode())
    for folder in (Path(pullback.__file__).parent, Path(__file__).parent):
        for file in sorted(folder.rglob("*.py")):
            digest.update(file.read_bytes())
    return ROOT / ".fuzz" / f"{digest.hexdigest()[:12]}.jsonl"


def logged(seeds, log):
    """The latest outcome of each of the seeds that has one."""
    lines = log.read_text().splitlines() if log.exists() else []
    outcomes = (Outcome(**json.loads(line)) for line in lines)
    return {outcome.seed: outcome for outcome in outcomes if outcome.seed in seeds}


def run(seeds, log, worker=WORKER):
    """Checks the seeds that are new or have failed, and logs each outcome before giving it."""
    known = logged(seeds, log)
    pending = deque(seed for seed in seeds if seed not in known or known[seed].faults)
    log.parent.mkdir(parents=True, exist_ok=True)
    while pending:
        for outcome in _in_one_process(pending, worker):
            with log.open("a") as file:
                file.write(json.dumps(dataclasses.asdict(outcome)) + "\n")
            yield outcome


def _in_one_process(pending, worker):
    """Takes seeds until the worker retires, or dies, which is blamed on the program that it had."""
    with subprocess.Popen(
        worker,
        cwd=ROOT,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # its idle threads spin
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # or Ctrl-C would look like a crash
    ) as process:
        try:
            if not process.stdout.readline():
                raise RuntimeError("the worker did not start")
            while pending:
                print(seed := pending.popleft(), file=process.stdin, flush=True)
                if not (line := process.stdout.readline()):
                    yield Outcome(seed, [f"crashed or hung, with exit status {process.wait()}"])
                    return
                yield Outcome(**json.loads(line))
                if not process.stdout.readline():
                    return
        finally:
            process.kill()


def summary(outcomes):
    """How many programs met each comparison, rewrite, identity and kernel, and which failed."""
    counts = defaultdict(Counter)
    for outcome in outcomes:
        for kind, name in (each.split(": ") for each in outcome.met):
            counts[kind][name] += 1
    identities = [rule.__name__ for rules in RULES.values() for rule in rules]
    known = {
        "rewrite": REWRITES.values(),
        "pass off": SWITCHES,
        "identity": identities,
        "kernel": KERNELS,
    }
    lines = []
    for kind, met in sorted(counts.items()):
        if kind in ("identity", "kernel"):
            lines.append(f"{kind}: {len(met)} of {len(set(known[kind]))} met")
        else:
            lines.append(f"{kind}: " + ", ".join(f"{name} {n:,}" for name, n in met.most_common()))
        if missed := [name for name in dict.fromkeys(known.get(kind, ())) if name not in met]:
            lines.append(f"{kind}, never met: {', '.join(missed)}")
    failed = sorted(each.seed for each in outcomes if each.faults)
    skipped = sum(each.skipped for each in outcomes)
    lines += [
        f"{len(outcomes) - skipped:,} programs compared in "
        f"{sum(each.seconds for each in outcomes):,.0f} CPU seconds, and {skipped:,} more skipped "
        f"as XLA's result was huge or not finite. The largest error that passed was "
        f"{max((each.error for each in outcomes), default=0):.1g} of the tolerance.",
        f"{len(failed):,} failed" + (f": seeds {failed}" if failed else "."),
    ]
    return "\n".join(textwrap.fill(line, 100, subsequent_indent="    ") for line in lines)
