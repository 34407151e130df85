"""A bounded map of values that are costly to load."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from framefeed.executor import CancellableLock
from framefeed.process import ProcessLocal

V = TypeVar("V")

DATASETS_BYTES = 96 << 20
"""What a process keeps at hand of its datasets' files, however many datasets and files there are."""


def _one(value: object) -> int:
    return 1


class Allowance:
    """A budget that several maps share, for as long as each lives. The largest makes room."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.lock = threading.Lock()
        self.members: weakref.WeakSet[Lru[Any]] = weakref.WeakSet()


class Lru(Generic[V]):
    """Keeps the most recently used values within `budget`, and loads each once however many threads ask.

    Eviction only drops this map's reference, so a value in use stays whole. Keep it in a `ProcessLocal`.
    """

    def __init__(self, budget: int | Allowance, cost: Callable[[V], int] = _one) -> None:
        """Without a `cost`, the budget is a number of values."""
        self._allowance = budget if isinstance(budget, Allowance) else Allowance(budget)
        self._cost = cost
        self._spent = 0
        self._values: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()
        self._loading: dict[Hashable, CancellableLock] = {}
        self._lock = self._allowance.lock
        with self._lock:
            self._allowance.members.add(self)

    def peek(self, key: Hashable) -> V | None:
        """The value, if it is loaded."""
        with self._lock:
            if (found := self._values.get(key)) is None:
                return None
            self._values.move_to_end(key)
            return found[0]

    def get(self, key: Hashable, load: Callable[[], V]) -> V:
        if (value := self.peek(key)) is not None:
            return value
        with self._lock:
            loading = self._loading.setdefault(key, CancellableLock())
        with loading:
            try:
                if (value := self.peek(key)) is None:
                    value = load()
                    self.add(key, value)
                return value
            finally:
                with self._lock:
                    self._loading.pop(key, None)

    def add(self, key: Hashable, value: V) -> None:
        """Unless it has one under this key."""
        cost = self._cost(value)
        with self._lock:
            if key in self._values:
                return
            self._values[key] = value, cost
            self._spent += cost
            members = list(self._allowance.members)
            excess = sum(each._spent for each in members) - self._allowance.limit
            while excess > 0 and (members := [each for each in members if len(each._values) > 1]):
                largest = max(members, key=lambda each: each._spent)
                freed = largest._values.popitem(last=False)[1][1]
                largest._spent -= freed
                excess -= freed


_datasets = ProcessLocal(lambda: Allowance(DATASETS_BYTES))


def dataset_lru(cost: Callable[[V], int]) -> Lru[V]:
    """One that belongs to a dataset and ends with it. All of those share `DATASETS_BYTES`."""
    return Lru(_datasets.get(), cost)
