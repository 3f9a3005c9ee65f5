"""A file or folder of text or JSON Lines, read in pieces whatever its encoding and line ends."""

import hashlib
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pullback.data.decoding import NotText, decoded, encoding_of, read_blocks
from pullback.data.text import records
from pullback.data.text.records import Record
from pullback.errors import InputError

_BLOCK = 1 << 16
_AS_RECORDS = "For texts or conversations, put one on each line of a file named *.jsonl."
# Where a cut changes no tokenizer's words: before a lone space, or else after a lone line end.
_CUTS = (re.compile(r"(?s).*\S(?= \S)"), re.compile(r"(?s).*\S\n(?=\S)"))


@dataclass(frozen=True)
class Corpus:
    """Text that can be read again and again.

    Attributes:
        digest: SHA-256 of the text as UTF-8, so the same for each way of saving it.
        size: Its length in that form, in bytes.
        skipped: Files of a folder that are not text.
        notes: What to tell the user of those, and of encodings that were guessed.
        kind: What `records` gives. Their `blocks` are the words alone, without any JSON.
        count: Of the records.
    """

    name: str
    digest: str
    size: int
    blocks: Callable[[], Iterable[str]]
    skipped: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()
    kind: Literal["text", "documents", "conversations"] = "text"
    records: Callable[[], Iterable[Record]] = tuple
    count: int = 0

    def pieces(self) -> Iterator[str]:
        """The text in pieces of about 64 KB that end between words where there are words."""
        rest = ""
        for block in self.blocks():
            rest += block
            if len(rest) >= _BLOCK:
                found = (cut.match(rest, len(rest) - _BLOCK // 2) for cut in _CUTS)
                end = next((match.end() for match in found if match), len(rest))
                yield rest[:end]
                rest = rest[end:]
        if rest:
            yield rest


def read_corpus(path: Path | None, json_lines_as_text: bool = False) -> Corpus:
    """A file, the files under a folder in order of name, or without a path Python's own manual.

    JSON Lines are read as records, unless `json_lines_as_text` is set.
    """
    if path is None:
        from pydoc_data.topics import topics

        texts = [text for _, text in sorted(topics.items())]
        return _measured("Python's language reference", lambda: texts)
    if not path.exists():
        raise InputError(f"{path} does not exist. Set data.path to a text file or a folder of them")
    if not path.is_dir():
        if not path.is_file():
            raise InputError(f"{path} is not a regular file: a corpus is read more than once")
        codec, guesses = _encoding(path)
        if records.is_json_lines(path) and not json_lines_as_text:
            return _of_records(str(path), {path: codec}, (), guesses)
        if re.match(r'\s*(\[\s*)?\{\s*"', next(_decoded(path, codec), "")):
            guesses.append(f"{path} looks like JSON, and is read as plain text. {_AS_RECORDS}")
        return _measured(str(path), lambda: _decoded(path, codec), notes=guesses)

    encodings, skipped, notes = {}, [], []
    for file in _files_under(path):
        try:
            encodings[file], guesses = _encoding(file)
            notes += guesses
        except NotText:
            skipped.append(file)
    if not encodings:
        raise InputError(f"{path} holds no text files")
    if notes[1:]:
        notes[1:] = [f"The encodings of {len(notes) - 1:,} more file(s) were guessed too."]
    if skipped:
        notes.append(f"Skipped {len(skipped):,} file(s) of no text, such as {skipped[0]}")
    if json_lines_as_text:
        return _measured(str(path), lambda: _joined(encodings), skipped, notes)
    lines = {file: codec for file, codec in encodings.items() if records.is_json_lines(file)}
    others = [file for file in encodings if file not in lines]
    if lines and sum(map(os.path.getsize, lines)) >= sum(map(os.path.getsize, others)):
        if others:
            notes.append(f"Skipped {len(others):,} file(s) beside the JSON Lines, as {others[0]}")
        return _of_records(str(path), lines, [*skipped, *others], notes)
    if lines:
        notes.append(f"Most of {path} is plain text, so {next(iter(lines))} is read as that too.")
    return _measured(str(path), lambda: _joined(encodings), skipped, notes)


def _of_records(
    name: str, encodings: dict[Path, str], skipped: Iterable[Path], notes: list[str]
) -> Corpus:
    """A corpus of JSON Lines, all checked now. Its digest ignores how the JSON is spelled."""

    def placed() -> Iterator[tuple[str, Record]]:
        for path, encoding in encodings.items():
            yield from records.parse(path, _decoded(path, encoding))

    digest, size, count, idle = hashlib.sha256(), 0, 0, []
    kinds: dict[bool, str] = {}  # where the first text is, and the first conversation
    for where, record in placed():
        kinds.setdefault(isinstance(record, str), where)
        if len(kinds) > 1:
            raise InputError(
                f"{kinds[True]} is a text, but {kinds[False]} is a conversation. Give one kind"
            )
        if not _teaches(record):
            idle.append(where)
            continue
        content = record if isinstance(record, str) else [record.messages, record.tools]
        digest.update(json.dumps(content, sort_keys=True).encode())
        size, count = size + len(_words(record).encode()), count + 1
    lacking = "text" if True in kinds else "reply of the assistant"
    if not count:
        raise InputError(f"{name} has no {lacking}" if kinds else f"{name} is empty")
    if idle:
        notes.append(f"Skipped {len(idle):,} record(s) with no {lacking}, such as {idle[0]}")

    def kept() -> Iterator[Record]:
        return (record for _, record in placed() if _teaches(record))

    return Corpus(
        name,
        digest.hexdigest(),
        size,
        lambda: (_words(record) + "\n" for record in kept()),
        tuple(skipped),
        tuple(notes),
        "documents" if True in kinds else "conversations",
        kept,
        count,
    )


def _teaches(record: Record) -> bool:
    return bool(record if isinstance(record, str) else record.replies())


def _words(record: Record) -> str:
    return record if isinstance(record, str) else "\n".join(m["content"] for m in record.messages)


def _measured(
    name: str,
    blocks: Callable[[], Iterable[str]],
    skipped: Iterable[Path] = (),
    notes: Iterable[str] = (),
) -> Corpus:
    digest, size = hashlib.sha256(), 0
    for block in blocks():
        digest.update(raw := block.encode())
        size += len(raw)
    return Corpus(name, digest.hexdigest(), size, blocks, tuple(skipped), tuple(notes))


def _files_under(folder: Path) -> list[Path]:
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(path for path in found if path.is_file())


def _joined(encodings: dict[Path, str]) -> Iterator[str]:
    """The files' texts one after another, each starting on a new line."""
    ended = True
    for path, encoding in encodings.items():
        for number, block in enumerate(_decoded(path, encoding)):
            yield block if number or ended else "\n" + block
            ended = block.endswith("\n")


def _encoding(path: Path) -> tuple[str, list[str]]:
    """A file's encoding, judged from its first MiB, since a corpus may not fit in memory."""
    return encoding_of(next(read_blocks(path, 1 << 20), b""), path)


def _decoded(path: Path, encoding: str) -> Iterator[str]:
    """Non-empty blocks of text, with every kind of line end as "\\n"."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    for block in decoded(read_blocks(path, _BLOCK), encoding, path):
        if text := newlines.decode(block):
            yield text
    if text := newlines.decode("", final=True):
        yield text
