"""Where a file's index comes from: the cache folder, its tables, or all of its packets."""

from framefeed.codecs.stream import StreamIndex
from framefeed.storage.read_ahead import ReadAhead
from framefeed.storage.source import Source
from framefeed.video.boxes import TopLevel
from framefeed.video.containers import claimed_index, starts_right, verified_index
from framefeed.video.index_file import UNCHECKED_FORMAT, load_index, save_index
from framefeed.video.verifier import IndexVerifier, is_plausible, odd_packets

# A smaller local file is read through again in less time than a helper takes to start.
MIN_STORED_BYTES = 1 << 24


def open_claims(source: Source, stream_index: int | None) -> IndexVerifier:
    """A remote file's index comes from the cache folder if it is there, and is put there if not."""
    key = f"{source.identity}#{stream_index}"
    is_stored, file = source.is_remote and source.is_versioned, ReadAhead(source)
    if _keeps_rebuilt(source) and (index := load_index(key)):
        return IndexVerifier(index)
    if is_stored and (index := load_index(key, UNCHECKED_FORMAT)) and is_plausible(index):
        if _starts_plainly(index) and not odd_packets(index):
            return IndexVerifier(index, is_start_checked=False)
        index = index if starts_right(TopLevel(source), index) else None
    else:
        index = claimed_index(file if source.is_remote else source, stream_index)
    if index is None:
        return IndexVerifier(stored_verified_index(source, stream_index, file))
    if is_stored:
        save_index(key, index)
    return IndexVerifier(index)


def _keeps_rebuilt(source: Source) -> bool:
    return source.is_versioned and (source.is_remote or source.size >= MIN_STORED_BYTES)


def _starts_plainly(index: StreamIndex) -> bool:
    """With a keyframe and then another picture, or in a codec that has nothing but keyframes."""
    return index.configs[0].codec in ("mjpeg", "png") or not index.start_of_packet[:2].any()


def stored_verified_index(
    source: Source, stream_index: int | None, file: ReadAhead | None = None
) -> StreamIndex:
    """It takes a pass over the file, so other processes and later runs find it in the cache folder."""
    key = f"{source.identity}#{stream_index}"
    is_stored = _keeps_rebuilt(source)
    index = load_index(key) if is_stored else None
    if index is None or not index.is_verified:
        index = verified_index(file or ReadAhead(source), stream_index)
        if is_stored:
            save_index(key, index)
    return index
