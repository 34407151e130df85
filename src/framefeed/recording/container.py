"""One MCAP file: its topics, where their messages lie, and the messages themselves."""

import uuid
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.engine.index import MAX_PACKETS
from framefeed.errors import BadValueError, printable
from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.recording import records
from framefeed.recording.chunks import check_size, unpacked
from framefeed.recording.layout import Layout
from framefeed.recording.messages import MessageError, decoder_for
from framefeed.recording.records import MAGIC, MESSAGE_HEAD, PREFIX, Places, RecordError
from framefeed.recording.scan import ScannedLayout
from framefeed.recording.summary import IndexedLayout, NotIndexedError
from framefeed.storage.source import Buffer, Source

# Decompressed chunks of all recordings in the process. Two are kept however large they are.
KEPT_CHUNK_BYTES = 16 << 20
_AHEAD_BYTES = KEPT_CHUNK_BYTES // 4
_AHEAD_CHUNKS = 16
_HEAD = np.dtype("u1, <u8, <u2, <u4, <i8, <i8")
"""A message record's opcode, length, channel, sequence number, log time and publish time."""

_chunks: ProcessLocal[Lru[Buffer | str]] = ProcessLocal(
    lambda: Lru(KEPT_CHUNK_BYTES, lambda chunk: min(4096 + len(chunk), KEPT_CHUNK_BYTES // 2))
)


def warn(message: str) -> None:
    warnings.warn(printable(message), stacklevel=4)


class Container:
    """Thread-safe, fork-safe, and pickles with the indexes that it has read."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.name = source.name
        self._places: dict[str, Places] = {}
        self._decoders: ProcessLocal[dict[int, Callable[[Buffer], Any]]] = ProcessLocal(dict)
        self._checked: set[tuple[str, int]] = set()
        self._token = uuid.uuid4().int
        with self._refusing():
            _check_magic(source)
            self._layout = self._open()
        self.topics: dict[str, list[int]] = defaultdict(list)
        """Each topic's channels. A publisher that starts again may get a new one."""
        for channel_id, channel in self._layout.definitions.channels.items():
            self.topics[channel.topic].append(channel_id)
        self.topics = dict(sorted(self.topics.items()))

    def _open(self) -> Layout:
        try:
            return IndexedLayout(self.source)
        except NotIndexedError:
            return self._scan(None)
        except RecordError as error:
            return self._scan(error)

    def _scan(self, fault: RecordError | None) -> Layout:
        layout = ScannedLayout(self.source)
        if fault:
            warn(f"{self.name} was read from end to end to find its messages, because {fault}.")
        if layout.cut_at is not None:
            warn(
                f"{self.name} was cut off: its records stop at byte {layout.cut_at} of {self.source.size}, "
                "with no footer. Its whole messages are read. `mcap recover` writes a complete file."
            )
        return layout

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except RecordError as error:
            raise BadValueError(
                f"{self.name} cannot be read as an MCAP recording: {error}. "
                "Copy the file again, or rewrite it with `mcap recover`."
            ) from None

    def type_names(self, topic: str) -> list[str]:
        """The schema names of those channels of the topic that have messages."""
        layout = self._layout
        channels = [channel for channel in self._channels(topic) if channel in layout.used_channels]
        return sorted({layout.definitions.schema_of(channel).name for channel in channels})

    def _channels(self, topic: str) -> list[int]:
        if not isinstance(topic, str) or topic not in self.topics:
            raise BadValueError(f"{self.name}: there is no topic {topic!r}. Choose from {list(self.topics)}.")
        return self.topics[topic]

    def places(self, topic: str) -> Places:
        channels = self._channels(topic)
        if topic not in self._places:
            with self._refusing():
                try:
                    parts = [self._layout.places(channel) for channel in channels]
                except RecordError as error:
                    # The summary accounts for every chunk, so a scan gives them the same numbers.
                    self._layout = self._scan(error)
                    parts = [self._layout.places(channel) for channel in channels]
                if sum(len(part.times_ns) for part in parts) > MAX_PACKETS:
                    raise RecordError(f"{topic!r} is past the limit of {MAX_PACKETS} messages")
                places = records.merged(parts)
                if places.times_ns.min(initial=0) < 0:
                    raise RecordError(f"a log time of {topic!r} does not fit a signed 64-bit integer")
            self._places.setdefault(topic, places)
        return self._places[topic]

    def message(self, topic: str, number: int) -> tuple[str, Any]:
        """The schema name and the decoded content of a topic's nth message, or a `MessageError`."""
        places = self.places(topic)
        chunk, offset = int(places.chunks[number]), int(places.offsets[number])
        data = _chunks.get().get((self._token, chunk), partial(self._load, chunk))
        if isinstance(data, str):
            raise MessageError(data)
        if (topic, chunk) not in self._checked:
            first, stop = places.chunks.searchsorted(np.array([chunk, chunk + 1], np.int32))
            if not _agree(data, places.offsets[first:stop], places.times_ns[first:stop], self.topics[topic]):
                raise MessageError("the file's index disagrees with the messages in its chunk")
            self._checked.add((topic, chunk))
        end = offset + PREFIX.size + PREFIX.unpack_from(data, offset)[1]
        channel_id = MESSAGE_HEAD.unpack_from(data, offset + PREFIX.size)[0]
        return self._decoded(channel_id, memoryview(data)[offset + _HEAD.itemsize : end])

    def _decoded(self, channel_id: int, payload: Buffer) -> tuple[str, Any]:
        definitions, decoders = self._layout.definitions, self._decoders.get()
        if channel_id not in definitions.channels:
            raise MessageError("its channel is never defined")
        schema = definitions.schema_of(channel_id)
        if channel_id not in decoders:
            decoders[channel_id] = decoder_for(schema, definitions.channels[channel_id].encoding)
        return schema.name, decoders[channel_id](payload)

    def _load(self, chunk: int, complete: Callable[[], Buffer] | None = None) -> Buffer | str:
        """A chunk's records, or what is wrong with it, which is as worth keeping."""
        offset, length = self._layout.chunk_ranges[chunk].tolist()
        try:
            check_size("it", length)
            return unpacked(complete() if complete else self.source.read(offset, length))
        except RecordError as error:
            return f"the chunk at byte {offset} cannot be read: {error}"

    def read_ahead(self, chunks: Iterable[int]) -> Iterator[int]:
        """Yield each chunk's number once it is in memory, while slow storage fetches the next few."""
        cache = _chunks.get()
        started: deque[tuple[int, int, Callable[[], Buffer] | None]] = deque()

        def finish() -> int:
            chunk, _, complete = started.popleft()
            cache.get((self._token, chunk), partial(self._load, chunk, complete))
            return chunk

        for chunk in chunks:
            offset, length = self._layout.chunk_ranges[chunk].tolist()
            wanted = length <= records.MAX_RECORD_BYTES and cache.peek((self._token, chunk)) is None
            started.append((chunk, length, self.source.start_read(offset, length) if wanted else None))
            while len(started) > _AHEAD_CHUNKS or sum(each[1] for each in started) > _AHEAD_BYTES:
                yield finish()
        while started:
            yield finish()


def _agree(data: Buffer, offsets: NDArray[np.int32], times_ns: IntArray, channels: list[int]) -> bool:
    """Whether a chunk holds just these messages there. No checksum covers a message index, and one wrong
    offset would give its neighbours the wrong numbers."""
    if offsets[0] < 0 or offsets[-1] + _HEAD.itemsize > len(data) or (offsets[1:] == offsets[:-1]).any():
        return False
    heads = np.ndarray(len(data) - _HEAD.itemsize + 1, _HEAD, data, 0, (1,))[offsets]
    sound = (heads["f0"] == records.MESSAGE) & np.isin(heads["f2"], channels) & (heads["f4"] == times_ns)
    sound &= (heads["f1"] >= MESSAGE_HEAD.size) & (heads["f1"] <= len(data) - PREFIX.size - offsets)
    return bool(sound.all())


def _check_magic(source: Source) -> None:
    head = bytes(source.read(0, min(source.size, 32))) if source.size else b""
    if head.startswith(MAGIC):
        return
    cause, remedy = "it does not begin as an MCAP file does", "Give the path of an .mcap file."
    if not head:
        cause = "it is empty"
    elif head.startswith((b"#ROSBAG", b"SQLite format 3")):
        cause, remedy = "it is a ROS bag in an older format", "Convert it with `mcap convert`."
    elif head.startswith(b"version https://git-lfs"):
        cause, remedy = "it is a Git LFS pointer", "Run `git lfs pull`."
    raise BadValueError(f"{source.name} cannot be read as an MCAP recording: {cause}. {remedy}")
