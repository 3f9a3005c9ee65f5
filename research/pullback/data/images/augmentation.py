"""Random changes to training images. Each follows from the image's index and the epoch's seed."""

import math
from typing import Annotated, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field, model_validator

from pullback.settings import Section

Box = tuple[int, int, int, int]
"""Left, top, right and bottom."""

_Share = Annotated[float, Field(gt=0, le=1)]
_ASPECTS = (3 / 4, 4 / 3)
_ATTEMPTS = 10


class Augmentation(Section):
    """The random changes to make to each training image. The defaults change nothing.

    Attributes:
        offset: Move each picture within its free room.
        flip: Mirror half of them.
        crop_padding: torchvision's `RandomCrop` with this much black padding.
        crop_scale: torchvision's `RandomResizedCrop`, with this least and greatest share of area.
    """

    offset: bool = False
    flip: bool = False
    crop_padding: int = Field(0, ge=0, le=4096)
    crop_scale: tuple[_Share, _Share] | None = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.crop_scale and self.crop_scale[0] > self.crop_scale[1]:
            raise ValueError("crop_scale is the least share of the area and then the greatest")
        return self


def uniform(indices: np.ndarray, seed: int, stream: int = 0) -> np.ndarray:
    """Four numbers in [0, 1) for each index, from it, the seed and `stream` alone: SplitMix64."""
    z = (indices.astype(np.uint64) + np.uint64(seed << 32)) * np.uint64(0x9E3779B97F4A7C15)
    z += np.uint64(stream)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (z ^ (z >> np.uint64(31))).view(np.uint16).reshape(-1, 4) / 2**16


def padded_crops(pixels_BHWC: np.ndarray, padding: int, draws_B2: np.ndarray) -> np.ndarray:
    """Each image moved by up to `padding` pixels down or up and across, over black."""
    padded = np.pad(pixels_BHWC, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
    top, left = (draws_B2 * (2 * padding + 1)).astype(int).T
    views = sliding_window_view(padded, pixels_BHWC.shape[1:], axis=(1, 2, 3))
    return views[np.arange(len(padded)), top, left, 0]


def random_box(size: tuple[int, int], scale: tuple[float, float], rng: np.random.Generator) -> Box:
    """A part of an image of this width and height, as Szegedy et al. (2015) choose it.

    Its share of the area is uniform in `scale`, and its aspect log-uniform from 3:4 to 4:3. If none
    fits in ten attempts, it is the largest central part with such an aspect.
    """
    width, height = size
    for _ in range(_ATTEMPTS):
        area, aspect = width * height * rng.uniform(*scale), np.exp(rng.uniform(*np.log(_ASPECTS)))
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            left, top = int(rng.integers(width - w + 1)), int(rng.integers(height - h + 1))
            return left, top, left + w, top + h
    w, h = min(width, round(height * _ASPECTS[1])), min(height, round(width / _ASPECTS[0]))
    left, top = (width - w) // 2, (height - h) // 2
    return left, top, left + w, top + h
