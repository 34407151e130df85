"""One MP4 in a Lance table's blob column, as a source of bytes."""

import threading
from collections.abc import Callable
from functools import partial

from framefeed.counters import Counters
from framefeed.errors import FramefeedError
from framefeed.executor import CancellableLock
from framefeed.formats.lance.table import LanceTable
from framefeed.formats.lerobot_base.libraries import LibrarySource
from framefeed.process import ProcessLocal
from framefeed.storage.source import Buffer

BLOB_COLUMN = "video_bytes"
_MAX_CALL_BYTES = 1 << 22


class _BatchedRead:
    """Ranges that go to lancedb together, when the first of them is needed."""

    def __init__(self) -> None:
        self._ranges: list[tuple[int, int]] = []
        self._room = _MAX_CALL_BYTES
        self._parts: list[bytes] | None = None
        self._lock, self._reading = threading.Lock(), CancellableLock()

    def join(self, offset: int, length: int) -> int | None:
        """The range's number, or None if the call is full or has begun."""
        with self._lock:
            if self._room <= 0:
                return None
            self._room -= length
            self._ranges.append((offset, length))
            return len(self._ranges) - 1

    def parts(self, read: Callable[[list[tuple[int, int]]], list[bytes]]) -> list[bytes]:
        """None of them, if any fails."""
        with self._reading:
            if self._parts is None:
                with self._lock:
                    self._room = 0
                try:
                    self._parts = read(self._ranges)
                except FramefeedError:
                    self._parts = []
            return self._parts


def _first_batch() -> list[_BatchedRead]:
    return [_BatchedRead()]


class LanceBlob(LibrarySource):
    """A call into lancedb costs ten times a local read, so the local reads that are announced share one."""

    def __init__(self, table: LanceTable, name: str, row_id: int, size: int, counters: Counters) -> None:
        super().__init__(counters, table.remote)
        self.name, self.size, self.identity = name, size, f"{table.identity}#{row_id}"
        self._read_ranges = partial(table.read_blob, BLOB_COLUMN, row_id)
        self._latest = ProcessLocal(_first_batch)

    def _read(self, offset: int, length: int) -> bytes:
        return self._read_ranges([(offset, length)])[0]

    def start_read(self, offset: int, length: int) -> Callable[[], Buffer]:
        if self.is_remote or not length:
            return super().start_read(offset, length)
        latest = self._latest.get()
        while (number := (call := latest[0]).join(offset, length)) is None:
            latest[0] = _BatchedRead()
        return partial(self._part, call, number, offset, length)

    def _part(self, call: _BatchedRead, number: int, offset: int, length: int) -> Buffer:
        if not (parts := call.parts(self._read_ranges)) or len(parts[number]) != length:
            return self.read(offset, length)  # By itself, so that a fault is its own.
        self._counters._count_read(length)
        return parts[number]
