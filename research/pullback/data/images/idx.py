"""MNIST-format IDX files: two zero bytes, a type, a rank, big-endian sizes, then the values."""

import gzip
import math
import re
import struct
from pathlib import Path

import numpy as np

from pullback.data.decoding import unzipped
from pullback.errors import InputError

MOST_BYTES = 8 << 30
_UNSIGNED_BYTE = 0x08
_BEST_GZIP_RATIO = 1032
_NAME = re.compile(
    r"(?P<set>.*?)(?P<split>train|t10k|test|val|valid|validation)[-_.](?P<role>images|labels)"
    r"([-_.]idx\d)?([-_.]ubyte)?(\.gz)?",
    re.IGNORECASE,
)
_SPLITS = {"t10k": "test", "val": "validation", "valid": "validation"}


def find_pairs(folder: Path) -> dict[str, tuple[Path, Path]]:
    """The image file and label file of each split in `folder`; empty if it holds no IDX files.

    They may lie in `raw/`, as torchvision leaves them, or each in a folder of its own name, as
    some unpackers do. Of a file and its gzipped twin, the plain one is taken.
    """
    found: dict[tuple[str, str], Path] = {}
    sets = set()
    for path in sorted(folder.iterdir(), key=lambda path: (len(path.name), path.name)):
        if (name := _NAME.fullmatch(path.name)) is None or path.name.startswith("."):
            continue
        if path.is_dir():
            inside = [file for file in path.iterdir() if _NAME.fullmatch(file.name)]
            if len(inside) != 1:
                continue
            path = inside[0]
        split = name["split"].lower()
        sets.add(name["set"].rstrip("-_."))
        found.setdefault((_SPLITS.get(split, split), name["role"].lower()), path)
    if not found:
        return find_pairs(folder / "raw") if (folder / "raw").is_dir() else {}
    if len(sets) > 1:
        raise InputError(f"{folder} holds several IDX sets, {sorted(sets)}: give each a folder")
    for (split, role), path in found.items():
        if (split, other := "labels" if role == "images" else "images") not in found:
            raise InputError(f"{path} has no file of {other} beside it")
    splits = sorted({split for split, _ in found})
    return {split: (found[split, "images"], found[split, "labels"]) for split in splits}


def read_pair(images: Path, labels: Path) -> tuple[np.ndarray, np.ndarray]:
    """Pixels (n, height, width, channels) and labels (n,), once both headers agree."""
    shape, label_shape = _shape(images), _shape(labels)
    if len(shape) != 3 and shape[3:] not in ((1,), (3,)):
        raise InputError(f"{images} holds no images: its shape is {shape}")
    if len(label_shape) != 1:
        raise InputError(f"{labels} holds no labels: its shape is {label_shape}")
    if shape[0] != label_shape[0]:
        raise InputError(
            f"{images} has {shape[0]:,} images, but {labels} has {label_shape[0]:,} labels"
        )
    return _values(images, shape).reshape(*shape[:3], -1), _values(labels, label_shape)


def _shape(path: Path) -> tuple[int, ...]:
    """What the header declares, checked against the file's length."""
    with unzipped(path) as stream:
        head, packed = stream.read(64), isinstance(stream, gzip.GzipFile)
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise InputError(f"{path} is an HTML page, not IDX data: its download must have failed")
    if len(head) >= 4 and (head[:2] != b"\0\0" or not 1 <= head[3] <= 4):
        raise InputError(f"{path} is not an IDX file: it starts with {head[:8]!r}")
    if len(head) < 4 or len(head) < 4 + 4 * head[3]:
        raise InputError(f"{path} is truncated: its {len(head)} bytes do not hold an IDX header")
    if head[2] != _UNSIGNED_BYTE:
        raise InputError(
            f"{path} has IDX type 0x{head[2]:02x}; only unsigned bytes (0x08) are read"
        )
    shape = struct.unpack_from(f">{head[3]}I", head, 4)
    declared, size = math.prod(shape), path.stat().st_size
    if not declared:
        raise InputError(f"{path} is empty: its shape is {shape}")
    if not packed:
        _check_length(path, shape, size - 4 - 4 * len(shape))
    elif declared > _BEST_GZIP_RATIO * size:
        raise InputError(f"{path} is truncated: {size:,} gzipped bytes cannot hold shape {shape}")
    if declared > MOST_BYTES:
        raise InputError(f"{path} has shape {shape}, over the limit of {MOST_BYTES >> 30} GiB")
    return shape


def _values(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    # Memory follows what is really there: only unpacking a gzip file shows its length.
    raw, declared = bytearray(), math.prod(shape)
    with unzipped(path) as stream:
        stream.read(4 + 4 * len(shape))
        while piece := stream.read(min(1 << 22, declared + 1 - len(raw))):
            raw += piece
    _check_length(path, shape, len(raw))
    return np.frombuffer(raw, np.uint8).reshape(shape)


def _check_length(path: Path, shape: tuple[int, ...], length: int) -> None:
    declared = math.prod(shape)
    if length < declared:
        raise InputError(
            f"{path} is truncated: shape {shape} needs {declared:,} bytes, and it has {length:,}"
        )
    if length > declared:
        raise InputError(f"{path} is damaged: it is longer than its shape {shape} needs")
