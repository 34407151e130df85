"""Reading through a user's subclass that has its own `__getitem__` or `__getitems__`.

The whole batch is decoded first. The subclass's methods then run, and their `super()` calls take the items
that are ready.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any, Self, TypeAlias

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError, FramefeedError, StorageError
from framefeed.loader.arrays import collated
from framefeed.loader.batch import OutputSpec
from framefeed.loader.driver import BatchDriver, Decoding, Delivered
from framefeed.samples.indices import BatchIndices
from framefeed.samples.population import FIRST_DRAW
from framefeed.samples.source import places_by_value
from framefeed.samples.spans import Spans

Item: TypeAlias = dict[str, Any]


class ReadyItems:
    """The items of one batch, by sample number, while a subclass's methods run."""

    def __init__(self, dataset: object, driver: BatchDriver, indices: BatchIndices) -> None:
        self.dataset, self._driver, self._indices = dataset, driver, indices
        self._items = defaultdict[int, list[Item]](list)
        self.faults: dict[int, FramefeedError] = {}
        """Those of the samples that are known to be damaged. Only these errors leave a sample out."""
        numbers = indices.rows
        repeats = np.zeros_like(numbers) if indices.repeats is None else indices.repeats
        self._repeats: dict[int, Iterator[int]] = {
            int(numbers[at[0]]): cycle(repeats[at].tolist()) for at in places_by_value(numbers)
        }
        """What each sample's draws in the batch depend on, over and over, for those that are read again."""

    def read(self, indices: BatchIndices, begun: Decoding | None = None) -> None:
        items, faults, _ = self._driver.read(indices, False, begun)
        self.faults |= {int(indices.rows[place]): fault for place, fault in faults.items()}
        for number, item in zip(np.delete(indices.rows, list(faults)).tolist(), items):
            self._items[number].insert(0, item)

    def take(self, numbers: IntArray) -> list[Item]:
        """Any that the batch lacks, or has given already, are read now."""
        self._raise_fault(numbers)
        items = [self._items[each].pop() if self._items[each] else None for each in numbers.tolist()]
        if len(missing := numbers[[item is None for item in items]]):
            repeats = [next(each) if (each := self._repeats.get(n)) else 0 for n in missing.tolist()]
            self.read(self._indices._replace(rows=missing, repeats=np.array(repeats, np.int64)))
            self._raise_fault(missing)
        return [self._items[n].pop() if item is None else item for n, item in zip(numbers.tolist(), items)]

    def _raise_fault(self, numbers: IntArray) -> None:
        for number in filter(self.faults.__contains__, numbers.tolist()):
            raise self.faults[number]


class _Running(threading.local):
    ready: ReadyItems | None = None
    in_getitem: object = None
    """The dataset whose own `__getitem__` is running, and must not be applied to what it reads."""


running = _Running()


def marking_getitem(method: Callable[..., Any]) -> Callable[..., Any]:
    def getitem(self: object, /, *args: Any, **kwargs: Any) -> Any:
        outer, running.in_getitem = running.in_getitem, self
        try:
            return method(self, *args, **kwargs)
        finally:
            running.in_getitem = outer

    return getitem


@dataclass(frozen=True, eq=False)
class _WrappingDriver(BatchDriver):
    inner: BatchDriver = field(kw_only=True)

    @classmethod
    def around(cls, inner: BatchDriver, **own: Any) -> Self:
        shared = {name: getattr(inner, name) for name in BatchDriver.__dataclass_fields__}
        return cls(**(shared | own), inner=inner)

    def output_spec(self, collate: bool, parallelism: int) -> OutputSpec:
        return self.inner.output_spec(collate, parallelism)


@dataclass(frozen=True, eq=False)
class SubclassDriver(_WrappingDriver):
    """The subclass may count more samples than there are rows, and number them its own way."""

    dataset: Any = field(kw_only=True)
    has_getitems: bool = field(kw_only=True)

    def _folded(self, indices: BatchIndices) -> BatchIndices:
        if self.population.layout(indices.draw).size != len(self.population):
            cause = (
                f"{self.name}: weights= numbers the sources' samples, and your subclass has other numbers."
            )
            raise BadValueError(cause, remedy="Leave the mixture's samples= out, or use map_columns.")
        return indices._replace(rows=indices.rows % len(self.population))

    def rows(self, indices: BatchIndices, *, with_offsets: bool = True) -> BatchIndices:
        return self.inner.rows(self._folded(indices), with_offsets=with_offsets)

    def output_spec(self, collate: bool, parallelism: int) -> OutputSpec:
        return self.inner.output_spec(False, parallelism)

    def read(self, indices: BatchIndices, collate: bool, begun: Decoding | None = None) -> Delivered:
        ready = ReadyItems(self.dataset, self.inner, folded := self._folded(indices))
        # The subclass may want other samples, or catch errors, so its own calls are left to meet them.
        with suppress(BadValueError, StorageError):
            ready.read(folded, begun)
        outer, running.ready = running.ready, ready
        try:
            items, faults = self._own_items(indices.rows.tolist(), ready)
        finally:
            running.ready = outer
        is_empty = len(faults) == len(indices.rows)
        batch = collated(items, self.array_type, self.name) if collate and not is_empty else items
        return Delivered(batch, faults, is_empty)

    def _own_items(
        self, numbers: list[int], ready: ReadyItems
    ) -> tuple[list[Item], Mapping[int, FramefeedError]]:
        """Its items, and the fault of each sample for which its `super()` calls met a damaged row."""
        faults: dict[int, FramefeedError] = {}

        def tried(place: int, method: Callable[[Any], Any], argument: Any) -> list[Any]:
            try:
                return [method(argument)]
            except FramefeedError as error:
                if error not in ready.faults.values():
                    raise
                faults[place] = error.with_traceback(None)
                return []

        getitem, getitems = self.dataset.__getitem__, self.dataset.__getitems__
        if not self.has_getitems:
            return [item for at, number in enumerate(numbers) for item in tried(at, getitem, number)], faults
        if whole := tried(0, getitems, numbers):
            return whole[0], faults
        # Only a call for each sample tells which of them are damaged.
        faults.clear()
        sound = [number for at, number in enumerate(numbers) if tried(at, getitems, [number])]
        return getitems(sound) if sound else [], faults


@dataclass(frozen=True, eq=False)
class SelectionDriver(_WrappingDriver):
    """Some samples of a subclass, whose methods must go on getting its own sample numbers."""

    dataset: Any = field(kw_only=True)
    numbers: Spans = field(kw_only=True)

    def _in_whole(self, indices: BatchIndices) -> BatchIndices:
        return indices.through(self.numbers)._replace(draw=FIRST_DRAW)

    def rows(self, indices: BatchIndices, *, with_offsets: bool = True) -> BatchIndices:
        return self.inner.rows(self._in_whole(indices), with_offsets=with_offsets)

    def read(self, indices: BatchIndices, collate: bool, begun: Decoding | None = None) -> Delivered:
        return self.inner.read(self._in_whole(indices), collate, begun)
