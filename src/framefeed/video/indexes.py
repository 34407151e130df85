"""Indexes of video files, kept so that a file is not parsed again for each batch."""

from framefeed.engine.index import StreamIndex
from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.storage.source import Source
from framefeed.video.stream import FileStream, index_video

# At 28 bytes a frame, this holds the indexes of 19 million frames.
MAX_INDEX_BYTES = 1 << 29
_OBJECT_BYTES = 4096


def index_cost(index: StreamIndex) -> int:
    return index.nbytes + _OBJECT_BYTES


_indexes = ProcessLocal(lambda: Lru(MAX_INDEX_BYTES, index_cost))


def cached_stream(source: Source) -> FileStream:
    """The default video stream of `source`."""
    return FileStream(source, _indexes.get().get(source.identity, lambda: index_video(source, None)))
