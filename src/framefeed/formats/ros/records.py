"""MCAP's records, as https://mcap.dev/spec lays them out.

The `mcap` package reads whole records into objects and cannot read a message index by itself, refuse a
chunk before allocating it, or salvage a cut one. So the few records that matter are read here.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.storage.source import Buffer

MAGIC = b"\x89MCAP0\r\n"
HEADER, FOOTER, SCHEMA, CHANNEL, MESSAGE, CHUNK, MESSAGE_INDEX, CHUNK_INDEX = range(1, 9)
STATISTICS, DATA_END = 0x0B, 0x0F

PREFIX = struct.Struct("<BQ")
"""Every record's opcode, and the length of its body."""
MESSAGE_HEAD = struct.Struct("<HIQQ")
"""Channel, sequence number, log time and publish time. The payload follows."""
INDEX_ENTRY = np.dtype([("time_ns", "<i8"), ("offset", "<i8")])

MAX_RECORD_BYTES = 1 << 29
"""The limit for a chunk, stored or decompressed, for a message outside chunks, and for the summary."""


class RecordError(Exception):
    """The file's structure is unsound. The caller adds the file's name and the remedy."""


class Fields:
    """Reads a record's fields in order. Later versions of the format may add more at the end."""

    def __init__(self, body: Buffer) -> None:
        self._body = memoryview(body)
        self.position = 0

    def take(self, size: int) -> memoryview:
        begin, self.position = self.position, self.position + size
        if self.position > len(self._body):
            raise RecordError("a record is shorter than its fields")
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
            raise RecordError("a record's table ends inside an entry")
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
        raise RecordError("its records do not add up to its length")


class Schema(NamedTuple):
    name: str
    encoding: str
    data: bytes


NO_SCHEMA = Schema("", "", b"")


@lru_cache(maxsize=1024)
def interned(schema: Schema) -> Schema:
    """All of a robot's recordings have the same ones, and each helper process gets them all."""
    return schema


class Channel(NamedTuple):
    topic: str
    encoding: str
    schema_id: int


@dataclass
class Definitions:
    """The schemas and channels met so far, by id."""

    schemas: dict[int, Schema] = field(default_factory=dict)
    channels: dict[int, Channel] = field(default_factory=dict)

    def add(self, opcode: int, body: Buffer) -> None:
        fields = Fields(body)
        number = fields.number(2)
        if opcode == SCHEMA:
            schema = interned(Schema(fields.text(), fields.text(), bytes(fields.sized())))
            agrees = self.schemas.setdefault(number, schema) == schema
        else:
            schema_id = fields.number(2)
            channel = Channel(fields.text(), fields.text(), schema_id)
            agrees = self.channels.setdefault(number, channel) == channel
        if not agrees:
            raise RecordError(
                f"two different {'schemas' if opcode == SCHEMA else 'channels'} share id {number}"
            )

    def schema_of(self, channel_id: int) -> Schema:
        return self.schemas.get(self.channels[channel_id].schema_id, NO_SCHEMA)


class Places(NamedTuple):
    """Messages in file order: when each was logged, its chunk, and its offset in the chunk's records."""

    times_ns: IntArray
    chunks: NDArray[np.int32]
    offsets: NDArray[np.int32]


def merged(parts: list[Places]) -> Places:
    """The messages of all parts, in file order."""
    empty = Places(np.empty(0, np.int64), np.empty(0, np.int32), np.empty(0, np.int32))
    whole = parts[0] if len(parts) == 1 else Places(*map(np.concatenate, zip(empty, *parts)))
    _, chunks, offsets = whole
    if ((chunks[1:] > chunks[:-1]) | ((chunks[1:] == chunks[:-1]) & (offsets[1:] > offsets[:-1]))).all():
        return whole
    order = np.lexsort((offsets, chunks))
    return Places(whole.times_ns[order], chunks[order], offsets[order])
