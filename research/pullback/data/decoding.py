"""From a file's bytes, gzipped or not, to its text, whatever program saved it."""

import gzip
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from pullback.errors import InputError

_ENCODINGS = {
    "utf_8": "UTF-8",
    "utf_16": "UTF-16",
    "utf_16_le": "UTF-16",
    "utf_16_be": "UTF-16",
    "utf_32": "UTF-32",
    "cp1252": "Windows-1252",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF",
}
_ADVICE = "Export it as text or, if it is a table, give it its usual suffix, such as .xlsx."


class NotText(InputError):
    """A file that is something else, as opposed to text that is damaged."""


class Decoded(NamedTuple):
    """`codec` is Python's name for the encoding, and `notes` say so if it was a guess."""

    text: str
    codec: str
    notes: list[str]


def read_text(path: Path, most_bytes: int) -> Decoded:
    """The text of a whole file of at most `most_bytes` after decompression."""
    raw = bytearray()
    for block in read_blocks(path, 1 << 20):
        raw += block
        if len(raw) > most_bytes:
            raise InputError(f"{path} is over the limit of {most_bytes >> 20:,} MiB")
    return decode(raw, path)


def read_blocks(path: Path, size: int) -> Iterator[bytes]:
    try:
        with open(path, "rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            while block := stream.read(size):
                yield block
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def decode(raw: bytes | bytearray, path: Path) -> Decoded:
    """The text of `raw`, which came from `path`."""
    for magic, kind in _NOT_TEXT.items():
        if raw.startswith(magic):
            raise NotText(f"{path} is {kind}, not text. {_ADVICE}")
    matches = charset_normalizer.from_bytes(
        raw, cp_isolation=list(_ENCODINGS), threshold=math.inf, preemptive_behaviour=False
    )
    match = min(matches, key=_rank, default=None)
    if match is None or _rank(match)[0]:
        if b"\0" in raw:
            raise NotText(f"{path} is not a text file: it holds NUL bytes")
        raise InputError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")
    if match.encoding == "utf_8":
        return Decoded(str(match), "utf-8-sig", [])
    guess = f"Read {path} as {_ENCODINGS[match.encoding]}. If that is wrong, save it as UTF-8."
    return Decoded(str(match), match.encoding, [] if match.bom else [guess])


def _rank(match: charset_normalizer.CharsetMatch) -> tuple[bool, bool]:
    """Whether a reading is no text, and whether it is not UTF-8.

    The library's own order is by how tidy the text looks, which can put "âˆ’2" before "−2", and
    almost any bytes are some text in UTF-16. Real UTF-16 has spaces or line ends.
    """
    text = str(match)
    unbroken = match.encoding in ("utf_16_le", "utf_16_be") and not re.search(r"[ \r\n]", text)
    return "\0" in text or unbroken, match.encoding != "utf_8"
