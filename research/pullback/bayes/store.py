"""A posterior on disk: posterior.json, and its arrays in the safetensors file that it names."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pullback.bayes.sampler_settings import SamplerSettings
from pullback.data.files import read_json, write_json
from pullback.errors import InputError

if TYPE_CHECKING:
    from pullback.bayes.posterior import Posterior

FORMAT = 1
MANIFEST = "posterior.json"

_FIELDS = ("gradients", "seconds", "interrupted", "seed", "notes", "levels")
_ARRAYS = re.compile(r"draws-[0-9a-f]{8}\.safetensors")


def save(
    posterior: Posterior,
    folder: str | os.PathLike[str],
    overwrite: bool,
    manifest: str = MANIFEST,
    extra: dict[str, Any] | None = None,
) -> None:
    """Write the arrays under a new name and then the manifest, so a failed save loses nothing."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    path = Path(folder).expanduser()
    if os.path.exists(path / manifest) and not overwrite:
        raise InputError(f"{path} already holds {manifest}. Pass overwrite=True to replace it.")
    arrays = {f"draws/{name}": array for name, array in posterior.draws.items()}
    arrays |= {f"stats/{name}": array for name, array in posterior.stats.items()}
    file = f"draws-{os.urandom(4).hex()}.safetensors"
    document = {
        "format": FORMAT,
        "arrays": file,
        "sites": list(posterior.draws),
        "settings": posterior.settings.model_dump(),
        **{name: getattr(posterior, name) for name in _FIELDS},
        **(extra or {}),
    }
    replaced = _arrays_of(path / manifest)
    try:
        path.mkdir(parents=True, exist_ok=True)
        save_file({name: np.ascontiguousarray(a) for name, a in arrays.items()}, path / file)
        write_json(path / manifest, document)
    except (OSError, SafetensorError) as error:
        if os.path.exists(path / file):
            os.remove(path / file)
        raise InputError(f"cannot save to {path}: {error}") from None
    if replaced:
        replaced.unlink(missing_ok=True)


def load(
    folder: str | os.PathLike[str], manifest: str = MANIFEST, newest_format: int = FORMAT
) -> tuple[Posterior, dict[str, Any]]:
    """The posterior that `save` wrote, and its whole manifest."""
    from safetensors.numpy import load_file

    from pullback.bayes.posterior import STATS, Posterior

    path = Path(folder).expanduser() / manifest
    document = read_json(path, newest_format)
    with reading(path):
        arrays = load_file(path.with_name(document["arrays"]))
        posterior = Posterior(
            draws={name: arrays[f"draws/{name}"] for name in document["sites"]},
            stats={name: arrays[f"stats/{name}"] for name in STATS},
            settings=SamplerSettings(**document["settings"]),
            **{name: document[name] for name in _FIELDS},
        )
    return posterior, document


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
