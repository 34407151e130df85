"""Where a recording's messages lie, however that was found out."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from framefeed.arguments import IntArray
from framefeed.formats.ros.records import PREFIX, Definitions, Places
from framefeed.storage.source import Source


class Cut(NamedTuple):
    """Where a file that its writer never finished ends."""

    written: int
    """Its bytes, less any zeros at the end."""
    record: int
    """The offset of the first record that is not whole."""


class Layout(ABC):
    """Immutable once built; pickles."""

    definitions: Definitions
    chunk_ranges: IntArray
    """Each chunk's offset and length in the file. Messages outside chunks form chunks of their own."""
    used_channels: set[int]
    """The channels that have messages."""
    is_scanned = False
    """Whether it took a pass over the whole file."""
    fault = ""
    """What is wrong with the indexes, if that is why."""
    cut: Cut | None = None

    @abstractmethod
    def places(self, channel_id: int) -> Places: ...


class Window:
    """Forward reads of a file through one buffer."""

    def __init__(self, source: Source, block_bytes: int) -> None:
        self._source = source
        self._block_bytes = block_bytes
        self._begin = 0
        self._data = memoryview(b"")

    def read(self, offset: int, length: int) -> memoryview:
        """These bytes, or fewer at the end of the file."""
        size = self._source.size
        end, held_end = min(offset + length, size), self._begin + len(self._data)
        if end > held_end or offset < self._begin:
            kept = self._data[offset - self._begin :] if self._begin <= offset < held_end else b""
            begin = offset + len(kept)
            more = self._source.read(begin, min(max(end - begin, self._block_bytes), size - begin))
            self._begin, self._data = offset, memoryview(b"".join([kept, more]) if len(kept) else more)
        return self._data[offset - self._begin : end - self._begin]

    def prefix(self, offset: int) -> tuple[int, int]:
        """The opcode and the end of the record here. The opcode is 0 where there is no record."""
        if offset + PREFIX.size > self._source.size:
            return 0, offset
        opcode, length = PREFIX.unpack(self.read(offset, PREFIX.size))
        return opcode, offset + PREFIX.size + length
