"""Files and folders that appear whole or not at all, with the permissions of the umask."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A hidden name at which to make a file or a folder, which becomes `path` once it is on disk.

    A kill or a full disk leaves what was at `path`. A folder replaces only an empty one.
    """
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        yield partial
        for written in (*partial.rglob("*"), partial):
            _flush(written)
        if partial.is_dir() and path.is_dir():
            path.rmdir()
        partial.replace(path)
        _flush(path.parent)
    finally:
        if os.path.isdir(partial):
            shutil.rmtree(partial, ignore_errors=True)
        elif os.path.lexists(partial):
            partial.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_tensors(
    path: Path, tensors: Mapping[str, Any], metadata: dict[str, str] | None = None
) -> None:
    """Write a safetensors file. A failure to write is an `OSError`."""
    import numpy as np
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        try:
            save_file({k: np.asarray(v, order="C") for k, v in tensors.items()}, partial, metadata)
        except SafetensorError as error:
            if number := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(number[1]), os.strerror(int(number[1]))) from error
            raise OSError(str(error)) from error
        partial.chmod(mode)  # safetensors would let only the owner read


def _flush(path: Path) -> None:
    # Windows cannot open a folder, nor sync a file opened for reading.
    if os.name == "posix" and os.access(path, os.R_OK):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            if not path.is_dir():  # some network file systems cannot sync a folder
                raise
        finally:
            os.close(descriptor)
