"""How pictures of any size become a network's square input."""

import math
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageOps

from pullback.data.images import image_file
from pullback.data.images.augmentation import random_box
from pullback.settings import Section

Resize = Literal["crop", "stretch", "pad"]
Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos"]
CENTRE = (0.5, 0.5)

_BORDER = 2  # around an IDX image, on each side: 28 becomes 32
_LONGEST_EXACT = 32  # sides. A longer strip is not resized whole, for the memory it would take.


class Framing(Section):
    """The framing that a network was trained with, which is stored with its weights.

    A `shift` is a pair of numbers in [0, 1), down and across: where in its free room a crop or a
    small picture is put.

    Attributes:
        crop: The part of the shorter side that `resize = "crop"` keeps.
        content: The height and width of the IDX images trained on, which files then imitate.
        range_16_bit: The values of a 16-bit grey file that become black and white, if not all.
        exact: The centre crop is torchvision's to the bit, for published weights. Otherwise a large
            JPEG is decoded at a lower resolution, and only the crop is resized.
    """

    side: int
    channels: int
    resize: Resize = "crop"
    crop: float = 1.0
    content: tuple[int, int] | None = None
    range_16_bit: tuple[int, int] | None = None
    interpolation: Interpolation = "bilinear"
    exact: bool = False

    def arrays(self, pixels_BHWC: np.ndarray, shifts_B2: np.ndarray | None = None) -> np.ndarray:
        """IDX images on a black square, whole, and then scaled to `side` if that differs.

        A network that was trained on files gets each image framed as a file.
        """
        if self.content is None:
            places = [CENTRE] * len(pixels_BHWC) if shifts_B2 is None else shifts_B2.tolist()
            images = (image_file.flattened(_image(one), self.channels) for one in pixels_BHWC)
            return np.stack(list(map(self._framed, images, places)))
        count, height, width, channels = pixels_BHWC.shape
        canvas = self._canvas(height, width)
        rows, columns = canvas - height, canvas - width
        padded = np.zeros((count, canvas + rows, canvas + columns, channels), np.uint8)
        padded[:, rows:canvas, columns:canvas] = pixels_BHWC
        room = np.array([rows, columns])
        starts = room - (room // 2 if shifts_B2 is None else (shifts_B2 * (room + 1)).astype(int))
        views = sliding_window_view(padded, (canvas, canvas, channels), axis=(1, 2, 3))
        placed = views[np.arange(count), starts[..., 0], starts[..., 1], 0]
        if (canvas, channels) == (self.side, self.channels):
            return placed
        return np.stack([self._stretched(_image(one)) for one in placed])

    def file(
        self, path: str, shift: tuple[float, float] = CENTRE, invert: bool = False
    ) -> np.ndarray:
        """An image file as (side, side, channels) bytes."""
        side = None if self.exact and shift == CENTRE else round(self.side / self.crop)
        image = image_file.read(path, self.channels, side, self.range_16_bit)
        return self._framed(ImageOps.invert(image) if invert else image, shift)

    def resized_crop(
        self, item: str | np.ndarray, scale: tuple[float, float], rng: np.random.Generator
    ) -> np.ndarray:
        """A `random_box` of a file or an array, stretched to fill the input."""
        if isinstance(item, str):
            side = round(self.side / math.sqrt(scale[0]))
            image = image_file.read(item, self.channels, side, self.range_16_bit)
        else:
            image = _image(self.arrays(item[None])[0] if self.content else item)
        return self._stretched(image.crop(random_box(image.size, scale, rng)))

    @property
    def _filter(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    def _framed(self, image: Image.Image, shift: tuple[float, float]) -> np.ndarray:
        if self.content and image.size != (self._canvas(*self.content),) * 2:
            return self.arrays(_pixels(self._within(image, *self.content))[None])[0]
        if self.content or self.resize == "stretch":
            return self._stretched(image)
        if self.resize == "pad":
            image = self._within(image, self.side, self.side)
            canvas = Image.new(image.mode, (self.side, self.side))
            canvas.paste(image, _corner(shift, self.side - image.width, self.side - image.height))
            return _pixels(canvas)
        # torchvision's Resize(side / crop) and CenterCrop(side), with their rounding.
        width, height = (int(self.side / self.crop) * n // min(image.size) for n in image.size)
        spare = width - self.side, height - self.side
        left, top = (round(n / 2) for n in spare) if shift == CENTRE else _corner(shift, *spare)
        if self.exact and shift == CENTRE and max(width, height) <= _LONGEST_EXACT * self.side:
            box = left, top, left + self.side, top + self.side
            return _pixels(image.resize((width, height), self._filter).crop(box))
        x0, x1 = (x * image.width / width for x in (left, left + self.side))
        y0, y1 = (y * image.height / height for y in (top, top + self.side))
        return _pixels(image.resize((self.side, self.side), self._filter, (x0, y0, x1, y1)))

    def _canvas(self, height: int, width: int) -> int:
        longer = max(height, width)
        return self.side if 0 <= self.side - longer <= 2 * _BORDER else longer + 2 * _BORDER

    def _stretched(self, image: Image.Image) -> np.ndarray:
        image = image_file.flattened(image, self.channels)
        return _pixels(image.resize((self.side, self.side), self._filter))

    def _within(self, image: Image.Image, height: int, width: int) -> Image.Image:
        """The image scaled to fit, with its proportions kept."""
        scale = min(height / image.height, width / image.width)
        size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
        return image.resize(size, self._filter)


def _corner(shift: tuple[float, float], spare_width: int, spare_height: int) -> tuple[int, int]:
    return int(shift[1] * (spare_width + 1)), int(shift[0] * (spare_height + 1))


def _image(pixels_HWC: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels_HWC[..., 0] if pixels_HWC.shape[2] == 1 else pixels_HWC)


def _pixels(image: Image.Image) -> np.ndarray:
    return np.asarray(image).reshape(image.height, image.width, -1)
