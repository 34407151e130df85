"""Where a bag's messages lie: from the bag's own index, or else from one pass over its bytes."""

import re
import struct
from contextlib import suppress
from typing import TypeAlias

from framefeed.formats.ros.chunks import (
    BLOCK_BYTES,
    ContainerError,
    LimitError,
    check_size,
    read_each,
    written_size,
)
from framefeed.formats.ros.index import FileIndex, IndexBuilder
from framefeed.formats.ros.ros1 import records
from framefeed.formats.ros.ros1.records import Record, compression_of, read_record, record_in, walk
from framefeed.storage.read_ahead import ReadAhead
from framefeed.storage.source import Buffer, Source

_Entry: TypeAlias = tuple[int, int, int]
"""A message's offset in its chunk, its connection and its log time."""

# In a chunk that is not compressed, the messages that begin within so many bytes are read together.
_PART_BYTES = 1 << 15
_COUNT, _INDEX_ENTRY = struct.Struct("<II"), struct.Struct("<III")
_INDEX_HEADER_BYTES = 55
_CHUNK_HEADER_BYTES = 49
_CHUNK_OPCODE = re.compile(b"\4\0\0\0op=\5")


def stated_index(source: Source, header: Record) -> FileIndex:
    """From the list at the bag's end, and one small read for each chunk."""
    builder, index_start = IndexBuilder(FileIndex()), header.fields.number(b"index_pos", 8)
    check_size("its index", source.size - index_start)
    chunks = []
    for _, record, data in walk(source.read(index_start, source.size - index_start)):
        if record.opcode == records.CONNECTION:
            records.define(builder.index, record, data)
        elif record.opcode == records.CHUNK_INFO and not len(data) % _COUNT.size:
            chunks.append((record.fields.number(b"chunk_pos", 8), dict(_COUNT.iter_unpack(data))))
        else:
            raise ContainerError("its index holds a record that does not belong there")
    if len(chunks) != header.fields.number(b"chunk_count"):
        raise ContainerError("its index does not list as many chunks as its header counts")
    chunks.sort(key=lambda chunk: chunk[0])
    starts = [*(position for position, _ in chunks), index_start]
    # Each chunk is followed by its index data. One read takes that, and the header of the next chunk.
    tails = [0, *(sum(_INDEX_HEADER_BYTES + _INDEX_ENTRY.size * n for n in c.values()) for _, c in chunks)]
    if starts[0] != header.end or any(a >= b - tail for a, b, tail in zip(starts, starts[1:], tails[1:])):
        raise ContainerError("its index lists chunks that cannot lie where it says")
    check_size("a chunk's index", max(tails))
    ranges = [(at - n, n + min(_CHUNK_HEADER_BYTES, source.size - at)) for at, n in zip(starts, tails)]
    seams = read_each(source, ranges)
    head = next(seams)
    for (position, counts), seam, tail, following in zip(chunks, seams, tails[1:], starts[1:]):
        chunk, head = record_in(head, 0), seam[tail:]
        if chunk.opcode != records.CHUNK or position + chunk.end != following - tail:
            raise ContainerError(f"the chunk at byte {position} is not where its index says")
        entries = _listed_entries(seam[:tail], counts, chunk.fields.number(b"size"))
        if entries is None:
            entries = _found_entries(builder.index, source.read(position, chunk.end))
        _add_chunk(builder, position, chunk, entries)
    return builder.finish()


def _listed_entries(index_data: Buffer, counts: dict[int, int], size: int) -> list[_Entry] | None:
    """A chunk's messages by its index data. None if only the chunk itself can tell their order.

    The entries are sorted by time. No checksum covers them, and a wrong offset would give its neighbours the
    wrong numbers. So they are believed only where the offsets rise too.
    """
    entries: list[_Entry] = []
    for _, record, data in walk(index_data):
        connection = record.fields.number(b"conn")
        if record.opcode != records.INDEX_DATA or len(data) != _INDEX_ENTRY.size * counts.pop(connection, -1):
            raise ContainerError("a chunk's index data disagrees with its counts of messages")
        own = [(at, connection, s * 10**9 + ns) for s, ns, at in _INDEX_ENTRY.iter_unpack(data)]
        if own != sorted(own):
            return None
        entries += own
    entries.sort()
    is_sound = len({entry[0] for entry in entries}) == len(entries) and (not entries or entries[-1][0] < size)
    return entries if is_sound else None


def _found_entries(index: FileIndex, stored: Buffer, *, may_be_cut: bool = False) -> list[_Entry]:
    """A chunk's messages by its content. The connections that it defines are added to the index."""
    content, entries, end = records.unpacked(stored), list[_Entry](), 0
    with suppress(*[ContainerError] * may_be_cut):
        for offset, record, data in walk(content):
            if record.opcode == records.CONNECTION:
                records.define(index, record, data)
            elif record.opcode == records.MESSAGE:
                entries.append((offset, record.fields.number(b"conn"), record.fields.time_ns))
            else:
                raise ContainerError("a chunk holds a record that does not belong there")
            end = record.end
    # Zeros in place of the next record may begin inside the last message.
    return entries[:-1] if content[end : end + 4] == bytes(4) else entries


def _add_chunk(builder: IndexBuilder, position: int, chunk: Record, entries: list[_Entry]) -> None:
    """`chunk` counts its offsets from `position`. If it is not compressed, it is added in parts."""
    if compression_of(chunk):
        builder.add_chunk(position, chunk.end)
        for offset, connection, time_ns in entries:
            builder.add_message(connection, time_ns, offset)
        return
    position, size, first = position + chunk.begin, chunk.end - chunk.begin, -1
    if entries and entries[-1][0] >= size:
        raise ContainerError(f"the chunk before byte {position} is shorter than it declares")
    for offset, connection, time_ns in entries:
        if offset // _PART_BYTES != first // _PART_BYTES:
            if first >= 0:
                builder.ranges[-1] = offset - first
            builder.add_chunk(position + offset, size - offset)
            first = offset
        builder.add_message(connection, time_ns, offset - first)


def scanned_index(source: Source, header: Record, fault: str) -> FileIndex:
    """`fault` is what is wrong with the bag's own index. It is empty if the bag ends before that."""
    builder = IndexBuilder(index := FileIndex(is_scanned=True, fault=fault))
    reader, position, size = ReadAhead(source), header.end, source.size if fault else written_size(source)
    while position < size:
        try:
            position = _scan_record(builder, reader, position, size)
        except LimitError:
            raise
        except ContainerError as error:
            resumed = _next_chunk(reader, position, size)
            if reader.read(position, min(len(records.MAGIC), size - position)) == records.MAGIC:
                raise ContainerError(f"another bag follows the end of its data, at byte {position}") from None
            if fault and (resumed or position < header.fields.number(b"index_pos", 8)):
                raise ContainerError(f"the record at byte {position} cannot be read: {error}") from None
            if not resumed:
                _add_cut_chunk(builder, reader, position, size)
                break
            index.holes.append((position, resumed))
            position = resumed
    index.unfinished_tail = None if fault else (size, min(position, size))
    return builder.finish()


def _scan_record(builder: IndexBuilder, source: Source, position: int, size: int) -> int:
    """Add the record's messages if it is a chunk, and give its end."""
    record = read_record(source.read, position, size)
    # A recorder fills in a chunk's length last.
    if record.end > size or (record.opcode == records.CHUNK and record.end == record.begin):
        raise ContainerError("it is unfinished")
    if record.opcode == records.CHUNK:
        compression_of(record)
        stored = source.read(position, record.end - position)
        _add_chunk(builder, position, record_in(stored, 0), _found_entries(builder.index, stored))
    elif record.opcode not in (records.INDEX_DATA, records.CONNECTION, records.CHUNK_INFO):
        raise ContainerError("it is of no known kind")
    return record.end


def _add_cut_chunk(builder: IndexBuilder, source: Source, position: int, size: int) -> None:
    """Add the whole messages of the chunk in which the file ends, if that is what lies here."""
    if chunk := _chunk_at(source, position, size):
        end = size if chunk.end == chunk.begin else min(chunk.end, size)
        check_size("its last chunk", end - position)
        with suppress(ContainerError):
            stored = source.read(position, end - position)
            entries = _found_entries(builder.index, stored, may_be_cut=True)
            _add_chunk(builder, position, record_in(stored, 0)._replace(end=len(stored)), entries)


def _chunk_at(source: Source, position: int, size: int) -> Record | None:
    with suppress(ContainerError):
        record = read_record(source.read, position, min(size, position + _CHUNK_HEADER_BYTES))
        return record if record.opcode == records.CHUNK else None
    return None


def _next_chunk(source: Source, after: int, size: int) -> int | None:
    """Writers differ in the order of a header's fields, so a chunk begins a little before its opcode."""
    for block in range(after, size, BLOCK_BYTES):
        for found in _CHUNK_OPCODE.finditer(source.read(block, min(BLOCK_BYTES + 8, size - block))):
            opcode_at = block + found.start()
            for position in range(max(after + 1, opcode_at - _CHUNK_HEADER_BYTES), opcode_at):
                if _chunk_at(source, position, size):
                    return position
    return None
