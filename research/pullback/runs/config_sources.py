"""Where a config's values come from: files, built-in names, run folders and overrides."""

import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from pullback.data.decoding import read_text
from pullback.display.progress import notify
from pullback.errors import InputError, nearest
from pullback.runs.folder import MANIFEST, RunFolder

if TYPE_CHECKING:
    from pullback.train.problem import Problem

MOST_BYTES = 1 << 20

Source: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any] | Problem | Callable[..., Problem]"
Overrides = Mapping[str, Any] | Iterable[str] | None


@dataclass(frozen=True)
class Layer:
    """Values that override earlier layers, and the folder that their paths are relative to."""

    values: Mapping[str, Any]
    folder: Path
    problem: Any = None


@dataclass(frozen=True)
class Typed:
    """A value from the command line, where 1234 may be a number or a prompt."""

    text: str

    def value(self) -> Any:
        if self.text.lower() in ("true", "false", "none", "null"):
            return {"true": True, "false": False}.get(self.text.lower())
        try:
            parsed = tomllib.loads(f"value = {self.text}")
        except tomllib.TOMLDecodeError:
            return self.text
        return parsed["value"] if len(parsed) == 1 else self.text


def builtin_configs() -> dict[str, Path]:
    """The shipped configs by name: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    folder = (
        package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"
    )
    return {path.stem: path for path in sorted(folder.rglob("*.toml"))}


def is_model_file(source: str | os.PathLike[str]) -> bool:
    """Whether `source` reads FILE.py or FILE.py:FUNCTION."""
    return bool(re.search(r"\.py(:\w*)?$", os.fspath(source)))


def locate(source: str | os.PathLike[str], relative_to: Path = Path()) -> Path:
    """The file that a path, a run folder or a built-in name stands for.

    A file comes before a built-in name, and a built-in name before a folder: `--out lenet5`
    must not change what `pullback run lenet5` means.
    """
    path = relative_to / Path(source).expanduser()
    builtins = builtin_configs()
    if is_model_file(source):
        raise InputError(f"{source} is no config. To sample it: radon_sample model.source={source}")
    if os.path.exists(path) and not path.is_dir():
        return path
    if isinstance(source, str) and source in builtins:
        return builtins[source]
    if os.path.isdir(path):
        return RunFolder.open(path) / "config.toml"
    hint = nearest(path.stem, builtins) or f" The built-in configs are {', '.join(builtins)}."
    raise InputError(f"no config file or built-in config {os.fspath(source)!r}.{hint}")


def source_stem(source: Source, default: str) -> str:
    """What to call a run or a sweep of `source`."""
    return locate(source).stem if isinstance(source, str | os.PathLike) else default


def run_folder_of(source: Source) -> RunFolder | None:
    """The run that `source` names, if it names one."""
    file = locate(source) if isinstance(source, str | os.PathLike) else None
    if file and file.name == "config.toml" and (file.parent / MANIFEST).exists():
        return RunFolder.open(file.parent)
    return None


def read_layers(source: Source, folder: Path = Path(), seen: tuple[Path, ...] = ()) -> list[Layer]:
    """The layers of `source`: first those of the config that it `extends`, then its own."""
    if isinstance(source, Mapping):
        values, name = dict(source), "config"
    elif not isinstance(source, str | os.PathLike):
        return [Layer({"task": "train"}, folder.absolute(), source)]
    else:
        path = locate(source, folder).absolute()
        if path.resolve() in seen:
            raise InputError(f"{path} extends itself")
        values, name, folder, seen = (
            _read_toml(path),
            str(path),
            path.parent,
            (*seen, path.resolve()),
        )
    parent = values.pop("extends", None)
    if parent is not None and not isinstance(parent, str):
        raise InputError(f"{name}: extends should be a config's name or path, not {parent!r}")
    inherited = read_layers(parent, folder, seen) if parent is not None else []
    unset = values.pop("unset", [])
    if not isinstance(unset, list) or not all(isinstance(key, str) for key in unset):
        raise InputError(f"{name}: unset should be a list of keys, not {unset!r}")
    return [*inherited, Layer(nested(values | dict.fromkeys(unset)), folder.absolute())]


def _read_toml(path: Path) -> dict[str, Any]:
    text, notes = read_text(path, MOST_BYTES)
    for note in notes:
        notify(note)
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}{_culprit(text, error)}") from None


def _culprit(text: str, error: Exception) -> str:
    """The line that `error` is about, with any invisible character spelled out."""
    if not (place := re.search(r"at line (\d+)", str(error))):
        return ""
    line = text.split("\n")[int(place[1]) - 1].strip(" \t")[:200]
    shown = "".join(c if c.isprintable() else f"<U+{ord(c):04X}>" for c in line)
    if "\\" in line:
        return f"\n  {shown}\n  Put a path with backslashes in single quotes."
    if re.fullmatch(r"[\w.]+ *= *([A-Za-z/~.“”‘’].*)", line):
        return f"\n  {shown}\n  Text goes in straight quotes; true and false are in lower case."
    return f"\n  {shown}"


def override_layer(overrides: Overrides) -> Layer:
    """A layer from {"train.steps": 5} or from ["train.steps=5"]."""
    if isinstance(overrides, Mapping):
        return Layer(nested(overrides), Path.cwd())
    values = {}
    for text in [overrides] if isinstance(overrides, str) else overrides or ():
        key, equals, value = text.partition("=")
        if not equals or not key.strip():
            raise InputError(f"an override is key=value, such as seed=1, not {text!r}")
        values[key.strip()] = Typed(value)
    return Layer(nested(values), Path.cwd())


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn the dotted keys at the top of `values` into tables."""
    tables: dict[str, Any] = {}
    for key, value in values.items():
        *parents, last = _path_of(str(key), value)
        table = tables
        for parent in parents:
            inner = table.get(parent, {})
            if not isinstance(inner, Mapping):
                raise InputError(f"{key} cannot be set, because {parent} is set to a single value")
            table[parent] = dict(inner)
            table = table[parent]
        both_tables = isinstance(value, Mapping) and isinstance(table.get(last), Mapping)
        table[last] = {**table[last], **value} if both_tables else value
    return tables


def _path_of(key: str, value: Any) -> list[str]:
    """The parts of a dotted key. A swept key stays whole, as does a case that is given a table."""
    if key.startswith("sweep.cases."):
        given = value.value() if isinstance(value, Typed) else value
        return key.split(".", 2 if isinstance(given, Mapping) else 3)
    return key.split(".", 2 if key.startswith("sweep.") else -1)


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn tables into dotted keys."""
    flat = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat.update(flattened(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat
