"""Where Pullback keeps what it can rebuild: compiled kernels, XLA programs, token files."""

import functools
import hashlib
import os
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs

from pullback.atomic import write_bytes
from pullback.display.progress import notify_once

CHECKSUM_BYTES = 4


def cache_dir(*parts: str) -> Path:
    """The folder `parts` inside `PULLBACK_CACHE`, or else inside the user's cache folder.

    It is created if it can be. Whoever then cannot write to it says so, and goes on without it.
    """
    try:
        chosen = os.environ.get("PULLBACK_CACHE")
        root = Path(chosen or platformdirs.user_cache_dir("pullback", False, opinion=False))
        folder = root.expanduser().absolute().joinpath(*parts)
    except RuntimeError:  # a user with no home has no cache
        return Path(os.devnull, *parts)
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def source_digest(files: Iterable[Path]) -> str:
    """A hash of what the files hold, whatever their place and their time stamps."""
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in sorted(files))).hexdigest()


def kernel_path(name: str, *key: object) -> Path:
    """The entry for machine code. The `key`, as text, must cover everything that it depends on."""
    digest = hashlib.sha256("\0".join(map(str, key)).encode()).hexdigest()
    return cache_dir("kernels") / f"{name}-{digest[:32]}"


def read_entry(path: Path) -> bytes | None:
    """What `write_entry` stored, or None if it is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content = stored[:-CHECKSUM_BYTES]
    return content if stored[-CHECKSUM_BYTES:] == checksum([content]) else None


def write_entry(path: Path, content: bytes) -> None:
    """Stores `content` whole, or tells the user that the cache refused it."""
    try:
        write_bytes(path, content + checksum([content]))
    except OSError as error:
        notify_once(unwritable(path.parent, error))


def checksum(pieces: Iterable[bytes]) -> bytes:
    """What follows the content of a cached file, so that damage is never taken for data."""
    crc = functools.reduce(lambda crc, piece: zlib.crc32(piece, crc), pieces, 1)
    return crc.to_bytes(CHECKSUM_BYTES, "little")


def unwritable(folder: Path, error: OSError) -> str:
    """What to tell a user whose work goes on although the cache refused a file."""
    cause = error.strerror
    return f"Going on without the cache {folder}: {cause}. PULLBACK_CACHE chooses another folder."
