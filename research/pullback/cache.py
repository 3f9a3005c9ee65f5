"""Where Pullback keeps what it can rebuild: compiled kernels, XLA programs, token files."""

import atexit
import functools
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import platformdirs

CHECKSUM_BYTES = 4


def cache_dir(*parts: str) -> Path:
    """Return the folder `parts` inside the cache, created and writable.

    The cache is the first that works of: `PULLBACK_CACHE`, the user's cache folder, a private
    folder in the system's temporary folder, and a folder that lasts as long as this process.
    """
    for root in _roots():
        folder = root.joinpath(*parts)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError:
            continue
        return folder
    raise OSError("no folder is writable for Pullback's cache: set PULLBACK_CACHE to one that is")


def checksum(pieces: Iterable[bytes]) -> bytes:
    """What follows the content of every cached file, so that damage is never taken for data."""
    crc = functools.reduce(lambda crc, piece: zlib.crc32(piece, crc), pieces, 1)
    return crc.to_bytes(CHECKSUM_BYTES, "little")


def intact(stored: bytes) -> bytes | None:
    """The content, if the checksum that follows it is right."""
    content = stored[:-CHECKSUM_BYTES]
    return content if stored[-CHECKSUM_BYTES:] == checksum([content]) else None


def unwritable(folder: Path, error: OSError) -> str:
    """What to tell a user whose work goes on although the cache refused a file."""
    cause = error.strerror
    return f"Going on without the cache {folder}: {cause}. PULLBACK_CACHE chooses another folder."


def _roots() -> Iterator[Path]:
    if chosen := os.environ.get("PULLBACK_CACHE"):
        yield Path(os.path.expanduser(chosen)).absolute()
    if (user := platformdirs.user_cache_path("pullback", False, opinion=False)).is_absolute():
        yield user
    if private := _private_temporary():
        yield private
    yield _process_temporary()


def _private_temporary() -> Path | None:
    """The cache holds machine code, so a folder that another user could write to is no use."""
    if not hasattr(os, "getuid"):
        return None
    folder = Path(tempfile.gettempdir(), f"pullback-cache-{os.getuid()}")
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return None
    return folder if status.st_uid == os.getuid() and not status.st_mode & 0o077 else None


@functools.cache
def _process_temporary() -> Path:
    folder = tempfile.mkdtemp(prefix="pullback-cache-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
