"""Labelled images as NumPy arrays, in memory or in an .npz file."""

import hashlib
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pullback.atomic import replacing
from pullback.cache import cache_dir, unwritable
from pullback.data.images.splits import plain_splits
from pullback.display.progress import notify
from pullback.errors import InputError, cannot_write

SPLITS = ("train", "validation", "test")
_ROLES = {"x": "images", "images": "images", "y": "labels", "labels": "labels"}
_TALLEST_STRIP = 8  # (n, height, 1 or 3) with more rows is one image, and not n narrow ones
_MOST_OVER_ONE = 1.01  # resizing leaves floats a little over 1
_FEWEST_LEVELS = 16  # of fractions that are rounded to whole numbers

Pairs = dict[str, tuple[np.ndarray, np.ndarray]]
"""Bytes (n, height, width, channels) and n labels, by split."""


def as_pixels(images: Any, name: str) -> np.ndarray:
    """Bytes from whole numbers valued 0-255, or from floats valued 0-1 or 0-255."""
    x = np.asarray(images)
    one_image = x.ndim == 3 and x.shape[2] in (1, 3) and x.shape[1] > _TALLEST_STRIP
    if one_image or x.ndim not in (3, 4) or x.shape[3:] not in ((), (1,), (3,)) or not x.size:
        raise InputError(
            f"{name} must have shape (n, height, width) or (n, height, width, 1 or 3), "
            f"not {x.shape}" + ". For one image, write image[None]" * one_image
        )
    if x.dtype.kind not in "buif" or not 0 <= x.min() <= x.max() <= 255:
        raise InputError(f"{name} must be pixels valued 0-1 or 0-255, and not standardised")
    if x.dtype.kind in "bf" and x.max() <= _MOST_OVER_ONE:
        x = np.rint(np.minimum(x * np.float32(255), 255))
    elif x.dtype.kind == "f":
        if x.max() < _FEWEST_LEVELS and (x % 1).any():
            raise InputError(
                f"{name} reach {x.max():.3g}, so they are valued neither 0-1 nor 0-255. "
                "Clip or scale them to one of those"
            )
        x = np.rint(x)
    return x.astype(np.uint8, copy=False).reshape(*x.shape[:3], -1)


def checked(data: Any) -> Pairs:
    """Validated arrays by split, from `(images, labels)` or a dict of such pairs."""
    pairs = {}
    for split, pair in (data if isinstance(data, Mapping) else {"train": data}).items():
        if split not in SPLITS or not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(
                f"data must be (images, labels), or a dict of such pairs for {', '.join(SPLITS)}"
            )
        pixels, labels = as_pixels(pair[0], f"the {split} images"), np.asarray(pair[1])
        labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
        if labels.dtype.kind == "f" and (labels % 1 == 0).all():
            labels = labels.astype(np.int64)
        if labels.shape != pixels.shape[:1] or labels.dtype.kind not in "buiUO":
            raise InputError(
                f"the {split} labels must be {len(pixels):,} whole numbers or names, one for each "
                f"image, not {labels.dtype} of shape {labels.shape}"
            )
        if labels.dtype.kind == "O":
            _require_labels(labels, split)
        pairs[split] = pixels, labels.astype(str if labels.dtype.kind in "UO" else np.int64)
    if not pairs:
        raise InputError("the data has no images")
    return pairs


def _require_labels(labels: np.ndarray, split: str) -> None:
    """A missing label would become the class "nan" or "None"."""
    for row, label in enumerate(labels):
        if not isinstance(label, str | int | np.integer):
            raise InputError(f"{split} image {row} has the label {label!r}, which names no class")


def read(path: Path) -> Pairs:
    try:
        with np.load(path) as file:
            names = _names(path, list(file))
            found = {split: (file[x], file[y]) for split, (x, y) in names.items()}
    except InputError:
        raise
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path} as NumPy arrays: {error}") from None
    return checked(found)


def _names(path: Path, keys: list[str]) -> dict[str, tuple[str, str]]:
    """The keys of each split's images and labels in an .npz file, such as x_train and y_train."""
    found: dict[str, dict[str, str]] = {}
    others = []
    for key in keys:
        words = key.lower().split("_")
        roles = [_ROLES[word] for word in words if word in _ROLES]
        splits = list(plain_splits(words).values())
        if len(roles) != 1 or len(words) != 1 + len(splits) or splits[1:]:
            others.append(key)
        elif (
            first := found.setdefault([*splits, "train"][0], {}).setdefault(roles[0], key)
        ) != key:
            raise InputError(f"{path} has both {first} and {key}. Keep one")
    for split, pair in found.items():
        for role in {"images", "labels"} - pair.keys():
            raise InputError(f"{path} has {', '.join(pair.values())}, but no {split} {role}")
    if not found:
        raise InputError(f"{path} needs x_train and y_train, and has: {', '.join(keys[:12])}")
    if others:
        notify(f"Ignoring arrays of {path}: {', '.join(others[:12])}.")
    return {split: (pair["images"], pair["labels"]) for split, pair in found.items()}


def digest(pairs: Pairs) -> str:
    total = hashlib.sha256()
    for split in sorted(pairs):
        for array in pairs[split]:
            total.update(f"{split} {array.shape}".encode())
            total.update(np.ascontiguousarray(array).data)
    return total.hexdigest()


def stored(data: Any) -> Path:
    """An .npz file, so that a run on arrays can be resumed, scored and repeated.

    A run needs it, so it goes into a temporary folder if the cache cannot take it.
    """
    pairs = checked(data)
    path = cache_dir("images") / f"{digest(pairs)[:16]}.npz"
    try:
        return _written(path, pairs)
    except OSError as error:
        notify(unwritable(path.parent, error))
    try:
        return _written(Path(tempfile.mkdtemp(prefix="pullback-"), path.name), pairs)
    except OSError as error:
        raise cannot_write(path, error, "PULLBACK_CACHE chooses another folder") from None


def _written(path: Path, pairs: Pairs) -> Path:
    named: dict[str, Any] = {
        f"{k}_{s}": v for s in pairs for k, v in zip("xy", pairs[s], strict=True)
    }
    with replacing(path) as partial, open(partial, "wb") as file:
        np.savez(file, **named)
    return path
