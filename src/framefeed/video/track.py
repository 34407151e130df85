"""A container's packet table, and the checks that turn it into an index."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.codecs.decoder import CodecError
from framefeed.codecs.stream import (
    MAX_PACKET_BYTES,
    MAX_PACKETS,
    CodecConfig,
    StreamIndex,
    Transport,
    start_packets,
)
from framefeed.engine.decode import shown_pictures
from framefeed.pixels.picture import MAX_PIXELS, UPRIGHT, Orientation, Picture
from framefeed.storage.source import Buffer, Source
from framefeed.video.transport import stream_bytes

COPY_AGAIN = "Copy the file again."


class ContainerError(Exception):
    """A container cannot be indexed. The caller adds the file's name."""

    def __init__(
        self,
        cause: str,
        kind: str = "damaged",
        remedy: str = "Rewrite it as a plain MP4 with FFmpeg, or leave it out.",
        *,
        is_final: bool = False,
    ) -> None:
        super().__init__(cause)
        self.kind, self.remedy = kind, remedy
        self.is_final = is_final or kind == "too_large"
        """Whether FFmpeg must not be asked for a second opinion."""


@dataclass
class Track:
    """One video stream as its container describes it. The first four arrays are in decode order."""

    offsets: IntArray
    sizes: IntArray
    is_key: NDArray[np.bool_]
    show_times: IntArray
    """Any values that sort the packets into display order."""
    packet_of_frame: IntArray
    times_ns: IntArray
    configs: tuple[CodecConfig, ...]
    config_starts: tuple[int, ...] = (0,)
    orientation: Orientation = UPRIGHT
    broken_at: int | None = None
    transport: Transport | None = None
    edit_starts: tuple[int, ...] = ()
    """The frames at which an edit list jumps."""
    has_flags: bool = True
    """Whether `is_key` is the container's word, and not a demuxer's guess."""
    has_order: bool = True
    """Whether the times are display times."""
    frame_ns: float = 4e7
    """How far apart frames are taken to be where they have no times."""
    chosen_stream: int | None = None

    def config_of(self, packet: int) -> CodecConfig:
        return self.configs[bisect_right(self.config_starts, packet) - 1]


def check_packet_count(count: int) -> None:
    if count > MAX_PACKETS:
        raise ContainerError(
            f"it lists {count} packets, past the limit of {MAX_PACKETS}", "too_large", "Split it with FFmpeg."
        )


def choose_stream(
    asked: int | None, pixels_by_stream: dict[int, int], is_film: Callable[[int], bool]
) -> tuple[int, int | None]:
    """The stream that was asked for, or else the largest that `is_film`: that has more than one frame.

    Also its number again if a larger stream was passed over, for `StreamIndex.chosen_stream`.
    """
    if not pixels_by_stream:
        raise ContainerError("it has no video stream", "wrong_format", "Check the path.")
    if asked is None:
        ranked = sorted(pixels_by_stream, key=pixels_by_stream.__getitem__, reverse=True)
        chosen = next(filter(is_film, ranked), ranked[0]) if len(ranked) > 1 else ranked[0]
        return chosen, None if chosen == ranked[0] else chosen
    if asked not in pixels_by_stream:
        raise ContainerError(
            f"stream_index={asked} is none of its video streams",
            "missing_stream",
            f"Choose from {list(pixels_by_stream)}.",
            is_final=True,
        )
    return asked, None


def orientation_of(a: int, b: int, c: int, d: int) -> Orientation:
    """From a display matrix, which shows the stored point (x, y) at (ax + cy, bx + dy)."""
    if abs(b) + abs(c) > abs(a) + abs(d):
        return Orientation(True, b < 0, c < 0)
    return Orientation(False, d < 0, a < 0)


def to_ns(ticks: IntArray, ticks_per_s: int, seconds: int = 1) -> IntArray:
    """Times in units of `seconds / ticks_per_s`, rounded, without overflow on the way."""
    whole, part = np.divmod(ticks * seconds, ticks_per_s)
    times_ns: IntArray = whole * 10**9 + (part * 10**9 + ticks_per_s // 2) // ticks_per_s
    return times_ns


def packets_of(source: Source, track: Track, first: int, stop: int) -> Iterator[Buffer]:
    """Those that lie past the end of the file are empty."""
    for offset, size in zip(track.offsets[first:stop].tolist(), track.sizes[first:stop].tolist()):
        data = source.read(offset, size) if 0 <= offset < offset + size <= source.size else b""
        yield stream_bytes(track.transport, offset, data) if track.transport else data


def pictures_of(
    source: Source, track: Track, config: CodecConfig, first: int, stop: int
) -> Iterator[tuple[int, Picture | None]]:
    """Decode these packets to learn which of them show, and in what order."""
    try:
        for packet, picture in shown_pictures(config, packets_of(source, track, first, stop)):
            if 0 <= packet < stop - first:
                yield first + packet, picture
    except CodecError as error:
        raise ContainerError(str(error), "unsupported") from None


def check_limits(track: Track) -> None:
    for config in track.configs:
        if config.width * config.height > MAX_PIXELS:
            cause = f"its {config.width}x{config.height} pictures are past the limit of {MAX_PIXELS} pixels"
            raise ContainerError(cause, "too_large", "Scale it down with FFmpeg.")
    if track.sizes.max() > MAX_PACKET_BYTES or track.offsets.min() < 0:
        cause = f"it lists a packet before its start or larger than {MAX_PACKET_BYTES} bytes"
        raise ContainerError(cause, is_final=True)
    if not len(track.packet_of_frame):
        raise ContainerError("its video stream has no frames")


def build_index(source: Source, track: Track) -> StreamIndex:
    check_limits(track)
    if not track.is_key.any():
        raise ContainerError("its video stream has no keyframe")
    if any(not track.is_key[start] for start in track.config_starts[1:]):
        raise ContainerError("its codec parameters change between keyframes")
    starts = start_packets(track.is_key, track.show_times)
    packet_of_frame, times_ns = track.packet_of_frame, track.times_ns
    if starts.min() < 0:
        # The stream begins in mid-GOP, or with leading pictures. Only a decoder knows which of those
        # need pictures from before the cut, and so never show.
        first_key = int(track.is_key.argmax())
        orphans = packet_of_frame[starts[packet_of_frame] < 0]
        if len(orphans) and orphans.max() > first_key:
            pictures = pictures_of(
                source, track, track.config_of(first_key), first_key, int(orphans.max()) + 1
            )
            starts[[packet for packet, _ in pictures]] = first_key
        shown = starts[packet_of_frame] >= 0
        packet_of_frame, times_ns = packet_of_frame[shown], times_ns[shown]
        if not len(times_ns):
            raise ContainerError("none of its frames follows a keyframe")
    return StreamIndex(
        track.configs,
        track.config_starts,
        track.orientation,
        track.offsets,
        track.sizes.astype(np.int32),
        starts,
        packet_of_frame.astype(np.int32),
        times_ns,
        track.broken_at,
        track.transport,
        chosen_stream=track.chosen_stream,
    )
