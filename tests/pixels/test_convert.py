import av
import numpy as np
import pytest

from framefeed.codecs.encodings import picture_of
from framefeed.pixels.convert import PixelFormat, convert
from framefeed.pixels.picture import UPRIGHT, Adjustment

WANTED = [
    PixelFormat(),
    PixelFormat(size=(20, 31)),
    PixelFormat(size=(64, 64), letterbox=True),
    PixelFormat("deep"),
    PixelFormat(adjustment=Adjustment(True, True, False, (1, 2, 30, 40))),
    PixelFormat(size=(20, 31), adjustment=Adjustment(crop=(1, 2, 30, 40))),
]


@pytest.mark.parametrize("wanted", WANTED)
@pytest.mark.parametrize("layout", ["rgb24", "bgr24"])
@pytest.mark.parametrize("padding", [0, 5])
def test_packed_colour_gives_the_pixels_of_ffmpegs_frame(wanted, layout, padding):
    rows = np.random.default_rng(0).integers(0, 256, (37, 53 * 3 + padding), np.uint8)[:, : 53 * 3]
    frame = av.VideoFrame.from_ndarray(rows.reshape(37, 53, 3).copy(), layout)
    picture = picture_of(layout, 53, 37, rows)
    np.testing.assert_array_equal(convert(picture, wanted, UPRIGHT), convert(frame, wanted, UPRIGHT))


def test_packed_colour_is_not_copied_at_full_size():
    rows = np.zeros((4, 18), np.uint8)
    assert np.shares_memory(convert(picture_of("bgr24", 6, 4, rows), PixelFormat(), UPRIGHT), rows)
