"""A sweep's section of a report."""

from pullback.display.blocks import Block, Picture
from pullback.runs.report.curves import plot_curves
from pullback.runs.report.sections import Part, run_record
from pullback.runs.sweep.result import Sweep


def sweep_part(sweep: Sweep) -> Part:
    """Its table, its picture and each setting's curves. The single runs are folded away."""
    blocks, settings = sweep.illustrated(), sweep.settings()
    metrics = {name: [run.metrics() for run in runs] for name, runs in settings.items()}
    if plot := plot_curves(metrics):
        blocks.append(Picture(plot.png(), "Logged metrics: mean and range over seeds"))
    folded: list[Block] = [sweep.each_run()] if sweep.is_summarized else []
    for name, (first, *_) in list(settings.items())[:1]:
        if (first / "config.toml").exists():
            folded += [f"The first run, of {name}:", *run_record(first)]
    return Part(sweep.path.name, blocks, folded)
