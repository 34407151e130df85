"""Announced reads of one remote file that lie near each other, made as one request.

A shuffled epoch asks for each frame by itself, and a request costs far more than a few frames' bytes. In a
small dataset, the batches that a loader announces ahead cover a file thickly. So where they do, a read is
held back until its turn nears, and then takes its neighbours of later batches along. Where they do not, and
whenever a reader has to wait, nothing is held back.
"""

import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Protocol

from framefeed.process import ProcessLocal
from framefeed.storage.fetch_ahead import AnnouncedRead, advance, is_spent
from framefeed.storage.source import Buffer

MAX_WASTE = 0.2
"""The bytes that joining may add, as a share of those that were announced."""
MAX_GAP_BYTES = 56 << 10
MAX_JOINED_BYTES = 1 << 21
MIN_LEAD = 8
"""So many of a file's next reads are always under way."""
# Reads are thick once there is one for each so many bytes of the file.
_THICK_BYTES = 10 * MAX_GAP_BYTES
# When a held read comes within the first share of those ahead, all within the second are begun.
_DUE, _BEGUN = 0.25, 0.35


class Fetching(Protocol):
    size: int

    def begin(self, begin: int, end: int, future: Future[Buffer]) -> None:
        """See to it that the future gets these bytes, without waiting."""


class _Read:
    """Call it for the bytes. A request is cancelled when all of its reads have been dropped."""

    __slots__ = ("__weakref__", "_data", "_queue", "begin", "end", "number", "request")

    def __init__(self, queue: "_Queue", number: int, begin: int, end: int) -> None:
        self._queue, self.number, self.begin, self.end = queue, number, begin, end
        self.request: tuple[int, AnnouncedRead] | None = None
        """Where it starts, and its bytes."""
        self._data: Buffer | None = None

    def __call__(self) -> Buffer:
        if self._data is None:
            queue = self._queue
            if queue.pid != os.getpid():
                return queue.announced(self.begin, self.end)()
            self._take(queue.request_of(self))
            queue.untaken.discard(self.number)
            advance(queue.budget)
        assert self._data is not None
        return self._data

    def _take(self, request: tuple[int, AnnouncedRead] | None) -> None:
        if request:
            self._data = memoryview(request[1].peek())[self.begin - request[0] : self.end - request[0]]
            self.request = None

    def __del__(self) -> None:
        self._queue.untaken.discard(self.number)


class _Queue:
    """One file's reads in one process. It lasts as long as they do."""

    def __init__(self, file: Fetching, budget: int) -> None:
        self._file, self.budget = file, budget
        self.pid = os.getpid()
        self.untaken: set[int] = set()
        self._lock = threading.Lock()
        self._held: dict[int, weakref.ref[_Read]] = {}
        self._count = 0
        self._spare_bytes = 0.0

    def announced(self, begin: int, end: int) -> AnnouncedRead:
        return AnnouncedRead(end - begin, partial(self._file.begin, begin, end), self.budget)

    def add(self, begin: int, end: int) -> _Read:
        with self._lock:
            self._count += 1
            read = _Read(self, self._count, begin, end)
            is_thick = len(self.untaken) >= max(MIN_LEAD, self._file.size / _THICK_BYTES)
            self.untaken.add(read.number)
            # A joined request holds its share of the budget for longer.
            if is_thick and not is_spent(self.budget):
                self._held[read.number] = weakref.ref(read)
            else:
                self._spare_bytes += MAX_WASTE * (end - begin)
                read.request = begin, self.announced(begin, end)
        return read

    def request_of(self, read: _Read) -> tuple[int, AnnouncedRead] | None:
        """None if it has been taken. Begins the reads whose turn is near."""
        with self._lock:
            if self._held:
                ahead = self._count - read.number
                if not (read.request and read.request[1].has_come):
                    self._begin_until(self._count)
                elif next(iter(self._held)) <= read.number + max(MIN_LEAD, _DUE * ahead):
                    self._begin_until(read.number + max(MIN_LEAD, _BEGUN * ahead))
            return read.request

    def _begin_until(self, last: float) -> None:
        held = [read for each in self._held.values() if (read := each())]
        by_place = sorted(held, key=lambda read: read.begin)
        places = {read.number: place for place, read in enumerate(by_place)}
        for read in held:
            if read.number <= last and not read.request:
                self._begin_around(by_place, places[read.number])
        self._held = {read.number: self._held[read.number] for read in held if not read.request}

    def _begin_around(self, reads: list[_Read], place: int) -> None:
        """Take in the nearer neighbour, for as long as the bytes between can be afforded."""
        low = high = place
        begin, end = reads[place].begin, reads[place].end
        self._spare_bytes += MAX_WASTE * (end - begin)
        while sides := [at for at in (low - 1, high + 1) if 0 <= at < len(reads) and not reads[at].request]:
            gap, at = min((max(begin - reads[at].end, reads[at].begin - end), at) for at in sides)
            other = reads[at]
            wider = max(end, other.end) - min(begin, other.begin)
            spare = self._spare_bytes + (1 + MAX_WASTE) * (other.end - other.begin) - (wider - (end - begin))
            if gap > MAX_GAP_BYTES or spare < 0 or wider > min(MAX_JOINED_BYTES, self.budget // 8):
                break
            low, high, self._spare_bytes = min(low, at), max(high, at), spare
            begin, end = min(begin, other.begin), max(end, other.end)
        request = begin, self.announced(begin, end)
        for read in reads[low : high + 1]:
            read.request = request


_queues: ProcessLocal[weakref.WeakValueDictionary[int, _Queue]] = ProcessLocal(weakref.WeakValueDictionary)


def announce(file: Fetching, begin: int, end: int, budget: int) -> Callable[[], Buffer]:
    """The call that gives these bytes. `budget` is that of `AnnouncedRead`."""
    queues = _queues.get()
    queue = queues.get(id(file)) or queues.setdefault(id(file), _Queue(file, budget))
    return queue.add(begin, end)
