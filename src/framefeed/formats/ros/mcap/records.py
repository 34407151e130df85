"""MCAP's records, as https://mcap.dev/spec lays them out, and the chunks that hold them.

The `mcap` package reads whole records into objects and cannot read a message index by itself, refuse a
chunk before allocating it, or salvage a cut one. So the few records that matter are read here.
"""

import struct
import zlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from framefeed.formats.ros.chunks import ContainerError, LimitError, decompressed, salvaged
from framefeed.formats.ros.index import Channel, FileIndex, interned
from framefeed.formats.ros.messages import Schema
from framefeed.storage.source import Buffer, Source

MAGIC = b"\x89MCAP0\r\n"
HEADER, FOOTER, SCHEMA, CHANNEL, MESSAGE, CHUNK, MESSAGE_INDEX, CHUNK_INDEX = range(1, 9)
STATISTICS, DATA_END = 0x0B, 0x0F

PREFIX = struct.Struct("<BQ")
"""Every record's opcode, and the length of its body."""
MESSAGE_HEAD = struct.Struct("<HIqq")
"""Channel, sequence number, log time and publish time. The payload follows."""
INDEX_ENTRY = np.dtype([("time_ns", "<i8"), ("offset", "<i8")])


class Fields:
    """Reads a record's fields in order. Later versions of the format may add more at the end."""

    def __init__(self, body: Buffer) -> None:
        self._body = memoryview(body)
        self.position = 0

    def take(self, size: int) -> memoryview:
        begin, self.position = self.position, self.position + size
        if self.position > len(self._body):
            raise ContainerError("a record is shorter than its fields")
        return self._body[begin : self.position]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def sized(self) -> memoryview:
        return self.take(self.number(4))

    def text(self) -> str:
        return str(self.sized(), "utf-8", "replace")

    def table(self, entry: np.dtype[np.void]) -> NDArray[np.void]:
        data = self.sized()
        if len(data) % entry.itemsize:
            raise ContainerError("a record's table ends inside an entry")
        return np.frombuffer(data, entry)


def walk(data: Buffer, *, may_be_cut: bool = False) -> Iterator[tuple[int, int, memoryview]]:
    """The offset, opcode and body of each record in `data`."""
    view, position = memoryview(data), 0
    while position + PREFIX.size <= len(view):
        opcode, length = PREFIX.unpack_from(view, position)
        end = position + PREFIX.size + length
        if end > len(view) or not opcode:
            break
        yield position, opcode, view[position + PREFIX.size : end]
        position = end
    if position < len(view) and not may_be_cut:
        raise ContainerError("its records do not add up to its length")


def define(index: FileIndex, opcode: int, body: Buffer) -> None:
    """Add a schema or a channel to the index."""
    fields = Fields(body)
    number = fields.number(2)
    if opcode == SCHEMA:
        schema = interned(Schema(fields.text(), fields.text(), bytes(fields.sized())))
        agrees = index.schemas.setdefault(number, schema) == schema
    else:
        schema_id = fields.number(2)
        channel = Channel(fields.text(), fields.text(), schema_id)
        agrees = index.channels.setdefault(number, channel) == channel
    if not agrees:
        records = "schemas" if opcode == SCHEMA else "channels"
        raise ContainerError(f"two different {records} share id {number}")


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
        kind = LimitError if compression.isprintable() else ContainerError
        raise kind(f"its compression, {compression[:40]!r}, is neither zstd nor lz4")
    if is_cut(stored):
        # Some writers fill the sizes in last, so these may be placeholders.
        return salvaged(compression, memoryview(stored)[PREFIX.size + fields.position :][: length or None])
    records = decompressed(compression, fields.take(length), size)
    if checksum and zlib.crc32(records) != checksum:
        raise ContainerError("its checksum does not match")
    return records


class BufferedReader:
    """Forward reads of a file through one buffer."""

    def __init__(self, source: Source, block_bytes: int) -> None:
        self._source, self.size = source, source.size
        self._block_bytes = block_bytes
        self._begin = 0
        self._data = memoryview(b"")

    def read(self, offset: int, length: int) -> memoryview:
        """These bytes, or fewer at the end of the file."""
        size = self.size
        end, held_end = min(offset + length, size), self._begin + len(self._data)
        if end > held_end or offset < self._begin:
            kept = self._data[offset - self._begin :] if self._begin <= offset < held_end else b""
            begin = offset + len(kept)
            more = self._source.read(begin, min(max(end - begin, self._block_bytes), size - begin))
            self._begin, self._data = offset, memoryview(b"".join([kept, more]) if len(kept) else more)
        return self._data[offset - self._begin : end - self._begin]

    def prefix(self, offset: int) -> tuple[int, int]:
        """The opcode and the end of the record here. The opcode is 0 where there is no record."""
        if offset + PREFIX.size > self.size:
            return 0, offset
        opcode, length = PREFIX.unpack(self.read(offset, PREFIX.size))
        return opcode, offset + PREFIX.size + length
