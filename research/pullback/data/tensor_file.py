"""Safetensors files, which may be larger than memory. The library wants every tensor at once."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from pullback.atomic import replacing
from pullback.errors import InputError

_DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "C64": np.dtype(np.complex64),
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"{k.upper()}{8 * size}": np.dtype(f"{k}{size}") for k in "iu" for size in (1, 2, 4, 8)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def in_order(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors in the file's order: the widest types first, which keeps each one aligned."""
    return dict(sorted(tensors.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])))


def write_tensors(
    path: Path, tensors: Mapping[str, Any], metadata: Mapping[str, str] | None = None
) -> None:
    """Write the file whole or not at all.

    Each tensor has a shape and a dtype, and becomes a NumPy array only when its turn comes.
    """
    header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    tensors, end = in_order(tensors), 0
    for name, tensor in tensors.items():
        if tensor.dtype not in _CODES:
            raise InputError(f"{name} is {tensor.dtype}, which safetensors cannot hold")
        start, end = end, end + math.prod(tensor.shape) * tensor.dtype.itemsize
        place = {"shape": tensor.shape, "data_offsets": (start, end)}
        header[name] = {"dtype": _CODES[tensor.dtype], **place}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            file.write(np.asarray(tensor).ravel().view(np.uint8).data)


def mapped(path: Path) -> dict[str, np.ndarray]:
    """Read-only memory maps, of a file that is known to be sound."""
    content = np.memmap(path, np.uint8, "r")
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    header, data = json.loads(content[8:start].tobytes()), content[start:]
    header.pop("__metadata__", None)
    return {
        name: data[slice(*own["data_offsets"])].view(_DTYPES[own["dtype"]]).reshape(own["shape"])
        for name, own in header.items()
    }
