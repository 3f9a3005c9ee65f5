"""Whole files: hashing, stored JSON, and writing in one step."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pullback.atomic import write_bytes
from pullback.display.records import jsonable
from pullback.errors import InputError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def file_and_sheet(path: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """`trial.xlsx#Week 2` names a sheet of a workbook."""
    path = Path(path)
    found = re.fullmatch(
        rf"(.+?(?:{'|'.join(map(re.escape, WORKBOOK_SUFFIXES))}))#(.+)", path.name, re.I
    )
    return (path.with_name(found[1]), found[2]) if found else (path, None)


def data_hash(paths: Iterable[str | os.PathLike[str]]) -> str:
    """The SHA-256 of the files' contents, one after another; a folder stands for its files."""
    digest = hashlib.sha256()
    for path, sheet in map(file_and_sheet, paths):
        digest.update((sheet or "").encode())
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
