"""The comparison as Markdown tables and one picture, suite.png.

    python experiments/suite_report.py [DIR]

DIR holds what suite_gradients.py and suite_sampling.py wrote; by default runs/suite.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import suite
from matplotlib.figure import Figure

SAMPLERS = ("Pullback", "NumPyro", "stanli", "nutpie")


def collect(folder):
    rows = {}
    for name in suite.NAMES:
        row = json.loads((folder / f"{name}.gradient.json").read_text())
        sampled = folder / f"{name}.sampling.json"
        for label, runs in (json.loads(sampled.read_text()) if sampled.exists() else {}).items():
            rates = [run["ess"] / run["seconds"] for run in runs]
            row |= {label: np.median(rates), f"{label} seeds": len(rates)}
            row[f"{label} spread"] = np.ptp(np.percentile(rates, [25, 75])) / row[label]
        rows[name] = row
    return pd.DataFrame(rows).T.infer_objects()


def number(x):
    return f"{x:,.0f}" if x >= 100 else f"{x:.3g}" if x >= 1 else f"{x:.2g}"


def gradient_cells(row):
    own_first = row["first_gradient_seconds"] + row["compile_seconds"]
    xla_first = row["xla_initialize_seconds"] + row["xla_compile_seconds"]
    return {
        "Error": f"{max(row['value_difference'], row['gradient_difference']):.0e}",
        "Set-up, s": f"{own_first:.2f} / {xla_first:.1f}",
        "Compiled, µs": f"{number(row['compiled_us'])} ({row['compiled_spread']:.0%})",
        "XLA, µs": f"{number(row['xla_us'])} ({row['xla_spread']:.0%})",
        "Speed-up": f"**{number(row['compiled_speedup'])}**",
        "Rewrites off": number(row["plain_speedup"]),
        "Interpreted": number(row["speedup"]),
    }


def sampling_cells(row):
    def rate(label):
        if pd.isna(row.get(label)):
            return ""
        several = row[f"{label} seeds"] > 2
        return number(row[label]) + (f" ({row[f'{label} spread']:.0%})" if several else "\\*")

    return {label: rate(label) for label in SAMPLERS}


def print_table(frame, cells):
    table = {name: cells(row) for name, row in frame.iterrows()}
    header = ["Model", *table[frame.index[0]]]
    for line in [header, ["---"] * len(header), *([k, *v.values()] for k, v in table.items())]:
        print(f"| {' | '.join(line)} |")
    print()


def plot(frame):
    figure = Figure(figsize=(10, 11), dpi=100, layout="constrained")
    panels = figure.subplots(1, 1 + ("Pullback" in frame), sharey=True, squeeze=False)[0]
    left, right = panels[0], panels[-1]
    frame = frame.sort_values("compiled_speedup")
    left.plot(frame["compiled_speedup"], frame.index, "o", label="compiled")
    left.plot(frame["plain_speedup"], frame.index, "x", color="grey", label="rewrites off")
    left.plot(frame["speedup"], frame.index, "|", color="C3", label="interpreted")
    for label, marker in zip(SAMPLERS[1:], "os^", strict=True):
        if label in frame:
            right.plot(frame["Pullback"] / frame[label], frame.index, marker, label=label)
    right.set_title("ESS per second over each peer's")
    left.set_title("Gradient speed over XLA's")
    for axis in panels:
        axis.set_xscale("log")
        axis.xaxis.set_major_formatter("{x:g}")
        axis.axvline(1, color="black", linewidth=0.8)
        axis.grid(axis="y", alpha=0.3)
        axis.set_xlabel("ratio; under 1 is a loss")
        axis.legend()
    return figure


def main():
    folder = Path(sys.argv[1] if sys.argv[1:] else "runs/suite")
    frame = collect(folder)
    print_table(frame, gradient_cells)
    if "Pullback" in frame:
        print_table(frame.dropna(subset="Pullback"), sampling_cells)
    for column in ("compiled_speedup", "plain_speedup", "speedup"):
        ratios = frame[column]
        print(
            f"{column}: geometric mean {np.exp(np.log(ratios).mean()):.2f}, "
            f"median {ratios.median():.2f}, worst {ratios.min():.2f} ({ratios.idxmin()})"
        )
    print("with a JAX fallback:", [name for name, sites in frame["residual"].items() if sites])
    plot(frame).savefig(folder / "suite.png")


if __name__ == "__main__":
    main()
