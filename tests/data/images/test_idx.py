import gzip
import struct
import tracemalloc

import numpy as np
import pytest

from pullback import InputError
from pullback.data.images.augmentation import Augmentation
from pullback.data.images.dataset import Images, read_splits
from pullback.data.images.framing import Framing

PIXELS = np.random.default_rng(0).integers(1, 256, (6, 28, 28), np.uint8)
LABELS = np.array([3, 1, 3, 7, 1, 7], np.uint8)
IMAGES_NAME, LABELS_NAME = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def idx(values, shape=None):
    shape = shape or values.shape
    return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape) + values.tobytes()


def write(folder, images=None, labels=None, names=(IMAGES_NAME, LABELS_NAME)):
    for name, content, clean in zip(names, (images, labels), (PIXELS, LABELS), strict=True):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(idx(clean) if content is None else content)
    return folder


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "pattern",
    [
        "train-{}-idx{}-ubyte",
        "train-{}.idx{}-ubyte.gz",
        "emnist-digits-train-{}-idx{}-ubyte",
        "raw/TRAIN_{}_IDX{}_UBYTE",
        "train-{0}-idx{1}-ubyte/train-{0}.idx{1}-ubyte",
    ],
)
def test_any_spelling_plain_or_gzipped(tmp_path, pack, pattern):
    names = pattern.format("images", 3), pattern.format("labels", 1)
    (tmp_path / f"._{IMAGES_NAME}").write_text("resource fork")
    splits = read_splits(write(tmp_path, pack(idx(PIXELS)), pack(idx(LABELS)), names))
    np.testing.assert_array_equal(splits.parts["train"].store[..., 0], PIXELS)
    assert [splits.classes[k] for k in splits.parts["train"].labels] == list("313717")


@pytest.mark.parametrize(
    ("images", "labels", "cause"),
    [
        (b"\n<!DOCTYPE html><html>404", None, "HTML page"),
        (b"", None, "truncated"),
        (b"PK\x03\x04 an archive", None, "not an IDX file"),
        (idx(PIXELS)[:-1], None, "truncated: shape .* needs 4,704 bytes"),
        (idx(PIXELS) + b"x", None, "longer than"),
        (gzip.compress(idx(PIXELS))[:-99], None, "truncated or damaged gzip"),
        (gzip.compress(idx(PIXELS)[:-1]), None, "truncated: shape"),
        (idx(PIXELS, (6, 30_000, 30_000)), None, "truncated"),
        (gzip.compress(idx(PIXELS, (6, 30_000, 30_000))), None, "cannot hold"),
        (None, idx(LABELS[:5]), "6 images, but .* 5 labels"),
        (idx(LABELS), idx(PIXELS), "holds no images"),
        (b"\0\0\x0d" + idx(PIXELS)[3:], None, "type 0x0d"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_files_are_refused_before_allocating(tmp_path, images, labels, cause):
    write(tmp_path, images, labels)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=f"{IMAGES_NAME}.*{cause}"):
            read_splits(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_files_that_do_not_belong_together(tmp_path):
    write(write(tmp_path), labels=idx(LABELS + 1), names=("t10k-images", "t10k-labels"))
    with pytest.raises(InputError, match="image 0 has label 4"):
        read_splits(tmp_path)
    assert read_splits(tmp_path, names="abcdefghi").parts["test"].labels[0] == 4
    (tmp_path / "t10k-labels").unlink()
    with pytest.raises(InputError, match="t10k-images has no file of labels"):
        read_splits(tmp_path)


def test_offset_reaches_every_place_and_cuts_nothing(tmp_path):
    part, rows = read_splits(write(tmp_path)).parts["train"], np.arange(6)
    data = Images(part, Framing(side=32, channels=1, content=(28, 28)), Augmentation(offset=True))
    centred = data.load(rows, None)["image"][..., 0]
    np.testing.assert_array_equal(centred, np.pad(PIXELS, ((0, 0), (2, 2), (2, 2))))
    corners = set()
    for seed in range(50):
        moved = data.load(rows, seed)["image"]
        np.testing.assert_array_equal(data.load(rows[3:], seed)["image"], moved[3:])
        for image, original in zip(moved[..., 0], PIXELS, strict=True):
            top, left = np.argwhere(image)[0]
            np.testing.assert_array_equal(image[top : top + 28, left : left + 28], original)
            corners.add((top, left))
    assert len(corners) == 25


def test_other_input_sizes_scale_the_padded_image():
    pixels = np.full((1, 28, 28, 1), 200, np.uint8)
    large = Framing(side=64, channels=3, content=(28, 28)).arrays(pixels)[0]
    assert large.shape == (64, 64, 3)
    assert (large[5:-5, 5:-5] == 200).all() and not large[:3].any()
    np.testing.assert_array_equal(Framing(side=28, channels=1).arrays(pixels), pixels)


def test_the_bundled_sample_and_its_validation_split():
    whole = read_splits(None)
    assert np.bincount(whole.parts["test"].labels).tolist() == [100] * 10
    first, again, other = (whole.with_validation(0.1, seed).parts for seed in (0, 0, 1))
    assert np.bincount(first["validation"].labels).tolist() == [50] * 10
    assert sorted([*first["train"].rows, *first["validation"].rows]) == list(range(5000))
    assert (first["validation"].rows == again["validation"].rows).all()
    assert (first["validation"].rows != other["validation"].rows).any()
