"""Labelled images from arrays, IDX files, class folders or a table, in splits, for the trainer."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pullback.data.files import data_hash
from pullback.data.images import arrays, idx, image_folder
from pullback.data.images.augmentation import Augmentation, padded_crops, uniform
from pullback.data.images.framing import CENTRE, Framing
from pullback.data.images.path_table import is_table, list_table
from pullback.data.images.table_keys import TableKeys
from pullback.errors import InputError, nearest

MNIST_SAMPLE = Path(__file__).parent / "mnist_sample"

_MEASURED_NUMBERS = 1 << 23  # the pixel statistics look at about this many
_TRIED_FOR_ROOM = 64
_ENDS = (0.0, 0.9999)  # of a shift
_UNCHANGED, _USUAL_COLUMNS = Augmentation(), TableKeys()


@dataclass(frozen=True)
class Labelled:
    """Some `rows` of a store of images: pixels (n, height, width, channels), or n paths."""

    store: np.ndarray
    rows: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def in_memory(self) -> bool:
        return self.store.ndim == 4

    def name(self, index: int) -> str:
        """A path, or an IDX image's place in its file, counted from 0."""
        return f"#{self.rows[index]}" if self.in_memory else self.store[self.rows[index]]

    def only(self, chosen: np.ndarray) -> "Labelled":
        return Labelled(self.store, self.rows[chosen], self.labels[chosen])


@dataclass(frozen=True)
class Splits:
    """Images by split: "train", "validation" or "test". Labels index `classes`.

    Attributes:
        content: The height and width of IDX images; None for files.
        digest: A hash of the contents that does not depend on where they lie.
        range_16_bit: The part of their range that 16-bit files use, if it is small.
    """

    parts: dict[str, Labelled]
    classes: tuple[str, ...]
    channels: int
    content: tuple[int, int] | None
    digest: str
    range_16_bit: tuple[int, int] | None = None

    def with_validation(self, fraction: float, seed: int) -> "Splits":
        """Hold out that part of each class, unless a validation split was given."""
        if "validation" in self.parts or "train" not in self.parts or not fraction:
            return self
        train, rng = self.parts["train"], np.random.default_rng(seed)
        held = np.zeros(len(train), bool)
        for label in range(len(self.classes)):
            members = np.flatnonzero(train.labels == label)
            count = min(max(1, round(fraction * len(members))), len(members) - 1)
            held[rng.permutation(members)[:count]] = True
        if not held.any():
            return self
        parts = {**self.parts, "train": train.only(~held), "validation": train.only(held)}
        return replace(self, parts=parts)

    def relabelled(self, classes: Sequence[str]) -> "Splits":
        """The same images with labels that index a trained network's `classes`."""
        place = {name: index for index, name in enumerate(classes)}
        for name in self.classes:
            if name not in place:
                raise InputError(f"the network has no class {name!r}.{nearest(name, classes)}")
        new = np.array([place[name] for name in self.classes], np.int32)
        parts = {split: replace(p, labels=new[p.labels]) for split, p in self.parts.items()}
        return replace(self, parts=parts, classes=tuple(classes))


@dataclass(frozen=True)
class Images:
    """A data set for the trainer. Files are decoded in `load`, and nothing of them is kept."""

    source: Labelled
    framing: Framing
    augmentation: Augmentation = _UNCHANGED

    def __len__(self) -> int:
        return len(self.source)

    def load(self, indices: np.ndarray, seed: int | None) -> dict[str, np.ndarray]:
        items = self.source.store[self.source.rows[indices]]
        changed = seed is not None and self.augmentation != _UNCHANGED
        pixels = self._augmented(items, indices, seed or 0) if changed else self._framed(items)
        return {"image": pixels, "label": self.source.labels[indices]}

    def _framed(self, items: np.ndarray, shifts: np.ndarray | None = None) -> np.ndarray:
        if self.source.in_memory:
            return self.framing.arrays(items, shifts)
        places = [CENTRE] * len(items) if shifts is None else shifts.tolist()
        return np.stack(list(map(self.framing.file, items, places)))

    def _augmented(self, items: np.ndarray, indices: np.ndarray, seed: int) -> np.ndarray:
        how, draws = self.augmentation, uniform(indices, seed)
        if scale := how.crop_scale:
            rngs = (np.random.default_rng([seed, index]) for index in indices)
            crop = self.framing.resized_crop
            pixels = np.stack([crop(x, scale, rng) for x, rng in zip(items, rngs, strict=True)])
        else:
            pixels = self._framed(items, draws[:, :2] if how.offset else None)
        if how.crop_padding:
            pixels = padded_crops(pixels, how.crop_padding, uniform(indices, seed, 1)[:, :2])
        if how.flip:
            mirrored = draws[:, 2] < 0.5
            pixels[mirrored] = pixels[mirrored, :, ::-1]
        return pixels

    def has_room(self) -> bool:
        """Whether `offset` can move any picture of an even sample."""
        chosen = np.linspace(0, len(self) - 1, min(len(self), _TRIED_FOR_ROOM)).astype(int)
        items = self.source.store[self.source.rows[chosen]]
        if self.source.in_memory:
            first, last = (self.framing.arrays(items, np.full((len(items), 2), at)) for at in _ENDS)
            return not np.array_equal(first, last)
        pairs = ([self.framing.file(path, (at, at)) for at in _ENDS] for path in items)
        return any(not np.array_equal(first, last) for first, last in pairs)

    def statistics(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Each channel's mean and standard deviation, on a 0-1 scale, over an even sample.

        They become constants of the compiled step. With two digits, another seed's split mostly
        gives the same ones, and finds its step in XLA's cache.
        """
        each = self.framing.side**2 * self.framing.channels
        count = min(len(self), 2048, math.ceil(_MEASURED_NUMBERS / each))
        pixels = self.load(np.linspace(0, len(self) - 1, count).astype(int), None)["image"]
        planes = [pixels[..., channel] for channel in range(self.framing.channels)]
        means = tuple(round(float(plane.mean()) / 255, 2) for plane in planes)
        return means, tuple(float(f"{plane.std() / 255:.2g}") or 1.0 for plane in planes)


def read_splits(
    path: Any, skip_bad: bool = False, names: Sequence[str] = (), table: TableKeys = _USUAL_COLUMNS
) -> Splits:
    """The images of a folder, a table, an .npz file or arrays, or else the bundled MNIST sample.

    `names` name the labels 0, 1, ... of IDX files and arrays.
    """
    path = MNIST_SAMPLE if path is None else path
    if not isinstance(path, Path) or (path.suffix.lower() == ".npz" and path.is_file()):
        read = arrays.read(path) if isinstance(path, Path) else arrays.checked(path)
        places = {split: (f"x_{split}", f"y_{split}") for split in read}
        return _from_arrays(read, places, names, arrays.digest(read))
    if is_table(path):
        if names:
            raise InputError(f"data.classes is for IDX labels; {path} names its classes")
        return _from_files(path, list_table(path, table), skip_bad)
    if not path.is_dir():
        cause = (
            "is a file, and no table: name the folder that holds it"
            if path.exists()
            else "does not exist"
        )
        raise InputError(f"{path} {cause}")
    try:
        pairs = idx.find_pairs(path)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    if pairs:
        read = {split: idx.read_pair(*files) for split, files in pairs.items()}
        digest = data_hash(file for files in pairs.values() for file in files)
        return _from_arrays(read, pairs, names, digest)
    if names:
        raise InputError(
            f"data.classes is for IDX labels; the folders of {path} name their classes"
        )
    return _from_files(path, image_folder.list_classes(path), skip_bad)


def _from_arrays(
    read: arrays.Pairs, pairs: Mapping[str, tuple[Any, Any]], names: Sequence[str], digest: str
) -> Splits:
    """`pairs` name the images and the labels of each split, for messages."""
    first = "train" if "train" in read else next(iter(read))
    shape = read[first][0].shape[1:]
    values = np.arange(len(names)) if names else np.unique(read[first][1])
    parts = {}
    for split, (pixels, labels) in read.items():
        if pixels.shape[1:] != shape:
            raise InputError(
                f"{pairs[split][0]} has images of shape {pixels.shape[1:]}, "
                f"but those of {pairs[first][0]} are {shape}"
            )
        if len(unknown := np.flatnonzero(~np.isin(labels, values))):
            place = f"{pairs[split][1]}: image {unknown[0]}"
            cause = "data.classes does not name" if names else f"{pairs[first][1]} does not have"
            raise InputError(f"{place} has label {labels[unknown[0]]}, which {cause}")
        indices = np.searchsorted(values, labels).astype(np.int32)
        parts[split] = Labelled(pixels, np.arange(len(pixels)), indices)
    return Splits(parts, tuple(names or map(str, values)), shape[2], shape[:2], digest)


def _from_files(root: Path, listing: image_folder.Listing, skip_bad: bool) -> Splits:
    known = listing.get("train") or {name: [] for split in listing.values() for name in split}
    for split, classes in listing.items():
        for name in classes:
            if name not in known:
                raise InputError(
                    f"{root}: class {name!r} is in the {split} split, but not in the training "
                    f"split.{nearest(name, known)}"
                )
    listing, channels, digest, range_16_bit = image_folder.check_files(listing, skip_bad)
    order = {name: index for index, name in enumerate(sorted(known, key=_natural))}
    parts = {}
    for split, classes in listing.items():
        paths = np.array([path for paths in classes.values() for path in paths], object)
        labels = np.repeat([order[name] for name in classes], list(map(len, classes.values())))
        if len(paths):
            parts[split] = Labelled(paths, np.arange(len(paths)), labels.astype(np.int32))
    return Splits(parts, tuple(order), channels, None, digest, range_16_bit)


def _natural(name: str) -> tuple[list[int | str], str]:
    """Puts class 2 before class 10."""
    return [int(p) if i % 2 else p for i, p in enumerate(re.split(r"([0-9]+)", name))], name
