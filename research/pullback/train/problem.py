"""What a model family hands to the trainer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import jax
import numpy as np

if TYPE_CHECKING:
    import pandas as pd

Params = dict[str, Any]
"""Tensors by name, as NumPy or JAX arrays. A kernel has its output axis last."""

Loss = Callable[[Params, Any, jax.Array | None], Mapping[str, jax.Array]]
"""`loss(params, batch, keys)` gives `{"loss": ..., other metrics}`, each with a value per example.

It sees one device's share of a batch. `keys` holds a random key per example, the same however the
batch is split, and is None in evaluation.
"""


class Dataset(Protocol):
    """A map-style dataset. The trainer chooses the order, pads and splits."""

    def __len__(self) -> int: ...

    def load(self, indices: np.ndarray, seed: int | None) -> Mapping[str, np.ndarray]:
        """Arrays with a row per index. `seed` is one number per epoch, and None in evaluation.

        A row must depend only on its index and `seed`: exact resume relies on that.
        """
        ...


class Folder(Protocol):
    """Where a run is recorded. On a process that does not write, nothing is recorded."""

    @property
    def path(self) -> Path: ...

    def log(self, row: dict[str, Any], /) -> None: ...

    def update(self, **entries: Any) -> None: ...

    def rewind(self, key: str, last: int, /) -> None: ...

    def metrics(self) -> "pd.DataFrame": ...


@dataclass(frozen=True)
class Problem:
    """A model, its loss and its data.

    Attributes:
        init: Makes the first parameters, which the trainer then owns. A resume does not call it.
        held_out: Sets to evaluate, by name. The plateau schedule watches "validation".
        frozen: Name patterns of tensors to leave as they are, beside those in `train.freeze`.
        muon_excluded: Name patterns of matrices that Muon leaves to AdamW, such as embeddings.
        prefetch: Batches to load ahead of the step in background threads.
        metadata: JSON values to store in each checkpoint.
        files: Small files to store in each checkpoint, by name.
        derived: Patterns of the run's files that were made from its weights, and that a new
            checkpoint therefore deletes.
        digest: A hash of the data, by which processes that train together see that they share it.
        unit: What the progress line calls the examples.
    """

    init: Callable[[], Params]
    loss: Loss
    data: Dataset
    held_out: Mapping[str, Dataset] = field(default_factory=dict)
    frozen: tuple[str, ...] = ()
    muon_excluded: tuple[str, ...] = ()
    prefetch: int = 0
    metadata: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, bytes] = field(default_factory=dict)
    derived: tuple[str, ...] = ()
    digest: str = ""
    unit: str = "examples"
