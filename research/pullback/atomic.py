"""Files and folders that appear whole or not at all, with the permissions of the umask."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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
