"""Remote reads that begin when they are announced, as far as a budget of bytes allows.

A shuffled epoch asks for each frame by itself, and a request costs far more than a few frames' bytes. In a
small dataset, the batches that a loader announces ahead cover a file densely. So where they do, a read is
held back until its turn nears, and then joins its neighbours of later batches in one request.
Where they do not, and whenever a reader has to wait, nothing is held back.
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from framefeed.executor import result_of
from framefeed.process import ProcessLocal
from framefeed.storage.source import Buffer

MAX_WASTE = 0.2
"""The bytes that joining may add, as a share of those that were announced."""
MAX_GAP_BYTES = 56 << 10
MAX_JOINED_BYTES = 1 << 21
MIN_LEAD = 8
"""So many of a file's next reads are always under way."""
# Reads are dense once there is one for each so many bytes of the file.
_DENSE_BYTES = 10 * MAX_GAP_BYTES
# When a held read comes within the first share of those ahead, all within the second are begun.
_DUE, _BEGUN = 0.25, 0.35


@dataclass(slots=True)
class _Fetch:
    length: int
    begin: Callable[[Future[Buffer]], None]
    future: Future[Buffer] = field(default_factory=Future)
    is_waiting: bool = True
    is_charged: bool = False


class _Budget:
    """Counts the bytes that are on their way, or that have come and not been taken."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._spent = 0
        self._lock = threading.Lock()
        self.waiting: deque[_Fetch] = deque()
        self.finished: deque[_Fetch] = deque()
        """Taken or dropped. A finaliser appends here, since it cannot safely take the lock."""

    def advance(self, needed: _Fetch | None = None) -> None:
        """Begin the waiting reads that fit, in order, and `needed` in any case."""
        ready = []
        with self._lock:
            while self.finished:
                fetch = self.finished.popleft()
                self._spent -= fetch.length * fetch.is_charged
                fetch.is_waiting = fetch.is_charged = False
            if needed and needed.is_waiting:
                ready.append(self._charge(needed))
            while self.waiting:
                if (fetch := self.waiting[0]).is_waiting:
                    if self._spent + fetch.length > self._limit:
                        break
                    ready.append(self._charge(fetch))
                self.waiting.popleft()
        for fetch in ready:
            fetch.begin(fetch.future)

    def _charge(self, fetch: _Fetch) -> _Fetch:
        self._spent += fetch.length
        fetch.is_waiting, fetch.is_charged = False, True
        return fetch


_budgets: ProcessLocal[dict[int, _Budget]] = ProcessLocal(dict)


def _budget(limit: int) -> _Budget:
    budgets = _budgets.get()
    return budgets.get(limit) or budgets.setdefault(limit, _Budget(limit))


class _Request:
    """One request. Dropping it cancels the request, and gives its share of the budget back.

    `begin` must not wait, and sees to it that the future is settled. Readers with equal limits share one
    budget in each process.
    """

    def __init__(self, length: int, begin: Callable[[Future[Buffer]], None], limit: int) -> None:
        self._limit = limit
        self._announce(_Fetch(length, begin))

    def _announce(self, fetch: _Fetch) -> None:
        self._budget = _budget(self._limit)
        self._fetch, self._pid = fetch, os.getpid()
        self._budget.waiting.append(fetch)
        self._budget.advance()

    @property
    def is_done(self) -> bool:
        return self._fetch.future.done()

    def result(self) -> Buffer:
        """The bytes, which keep their share of the budget until this is dropped."""
        if self._pid != os.getpid():
            self._announce(_Fetch(self._fetch.length, self._fetch.begin))
        if self._fetch.is_waiting:
            self._budget.advance(self._fetch)
        return result_of(self._fetch.future)

    def __del__(self, getpid: Callable[[], int] = os.getpid) -> None:
        fetch = self._fetch
        if self._pid == getpid() and (fetch.is_waiting or fetch.is_charged):
            fetch.future.cancel()
            # The queues may hold the fetch for a while yet, but need not hold its bytes.
            fetch.future = Future() if not fetch.future.cancelled() else fetch.future
            self._budget.finished.append(fetch)


class Fetchable(Protocol):
    size: int

    def begin(self, begin: int, end: int, future: Future[Buffer]) -> None:
        """See to it that the future gets these bytes, without waiting."""


class _Read:
    """Call it for the bytes. A request is cancelled when all of its reads have been dropped."""

    __slots__ = ("__weakref__", "_data", "_queue", "begin", "end", "number", "request")

    def __init__(self, queue: "_Queue", number: int, begin: int, end: int) -> None:
        self._queue, self.number, self.begin, self.end = queue, number, begin, end
        self.request: tuple[int, _Request] | None = None
        """Where it starts, and its bytes."""
        self._data: Buffer | None = None

    def __call__(self) -> Buffer:
        if self._data is None:
            queue = self._queue
            if queue.pid != os.getpid():
                return queue.announced(self.begin, self.end).result()
            self._take(queue.request_of(self))
            queue.untaken.discard(self.number)
            _budget(queue.budget).advance()
        assert self._data is not None
        return self._data

    def _take(self, request: tuple[int, _Request] | None) -> None:
        if request:
            self._data = memoryview(request[1].result())[self.begin - request[0] : self.end - request[0]]
            self.request = None

    def __del__(self) -> None:
        self._queue.untaken.discard(self.number)


class _Queue:
    """One file's reads in one process. It lasts as long as they do."""

    def __init__(self, file: Fetchable, budget: int) -> None:
        self._file, self.budget = file, budget
        self.pid = os.getpid()
        self.untaken: set[int] = set()
        self._lock = threading.Lock()
        self._held: dict[int, weakref.ref[_Read]] = {}
        self._count = 0
        self._spare_bytes = 0.0

    def announced(self, begin: int, end: int) -> _Request:
        return _Request(end - begin, partial(self._file.begin, begin, end), self.budget)

    def add(self, begin: int, end: int) -> _Read:
        with self._lock:
            self._count += 1
            read = _Read(self, self._count, begin, end)
            is_dense = len(self.untaken) >= max(MIN_LEAD, self._file.size / _DENSE_BYTES)
            self.untaken.add(read.number)
            # A joined request holds its share of the budget for longer.
            if is_dense and not _budget(self.budget).waiting:
                self._held[read.number] = weakref.ref(read)
            else:
                self._spare_bytes += MAX_WASTE * (end - begin)
                read.request = begin, self.announced(begin, end)
        return read

    def request_of(self, read: _Read) -> tuple[int, _Request] | None:
        """None if it has been taken. Begins the reads whose turn is near."""
        with self._lock:
            if self._held:
                ahead = self._count - read.number
                if not (read.request and read.request[1].is_done):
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


def announce(file: Fetchable, begin: int, end: int, budget: int) -> Callable[[], Buffer]:
    """The call that gives these bytes. `budget` is the most bytes under way."""
    queues = _queues.get()
    queue = queues.get(id(file)) or queues.setdefault(id(file), _Queue(file, budget))
    return queue.add(begin, end)
