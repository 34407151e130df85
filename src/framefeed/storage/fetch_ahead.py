"""Reads that begin when they are announced, as far as a budget of bytes allows."""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from framefeed.executor import result_of
from framefeed.process import ProcessLocal
from framefeed.storage.source import Buffer


@dataclass(slots=True)
class _Order:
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
        self.waiting: deque[_Order] = deque()
        self.finished: deque[_Order] = deque()
        """Taken or dropped. A finaliser appends here, since it cannot safely take the lock."""

    def advance(self, needed: _Order | None = None) -> None:
        """Begin the waiting reads that fit, in order, and `needed` in any case."""
        ready = []
        with self._lock:
            while self.finished:
                order = self.finished.popleft()
                self._spent -= order.length * order.is_charged
                order.is_waiting = order.is_charged = False
            if needed and needed.is_waiting:
                ready.append(self._charge(needed))
            while self.waiting:
                if (order := self.waiting[0]).is_waiting:
                    if self._spent + order.length > self._limit:
                        break
                    ready.append(self._charge(order))
                self.waiting.popleft()
        for order in ready:
            order.begin(order.future)

    def _charge(self, order: _Order) -> _Order:
        self._spent += order.length
        order.is_waiting, order.is_charged = False, True
        return order


_budgets: ProcessLocal[dict[int, _Budget]] = ProcessLocal(dict)


def _budget(limit: int) -> _Budget:
    budgets = _budgets.get()
    return budgets.get(limit) or budgets.setdefault(limit, _Budget(limit))


def is_spent(limit: int) -> bool:
    """Whether reads wait for room in this budget."""
    return bool(_budget(limit).waiting)


def advance(limit: int) -> None:
    """Give the room of dropped reads to those that wait."""
    _budget(limit).advance()


class AnnouncedRead:
    """Call it for the bytes. Dropping it cancels the read, and gives its share of the budget back.

    `begin` must not wait, and sees to it that the future is settled. Readers with equal limits share one
    budget in each process.
    """

    def __init__(self, length: int, begin: Callable[[Future[Buffer]], None], limit: int) -> None:
        self._limit = limit
        self._announce(_Order(length, begin))

    def _announce(self, order: _Order) -> None:
        self._budget = _budget(self._limit)
        self._order, self._pid = order, os.getpid()
        self._budget.waiting.append(order)
        self._budget.advance()

    @property
    def has_come(self) -> bool:
        return self._order.future.done()

    def peek(self) -> Buffer:
        """The bytes, which keep their share of the budget until this is dropped."""
        if self._pid != os.getpid():
            self._announce(_Order(self._order.length, self._order.begin))
        if self._order.is_waiting:
            self._budget.advance(self._order)
        return result_of(self._order.future)

    def __call__(self) -> Buffer:
        data = self.peek()
        self._budget.finished.append(self._order)
        self._budget.advance()
        return data

    def __del__(self, getpid: Callable[[], int] = os.getpid) -> None:
        order = self._order
        if self._pid == getpid() and (order.is_waiting or order.is_charged):
            order.future.cancel()
            # The queues may hold the order for a while yet, but need not hold its bytes.
            order.future = Future() if not order.future.cancelled() else order.future
            self._budget.finished.append(order)
