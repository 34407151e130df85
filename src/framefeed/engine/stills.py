"""Streams of pictures that each decode alone, such as image files and raw arrays."""

from collections.abc import Callable, Sequence
from functools import partial

from framefeed.arguments import IntArray
from framefeed.codecs.stream import CodecConfig, Gop, Packets, Places, Stream
from framefeed.engine.fetch import fetch_ranges
from framefeed.storage.source import Buffer, Source


class StillStream(Stream):
    """Frame n is packet n, and a keyframe."""

    def locate(self, frame_ids: IntArray) -> Places:
        return frame_ids, frame_ids

    def gop(self, frame_id: int) -> Gop:
        return Gop(frame_id, 1, frame_id, frame_id + 1)


class PackedStills(StillStream):
    """Pictures that lie end to end in one source. `edges` has where each begins, and then the end."""

    def __init__(self, source: Source, config: CodecConfig, edges: Sequence[int]) -> None:
        self._source, self.config, self._edges = source, config, edges
        self.name, self.identity = source.name, f"{source.identity}|{config[:4]}"

    def __len__(self) -> int:
        return len(self._edges) - 1

    def fetch(self, spans: Sequence[tuple[int, int]]) -> list[Callable[[], Packets]]:
        edges = self._edges
        ranges = ([(edges[n], edges[n + 1] - edges[n]) for n in range(*span)] for span in spans)
        return [partial(self._packets, read) for read in fetch_ranges(self._source, ranges)]

    def _packets(self, read: Callable[[], list[Buffer]]) -> Packets:
        return Packets(self.config, read())
