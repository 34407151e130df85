"""A video file as a stream for the engine."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial

from framefeed.arguments import IntArray
from framefeed.engine.fetch import fetch_ranges
from framefeed.engine.index import CodecConfig, Gop, Packets, Places, Stream, StreamIndex
from framefeed.errors import BadValueError
from framefeed.storage.source import Buffer, Source
from framefeed.video.boxes import FIRST_BOX_KINDS, TopLevel
from framefeed.video.demux import read_demuxed
from framefeed.video.mp4 import read_mp4
from framefeed.video.track import ContainerError, Track, build_index


class TimedStream(Stream):
    """A stream whose frames have times: what `Video` needs."""

    times_ns: IntArray

    @abstractmethod
    def keyframes(self) -> IntArray:
        """The first frame of each GOP."""


class FileStream(TimedStream):
    """Immutable; pickles with its index."""

    def __init__(self, source: Source, index: StreamIndex, stream_index: int | None = None) -> None:
        self.source = source
        self.index = index
        self.name = source.name
        self.identity = f"{source.identity}#{stream_index}"
        self.orientation = self.index.orientation
        self.times_ns = self.index.times_ns

    def __len__(self) -> int:
        return len(self.times_ns)

    def locate(self, frame_ids: IntArray) -> Places:
        packets = self.index.packet_of_frame[frame_ids]
        return packets, self.index.start_of_packet[packets]

    def gop(self, frame_id: int) -> Gop:
        return self.index.gop(frame_id)

    def keyframes(self) -> IntArray:
        return self.index.gop_edges[:-1]

    def leading_packets(self, first_packet: int, stop_packet: int) -> frozenset[int]:
        if not self.index.has_open_gops:
            return frozenset()
        starts = self.index.start_of_packet[first_packet:stop_packet].tolist()
        return frozenset(packet for packet, start in enumerate(starts, first_packet) if start < first_packet)

    def fetch(self, spans: Sequence[tuple[int, int]]) -> list[Callable[[], Packets]]:
        index = self.index
        ranges = (zip(index.offsets[a:b].tolist(), index.sizes[a:b].tolist()) for a, b in spans)
        return [
            partial(_packets, index.configs[bisect_right(index.config_starts, first) - 1], read)
            for (first, _), read in zip(spans, fetch_ranges(self.source, ranges))
        ]


def _packets(config: CodecConfig, read: Callable[[], list[Buffer]]) -> Packets:
    return Packets(config, read())


def index_video(source: Source, stream_index: int | None) -> StreamIndex:
    try:
        return build_index(source, _read_track(source, stream_index))
    except ContainerError as error:
        raise BadValueError(f"{source.name} cannot be read as a video: {error}") from None


def _read_track(source: Source, stream_index: int | None) -> Track:
    if not source.size:
        raise ContainerError("it is empty", "Copy the file again.")
    file = TopLevel(source)
    head = bytes(file.read(0, 32))
    if head[4:8] in FIRST_BOX_KINDS:
        return read_mp4(file, stream_index)
    if head.startswith(b"\x1a\x45\xdf\xa3"):
        return read_demuxed(source, "matroska", stream_index)
    if head.startswith(b"RIFF") and head[8:11] == b"AVI":
        return read_demuxed(source, "avi", stream_index)
    if head.startswith(b"version https://git-lfs"):
        raise ContainerError("it is a Git LFS pointer", "Run `git lfs pull` to fetch the video.")
    if head.startswith(b"\x89MCAP"):
        raise ContainerError("it is an MCAP recording", "Open it with ff.Episode.")
    raise ContainerError("it is not an MP4, MOV, MKV, WebM or AVI file")
