"""Episodes' rows as records that a machine's processes share, and gathers from them.

A record has each column of numbers in turn, with room for a multiple of 8 rows, and then the pickle of its
`Extras` if it has any. The version of `storage/records.py` covers this too.
"""

import pickle
from collections.abc import Mapping
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.formats.lerobot.columns import NumberColumn, Numbers, ObjectColumn, Objects
from framefeed.lru import dataset_lru
from framefeed.process import ProcessLocal
from framefeed.storage.records import Record, Records


class Extras(NamedTuple):
    """What an episode has besides numbers."""

    objects: Mapping[str, Objects] = {}
    nulls: Mapping[str, NDArray[np.bool_]] = {}
    lacking: tuple[str, ...] = ()
    """The columns that its file lacks."""
    task: int | None = None
    """What stands in for `task_index`, if that is one of them."""


NO_EXTRAS = Extras()


class Located(NamedTuple):
    """For each of some rows: its episode, its number there, and the offset and room of that one's record."""

    slots: IntArray
    steps: IntArray
    offsets: IntArray
    room: IntArray


def row_bytes(columns: Mapping[str, NumberColumn | ObjectColumn]) -> int:
    return sum(each.row_bytes for each in columns.values() if isinstance(each, NumberColumn))


def _extras_cost(kept: tuple[Extras, int]) -> int:
    return 1024 + 3 * kept[1]


class Rows:
    """Thread-safe, where no two threads take in the same episode. Only those taken in may be asked for."""

    def __init__(
        self, columns: Mapping[str, NumberColumn | ObjectColumn], edges: IntArray, records: Records
    ) -> None:
        self._columns, self._edges, self._records = columns, edges, records
        self._numbers = {key: each for key, each in columns.items() if isinstance(each, NumberColumn)}
        widths = [each.row_bytes for each in self._numbers.values()]
        self._bytes_before = dict(zip(self._numbers, accumulate(widths, initial=0)))
        self._row_bytes = sum(widths)
        self._whole_rows = {key: np.dtype(f"V{width}") for key, width in zip(self._numbers, widths)}
        lengths = np.diff(edges)
        self._room = lengths + -lengths % 8
        self._offsets, self._ends = np.zeros((2, len(lengths)), np.int64)
        self._has_nulls = np.zeros(len(lengths), bool)
        self._any_has_nulls = False
        self._extras = ProcessLocal(partial(dataset_lru, _extras_cost))

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self._columns, self._edges, self._records)

    def packed(self, numbers: Mapping[str, Numbers], first: int, stop: int, extras: Extras) -> list[Any]:
        """The parts of the record of an episode that has these rows of `numbers`."""
        parts, nulls = list[Any](), {}
        for key, column in self._numbers.items():
            values, is_null = numbers[key]
            parts += values[first:stop].reshape(-1).data, bytes((first - stop) % 8 * column.row_bytes)
            if is_null is not None and is_null[first:stop].any():
                nulls[key] = is_null[first:stop]
        if nulls or any(extras):
            parts.append(pickle.dumps(extras._replace(nulls=nulls), pickle.HIGHEST_PROTOCOL))
        return parts

    def extras_in(self, record: Record, slot: int) -> Extras:
        rest = record.data[int(self._room[slot]) * self._row_bytes :]
        return pickle.loads(rest.data) if len(rest) else NO_EXTRAS

    def take_in(self, slot: int, record: Record, extras: Extras) -> None:
        self._offsets[slot], self._ends[slot] = record.offset, record.offset + len(record.data)
        if extras.nulls:
            self._has_nulls[slot] = self._any_has_nulls = True

    def _extras_of(self, slot: int) -> Extras:
        def load() -> tuple[Extras, int]:
            offset, end = int(self._offsets[slot]), int(self._ends[slot])
            extras = self.extras_in(Record(offset, self._records.memory[offset:end]), slot)
            return extras, end - offset - int(self._room[slot]) * self._row_bytes

        return self._extras.get().get(slot, load)[0]

    def of_episode(self, key: str, slot: int) -> Numbers | None:
        """A view, or None if that is no column of numbers."""
        if (column := self._numbers.get(key)) is None:
            return None
        offset = self._offsets.item(slot) + self._room.item(slot) * self._bytes_before[key]
        shape = (self._edges.item(slot + 1) - self._edges.item(slot), *column.shape)
        values = np.ndarray(shape, column.dtype, self._records.memory, offset)
        return Numbers(values, self._extras_of(slot).nulls.get(key) if self._has_nulls[slot] else None)

    def located(self, rows: IntArray, slots: IntArray) -> Located:
        return Located(slots, rows - self._edges[slots], self._offsets[slots], self._room[slots])

    def gather(self, key: str, located: Located) -> Any:
        """Fresh values that begin with the shape of the rows."""
        column, (slots, steps, offsets, room) = self._columns[key], located
        if isinstance(column, ObjectColumn):
            episodes = [self._extras_of(slot).objects.get(key) for slot in slots.reshape(-1).tolist()]
            values = [each and each[step] for each, step in zip(episodes, steps.reshape(-1).tolist())]
            return column.shaped(values, slots.shape)
        if not (steps.size and (width := column.row_bytes)):
            numbers = np.zeros((*steps.shape, *column.shape), column.dtype)
        else:
            memory = self._records.memory
            at_each_byte = np.ndarray(len(memory) - width + 1, self._whole_rows[key], memory, 0, (1,))
            taken = at_each_byte[offsets + room * self._bytes_before[key] + steps * width]
            numbers = taken.view(column.dtype).reshape(steps.shape + column.shape)
        if not self._any_has_nulls:
            return numbers
        is_null = np.zeros(slots.shape, bool)
        for slot in np.unique(slots[self._has_nulls[slots]]).tolist():
            if (nulls := self._extras_of(slot).nulls.get(key)) is not None:
                is_null[slots == slot] = nulls[steps[slots == slot]]
        return column.with_nulls(numbers, is_null)
