"""Working in another precision than the caller's JAX, without either seeing the other's arrays.

JAX remembers its conversion of a NumPy array by the array's identity, but not the precision that
it was made for. Under a bare `jax.enable_x64`, an array that the caller has traced would arrive
rounded to float32, and the caller's next trace would get ours in float64 and fail to compile.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax._src import dtypes

_CONVERT, _DTYPE = dtypes.canonicalize_value, dtypes.dtype
_LOCK = threading.Lock()
_open: set[object] = set()  # the blocks that any thread is in


class _Block(threading.local):
    views: dict[int, tuple[np.ndarray, np.ndarray]] | None = None
    watch: Callable[[Any], None] | None = None


_block = _Block()


@contextlib.contextmanager
def in_precision(x64: bool = True, watch: Callable[[Any], None] | None = None) -> Iterator[None]:
    """`jax.enable_x64(x64)`, in which JAX meets each NumPy array as one that it has never seen.

    `watch` is shown the numbers and arrays that JAX is given, before it rounds them.
    """
    outer, entry = (_block.views, _block.watch), object()
    _block.views, _block.watch = {}, watch
    with _LOCK:
        _open.add(entry)
        dtypes.canonicalize_value, dtypes.dtype = _converted, _dtype  # type: ignore[assignment]
    try:
        with jax.enable_x64(x64):
            yield
    finally:
        _block.views, _block.watch = outer
        with _LOCK:
            _open.remove(entry)
            if not _open:
                dtypes.canonicalize_value, dtypes.dtype = _CONVERT, _DTYPE


def _converted(value: Any) -> Any:
    if _block.watch:
        _block.watch(value)
    if _block.views is not None and type(value) is np.ndarray:
        value = _block.views.setdefault(id(value), (value, value.view()))[1]
    return _CONVERT(value)


def _dtype(value: Any, *args: Any, **kwargs: Any) -> Any:
    if _block.watch:
        _block.watch(value)
    return _DTYPE(value, *args, **kwargs)
