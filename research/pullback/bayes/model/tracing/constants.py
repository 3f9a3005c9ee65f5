"""The constants of one model traced in two precisions: where they differ, and their lost digits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from pullback.bayes.model.tracing.authors import Author, author_of
from pullback.errors import Unsupported

_NEAR = 1e-4  # of an array's largest element: what NumPy's float32 arithmetic may move it by
_ALIKE = 0.1  # of each element
_APART = 1e-3  # numbers this far apart that round to one have a large offset, such as a date's
_Key = tuple[tuple[int, ...], bytes]
_Use = tuple[Any, Sequence[Any]]  # a constant, and the nested equations that hold it


def _uses(closed: Any, around: Sequence[Any] = ()) -> Iterator[_Use]:
    jaxpr = getattr(closed, "jaxpr", closed)
    yield from ((constant, around) for constant in getattr(closed, "consts", ()))
    yield from ((var.val, around) for var in jaxpr.outvars if isinstance(var, Literal))
    for eqn in jaxpr.eqns:
        path = [*around, eqn]
        yield from ((var.val, path) for var in eqn.invars if isinstance(var, Literal))
        for inner in jaxprs_in_params(eqn.params):
            given = (p for p in eqn.params.values() if getattr(p, "jaxpr", None) is inner)
            yield from _uses(next(given, inner), path)


def numbers(closed: Any) -> Iterator[tuple[np.ndarray, Sequence[Any]]]:
    for constant, path in _uses(closed):
        dtype = getattr(constant, "dtype", np.dtype(float))
        if isinstance(dtype, np.dtype) and dtype.kind in "fiub":
            yield np.asarray(constant), path


def _key(array: np.ndarray) -> _Key:
    """What a 32-bit JAX makes of it."""
    with np.errstate(all="ignore"):
        short = array.astype(np.int32) if array.dtype.kind in "iu" else array
        return array.shape, short.astype(np.float32).tobytes()


def differ(own: Any, wide: Any, by_float32_data: bool) -> bool:
    """Whether the caller's `own` trace has a constant that is no rounding of one in the `wide`.

    Such a one follows a dtype, as `finfo(x.dtype).eps` does, or was decided by NumPy from float32
    data. With those data, real numbers may differ by what NumPy's arithmetic on them rounds away.
    """
    theirs = [array for array, _ in numbers(wide)]
    known = set(map(_key, theirs))
    for array, path in numbers(own):
        if _key(array) in known or not _is_the_models(array, path):
            continue
        alike = (each for each in theirs if each.shape == array.shape)
        if not (
            by_float32_data and array.dtype.kind == "f" and any(_near(array, a) for a in alike)
        ):
            return True
    return False


def _is_the_models(array: np.ndarray, path: Sequence[Any]) -> bool:
    author = Author.USER
    for eqn in path:
        author = author_of(eqn, author)
    if author is Author.ARRAYS:  # what `nan_to_num` puts for an infinity
        return array.dtype.kind == "f" and bool(np.any(abs(array) == np.finfo(np.float32).max))
    return author is Author.USER or (author is Author.RANK and array.dtype.kind == "f")


def _near(array: np.ndarray, other: np.ndarray) -> bool:
    size = np.abs(array[np.isfinite(array)]).max(initial=0.0)
    # Next to zero, a dtype's epsilon is small beside the array, but decides a logarithm.
    alike = np.allclose(array, other, _ALIKE, 0.0, equal_nan=True)
    return alike and np.allclose(array, other, 0.0, _NEAR * size, equal_nan=True)


class Ties:
    """Makes float32 data equal to the model's numbers that they equal in a float32 script.

    There `np.float32(0.7)` is `0.7`, so that `t - 0.7` is zero and `t >= 0.7` holds, also beside a
    parameter or inside a solver. `found` says whether the jaxpr has such data.
    """

    def __init__(self, closed: Any) -> None:
        reals = [array for array, _ in numbers(closed) if array.dtype.kind == "f"]
        scalars = np.unique([x for x in reals if not x.ndim and 1e-30 < abs(x) < 1e30])
        inexact = scalars[scalars != _in_float32(scalars)].astype(np.float64)
        # Only a number as float32 prints it: 1 - 1e-9 rounds to 1, but no 1 stands for it.
        self._numbers = inexact[inexact == inexact.astype(np.float32).astype(str).astype(float)]
        self._rounded = _in_float32(self._numbers)
        self.found = any(self(array) is not array for array in reals)

    def __call__(self, array: np.ndarray) -> np.ndarray:
        first = array.flat[:64]
        if not self._numbers.size or not np.array_equal(first, _in_float32(first), equal_nan=True):
            return array
        at = self._rounded.searchsorted(array).clip(max=len(self._rounded) - 1)
        tied = self._rounded[at] == array
        return np.where(tied, self._numbers[at], array) if tied.any() else array


def _in_float32(array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return array.astype(np.float32).astype(np.float64)


class Digits:
    """Gives a float32 constant the digits of the float64 number or array that was rounded to it.

    Where several nearly equal ones round to the same, it stays as the caller's script has it.
    """

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._sources: dict[_Key, list[np.ndarray]] = defaultdict(list)

    def watch(self, value: Any) -> None:
        """Note something that JAX was given."""
        is_array = isinstance(value, np.ndarray) and value.dtype == np.float64
        if (is_array or isinstance(value, float)) and id(value) not in self._seen:
            self._seen[id(value)] = value
            self._add(np.array(value))

    def learn(self, wide: Any) -> None:
        """Note the constants of the same function, traced in float64."""
        for array, _ in numbers(wide):
            if array.dtype == np.float64:
                self._add(array)

    def _add(self, array: np.ndarray) -> None:
        known = self._sources[_key(array)]
        if not any(np.array_equal(array, each, equal_nan=True) for each in known):
            known.append(array)

    def __call__(self, constant: Any) -> Any:
        array = np.asarray(constant)
        sources = self._sources.get(_key(array), ()) if array.dtype == np.float32 else ()
        known = np.array(sources)[:, np.isfinite(array)] if sources else np.zeros((1, 0))
        for first, *_, last in np.sort(known[:, np.ptp(known, axis=0) > _APART].T):
            raise Unsupported(
                "this model has to be traced in the float32 of your script, which cannot tell "
                f"{first} from {last}. Subtract an origin from such data in NumPy, or call "
                "numpyro.enable_x64() first."
            )
        if len(sources) != 1:
            return constant
        out_of_range = not array.ndim and not 0 < abs(array) < np.inf  # as float64's own tolerances
        return constant if out_of_range else sources[0]
