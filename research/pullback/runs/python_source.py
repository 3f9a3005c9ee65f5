"""A user's function from `FILE.py:FUNCTION`."""

import functools
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from pullback.display.progress import notify
from pullback.errors import InputError, nearest

_neighbours: set[str] = set()  # the modules that the last file imported from its own folder


def load_function(source: Path, default: str = "model") -> tuple[Path, Callable[..., Any]]:
    stem, _, name = source.name.partition(":")
    file, name = source.with_name(stem or "."), name or default
    if file.suffix != ".py" or not file.is_file():
        raise InputError(
            f"a {default} is given as FILE.py:FUNCTION, and {file} is not a Python file"
        )
    notify(f"Executing {file}")
    spec = importlib.util.spec_from_file_location(_module_name(file), file)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    cloudpickle.register_pickle_by_value(module)  # another process cannot import it by that name
    # They may have been edited since, and another folder's may have the same names.
    while _neighbours:
        sys.modules.pop(_neighbours.pop(), None)
    earlier = set(sys.modules)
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
        _neighbours.update(_imported_from(file.parent, sys.modules.keys() - earlier))
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        own = [k for k, f in functions.items() if getattr(f, "__module__", None) == spec.name]
        hint = nearest(name, own) or f" It defines: {', '.join(own) or 'none'}."
        raise InputError(f"{file} has no function {name!r}.{hint}")
    return file, functions[name]


def load_call(
    source: Path, variables: str | None, otherwise: str = ""
) -> tuple[Callable[..., Any], list[Any]]:
    """A function, and the `variables` of its file as its arguments.

    Without those, each parameter takes its default or else the variable of its own name.
    `otherwise` is further advice for a parameter that has neither.
    """
    file, function = load_function(source, "function" if variables else "model")
    known = vars(sys.modules[_module_name(file)])
    if variables:
        names = [name.strip() for name in variables.split(",")]
        for name in (name for name in names if name not in known):
            raise InputError(f"{file} has no variable {name!r}.{nearest(name, known)}")
        return function, [known[name] for name in names]
    every = inspect.signature(function).parameters.values()
    positional = [each for each in every if each.kind < each.VAR_POSITIONAL]
    keywords = [each for each in every if each.kind == each.KEYWORD_ONLY]
    for each in (p for p in positional + keywords if p.default is p.empty and p.name not in known):
        raise InputError(
            f"{source.name} needs {each.name!r}. {otherwise}For a JAX function, define it in "
            f"{file.name}, or name the variables to pass with --args."
        )
    if given := {p.name: known[p.name] for p in keywords if p.default is p.empty}:
        function = functools.wraps(function)(functools.partial(function, **given))
    return function, [known[p.name] if p.default is p.empty else p.default for p in positional]


def _imported_from(folder: Path, new: set[str]) -> set[str]:
    """Those of the `new` modules that lie in `folder`, or in a new package that does."""
    own = set()
    for name in (name for name in new if "." not in name):
        module = sys.modules[name]
        places = getattr(module, "__path__", None) or [getattr(module, "__file__", None)]
        if any(place and Path(place).parent == folder.absolute() for place in places):
            own.add(name)
    return {name for name in new if name.partition(".")[0] in own}


def _module_name(file: Path) -> str:
    return f"pullback_model_{file.stem}"
