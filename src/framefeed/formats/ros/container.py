"""One MCAP file: its topics, where their messages lie, and the messages themselves."""

import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.codecs.stream import MAX_PACKETS
from framefeed.errors import BadValueError, warn_of
from framefeed.formats.ros import records
from framefeed.formats.ros.chunks import LimitError, check_size, unpacked
from framefeed.formats.ros.layout import Layout
from framefeed.formats.ros.messages import MessageError, decoder_for
from framefeed.formats.ros.records import MAGIC, MESSAGE_HEAD, PREFIX, Places, RecordError
from framefeed.formats.ros.scan import ScannedLayout
from framefeed.formats.ros.scan_cache import KeptLayout, key_of, load_record, save_layout
from framefeed.formats.ros.summary import IndexedLayout, NotIndexedError
from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.storage import formats
from framefeed.storage.source import Buffer, Source

# Decompressed chunks of all recordings in the process. Two are kept however large they are.
KEPT_CHUNK_BYTES = 16 << 20
WANTED = "an MCAP recording"
_REWRITE = "Rewrite it with `mcap compress`, or cut it with `mcap filter`."
_HEAD = np.dtype("u1, <u8, <u2, <u4, <i8, <i8")
"""A message record's opcode, length, channel, sequence number, log time and publish time."""

_chunks: ProcessLocal[Lru[Buffer | str]] = ProcessLocal(
    lambda: Lru(KEPT_CHUNK_BYTES, lambda chunk: min(4096 + len(chunk), KEPT_CHUNK_BYTES // 2))
)
# Reads of chunks that have begun. Each lasts until it is used, or until nobody waits for it.
_announced: ProcessLocal[WeakValueDictionary[tuple[int, int], Callable[[], Buffer]]] = ProcessLocal(
    WeakValueDictionary
)


class Container:
    """Thread-safe, fork-safe, and pickles with the indexes that it has read."""

    def __init__(self, source: Source, recording: str) -> None:
        """`recording` is the name of the file, or of the folder that it is a part of."""
        self.source = source
        self.name = source.name
        self.key = key_of(source)
        """What its layout is kept under, if it can be kept."""
        self._recording = recording
        self._places: dict[str, Places] = {}
        self._runs: dict[str, list[range]] = {}
        """For each topic with several channels, the message numbers from the first to the last of each."""
        self._unkept: dict[int, Places] = {}
        """By channel, what has been read from the indexes."""
        self._decoders: ProcessLocal[dict[int, Callable[[Buffer], Any]]] = ProcessLocal(dict)
        self._checked: set[tuple[str, int]] = set()
        self._token = uuid.uuid4().int
        with self._refusing():
            self.layout = self._open()
        self._warn()
        self.topics: dict[str, list[int]] = defaultdict(list)
        """Each topic's channels. A publisher that starts again may get a new one."""
        for channel_id, channel in self.layout.definitions.channels.items():
            self.topics[channel.topic].append(channel_id)
        self.topics = dict(self.topics)

    def _open(self) -> Layout:
        record = load_record("layout", self.key)
        # Only after its first read can a local file tell a rewrite from a chmod.
        if not (record and self.source.is_remote):
            _check_magic(self.source)
        if record:
            return KeptLayout(self.source, record)
        try:
            return IndexedLayout(self.source)
        except NotIndexedError:
            return self._scan("")
        except RecordError as error:
            return self._scan(str(error))

    def _scan(self, fault: str) -> Layout:
        layout = ScannedLayout(self.source, fault)
        places = {channel: layout.places(channel) for channel in sorted(layout.used_channels)}
        save_layout(self.key, layout, places, self._recording)
        return layout

    def keep(self) -> None:
        """Spare later runs the indexes that have been read."""
        layout, unkept, self._unkept = self.layout, self._unkept, {}
        kept = layout.kept_places if isinstance(layout, KeptLayout) else {}
        if not layout.is_scanned and (unkept.keys() - kept.keys() or not isinstance(layout, KeptLayout)):
            save_layout(self.key, layout, kept | unkept, self._recording)

    def _warn(self) -> None:
        fault, cut, remedy = self.layout.fault, self.layout.cut, "`mcap recover` writes a complete file."
        if fault:
            cause = f"{self.name} was read from end to end to find its messages, because {fault}."
            warn_of(BadValueError(cause, kind="no_summary", file=self.name, remedy=remedy), stacklevel=5)
        if cut is not None:
            zeros = f" of {self.source.size}" if cut.written < self.source.size else ""
            cause = (
                f"{self.name} was cut off at byte {cut.written}{zeros}, with no footer. "
                "The messages that can be recovered are read."
            )
            warn_of(BadValueError(cause, kind="cut_short", file=self.name, remedy=remedy), stacklevel=5)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except LimitError as error:
            raise _refusal(self.name, str(error), "too_large", _REWRITE) from None
        except RecordError as error:
            raise _refusal(self.name, str(error), "damaged", "Rewrite it with `mcap recover`.") from None

    def type_names(self, topic: str) -> list[str]:
        """The schema names of those channels of the topic that have messages."""
        layout = self.layout
        channels = [channel for channel in self.topics.get(topic, ()) if channel in layout.used_channels]
        return sorted({layout.definitions.schema_of(channel).name for channel in channels})

    def places(self, topic: str) -> Places:
        """None at all for a topic that the file lacks."""
        if topic not in self._places:
            channels = self.topics.get(topic, [])
            with self._refusing():
                try:
                    parts = [self.layout.places(channel) for channel in channels]
                except RecordError as error:
                    # The summary accounts for every chunk, so a scan gives them the same numbers.
                    self.layout = self._scan(str(error))
                    self._warn()
                    parts = [self.layout.places(channel) for channel in channels]
                if sum(len(part.times_ns) for part in parts) > MAX_PACKETS:
                    raise too_many_messages(self.name, topic)
                places = records.merged(parts)
                if places.times_ns.min(initial=0) < 0:
                    raise RecordError(f"a log time of {topic!r} does not fit a signed 64-bit integer")
            self._unkept.update(zip(channels, parts))
            self._runs[topic] = [
                _run(part, places) for part in parts if len(parts) > 1 and len(part.times_ns)
            ]
            self._places.setdefault(topic, places)
        return self._places[topic]

    def span_ns(self) -> tuple[int, int] | None:
        """The first and last log time, if it has any message."""
        times = [each for topic in self.topics if len(each := self.places(topic).times_ns)]
        if not times:
            return None
        return min(int(each.min()) for each in times), max(int(each.max()) for each in times)

    def is_shared(self, topic: str, number: int) -> bool:
        """Whether a message lies where two channels take turns on its topic."""
        self.places(topic)
        runs = self._runs[topic]
        return len(runs) > 1 and sum(number in run for run in runs) > 1

    def message(self, topic: str, number: int) -> tuple[str, Any, int]:
        """The schema name, decoded content and `sequence` of a topic's nth message, or a `MessageError`."""
        body = self._body(topic, number)
        channel_id, sequence = MESSAGE_HEAD.unpack_from(body)[:2]
        return *self._decoded(channel_id, body[MESSAGE_HEAD.size :]), sequence

    def sequence(self, topic: str, number: int) -> int:
        """The number that the writer gave a message, or a `MessageError`."""
        return int(MESSAGE_HEAD.unpack_from(self._body(topic, number))[1])

    def chunk(self, chunk: int) -> memoryview:
        """Its records, or a `MessageError`."""
        data = _chunks.get().get((self._token, chunk), partial(self._load, chunk))
        if isinstance(data, str):
            raise MessageError(data)
        return memoryview(data)

    def _body(self, topic: str, number: int) -> memoryview:
        places = self.places(topic)
        chunk, offset = places.chunks.item(number), places.offsets.item(number)
        data = self.chunk(chunk)
        if (topic, chunk) not in self._checked:
            first, stop = places.chunks.searchsorted(np.array([chunk, chunk + 1], np.int32))
            if not _agree(data, places.offsets[first:stop], places.times_ns[first:stop], self.topics[topic]):
                raise MessageError("the file's index disagrees with the messages in its chunk")
            self._checked.add((topic, chunk))
        return data[offset + PREFIX.size :][: PREFIX.unpack_from(data, offset)[1]]

    def _decoded(self, channel_id: int, payload: Buffer) -> tuple[str, Any]:
        definitions, decoders = self.layout.definitions, self._decoders.get()
        if channel_id not in definitions.channels:
            raise MessageError("its channel is never defined")
        schema = definitions.schema_of(channel_id)
        if channel_id not in decoders:
            decoders[channel_id] = decoder_for(schema, definitions.channels[channel_id].encoding)
        try:
            return schema.name, decoders[channel_id](payload)
        except MessageError as error:
            raise formats.wrong_message(payload, self.name, WANTED) or error from None

    def _load(self, chunk: int) -> Buffer | str:
        """A chunk's records, or what is wrong with it, which is as worth keeping."""
        offset, length = self.layout.chunk_ranges[chunk].tolist()
        try:
            check_size("it", length)
            complete = _announced.get().pop((self._token, chunk), None)
            return unpacked(complete() if complete else self.source.read(offset, length))
        except RecordError as error:
            return f"the chunk at byte {offset} cannot be read: {error}"

    def announce(self, chunk: int) -> object:
        """Set slow storage fetching a chunk that is not in memory, for as long as the result is kept."""
        key, (offset, length) = (self._token, chunk), self.layout.chunk_ranges[chunk].tolist()
        if length > records.MAX_RECORD_BYTES or _chunks.get().peek(key) is not None:
            return None
        announced = _announced.get()
        return announced.get(key) or announced.setdefault(key, self.source.start_read(offset, length))


def _run(part: Places, whole: Places) -> range:
    """The numbers in `whole` from the first message of `part` to its last."""

    def number(n: int) -> int:
        first, stop = whole.chunks.searchsorted(part.chunks[n] + np.array([0, 1], np.int32))
        return int(first + whole.offsets[first:stop].searchsorted(part.offsets[n]))

    return range(number(0), number(-1) + 1)


def _agree(data: Buffer, offsets: NDArray[np.int32], times_ns: IntArray, channels: list[int]) -> bool:
    """Whether a chunk holds just these messages there. No checksum covers a message index, and one wrong
    offset would give its neighbours the wrong numbers."""
    if offsets[0] < 0 or offsets[-1] + _HEAD.itemsize > len(data) or (offsets[1:] == offsets[:-1]).any():
        return False
    heads = np.ndarray(len(data) - _HEAD.itemsize + 1, _HEAD, data, 0, (1,))[offsets]
    sound = (heads["f0"] == records.MESSAGE) & np.isin(heads["f2"], channels) & (heads["f4"] == times_ns)
    sound &= (heads["f1"] >= MESSAGE_HEAD.size) & (heads["f1"] <= len(data) - PREFIX.size - offsets)
    return bool(sound.all())


def _refusal(name: str, cause: str, kind: str, remedy: str) -> BadValueError:
    return BadValueError(f"{name} cannot be read as {WANTED}: {cause}.", kind=kind, file=name, remedy=remedy)


def too_many_messages(name: str, topic: str) -> BadValueError:
    return _refusal(name, f"{topic!r} is past the limit of {MAX_PACKETS} messages", "too_large", _REWRITE)


def _check_magic(source: Source) -> None:
    head = bytes(source.read(0, min(source.size, len(MAGIC)))) if source.size else b""
    if head == MAGIC:
        return
    if MAGIC.startswith(head):
        cause = "it is cut off within its first bytes" if head else "it is empty"
        raise _refusal(source.name, cause, "cut_short", "Copy the file again.")
    if head.startswith(MAGIC[:5]):
        cause = f"it begins with {head!r}, so it is of another version, or was copied as text"
        raise _refusal(source.name, cause, "unsupported", "Give a file of MCAP version 0, byte for byte.")
    cause, remedy = "it does not begin as an MCAP file does", "Give the path of an .mcap file."
    raise formats.wrong_file(source, WANTED) or _refusal(source.name, cause, "wrong_format", remedy)
