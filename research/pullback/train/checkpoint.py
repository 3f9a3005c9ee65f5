"""Checkpoints: safetensors and JSON in `RUN/checkpoints/step-N/`, written whole or not at all."""

import json
import re
import shutil
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from pullback.atomic import replacing
from pullback.data import tensor_file
from pullback.errors import InputError, cannot_write
from pullback.migrations.runs import CHECKPOINT

_INDEX, _WEIGHTS, _OPTIMIZER = "checkpoint.json", "weights.safetensors", "optimizer.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    """A saved step. Each file is checked against its recorded size and CRC-32 when it is read.

    Attributes:
        position: The trainer's own record: step, place in the data, running sums, schedule.
        metadata: What the model family stored.
    """

    path: Path
    position: dict[str, Any]
    metadata: dict[str, Any]
    checksums: dict[str, dict[str, int]]

    @property
    def step(self) -> int:
        return int(self.position["step"])

    def weights(self) -> dict[str, np.ndarray]:
        return load_file(self._checked(_WEIGHTS))

    def mapped_weights(self) -> dict[str, np.ndarray]:
        """The weights as memory maps, so that a process can read its own shards alone."""
        return tensor_file.mapped(self._checked(_WEIGHTS))

    def optimizer_state(self) -> dict[str, np.ndarray]:
        """The optimiser's tensors, as memory maps."""
        return tensor_file.mapped(self._checked(_OPTIMIZER))

    def file(self, name: str) -> bytes:
        return self._checked(name).read_bytes()

    def _checked(self, name: str) -> Path:
        path = self.path / name
        if name not in self.checksums or not path.is_file():
            raise InputError(f"{path} is missing from the checkpoint")
        size, written = path.stat().st_size, self.checksums[name]["bytes"]
        if size != written:
            cause = "truncated" if size < written else "damaged"
            raise InputError(f"{path} is {cause}: it has {size:,} bytes of {written:,} written")
        if _checksum(path) != self.checksums[name]:
            raise InputError(f"{path} is damaged: its checksum differs from the one written")
        return path


def saved_steps(run: Path, best: bool = False) -> list[Path]:
    """The checkpoint folders of a run, oldest first, or the one with the `best` score."""
    found = _folder(run, best).glob("step-*")
    complete = [path for path in found if re.fullmatch(r"step-\d+", path.name)]
    return sorted(complete, key=lambda path: int(path.name.removeprefix("step-")))


def latest(run: Path, best: bool = False) -> Checkpoint:
    """The newest or best checkpoint of a run, or the checkpoint folder that `run` itself is."""
    steps = [run] if (run / _INDEX).exists() else saved_steps(run, best)
    if not steps:
        cause = "best checkpoint, which is chosen by validation data" if best else "checkpoint"
        raise InputError(f"{run} holds no {cause}")
    index = steps[-1] / _INDEX
    record = CHECKPOINT.read(index)
    try:
        return Checkpoint(steps[-1], record["position"], record["metadata"], record["files"])
    except KeyError as error:
        raise InputError(f"{index} is damaged: it lacks {error}") from None


def save(
    run: Path,
    weights: Mapping[str, Any],
    optimizer_state: Mapping[str, Any],
    position: Mapping[str, Any],
    metadata: Mapping[str, Any],
    files: Mapping[str, bytes],
    keep: int,
    best: bool = False,
) -> Path:
    """Write a checkpoint, then delete all but it and the newest `keep` - 1 others beside it.

    The folder gets its name only once everything in it is on disk, so a kill or a full disk leaves
    the earlier checkpoints as they were.
    """
    final = _folder(run, best) / f"step-{position['step']:08d}"
    try:
        for left_by_a_kill in (*final.parent.glob(".step-*"), final.with_name("partial")):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        if final.exists():  # a resumed run has reached a step again, and is better there
            shutil.rmtree(final.rename(final.with_name(f".{final.name}")))
        with replacing(final) as partial:
            partial.mkdir(parents=True)
            tensor_file.write_tensors(partial / _WEIGHTS, weights)
            tensor_file.write_tensors(partial / _OPTIMIZER, optimizer_state)
            for name, content in files.items():
                (partial / name).write_bytes(content)
            record = {
                "format": CHECKPOINT.version,
                "position": position,
                "metadata": metadata,
                "files": {path.name: _checksum(path) for path in sorted(partial.iterdir())},
            }
            (partial / _INDEX).write_text(json.dumps(record, indent=1), encoding="utf-8")
    except OSError as error:
        raise cannot_write(final, error, "Earlier checkpoints are kept") from error
    others = [path for path in saved_steps(run, best) if path != final]
    for old in [*others, final][:-keep]:
        # Renamed first, so that a half-deleted step is never seen.
        shutil.rmtree(old.rename(old.with_name(f".{old.name}")))
    return final


def _folder(run: Path, best: bool) -> Path:
    return run / ("best" if best else "checkpoints")


def _checksum(path: Path) -> dict[str, int]:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
        return {"bytes": file.tell(), "crc32": crc}
