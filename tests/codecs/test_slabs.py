"""Arrays in chunks, through the engine."""

import itertools

import numpy as np
import pytest

from framefeed.codecs.decoder import CodecError
from framefeed.codecs.slabs import PictureLayout
from framefeed.counters import Counters
from framefeed.engine.decode import Cursor
from framefeed.engine.engine import Engine, Request
from framefeed.engine.slabs import SlabStream
from framefeed.errors import BadValueError
from framefeed.pixels.convert import PixelFormat


class Chunked(SlabStream):
    name = identity = "an array"

    def __init__(self, array, chunk, channels_first=False):
        layout = PictureLayout(array.shape[1:], chunk[1:], array.dtype.str, channels_first)
        super().__init__(layout, len(array), chunk[0], "raw")
        self.padded = np.pad(array, [(0, -side % part) for side, part in zip(array.shape, chunk)])
        self.fetched, self.cut = [], []

    def fetch_tiles(self, spans):
        self.fetched += spans
        return [lambda: self.tiles] * len(spans)

    def tiles(self, frame_id):
        self.cut.append(frame_id)
        parts = [
            [slice(n * part, (n + 1) * part) for n in range(count)]
            for count, part in zip(self.layout.grid, self.layout.tile)
        ]
        return [self.padded[frame_id][where].tobytes() for where in itertools.product(*parts)]


def read(stream, frame_ids, content="rgb", cursor=None):
    engine = Engine(1, Counters())
    output = engine.output(PixelFormat(content), len(frame_ids))
    engine.read([Request(stream, np.array(frame_ids), output, np.arange(len(frame_ids)), cursor=cursor)])
    return output.take(0)


def noise(shape, dtype="u1"):
    return np.random.default_rng(0).integers(0, 256, shape).astype(dtype)


@pytest.mark.parametrize(
    "chunk", [(1, 10, 14, 3), (4, 10, 14, 3), (4, 4, 5, 1), (3, 3, 14, 2), (20, 16, 16, 4)]
)
@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("is_raw", [False, True])
def test_tiles_make_the_stored_picture(chunk, channels_first, is_raw):
    planes, wanted = noise((11, 3, 10, 14)), [10, 2, 3, 2, 5]
    if channels_first:
        stream = Chunked(planes, (chunk[0], chunk[3], *chunk[1:3]), True)
    else:
        stream = Chunked(planes.transpose(0, 2, 3, 1), chunk)
    stream.is_raw = is_raw
    assert np.array_equal(read(stream, wanted), planes[wanted])
    assert sorted(stream.cut) == [2, 3, 5, 10]


def test_a_slab_is_fetched_once_for_its_frames():
    stream = Chunked(noise((11, 4, 4, 3)), (4, 2, 2, 1))
    read(stream, [1, 3, 9, 10])
    assert stream.fetched == [(0, 4), (8, 11)]


def test_reads_in_order_go_on_within_a_slab():
    array, cursor = noise((45, 4, 4, 3)), Cursor()
    stream = Chunked(array, (40, 2, 2, 1))
    for frame_id in range(45):
        assert np.array_equal(read(stream, [frame_id], cursor=cursor)[0], array[frame_id].transpose(2, 0, 1))


@pytest.mark.parametrize("channels, kept", [(1, [0, 0, 0]), (4, [0, 1, 2])])
@pytest.mark.parametrize("is_raw", [False, True])
def test_grey_and_rgba_are_given_as_rgb(channels, kept, is_raw, monkeypatch):
    monkeypatch.setattr(Chunked, "is_raw", is_raw)
    array = noise((2, 6, 8, channels))
    assert np.array_equal(read(Chunked(array, (2, 4, 4, 1)), [1])[0], array[1].transpose(2, 0, 1)[kept])


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<i2", "<f2", "<f4", ">f8"])
def test_depth_keeps_its_values(dtype):
    array = noise((3, 6, 8, 1), dtype)
    found = read(Chunked(array, (2, 4, 4, 1)), [2], "depth")
    assert np.array_equal(found[0, 0], array[2, ..., 0])
    assert (found.dtype.kind == "f") == (array.dtype.kind == "f")


@pytest.mark.parametrize("is_raw", [False, True])
def test_damage_names_the_frame(is_raw, monkeypatch):
    monkeypatch.setattr(Chunked, "is_raw", is_raw)

    def refuse(frame_id):
        raise CodecError("its chunk is missing")

    stream = Chunked(noise((4, 4, 4, 3)), (2, 2, 2, 1))
    for stream.tiles, cause in [(refuse, "chunk is missing"), (lambda _: [b"1234"], "hold 4 bytes")]:
        with pytest.raises(BadValueError, match=f"an array, frame 3 .*{cause}"):
            read(stream, [3])
