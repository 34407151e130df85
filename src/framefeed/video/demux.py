"""Matroska, WebM and AVI, indexed by one pass of FFmpeg's demuxer. They have no complete packet table."""

import struct
from array import array
from contextlib import suppress
from typing import Any

import av
import numpy as np

from framefeed.engine.codecs import AV_MAJOR
from framefeed.engine.index import MAX_PIXELS, CodecConfig, Orientation
from framefeed.storage.source import Source, SourceFile
from framefeed.video.framing import Framing
from framefeed.video.track import (
    ContainerError,
    Track,
    check_packet_count,
    choose_stream,
    orientation_of,
    shown_packets,
    to_ns,
)

# FFmpeg gives the position of a packet's block, whose header is shorter than this.
_BLOCK_HEADER_BYTES = 32
_NEVER_REORDERED = ("vp8", "vp9", "av1", "mjpeg", "ffv1", "png", "huffyuv")
# Before version 19, PyAV refuses a file whose title or other tag is not UTF-8.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if AV_MAJOR < 19 else {}


def read_demuxed(source: Source, container_format: str, stream_index: int | None) -> Track:
    """The format is named and no protocol is allowed, so the content cannot make FFmpeg open anything."""
    try:
        with av.open(
            SourceFile(source),
            "r",
            format=container_format,
            options={"max_pixels": str(MAX_PIXELS)},
            container_options={"protocol_whitelist": "none"},
            buffer_size=max(1 << 16, source.merge_gap),
            **_ANY_TAGS,
        ) as container:
            videos = {
                video.index: video
                for video in container.streams.video
                if video.codec_context and not video.disposition & av.stream.Disposition.attached_pic
            }
            pixels = {i: v.codec_context.width * v.codec_context.height for i, v in videos.items()}
            video = videos[choose_stream(stream_index, pixels)]
            return _read_track(source, container, video, container_format)
    except av.FFmpegError as error:
        raise ContainerError(f"its header is damaged ({error.strerror})") from None


def _read_track(source: Source, container: Any, video: Any, container_format: str) -> Track:
    has_show_times, framing = container_format != "avi", Framing(source, container_format)
    context = video.codec_context
    context.thread_count = 1
    config = CodecConfig(
        context.codec.canonical_name,
        context.extradata or b"",
        context.width,
        context.height,
        context.colorspace,
        context.color_range,
    )
    if config.codec == "rawvideo":
        raise ContainerError("uncompressed video is not supported")
    rows = array("q")
    orientation = None
    for packet in container.demux(video):
        if not packet.size:
            continue
        check_packet_count(len(rows) // 5 + 1)
        data = bytes(packet)
        time = packet.pts if has_show_times else packet.dts
        if time is None or packet.pos is None:
            raise ContainerError("a packet has no time or no place")
        if not framing.holds_at(packet.pos):
            break
        shows = config.codec != "vp8" or data[0] & 0x10  # VP8 stores hidden reference frames as packets.
        rows.extend((_find(source, packet.pos, data), len(data), packet.is_keyframe, time, bool(shows)))
        if orientation is None and packet.is_keyframe:
            orientation = _orientation(packet)
    framing.holds_at(source.size)
    if not rows:
        raise ContainerError("its video stream has no whole frames")
    offsets, sizes, is_key, times, visible = np.array(rows, np.int64).reshape(-1, 5).T.copy()
    order = np.argsort(times, kind="stable")
    order = order[visible[order] == 1]
    times_ns = to_ns(times[order], video.time_base.denominator, video.time_base.numerator)
    track = Track(offsets, sizes, is_key == 1, times, order, times_ns, (config,))
    track.orientation = orientation or Orientation()
    if not has_show_times and config.codec not in _NEVER_REORDERED:
        _learn_display_order(source, track)
    if framing.broken_at is not None:
        track.broken_at = framing.broken_at
        _drop_uncertain_frames(track)
    return track


def _drop_uncertain_frames(track: Track) -> None:
    """Lost packets may show before the last ones that are there, whose numbers would then be too low."""
    count = len(track.packet_of_frame)
    decode_ranks = np.argsort(np.argsort(track.packet_of_frame))
    count -= int((decode_ranks - np.arange(count)).max(initial=0))
    track.packet_of_frame, track.times_ns = track.packet_of_frame[:count], track.times_ns[:count]


def _find(source: Source, block_position: int, data: bytes) -> int:
    length = max(0, min(len(data) + _BLOCK_HEADER_BYTES, source.size - block_position))
    found = bytes(source.read(block_position, length)).find(data) if length else -1
    if found < 0:
        raise ContainerError("its packets are laced, compressed or encrypted by the container")
    return block_position + found


def _orientation(keyframe: Any) -> Orientation:
    """PyAV shows a stream's display matrix only on its decoded frames."""
    with suppress(av.FFmpegError):
        for frame in keyframe.decode() + keyframe.stream.codec_context.decode(None):
            if matrix := frame.side_data.get("DISPLAYMATRIX"):
                return orientation_of(*struct.unpack_from("=2i4x2i", bytes(matrix)))
    return Orientation()


def _learn_display_order(source: Source, track: Track) -> None:
    """AVI stores decode times alone. The nth picture that shows takes the nth of them."""
    shown = shown_packets(source, track, 0, len(track.sizes))
    track.packet_of_frame = shown
    track.times_ns = track.times_ns[np.sort(shown)]
    track.show_times = np.full(len(track.sizes), -1)
    track.show_times[shown] = np.arange(len(shown))
