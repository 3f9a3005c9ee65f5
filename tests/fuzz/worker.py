"""The process that checks programs for `campaign`.

It prints "ready", reads a seed, prints the outcome as a line of JSON, and starts over.
"""

import dataclasses
import faulthandler
import gc
import json
import resource
import sys

import jax

from pullback.ir.build import Builder

from ..graphs import verify
from .compare import check

PATIENCE = 120  # seconds for one program, after which the process ends with a traceback
MOST_KILOBYTES = 2 << 20  # JAX's caches grow with every program, so the process retires


def serve(check=check, patience=PATIENCE):
    faulthandler.enable()
    while resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < MOST_KILOBYTES:
        print("ready", flush=True)
        if not (line := sys.stdin.readline()):
            return
        faulthandler.dump_traceback_later(patience, exit=True)
        outcome = check(int(line))
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(dataclasses.asdict(outcome)), flush=True)


if __name__ == "__main__":
    Builder.after_pass = lambda self, name, roots: verify(roots)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    gc.freeze()  # or a tenth of the time goes on looking for cycles among the libraries
    gc.set_threshold(200_000, 50, 100)
    serve()
