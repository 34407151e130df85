"""Reading and decompressing a container's bytes, within a limit of size."""

import bz2
from collections.abc import Iterator, Sequence
from contextlib import suppress

from framefeed.engine.fetch import fetch_ranges
from framefeed.storage.source import Buffer, Source

MAX_CHUNK_BYTES = 1 << 29
"""The limit for a chunk, stored or decompressed, and for anything else that is read whole."""
BLOCK_BYTES = 1 << 22
"""How much is read, or decompressed, at a time."""
# A read that fails gives nothing, so smaller ones save more of a chunk whose end is damaged.
_SALVAGE_BYTES = 1 << 12
_READS_AHEAD = 128


class ContainerError(Exception):
    """The file's structure is unsound. `Container` adds the file's name and the remedy."""


class LimitError(ContainerError):
    """The file may be sound, but it is past a stated limit."""


def check_size(what: str, size: int) -> None:
    if size > MAX_CHUNK_BYTES:
        raise LimitError(f"{what} takes {size} bytes, past the limit of {MAX_CHUNK_BYTES}")


def read_each(source: Source, ranges: Sequence[tuple[int, int]]) -> Iterator[Buffer]:
    """The bytes of each (offset, length) in the file. Slow storage fetches many at once."""
    for first in range(0, len(ranges), _READS_AHEAD):
        for complete in fetch_ranges(source, ([each] for each in ranges[first : first + _READS_AHEAD])):
            yield complete()[0]


def written_size(source: Source) -> int:
    """A crash can leave zeros for the last bytes written, and these may begin inside any record."""
    end, step = source.size, 1 << 12
    while True:
        begin = max(end - step, 0)
        if (kept := len(bytes(source.read(begin, end - begin)).rstrip(b"\0"))) or not begin:
            return begin + kept
        end, step = begin, min(4 * step, BLOCK_BYTES)


def decompressed(compression: str, data: Buffer, size: int | None = None) -> Buffer:
    """`compression` is "zstd", "lz4", "bz2" or empty, and `size` is the declared one, if there is one."""
    check_size("decompressed, it", size or 0)
    pieces = list(_pieces(compression, data, (MAX_CHUNK_BYTES if size is None else size) + 1, BLOCK_BYTES))
    check_size("decompressed, it", found := sum(map(len, pieces)))
    if size not in (None, found):
        raise ContainerError(f"it does not hold the {size} bytes that it declares")
    return pieces[0] if len(pieces) == 1 else b"".join(pieces)


def salvaged(compression: str, data: Buffer) -> Buffer:
    """As much as can be decompressed of data that was cut off."""
    pieces = []
    with suppress(ContainerError):
        for piece in _pieces(compression, data, MAX_CHUNK_BYTES, _SALVAGE_BYTES):
            pieces.append(piece)
    return b"".join(pieces)


def _pieces(compression: str, data: Buffer, limit: int, step: int) -> Iterator[Buffer]:
    """At most `limit` bytes, in pieces, so that memory follows the real size and not the declared one."""
    if not compression:
        yield data
    elif compression == "zstd":
        import zstandard

        reader = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True)
        try:
            while limit and (piece := reader.read(min(limit, step))):
                limit -= len(piece)
                yield piece
        except zstandard.ZstdError as error:
            raise ContainerError(str(error)) from None
    elif compression == "bz2":
        stream = bz2.BZ2Decompressor()
        try:
            while limit and not stream.eof and (piece := stream.decompress(data, min(limit, step))):
                data, limit = b"", limit - len(piece)
                yield piece
        except OSError:
            raise ContainerError("its bz2 data is damaged") from None
    else:
        import lz4.frame

        context, data = lz4.frame.create_decompression_context(), memoryview(data)
        try:
            while limit and len(data):
                piece, used, _ = lz4.frame.decompress_chunk(context, data, max_length=min(limit, step))
                if not piece and not used:
                    break
                data, limit = data[used:], limit - len(piece)
                yield piece
        except RuntimeError as error:
            raise ContainerError(str(error)) from None
