"""What a report adds for posteriors and fits: their checks, and which of them predicts best."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pullback.display.blocks import Block, Note
from pullback.errors import InputError
from pullback.runs.folder import RunFolder
from pullback.runs.report.sections import Part
from pullback.runs.task import task_named

TASKS = ("sample", "fit")


def bayesian_results(runs: Mapping[str, RunFolder]) -> dict[str, Any]:
    """The posteriors and fits of the finished runs. A damaged one is left to its own section."""
    results = {}
    for name, run in runs.items():
        manifest = run.manifest()
        if manifest["task"] in TASKS and manifest["status"] == "finished":
            with suppress(InputError):
                results[name] = task_named(manifest["task"]).load(run)
    return results


def model_comparison(results: Mapping[str, Any]) -> list[Part]:
    """A table for each set of models of the same data."""
    if len(results) < 2:
        return []
    from pullback.bayes.posterior.loo.comparable import aligned, mismatch
    from pullback.bayes.posterior.loo.compare import compare

    notes: list[Block] = []
    sets: dict[str, dict[str, Any]] = {}
    for name, result in results.items():
        try:
            estimate = result.loo()
        except InputError as error:
            notes.append(Note(f"{name} is not compared. {error}"))
            continue
        alike = (
            n
            for n, own in sets.items()
            if not any(mismatch(e, aligned(estimate, e)) for e in own.values())
        )
        sets.setdefault(next(alike, name), {})[name] = estimate
    if len(sets) > 1:
        listed = "; ".join(", ".join(own) for own in sets.values())
        notes.append(Note(f"Data, weights and censoring must be alike. These differ: {listed}."))
    tables = [
        block for own in sets.values() if len(own) > 1 for block in compare(own).illustrated()
    ]
    return [Part("Model comparison", tables + notes)]


def check_blocks(result: Any) -> list[Block]:
    try:
        return result.check().illustrated()
    except InputError as error:
        return [Note(f"The model is not checked. {error}")]
