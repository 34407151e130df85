"""A picture means the same raw, compressed or as video, and nothing is narrowed without a word."""

import struct
import warnings
import zlib

import numpy as np
import pytest

import framefeed as ff
from framefeed.codecs.headers import sample_depth
from support.pictures import DEPTH, GREY, MOSAIC, RGB, raw, still, video, write_pictures
from support.recordings import CAMERA, image_file

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def record(tmp_path):
    return lambda *pictures: write_pictures(tmp_path / f"{len(list(tmp_path.iterdir()))}.mcap", *pictures)


def first(path, **options):
    return next(iter(ff.Episode(path).frames(**options))).data


def dataset(paths, **options):
    return ff.RecordingDataset(paths, 30, {"cam": CAMERA}, array_type="numpy", return_uint8=True, **options)


def heard(path):
    """The first picture, and the kinds of the warnings that came with it. `check` reports the same."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        frames = list(ff.Episode(path).frames(fps=None))
    kinds = [each.message.fault.kind for each in caught]
    report = ff.check(path)
    assert [fault.kind for fault in report.faults] == kinds and report.safe_episodes == [0]
    return frames[0].data, kinds


def deep_png(pixels):
    """Pillow cannot write 16-bit colour."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    chunks = [b"IHDR" + struct.pack(">IIBB3x", 96, 64, 16, 2), b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = [(len(each) - 4).to_bytes(4) + each + zlib.crc32(each).to_bytes(4) for each in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


UYVY = np.dstack([np.tile(np.uint8([90, 240]), (64, 48)), GREY])
TWO_ZEROS_RVL = struct.pack("<iff3I", 0, 0, 0, 2, 1, 0x20000000)
UNSET_HEADER = struct.pack("<iff", 0, 1e-40, 3e20)
SAME_AS_RAW = {
    "depth with no encoding": (
        (DEPTH, "16UC1"),
        lambda: still(bytes(12) + image_file(DEPTH), "compressedDepth"),
    ),
    "colour": ((RGB, "rgb8"), lambda: still(RGB, "rgb8; png compressed bgr8")),
    "bgr": ((RGB[..., ::-1], "bgr8"), lambda: still(RGB, "bgr8; png compressed bgr8")),
    "rgb tiff": ((RGB, "rgb8"), lambda: still(RGB[..., ::-1], "rgb8; tiff compressed ", "TIFF")),
    "a size that spells a codec": ((RGB, "rgb8"), lambda: still(RGB, "png 3264x2448")),
    "bayer png": ((MOSAIC, "bayer_rggb8"), lambda: still(MOSAIC, "bayer_rggb8; png compressed ")),
    "bayer in three channels": (
        (MOSAIC, "bayer_gbrg8"),
        lambda: still(np.dstack([MOSAIC] * 3), "bayer_gbrg8; png compressed"),
    ),
    "bayer made colour": ((RGB, "rgb8"), lambda: still(RGB, "bayer_rggb8; png compressed bgr8")),
    "bayer made colour, unsaid": ((RGB, "rgb8"), lambda: still(RGB, "bayer_rggb8; png")),
    "packed yuv": ((UYVY, "yuv422"), lambda: still(UYVY, "yuv422; png compressed ")),
    "depth png": ((DEPTH, "16UC1"), lambda: still(DEPTH, "16UC1; png compressed ")),
    "mono16 tiff": ((DEPTH, "mono16"), lambda: still(DEPTH, "mono16; tiff compressed ", "TIFF")),
    "float tiff": (
        (DEPTH / np.float32(9), "32FC1"),
        lambda: still(DEPTH / np.float32(9), "32FC1; tiff", "TIFF"),
    ),
    "depth, codec first": (
        (DEPTH, "16UC1"),
        lambda: still(bytes(12) + image_file(DEPTH), "compressedDepth; 16UC1"),
    ),
    "12-bit hevc": ((DEPTH % 4096, "16UC1"), lambda: video(DEPTH % 4096, "h265", "hevc", "gray12le")),
    "10-bit hevc": ((DEPTH % 1024, "16UC1"), lambda: video(DEPTH % 1024, "hevc", "hevc", "gray10le")),
    "10-bit h264": ((DEPTH % 1024, "16UC1"), lambda: video(DEPTH % 1024, "h264", "h264", "gray10le")),
    "grey hevc": ((GREY, "mono8"), lambda: video(GREY, "h265", "hevc", "gray")),
    "grey h264": ((GREY, "mono8"), lambda: video(GREY, "mono8; h264", "h264", "gray")),
    "grey in luma": (
        (GREY, "mono8"),
        lambda: video(GREY, "h264;nv12;mono8;mono8", "h264", "yuv420p", chroma=0),
    ),
    "bayer in luma": (
        (MOSAIC, "bayer_grbg8"),
        lambda: video(MOSAIC, "hevc;nv12;bayer_grbg8;bayer_grbg8", "hevc", "yuv420p", chroma=0),
    ),
    "bayer as grey video": (
        (MOSAIC, "bayer_bggr8"),
        lambda: video(MOSAIC, "bayer_bggr8; h264", "h264", "gray"),
    ),
}


@pytest.mark.parametrize("name", SAME_AS_RAW)
def test_a_picture_is_the_same_as_the_raw_one(record, name):
    plain, other = record(raw(*SAME_AS_RAW[name][0])), record(SAME_AS_RAW[name][1]())
    assert heard(other)[1] == []
    for size in (None, (20, 30)):
        for read in (first, lambda path, **options: dataset(path, **options)[0]["cam"]):
            expected, picture = read(plain, image_size=size), read(other, image_size=size)
            assert picture.dtype == expected.dtype and np.array_equal(picture, expected)
    (frames,) = ff.Decoder().decode_groups(ff.gop_groups([(ff.Episode(other).video(), [0])]))
    assert np.array_equal(frames.data[0], first(plain))


def test_a_bayer_cameras_colour_video_is_a_mosaic_only_if_it_is_grey(record):
    mosaic = first(record(video(MOSAIC, "libx264/bayer_rggb8", "h264", "yuv420p", source="gray")))
    assert np.abs(mosaic.astype(int) - first(record(raw(MOSAIC, "bayer_rggb8")))).max() <= 2
    said, unsaid = (
        video(RGB, form, "h264", "yuv420p", source="rgb24") for form in ("h264/bayer_rggb8", "h264")
    )
    assert np.array_equal(first(record(said)), first(record(unsaid)))


@pytest.mark.parametrize(
    ("make", "expected", "kind"),
    [
        (lambda: still(RGB[..., ::-1], "rgb8; png compressed rgb8"), RGB, "ambiguous_format"),
        (lambda: still(RGB, "rgb8; png compressed"), RGB, "ambiguous_format"),
        (
            lambda: still(UNSET_HEADER + image_file(DEPTH), "compressedDepth"),
            DEPTH[..., None],
            "ambiguous_format",
        ),
        (lambda: raw(np.vstack([RGB, RGB[:32]]), "rgb8"), RGB, "ambiguous_format"),
        (lambda: raw(RGB * np.uint16(257), "rgb16"), RGB, "narrowed"),
        (lambda: still(deep_png(RGB * np.uint16(257)), "png"), RGB, "narrowed"),
        (lambda: still(RGB, "32FC3; png compressed bgr8"), RGB, "narrowed"),
        (lambda: still(GREY, "mono16; png compressed mono8"), np.dstack([GREY] * 3), "narrowed"),
        (lambda: still(GREY, "bayer_rggb8; png compressed mono8"), np.dstack([GREY] * 3), "narrowed"),
        (lambda: video(DEPTH % 4096, "16UC1; h265", "hevc", "gray12le"), DEPTH[..., None] % 4096, "narrowed"),
    ],
    ids=range(10),
)
def test_a_doubtful_picture_is_given_with_one_warning(record, make, expected, kind):
    picture, kinds = heard(record(*[make()] * 3))
    assert kinds == [kind] and np.array_equal(picture.transpose(1, 2, 0), expected)


@pytest.mark.parametrize(
    ("codec", "layout"), [("h264", "yuv420p10le"), ("hevc", "yuv444p12le"), ("av1", "yuv420p10le")]
)
def test_deep_colour_video_warns_and_the_remedy_gives_more_bits(record, codec, layout):
    path = record(video(RGB, codec, codec, layout, source="rgb24"))
    picture, kinds = heard(path)
    assert kinds == ["narrowed"] and np.abs(picture.transpose(1, 2, 0).astype(int) - RGB).mean() < 8
    with pytest.warns(UserWarning, match="uint16"):
        deep = ff.Episode(path).video().frames_at_indices([0], dtype="uint16").data
    assert deep.shape == (1, 3, 64, 96) and (deep % 257).any()


@pytest.mark.parametrize(
    ("head", "bits"), [("8249834200", 8), ("9249834200", 10), ("9249834280", 12), ("b124c1a140", 12)]
)
def test_vp9_keyframes_say_their_bits(head, bits):
    """PyAV's wheels cannot encode these."""
    assert sample_depth("vp9", (), bytes.fromhex(head)) == (False, bits)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: still(GREY, "16UC1; jpeg compressed ", "JPEG"), "says 16uc1.*values are lost"),
        (lambda: still(GREY, "16UC1; jpeg compressed mono8", "JPEG"), "says 16uc1.*values are lost"),
        (lambda: still(RGB, "32FC1; png compressed bgr8"), "says 32fc1.*values are lost"),
        (lambda: still(DEPTH, "32FC1; png compressed "), "says 32fc1.*values are lost"),
        (lambda: still(GREY, "bayer_rggb16; jpeg compressed ", "JPEG"), "values are lost"),
        (lambda: still(bytes(12) + image_file(GREY), "16UC1; compressedDepth"), "not one 16-bit channel"),
        (lambda: still(DEPTH.astype(np.int32) * 9, "tiff", "TIFF"), "do not fit 16 unsigned bits"),
        (lambda: video(GREY, "16UC1; h264", "h264", "yuv420p"), "8-bit colour, so the values are lost"),
        (lambda: video(GREY, "hevc;gray;mono8;16UC1", "hevc", "gray"), "8-bit grey, so the values are lost"),
        (lambda: still(image_file(RGB, "JPEG") * 2, "jpeg"), "more than one picture"),
        (lambda: still(image_file(RGB) * 2, "png"), "more than one picture"),
        (lambda: still(image_file(RGB) + bytes(40) + image_file(RGB, "JPEG"), "png"), "more than one"),
        (lambda: still(image_file(RGB, "JPEG") + image_file(RGB), "jpeg"), "more than one picture"),
        (lambda: still(image_file(RGB, "WEBP") * 2, "webp"), "more than one picture"),
        (lambda: still(image_file(RGB, "BMP") * 2, "bmp"), "more than one picture"),
        (lambda: still((bytes(12) + image_file(DEPTH)) * 2, "16UC1; compressedDepth"), "more than one"),
        (lambda: still(TWO_ZEROS_RVL * 2, "16UC1; compressedDepth rvl"), "more than one picture"),
        (lambda: raw(np.vstack([RGB, RGB]), "rgb8"), "but holds"),
        (lambda: raw(DEPTH / np.float32(9), "16UC1"), "holds 4 bytes a pixel"),
        (lambda: raw(np.dstack([RGB, GREY]), "rgb8"), "holds 4 bytes a pixel"),
        (lambda: raw(DEPTH, "mono8"), "holds 2 bytes a pixel"),
        (lambda: raw(DEPTH, "16SC1"), "is none of"),
        (lambda: raw(DEPTH / 9, "64FC1"), "is none of"),
        (lambda: still(bytes(12) + image_file(DEPTH), "32SC1; compressedDepth"), "neither 16UC1 nor 32FC1"),
    ],
    ids=range(24),
)
def test_a_picture_that_has_lost_its_meaning_is_refused(record, make, cause):
    warnings.simplefilter("ignore")
    path = record(make())
    for read in (first, dataset):
        with pytest.raises(ff.FramefeedError, match=cause):
            read(path)
    for decode in (False, True):
        report = ff.check(path, decode)
        (fault,) = [fault for fault in report.faults if fault.stops_training]
        assert (fault.camera, fault.file, report.safe_episodes) == (CAMERA, str(path), [])


@pytest.mark.parametrize(
    "make",
    [
        lambda: (still(DEPTH, "png"), still(GREY, "png")),
        lambda: (raw(GREY, "mono8"), raw(DEPTH, "mono16")),
        lambda: (video(DEPTH % 4096, "h265", "hevc", "gray12le"), video(GREY, "h265", "hevc", "gray")),
    ],
    ids=range(3),
)
def test_a_camera_is_depth_or_colour_throughout_a_dataset(record, make):
    one, other = make()
    for paths in ([record(one, other)], [record(one), record(other)]):
        with pytest.raises(ff.FramefeedError, match="this camera's first picture") as caught:
            dataset(paths)[1]
        assert (caught.value.kind, caught.value.file) == ("unsupported", str(paths[-1]))
    path = record(one, other)
    assert [fault.kind for fault in ff.check(path, decode=True).faults] == ["unsupported"]
    assert {len(frame.data) for frame in ff.Episode(path).frames(fps=None)} == {1, 3}


@pytest.mark.parametrize("cache", [None, 1 << 20])
def test_loaders_give_the_same_pictures_warnings_and_errors(record, anywhere, cache):
    depth = record(*[video(DEPTH % 4096, "h265", "hevc", "gray12le")] * 4)
    source = dataset(depth, cache=cache)
    for batch in [*source.to_dataloader(2), *source.to_dataloader(2)]:
        assert batch["cam"].shape == (2, 1, 64, 96) and (batch["cam"] == DEPTH % 4096).all()
    sound, exchanged = (
        record(still(RGB, "png")),
        record(*[still(RGB[..., ::-1], "rgb8; png compressed rgb8")] * 7),
    )
    source = dataset([sound, exchanged], cache=cache)
    with pytest.warns(UserWarning, match="red and blue") as caught:
        assert all((batch["cam"] == RGB.transpose(2, 0, 1)).all() for batch in source.to_dataloader(2))
    assert [each.message.fault.kind for each in caught] == ["ambiguous_format"]
    source = dataset(record(still(DEPTH, "16UC1; png"), still(GREY, "16UC1; jpeg", "JPEG")), cache=cache)
    with pytest.raises(ff.FramefeedError, match="values are lost"):
        list(source.to_dataloader(1))


def test_compressed_depth_with_no_encoding_is_float_if_its_header_quantises(record):
    data = struct.pack("<iff", 0, 10100, 1 - 10100 / 10) + image_file(np.full((64, 96), 4041, np.uint16))
    assert dataset(record(still(data, "compressedDepth")))[0]["cam"] == pytest.approx(2000)


@pytest.mark.parametrize(
    "make",
    [
        lambda: video(DEPTH % 4096, "16UC1; h265", "hevc", "gray12le"),
        lambda: still(UNSET_HEADER + image_file(DEPTH % 4096), "compressedDepth"),
    ],
    ids=range(2),
)
def test_depth_of_unknown_scale_is_refused_until_the_scale_is_given(record, make):
    path = record(make())
    with pytest.raises(ff.FramefeedError, match="depth_scale="):
        dataset(path)
    assert (dataset(path, depth_scale=0.016)[0]["cam"] == DEPTH % 4096 * 16).all()


def test_depth_scale_gives_each_source_of_a_mixture_its_unit(record):
    sources = [
        dataset(record(raw(np.full((64, 96), value), encoding)), depth_scale=scale, depth_output_unit="m")
        for value, encoding, scale in [
            (np.uint16(1500), "16UC1", None),
            (np.uint16(6000), "16UC1", {"cam": 0.00025}),
            (np.float32(1500), "32FC1", 0.001),
        ]
    ]
    assert np.stack([item["cam"] for item in ff.Mixture(sources)[:]]) == pytest.approx(1.5)
    for scale in (0, "mm", {"other": 1}, True):
        with pytest.raises(ff.FramefeedError, match="depth_scale"):
            dataset(record(raw(DEPTH, "16UC1")), depth_scale=scale)


def in_order(paths, channels):
    cameras = {"cam": ff.Camera(CAMERA, channels=channels)}
    source = ff.RecordingDataset(paths, 30, cameras, array_type="numpy", return_uint8=True)
    return source[0]["cam"].transpose(1, 2, 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: raw(RGB, "rgb8"),
        lambda: raw(RGB, "bgr8"),
        lambda: raw(RGB, "8UC3"),
        lambda: still(RGB, "png"),
        lambda: still(RGB, "rgb8; png compressed rgb8"),
        lambda: still(RGB, "rgb8; png compressed"),
    ],
    ids=range(6),
)
def test_channels_states_the_stored_order_whatever_the_label(record, make):
    path = record(make())
    assert np.array_equal(in_order(path, "rgb"), RGB) and np.array_equal(
        in_order(path, "bgr"), RGB[..., ::-1]
    )


def test_an_order_of_colours_that_is_not_settled_is_refused(record):
    with pytest.raises(ff.FramefeedError, match="channels="):
        dataset(record(still(RGB, "rgb8; png compressed")))
    with pytest.raises(ff.FramefeedError, match="cannot suit both"):
        in_order([record(raw(RGB, "rgb8")), record(raw(RGB, "bgr8"))], "bgr")
