"""Arrays and map-style datasets, in the one form that the trainer reads."""

import hashlib
import inspect
from collections.abc import Mapping
from typing import Any, Protocol

import jax
import numpy as np

from pullback.errors import InputError

_HASHED_EXAMPLES = 256


class Dataset(Protocol):
    """Examples, loaded a batch at a time. The trainer chooses the order."""

    def __len__(self) -> int: ...

    def load(self, indices: np.ndarray, seed: int | None) -> Any:
        """These examples as a pytree of arrays. `seed` is the epoch's, and None in evaluation.

        An example must depend only on its index and `seed`: exact resume relies on that. If it
        depends on the rest of its batch too, the data set has a true `loads_whole_batches`.
        """
        ...


def as_dataset(data: Any, name: str) -> Dataset:
    """A dict, tuple, table or array holds arrays. Whatever else has a length holds examples."""
    if isinstance(data, Mapping | tuple) or hasattr(data, "__array__"):
        return Arrays(data, name)
    if hasattr(data, "__len__"):
        loads = callable(getattr(data, "load", None))
        # A map-style dataset may have a `load` of its own, such as one that opens its file.
        if loads and "seed" in inspect.signature(data.load).parameters:
            return data
        if hasattr(data, "__getitem__"):
            return Examples(data, name)
        if loads:
            return data
    raise InputError(
        f"{name} must be arrays, or a dataset with __len__ and __getitem__, "
        f"not a {type(data).__name__}"
    )


class Arrays:
    """A pytree of arrays with a row for each example. A memory map stays on disk."""

    def __init__(self, tree: Any, name: str) -> None:
        if isinstance(tree, Mapping) or hasattr(tree, "columns"):
            tree = {key: tree[key] for key in getattr(tree, "columns", tree)}
        self.tree = _numeric(tree, name)
        sizes = {_at(name, path): x.shape[:1] for path, x in jax.tree.leaves_with_path(self.tree)}
        if len(set(sizes.values())) != 1 or () in sizes.values():
            found = ", ".join(f"{at} has {n[0] if n else 'none'}" for at, n in sizes.items())
            raise InputError(f"{name} needs arrays with one row for each example: {found}")
        check_integers(self.tree, name)
        _check_offsets(self.tree, name)

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.tree)[0])

    def load(self, indices: np.ndarray, seed: int | None) -> Any:
        return jax.tree.map(lambda x: x[indices], self.tree)


class Examples:
    """A map-style dataset, as PyTorch's: `data[i]` is a pytree of one example's arrays."""

    def __init__(self, data: Any, name: str) -> None:
        self.data, self._name = data, name

    def __len__(self) -> int:
        return len(self.data)

    def load(self, indices: np.ndarray, seed: int | None) -> Any:
        examples = [_numeric(self.data[i], f"{self._name}[{i}]") for i in indices.tolist()]
        try:
            return jax.tree.map(lambda *rows: np.stack(rows), *examples)
        except ValueError as error:
            raise InputError(
                f"the examples of {self._name} differ in form, so pad them to one shape: {error}"
            ) from None


def digest(splits: Mapping[str, Dataset]) -> str:
    """The SHA-256 of arrays. Of another dataset, which may augment at random, only the length."""
    total = hashlib.sha256()
    for name, data in splits.items():
        total.update(f"{name} {len(data)}".encode())
        for path, x in jax.tree.leaves_with_path(data.tree if isinstance(data, Arrays) else ()):
            total.update(f"{_at(name, path)} {x.dtype} {x.shape}".encode())
            for piece in np.array_split(x, 1 + (x.nbytes >> 26)):
                total.update(piece.tobytes())
    return total.hexdigest()


def examples_digest(splits: Mapping[str, Dataset], batch_size: int) -> str | None:
    """The SHA-256 of what `digest` leaves out: each list, and some examples of other datasets.

    A dataset that gives other values when it is asked again augments at random, and is skipped.
    """

    def hashed(data: Dataset, count: int, seed: int | None) -> bytes:
        own, indices = hashlib.sha256(), np.arange(count) * len(data) // count
        for part in np.split(indices, range(batch_size, count, batch_size)):
            for x in map(np.asarray, jax.tree.leaves(data.load(part, seed))):
                own.update(b"" if x.dtype.hasobject else x.tobytes())
        return own.digest()

    found = []
    for name, data in splits.items():
        if isinstance(data, Examples) and isinstance(data.data, list):
            found.append(hashed(data, len(data), None))
        elif not isinstance(data, Arrays):
            sample = data, min(len(data), _HASHED_EXAMPLES), 0 if name == "train" else None
            if (first := hashed(*sample)) == hashed(*sample):
                found.append(first)
    return hashlib.sha256(b"".join(found)).hexdigest() if found else None


def check_integers(tree: Any, name: str) -> None:
    """Refuse integers that would wrap round when JAX narrows them to 32 bits."""
    for path, x in jax.tree.leaves_with_path(tree):
        if not isinstance(x, np.ndarray) or x.dtype.kind not in "iu" or not x.size:
            continue
        narrow = np.iinfo(jax.dtypes.canonicalize_dtype(x.dtype))
        if narrow.dtype != x.dtype and (x.min() < narrow.min or x.max() > narrow.max):
            raise InputError(
                f"{_at(name, path)} holds integers from {x.min():,} to {x.max():,}, which do not "
                f"fit JAX's {narrow.dtype}. Rescale them, leave them out, or turn on x64 mode"
            )


def _check_offsets(tree: Any, name: str) -> None:
    """Refuse a column, such as of Unix times, whose whole range is a few steps of float32."""
    for path, x in jax.tree.leaves_with_path(tree):
        # A few rows may be close by chance.
        if x.dtype != np.float64 or jax.dtypes.canonicalize_dtype(x.dtype) == x.dtype or len(x) < 4:
            continue
        low, high = np.atleast_1d(np.fmin.reduce(x), np.fmax.reduce(x))
        with np.errstate(all="ignore"):
            spread = (high - low) / np.abs(high)
        # A constant with rounding errors, or a probability that saturates, has nothing to lose.
        lost = (spread > 1e-12) & (spread < 1e-5) & (np.abs(high) > 10)
        if lost.any():
            raise InputError(
                f"{_at(name, path)} has a column from {low[lost][0]} to {high[lost][0]}, whose "
                "values float32 cannot tell apart. Subtract an offset, leave it out, or turn on "
                "x64 mode"
            )


def _numeric(tree: Any, name: str) -> Any:
    def convert(path: Any, leaf: Any) -> np.ndarray:
        if isinstance(leaf, np.ma.MaskedArray) and np.ma.is_masked(leaf):
            raise InputError(f"{_at(name, path)} has masked entries. Fill them, and give the mask")
        try:
            array = np.asarray(leaf)
        except ValueError:
            raise InputError(f"{_at(name, path)} has rows of different shapes") from None
        if array.dtype.kind in "OSUMm":
            raise InputError(f"{_at(name, path)} must hold numbers, not {array.dtype}")
        return array

    return jax.tree.map_with_path(convert, tree, is_leaf=lambda node: isinstance(node, list))


def _at(name: str, path: Any) -> str:
    return name + jax.tree_util.keystr(path)
