"""A user's function from `FILE.py:FUNCTION`."""

import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from pullback.display.progress import notify
from pullback.errors import InputError, nearest


def load_function(source: Path, default: str = "model") -> tuple[Path, Callable[..., Any]]:
    stem, _, name = source.name.partition(":")
    file, name = source.with_name(stem or "."), name or default
    if file.suffix != ".py" or not file.is_file():
        raise InputError(
            f"a {default} is given as FILE.py:FUNCTION, and {file} is not a Python file"
        )
    notify(f"Executing {file}")
    spec = importlib.util.spec_from_file_location(f"pullback_model_{file.stem}", file)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    cloudpickle.register_pickle_by_value(module)  # another process cannot import it by that name
    sys.path.insert(0, str(file.parent))
    try:
        # Compiled here because cached bytecode misses an edit made within the same second.
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(file)
        ]
        place = f"{file}, line {lines[-1]}" if lines else str(file)
        raise InputError(f"{place}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(file.parent))
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        own = [k for k, f in functions.items() if getattr(f, "__module__", None) == spec.name]
        hint = nearest(name, own) or f" It defines: {', '.join(own) or 'none'}."
        raise InputError(f"{file} has no function {name!r}.{hint}")
    return file, functions[name]
