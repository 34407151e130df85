"""A bag's records, and the chunks that hold them."""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from framefeed.formats.ros.chunks import ContainerError, LimitError, check_size, decompressed, salvaged
from framefeed.formats.ros.index import Channel, FileIndex, interned
from framefeed.formats.ros.messages import Schema
from framefeed.storage.source import Buffer

MAGIC = b"#ROSBAG V2.0\n"
MESSAGE, BAG_HEADER, INDEX_DATA, CHUNK, CHUNK_INFO, CONNECTION = range(2, 8)
_LENGTH = struct.Struct("<I")
_MAX_HEADER_BYTES = 1 << 16


class Fields(dict[bytes, bytes]):
    """The `name=value` pairs of a record's header, or of a connection's data."""

    def __init__(self, data: Buffer) -> None:
        data, position = bytes(data), 0
        while position < len(data):
            end = position + 4 + int.from_bytes(data[position : position + 4], "little")
            name, equals, value = data[position + 4 : end].partition(b"=")
            if end > len(data) or not equals:
                raise ContainerError("a record's fields do not add up to its length")
            self[name], position = value, end

    def __missing__(self, name: bytes) -> bytes:
        raise ContainerError(f"a record lacks its field {name.decode()}")

    def number(self, name: bytes, size: int = 4) -> int:
        if len(value := self[name]) != size:
            raise ContainerError(f"a record's field {name.decode()} does not have {size} bytes")
        return int.from_bytes(value, "little")

    def text(self, name: bytes) -> str:
        return self[name].decode(errors="replace")

    @property
    def time_ns(self) -> int:
        nanoseconds, seconds = divmod(self.number(b"time", 8), 1 << 32)
        return seconds * 10**9 + nanoseconds


class Record(NamedTuple):
    """A record's header. Its data lies from `begin` to `end`, which may be past the end of a cut file."""

    opcode: int
    fields: Fields
    begin: int
    end: int


def read_record(read: Callable[[int, int], Buffer], position: int, size: int) -> Record:
    """`read(offset, length)` gives any of `size` bytes."""
    length = _LENGTH.unpack(read(position, 4))[0] if position + 4 <= size else size
    if (begin := position + length + 8) > size or length > _MAX_HEADER_BYTES:
        raise ContainerError("a record's header is cut off or damaged")
    head = read(position + 4, length + 4)
    fields = Fields(head[:length])
    return Record(fields.number(b"op", 1), fields, begin, begin + _LENGTH.unpack_from(head, length)[0])


def record_in(data: Buffer, position: int) -> Record:
    return read_record(lambda offset, length: data[offset : offset + length], position, len(data))


def walk(data: Buffer, position: int = 0) -> Iterator[tuple[int, Record, memoryview]]:
    """The offset, header and data of each record from `position` on."""
    data = memoryview(data)
    while position < len(data):
        if (record := record_in(data, position)).end > len(data):
            raise ContainerError("its records do not add up to its length")
        yield position, record, data[record.begin : record.end]
        position = record.end


def define(index: FileIndex, record: Record, data: Buffer) -> None:
    """Add a connection to the index, as a channel with a schema of its own."""
    number, said = record.fields.number(b"conn"), Fields(data)
    # The topic in the data is the publisher's. That in the header is the one that it was recorded as.
    channel = Channel(record.fields.text(b"topic"), "ros1", number)
    schema = interned(Schema(said.text(b"type"), "ros1msg", said.get(b"message_definition", b"")))
    known = index.channels.setdefault(number, channel), index.schemas.setdefault(number, schema)
    if known != (channel, schema):
        raise ContainerError(f"two different connections share id {number}")


def compression_of(chunk: Record) -> str:
    """It is empty for a chunk that is not compressed."""
    name = chunk.fields.text(b"compression")
    if name not in ("none", "lz4", "bz2"):
        kind = LimitError if name.isprintable() else ContainerError
        raise kind(f"a chunk's compression, {name[:40]!r}, is neither lz4 nor bz2")
    check_size("a chunk", max(chunk.end - chunk.begin, chunk.fields.number(b"size")))
    return name.removeprefix("none")


def unpacked(stored: Buffer) -> Buffer:
    """The records in a chunk record, or as many bytes of them as survive in one that was cut off.

    A part of a chunk that is not compressed is its own content.
    """
    if (chunk := record_in(stored, 0)).opcode != CHUNK:
        return stored
    data = memoryview(stored)[chunk.begin :]
    if chunk.end != len(stored):
        return salvaged(compression_of(chunk), data)
    return decompressed(compression_of(chunk), data, chunk.fields.number(b"size"))
