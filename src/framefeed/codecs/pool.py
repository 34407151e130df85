"""Where decoders come from, and the pool that keeps idle ones by codec configuration."""

import threading
from collections.abc import Sequence
from typing import Protocol

from framefeed.codecs.decoder import Codec, FfmpegCodec
from framefeed.codecs.images import ImageCodec
from framefeed.codecs.raw import robot_codec
from framefeed.codecs.stream import CodecConfig, Stream
from framefeed.storage.source import Buffer

# Bounds the memory of idle decoders, which keep their reference pictures' buffers.
SPARE_IDLE_DECODERS = 4
# A mixture goes round many kinds of stream, and a new decoder costs as much as a small keyframe. So more are
# kept while their pictures have this many pixels in all. One of unknown or tiny size counts as these.
IDLE_PIXELS = 1 << 24
_UNKNOWN_PIXELS, _LEAST_PIXELS = 1 << 21, 1 << 16


class CodecSource(Protocol):
    """Where the decode stage gets its decoders. Thread-safe."""

    def for_stream(self, stream: Stream) -> "CodecSource":
        """The source to use for this stream's packets."""

    def take(self, config: CodecConfig, packets: Sequence[Buffer] = ()) -> Codec:
        """A decoder that is ready for `packets`, which start at a keyframe."""

    def give_back(self, codec: Codec) -> None: ...


class CodecPool:
    """Idle decoders. One in use is not in the pool, so it cannot be evicted. Thread-safe."""

    def __init__(self, threads: int) -> None:
        self._limit = 2 * threads + SPARE_IDLE_DECODERS
        self._idle: list[Codec] = []
        self._pixels = 0
        self._lock = threading.Lock()

    def for_stream(self, stream: Stream) -> "CodecPool":
        return self

    def take(self, config: CodecConfig, packets: Sequence[Buffer] = ()) -> Codec:
        with self._lock:
            for position in reversed(range(len(self._idle))):
                if self._idle[position].config == config:
                    self._pixels -= _pixels_of(config)
                    return self._idle.pop(position)
        return self._create(config)

    def _create(self, config: CodecConfig) -> Codec:
        if config.codec.startswith("robot/"):
            return robot_codec(config)
        return ImageCodec(config) if config.codec == "image" else FfmpegCodec(config)

    def give_back(self, codec: Codec) -> None:
        codec.reset()
        with self._lock:
            self._idle.append(codec)
            self._pixels += _pixels_of(codec.config)
            while len(self._idle) > self._limit and self._pixels > IDLE_PIXELS:
                self._pixels -= _pixels_of(self._idle.pop(0).config)


def _pixels_of(config: CodecConfig) -> int:
    return max(_LEAST_PIXELS, config.width * config.height or _UNKNOWN_PIXELS)
