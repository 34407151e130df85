"""Files with no packet table that we can use, indexed by one pass of FFmpeg's demuxer."""

import struct
from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import av
import numpy as np

from framefeed.codecs.bitstream import length_size_of, split_packet
from framefeed.codecs.decoder import CodecError
from framefeed.codecs.headers import READ_CODECS, Role
from framefeed.codecs.stream import CodecConfig, StreamIndex, Transport
from framefeed.engine.decode import shown_pictures
from framefeed.executor import check_stop
from framefeed.pixels.picture import AV_MAJOR, MAX_PIXELS, Orientation
from framefeed.storage.source import Source, SourceFile
from framefeed.video.framing import Framing
from framefeed.video.rebuild import NO_TIME, Scan, rebuilt_index
from framefeed.video.track import (
    ContainerError,
    Track,
    check_packet_count,
    choose_stream,
    orientation_of,
    to_ns,
)
from framefeed.video.transport import Locator, find_cells

# FFmpeg gives the position of a packet's block, whose header is shorter than this.
_BLOCK_HEADER_BYTES = 32
_RAW = ("h264", "hevc")
# FFmpeg's rate for a raw stream that states none.
_MAX_B_FRAMES, _USUAL_REORDER_DEPTH = 16, 2
_DEFAULT_FPS = 25
# Before version 19, PyAV refuses a file whose title or other tag is not UTF-8.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if AV_MAJOR < 19 else {}


def _opened(source: Source, container_format: str) -> Any:
    """The format is named and no protocol is allowed, so the content cannot make FFmpeg open anything."""
    return av.open(
        SourceFile(source),
        "r",
        format=container_format,
        options={"max_pixels": str(MAX_PIXELS)},
        container_options={"protocol_whitelist": "none", "skip_estimate_duration_from_pts": "1"},
        buffer_size=max(1 << 16, source.merge_gap),
        **_ANY_TAGS,
    )


def index_demuxed(source: Source, container_format: str, stream_index: int | None) -> StreamIndex:
    def is_film(number: int) -> bool:
        with _opened(source, container_format) as other:
            return len(list(islice(_packets(other, other.streams[number]), 2))) > 1

    try:
        with _opened(source, container_format) as container:
            videos = {
                video.index: video
                for video in container.streams.video
                if video.codec_context and not video.disposition & av.stream.Disposition.attached_pic
            }
            pixels = {i: v.codec_context.width * v.codec_context.height for i, v in videos.items()}
            number, chosen = choose_stream(stream_index, pixels, is_film)
            track, scan = _read_track(source, container, videos[number], container_format)
            may_reorder = videos[number].codec_context.has_b_frames
    except av.FFmpegError as error:
        raise ContainerError(f"its header is damaged ({error.strerror})") from None
    index = rebuilt_index(source, replace(track, chosen_stream=chosen), scan)
    return index if index.broken_at is None else _without_uncertain_frames(index, may_reorder)


def _config(context: Any) -> CodecConfig:
    config = CodecConfig(
        context.codec.canonical_name,
        context.extradata or b"",
        context.width,
        context.height,
        context.colorspace,
        context.color_range,
    )
    if config.codec in READ_CODECS:
        return config
    with suppress(UnicodeError):  # PyAV can give and take only a tag that is ASCII.
        config = config._replace(tag=context.codec_tag)
    return config._replace(bits_per_pixel=context.bits_per_coded_sample)


class _Places:
    """Where a demuxer's packets lie in the file. Asked in their order."""

    def __init__(self, source: Source, container_format: str, video: Any) -> None:
        self._source = source
        self._is_mp4 = container_format == "mov"
        self._framing = Framing(source, container_format) if container_format in ("matroska", "avi") else None
        self.transport = self._locator = None
        if container_format == "mpegts" and (
            cells := find_cells(bytes(source.read(0, min(source.size, 4096))))
        ):
            self.transport = Transport(*cells, video.id)
            self._locator = Locator(source, self.transport)
        self.broken_at: int | None = None

    def find(self, packet: Any, data: bytes, role: Role) -> tuple[int, int] | None:
        """Its range, or None where the file breaks off."""
        if self._locator:
            return self._locator.find(data, role <= Role.OPEN_KEY)
        if packet.pos is None:
            raise ContainerError("a packet has no place")
        if self._is_mp4 and packet.is_corrupt:
            self.broken_at = packet.pos
        if self.broken_at is not None or (self._framing and not self._framing.holds_at(packet.pos)):
            return None
        length = max(0, min(len(data) + _BLOCK_HEADER_BYTES, self._source.size - packet.pos))
        found = bytes(self._source.read(packet.pos, length)).find(data) if length else -1
        if found < 0:
            raise ContainerError(
                "its packets are laced, compressed or encrypted by the container", "unsupported"
            )
        return packet.pos + found, len(data)

    def finish(self) -> int | None:
        """The byte at which the file breaks off, if it does."""
        if self._framing:
            self._framing.holds_at(self._source.size)
        return (self._framing or self._locator or self).broken_at


def _packets(container: Any, video: Any) -> Iterator[Any]:
    # At the end of the file, PyAV trips over any stream that first appeared after it was opened.
    with suppress(IndexError):
        yield from (packet for packet in container.demux(video) if packet.size)


def _read_track(source: Source, container: Any, video: Any, container_format: str) -> tuple[Track, Scan]:
    is_raw, has_order = container_format in _RAW, container_format not in ("avi", *_RAW)
    video.codec_context.thread_count = 1
    config, places = _config(video.codec_context), _Places(source, container_format, video)
    fps = (video.codec_context.framerate if is_raw else video.guessed_rate) or _DEFAULT_FPS
    rows, scan, has_flags = array("q"), Scan(config), not (is_raw or places.transport)
    orientation, latest = None, NO_TIME
    for packet in _packets(container, video):
        check_stop()
        check_packet_count(len(rows) // 5 + 1)
        data = bytes(packet)
        role = scan.add(data)
        if (place := places.find(packet, data, role)) is None:
            scan.rows = scan.rows[:-2]
            break
        time = None if is_raw else packet.pts if has_order else packet.dts
        is_key = packet.is_keyframe
        if not has_flags and role not in (Role.ENTRY, Role.UNKNOWN):
            is_key = role <= Role.OPEN_KEY  # These files have no flags, and FFmpeg guesses.
        if time is not None and time > latest:
            # FFmpeg takes the flag from a damaged keyframe, which would join two GOPs or lose the first.
            is_key, latest = is_key or (role is Role.UNKNOWN and _has_lost_slices(config, data)), time
        rows.extend((*place, is_key, NO_TIME if time is None else time, packet.is_discard))
        if orientation is None and (is_key or role <= Role.OPEN_KEY):
            orientation = _orientation(frame := _first_frame(packet))
            if frame and frame.format.name == "pal8":
                _check_palette(frame, config, data)
    broken_at = places.finish()
    if not rows:
        raise ContainerError("its video stream has no whole frames")
    offsets, sizes, flags, times, is_edited_out = np.array(rows, np.int64).reshape(-1, 5).T.copy()
    order = np.argsort(times, kind="stable")
    order = order[is_edited_out[order] == 0]
    times_ns = to_ns(times[order], video.time_base.denominator, video.time_base.numerator)
    times_ns[times[order] == NO_TIME] = NO_TIME
    track = Track(offsets, sizes, flags == 1, times, order, times_ns, (config,), has_flags=has_flags)
    track.orientation, track.broken_at = orientation or Orientation(), broken_at
    track.transport, track.has_order, track.frame_ns = places.transport, has_order, 1e9 / float(fps)
    return track, scan


def _has_lost_slices(config: CodecConfig, data: bytes) -> bool:
    size = config.codec == "h264" and length_size_of(config)
    return bool(size) and not split_packet(False, data, size)[1]


def _without_uncertain_frames(index: StreamIndex, may_reorder: bool) -> StreamIndex:
    """Lost packets may show before the last ones that are there, whose numbers would then be too low."""
    count = len(index.packet_of_frame)
    decode_ranks = np.argsort(np.argsort(index.packet_of_frame))
    depth = int((decode_ranks - np.arange(count)).max(initial=0))
    if may_reorder and count <= _MAX_B_FRAMES + 1:  # So few packets may not show how deep it goes.
        depth = max(depth, min(_USUAL_REORDER_DEPTH, count - 1))
    count -= depth
    return replace(index, packet_of_frame=index.packet_of_frame[:count], times_ns=index.times_ns[:count])


def _first_frame(keyframe: Any) -> av.VideoFrame | None:
    """As FFmpeg decodes it, with all that the container says."""
    context = keyframe.stream.codec_context
    if keyframe.is_discard:  # The packet itself gives no frame if an edit list hides it.
        keyframe, hidden = av.Packet(keyframe.size), keyframe
        keyframe.update(hidden)
    with suppress(av.FFmpegError):
        return next(iter(context.decode(keyframe) + context.decode(None)), None)
    return None


def _orientation(frame: av.VideoFrame | None) -> Orientation:
    """PyAV shows a stream's display matrix only on its decoded frames."""
    if frame and (matrix := frame.side_data.get("DISPLAYMATRIX")):
        return orientation_of(*struct.unpack_from("=2i4x2i", bytes(matrix)))
    return Orientation()


def _check_palette(frame: av.VideoFrame, config: CodecConfig, data: bytes) -> None:
    """Some containers keep one beside the packets, where our decoders never see it."""
    with suppress(CodecError):
        for _, ours in shown_pictures(config, [data]):
            if isinstance(ours, av.VideoFrame) and bytes(ours.planes[-1]) == bytes(frame.planes[-1]):
                return
    raise ContainerError("its pictures need a palette that its packets lack", "unsupported")
