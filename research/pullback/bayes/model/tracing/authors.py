"""Whose code an equation came from, which decides whether its precision has a meaning.

A comparison or a tolerance in the user's code is part of the model. One in a distribution or a
special function only keeps that function accurate, and is better in float64.
"""

import enum
import os
from pathlib import Path
from typing import Any

import numpyro

from pullback.ir.lowering.source import LOWERING
from pullback.jaxprs.source import JAX, traced_frames

_NUMERICS = (
    f"{Path(numpyro.__file__).parent}{os.sep}",
    f"{Path(__file__).parent}{os.sep}",
    os.path.join(JAX, "_src", "scipy", ""),
)
_RANK_TOLERANCES = tuple(os.path.join(JAX, "_src", "numpy", n) for n in ("linalg", "polynomial"))
_BETWEEN = ("contextlib.py", "functools.py", "precision.py")  # between two frames of JAX's
_PACKAGE = f"{Path(__file__).parents[3]}{os.sep}"


def is_library(file: str) -> bool:
    """Whether a file is JAX's, NumPyro's or Pullback's."""
    return file.startswith((JAX, _PACKAGE, *_NUMERICS))


class Author(enum.Enum):
    USER = enum.auto()  # the model's own code, or another library that it calls
    RANK = enum.auto()  # JAX's linear algebra on the user's behalf, where tolerances set a rank
    ARRAYS = enum.auto()  # the rest of `jax.numpy`, on the user's behalf
    NUMERICS = enum.auto()  # NumPyro, `jax.scipy` or this package


def author_of(eqn: Any, outer: Author) -> Author:
    """`outer` is the author of the equation that holds this one's jaxpr."""
    own = traced_frames(eqn.source_info.traceback)
    files = [frame.file_name for frame in own if not frame.file_name.startswith(LOWERING)]
    for file in files:
        if file.startswith(_NUMERICS):
            return Author.NUMERICS
        if not file.startswith(JAX) and os.path.basename(file) not in _BETWEEN:
            return Author.USER
    if outer is Author.NUMERICS:
        return outer
    return Author.RANK if any(f.startswith(_RANK_TOLERANCES) for f in files) else Author.ARRAYS
