"""Where decoders come from, and the pool that keeps idle ones by codec configuration."""

import threading
from collections.abc import Sequence
from typing import Protocol

from framefeed.engine.codecs import Codec, FfmpegCodec
from framefeed.engine.image_codec import ImageCodec
from framefeed.engine.index import CodecConfig, Stream
from framefeed.engine.raw_codec import robot_codec
from framefeed.storage.source import Buffer

# Bounds the memory of idle decoders, which keep their reference pictures' buffers.
SPARE_IDLE_DECODERS = 4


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
        self._lock = threading.Lock()

    def for_stream(self, stream: Stream) -> "CodecPool":
        return self

    def take(self, config: CodecConfig, packets: Sequence[Buffer] = ()) -> Codec:
        with self._lock:
            for position in reversed(range(len(self._idle))):
                if self._idle[position].config == config:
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
            del self._idle[: -self._limit]
