"""Noticing that a network's code is no longer that which trained its weights."""

import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path

from pullback.display.progress import notify_once


def code_hash(files: Iterable[Path]) -> str:
    """The SHA-256 of source files, whatever their line endings."""
    lines = (line for file in files for line in file.read_bytes().splitlines())
    return hashlib.sha256(b"\n".join(lines)).hexdigest()


@functools.cache
def family_hash(family: str) -> str:
    """The hash of the built-in "transformer" or "cnn"."""
    return code_hash(sorted(Path(__file__).with_name(family).glob("*.py")))


def warn_if_changed(recorded: str | None, now: str, checkpoint: Path) -> None:
    """`recorded` is None in the checkpoints of earlier releases."""
    if recorded != now:
        notify_once(
            f"Warning: the model's code {'has' if recorded else 'may have'} changed since it "
            f"trained {checkpoint}. If its arithmetic has, these results are not that model's."
        )
