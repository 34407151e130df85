"""Streams of pictures that each decode alone, such as image files and raw arrays."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.codecs.encodings import RAW, raw_picture
from framefeed.codecs.images import is_plain
from framefeed.codecs.stream import CodecConfig, Gop, Packets, Places, Stream
from framefeed.engine.fetch import fetch_ranges
from framefeed.lru import Lru
from framefeed.pixels.picture import Picture
from framefeed.process import ProcessLocal
from framefeed.storage.source import Buffer, Source

# For each stream, the images that have proved plain.
_plain_images: ProcessLocal[Lru[NDArray[np.bool_]]] = ProcessLocal(
    lambda: Lru(1 << 26, lambda images: 512 + len(images))
)


# Note [Marked frames]
# Earlier releases cached some images as other pictures than they give now, which `is_plain` tells. The keys
# have not changed, so that all other frames still hit. Instead, frames are now stored with a mark. One that
# lacks it is used only once its image has been read, and has proved plain.
class StillStream(Stream):
    """Frame n is packet n, and a keyframe. Unless `marks_frames` is turned off, packets are image files."""

    marks_frames = True

    def locate(self, frame_ids: IntArray) -> Places:
        return frame_ids, frame_ids

    def gop(self, frame_id: int) -> Gop:
        return Gop(frame_id, 1, frame_id, frame_id + 1)

    def vouch(self, spans: Sequence[tuple[int, int]]) -> list[Callable[[], bool]]:
        is_known = _plain_images.get().get(self.identity, lambda: np.zeros(len(self), bool))
        return [partial(self._is_plain, is_known, frame_id) for frame_id, _ in spans]

    def _is_plain(self, is_known: NDArray[np.bool_], frame_id: int) -> bool:
        if not is_known[frame_id]:
            is_known[frame_id] = is_plain(self.fetch([(frame_id, frame_id + 1)])[0]().data[0])
        return bool(is_known[frame_id])


class PackedStills(StillStream):
    """Pictures that lie end to end in one source. `edges` has where each begins, and then the end."""

    marks_frames = False  # No earlier release has cached them.

    def __init__(self, source: Source, config: CodecConfig, edges: Sequence[int]) -> None:
        self._source, self.config, self._edges = source, config, edges
        self.is_raw = config.codec == RAW and not source.is_remote
        self.name, self.identity = source.name, f"{source.identity}|{config[:4]}"

    def __len__(self) -> int:
        return len(self._edges) - 1

    def raw_frame(self, frame_id: int) -> Picture:
        begin, end = self._edges[frame_id], self._edges[frame_id + 1]
        return raw_picture(self.config, self._source.read(begin, end - begin))

    def fetch(self, spans: Sequence[tuple[int, int]]) -> list[Callable[[], Packets]]:
        edges = self._edges
        ranges = ([(edges[n], edges[n + 1] - edges[n]) for n in range(*span)] for span in spans)
        return [partial(self._packets, read) for read in fetch_ranges(self._source, ranges)]

    def _packets(self, read: Callable[[], list[Buffer]]) -> Packets:
        return Packets(self.config, read())
