"""A posterior on disk: posterior.json, and its arrays in the safetensors file that it names."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from pullback.bayes.posterior.causes import Clues
from pullback.bayes.posterior.labels import Labels
from pullback.bayes.posterior.nuts_run import STATS, NutsRun
from pullback.bayes.sampler_settings import SamplerSettings
from pullback.data.files import read_json, write_json
from pullback.data.tensor_file import write_tensors
from pullback.errors import InputError, cannot_write

Run = TypeVar("Run", bound=NutsRun)

FORMAT = 2
MANIFEST = "posterior.json"

_MANIFESTS = {MANIFEST: "sample", "fit.json": "fit"}  # and the task whose run holds each
_FIELDS = ("gradients", "seconds", "interrupted", "seed", "notes", "levels")
_ARRAYS = re.compile(r"draws-[0-9a-f]{8}\.safetensors")


def save(
    posterior: NutsRun,
    folder: str | os.PathLike[str],
    overwrite: bool,
    manifest: str = MANIFEST,
    extra: dict[str, Any] | None = None,
    latent: Mapping[str, np.ndarray] | None = None,
) -> None:
    """Write the arrays under a new name and then the manifest, so a failed save loses nothing.

    `latent` are the model's own draws, where those of the posterior are in other units.
    """
    path = Path(folder).expanduser()
    held = [path / name for name in _MANIFESTS if os.path.exists(path / name)]
    _check_place(path, manifest, held, overwrite)
    arrays = {f"draws/{name}": array for name, array in posterior.draws.items()}
    arrays |= {f"stats/{name}": array for name, array in posterior.stats.items()}
    arrays |= {f"latent/{name}": array for name, array in (latent or {}).items()}
    file = f"draws-{os.urandom(4).hex()}.safetensors"
    document = {
        "format": FORMAT,
        "arrays": file,
        "sites": list(posterior.draws),
        "settings": posterior.settings.model_dump(),
        **{name: getattr(posterior, name) for name in _FIELDS},
        "labels": dataclasses.asdict(posterior.labels),
        "clues": dataclasses.asdict(posterior.clues),
        "fingerprint": posterior.fingerprint,
        **(extra or {}),
    }
    replaced = [old for old in held if old.name != manifest] + [_arrays_of(old) for old in held]
    try:
        path.mkdir(parents=True, exist_ok=True)
        write_tensors(path / file, arrays)
        write_json(path / manifest, document)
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


def load(
    kind: type[Run],
    folder: str | os.PathLike[str],
    manifest: str = MANIFEST,
    newest_format: int = FORMAT,
) -> tuple[Run, dict[str, Any]]:
    """The posterior that `save` wrote, as a `kind`, and its manifest with the `latent` draws."""
    from safetensors.numpy import load_file

    path = Path(folder).expanduser() / manifest
    document = read_json(path, newest_format)
    with reading(path):
        arrays = load_file(path.with_name(document["arrays"]))
        posterior = kind(
            draws={name: arrays[f"draws/{name}"] for name in document["sites"]},
            stats={name: arrays[f"stats/{name}"] for name in STATS},
            settings=SamplerSettings(**{"reparameterize": False, **document["settings"]}),
            **{name: document[name] for name in _FIELDS},
            labels=Labels(**document.get("labels", {})),
            clues=Clues(**document.get("clues", {})),
            fingerprint=document.get("fingerprint"),
        )
    latent = {k.removeprefix("latent/"): v for k, v in arrays.items() if k.startswith("latent/")}
    return posterior, document | {"latent": latent}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report anything missing or malformed in a stored result as damage to it."""
    from safetensors import SafetensorError

    try:
        yield
    except (KeyError, OSError, SafetensorError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} or its draws are damaged: {cause}") from None


def _arrays_of(manifest: Path) -> Path | None:
    try:
        name = str(read_json(manifest).get("arrays"))
    except InputError:
        return None
    return manifest.with_name(name) if _ARRAYS.fullmatch(name) else None
