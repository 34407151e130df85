"""A JPEG or PNG whose data stops early is an error, in a recording and in a dataset's Parquet files."""

import io

import numpy as np
import pytest
from PIL import Image, ImageFile

import framefeed as ff
from framefeed.codecs.decoder import CodecError
from framefeed.codecs.images import read_image
from support.datasets import edit_column, make_dataset
from support.loading import read
from support.media import paint
from support.recordings import CAMERA, Message, image_file, short_image, tick_ns, write_recording

NOISY = paint(77) ^ np.random.default_rng(0).integers(0, 16, (64, 96, 3), np.uint8)
JPEGS = [
    {},
    {"quality": 100, "subsampling": 0},
    {"optimize": True},
    {"progressive": True},
    {"restart_marker_blocks": 2},
]


def saved(pixels, kind, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.fixture(params=[False, True], ids=["strict", "lenient"])
def any_pillow(request, monkeypatch):
    """Some libraries set this flag for the whole process when they are imported."""
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", request.param)


@pytest.mark.parametrize("options", JPEGS, ids=str)
def test_whole_jpegs_are_pillows(options):
    flat = [np.full((400, 640, 3), value, np.uint8) for value in (0, 91, 128)]
    for pixels in (NOISY, NOISY[:17, :1], NOISY[..., 0], flat[1][..., 0], *flat):
        data = saved(pixels, "JPEG", **options)
        expected = Image.open(io.BytesIO(data))
        for padded in (data, data + bytes(500), data[:-2] + bytes(100) + data[-2:], data + data[-300:]):
            still = read_image(padded)
            assert np.array_equal(still.pixels, expected) and not still.has_more


@pytest.mark.parametrize("options", JPEGS, ids=str)
def test_a_jpeg_is_refused_wherever_it_stops(any_pillow, options):
    data = saved(NOISY, "JPEG", **options)
    last = len(data) * 99 // 100  # A cut within the last blocks looks like coarser blocks.
    for size in [*range(3, last, len(data) // 60), last]:
        zeros = bytes(len(data) - size + 100)
        for end in (b"", data[-2:], zeros if "progressive" in options else zeros + data[-2:]):
            with pytest.raises(CodecError):
                read_image(data[:size] + end)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "BMP", "TIFF"])
def test_other_files_that_are_cut_short(any_pillow, kind):
    data = saved(NOISY, kind)
    assert np.array_equal(read_image(data).pixels, Image.open(io.BytesIO(data)))
    for size in range(0, len(data) - 40, len(data) // 30):
        with pytest.raises(CodecError):
            read_image(data[:size])


@pytest.mark.parametrize("pixels", [NOISY, np.full((64, 96), 91, np.uint8), np.zeros((64, 96), np.uint16)])
def test_a_well_formed_png_that_lacks_rows(pixels):
    data = image_file(pixels)
    assert np.array_equal(read_image(data).pixels, pixels)
    with pytest.raises(CodecError, match="stops before its last rows"):
        read_image(short_image(data))


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_in_a_recording(tmp_path, anywhere, kind):
    files = [whole := image_file(NOISY, kind), short_image(whole), whole]
    messages = [
        Message(CAMERA, "sensor_msgs/CompressedImage", "cdr", tick_ns(n), {"format": kind, "data": data})
        for n, data in enumerate(files)
    ]
    path = write_recording(tmp_path / "a.mcap", messages)
    assert len(list(ff.Episode(path).frames_at_indices(CAMERA, [0, 2]))) == 2
    with pytest.raises(ff.FramefeedError, match="frame 1 cannot be decoded"):
        list(ff.RecordingDataset(path, 30, array_type="numpy").to_dataloader(1))
    (fault,) = ff.check(path, decode=True).faults
    assert (fault.kind, fault.camera, fault.stops_training) == ("damaged", CAMERA, True)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_in_parquet(tmp_path, kind):
    root = make_dataset(tmp_path, lengths=(3, 3), videos=(), images=["cam"], image_format=kind)
    edit_column(
        root / "data/chunk-000/file-000.parquet",
        "cam",
        lambda rows: [*rows[:4], {"bytes": short_image(rows[4]["bytes"])}, rows[5]],
    )
    with pytest.raises(ff.FramefeedError, match="not a whole") as caught:
        list(read(root).to_dataloader(2))
    assert (caught.value.episode, caught.value.camera) == (1, "cam")
    assert ff.check(root, decode=True).safe_episodes == [0]
