"""Configs: layers of values merged, validated once against their task, with paths made absolute."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import BaseModel, ValidationError

from pullback.runs.config_sources import (
    Layer,
    Overrides,
    Source,
    Typed,
    flattened,
    override_layer,
    read_layers,
)
from pullback.runs.task import RunConfig, task_named
from pullback.settings import MAY_BE_PATH, validated

Key = tuple[str, ...]


def load_config(source: Source, overrides: Overrides = None) -> Any:
    """The task's `Config` from a path, a built-in name, a run folder, a dict or a problem."""
    return build_config([*read_layers(source), override_layer(overrides)], source_name(source))


def source_name(source: Source) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "config"


def build_config(layers: Sequence[Layer], name: str) -> Any:
    """Merge and validate `layers`; `name` is for messages."""
    named = [layer.values["task"] for layer in layers if "task" in layer.values] or [None]
    task = task_named(named[-1].text if isinstance(named[-1], Typed) else named[-1], name)
    values: dict[str, Any] = {}
    folders: dict[Key, Path] = {}
    typed: dict[Key, str] = {}
    for layer in layers:
        for key in replaced_by(layer.values, task.alternatives) - flattened(layer.values).keys():
            _table_at(values, key.split(".")).pop(key.rpartition(".")[2], None)
        _merge(values, layer.values, (), layer.folder, folders, typed)
    _restore_text(task.config, values, typed)
    _anchor_paths(validated(task.config, values, name), values, (), folders)
    config = validated(task.config, values, name)
    config._problem = layers[0].problem
    return config


def _merge(
    into: dict[str, Any],
    values: Mapping[str, Any],
    prefix: Key,
    folder: Path,
    folders: dict[Key, Path],
    typed: dict[Key, str],
) -> None:
    for name, value in values.items():
        key = (*prefix, name)
        typed.pop(key, None)
        if isinstance(value, Typed):
            typed[key], value = value.text, value.value()
        if isinstance(value, Mapping):
            if not isinstance(into.get(name), dict):
                into[name] = {}
            _merge(into[name], value, key, folder, folders, typed)
        else:
            into[name] = value.tolist() if hasattr(value, "tolist") else value
            folders[key] = folder


def _table_at(values: Any, key: Sequence[str]) -> dict[str, Any]:
    """The table that holds `key`, or a throwaway one."""
    for parent in key[:-1]:
        values = values.get(parent) if isinstance(values, dict) else None
    return values if isinstance(values, dict) else {}


def replaced_by(values: Mapping[str, Any], alternatives: Sequence[Sequence[str]]) -> set[str]:
    """The dotted keys of `values`, and the alternatives of those that it does not switch off."""
    given = {k: v.value() if isinstance(v, Typed) else v for k, v in flattened(values).items()}
    chosen = (group for group in alternatives if any(given.get(k) is not None for k in group))
    return set(given).union(*chosen)


def _restore_text(schema: type[BaseModel], values: dict[str, Any], typed: dict[Key, str]) -> None:
    """Where the schema wants text, `prompt=1984` or `data.path=2024` is text after all."""
    try:
        schema.model_validate(values)
    except ValidationError as error:
        for problem in error.errors():
            key = tuple(map(str, problem["loc"]))
            wants_text = problem["type"] in ("string_type", "path_type", "literal_error")
            if key in typed and wants_text:
                _table_at(values, key)[key[-1]] = typed[key]
            elif key in typed and problem["type"] in ("tuple_type", "list_type"):
                _table_at(values, key)[key[-1]] = typed[key].strip("[]").split(",")


def _anchor_paths(
    section: BaseModel, values: dict[str, Any], prefix: Key, folders: dict[Key, Path]
) -> None:
    for attribute, field in type(section).model_fields.items():
        name, value = field.alias or attribute, getattr(section, attribute)
        folder = folders.get((*prefix, name))
        if isinstance(value, BaseModel) and isinstance(values.get(name), dict):
            _anchor_paths(value, values[name], (*prefix, name), folders)
        elif isinstance(value, dict):
            for key, path in value.items():
                if isinstance(path, Path) and (own := folders.get((*prefix, name, key))):
                    values[name][key] = os.path.normpath(own / path.expanduser())
        elif folder and value and (isinstance(value, Path) or MAY_BE_PATH in field.metadata):
            path = os.path.normpath(folder / os.path.expanduser(value))
            if isinstance(value, Path) or os.path.exists(path):
                values[name] = path


def config_values(config: RunConfig) -> dict[str, Any]:
    """Every key that has a value, defaults included, in the types of TOML and JSON."""
    return config.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"sweep"})


def config_text(config: RunConfig) -> str:
    """TOML that loads as the same config."""
    unset = list(_unset_keys(config, ""))
    return tomli_w.dumps(({"unset": unset} if unset else {}) | _without_none(config_values(config)))


def _without_none(values: dict[str, Any]) -> dict[str, Any]:
    return {
        k: _without_none(v) if isinstance(v, dict) else v
        for k, v in values.items()
        if v is not None
    }


def _unset_keys(section: BaseModel | dict[str, Any], prefix: str) -> Iterator[str]:
    """The keys that are None against their default, which TOML has no value to say."""
    fields = type(section).model_fields if isinstance(section, BaseModel) else {}
    for name, value in dict(section).items():
        field = fields.get(name)
        key = prefix + ((field and field.alias) or name)
        if value is None and (field is None or field.default is not None):
            yield key
        elif isinstance(value, BaseModel | dict) and key != "sweep":
            yield from _unset_keys(value, f"{key}.")
