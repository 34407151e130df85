"""What one file of a recording holds, and where, whatever its format."""

from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.formats.ros.chunks import ContainerError
from framefeed.formats.ros.messages import Schema
from framefeed.formats.ros.scan_cache import Record


@lru_cache(maxsize=1024)
def interned(schema: Schema) -> Schema:
    """All of a robot's recordings have the same schemas, and each helper process gets them all."""
    return schema


class Channel(NamedTuple):
    """One publisher's messages on a topic. ROS 1 calls it a connection."""

    topic: str
    encoding: str
    schema_id: int


class MessageIndex(NamedTuple):
    """Messages in file order: when each was logged, its chunk, and an offset that orders it in the chunk."""

    times_ns: IntArray
    chunks: NDArray[np.int32]
    offsets: NDArray[np.int32]

    @property
    def positions(self) -> IntArray:
        """Numbers that rise in file order, and compare with those of other topics."""
        return self.chunks.astype(np.int64) << 32 | self.offsets


def joined(parts: list[MessageIndex]) -> MessageIndex:
    """The messages of one part after those of another."""
    if len(parts) == 1:
        return parts[0]
    empty = MessageIndex(np.empty(0, np.int64), np.empty(0, np.int32), np.empty(0, np.int32))
    return MessageIndex(*map(np.concatenate, zip(empty, *parts)))


def merged(parts: list[MessageIndex]) -> MessageIndex:
    """The messages of all parts, in file order."""
    whole = joined(parts)
    _, chunks, offsets = whole
    if ((chunks[1:] > chunks[:-1]) | ((chunks[1:] == chunks[:-1]) & (offsets[1:] > offsets[:-1]))).all():
        return whole
    order = np.lexsort((offsets, chunks))
    return MessageIndex(whole.times_ns[order], chunks[order], offsets[order])


@dataclass
class FileIndex:
    """What a file holds, and where. It is stored in the cache of scans."""

    schemas: dict[int, Schema] = field(default_factory=dict)
    channels: dict[int, Channel] = field(default_factory=dict)
    used_channels: set[int] = field(default_factory=set)
    """The channels that have messages."""
    chunk_ranges: IntArray = field(default_factory=lambda: np.empty((0, 2), np.int64))
    """Each chunk's offset and length in the file. A chunk in two pieces has two of each."""
    messages: dict[int, MessageIndex] = field(default_factory=dict)
    """By channel, as far as they have been asked for. A scan finds them all."""
    is_scanned: bool = False
    """Whether it took a pass over the whole file."""
    fault: str = ""
    """What is wrong with the file's own index, if that is why."""
    unfinished_tail: tuple[int, int] | None = None
    """If the writer never finished: the end of what it wrote, and where the last whole record ends."""
    holes: list[tuple[int, int]] = field(default_factory=list)
    """Where an unfinished file has bytes that cannot be read, each from its start to its end."""

    @property
    def chunks_after_losses(self) -> list[int]:
        """The chunks before which messages may be missing. One may be the next file's first."""
        ends = [end for _, end in self.holes] + list(self.unfinished_tail or ())[:1]
        chunks: list[int] = self.chunk_ranges[:, 0].searchsorted(ends).tolist()
        return chunks

    def record(self) -> Record:
        header = {
            "schemas": [(number, each.name, each.encoding) for number, each in self.schemas.items()],
            "channels": list(self.channels.items()),
            "used_channels": sorted(self.used_channels),
            "placed_channels": list(self.messages),
            "is_scanned": self.is_scanned,
            "cut": self.unfinished_tail,
            "fault": self.fault,
        } | ({"holes": self.holes} if self.holes else {})
        texts = [np.frombuffer(each.data, np.uint8) for each in self.schemas.values()]
        columns: list[NDArray[Any]] = [column for each in self.messages.values() for column in each]
        return Record(header, [self.chunk_ranges, *texts, *columns])

    @classmethod
    def of_record(cls, record: Record) -> Self:
        header, arrays = record.header, iter(record.arrays[1:])
        return cls(
            {n: interned(Schema(name, form, next(arrays).tobytes())) for n, name, form in header["schemas"]},
            {number: Channel(*fields) for number, fields in header["channels"]},
            set(header["used_channels"]),
            record.arrays[0],
            {n: MessageIndex(next(arrays), next(arrays), next(arrays)) for n in header["placed_channels"]},
            header["is_scanned"],
            header["fault"],
            header["cut"] and tuple(header["cut"]),
            [tuple(each) for each in header.get("holes", ())],
        )


class IndexBuilder:
    """Collects a file's chunks and messages, in file order."""

    def __init__(self, index: FileIndex, ranges_a_chunk: int = 1) -> None:
        self.index, self._width = index, 2 * ranges_a_chunk
        self.ranges = array("q")
        self._columns: dict[int, tuple[array[int], ...]] = defaultdict(lambda: tuple(array(c) for c in "qii"))

    def add_chunk(self, *offsets_and_lengths: int) -> None:
        self.ranges.extend(offsets_and_lengths)

    def add_message(self, channel_id: int, time_ns: int, offset: int) -> None:
        """It lies in the last chunk."""
        times, chunks, offsets = self._columns[channel_id]
        times.append(time_ns)
        chunks.append(len(self.ranges) // self._width - 1)
        offsets.append(offset)

    def drop_last_message(self, channel_id: int) -> None:
        for column in self._columns[channel_id]:
            column.pop()

    def finish(self) -> FileIndex:
        index, columns = self.index, self._columns
        index.chunk_ranges = np.array(self.ranges, np.int64).reshape(-1, self._width)
        if index.holes:  # The definition of a channel may be lost in one.
            columns = {n: each for n, each in columns.items() if n in index.channels and each[0]}
        index.used_channels = set(columns)
        if unknown := index.used_channels - index.channels.keys():
            raise ContainerError(f"it has messages on channel {min(unknown)}, which it never defines")
        for channel_id, (times, *others) in sorted(columns.items()):
            chunks, offsets = (np.frombuffer(each, np.int32) for each in others)
            found = MessageIndex(np.frombuffer(times, np.int64), chunks, offsets)
            index.messages[channel_id] = merged([found])
        return index
