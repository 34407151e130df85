"""A camera that is stored as an array, whole or in chunks. See Note [Slabs]."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from framefeed.arguments import IntArray
from framefeed.codecs.slabs import SLAB, PictureLayout, Slab, Tiles
from framefeed.codecs.stream import CodecConfig, Gop, Packets, Places, Stream
from framefeed.pixels.picture import Picture
from framefeed.storage.source import Buffer


class SlabStream(Stream):
    """Frame n is row n of the array, and packet n. A format sets `name` and `identity`, and reads the tiles.

    `slab_len` is the number of steps that must be decompressed together. It is 1 where a step can be read
    alone, whatever the chunks are. `compression` is for people, such as "gzip" or "raw".
    """

    def __init__(self, layout: PictureLayout, length: int, slab_len: int, compression: str) -> None:
        self.layout, self._length, self.slab_len = layout, length, slab_len
        _, height, width = layout.planes_shape
        self._config = CodecConfig(SLAB, compression.encode(), width, height)

    @abstractmethod
    def fetch_tiles(self, spans: Sequence[tuple[int, int]]) -> Sequence[Callable[[], Tiles]]:
        """Announce the reads of these (first, stop) ranges of frames, each of which lies in one slab.

        A decode thread makes each call, which waits for the bytes. It then asks the `Tiles` for the frames
        that it wants, in rising order, and those do the decompressing.
        """

    def read_tiles(self, frame_id: int) -> Sequence[Buffer]:
        """One frame's, here and now. A format may have a shorter way."""
        return self.fetch_tiles([(frame_id, frame_id + 1)])[0]()(frame_id)

    def raw_frame(self, frame_id: int) -> Picture:
        return self.layout.planes(self.read_tiles(frame_id))

    def __len__(self) -> int:
        return self._length

    def locate(self, frame_ids: IntArray) -> Places:
        return frame_ids, frame_ids if self.slab_len == 1 else frame_ids - frame_ids % self.slab_len

    def gop(self, frame_id: int) -> Gop:
        first = frame_id - frame_id % self.slab_len
        stop = min(first + self.slab_len, self._length)
        return Gop(first, stop - first, first, stop)

    def fetch(self, spans: Sequence[tuple[int, int]]) -> list[Callable[[], Packets]]:
        # A span is empty where a parked decoder has its packets already.
        reads = iter(self.fetch_tiles([(first, stop) for first, stop in spans if first < stop]))
        return [
            partial(self._packets, stop - first, next(reads) if first < stop else None)
            for first, stop in spans
        ]

    def _packets(self, count: int, read: Callable[[], Tiles] | None) -> Packets:
        packets: list[Any] = [Slab(self.layout, read())] * count if read else []
        return Packets(self._config, packets)
