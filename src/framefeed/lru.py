"""A bounded map of values that are costly to load."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from framefeed.executor import Gate

V = TypeVar("V")


class Lru(Generic[V]):
    """Keeps the most recently used values within `budget`, and loads each once however many threads ask.

    Eviction only drops this map's reference, so a value in use stays whole. Keep it in a `ProcessLocal`.
    """

    def __init__(self, budget: int, cost: Callable[[V], int]) -> None:
        self._budget = budget
        self._cost = cost
        self._spent = 0
        self._values: OrderedDict[Hashable, V] = OrderedDict()
        self._loading: dict[Hashable, Gate] = {}
        self._lock = threading.Lock()

    def peek(self, key: Hashable) -> V | None:
        """The value, if it is loaded."""
        with self._lock:
            value = self._values.get(key)
            if value is not None:
                self._values.move_to_end(key)
            return value

    def get(self, key: Hashable, load: Callable[[], V]) -> V:
        if (value := self.peek(key)) is not None:
            return value
        with self._lock:
            gate = self._loading.setdefault(key, Gate())
        with gate:
            try:
                if (value := self.peek(key)) is None:
                    value = load()
                    self._add(key, value)
                return value
            finally:
                with self._lock:
                    self._loading.pop(key, None)

    def _add(self, key: Hashable, value: V) -> None:
        with self._lock:
            if key not in self._values:
                self._values[key] = value
                self._spent += self._cost(value)
            while self._spent > self._budget and len(self._values) > 1:
                self._spent -= self._cost(self._values.popitem(last=False)[1])
