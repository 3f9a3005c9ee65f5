"""A posterior or a fit on disk: a JSON manifest, and arrays in the safetensors file it names."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from pullback.data.files import read_json, write_json
from pullback.data.tensor_file import write_tensors
from pullback.errors import InputError, cannot_write
from pullback.migrations.format import Document, Format

Groups = Mapping[str, dict[str, np.ndarray]]
"""Arrays by name, in groups such as `draws` and `stats`."""

MANIFEST = "posterior.json"

_MANIFESTS = {MANIFEST: "sample", "fit.json": "fit"}  # and the task whose run holds each
_ARRAYS = re.compile(r"draws-[0-9a-f]{8}\.safetensors")


def save(
    folder: str | os.PathLike[str],
    manifest: str,
    document: Document,
    groups: Groups,
    overwrite: bool,
) -> None:
    """Write the arrays under a new name and then the manifest, so a failed save loses nothing."""
    path = Path(folder).expanduser()
    held = [path / name for name in _MANIFESTS if os.path.exists(path / name)]
    _check_place(path, manifest, held, overwrite)
    arrays = {f"{group}/{name}": own[name] for group, own in groups.items() for name in own}
    file = f"draws-{os.urandom(4).hex()}.safetensors"
    replaced = [old for old in held if old.name != manifest] + [_arrays_of(old) for old in held]
    try:
        path.mkdir(parents=True, exist_ok=True)
        write_tensors(path / file, arrays)
        write_json(path / manifest, document | {"arrays": file})
    except OSError as error:
        if os.path.exists(path / file):
            os.remove(path / file)
        raise cannot_write(path, error) from None
    for old in filter(None, replaced):
        old.unlink(missing_ok=True)


def holds_all_draws(folder: Path) -> bool:
    """Whether `folder` holds a posterior or a fit that was not interrupted."""
    for name in _MANIFESTS:
        with suppress(InputError):
            return not read_json(folder / name).get("interrupted")
    return False


def _check_place(path: Path, manifest: str, held: list[Path], overwrite: bool) -> None:
    """`pullback.load` opens one thing in a folder, and it must be what was saved there last."""
    if os.path.exists(path / "sweep.json"):
        raise InputError(f"{path} holds a sweep. Save to another folder.")
    if os.path.exists(path / "run.json"):
        task = read_json(path / "run.json").get("task")
        if task != _MANIFESTS[manifest]:
            raise InputError(f"{path} holds a {task} run. Save to another folder.")
    if held and not overwrite:
        raise InputError(f"{path} already holds {held[0].name}. Pass overwrite=True to replace it.")


@contextmanager
def opened(
    folder: str | os.PathLike[str], manifest: str, kind: Format
) -> Iterator[tuple[Document, Groups]]:
    """What `save` wrote, in the newest format. What the block finds amiss is reported as damage."""
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    path = Path(folder).expanduser() / manifest
    document, groups = kind.read(path), defaultdict[str, dict[str, np.ndarray]](dict)
    try:
        for key, array in load_file(path.with_name(document["arrays"])).items():
            group, _, name = key.partition("/")
            groups[group][name] = array
        yield document, groups
    except InputError:
        raise
    except (KeyError, OSError, SafetensorError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} or its draws are damaged: {cause}") from None


def _arrays_of(manifest: Path) -> Path | None:
    try:
        name = str(read_json(manifest).get("arrays"))
    except InputError:
        return None
    return manifest.with_name(name) if _ARRAYS.fullmatch(name) else None
