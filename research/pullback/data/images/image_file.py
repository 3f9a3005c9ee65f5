"""One image file to pixels. Training and prediction both come through here."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from pullback.data.images import bit_depth
from pullback.errors import InputError

EXTENSIONS = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp")
MOST_PIXELS = 150_000_000

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF")  # by content: downloads are often misnamed
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B")
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def check(path: str) -> tuple[int, bit_depth.Depth | None]:
    """Decode the file to its end, or raise `InputError`.

    Returns:
        Its channels, 1 or 3, and its range of values if they have 16 bits.
    """
    with _decoded(path, 1) as (image, deep):
        channels = 1 if image.mode in _GREY_MODES else 3
        if not deep:
            return channels, None
        if image.mode.startswith("I"):
            return channels, bit_depth.measured(np.asarray(image), exact=True)
        high_bytes = np.asarray(image.convert("RGB"), np.uint16)
        return channels, bit_depth.measured(high_bytes << 8, exact=False)


def read(
    path: str, channels: int, side: int | None, used: bit_depth.Range | None = None
) -> Image.Image:
    """The picture as a viewer shows it. A JPEG much larger than `side` is decoded at less."""
    with _decoded(path, side and 2 * side) as (image, _):
        return _upright(image, flattened(image, channels, used))


def flattened(
    image: Image.Image, channels: int, used: bit_depth.Range | None = None
) -> Image.Image:
    """8-bit grey or RGB, with anything transparent on white."""
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16 bits instead of scaling
        values = np.asarray(image)
        pixels = bit_depth.to_bytes(values, used)
        pixels[values == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(pixels)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("L" if channels == 1 else "RGB")


def _upright(opened: Image.Image, image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also rewrites the other tags, and fails on any malformed one."""
    try:
        turn = _UPRIGHT.get(opened.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):  # viewers ignore such tags too
        turn = None
    return image if turn is None else image.transpose(turn)


@contextmanager
def _decoded(path: str, least_side: int | None) -> Iterator[tuple[Image.Image, bool]]:
    """The image, and whether the file has 16 bits to a channel."""
    too_large = InputError(f"{path} is over the limit of {MOST_PIXELS:,} pixels")
    try:
        if not os.path.getsize(path):
            raise InputError(f"{path} is empty")
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise too_large
            if least_side:
                image.draft(None, (least_side, least_side))
            deep = image.format == "PNG" and any(";16" in str(tile[3]) for tile in image.tile)
            image.load()
            yield image, deep
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise InputError(f"{path} is not a JPEG or PNG image") from None
    except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path} cannot be read: {error.strerror}") from None
        raise InputError(f"{path} is truncated or damaged: {error}") from None
