"""Decoding with nothing kept, to learn whether frames decode and what size they are."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.engine.codecs import Picture
from framefeed.engine.deliver import Canvas
from framefeed.engine.engine import Engine
from framefeed.engine.index import Orientation, Stream
from framefeed.engine.pixels import PixelFormat, Size
from framefeed.engine.read import Request
from framefeed.recording.stream import TopicStream

_FRAMES_AT_ONCE = 1024


class _Sizes(Canvas):
    def __init__(self) -> None:
        super().__init__(PixelFormat(), 1)
        self.seen: set[Size] = set()

    def put(self, picture: Picture, orientation: Orientation, slots: list[int]) -> None:
        size = picture.shape[1:] if isinstance(picture, np.ndarray) else (picture.height, picture.width)
        self.seen.add((size[0], size[1]))

    def take(self, block: int) -> Any:
        return self.seen


def decodable(stream: Stream, frame_ids: IntArray) -> NDArray[np.bool_]:
    """Which frames have all that they rest on. A recording can start in mid-GOP, or lose messages."""
    if isinstance(stream, TopicStream):
        return np.array(stream.starts(frame_ids)) >= 0
    return np.ones(len(frame_ids), bool)


def decoded_sizes(engine: Engine, stream: Stream, frame_ids: IntArray) -> set[Size]:
    """The stored (height, width) of these frames. One that does not decode raises the usual error."""
    canvas = _Sizes()
    for first in range(0, len(frame_ids), _FRAMES_AT_ONCE):
        part = frame_ids[first : first + _FRAMES_AT_ONCE]
        engine.read([Request(stream, part, canvas, np.arange(len(part)))])
    return canvas.seen
