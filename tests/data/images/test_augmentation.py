import numpy as np
import pytest
from PIL import Image

from pullback.data.images.augmentation import Augmentation, random_box
from pullback.data.images.dataset import Images, read_splits
from pullback.data.images.framing import Framing


def test_padded_crops_take_every_shift_and_only_in_training():
    pixels = np.full((500, 8, 8), 9, np.uint8)
    pixels[:, 4, 4] = 255
    part = read_splits((pixels, np.arange(500) % 2)).parts["train"]
    framing = Framing(side=8, channels=1, content=(8, 8))
    data, rows = Images(part, framing, Augmentation(crop_padding=2)), np.arange(500)
    moved = data.load(rows, 1)["image"][..., 0]
    shifts = np.argwhere(moved == 255)[:, 1:] - 4
    assert set(map(tuple, shifts)) == {(i, j) for i in range(-2, 3) for j in range(-2, 3)}
    np.testing.assert_array_equal((moved > 0).sum((1, 2)), (8 - abs(shifts)).prod(1))
    np.testing.assert_array_equal(data.load(rows[7:9], 1)["image"][..., 0], moved[7:9])
    np.testing.assert_array_equal(data.load(rows, None)["image"][..., 0], pixels)


def test_random_boxes_have_the_asked_areas_and_aspects():
    rng = np.random.default_rng(0)
    boxes = np.array([random_box((900, 900), (0.1, 0.5), rng) for _ in range(1000)])
    width, height = (boxes[:, 2:] - boxes[:, :2]).T
    assert boxes.min() >= 0 and boxes.max() <= 900
    quantiles = [0, 0.5, 1]
    assert np.quantile(width * height / 900**2, quantiles) == pytest.approx(
        [0.1, 0.3, 0.5], abs=0.02
    )
    assert np.quantile(width / height, quantiles) == pytest.approx([3 / 4, 1, 4 / 3], abs=0.03)
    assert random_box((100, 3), (0.9, 1), rng) == (48, 0, 52, 3)
    assert random_box((1, 1), (0.08, 0.1), rng) == (0, 0, 1, 1)


def test_a_resized_crop_is_cut_from_the_whole_file(tmp_path):
    (tmp_path / "a").mkdir()
    Image.fromarray(np.tile(np.arange(256, dtype=np.uint8), (64, 1))).save(tmp_path / "a" / "1.png")
    part, how = read_splits(tmp_path).parts["train"], Augmentation(crop_scale=(0.1, 0.1))
    data = Images(part, Framing(side=16, channels=1), how)
    crops = np.stack([data.load(np.zeros(1, int), seed)["image"] for seed in range(60)])
    assert crops.min() < 30 and crops.max() > 225  # beyond the central square
    assert np.ptp(crops.reshape(60, -1), axis=1).tolist() == pytest.approx([38] * 60, abs=8)
