"""Image files give Pillow's pixels. One whose data stops early is an error, wherever it is stored."""

import io
import itertools
import re
import struct
import zlib

import av
import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

import framefeed as ff
from framefeed.codecs import jpeg
from framefeed.codecs.decoder import CodecError
from framefeed.codecs.images import is_plain, read_image
from support.datasets import edit_column, make_dataset
from support.image_modes import IMAGE_MODES, write_images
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


def without_segments(data, kind):
    while (at := data.find(kind)) >= 0:
        data = data[:at] + data[at + 2 + int.from_bytes(data[at + 2 : at + 4]) :]
    return data


def by_ffmpeg(layout):
    encoder = av.CodecContext.create("mjpeg", "w")
    encoder.height, encoder.width, encoder.pix_fmt, encoder.time_base = 64, 96, layout, 1
    return bytes(encoder.encode(av.VideoFrame.from_ndarray(NOISY, "rgb24").reformat(format=layout))[0])


def odd_jpegs():
    plain, restarts = saved(NOISY, "JPEG"), saved(NOISY, "JPEG", restart_marker_rows=1)
    Image.fromarray(NOISY).convert("CMYK").save(cmyk := io.BytesIO(), "JPEG")
    # Its 24 units of six blocks are as many as a picture of 32x192 has, at 4:1:1.
    frame, scan = plain.index(b"\xff\xc0"), plain.index(b"\xff\xda")

    def sampled(height, width, factors):
        return plain[: frame + 5] + struct.pack(">HHBBB", height, width, 3, 1, factors) + plain[frame + 12 :]

    full = saved(NOISY, "JPEG", subsampling=0)
    at = full.index(b"\xff\xc0")
    return {
        "no Huffman tables": without_segments(plain, b"\xff\xc4"),
        "no end marker": plain[:-2],
        "spare bytes at the end": plain[:-2] + bytes(range(1, 40)) + plain[-2:],
        "spare bytes at restarts": re.sub(b"(?=\xff[\xd0-\xd7])", bytes(range(1, 20)), restarts),
        "spare bytes in the header": plain[:frame] + b"abc" + plain[frame:],
        "another JFIF version": plain.replace(b"JFIF\0\1", b"JFIF\0\2"),
        "zeros in the scan's header": plain[: scan + 12] + b"\0" + plain[scan + 13 :],
        "CMYK": cmyk.getvalue(),
        "4:1:1": sampled(32, 192, 0x41),
        "4:4:1": sampled(192, 32, 0x14),
        "three by one": full[: at + 5]
        + struct.pack(">HH", 32, 96)
        + full[at + 9 : at + 11]
        + b"\x31"
        + full[at + 12 :],
        "4:2:2": saved(NOISY, "JPEG", subsampling=1),
        **{f"FFmpeg's {name}": by_ffmpeg(name) for name in ("yuvj420p", "yuvj422p", "yuvj444p")},
    }


@pytest.mark.parametrize("kind", odd_jpegs())
def test_odd_jpegs_are_pillows_and_are_refused_when_short(any_pillow, kind):
    data = odd_jpegs()[kind]
    expected = Image.open(io.BytesIO(data + b"\xff\xd9"))
    still = read_image(data)
    assert np.array_equal(still.pixels, expected) and still.mode == expected.mode
    assert read_image(data + data).has_more and is_plain(data)
    with pytest.raises(CodecError):
        read_image(data[: data.index(b"\xff\xda") + 40] + b"\xff\xd9")


def test_a_jpeg_that_lacks_only_its_last_bytes_or_some_in_the_middle():
    data = saved(NOISY, "JPEG", quality=95)
    for short in (data[:-5] + data[-2:], data[:-1500] + data[-900:]):
        with pytest.raises(CodecError, match="premature end"):
            read_image(short)


def test_zeros_that_would_decode_as_flat_blocks_do_not_finish_a_jpeg():
    data = saved(paint(77), "JPEG", optimize=True, quality=30)
    assert jpeg._zeros_are_flat([body for kind, body, _ in jpeg._segments(data)[0] if kind == 0xC4])
    with pytest.raises(CodecError, match="premature end"):
        read_image(data[:-40] + bytes(5000))


def test_spare_bytes_in_the_header_hide_no_damage():
    data = saved(NOISY, "JPEG", quality=95).replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)
    with pytest.raises(CodecError, match="premature end"):
        read_image(data[:-5] + data[-2:])


def chunk(name, body):
    return len(body).to_bytes(4) + name + body + zlib.crc32(name + body).to_bytes(4)


def png_of(stream, bits, colour, is_interlaced, height=11, width=13):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colour, 0, 0, is_interlaced))
    palette = chunk(b"PLTE", bytes(n * 7 % 256 for n in range(768))) if colour == 3 else b""
    data = chunk(b"IDAT", stream[:9]) + chunk(b"IDAT", stream[9:])
    return b"\x89PNG\r\n\x1a\n" + header + palette + data + chunk(b"IEND", b"")


@pytest.mark.parametrize("is_interlaced", [0, 1])
@pytest.mark.parametrize(
    ("bits", "colour"),
    [*itertools.product((8, 16), (0, 2, 4, 6)), *itertools.product((1, 2, 4), (0, 3)), (8, 3)],
)
def test_every_kind_of_png_with_every_filter(any_pillow, bits, colour, is_interlaced):
    random, channels = np.random.default_rng(0), {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[colour]
    passes = [(2, 2), (2, 2), (1, 4), (3, 3), (3, 7), (6, 6), (5, 13)] if is_interlaced else [(11, 13)]
    rows = [
        bytes([row % 5]) + random.bytes(-(-columns * channels * bits // 8))
        for count, columns in passes
        for row in range(count)
    ]
    whole = b"".join(rows)
    for stream in (zlib.compress(whole), zlib.compress(whole + whole), zlib.compress(whole)[:-4]):
        data = png_of(stream, bits, colour, is_interlaced)
        expected = Image.open(io.BytesIO(data))
        expected = expected.convert("L") if expected.mode == "1" else expected
        still = read_image(data + bytes(30))
        assert np.array_equal(still.pixels, expected) and not still.has_more
    assert read_image(data + data).has_more
    flipped = bytearray(zlib.compress(whole, 0))
    flipped[-5] ^= 1
    for stream in (zlib.compress(b"".join(rows[:-1])), zlib.compress(b"\5" + whole[1:]), bytes(flipped)):
        with pytest.raises(CodecError, match="not a whole"):
            read_image(png_of(stream, bits, colour, is_interlaced))


def test_a_png_of_many_blocks():
    pixels = np.random.default_rng(0).integers(0, 256, (200, 301, 3), np.uint8)
    assert np.array_equal(read_image(saved(pixels, "PNG")).pixels, pixels)


def test_a_tiff_that_lists_too_few_strips():
    data = saved(NOISY, "TIFF")
    rows_in_a_strip = struct.pack("<HHII", 278, 4, 1, 64)
    with pytest.raises(CodecError, match="stops before"):
        read_image(data.replace(rows_in_a_strip, rows_in_a_strip[:-4] + struct.pack("<I", 32)))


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


@pytest.mark.parametrize("name", IMAGE_MODES)
def test_every_mode_and_tag_is_what_pillow_shows(tmp_path, name):
    """tests/peers compares the same files with lerobot itself."""
    shown = ImageOps.exif_transpose(Image.open(io.BytesIO(data := IMAGE_MODES[name])))
    values = np.atleast_3d(np.asarray(shown)).transpose(2, 0, 1)
    expected = values.astype(np.float32) / np.float32(255 if values.dtype == np.uint8 else 1)
    dataset = read(write_images(tmp_path, [data] * 2), cache="1MiB")
    for hits in (0, 1):
        np.testing.assert_array_equal(dataset[1]["cam"], expected, strict=True)
        assert dataset.counters.cache_hits == hits


@pytest.mark.parametrize("name", ["P PNG", "1 PNG"])
def test_classes_are_not_blended_by_a_resize(tmp_path, name):
    root = write_images(tmp_path, [IMAGE_MODES[name]] * 2)
    whole, camera = read(root)[0]["cam"], ff.Camera("cam", flip="vertical")
    np.testing.assert_array_equal(read(root, image_size=(8, 12))[0]["cam"], whole[:, 1::2, 1::2])
    flipped = read(root, image_size=(8, 12), cameras=[camera])[0]["cam"]
    np.testing.assert_array_equal(flipped, whole[:, ::-1][:, 1::2, 1::2])


def test_whole_numbers_that_float32_would_change_are_refused(tmp_path):
    root = write_images(tmp_path, [saved(np.full((16, 24), 2**24 + 1, np.int32), "TIFF")] * 2)
    with pytest.raises(ff.FramefeedError, match="more than 24 bits"):
        read(root)[0]
