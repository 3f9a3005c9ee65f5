import numpy as np
import pytest

from pullback import InputError
from pullback.data.images.arrays import as_pixels, checked

GREYS = np.array([[[0.0, 0.2], [0.6, 1.0]]])


@pytest.mark.parametrize("scale", [1, 1 + 1e-6, 255])
def test_floats_become_the_same_bytes_on_either_scale(scale):
    assert as_pixels(GREYS * scale, "x").ravel().tolist() == [0, 51, 153, 255]


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (1.3 * GREYS, [0], "reach 1.3, so they are valued neither"),
        (np.zeros((28, 28, 3)), range(28), r"write image\[None\]"),
        (GREYS[[0, 0]], np.array(["cat", np.nan], object), "image 1 has the label nan"),
    ],
)
def test_arrays_that_would_be_misread_are_refused(images, labels, message):
    with pytest.raises(InputError, match=message):
        checked((images, labels))
