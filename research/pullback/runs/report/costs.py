"""What a network's training cost: parameters, time and arithmetic."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from pullback.display.blocks import Block, Table
from pullback.runs.folder import RunFolder

SECONDS, FLOPS = "seconds of training", "training FLOPs"


def metrics_with_costs(run: RunFolder) -> pd.DataFrame:
    """The run's metrics, with the time and arithmetic of the steps up to each row."""
    metrics, step = run.metrics(), run.manifest().get("step")
    if not step or "examples_per_second" not in metrics:
        return metrics
    timed = metrics.dropna(subset="examples_per_second")
    spent = np.diff(timed["step"], prepend=0) * step["examples"] / timed["examples_per_second"]
    metrics[SECONDS] = np.interp(metrics["step"], [0, *timed["step"]], [0, *spent.cumsum()])
    if step["flops"]:
        metrics[FLOPS] = metrics["step"] * step["flops"]
    return metrics


def cost_table(cases: Mapping[str, Sequence[RunFolder]]) -> list[Block]:
    """A row for each case that trained a network, with the medians over its runs."""
    rows = {name: pd.DataFrame(map(_costs, runs)).median() for name, runs in cases.items()}
    frame = pd.DataFrame(rows).T.dropna(how="all").rename_axis("")
    formats = {"parameters": ",.0f", "ms per step": ",.2f", "GFLOP per step": ".4g"}
    return [Table(frame, "Cost", formats, index=True)] if len(frame) else []


def _costs(run: RunFolder) -> dict[str, float]:
    manifest, metrics = run.manifest(), run.metrics()
    if not (step := manifest.get("step")) or "examples_per_second" not in metrics:
        return {}
    return {
        "parameters": step["parameters"],
        "ms per step": 1e3 * step["examples"] / metrics["examples_per_second"].median(),
        "GFLOP per step": step["flops"] / 1e9,
    }
