"""Decoders behind one interface."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol, cast

import av

from framefeed.codecs.bitstream import NalInspector
from framefeed.codecs.stream import CodecConfig, Stream
from framefeed.pixels.picture import MAX_PIXELS, Picture
from framefeed.storage.source import Buffer

_JPEG_TABLES, _JPEG_TABLES_OR_SCAN = b"\xff\xc4", re.compile(b"\xff[\xc4\xda]")


class CodecError(Exception):
    """A decoder refused its input. The decode stage adds the source and the frame."""


def check_size(width: int, height: int) -> None:
    if min(width, height) < 1 or width * height > MAX_PIXELS:
        raise CodecError(f"a {width}x{height} picture is empty or past the limit of {MAX_PIXELS} pixels")


class Codec(ABC):
    """One decoder, used by one thread at a time."""

    config: CodecConfig
    inspector: NalInspector | None = None
    needs_earlier_packets = True
    """False if any packet of a run gives its picture alone, so that the unwanted ones may be skipped."""

    @abstractmethod
    def decode(self, data: Buffer | None, tag: int) -> list[tuple[int, Picture | None]]:
        """Take one packet, or None to drain, and give the pictures that are ready.

        Each comes with the tag of its own packet, and is None if it is known to be damaged.
        """

    @abstractmethod
    def reset(self) -> None:
        """Forget all pictures, ready for a keyframe."""


class CodecSource(Protocol):
    """Where the decode stage gets its decoders. Thread-safe."""

    def for_stream(self, stream: Stream) -> "CodecSource":
        """The source to use for this stream's packets."""

    def take(self, config: CodecConfig, packets: Sequence[Buffer] = ()) -> Codec:
        """A decoder that is ready for `packets`, which start at a keyframe."""

    def give_back(self, codec: Codec) -> None: ...


class FfmpegCodec(Codec):
    def __init__(self, config: CodecConfig) -> None:
        self.config = config
        if config.codec in ("h264", "hevc"):
            self.inspector = NalInspector(config)
        # Tags rise across resets, so that a picture left over from an earlier run matches no packet.
        self._tag_base = 0
        self._has_own_tables = self._was_reset = False
        self._open()

    def _open(self) -> None:
        config = self.config
        # "explode" reports damage that FFmpeg would otherwise paint over.
        options = {"err_detect": "crccheck+explode", "max_pixels": str(MAX_PIXELS)}
        if config.codec == "h264":
            # Without this, a stream that does not state its reorder depth loses a picture while FFmpeg
            # works the depth out.
            options["strict"] = "1"
            # Here "explode" also refuses a sound open GOP, whose first pictures release references from
            # before its keyframe. Damage shows as a marked or a missing picture instead.
            options["err_detect"] = "crccheck"
        try:
            self._context = context = self._create_context()
            context.thread_count = 1
            context.options = {**(context.options or {}), **options}
            context.extradata = config.extradata or None
            context.width, context.height = config.width, config.height
            context.colorspace, context.color_range = config.colorspace, config.color_range
            if config.tag or config.bits_per_pixel:
                context.codec_tag = config.tag or "\0\0\0\0"
                context.bits_per_coded_sample = config.bits_per_pixel
            context.open()
        except (av.FFmpegError, ValueError, OverflowError) as error:
            raise CodecError(f"no {config.codec} decoder accepts its parameters ({error})") from None

    def _has_stale_state(self, data: Buffer) -> bool:
        """Whether earlier packets may have left something that outlasts a flush, and misreads `data`."""
        was_reset, self._was_reset = self._was_reset, False
        if self.config.codec == "mjpeg":
            # Webcams leave the standard Huffman tables out, and FFmpeg then uses the last ones that it saw.
            had_tables, found = self._has_own_tables, _JPEG_TABLES_OR_SCAN.search(data)
            self._has_own_tables = found is not None and found[0] == _JPEG_TABLES
            return had_tables and not self._has_own_tables
        # Early FFV1 names its pixel format only in its packets, and a decoder refuses a second one.
        return was_reset and self.config.codec == "ffv1" and not self.config.extradata

    def _create_context(self) -> av.VideoCodecContext:
        # In PyAV's wheels, the decoder called "av1" works only with hardware.
        name = "libdav1d" if self.config.codec == "av1" else self.config.codec
        context = av.CodecContext.create(name, "r")
        if context.type != "video":
            raise ValueError("it is not a video codec")
        if name == "libdav1d":
            # Strict, it refuses what the reference decoder does, such as a tile with a hole in it.
            context.options = {"max_frame_delay": "1", "strict": "1"}
        return cast(av.VideoCodecContext, context)

    def decode(self, data: Buffer | None, tag: int) -> list[tuple[int, Picture | None]]:
        packet = None
        if data is not None:
            if self._has_stale_state(data):
                self._open()
            # Allocated by size, a packet has the zero padding that FFmpeg reads past its end.
            packet = av.Packet(len(data))
            packet.update(data)  # type: ignore[arg-type]
            packet.pts = self._tag_base + tag
            if self.config.codec == "png":  # Or else FFmpeg adds the picture to the one before it.
                packet.is_keyframe = True
        try:
            frames = self._context.decode(packet)
        except av.FFmpegError as error:
            raise CodecError(f"the {self.config.codec} decoder says: {error.strerror}") from None
        return [
            (frame.pts - self._tag_base, None if frame.is_corrupt else frame)
            for frame in frames
            if frame.pts is not None
        ]

    def reset(self) -> None:
        self._context.flush_buffers()
        self._tag_base += 1 << 32
        self._was_reset = True
