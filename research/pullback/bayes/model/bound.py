"""A model together with its data, as `pb.radon` and a config give it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class BoundModel:
    """`lower`, `profile` and `sample` take one. `levels` names each label column's codes."""

    function: Callable[..., Any]
    kwargs: dict[str, Any]
    name: str
    rows: int
    dropped: int
    levels: dict[str, list[str]]
    files: tuple[Path, ...]
    notes: list[str]
