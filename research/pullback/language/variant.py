"""A user's own copy of the transformer's `model.py`, which `model.source` names."""

import functools
import sys
from pathlib import Path
from types import ModuleType

from pullback.display.progress import notify
from pullback.errors import InputError
from pullback.models.transformer.shape import Shape
from pullback.train.model import users_code

VARIANT_FILE = "model.py"
"""Its name in a checkpoint."""


def read_source(path: Path) -> bytes:
    if path.suffix != ".py" or not path.is_file():
        raise InputError(f"model.source: {path} is not a Python file")
    return path.read_bytes()


@functools.cache
def variant_shape(source: bytes, path: Path) -> type[Shape]:
    """Execute the file, and give its class of settings, through which every path finds its code."""
    notify(f"Executing {path}")
    module = ModuleType(f"pullback_variant_{path.stem}")
    sys.modules[module.__name__] = module  # where pydantic looks annotations up
    with users_code("model.source"):
        exec(compile(source, path, "exec"), vars(module))
    for name in ("logits", "token_losses"):
        if not callable(getattr(module, name, None)):
            raise InputError(f"{path} has no function {name}: start from a copy of model.py")
    own = getattr(module, "Shape", Shape)
    if not (isinstance(own, type) and issubclass(own, Shape)):
        raise InputError(f"{path}: Shape must be a subclass of Pullback's Shape")
    return type("Shape", (own,), {"variant": module, "variant_source": source})
