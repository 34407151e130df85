"""What a recording needs of one file, whatever its format.

A container holds messages on channels, and stores them in chunks, which are read whole. A format subclasses
`Container` and is listed in `bags.CONTAINERS`. All caching, decoding and numbering of messages is done here.

Note [Wanted images]
A batch is decoded camera by camera, and its cameras share chunks. These are too many to stay in the cache
from one camera to the next. So the images that a batch wants are noted for each chunk, and whoever reads one
of them copies out the others. Each chunk is then read and decompressed once.
"""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, TypeAlias
from weakref import WeakValueDictionary

from framefeed.codecs.stream import MAX_PACKETS
from framefeed.engine.fetch import fetch_ranges
from framefeed.errors import BadValueError, Translating, counted, warn_of
from framefeed.executor import CancellableLock
from framefeed.formats.ros.chunks import MAX_CHUNK_BYTES, ContainerError, LimitError, check_size, decompressed
from framefeed.formats.ros.index import FileIndex, MessageIndex, merged
from framefeed.formats.ros.messages import Decode, MessageError, Schema, decoder_for, installed_schemas
from framefeed.formats.ros.scan_cache import save_record
from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.storage.formats import ZSTD_MAGIC
from framefeed.storage.source import Buffer, Source

CACHED_CHUNK_BYTES = 16 << 20
"""For the decompressed chunks of all recordings in the process. Two are kept however large they are."""
_NO_SCHEMA = Schema("", "", b"")

_chunks: ProcessLocal[Lru[Buffer | str]] = ProcessLocal(
    lambda: Lru(CACHED_CHUNK_BYTES, lambda chunk: min(4096 + len(chunk), CACHED_CHUNK_BYTES // 2))
)

StoredMessage: TypeAlias = tuple[int, int, Buffer]
"""A message's channel, sequence number (0 where the format has none) and payload."""


@dataclass
class _WantedChunk:
    """It lasts for as long as anyone who will read the chunk keeps it."""

    complete: Callable[[], list[Buffer]] | None = None
    """The read that slow storage has begun, until it is used."""
    images: dict[tuple[str, int], StoredMessage | None] = field(default_factory=dict)
    """By topic and number. See Note [Wanted images]."""
    lock: CancellableLock = field(default_factory=CancellableLock)
    content: Buffer | None = None
    """The chunk while its images are copied, since other threads may push it out of the cache."""


_wanted: ProcessLocal[WeakValueDictionary[tuple[int, int], _WantedChunk]] = ProcessLocal(WeakValueDictionary)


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
    STORED_AS: ClassVar[str]
    """The name, with its version, of its indexes in the cache of scans."""
    ENDING: ClassVar[str] = "footer"
    """What a file lacks if its writer never finished."""

    def __init__(self, source: Source, recording: str, key: str | None, stored: FileIndex | None) -> None:
        self.source, self.name, self.key = source, source.name, key
        self._recording = recording
        self._by_topic: dict[str, MessageIndex] = {}
        self._channel_spans: dict[str, list[range]] = {}
        """For each topic with several channels, the message numbers from the first to the last of each."""
        self._decoders: ProcessLocal[dict[int, tuple[str, bool, Decode]]] = ProcessLocal(dict)
        """By channel: its schema's name, whether it is in CDR, and its decoder."""
        self._has_wanted_images = False
        self._token = uuid.uuid4().int
        with self._naming_errors():
            index = stored if stored and not self._is_outdated(stored) else self._read_index()
            self._set_index(index, is_stored=index is stored)
        self.installed_schemas = installed_schemas(self.index.schemas)
        """The user's definitions of the types that the file only names."""
        self.topics: dict[str, list[int]] = {}
        """Each topic's channels. A publisher that starts again may get a new one."""
        for channel_id, channel in self.index.channels.items():
            self.topics.setdefault(channel.topic, []).append(channel_id)

    @abstractmethod
    def _read_index(self) -> FileIndex:
        """Read the file's own index, or scan the file. Its `messages` may be left for `_read_channel`."""

    @abstractmethod
    def _stored_message(self, topic: str, number: int) -> StoredMessage:
        """A topic's nth message. It may raise a `MessageError` or a `ContainerError`."""

    def _read_channel(self, channel_id: int) -> MessageIndex:
        """Find a channel's messages, if `_read_index` leaves that for later."""
        return merged([])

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
        if index.is_scanned or index.messages:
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
                f"{self.name} was cut off at byte {written}{zeros}, with no {self.ENDING}. "
                f"{holes}The messages that can be recovered are read."
            )
            warn_of(BadValueError(cause, kind="cut_short", file=self.name, remedy=remedy), stacklevel=5)

    def store_index(self) -> None:
        """Spare later runs the indexes that have been read."""
        if self._stored_channels != len(self.index.messages):
            self._stored_channels = len(self.index.messages)
            save_record(self.STORED_AS, self.key, *self.index.record(), self._recording)

    def _naming_errors(self) -> Translating[ContainerError]:
        return Translating(ContainerError, self._named)

    def _named(self, error: Exception) -> BadValueError:
        if isinstance(error, LimitError):
            return self.refusal(self.name, str(error), "too_large", self.SHRINK)
        return self.refusal(self.name, str(error), "damaged", f"Rewrite it with `{self.REPAIR}`.")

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
        schema_id = self.index.channels[channel_id].schema_id
        return self.installed_schemas.get(schema_id) or self.index.schemas.get(schema_id, _NO_SCHEMA)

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
                whole = parts[0] if len(parts) == 1 else merged(parts)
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
        return self.index.messages.get(channel_id) or merged([])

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
        try:
            take = self._take_message if self._has_wanted_images else self._stored_message
            channel_id, sequence, payload = take(topic, number)
            if channel_id not in (decoders := self._decoders.get()):
                schema, encoding = self._schema(channel_id), self.index.channels[channel_id].encoding
                decoders[channel_id] = schema.name, encoding == "cdr", decoder_for(schema, encoding)
            name, is_cdr, decode = decoders[channel_id]
            # rosbag2 may compress each message. CDR itself begins with a zero.
            is_compressed = is_cdr and payload[:4] == ZSTD_MAGIC
            return name, decode(decompressed("zstd", payload) if is_compressed else payload), sequence
        except ContainerError as error:
            raise MessageError(str(error)) from None

    def _take_message(self, topic: str, number: int) -> StoredMessage:
        """See Note [Wanted images]."""
        chunk = self.messages(topic).chunks.item(number)
        if (wanted := _wanted.get().get((self._token, chunk))) is None:
            return self._stored_message(topic, number)
        with wanted.lock:
            if stored := wanted.images.pop((topic, number), None):
                return stored
            others = [key for key, copy in wanted.images.copy().items() if copy is None]
            try:
                wanted.content = self.chunk(chunk) if others else None
                for other in others:
                    with suppress(MessageError, ContainerError):  # Its own reader will meet that again.
                        channel_id, sequence, payload = self._stored_message(*other)
                        wanted.images[other] = channel_id, sequence, bytes(payload)
                return self._stored_message(topic, number)
            finally:
                wanted.content = None

    def sequence(self, topic: str, number: int) -> int:
        """The number that the writer gave a message. It is 0 if there is none, or it cannot be read."""
        return 0

    def chunk(self, chunk: int) -> memoryview:
        """A chunk's content, or a `MessageError`."""
        chunks, key = _chunks.get(), (self._token, chunk)
        data = (
            chunks.peek(key)
            or ((wanted := _wanted.get().get(key)) and wanted.content)
            or chunks.get(key, partial(self._load, chunk))
        )
        if isinstance(data, str):
            raise MessageError(data)
        return memoryview(data)

    def ranges(self, chunk: int) -> list[tuple[int, int]]:
        """The offset and length of each piece of a chunk in the file."""
        row = self.index.chunk_ranges[chunk].tolist()
        return [each for each in zip(row[::2], row[1::2]) if each[1]]

    def _load(self, chunk: int) -> Buffer | str:
        """A chunk's content, or what is wrong with it, which is as worth caching."""
        ranges, wanted = self.ranges(chunk), _wanted.get().get((self._token, chunk)) or _WantedChunk()
        try:
            check_size("it", ranges[-1][1])
            complete, wanted.complete = wanted.complete, None
            pieces = complete() if complete else [self.source.read(*each) for each in ranges]
            return self._unpacked(pieces[0] if len(pieces) == 1 else b"".join(pieces))
        except ContainerError as error:
            return f"the chunk at byte {ranges[0][0]} cannot be read: {error}"

    def prefetch(self, chunk: int, image: tuple[str, int] | None = None) -> object:
        """Announce a read, for as long as the result is kept. Slow storage begins to fetch the chunk.

        `image` is the topic and number of a whole image that is wanted from it.
        """
        if not (image or self.source.is_remote):
            return None
        wanted = _wanted.get().setdefault(key := (self._token, chunk), _WantedChunk())
        if image:
            self._has_wanted_images = True
            wanted.images.setdefault(image)
        is_due = self.source.is_remote and not wanted.complete and _chunks.get().peek(key) is None
        if is_due and (ranges := self.ranges(chunk))[-1][1] <= MAX_CHUNK_BYTES:
            (wanted.complete,) = fetch_ranges(self.source, [ranges])
        return wanted
