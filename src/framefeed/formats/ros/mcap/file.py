"""An MCAP file as a container."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.formats.ros.chunks import ContainerError
from framefeed.formats.ros.container import Container, StoredMessage
from framefeed.formats.ros.index import FileIndex, MessageIndex
from framefeed.formats.ros.mcap import records
from framefeed.formats.ros.mcap.records import MESSAGE_HEAD, PREFIX, BufferedReader, unpacked
from framefeed.formats.ros.mcap.scan import is_cut_at, scanned_index
from framefeed.formats.ros.mcap.summary import NotIndexedError, Summary
from framefeed.formats.ros.messages import MessageError
from framefeed.storage.source import Buffer, SpanSource

_HEAD = np.dtype("u1, <u8, <u2, <u4, <i8, <i8")
"""A message record's opcode, length, channel, sequence number, log time and publish time."""
_START = struct.Struct("<BQHI")
"""The first four of those."""


class McapFile(Container):
    MAGIC, SUFFIX, NOUN, STORED_AS = records.MAGIC, ".mcap", "an MCAP recording", "layout"
    REPAIR, SHRINK = "mcap recover", "Rewrite it with `mcap compress`, or cut it with `mcap filter`."

    @cached_property
    def _summary(self) -> Summary:
        return Summary(self.source)

    @cached_property
    def _checked(self) -> set[tuple[str, int]]:
        """The topics and chunks for which the index has proved right."""
        return set()

    def _read_index(self) -> FileIndex:
        try:
            return self._summary.index
        except NotIndexedError:
            return scanned_index(self.source, "")
        except ContainerError as error:
            return scanned_index(self.source, str(error))

    def _is_outdated(self, stored: FileIndex) -> bool:
        """The scans of an earlier release stopped at a hole, as if the file ended there."""
        if not stored.unfinished_tail or stored.holes:
            return False
        written, stop = stored.unfinished_tail
        return not is_cut_at(BufferedReader(SpanSource(self.source, 0, written), PREFIX.size), stop)

    def _read_channel(self, channel_id: int) -> MessageIndex:
        try:
            return self._summary.messages(channel_id)
        except ContainerError as error:
            # The summary accounts for every chunk, so a scan gives them the same numbers.
            self._set_index(scanned_index(self.source, str(error)))
            return self._channel_messages(channel_id)

    def _unpacked(self, stored: Buffer) -> Buffer:
        return unpacked(stored)

    def _stored_message(self, topic: str, number: int) -> StoredMessage:
        times_ns, chunks, offsets = self.messages(topic)
        chunk, offset = chunks.item(number), offsets.item(number)
        data = self.chunk(chunk)
        if (topic, chunk) not in self._checked:
            first, stop = chunks.searchsorted(np.array([chunk, chunk + 1], np.int32))
            if not _agree(data, offsets[first:stop], times_ns[first:stop], self.topics[topic]):
                raise MessageError("the file's index disagrees with the messages in its chunk")
            self._checked.add((topic, chunk))
        _, length, channel_id, sequence = _START.unpack_from(data, offset)
        begin = offset + PREFIX.size
        return channel_id, sequence, data[begin + MESSAGE_HEAD.size : begin + length]

    def sequence(self, topic: str, number: int) -> int:
        with suppress(MessageError):
            return self._stored_message(topic, number)[1]
        return 0

    def sequences(self, chunk: int, offset: int) -> Iterator[tuple[int, int]]:
        for since, opcode, body in records.walk(self.chunk(chunk)[offset:]):
            if opcode == records.MESSAGE:
                yield offset + since, int.from_bytes(body[2:6], "little")


def _agree(data: Buffer, offsets: NDArray[np.int32], times_ns: IntArray, channels: list[int]) -> bool:
    """Whether a chunk holds just these messages there. No checksum covers a message index, and one wrong
    offset would give its neighbours the wrong numbers."""
    if offsets[0] < 0 or offsets[-1] + _HEAD.itemsize > len(data) or (offsets[1:] == offsets[:-1]).any():
        return False
    heads = np.ndarray(len(data) - _HEAD.itemsize + 1, _HEAD, data, 0, (1,))[offsets]
    sound = (heads["f0"] == records.MESSAGE) & np.isin(heads["f2"], channels) & (heads["f4"] == times_ns)
    sound &= (heads["f1"] >= MESSAGE_HEAD.size) & (heads["f1"] <= len(data) - PREFIX.size - offsets)
    return bool(sound.all())
