"""Files and folders that appear whole or not at all, with the permissions of the umask."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pullback.errors import InputError

LOCK = ".lock"
_PATIENCE = 0.25  # seconds, for a lock that `is_locked` holds in passing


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


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep a second writer out. The system frees the lock however the process ends."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / LOCK, timeout=_PATIENCE)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"{folder} is in use by a run that is still going") from None
    except (OSError, NotImplementedError):
        pass  # Some network file systems have no locks.
    try:
        yield
    finally:
        lock.release()


def is_locked(folder: Path) -> bool:
    """Whether a writer holds the folder, or might on a system that cannot tell. Writes nothing."""
    try:
        import fcntl

        with open(folder / LOCK, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (ImportError, OSError) as error:
        return not isinstance(error, FileNotFoundError)
    return False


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
