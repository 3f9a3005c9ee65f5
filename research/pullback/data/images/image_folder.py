"""A folder per class of image files: finding them, and checking each before any is needed."""

import hashlib
import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from pullback.data.images import bit_depth, image_file
from pullback.data.images.splits import plain_splits, worded_splits
from pullback.display.progress import notify, progress
from pullback.errors import InputError

_LITTER = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")
_CHECKED_AT_ONCE = 256
_MOST_LISTED = 50

Listing = dict[str, dict[str, list[str]]]
"""Paths by split and class, in a fixed order."""


class Checked(NamedTuple):
    listing: Listing
    channels: int
    digest: str
    range_16_bit: bit_depth.Range | None


def list_classes(root: Path) -> Listing:
    """The files of `root/CLASS/`, which are all "train", or of `root/SPLIT/CLASS/`."""
    folders = _subfolders(root)
    splits = _split_folders(folders)
    if len(folders) == 1 and not splits and _split_folders(_subfolders(folders[0])):
        return list_classes(folders[0])  # an archive unpacked into a folder of its own
    if not splits:
        return {"train": _classes(root)}
    if not any(map(_subfolders, splits)):
        raise InputError(
            f"{root}: {', '.join(folder.name for folder in splits)} look like splits, but hold no "
            f"class folders. Put the images in {next(iter(splits)).name}/CLASS/, or rename the "
            "folders if they are the classes."
        )
    listing: Listing = {}
    for folder, split in splits.items():
        if split in listing:
            raise InputError(f"{root} has two folders for the {split} split")
        if split == "test" and not _subfolders(_inside(folder)):
            notify(f"Ignoring {folder}: it has no class folders.")
            continue
        listing[split] = _classes(_inside(folder))
        if not plain_splits([folder.name]):
            notify(f"Taking {folder} as the {split} split.")
    if others := [folder.name for folder in folders if folder not in splits]:
        notify(f"Ignoring folders beside the splits of {root}: {', '.join(others)}.")
    return listing


def _split_folders(folders: Sequence[Path]) -> dict[Path, str]:
    by_name = {folder.name: folder for folder in folders}
    plain = {by_name[name]: split for name, split in plain_splits(list(by_name)).items()}
    worded = {by_name[name]: split for name, split in worded_splits(list(by_name)).items()}
    # A class may be called "train" too, but it holds images and no classes of its own.
    nested = {split for folder, split in plain.items() if _subfolders(folder)}
    if "train" in nested:
        return plain
    if len(folders) == 1 and not _subfolders(folders[0]):
        return {}
    return worded or (plain if nested else {})


def _inside(folder: Path) -> Path:
    """train/train/ for train/, where unpacking has doubled it."""
    inner = _subfolders(folder)
    return inner[0] if [path.name for path in inner] == [folder.name] else folder


def image_paths(folder: Path) -> list[str]:
    """The image files at any depth under `folder`, in a fixed order."""
    return [path for path in _files(folder) if path.lower().endswith(image_file.EXTENSIONS)]


def check_files(listing: Listing, skip_bad: bool) -> Checked:
    """Decode every file once, and hash the good ones with their split and class.

    Raises:
        InputError: Listing the files that cannot be decoded, unless `skip_bad`.
    """
    depths: dict[str, bit_depth.Depth] = {}
    digest, channels, problems, done = hashlib.sha256(), 1, [], 0
    good: Listing = {split: {name: [] for name in classes} for split, classes in listing.items()}
    total = sum(len(paths) for classes in listing.values() for paths in classes.values())
    with ThreadPoolExecutor(os.cpu_count()) as pool, progress("checking images", total) as bar:
        for split, name, paths in _pieces(listing):
            for path, found in zip(paths, pool.map(_inspect, paths), strict=True):
                if isinstance(found, str):
                    problems.append(found)
                    continue
                good[split][name].append(path)
                channels = max(channels, found[0])
                digest.update(os.fsencode(f"{split}/{name}/") + found[2])
                if found[1]:
                    depths[path] = found[1]
            bar.update(done := done + len(paths))
    if problems:
        report = f"{len(problems):,} of {total:,} image files cannot be read:{_listed(problems)}"
        if not skip_bad:
            raise InputError(f"{report}\nRemove them, or set data.skip_bad=true to leave them out.")
        notify(f"{report}\nLeaving them out.")
    for split, classes in good.items():
        for name, paths in classes.items():
            if not paths and split == "train":
                raise InputError(f"class {name!r} has no image that can be read")
    return Checked(good, channels, digest.hexdigest(), bit_depth.used_range(depths))


def _inspect(path: str) -> tuple[int, bit_depth.Depth | None, bytes] | str:
    try:
        channels, depth = image_file.check(path)
    except InputError as error:
        return str(error)
    with open(path, "rb") as file:
        return channels, depth, hashlib.file_digest(file, "sha256").digest()


def _pieces(listing: Mapping[str, Mapping[str, list[str]]]) -> Iterator[tuple[str, str, list[str]]]:
    """Short runs of paths, so that the pool's queue does not grow with the folder."""
    for split, classes in listing.items():
        for name, paths in classes.items():
            for start in range(0, len(paths), _CHECKED_AT_ONCE):
                yield split, name, paths[start : start + _CHECKED_AT_ONCE]


def _listed(lines: Sequence[str]) -> str:
    more = [f"and {len(lines) - _MOST_LISTED:,} more"] if len(lines) > _MOST_LISTED else []
    return "".join(f"\n  {line}" for line in (*lines[:_MOST_LISTED], *more))


def _classes(folder: Path) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = {}
    others = [entry.path for entry in _entries(folder) if not entry.is_dir()]
    for subfolder in _subfolders(folder):
        # macOS spells accents apart from their letters, and other systems do not.
        paths = classes.setdefault(unicodedata.normalize("NFC", subfolder.name), [])
        for path in _files(subfolder):
            (paths if path.lower().endswith(image_file.EXTENSIONS) else others).append(path)
    if not any(classes.values()):
        raise InputError(
            f"{folder} holds neither IDX files, such as train-images-idx3-ubyte, "
            "nor a folder per class of JPEG or PNG files"
        )
    _report_nesting(folder)
    if others:
        notify(f"Ignoring {len(others):,} file(s) that are no image of a class, as {others[0]}.")
    return classes


def _report_nesting(folder: Path) -> None:
    """Classes whose own folders repeat, as in a/cat, a/dog, b/cat, b/dog, may be splits."""
    seen: dict[str, Path] = {}
    for subfolder in _subfolders(folder):
        inner = _subfolders(subfolder)
        for path in inner if inner[1:] else ():
            if (first := seen.setdefault(path.name, path)) != path:
                notify(
                    f"Taking the folders of {folder} as the classes, although {first} and {path} "
                    "have one name. For splits, lay them out as train/CLASS/ and test/CLASS/."
                )
                return


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            shown = [e for e in entries if e.name[0] != "." and e.name.lower() not in _LITTER]
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None
    return sorted(shown, key=lambda entry: entry.name)


def _subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in _entries(folder) if entry.is_dir()]


def _files(folder: str | Path, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Links to folders are followed, except those that lead back up."""
    above = (*above, os.path.realpath(folder))
    for entry in _entries(folder):
        if not entry.is_dir():
            yield entry.path
        elif not any(Path(p).is_relative_to(os.path.realpath(entry.path)) for p in above):
            yield from _files(entry.path, above)
