"""A video in parts that begin at keyframes, so that no two of them decode the same GOP."""

from collections.abc import Iterator

import numpy as np

from framefeed.arguments import IntArray
from framefeed.counters import Counters
from framefeed.engine.engine import Engine
from framefeed.pixels.convert import Size
from framefeed.storage.source import Source
from framefeed.video.frames import Frames
from framefeed.video.indexes import cached_stream
from framefeed.video.video import Video


def _whole_gops(starts: IntArray, stop: int, block_rows: int) -> Iterator[IntArray]:
    """The rows from the first of `starts` to `stop`, in blocks that are cut at those starts alone."""
    edges, at = np.append(starts, stop), 0
    while at < len(starts):
        after = max(at + 1, int(edges.searchsorted(edges[at] + block_rows, "right")) - 1)
        yield np.arange(edges[at], edges[after])
        at = after


def video_part(file: Source, part: int, parts: int, size: Size | None, block_rows: int) -> Iterator[Frames]:
    """The blocks of one of `parts` about equal parts, decoded on one core."""
    video = Video._of_stream(cached_stream(file), Engine(1, Counters()))
    edges = np.append(video.keyframes, len(video))
    first, stop = edges.searchsorted([len(video) * part // parts, len(video) * (part + 1) // parts])
    for frame_ids in _whole_gops(edges[first:stop], int(edges[stop]), block_rows):
        yield video.frames_at_indices(frame_ids, size)
