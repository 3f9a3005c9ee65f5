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

from pullback.atomic import write_bytes
from pullback.display.progress import notify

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


@functools.cache
def report_unwritable(folder: Path, cause: str) -> None:
    notify(f"Going on without the cache {folder}: {cause}. PULLBACK_CACHE chooses another folder.")


def cache_xla_programs() -> None:
    """Let a second run skip compilation, unless the user has chosen a place for JAX's cache."""
    import jax
    from jax._src import compilation_cache

    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(folder := cache_dir("xla")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        compilation_cache._cache = XlaPrograms(folder)  # type: ignore[assignment]


class XlaPrograms:
    """JAX's `CacheInterface`. Its own writes in place, and never replaces a damaged entry."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def get(self, key: str) -> bytes | None:
        try:
            return intact((self._path / f"{key}-cache").read_bytes())
        except OSError:
            return None

    def put(self, key: str, value: bytes) -> None:
        try:
            write_bytes(self._path / f"{key}-cache", value + checksum([value]))
        except OSError as error:
            report_unwritable(self._path, error.strerror)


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
