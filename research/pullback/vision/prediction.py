"""The likeliest classes of images without labels."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from pullback.data.images.arrays import as_pixels
from pullback.data.images.framing import Framing
from pullback.data.images.image_folder import image_paths
from pullback.display.blocks import Block, Note, Table
from pullback.display.result import Result
from pullback.errors import InputError
from pullback.vision.classifier import Classifier

_DARK, _LIGHT = 0.35, 0.65  # mean brightness of pictures on black, and on white


@dataclass(frozen=True)
class Inputs:
    """Images without labels, framed as in training. With `pixels`, `files` only names them."""

    files: list[str]
    framing: Framing
    invert: bool
    pixels: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.files)

    def load(self, indices: np.ndarray, seed: int | None) -> dict[str, np.ndarray]:
        if self.pixels is not None:
            chosen = self.pixels[indices]
            return {"image": self.framing.arrays(255 - chosen if self.invert else chosen)}
        pixels = [self.framing.file(self.files[index], invert=self.invert) for index in indices]
        return {"image": np.stack(pixels)}


class Prediction(Result):
    """`probabilities` has a row per file and a column per class; the table shows the `top` few."""

    def __init__(
        self, inputs: Inputs, logits: np.ndarray, classifier: Classifier, top: int
    ) -> None:
        self.files, self.classes = inputs.files, classifier.classes
        self.probabilities = softmax(logits.astype(np.float64), axis=1)
        self._ranked = np.argsort(-self.probabilities, axis=1, kind="stable")[:, :top]
        self._notes = []
        if not inputs.invert and inputs.pixels is None and _looks_inverted(inputs, classifier):
            self._notes.append(
                f"{self.files[0]} is mostly light, and the training images were mostly dark. "
                "For ink on paper, pass --invert."
            )

    def to_frame(self) -> pd.DataFrame:
        files, top = self._ranked.shape
        return pd.DataFrame(
            {
                "file": np.repeat(np.array(self.files, object), top),
                "rank": np.tile(np.arange(1, top + 1), files),
                "class": [self.classes[index] for index in self._ranked.flat],
                "probability": np.take_along_axis(self.probabilities, self._ranked, 1).ravel(),
            }
        )

    def to_dict(self) -> dict[str, Any]:
        predictions = [
            {"file": file, "top": [{"class": self.classes[k], "probability": row[k]} for k in top]}
            for file, row, top in zip(self.files, self.probabilities, self._ranked, strict=True)
        ]
        return {"predictions": predictions, "warnings": self._notes}

    def blocks(self) -> list[Block]:
        frame = self.to_frame()
        frame["file"] = frame["file"].where(frame.pop("rank") == 1, "")
        return [Table(frame, formats={"probability": ".2%"}), *map(Note, self._notes)]


def open_inputs(inputs: Any, framing: Framing, invert: bool) -> Inputs:
    """Paths of files and folders, or an array of images."""
    if hasattr(inputs, "__array__") and np.asarray(inputs).dtype.kind not in "OU":
        pixels = as_pixels(inputs, "images")
        return Inputs([f"#{row}" for row in range(len(pixels))], framing, invert, pixels)
    return Inputs(_input_files(inputs), framing, invert)


def _input_files(inputs: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> list[str]:
    files = []
    for given in [inputs] if isinstance(inputs, str | os.PathLike) else inputs:
        if not isinstance(given, str | os.PathLike):
            raise InputError("predict takes paths, or one array of all the images")
        path = Path(given).expanduser()
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if not (found := image_paths(path) if path.is_dir() else [str(path)]):
            raise InputError(f"{path} holds no JPEG or PNG files")
        files += found
    if not files:
        raise InputError("there are no images to classify")
    return files


def _looks_inverted(inputs: Inputs, classifier: Classifier) -> bool:
    if classifier.framing.content is None or np.mean(classifier.mean) > _DARK:
        return False
    whole = Framing(side=16, channels=1, resize="stretch").file(inputs.files[0])
    return bool(whole.mean() / 255 > _LIGHT)
