"""Indexes of video files, kept so that a file is not parsed again for each batch."""

import warnings

from framefeed.engine.index import StreamIndex
from framefeed.errors import printable
from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.storage.read_ahead import ReadAhead
from framefeed.storage.source import Source
from framefeed.video.index_file import load_index, save_index
from framefeed.video.stream import FileStream, index_video

FRAME_BYTES = 28
# This holds the indexes of 19 million frames.
MAX_INDEX_BYTES = 1 << 29
_OBJECT_BYTES = 4096


def index_cost(index: StreamIndex) -> int:
    return index.nbytes + _OBJECT_BYTES


_indexes = ProcessLocal(lambda: Lru(MAX_INDEX_BYTES, index_cost))


def break_of(name: str, index: StreamIndex) -> str:
    return (
        f"{name} is cut off or damaged at byte {index.broken_at}, so it ends after "
        f"{len(index.times_ns)} frames. Copy the file again if it should have more."
    )


def stored_index(source: Source, stream_index: int | None) -> StreamIndex:
    index = _load_or_build(source, stream_index)
    if index.broken_at is not None:
        warnings.warn(printable(break_of(source.name, index)), RuntimeWarning, stacklevel=3)
    return index


def _load_or_build(source: Source, stream_index: int | None) -> StreamIndex:
    """A remote file's index comes from the cache folder if it is there, and is put there if not."""
    if not source.is_remote:
        return index_video(source, stream_index)
    key = f"{source.identity}#{stream_index}"
    if (index := load_index(key) if source.is_versioned else None) is None:
        index = index_video(ReadAhead(source), stream_index)
        if source.is_versioned:
            save_index(key, index)
    return index


def cached_stream(source: Source) -> FileStream:
    """The default video stream of `source`."""
    return FileStream(source, _indexes.get().get(source.identity, lambda: stored_index(source, None)))
