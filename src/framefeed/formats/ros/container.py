"""What a recording needs of one file, whatever its format.

A container holds messages on channels, and stores them in chunks, which are read whole. A format subclasses
`Container` and is listed in `bags.CONTAINERS`. All caching, decoding and numbering of messages is done here.
Where messages are no ranges of bytes, as in SQLite, a chunk is a run of them, and its range is empty.
"""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, ClassVar, NamedTuple, Self
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.codecs.stream import MAX_PACKETS
from framefeed.errors import BadValueError, counted, warn_of
from framefeed.formats.ros.messages import Decode, MessageError, Schema, decoder_for
from framefeed.formats.ros.scan_cache import Record, save_record
from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.storage import formats
from framefeed.storage.source import Buffer, Source

MAX_CHUNK_BYTES = 1 << 29
"""The limit for a chunk, stored or decompressed, and for anything else that is read whole."""
CACHED_CHUNK_BYTES = 16 << 20
"""For the decompressed chunks of all recordings in the process. Two are kept however large they are."""
_NO_SCHEMA = Schema("", "", b"")

_chunks: ProcessLocal[Lru[Buffer | str]] = ProcessLocal(
    lambda: Lru(CACHED_CHUNK_BYTES, lambda chunk: min(4096 + len(chunk), CACHED_CHUNK_BYTES // 2))
)
# Reads of chunks that have begun. Each lasts until it is used, or until nobody waits for it.
_prefetches: ProcessLocal[WeakValueDictionary[tuple[int, int], Callable[[], Buffer]]] = ProcessLocal(
    WeakValueDictionary
)


class ContainerError(Exception):
    """The file's structure is unsound. `Container` adds the file's name and the remedy."""


class LimitError(ContainerError):
    """The file may be sound, but it is past a stated limit."""


def check_size(what: str, size: int) -> None:
    if size > MAX_CHUNK_BYTES:
        raise LimitError(f"{what} takes {size} bytes, past the limit of {MAX_CHUNK_BYTES}")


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


def merged(parts: list[MessageIndex]) -> MessageIndex:
    """The messages of all parts, in file order."""
    empty = MessageIndex(np.empty(0, np.int64), np.empty(0, np.int32), np.empty(0, np.int32))
    whole = parts[0] if len(parts) == 1 else MessageIndex(*map(np.concatenate, zip(empty, *parts)))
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
    """Each chunk's offset and length in the file."""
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


class Container(ABC):
    """One file of a recording. Thread-safe, fork-safe, and pickles with the indexes that it has read.

    Args:
        source: The file, which begins with `MAGIC`.
        recording: The name of the file, or of the folder that it is a part of.
        key: What its index is stored under, if it can be stored.
        stored: Its index from the cache of scans, if that has one.
    """

    MAGIC: ClassVar[bytes]
    SUFFIX: ClassVar[str]
    NOUN: ClassVar[str]
    """What messages call such a file, with its article."""
    REPAIR: ClassVar[str]
    """The command that mends a damaged file."""
    SHRINK: ClassVar[str]
    """The remedy for a file that is past a limit."""

    def __init__(self, source: Source, recording: str, key: str | None, stored: FileIndex | None) -> None:
        self.source, self.name, self.key = source, source.name, key
        self._recording = recording
        self._by_topic: dict[str, MessageIndex] = {}
        self._channel_spans: dict[str, list[range]] = {}
        """For each topic with several channels, the message numbers from the first to the last of each."""
        self._decoders: ProcessLocal[dict[int, Decode]] = ProcessLocal(dict)
        self._token = uuid.uuid4().int
        with self._naming_errors():
            index = stored if stored and not self._is_outdated(stored) else self._read_index()
            self._set_index(index, is_stored=index is stored)
        self.topics: dict[str, list[int]] = {}
        """Each topic's channels. A publisher that starts again may get a new one."""
        for channel_id, channel in self.index.channels.items():
            self.topics.setdefault(channel.topic, []).append(channel_id)

    @abstractmethod
    def _read_index(self) -> FileIndex:
        """Read the file's own index, or scan the file. Its `messages` may be left for `_read_channel`."""

    @abstractmethod
    def _read_channel(self, channel_id: int) -> MessageIndex:
        """Find a channel's messages, for an index that was not scanned."""

    @abstractmethod
    def _stored_message(self, topic: str, number: int) -> tuple[int, int, Buffer]:
        """A message's channel, sequence number (0 where the format has none) and payload."""

    def _is_outdated(self, stored: FileIndex) -> bool:
        """Whether an earlier release stored less than the file holds."""
        return False

    def _unpacked(self, stored: Buffer) -> Buffer:
        """A chunk's content from its bytes in the file."""
        return stored

    def sequences(self, chunk: int, offset: int) -> Iterator[tuple[int, int]]:
        """The offset and sequence number of a chunk's messages from `offset` on, if it counts them."""
        return iter(())

    def _set_index(self, index: FileIndex, *, is_stored: bool = False) -> None:
        self.index = index
        self._stored_channels = len(index.messages) if is_stored else None
        if index.is_scanned:
            self.store_index()
        remedy = f"`{self.REPAIR}` writes a complete file."
        if index.fault:
            cause = f"{self.name} was read from end to end to find its messages, because {index.fault}."
            warn_of(BadValueError(cause, kind="no_summary", file=self.name, remedy=remedy), stacklevel=5)
        if index.unfinished_tail:
            written = index.unfinished_tail[0]
            zeros = f" of {self.source.size}" if written < self.source.size else ""
            holes = ", ".join(f"{begin} to {end}" for begin, end in index.holes[:8])
            holes = holes and f"It also has {counted(len(index.holes), 'hole')}, at bytes {holes}. "
            cause = (
                f"{self.name} was cut off at byte {written}{zeros}, with no footer. "
                f"{holes}The messages that can be recovered are read."
            )
            warn_of(BadValueError(cause, kind="cut_short", file=self.name, remedy=remedy), stacklevel=5)

    def store_index(self) -> None:
        """Spare later runs the indexes that have been read."""
        if self._stored_channels != len(self.index.messages):
            self._stored_channels = len(self.index.messages)
            save_record("layout", self.key, *self.index.record(), self._recording)

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except LimitError as error:
            raise self.refusal(self.name, str(error), "too_large", self.SHRINK) from None
        except ContainerError as error:
            raise self.refusal(
                self.name, str(error), "damaged", f"Rewrite it with `{self.REPAIR}`."
            ) from None

    @classmethod
    def refusal(cls, name: str, cause: str, kind: str, remedy: str) -> BadValueError:
        return BadValueError(
            f"{name} cannot be read as {cls.NOUN}: {cause}.", kind=kind, file=name, remedy=remedy
        )

    def check_count(self, name: str, topic: str, count: int) -> None:
        if count > MAX_PACKETS:
            raise self.refusal(
                name, f"{topic!r} is past the limit of {MAX_PACKETS} messages", "too_large", self.SHRINK
            )

    def _schema(self, channel_id: int) -> Schema:
        return self.index.schemas.get(self.index.channels[channel_id].schema_id, _NO_SCHEMA)

    def type_names(self, topic: str) -> set[str]:
        """The schema names of those channels of the topic that have messages."""
        return {
            self._schema(each).name for each in self.topics.get(topic, ()) if each in self.index.used_channels
        }

    def messages(self, topic: str) -> MessageIndex:
        """Where a topic's messages lie. A topic that the file lacks has none."""
        if topic not in self._by_topic:
            with self._naming_errors():
                parts = list(map(self._channel_messages, self.topics.get(topic, ())))
                self.check_count(self.name, topic, sum(len(part.times_ns) for part in parts))
                whole = merged(parts)
                if whole.times_ns.min(initial=0) < 0:
                    raise ContainerError(f"a log time of {topic!r} does not fit a signed 64-bit integer")
            ends = [part.positions[[0, -1]] for part in parts if len(parts) > 1 and len(part.times_ns)]
            spans = whole.positions.searchsorted(ends).tolist() if ends else []
            self._channel_spans[topic] = [range(first, last + 1) for first, last in spans]
            self._by_topic.setdefault(topic, whole)
        return self._by_topic[topic]

    def _channel_messages(self, channel_id: int) -> MessageIndex:
        if channel_id not in (index := self.index).messages and not index.is_scanned:
            index.messages.setdefault(channel_id, self._read_channel(channel_id))  # It may set a new index.
        return self.index.messages.get(channel_id, merged([]))

    def span_ns(self) -> tuple[int, int] | None:
        """The first and last log time, if it has any message."""
        times = [each for topic in self.topics if len(each := self.messages(topic).times_ns)]
        if not times:
            return None
        return min(int(each.min()) for each in times), max(int(each.max()) for each in times)

    def channels_overlap(self, topic: str, number: int) -> bool:
        """Whether a message lies where two channels take turns on its topic."""
        self.messages(topic)
        spans = self._channel_spans[topic]
        return len(spans) > 1 and sum(number in span for span in spans) > 1

    def message(self, topic: str, number: int) -> tuple[str, Any, int]:
        """The schema name, decoded content and `sequence` of a topic's nth message, or a `MessageError`."""
        channel_id, sequence, payload = self._stored_message(topic, number)
        schema, decoders = self._schema(channel_id), self._decoders.get()
        if channel_id not in decoders:
            decoders[channel_id] = decoder_for(schema, self.index.channels[channel_id].encoding)
        try:
            return schema.name, decoders[channel_id](payload), sequence
        except MessageError as error:
            raise formats.wrong_message(payload, self.name, self.NOUN) or error from None

    def sequence(self, topic: str, number: int) -> int:
        """The number that the writer gave a message, or a `MessageError`."""
        return self._stored_message(topic, number)[1]

    def chunk(self, chunk: int) -> memoryview:
        """A chunk's content, or a `MessageError`."""
        data = _chunks.get().get((self._token, chunk), partial(self._load, chunk))
        if isinstance(data, str):
            raise MessageError(data)
        return memoryview(data)

    def _load(self, chunk: int) -> Buffer | str:
        """A chunk's content, or what is wrong with it, which is as worth caching."""
        offset, length = self.index.chunk_ranges[chunk].tolist()
        try:
            check_size("it", length)
            complete = _prefetches.get().pop((self._token, chunk), None)
            return self._unpacked(complete() if complete else self.source.read(offset, length))
        except ContainerError as error:
            return f"the chunk at byte {offset} cannot be read: {error}"

    def prefetch(self, chunk: int) -> object:
        """Set slow storage fetching a chunk that is not in memory, for as long as the result is kept."""
        key, (offset, length) = (self._token, chunk), self.index.chunk_ranges[chunk].tolist()
        if not 0 < length <= MAX_CHUNK_BYTES or _chunks.get().peek(key) is not None:
            return None
        prefetches = _prefetches.get()
        return prefetches.get(key) or prefetches.setdefault(key, self.source.start_read(offset, length))
