"""A run of NUTS on disk as it goes: what it was asked for, and each chain's draws in parts.

A part is written whole or not at all, and ends with the state from which its chain goes on. A
chain's first part also holds what warm-up found. So a kill loses the draws since the last part, or
the warm-up of a chain that had none, and the seed makes those again.
"""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpyro

import pullback
from pullback.atomic import locked
from pullback.bayes.model.density import Density
from pullback.bayes.posterior.draws import Fingerprint
from pullback.bayes.posterior.fingerprint import fingerprint, same_fingerprint
from pullback.bayes.sampler_settings import MAY_GROW, SamplerSettings
from pullback.data.tensor_file import write_tensors
from pullback.errors import InputError, cannot_write
from pullback.migrations.posteriors import SAMPLING

MANIFEST = "sampling.json"

Part = dict[str, Any]
"""Arrays by name, and under any other name what JSON can hold."""


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def parts(self, chain: int) -> Iterator[Part]:
        from safetensors import SafetensorError, safe_open

        for path in sorted(self.folder.glob(f"chain-{chain}-*.safetensors")):
            try:
                with safe_open(path, "numpy") as file:
                    arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                    part = arrays | json.loads(file.metadata()["values"])
            except (KeyError, OSError, SafetensorError, TypeError, ValueError) as error:
                raise InputError(
                    f"{path} is damaged: {error}. Delete it and the chain's later parts, and they "
                    "are drawn again."
                ) from None
            yield part

    def write(self, chain: int, first: int, part: Part) -> None:
        """The part that begins at a chain's transition number `first`."""
        arrays = {name: v for name, v in part.items() if isinstance(v, np.ndarray)}
        values = {name: v for name, v in part.items() if name not in arrays}
        path = self.folder / f"chain-{chain}-{first:015}.safetensors"
        try:
            write_tensors(path, arrays, {"values": json.dumps(values, default=np.ndarray.tolist)})
        except OSError as error:
            raise cannot_write(path, error) from None

    def clear(self) -> None:
        for path in self.folder.glob("chain-*-*.safetensors"):
            path.unlink()

    def mismatch(self, cause: str) -> InputError:
        return InputError(f"The checkpoint in {self.folder} {cause}. Choose another folder.")


@contextmanager
def opened(
    folder: str | os.PathLike[str] | None,
    density: Density,
    settings: SamplerSettings,
    seed: int,
    sites: Sequence[str],
    starts: Sequence[np.ndarray],
) -> Iterator[Checkpoint | None]:
    """The checkpoint of this very request, which is begun if `folder` has none."""
    if folder is None:
        yield None
        return
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise InputError(f"checkpoint is the path of a folder, not {folder!r:.60}.")
    checkpoint = Checkpoint(path := Path(folder).expanduser())
    asked = settings.model_dump(include=set(SamplerSettings.model_fields) - set(MAY_GROW))
    request = {
        "settings": asked | {"seed": int(seed), "sites": list(map(str, sites))},
        "model": fingerprint(density, {}) | _constants(density),
        "starts": [float(np.arcsinh(x) @ np.cos(np.arange(len(x)))) for x in starts],
    }
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from None
    with locked(path):
        if (path / MANIFEST).exists():
            _require_same(checkpoint, SAMPLING.read(path / MANIFEST), request)
        elif any(path.glob("chain-*-*.safetensors")):
            raise checkpoint.mismatch(f"has lost its {MANIFEST}")
        else:
            SAMPLING.write(path / MANIFEST, request)
        yield checkpoint


def _constants(density: Density) -> Fingerprint:
    """A checksum of the program's numbers, since a bound may not act at the points probed.

    Other versions rewrite a model in other ways, so it is compared only among the same.
    """
    versions = " ".join(each.__version__ for each in (pullback, jax, numpyro))
    numbers = np.arcsinh(np.nan_to_num(density.program.constants))
    return {f"constants {versions}": [max(1, len(numbers)), float(numbers.sum())]}


def _require_same(checkpoint: Checkpoint, stored: dict[str, Any], request: dict[str, Any]) -> None:
    if not request.keys() <= stored.keys():
        raise checkpoint.mismatch(f"has a damaged {MANIFEST}")
    if not same_fingerprint(stored["model"], request["model"]):
        raise checkpoint.mismatch("is of another model or other data")
    old, new = stored["settings"], request["settings"]
    if changes := [f"{k}={old.get(k)!r} and not {v!r}" for k, v in new.items() if old.get(k) != v]:
        raise checkpoint.mismatch(f"was made with {', '.join(changes)}")
    if not np.allclose(stored["starts"], request["starts"], 1e-6, 1e-6):
        raise checkpoint.mismatch("was made with another init")
