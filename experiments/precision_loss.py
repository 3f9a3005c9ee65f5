"""Whether bfloat16's loss curve follows float32's, beside the spread between seeds.

python experiments/precision_loss.py [CONFIG [KEY=VALUE ...]]
"""

import sys
import tempfile

import pandas as pd

import pullback as pb

if __name__ == "__main__":
    config, *overrides = sys.argv[1:] or ["transformer"]
    curves = {}
    for precision in ("float32", "bfloat16"):
        for seed in range(3):
            with tempfile.TemporaryDirectory() as folder:
                keys = [*overrides, f"train.precision={precision}", f"seed={seed}"]
                metrics = pb.run(config, keys, out=folder).metrics
            curves[precision, seed] = metrics.set_index("step")["validation_loss"].dropna()
    wide, narrow = (pd.DataFrame(curves)[precision] for precision in ("float32", "bfloat16"))
    table = {
        "float32": wide.mean(axis=1),
        "bfloat16": narrow.mean(axis=1),
        "largest difference": (narrow - wide).abs().max(axis=1),
        "sd over seeds": wide.std(axis=1),
    }
    print(pd.DataFrame(table).to_string(float_format="{:.4f}".format))
