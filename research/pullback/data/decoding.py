"""Text files, gzipped or not, in the encodings that editors and spreadsheets save."""

import codecs
import gzip
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import chardet

from pullback.errors import InputError

_CERTAIN = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32")  # the last three have a BOM
_GUESSED = {"utf-16-le": "UTF-16", "utf-16-be": "UTF-16", "cp1252": "Windows-1252"}


class NotText(InputError):
    """A file that is something else, as opposed to text that is damaged."""


def read_text(path: Path, most_bytes: int) -> tuple[str, list[str]]:
    """The text of a file of at most `most_bytes` when unzipped, and any note on its encoding."""
    raw = bytearray()
    for block in read_blocks(path, 1 << 20):
        raw += block
        if len(raw) > most_bytes:
            raise InputError(f"{path} is over the limit of {most_bytes >> 20:,} MiB")
    encoding, notes = encoding_of(raw, path)
    return "".join(decoded([raw], encoding, path)), notes


def read_blocks(path: Path, size: int) -> Iterator[bytes]:
    with unzipped(path) as stream:
        while block := stream.read(size):
            yield block


@contextmanager
def unzipped(path: Path) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """The file opened for reading, through gzip if it is compressed, whatever its name."""
    try:
        with open(path, "rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a truncated or damaged gzip file: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def encoding_of(raw: bytes | bytearray, path: Path) -> tuple[str, list[str]]:
    """The codec for `raw`, which is `path` or its start, with a note if it is a guess."""
    found = chardet.detect(
        raw.replace(b"\x1b", b" "),  # a log's colour codes are no sign of binary data
        max_bytes=len(raw) + 1,
        include_encodings=(*_CERTAIN, *_GUESSED),
        no_match_encoding="utf-8",  # decoding then names the line at fault
        compat_names=False,
    )
    encoding = found["encoding"]
    if encoding is None:
        raise NotText(
            f"{path} is not text, but {found['mime_type']}. Export it as text or, if it is an "
            "Excel workbook or Parquet, give it its usual suffix."
        )
    if encoding in _GUESSED:
        return encoding, [
            f"Read {path} as {_GUESSED[encoding]}. If that is wrong, save it as UTF-8."
        ]
    return "utf-8" if encoding == "ascii" else encoding, []


def decoded(blocks: Iterable[bytes | bytearray], encoding: str, path: Path) -> Iterator[str]:
    """The text of the blocks of `path`. A byte that does not fit is refused with its line."""
    line = 1
    try:
        for text in codecs.iterdecode(blocks, encoding):  # type: ignore[arg-type]
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise InputError(
            f"{path}, line {line:,}: byte 0x{error.object[error.start]:02x} is not valid "
            f"{encoding.removesuffix('-sig').upper()}. Repair it, or save the file as UTF-8"
        ) from None
