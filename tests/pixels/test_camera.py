"""A Camera's pictures are NumPy's slices of the plain ones, whatever the source, the store and the device."""

import io
import pickle
from contextlib import ExitStack
from dataclasses import FrozenInstanceError, replace
from functools import partial

import av
import numpy as np
import pytest
from PIL import Image

import framefeed as ff
from framefeed.cache.frames import Contents, FrameCache
from framefeed.codecs.encodings import raw_config
from framefeed.codecs.stream import CodecConfig, Gop, Packets, Stream
from framefeed.counters import Counters
from framefeed.engine.engine import Engine, Request, Stores
from framefeed.engine.held import Held, Hold
from framefeed.engine.store import partition_key
from framefeed.pixels.augmented import with_augment
from framefeed.pixels.camera import with_camera
from framefeed.pixels.convert import PixelFormat, unit_floats
from framefeed.pixels.draws import Draws
from framefeed.pixels.picture import UPRIGHT, Orientation
from support.streams import encode

SIZE = 64, 96
FRAMES = np.arange(2)
CAMERAS = [
    ff.Camera("top", channels="bgr"),
    ff.Camera("top", flip="vertical"),
    ff.Camera("top", crop=(3, 5, 41, 50)),
    ff.Camera("top", flip="horizontal", crop=(0, 1, 64, 33)),
    ff.Camera("top", channels="bgr", flip="both", crop=(7, 2, 30, 61)),
]
DEPTH = PixelFormat("depth", to_float=unit_floats)


class Keyframes(Stream):
    def __init__(self, config, packets, orientation=UPRIGHT):
        self.name = self.identity = f"{config.codec} {hash(packets[0])} {orientation}"
        self._config, self._packets, self.orientation = config, packets, orientation

    def __len__(self):
        return len(self._packets)

    def locate(self, frame_ids):
        return frame_ids, frame_ids

    def gop(self, frame_id):
        return Gop(frame_id, 1, frame_id, frame_id + 1)

    def fetch(self, spans):
        return [partial(Packets, self._config, self._packets[first:stop]) for first, stop in spans]


def image_files(pictures, orientation=UPRIGHT):
    files = [io.BytesIO() for _ in pictures]
    for picture, file in zip(pictures, files):
        Image.fromarray(picture).save(file, "PNG")
    return Keyframes(CodecConfig("image"), [file.getvalue() for file in files], orientation)


def source(kind, orientation=UPRIGHT):
    random = np.random.default_rng(0)
    colour, depth = (
        random.integers(0, 256, (2, *SIZE, 3), np.uint8),
        random.integers(0, 4096, (2, *SIZE), "u2"),
    )
    if kind == "video":
        packets = [each.data for each in encode("h264", 2, gop=1, size=SIZE)]
        return Keyframes(CodecConfig("h264"), packets, orientation), PixelFormat()
    if kind == "depth video":
        encoder = av.CodecContext.create("ffv1", "w")
        encoder.height, encoder.width, encoder.pix_fmt, encoder.gop_size = *SIZE, "gray12le", 1
        frames = [av.VideoFrame.from_ndarray(each, "gray12le") for each in depth]
        packets = [bytes(packet) for frame in [*frames, None] for packet in encoder.encode(frame)]
        return Keyframes(
            CodecConfig("ffv1", encoder.extradata or b"", *SIZE[::-1]), packets, orientation
        ), DEPTH
    pictures, pixels = (depth, DEPTH) if kind.endswith("depth") else (colour, PixelFormat())
    if kind.startswith("png"):
        return image_files(pictures, orientation), pixels
    config = raw_config("16uc1" if pixels is DEPTH else "rgb8", *SIZE[::-1], 0, False)
    return Keyframes(config, [each.tobytes() for each in pictures], orientation), pixels


def read(engine, stream, pixels, cache=None, *, held=False):
    draws = pixels.augment and Draws(pixels.augment, "top", FRAMES.astype(np.uint64), 1)
    output = engine.output(pixels, len(FRAMES), draws)
    requests = [Request(stream, FRAMES, output, FRAMES, cache=cache)]
    engine.read(requests, Stores(Held(Hold(engine, requests, Stores()).start(0)) if held else None))
    return np.asarray(output.take(0))


def sliced(frames, camera):
    frames = frames[:, ::-1] if camera.channels == "bgr" else frames
    frames = frames[:, :, ::-1] if camera.flip in ("vertical", "both") else frames
    frames = frames[..., ::-1] if camera.flip in ("horizontal", "both") else frames
    top, left, height, width = camera.crop or (0, 0, *frames.shape[2:])
    return frames[..., top : top + height, left : left + width]


@pytest.fixture(params=["cpu", "cuda", "nvdec"])
def engine(request):
    context = ExitStack()
    if request.param != "cpu":
        pytest.importorskip("torch")
        from support.stand_in_gpu import short_gops_on_nvdec, stand_in_gpu

        context.enter_context(stand_in_gpu())
        context.enter_context(short_gops_on_nvdec())
    with context:
        device = "cpu" if request.param == "cpu" else "cuda"
        yield Engine(1, Counters(), device, "auto" if request.param == "nvdec" else "off")


@pytest.mark.parametrize("turn", range(8))
@pytest.mark.parametrize("kind", ["video", "png"])
def test_it_slices_the_picture_as_displayed(engine, kind, turn):
    stream, _ = source(kind, Orientation(*(bool(turn >> bit & 1) for bit in range(3))))
    for pixels in (PixelFormat(), PixelFormat(rotate=False)):
        plain = read(engine, stream, pixels)
        for camera in CAMERAS:
            shaped, size = with_camera(pixels, camera, plain.shape[2:])
            np.testing.assert_array_equal(found := read(engine, stream, shaped), sliced(plain, camera))
            assert found.shape[2:] == size


@pytest.mark.parametrize("kind", ["video", "png", "raw", "depth video", "png depth", "raw depth"])
def test_sizes_augments_and_stores_come_after_it(engine, kind, tmp_path):
    stream, pixels = source(kind)
    plain = read(engine, stream, pixels)
    cache = FrameCache(
        Contents(str(tmp_path / "data"), 200, 40, list), "8MiB", tmp_path / "cache", 1 << 14, ""
    )
    for camera in [replace(each, channels=None) for each in CAMERAS] if pixels is DEPTH else CAMERAS:
        shaped, size = with_camera(pixels, camera, SIZE)
        expected = sliced(plain, camera)
        np.testing.assert_array_equal(read(engine, stream, shaped, cache), expected)
        as_files = image_files(
            expected[:, 0].astype("u2") if pixels is DEPTH else expected.transpose(0, 2, 3, 1)
        )
        for augment in (None, ff.Augment(0.8, rotate_degrees=5)):
            both = [replace(each, size=(24, 30), letterbox=True) for each in (shaped, pixels)]
            small, reference = (with_augment(each, augment, size) if augment else each for each in both)
            found = read(engine, stream, small)
            error = np.abs(found.astype(float) - read(engine, as_files, reference))
            # FFmpeg or torch resizes video and raw frames, and Pillow resizes the files.
            is_same_filter = augment or kind not in ("video", "raw")
            # torch augments what NVDEC decodes, and the kernel augments the files.
            rounding = 0.05 if engine.may_use_nvdec and kind == "video" else 0
            assert error.mean() <= (rounding if is_same_filter else 3)
            np.testing.assert_array_equal(read(engine, stream, small, held=True), found)
            np.testing.assert_array_equal(read(engine, stream, small, cache), found)
            hits = engine.counters.cache_hits
            np.testing.assert_array_equal(read(engine, stream, small, cache), found)
            assert engine.counters.cache_hits == hits + 2


def test_a_stored_frame_is_not_resized_again(engine):
    """Rounding down leaves such a picture a pixel short of the frame, which a second fit would fill."""
    stream = image_files(np.random.default_rng(0).integers(0, 256, (2, 108, 144, 3), np.uint8))
    pixels = PixelFormat(size=(224, 224), letterbox="top_left")
    plain = read(engine, stream, pixels)
    assert plain[..., 1].any() and not plain[..., 0].any()
    np.testing.assert_array_equal(read(engine, stream, pixels, held=True), plain)


def test_alpha_and_grey_keep_their_places():
    pixels, _ = with_camera(PixelFormat(), CAMERAS[0], SIZE)
    rgba = np.random.default_rng(0).integers(0, 256, (2, *SIZE, 4), np.uint8)
    for pictures, order in (rgba, [2, 1, 0, 3]), (rgba[..., :2], [0, 1]):
        found = read(Engine(1, Counters()), image_files(pictures), pixels)
        np.testing.assert_array_equal(found, pictures.transpose(0, 3, 1, 2)[:, order])


def test_only_a_change_counts_in_the_cache_key():
    stream, plain = source("png")
    assert partition_key(stream, plain) == f"{stream.identity}|rgb|None|False|True"
    assert with_camera(plain, ff.Camera("top", channels="rgb"), SIZE) == (plain, SIZE)
    assert with_camera(plain, CAMERAS[0], SIZE, decoded_as="bgr") == (plain, SIZE)
    formats = [plain, *(with_camera(plain, each, SIZE)[0] for each in CAMERAS)]
    assert len({partition_key(stream, each) for each in formats}) == len(formats)


@pytest.mark.parametrize("kind", ["video", "png"])
def test_a_crop_must_fit_the_declared_size_and_each_picture(engine, kind):
    stream, pixels = source(kind)
    camera = ff.Camera("top", crop=(1, 0, 64, 8))
    with pytest.raises(ValueError, match=r"'top'.*outside a picture 64 high and 96 wide"):
        with_camera(pixels, camera, SIZE)
    with pytest.raises(ValueError, match=r"frame \d.*outside a picture 64 high and 96 wide"):
        read(engine, stream, with_camera(pixels, camera, (100, 100))[0])


def test_arguments():
    camera = ff.Camera("top", crop=[0, np.int64(1), 2, 3])
    assert pickle.loads(pickle.dumps(camera)) in {ff.Camera("top", crop=(0, 1, 2, 3))}
    with pytest.raises(FrozenInstanceError):
        camera.flip = "both"
    with pytest.raises(TypeError, match="key"):
        ff.Camera(["top"])
    with pytest.raises(ValueError, match="depth camera"):
        with_camera(DEPTH, CAMERAS[0], SIZE)
    crops = [(1, 2, 3), "abcd", (-1, 0, 1, 1), (0, 0, 0, 1), (0, 0, 1.5, 1)]
    for name, value in [("channels", "gbr"), ("flip", True), *(("crop", each) for each in crops)]:
        with pytest.raises(ValueError, match=name):
            ff.Camera("top", **{name: value})
