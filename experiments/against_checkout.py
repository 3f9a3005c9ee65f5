"""The suite's gradients beside those of another checkout of Pullback, such as the last release.

    python experiments/against_checkout.py OTHER [MODEL ...] [--rounds 15]

Each checkout lowers the models in a process of its own. Both are held on one core and take turns,
in a native loop over the same points. Where in memory its arrays lie can move a small model's time
by a third, so every turn has them elsewhere.
A ratio over 1 means that this checkout is slower.
"""

import argparse
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np

HERE = Path(__file__).parents[1]
SECONDS = 0.01  # of one turn


def serve():
    """Answers "MODEL ENGINE COUNT" with the seconds for one gradient."""
    import suite

    import pullback as pb

    warnings.simplefilter("ignore")
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    loaded, kept = None, []
    for name, engine, count in map(str.split, sys.stdin):
        if name != loaded:
            model, kwargs = suite.load(loaded := name)
            density = pb.lower(model, **kwargs)
            kept.clear()
        native = density.native() if engine == "compiled" else density.native(gradients=1)
        points = np.random.default_rng(0).uniform(-0.3, 0.3, (4, density.size))
        kept += [native, points, native.run_rows(points)]
        began = time.thread_time()
        kept.append(native.run_rows(points, int(count)))
        print((time.thread_time() - began) / int(count), flush=True)


def ask(process, *request):
    print(*request, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def main():
    import suite

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path)
    parser.add_argument("models", nargs="*", default=suite.NAMES)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    both = [
        subprocess.Popen(
            [sys.executable, __file__, "--serve"],
            env=os.environ | {"PYTHONPATH": str(root / "research")},
            **pipes,
        )
        for root in (HERE, options.other)
    ]
    print("| Model | Compiled, µs | Ratio | Quartiles | Interpreter, µs | Ratio | Quartiles |")
    print("|---|---|---|---|---|---|---|")
    for name in options.models:
        cells = [name]
        for engine in ("compiled", "interpreter"):
            once = min(ask(process, name, engine, 4) for process in both * 2)
            count = 4 * (1 + int(SECONDS / once / 4))
            turns = [[ask(p, name, engine, count) for p in both] for _ in range(options.rounds)]
            ours, theirs = np.transpose(turns)
            low, ratio, high = np.percentile(ours / theirs, [25, 50, 75])
            cells += [f"{1e6 * np.median(ours):.3g}", f"{ratio:.2f}", f"{low:.2f} – {high:.2f}"]
        print("| " + " | ".join(cells) + " |", flush=True)
    for process in both:
        process.communicate()


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else main()
