"""Indexes of video files, kept so that a file is not parsed again for each batch."""

from framefeed.codecs.stream import StreamIndex
from framefeed.errors import BadValueError, warn_of
from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.storage.source import Source
from framefeed.video.indexing import open_claims
from framefeed.video.stream import FileStream
from framefeed.video.verifier import IndexVerifier

FRAME_BYTES = 33
# This holds the indexes of 16 million frames.
MAX_INDEX_BYTES = 1 << 29
_OBJECT_BYTES = 4096


def index_cost(claims: IndexVerifier) -> int:
    return claims.nbytes + _OBJECT_BYTES


_indexes = ProcessLocal(lambda: Lru(MAX_INDEX_BYTES, index_cost))


def break_of(name: str, index: StreamIndex) -> BadValueError:
    return BadValueError(
        f"{name} is cut off or damaged at byte {index.broken_at}, so it ends after "
        f"{len(index.times_ns)} frames.",
        kind="cut_short",
        file=name,
        remedy="Copy the file again if it should have more.",
    )


def heed_break(source: Source, index: StreamIndex) -> None:
    if index.broken_at is not None:
        warn_of(break_of(source.name, index), stacklevel=5, category=RuntimeWarning)


def _opened(source: Source, stream_index: int | None, claims: IndexVerifier | None = None) -> IndexVerifier:
    claims = claims or open_claims(source, stream_index)
    heed_break(source, claims.index)
    return claims


def open_stream(source: Source, stream_index: int | None) -> FileStream:
    return FileStream(source, _opened(source, stream_index), stream_index)


def cached_stream(source: Source, opened: IndexVerifier | None = None) -> FileStream:
    """The default video stream of `source`, as it is now known. `opened` saves parsing it."""
    claims = _indexes.get().get(source.identity, lambda: _opened(source, None, opened))
    return FileStream(source, claims.successor or claims)


def peek_stream(source: Source) -> FileStream | None:
    claims = _indexes.get().peek(source.identity)
    return FileStream(source, claims.successor or claims) if claims else None
