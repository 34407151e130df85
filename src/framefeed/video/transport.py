"""MPEG-TS (ITU-T H.222.0), which cuts each stream into cells of 188 bytes and deals them among the others."""

from bisect import bisect_right

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.codecs.stream import Transport
from framefeed.storage.source import Buffer, Source

_CELL = 188
_SYNC = 0x47
# Blu-ray and AVCHD put 4 bytes before each cell, and DVB 16 after it.
_CELL_BYTES = (188, 192, 204)
_CELLS_AT_ONCE = 4096
_COLUMNS = np.arange(_CELL, dtype=np.int16)


def find_cells(head: bytes) -> tuple[int, int] | None:
    """The first cell's offset, and the distance to the next. A file may begin in the middle of one."""
    for cell_bytes in _CELL_BYTES:
        for first in range(cell_bytes):
            marks = head[first::cell_bytes][:16]
            if len(marks) >= 3 and marks.count(_SYNC) == len(marks):
                return first, cell_bytes
    return None


def _cells(data: Buffer, cell_bytes: int) -> NDArray[np.uint8]:
    padded = bytes(data) + bytes(-len(data) % cell_bytes)
    return np.frombuffer(padded, np.uint8).reshape(-1, cell_bytes)[:, :_CELL]


def _payloads(cells: NDArray[np.uint8], pid: int) -> tuple[IntArray, NDArray[np.int16], bytes]:
    """The cells that carry this stream, the column at which its bytes begin in each, and those bytes."""
    head = cells[:, :5].astype(np.int16)
    rows = np.flatnonzero(((head[:, 1] & 31) << 8 | head[:, 2] == pid) & (head[:, 3] & 0x10 > 0))
    head = head[rows]
    begins = np.where(head[:, 3] & 0x20, 5 + head[:, 4], 4).astype(np.int16)
    firsts = np.flatnonzero(head[:, 1] & 0x40)  # These begin with the header of a PES packet.
    begins[firsts] += cells[rows[firsts], np.minimum(begins[firsts] + 8, _CELL - 1)].astype(np.int16) + 9
    return rows, np.minimum(begins, _CELL), cells[rows][begins[:, None] <= _COLUMNS].tobytes()


def stream_bytes(transport: Transport, offset: int, data: Buffer) -> bytes:
    """A packet, from the range of the file that begins with its first byte and ends with its last."""
    column = (offset - transport.first_cell) % transport.cell_bytes
    rest = data[transport.cell_bytes - column :]
    later = _payloads(_cells(rest, transport.cell_bytes), transport.pid)[2]
    padding = max(0, _CELL - (len(rest) - 1) % transport.cell_bytes - 1)
    return bytes(data[: _CELL - column]) + later[: len(later) - padding]


class Locator:
    """Finds a demuxer's packets in the file. It walks in step with it, so a remote file is fetched once."""

    def __init__(self, source: Source, transport: Transport) -> None:
        self._source, self._transport = source, transport
        self._next_cell = transport.first_cell
        self._counter: int | None = None
        self._data = bytearray()
        self._passed = 0
        """How many of the stream's bytes came before `_data`."""
        self._edges: list[int] = []
        self._offsets: list[int] = []
        """Where each cell's share begins: in the stream, and in the file."""
        self._losses: list[int] = []
        """The places in the stream before which cells are missing."""
        self.broken_at: int | None = None

    def find(self, packet: bytes, is_key: bool) -> tuple[int, int] | None:
        """Its range, or None if the stream breaks off before its end. Files may be joined at a keyframe."""
        while (at := self._data.find(packet)) < 0:
            self._pass(max(0, len(self._data) - len(packet)))
            if not self._read_on(len(packet)):
                self.broken_at = self.broken_at or self._source.size
                return None
        begin, end = self._passed + at, self._passed + at + len(packet)
        if end == self._passed + len(self._data) and not self._read_on(0) and self.broken_at is not None:
            return None
        while self._losses and self._losses[0] < end - 4:
            loss = self._losses.pop(0)
            # A start code's leading zero may go with the packet on either side.
            if loss > begin + 4 or not (is_key or at == begin):
                self.broken_at = self._offset_of(begin)
                return None
        first, last = self._offset_of(begin), self._offset_of(end - 1)
        self._pass(at + len(packet))
        return first, last + 1 - first

    def _offset_of(self, place: int) -> int:
        cell = bisect_right(self._edges, place) - 1
        return self._offsets[cell] + place - self._edges[cell]

    def _pass(self, count: int) -> None:
        del self._data[:count]
        self._passed += count

    def _read_on(self, wanted: int) -> bool:
        """Add over `wanted` bytes, if the stream has them. False if it has none."""
        passed = max(0, bisect_right(self._edges, self._passed) - 1)
        del self._edges[:passed], self._offsets[:passed]
        had, size, cell_bytes = len(self._data), self._source.size, self._transport.cell_bytes
        while len(self._data) <= had + wanted and self._next_cell < size and self.broken_at is None:
            length = min(_CELLS_AT_ONCE * cell_bytes, size - self._next_cell)
            cells = _cells(self._source.read(self._next_cell, length), cell_bytes)
            is_whole = np.append(cells[: (length + cell_bytes - _CELL) // cell_bytes, 0] == _SYNC, False)
            count = int(is_whole.argmin())
            self._add(cells[:count])
            end, self._next_cell = self._next_cell + count * cell_bytes, self._next_cell + length
            if count < len(cells):
                self.broken_at = end
        return len(self._data) > had

    def _add(self, cells: NDArray[np.uint8]) -> None:
        rows, begins, data = _payloads(cells, self._transport.pid)
        if not len(rows):
            return
        sizes = _CELL - begins.astype(np.int64)
        edges = self._passed + len(self._data) + sizes.cumsum() - sizes
        counters = cells[rows, 3].astype(np.int64) & 15
        # Some muxers never move the counter on.
        steps = np.diff(counters, prepend=counters[0] if self._counter is None else self._counter) % 16
        self._losses += edges[(steps > 1) | (cells[rows, 1] > 127)].tolist()
        self._counter = int(counters[-1])
        self._edges += edges.tolist()
        self._offsets += (self._next_cell + rows * self._transport.cell_bytes + begins).tolist()
        self._data += data
