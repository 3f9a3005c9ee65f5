"""The formats of run folders, checkpoints, classifiers, sweeps and profiles."""

import math
import tomllib
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pullback.migrations.format import Document, Format


def _run_1_to_2(run: Document) -> Document:
    """The first release read a JSON Lines corpus as plain text, and its runs must go on so.

    It recorded no "code". Where a later release resumed such a run, that entry was appended, and
    so comes after "versions" and not before it.
    """
    if run.get("task") != "transformer":
        return run
    first_of_the_two = next((key for key in run if key in ("code", "versions")), None)
    return run | {"json_lines_as_text": first_of_the_two != "code"}


def _checkpoint_1_to_2(checkpoint: Document) -> Document:
    """Compilation counted among the other seconds, and gradient norms were not summed."""
    position = {"compile_seconds": 0.0} | checkpoint["position"]
    if position["since_log"]["count"]:
        position["since_log"]["sums"]["grad_norm"] = math.nan
    return checkpoint | {"position": position}


def _checkpoint_2_to_3(checkpoint: Document) -> Document:
    """Version 3 may hold a variant's code, which an earlier release would ignore."""
    return checkpoint


def _classifier_1_to_2(metadata: Document) -> Document:
    """Version 2 adds kinds of layer, and keys of the framing whose defaults suit version 1."""
    return metadata


def _sweep_1_to_2(sweep: Document) -> Document:
    return {"baseline": None} | sweep


def transformer_metadata(metadata: Document, checkpoint: Path) -> Document:
    """A transformer checkpoint's metadata. At first only the run's config held `model.fast`."""
    if "fast" in metadata:
        return metadata
    fast = True
    with suppress(OSError, ValueError, KeyError):  # the checkpoint was copied out of its run
        config = checkpoint.absolute().parent.parent / "config.toml"
        fast = tomllib.loads(config.read_text("utf-8"))["model"]["fast"]
    return metadata | {"fast": fast}


def optimizer_state(saved: Mapping[str, Any], wanted: Collection[str]) -> dict[str, Any]:
    """Muon once took biases of several axes too. AdamW goes on from their momentum."""
    state = dict(saved)
    for name in saved.keys() - wanted:
        start, found, tensor = name.partition("/muon/inner_state/mu/")
        mean, square = (f"{start}/adamw/inner_state/{moment}/{tensor}" for moment in ("mu", "nu"))
        if found and mean in wanted:
            state |= {mean: saved[name], square: saved[name] ** 2}
            del state[name]
    return state


def density_profile(results: Document) -> Document:
    """A `profile` run's results.json, which has no version. At first it timed no source lines."""
    return {"lines": [], "rewrites": []} | results


RUN = Format(_run_1_to_2)
CHECKPOINT = Format(_checkpoint_1_to_2, _checkpoint_2_to_3)
CLASSIFIER = Format(_classifier_1_to_2)
SWEEP = Format(_sweep_1_to_2)
NETWORK_PROFILE = Format()
