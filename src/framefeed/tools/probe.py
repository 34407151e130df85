"""Decoding with nothing kept, to learn whether frames decode and what size they are."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.codecs.stream import Stream
from framefeed.engine.engine import Engine
from framefeed.engine.read import Request
from framefeed.formats.ros.stream import TopicStream
from framefeed.pixels.convert import PixelFormat, Size
from framefeed.pixels.output import OutputBuffer
from framefeed.pixels.picture import Orientation, Picture

_FRAMES_AT_ONCE = 1024


class _Sizes(OutputBuffer):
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
    output = _Sizes()
    for first in range(0, len(frame_ids), _FRAMES_AT_ONCE):
        part = frame_ids[first : first + _FRAMES_AT_ONCE]
        engine.read([Request(stream, part, output, np.arange(len(part)))])
    return output.seen
