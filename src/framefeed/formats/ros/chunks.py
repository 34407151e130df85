"""From a chunk as it is stored to the records inside it."""

import zlib
from collections.abc import Iterator
from contextlib import suppress

from framefeed.formats.ros.records import CHUNK, MAX_RECORD_BYTES, PREFIX, Fields, RecordError
from framefeed.storage.source import Buffer

_PIECE_BYTES = 1 << 22
# A read that fails gives nothing, so smaller ones save more of a chunk whose end is damaged.
_SALVAGE_PIECE_BYTES = 1 << 12


class LimitError(RecordError):
    """Sound, perhaps, but past a stated limit."""


def check_size(what: str, size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise LimitError(f"{what} takes {size} bytes, past the limit of {MAX_RECORD_BYTES}")


def is_cut(stored: Buffer) -> bool:
    return bool(PREFIX.size + PREFIX.unpack_from(stored)[1] > len(stored))


def unpacked(stored: Buffer) -> Buffer:
    """The records in a chunk record, or as many bytes of them as survive in one that was cut off.

    A run of messages outside any chunk is its own content.
    """
    if stored[0] != CHUNK:
        return stored
    fields = Fields(memoryview(stored)[PREFIX.size :])
    fields.take(16)
    size, checksum, compression, length = fields.number(8), fields.number(4), fields.text(), fields.number(8)
    if compression not in ("", "zstd", "lz4"):
        raise LimitError(f"its compression, {compression[:40]!r}, is neither zstd nor lz4")
    if is_cut(stored):
        # Some writers fill the sizes in last, so these may be placeholders.
        data = memoryview(stored)[PREFIX.size + fields.position :][: length or None]
        pieces = []
        with suppress(RecordError):
            for piece in _inflate(compression, data, MAX_RECORD_BYTES, _SALVAGE_PIECE_BYTES):
                pieces.append(piece)
        return b"".join(pieces)
    check_size("decompressed, it", size)
    whole = list(_inflate(compression, fields.take(length), size + 1, _PIECE_BYTES))
    records = whole[0] if len(whole) == 1 else b"".join(whole)
    if len(records) != size:
        raise RecordError(f"it does not hold the {size} bytes that it declares")
    if checksum and zlib.crc32(records) != checksum:
        raise RecordError("its checksum does not match")
    return records


def _inflate(compression: str, data: memoryview, limit: int, step: int) -> Iterator[Buffer]:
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
            raise RecordError(str(error)) from None
    else:
        import lz4.frame

        context = lz4.frame.create_decompression_context()
        try:
            while limit and len(data):
                piece, used, _ = lz4.frame.decompress_chunk(context, data, max_length=min(limit, step))
                if not piece and not used:
                    break
                data, limit = data[used:], limit - len(piece)
                yield piece
        except RuntimeError as error:
            raise RecordError(str(error)) from None
