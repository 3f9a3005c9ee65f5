"""Whole files: hashing, stored JSON, and writing in one step."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pullback.atomic import write_bytes
from pullback.display.records import jsonable
from pullback.errors import InputError


def data_hash(paths: Iterable[str | os.PathLike[str]]) -> str:
    """The SHA-256 of the files' contents, one after another; a folder stands for its files."""
    digest = hashlib.sha256()
    for path in map(Path, paths):
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if file.is_file():
                with open(file, "rb") as stream:
                    while piece := stream.read(1 << 20):
                        digest.update(piece)
    return digest.hexdigest()


def read_json(path: Path) -> dict[str, Any]:
    """A stored JSON object."""
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} is damaged: it holds no JSON object")
    return document


def write_json(path: Path, document: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(jsonable(document), indent=2) + "\n")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())
